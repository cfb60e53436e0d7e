"""Makes one run for each new or changed file that matches a job's `on_file`."""

import os
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from peewee import chunked

from tsbridge import sizes
from tsbridge.db import files, statements
from tsbridge.db.access import open_home
from tsbridge.db.files import FileVersion
from tsbridge.db.models import Job, Run
from tsbridge.home import Home
from tsbridge.scheduler.admission import wait_lists
from tsbridge.scheduler.context import Cycle, Task
from tsbridge.scheduler.triggers import new_runs
from tsbridge.scheduler.triggers.folders import Watch
from tsbridge.states import FILE_VARIABLE, Origin
from tsbridge.text import clip, printable

if TYPE_CHECKING:
    from tsbridge.scheduler.triggers.listers import Look

HUNG = "its folder has not answered since the last tick, as happens with a dead mount"
FAULTS_NAMED = 10


class FileChange(NamedTuple):
    """Of what is known about one path."""

    old: FileVersion | None
    new: FileVersion | None

    @property
    def is_same_version(self) -> bool:
        return self.old is not None and self.new is not None and self.old.stamp == self.new.stamp


def look(home: Home) -> Iterator[Task]:
    """For the tick, which runs each task in a cycle. No lock is held while folders are read."""
    with open_home(home) as host:
        jobs = {job.id: job for job in Job.select().where(Job.watches == True, Job.host == host.name)}  # noqa: E712
    if not jobs:
        return
    from tsbridge.scheduler.triggers import listers

    watches = {job.id: Watch(job.definition.on_file, job.mounts or []) for job in jobs.values()}
    comparisons = [_FileComparison(jobs[number], found) for number, found in listers.look_at_all(home, watches).items()]
    for comparison in comparisons:
        for part in chunked(comparison.changes(home), sizes.FILES_AT_ONCE):
            yield partial(comparison.record, part)
    yield partial(_conclude, comparisons)


def _conclude(comparisons: list["_FileComparison"], cycle: Cycle) -> None:
    for comparison in comparisons:
        comparison.conclude(cycle)


class _FileComparison:
    """Of one job's files with its rows. It is dropped if others change those meanwhile, as a retry does."""

    def __init__(self, job: Job, look: "Look | None") -> None:
        self._job = job
        self._look = look
        self._digest = files.no_digest()  # the job's afterwards: that of its listing, if that leaves nothing to do
        self._valid_digests = job.files_digest, self._digest

    def changes(self, home: Home) -> list[FileChange]:
        """The files that have gone come first, and then the oldest."""
        if self._look is None:
            return []
        listing = self._look.listing
        digest = sha256(repr(listing).encode()).hexdigest()
        if digest == self._job.files_digest:
            self._digest = digest
            return []  # so files that stay where they are cost a tick no rows
        with open_home(home):
            known = {each.path: each for each in files.present(self._job)}
        changes = [FileChange(old, None) for path, old in known.items() if path not in listing.files]
        changes = [each for each in changes if each.old and not listing.may_lack(each.old.path)]
        # A file that goes while it settles may have been renamed, and is then no later for that.
        unsettled = [each.old.absent_at or 0 for each in changes if each.old and each.old.settling_since is not None]
        absent_at = min([self._job.looked_at or 0, *unsettled])
        for path, (stamp, change_time) in listing.files.items():
            old = known.get(path)
            if old is None or (old.stamp, old.change_time, old.settling_since) != (stamp, change_time, None):
                changes.append(FileChange(old, self._as_now(old, FileVersion(path, stamp, change_time), absent_at)))
        if not changes:
            self._digest = digest
        changes = [each for each in changes if not self._only_goes_on_settling(each)]
        return sorted(changes, key=lambda each: (each.new.modified_ns, each.new.path) if each.new else ())

    def _as_now(self, old: FileVersion | None, found: FileVersion, absent_at: float) -> FileVersion:
        assert self._look
        time = self._look.ended_at
        if old is None or (old.settling_since is None and old.stamp != found.stamp):
            return found._replace(settling_since=time, absent_at=absent_at)
        if old.settling_since is None:
            return found
        since = min(old.settling_since, time) if old.stamp == found.stamp else time  # the clock may have gone back
        return found._replace(settling_since=since, absent_at=old.absent_at or 0)

    def _only_goes_on_settling(self, change: FileChange) -> bool:
        old, new = change
        return old is not None and new == old._replace(id=None) and not self._has_settled(old)

    def _has_settled(self, file: FileVersion) -> bool:
        assert self._look
        since = file.settling_since
        return since is not None and self._look.ended_at - since >= self._job.definition.settle

    def _stored_job(self) -> Job | None:
        """None if the next tick must compare afresh."""
        job: Job | None = Job.get_or_none(Job.id == self._job.id)
        return job if job and job.watches and job.files_digest in self._valid_digests else None

    def record(self, changes: list[FileChange], cycle: Cycle) -> None:
        job = self._stored_job()
        if job is None:
            return
        statements.change(job, files_digest=self._digest)
        of_version = [each for each in changes if not each.is_same_version]
        files.remember(job, [each.old for each in of_version if each.old], cycle.now)
        come_back = files.take_back(job, [each.new for each in of_version if each.new])
        restore = cycle.holds.restore()
        rows = []
        runs = []
        for file in [each.new for each in changes if each.new]:
            if file.settling_since is None or file.path in come_back:
                is_done = True
            else:
                if restore:
                    file = _with_earliest_arrival(file)
                # A run that the restore will hold is made at once, so that the user sees it before ending the hold.
                is_done = self._has_settled(file) or bool(restore and (file.absent_at or 0) <= restore.since)
                runs += [_run(job, file, cycle.now)] if is_done else []
            rows.append(file._replace(settling_since=None) if is_done else file)
        files.replace(job, [each.old for each in changes if each.old], rows)
        statements.insert_all(runs)

    def conclude(self, cycle: Cycle) -> None:
        """Note that all the files which were there at the look are known. A run with `after` may wait for that."""
        job = self._stored_job()
        if job is None:
            return
        if self._look is None:
            statements.change(job, trouble=HUNG)
            return
        listing = self._look.listing
        faults = [f"{path}: {cause}" for path, cause in islice(listing.faults.items(), FAULTS_NAMED)]
        trouble = clip(printable("; ".join(faults)), 500) or None
        looked_at = job.looked_at if faults else self._look.began_at
        statements.change(job, trouble=trouble, mounts=listing.mounts, files_digest=self._digest, looked_at=looked_at)
        cycle.changed[wait_lists.news_of(job.name)] = None


def _with_earliest_arrival(file: FileVersion) -> FileVersion:
    """A restored database has an old time of the last look. The file's own times may show that it came later."""
    written_at = min(file.modified_ns, file.change_time or 0) / 1e9
    return file._replace(absent_at=max(file.absent_at or 0, min(written_at, file.settling_since or 0)))


def _run(job: Job, file: FileVersion, now: float) -> Run:
    variables = {FILE_VARIABLE: os.fsdecode(file.path)}
    return new_runs.of_job(
        job, Origin.EVENT, now, now, variables, file_stamp=file.stamp, file_absent_at=file.absent_at, is_ad_hoc=True
    )
