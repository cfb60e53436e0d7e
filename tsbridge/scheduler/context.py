"""The `Cycle` object: the state that one pass of the scheduler shares, and its transaction."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import peewee

from tsbridge import sizes
from tsbridge.chains.progress import Inputs
from tsbridge.db import failures, locks
from tsbridge.db.access import ensure_queue
from tsbridge.db.fields import Damaged
from tsbridge.db.holds import Holds
from tsbridge.db.models import Host, Queue, Run
from tsbridge.db.reads import queues_of
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.monitor.alerts.decide import Alerter
from tsbridge.runner import records, wakeup
from tsbridge.scheduler.admission.view import StoredView
from tsbridge.scheduler.admission.wait_lists import turn_of
from tsbridge.scheduler.idle import NEXT_TICK
from tsbridge.spoolers import engines
from tsbridge.spoolers.protocol import Spooler

LONGEST_BACK_OFF = 90
DATABASE_TROUBLES = (peewee.OperationalError, peewee.InterfaceError, peewee.InternalError)

MakeSpooler = Callable[[Home, Queue], Spooler]


Task = Callable[["Cycle"], object]


class RunFault(Exception):
    """Handling one run raised the exception that is this one's cause."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.id)
        self.lineage = [run.id]  # with the chains around it, since the rollback may undo the making of a step
        parent = run.parent
        while parent:
            self.lineage.append(parent)
            parent = Run.select(Run.parent).where(Run.id == parent).scalar()


def spooler_of(home: Home, queue: Queue) -> Spooler:
    return engines.make(home, queue.name, queue.definition)


def backing_off(queue: Queue, now: float) -> bool:
    """Its spooler has just failed, and is not asked again yet. A time far ahead means that the clock went back."""
    return now < queue.retry_at and queue.retry_at - now < LONGEST_BACK_OFF


class Cycle:
    """Make one only while holding the home's cycle lock."""

    def __init__(self, home: Home, host: Host, make_spooler: MakeSpooler = spooler_of) -> None:
        self.home = home
        self.host = host  # each transaction brings it up to date
        self.now = home.now()
        self.queues = queues_of(self.host.name)
        # With those that have ended since about the last tick, for which runs may still be blocked.
        self.holds = Holds(self.host.name, min(host.last_tick or 0, self.now) - NEXT_TICK)
        self.view = StoredView(host.name, self.now, self.holds, self.queues)
        self.changed: dict[str, None] = {}  # the things for which blocked runs may wait no longer, in order
        self.may_be_deadlocked = False  # a step has been blocked by another run
        self.alerts = Alerter(home, self.host, self.now, self.holds)
        self.errors: dict[str, str] = {}  # what each queue's spooler has refused in this cycle
        self.ended: list[Run] = []  # the runs whose followers have yet to hear of them
        self.inputs: dict[int, Inputs] = {}  # for the items of each `for_each`
        self.ended_steps: dict[int, list[Run]] = defaultdict(list)  # by their chains, which have yet to hear of them
        self.look_again_at = math.inf  # when a rate next lets a run start
        self._spent: Counter[object] = Counter()  # how many runs of each pile it has blocked or ended
        self.has_blocked = False
        self.has_handed_over = False
        self.has_more = False  # another cycle should follow at once
        self.is_clearing = False  # very many runs must be blocked or ended, which will take many cycles
        self._make_spooler = make_spooler
        self._afterwards: list[Callable[[], object]] = []

    def queue(self, name: str) -> Queue:
        if name not in self.queues:  # a chain that is under way may name a queue that has been removed since
            self.queues[name] = ensure_queue(self.host.name, name)
        return self.queues[name]

    def may_do_more(self, pile: object) -> bool:
        """Count one more run that is blocked or ended. Each pile has a budget of its own, so none holds up another."""
        self._spent[pile] += 1
        if self._spent[pile] <= sizes.RUNS_ONE_BY_ONE:
            return True
        self.leave_the_rest()
        return False

    def leave_the_rest(self) -> None:
        """Of a pile, to the next cycles."""
        self.has_more = True
        self.is_clearing = True

    def report_end(self, run: Run) -> None:
        """For a run that is not a step: open its failure or close those that it has made up for, and alert."""
        self.alerts.run_ended(run, closed=failures.record_end(run))

    def look_again_by(self, time: float | None) -> None:
        self.look_again_at = min(self.look_again_at, time or math.inf)

    def pass_turn(self, run: Run) -> None:
        """The run has ended or been blocked, so the next run of its job may be able to go."""
        if run.job:
            self.changed[turn_of(run.job)] = None

    def renew_view(self) -> None:
        starting = [run for run in self.view.starting if run.ended_at is None]
        self.view = StoredView(self.host.name, self.now, self.holds, self.queues)
        self.view.starting = starting

    def spooler(self, queue: str) -> Spooler:
        return self._make_spooler(self.home, self.queue(queue))

    def backing_off(self, queue: Queue) -> bool:
        return queue.name in self.errors or backing_off(queue, self.now)

    @contextmanager
    def asking(self, queue: str) -> Iterator[None]:
        """One spooler's trouble must not stop the other queues."""
        try:
            yield
        except Unavailable as error:
            self.errors[queue] = str(error)

    @contextmanager
    def handling(self, run: Run) -> Iterator[None]:
        """One run's trouble must not stop the others. The scheduler rolls back, fails that run, and begins again."""
        try:
            yield
        except (RunFault, Damaged, *DATABASE_TROUBLES):
            raise
        except Exception as error:
            raise RunFault(run) from error

    def afterwards(self, effect: Callable[..., object], *arguments: object) -> None:
        """All file work waits for the commit, since it could be slow and cannot be rolled back."""
        self._afterwards.append(partial(effect, *arguments))

    def discard(self, name: str) -> None:
        self.afterwards(records.remove, f"{self.home.path}/{name}")

    @contextmanager
    def transaction(self, locks_all_hosts: bool = False) -> Iterator[None]:
        with locks.all_hosts() if locks_all_hosts else nullcontext(), locks.one_host(self.host.name) as stored:
            if stored:
                self.host.__data__ = stored.__data__
            yield
            channels = self.alerts.flush()
        effects = self._afterwards
        self._afterwards = []
        effects += [partial(wakeup.start, self.home.path, f"deliver.{channel}") for channel in channels]
        errors = []
        for effect in effects:
            try:
                effect()
            except OSError as error:  # on a full disk, the removals and the alerts are needed all the more
                errors.append(error)
        if errors:
            raise errors[0]


@contextmanager
def changing(home: Home, host: Host) -> Iterator[Cycle]:
    """For a change that no cycle may see half done, such as new definitions."""
    with home.cycle_lock():
        cycle = Cycle(home, host)
        with cycle.transaction(locks_all_hosts=True):
            yield cycle
