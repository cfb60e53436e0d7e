"""How long a run has taken, how long it usually does, and how long it may before it is overdue."""

from collections.abc import Iterable

from tsbridge.db.alert_models import JobStats, find_stats, step_subject
from tsbridge.db.holds import Holds, time_held
from tsbridge.db.models import Hold, HoldKind, Run
from tsbridge.db.statements import Statement, given
from tsbridge.states import Origin, State

REMEMBERED = 20  # successes
LEAST_MARGIN = 15 * 60
WITHOUT_HISTORY = 3600
OF_A_ONE_OFF = 24 * 3600

_STEP_TIMES = Statement(
    Run,
    lambda: Run.select(Run.id, Run.has_command, Run.started_at, Run.delayed).where(Run.parent == given("chain")),
)


def subject_of(run: Run) -> str | None:
    """Under which its times are learnt. A one-off has none."""
    if run.step and run.chain_job:
        return step_subject(run.chain_job, run.step)
    return run.job


def stats_of(run: Run) -> JobStats | None:
    subject = subject_of(run)
    return find_stats(run.host, subject) if subject else None


def remember(times: Iterable[float] | None, time: float) -> list[float]:
    return [*(times or []), round(time, 3)][-REMEMBERED:]


def learn(stats: JobStats, run: Run) -> None:
    """From a job's success. One that resumed another did only part of the work."""
    if run.duration is None or run.ended_at is None or (run.plan and run.plan.resumes):
        return
    turnaround = run.duration
    if run.origin == Origin.SCHEDULE:
        turnaround = time_taken(run, Holds(run.host, run.due_at), run.ended_at)
    stats.durations = remember(stats.durations, run.duration)
    stats.turnarounds = remember(stats.turnarounds, turnaround)


def usual_duration(stats: JobStats | None) -> float | None:
    """The median of its last successes."""
    if stats is None or not stats.durations:
        return None
    ordered = sorted(stats.durations)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def allowance(run: Run, stats: JobStats | None, from_start: bool = False) -> float:
    """Its `warn_after`, written or learnt."""
    if run.definition.warn_after is not None:
        return run.definition.warn_after
    if subject_of(run) is None:
        return OF_A_ONE_OFF
    if stats is None:
        return WITHOUT_HISTORY
    times = stats.turnarounds if run.origin == Origin.SCHEDULE and not from_start else stats.durations
    if not times:
        return WITHOUT_HISTORY
    longest = max(times)
    return max(2 * longest, longest + LEAST_MARGIN)


def time_taken(run: Run, holds: Holds, now: float) -> float:
    """From its due time if it is scheduled, and else from its start, without pauses and the delays asked for."""
    if run.origin == Origin.SCHEDULE:
        since = run.due_at
        delayed = run.delayed
    elif run.started_at is None or run.state in (State.PENDING, State.QUEUED):
        return 0
    else:
        since = run.started_at
        delayed = 0 if run.has_command else run.delayed  # a command starts after its delays, a chain before them

    # A pause holds up only what has not begun.
    began = None if run.state in (State.PENDING, State.QUEUED) else run.started_at
    if began is not None and not run.has_command:
        began, retry_delays = _of_steps(run.id)
        delayed += retry_delays
    paused = time_held(pauses_of(run, holds), since, now if began is None else began)
    return max(0, now - since - paused - delayed)


def pauses_of(run: Run, holds: Holds) -> list[Hold]:
    restores = [hold for hold in holds.all if hold.kind == HoldKind.RESTORED]
    return [*holds.of_job(run.job), *holds.of_queue(run.queue), *restores]


def _of_steps(chain: int) -> tuple[float | None, float]:
    """When a chain's first command started, and its steps' retry delays. Its own row has the other delays."""
    starts = []
    delayed = 0.0
    for step, has_command, started_at, delay in _STEP_TIMES.tuples(chain=chain):
        if not has_command and started_at is not None:
            started_at, delay = _of_steps(step)
        delayed += delay
        if started_at is not None:
            starts.append(started_at)
    return min(starts, default=None), delayed
