"""Decides which failures alert at once, and which wait for a reminder or a summary. It does no I/O."""

from collections.abc import Sequence
from dataclasses import replace

from tsbridge.db.alert_models import AlertKind, Streak
from tsbridge.text import DAY, HOUR

LONGEST_WAIT = 3 * DAY

NEW_FAILURES_A_DAY = 5  # that alert at once, for one job; the rest wait for the reminder
SINGLE_ALERTS = 3  # of one-offs, in an hour
EARLY_SUMMARIES = 3


def is_due(streak: Streak, now: float) -> bool:
    return streak.remind_at is not None and has_come(streak.remind_at, now)


def has_come(time: float, now: float, longest_wait: float = LONGEST_WAIT) -> bool:
    """A time further ahead than any wait was set by a clock that has since been put back."""
    return time <= now or time > now + longest_wait


def reported(streak: Streak, remind_at: float | None) -> Streak:
    return Streak(streak.failures, 0, streak.alerts + 1, remind_at)


def one_more(streak: Streak) -> Streak:
    return Streak(streak.failures + 1, streak.unreported + 1, streak.alerts, streak.remind_at)


def kind_of_alert(streak: Streak, after: int, now: float, is_news: bool = False) -> AlertKind | None:
    """For a job's failure, which the streak already counts."""
    if streak.failures < after:
        return None
    if is_news or not streak.alerts:
        return AlertKind.FAILURE
    return AlertKind.REMINDER if is_due(streak, now) else None


def has_alerts_left(alerted_at: Sequence[float], now: float) -> bool:
    """Whether a job that is failing already may alert for a different failure."""
    return sum(abs(now - time) < DAY for time in alerted_at) < NEW_FAILURES_A_DAY


def without(streak: Streak, closed: int) -> Streak:
    """The streak once this many of its failures are closed, while some others are still open."""
    failures = max(1, streak.failures - closed)
    return replace(streak, failures=failures, unreported=min(streak.unreported, failures))


def one_off_failed(streak: Streak, now: float, is_silenced: bool = False) -> tuple[Streak, AlertKind | None]:
    """The first few failures of an hour alert one by one, and the rest wait for a summary."""
    if not streak.unreported and (streak.remind_at is None or is_due(streak, now)):
        streak = Streak(remind_at=now + HOUR)
    streak = one_more(streak)
    if streak.alerts < SINGLE_ALERTS and streak.unreported == 1 and not is_silenced:
        return reported(streak, streak.remind_at), AlertKind.FAILURE
    return streak, None


def may_sum_up_early(streak: Streak) -> bool:
    return streak.alerts < SINGLE_ALERTS + EARLY_SUMMARIES


def summary(streak: Streak, is_drained: bool, now: float) -> Streak | None:
    """The streak after a summary of one-offs, if one is due: when the last of them has ended, or the hour has."""
    if is_due(streak, now):
        return Streak(streak.failures, 0, SINGLE_ALERTS, now + HOUR)
    if is_drained and may_sum_up_early(streak):
        return reported(streak, streak.remind_at)
    return None
