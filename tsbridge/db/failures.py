"""The open failures: the one list of the work that has failed and is still undone.

A run that fails for good is opened in the transaction that ends it. It is closed only when a later run of the same work
succeeds or takes its place, or when a person acknowledges it or removes its job.
"""

from collections.abc import Iterator, Sequence

from peewee import SQL, Expression, chunked, fn

from tsbridge import sizes
from tsbridge.db import tuned
from tsbridge.db.models import IS_WHOLE, Run
from tsbridge.db.selection import with_ids
from tsbridge.db.statements import change, tuples
from tsbridge.db.tuned import IS_OPEN
from tsbridge.jobs import work
from tsbridge.jobs.definitions import AlertOn
from tsbridge.states import FAILURES, NOT_DONE, UNFINISHED, Origin, State

# Opening and closing


def record_end(run: Run) -> list[Run]:
    """For a run that has ended, and is not a step. Return the open failures that it has closed."""
    if _counts_as_failure(run):
        closed = [other for other in _open_of_same_work(run) if _takes_place_of(run, other)]
        change(run, is_open=True)
    elif settles_its_work(run):
        closed = [other for other in _open_of_same_work(run) if _makes_up_for(run, other)]
    else:
        return []
    for other in closed:
        change(other, is_open=None)
    if closed and run.key and not run.is_open:
        _stand_for_earlier_ones(run)
    return closed


def _stand_for_earlier_ones(success: Run) -> None:
    """A one-off that was submitted again counts for the batches of its earlier tries, as a retry does."""
    earlier = Run.work == success.work, Run.job.is_null(), Run.id < success.id
    Run.update(retried_as=success.id).where(*earlier, Run.retried_as.is_null(), Run.state << NOT_DONE).execute()


def has_failed(run: Run) -> bool:
    return run.clean_up_failed or (run.state in FAILURES and not run.is_partial)


def _counts_as_failure(run: Run) -> bool:
    """Not so for a one-off that never alerts, a job that has been removed, or work that a later run has done."""
    if not has_failed(run):
        return False
    if run.job is None:
        return run.definition.alert != AlertOn.NEVER
    return tuned.JOB.first(name=run.job, host=run.host) is not None and done_by(run, later_tries(run)) is None


def settles_its_work(run: Run) -> bool:
    """A guard that says no does not, since it may be saying no to what was left half done."""
    return run.state == State.SUCCEEDED and not run.is_partial


def _open_of_same_work(run: Run) -> list[Run]:
    if run.work is None:
        return []
    if run.job is None:
        return tuned.OPEN_OF_ONE_OFFS_WORK.rows(host=run.host, work=run.work)
    other_work = work.USUAL if run.origin == Origin.BACKFILL else work.of_backfill(run.due_at)
    found = tuned.OPEN_OF_JOBS_WORK.rows(host=run.host, job=run.job, work=run.work, other_work=other_work)
    return [other for other in found if other.work == run.work or _have_same_due_time(run, other)]


def _have_same_due_time(one: Run, other: Run) -> bool:
    """So a back-fill and an ordinary run do the same work, though they name it differently."""
    return one.due_at == other.due_at and not one.is_ad_hoc and not other.is_ad_hoc


def _takes_place_of(run: Run, failure: Run) -> bool:
    """Only a back-fill takes a back-fill's, or the next ordinary success would close it."""
    return run.origin == Origin.BACKFILL or failure.origin != Origin.BACKFILL


def _makes_up_for(success: Run, failure: Run) -> bool:
    """A job that cannot keep up misses and succeeds by turns. It has made up for that once it stops falling behind."""
    if success.id < failure.id:
        return False
    was_waiting = success.origin == Origin.SCHEDULE and success.due_at < (failure.ended_at or 0)
    if failure.state != State.MISSED or not was_waiting:
        return True
    later = Run.select(Run.id).where(Run.job == success.job, Run.host == success.host, Run.id > success.id)
    return not later.where(Run.origin == Origin.SCHEDULE, Run.state << UNFINISHED).exists()


def acknowledge(ids: Sequence[int], signature: str) -> None:
    Run.update(is_open=None, acked_by=signature).where(with_ids(ids)).execute()


def close_of_jobs(host: str, jobs: Sequence[str]) -> None:
    """For jobs that are being removed."""
    for part in chunked(jobs, sizes.NAMES_AT_ONCE):
        Run.update(is_open=None).where(IS_OPEN, Run.host == host, Run.job << part).execute()


# Reading


def of(host: str, job: str | None) -> tuple[Expression, ...]:
    """Selects those of a job, or with None those of one-offs, for `ids`, `latest` and `exist`."""
    return IS_OPEN, Run.host == host, Run.job == job


def ids(*which: Expression) -> list[int]:
    """Oldest first."""
    return sorted(number for (number,) in tuples(Run.select(Run.id).where(*which)))


def latest(*which: Expression, most: int = 1) -> list[Run]:
    """The newest first. Adding 0 keeps the database from going back through the whole history."""
    newest = tuples(Run.select(Run.id).where(*which).order_by((Run.id + 0).desc()).limit(most))
    return [run for (number,) in newest for run in tuned.RUN_BY_ID.rows(id=number)]


def exist(*which: Expression) -> bool:
    return bool(Run.select(Run.id).where(*which).exists())


def counts(host: str) -> dict[str | None, int]:
    """By job, and under None those of one-offs."""
    return dict(tuples(Run.select(Run.job, fn.COUNT(SQL("*"))).where(IS_OPEN, Run.host == host).group_by(Run.job)))


def later_tries(run: Run) -> list[Run]:
    """The later runs of the same work, the newest first, back to the latest that did it."""
    tries = []
    for query in _later_of_same_work(run):
        for other in query:
            tries.append(other)
            if settles_its_work(other):
                break
    return sorted(set(tries), key=lambda other: -other.id)


def _later_of_same_work(run: Run) -> Iterator[Iterator[Run]]:
    if run.work is not None:
        yield _newest_first(run, Run.work == run.work)
    if run.job and not run.is_ad_hoc:
        yield _newest_first(run, ~Run.is_ad_hoc, Run.due_at == run.due_at, IS_WHOLE)


def _newest_first(run: Run, *which: Expression) -> Iterator[Run]:
    """Without those that were skipped. Most searches end in the first page."""
    has_tried = Run.state != State.SKIPPED
    later = Run.select().where(Run.job == run.job, Run.id > run.id, Run.host == run.host, has_tried, *which)
    later = later.order_by(Run.id.desc()).limit(sizes.TRIES_AT_ONCE)
    page = list(later)
    while page:
        yield from page
        page = list(later.where(Run.id < page[-1].id)) if len(page) == sizes.TRIES_AT_ONCE else []


def done_by(run: Run, tries: Sequence[Run]) -> Run | None:
    """Of its later tries, the one that has done the work of a run that did not succeed."""
    if run.is_open or run.state == State.SUCCEEDED:
        return None
    for other in tries:
        completes_a_part = run.is_partial and other.retry_of is not None and other.state == State.SUCCEEDED
        if settles_its_work(other) or completes_a_part:
            return other
    return None
