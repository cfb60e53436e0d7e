"""Records which files each `on_file` job has seen, and which versions of them have had their runs.

A version is a path with a size and a modification time. One that goes is remembered for 90 days.
"""

import os
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from peewee import chunked

from tsbridge import sizes
from tsbridge.db import statements
from tsbridge.db.fields import db
from tsbridge.db.models import GoneFile, Job, Run, SeenFile
from tsbridge.text import DAY

REMEMBERED_FOR = 90 * DAY


class FileVersion(NamedTuple):
    """The columns of a `SeenFile`. A folder may have too many files to make a model of each."""

    path: bytes
    stamp: str
    change_time: int | None = None
    settling_since: float | None = None
    absent_at: float | None = None
    id: int | None = None

    @property
    def digest(self) -> str:
        return sha256(self.path + b"\0" + self.stamp.encode()).hexdigest()[:32]

    @property
    def modified_ns(self) -> int:
        return int(self.stamp.split()[1])


def present(job: Job) -> list[FileVersion]:
    rows = SeenFile.select(*(getattr(SeenFile, name) for name in FileVersion._fields)).where(SeenFile.job == job.id)
    return [FileVersion(bytes(path), *others) for path, *others in db.execute(rows)]


def replace(job: Job, old: Sequence[FileVersion], new: Sequence[FileVersion]) -> None:
    for part in chunked(old, sizes.IDS_AT_ONCE):
        SeenFile.delete().where(SeenFile.id << [each.id for each in part]).execute()
    statements.insert_all(SeenFile(job=job.id, **each._asdict()) for each in new)


def remember(job: Job, gone: Sequence[FileVersion], now: float) -> None:
    done = [each for each in gone if each.settling_since is None]
    statements.insert_all(
        GoneFile(job=job.id, digest=each.digest, change_time=each.change_time, gone_at=now) for each in done
    )


def take_back(job: Job, versions: Sequence[FileVersion]) -> set[bytes]:
    """Stop remembering these as gone. Return the paths of those that had their runs and are untouched since."""
    untouched = set()
    for part in chunked(versions, sizes.NAMES_AT_ONCE):
        by_digest = {each.digest: each for each in part}
        remembered = GoneFile.digest << list(by_digest), GoneFile.job == job.id
        rows = list(GoneFile.select().where(*remembered))
        for row in rows:
            if row.change_time in (None, by_digest[row.digest].change_time):
                untouched.add(by_digest[row.digest].path)
        if rows:
            GoneFile.delete().where(*remembered).execute()
    return untouched


def no_digest() -> str:
    """For each change to a job's rows: a value that is no listing's, and has never been stored before."""
    return os.urandom(8).hex()


def note_unfinished(job: Job, run: Run, now: float) -> None:
    """The run's file went or changed before the run had dealt with it. So it is still the file that came back then."""
    version = FileVersion(os.fsencode(run.file or ""), str(run.file_stamp))
    take_back(job, [version])
    same_path = SeenFile.job == job.id, SeenFile.path == version.path
    SeenFile.update(settling_since=now).where(*same_path, SeenFile.stamp == version.stamp).execute()
    SeenFile.update(absent_at=run.file_absent_at).where(*same_path).execute()
    later = Run.work == run.work, Run.job == job.name, Run.id > run.id, Run.host == job.host
    Run.update(file_absent_at=run.file_absent_at).where(*later).execute()
    statements.change(job, files_digest=no_digest())


def note_taken(job: Job, versions: Sequence[FileVersion]) -> None:
    """These versions of the job's files have retries, so no tick is to make another run."""
    by_path = {each.path: each for each in versions}
    SeenFile.delete().where(SeenFile.job == job.id, SeenFile.path << list(by_path)).execute()
    replace(job, [], list(by_path.values()))
    statements.change(job, files_digest=no_digest())
