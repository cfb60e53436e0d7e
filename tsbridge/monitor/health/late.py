"""Decides whether one run is overdue."""

import math

from peewee import fn

from tsbridge.db.models import Run
from tsbridge.db.reads import chains_around
from tsbridge.monitor.health.waiting import IN_LINE, Snapshot
from tsbridge.scheduler import lateness
from tsbridge.states import ACTIVE, DELAYS, OF_A_QUEUE, State, Waits
from tsbridge.text import DAY

PATIENCE = 5 * 60  # with what should happen at once
ASKED_FOR = (*DELAYS, Waits.PAUSE, Waits.RESTORE, Waits.LIST)


def is_past_its_time(work: Snapshot, run: Run) -> bool:
    if not _has_passed(work, run):
        return False
    if run.started_at is not None:
        return True
    first = work.first_step(run)
    if lateness.after_pauses(run, [run, first], work.holds, work.now) > work.now or _is_paced_by_rate(work, run, first):
        return False
    if run.definition.warn_after is not None or run.attempt > 1:
        return True
    return not _has_good_reason(work, first)


def _has_passed(work: Snapshot, run: Run) -> bool:
    """A limit that is written for a chain stands in for those that its steps have learnt."""
    if run.late_at is None or work.now < run.late_at:
        return False
    return run.definition.warn_after is not None or written_limit(run) is None


def written_limit(run: Run) -> float | None:
    """Its own `warn_after`, or else that of the nearest chain around it that has one."""
    limits = [each.definition.warn_after for each in chains_around(run)]
    return next((limit for limit in limits if limit is not None), None)


def _is_paced_by_rate(work: Snapshot, run: Run, first: Run) -> bool:
    """Its clock starts anew each time that its queue's rate lets a run ahead of it start."""
    queue = work.queues.get(first.queue)
    if queue is None or not queue.definition.rate or work.wait_of(first).kind in (Waits.LOCK, Waits.AFTER):
        return False
    culprit = work.in_the_way_of(first)
    is_next_in_pace = culprit.state != State.RUNNING and work.wait_of(culprit).kind in OF_A_QUEUE
    return is_next_in_pace or work.now < queue.progressed_at + lateness.limit_of_wait(run)


def _has_good_reason(work: Snapshot, run: Run) -> bool:
    """It is about to start, or the run in its way is at work within its limit."""
    culprit = work.in_the_way_of(run)
    if culprit.state == State.RUNNING:
        return _is_within_limit(work, culprit)
    wait = work.wait_of(culprit)
    is_between_commands = wait.kind == Waits.RETRY or (wait.kind == Waits.TIME and culprit.is_part)
    return not wait.is_explained or (is_between_commands and _is_within_limit(work, culprit))


def _is_within_limit(work: Snapshot, run: Run) -> bool:
    """One that is written or learnt. The day that a one-off gets is neither."""
    limit = written_limit(run)
    has_limit = run.owner is not None if limit is None else limit < math.inf
    return has_limit and not any(_has_passed(work, each) for each in chains_around(run))


def is_stuck(work: Snapshot, run: Run) -> bool:
    """Nothing is in its way, and yet it does not start. A delay that has run out is ended by the next cycle."""
    if is_held_for_good(work, run):
        return True
    return run.waits not in DELAYS and not work.wait_of(run).is_explained and time_free_to_start(work, run) >= PATIENCE


def is_held_for_good(work: Snapshot, run: Run) -> bool:
    queue = work.queues.get(run.queue)
    return queue is not None and run.state == State.QUEUED and run.token in (queue.stuck or [])


def time_free_to_start(work: Snapshot, run: Run) -> float:
    """What held it up until it was handed over does not count, be that a lock or a machine that was suspended."""
    since = max(run.ready_at, run.queued_at or 0)
    if queue := work.queues.get(run.queue):
        since = max(since, queue.progressed_at + max((rate.seconds for rate in queue.definition.rate), default=0))
    return _time_waited(work, run, since)


def _time_waited(work: Snapshot, run: Run, since: float) -> float:
    return work.now - max(since, lateness.end_of_pauses(run, work.holds, work.now))


def is_starved(work: Snapshot, run: Run) -> bool:
    """It has waited for a day in a line that does not move, or that has become no shorter in that day."""
    waited = _time_waited(work, run, since=run.asked_at)
    if waited < DAY or waited < (written_limit(run) or 0) or work.wait_of(run).kind in ASKED_FOR:
        return False
    wait = work.wait_of(run)
    culprit = work.in_the_way_of(run)
    if culprit != run and (culprit.state == State.PENDING or _has_passed(work, culprit)):
        return False  # that one is judged for itself
    if _has_run_for_a_day(work, culprit) and _is_within_limit(work, culprit):
        return False
    if wait.kind not in OF_A_QUEUE and (wait.behind is None or _has_run_for_a_day(work, wait.behind)):
        return True
    return wait.kind != Waits.AFTER and not _has_line_shortened(work, run)


def _has_run_for_a_day(work: Snapshot, run: Run) -> bool:
    return run.started_at is not None and work.now - run.started_at >= DAY


def _has_line_shortened(work: Snapshot, run: Run) -> bool:
    """In the last day, more runs like it have left the line than have joined it."""
    since = work.now - DAY
    in_queue = Run.select(Run.id).where(Run.host == run.host, Run.queue == run.queue)
    alike = Run.needs_slot == run.needs_slot, Run.priority == run.priority, Run.precedence == run.precedence
    # When a window opens, all that have waited for it become ready anew.
    joined = in_queue.where(Run.waits << IN_LINE, *alike, Run.ready_at > since, not run.definition.window)
    goes_no_sooner = (Run.priority < run.priority) | (
        (Run.priority == run.priority) & (Run.precedence <= run.precedence)
    )
    started = in_queue.where(fn.COALESCE(Run.started_at, Run.queued_at) > since, goes_no_sooner)
    ended = started.where(Run.ended_at > since).limit(None if joined.exists() else 1)
    left = ended.count() + started.where(Run.state << ACTIVE).count()
    return bool(left and joined.limit(left).count() < left)
