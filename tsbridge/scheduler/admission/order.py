"""The order in which ready runs start, for the cycle and the forecast."""

from tsbridge.db.models import Run
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.states import Origin, Precedence

Place = tuple[int, int, float, int]


def place_of(run: Run) -> Place:
    """The lower goes first. It is the same order as `READY_ORDER`."""
    return -run.priority, -run.precedence, run.ready_at, run.id


def after_waiting(run: Run) -> int:
    """The precedence of a run that has waited for another, so that a job with a pile of runs starves no other work."""
    return Precedence.ORDINARY.value if run.precedence == Precedence.SCHEDULED else run.precedence


def has_own_worker(run: Run) -> bool:
    """A job's run that its schedule or a person asked for does, so that the spooler shows its name.

    Runs for files, back-fills and followers come by the thousand, and share workers as steps and one-offs do.
    """
    return run.origin in (Origin.SCHEDULE, Origin.REQUEST) and not run.file and not run.caused_by


def may_wait_in_line(run: Run, queue: QueueDefinition) -> bool:
    """In the spooler's own line: only if nothing can come up that the scheduler would have to decide first."""
    if not has_own_worker(run) or run.is_catching_up:
        return False
    return not (run.definition.lock or run.definition.window or run.definition.after or queue.rate)
