"""The due times that a job's schedule keys come to, in one time zone."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from heapq import merge
from itertools import chain, count, groupby, repeat
from operator import itemgetter

from tsbridge.jobs import cron
from tsbridge.jobs.timing import Days
from tsbridge.text import DAY, LATEST_TIME

MOST_HOLIDAYS_IN_A_ROW = 3660  # After that many, `not_on` is taken to cover the whole schedule.


@dataclass(frozen=True)
class Interval:
    """Due times a fixed length apart. Each is counted from the anchor, so they cannot drift."""

    seconds: int
    anchor: datetime  # in the job's zone

    def chunks(self, after: float) -> Iterator[list[float]]:
        """Begins at or a little before `after`."""
        origin = self.anchor.timestamp() if cron.every_pass(self.anchor) else cron.once(self.anchor)
        first = math.floor((after - origin) / self.seconds) - 1
        if self.seconds % DAY == 0:
            # Adding to a datetime keeps its time on the clock.
            for number in count(first):
                yield [cron.once(self.anchor + timedelta(seconds=number * self.seconds))]
        in_a_day = math.ceil(DAY / self.seconds)
        for start in count(first, in_a_day):
            yield [origin + number * self.seconds for number in range(start, start + in_a_day)]


@dataclass(frozen=True, eq=False)
class Timetable:
    zone: tzinfo
    expressions: tuple[cron.Expression, ...]
    interval: Interval | None
    first: float
    last: float
    holidays: tuple[Days, ...]

    def chunks(self, after: float) -> Iterator[list[float]]:
        """Every due time later than `after`, holidays included.

        They come in sorted lists of about a day, so that the years that a wrong clock jumps are quick to count.
        """
        after = max(after, self.first - 1)
        last = min(self.last, LATEST_TIME)
        source = self.interval.chunks(after) if self.interval else self._cron_chunks(after)
        for times in source:
            if wanted := times[bisect_right(times, after) : bisect_right(times, last)]:
                after = wanted[-1]
                yield wanted
            if bisect_left(times, last) < len(times):
                return

    def _cron_chunks(self, after: float) -> Iterator[list[float]]:
        # A change of the clocks can carry one of yesterday's times over midnight.
        before_yesterday = datetime.combine(self.date_of(after), datetime.min.time()) - 2 * cron.DAY
        days = [zip(expression.days(before_yesterday), repeat(expression)) for expression in self.expressions]
        for day, due in groupby(merge(*days, key=itemgetter(0)), key=itemgetter(0)):
            lists = [expression.times_on(day, self.zone) for _, expression in due]
            yield lists[0] if len(lists) == 1 else sorted(set(chain(*lists)))

    def next_due(self, after: float) -> float | None:
        """It may be on a holiday: the tick has to record those."""
        return next(chain.from_iterable(self.chunks(after)), None)

    def due_times(self, after: float) -> Iterator[float]:
        """The due times that get a run."""
        holidays_in_a_row = 0
        for times in self.chunks(after):
            if not self.is_holiday(times[0]) or not self.is_holiday(times[-1]):
                holidays_in_a_row = 0
                yield from (time for time in times if not self.is_holiday(time))
                continue
            holidays_in_a_row += 1
            if holidays_in_a_row > MOST_HOLIDAYS_IN_A_ROW:
                return

    def date_of(self, time: float) -> date:
        return datetime.fromtimestamp(time, self.zone).date()

    def is_holiday(self, time: float) -> bool:
        if not self.holidays:
            return False
        day = self.date_of(time)
        return any(day in days for days in self.holidays)
