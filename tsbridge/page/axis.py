"""The time axis of the page's timeline: positions, tick marks and labels."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise

from tsbridge.text import DAY, HOUR, MINUTE

MOST_TICKS = 13
LABEL_WIDTH = 5.5  # in percent
# The seconds between labels, and between those that appear on zooming in.
STEPS = [
    (10, 5),
    (MINUTE, 15),
    (5 * MINUTE, MINUTE),
    (15 * MINUTE, 5 * MINUTE),
    (HOUR, 15 * MINUTE),
    (3 * HOUR, HOUR),
    (6 * HOUR, HOUR),
    (DAY, 6 * HOUR),
    (3 * DAY, DAY),
    (7 * DAY, DAY),
    *((4**power * 7 * DAY, 4 ** (power - 1) * 7 * DAY) for power in range(1, 8)),
]


@dataclass(frozen=True)
class Tick:
    left: float
    label: str
    is_day: bool
    is_fine: bool
    has_label: bool  # there is no room for one just before the label of now, or at the end


@dataclass(frozen=True)
class Day:
    left: float
    width: float
    label: str


@dataclass(frozen=True)
class Axis:
    since: float
    now: float
    until: float

    def place(self, time: float) -> float:
        """In percent. What lies outside is put at the edge."""
        share = (time - self.since) / (self.until - self.since)
        return round(100 * min(max(share, 0), 1), 2)

    def clock(self, time: float) -> str:
        moment = datetime.fromtimestamp(time)
        if abs(time - self.now) < 6 * DAY:
            return f"{moment:%a %H:%M}"
        return f"{moment:%Y-%m-%d %H:%M}"

    def between(self, start: float, end: float) -> str:
        return f"{self.clock(start)} to {self.clock(end)}"

    def days(self) -> list[Day]:
        """Each with its zone. Where there are too many, the ticks are dates, and only the zone is left to say."""
        if self.until - self.since > MOST_TICKS * DAY:
            return [Day(0, 100, f"{datetime.fromtimestamp(self.now).astimezone():%Z}")]
        first = datetime.fromtimestamp(self.since).replace(hour=0, minute=0, second=0, microsecond=0)
        midnights = [first + timedelta(days=number) for number in range(MOST_TICKS + 3)]
        days = []
        for start, end in pairwise(midnights):
            left = self.place(start.timestamp())
            width = round(self.place(end.timestamp()) - left, 2)
            zones = dict.fromkeys(f"{moment.astimezone():%Z}" for moment in (start, end))
            if width:
                days.append(Day(left, width, f"{start:%a} {start.day}, {'/'.join(zones)}"))
        return days

    def ticks(self) -> list[Tick]:
        """They follow the clock on the wall, also when it changes."""
        step, fine_step = next(pair for pair in STEPS if (self.until - self.since) / pair[0] <= MOST_TICKS)
        first = datetime.fromtimestamp(self.since)
        midnight = first.replace(hour=0, minute=0, second=0, microsecond=0)
        offset = (first - midnight).seconds // fine_step * fine_step
        ticks = {}
        while (moment := midnight + timedelta(seconds=offset)).timestamp() < self.until:
            if moment.timestamp() >= self.since:
                is_day = offset % DAY == 0
                left = self.place(moment.timestamp())
                is_fine = offset % step != 0
                room = LABEL_WIDTH / 4 if is_fine else LABEL_WIDTH
                has_label = left + room * 0.7 < 100 and abs(left + room / 2 - self.place(self.now)) > room
                ticks[left] = Tick(left, _label(moment, is_day, step), is_day, is_fine, has_label)
            offset += fine_step
        return list(ticks.values())


def _label(moment: datetime, is_day: bool, step: int) -> str:
    if step > 7 * DAY:
        return f"{moment:%Y-%m-%d}"
    if is_day and step >= DAY:
        return f"{moment:%a} {moment.day}" if step <= DAY else f"{moment:%b} {moment.day}"
    return f"{moment:%H:%M:%S}" if moment.second else f"{moment:%H:%M}"
