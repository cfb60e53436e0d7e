"""Due times, back-fills, and the move from and to cron."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime
from itertools import islice
from typing import TYPE_CHECKING

from tsbridge.api import backfill
from tsbridge.api.base import Base, Path, When
from tsbridge.db import lookup
from tsbridge.db.holds import Holds
from tsbridge.errors import InvalidInput
from tsbridge.home import account
from tsbridge.jobs import schedules, timing, triggers, values
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler.context import changing
from tsbridge.states import State
from tsbridge.text import moment, read_text, zone

# The crontab's modules are imported when they are used: with the jobs file's, they take 20 ms to load.
if TYPE_CHECKING:
    from tsbridge.setup.crontab.exporting import CrontabText
    from tsbridge.setup.crontab.moving import Moved

MOST_TIMES = 1_000_000


@dataclass(frozen=True)
class NextTimes:
    schedule: str  # in words
    times: list[datetime]  # in the schedule's zone
    jitter: float  # the seconds by which the job starts after each
    warnings: list[str]


@dataclass(frozen=True)
class BackfilledTime:
    due_at: datetime
    run: int | None  # a dry run makes none
    passed_over: State | None = None  # if it had that run already, its state


@dataclass(frozen=True)
class JobsFileText:
    text: str
    jobs: list[str]
    notes: list[str]


class Schedules(Base):
    def next_times(self, what: str, *, count: int = 5, after: When | None = None, tz: str | None = None) -> NextTimes:
        """The next due times of a cron expression, or of the job with this name."""
        with values.at("count"):
            values.integer(0, MOST_TIMES)(count)
        now = self.home.now()
        scheduled_at = jitter = 0.0
        if set(values.string(what)) & set("@* \t"):
            definition = Definition.load({"cron": timing.check_cron(what)})
        else:
            with self._opened() as (_, host):
                job = lookup.find_job(host.name, what)
            definition, scheduled_at = job.definition, job.scheduled_at
            jitter = schedules.jitter_of(job.host, job.name, definition)
        if not definition.has_schedule:
            raise InvalidInput(f"the job {what} has no schedule")
        if tz is not None:
            definition = definition.with_keys(tz=values.zone(tz))
        place = zone(definition.tz)
        due = triggers.of(definition, scheduled_at).due_times(moment(after or "now", now, zone=place))
        times = [datetime.fromtimestamp(time, place) for time in islice(due, count)]
        return NextTimes(schedules.describe(definition), times, jitter, schedules.warnings(definition, now))

    def backfill(
        self, name: str, first: date | str, last: date | str, *, again: bool = False, dry_run: bool = False
    ) -> list[BackfilledTime]:
        """Make a run for each due time from the first day to the last, oldest first.

        Those that succeeded or are unfinished are passed over, unless `again` is given.
        """
        first, last = _checked_days(first, last)
        with self._changing() as (home, host), home.lock("backfill"):
            job = lookup.find_job(host.name, name)
            times = backfill.due_times_between(job, first, last, home.now())
            covered = {} if again else backfill.covered(job, times)
            wanted = [] if dry_run else [time for time in times if time not in covered]
            runs = backfill.make_runs(job, wanted, home.now())
        place = zone(job.definition.tz)
        results = []
        for time in times:
            due_at = datetime.fromtimestamp(time, place)
            if cover := covered.get(time):
                results.append(BackfilledTime(due_at, cover.run, cover.state))
            else:
                results.append(BackfilledTime(due_at, runs.get(time)))
        return results

    def give_up_backfill(
        self, name: str, first: date | str, last: date | str, *, dry_run: bool = False
    ) -> list[datetime]:
        """Stop reporting the holes that a back-fill left in these days, and return their due times."""
        first, last = _checked_days(first, last)
        with self._changing() as (home, host), home.lock("backfill"):
            job = lookup.find_job(host.name, name)
            if job.host != host.name:
                raise InvalidInput(f"the job {name} runs on {job.host}, which keeps its alerts; give it up there")
            times = backfill.holes_between(job, first, last)
            if not dry_run:
                with changing(home, host) as cycle:
                    backfill.give_up(cycle, job, times)
        place = zone(job.definition.tz)
        return [datetime.fromtimestamp(due, place) for due in times]

    def convert_crontab(self, file: Path | None = None, *, system: bool = False) -> JobsFileText:
        """Say a crontab as a jobs file, and change nothing. Without a file, it is the user's."""
        from tsbridge.setup import hosts
        from tsbridge.setup.crontab import moving, storage
        from tsbridge.setup.stored import stored

        text = storage.read() if file is None else _read(file, system)
        jobs: Mapping[str, Definition] = {}
        if hosts.is_made(self.home):  # Applying the file must not replace a job that has the name of a line's program.
            with self._opened() as (_, host):
                jobs = stored(host.name).jobs
        converted = moving.convert(text, system, jobs)
        return JobsFileText(converted.render(), [entry.name for entry in converted.entries], converted.notes)

    def import_crontab(self, file: Path | None = None, *, system: bool = False) -> "Moved":
        """Load a crontab's lines as jobs, and comment them out."""
        from tsbridge.setup.crontab import moving

        source = _editable(file, system)
        with self._changing() as (home, host):
            return moving.move(home, host, source, system)

    def undo_import(self, file: Path | None = None, *, system: bool = False) -> "Moved":
        """Give the lines that were moved back to cron, and remove their jobs."""
        from tsbridge.setup.crontab import undoing

        source = _editable(file, system)
        with self._changing() as (home, host):
            return undoing.undo(home, host, source, system)

    def export_crontab(self, name: str | None = None) -> "CrontabText":
        """This host's jobs, or one job, as a crontab."""
        from tsbridge.setup.crontab import exporting, installed
        from tsbridge.setup.stored import stored

        with self._opened() as (home, host):
            defined = stored(host.name)
            jobs = defined.jobs if name is None else {name: lookup.find_job(host.name, name).definition}
            holds = Holds(host.name, since=home.now())
        paused = {job for job in jobs if holds.job_pause(job, home.now())}
        exporter = exporting.Exporter(defined.channels, paused, account().pw_name, installed.installed(), home.now())
        return exporter.export(jobs)


def _checked_days(first: date | str, last: date | str) -> tuple[str, str]:
    with values.at("from"):
        first = timing.check_moment(first)
    with values.at("to"):
        return first, timing.check_moment(last)


def _read(file: Path, system: bool) -> str:
    path = values.words(file)
    text = read_text(path)
    if not system and os.path.realpath(path).startswith(("/etc/crontab", "/etc/cron.d/")):
        raise InvalidInput(f"{path} has a user column; add --system")
    return text


def _editable(file: Path | None, system: bool) -> str | None:
    """The file's real path, once it is sure that it can be rewritten."""
    from tsbridge.setup.crontab import storage

    if file is None:
        return None
    if file == "-":
        raise InvalidInput("moving lines needs a crontab that can be edited, not standard input")
    _read(file, system)
    path = os.path.realpath(file)
    storage.check_writable(path)
    return path
