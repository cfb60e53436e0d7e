"""Sorts the due times that have passed into those that may run, and those that a pause or a holiday excuses."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import chain

from tsbridge.db.holds import in_force
from tsbridge.db.models import Hold
from tsbridge.jobs.schedules import MOST_WAITING
from tsbridge.jobs.timetable import Timetable
from tsbridge.states import SkippedBy


@dataclass
class Excused:
    """Due times that are skipped for one reason."""

    skipped_by: SkippedBy
    day: date | None  # of a holiday
    first: float
    count: int = 0

    @property
    def reason(self) -> str:
        return f"{self.day} is in not_on" if self.day else "the job was paused"


@dataclass
class Passed:
    last: float  # the latest due time that has passed
    following: float | None = None  # the first that has not
    excused: list[Excused] = field(default_factory=list)

    # These are of the due times that are not excused.
    count: int = 0
    first: float = 0
    latest: list[float] = field(default_factory=list)

    def add(self, times: list[float]) -> None:
        if not self.count:
            self.first = times[0]
        self.count += len(times)
        self.latest = (self.latest + times[-MOST_WAITING:])[-MOST_WAITING:]

    def excuse(self, time: float, skipped_by: SkippedBy, day: date | None = None) -> None:
        if not self.excused or (self.excused[-1].skipped_by, self.excused[-1].day) != (skipped_by, day):
            self.excused.append(Excused(skipped_by, day, time))
        self.excused[-1].count += 1


def sort_out(timetable: Timetable, first: float, now: float, pauses: Sequence[Hold]) -> Passed:
    """Take `first`, which may be of a schedule that the job no longer has, and all due times from it up to `now`.

    Each is judged by how things stood at that time, and not by how they stand when a tick gets to it.
    """
    passed = Passed(last=first)
    for times in chain([[first]], timetable.chunks(first)):
        gone = bisect_right(times, now)
        if gone:
            passed.last = times[gone - 1]
            _judge(passed, times[:gone], timetable, pauses)
        if gone < len(times):
            passed.following = times[gone]
            break
    return passed


def _judge(passed: Passed, times: list[float], timetable: Timetable, pauses: Sequence[Hold]) -> None:
    if not pauses and not timetable.is_holiday(times[0]) and not timetable.is_holiday(times[-1]):
        passed.add(times)
        return
    for time in times:
        if in_force(pauses, time):
            passed.excuse(time, SkippedBy.PAUSE)
        elif timetable.is_holiday(time):
            passed.excuse(time, SkippedBy.HOLIDAY, timetable.date_of(time))
        else:
            passed.add([time])
