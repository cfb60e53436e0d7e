"""The kinds of trigger that make a job due. A new one is a subclass of `TriggerKind`, listed in `_kinds`.

A job's row has the trigger's cursor, `last_due`, and the time for its next look, `next_due`. Looking changes nothing:
the tick stores the runs that it calls for, and moves both on in the same transaction.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from functools import cached_property, lru_cache
from heapq import merge
from itertools import chain, count, filterfalse, groupby, repeat, takewhile
from operator import itemgetter

from tsbridge import text
from tsbridge.errors import InvalidInput
from tsbridge.jobs import cron, cron_words, timing
from tsbridge.jobs.definitions import Definition
from tsbridge.localtime import host_zone
from tsbridge.text import DAY, LATEST_TIME

LONGEST_PERIOD = 20 * 365 * DAY
MOST_HOLIDAYS_IN_A_ROW = 3660  # After that many, `not_on` is taken to cover the whole schedule.

# Due times come in sorted lists of about a day, so that the years that a wrong clock jumps are quick to count.
Chunks = Iterator[list[float]]


class TriggerKind:
    """Kinds with the same keys must be equal, so that their jobs share one look."""

    awaits: str | None = None  # what to show in place of a next due time, if the clock cannot tell it
    is_due_at_boot = False

    def words(self) -> str:
        """In lower case, to be part of a sentence."""
        raise NotImplementedError

    def warnings(self) -> list[str]:
        return []

    def chunks(self, after: float, zone: tzinfo) -> Chunks:
        """The due times that are known ahead. They begin at or a little before `after`."""
        return iter(())

    def crontab_schedules(self) -> list[str]:
        """How the lines of a crontab would say it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Cron(TriggerKind):
    expressions: tuple[str, ...]

    def words(self) -> str:
        return "; ".join(cron_words.describe(cron.parse(expression)) for expression in self.expressions)

    def warnings(self) -> list[str]:
        return [warning for expression in self.expressions for warning in cron_words.warnings(expression)]

    def chunks(self, after: float, zone: tzinfo) -> Chunks:
        # A change of the clocks can carry one of yesterday's times over midnight.
        before_yesterday = datetime.combine(datetime.fromtimestamp(after, zone), datetime.min.time()) - 2 * cron.DAY
        days = [zip(each.days(before_yesterday), repeat(each)) for each in map(cron.parse, self.expressions)]
        for day, due in groupby(merge(*days, key=itemgetter(0)), key=itemgetter(0)):
            lists = [expression.times_on(day, zone) for _, expression in due]
            yield lists[0] if len(lists) == 1 else sorted(set(chain(*lists)))

    def crontab_schedules(self) -> list[str]:
        return list(map(cron.for_crontab, self.expressions))


@dataclass(frozen=True)
class Every(TriggerKind):
    """Due times a fixed length apart. Each is counted from the first, so they cannot drift."""

    length: str
    starts: str | None
    scheduled_at: float

    def words(self) -> str:
        return f"every {self.length}"

    def chunks(self, after: float, zone: tzinfo) -> Chunks:
        seconds = text.seconds(self.length)
        anchor = self._anchor(zone)
        origin = anchor.timestamp() if cron.every_pass(anchor) else cron.once(anchor)
        first = math.floor((after - origin) / seconds) - 1
        if seconds % DAY == 0:
            # Adding to a datetime keeps its time on the clock.
            for number in count(first):
                yield [cron.once(anchor + timedelta(seconds=number * seconds))]
        in_a_day = math.ceil(DAY / seconds)
        for start in count(first, in_a_day):
            yield [origin + number * seconds for number in range(start, start + in_a_day)]

    def _anchor(self, zone: tzinfo) -> datetime:
        if not self.starts:
            return datetime.fromtimestamp(self.scheduled_at // 60 * 60, zone)
        starts = timing.read_moment(self.starts)
        return starts.astimezone(zone) if starts.tzinfo else starts.replace(tzinfo=zone)

    def crontab_schedules(self) -> list[str]:
        raise InvalidInput(f"cron has no true intervals ({self.words()})")


@dataclass(frozen=True)
class Reboot(TriggerKind):
    awaits = "at the next boot"
    is_due_at_boot = True

    def words(self) -> str:
        return "at start-up"

    def crontab_schedules(self) -> list[str]:
        return [cron.REBOOT]


@dataclass(frozen=True)
class Event(TriggerKind):
    """Another job's success (`scheduler/triggers/after.py`), or a file's arrival (`scheduler/triggers/arrivals.py`)."""

    awaits: str = ""

    def words(self) -> str:
        return self.awaits

    def crontab_schedules(self) -> list[str]:
        raise InvalidInput(f"cron cannot start a job {self.awaits}")


def _kinds(job: Definition, scheduled_at: float) -> Iterator[TriggerKind]:
    if any(map(cron.is_reboot, job.cron)):
        yield Reboot()
    if expressions := tuple(filterfalse(cron.is_reboot, job.cron)):
        yield Cron(expressions)
    if job.every:
        yield Every(str(job.written["every"]), job.starts, scheduled_at)
    if job.follows:
        yield Event(f"after {job.follows}")
    if job.on_file:
        yield Event("when a file arrives")


@dataclass(frozen=True)
class Trigger:
    """A job's kinds, within its dates. The zone is read only when a time is asked for, since it may be gone."""

    kinds: tuple[TriggerKind, ...]
    is_enabled: bool
    starts: str | None
    ends: str | None
    not_on: tuple[str, ...]
    tz: str | None
    zone_of_host: str | None  # only so that a change of it makes another trigger

    @cached_property
    def zone(self) -> tzinfo:
        return text.zone(self.tz)

    @cached_property
    def first(self) -> float:
        return timing.beginning(self.starts, self.zone) if self.starts else 0

    @cached_property
    def last(self) -> float:
        return timing.end(self.ends, self.zone) if self.ends else LATEST_TIME

    @cached_property
    def _holidays(self) -> list[timing.Days]:
        return list(map(timing.read_days, self.not_on))

    @property
    def awaits(self) -> str | None:
        return next((kind.awaits for kind in self.kinds if kind.awaits), None)

    @property
    def has_times(self) -> bool:
        """Whether the clock makes it due, so that it has a past to back-fill."""
        return any(not kind.awaits for kind in self.kinds)

    def crontab_schedules(self) -> list[str]:
        return [schedule for kind in self.kinds for schedule in kind.crontab_schedules()]

    def look(self, since: float) -> Chunks:
        """The due time at which this look was to be, which may be of a schedule that has gone, and all later ones."""
        return chain([[since]], self._chunks(since))

    def look_at_boot(self, now: float) -> Chunks:
        if self.is_enabled and any(kind.is_due_at_boot for kind in self.kinds) and self.first <= now <= self.last:
            yield [now]

    def next_look(self, after: float) -> float | None:
        """What a job's row stores. It may be on a holiday, which the tick then records as skipped."""
        return next(chain.from_iterable(self._chunks(after)), None)

    def next_run(self, next_look: float | None) -> float | None:
        """The time to show as a job's next: the stored one, unless that is on a holiday."""
        if next_look is None or not self.holiday(next_look):
            return next_look
        return next(self.due_times(next_look), None)

    def due_times(self, after: float) -> Iterator[float]:
        """The times at which the job will run: without its holidays, and before its jitter."""
        holidays_in_a_row = 0
        for times in self._chunks(after):
            if not self.holiday(times[0]) or not self.holiday(times[-1]):
                holidays_in_a_row = 0
                yield from filterfalse(self.holiday, times)
                continue
            holidays_in_a_row += 1
            if holidays_in_a_row > MOST_HOLIDAYS_IN_A_ROW:
                return

    def time_before(self, due: float) -> float:
        """The due time before this one, also if that was a holiday or before `starts`. With none, a day earlier."""
        back = DAY / 24
        while self.has_times and back < min(LONGEST_PERIOD, due):
            times = chain.from_iterable(chain.from_iterable(kind.chunks(due - back, self.zone) for kind in self.kinds))
            if earlier := list(takewhile(lambda time: time < due, times)):
                return earlier[-1]
            back *= 8
        return due - DAY

    def latest_time(self, time: float) -> float:
        """The latest due time up to this time that is no holiday, also if it is outside the job's dates."""
        due = self.time_before(time + 0.001)
        for _ in range(MOST_HOLIDAYS_IN_A_ROW):
            if not (day := self.holiday(due)):
                break
            due = self.time_before(timing.beginning(day.isoformat(), self.zone))
        return due

    def holiday(self, time: float) -> date | None:
        """The day of this time, if it is in `not_on`."""
        if not self.not_on:
            return None
        day = datetime.fromtimestamp(time, self.zone).date()
        return day if any(day in days for days in self._holidays) else None

    def _chunks(self, after: float) -> Chunks:
        """Every due time later than `after`, holidays included. At most one of a job's kinds has any."""
        if not self.is_enabled or not self.has_times:
            return
        after = max(after, self.first - 1)
        for times in chain.from_iterable(kind.chunks(after, self.zone) for kind in self.kinds):
            if wanted := times[bisect_right(times, after) : bisect_right(times, self.last)]:
                after = wanted[-1]
                yield wanted
            if bisect_left(times, self.last) < len(times):
                return


_shared = lru_cache(maxsize=1024)(Trigger)


def of(job: Definition, scheduled_at: float = 0) -> Trigger:
    """Jobs with the same keys share one."""
    kinds = tuple(_kinds(job, scheduled_at))
    return _shared(kinds, job.enabled, job.starts, job.ends, job.not_on, job.tz, None if job.tz else host_zone())
