"""Moves a crontab's lines into jobs, and back."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tsbridge.api.base import Base, Path, before_any_fork
from tsbridge.db import lookup
from tsbridge.db.holds import Holds
from tsbridge.errors import InvalidInput
from tsbridge.home import account
from tsbridge.jobs import values
from tsbridge.jobs.definitions import Definition
from tsbridge.text import read_text

# The crontab's modules are imported when they are used: with the jobs file's, they take 20 ms to load.
if TYPE_CHECKING:
    from tsbridge.crontab.exporting import CrontabText
    from tsbridge.crontab.moving import Moved


@dataclass(frozen=True)
class JobsFileText:
    text: str
    jobs: list[str]
    notes: list[str]


class Crontabs(Base):
    @before_any_fork()
    def convert_crontab(self, file: Path | None = None, *, system: bool = False) -> JobsFileText:
        """Say a crontab as a jobs file, and change nothing. Without a file, it is the user's."""
        from tsbridge.applying.stored import stored
        from tsbridge.crontab import moving, storage

        text = storage.read() if file is None else _read(file, system)
        jobs: Mapping[str, Definition] = {}
        if self.home.is_made:  # Applying the file must not replace a job that has the name of a line's program.
            with self._opened() as (_, host):
                jobs = stored(host.name).jobs
        converted = moving.convert(text, system, jobs)
        return JobsFileText(converted.render(), [entry.name for entry in converted.entries], converted.notes)

    @before_any_fork()
    def import_crontab(self, file: Path | None = None, *, system: bool = False) -> "Moved":
        """Load a crontab's lines as jobs, and comment them out."""
        from tsbridge.crontab import moving

        source = _editable(file, system)
        with self._changing(create=True) as (home, host):
            return moving.move(home, host, source, system)

    @before_any_fork()
    def undo_import(self, file: Path | None = None, *, system: bool = False) -> "Moved":
        """Give the lines that were moved back to cron, and remove their jobs."""
        from tsbridge.crontab import undoing

        source = _editable(file, system)
        with self._changing() as (home, host):
            return undoing.undo(home, host, source, system)

    @before_any_fork()
    def export_crontab(self, name: str | None = None) -> "CrontabText":
        """This host's jobs, or one job, as a crontab."""
        from tsbridge.applying.stored import stored
        from tsbridge.crontab import exporting, installed

        with self._opened() as (home, host):
            defined = stored(host.name)
            jobs = defined.jobs if name is None else {name: lookup.find_job(host.name, name).definition}
            holds = Holds(host.name, since=home.now())
        paused = {job for job in jobs if holds.job_pause(job, home.now())}
        exporter = exporting.Exporter(defined.channels, paused, account().pw_name, installed.installed(), home.now())
        return exporter.export(jobs)


def _read(file: Path, system: bool) -> str:
    path = values.words(file)
    text = read_text(path)
    if not system and os.path.realpath(path).startswith(("/etc/crontab", "/etc/cron.d/")):
        raise InvalidInput(f"{path} has a user column; add --system")
    return text


def _editable(file: Path | None, system: bool) -> str | None:
    """The file's real path, once it is sure that it can be rewritten."""
    from tsbridge.crontab import storage

    if file is None:
        return None
    if file == "-":
        raise InvalidInput("moving lines needs a crontab that can be edited, not standard input")
    _read(file, system)
    path = os.path.realpath(file)
    storage.check_writable(path)
    return path
