"""Whether a job is up to date for a due run that comes `after` it, and if not, what it lacks.

A scheduled job is once its latest due time, up to the run's own, has succeeded. Any other job is once it has succeeded
since the run's previous due time, and has had its runs for all that had come by the run's due time.
"""

from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

from tsbridge import sizes
from tsbridge.db import failures, tuned
from tsbridge.db.models import Job, Run
from tsbridge.db.statements import Statement
from tsbridge.jobs import triggers, work
from tsbridge.jobs.definitions import Definition, Overlap
from tsbridge.states import Origin, SkippedBy
from tsbridge.text import stamp

ORDINARY = (work.USUAL, None)  # a step that names a job does its usual work

JobNamed = Callable[[str | None], Job | None]


class Lack(NamedTuple):
    job: str  # the one that is named in `after`, or one that it follows
    words: str  # a clause about that job
    unfinished: Run | None = None
    due_time: float | None = None  # set if only a run for this due time can make up for it


def jobs_of(host: str) -> JobNamed:
    return cache(lambda name: tuned.JOB.first(name=name, host=host))


def due_run(job: Job, due: float) -> Run:
    """Enough of the run that a due time will get to say what it needs."""
    return Run(host=job.host, job=job.name, origin=Origin.SCHEDULE, definition=job.definition, due_at=due)


def waits_for_jobs(run: Run) -> bool:
    """A run for a due time does, and so does its retry, unless it is forced."""
    is_for_due_time = run.definition.has_schedule and not run.is_ad_hoc and not run.is_part
    return bool(run.definition.after) and is_for_due_time and run.attempt == 1 and not run.is_unconditional


class Need:
    """What a run for a due time needs of one of the jobs that it comes after."""

    def __init__(self, run: Run, name: str, job_named: JobNamed) -> None:
        self.run = run
        self._job_named = job_named
        self._is_backfill = run.origin == Origin.BACKFILL
        self.job = job_named(name) or Job(host=run.host, name=name, definition=Definition())
        self.with_leaders = [self.job]  # then the job that it follows, if it is a follower, and so on
        while (follows := self.with_leaders[-1].follows) and (leader := job_named(follows)):
            self.with_leaders.append(leader)

    @cached_property
    def due_time(self) -> float | None:
        """The other job's that must have succeeded, if it has any. For a back-fill, a follower has its leader's."""
        source = self.with_leaders[-1] if self._is_backfill else self.job
        return self._latest_due_time(source) if source.definition.has_schedule else None

    @cached_property
    def previous_due_time(self) -> float:
        own = self._job_named(self.run.job)
        return triggers.of(self.run.definition, own.scheduled_at if own else 0).time_before(self.run.due_at)

    def lack(self) -> Lack | None:
        """None if the job is up to date."""
        if self.due_time is None:
            return self._lack_of_events()
        lack = self._lack_of_due_time(self.job, self.due_time)
        return lack._replace(due_time=self.due_time) if lack and self._is_backfill else lack

    def success(self) -> Run | None:
        """The run that it would rest on."""
        if self.due_time is None:
            return self._first_new_success()
        return next(filter(failures.settles_its_work, self._tries(self.job, self.due_time)), None)

    # A job with due times

    def _latest_due_time(self, job: Job) -> float:
        trigger = triggers.of(job.definition, job.scheduled_at)
        if trigger.has_times:
            return trigger.latest_time(self.run.due_at)
        latest_boot = next(self._due_runs(job, 0), None)
        return latest_boot.due_at if latest_boot else 0

    def _lack_of_due_time(self, job: Job, due: float) -> Lack | None:
        undone = None
        for other in self._tries(job, due):
            if failures.settles_its_work(other):
                return _lack_by(job, undone) if undone else None
            if other.ended_at is None or other.is_open:
                undone = undone or other
        if undone:
            return _lack_by(job, undone)
        latest = next(self._due_runs(job, due), None)
        words = _lack_by(job, latest).words if latest else f"which has not run for {stamp(due) if due else 'this boot'}"
        if job.next_due is None or job.next_due > due:
            words += f"; only a {'back-fill' if self._is_backfill else 'new run'} of it can make up for that"
        return Lack(job.name, words)

    def _tries(self, job: Job, due: float) -> Iterator[Run]:
        """Those that count for the due time, the latest first: successes, and what is unfinished or an open failure."""
        if self._is_backfill:
            found = _read(tuned.TRIES_BY_DUE_TIME, job, first=due, last=due)
            return (other for other in found if not other.is_ad_hoc)
        if job.definition.overlap == Overlap.MERGE:
            due = self._merged_into(job, due)
        found = _read(tuned.TRIES_BY_DUE_TIME, job, first=due, last=self.run.due_at)
        counted = (other for other in found if (other.due_at == due and not other.is_ad_hoc) or other.work in ORDINARY)
        return chain(self._later_success(job), counted)

    def _later_success(self, job: Job) -> list[Run]:
        """Its latest ordinary one, if that was due after the waiting run."""
        latest = next(
            filter(failures.settles_its_work, _read(tuned.LATEST_SUCCESSES, job, since=self.run.due_at)), None
        )
        return [latest] if latest and latest.due_at > self.run.due_at else []

    def _merged_into(self, job: Job, due: float) -> float:
        """The due time of the run that was waiting and took this one's work, or else its own."""
        runs = _read(tuned.RUNS_BY_DUE_TIME, job, first=0, last=due)
        own = next(runs, None)
        if own is None or (own.due_at, own.skipped_by) != (due, SkippedBy.OVERLAP):
            return due
        return next((other.due_at for other in runs if other.skipped_by != SkippedBy.OVERLAP), due)

    def _due_runs(self, job: Job, first: float) -> Iterator[Run]:
        """Those for its due times up to the waiting run's, the latest first."""
        runs = _read(tuned.RUNS_BY_DUE_TIME, job, first=first, last=self.run.due_at)
        return (other for other in runs if not other.is_ad_hoc)

    # A job that runs for files, after another job, or when it is asked to

    def _lack_of_events(self) -> Lack | None:
        success = self._first_new_success()
        # If the first file was late, those that came with it count too.
        came_by = max(self.run.due_at, success.due_at if success else 0)
        for job in self.with_leaders:
            if lack := self._lack_of_runs(job, came_by) or self._lack_of_files(job, came_by):
                return lack
        if success is None:
            return Lack(self.job.name, f"which has not succeeded since {stamp(self.previous_due_time)}")
        return None

    def _first_new_success(self) -> Run | None:
        """A follower of an older due time, as in a back-fill, has brought nothing new."""
        found = _read(tuned.NEW_SUCCESSES, self.job, since=self.previous_due_time)
        return next((other for other in found if failures.settles_its_work(other) and not self._was_used(other)), None)

    def _was_used(self, success: Run) -> bool:
        """Its file came before the previous due time, whose run then waited for it."""
        if self._is_backfill or success.file_absent_at is None or success.file_absent_at >= self.previous_due_time:
            return False
        return (success.ended_at or 0) <= self._previous_start < self.run.due_at

    @cached_property
    def _previous_start(self) -> float:
        (start,) = tuned.FIRST_START.tuples(host=self.run.host, job=self.run.job, due=self.previous_due_time)[0]
        return start or 0

    def _lack_of_runs(self, job: Job, came_by: float) -> Lack | None:
        if job.next_due is not None and job.next_due <= self.run.due_at:
            return Lack(job.name, f"which has not run for {stamp(job.next_due)}")
        for query in (tuned.ACTIVE_AND_CAME_BY, tuned.WAITING_AND_CAME_BY, tuned.OPEN_FILE_OR_USUAL):
            if other := query.first(host=job.host, job=job.name, time=came_by):
                return _lack_by(job, other)
        return None

    def _lack_of_files(self, job: Job, came_by: float) -> Lack | None:
        if not job.definition.on_file:
            return None
        if job.watches and (job.looked_at or 0) < self.run.due_at:
            cause = "cannot be looked at" if job.trouble else "the next tick will look for"
            return Lack(job.name, f"whose files {cause}")
        if tuned.SETTLING_AND_CAME_BY.first(job=job.id, time=came_by):
            return Lack(job.name, "which has a file that is still settling")
        return None


def _lack_by(job: Job, run: Run) -> Lack:
    if run.ended_at is None:
        return Lack(job.name, f"whose run {run.id} has not ended", unfinished=run)
    if run.is_partial:
        return Lack(job.name, f"whose run {run.id} left out steps")
    return Lack(job.name, f"whose run {run.id} ended as {run.state}")


def _read(query: Statement[Run], job: Job, **values: object) -> Iterator[Run]:
    """The first few rows nearly always decide, so no more are read until they are asked for."""
    done, limit = 0, sizes.FIRST_ROWS
    while True:
        rows = query.rows(host=job.host, job=job.name, limit=limit, **values)
        yield from rows[done:]
        if len(rows) < limit:
            return
        done, limit = limit, 8 * limit
