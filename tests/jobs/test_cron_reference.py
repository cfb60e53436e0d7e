"""Random schedules against a reference that shares no code with tsbridge and uses no cron library.

The reference watches a clock for ten years, a quarter of an hour at a time, as cron does by the minute. The years are
past ones, since the rules for future ones change with tzdata.
"""

import random
from calendar import monthrange
from collections import defaultdict
from datetime import UTC, date, datetime, time, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

import pytest

from tsbridge.jobs import triggers
from tsbridge.jobs.definitions import parse_job

START = int(datetime(2009, 1, 1, tzinfo=UTC).timestamp())
END = int(datetime(2019, 1, 1, tzinfo=UTC).timestamp())
STEP = timedelta(minutes=15)
# Besides the usual: a shift of half an hour, shifts at midnight, an offset of 45 minutes, and a day that was left out.
ZONES = ["Europe/Amsterdam", "Australia/Lord_Howe", "America/Sao_Paulo", "Pacific/Chatham", "Pacific/Apia"]
NAMES = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"]


class Clock:
    def __init__(self, zone):
        self.zone = ZoneInfo(zone)
        self.shown = defaultdict(list)  # for each reading, the instants at which it was shown
        self.reached = {}  # the instant at which the clock first showed it, or jumped over it
        highest = self.reading(START - 3 * 86400)
        for instant in range(START - 3 * 86400, END + 3 * 86400, 900):
            reading = self.reading(instant)
            self.shown[reading].append(instant)
            while highest < reading:
                highest += STEP
                self.reached[highest] = instant
        self.days = [date(2008, 12, 31) + timedelta(days) for days in range(3655)]

    def reading(self, instant):
        return datetime.fromtimestamp(instant, self.zone).replace(tzinfo=None)


def days_of_month(day):
    return [day.replace(day=number) for number in range(1, monthrange(day.year, day.month)[1] + 1)]


def nearest_weekday(day, number):
    """None if the month has no such day."""
    month = days_of_month(day)
    if number > len(month):
        return None
    return min((other for other in month if other.weekday() < 5), key=lambda other: abs(other.day - number))


def random_day_item(dice):
    """Its text, and whether a date fits it."""
    number = dice.choice([1, 2, 15, 28, 29, 30, 31])
    return dice.choice(
        [
            (f"{number}", lambda day: day.day == number),
            ("8-14", lambda day: 8 <= day.day <= 14),
            ("L", lambda day: (day + timedelta(1)).day == 1),
            ("LW", lambda day: day.day > 25 and day == max(d for d in days_of_month(day) if d.weekday() < 5)),
            (f"{number}W", lambda day: abs(day.day - number) < 3 and day == nearest_weekday(day, number)),
        ]
    )


def random_weekday_item(dice):
    number, nth = dice.randrange(8), dice.randint(1, 5)
    text = dice.choice([str(number), NAMES[number % 7]])

    def is_that_day(day):
        return day.isoweekday() % 7 == number % 7

    def is_last(day):
        return is_that_day(day) and (day + timedelta(7)).month != day.month

    def is_nth(day):
        return is_that_day(day) and (day.day + 6) // 7 == nth

    return dice.choice([(text, is_that_day), (f"{text}L", is_last), (f"L{number}", is_last), (f"{text}#{nth}", is_nth)])


def random_field(dice, item, with_step):
    if dice.random() < 0.5:
        return dice.choice([("*", lambda day: True)] * 3 + [with_step])
    items = [item(dice) for _ in range(dice.choice([1, 1, 2]))]
    return ",".join(text for text, _ in items), lambda day: any(fits(day) for _, fits in items)


def random_expression(dice, clock):
    minute, minutes = dice.choice([("0", [0]), ("30", [30]), ("15,45", [15, 45]), ("*/30", [0, 30])])
    hour, hours = dice.choice([("0", [0]), ("2", [2]), ("1-3", [1, 2, 3]), ("23", [23]), ("*/2", range(0, 24, 2))])
    day, day_fits = random_field(dice, random_day_item, ("*/2", lambda day: day.day % 2 == 1))
    month, months = dice.choice([("*", range(1, 13))] * 2 + [("2-4,oct-dec", [2, 3, 4, 10, 11, 12])])
    weekday, weekday_fits = random_field(dice, random_weekday_item, ("*/2", lambda day: day.isoweekday() % 7 % 2 == 0))
    combine = all if "*" in (day[0], weekday[0]) else any
    days = [each for each in clock.days if each.month in months and combine([day_fits(each), weekday_fits(each)])]
    readings = [datetime.combine(each, time(h, m)) for each in days for h in hours for m in minutes]
    if "*" in (minute[0], hour[0]):
        instants = {instant for reading in readings for instant in clock.shown[reading]}
    else:
        instants = {clock.reached[reading] for reading in readings}
    return f"{minute} {hour} {day} {month} {weekday}", instants


def random_schedule(dice, clock):
    """A job's keys, and its due times."""
    starts = datetime(2009, 1, 2) + timedelta(dice.randrange(400)) + STEP * dice.choice([0, 2, 10, 56, 94])
    first = clock.reached[starts]
    kind = dice.choice(["cron"] * 4 + ["minutes", "days"])
    if kind == "cron":
        expressions = [random_expression(dice, clock) for _ in range(dice.choice([1, 1, 2]))]
        keys = {"cron": [text for text, _ in expressions]}
        instants = set().union(*(instants for _, instants in expressions))
    elif kind == "minutes":
        minutes = dice.choice([90, 307, 1500, 2160])
        keys, instants = {"every": f"{minutes}m"}, range(first, END, minutes * 60)
    else:
        days = dice.choice([1, 3, 14])
        readings = (starts + timedelta(number) for number in range(0, 3660, days))
        keys, instants = {"every": f"{days}d"}, {clock.reached.get(reading, END) for reading in readings}
    if kind != "cron" or dice.random() < 0.3:
        keys["starts"] = f"{starts:%Y-%m-%d %H:%M}"
        instants = [instant for instant in instants if instant >= first]
    if dice.random() < 0.3:
        last = date(2018, 1, 1) + timedelta(dice.randrange(300))
        keys["ends"] = last
        instants = [instant for instant in instants if clock.reading(instant).date() <= last]
    if dice.random() < 0.3:
        keys["not_on"] = ["12-24..01-02", "02-29", "2012-03-20..2012-04-10", date(2015, 10, 18)]
        instants = [instant for instant in instants if not is_holiday(clock.reading(instant).date())]
    return keys, sorted(instant for instant in instants if START < instant < END)


def is_holiday(day):
    yearly = (day.month, day.day)
    if yearly >= (12, 24) or yearly <= (1, 2) or yearly == (2, 29):
        return True
    return date(2012, 3, 20) <= day <= date(2012, 4, 10) or day == date(2015, 10, 18)


@pytest.mark.parametrize("zone", ZONES)
def test_ten_years_agree_with_the_reference(zone):
    dice, clock = random.Random(zone), Clock(zone)
    for _ in range(14):
        keys, expected = random_schedule(dice, clock)
        job = parse_job({"command": "true", "tz": zone} | keys)
        assert list(takewhile(lambda due: due < END, triggers.of(job).due_times(START))) == expected, keys
        # The tick starts afresh from each due time, so that must give the same.
        for index in dice.sample(range(len(expected) - 1), min(40, len(expected) - 1)):
            assert next(triggers.of(job).due_times(expected[index])) == expected[index + 1], keys
