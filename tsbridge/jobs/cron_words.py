"""Says what a cron expression means, and where that is unlikely to be what its author meant."""

import re
from collections.abc import Iterator
from datetime import datetime

from tsbridge.jobs import cron
from tsbridge.jobs.cron import Expression, Field
from tsbridge.text import quoted

ORDINAL_ENDINGS = {"1": "st", "2": "nd", "3": "rd"}
SHORTEST_MONTHS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


def describe(expression: str) -> str:
    """In lower case, to be part of a sentence."""
    return _in_words(cron.parse(expression))


def _in_words(expression: Expression) -> str:
    # cronsim knows when cron wants one day field to match and when both, which other describers get wrong.
    from cronsim import CronSim, CronSimError

    minute, hour, day, month, weekday = map(_for_cronsim, expression.fields)
    if not expression.needs_both_day_fields and "*" in (day, weekday):
        day = weekday = "*"  # Either may match, and one always does.
    fields = f"{minute} {hour} {day} {month} {weekday}"
    try:
        words = CronSim(fields, datetime(2000, 1, 1)).explain()
    except CronSimError:  # It refuses 30 February, even beside a weekday that does come.
        return f"on the schedule {fields}"
    words = re.sub(r"(?<=[2-9])([123])th", lambda match: match[1] + ORDINAL_ENDINGS[match[1]], words)  # It says 31th.
    moved = [item[:-1] for item in expression.day.special if _is_nearest_weekday(item)]
    if moved and day != "*":
        words += f", with day {' and '.join(moved)} moved to the nearest weekday"
    return words[0].lower() + words[1:]


def _for_cronsim(field: Field) -> str:
    """cronsim lacks 15W, and would call `*/90` every 90th minute."""
    if field.is_complete:
        return "*"
    if field.unit in (cron.MINUTE, cron.HOUR, cron.MONTH) and len(field.values) == 1:
        return str(field.values[0])
    special = [item[:-1] if _is_nearest_weekday(item) else item for item in field.special]
    return ",".join(filter(None, [field.portable, *special]))


def _is_nearest_weekday(item: str) -> bool:
    return item.endswith("W") and item != "LW"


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
    numbers = [str(value) for value in field.values]
    if len(numbers) > 5:
        numbers = [*numbers[:3], "...", numbers[-1]]
    return f"{field.unit.name}{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}"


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
    meaning = f"means every one of those days of the month as well as every such weekday ({_in_words(expression)})"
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
        yield f"passes over the months that are too short ({', '.join(short)}); {advice}"
