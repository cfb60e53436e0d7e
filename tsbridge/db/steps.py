"""Converts the row of a finished step to the result that its chain's rules see."""

from tsbridge.chains.evaluate import STOPPED_STEP, completed
from tsbridge.chains.state_machine import Ending
from tsbridge.db.models import Run
from tsbridge.states import SkippedBy, State, exit_status


def ending_of(step: Run) -> Ending:
    """How a step that has ended looks to its chain."""
    if step.skipped_by == SkippedBy.DEPENDENCY:
        return Ending(STOPPED_STEP, is_blocked=True)
    if step.state == State.SKIPPED:
        return Ending(completed(0))
    seen_as = STOPPED_STEP if step.state == State.CANCELLED else completed(exit_status(step.state, step.exit_code))
    return Ending(seen_as, _began_at(step), outputs=step.outputs or {}, secrets=step.secrets or ())


def _began_at(step: Run) -> float | None:
    """In doubt a step has begun, since a needless clean-up does less harm than one that is left out."""
    if step.started_at is not None:
        return step.started_at
    is_marked = step.cause is not None and step.cause.is_marked
    if is_marked or step.attempt > 1 or step.state == State.LOST:
        return step.ended_at
    return None
