"""Due times as Debian's cron means them.

croniter reads the fields and picks the days. It is never shown a time zone, because it differs from cron when the
clocks change: cron runs a fixed-time job once on those nights, and lets a wildcard job follow the clock.
"""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import chain

from croniter import CroniterBadDateError, croniter

from tsbridge.errors import InvalidInput
from tsbridge.text import quoted, unknown

LONGEST = 1000
ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
WEEKDAYS = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"]
FIELDS = [
    ("minute", 0, 59, []),
    ("hour", 0, 23, []),
    ("day", 1, 31, []),
    ("month", 1, 12, MONTHS),
    ("weekday", 0, 7, WEEKDAYS),
]
ITEM = re.compile(r"(?:\*|(?P<low>[0-9]{1,2}|[a-z]{3})(?:-(?P<high>[0-9]{1,2}|[a-z]{3}))?)(?:/(?P<step>[0-9]{1,4}))?")


def _values(field: str, what: str, lowest: int, highest: int, names: list[str]) -> list[int]:
    """Spell a field out. croniter takes `9-9` for a star, wraps `22-2` around, and accepts much that is not cron."""
    numbers = {name: number for number, name in enumerate(names, lowest)}
    values: set[int] = set()
    for item in field.split(","):
        match = ITEM.fullmatch(item)
        ends = (
            [int(end) if end.isdigit() else numbers.get(end, -1) for end in match.group("low", "high") if end]
            if match
            else []
        )
        if not match or not all(lowest <= end <= highest for end in ends):
            raise InvalidInput(f"the {what} {quoted(item)} is not *, a number from {lowest} to {highest}, or a range")
        low, high = ends[0] if ends else lowest, ends[-1] if ends and (match["high"] or not match["step"]) else highest
        if match["high"] == "sun" and low:
            high = 7
        if low > high:
            raise InvalidInput(f"the {what} range {quoted(item)} runs backwards; write it as two ranges")
        if not int(match["step"] or 1):
            raise InvalidInput(f"the {what} {quoted(item)} has a step of 0")
        values.update(range(low, high + 1, int(match["step"] or 1)))
    return sorted(values)


class Schedule:
    def __init__(self, expression: str, tz: tzinfo) -> None:
        text = expression.strip().lower()
        fields = ALIASES.get(text, text).split()
        if text.startswith("@") and text not in ALIASES:
            raise InvalidInput(unknown("schedule", text, ALIASES))
        if len(fields) != 5 or len(text) > LONGEST:
            raise InvalidInput(f"{quoted(expression)} must have five fields (minute hour day month weekday)")
        minutes, hours, *rest = (_values(field, *kind) for field, kind in zip(fields, FIELDS, strict=True))
        day, month, weekday = (",".join(map(str, values)) for values in rest)
        self.tz = tz
        self.wildcard = fields[0][0] == "*" or fields[1][0] == "*"
        self.offsets = [hour * 3600 + minute * 60 for hour in hours for minute in minutes]
        # Both day fields must match if one begins with a star, and otherwise either.
        both = fields[2][0] == "*" or fields[4][0] == "*"
        self.days = [f"{day} {month} {weekday}"] if both else [f"{day} {month} *", f"* {month} {weekday}"]
        if _next_day(tuple(self.days), datetime(2000, 1, 1)) is None:
            raise InvalidInput(f"{quoted(expression)} can never be due: those months have no such day")

    def _times(self, day: datetime) -> list[float]:
        midnight = day.replace(tzinfo=self.tz)
        if midnight.utcoffset() == (midnight + timedelta(days=1)).utcoffset() == midnight.replace(fold=1).utcoffset():
            start = midnight.timestamp()
            if (midnight + timedelta(days=1, minutes=-1)).replace(fold=1).timestamp() == start + 86340:
                return [start + offset for offset in self.offsets]
        return sorted({time for offset in self.offsets for time in self._place(midnight + timedelta(seconds=offset))})

    def _place(self, wall: datetime) -> list[float]:
        """When a time on the clock happens, on a day that the clocks change."""
        first, second = wall.timestamp(), wall.replace(fold=1).timestamp()
        if first <= second:
            return [first, second] if self.wildcard else [first]
        while not self.wildcard and wall.timestamp() > wall.replace(fold=1).timestamp():
            wall += timedelta(minutes=1)
        return [] if self.wildcard else [wall.timestamp()]

    def _by_day(self, after: float) -> Iterator[list[float]]:
        day = datetime.fromtimestamp(after, self.tz).replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=None)
        found: datetime | None = day - timedelta(days=2)  # a clock change can carry a time over midnight
        while found and (found := _next_day(tuple(self.days), found)):
            times = self._times(found)
            if times := times[bisect_right(times, after) :]:
                after = times[-1]
                yield times

    def after(self, time: float) -> Iterator[float]:
        """Every due time later than `time`."""
        return chain.from_iterable(self._by_day(time))

    def due(self, first: float, now: float, keep: int) -> tuple[int, list[float], float]:
        """From `first` up to `now`: how many due times there were, the last `keep` of them, and the next one."""
        count, latest = 1, deque([first], maxlen=keep)
        for times in self._by_day(first):
            passed = bisect_right(times, now)
            count += passed
            latest.extend(times[max(0, passed - keep) : passed])
            if passed < len(times):
                return count, list(latest), times[passed]
        raise InvalidInput("the schedule has no further due time")


@lru_cache(maxsize=4096)
def _next_day(patterns: tuple[str, ...], after: datetime) -> datetime | None:
    days = []
    for pattern in patterns:
        try:
            days.append(croniter(f"0 0 {pattern}", after, day_or=False).get_next(datetime))
        except CroniterBadDateError:
            continue
    return min(days, default=None)
