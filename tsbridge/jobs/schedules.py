"""Works out a job's jitter and catch-up, and describes its schedule in words."""

import math
from itertools import islice

from tsbridge import sizes, text
from tsbridge.jobs import timing, triggers, windows
from tsbridge.jobs.definitions import CatchUp, Definition

MINUTES_OF_A_WEEK = 7 * 24 * 60
ON_TIME = 120  # how late a tick may be before `catch_up = "none"` takes it for downtime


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
    """Which of the due times that have elapsed still get a run."""
    if policy == CatchUp.ALL:
        return due[-sizes.WAITING_DUE_TIMES :]
    if policy == CatchUp.LATEST:
        return due[-1:]
    return [time for time in due[-1:] if now - time < ON_TIME]


def describe(definition: Definition, usual_zone: str | None = None) -> str:
    """The schedule in words, like "At 02:30 every day (Europe/Amsterdam), except on 12-25".

    `usual_zone` is named for a schedule that has none of its own.
    """
    if not triggers.of(definition).kinds:
        return "Only when asked"
    words = "; ".join(kind.words() for kind in triggers.of(definition).kinds)
    if zone := definition.tz or (definition.has_schedule and usual_zone):
        words += f" ({zone})"
    if definition.starts:
        words += f", from {definition.starts.replace('T', ' ')}"
    if definition.ends:
        words += f", until {definition.ends.replace('T', ' ')}"
    if definition.not_on:
        words += f", except on {text.clip(', '.join(definition.not_on), 80)}"
    if definition.jitter:
        words += f", up to {text.span(definition.jitter)} late"
    if definition.after and definition.has_schedule:
        words += f", after {', '.join(definition.after)}"
    if not definition.enabled:
        words += " (disabled)"
    return words[0].upper() + words[1:]


def warnings(definition: Definition, now: float | None = None) -> list[str]:
    """What is legal, but nearly always a mistake. With `now`, that includes a schedule with no time left."""
    if not definition.has_schedule:
        idle = [key for key in timing.NEED_A_SCHEDULE if definition.written.get(key)]
        return [f"`{key}` does nothing without `cron` or `every`" for key in idle]
    trigger = triggers.of(definition, now or 0)
    found = [warning for kind in trigger.kinds for warning in kind.warnings()]
    if definition.window and definition.deadline and _always_misses_its_window(definition, trigger, now or 0):
        found.append("it can never start: its `deadline` always passes before its `window` opens")
    is_limited = definition.ends or definition.not_on
    if now is None or not is_limited or not definition.enabled or trigger.awaits:
        return found
    if next(trigger.due_times(now), None) is None:
        found.append("it will never run again: `ends` or `not_on` leaves no due time")
    return found


def _always_misses_its_window(definition: Definition, trigger: triggers.Trigger, now: float) -> bool:
    patience = (definition.deadline or 0) + (definition.jitter or 0)
    due = None
    for due in islice(trigger.due_times(now), MINUTES_OF_A_WEEK):
        if windows.next_stretch(definition.window, trigger.zone, due).opens_at < due + patience:
            return False
        if due > now + 400 * text.DAY:
            break
    return due is not None
