"""Cron expressions: the fields as Debian's cron means them, and `L`, `W` and `#` besides.

croniter picks the days. It is never shown a time zone, because it differs from cron when the clocks change: cron runs a
fixed-time job once on those nights, and lets a wildcard job follow the clock.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import cached_property, lru_cache
from itertools import product

from tsbridge.errors import InvalidInput
from tsbridge.text import quoted, unknown

LONGEST = 1000
DAY = timedelta(days=1)
REBOOT = "@reboot"
ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
NUMBER_OR_NAME = "[0-9]{1,2}|[a-z]{3}"
ITEM = re.compile(rf"(?:\*|(?P<low>{NUMBER_OR_NAME})(?:-(?P<high>{NUMBER_OR_NAME}))?)(?:/(?P<step>[0-9]{{1,4}}))?")


@dataclass(frozen=True)
class Unit:
    """What one of the five fields counts."""

    name: str
    lowest: int
    highest: int
    names: tuple[str, ...] = ()
    other_forms: str = ""

    def number(self, word: str, item: str) -> int:
        if word in self.names:
            return self.lowest + self.names.index(word)
        if word.isdigit() and self.lowest <= int(word) <= self.highest:
            return int(word)
        raise self.error(item)

    def error(self, item: str) -> InvalidInput:
        forms = f"*, a number from {self.lowest} to {self.highest}, {self.other_forms}or a range"
        return InvalidInput(f"the {self.name} {quoted(item)} is not {forms}")


MINUTE = Unit("minute", 0, 59)
HOUR = Unit("hour", 0, 23)
DAY_OF_MONTH = Unit("day", 1, 31, other_forms="a form like L, LW or 15W, ")
MONTH = Unit("month", 1, 12, ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"))
WEEKDAY = Unit("weekday", 0, 7, ("sun", "mon", "tue", "wed", "thu", "fri", "sat"), "a form like 5L or tue#2, ")
UNITS = (MINUTE, HOUR, DAY_OF_MONTH, MONTH, WEEKDAY)


@dataclass(frozen=True)
class Field:
    unit: Unit
    text: str
    values: tuple[int, ...]  # of its ordinary items
    special: tuple[str, ...]  # its other items, each in one spelling: L, LW, 15W, 5L or 2#2
    portable: str  # its ordinary items, spelt so that every cron reads them alike

    @property
    def begins_with_star(self) -> bool:
        return self.text.startswith("*")

    @property
    def is_complete(self) -> bool:
        if self.unit is WEEKDAY:
            return len(self.values) == len(WEEKDAY.names)
        return len(self.values) == self.unit.highest - self.unit.lowest + 1

    @property
    def alternatives(self) -> list[str]:
        """Spelt out for croniter, which takes `9-9` for a star, and cannot mix the special items with others."""
        if self.is_complete:
            return ["*"]
        if self.values:
            return [",".join(map(str, self.values)), *self.special]
        return list(self.special)


def _read_field(text: str, unit: Unit) -> Field:
    values: set[int] = set()
    special = []
    portable = []
    for item in text.split(","):
        if form := _special_form(item, unit):
            special.append(form)
            continue
        numbers, spelling = _read_range(item, unit)
        values.update(numbers)
        portable.append(spelling)
    if unit is WEEKDAY:
        values = {value % 7 for value in values}
    return Field(unit, text, tuple(sorted(values)), tuple(special), ",".join(portable))


def _special_form(item: str, unit: Unit) -> str | None:
    if unit is DAY_OF_MONTH:
        if item in ("l", "lw"):
            return item.upper()
        if match := re.fullmatch("([0-9]{1,2})w", item):
            return f"{unit.number(match[1], item)}W"
    if unit is WEEKDAY:
        if match := re.fullmatch(f"({NUMBER_OR_NAME})l|l({NUMBER_OR_NAME})", item):
            return f"{unit.number(match[1] or match[2], item) % 7}L"
        if match := re.fullmatch(f"({NUMBER_OR_NAME})#([1-5])", item):
            return f"{unit.number(match[1], item) % 7}#{match[2]}"
    return None


def _read_range(item: str, unit: Unit) -> tuple[range, str]:
    """The item's values, and its portable spelling."""
    match = ITEM.fullmatch(item)
    if not match:
        raise unit.error(item)
    step = int(match["step"] or 1)
    if step == 0:
        raise InvalidInput(f"the {unit.name} {quoted(item)} has a step of 0")
    if not match["low"]:
        return range(unit.lowest, unit.highest + 1, step), item
    low = unit.number(match["low"], item)
    if not match["high"] and not match["step"]:
        return range(low, low + 1), item
    if not match["high"] or (unit is WEEKDAY and match["high"] == "sun" and low > 0):
        steps = f"/{step}" if match["step"] else ""
        return range(low, unit.highest + 1, step), f"{low}-{unit.highest}{steps}"
    high = unit.number(match["high"], item)
    if low > high:
        raise InvalidInput(f"the {unit.name} range {quoted(item)} runs backwards; write it as two ranges")
    return range(low, high + 1, step), item


@dataclass(frozen=True)
class Expression:
    minute: Field
    hour: Field
    day: Field
    month: Field
    weekday: Field

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.minute, self.hour, self.day, self.month, self.weekday

    @property
    def follows_clock(self) -> bool:
        return self.minute.begins_with_star or self.hour.begins_with_star

    @property
    def needs_both_day_fields(self) -> bool:
        return self.day.begins_with_star or self.weekday.begins_with_star

    @property
    def portable(self) -> str | None:
        """The spelling that every cron reads alike, unless it needs what cron lacks."""
        if self.day.special or self.weekday.special:
            return None
        return " ".join(field.portable for field in self.fields)

    def days(self, after: datetime) -> Iterator[datetime]:
        """The midnights of its days, without a zone."""
        while found := self._next_day(after):
            yield found
            after = found

    def times_on(self, day: datetime, zone: tzinfo) -> list[float]:
        midnight = day.replace(tzinfo=zone)
        if not _clocks_change(midnight):
            start = midnight.timestamp()
            return [start + offset for offset in self._offsets]
        times: set[float] = set()
        for offset in self._offsets:
            on_the_clock = midnight + timedelta(seconds=offset)
            times.update(every_pass(on_the_clock) if self.follows_clock else [once(on_the_clock)])
        return sorted(times)

    @cached_property
    def _offsets(self) -> list[int]:
        return [hour * 3600 + minute * 60 for hour in self.hour.values for minute in self.minute.values]

    @cached_property
    def _day_patterns(self) -> list[tuple[str, str]]:
        """Pairs of day and weekday. A date that fits both halves of any pair is due."""
        days, weekdays = self.day.alternatives, self.weekday.alternatives
        if self.needs_both_day_fields:
            return list(product(days, weekdays))
        return [*product(days, ["*"]), *product(["*"], weekdays)]

    def _next_day(self, after: datetime) -> datetime | None:
        if self.month.is_complete and ("*", "*") in self._day_patterns:
            return after + DAY  # The commonest schedules need not wait 36 ms for croniter's import.
        month = self.month.alternatives[0]
        found = [_next_match(day, month, weekday, after) for day, weekday in self._day_patterns]
        return min(filter(None, found), default=None)


def is_reboot(expression: str) -> bool:
    return expression.strip().lower() == REBOOT


@lru_cache(maxsize=1024)
def parse(expression: str) -> Expression:
    """Read any expression but `@reboot`, which has no fields."""
    text = expression.strip().lower()
    if text.startswith("@") and text not in ALIASES:
        raise InvalidInput(unknown("schedule", text, [*ALIASES, REBOOT]))
    words = ALIASES.get(text, text).split()
    if len(words) != len(UNITS) or len(text) > LONGEST:
        raise InvalidInput(f"{quoted(expression)} must have five fields (minute hour day month weekday)")
    parsed = Expression(*map(_read_field, words, UNITS))
    if not _is_ever_due(parsed):
        raise InvalidInput(f"{quoted(expression)} can never be due: those months have no such day")
    return parsed


def for_crontab(expression: str) -> str:
    if expression.strip().startswith("@"):
        return expression.strip().lower()
    portable = parse(expression).portable
    if portable is None:
        raise InvalidInput(f"cron has no L, W or # ({quoted(expression)})")
    return portable


def _is_ever_due(expression: Expression) -> bool:
    if any(day <= 28 for day in expression.day.values) and expression.weekday.values:
        return True
    return any(expression.days(datetime(2000, 1, 1)))


@lru_cache(maxsize=4096)
def _next_match(day: str, month: str, weekday: str, after: datetime) -> datetime | None:
    from calendar import monthrange

    from croniter import CroniterBadDateError, croniter

    # croniter reads 31W as the weekday nearest to the end of any month, however short. That is what LW means, but
    # 31W itself must pass over the short months, as 31 does.
    days_needed = int(day[:-1]) if day.endswith("W") and day != "LW" else 0
    day = day.replace("LW", "31W")
    if weekday.endswith("L"):
        weekday = f"L{weekday[:-1]}"
    matches = croniter(f"0 0 {day} {month} {weekday}", after, day_or=False)
    try:
        found: datetime = matches.get_next(datetime)
        while monthrange(found.year, found.month)[1] < days_needed:
            if found.year > after.year + 400:  # The calendar repeats itself by then.
                return None
            found = matches.get_next(datetime)
    except CroniterBadDateError:
        return None
    return found


def _clocks_change(midnight: datetime) -> bool:
    last_minute = midnight + DAY - timedelta(minutes=1)
    offsets = {moment.replace(fold=fold).utcoffset() for moment in (midnight, last_minute) for fold in (0, 1)}
    return len(offsets) > 1


def every_pass(on_the_clock: datetime) -> list[float]:
    """When the clock shows this time: never in a skipped hour, and twice in a repeated one."""
    first = on_the_clock.replace(fold=0).timestamp()
    second = on_the_clock.replace(fold=1).timestamp()
    if first > second:
        return []
    return sorted({first, second})


def once(on_the_clock: datetime) -> float:
    """When a fixed time is due: in the first pass of a repeated hour, or at the end of a skipped one."""
    while not (passes := every_pass(on_the_clock)):
        on_the_clock = on_the_clock.replace(second=0) + timedelta(minutes=1)
    return passes[0]
