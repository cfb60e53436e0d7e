"""Loads definitions into the database, all or nothing, and reads them back."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from peewee import chunked

from tsbridge.alerts import decide as alerts
from tsbridge.db.access import ensure_queue, host_named
from tsbridge.db.models import Host, Job, Queue, Run, Tally, insert_rows, tuples
from tsbridge.home import Home, remembered
from tsbridge.jobs import definitions as spec
from tsbridge.jobs import jobs_file
from tsbridge.jobs.definitions import Spec
from tsbridge.jobs.jobs_file import Problem
from tsbridge.jobs.policies import UNFINISHED
from tsbridge.scheduler import due as schedule
from tsbridge.scheduler import states as runs
from tsbridge.scheduler.context import Round


class Change(NamedTuple):
    host: str
    section: str
    name: str
    old: Spec | None
    new: Spec | None


def queues(host: str) -> Spec:
    return dict(tuples(Queue.select(Queue.name, Queue.spec).where(Queue.host == host).order_by(Queue.name)))


def stored(name: str) -> Spec:
    """One host's definitions, in the shape of a jobs file."""
    host = Host.get_or_none(Host.name == name) or Host(settings={}, channels={})
    jobs = Job.select(Job.name, Job.spec).where(Job.host == name).order_by(Job.id)
    return {"settings": host.settings, "queues": queues(name), "channels": host.channels, "jobs": dict(tuples(jobs))}


def exported(name: str) -> Spec:
    document = stored(name)
    document["jobs"] |= {job.name: job.spec for job in Job.select().where(Job.defined_by == name, Job.host != name)}
    for table, key in _secrets(document).values():
        table[key] = spec.HIDDEN
    return document | {
        "queues": {name: queue for name, queue in document["queues"].items() if queue or name != "default"}
    }


def _secrets(document: Spec) -> dict[str, tuple[Spec, str]]:
    """The table and the key of each URL, by its place."""
    tables = {"settings": document["settings"]} | {
        f"channels.{name}": table for name, table in document["channels"].items()
    }
    return {
        f"{place}.{key}": (table, key)
        for place, table in tables.items()
        for key in ("heartbeat", "url")
        if key in table
    }


def plan(me: str, document: Spec, prune: bool = False) -> tuple[list[Change], list[Problem]]:
    """What would change. In `document`, a job that is None is to be removed."""
    before = {me: stored(me)}
    after = {
        me: {
            part: ({} if prune else before[me][part]) | document.get(part, {})
            for part in ("settings", "queues", "channels")
        }
    }
    after[me]["queues"].setdefault("default", {})
    after[me]["jobs"] = {} if prune else dict(before[me]["jobs"])

    def of(host: str) -> Spec:
        if host not in after:
            before[host] = stored(host)
            after[host] = {part: dict(entries) for part, entries in before[host].items()}
        return after[host]

    sent = dict(tuples(Job.select(Job.name, Job.host).where(Job.defined_by == me, Job.host != me)))
    for name, job in document.get("jobs", {}).items():
        for host in {me, sent.get(name, me)}:  # a job whose `host` changes must not run in both places
            of(host)["jobs"].pop(name, None)
        if job:
            theirs = of(job.get("host", me))
            theirs["jobs"][name] = job
            for section, needed in jobs_file.needs(job):
                if section != "jobs" and needed in after[me][section]:
                    theirs[section].setdefault(needed, after[me][section][needed])
    problems = list(_reveal(after[me], before[me]))
    changes = []
    for host, wanted in after.items():
        problems += jobs_file.references(wanted["jobs"], wanted["queues"], wanted["channels"])
        for section, entries in wanted.items():
            old, new = ({"": side} if section == "settings" else side for side in (before[host][section], entries))
            changes += [Change(host, section, n, old.get(n), new.get(n)) for n in old | new if old.get(n) != new.get(n)]
    return changes, problems + [problem for change in changes for problem in _in_use(change)]


def _reveal(wanted: Spec, current: Spec) -> Iterator[Problem]:
    """Put the stored URLs back where `export` hid them."""
    known = {place: table[key] for place, (table, key) in _secrets(current).items()}
    for place, (table, key) in _secrets(wanted).items():
        if table[key] == spec.HIDDEN and place in known:
            table[key] = known[place]
        elif table[key] == spec.HIDDEN:
            yield Problem(None, "invalid", f"{place}: there is no stored URL to keep; write it out")


def _in_use(change: Change) -> Iterator[Problem]:
    if change.section != "queues" or change.old is None:
        return
    busy = Run.select().where(Run.queue == change.name, Run.host == change.host)
    if change.new is None and busy.where(Run.state << UNFINISHED).exists():
        yield Problem(
            None, "invalid", f"queues.{change.name}: it cannot be removed while it has runs that have not ended"
        )
    switched = change.new is not None and spec.get(change.old, "engine") != spec.get(change.new, "engine")
    if switched and busy.where(Run.state << ("queued", "running"), Run.token.is_null(False)).exists():
        advice = f"run `tsbridge pause --queue {change.name}` and let the running ones end"
        yield Problem(None, "invalid", f"queues.{change.name}: its engine cannot change while it holds runs; {advice}")


def load(
    home: Home, me: Host, document: Spec, prune: bool = False, extra: Spec | None = None
) -> tuple[list[Change], list[Problem]]:
    """Make the changes, unless there is a problem. `extra` has further columns for the new jobs."""
    with home.lock("advance"):
        round = Round(home, me := host_named(me.name), time.time())  # as it is now that the lock is held
        with round.transaction():
            changes, problems = plan(me.name, document, prune)
            if problems:
                return [], problems
            hosts = {name: host_named(name) for name in {change.host for change in changes}} | {me.name: me}
            for change in changes:
                _load_other(hosts[change.host], change)
            _load_jobs(round, [change for change in changes if change.section == "jobs"], extra or {})
            alerts.copy_channels(round)
    if any(change.section in ("queues", "channels") for change in changes):  # their programs may be on this PATH
        home.save(env=home.settings["env"] | remembered())
    return changes, []


def _load_other(host: Host, change: Change) -> None:
    if change.section == "settings":
        host.change(settings=change.new)
    elif change.section == "channels":
        host.change(channels={name: spec for name, spec in (host.channels | {change.name: change.new}).items() if spec})
    elif change.section == "queues":
        queue = ensure_queue(host.name, change.name)
        if change.new is None:
            queue.delete_instance()
        else:
            queue.change(spec=change.new, retry_at=0)


def _load_jobs(round: Round, changes: list[Change], extra: Spec) -> None:
    names = list({change.name for change in changes if change.old})
    rows = {(job.host, job.name): job for part in chunked(names, 500) for job in Job.select().where(Job.name << part)}
    leaving = {change.name: rows[change.host, change.name] for change in changes if not change.new}
    altered = {change.name for change in changes if change.old and change.host == round.host.name}
    for run in Run.active(round.host.name):
        if run.state == "queued" and run.job in altered and not run.parent:
            runs.recall(round, run)
    fresh = []
    for host, _, name, old, new in changes:
        waiting = Run.job == name, Run.waits << runs.WAITS, Run.host == host, Run.step.is_null()
        if not new:
            runs.ask_to_stop("cancelled", *waiting)
            runs.release(host, name)  # a chain's step may be waiting for it to be unpaused
            for run in Run.active(host):
                if run.job == name and not run.parent:
                    run.change(spec=run.spec | {"retries": 0})
            leaving[name].delete_instance()
            continue
        job = rows.get((host, name)) or leaving.get(name)
        due = _next_due(job, new, round.now) if not (extra.get("standby") or (job and job.standby)) else None
        if old:
            rows[host, name].change(spec=new, next_due=due, defined_by=round.host.name)
            deadline = spec.duration(new, "deadline")
            Run.update(**runs.defined(new), expires_at=deadline and Run.due_at + deadline).where(
                *waiting, Run.attempt == 1
            ).execute()  # none has started yet
        else:
            fresh.append({"host": host, "name": name, "spec": new, "next_due": due} | extra)
            fresh[-1] |= {"defined_by": round.host.name, "paused": bool(job and job.paused)}
        if host != round.host.name:  # its due times depend on that host's zone
            Host.update(zone="unknown").where(Host.name == host).execute()
    insert_rows(Job, fresh)
    for host in {change.host for change in changes}:  # a new job does not inherit the failures of a removed namesake
        for part in chunked((c.name for c in changes if c.host == host and not (c.old and c.new)), 500):
            Tally.delete().where(Tally.subject << part, Tally.host == host).execute()


def _next_due(job: Job | None, new: Spec, now: float) -> float | None:
    """A due time that has come, and has not had its tick yet, is kept whatever the new schedule says."""
    same = job and all(job.spec.get(key) == new.get(key) for key in ("cron", "tz"))
    if job and job.next_due and "cron" in new and (same or job.next_due <= now):
        return job.next_due
    return schedule.next_due(new, now)
