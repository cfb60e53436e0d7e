"""Loads definitions into the database, all or nothing."""

from dataclasses import dataclass

from peewee import chunked

from tsbridge import sizes
from tsbridge.applying.differences import differences
from tsbridge.applying.plan import Change, Plan, plan
from tsbridge.applying.rename import rename_at_once
from tsbridge.applying.stored import rows_named
from tsbridge.db import failures, lookup, reads
from tsbridge.db.access import ensure_queue, host_named
from tsbridge.db.acts import Actor
from tsbridge.db.alert_models import JobStats, step_subject
from tsbridge.db.models import IS_WHOLE, JOB_HOLDS, Act, GoneFile, Hold, HoldKind, Host, Job, Run, SeenFile
from tsbridge.db.statements import change, insert_all, save_all
from tsbridge.home import Home, remembered
from tsbridge.jobs import schedules, triggers
from tsbridge.jobs.channels import Channel
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.jobs_file import Document, Section, refuse
from tsbridge.monitor.alerts import send
from tsbridge.scheduler import context, transitions
from tsbridge.scheduler.admission import unblocking
from tsbridge.scheduler.dispatch import stops
from tsbridge.scheduler.triggers import new_runs
from tsbridge.states import ACTIVE, State, Waits

FINDS_PROGRAMS = ("PATH", "SLURM_CONF")


@dataclass(frozen=True)
class Standby:
    """New jobs wait with their schedules until cron has given up their lines."""

    since: float
    source: str | None  # the file with those lines, unless they are in the user's crontab


def load(
    home: Home,
    host: Host,
    document: Document,
    prune: bool = False,
    standby: Standby | None = None,
    keep_runs: bool = False,
    reason: str | None = None,
) -> Plan:
    """Make the changes, and return them with the warnings. On a problem it raises InvalidInput, and changes nothing.

    With `keep_runs`, the runs of a job that is removed go on.
    """
    actor = Actor(reason)
    with context.changing(home, host) as cycle:
        planned = plan(host.name, document, cycle.now, prune)
        refuse(planned.problems)
        for each in planned.changes:
            if each.old_name:
                rename_at_once(home, host, lookup.find_job(host.name, each.old_name), each.name, actor)
        changes = [each for each in planned.changes if not each.old_name]
        _revoke_altered(home, changes)
        hosts = {name: host_named(name) for name in {host.name, *(each.host for each in changes)}}
        for each in changes:
            _load_other(hosts[each.host], each, cycle.now)
        _load_jobs(host.name, changes, cycle.now, standby, keep_runs)
        if any(each.section == Section.QUEUES for each in changes):
            unblocking.follow_change_of_queues(cycle)
        insert_all([_as_act(actor, each, cycle.now) for each in changes])
        cycle.afterwards(_limit_slots, home, changes)
        cycle.afterwards(send.copy_channels, home, hosts[host.name])
    if any(each.section in (Section.QUEUES, Section.CHANNELS) for each in changes):
        # Their programs may be on the caller's PATH only.
        found_by = {name: value for name, value in remembered().items() if name in FINDS_PROGRAMS}
        home.save(env={**home.settings.env, **found_by})
    return planned


def _as_act(actor: Actor, each: Change, now: float) -> Act:
    if each.old is None:
        action = "add"
    elif each.new is None:
        action = "remove"
    else:
        action = "change"
    old, new = ({} if table is None else table.written for table in (each.old, each.new))
    job = each.name if each.section == Section.JOBS else None
    what = f"{each.section.noun} {each.name}" if each.name else str(each.section)
    return actor.act(each.host, now, action, job, what, [str(key) for key in differences(old, new)])


def _revoke_altered(home: Home, changes: list[Change]) -> None:
    """Revoke the tickets of runs that have not started, and whose jobs are about to change or go."""
    altered = {each.name for each in changes if each.section == Section.JOBS and each.host == home.host and each.old}
    if not altered:
        return
    if runs := [run.id for run in _runs_of(home.host, altered, State.QUEUED)]:
        stops.revoke_queued(home, Run.id << runs)


def _limit_slots(home: Home, changes: list[Change]) -> None:
    """The spooler hears of other slots only in the next cycle, and no run may start in an old one before that."""
    changed = {each.name for each in changes if each.section == Section.QUEUES and each.host == home.host}
    for name, queue in reads.queues_of(home.host).items():
        if name in changed:
            context.spooler_of(home, queue).limit_slots()


def _runs_of(host: str, jobs: set[str], *states: State) -> list[Run]:
    """Without steps. The job is compared here, or the database would read its whole history."""
    runs = Run.select().where(Run.state << states, Run.host == host, IS_WHOLE)
    return [run for run in runs if run.job in jobs]


def _load_other(host: Host, each: Change, now: float) -> None:
    if each.section == Section.SETTINGS:
        change(host, settings=each.new)
    elif each.section == Section.CHANNELS:
        channels = dict(host.channels)
        if isinstance(each.new, Channel):
            channels[each.name] = each.new
        else:
            del channels[each.name]
        change(host, channels=channels)
    elif each.section == Section.QUEUES and each.new is None:
        ensure_queue(host.name, each.name).delete_instance()
        Hold.delete().where(Hold.kind == HoldKind.QUEUE, Hold.name == each.name, Hold.host == host.name).execute()
    elif each.section == Section.QUEUES:
        change(ensure_queue(host.name, each.name), definition=each.new, retry_at=0, progressed_at=now)


def _load_jobs(me: str, changes: list[Change], now: float, standby: Standby | None, keep_runs: bool) -> None:
    changes = [each for each in changes if each.section == Section.JOBS]
    rows = {(job.host, job.name): job for job in rows_named({each.name for each in changes if each.old})}
    leaving = {each.name: rows[each.host, each.name] for each in changes if each.new is None}
    altered, fresh = [], []
    for each in changes:
        if not isinstance(each.new, Definition):
            continue
        old = rows[each.host, each.name] if each.old else leaving.get(each.name)
        job = Job(host=each.host, name=each.name, definition=each.new, defined_by=me)
        job.follows = each.new.follows
        job.watches = bool(each.new.on_file and each.new.enabled)
        job.stale_at = _stale_at(each.new, old, now)
        job.scheduled_at, job.next_due = _schedule(each.new, old, now)
        if old and old.host == job.host:
            job.id = old.id
            altered.append(job)
            continue
        if old:
            _bring_along(old, job)
        if standby:
            job.standby, job.source, job.next_due = standby.since, standby.source, None
        fresh.append(job)
    save_all(altered, "definition", "defined_by", "scheduled_at", "next_due", "stale_at", "follows", "watches")
    for job in _with_waiting_runs(altered):
        new_runs.redefine(job.host, job.name, job.definition, now)
    hosts = {each.host for each in changes}
    for host in hosts:
        transitions.unblock_dependants(host, [job.name for job in altered if job.host == host])
        removed = [job for job in leaving.values() if job.host == host]
        if removed and not keep_runs:
            _wind_down(host, {job.name for job in removed})
        _remove(host, removed)
        # A new job does not inherit the failures of a namesake, whose last run may have ended after its removal.
        _forget_stats(host, removed + [job for job in fresh if job.host == host])
    insert_all(fresh)
    for host in hosts - {me}:
        # Its due times depend on that host's zone, so its next tick must work them out again.
        Host.update(zone="unknown").where(Host.name == host).execute()


def _bring_along(old: Job, job: Job) -> None:
    """What a job keeps when it moves to another host."""
    job.last_due = old.last_due
    Hold.update(host=job.host).where(Hold.kind << JOB_HOLDS, Hold.name == job.name, Hold.host == old.host).execute()


def _stale_at(new: Definition, job: Job | None, now: float) -> float | None:
    """A new `stale_after` counts from now."""
    if job and job.definition.stale_after == new.stale_after:
        return job.stale_at
    return now + new.stale_after if new.stale_after else None


def _schedule(new: Definition, job: Job | None, now: float) -> tuple[float, float | None]:
    """Since when the job has had its schedule, and when it is next due."""
    if job is None:
        return now, triggers.of(new, now).next_look(now)
    scheduled_at = job.scheduled_at if schedules.same_interval(job.definition, new) else now
    if job.standby:
        return scheduled_at, None
    if job.next_due is not None and triggers.of(job.definition) == triggers.of(new):
        return scheduled_at, job.next_due
    # A due time that has come, and has not had its tick yet, is kept whatever the new schedule says.
    has_come = job.next_due is not None and job.next_due <= now
    if has_come and new.has_schedule and new.enabled:
        return scheduled_at, job.next_due
    return scheduled_at, triggers.of(new, scheduled_at).next_look(now)


def _remove(host: str, jobs: list[Job]) -> None:
    failures.close_of_jobs(host, [job.name for job in jobs])
    for part in chunked((job.name for job in jobs), sizes.NAMES_AT_ONCE):
        Hold.delete().where(Hold.kind << JOB_HOLDS, Hold.name << part, Hold.host == host).execute()
        removed = Job.select(Job.id).where(Job.name << part, Job.host == host)
        SeenFile.delete().where(SeenFile.job << removed).execute()
        GoneFile.delete().where(GoneFile.job << removed).execute()
        Job.delete().where(Job.name << part, Job.host == host).execute()
    for job in _with_waiting_runs(jobs):
        # A step of a chain that is under way may be waiting for the job's pause to end.
        transitions.unblock_job(host, job.name)


def _with_waiting_runs(jobs: list[Job]) -> list[Job]:
    """Few have any, and a query for each would hold the database for seconds."""
    found: set[tuple[str, str | None]] = set()
    for part in chunked((job.name for job in jobs), sizes.NAMES_AT_ONCE):
        waiting = Run.select(Run.host, Run.job).where(Run.job << part, Run.waits << list(Waits))
        found.update((run.host, run.job) for run in waiting.distinct())
    return [job for job in jobs if (job.host, job.name) in found]


def _wind_down(host: str, jobs: set[str]) -> None:
    """Cancel the runs that wait. One that has started goes on, but is not tried again."""
    for part in chunked(jobs, sizes.NAMES_AT_ONCE):
        waiting = Run.job << part, Run.waits << list(Waits), Run.host == host, IS_WHOLE
        transitions.ask_to_stop(State.CANCELLED, *waiting)
    for run in _runs_of(host, jobs, *ACTIVE):
        change(run, definition=run.definition.with_keys(retries=0))


def _forget_stats(host: str, jobs: list[Job]) -> None:
    subjects = [job.name for job in jobs]
    subjects += [step_subject(job.name, step) for job in jobs for step in job.definition.steps]
    for part in chunked(subjects, sizes.NAMES_AT_ONCE):
        JobStats.delete().where(JobStats.subject << part, JobStats.host == host).execute()
