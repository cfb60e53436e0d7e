"""The times of day at which a run may start."""

import re
from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from tsbridge.errors import InvalidInput
from tsbridge.jobs import cron, values
from tsbridge.text import quoted

DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
DAY = f"(?:{'|'.join(DAYS)})"
CLOCK = r"(?:[01]?[0-9]|2[0-3]):[0-5][0-9]"
WINDOW = re.compile(rf"(?P<days>{DAY}(?:-{DAY})?(?:,{DAY}(?:-{DAY})?)*)?(?:({CLOCK})-({CLOCK}|24:00))?")
EXAMPLE = 'write it like "22:00-06:00", "mon-fri 18:00-08:00" or "sat,sun"'


class Window(NamedTuple):
    days: frozenset[int]  # on which it opens; Monday is 0
    opens: timedelta  # after that day's midnight, by the clock
    closes: timedelta


class Opening(NamedTuple):
    opens_at: float
    closes_at: float


def check(value: object) -> str:
    read(values.words(value))
    return str(value)


def read(written: str) -> Window:
    match = WINDOW.fullmatch("".join(written.lower().split()))
    if match is None:
        raise InvalidInput(f"{quoted(written)} is not a window: {EXAMPLE}")
    opens, closes = _since_midnight(match[2] or "0:00"), _since_midnight(match[3] or "24:00")
    if opens == closes:
        raise InvalidInput(f"{quoted(written)} closes when it opens: {EXAMPLE}")
    if closes < opens:
        closes += cron.DAY
    return Window(_days(match["days"] or "mon-sun"), opens, closes)


def load(written: str | list[str]) -> tuple[Window, ...]:
    return tuple(read(str(each)) for each in values.as_tuple(written))


def _since_midnight(clock: str) -> timedelta:
    hours, minutes = clock.split(":")
    return timedelta(hours=int(hours), minutes=int(minutes))


def _days(written: str) -> frozenset[int]:
    days = set()
    for part in written.split(","):
        first, last = DAYS.index(part[:3]), DAYS.index(part[-3:])
        days |= {(first + offset) % 7 for offset in range((last - first) % 7 + 1)}
    return frozenset(days)


def next_stretch(windows: tuple[Window, ...], zone: tzinfo, now: float) -> Opening:
    """The one that is open now, or else the next to open."""
    around_today = _stretches(windows, zone, datetime.fromtimestamp(now, zone).date())
    return next(stretch for stretch in around_today if stretch.closes_at > now)


@lru_cache(maxsize=256)
def _stretches(windows: tuple[Window, ...], zone: tzinfo, today: date) -> list[Opening]:
    """From yesterday on, for two weeks, since a change of the clocks may leave one out."""
    found = []
    for offset in range(-1, 15):
        midnight = datetime.combine(today, time(), zone) + timedelta(days=offset)
        for window in windows:
            if midnight.weekday() in window.days:
                found.append(Opening(cron.once(midnight + window.opens), cron.once(midnight + window.closes)))
    return sorted(stretch for stretch in found if stretch.opens_at < stretch.closes_at)
