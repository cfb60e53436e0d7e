"""What follows from the end of a run for the work that comes `after` it. `blockers` says whether that may start."""

from tsbridge.db import statements, tuned
from tsbridge.db.models import Job, Run
from tsbridge.scheduler import arrivals, blockers, new_runs, transitions
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import Origin, SkippedBy, State, Waits


def follow_ends(cycle: Cycle) -> None:
    """In the transaction that ends the runs, so that each success makes exactly one."""
    ended, cycle.ended = cycle.ended, []
    for run in ended:
        if run.job and run.state == State.SUCCEEDED:
            for job in tuned.FOLLOWERS.rows(host=run.host, job=run.job):
                _make_run(cycle, job, run)
        if run.job and tuned.OLDEST_BLOCKED.first(host=run.host, thing=blockers.success_of(run.job)):
            waiting = Run.waits_on == blockers.success_of(run.job)
            transitions.unblock(waiting, (Run.due_at >= run.due_at) | (Run.origin == Origin.SCHEDULE))
        if run.job and run.skipped_by == SkippedBy.FILE:
            arrivals.forget_skipped(run)
    whole = [run for run in ended if run.parent is None]
    if whole and tuned.ONE_OFF_THAT_FOLLOWS.first():
        names = [name for run in whole for name in (str(run.id), run.batch) if name]
        cycle.changed |= dict.fromkeys(map(blockers.end_of_work, names))
        cycle.renew_view()


def follower_of(job: Job, cause: Run, now: float) -> Run:
    """It is not yet stored, and has yet to face its overlap policy."""
    origin = Origin.BACKFILL if cause.origin == Origin.BACKFILL else Origin.EVENT
    run = new_runs.new_run(job.host, job.definition, origin, now, now, job=job.name)
    run.due_at = cause.due_at
    run.is_ad_hoc = cause.is_ad_hoc
    run.caused_by = cause.id
    return run


def _make_run(cycle: Cycle, job: Job, cause: Run) -> None:
    if job.definition.enabled:
        run = statements.insert(new_runs.unless_it_overlaps(follower_of(job, cause, cycle.now), cycle.now))
        if run.state == State.SKIPPED:
            cycle.alerts.run_ended(run)


def miss_waiting(cycle: Cycle, job: Job) -> None:
    """The job's next due time has come."""
    waiting = Run.job == job.name, Run.waits == Waits.AFTER, Run.origin == Origin.SCHEDULE, Run.host == job.host
    for run in list(Run.select().where(*waiting)):
        if found := blockers.blocker(run, cycle.view):
            reason = f"its next due time came first: {found.words}"
            transitions.finish(cycle, run, Outcome(State.MISSED, cycle.now, reason=reason))


def look_again(cycle: Cycle) -> None:
    """For each tick. What a job waited for may have changed with no run ending, as by a pause."""
    of_jobs = Run.origin << (Origin.SCHEDULE, Origin.BACKFILL)
    for run in list(Run.select().where(of_jobs, Run.waits == Waits.AFTER, Run.host == cycle.host.name)):
        found = blockers.blocker(run, cycle.view)
        if found is None or found.on != run.waits_on:
            transitions.unblock(Run.id == run.id)
