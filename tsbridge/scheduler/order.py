"""The order in which ready runs start, for the cycle and the forecast."""

from tsbridge.db.models import Run
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.states import Precedence

Place = tuple[int, int, float, int]


def place_of(run: Run) -> Place:
    """The lower goes first. It is the same order as `READY_ORDER`."""
    return -run.priority, -run.precedence, run.ready_at, run.id


def after_waiting(run: Run) -> int:
    """The precedence of a run that has waited for another, so that a job with a pile of runs starves no other work."""
    return Precedence.ORDINARY.value if run.precedence == Precedence.SCHEDULED else run.precedence


def may_wait_in_line(run: Run, queue: QueueDefinition) -> bool:
    """In the spooler's own line: only if nothing can come up that the scheduler would have to decide first."""
    if run.job is None or run.parent is not None or run.is_catching_up:
        return False
    return not (run.definition.lock or run.definition.window or run.definition.after or queue.rate)
