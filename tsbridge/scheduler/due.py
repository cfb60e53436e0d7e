"""Turns due times into runs. A run and its job's next due time are committed together."""

from collections import defaultdict
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from peewee import Case

from tsbridge.alerts import decide as alerts
from tsbridge.db.models import Alert, Job, Run, insert_rows
from tsbridge.jobs import definitions as spec
from tsbridge.jobs import policies
from tsbridge.jobs.definitions import Spec
from tsbridge.scheduler import states as runs
from tsbridge.scheduler.context import Round
from tsbridge.text import counted, span, stamp, zone

if TYPE_CHECKING:
    from tsbridge.jobs.cron import Schedule

CLOCK_CORRECTION = 3 * 3600  # as for cron, a larger step back means that the clock was wrong before
PAUSED = "the job was paused"


@lru_cache(maxsize=1024)
def _schedule(expression: str, tz: str | None, host_zone: str) -> "Schedule":
    from tsbridge.jobs import cron

    return cron.Schedule(expression, zone(tz))


def schedule_of(definition: Spec) -> "Schedule":
    return _schedule(definition["cron"], definition.get("tz"), host_zone())


def host_zone() -> str:
    import zlib

    try:
        with open("/etc/localtime", "rb") as file:
            return str(zlib.crc32(file.read()))
    except FileNotFoundError:
        return "UTC"


def next_due(definition: Spec, after: float) -> float | None:
    return next(schedule_of(definition).after(after)) if "cron" in definition else None


def follow_clock(round: Round) -> None:
    """Work the due times out anew if the host's zone has changed, or its clock has been corrected."""
    back = (round.host.last_tick or 0) - round.now
    if back > 90:
        text = f"The last tick was at {stamp(round.now + back)}. No due time that has had its run will get another."
        alerts.notice(round, "clock", f"the clock went back by {span(back)}", text)
        delayed = (Run.waits == "retry") | (
            (Run.waits == "time") & Run.step.is_null(False)
        )  # not a time that was named
        Run.update(not_before=Run.not_before - back).where(delayed, Run.host == round.host.name).execute()
        Alert.update(next_try=0).where(Alert.next_try > 0, Alert.host == round.host.name).execute()
    if back > CLOCK_CORRECTION or round.host.zone != host_zone():
        for job in Job.select().where(Job.host == round.host.name, Job.next_due > round.now):
            try:
                if back > CLOCK_CORRECTION or (round.host.zone and "tz" not in job.spec):
                    job.change(next_due=next_due(job.spec, round.now))
            except Exception as error:
                _broken(round, job, error)
        round.host.change(zone=host_zone())


def make_due_runs(round: Round, limit: int, broken: set[int]) -> bool:
    """Deal with up to `limit` due jobs, and say whether there may be more. Those that fail join `broken`."""
    due = Job.select().where(Job.next_due <= round.now, Job.host == round.host.name)
    jobs = [job for job in due.order_by(Job.next_due, Job.id).limit(limit + len(broken)) if job.id not in broken]
    rows: list[dict[str, Any]] = []
    moved = defaultdict(list)
    for job in jobs:
        try:
            count, latest, following = schedule_of(job.spec).due(job.next_due or 0, round.now, policies.CATCH_UP_CAP)
            wanted = [] if job.paused else policies.catch_up(spec.get(job.spec, "catch_up"), latest, round.now)
        except Exception as error:  # such as a time zone that has left the system; the job stays due
            _broken(round, job, error)
            broken.add(job.id)
            continue
        if count > len(wanted):
            rows += _not_run(round, job, count - len(wanted), made_up=bool(wanted))
        for index, time in enumerate(wanted):
            if time > job.last_due or not _has_run(job, time):
                row = runs.of_job(job, time, round.now, another_waits=index > 0)
                if row["state"] == "skipped":  # it counts among the job's recent results
                    insert_rows(Run, rows)
                    rows.clear()
                    alerts.run_ended(round, Run.create(**row))
                else:
                    rows.append(row)
        moved[following, latest[-1]].append(job.id)
    insert_rows(Run, rows)
    for (following, last), ids in moved.items():
        highest = Case(None, [(Job.last_due > last, Job.last_due)], last)
        Job.update(next_due=following, last_due=highest).where(Job.id << ids).execute()
    return len(jobs) >= limit


def _has_run(job: Job, due: float) -> bool:
    return (
        Run.select().where(Run.job == job.name, Run.host == job.host, Run.due_at == due, Run.state != "missed").exists()
    )


def _not_run(round: Round, job: Job, times: int, made_up: bool) -> list[dict[str, Any]]:
    """One row stands for all these due times, however many."""
    row = runs.pending(job.host, job.spec, job.next_due or 0, round.now) | {"job": job.name, "times": times}
    if job.paused:
        last = Run.select().where(Run.job == job.name, Run.host == job.host).order_by(Run.id.desc()).first()
        if last and last.reason == PAUSED:
            last.change(times=last.times + times, ended_at=round.now)
            return []
        return [row | runs.never_ran("skipped", PAUSED, round.now)]
    row |= runs.never_ran("missed", f"{counted(times, 'due time')} passed while no tick ran", round.now)
    if made_up:
        return [row]
    alerts.run_ended(round, Run.create(**row))
    return []


def _broken(round: Round, job: Job, error: Exception) -> None:
    alerts.notice(round, f"job {job.name}", f"the job {job.name} cannot be scheduled", f"{error}\nDefine it again.")
