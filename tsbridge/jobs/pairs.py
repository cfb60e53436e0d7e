"""Compares the schedules of two jobs linked by `after`, to find clock changes that swap their order."""

from bisect import bisect_right
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import islice, takewhile

from tsbridge.jobs import triggers
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.triggers import Trigger
from tsbridge.text import DAY, HOUR

LOOKS_AHEAD = 400 * DAY
FREQUENT = 2 * HOUR  # of a job that is due this often, the run before or after is as good
MOST_TIMES = 10_000


def swap(name: str, job: Definition, other_name: str, other: Definition, now: float) -> str | None:
    """The refusal of a pair whose order a clock change reverses, so that the job would rest on an older run."""
    if not (_has_chosen_times(job) and _has_chosen_times(other)):
        return None
    own, theirs = triggers.of(job), triggers.of(other)
    time = _first_swap(own, _follows_clock(job), theirs, _follows_clock(other), now // DAY * DAY)
    if time is None:
        return None
    remedy = "give both the same `tz`" if own.zone != theirs.zone else "use `cron` for both"
    return (
        f"on {datetime.fromtimestamp(time, own.zone).date()} a clock change has {name} due before {other_name}, "
        f"so it would use the run before; {remedy}, or move their times further apart"
    )


def _has_chosen_times(job: Definition) -> bool:
    """An interval has no time of day unless it has `starts`, and fits a day or whole days."""
    if job.every:
        return bool(job.starts) and 0 in (DAY % job.every, job.every % DAY)
    return bool(job.cron)


def _follows_clock(job: Definition) -> bool:
    return not (job.every and job.every % DAY)


@lru_cache(maxsize=256)
def _first_swap(own: Trigger, own_follows: bool, theirs: Trigger, theirs_follows: bool, now: float) -> float | None:
    """The first due time that would rest on a later run if the two clocks differed as they do at other times."""
    if (own.zone, own_follows) == (theirs.zone, theirs_follows):
        return None
    own_times, their_times = _times(own, now), _times(theirs, now - DAY)
    differences = [_offset(theirs, theirs_follows, time) - _offset(own, own_follows, time) for time in own_times]
    all_differences = set(differences)
    was_in_order = False
    for time, next_time, difference in zip(own_times, own_times[1:], differences, strict=False):
        place = bisect_right(their_times, time)
        is_swapped = bisect_right(their_times, time + max(all_differences) - difference) > place > 0
        if (
            is_swapped
            and was_in_order
            and min(next_time - time, their_times[place] - their_times[place - 1]) > FREQUENT
        ):
            return time
        was_in_order |= difference == max(all_differences) and time >= now
    return None


def _times(trigger: Trigger, after: float) -> list[float]:
    """With the one before, against which the first is measured."""
    times = trigger.due_times(trigger.time_before(after) - 1)
    end = max(after, trigger.first) + LOOKS_AHEAD
    return list(islice(takewhile(lambda time: time < end, times), MOST_TIMES))


def _offset(trigger: Trigger, follows_clock: bool, time: float) -> float:
    offset = datetime.fromtimestamp(time, trigger.zone).utcoffset() if follows_clock else None
    return (offset or timedelta()).total_seconds()
