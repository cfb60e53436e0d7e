"""Works out why a run cannot start. The cycle, `status`, the forecast and deadlock detection all ask here.

It is pure: all that it knows of other runs comes from a `View`, which reads the database or is a simulation.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from tsbridge import sizes
from tsbridge.db.freshness import Lack, waits_for_jobs
from tsbridge.db.holds import Holds
from tsbridge.db.models import Run
from tsbridge.jobs import windows
from tsbridge.jobs.definitions import Definition, Overlap
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.scheduler.admission.wait_lists import (
    TICK,
    WaitList,
    for_due_time,
    for_end,
    for_end_of_hold,
    for_turn,
    news_of,
)
from tsbridge.states import ACTIVE, Origin, Precedence, State, Waits
from tsbridge.text import span, stamp, zone

MOST_REWRITES = 3
RATE_MARGIN = 0.02  # a command starts a moment after the time that is recorded


@dataclass(frozen=True)
class Blocker:
    kind: Waits
    words: str
    wait_list: WaitList | None = None  # where it waits, unless time or its queue decides
    behind: Run | None = None  # the run in the way
    until: float | None = None  # when it ends by itself
    lock: str | None = None  # the name of the one that it needs
    is_for_good: bool = False  # the run can never start
    clean_up_queue: str | None = None  # the queue in which its clean-up lacks a slot


class Completion(Enum):
    UNFINISHED = auto()
    SUCCEEDED = auto()
    FAILED = auto()


class View(Protocol):
    now: float
    holds: Holds

    @property
    def queue_definitions(self) -> Mapping[str, QueueDefinition]: ...

    def job(self, name: str) -> Definition | None: ...

    def handed_over(self, job: str) -> Sequence[Run]:
        """Its runs that are queued or running, the oldest first."""

    def retrying(self, job: str) -> Sequence[Run]:
        """Its runs that wait for a further attempt."""

    def first_waiting(self, run: Run) -> Sequence[Run]:
        """Of the runs of its job that wait for their turn or have it, at least the first for each kind of wait."""

    def is_cut_off_around(self, run: Run) -> bool:
        """Whether the chains around a clean-up are still stopping other steps."""

    def is_cleaning_up(self, run: Run) -> bool:
        """Whether it is a clean-up, or a step of a chain that is one."""

    def lack_of(self, run: Run, job: str) -> Lack | None:
        """Why a job is not up to date for a run that comes after it."""

    def rewrites_before(self, run: Run) -> int:
        """During how many runs in a row its file has changed."""

    def latest_try(self, work: str) -> Run | None:
        """For a run that is named by its id: its latest retry, or else itself. None for a batch."""

    def progress(self, work: str) -> Completion:
        """Of a run that is named by its id, or of a batch."""

    def holder(self, lock: str) -> Run | None:
        """The run that has the lock, or for which it is kept."""

    def keeper(self, queue: str) -> Run | None:
        """A chain for whose clean-up a slot of the queue is kept."""

    def may_use_kept_slot(self, run: Run) -> bool:
        """Whether it is part of a chain for which a slot is kept, or of a job that such a chain waits for."""

    def in_slots(self, queue: str) -> Sequence[Run]:
        """The commands that have been handed over."""

    def start_before(self, queue: str, later: int) -> float | None:
        """The time of the start after which there have been this many more. One that is to come counts as now."""


def blocker(run: Run, view: View) -> Blocker | None:
    """For a run that has not started. None means that it needs nothing but a slot."""
    for check in (*_BEFORE_LOCKS, _rewritten_file, _lock, _slot_for_clean_up, _kept_slot, _rate):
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


def window_opens_at(run: Run, time: float) -> float:
    """The first moment from this time on at which its window lets it start."""
    stretch = _stretch(run, time)
    return max(time, stretch.opens_at) if stretch else time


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
    if hold and run.earliest_start <= hold.since and not run.definition.cleans_up:
        return Blocker(Waits.RESTORE, "the database was restored, and it may have run already", for_end_of_hold(hold))
    return None


def _job_pause(run: Run, view: View) -> Blocker | None:
    hold = view.holds.job_pause(run.job, view.now)
    if hold and not run.is_forced and run.precedence != Precedence.UNDER_WAY:
        return Blocker(Waits.PAUSE, "the job is paused", for_end_of_hold(hold), until=hold.until)
    return None


def _queue_pause(run: Run, view: View) -> Blocker | None:
    """A chain that is under way may finish."""
    hold = view.holds.queue_pause(run.queue, view.now)
    if hold and run.precedence != Precedence.UNDER_WAY and not (run.is_part and run.is_forced):
        return Blocker(Waits.PAUSE, f"the queue {run.queue} is paused", for_end_of_hold(hold), until=hold.until)
    return None


def _after_jobs(run: Run, view: View) -> Blocker | None:
    for job in run.definition.after if waits_for_jobs(run) else ():
        if lack := view.lack_of(run, job):
            wait_list = WaitList(news_of(lack.job), str(run.job))
            if lack.due_time is not None:
                wait_list = for_due_time(lack.job, lack.due_time)
            return Blocker(Waits.AFTER, f"it waits for {lack.job}, {lack.words}", wait_list, lack.unfinished)
    return None


def _rewritten_file(run: Run, view: View) -> Blocker | None:
    """A job that writes to its own file would otherwise run for ever."""
    is_from_watcher = run.origin == Origin.EVENT and run.file_stamp and run.attempt == 1
    if is_from_watcher and view.rewrites_before(run) >= MOST_REWRITES:
        words = f"its file changed during {MOST_REWRITES} runs in a row; if the job writes to it, mend that and retry"
        return Blocker(Waits.AFTER, words, is_for_good=True)
    return None


def _after_runs(run: Run, view: View) -> Blocker | None:
    """A run that was retried counts as its retry."""
    if not run.definition.after or run.origin != Origin.ONE_OFF or run.attempt > 1:
        return None
    failed = None
    for written in run.definition.after:
        other = view.latest_try(written)
        work = str(other.id) if other else written
        name = f"run {work}" if work.isdecimal() else f"the batch {work}"
        progress = view.progress(work)
        if progress == Completion.UNFINISHED:
            is_elsewhere = other is not None and other.host != run.host
            wait_list = WaitList(TICK, work) if is_elsewhere else for_end(work)
            return Blocker(Waits.AFTER, f"it waits for {name}", wait_list, other)
        if progress == Completion.FAILED:
            failed = failed or Blocker(Waits.AFTER, f"it comes after {name}, which did not succeed", is_for_good=True)
    return failed


def _overlap(run: Run, view: View) -> Blocker | None:
    if run.job is None or run.state != State.PENDING:
        return None
    earlier = _earlier_run(run, run.job, view)
    if earlier is None:
        return None
    words = f"an earlier run has not ended: run {earlier.id}"
    if pause := _job_pause(run, view):
        words = pause.words
    return Blocker(Waits.OVERLAP, words, for_turn(run), earlier)


def _earlier_run(run: Run, job: str, view: View) -> Run | None:
    """Unless they may overlap, a job's runs go one at a time, and only the first that waits contends for anything."""
    under_way = [other for other in view.handed_over(job) if other.id != run.id]
    if run.definition.overlap == Overlap.ALLOW:
        return _limit_of_overlap(run, under_way, view)
    under_way = under_way or [other for other in view.retrying(job) if other.id != run.id]
    if under_way:
        return under_way[0]
    if run.precedence == Precedence.UNDER_WAY:
        return None
    ahead = [other for other in view.first_waiting(run) if _is_ahead(other, run)]
    return min(ahead, key=_order_of_turns, default=None)


def order_in_lists(run: Run) -> tuple[float, ...]:
    """Of the first runs of the lists that wait for one thing, the lowest gets it."""
    return _order_for_locks(run) if run.waits == Waits.LOCK else _order_of_turns(run)


def _order_for_locks(run: Run) -> tuple[float, int]:
    """A run waits for a lock only once it has its job's turn. So a job with a pile of runs starves no other."""
    return run.ready_at, run.id


def _order_of_turns(run: Run) -> tuple[bool, bool, int]:
    """A job's runs go oldest first, but steps of chains that are under way before all, and back-fills last."""
    return run.precedence != Precedence.UNDER_WAY, run.origin == Origin.BACKFILL, run.id


def _is_ahead(other: Run, run: Run) -> bool:
    """A run that is blocked keeps its place only against those that the same would block."""
    if _order_of_turns(other) >= _order_of_turns(run):
        return False
    if other.waits == Waits.SLOT:
        return True
    if other.is_part and other.waits != Waits.OVERLAP:  # what blocks a step may be its own chain's
        return False
    return for_turn(other) == for_turn(run)


def _limit_of_overlap(run: Run, under_way: list[Run], view: View) -> Run | None:
    most = math.inf
    if not run.needs_slot:  # a chain takes no slot, so it needs a limit of its own
        most = sizes.CHAINS_OF_A_JOB + sum(queue.slots for queue in view.queue_definitions.values())
    elif run.origin == Origin.SCHEDULE:  # more could not run anyway, and a pile of them would go before all other work
        under_way = [other for other in under_way if other.origin == Origin.SCHEDULE]
        most = _queue(view, run.queue).slots
    return under_way[0] if len(under_way) >= most else None


def _queue(view: View, name: str) -> QueueDefinition:
    return view.queue_definitions.get(name) or QueueDefinition()


def _stretch(run: Run, now: float) -> windows.Opening | None:
    if not run.definition.window or run.is_unconditional or run.precedence == Precedence.UNDER_WAY:
        return None
    return windows.next_stretch(run.definition.window, zone(run.definition.tz), now)


def _window(run: Run, view: View) -> Blocker | None:
    stretch = _stretch(run, view.now)
    if stretch is None or stretch.opens_at <= view.now:
        return None
    words = f"its window opens in {span(stretch.opens_at - view.now)}, at {stamp(stretch.opens_at)}"
    return Blocker(Waits.WINDOW, words, until=stretch.opens_at)


_BEFORE_LOCKS = (_delay, _cut_off, _restore, _after_jobs, _after_runs, _overlap, _job_pause, _window, _queue_pause)


def _lock(run: Run, view: View) -> Blocker | None:
    for lock in locks_of(run, view):
        holder = view.holder(lock)
        if holder and not may_take_from(holder, run, view):
            name = lock.split()[1]
            words = f"needs the lock {name}, behind run {holder.id} ({holder.title})"
            return Blocker(Waits.LOCK, words, for_lock(lock, run, view), holder, lock=name)
    return None


def for_lock(lock: str, run: Run, view: View) -> WaitList:
    """Each queue has a list of its own, since its rate may keep all of them from using the lock."""
    return WaitList(lock, f"queue {run.queue}") if _counts_for_rate(run, view) else WaitList(lock)


def may_take_from(holder: Run, run: Run, view: View) -> bool:
    """A lock that is only kept for a run goes to one that has waited longer, or to any if that run cannot use it."""
    if holder.id == run.id:
        return True
    if holder.state in ACTIVE or holder.attempt > 1:
        return False
    return _order_for_locks(run) < _order_for_locks(holder) or not could_use_lock(holder, view)


def could_use_lock(run: Run, view: View) -> bool:
    """It needs nothing but locks and a slot."""
    return not any(check(run, view) for check in (*_BEFORE_LOCKS, _rate))


def _in_ordinary_slots(queue: str, run: Run, view: View) -> list[Run]:
    return [other for other in view.in_slots(queue) if other.id != run.id and not view.may_use_kept_slot(other)]


def _slot_for_clean_up(run: Run, view: View) -> Blocker | None:
    """A step does not start while other work has every slot of its clean-up's queue."""
    for queue in run.definition.clean_up_queues.values():
        if run.state != State.PENDING or (run.needs_slot and queue == run.queue):
            continue
        others = _in_ordinary_slots(queue, run, view)
        if len(others) >= _queue(view, queue).slots:
            words = f"needs a slot in {queue} for its clean-up, behind run {others[0].id} ({others[0].title})"
            return Blocker(Waits.SLOT, words, behind=others[0], clean_up_queue=queue)
    return None


def _kept_slot(run: Run, view: View) -> Blocker | None:
    keeper = view.keeper(run.queue)
    if keeper is None or not run.needs_slot or view.may_use_kept_slot(run) or view.is_cleaning_up(run):
        return None
    if len(_in_ordinary_slots(run.queue, run, view)) + 1 < _queue(view, run.queue).slots:
        return None
    words = f"needs a slot in {run.queue}, where one is kept for the clean-up of run {keeper.id} ({keeper.title})"
    return Blocker(Waits.KEPT_SLOT, words, behind=keeper)


def _counts_for_rate(run: Run, view: View) -> bool:
    return run.needs_slot and not view.is_cleaning_up(run)


def _rate(run: Run, view: View) -> Blocker | None:
    rates = _queue(view, run.queue).rate
    if not rates or run.state != State.PENDING or not _counts_for_rate(run, view):
        return None
    latest = [(view.start_before(run.queue, rate.starts - 1), rate) for rate in rates]
    until, rate = max((start + rate.seconds + RATE_MARGIN if start else 0, rate) for start, rate in latest)
    if until <= view.now:
        return None
    words = f"the queue {run.queue} is at its rate of {rate.written} for {span(until - view.now)} more"
    return Blocker(Waits.RATE, words, until=until)
