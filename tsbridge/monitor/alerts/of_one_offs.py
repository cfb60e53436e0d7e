"""When one-offs alert: a few singly, and the rest in summaries."""

from tsbridge.db import failures
from tsbridge.db.alert_models import ONE_OFFS, AlertKind, JobStats, Streak
from tsbridge.db.models import Run
from tsbridge.jobs.definitions import AlertOn
from tsbridge.monitor.alerts import folding
from tsbridge.monitor.alerts.ledger import Ledger, note_failure, note_latest
from tsbridge.states import ACTIVE, FAILURES, Origin, Waits
from tsbridge.text import HOUR


def ended(ledger: Ledger, run: Run) -> None:
    wants_result = ledger.wants_result(run)
    if wants_result:
        ledger.tell(run, AlertKind.RESULT, 1)
    if run.state not in FAILURES or run.definition.alert == AlertOn.NEVER:
        return

    # One-offs fold together, but never with those that other people are told of.
    channels = run.definition.channels
    stats = ledger.stats_of(f"{ONE_OFFS} {'*' if channels is None else ','.join(channels)}")
    note_latest(stats, run)
    note_failure(stats, run)
    if wants_result:
        return
    streak, kind = folding.one_off_failed(stats.streak, ledger.now, ledger.is_silenced(None))
    _set_streak(stats, streak, ledger.now)
    if kind:
        ledger.tell(run, kind, streak.failures)


def review(ledger: Ledger, stats: JobStats) -> None:
    if ledger.is_silenced(None):
        return
    count = stats.streak.unreported
    streak = folding.summary(stats.streak, _are_drained(ledger.host.name), ledger.now)
    if streak is None:
        return
    _set_streak(stats, streak, ledger.now)
    ledger.tell_of(stats.last_failure, AlertKind.SUMMARY, count)


def begin_afresh_if_settled(stats: JobStats, now: float) -> None:
    """Once no failure of the streak's hour is open, no summary is owed, and the next failure alerts at once."""
    hour_ends = stats.streak.remind_at
    if hour_ends is not None and not failures.exist(*failures.of(stats.host, None), Run.ended_at + HOUR >= hour_ends):
        _set_streak(stats, Streak(), now)


def _set_streak(stats: JobStats, streak: Streak, now: float) -> None:
    stats.streak = streak
    if not streak.unreported:
        stats.review_at = None
    elif folding.may_sum_up_early(streak):
        stats.review_at = now
    else:
        stats.review_at = streak.remind_at


def _are_drained(host: str) -> bool:
    waiting = Run.select(Run.id).where(Run.origin == Origin.ONE_OFF, Run.waits == Waits.SLOT, Run.host == host)
    # Asked for the origin too, the database could read every one-off in the history.
    active = Run.select(Run.origin).where(Run.state << ACTIVE, Run.host == host)
    return not waiting.exists() and all(run.origin != Origin.ONE_OFF for run in active)
