"""Makes a new run in place of one that has ended. The old one names the new in `retried_as`."""

from tsbridge.api import starts
from tsbridge.chains.progress import ChainPlan
from tsbridge.db import locks, lookup
from tsbridge.db.models import Job, Run
from tsbridge.db.reads import RUN_BY_ID
from tsbridge.db.statements import change, insert
from tsbridge.errors import InvalidInput
from tsbridge.scheduler import new_runs
from tsbridge.states import Origin, State


def check_ended(run: Run, verb: str) -> None:
    if run.ended_at is None:
        raise InvalidInput(f"run {run.id} has not ended")
    if run.parent:
        raise InvalidInput(f"run {run.id} is a step; {verb} its chain, run {run.parent}")
    if run.origin == Origin.BY_HAND:
        raise InvalidInput(f"run {run.id} was queued by hand, and ts does not keep a command's quoting; submit it anew")


def job_of(run: Run) -> Job:
    """The job as it is defined now, since it may have been mended; or as it was, if it has been removed."""
    job: Job | None = Job.get_or_none(Job.name == run.job, Job.host == run.host)
    if job is None:
        job = Job(host=run.host, name=run.job, definition=run.definition)
    lookup.find_queue(run.host, job.definition.queue)
    return job


def retry(run: Run, now: float) -> int:
    """Return the id of a new run, or that of an earlier retry which has not ended."""
    with locks.one_host(run.host):
        latest = _latest_retry(run)
        if latest.stop is not None:
            raise InvalidInput(f"its retry, run {latest.id}, is being stopped; ask again when that has ended")
        if latest.ended_at is None:
            return latest.id
        check_queue(run)
        return again(run, latest, now)


def check_queue(run: Run) -> None:
    """The queue that its retry would go to may have been removed."""
    lookup.find_queue(run.host, job_of(run).definition.queue if run.job else run.queue)


def again(run: Run, latest: Run, now: float) -> int:
    """With the host locked. `latest` is the run or its last retry, and is marked only if the answer takes its place."""
    if run.job:
        return _again_as_job(run, latest, job_of(run), None, now)
    holder = starts.holder_of_key(run)
    if holder and run.batch:  # that one has a position of its own, or is not in the batch at all
        return holder
    number = holder or _again_as_one_off(run, latest, now)
    change(latest, retried_as=number)
    return number


def resume(run: Run, job: Job, plan: ChainPlan, now: float) -> int:
    with locks.one_host(run.host):
        return _again_as_job(run, _latest_retry(run), job, plan, now)


def _latest_retry(run: Run) -> Run:
    """It is read again under the host's lock, so that two callers who retry the same run get the same answer."""
    latest = RUN_BY_ID.first(id=run.id) or run
    while latest.retried_as is not None and (later := RUN_BY_ID.first(id=latest.retried_as)):
        latest = later
    return latest


def _again_as_job(run: Run, latest: Run, job: Job, plan: ChainPlan | None, now: float) -> int:
    """It does the work of the same due time, with the same values. Its deadline counts from now."""
    params = {name: value for name, value in (run.params or {}).items() if name in job.definition.params}
    if plan is None:  # a default may have been mended too; but the steps that a resume keeps used the old one
        params = {name: value for name, value in params.items() if value != run.definition.params.get(name)}
    origin = Origin.BACKFILL if run.origin == Origin.BACKFILL else Origin.REQUEST
    new = new_runs.of_job(job, origin, now, now, run.variables, params, plan, is_forced=run.is_forced)
    new.due_at = run.due_at
    new.retry_of = latest.id
    insert(new)
    if new.state != State.SKIPPED:  # by the job's overlap policy, so that the work is still to be retried
        change(latest, retried_as=new.id)
    return new.id


def _again_as_one_off(run: Run, latest: Run, now: float) -> int:
    new = new_runs.new_run(run.host, run.definition, Origin.ONE_OFF, now, now)
    new.retry_of = latest.id
    new.batch = run.batch
    new.position = run.position
    starts.give_key(new, run.key)
    return starts.store_locked(new, now)
