"""What people and programs ask for. These only write rows; the next round of the run's own host acts on them."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence

from peewee import IntegrityError, fn

from tsbridge.db.models import Host, Job, Queue, Run, db, insert_rows, tuples
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.jobs import definitions as spec
from tsbridge.jobs import jobs_file
from tsbridge.jobs.definitions import Spec
from tsbridge.scheduler import states as runs
from tsbridge.text import quoted, unknown


def find_job(host: str, name: str) -> Job:
    """This host's job of that name, or else another host's, if only one has it."""
    jobs = {job.host: job for job in Job.select().where(Job.name == spec.job_name(name))}
    if host in jobs or len(jobs) == 1:
        return jobs.get(host) or jobs.popitem()[1]
    if jobs:
        raise InvalidInput(f"the hosts {', '.join(sorted(jobs))} each have a job {name}; ask on the one that you mean")
    raise NotFound(unknown("job", name, [job.name for job in Job.select(Job.name).where(Job.host == host)]))


def find_queue(host: str, name: str) -> Queue:
    queues = {queue.name: queue for queue in Queue.select().where(Queue.host == host)}
    if name not in queues:
        raise NotFound(unknown("queue", name, queues))
    return queues[name]


def host_of(host: str, name: str) -> str:
    """Whose history a job's name means. A job that was removed still has one."""
    known = Run.select().where(Run.job == spec.job_name(name), Run.host == host).exists()
    return host if known else find_job(host, name).host


def find_run(host: str, which: int | str) -> Run:
    """By its id, or a job's latest."""
    if (name := str(which)).isascii() and name.isdecimal():
        if run := len(name) < 19 and Run.get_or_none(Run.id == int(name)):
            return run
        raise NotFound(f"there is no run {quoted(name)}")
    own = (
        Run.select().where(Run.job == name, Run.host == host_of(host, name), Run.step.is_null()).order_by(Run.id.desc())
    )
    if not (latest := own.first()):
        raise NotFound(f"the job {name} has no run of its own yet")
    # A run that was skipped stands for the one that it gave way to.
    active = [
        run for run in Run.active(latest.host) if run.job == name and not run.parent and latest.state == "skipped"
    ]
    return max(active, key=lambda run: run.id, default=latest)  # type: ignore[no-any-return]


def _one_off(me: Host, definition: Spec, at: float | None) -> Spec:
    host = me if definition.get("host", me.name) == me.name else Host.get_or_none(Host.name == definition["host"])
    if not (host and host.home):
        raise NotFound(unknown("host", definition["host"], [other.name for other in Host.select() if other.home]))
    for section, name in jobs_file.needs(definition):
        if section == "queues":
            find_queue(host.name, name)
        elif name not in host.channels:
            raise NotFound(unknown("channel", name, host.channels))
    now = time.time()
    return runs.pending(host.name, definition, now if at is None else at, now)


def submit(me: Host, definition: Spec, at: float | None, key: str | None) -> int:
    row = _one_off(me, definition, at)
    if key is not None:  # the column is unique, and is emptied when the run ends
        row["key"] = hashlib.sha256(f"{row['host']} {key}".encode(errors="surrogatepass")).hexdigest()
    while True:
        if key is not None and (same := Run.get_or_none(Run.key == row["key"])):
            return int(same.id)
        try:
            return int(Run.insert(**row).execute())
        except IntegrityError:
            if key is None:
                raise


def submit_many(me: Host, shared: Spec, commands: Iterable[str | list[str]], at: float | None) -> list[int]:
    """All or none. Not every database returns the ids of a bulk insert, so the rows are marked, and looked up."""
    row = _one_off(me, shared, at) | {"token": os.urandom(8).hex()}
    with db.atomic():
        before = Run.select(fn.MAX(Run.id)).scalar() or 0
        insert_rows(Run, (row | {"spec": shared | {"command": command}} for command in commands))
        made = Run.select(Run.id).where(Run.id > before, Run.token == row["token"]).order_by(Run.id)
        return [number for (number,) in tuples(made)]


def start(job: Job, variables: Mapping[str, str] | None, progress: Spec | None = None) -> int:
    now = time.time()
    with db.atomic():
        return int(Run.insert(**runs.of_job(job, now, now), variables=variables or None, progress=progress).execute())


def cancel(run: Run) -> None:
    if run.ended_at:
        raise InvalidInput(f"run {run.id} has ended already: {run.state}")
    runs.ask_to_stop("cancelled", Run.id == run.id)


def _again(run: Run, verb: str) -> Job:
    """The job as it is defined now, since it may have been mended; or as it was, if it has been removed."""
    if not run.ended_at:
        raise InvalidInput(f"run {run.id} has not ended")
    if run.parent:
        raise InvalidInput(f"run {run.id} is a step; {verb} its chain, run {run.parent}")
    if run.spec.get("by_hand"):
        raise InvalidInput(f"run {run.id} was queued by hand, and ts does not keep a command's quoting; submit it anew")
    job = Job.get_or_none(Job.name == run.job, Job.host == run.host) or Job(host=run.host, name=run.job, spec=run.spec)
    find_queue(run.host, spec.get(job.spec, "queue"))
    return job


def retry(me: Host, run: Run) -> int:
    job = _again(run, "retry")
    return start(job, run.variables) if run.job else submit(me, run.spec | {"host": run.host}, None, None)


def preset(job: Job, first: Sequence[str], marks: Mapping[str, int]) -> Spec | None:
    """The progress with which an operator has a chain begin."""
    if not first and not marks:
        return None
    from tsbridge.chains import evaluate

    if isinstance(first, str) or not all(type(code) is int and 0 <= code <= 255 for code in marks.values()):
        raise InvalidInput("`start` takes a list of steps, and a step's exit code must be from 0 to 255")
    steps = {
        spec.step_name(job.spec, name): evaluate.completed(code)._asdict() | {"rule": "the operator"}
        for name, code in marks.items()
    }
    begin = list(dict.fromkeys(spec.step_name(job.spec, name) for name in first))
    if both := steps.keys() & begin:
        raise InvalidInput(f"the step {both.pop()} cannot be both started and marked")
    return {"steps": steps, "start": begin}


def resume(run: Run, first: Sequence[str], marks: Mapping[str, int]) -> int:
    from tsbridge.chains import resume as resuming

    job = _again(run, "resume")
    if not (run.progress and "scratch" in run.progress and "steps" in job.spec):
        raise InvalidInput(f"run {run.id} is not a chain that has started; use `tsbridge retry {run.id}`")
    given = preset(job, first, marks) or {"steps": {}, "start": []}
    if run.state == "succeeded" and not given["start"]:
        raise InvalidInput(f"run {run.id} succeeded; name a step with --start to run it again")
    later = Run.select().where(Run.job == run.job, Run.id > run.id, Run.host == run.host).order_by(Run.id.desc())
    for other in () if first else later.iterator():
        if other.variables == run.variables and (other.started_at or not other.ended_at):
            raise InvalidInput(
                f"run {other.id} of {job.name} has come after run {run.id}, so its steps' work may be undone; "
                "use `retry`, or --start STEP"
            )
    with spec.at(f"run {run.id}"):
        kept = resuming.kept(run.progress["steps"], given["start"], given["steps"])
    progress = {"steps": kept | given["steps"], "start": given["start"], "resumes": run.id}
    return start(job, run.variables, progress | {"scratch": run.progress["scratch"]})


def pause_job(job: Job, paused: bool) -> None:
    with db.atomic():
        job.change(paused=paused)
        if not paused:
            runs.release(job.host, job.name)
