"""Reads definitions from the database: all of a host's, or only those that a change can affect."""

from collections.abc import Collection, Iterable, Mapping

from peewee import Value, chunked

from tsbridge import sizes
from tsbridge.db.holds import PROBE_QUEUE
from tsbridge.db.models import Host, Job, Queue
from tsbridge.jobs import triggers
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.jobs_file import Document, Section, needs
from tsbridge.jobs.queues import QueueDefinition

FEW_JOBS = 50  # for more, one reading of all jobs is quicker than a search for each


def stored(host_name: str) -> Document:
    """All of one host's definitions."""
    rows = Job.select(Job.name, Job.definition).where(Job.host == host_name).order_by(Job.id)
    return _document(host_name, {job.name: job.definition for job in rows.iterator()})


def exported(host_name: str) -> Document:
    """What `apply` on this host would need to make them again: also the jobs that it has sent to other hosts."""
    own = stored(host_name)
    sent = Job.select().where(Job.defined_by == host_name, Job.host != host_name).order_by(Job.id)
    queues = {name: queue for name, queue in own.queues.items() if queue.written or name != "default"}
    return Document(own.settings, queues, own.channels, {**own.jobs, **{job.name: job.definition for job in sent}})


def stored_around(host_name: str, edits: Mapping[str, Definition | None]) -> Document:
    """With only the jobs that are edited, the chains that contain them, and the jobs that any of those contain."""
    if len(edits) > FEW_JOBS:
        return stored(host_name)
    jobs = _definitions(host_name, edits)
    upward = [name for name, new in edits.items() if name in jobs and _may_break_others(jobs[name], new)]
    while upward:
        outer = [chain for chain in chains_naming(host_name, upward.pop()) if chain.name not in jobs]
        jobs |= {chain.name: chain.definition for chain in outer}
        upward += [chain.name for chain in outer]
    downward = _inner_jobs([*jobs.values(), *filter(None, edits.values())])
    while missing := downward - jobs.keys() - edits.keys():
        found = _definitions(host_name, missing)
        if len(found) < len(missing):
            return stored(host_name)  # the refusal suggests the nearest of all names
        jobs |= found
        downward = _inner_jobs(found.values())
    return _document(host_name, jobs)


def _may_break_others(old: Definition, new: Definition | None) -> bool:
    """It goes, has steps of its own, or has other due times, which matter to a job that comes after it."""
    return new is None or new.is_chain or bool(new.for_each) or triggers.of(old) != triggers.of(new)


def rows_named(names: Iterable[str]) -> list[Job]:
    """Those of every host."""
    return [job for part in chunked(names, sizes.NAMES_AT_ONCE) for job in Job.select().where(Job.name << part)]


def chains_naming(host_name: str, name: str) -> list[Job]:
    """The database omits the rows whose text cannot name it, so that those are never parsed."""
    pattern = Value(f'%"{name}"%', converter=False)
    candidates = Job.select().where(Job.definition**pattern, Job.host == host_name)
    return [job for job in candidates if (Section.JOBS, name) in needs(job.definition)]


def queue_definitions(host_name: str) -> dict[str, QueueDefinition]:
    rows = Queue.select().where(Queue.host == host_name).order_by(Queue.name)
    return {queue.name: queue.definition for queue in rows if queue.name != PROBE_QUEUE}


def _definitions(host_name: str, names: Collection[str]) -> dict[str, Definition]:
    return {job.name: job.definition for job in rows_named(names) if job.host == host_name}


def _inner_jobs(jobs: Iterable[Definition]) -> set[str]:
    return {name for job in jobs for section, name in needs(job) if section == Section.JOBS}


def _document(host_name: str, jobs: Mapping[str, Definition]) -> Document:
    host = Host.get_or_none(Host.name == host_name)
    if host is None:
        return Document()
    return Document(host.settings, queue_definitions(host_name), host.channels, jobs)
