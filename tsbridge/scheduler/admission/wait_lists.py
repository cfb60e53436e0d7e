"""Names the lists in which blocked runs wait. A run's row has its list's `thing` and `group`.

The runs of one list are alike: while the first must go on waiting for the thing, so must the rest. So when a thing
changes, only the first run of each of its lists needs a look.
"""

from typing import NamedTuple

from tsbridge.db.models import Hold, Run
from tsbridge.states import Origin, Precedence

END = "end"  # of a run or a batch on this host; the group is its id or its name
TICK = "tick"  # what this host's cycles are not told of, so that each tick must look
DUE = "due"  # a run of a job; the group is its due time
WITH_MANY_LISTS = (END, DUE)
EVERYONE = "all"


class WaitList(NamedTuple):
    thing: str
    group: str = EVERYONE


def turn_of(job: str) -> str:
    return f"job {job}"


def news_of(job: str) -> str:
    """An end of one of its runs, an `ack`, or a look at its files. Each job that comes after it has a list."""
    return f"news {job}"


def due_times_of(job: str) -> str:
    return f"{DUE} {job}"


def for_due_time(job: str, due: float) -> WaitList:
    """Back-fills come by the thousand, and each needs a run for one due time."""
    return WaitList(due_times_of(job), f"{due:.0f}")


def for_turn(run: Run) -> WaitList:
    """Some runs of a job may pass its pause, its window or its locks, so those have lists of their own."""
    if run.precedence == Precedence.UNDER_WAY:
        group = "under way"
    elif run.is_part:
        group = "steps"
    elif run.is_unconditional:
        group = "forced"
    elif run.origin == Origin.BACKFILL:
        group = "back-fill"
    else:
        group = EVERYONE
    return WaitList(turn_of(str(run.job)), group)


def for_end_of_hold(hold: Hold) -> WaitList:
    return WaitList(f"hold {hold.id}")


def for_end(id_or_batch: int | str) -> WaitList:
    return WaitList(END, str(id_or_batch))
