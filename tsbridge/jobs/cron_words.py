"""Says what a cron expression means, and where that is unlikely to be what its author meant."""

import re
from calendar import day_name, month_name
from collections.abc import Callable, Iterator
from itertools import pairwise

from tsbridge.jobs import cron
from tsbridge.jobs.cron import Expression, Field
from tsbridge.text import quoted

ORDINAL_ENDINGS = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd", 31: "st"}
WHICH = {"L": "last", "1": "first", "2": "second", "3": "third", "4": "fourth", "5": "fifth"}
MOST_SPELT_OUT = 4
SHORTEST_MONTHS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


def describe(expression: Expression) -> str:
    """In lower case, to be part of a sentence."""
    minute, hour = expression.minute, expression.hour
    days = _days(expression)
    if len(minute.values) * len(hour.values) <= MOST_SPELT_OUT:
        times = _joined([f"{h:02}:{m:02}" for h in hour.values for m in minute.values])
        return f"at {times} {days or 'every day'}"
    hours = "every hour" if hour.is_complete else _listed(hour)
    if minute.values == (0,):
        times = f"at the start of {hours}"
    elif 60 % (step := _step(minute)) or minute.values != tuple(range(0, 60, step)):
        times = f"at {_listed(minute)} of {hours}"
    else:
        times = "every minute" if step == 1 else f"every {step} minutes"
        times += "" if hour.is_complete else f" of {hours}"
    return f"{times} {days}".rstrip()


def _days(expression: Expression) -> str:
    """Empty if it is due on all days."""
    day, month, weekday = expression.day, expression.month, expression.weekday
    months = "every month" if month.is_complete else _joined(_spelt(month, month_name.__getitem__))
    in_months = "" if month.is_complete else f" in {months}"
    days = [f"the {_joined(_spelt(day, _ordinal))} day"] if day.values else []
    on_days = f"on {_joined([*days, *map(_special_day, day.special)])} of {months}"
    on_weekdays = f"on {_joined([*_spelt(weekday, _weekday), *map(_special_weekday, weekday.special)])}"
    combine = all if expression.needs_both_day_fields else any
    if combine([day.is_complete, weekday.is_complete]):
        return in_months and f"every day{in_months}"
    if weekday.is_complete:
        return on_days
    if day.is_complete:
        return on_weekdays + in_months
    if expression.needs_both_day_fields:
        return f"{on_days} if it's {on_weekdays}"
    return f"{on_days} and {on_weekdays}{in_months}"


def _ordinal(number: int) -> str:
    return f"{number}{ORDINAL_ENDINGS.get(number, 'th')}"


def _weekday(number: int) -> str:
    return day_name[number - 1]


def _special_day(item: str) -> str:
    if item in ("L", "LW"):
        return "the last day" if item == "L" else "the last weekday"
    return f"the weekday nearest the {_ordinal(int(item[:-1]))}"


def _special_weekday(item: str) -> str:
    number, which = reversed(item) if item.startswith("L") else item.split("#")
    return f"the {WHICH[which]} {_weekday(int(number))} of the month"


def _spelt(field: Field, name: Callable[[int], str] = str) -> list[str]:
    """Its ordinary values. Many that are evenly apart are shortened."""
    names = list(map(name, field.values))
    gaps = {later - earlier for earlier, later in pairwise(field.values)}
    if gaps == {1} and len(names) > 2:
        return [f"{names[0]} to {names[-1]}"]
    if len(gaps) == 1 and len(names) > 5:
        return [", ".join([*names[:3], "...", names[-1]])]
    return names


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def warnings(text: str) -> list[str]:
    """Each says what the expression really means, and what to write for the likely intent."""
    expression = cron.parse(text)
    slips = [*_uneven_steps(expression), *_either_day(expression), *_stray_stars(expression), *_late_days(expression)]
    return [f"{quoted(text)} {slip}" for slip in slips]


def _step(field: Field) -> int:
    """The step of a field that is one item and has no end of its own, like `*/5` or `0-59/5`. Otherwise 1."""
    match = re.fullmatch(rf"(?:\*|[0-9]+-{field.unit.highest})/([0-9]+)", field.portable)
    return int(match[1]) if match else 1


def _listed(field: Field) -> str:
    return f"{field.unit.name}{'s' if len(field.values) > 1 else ''} {', '.join(_spelt(field))}"


def _with(expression: Expression, **texts: str) -> str:
    """The expression with other text in some fields, quoted."""
    return quoted(" ".join(texts.get(field.unit.name, field.text) for field in expression.fields))


def _uneven_steps(expression: Expression) -> Iterator[str]:
    """A step is not an interval: it starts again with each hour, day, month or year."""
    for field, size, whole, wholly, unit in (
        (expression.minute, 60, "hour", "hourly", "m"),
        (expression.hour, 24, "day", "daily", "h"),
    ):
        step = _step(field)
        advice = f'for a true interval, write every = "{step}{unit}"'
        if step > size:
            yield f"is {wholly}: the step starts again each {whole}, so it means {_listed(field)} only; {advice}"
        elif size % step:
            yield f"means {_listed(field)} of each {whole}, so the gaps are uneven; {advice}"
    step = _step(expression.day)
    if step > 1 and expression.weekday.is_complete:
        yield f'means {_listed(expression.day)} of each month; for a true interval, write every = "{step}d"'
    elif 1 < step <= 31 and expression.needs_both_day_fields:
        yield (
            f"means those weekdays only when they fall on {_listed(expression.day)} of a month; "
            'for every other week, write every = "14d" with `starts`'
        )
    if 12 % _step(expression.month):
        yield f"means {_listed(expression.month)} of each year, so the gaps are uneven; list the months that you want"
    step = _step(expression.weekday)
    if step > 1 and expression.day.is_complete:
        names = ", ".join(cron.WEEKDAY.names[value] for value in expression.weekday.values)
        yield f'means {names} of every week; to skip weeks, write every = "{7 * step}d" with `starts`'


def _either_day(expression: Expression) -> Iterator[str]:
    day, weekday = expression.day, expression.weekday
    if expression.needs_both_day_fields or (day.is_complete and weekday.is_complete):
        return
    meaning = f"means every one of those days of the month as well as every such weekday ({describe(expression)})"
    if day.is_complete:
        yield f"{meaning}; for the weekdays alone, write {_with(expression, day='*')}"
    elif weekday.is_complete:
        yield f"{meaning}; for the days alone, write {_with(expression, weekday='*')}"
    elif nth := _as_nth_weekdays(day, weekday):
        yield f"{meaning}; for days that are both, write {_with(expression, day='*', weekday=nth)}"
    elif weekday.special:
        yield f"{meaning}; for the weekdays alone, write {_with(expression, day='*')}"
    else:
        test = f"date +%w | grep -q '[{''.join(map(str, weekday.values))}]'"
        yield f'{meaning}; for days that are both, write {_with(expression, weekday="*")} with only_if = "{test}"'


def _as_nth_weekdays(day: Field, weekday: Field) -> str | None:
    """Days that are whole weeks of the month, like 1-7,15-21, pick the same weekdays as `wed#1,wed#3`."""
    if day.special or weekday.special:
        return None
    weeks = sorted({(value + 6) // 7 for value in day.values})
    if day.values != tuple(value for value in range(1, 32) if (value + 6) // 7 in weeks):
        return None
    return ",".join(f"{cron.WEEKDAY.names[value]}#{week}" for value in weekday.values for week in weeks)


def _stray_stars(expression: Expression) -> Iterator[str]:
    """A star below a field that picks single values repeats the job all through them."""
    minute, hour, day, month, weekday = expression.fields
    if minute.text == "*" and (len(hour.values) == 1 or _step(hour) > 1):
        yield f"runs every minute of those hours; to run once in each, write {_with(expression, minute='0')}"
    picks_one_day = any(len(field.values) + len(field.special) == 1 for field in (day, weekday))
    if minute.text == "*" and hour.text == "*" and picks_one_day:
        yield f"runs every minute of those days; to run once on each, write {_with(expression, minute='0', hour='0')}"
    if day.text == "*" and weekday.text == "*" and _step(month) > 1:
        yield f"runs on every day of those months; to run once in each, write {_with(expression, day='1')}"


def _late_days(expression: Expression) -> Iterator[str]:
    day, months = expression.day, expression.month.values
    if day.special or not expression.weekday.is_complete or len(months) == 1:
        return
    if short := [cron.MONTH.names[month - 1] for month in months if SHORTEST_MONTHS[month - 1] < day.values[0]]:
        advice = f"for the last day of each month, write {_with(expression, day='L')}"
        yield f"omits the months that are too short ({', '.join(short)}); {advice}"
