"""Reacts to a run's end: makes the runs of jobs that follow it, and wakes runs that wait for it."""

from collections.abc import Iterable

from tsbridge.db import failures, files, statements, tuned
from tsbridge.db.models import Job, Run
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission import blockers, wait_lists
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.transitions import Outcome
from tsbridge.scheduler.triggers import new_runs
from tsbridge.states import Origin, SkippedBy, State, Waits


def follow_ends(cycle: Cycle) -> None:
    """In the transaction that ends the runs, so that each success makes exactly one."""
    ended, cycle.ended = cycle.ended, []
    for run in ended:
        if run.job and failures.settles_its_work(run):
            for job in tuned.FOLLOWERS.rows(host=run.host, job=run.job):
                _make_run(cycle, job, run)
        if run.job:
            cycle.changed[wait_lists.news_of(run.job)] = None
        if run.job and not run.is_ad_hoc:
            transitions.unblock_list(run.host, wait_lists.for_due_time(run.job, run.due_at))
        if run.file_stamp and (run.skipped_by == SkippedBy.FILE or run.file_changed):
            for watcher in tuned.JOB.rows(name=run.job, host=run.host):
                files.note_unfinished(watcher, run, cycle.now)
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


def follower_of(job: Job, cause: Run, now: float) -> Run:
    """It is not yet stored, and has yet to face its overlap policy."""
    origin = Origin.BACKFILL if cause.origin == Origin.BACKFILL else Origin.EVENT
    run = new_runs.new_run(job.host, job.definition, origin, now, now, job=job.name, due_at=cause.due_at)
    run.is_ad_hoc = cause.is_ad_hoc
    run.caused_by = cause.id
    run.file_absent_at = cause.file_absent_at
    return run


def _make_run(cycle: Cycle, job: Job, cause: Run) -> None:
    if job.definition.enabled:
        run = statements.insert(new_runs.unless_it_overlaps(follower_of(job, cause, cycle.now), cycle.now))
        if run.state == State.SKIPPED:
            cycle.report_end(run)


def miss_waiting(cycle: Cycle, job: Job) -> None:
    """The job's next due time has come, and its run takes the place of those that still wait for other jobs."""
    if cycle.holds.job_pause(job.name, cycle.now):
        return
    waiting = (
        Run.origin << (Origin.SCHEDULE, Origin.REQUEST),
        Run.waits << (Waits.AFTER, Waits.SLOT),
        Run.job == job.name,
    )
    for run in list(Run.select().where(*waiting, Run.host == job.host)):
        found = blockers.blocker(run, cycle.view)
        if found and found.kind == Waits.AFTER:
            reason = f"its next due time came first: {found.words}"
            transitions.finish(cycle, run, Outcome(State.MISSED, cycle.now, reason=reason))
