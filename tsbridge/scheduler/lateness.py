"""Computes `late_at`, the time after which a run is overdue.

A written `warn_after` counts from when the run could first start. A learnt limit counts from its first command.
"""

import math
from collections.abc import Iterable

from tsbridge.db.holds import Holds
from tsbridge.db.models import Hold, HoldKind, Run
from tsbridge.monitor.alerts.durations import allowance
from tsbridge.scheduler.admission.blockers import window_opens_at
from tsbridge.states import Origin, Precedence
from tsbridge.text import HOUR

SCHEDULED_WAIT = HOUR  # for its start, if it has no `warn_after`
LONGEST_STOP = 6 * HOUR  # of the clock, by all the delays between a run's attempts


def while_waiting(run: Run, could_start_at: float) -> float | None:
    """For a run that has not begun. Only its own window puts off the start of its clock further."""
    limit = limit_of_wait(run)
    return _time(window_opens_at(run, could_start_at) + limit) if limit < math.inf else None


def limit_of_wait(run: Run) -> float:
    """A run of a batch or a back-fill is expected to wait for the others, so it is timed from its own start."""
    if run.definition.warn_after is None:
        return SCHEDULED_WAIT if run.origin == Origin.SCHEDULE else math.inf
    return math.inf if run.batch or run.origin == Origin.BACKFILL else run.definition.warn_after


def at_start(run: Run, command: Run, has_rate: bool) -> float | None:
    """For a run whose attempt has begun with this command: its own, or its first step's."""
    assert command.started_at is not None
    limit = allowance(run)
    from_now = command.started_at + limit
    counts_from_now = run.attempt == 1 and (run.definition.warn_after is None or has_rate)
    if run.late_at is None or counts_from_now:
        return _time(from_now)
    holds = Holds(run.host, since=run.late_at - limit)
    return _time(min(from_now, after_pauses(run, [run, command], holds, command.started_at)))


def after_pauses(run: Run, held: Iterable[Run], holds: Holds, now: float) -> float:
    """Its `late_at`, put off by the pauses that have held it or its first step before it was late."""
    limit = allowance(run) if run.attempt > 1 or run.started_at else limit_of_wait(run)
    late_at = run.late_at or math.inf
    for pause in sorted((each for other in held for each in _pauses_of(other, holds)), key=lambda each: each.since):
        if pause.since <= min(now, late_at):
            ends = math.inf if pause.until is None else window_opens_at(run, pause.until)
            late_at = max(late_at, ends + min(limit, late_at - pause.since))
    return late_at


def end_of_pauses(run: Run, holds: Holds, now: float) -> float:
    """When the latest pause that has held the run ended or ends. 0 if there has been none."""
    pauses = [hold for hold in _pauses_of(run, holds) if hold.since <= now]
    return max((math.inf if hold.until is None else hold.until for hold in pauses), default=0)


def _pauses_of(run: Run, holds: Holds) -> list[Hold]:
    pauses = [hold for hold in holds.all if hold.kind == HoldKind.RESTORED and run.earliest_start <= hold.since]
    if run.precedence == Precedence.UNDER_WAY:
        return pauses
    return [*pauses, *holds.of_queue(run.queue), *holds.of_job(None if run.is_forced else run.job)]


def _time(time: float) -> float | None:
    return None if time == math.inf else time
