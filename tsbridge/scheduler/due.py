"""Turns due times into runs. A run and its job's next due time are committed together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from peewee import fn

from tsbridge.db.alert_models import Alert
from tsbridge.db.fields import Damaged
from tsbridge.db.holds import Holds
from tsbridge.db.models import Job, Run
from tsbridge.db.statements import Statement, change, given, insert, insert_all, save_all
from tsbridge.jobs import schedules
from tsbridge.jobs.definitions import CatchUp
from tsbridge.jobs.schedules import MOST_WAITING
from tsbridge.jobs.timetable import Timetable
from tsbridge.localtime import host_zone
from tsbridge.runner import processes
from tsbridge.scheduler import new_runs, transitions
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.passed import Excused, Passed, sort_out
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import Origin, State, Waits
from tsbridge.text import counted, span, stamp

CLOCK_SLACK = 90  # a smaller step back is not worth an alert
CLOCK_CORRECTION = 3 * 3600  # as for cron, a larger step back means that the clock was wrong before
MOST_DROPPED_AT_ONCE = 1000
TICK_MISSED = 90  # a longer time since the last tick means that one was left out
ALL_JOBS = 1 << 30

_DUE = Statement(
    Job,
    lambda: (
        Job.select()
        .where(Job.next_due <= given("now"), Job.host == given("host"))
        .order_by(Job.next_due, Job.id)
        .limit(given("limit"))
    ),
)
_LATEST_RUN = Statement(
    Run, lambda: Run.select().where(Run.job == given("job"), Run.host == given("host")).order_by(Run.id.desc()).limit(1)
)
_RUNS_FOR_DUE_TIME = Statement(
    Run,
    lambda: Run.select(Run.id).where(
        Run.job == given("job"), Run.due_at == given("due"), Run.host == given("host"), Run.state != State.MISSED
    ),
)
_LARGE_PILES = Statement(
    Run,
    lambda: (
        Run.select(Run.job, fn.COUNT(Run.id))
        .where(Run.origin == Origin.SCHEDULE, Run.waits << list(Waits), Run.host == given("host"), Run.attempt == 1)
        .group_by(Run.job)
        .having(fn.COUNT(Run.id) >= MOST_WAITING)
    ),
)


def follow_clock(cycle: Cycle) -> None:
    """Act on what has happened to the machine since the last tick: to its clock, its zone, or a reboot."""
    host = cycle.host
    went_back = (host.last_tick or 0) - cycle.now
    if went_back > CLOCK_SLACK:
        _shorten_delays(cycle, went_back)
    zone = host_zone()
    if went_back > CLOCK_CORRECTION:
        _reschedule(cycle, _scheduled_jobs(cycle))
    elif host.zone and host.zone != zone:
        _reschedule(cycle, [job for job in _scheduled_jobs(cycle) if not job.definition.tz])
    boot = processes.boot()
    if host.boot and host.boot != boot:
        _make_boot_runs(cycle)
    if (host.zone, host.boot) != (zone, boot):
        change(host, zone=zone, boot=boot)


def _shorten_delays(cycle: Cycle, went_back: float) -> None:
    """A delay that began under the old clock must not grow by the step. A time that the user named stays."""
    body = f"The last tick was at {stamp(cycle.now + went_back)}. No due time that has had its run will get another."
    cycle.alerts.system_alert("clock", f"the clock went back by {span(went_back)}", body)
    is_delayed = (Run.waits == Waits.RETRY) | ((Run.waits == Waits.TIME) & (Run.origin == Origin.STEP))
    Run.update(not_before=Run.not_before - went_back).where(is_delayed, Run.host == cycle.host.name).execute()
    Alert.update(next_try=0).where(Alert.next_try > 0, Alert.host == cycle.host.name).execute()


def _scheduled_jobs(cycle: Cycle) -> list[Job]:
    jobs = Job.select().where(Job.host == cycle.host.name, Job.standby.is_null()).order_by(Job.id)
    return [job for job in jobs if job.definition.has_schedule]


def _reschedule(cycle: Cycle, jobs: list[Job]) -> None:
    for job in jobs:
        if job.next_due is None or job.next_due > cycle.now:
            with _reporting_faults(cycle, job):
                job.next_due = schedules.next_due(job.definition, cycle.now, job.scheduled_at)
    save_all(jobs, "next_due")


@contextmanager
def _reporting_faults(cycle: Cycle, job: Job) -> Iterator[None]:
    """One job's schedule must not stop the others. Its time zone may have left the system, for example."""
    try:
        yield
    except Damaged:
        raise
    except Exception as error:
        title = f"the job {job.name} cannot be scheduled"
        cycle.alerts.system_alert(f"job {job.name}", title, f"{error}\nDefine it again.")


def _make_boot_runs(cycle: Cycle) -> None:
    due = cycle.now // 1
    runs = _NewRuns(cycle)
    for job in _scheduled_jobs(cycle):
        if not schedules.runs_at_boot(job.definition):
            continue
        passed = None
        with _reporting_faults(cycle, job):
            timetable = schedules.timetable(job.definition, job.scheduled_at)
            if timetable.first <= due <= timetable.last:
                passed = sort_out(replace(timetable, last=due), due, cycle.now, cycle.holds.of_job(job.name))
        if passed:
            runs.account_for(job, passed)
    runs.store()


def make_due_runs(cycle: Cycle, limit: int, broken: set[int]) -> bool:
    """Deal with up to `limit` due jobs, and say whether there may be more. Those that fail join `broken`."""
    is_catching_up = cycle.now - (cycle.host.last_tick or cycle.now) > TICK_MISSED
    if is_catching_up:
        limit = ALL_JOBS  # their runs can be put in order only once all are known
    jobs = _DUE.rows(now=cycle.now, host=cycle.host.name, limit=limit + len(broken))
    jobs = [job for job in jobs if job.id not in broken]
    if not jobs:
        return False
    holds = Holds(cycle.host.name, since=jobs[0].next_due or 0)
    shared: dict[tuple[Timetable, float], Passed] = {}  # Many jobs have the same schedule.
    runs = _NewRuns(cycle, is_catching_up)
    moved_on = []
    for job in jobs:
        passed = None
        with _reporting_faults(cycle, job):
            passed = _passed(job, cycle.now, holds, shared)
        if passed is None:
            broken.add(job.id)  # It stays due.
            continue
        runs.account_for(job, passed)
        job.next_due = passed.following
        job.last_due = max(job.last_due, passed.last)
        moved_on.append(job)
    runs.store()
    save_all(moved_on, "next_due", "last_due")
    _drop_oldest_of_piles(cycle)
    return len(jobs) >= limit


def _passed(job: Job, now: float, holds: Holds, shared: dict[tuple[Timetable, float], Passed]) -> Passed:
    timetable = schedules.timetable(job.definition, job.scheduled_at)
    first = job.next_due or 0
    if pauses := holds.of_job(job.name):
        return sort_out(timetable, first, now, pauses)
    if (timetable, first) not in shared:
        shared[timetable, first] = sort_out(timetable, first, now, [])
    return shared[timetable, first]


class _NewRun(NamedTuple):
    run: Run
    is_reported: bool = False  # it has ended already, in a way that alerts should hear of


class _NewRuns:
    """Collects rows, so that a thousand jobs that are due together cost one insert."""

    def __init__(self, cycle: Cycle, is_catching_up: bool = False) -> None:
        self.cycle = cycle
        self.is_catching_up = is_catching_up
        self.unsaved: list[_NewRun] = []

    def store(self) -> None:
        """In the order of their due times, whatever their jobs, since that is the order in which they will start."""
        self.unsaved.sort(key=lambda new: new.run.due_at)
        for is_reported, group in groupby(self.unsaved, key=lambda new: new.is_reported):
            if is_reported:
                for new in group:
                    self.cycle.alerts.run_ended(insert(new.run))
            else:
                insert_all(new.run for new in group)

    def account_for(self, job: Job, passed: Passed) -> None:
        """Give each due time a run or a reason. The rows are in the order of their due times."""
        wanted = schedules.catch_up(job.definition.catch_up, passed.latest, self.cycle.now)
        is_made_up = bool(wanted) and job.definition.catch_up != CatchUp.NONE
        excused = list(passed.excused)
        if passed.count > len(wanted):
            self._add_excused(job, excused, before=passed.first)
            self._add_missed(job, passed.first, passed.count - len(wanted), is_made_up)
        for number, due in enumerate(wanted):
            self._add_excused(job, excused, before=due)
            self._add_run(job, due, another_waits=number > 0)
        self._add_excused(job, excused, before=float("inf"))

    def _add_run(self, job: Job, due: float, another_waits: bool) -> None:
        if due <= job.last_due and _RUNS_FOR_DUE_TIME.tuples(job=job.name, host=job.host, due=due):
            return  # The clock was set back, and has come to this time again.
        start = due + schedules.jitter_of(job.host, job.name, job.definition)
        run = new_runs.of_job(job, Origin.SCHEDULE, due, self.cycle.now, start=start, another_waits=another_waits)
        run.is_catching_up = self.is_catching_up
        self.unsaved.append(_NewRun(run, is_reported=run.state == State.SKIPPED))

    def _add_missed(self, job: Job, first: float, times: int, is_made_up: bool) -> None:
        reason = f"{counted(times, 'due time')} passed while no tick ran"
        run = self._never_ran(job, first, times, Outcome(State.MISSED, self.cycle.now, reason=reason))
        self.unsaved.append(_NewRun(run, is_reported=not is_made_up))

    def _add_excused(self, job: Job, excused: list[Excused], before: float) -> None:
        """Take those that began before this time off the list."""
        while excused and excused[0].first < before:
            stretch = excused.pop(0)
            if not self._joins_latest_row(job, stretch):
                outcome = Outcome(State.SKIPPED, self.cycle.now, reason=stretch.reason, skipped_by=stretch.skipped_by)
                self.unsaved.append(_NewRun(self._never_ran(job, stretch.first, stretch.count, outcome)))

    def _joins_latest_row(self, job: Job, stretch: Excused) -> bool:
        """One row counts the due times of a pause, or of one holiday, however many ticks see them."""
        if self.unsaved and self.unsaved[-1].run.job == job.name:
            return False
        latest = _LATEST_RUN.first(job=job.name, host=job.host)
        if latest is None or latest.skipped_by != stretch.skipped_by:
            return False
        if stretch.day and stretch.day != schedules.timetable(job.definition, job.scheduled_at).date_of(latest.due_at):
            return False
        change(latest, times=latest.times + stretch.count, ended_at=self.cycle.now)
        return True

    def _never_ran(self, job: Job, first: float, times: int, outcome: Outcome) -> Run:
        """One row stands for all these due times, however many."""
        run = new_runs.new_run(
            job.host, job.definition, Origin.SCHEDULE, first, self.cycle.now, job=job.name, times=times
        )
        return transitions.never_ran(run, outcome)


def _drop_oldest_of_piles(cycle: Cycle) -> None:
    """A job that is slower than its period must not gather due times for ever."""
    outcome = Outcome(State.MISSED, cycle.now, reason=f"{MOST_WAITING} later due times were waiting behind it")
    for job, pending in _LARGE_PILES.tuples(host=cycle.host.name):
        scheduled = Run.job == job, Run.host == cycle.host.name, Run.origin == Origin.SCHEDULE, Run.attempt == 1
        queued = Run.select().where(Run.state == State.QUEUED, Run.waits.is_null(), *scheduled).count()
        too_many = min(pending + queued - MOST_WAITING, MOST_DROPPED_AT_ONCE)
        oldest = Run.select().where(Run.waits << list(Waits), *scheduled).order_by(Run.id).limit(too_many)
        for run in list(oldest):
            transitions.finish(cycle, run, outcome)
