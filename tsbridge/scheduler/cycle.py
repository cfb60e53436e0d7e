"""The cycle: the one way in which every run moves on, whether the tick or the background process runs it.

It reads the tickets and receipts. Then, in one transaction, it records results, makes due runs, stops what must stop,
moves chains on and picks the next runs. Only after the commit does it write their tickets and enqueue workers. It may
be killed at any point and run again, so recovery is the ordinary path.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from peewee import ModelSelect, fn

from tsbridge.db import statements
from tsbridge.db.access import open_home
from tsbridge.db.dialects import is_deadlock
from tsbridge.db.fields import Damaged
from tsbridge.db.models import Host, Run
from tsbridge.db.statements import Statement, given
from tsbridge.home import Home
from tsbridge.scheduler import faults, line, polling, restore, results, stops, transitions, workers
from tsbridge.scheduler.chains import deadlocks, driver
from tsbridge.scheduler.context import Cycle, MakeSpooler, RunFault, spooler_of
from tsbridge.scheduler.departures import Departures
from tsbridge.scheduler.dispatch import Dispatcher, Pace
from tsbridge.scheduler.idle import NEXT_TICK
from tsbridge.scheduler.polling import Poll, Poller
from tsbridge.scheduler.results import Results
from tsbridge.scheduler.stops import Stopper

CHAINS_AT_ONCE = 100
MOST_FAULTS = 3  # for one run: it is cut off, failed, and then abandoned

Task = Callable[[Cycle], object]


def _earliest(column: object) -> "ModelSelect[Run]":
    soon = (column > given("now")) & (column < given("horizon"))  # type: ignore[operator]
    return Run.select(fn.MIN(column)).where(soon, Run.host == given("host"))


_TIMERS = Statement(Run, lambda: _earliest(Run.not_before).union_all(_earliest(Run.expires_at)))


@dataclass(frozen=True)
class CycleResult:
    errors: dict[str, str]  # by queue
    timer: float  # the seconds until a delay, a deadline or a hold ends
    needs_polling: bool  # more work waits for results that nobody will ring for
    has_backlog: bool  # the workers have plenty to go on with
    has_more: bool  # another cycle should follow at once
    is_clearing: bool  # and many more after that, since very many runs must end

    @property
    def needs_wakeup(self) -> bool:
        """There will be something to do before the next tick."""
        return self.has_more or self.needs_polling or self.timer < NEXT_TICK


class Scheduler:
    """What one process remembers from cycle to cycle. All of it only saves work: none of it is needed to be right."""

    def __init__(self, home: Home, make_spooler: MakeSpooler = spooler_of) -> None:
        self._home = home
        self._make_spooler = make_spooler
        self._poller = Poller(home, make_spooler)
        self._pace = Pace()
        self._signalled: set[tuple[int, str | None]] = set()
        self._holds_seen: set[int] | None = None
        self._is_new = True

    def run_cycle(self, force_poll: bool = False, before: Task | None = None) -> CycleResult:
        """`before` runs in the transaction, once the results are in."""
        home = self._home
        with open_home(home) as host:
            if self._is_new:
                self._is_new = False
                results.adopt_old_tickets(home.path)
            poll = self._poller.poll_spoolers(host, force_poll)
            with home.cycle_lock():
                return self._cycle_despite_faults(host, poll, force_poll, before)

    def _cycle_despite_faults(self, host: Host, poll: Poll, force: bool, before: Task | None) -> CycleResult:
        seen: Counter[int] = Counter()
        while True:
            try:
                return self._cycle(host, poll, force, before)
            except RunFault as fault:
                self._forget()
                seen[fault.run] += 1
                if seen[fault.run] > MOST_FAULTS:
                    raise
                faults.fail_run(self._home, host, fault)
            except Damaged as error:
                self._forget()
                faults.set_aside(self._home, host, error)
            except BaseException as error:
                self._forget()
                if not is_deadlock(error):
                    raise

    def _forget(self) -> None:
        """The transaction was rolled back."""
        driver.forget_cache()
        self._holds_seen = None

    def _cycle(self, host: Host, poll: Poll, force: bool, before: Task | None) -> CycleResult:
        cycle = Cycle(self._home, host, self._make_spooler)
        cycle.errors |= poll.errors
        if force:
            for queue in cycle.queues.values():
                queue.retry_at = 0
        departures = Departures(cycle)
        found = Results(cycle, self._pace)
        found.read(workers=departures.read(poll.dropped))
        stopper = Stopper(cycle)
        with cycle.transaction():
            restore.hold_if_restored(cycle)
            departures.record()
            found.record()
            if before:
                before(cycle)
            self._end_holds_and_delays(cycle)
            _process_ready(cycle, stopper)
            deadlocks.break_one(cycle)
            dispatcher = Dispatcher(cycle, self._pace, found.unclaimed)
            for queue in list(cycle.queues.values()):
                dispatcher.fill(queue)
            polling.record_reasons(cycle, poll)
            cycle.alerts.remind()
        self._signal(cycle, stopper.in_hand)
        # A cluster may be slow to answer, so it goes last.
        for queue in sorted(cycle.queues.values(), key=lambda queue: cycle.spooler(queue.name).needs_polling):
            workers.provide(cycle, queue, check_idle_slot=force)
        _record_errors(cycle, poll)
        return _result(cycle, dispatcher)

    def _end_holds_and_delays(self, cycle: Cycle) -> None:
        holds = {hold.id for hold in cycle.holds.all}
        if self._holds_seen is None or not self._holds_seen <= holds:
            line.release_holds(cycle)
        self._holds_seen = holds
        transitions.end_delays(cycle.host.name, cycle.now)

    def _signal(self, cycle: Cycle, stopping: list[Run]) -> None:
        """Once for each run, since a second TERM would interrupt the command's own clean-up."""
        self._signalled &= {(run.id, run.token) for run in stopping}
        for run in stopping:
            is_reachable = run.queue not in cycle.errors or not cycle.spooler(run.queue).needs_polling
            if is_reachable and (run.id, run.token) not in self._signalled:
                with cycle.asking(run.queue):
                    if stops.signal_worker(cycle, run):
                        self._signalled.add((run.id, run.token))


def _process_ready(cycle: Cycle, stopper: Stopper) -> None:
    """Do all that needs no spooler. One change can lead to another, so go on until nothing does."""
    while stopper.act() or _move_chains_on(cycle) or _begin_chains(cycle):
        continue


def _move_chains_on(cycle: Cycle) -> bool:
    if not cycle.ended_steps:
        return False
    while cycle.ended_steps:
        chain, steps = cycle.ended_steps.popitem()
        with cycle.handling(Run(id=chain)):
            driver.steps_ended(cycle, chain, steps)
    return True


def _begin_chains(cycle: Cycle) -> bool:
    for queue in list(cycle.queues.values()):
        runs = line.ready(cycle, queue, CHAINS_AT_ONCE, has_command=False)
        for run in runs:
            with cycle.handling(run):
                driver.begin(cycle, run)
        if runs:
            return True
    return False


def _record_errors(cycle: Cycle, poll: Poll) -> None:
    for name, queue in cycle.queues.items():
        if error := cycle.errors.get(name):
            rest = NEXT_TICK if name in poll.errors else cycle.spooler(name).poll_interval
            with cycle.transaction():
                statements.change(queue, error=error, retry_at=cycle.home.now() + rest)
                body = f"{error}\nIts runs wait, and go on by themselves once this is mended."
                cycle.alerts.system_alert(f"queue {name}", f"the queue {name} cannot be served", body)
        elif queue.error and not cycle.backing_off(queue):
            statements.change(queue, error=None, retry_at=0)


def _result(cycle: Cycle, dispatcher: Dispatcher) -> CycleResult:
    in_use = {ticket.queue for ticket in dispatcher.handed}.union(dispatcher.new_tokens)
    awaited = dispatcher.backlogged | dispatcher.with_shared_work
    polled = {name for name in in_use & awaited if cycle.spooler(name).needs_polling}
    return CycleResult(
        errors={name: queue.error for name, queue in cycle.queues.items() if queue.error},
        timer=max(0, _next_timer(cycle) - cycle.home.now()),
        needs_polling=bool(polled),
        has_backlog=bool(dispatcher.well_stocked - polled),
        has_more=cycle.has_more,
        is_clearing=cycle.is_clearing,
    )


def _next_timer(cycle: Cycle) -> float:
    values = {"host": cycle.host.name, "now": cycle.now, "horizon": cycle.now + NEXT_TICK}
    times = [time for (time,) in _TIMERS.tuples(**values)]
    times += [hold.until for hold in cycle.holds.all]
    times += [queue.retry_at for queue in cycle.queues.values() if cycle.backing_off(queue) and not queue.error]
    return min((time for time in times if time is not None), default=math.inf)
