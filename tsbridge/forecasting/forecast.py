"""Estimates when each run will start and what it will wait for, if every job takes its usual time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, takewhile

from peewee import SQL, fn

from tsbridge.db import tuned
from tsbridge.db.holds import Holds
from tsbridge.db.models import IS_WHOLE, Job, Run, Start
from tsbridge.db.reads import queues_of
from tsbridge.db.statements import tuples
from tsbridge.forecasting.playback import Fate, Surroundings, Work, name_of, play
from tsbridge.forecasting.tasks import Durations
from tsbridge.jobs import schedules, triggers
from tsbridge.scheduler.admission.blockers import window_opens_at
from tsbridge.scheduler.admission.view import StoredView
from tsbridge.scheduler.triggers.after import follower_of
from tsbridge.scheduler.triggers.new_runs import new_run
from tsbridge.states import ACTIVE, Origin, State, Waits
from tsbridge.text import local

MOST_DUE_TIMES = 100_000
MOST_WAITING = 2000  # runs of jobs, and groups of one-offs


@dataclass(slots=True)
class Expected:
    """A due time, a run that has not ended, or several waiting one-offs of the same kind."""

    name: str  # its job, its batch, or "(one-offs)"
    job: str | None
    queue: str
    due_at: datetime
    usual_duration: float | None
    run: int | None = None
    state: State | None = None  # if it is a run already
    count: int = 1
    fate: Fate = Fate.PAUSED
    starts_at: datetime | None = None
    ends_at: datetime | None = None
    waits_for: str | None = None
    lock: str | None = None  # if that is what it needs of `waits_for`
    asked_at: datetime | None = None  # when it was made, if its due time is that of other work
    ready_at: datetime | None = None  # when its own jitter or window lets it start, if that is later than it is due


@dataclass(frozen=True)
class Forecast:
    host: str
    time: datetime
    until: datetime
    runs: list[Expected]  # in the order of their due times
    cut_short: list[str]  # the jobs that are due so often that their later times were left out


Entry = tuple[Expected, Work]


def forecast(host: str, now: float, until: float, most_due_times: int = MOST_DUE_TIMES) -> Forecast:
    reader = _WorkReader(host, now, until)
    due_times, cut_short = reader.due_times(most_due_times)
    entries = [*reader.runs(), *reader.waiting_one_offs()]
    for job, times in due_times.items():
        entries += reader.of_schedule(job, times)

    for expected, work in entries:
        _note_own_delays(expected, work.run)
    to_play = [work for _, work in entries if not (work.is_new and reader.holds.job_pause(work.name, work.run.due_at))]
    play(to_play, reader.surroundings(), now)
    entries += reader.followers
    for expected, work in entries:
        expected.fate = work.fate
        expected.starts_at = local(work.starts_at)
        expected.ends_at = local(work.ends_at)
        expected.waits_for = work.waits_for
        expected.lock = work.lock
    runs = sorted((expected for expected, _ in entries), key=_time_order)
    return Forecast(host, local(now), local(until), runs, cut_short)


def _note_own_delays(expected: Expected, run: Run) -> None:
    expected.asked_at = local(run.asked_at) if run.asked_at > run.due_at else None
    ready_at = window_opens_at(run, max(run.asked_at, run.not_before or 0))
    expected.ready_at = local(ready_at) if ready_at > run.asked_at else None


def _time_order(run: Expected) -> tuple[float, float]:
    """Numbers compare several times faster than times with zones do."""
    return run.due_at.timestamp(), (run.starts_at or run.due_at).timestamp()


class _WorkReader:
    def __init__(self, host: str, now: float, until: float) -> None:
        self.host = host
        self.now = now
        self.until = until
        self.holds = Holds(host, now)
        self.durations = Durations(host, now)
        self.followers: list[Entry] = []  # the runs that successes make, as the work is played
        self._following: dict[str | None, list[Job]] = defaultdict(list)
        for job in Job.select().where(Job.follows > "", Job.host == host):
            if job.definition.enabled:
                self._following[job.follows].append(job)

    def surroundings(self) -> Surroundings:
        view = StoredView(self.host, self.now, self.holds, queues_of(self.host))
        starts = defaultdict(list)
        latest = Start.select(Start.queue, Start.at).where(Start.host == self.host)
        for queue, time in tuples(latest.order_by(Start.at)):
            starts[queue].append(time)
        return Surroundings(view, starts, self.followers_of)

    def followers_of(self, cause: Run, time: float) -> list[Work]:
        made = []
        for job in self._following[cause.job] if cause.due_at <= self.until else ():
            run = follower_of(job, cause, time)
            made.append(Work(job.name, run, self.durations.tasks(job.name, job.definition), is_new=True))
            expected = Expected(job.name, job.name, run.queue, local(run.due_at), self.durations.usual(job.name))
            _note_own_delays(expected, run)
            self.followers.append((expected, made[-1]))
        return made

    def due_times(self, most: int) -> tuple[dict[Job, list[float]], list[str]]:
        """The jobs take turns, so that a limit cuts short only those that are due most often."""
        jobs = Job.select().where(Job.host == self.host, Job.next_due <= self.until, Job.standby.is_null())
        found: dict[Job, list[float]] = {job: [] for job in jobs.order_by(Job.next_due, Job.id)}
        sources = [(job, self._times_of(job)) for job in found]
        while sources and most > 0:
            unspent = []
            for job, source in sources:
                if (time := next(source, None)) is not None:
                    found[job].append(time)
                    unspent.append((job, source))
            sources = unspent
            most -= len(sources)
        return found, sorted(job.name for job, source in sources if next(source, None) is not None)

    def _times_of(self, job: Job) -> Iterator[float]:
        """A due time that has passed without a tick is taken to run at once."""
        first = triggers.of(job.definition, job.scheduled_at).next_run(job.next_due)
        if first is None:
            return iter(())
        later = triggers.of(job.definition, job.scheduled_at).due_times(max(first, self.now))
        return takewhile(lambda time: time <= self.until, chain([first], later))

    def of_schedule(self, job: Job, times: list[float]) -> Iterator[Entry]:
        definition = job.definition
        jitter = schedules.jitter_of(self.host, job.name, definition)
        usual = self.durations.usual(job.name)
        tasks = self.durations.tasks(job.name, definition)
        for time in times:
            made_at = max(time, self.now)
            run = new_run(self.host, definition, Origin.SCHEDULE, time, made_at, time + jitter, job=job.name)
            yield Expected(job.name, job.name, definition.queue, local(time), usual), Work(job.name, run, tasks, True)

    def runs(self) -> Iterator[Entry]:
        """All that have not ended, but for steps and the one-offs that wait."""
        own = Run.select().where(Run.host == self.host, Run.origin != Origin.STEP)
        is_single = (Run.state == State.RUNNING) | (Run.origin != Origin.ONE_OFF)
        origins = [origin for origin in Origin if origin not in (Origin.ONE_OFF, Origin.STEP)]
        pending = Run.select().where(Run.origin << origins, Run.waits << list(Waits), Run.host == self.host)
        runs = [*own.where(Run.state << ACTIVE, is_single), *pending.limit(MOST_WAITING)]
        for run in sorted(runs, key=lambda run: run.id):
            if (run.not_before or 0) <= self.until or run.waits == Waits.WINDOW:
                yield self._of_run(run)

    def _of_run(self, run: Run) -> Entry:
        name = name_of(run.job, run.batch)
        usual = self.durations.usual(run.job, run.batch)
        expected = Expected(name, run.job, run.queue, local(run.due_at), usual, run.id, run.state)
        return expected, Work(name, run, self.durations.tasks_left(run))

    def waiting_one_offs(self) -> Iterator[Entry]:
        """The database counts them, since a batch may have very many."""
        kind = (Run.queue, Run.batch, Run.priority, Run.not_before)
        query = Run.select(*kind, fn.COUNT(SQL("*")), fn.MIN(Run.id), fn.MIN(Run.due_at)).where(
            Run.state << (State.PENDING, State.QUEUED),
            Run.job.is_null(),
            IS_WHOLE,
            Run.host == self.host,
            (fn.COALESCE(Run.not_before, 0) <= self.until) | (Run.waits == Waits.WINDOW),
        )
        groups = tuples(query.group_by(*kind).order_by(fn.MIN(Run.due_at), fn.MIN(Run.id)).limit(MOST_WAITING))
        for queue, batch, _, _, count, first, due_at in groups:
            name = name_of(None, batch)
            usual = self.durations.usual(None, batch)
            expected = Expected(name, None, queue, local(due_at), usual, first, State.PENDING, count)
            tasks = self.durations.one_offs(queue, batch, count)
            yield expected, Work(name, tuned.RUN_BY_ID.rows(id=first)[0], tasks)  # the first stands for them all
