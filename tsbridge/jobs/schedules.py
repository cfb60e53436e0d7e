"""What a job's schedule means: when it is due, and how to say so."""

import math
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache

from tsbridge import text
from tsbridge.jobs import cron, cron_words, timing
from tsbridge.jobs.definitions import CatchUp, Definition
from tsbridge.jobs.timetable import Interval, Timetable
from tsbridge.localtime import host_zone

MOST_WAITING = 100  # due times of one job, which is also the most that catch up
ON_TIME = 120  # how late a tick may be before `catch_up = "none"` takes it for downtime


def timetable(definition: Definition, scheduled_at: float = 0) -> Timetable:
    """The times that the keys name, even if the job is disabled. Jobs with the same keys share one."""
    return _timetable(
        definition.cron,
        definition.every,
        definition.starts,
        definition.ends,
        definition.not_on,
        definition.tz,
        None if definition.tz else host_zone(),
        scheduled_at if definition.every else 0,
    )


@lru_cache(maxsize=1024)
def _timetable(
    expressions: tuple[str, ...],
    every: float | None,
    starts: str | None,
    ends: str | None,
    not_on: tuple[str, ...],
    tz: str | None,
    zone_of_host: str | None,  # only so that the cache notices a change
    scheduled_at: float,
) -> Timetable:
    zone = text.zone(tz)
    interval = None
    if every:
        anchor = timing.read_moment(starts) if starts else datetime.fromtimestamp(scheduled_at // 60 * 60, zone)
        interval = Interval(int(every), anchor.astimezone(zone) if anchor.tzinfo else anchor.replace(tzinfo=zone))
    return Timetable(
        zone,
        tuple(cron.parse(expression) for expression in expressions if not cron.is_reboot(expression)),
        interval,
        first=timing.beginning(starts, zone) if starts else -math.inf,
        last=timing.end(ends, zone) if ends else math.inf,
        holidays=tuple(map(timing.read_days, not_on)),
    )


def next_due(definition: Definition, after: float, scheduled_at: float) -> float | None:
    """What a job's row stores. It may be on a holiday, which the tick then records as skipped."""
    if not definition.enabled or not definition.has_schedule:
        return None
    return timetable(definition, scheduled_at).next_due(after)


def due_times(definition: Definition, after: float, scheduled_at: float) -> Iterator[float]:
    """The times at which the job will run: without its holidays, and before its jitter."""
    if not definition.enabled or not definition.has_schedule:
        return iter(())
    return timetable(definition, scheduled_at).due_times(after)


def next_run(definition: Definition, stored_next_due: float | None, scheduled_at: float) -> float | None:
    """The time to show as a job's next: the stored one, unless that is on a holiday."""
    if stored_next_due is None or not definition.not_on:
        return stored_next_due
    if not timetable(definition, scheduled_at).is_holiday(stored_next_due):
        return stored_next_due
    return next(due_times(definition, stored_next_due, scheduled_at), None)


def runs_at_boot(definition: Definition) -> bool:
    return definition.enabled and any(map(cron.is_reboot, definition.cron))


def same_schedule(a: Definition, b: Definition) -> bool:
    """Whether the next due time of one is that of the other."""
    return all(getattr(a, key) == getattr(b, key) for key in ("cron", "every", "starts", "ends", "tz", "enabled"))


def same_interval(a: Definition, b: Definition) -> bool:
    """Whether `every` goes on counting from where it began."""
    return a.every == b.every


def jitter_of(host: str, job: str, definition: Definition) -> float:
    """The seconds by which this job always starts late on this host."""
    if not definition.jitter:
        return 0
    # A checksum would give hosts with similar names similar delays. hashlib takes 3 ms to import.
    from hashlib import sha256

    share = int.from_bytes(sha256(f"{host} {job}".encode()).digest()[:4]) / 2**32
    return math.floor(share * definition.jitter)


def catch_up(policy: CatchUp, due: list[float], now: float) -> list[float]:
    """Which of the due times that have passed still get a run."""
    if policy == CatchUp.ALL:
        return due[-MOST_WAITING:]
    if policy == CatchUp.LATEST:
        return due[-1:]
    return [time for time in due[-1:] if now - time < ON_TIME]


def describe(definition: Definition) -> str:
    """The schedule in words, like "At 02:30 every day (Europe/Amsterdam), except on 12-25"."""
    if not definition.has_schedule:
        return "Only when asked"
    if definition.every:
        words = f"every {definition.written['every']}"
    else:
        words = "; ".join(map(cron_words.describe, definition.cron))
    if definition.tz:
        words += f" ({definition.tz})"
    if definition.starts:
        words += f", from {definition.starts.replace('T', ' ')}"
    if definition.ends:
        words += f", until {definition.ends.replace('T', ' ')}"
    if definition.not_on:
        words += f", except on {text.clip(', '.join(definition.not_on), 80)}"
    if definition.jitter:
        words += f", up to {text.span(definition.jitter)} late"
    if not definition.enabled:
        words += " (disabled)"
    return words[0].upper() + words[1:]


def warnings(definition: Definition, now: float | None = None) -> list[str]:
    """What is legal, but nearly always a mistake. With `now`, that includes a schedule with no time left."""
    found = [warning for expression in definition.cron for warning in cron_words.warnings(expression)]
    if not definition.has_schedule:
        idle = [key for key in timing.NEED_A_SCHEDULE if definition.written.get(key)]
        return [f"`{key}` does nothing without `cron` or `every`" for key in idle]
    is_limited = definition.ends or definition.not_on
    if now is None or not is_limited or runs_at_boot(definition):
        return found
    if next(timetable(definition, now).due_times(now), None) is None:
        found.append("it will never run again: `ends` or `not_on` leaves no due time")
    return found
