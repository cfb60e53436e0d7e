"""What follows from the end of a run for the work that comes `after` it. `blockers` says whether that may start."""

from collections.abc import Iterable

from tsbridge.db import statements, tuned
from tsbridge.db.models import Job, Run
from tsbridge.scheduler import arrivals, blockers, new_runs, transitions, wait_lists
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
        if run.job:
            _unblock_periods_of(cycle, run)
        if run.job and run.skipped_by == SkippedBy.FILE:
            arrivals.forget_skipped(run)
    if ended:
        unblock_after_ends(cycle, ended)


def unblock_after_ends(cycle: Cycle, ended: Iterable[Run]) -> None:
    """Unblock what waits for one of these runs, or for a batch of which one was the last."""
    host = cycle.host.name
    if not tuned.ANY_BLOCKED.first(host=host, thing=wait_lists.END):
        return
    cycle.renew_view()
    batches = set()
    for run in ended:
        transitions.unblock_list(host, wait_lists.for_end(run.id))
        batches.add(run.batch)
    for batch in filter(None, batches):
        if not tuned.ANY_OPEN_IN_BATCH.first(host=host, batch=batch):
            transitions.unblock_list(host, wait_lists.for_end(batch))


def _unblock_periods_of(cycle: Cycle, ended: Run) -> None:
    """Unblock the runs that wait for a success of its job, if it counts for their period."""
    thing = wait_lists.success_of(str(ended.job))
    is_waiting = Run.wait_thing.concat("") == thing  # which keeps the database from reading the whole list
    for first in tuned.FIRST_IN_NEXT_LIST.first_for_each("wait_group", host=ended.host, thing=thing):
        of_job = Run.job == first.job, Run.host == ended.host, is_waiting
        with cycle.handling(first):
            period_ends = cycle.view.trigger_of(first).time_from(ended.due_at)
        transitions.unblock(Run.due_at.between(ended.due_at, period_ends), *of_job)
        if ended.is_ad_hoc:
            transitions.unblock(Run.origin == Origin.SCHEDULE, Run.waits == Waits.AFTER, *of_job)


def follower_of(job: Job, cause: Run, now: float) -> Run:
    """It is not yet stored, and has yet to face its overlap policy."""
    origin = Origin.BACKFILL if cause.origin == Origin.BACKFILL else Origin.EVENT
    run = new_runs.new_run(job.host, job.definition, origin, now, now, job=job.name, due_at=cause.due_at)
    run.is_ad_hoc = cause.is_ad_hoc
    run.caused_by = cause.id
    return run


def _make_run(cycle: Cycle, job: Job, cause: Run) -> None:
    if job.definition.enabled:
        run = statements.insert(new_runs.unless_it_overlaps(follower_of(job, cause, cycle.now), cycle.now))
        if run.state == State.SKIPPED:
            cycle.report_end(run)


def miss_waiting(cycle: Cycle, job: Job) -> None:
    """The job's next due time has come."""
    if cycle.holds.job_pause(job.name, cycle.now):
        return
    waiting = Run.origin == Origin.SCHEDULE, Run.waits << (Waits.AFTER, Waits.SLOT), Run.job == job.name
    for run in list(Run.select().where(*waiting, Run.host == job.host)):
        found = blockers.blocker(run, cycle.view)
        if found and found.kind == Waits.AFTER:
            reason = f"its next due time came first: {found.words}"
            transitions.finish(cycle, run, Outcome(State.MISSED, cycle.now, reason=reason))
