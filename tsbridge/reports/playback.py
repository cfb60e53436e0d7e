"""Plays the queues forward, by the scheduler's own rules. It is pure: `forecast` reads its input from the database."""

import heapq
import math
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache, partial
from itertools import count, islice

from tsbridge import sizes
from tsbridge.db.freshness import Lack
from tsbridge.db.models import Run
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.scheduler import blockers, order, overlap, wait_lists
from tsbridge.scheduler.blockers import Blocker, Progress
from tsbridge.scheduler.view import StoredView
from tsbridge.states import DELAYS, OF_A_QUEUE, Origin, Precedence, State, Waits

NOTICEABLE_WAIT = 1.0
LOOKAHEAD = 32


class Fate(StrEnum):
    RUNS = "runs"
    PAUSED = "paused"
    SKIPPED = "skipped"
    MISSED = "missed"


@dataclass(frozen=True)
class Task:
    """What needs a slot: a run's command, a step, or the like commands of a batch."""

    queue: str
    duration: float
    name: str = ""
    after: frozenset[str] = frozenset()  # the tasks of its run that must end first
    delay: float = 0
    times: int = 1
    cleans_up: str | None = None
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
    unended: dict[str, int] = field(default_factory=dict)  # by task: how many of its commands have not ended
    is_over: bool = False


@dataclass(slots=True, eq=False)
class _Waiting:
    """A work's own run, or one that stands for a step."""

    work: Work
    run: Run
    task: Task | None  # a chain needs no slot
    unstarted: int = 1


@dataclass(frozen=True, slots=True)
class _Use:
    """Of a slot, by one task, for `times` commands in a row."""

    waiting: _Waiting
    task: Task
    times: int
    ends_at: float

    @property
    def length(self) -> float:
        return self.task.duration * self.times


@dataclass(frozen=True)
class Surroundings:
    """What is stored, and does not change as the work is played."""

    view: StoredView
    starts: Mapping[str, list[float]] = field(default_factory=dict)  # the latest in each queue with a rate, in order
    followers: Callable[[Run, float], list[Work]] = lambda run, now: []  # what a success at that time makes


def play(work: Iterable[Work], host: Surroundings, now: float) -> None:
    """Fill in what becomes of each piece of work."""
    _Playback(host, now).play(work)


def _keys_of_step(work: Work, task: Task) -> Definition:
    """Those that `blocker` looks at."""
    chain = work.run.definition
    queues = {each.name: each.queue for each in work.tasks if each.cleans_up == task.name and each.name in work.unended}
    window = () if work.run.is_forced else chain.window
    return Definition(cleans_up=task.cleans_up, clean_up_queues=queues, window=window, tz=chain.tz)


def _place(waiting: _Waiting) -> order.Place:
    return order.place_of(waiting.run)


class _Playback:
    """It is the `View` that `blocker` is asked with."""

    def __init__(self, host: Surroundings, now: float) -> None:
        self.now = now
        self.holds = host.view.holds
        self.queue_definitions = host.view.queue_definitions
        self._host = host
        self._job = cache(host.view.job)
        self._need_of = cache(host.view.need_of)
        self._stored_lack = cache(host.view.lack_of)
        self._latest_try = cache(host.view.latest_try)
        self._played: dict[str | None, list[Run]] = defaultdict(list)  # by job
        self._one_offs: dict[str, list[Work]] = defaultdict(list)  # by id, and by batch
        self._starts = defaultdict(list, host.starts)
        self._locks: dict[str, Run] = {}
        self._keepers: dict[Run, dict[str, str]] = {}  # by chain: the queue of each clean-up that it owes
        self._in_slots: dict[str, list[Run]] = defaultdict(list)
        self._looks: set[float] = set()
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = count(1 << 62)
        self._arrivals: list[float] = []
        self._unseen: list[_Waiting] = []  # these have just become ready
        self._ready: dict[str, list[_Waiting]] = defaultdict(
            list, {name: [] for name in self.queue_definitions}
        )  # in order
        # By thing and group, oldest first.
        self._blocked: dict[str, dict[str, list[_Waiting]]] = defaultdict(lambda: defaultdict(list))
        self._unfinished: dict[str | None, list[Work]] = defaultdict(list)  # by job
        self._under_way: dict[str | None, list[Run]] = defaultdict(list)
        # By queue: the uses that no longer one has followed, so that the first after any time is the longest.
        self._longest: dict[str, list[_Use]] = defaultdict(list)

    def _queue(self, name: str) -> QueueDefinition:
        return self.queue_definitions.get(name) or QueueDefinition()

    def _has_slot(self, queue: str) -> bool:
        return len(self._in_slots[queue]) < self._queue(queue).slots

    def job(self, name: str) -> Definition | None:
        return self._job(name)

    def is_cleaning_up(self, run: Run) -> bool:
        return run.definition.cleans_up is not None

    def lack_of(self, run: Run, job: str) -> Lack | None:
        """What has been played decides, and else what is stored."""
        need = self._need_of(run, job)
        since = need.previous_due_time + 1 if need.due_time is None else need.due_time
        played = [other for other in self._played[job] if other.due_at >= since]
        if unfinished := [other for other in played if other.ended_at is None and other.due_at <= run.due_at]:
            return Lack(job, "", unfinished[0])
        if any(other.state == State.SUCCEEDED for other in played):
            return None
        return self._stored_lack(run, job)

    def rewrites_before(self, run: Run) -> int:
        return 0

    def latest_try(self, work: str) -> Run | None:
        return self._latest_try(work)

    def progress(self, work: str) -> Progress:
        played = self._one_offs[work]
        if not played:
            return self._host.view.progress(work)
        if not all(each.is_over for each in played):
            return Progress.UNFINISHED
        return Progress.SUCCEEDED if all(each.fate == Fate.RUNS for each in played) else Progress.FAILED

    def holder(self, lock: str) -> Run | None:
        return self._locks.get(lock)

    def keeper(self, queue: str) -> Run | None:
        return next((chain for chain, owed in self._keepers.items() if queue in owed.values()), None)

    def may_use_kept_slot(self, run: Run) -> bool:
        return any(chain.id == run.parent for chain in self._keepers)

    def in_slots(self, queue: str) -> list[Run]:
        return self._in_slots[queue]

    def start_before(self, queue: str, later: int) -> float | None:
        starts = self._starts[queue]
        return starts[-1 - later] if later < len(starts) else None

    def handed_over(self, job: str) -> list[Run]:
        return [run for run in self._under_way[job] if run.waits != Waits.RETRY]

    def retrying(self, job: str) -> list[Run]:
        return [run for run in self._under_way[job] if run.waits == Waits.RETRY]

    def first_waiting(self, run: Run) -> list[Run]:
        in_turn = (Waits.SLOT, Waits.OVERLAP, Waits.PAUSE, Waits.WINDOW, Waits.LOCK)
        runs = (work.run for work in self._unfinished[run.job] if work.run.waits in in_turn)
        return list(islice(runs, 1))

    def is_cut_off_around(self, clean_up: Run) -> bool:
        return False

    def play(self, all_work: Iterable[Work]) -> None:
        for work in sorted(all_work, key=lambda work: (work.is_new, work.run.state == State.PENDING)):
            self._arrivals.append(work.run.ready_at)
            self._plan(work.run.due_at if work.is_new else self.now, self._arrive, work)
        self._arrivals.sort()
        while self._events:
            self.now = max(self.now, self._events[0][0])
            while self._events and self._events[0][0] <= self.now:
                heapq.heappop(self._events)[2]()
            while self._admit_all() or any(self._fill(queue) for queue in list(self._ready)):
                continue

    def _admit_all(self) -> bool:
        unseen, self._unseen = self._unseen, []
        for waiting in unseen:
            self._admit(waiting)
        return bool(unseen)

    def _plan(self, time: float, action: Callable[..., object], *arguments: object) -> None:
        event: Callable[[], object] = partial(action, *arguments)
        heapq.heappush(self._events, (time, next(self._numbers), event))

    def _arrive(self, work: Work) -> None:
        run = work.run
        earlier = self._unfinished[run.job]
        if work.is_new:
            run.id = next(self._numbers)
            for other in list(earlier) if run.definition.after else ():
                if (other.run.waits, other.run.origin) == (Waits.AFTER, Origin.SCHEDULE):
                    self._miss(other)
            if overlap.why_skipped(run, (other.run for other in earlier)):
                work.fate = Fate.SKIPPED
                work.waits_for = work.name
                return
        self._played[run.job].append(run)
        for name in () if work.is_new else filter(None, (str(run.id), run.batch)):
            self._one_offs[name].append(work)
        if run.job:
            insort(earlier, work, key=lambda each: (each.run.origin == Origin.BACKFILL, each.run.id))
        work.unended = {task.name: task.times for task in work.tasks}
        if run.state != State.PENDING or run.attempt > 1:
            self._take_locks(run)
        if run.state == State.RUNNING:
            self._note_start(work, run.started_at or self.now)
            self._begin(work)
            return
        if run.waits == Waits.RETRY or run.state == State.QUEUED:
            self._under_way[run.job].append(run)
        if run.expires_at is not None:
            self._plan(run.expires_at, self._miss, work)
        task = work.tasks[0] if run.has_command else None
        self._unseen.append(_Waiting(work, run, task, task.times if task else 1))
        if len(earlier) > sizes.WAITING_DUE_TIMES:
            self._drop_oldest_of_pile(earlier)

    def _drop_oldest_of_pile(self, of_job: list[Work]) -> None:
        pile = [work for work in of_job if work.run.origin == Origin.SCHEDULE and work.run.state != State.RUNNING]
        pending = [work for work in pile if work.run.state == State.PENDING]
        for work in pending[: max(0, len(pile) - sizes.WAITING_DUE_TIMES)]:
            self._miss(work)

    def _miss(self, work: Work) -> None:
        if work.starts_at is None and not work.is_over:
            work.fate = Fate.MISSED
            self._end(work)

    def _admit(self, waiting: _Waiting) -> None:
        if waiting.work.is_over:
            return
        if waiting.task and waiting.run.waits in (Waits.SLOT, None):
            insort(self._ready[waiting.task.queue], waiting, key=_place)
        elif (found := blockers.blocker(waiting.run, self)) and found.kind not in OF_A_QUEUE:
            self._block(waiting, found)
        elif waiting.task:
            self._end_wait(waiting)
        else:
            self._begin(waiting.work)

    def _block(self, waiting: _Waiting, found: Blocker) -> None:
        run = waiting.run
        run.waits = found.kind
        self._note_obstacle(waiting.work, found)
        if found.is_for_good:
            self._miss(waiting.work)
            return
        if found.until is not None:
            self._plan(found.until, self._end_wait, waiting)
        elif found.wait_list:
            blocked = self._blocked[found.wait_list.thing][found.wait_list.group]
            insort(blocked, waiting, key=lambda each: blockers.order_in_lists(each.run))
        earlier = found.behind if found.kind == Waits.OVERLAP else None
        if earlier and earlier.waits not in (None, Waits.RETRY) and run.precedence > earlier.precedence:
            earlier.precedence = run.precedence
            self._ready[run.queue].sort(key=_place)
        self._unblock_next([wait_lists.turn_of(run.job or ""), *self._locks_kept_for(run)])

    def _note_obstacle(self, work: Work, found: Blocker) -> None:
        if work.starts_at is not None:
            return
        if found.behind:
            work.waits_for = found.behind.title
        elif found.kind == Waits.AFTER:
            work.waits_for = ", ".join(work.run.definition.after)
        elif found.is_wanted:
            work.waits_for = "its window" if found.kind == Waits.WINDOW else "the queue's rate"

    def _stay_ready(self, waiting: _Waiting, found: Blocker) -> None:
        self._note_obstacle(waiting.work, found)
        if found.until and found.until not in self._looks:
            self._looks.add(found.until)
            self._plan(found.until, self._looks.remove, found.until)
        if found.clean_up_queue:
            self._keep_slots(waiting)
        if found.kind == Waits.RATE:
            self._unblock_next([lock for lock, holder in self._locks.items() if holder.state == State.PENDING])

    def _take_locks(self, run: Run) -> None:
        self._locks |= dict.fromkeys(blockers.locks_of(run, self), run)

    def _locks_kept_for(self, run: Run) -> list[str]:
        return [lock for lock, holder in self._locks.items() if holder is run]

    def _keep_slots(self, waiting: _Waiting) -> None:
        if owed := waiting.run.definition.clean_up_queues:
            self._keepers.setdefault(waiting.work.run, {}).update(owed)

    def _end_wait(self, waiting: _Waiting) -> None:
        run = waiting.run
        if run.waits in DELAYS:
            run.ready_at = self.now
        if run.waits == Waits.RETRY and not waiting.work.is_over:
            self._under_way[run.job].remove(run)
        run.waits = Waits.SLOT
        run.not_before = None
        self._unseen.append(waiting)

    def _unblock_next(self, things: list[str]) -> None:
        for thing in things:
            lists = self._blocked[thing].values()
            for blocked in lists:
                while blocked and blocked[0].work.is_over:
                    blocked.pop(0)
            for blocked in sorted(filter(None, lists), key=lambda each: blockers.order_in_lists(each[0].run)):
                self._unblock_first(thing, blocked)

    def _unblock_first(self, thing: str, blocked: list[_Waiting]) -> None:
        run = blocked[0].run
        if run.waits == Waits.LOCK and blockers.may_take_from(self._locks.get(thing, run), run, self):
            self._locks[thing] = run
        found = blockers.blocker(run, self)
        if found and found.wait_list and found.wait_list.thing == thing:
            return
        if run.waits == Waits.OVERLAP:
            self._give_turn(blocked.pop(0))
        else:
            self._end_wait(blocked.pop(0))

    def _give_turn(self, waiting: _Waiting) -> None:
        run = waiting.run
        ready = self._ready[run.queue]
        together = [other.run for other in ready if other.run.is_catching_up] if run.is_catching_up else []
        for each in (run, *together):
            each.precedence = order.after_waiting(run)
            each.ready_at = self.now
        ready.sort(key=_place)
        run.waits = Waits.SLOT
        self._unseen.append(waiting)

    def _begin(self, work: Work) -> None:
        self._take_turn(work.run, State.RUNNING)
        for name in work.run.definition.steps.keys() - work.unended.keys() if work.starts_at else ():
            self._keep_slots(_Waiting(work, self._step(work, Task(work.run.queue, 0, name), True), None))
        for task in work.tasks:
            if task.is_running:
                run = work.run if work.run.has_command else self._step(work, task, has_ended_one=True)
                self._use_slot(_Waiting(work, run, task), task, 1)
            elif task.after.isdisjoint(work.unended):
                self._make_step(work, task, has_ended_one=work.starts_at is not None)

    def _take_turn(self, run: Run, state: State) -> None:
        run.state = state
        run.waits = None
        self._take_locks(run)
        if run.job and run not in self._under_way[run.job]:
            self._under_way[run.job].append(run)

    def _make_step(self, work: Work, task: Task, has_ended_one: bool) -> None:
        self._unseen.append(_Waiting(work, self._step(work, task, has_ended_one), task))

    def _step(self, work: Work, task: Task, has_ended_one: bool) -> Run:
        chain = work.run
        step = Run(id=next(self._numbers), origin=Origin.STEP, state=State.PENDING, waits=Waits.SLOT, parent=chain.id)
        step.definition = _keys_of_step(work, task)
        step.chain_job = chain.job
        step.step = task.name
        step.due_at = chain.due_at
        step.queue = task.queue
        step.priority = chain.priority
        step.precedence = Precedence.UNDER_WAY.value if has_ended_one else chain.precedence
        step.ready_at = self.now
        if task.delay:
            step.waits = Waits.TIME
            step.not_before = self.now + task.delay
        return step

    def _fill(self, queue: str) -> bool:
        """As `dispatch` does: the free slots first, and then the spooler's line. Say whether to look again."""
        ready = self._ready[queue]
        only_steps = False
        for place, waiting in enumerate(ready):
            run = waiting.run
            if only_steps and run.parent is None:
                continue
            is_pending = run.state != State.QUEUED and not waiting.work.is_over
            found = blockers.blocker(run, self) if is_pending else None
            if found and found.kind in (*OF_A_QUEUE, Waits.LOCK) and not self._has_slot(queue):
                break
            if found and found.kind in OF_A_QUEUE:
                self._stay_ready(waiting, found)
                only_steps |= run.parent is None
            elif found or waiting.work.is_over:
                del ready[place]
                if found:
                    self._block(waiting, found)
                return True
            elif waiting.task and self._has_slot(queue):
                self._start(waiting, waiting.task)
                if not waiting.unstarted:
                    del ready[place]
                return True
            elif place >= LOOKAHEAD or not order.may_wait_in_line(run, self._queue(queue)):
                break
            elif is_pending:
                self._take_turn(run, State.QUEUED)
        return False

    def _start(self, waiting: _Waiting, task: Task) -> None:
        work = waiting.work
        if work.starts_at is None:
            self._note_who_was_in_the_way(work, task.queue, since=waiting.run.ready_at)
            self._note_start(work, self.now)
            if work.run.has_command and waiting.unstarted == 1:
                self._take_turn(work.run, State.RUNNING)
        self._take_locks(waiting.run)
        times = self._in_a_row(waiting, task)
        waiting.unstarted -= times
        self._use_slot(waiting, task, times)
        if self._queue(task.queue).rate:
            self._starts[task.queue].append(self.now)

    def _note_start(self, work: Work, time: float) -> None:
        work.fate = Fate.RUNS
        work.starts_at = time

    def _note_who_was_in_the_way(self, work: Work, queue: str, since: float) -> None:
        longest = self._longest[queue]
        place = bisect_right(longest, since, key=lambda use: use.ends_at)
        is_held_up_otherwise = work.waits_for and not (place < len(longest) and longest[-1].ends_at == self.now)
        if self.now - since >= NOTICEABLE_WAIT and place < len(longest) and not is_held_up_otherwise:
            work.waits_for = longest[place].waiting.work.name

    def _in_a_row(self, waiting: _Waiting, task: Task) -> int:
        """A batch keeps a slot until other work arrives, so that its size does not decide the cost of playing it."""
        queue = self._queue(task.queue)
        if waiting.unstarted == 1 or queue.rate:
            return 1
        share = math.ceil(waiting.unstarted / (2 * queue.slots))
        later = bisect_left(self._arrivals, math.nextafter(self.now, math.inf))
        free_for = self._arrivals[later] - self.now if later < len(self._arrivals) else math.inf
        free_for = min(free_for, (blockers.open_until(waiting.run, self.now) or math.inf) - self.now)
        if share * task.duration <= free_for:
            return share
        return max(1, math.ceil(free_for / task.duration))

    def _use_slot(self, waiting: _Waiting, task: Task, times: int) -> None:
        self._in_slots[task.queue].append(waiting.run)
        self._keep_slots(waiting)
        use = _Use(waiting, task, times, self.now + task.duration * times)
        self._plan(use.ends_at, self._free_slot, use)

    def _free_slot(self, use: _Use) -> None:
        work, name = use.waiting.work, use.task.name
        self._in_slots[use.task.queue].remove(use.waiting.run)
        if owed := self._keepers.get(work.run):
            owed.pop(name, None)
            if not owed:
                del self._keepers[work.run]
        longest = self._longest[use.task.queue]
        while longest and longest[-1].length <= use.length:
            longest.pop()
        longest.append(use)

        work.unended[name] -= use.times
        if work.unended[name]:
            return
        del work.unended[name]
        if not work.unended:
            work.ends_at = self.now
            self._end(work)
        for task in work.tasks:
            if name in task.after and task.after.isdisjoint(work.unended):
                self._make_step(work, task, has_ended_one=True)

    def _end(self, work: Work) -> None:
        run = work.run
        work.is_over = True
        run.state = State.SUCCEEDED if work.fate == Fate.RUNS else State.MISSED
        run.ended_at = self.now
        for follower in self._host.followers(run, self.now) if work.fate == Fate.RUNS else ():
            self._arrive(follower)
        lists = [*self._blocked.pop(wait_lists.news_of(run.job or ""), {}).values()]
        lists += self._blocked.pop(wait_lists.due_times_of(run.job or ""), {}).values()
        lists += [self._blocked[wait_lists.END].pop(name, []) for name in (str(run.id), run.batch or "")]
        for blocked in lists:
            for waiting in blocked:
                self._end_wait(waiting)
        if run.job:
            self._unfinished[run.job].remove(work)
        if run in self._under_way[run.job]:
            self._under_way[run.job].remove(run)
        locks = self._locks_kept_for(run)
        for lock in locks:
            del self._locks[lock]
        self._unblock_next([wait_lists.turn_of(run.job or ""), *locks])
