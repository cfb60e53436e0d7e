"""When a job alerts: on a new failure, daily while it goes on failing, and when it recovers."""

import hashlib
import json
from dataclasses import replace

from tsbridge.db import failures
from tsbridge.db.alert_models import AlertKind, JobStats, Streak
from tsbridge.db.models import Failure, Run
from tsbridge.db.statements import change
from tsbridge.jobs import work
from tsbridge.jobs.definitions import AlertOn
from tsbridge.monitor.alerts import durations, folding, messages
from tsbridge.monitor.alerts.ledger import Ledger, note_failure, note_latest
from tsbridge.monitor.alerts.messages import StepReport
from tsbridge.states import FAILURES, State
from tsbridge.text import DAY, some_ids


def ended(ledger: Ledger, run: Run, stats: JobStats, closed: list[Run]) -> None:
    note_latest(stats, run)
    steps = messages.steps_of(run) if run.state != State.SUCCEEDED else StepReport()

    unfolded = _unfolded_kind(ledger, run, steps)
    if unfolded and not ledger.is_silenced(run.job):
        ledger.tell(run, unfolded, 1)

    if failures.has_failed(run):
        note_failure(stats, run)
    if run.is_open:
        _failed(ledger, stats, run, _signature(run, steps), closed, unfolded)
    elif closed:
        _make_good(ledger, stats, run, closed, is_quiet=unfolded is not None)

    if failures.settles_its_work(run):
        stats.last_success = run.ended_at
        durations.learn(stats, run)


def _unfolded_kind(ledger: Ledger, run: Run, steps: StepReport) -> AlertKind | None:
    """The alert that a run raises whatever the job's other runs did."""
    if run.clean_up_failed:
        return AlertKind.FAILURE
    if run.definition.alert == AlertOn.NEVER:
        return None
    if ledger.wants_result(run):
        return AlertKind.RESULT
    if run.state == State.CANCELLED and steps.commands:
        return AlertKind.CANCELLED
    if run.state in FAILURES and not run.is_open:
        return AlertKind.FAILURE
    return None


def _failed(
    ledger: Ledger, stats: JobStats, run: Run, signature: str, replaced: list[Run], unfolded: AlertKind | None
) -> None:
    now = ledger.now
    before = stats.streak
    earlier = _failures_of(replaced)
    was_reported = any(each.was_reported for each in earlier)
    is_news = _is_news(run, signature, earlier, stats, now)
    streak = folding.one_more(before)
    kind = unfolded or folding.kind_of_alert(streak, run.definition.alert_after, now, is_news)

    if kind == AlertKind.RESULT or (run.definition.alert == AlertOn.NEVER and not unfolded):
        streak = replace(before, failures=before.failures + 1)
    elif ledger.is_silenced(run.job) and (kind or before.alerts):
        streak = replace(streak, remind_at=now)  # so it is told when the silence ends
    elif kind:
        streak = folding.reported(streak, now + DAY)
        was_reported = True
        stats.alerted_at = [*(stats.alerted_at or []), now][-folding.NEW_FAILURES_A_DAY :]
        if not unfolded:
            ledger.tell(run, kind, streak.failures)
    change(run, failure=Failure(signature, _count(replaced) + 1, was_reported))
    _set_streak(stats, streak)


def _is_news(run: Run, signature: str, earlier: list[Failure], stats: JobStats, now: float) -> bool:
    """Whether a failure of a job that is failing already must alert too. `earlier` are those of the same work."""
    if any(each.signature == signature for each in earlier):
        return False
    if not earlier and run.work == work.USUAL:
        return True  # however much other work has failed today
    return folding.has_alerts_left(stats.alerted_at or [], now)


def _make_good(ledger: Ledger, stats: JobStats, run: Run, closed: list[Run], is_quiet: bool) -> None:
    """A recovery is told when the last open failure closes, or one that has had an alert of its own."""
    before = stats.streak
    is_still_failing = settle(stats, closed)
    if is_still_failing:
        count = _count(closed)
        is_recovery = any(each.was_reported for each in _failures_of(closed))
    else:
        count = before.failures
        is_recovery = before.alerts > 0

    if not is_recovery or is_quiet or run.definition.alert == AlertOn.NEVER:
        return
    if not ledger.is_silenced(run.job):
        others = some_ids(failures.ids(*failures.of(run.host, run.job)))
        ledger.tell(run, AlertKind.RECOVERY, count, others and f"with other inputs, it has still failed: run {others}")
    elif not is_still_failing:
        _set_streak(stats, Streak(0, count, before.alerts, ledger.now))  # so it is told when the silence ends


def settle(stats: JobStats, closed: list[Run]) -> bool:
    """Take failures that have been closed out of the job's streak, and say whether it has others."""
    if failures.exist(*failures.of(stats.host, stats.subject)):
        _set_streak(stats, folding.without(stats.streak, _count(closed)))
        return True
    _set_streak(stats, Streak())
    stats.alerted_at = None
    return False


def review(ledger: Ledger, stats: JobStats) -> None:
    """Tell what was folded or silenced."""
    streak = stats.streak
    if ledger.is_silenced(stats.subject):
        return
    if not streak.unreported or not folding.is_due(streak, ledger.now):
        _set_streak(stats, streak)
    elif streak.failures:
        _set_streak(stats, folding.reported(streak, ledger.now + DAY))
        kind = AlertKind.REMINDER if streak.alerts else AlertKind.FAILURE
        for run in failures.latest(*failures.of(stats.host, stats.subject)):
            ledger.tell(run, kind, streak.failures)
    else:
        _set_streak(stats, Streak())
        of_job = Run.select(Run.id).where(Run.job == stats.subject, Run.host == stats.host)
        success = of_job.where(Run.state == State.SUCCEEDED).order_by(Run.id.desc()).limit(1).scalar()
        ledger.tell_of(success, AlertKind.RECOVERY, streak.unreported)


def _set_streak(stats: JobStats, streak: Streak) -> None:
    stats.streak = streak
    stats.review_at = streak.remind_at if streak.unreported else None


def _failures_of(runs: list[Run]) -> list[Failure]:
    return [run.failure or Failure() for run in runs]


def _count(runs: list[Run]) -> int:
    return sum(each.count for each in _failures_of(runs))


def _signature(run: Run, steps: StepReport) -> str:
    how = [run.state, run.exit_code, run.signal, steps.failed]
    return hashlib.sha256(json.dumps(how).encode()).hexdigest()[:16]
