"""Gives each file of a job's `on_file` one run. That is committed together with the note that it has had it."""

import os
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from peewee import chunked, fn

from tsbridge import sizes
from tsbridge.db import statements
from tsbridge.db.access import open_home
from tsbridge.db.fields import db
from tsbridge.db.models import Job, Run, SeenFile
from tsbridge.home import Home
from tsbridge.scheduler import folders, new_runs
from tsbridge.scheduler.context import Cycle, Task
from tsbridge.scheduler.folders import Listing, Watch
from tsbridge.states import FILE_VARIABLE, Origin
from tsbridge.text import DAY, clip, printable

HUNG = "its folder has not answered since the last tick, as happens with a dead mount"


class Sighting(NamedTuple):
    row: int | None  # the one that it replaces
    path: bytes
    stamp: str
    is_ready: bool


class _Rows(NamedTuple):
    """A job's rows of files are still as a tick compared them if the job has one of these digests."""

    job: int
    before: str | None
    own: str  # that tick's, once it has begun to change them


def look(home: Home) -> Iterator[Task]:
    """For the tick, which runs each task in a cycle. No lock is held while folders are read."""
    with open_home(home) as host:
        jobs = {job.id: job for job in Job.select().where(Job.watches == True, Job.host == host.name)}  # noqa: E712
    if not jobs:
        return
    watches = {job.id: Watch(job.definition.on_file, job.mounts or []) for job in jobs.values()}
    for number, listing in folders.list_all(home, watches).items():
        job = jobs[number]
        trouble = clip(printable("; ".join(listing.faults)), 500) if listing else HUNG
        if trouble or job.trouble:
            yield partial(_note_trouble, job, trouble or None)
        if listing is None:
            continue
        if listing.mounts != watches[number].mounts:
            yield partial(_note_mounts, job, listing.mounts)
        digest = sha256(repr(listing.stamps).encode()).hexdigest()
        if digest == job.files_digest:
            continue  # so files that stay where they are cost a tick no rows
        with open_home(home):
            gone, sightings = _compare(job, listing)
            is_settling = SeenFile.select().where(SeenFile.job == job.id, SeenFile.settling_since >= 0).exists()
        if not (gone or sightings or is_settling or listing.faults):
            yield partial(_note_digest, job, digest)
        # What others store meanwhile, such as that a retry has taken a file, makes the comparison out of date.
        as_compared = _Rows(job.id, job.files_digest, _no_digest())
        for rows in chunked(gone, sizes.RUNS_IN_BULK):
            yield partial(_record, as_compared, listing.time, rows, [])
        for part in chunked(sightings, sizes.FILES_AT_ONCE):
            yield partial(_record, as_compared, listing.time, [each.row for each in part if each.row], part)


def _compare(job: Job, listing: Listing) -> tuple[list[int], list[Sighting]]:
    """The rows of the files that have gone; and the files that are new, changed or ready, the oldest first."""
    stamps = dict(listing.stamps)
    settle = job.definition.settle
    gone = []
    sightings = []
    seen = SeenFile.select(SeenFile.id, SeenFile.path, SeenFile.stamp, SeenFile.settling_since)
    for row, stored_path, old_stamp, since in db.execute(seen.where(SeenFile.job == job.id)):
        path = bytes(stored_path)
        stamp = stamps.pop(path, None)
        if stamp is None:
            gone.append(row)
        elif stamp != old_stamp or (since is not None and since > listing.time):  # or the clock went back
            sightings.append(Sighting(row, path, stamp, is_ready=not settle))
        elif since is not None and listing.time - since >= settle:
            sightings.append(Sighting(row, path, stamp, is_ready=True))
    sightings += [Sighting(None, path, stamp, is_ready=not settle) for path, stamp in stamps.items()]
    sightings.sort(key=lambda each: (int(each.stamp.split()[1]), each.path))
    return [] if listing.faults else gone, sightings


def _note_trouble(job: Job, trouble: str | None, cycle: Cycle) -> None:
    statements.change(job, trouble=trouble)
    subject = f"files {job.name}"
    if trouble:
        cycle.alerts.system_alert(subject, f"the files of the job {job.name} cannot be looked at", trouble, every=DAY)
    else:
        cycle.alerts.forget_system_alert(subject)


def _note_mounts(job: Job, mounts: list[str], cycle: Cycle) -> None:
    statements.change(job, mounts=mounts)


def _note_digest(job: Job, digest: str, cycle: Cycle) -> None:
    """Unless the job's rows have changed since they were compared with that listing."""
    Job.update(files_digest=digest).where(
        Job.id == job.id, fn.COALESCE(Job.files_digest, "") == (job.files_digest or "")
    ).execute()


def _no_digest() -> str:
    """For each change to a job's rows: a value that is no listing's, and has never been stored before."""
    return os.urandom(8).hex()


def _record(rows: _Rows, time: float, outdated: list[int], sightings: list[Sighting], cycle: Cycle) -> None:
    job: Job | None = Job.get_or_none(Job.id == rows.job)
    if job is None or not job.watches or job.files_digest not in (rows.before, rows.own):
        return  # the next tick compares afresh
    statements.change(job, files_digest=rows.own)
    for part in chunked(outdated, sizes.IDS_AT_ONCE):
        SeenFile.delete().where(SeenFile.id << part).execute()
    statements.insert_all(
        SeenFile(job=job.id, path=each.path, stamp=each.stamp, settling_since=None if each.is_ready else time)
        for each in sightings
    )
    statements.insert_all(_run(job, each, cycle.now) for each in sightings if each.is_ready)


def _run(job: Job, file: Sighting, now: float) -> Run:
    variables = {FILE_VARIABLE: os.fsdecode(file.path)}
    return new_runs.of_job(job, Origin.EVENT, now, now, variables, file_stamp=file.stamp, is_ad_hoc=True)


def forget_skipped(run: Run) -> None:
    """Its file had gone. Should the very same come back before a tick has missed it, it still needs its run."""
    of_job = Job.select(Job.id).where(Job.name == run.job, Job.host == run.host)
    same = (SeenFile.path == os.fsencode(run.file or "")) & (SeenFile.stamp == run.file_stamp)
    SeenFile.delete().where(SeenFile.job << of_job, SeenFile.settling_since.is_null(), same).execute()
    Job.update(files_digest=_no_digest()).where(Job.name == run.job, Job.host == run.host).execute()


def note_taken(job: Job, retries: list[Run]) -> None:
    """These versions of the job's files have their runs, so no tick is to make another."""
    stamps = {os.fsencode(run.file or ""): run.file_stamp for run in retries}
    SeenFile.delete().where(SeenFile.job == job.id, SeenFile.path << list(stamps)).execute()
    statements.insert_all(SeenFile(job=job.id, path=path, stamp=stamp) for path, stamp in stamps.items())
    statements.change(job, files_digest=_no_digest())
