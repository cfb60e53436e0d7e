"""How long a run has taken, how long it usually does, and how long it may before it is overdue."""

from collections.abc import Iterable

from tsbridge.db.alert_models import JobStats, step_subject
from tsbridge.db.holds import Holds, time_held
from tsbridge.db.models import Attempt, Hold, HoldKind, Run
from tsbridge.db.reads import find_stats
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.windows import time_closed
from tsbridge.states import Origin, State
from tsbridge.text import DAY, HOUR, zone

REMEMBERED = 20  # successes
REMEMBERED_HOURS = 8 * 24  # so that a weekly backup is known too
SLOW = 60  # a quicker turnaround would hardly change a limit
LEAST_MARGIN = 15 * 60
WITHOUT_HISTORY = HOUR
OF_A_ONE_OFF = DAY

_STEP_COLUMNS = (Run.id, Run.job, Run.queue, Run.has_command, Run.started_at, Run.ended_at, Run.delayed, Run.not_before)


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
    stats.durations = remember(stats.durations, run.duration)
    learn_wait(stats, run)


def learn_wait(stats: JobStats, run: Run) -> None:
    """From a success, or a run that had its turn and found nothing to do."""
    if run.origin == Origin.SCHEDULE and run.ended_at:  # a back-fill must not make it forget its nightly wait
        turnaround = time_taken(run, Holds(run.host, run.due_at), run.ended_at)
        if run.state == State.SUCCEEDED:
            stats.turnarounds = remember(stats.turnarounds, turnaround)
        if turnaround > SLOW:
            _remember_slow_hour(stats, int(run.due_at // HOUR), turnaround)


def _remember_slow_hour(stats: JobStats, hour: int, turnaround: float) -> None:
    known = {other: time for other, time in (stats.slow_hours or {}).items() if hour - int(other) < REMEMBERED_HOURS}
    known[str(hour)] = max(known.get(str(hour), 0), round(turnaround))
    stats.slow_hours = known


def _at_this_time_of_day(stats: JobStats, due: float) -> list[float]:
    """The slow turnarounds of earlier days, give or take an hour.

    A frequent job has its 20 successes within a day, and so would forget that it waits for the backup every night.
    """
    hour = int(due // HOUR)
    known = stats.slow_hours or {}
    hours = [hour - back + shift for back in range(24, REMEMBERED_HOURS, 24) for shift in (-1, 0, 1)]
    return [known[str(other)] for other in hours if str(other) in known]


def usual_duration(stats: JobStats | None) -> float | None:
    """The median of its last successes."""
    if stats is None or not stats.durations:
        return None
    ordered = sorted(stats.durations)
    middle = len(ordered) // 2
    return (ordered[middle] + ordered[-1 - middle]) / 2


def allowance(run: Run, from_start: bool = False) -> float:
    """Its `warn_after`, written or learnt."""
    if run.definition.warn_after is not None:
        return run.definition.warn_after
    if subject_of(run) is None:
        return OF_A_ONE_OFF
    return max(_learnt(run, from_start), _granted_to_steps(run.definition))


def _learnt(run: Run, from_start: bool) -> float:
    stats = stats_of(run)
    if stats is None or not stats.durations:
        return WITHOUT_HISTORY
    longest = max(stats.durations)
    if run.origin == Origin.SCHEDULE and not from_start:
        longest = max([longest, *(stats.turnarounds or []), *_at_this_time_of_day(stats, run.due_at)])
    return max(2 * longest, longest + LEAST_MARGIN)


def _granted_to_steps(chain: Definition) -> float:
    """A chain may take as long as the user has allowed its steps, also those of the jobs that it nests."""
    nested = list(chain.jobs.values())
    steps = [step for each in (chain, *nested) for step in each.steps.values()]
    return sum(each.warn_after or 0 for each in (*nested, *steps))


def time_taken(run: Run, holds: Holds, now: float) -> float:
    """Since it was due or asked for, without pauses and the delays asked for. It is never less than it has worked."""
    worked = time_worked(run, now)
    if run.origin == Origin.SCHEDULE:
        since, delays = run.due_at, _delayed_so_far(run, now)
    elif run.attempt > 1 or _is_expected_to_wait(run):  # a retry moves `ready_at`
        return worked
    else:
        since, delays = run.ready_at, 0 if run.has_command else run.delayed
    began, steps = _beginning(run)
    delays += sum(_delayed_so_far(step, now) for step in steps if step.has_command)
    pauses = [pause for each in (run, *steps) for pause in pauses_of(each, holds)]
    until = now if began is None else began  # a pause or a window holds up only what has not begun
    closed = 0 if run.is_forced else time_closed(run.definition.window, zone(run.definition.tz), since, until)
    return max(worked, now - since - time_held(pauses, since, until) - closed - delays)


def _is_expected_to_wait(run: Run) -> bool:
    """Nobody has said by when it must end, or it is one of many, or it follows other runs."""
    is_one_of_many = run.batch is not None or run.origin == Origin.BACKFILL
    follows_others = run.origin == Origin.ONE_OFF and bool(run.definition.after)
    return run.definition.warn_after is None or is_one_of_many or follows_others


def time_worked(run: Run, now: float) -> float:
    """In all of its attempts."""
    earlier = Attempt.select(Attempt.started_at, Attempt.ended_at).where(
        Attempt.run == run.id, Attempt.number < run.attempt
    )
    worked: float = (
        sum(each.ended_at - each.started_at for each in earlier if each.started_at) if run.attempt > 1 else 0
    )
    began, steps = _beginning(run)
    if began is None:
        return worked
    delays = sum(_delayed_so_far(step, now) for step in steps if step.has_command)
    if not run.has_command:  # a command starts after its delays, and a chain has them within it
        delays += run.delayed
    return worked + max(0, now - began - delays)


def _beginning(run: Run) -> tuple[float | None, list[Run]]:
    """When its present attempt began to work, and its steps."""
    began = None if run.state in (State.PENDING, State.QUEUED) else run.started_at
    if began is None or run.has_command:
        return began, []
    steps = _steps_within(run.id)
    return _work_began(began, steps), steps


def _delayed_so_far(run: Run, now: float) -> float:
    """A delay stops the run's clock, and must not turn it back."""
    still_to_wait = max(0, (run.not_before or now) - now)
    return max(0, run.delayed - still_to_wait)


def pauses_of(run: Run, holds: Holds) -> list[Hold]:
    restores = [hold for hold in holds.all if hold.kind == HoldKind.RESTORED]
    return [*holds.of_job(run.job), *holds.of_queue(run.queue), *restores]


def _steps_within(chain: int) -> list[Run]:
    """Those of the chains that it nests too."""
    steps = list(Run.select(*_STEP_COLUMNS).where(Run.parent == chain, Run.position.is_null()))
    nested = [step for step in steps if not step.has_command and step.started_at is not None]
    return steps + [inner for step in nested for inner in _steps_within(step.id)]


def _work_began(chain_started: float, steps: list[Run]) -> float | None:
    """A chain needs no slot, so it is called running while its first step still waits for one."""
    starts = [step.started_at for step in steps if step.has_command and step.started_at is not None]
    own_starts = [start for start in starts if start >= chain_started]  # a resume keeps steps of an earlier run
    if own_starts:
        return min(own_starts)
    is_waiting = any(step.ended_at is None for step in steps)
    return None if is_waiting else chain_started
