"""Makes runs for a job's past due times, or acknowledges those that failed."""

from dataclasses import dataclass
from datetime import date, datetime
from itertools import islice, takewhile

from peewee import chunked

from tsbridge import sizes
from tsbridge.api.base import Base
from tsbridge.api.steer.ack import acknowledge
from tsbridge.db import failures, lookup
from tsbridge.db.acts import Actor
from tsbridge.db.fields import db
from tsbridge.db.models import Job, Run
from tsbridge.db.statements import insert, tuples
from tsbridge.errors import InvalidInput
from tsbridge.jobs import timing, triggers, values
from tsbridge.scheduler.triggers import new_runs
from tsbridge.states import FAILURES, UNFINISHED, Origin, State
from tsbridge.text import zone

MOST_DUE_TIMES = 100_000


@dataclass(frozen=True)
class BackfilledTime:
    due_at: datetime
    run: int | None  # a dry run makes none
    passed_over: State | None = None  # if it had that run already, its state


class Backfills(Base):
    def backfill(
        self, name: str, first: date | str, last: date | str, *, again: bool = False, dry_run: bool = False
    ) -> list[BackfilledTime]:
        """Make a run for each due time from the first day to the last, oldest first.

        Those that succeeded or are unfinished are passed over, unless `again` is given.
        """
        with self._changing() as (home, host), home.lock("backfill"):
            job = lookup.find_job(host.name, name)
            times = _due_times(job, first, last, home.now())
            covered = {} if again else _covered(job, times)
            made = {}
            wanted = [] if dry_run else [time for time in times if time not in covered]
            for part in chunked(wanted, sizes.ROWS_AT_ONCE):
                with db.atomic():  # Short transactions keep nobody else waiting.
                    for due in part:
                        made[due] = insert(_new_run(job, due, home.now())).id
                    Actor().record_runs(
                        home.now(), "backfill", [made[due] for due in part], [f"from {first} to {last}"]
                    )
            place = zone(job.definition.tz)
        return [covered.get(due) or BackfilledTime(datetime.fromtimestamp(due, place), made.get(due)) for due in times]

    def give_up_backfill(
        self, name: str, first: date | str, last: date | str, *, dry_run: bool = False
    ) -> list[datetime]:
        """Acknowledge the back-fills of these days that are open failures, and return their due times."""
        with self._changing() as (home, host):
            job = lookup.find_job(host.name, name)
            failed = Run.select(Run.id, Run.due_at).where(*failures.of(job.host, name), Run.origin == Origin.BACKFILL)
            holes = dict(tuples(failed.where(Run.due_at.between(*_bounds(job, first, last)))))
            if not dry_run:
                acknowledge(sorted(holes), Actor(f"its back-fill from {first} to {last} was given up"), home.now())
            return [datetime.fromtimestamp(due, zone(job.definition.tz)) for due in sorted(holes.values())]


def _bounds(job: Job, first_day: date | str, last_day: date | str) -> tuple[float, float]:
    place = zone(job.definition.tz)
    with values.at("from"):
        first = timing.beginning(timing.check_moment(first_day), place)
    with values.at("to"):
        last = timing.end(timing.check_moment(last_day), place)
    if last < first:
        raise InvalidInput(f"the back-fill ends on {last_day}, before it begins")
    return first, last


def _due_times(job: Job, first_day: date | str, last_day: date | str, now: float) -> list[float]:
    """Both ends are included. What the schedule has yet to come to is left to it."""
    definition = job.definition
    trigger = triggers.of(definition, job.scheduled_at)
    if not trigger.has_times:
        raise InvalidInput(f"the job {job.name} has no schedule to back-fill")
    if not definition.enabled:
        raise InvalidInput(f"the job {job.name} is disabled; run: tsbridge set {job.name} --enabled")
    first, last = _bounds(job, first_day, last_day)
    if first > now:
        raise InvalidInput(f"{first_day} has not come yet")
    last = min(last, now)
    if job.next_due is not None:
        last = min(last, job.next_due - 1)
    wanted = takewhile(lambda time: time <= last, trigger.due_times(first - 1))
    times = list(islice(wanted, MOST_DUE_TIMES + 1))
    if len(times) > MOST_DUE_TIMES:
        raise InvalidInput(f"those days have more than the limit of {MOST_DUE_TIMES:,} due times; take fewer at once")
    return times


def _covered(job: Job, times: list[float]) -> dict[float, BackfilledTime]:
    """Those of the due times that need no run."""
    if not times:
        return {}
    runs = Run.select(Run.due_at, Run.id, Run.state, Run.origin).where(
        Run.job == job.name,
        Run.due_at.between(times[0], times[-1]),
        Run.host == job.host,
        Run.origin != Origin.STEP,
    )
    found: dict[float, BackfilledTime] = {}
    for due, run, state, origin in tuples(runs.order_by(Run.due_at, Run.id)):
        if state == State.SUCCEEDED or state in UNFINISHED:
            found[due] = BackfilledTime(datetime.fromtimestamp(due, zone(job.definition.tz)), run, state)
            continue
        had_succeeded = due in found and found[due].passed_over == State.SUCCEEDED
        if had_succeeded and origin == Origin.BACKFILL and state in FAILURES:
            del found[due]  # It was done again, and that may have undone the earlier work.
    return found


def _new_run(job: Job, due: float, now: float) -> Run:
    """No overlap policy skips it, and the old due time sets no deadline."""
    return new_runs.new_run(job.host, job.definition, Origin.BACKFILL, due, now, job=job.name)
