"""Which new runs a job's overlap policy skips."""

from collections.abc import Iterable

from tsbridge.db import tuned
from tsbridge.db.models import Run
from tsbridge.jobs.definitions import Overlap
from tsbridge.states import OF_JOBS, Origin, State


def unfinished(host: str, job: str, with_backfills: bool) -> list[Run]:
    """The job's runs that have not ended: the active ones, and then those that wait, oldest first."""
    numbers = [run.id for run in tuned.ACTIVE_RUNS.rows(host=host) if run.job == job]
    active = [run for number in numbers for run in tuned.RUN_BY_ID.rows(id=number)]
    origins = [origin for origin in OF_JOBS if with_backfills or origin != Origin.BACKFILL]
    waiting = [run for each in origins for run in tuned.WAITING_OF_JOB.rows(host=host, job=job, origin=each.value)]
    return active + sorted(waiting, key=lambda run: run.id)


def may_be_skipped(run: Run) -> bool:
    """A back-fill, a file and a retry each have work of their own, which no other run does."""
    has_own_work = run.origin == Origin.BACKFILL or run.file or run.retry_of
    return run.definition.overlap in (Overlap.SKIP, Overlap.MERGE) and not has_own_work


def why_skipped(run: Run, earlier: Iterable[Run]) -> str | None:
    """Why its overlap policy skips a run, given the job's unfinished runs."""
    if not may_be_skipped(run):
        return None
    others = [other for other in earlier if other.origin != Origin.BACKFILL]
    if run.definition.overlap == Overlap.SKIP and others:
        return "an earlier run had not ended"
    if run.definition.overlap == Overlap.MERGE and any(_can_stand_for(other, run) for other in others):
        return "merged into the run that was waiting"
    return None


def _can_stand_for(waiting: Run, run: Run) -> bool:
    """Only a run that has yet to start, and will do the very same, can do another's work."""
    if waiting.state == State.RUNNING or waiting.is_part or (run.is_forced and not waiting.is_forced):
        return False
    if _is_given(waiting) or _is_given(run):
        return waiting.plan == run.plan and _has_same_values(waiting, run)
    return _has_same_values(waiting, run)


def _is_given(run: Run) -> bool:
    return run.plan is not None and run.plan.is_given


def _has_same_values(one: Run, other: Run) -> bool:
    return (one.variables or {}) == (other.variables or {}) and (one.params or {}) == (other.params or {})
