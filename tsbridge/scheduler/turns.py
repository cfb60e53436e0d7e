"""How the runs of one job take turns."""

from collections import Counter
from collections.abc import Iterable

from tsbridge.db.models import Run
from tsbridge.db.reads import RUN_BY_ID
from tsbridge.db.statements import Statement, given
from tsbridge.jobs.definitions import Overlap
from tsbridge.states import ACTIVE, Origin, State, Waits

# A further condition on the job could lead the database to the index of that job's whole history.
_IS_ACTIVE = (Run.state << ACTIVE) & (Run.host == given("host"))
_ACTIVE = Statement(Run, lambda: Run.select(Run.id, Run.job).where(_IS_ACTIVE))
_ACTIVE_ORIGINS = Statement(Run, lambda: Run.select(Run.job, Run.origin).where(_IS_ACTIVE))
_OF_JOB = (Run.job == given("job")) & (Run.host == given("host"))
_WAITING = Statement(Run, lambda: Run.select().where(_OF_JOB, Run.waits << list(Waits), Run.origin != given("but")))
_FIRST = Statement(
    Run,
    lambda: (
        Run.select(Run.id, Run.host, Run.waits, Run.origin, Run.precedence, Run.is_catching_up)
        .where(_OF_JOB, Run.waits == given("waits"), Run.origin != given("but"))
        .order_by(Run.id)
        .limit(1)
    ),
)
_CATCHING_UP = Statement(
    Run,
    lambda: (
        Run.select(Run.id)
        .where(Run.origin == Origin.SCHEDULE, Run.waits == Waits.TURN, Run.is_catching_up)
        .where(Run.host == given("host"), Run.queue == given("queue"))
        .limit(1)
    ),
)
_RETRYING = Statement(Run, lambda: Run.select(Run.id).where(_OF_JOB, Run.waits == Waits.RETRY))


def keeps_a_place(host: str, queue: str) -> bool:
    """Whether a run that is catching up waits for its turn, and will then go before the queue's later due times."""
    return bool(_CATCHING_UP.tuples(host=host, queue=queue))


def active_counts(host: str) -> Counter[str]:
    """How many runs of each job are queued or running."""
    return Counter(job for _, job in _ACTIVE.tuples(host=host) if job)


def scheduled_counts(host: str) -> Counter[str]:
    """The same, of the runs that its schedule has made."""
    return Counter(job for job, origin in _ACTIVE_ORIGINS.tuples(host=host) if origin == Origin.SCHEDULE)


def retrying(host: str, job: str) -> int:
    """A run that waits for a retry keeps its turn."""
    return len(_RETRYING.tuples(host=host, job=job))


def unfinished(host: str, job: str, with_backfills: bool) -> list[Run]:
    """The job's runs that have not ended: the active ones, and then those that wait, oldest first."""
    active = [run for number, name in _ACTIVE.tuples(host=host) if name == job for run in RUN_BY_ID.rows(id=number)]
    left_out = "" if with_backfills else Origin.BACKFILL.value
    return active + sorted(_WAITING.rows(host=host, job=job, but=left_out), key=lambda run: run.id)


def _first(host: str, job: str, waits: Iterable[Waits]) -> Run | None:
    """The oldest that waits in one of these ways. Back-fills come after all others."""
    for left_out in (Origin.BACKFILL.value, ""):
        found = [run for each in waits for run in _FIRST.rows(host=host, job=job, waits=each.value, but=left_out)]
        if found:
            return min(found, key=lambda run: run.id)
    return None


def next_set_aside(host: str, job: str) -> Run | None:
    return _first(host, job, [Waits.TURN])


def next_to_start(host: str, job: str) -> Run | None:
    return _first(host, job, [Waits.SLOT, Waits.TURN])


def why_skipped(run: Run, earlier: Iterable[Run]) -> str | None:
    """Why its overlap policy skips a run, given the job's unfinished runs."""
    if run.origin == Origin.BACKFILL:
        return None
    others = [other for other in earlier if other.origin != Origin.BACKFILL]
    if run.definition.overlap == Overlap.SKIP and others:
        return "an earlier run had not ended"
    if run.definition.overlap == Overlap.MERGE and any(_can_stand_for(other, run) for other in others):
        return "merged into the run that was waiting"
    return None


def _can_stand_for(waiting: Run, run: Run) -> bool:
    """Only a run that has yet to start, and will do the very same, can do another's work."""
    if waiting.state == State.RUNNING or waiting.parent or (run.is_forced and not waiting.is_forced):
        return False
    if _is_given(waiting) or _is_given(run):
        return waiting.plan == run.plan and _has_same_values(waiting, run)
    return _has_same_values(waiting, run)


def _is_given(run: Run) -> bool:
    return run.plan is not None and run.plan.is_given


def _has_same_values(one: Run, other: Run) -> bool:
    return (one.variables or {}) == (other.variables or {}) and (one.params or {}) == (other.params or {})
