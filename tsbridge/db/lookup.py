"""Finds the job, queue or run that a user names, or raises an error that says why not."""

import hashlib

from tsbridge.db import tuned
from tsbridge.db.models import IS_WHOLE, Batch, Host, Job, Queue, Run
from tsbridge.db.reads import run_with_id
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.jobs import values
from tsbridge.states import ACTIVE, Origin, SkippedBy, State, Waits
from tsbridge.text import quoted, unknown

LONGEST_ID = 18  # digits that fit every database's integers


def find_job(host: str, name: str) -> Job:
    """This host's job of that name, or else another host's, if only one has it."""
    jobs = {job.host: job for job in Job.select().where(Job.name == values.job_name(name))}
    if host in jobs:
        return jobs[host]
    if len(jobs) == 1:
        return jobs.popitem()[1]
    if jobs:
        raise InvalidInput(f"the hosts {', '.join(sorted(jobs))} each have a job {name}; ask on the one that you mean")
    if Batch.select().where(Batch.name == name, Batch.host == host).exists():
        raise NotFound(f"{name} is a batch, not a job; choose its runs with --batch {name}")
    raise NotFound(unknown("job", name, job_names(host)))


def job_names(host: str) -> list[str]:
    return sorted(job.name for job in Job.select(Job.name).where(Job.host == host))


def find_queue(host: str, name: str) -> Queue:
    if queue := tuned.QUEUE.first(host=host, name=values.short_name(name)):
        return queue
    raise NotFound(unknown("queue", name, [queue.name for queue in Queue.select().where(Queue.host == host)]))


def host_of(host: str, name: str) -> str:
    """Whose history a job's name means. A job that was removed still has one."""
    if Run.select().where(Run.job == values.job_name(name), Run.host == host).exists():
        return host
    return find_job(host, name).host


def is_id(which: int | str) -> bool:
    """No job's name is digits alone."""
    return str(which).isascii() and str(which).isdecimal()


def id_in(which: int | str) -> int:
    if len(str(which)) > LONGEST_ID:
        raise no_such_run(which)
    return int(which)


def id_of(host: str, which: int | str, prefers_unfinished: bool) -> int:
    """An id is taken as it is, without a look at the database."""
    return id_in(which) if is_id(which) else find_run(host, which, prefers_unfinished).id


def no_such_run(which: int | str) -> NotFound:
    return NotFound(f"there is no run {quoted(which)}")


def run_by_id(which: int | str) -> Run:
    if run := run_with_id(id_in(which)):
        return run
    raise no_such_run(which)


def hash_of_key(host: str, key: str) -> str:
    """A key may be of any length, and is its host's own."""
    return hashlib.sha256(f"{host} {key}".encode(errors="surrogatepass")).hexdigest()


def run_by_key(host: str, key: str) -> Run:
    """The latest run with this key: on this host, or else on another."""
    others = [other.name for other in Host.select(Host.name).where(Host.name != host)]
    for name in (host, *others):
        for run in Run.select().where(Run.key_hash == hash_of_key(name, key)).order_by(Run.id.desc()).limit(1):
            return run
    raise NotFound(f"there is no run with the key {quoted(key)}")


def find_run(host: str, which: int | str, prefers_unfinished: bool = False) -> Run:
    """By its id, or by its job's name: then the run that is running, or else the latest."""
    if is_id(which):
        return run_by_id(which)
    name = str(which)
    host = host_of(host, name)
    active = _active_runs(host, name)
    for run in active:
        if run.state == State.RUNNING:
            return run
    own = Run.select().where(Run.job == name, Run.host == host, IS_WHOLE)
    latest: Run | None = own.order_by(Run.id.desc()).first()
    if latest is None:
        raise NotFound(f"the job {name} has no run of its own yet")
    # A run that was skipped stands for the one that it overlapped.
    if latest.state != State.SKIPPED and not prefers_unfinished:
        return latest
    waiting = own.where(Run.waits << list(Waits))
    return max([*active, *waiting], key=lambda run: run.id, default=latest)


def run_or_key(host: str, which: int | str | None, key: str | None, prefers_unfinished: bool = False) -> Run:
    if (which is None) == (key is None):
        raise InvalidInput("name either a run or a key")
    if which is None:
        return run_by_key(host, str(key))
    return find_run(host, which, prefers_unfinished)


def latest_try_of(host: str, job: str) -> Run | None:
    """The job's latest run of its own, but for those that its overlap policy has skipped."""
    own = Run.select().where(Run.job == job, Run.host == host, IS_WHOLE)
    has_tried = Run.skipped_by.is_null() | (Run.skipped_by != SkippedBy.OVERLAP)
    latest: Run | None = own.where(has_tried).order_by(Run.id.desc()).first()
    return latest


def _active_runs(host: str, name: str) -> list[Run]:
    """Oldest first. The job is compared here, so that the database goes by the state and not through its history."""
    named = Run.select().where(Run.state << ACTIVE, Run.origin != Origin.ONE_OFF, IS_WHOLE, Run.host == host)
    return sorted((run for run in named if run.job == name), key=lambda run: run.id)
