"""Due times, and the move from and to cron."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING

from tsbridge.api.base import Base, Path, When, before_any_fork
from tsbridge.db import lookup
from tsbridge.db.freshness import Need, due_run, jobs_of
from tsbridge.db.holds import Holds
from tsbridge.db.models import Job
from tsbridge.errors import InvalidInput
from tsbridge.home import account
from tsbridge.jobs import schedules, timing, triggers, values
from tsbridge.jobs.definitions import Definition
from tsbridge.text import moment, read_text, span, zone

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
    rests_on: list[str]  # for each job that it comes after: what the first of the times needs of it, in words


@dataclass(frozen=True)
class JobsFileText:
    text: str
    jobs: list[str]
    notes: list[str]


class Schedules(Base):
    @before_any_fork()
    def next_times(self, what: str, *, count: int = 5, after: When | None = None, tz: str | None = None) -> NextTimes:
        """The next due times of a cron expression, or of the job with this name."""
        with values.at("count"):
            values.integer(0, MOST_TIMES)(count)
        now = self.home.now()
        scheduled_at = jitter = 0.0
        job = None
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
        rests_on = self._rests_on(job, times[0]) if job and times and definition.after else []
        return NextTimes(schedules.describe(definition), times, jitter, schedules.warnings(definition, now), rests_on)

    def _rests_on(self, job: Job, due: datetime) -> list[str]:
        with self._opened():
            run = due_run(job, due.timestamp())
            return [_in_words(Need(run, name, jobs_of(job.host)), due) for name in job.definition.after]

    @before_any_fork()
    def convert_crontab(self, file: Path | None = None, *, system: bool = False) -> JobsFileText:
        """Say a crontab as a jobs file, and change nothing. Without a file, it is the user's."""
        from tsbridge.setup.crontab import moving, storage
        from tsbridge.setup.stored import stored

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
        from tsbridge.setup.crontab import moving

        source = _editable(file, system)
        with self._changing(create=True) as (home, host):
            return moving.move(home, host, source, system)

    @before_any_fork()
    def undo_import(self, file: Path | None = None, *, system: bool = False) -> "Moved":
        """Give the lines that were moved back to cron, and remove their jobs."""
        from tsbridge.setup.crontab import undoing

        source = _editable(file, system)
        with self._changing() as (home, host):
            return undoing.undo(home, host, source, system)

    @before_any_fork()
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


def _in_words(need: Need, due: datetime) -> str:
    def on_the_clock(time: float) -> str:
        return datetime.fromtimestamp(time, due.tzinfo).isoformat()

    name = need.job.name
    if need.due_time is None:
        words = f"a success of {name} after {on_the_clock(need.previous_due_time)}"
        return (
            f"{words}, and all the files that have come by then" if need.with_leaders[-1].definition.on_file else words
        )
    if not triggers.of(need.job.definition).has_times:
        return f"the run of {name} at the latest boot"
    ahead = due.timestamp() - need.due_time
    when = f"{span(ahead)} earlier" if ahead else "with it"
    return f"the run of {name} that is due {when}, at {on_the_clock(need.due_time)}"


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
