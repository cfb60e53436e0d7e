"""Learns how long each job usually takes, and how long it may take before it is overdue."""

from tsbridge.db.alert_models import JobStats, step_subject
from tsbridge.db.models import Run
from tsbridge.db.reads import find_stats
from tsbridge.jobs.definitions import Definition
from tsbridge.text import DAY, HOUR

REMEMBERED = 20  # successes
LEAST_MARGIN = 15 * 60
WITHOUT_HISTORY = HOUR
OF_A_ONE_OFF = DAY


def subject_of(run: Run) -> str | None:
    """Under which its times are learnt. A one-off has none."""
    if run.step and run.chain_job:
        return step_subject(run.chain_job, run.step)
    return run.job


def stats_of(run: Run) -> JobStats | None:
    subject = subject_of(run)
    return find_stats(run.host, subject) if subject else None


def learn(stats: JobStats, run: Run) -> None:
    """From a success. One that resumed another did only part of the work."""
    if run.duration is not None and not (run.plan and run.plan.resumes):
        stats.durations = [*(stats.durations or []), round(run.duration, 3)][-REMEMBERED:]


def usual_duration(stats: JobStats | None) -> float | None:
    """The median of its last successes."""
    if stats is None or not stats.durations:
        return None
    ordered = sorted(stats.durations)
    middle = len(ordered) // 2
    return (ordered[middle] + ordered[-1 - middle]) / 2


def allowance(run: Run) -> float:
    """Its `warn_after`, written or learnt."""
    if run.definition.warn_after is not None:
        return run.definition.warn_after
    if subject_of(run) is None:
        return OF_A_ONE_OFF
    return max(_learnt(stats_of(run)), _granted_to_steps(run.definition))


def _learnt(stats: JobStats | None) -> float:
    if stats is None or not stats.durations:
        return WITHOUT_HISTORY
    longest = max(stats.durations)
    return max(2 * longest, longest + LEAST_MARGIN)


def _granted_to_steps(chain: Definition) -> float:
    """A chain may take as long as the user has allowed its steps, also those of the jobs that it nests."""
    nested = list(chain.jobs.values())
    steps = [step for each in (chain, *nested) for step in each.steps.values()]
    return sum(each.warn_after or 0 for each in (*nested, *steps))
