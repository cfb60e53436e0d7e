"""Sorts the due times that have elapsed into those that may run, and those that a pause or a holiday excuses."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date

from tsbridge import sizes
from tsbridge.db.holds import in_force
from tsbridge.db.models import Hold
from tsbridge.jobs.triggers import Chunks, Trigger
from tsbridge.states import SkippedBy


@dataclass
class Excused:
    """Due times that are skipped for one reason: this holiday, or else a pause."""

    holiday: date | None
    first: float
    count: int = 0

    @property
    def skipped_by(self) -> SkippedBy:
        return SkippedBy.HOLIDAY if self.holiday else SkippedBy.PAUSE

    @property
    def reason(self) -> str:
        return f"{self.holiday} is in not_on" if self.holiday else "the job was paused"


@dataclass
class Elapsed:
    earliest: float = 0  # of the due times that have elapsed
    cursor: float = 0  # the latest of them
    next_look: float | None = None  # the first that has not
    excused: list[Excused] = field(default_factory=list)

    # These are of the due times that are not excused.
    count: int = 0
    first: float = 0
    latest: list[float] = field(default_factory=list)

    def add(self, times: list[float]) -> None:
        if not self.count:
            self.first = times[0]
        self.count += len(times)
        self.latest = (self.latest + times)[-sizes.WAITING_DUE_TIMES :]

    def excuse(self, time: float, holiday: date | None) -> None:
        if not self.excused or self.excused[-1].holiday != holiday:
            self.excused.append(Excused(holiday, time))
        self.excused[-1].count += 1


def sort_out(trigger: Trigger, found: Chunks, now: float, pauses: Sequence[Hold]) -> Elapsed:
    """Each due time is judged by how things stood at that time, and not by how they stand when a tick gets to it."""
    elapsed = Elapsed()
    for times in found:
        if gone := times[: bisect_right(times, now)]:
            elapsed.earliest = elapsed.earliest or gone[0]
            elapsed.cursor = gone[-1]
            _judge(elapsed, gone, trigger, pauses)
        if len(gone) < len(times):
            elapsed.next_look = times[len(gone)]
            break
    return elapsed


def _judge(elapsed: Elapsed, times: list[float], trigger: Trigger, pauses: Sequence[Hold]) -> None:
    if not pauses and not trigger.holiday(times[0]) and not trigger.holiday(times[-1]):
        elapsed.add(times)
        return
    for time in times:
        if in_force(pauses, time):
            elapsed.excuse(time, None)
        elif holiday := trigger.holiday(time):
            elapsed.excuse(time, holiday)
        else:
            elapsed.add([time])
