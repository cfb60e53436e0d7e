"""Turns due times into runs. A run and its job's next due time are committed together."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from typing import NamedTuple

from peewee import fn

from tsbridge import sizes
from tsbridge.db import tuned
from tsbridge.db.alert_models import Alert
from tsbridge.db.fields import Damaged
from tsbridge.db.holds import Holds
from tsbridge.db.models import Hold, Job, Run
from tsbridge.db.statements import change, insert, insert_all, save_all, tuples
from tsbridge.jobs import schedules, triggers
from tsbridge.jobs.definitions import CatchUp
from tsbridge.jobs.triggers import Trigger
from tsbridge.localtime import host_zone
from tsbridge.runner import processes
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission import unblocking
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.transitions import Outcome
from tsbridge.scheduler.triggers import after, new_runs
from tsbridge.scheduler.triggers.elapsed import Elapsed, Excused, sort_out
from tsbridge.states import Origin, State, Waits
from tsbridge.text import counted, span, stamp

CLOCK_SLACK = 90  # a smaller step back is not worth an alert
CLOCK_CORRECTION = 3 * 3600  # as for cron, a larger step back means that the clock was wrong before
TICK_MISSED = 90  # a longer time since the last tick means that one was left out
ALL_JOBS = 1 << 30


def follow_clock(cycle: Cycle) -> None:
    """Act on what has happened to the machine since the last tick: to its clock, its zone, or a reboot."""
    host = cycle.host
    went_back = (host.last_tick or 0) - cycle.now
    if went_back > CLOCK_SLACK:
        _shorten_delays(cycle, went_back)
    zone = host_zone()
    if went_back > CLOCK_SLACK or host.zone != zone:
        transitions.recheck_windows(host.name)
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
    transitions.shift_delays(cycle.host.name, went_back, cycle.now)
    Alert.update(next_try=0).where(Alert.next_try > 0, Alert.host == cycle.host.name).execute()


def _trigger(job: Job) -> Trigger:
    return triggers.of(job.definition, job.scheduled_at)


def _scheduled_jobs(cycle: Cycle) -> list[Job]:
    jobs = Job.select().where(Job.host == cycle.host.name, Job.standby.is_null()).order_by(Job.id)
    return [job for job in jobs if job.definition.has_schedule]


def _reschedule(cycle: Cycle, jobs: list[Job]) -> None:
    for job in jobs:
        if job.next_due is None or job.next_due > cycle.now:
            with _reporting_faults(cycle, job):
                job.next_due = _trigger(job).next_look(cycle.now)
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
    runs = _NewRuns(cycle)
    for job in _scheduled_jobs(cycle):
        elapsed = Elapsed()
        with _reporting_faults(cycle, job):
            trigger = _trigger(job)
            elapsed = sort_out(trigger, trigger.look_at_boot(cycle.now // 1), cycle.now, cycle.holds.of_job(job.name))
        runs.account_for(job, elapsed)
    runs.store()


def make_due_runs(cycle: Cycle, limit: int, broken: set[int]) -> bool:
    """Deal with up to `limit` due jobs, and say whether there may be more. Those that fail join `broken`."""
    is_catching_up = cycle.now - (cycle.host.last_tick or cycle.now) > TICK_MISSED
    if is_catching_up:
        limit = ALL_JOBS  # their runs can be put in order only once all are known
    due = Job.select().where(Job.next_due <= cycle.now, Job.host == cycle.host.name).order_by(Job.next_due, Job.id)
    jobs = [job for job in due.limit(limit + len(broken)) if job.id not in broken]
    if not jobs:
        return False
    holds = Holds(cycle.host.name, since=jobs[0].next_due or 0)

    @cache  # Many jobs have the same schedule.
    def look(trigger: Trigger, since: float, *pauses: Hold) -> Elapsed:
        return sort_out(trigger, trigger.look(since), cycle.now, pauses)

    runs = _NewRuns(cycle, is_catching_up)
    for job in jobs:
        elapsed = None
        with _reporting_faults(cycle, job):
            elapsed = look(_trigger(job), job.next_due, *holds.of_job(job.name))
        if elapsed is None:
            broken.add(job.id)  # It stays due.
            continue
        if job.definition.after:
            after.miss_waiting(cycle, job)
        runs.account_for(job, elapsed)
        job.next_due = elapsed.next_look
        job.last_due = max(job.last_due, elapsed.cursor)
    runs.store()
    save_all(jobs, "next_due", "last_due")
    cycle.renew_view()
    unblocking.note_all_things(cycle)  # runs with `after` may have waited for these rows
    _drop_oldest_of_piles(cycle)
    return len(jobs) >= limit


class _NewRun(NamedTuple):
    run: Run
    is_reported: bool  # it has ended already, in a way that alerts should hear of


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
                    self.cycle.report_end(insert(new.run))
            else:
                insert_all(new.run for new in group)

    def account_for(self, job: Job, elapsed: Elapsed) -> None:
        """Give each due time a run or a reason."""
        now = self.cycle.now
        wanted = schedules.catch_up(job.definition.catch_up, elapsed.latest, now)
        if missed := elapsed.count - len(wanted):
            is_made_up = bool(wanted) and job.definition.catch_up != CatchUp.NONE
            outcome = Outcome(State.MISSED, now, reason=f"{counted(missed, 'due time')} passed while no tick ran")
            self._add_never_ran(job, elapsed.first, missed, outcome, is_reported=not is_made_up)
        for number, due in enumerate(wanted):
            if not _has_had_run(job, due):
                self._add_run(job, due, another_waits=number > 0)
        for stretch in elapsed.excused:
            is_earliest = stretch.first == elapsed.earliest
            if is_earliest and (row := _row_to_join(job, stretch)):
                transitions.add_due_times(row, stretch.count, now)
            else:
                outcome = Outcome(State.SKIPPED, now, reason=stretch.reason, skipped_by=stretch.skipped_by)
                self._add_never_ran(job, stretch.first, stretch.count, outcome)

    def _add_run(self, job: Job, due: float, another_waits: bool) -> None:
        start = due + schedules.jitter_of(job.host, job.name, job.definition)
        run = new_runs.of_job(job, Origin.SCHEDULE, due, self.cycle.now, start=start, another_waits=another_waits)
        run.is_catching_up = self.is_catching_up
        self.unsaved.append(_NewRun(run, is_reported=run.state == State.SKIPPED))

    def _add_never_ran(self, job: Job, first: float, times: int, outcome: Outcome, is_reported: bool = False) -> None:
        """One row stands for all these due times, however many."""
        run = new_runs.new_run(
            job.host, job.definition, Origin.SCHEDULE, first, self.cycle.now, job=job.name, times=times
        )
        self.unsaved.append(_NewRun(transitions.never_ran(run, outcome), is_reported))


def _has_had_run(job: Job, due: float) -> bool:
    """A clock that was set back comes to a due time again."""
    if due > job.last_due:
        return False
    same = Run.job == job.name, Run.due_at == due, Run.host == job.host
    return Run.select().where(Run.state != State.MISSED, *same).exists()


def _row_to_join(job: Job, stretch: Excused) -> Run | None:
    """One row counts the due times of a pause, or of one holiday, however many ticks see them."""
    latest = tuned.LATEST_RUN.first(job=job.name, host=job.host)
    if latest and (latest.skipped_by, latest.reason) == (stretch.skipped_by, stretch.reason):
        return latest
    return None


def _drop_oldest_of_piles(cycle: Cycle) -> None:
    """A job that is slower than its period must not gather due times for ever."""
    outcome = Outcome(
        State.MISSED, cycle.now, reason=f"{sizes.WAITING_DUE_TIMES} later due times were waiting behind it"
    )
    scheduled = Run.host == cycle.host.name, Run.origin == Origin.SCHEDULE, Run.attempt == 1
    waiting = Run.select().where(Run.waits << list(Waits), *scheduled)
    piles = (
        waiting.select(Run.job, fn.COUNT(Run.id)).group_by(Run.job).having(fn.COUNT(Run.id) >= sizes.WAITING_DUE_TIMES)
    )
    for job, pending in tuples(piles):
        queued = Run.select().where(Run.state == State.QUEUED, Run.waits.is_null(), Run.job == job, *scheduled).count()
        too_many = min(pending + queued - sizes.WAITING_DUE_TIMES, sizes.RUNS_ONE_BY_ONE)
        oldest = waiting.where(Run.job == job).order_by(Run.id).limit(too_many)
        for run in list(oldest):
            transitions.finish(cycle, run, outcome)
