"""The one answer to "why can this run not start?", for the cycle, `status`, the forecast and the deadlock finder.

It is pure: all that it knows of other runs comes from a `View`, which reads the database or is a simulation.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from tsbridge import sizes
from tsbridge.db.holds import Holds
from tsbridge.db.models import Hold, Run
from tsbridge.jobs import triggers, windows
from tsbridge.jobs.definitions import Definition, Overlap
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.states import ACTIVE, Origin, Precedence, SkippedBy, State, Waits
from tsbridge.text import span, stamp, zone

RATE_MARGIN = 0.02  # a command starts a moment after the time that is recorded


@dataclass(frozen=True)
class Blocker:
    kind: Waits  # with SLOT it stays in the ready order, since the same holds up the runs behind it
    words: str
    on: str | None = None  # the thing that is waited for, by a name that `things_of` gives too
    behind: Run | None = None  # the run in the way
    until: float | None = None  # when it ends by itself
    is_wanted: bool = False  # the user has asked for this wait, so it makes nothing overdue
    is_for_good: bool = False  # the run can never start


class Progress(Enum):
    UNFINISHED = auto()
    SUCCEEDED = auto()
    FAILED = auto()


class View(Protocol):
    now: float
    holds: Holds

    @property
    def queue_definitions(self) -> Mapping[str, QueueDefinition]: ...

    def job(self, name: str) -> Definition | None: ...

    def under_way(self, job: str) -> Sequence[Run]:
        """Its runs that have been handed over, or wait for a further attempt, the oldest first."""

    def next_to_start(self, job: str) -> Run | None:
        """Its oldest run that waits only for a slot or for the job. Back-fills come after all others."""

    def is_cut_off_around(self, clean_up: Run) -> bool:
        """Whether the chains around it are still stopping other steps."""

    def is_cleaning_up(self, run: Run) -> bool:
        """Whether it is a clean-up, or a step of a chain that is one."""

    def runs_for_period(self, run: Run, job: str) -> Sequence[Run] | None:
        """The job's runs that count for this one's period. None if a due time of it there has yet to get its row."""

    def progress(self, work: str) -> Progress:
        """Of a run that is named by its id, or of a batch."""

    def holder(self, lock: str) -> Run | None:
        """The run that has the lock, or for which it is kept."""

    def keeper(self, queue: str) -> Run | None:
        """A chain for whose clean-up a slot of the queue is kept."""

    def may_use_kept_slot(self, run: Run) -> bool:
        """Whether it is part of a chain that is under way, or for which a slot is kept."""

    def in_slots(self, queue: str) -> Sequence[Run]:
        """The commands that have been handed over."""

    def start_before(self, queue: str, later: int) -> float | None:
        """The time of the start after which there have been this many more. One that is to come counts as now."""


def blocker(run: Run, view: View) -> Blocker | None:
    """For a run that has not started. None means that it needs nothing but a slot."""
    for check in (*_AT_ANY_TIME, _lock, _slot_for_clean_up, _kept_slot, _rate):
        if found := check(run, view):
            return found
    return None


def locks_of(run: Run, view: View) -> list[str]:
    """A chain has its steps' locks against all others, so a step needs its own only against the chain's other steps."""
    definition = run.definition
    if not definition.lock and not definition.steps:
        return []
    names = definition.all_locks(definition.jobs.get if "jobs" in definition.written else view.job)
    return [f"lock {name} {run.parent or 0}" for name in sorted(names)]


def open_until(run: Run, now: float) -> float | None:
    """The end of its window, if it has to start within one."""
    stretch = _stretch(run, now)
    return stretch.closes_at if stretch else None


def things_of(run: Run) -> list[str]:
    """What others may be waiting for, and may get once this run has ended or is blocked. The first is served first."""
    return [turn_of(run.job, is_backfill=False), turn_of(run.job, is_backfill=True)] if run.job else []


def end_of(hold: Hold) -> str:
    return f"hold {hold.id}"


def success_of(job: str) -> str:
    return f"success {job}"


def end_of_work(id_or_batch: str) -> str:
    return f"end {id_or_batch}"


def period_of(run: Run, scheduled_at: float) -> tuple[float, float]:
    """After the first of these times, and up to the second."""
    return triggers.of(run.definition, scheduled_at).time_before(run.due_at), run.due_at


def turn_of(job: str, is_backfill: bool) -> str:
    return f"back-fill {job}" if is_backfill else f"job {job}"


def _delay(run: Run, view: View) -> Blocker | None:
    if run.waits == Waits.LIST:
        return Blocker(Waits.LIST, "its list is still being stored")
    if run.waits not in (Waits.TIME, Waits.RETRY) or run.not_before is None or run.not_before <= view.now:
        return None
    if run.waits == Waits.RETRY:
        return Blocker(Waits.RETRY, f"attempt {run.attempt} in {span(run.not_before - view.now)}", until=run.not_before)
    return Blocker(Waits.TIME, f"starts in {span(run.not_before - view.now)}", until=run.not_before)


def _cut_off(run: Run, view: View) -> Blocker | None:
    if run.definition.cleans_up and view.is_cut_off_around(run):
        return Blocker(Waits.CUT_OFF, "its chain is still stopping other steps")
    return None


def _restore(run: Run, view: View) -> Blocker | None:
    hold = view.holds.restore()
    if hold and run.due_at <= hold.since and not run.definition.cleans_up:
        return Blocker(Waits.RESTORE, "the database was restored, and it may have run already", end_of(hold))
    return None


def _job_pause(run: Run, view: View) -> Blocker | None:
    hold = view.holds.job_pause(run.job, view.now)
    if hold and not run.is_forced and run.precedence != Precedence.UNDER_WAY:
        return Blocker(Waits.PAUSE, "the job is paused", end_of(hold), until=hold.until)
    return None


def _queue_pause(run: Run, view: View) -> Blocker | None:
    """A chain that is under way may finish."""
    hold = view.holds.queue_pause(run.queue, view.now)
    if hold and run.precedence != Precedence.UNDER_WAY and not (run.parent and run.is_forced):
        return Blocker(Waits.PAUSE, f"the queue {run.queue} is paused", end_of(hold), until=hold.until)
    return None


def _after_jobs(run: Run, view: View) -> Blocker | None:
    """All of a job's runs for the period must have ended, and the latest must have succeeded."""
    if run.origin not in (Origin.SCHEDULE, Origin.BACKFILL) or run.attempt > 1 or not run.definition.has_schedule:
        return None
    for job in run.definition.after:
        runs = [other for other in view.runs_for_period(run, job) or () if other.skipped_by != SkippedBy.OVERLAP]
        unended = next((other for other in runs if other.ended_at is None), None)
        latest = max(runs, key=lambda other: (other.due_at, other.id), default=None)
        if unended:
            words = f"it waits for {job}, whose run {unended.id} has not ended"
            return Blocker(Waits.AFTER, words, success_of(job), unended)
        if latest is None:
            return Blocker(Waits.AFTER, f"it waits for {job}, which has not run for this period", success_of(job))
        if latest.state != State.SUCCEEDED:
            return Blocker(Waits.AFTER, f"it waits for {job}, whose run {latest.id} is {latest.state}", success_of(job))
    return None


def _after_runs(run: Run, view: View) -> Blocker | None:
    if not run.definition.after or run.origin != Origin.ONE_OFF or run.attempt > 1:
        return None
    for progress in (Progress.UNFINISHED, Progress.FAILED):
        for work in run.definition.after:
            if view.progress(work) != progress:
                continue
            name = f"run {work}" if work.isdecimal() else f"the batch {work}"
            if progress == Progress.UNFINISHED:
                return Blocker(Waits.AFTER, f"it waits for {name}", end_of_work(work), is_wanted=True)
            return Blocker(Waits.AFTER, f"it comes after {name}, which did not succeed", is_for_good=True)
    return None


def _overlap(run: Run, view: View) -> Blocker | None:
    if run.job is None or run.state != State.PENDING:
        return None
    earlier = _earlier_run(run, run.job, view)
    if earlier is None:
        return None
    turn = turn_of(run.job, run.origin == Origin.BACKFILL)
    return Blocker(Waits.OVERLAP, f"an earlier run has not ended: run {earlier.id}", turn, earlier)


def _earlier_run(run: Run, job: str, view: View) -> Run | None:
    """Unless they may overlap, a job's runs go one at a time, and in the order in which they were made."""
    under_way = [other for other in view.under_way(job) if other.id != run.id]
    if run.definition.overlap == Overlap.ALLOW:
        return _limit_of_overlap(run, under_way, view)
    if under_way:
        return under_way[0]
    if run.precedence == Precedence.UNDER_WAY:
        return None
    first = view.next_to_start(job)
    return first if first and first.id != run.id else None


def _limit_of_overlap(run: Run, under_way: list[Run], view: View) -> Run | None:
    under_way = [other for other in under_way if other.waits != Waits.RETRY]
    most = math.inf
    if not run.has_command:  # a chain takes no slot, so it needs a limit of its own
        most = sizes.CHAINS_OF_A_JOB + sum(queue.slots for queue in view.queue_definitions.values())
    elif run.origin == Origin.SCHEDULE:  # more could not run anyway, and a pile of them would go before all other work
        under_way = [other for other in under_way if other.origin == Origin.SCHEDULE]
        most = _queue(view, run.queue).slots
    return under_way[0] if len(under_way) >= most else None


def _queue(view: View, name: str) -> QueueDefinition:
    return view.queue_definitions.get(name) or QueueDefinition()


def _stretch(run: Run, now: float) -> windows.Stretch | None:
    if not run.definition.window or run.is_forced or run.precedence == Precedence.UNDER_WAY:
        return None
    return windows.next_stretch(run.definition.window, zone(run.definition.tz), now)


def _window(run: Run, view: View) -> Blocker | None:
    stretch = _stretch(run, view.now)
    if stretch is None or stretch.opens_at <= view.now:
        return None
    words = f"its window opens in {span(stretch.opens_at - view.now)}, at {stamp(stretch.opens_at)}"
    return Blocker(Waits.WINDOW, words, until=stretch.opens_at, is_wanted=True)


_AT_ANY_TIME = (_delay, _cut_off, _restore, _job_pause, _after_jobs, _after_runs, _overlap, _window, _queue_pause)


def _lock(run: Run, view: View) -> Blocker | None:
    for lock in locks_of(run, view):
        holder = view.holder(lock)
        if holder and not may_take_from(holder, run, view):
            words = f"needs the lock {lock.split()[1]}, behind run {holder.id} ({holder.title})"
            return Blocker(Waits.LOCK, words, lock, holder)
    return None


def may_take_from(holder: Run, run: Run, view: View) -> bool:
    """A lock that is only kept for a run goes to an older one, and to any while that run could not use it."""
    if holder.id == run.id:
        return True
    if holder.state in ACTIVE or holder.attempt > 1:
        return False
    return run.id < holder.id or any(check(holder, view) for check in _AT_ANY_TIME)


def _in_ordinary_slots(queue: str, run: Run, view: View) -> list[Run]:
    return [other for other in view.in_slots(queue) if other.id != run.id and not view.may_use_kept_slot(other)]


def _slot_for_clean_up(run: Run, view: View) -> Blocker | None:
    """A step does not start while other work has every slot of its clean-up's queue."""
    for queue in run.definition.clean_up_queues.values():
        if run.state != State.PENDING or (run.has_command and queue == run.queue):
            continue
        others = _in_ordinary_slots(queue, run, view)
        if len(others) >= _queue(view, queue).slots:
            words = f"needs a slot in {queue} for its clean-up, behind run {others[0].id} ({others[0].title})"
            return Blocker(Waits.SLOT, words, queue, others[0])
    return None


def _kept_slot(run: Run, view: View) -> Blocker | None:
    keeper = view.keeper(run.queue)
    if keeper is None or not run.has_command or view.may_use_kept_slot(run):
        return None
    if len(_in_ordinary_slots(run.queue, run, view)) + 1 < _queue(view, run.queue).slots:
        return None
    words = f"needs a slot in {run.queue}, where one is kept for the clean-up of run {keeper.id} ({keeper.title})"
    return Blocker(Waits.SLOT, words, behind=keeper)


def _rate(run: Run, view: View) -> Blocker | None:
    rates = _queue(view, run.queue).rate
    if not rates or not run.has_command or run.state != State.PENDING or view.is_cleaning_up(run):
        return None
    latest = [(view.start_before(run.queue, rate.starts - 1), rate) for rate in rates]
    until, rate = max((start + rate.seconds + RATE_MARGIN if start else 0, rate) for start, rate in latest)
    if until <= view.now:
        return None
    words = f"the queue {run.queue} is at its rate of {rate.written} for {span(until - view.now)} more"
    return Blocker(Waits.SLOT, words, until=until, is_wanted=True)
