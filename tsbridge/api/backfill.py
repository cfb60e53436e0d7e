"""Runs for due times in the past, and the holes that they leave when they fail."""

from dataclasses import dataclass
from itertools import islice, takewhile

from peewee import chunked

from tsbridge.db.fields import db
from tsbridge.db.holes import open_holes
from tsbridge.db.models import Job, Run
from tsbridge.db.statements import ROWS_AT_ONCE, insert, tuples
from tsbridge.errors import InvalidInput
from tsbridge.jobs import timing, triggers
from tsbridge.scheduler import new_runs, transitions
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import FAILURES, UNFINISHED, Origin, State
from tsbridge.text import zone

MOST_DUE_TIMES = 100_000


@dataclass(frozen=True)
class Cover:
    """A run that has filled a due time, or still may."""

    run: int
    state: State


def _bounds(job: Job, first_day: str, last_day: str) -> tuple[float, float]:
    place = zone(job.definition.tz)
    first, last = timing.beginning(first_day, place), timing.end(last_day, place)
    if last < first:
        raise InvalidInput(f"the back-fill ends on {last_day}, before it begins")
    return first, last


def due_times_between(job: Job, first_day: str, last_day: str, now: float) -> list[float]:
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


def covered(job: Job, times: list[float]) -> dict[float, Cover]:
    """Those of the due times that need no run."""
    if not times:
        return {}
    runs = Run.select(Run.due_at, Run.id, Run.state, Run.origin).where(
        Run.job == job.name,
        Run.due_at.between(times[0], times[-1]),
        Run.host == job.host,
        Run.origin != Origin.STEP,
    )
    found: dict[float, Cover] = {}
    for due, run, state, origin in tuples(runs.order_by(Run.due_at, Run.id)):
        if state == State.SUCCEEDED or state in UNFINISHED:
            found[due] = Cover(run, state)
            continue
        had_succeeded = due in found and found[due].state == State.SUCCEEDED
        if had_succeeded and origin == Origin.BACKFILL and state in FAILURES:
            del found[due]  # It was done again, and that may have undone the earlier work.
    return found


def make_runs(job: Job, times: list[float], now: float) -> dict[float, int]:
    """Return each due time's run. No overlap policy skips them, and the old due time sets no deadline."""
    ids = {}
    for part in chunked(times, ROWS_AT_ONCE):
        with db.atomic():  # Short transactions keep nobody else waiting.
            for due in part:
                ids[due] = insert(_new_run(job, due, now)).id
    return ids


def _new_run(job: Job, due: float, now: float) -> Run:
    return new_runs.new_run(job.host, job.definition, Origin.BACKFILL, due, now, job=job.name)


def give_up(cycle: Cycle, job: Job, times: list[float]) -> None:
    """Close the holes at these due times without filling them."""
    outcome = Outcome(State.SKIPPED, cycle.now, reason="its back-fill was given up")
    for due in times:
        run = transitions.never_ran(_new_run(job, due, cycle.now), outcome)
        cycle.alerts.run_ended(insert(run))  # That ends the reminders of its failure.


def holes_between(job: Job, first_day: str, last_day: str) -> list[float]:
    first, last = _bounds(job, first_day, last_day)
    return [hole.due_at for hole in open_holes(job.host) if hole.job == job.name and first <= hole.due_at <= last]
