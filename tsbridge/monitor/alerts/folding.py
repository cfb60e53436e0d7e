"""Which failures alert, and which fold into a reminder or a summary. All of it is pure."""

from collections.abc import Sequence
from dataclasses import replace

from tsbridge.db.alert_models import AlertKind, Failure, Streak
from tsbridge.text import DAY, HOUR

LONGEST_WAIT = 3 * DAY

NEW_FAILURES_A_DAY = 5  # that alert at once, for one job; the rest wait for the reminder
MOST_UNMENDED = 50
FORGOTTEN_AFTER = 7 * DAY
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


def is_news(failure: Failure, earlier: Failure | None, alerted_at: Sequence[float], now: float) -> bool:
    """Whether a failure of a job that is failing already must alert too."""
    if earlier and earlier.signature == failure.signature:
        return False
    if earlier is None and _is_ordinary(failure):
        return True  # however many runs with other inputs have failed today
    return sum(abs(now - time) < DAY for time in alerted_at) < NEW_FAILURES_A_DAY


def _is_ordinary(failure: Failure) -> bool:
    return not failure.inputs and not failure.is_backfill


def same_work(one: Failure, other: Failure) -> bool:
    """A back-fill's due time is one of its inputs."""
    if one.inputs != other.inputs:
        return False
    if one.is_backfill or other.is_backfill:
        return one.due_at == other.due_at
    return True


def with_failure(unmended: Sequence[Failure], failure: Failure, earlier: Failure | None) -> list[Failure]:
    others = [each for each in unmended if each is not earlier]
    if earlier:
        failure = replace(failure, count=earlier.count + 1, was_reported=earlier.was_reported or failure.was_reported)
    if len(others) >= MOST_UNMENDED:
        others.remove(next(each for each in others if not _is_ordinary(each)))
    return [*others, failure]


def job_succeeded(streak: Streak, unmended: Sequence[Failure], success: Failure) -> tuple[Streak, list[Failure], bool]:
    """The new streak, the failures that stand, and whether a recovery is to be told. `success` says what was run."""
    mended = [each for each in unmended if same_work(each, success)]
    left = [each for each in unmended if each not in mended and not _is_forgotten(each, success.at)]
    if not left:
        was_only_forgotten = bool(unmended) and not mended
        return Streak(), [], streak.alerts > 0 and not was_only_forgotten
    if len(left) == len(unmended):
        return streak, left, False
    return of_only(streak, left), left, any(each.was_reported for each in mended)


def of_only(streak: Streak, left: Sequence[Failure]) -> Streak:
    """The streak once only these of its failures stand."""
    failures = sum(each.count for each in left)
    unreported = min(streak.unreported, sum(each.count for each in left if not each.was_reported))
    return replace(streak, failures=failures, unreported=unreported)


def _is_forgotten(failure: Failure, now: float) -> bool:
    """Nobody may ever repeat a run that had inputs of its own, and it must not mark the job as failing for good."""
    return not _is_ordinary(failure) and now - failure.at > FORGOTTEN_AFTER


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
