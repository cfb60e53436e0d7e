"""Finds an earlier failed attempt at a run's work, so that `only_if` cannot turn it into a skip."""

from collections.abc import Iterator

from tsbridge.db.models import Attempt, Run, is_step_in
from tsbridge.db.reads import tries_up_to
from tsbridge.states import Kind, State


def standing_failure(run: Run) -> Attempt | None:
    """The latest attempt that began this run's work, unless the work has succeeded or had nothing to do."""
    for each in _tries(run):
        if each.state == State.SUCCEEDED:
            return None
        if latest := _latest_begun(each):
            return None if latest.state == State.SKIPPED else latest
    return None


def _latest_begun(run: Run) -> Attempt | None:
    if run.attempt == 1 and run.ended_at is None:
        return None
    has_begun = Attempt.started_at.is_null(False) & (Attempt.state != State.MISSED)
    latest: Attempt | None = Attempt.select().where(Attempt.run == run.id, has_begun).order_by(-Attempt.number).first()
    return latest


def _tries(run: Run) -> Iterator[Run]:
    """The run and the rows that stood for its work before it, the latest first."""
    if not run.is_part:
        yield from tries_up_to(run)
        return
    for chain in _tries(Run.get_by_id(run.parent)):
        if run.kind == Kind.STEP:
            steps = is_step_in(chain.id), Run.step == run.step
            yield from Run.select().where(*steps).order_by(Run.id.desc())
        elif chain.id == run.parent:
            yield run
        else:  # another list may have the same item elsewhere; adding 0 keeps the database to the index of keys
            yield from Run.select().where(Run.key_hash == run.key_hash, Run.parent + 0 == chain.id)
