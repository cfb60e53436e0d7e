"""Cron expressions: the fields as Debian's cron means them, and `L`, `W` and `#` besides.

croniter expands each item and walks the days. It is shown one item at a time, because it misreads some lists, and
never a time zone, because it differs from cron when the clocks change: cron runs a fixed-time job once on those nights,
and lets a wildcard job follow the clock. It is imported only when an expression is read.
"""

import re
from collections.abc import Iterator, Sequence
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
ITEM = re.compile(rf"(?:\*|(?P<low>{NUMBER_OR_NAME})(?:-(?P<high>{NUMBER_OR_NAME}))?)(?P<step>/[0-9]{{1,4}})?")


@dataclass(frozen=True)
class Unit:
    """What one of the five fields counts."""

    name: str
    lowest: int
    highest: int
    names: tuple[str, ...] = ()
    other_forms: str = ""

    @property
    def all_values(self) -> range:
        return range(7) if self is WEEKDAY else range(self.lowest, self.highest + 1)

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
    special: tuple[str, ...]  # its other items, each in one spelling: L, LW, 15W, L5 or 2#2
    portable: str  # its ordinary items, spelt so that every cron reads them alike

    @property
    def begins_with_star(self) -> bool:
        return self.text.startswith("*")

    @property
    def is_complete(self) -> bool:
        return len(self.values) == len(self.unit.all_values)

    @property
    def alternatives(self) -> list[str]:
        """For croniter, which cannot mix the special items with others."""
        if self.is_complete:
            return ["*"]
        if self.values:
            return [",".join(map(str, self.values)), *self.special]
        return list(self.special)


@lru_cache(maxsize=1024)
def _read_field(text: str, unit: Unit) -> Field:
    values: set[int] = set()
    special = []
    portable = []
    for item in text.split(","):
        if form := _special_form(item, unit):
            special.append(form)
            continue
        plain, spelling = _spellings(item, unit)
        values.update(_expanded(plain, unit))
        portable.append(spelling)
    return Field(unit, text, tuple(sorted(values)), tuple(special), ",".join(portable))


def _special_form(item: str, unit: Unit) -> str | None:
    if unit is DAY_OF_MONTH:
        if item in ("l", "lw"):
            return item.upper()
        if match := re.fullmatch("([0-9]{1,2})w", item):
            return f"{unit.number(match[1], item)}W"
    if unit is WEEKDAY:
        if match := re.fullmatch(f"({NUMBER_OR_NAME})l|l({NUMBER_OR_NAME})", item):
            return f"L{unit.number(match[1] or match[2], item) % 7}"
        if match := re.fullmatch(f"({NUMBER_OR_NAME})#([1-5])", item):
            return f"{unit.number(match[1], item) % 7}#{match[2]}"
    return None


def _spellings(item: str, unit: Unit) -> tuple[str, str]:
    """How croniter must be told the item, and how every cron reads it alike. What cron lacks is refused."""
    match = ITEM.fullmatch(item)
    if not match:
        raise unit.error(item)
    step = match["step"] or ""
    if step and int(step[1:]) == 0:
        raise InvalidInput(f"the {unit.name} {quoted(item)} has a step of 0")
    if not match["low"]:
        return item, item
    low = unit.number(match["low"], item)
    high = unit.number(match["high"] or match["low"], item)
    portable = item
    if (step and not match["high"]) or (match["high"] == "sun" and low > 0):
        high = unit.highest
        portable = f"{low}-{high}{step}"
    if low > high:
        raise InvalidInput(f"the {unit.name} range {quoted(item)} runs backwards; write it as two ranges")
    if low == high:  # croniter would take `9-9` for a star
        return str(low), portable
    return f"{low}-{high}{step}", portable


def _expanded(item: str, unit: Unit) -> Sequence[int]:
    from croniter import croniter

    fields, _ = croniter.expand(" ".join(item if each is unit else "*" for each in UNITS))
    values = [value for value in fields[UNITS.index(unit)] if isinstance(value, int)]
    return values or unit.all_values  # croniter gives those as a star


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
        while found := [day for pattern in self._day_patterns if (day := _next_match(*pattern, after))]:
            after = min(found)
            yield after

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
    def _day_patterns(self) -> list[tuple[str, str, str]]:
        """Each is a day, a month and a weekday. A date that fits all three of any one is due."""
        days, months, weekdays = self.day.alternatives, self.month.alternatives, self.weekday.alternatives
        if self.needs_both_day_fields:
            return list(product(days, months, weekdays))
        return [*product(days, months, ["*"]), *product(["*"], months, weekdays)]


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
    if not any(parsed.days(datetime(2000, 1, 1))):
        raise InvalidInput(f"{quoted(expression)} can never be due: those months have no such day")
    return parsed


def for_crontab(expression: str) -> str:
    if expression.strip().startswith("@"):
        return expression.strip().lower()
    portable = parse(expression).portable
    if portable is None:
        raise InvalidInput(f"cron has no L, W or # ({quoted(expression)})")
    return portable


@lru_cache(maxsize=20_000)  # Schedules that differ only in their times walk the same days.
def _next_match(day: str, month: str, weekday: str, after: datetime) -> datetime | None:
    from calendar import monthrange

    from croniter import CroniterBadDateError, croniter

    # croniter reads 31W as the weekday nearest to the end of any month, however short. That is what LW means, but
    # 31W itself must omit the short months, as 31 does.
    days_needed = int(day[:-1]) if day.endswith("W") and day != "LW" else 0
    day = day.replace("LW", "31W")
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
