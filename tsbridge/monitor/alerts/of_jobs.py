"""When a job alerts: on a new failure, daily while it goes on failing, and when it recovers."""

import hashlib
import json
from dataclasses import replace

from tsbridge.db.alert_models import AlertKind, Failure, JobStats, Streak
from tsbridge.db.models import Run
from tsbridge.jobs.definitions import AlertOn
from tsbridge.monitor.alerts import durations, folding, messages
from tsbridge.monitor.alerts.ledger import Ledger, note_failure, note_latest
from tsbridge.monitor.alerts.messages import StepReport
from tsbridge.states import FAILURES, UNFINISHED, Origin, State
from tsbridge.text import DAY


def ended(ledger: Ledger, run: Run, stats: JobStats) -> None:
    note_latest(stats, run)
    steps = messages.steps_of(run) if run.state != State.SUCCEEDED else StepReport()
    is_partial = run.plan is not None and run.plan.is_partial

    unfolded = _unfolded_kind(ledger, run, steps, is_partial)
    if unfolded and not ledger.is_silenced(run.job):
        ledger.tell(run, unfolded, 1)

    if run.clean_up_failed or (run.state in FAILURES and not is_partial):
        note_failure(stats, run)
        _failed(ledger, stats, run, _as_failure(run, steps.failed, ledger.now), unfolded)
    elif run.state == State.SUCCEEDED and not is_partial:
        stats.last_success = run.ended_at
        durations.learn(stats, run)
        if stats.failures and not _is_still_behind(run, stats):
            _make_good(ledger, stats, run, is_quiet=unfolded is not None)
    elif run.state == State.SKIPPED and run.origin == Origin.BACKFILL and stats.failures:
        _make_good(ledger, stats, run, is_quiet=True)  # its hole was given up, or `only_if` found nothing to do
    elif run.state == State.SKIPPED and run.started_at is not None:
        durations.learn_wait(stats, run)


def _unfolded_kind(ledger: Ledger, run: Run, steps: StepReport, is_partial: bool) -> AlertKind | None:
    """The alert that a run raises whatever the job's other runs did."""
    if run.clean_up_failed:
        return AlertKind.FAILURE
    if run.definition.alert == AlertOn.NEVER:
        return None
    if ledger.wants_result(run):
        return AlertKind.RESULT
    if run.state == State.CANCELLED and steps.commands:
        return AlertKind.CANCELLED
    if is_partial and run.state in FAILURES:
        return AlertKind.FAILURE
    return None


def _failed(ledger: Ledger, stats: JobStats, run: Run, failure: Failure, unfolded: AlertKind | None) -> None:
    now = ledger.now
    before = stats.streak
    unmended = stats.unmended or []
    earlier = next((each for each in unmended if folding.same_work(each, failure)), None)
    is_news = folding.is_news(failure, earlier, stats.alerted_at or [], now)
    streak = folding.one_more(before)
    kind = unfolded or folding.kind_of_alert(streak, run.definition.alert_after, now, is_news)

    if kind == AlertKind.RESULT or (run.definition.alert == AlertOn.NEVER and not unfolded):
        streak = replace(before, failures=before.failures + 1)
    elif ledger.is_silenced(run.job) and (kind or before.alerts):
        streak = replace(streak, remind_at=now)  # so it is told when the silence ends
    elif kind:
        streak = folding.reported(streak, now + DAY)
        failure = replace(failure, was_reported=True)
        stats.alerted_at = [*(stats.alerted_at or []), now][-folding.NEW_FAILURES_A_DAY :]
        if not unfolded:
            ledger.tell(run, kind, streak.failures)
    stats.unmended = folding.with_failure(unmended, failure, earlier)
    _set_streak(stats, streak)


def _is_still_behind(success: Run, stats: JobStats) -> bool:
    """A job that cannot keep up misses and succeeds by turns. It has recovered only once it stops falling behind."""
    if success.origin != Origin.SCHEDULE:
        return False
    if not any(each.was_missed and each.at > success.due_at for each in stats.unmended or []):
        return False
    later = Run.select(Run.id).where(Run.job == success.job, Run.host == success.host, Run.id > success.id)
    return bool(later.where(Run.origin == Origin.SCHEDULE, Run.state << UNFINISHED).exists())


def _make_good(ledger: Ledger, stats: JobStats, run: Run, is_quiet: bool) -> None:
    """End the failures that had the same inputs as this run."""
    before = stats.streak
    streak, left, is_recovery = folding.job_succeeded(before, stats.unmended or [], _as_failure(run, [], ledger.now))
    count = before.failures - streak.failures
    _set_streak(stats, streak)
    stats.unmended = left
    if left:
        stats.last_failure = left[-1].run
    else:
        stats.alerted_at = None

    if not is_recovery or is_quiet or run.definition.alert == AlertOn.NEVER:
        return
    if not ledger.is_silenced(run.job):
        others = ", ".join(str(each.run) for each in left)
        ledger.tell(run, AlertKind.RECOVERY, count, others and f"with other inputs, it has still failed: run {others}")
    elif not left:
        _set_streak(stats, Streak(0, count, before.alerts, ledger.now))  # so it is told when the silence ends


def standing(stats: JobStats) -> list[int]:
    """The runs for which the job is failing."""
    latest = [stats.last_failure] if stats.failures and stats.last_failure else []
    return [each.run for each in stats.unmended or []] or latest


def acknowledge(stats: JobStats, runs: list[int]) -> None:
    """Their failures end as if they had been mended, but nobody is told of a recovery."""
    if not set(runs) & set(standing(stats)):
        return
    left = [each for each in stats.unmended or [] if each.run not in runs]
    _set_streak(stats, folding.of_only(stats.streak, left) if left else Streak())
    stats.unmended = left
    stats.alerted_at = None
    if left:
        stats.last_failure = left[-1].run


def review(ledger: Ledger, stats: JobStats) -> None:
    """Tell what was folded or silenced."""
    streak = stats.streak
    if ledger.is_silenced(stats.subject):
        return
    if not streak.unreported or not folding.is_due(streak, ledger.now):
        _set_streak(stats, streak)
    elif streak.failures:
        _set_streak(stats, folding.reported(streak, ledger.now + DAY))
        stats.unmended = [replace(each, was_reported=True) for each in stats.unmended or []]
        kind = AlertKind.REMINDER if streak.alerts else AlertKind.FAILURE
        ledger.tell_of(stats.last_failure, kind, streak.failures)
    else:
        _set_streak(stats, Streak())
        of_job = Run.select(Run.id).where(Run.job == stats.subject, Run.host == stats.host)
        success = of_job.where(Run.state == State.SUCCEEDED).order_by(Run.id.desc()).limit(1).scalar()
        ledger.tell_of(success, AlertKind.RECOVERY, streak.unreported)


def _set_streak(stats: JobStats, streak: Streak) -> None:
    stats.streak = streak
    stats.review_at = streak.remind_at if streak.unreported else None


def _as_failure(run: Run, failed_steps: list[str], now: float) -> Failure:
    # Parameters at their defaults are left out, so that a job can recover after its defaults were changed.
    params = {name: value for name, value in (run.params or {}).items() if run.definition.params.get(name) != value}
    return Failure(
        run=run.id,
        at=now,
        inputs=_digest([run.variables or {}, params]) if run.variables or params else "",
        due_at=run.due_at,
        is_backfill=run.origin == Origin.BACKFILL,
        signature=_digest([run.state, run.exit_code, run.signal, failed_steps]),
        was_missed=run.state == State.MISSED,
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
