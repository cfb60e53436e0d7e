"""What to do about overlap, downtime, failure and a backlog."""

from typing import NamedTuple

UNFINISHED = ("pending", "queued", "running")
RETRIED = ("failed", "timeout", "lost")
FAILURES = (*RETRIED, "missed", "stalled")
STATES = (*UNFINISHED, "succeeded", *FAILURES, "cancelled", "skipped")
CODES = {"succeeded": 0, "timeout": 124, "lost": 125, "stalled": 125, "cancelled": 143}

CATCH_UP_CAP = 100
ON_TIME = 120  # how late a tick may be before `catch_up = "none"` takes it for downtime
LONGEST_BACK_OFF = 3600
DAY = 86400
HOUR = 3600


def exit_status(state: str, code: int | None) -> int:
    """A run's end as one number, for `--wait` and for a chain's rules."""
    return CODES.get(state, code or 1)


def result(state: str, code: int | None, signal: int | None, reason: str | None) -> str:
    """A run's end in words."""
    meaning = {126: " (not executable)", 127: " (not found)"}.get(code or 0, "")
    how = f", signal {signal}" if signal else f", exit code {code}{meaning}"
    return state + how * (state == "failed") + (f": {reason}" if reason else "")


def catch_up(policy: str, due: list[float], now: float) -> list[float]:
    """Which of the latest due times still get a run."""
    if policy == "all":
        return due[-CATCH_UP_CAP:]
    return due[-1:] if policy == "latest" or now - due[-1] < ON_TIME else []


def overlaps(policy: str, waiting: bool, running: bool) -> str | None:
    """Why a new run is skipped, given the job's earlier runs."""
    if policy == "skip" and (waiting or running):
        return "an earlier run had not ended"
    if policy == "merge" and waiting:
        return "merged into the run that was waiting"
    return None


def retry_delay(state: str, attempt: int, retries: int, first_delay: float) -> float | None:
    """How long to wait after this attempt, or None if it is the last. The delay doubles each time."""
    if state not in RETRIED or attempt > retries:
        return None
    return max(first_delay, min(first_delay * 2.0 ** min(attempt - 1, 30), LONGEST_BACK_OFF))


class Streak(NamedTuple):
    """Failures in a row, and what the operator has been told of them."""

    failures: int = 0
    untold: int = 0
    alerts: int = 0
    remind_at: float | None = None

    def is_due(self, now: float) -> bool:
        """A time days ahead was set by a clock that has since been put back."""
        return self.remind_at is not None and not 0 < self.remind_at - now <= 3 * DAY


def job_failed(streak: Streak, after: int, now: float) -> tuple[Streak, str | None]:
    """The new streak, and the kind of alert to raise, if any."""
    streak = streak._replace(failures=streak.failures + 1, untold=streak.untold + 1)
    if streak.remind_at is None and streak.failures >= after:
        return told(streak, now + DAY), "failure"
    if streak.is_due(now):
        return told(streak, now + DAY), "reminder"
    return streak, None


def job_succeeded(streak: Streak) -> tuple[Streak, str | None]:
    return Streak(), "recovery" if streak.alerts else None


def told(streak: Streak, remind_at: float | None) -> Streak:
    return Streak(streak.failures, 0, streak.alerts + 1, remind_at)


SINGLE_ALERTS, EARLY_SUMMARIES = 3, 3


def one_off_failed(streak: Streak, now: float) -> tuple[Streak, str | None]:
    """The first few failures of an hour alert one by one, and the rest wait for a summary."""
    if not streak.untold and (streak.remind_at is None or streak.is_due(now)):
        streak = Streak(remind_at=now + HOUR)
    streak = streak._replace(failures=streak.failures + 1, untold=streak.untold + 1)
    return (told(streak, streak.remind_at), "failure") if streak.alerts < SINGLE_ALERTS else (streak, None)


def summary(streak: Streak, drained: bool, now: float) -> Streak | None:
    """The streak after a summary of one-offs, if one is due: when the last of them has ended, or the hour has."""
    if streak.is_due(now):
        return Streak(streak.failures, 0, SINGLE_ALERTS, now + HOUR)
    return told(streak, streak.remind_at) if drained and streak.alerts < SINGLE_ALERTS + EARLY_SUMMARIES else None


class Backlog(NamedTuple):
    """A queue's most waiting runs since they last halved, when that was seen, and how often it has risen."""

    most: int = 0
    at: float = 0
    rises: int = 0


def backlog(seen: Backlog, waiting: int, now: float) -> tuple[Backlog, bool]:
    """It keeps growing if it reaches a fifth new height, each ten minutes or more after the last, without halving."""
    if not waiting or waiting < seen.most / 2:
        return Backlog(), False
    if waiting <= seen.most or now - seen.at < 600:
        return seen, False
    return Backlog(waiting, now, seen.rises + 1), seen.rises >= 4
