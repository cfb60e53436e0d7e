"""Simulates the queues forward in time, to estimate when each run will start.

It asks `blocker` why a run must wait, as the scheduler does. It knows no kept slots, and none of the finer tie-breaks.
"""

import heapq
import math
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from itertools import count
from typing import NamedTuple

from tsbridge import sizes
from tsbridge.db.alert_models import ONE_OFFS
from tsbridge.db.models import Run
from tsbridge.forecasting.played_view import PlayedView
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler.admission import blockers, order, wait_lists
from tsbridge.scheduler.admission.blockers import Blocker
from tsbridge.scheduler.admission.view import StoredView
from tsbridge.scheduler.triggers import overlap
from tsbridge.states import DELAYS, OF_A_QUEUE, Origin, Precedence, State, Waits

NOTICEABLE_WAIT = 1.0
WAITS_IN_WORDS = {Waits.WINDOW: "its window", Waits.RATE: "the queue's rate"}


class Fate(StrEnum):
    RUNS = "runs"
    PAUSED = "paused"
    WAITING = "waiting"  # for work that has no due time, such as a file
    SKIPPED = "skipped"
    MISSED = "missed"


@dataclass(frozen=True)
class Task:
    """What needs a slot: a run's command, a step, or the like commands of a batch or a list."""

    queue: str
    duration: float
    name: str = ""
    after: frozenset[str] = frozenset()  # the tasks of its run that must end first
    delay: float = 0
    times: int = 1
    parallel: int | None = None  # for the items of a list: the most that run at once
    is_running: bool = False  # it has its slot, and `duration` is what it has left


@dataclass(slots=True, eq=False)
class Work:
    """A run that has not ended, or a due time that is still to come. Playing it changes its row, which is not saved."""

    name: str
    run: Run
    tasks: tuple[Task, ...]
    is_new: bool = False  # it is made at its due time, when its overlap policy may skip it

    fate: Fate = Fate.PAUSED  # if nothing else becomes of it
    starts_at: float | None = None
    ends_at: float | None = None
    waits_for: str | None = None  # the longest run in its way
    lock: str | None = None  # if that is what it needs of that run
    unended: dict[str, int] = field(default_factory=dict)  # by task: how many of its commands have not ended
    is_over: bool = False


@dataclass(slots=True, eq=False)
class _Waiting:
    """A work's own run, or one that stands for a step."""

    work: Work
    run: Run
    task: Task | None  # a chain needs no slot
    unstarted: int = 1
    running: int = 0


class _Use(NamedTuple):
    """Of a slot."""

    ends_at: float
    length: float
    name: str


@dataclass(frozen=True)
class Surroundings:
    """What is stored, and does not change as the work is played."""

    view: StoredView
    starts: Mapping[str, list[float]] = field(default_factory=dict)  # the latest in each queue with a rate, in order
    followers: Callable[[Run, float], list[Work]] = lambda run, now: []  # what a success at that time makes


def name_of(job: str | None, batch: str | None) -> str:
    if job:
        return job
    return f"batch {batch}" if batch else ONE_OFFS


def play(work: Iterable[Work], host: Surroundings, now: float) -> None:
    """Fill in what becomes of each piece of work."""
    _Playback(host, now).play(work)


def _place(waiting: _Waiting) -> order.Place:
    return order.place_of(waiting.run)


def _place_in_list(waiting: _Waiting) -> tuple[float, ...]:
    return blockers.order_in_lists(waiting.run)


class _Playback:
    def __init__(self, host: Surroundings, now: float) -> None:
        self._host = host
        self._view = PlayedView(host.view, host.starts, now)
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = count(1 << 62)
        self._arrivals: list[float] = []
        self._lines: dict[str | None, list[_Waiting]] = defaultdict(list)  # by queue, and under None the chains
        self._blocked: dict[str, dict[str, list[_Waiting]]] = defaultdict(lambda: defaultdict(list))  # by wait list
        self._changed: dict[str, None] = {}  # the things whose lists need a look
        self._due: dict[str | None, list[Work]] = defaultdict(list)  # by job: the due times that have not begun
        self._longest: dict[str, list[_Use]] = defaultdict(list)  # by queue: the finished uses, the longest first
        self._looks: set[float] = set()

    @property
    def _now(self) -> float:
        return self._view.now

    def play(self, all_work: Iterable[Work]) -> None:
        for work in sorted(all_work, key=lambda work: (work.is_new, work.run.state != State.RUNNING)):
            self._arrivals.append(work.run.ready_at)
            self._plan(work.run.due_at if work.is_new else self._now, self._arrive, work)
        self._arrivals.sort()
        while self._events:
            self._view.now = max(self._now, self._events[0][0])
            while self._events and self._events[0][0] <= self._now:
                heapq.heappop(self._events)[2]()
            while self._unblock() or any(self._serve(queue) for queue in list(self._lines)):
                continue

    def _plan(self, time: float, action: Callable[..., object], *arguments: object) -> None:
        event: Callable[[], object] = partial(action, *arguments)
        heapq.heappush(self._events, (time, next(self._numbers), event))

    def _arrive(self, work: Work) -> None:
        run = work.run
        due = self._due[run.job]
        if work.is_new:
            run.id = next(self._numbers)
            for other in [each for each in due if each.run.waits == Waits.AFTER] if run.definition.after else ():
                self._miss(other)
            if overlap.why_skipped(run, self._view.unfinished(run.job)):
                work.fate = Fate.SKIPPED
                work.waits_for = work.name
                return
        work.unended = {task.name: task.times for task in work.tasks}
        self._view.add(run)
        if run.state == State.RUNNING:
            self._begin(work)
            return
        if run.expires_at is not None:
            self._plan(run.expires_at, self._miss, work)
        if run.origin == Origin.SCHEDULE:
            due.append(work)
            if len(due) > sizes.WAITING_DUE_TIMES:
                self._miss(due[0])
        task = work.tasks[0] if run.needs_slot else None
        self._admit(_Waiting(work, run, task, task.times if task else 1))

    def _miss(self, work: Work) -> None:
        """Whether a file will come in time is not known, so a run that waits for one is not called missed."""
        if work.starts_at is None and not work.is_over:
            if work.waits_for is None and (in_slots := self._view.in_slots(work.run.queue)):
                work.waits_for = name_of(in_slots[0].owner, in_slots[0].batch)
            is_unknown = work.fate == Fate.WAITING and work.run.waits == Waits.AFTER
            work.fate = Fate.WAITING if is_unknown else Fate.MISSED
            self._end(work)

    def _admit(self, waiting: _Waiting) -> None:
        """Put it in its line, or else aside until what it waits for has changed."""
        if waiting.work.is_over:
            return
        found = blockers.blocker(waiting.run, self._view)
        if found and found.kind not in OF_A_QUEUE:
            self._block(waiting, found)
            return
        if waiting.run.waits in (*DELAYS, Waits.OVERLAP):
            waiting.run.ready_at = self._now
        if waiting.run.waits == Waits.OVERLAP:
            waiting.run.precedence = order.after_waiting(waiting.run)
        if waiting.run.waits == Waits.LOCK:
            self._view.take_locks(waiting.run)
        waiting.run.waits = Waits.SLOT
        insort(self._lines[waiting.task.queue if waiting.task else None], waiting, key=_place)

    def _block(self, waiting: _Waiting, found: Blocker) -> None:
        waiting.run.waits = found.kind
        self._note_obstacle(waiting.work, found)
        if found.is_for_good:
            self._miss(waiting.work)
        elif found.until is not None:
            self._plan(found.until, self._admit, waiting)
        elif found.wait_list:
            insort(self._blocked[found.wait_list.thing][found.wait_list.group], waiting, key=_place_in_list)

    def _note_obstacle(self, work: Work, found: Blocker) -> None:
        if work.starts_at is not None:
            return
        if found.behind:
            work.waits_for = found.behind.title
            work.lock = found.lock
        elif found.kind == Waits.AFTER:
            work.waits_for = ", ".join(work.run.definition.after)
        elif found.kind in WAITS_IN_WORDS:
            work.waits_for = WAITS_IN_WORDS[found.kind]
        is_unknown = found.kind == Waits.AFTER and not self._view.is_waiting_for_schedule(work.run)
        work.fate = Fate.WAITING if is_unknown else Fate.PAUSED

    def _unblock(self) -> bool:
        """Look at the first run of each list whose thing has changed. Say whether there was any such thing."""
        changed, self._changed = self._changed, {}
        for thing in changed:
            lists = sorted(filter(None, self._blocked[thing].values()), key=lambda each: _place_in_list(each[0]))
            for blocked in lists:
                while blocked and not self._still_waits_for(thing, blocked[0]):
                    self._admit(blocked.pop(0))
        return bool(changed)

    def _still_waits_for(self, thing: str, waiting: _Waiting) -> bool:
        found = None if waiting.work.is_over else blockers.blocker(waiting.run, self._view)
        return bool(found and found.wait_list and found.wait_list.thing == thing and found.until is None)

    def _serve(self, queue: str | None) -> bool:
        """Start the first of its line that may start, and say whether anything has changed."""
        line = self._lines[queue]
        if not line or (queue and len(self._view.in_slots(queue)) >= self._view.queue(queue).slots):
            return False
        for place, waiting in enumerate(line):
            task = waiting.task
            if task and waiting.running == task.parallel:
                continue
            found = None if waiting.work.is_over else blockers.blocker(waiting.run, self._view)
            if found and found.kind in OF_A_QUEUE:
                self._note_obstacle(waiting.work, found)
                self._look_again(found.until)
                return False
            if found:
                self._block(waiting, found)
            elif task and not waiting.work.is_over:
                self._start(waiting, task)
                if waiting.unstarted:
                    return True
            elif not waiting.work.is_over:
                self._begin(waiting.work)
            del line[place]
            return True
        return False

    def _look_again(self, time: float | None) -> None:
        if time and time not in self._looks:
            self._looks.add(time)
            self._plan(time, self._looks.remove, time)

    def _begin(self, work: Work) -> None:
        """For a chain, or a run that is running already."""
        if work.run.started_at is not None:
            self._note_start(work, work.run.started_at)
        self._view.begin(work.run)
        for task in work.tasks:
            if task.is_running:
                self._use_slot(_Waiting(work, work.run, task), task, 1)
            elif task.after.isdisjoint(work.unended):
                self._make_step(work, task)

    def _make_step(self, work: Work, task: Task) -> None:
        chain = work.run
        step = Run(id=next(self._numbers), origin=Origin.STEP, state=State.PENDING, parent=chain.id, step=task.name)
        step.definition = Definition(window=() if chain.is_forced else chain.definition.window, tz=chain.definition.tz)
        step.chain_job = chain.job
        step.due_at = chain.due_at
        step.queue = task.queue
        step.priority = chain.priority
        step.precedence = chain.precedence
        if work.starts_at is not None:
            step.precedence = Precedence.ORDINARY.value if task.parallel else Precedence.UNDER_WAY.value
        step.waits = Waits.TIME
        step.not_before = self._now + task.delay
        self._admit(_Waiting(work, step, task, task.times))

    def _start(self, waiting: _Waiting, task: Task) -> None:
        work = waiting.work
        if work.starts_at is None:
            self._note_who_was_in_the_way(work, task.queue, since=waiting.run.ready_at)
            self._note_start(work, self._now)
        if waiting.run is work.run and waiting.unstarted == 1:
            self._view.begin(work.run)
        times = self._in_a_row(waiting, task)
        waiting.unstarted -= times
        self._view.note_start(task.queue)
        self._use_slot(waiting, task, times)

    def _note_start(self, work: Work, time: float) -> None:
        work.fate = Fate.RUNS
        work.starts_at = time
        self._stop_waiting(work)

    def _stop_waiting(self, work: Work) -> None:
        with suppress(ValueError):
            self._due[work.run.job].remove(work)

    def _note_who_was_in_the_way(self, work: Work, queue: str, since: float) -> None:
        longest = self._longest[queue]
        place = bisect_right(longest, since, key=lambda use: use.ends_at)
        is_held_up_otherwise = work.lock or (work.waits_for and not (longest and longest[-1].ends_at == self._now))
        if self._now - since >= NOTICEABLE_WAIT and place < len(longest) and not is_held_up_otherwise:
            work.waits_for = longest[place].name

    def _in_a_row(self, waiting: _Waiting, task: Task) -> int:
        """A batch keeps a slot until other work arrives, so that its size does not decide the cost of playing it."""
        queue = self._view.queue(task.queue)
        if waiting.unstarted == 1 or queue.rate:
            return 1
        share = math.ceil(waiting.unstarted / (2 * queue.slots))
        later = bisect_right(self._arrivals, self._now)
        free_until = self._arrivals[later] if later < len(self._arrivals) else math.inf
        free_for = min(free_until, blockers.open_until(waiting.run, self._now) or math.inf) - self._now
        if share * task.duration <= free_for:
            return share
        return max(1, math.ceil(free_for / task.duration))

    def _use_slot(self, waiting: _Waiting, task: Task, times: int) -> None:
        waiting.running += 1
        self._view.in_slots(task.queue).append(waiting.run)
        self._plan(self._now + task.duration * times, self._free_slot, waiting, task, times)

    def _free_slot(self, waiting: _Waiting, ended: Task, times: int) -> None:
        work = waiting.work
        waiting.running -= 1
        self._view.in_slots(ended.queue).remove(waiting.run)
        use = _Use(self._now, ended.duration * times, work.name)
        longest = self._longest[ended.queue]
        while longest and longest[-1].length <= use.length:
            longest.pop()
        longest.append(use)

        work.unended[ended.name] -= times
        if work.unended[ended.name]:
            return
        del work.unended[ended.name]
        if not work.unended:
            work.ends_at = self._now
            self._end(work)
        for task in work.tasks:
            if ended.name in task.after and task.after.isdisjoint(work.unended):
                self._make_step(work, task)

    def _end(self, work: Work) -> None:
        run = work.run
        work.is_over = True
        self._stop_waiting(work)
        locks = self._view.end(run, State.SUCCEEDED if work.fate == Fate.RUNS else State.MISSED)
        for follower in self._host.followers(run, self._now) if work.fate == Fate.RUNS else ():
            self._arrive(follower)
        job = run.job or ""
        things = [*locks, wait_lists.turn_of(job), wait_lists.news_of(job)]
        self._changed |= dict.fromkeys(thing for thing in things if thing in self._blocked)
        own_lists = [wait_lists.for_due_time(job, run.due_at), *map(wait_lists.for_end, (str(run.id), run.batch or ""))]
        for thing, group in own_lists:
            for waiting in self._blocked[thing].pop(group, ()):
                self._admit(waiting)
