"""Plays the queues' slots forward. It is pure: `forecast` reads its input from the database."""

import heapq
import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count

from tsbridge.jobs.definitions import Overlap
from tsbridge.states import Precedence

NOTICEABLE_WAIT = 1.0


class Fate(StrEnum):
    RUNS = "runs"
    PAUSED = "paused"
    SKIPPED = "skipped"
    MISSED = "missed"


@dataclass(frozen=True)
class Slots:
    count: int
    opens_at: float = 0  # the end of the queue's pause, which may be infinite


@dataclass(frozen=True)
class Task:
    """What needs a slot: a run's command, a step, or the like commands of a batch."""

    queue: str
    duration: float
    name: str = ""
    after: frozenset[str] = frozenset()  # the tasks of its run that must end first
    delay: float = 0
    times: int = 1
    is_running: bool = False  # it has its slot, and `duration` is what it has left


@dataclass(slots=True)
class Work:
    """A run that has not ended, or a due time that is still to come."""

    name: str
    ready_at: float
    tasks: tuple[Task, ...]
    job: str | None = None
    priority: int = 0
    precedence: int = Precedence.SCHEDULED
    overlap: Overlap = Overlap.ALLOW
    expires_at: float = math.inf
    is_accepted: bool = False  # it is a run already, so its overlap policy no longer skips it
    has_begun: bool = False


@dataclass(slots=True)
class Played:
    """What becomes of a piece of work. One whose queue stays paused never starts."""

    fate: Fate = Fate.PAUSED
    starts_at: float | None = None
    ends_at: float | None = None
    waits_for: str | None = None  # the longest run in its way


def play(work: Iterable[Work], queues: Mapping[str, Slots], now: float) -> list[Played]:
    """Return a result for each piece of work, in the order given."""
    runs = [_Run(each) for each in work]
    _Playback(runs, queues, now).play()
    return [run.played for run in runs]


@dataclass(slots=True, eq=False)
class _Run:
    work: Work
    played: Played = field(default_factory=Played)
    unended: dict[str, int] = field(default_factory=dict)  # by task: how many of its commands have not ended


@dataclass(slots=True)
class _Waiting:
    run: _Run
    task: Task
    since: float
    unstarted: int


@dataclass(slots=True)
class _Stint:
    """A slot's use by one task, for `times` commands in a row."""

    run: _Run
    task: Task
    times: int
    length: float
    ends_at: float


@dataclass
class _Queue:
    slots: Slots
    busy: int = 0
    line: list[tuple[int, int, float, int, _Waiting]] = field(default_factory=list)
    # The stints that have ended and that no longer one has followed, so the first after any time is the longest.
    longest: list[_Stint] = field(default_factory=list)


class _Playback:
    def __init__(self, runs: list[_Run], queues: Mapping[str, Slots], now: float) -> None:
        self.now = now
        self.arrivals = deque(sorted(runs, key=lambda run: (not run.work.has_begun, run.work.ready_at)))
        self.queues: dict[str, _Queue] = defaultdict(lambda: _Queue(Slots(1)))
        self.queues.update({name: _Queue(slots) for name, slots in queues.items()})
        self.turns: dict[str, deque[_Run]] = defaultdict(deque)  # by job: the run whose turn it is, and those behind
        self.events: list[tuple[float, int, _Stint | _Waiting | None]] = []
        self.order = count()
        for slots in queues.values():
            if slots.opens_at > now and math.isfinite(slots.opens_at):
                self._plan(slots.opens_at, None)

    def play(self) -> None:
        while self.arrivals or self.events:
            next_event = self.events[0][0] if self.events else math.inf
            self.now = max(self.now, min(next_event, self._next_arrival()))
            while self.events and self.events[0][0] <= self.now:
                self._happen(heapq.heappop(self.events)[2])
            while self._next_arrival() <= self.now:
                self._arrive(self.arrivals.popleft())
            for queue in list(self.queues.values()):
                self._fill(queue)

    def _next_arrival(self) -> float:
        return self.arrivals[0].work.ready_at if self.arrivals else math.inf

    def _plan(self, time: float, event: _Stint | _Waiting | None) -> None:
        heapq.heappush(self.events, (time, next(self.order), event))

    def _happen(self, event: _Stint | _Waiting | None) -> None:
        if isinstance(event, _Stint):
            self._end_stint(event)
        elif isinstance(event, _Waiting):
            self._join_line(event)

    def _arrive(self, run: _Run) -> None:
        work = run.work
        if work.job is None or work.overlap == Overlap.ALLOW:
            self._begin(run)
            return
        turns = self.turns[work.job]
        if _gives_way(work, turns):
            run.played = Played(Fate.SKIPPED, waits_for=work.name)
            return
        turns.append(run)
        if len(turns) == 1 or work.has_begun:
            self._begin(run)
        else:
            run.played.waits_for = work.name

    def _begin(self, run: _Run) -> None:
        run.unended = {task.name: task.times for task in run.work.tasks}
        if run.work.has_begun:
            run.played = Played(Fate.RUNS, starts_at=run.work.ready_at)
        for task in run.work.tasks:
            if task.is_running:
                self._start_stint(run, task, 1)
            elif task.after.isdisjoint(run.unended):
                self._release(run, task)

    def _release(self, run: _Run, task: Task) -> None:
        waiting = _Waiting(run, task, self.now + task.delay, task.times)
        if task.delay:
            self._plan(waiting.since, waiting)
        else:
            self._join_line(waiting)

    def _join_line(self, waiting: _Waiting) -> None:
        work = waiting.run.work
        precedence = work.precedence
        if waiting.run.played.starts_at is not None:
            precedence = Precedence.UNDER_WAY
        elif waiting.run.played.waits_for:
            precedence = min(precedence, Precedence.ORDINARY)
        place = (-work.priority, -precedence, waiting.since, next(self.order), waiting)
        heapq.heappush(self.queues[waiting.task.queue].line, place)

    def _fill(self, queue: _Queue) -> None:
        while queue.line and queue.busy < queue.slots.count:
            _, rank, _, _, waiting = queue.line[0]
            if self.now < queue.slots.opens_at and -rank != Precedence.UNDER_WAY:
                return
            run = waiting.run
            if run.played.starts_at is None and not self._first_start(queue, waiting):
                heapq.heappop(queue.line)
                self._pass_turn(run)
                continue
            times = self._in_a_row(queue, waiting)
            waiting.unstarted -= times
            if not waiting.unstarted:
                heapq.heappop(queue.line)
            self._start_stint(run, waiting.task, times)

    def _first_start(self, queue: _Queue, waiting: _Waiting) -> bool:
        """Note the start of a run, and whom it waited for. Return False if its deadline has passed."""
        played = waiting.run.played
        if self.now - waiting.since >= NOTICEABLE_WAIT:
            place = bisect_right(queue.longest, waiting.since, key=lambda stint: stint.ends_at)
            if place < len(queue.longest):
                played.waits_for = queue.longest[place].run.work.name
        if self.now > waiting.run.work.expires_at:
            played.fate = Fate.MISSED
            return False
        played.fate = Fate.RUNS
        played.starts_at = self.now
        return True

    def _in_a_row(self, queue: _Queue, waiting: _Waiting) -> int:
        """A batch keeps a slot until other work arrives, so that its size does not decide the cost of playing it."""
        if waiting.unstarted == 1:
            return 1
        share = math.ceil(waiting.unstarted / (2 * queue.slots.count))
        free_for = self._next_arrival() - self.now
        if share * waiting.task.duration <= free_for:
            return share
        return max(1, math.ceil(free_for / waiting.task.duration))

    def _start_stint(self, run: _Run, task: Task, times: int) -> None:
        self.queues[task.queue].busy += 1
        length = task.duration * times
        self._plan(self.now + length, _Stint(run, task, times, length, self.now + length))

    def _end_stint(self, stint: _Stint) -> None:
        run = stint.run
        queue = self.queues[stint.task.queue]
        queue.busy -= 1
        while queue.longest and queue.longest[-1].length <= stint.length:
            queue.longest.pop()
        queue.longest.append(stint)

        run.unended[stint.task.name] -= stint.times
        if run.unended[stint.task.name]:
            return
        del run.unended[stint.task.name]
        if not run.unended:
            run.played.ends_at = self.now
            self._pass_turn(run)
            return
        for task in run.work.tasks:
            if stint.task.name in task.after and task.after.isdisjoint(run.unended):
                self._release(run, task)

    def _pass_turn(self, run: _Run) -> None:
        turns = self.turns.get(run.work.job or "")
        if not turns or run not in turns:
            return
        turns.remove(run)
        if turns and not turns[0].work.has_begun:
            self._begin(turns[0])


def _gives_way(work: Work, earlier: deque[_Run]) -> bool:
    if work.is_accepted or not earlier:
        return False
    if work.overlap == Overlap.MERGE:
        return earlier[-1].played.starts_at is None
    return work.overlap == Overlap.SKIP
