"""The scheduler's one pass, called a cycle. The tick, the hook and the background process all run it.

It reads the tickets and receipts. Then, in one transaction, it records results, makes due runs, stops what must stop,
moves chains on and picks the next runs. Only after the commit does it write their tickets and enqueue workers. It may
be killed at any point and run again, so recovery is the ordinary path.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from tsbridge import sizes
from tsbridge.db import statements, tuned
from tsbridge.db.access import open_home
from tsbridge.db.backend.dialects import is_deadlock
from tsbridge.db.fields import Damaged
from tsbridge.db.models import Host, Run
from tsbridge.home import Home
from tsbridge.runner import receipts
from tsbridge.scheduler import faults, restore
from tsbridge.scheduler.admission import admitting, reservations, slot_waits, unblocking
from tsbridge.scheduler.chains import deadlocks, driver
from tsbridge.scheduler.context import Cycle, MakeSpooler, RunFault, Task, spooler_of
from tsbridge.scheduler.dispatch import exits, results, stops
from tsbridge.scheduler.dispatch.choosing import Pace, dispatch
from tsbridge.scheduler.dispatch.exits import Poll, Poller
from tsbridge.scheduler.dispatch.stops import Stopper
from tsbridge.scheduler.dispatch.survey import Survey
from tsbridge.scheduler.dispatch.workers import Handover
from tsbridge.scheduler.idle import NEXT_TICK
from tsbridge.scheduler.triggers import after
from tsbridge.states import ACTIVE

LOCK_GAP = 0.003  # in which a tick or a command that waits for the cycle lock gets it
LONG_LINE = 8  # workers
MOST_FAULTS = 3  # for one run: it is cut off, failed, and then abandoned


@dataclass(frozen=True)
class CycleResult:
    errors: dict[str, str]  # by queue
    timer: float  # the seconds until a delay, a deadline or a hold ends
    needs_polling: bool  # more work waits for results that wake nobody
    has_line: bool  # workers wait in a spooler's line, so more results will come
    is_in_burst: bool  # jobs are ending while many more wait in a spooler's line, so no slot waits for a cycle
    has_more: bool  # another cycle should follow at once
    is_clearing: bool  # and many more after that, since very many runs must be blocked or ended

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

    def run_cycle(self, force_poll: bool = False, before: Task | None = None) -> CycleResult:
        """`before` runs in the transaction, once the results are in."""
        with open_home(self._home) as host:
            poll = self._poller.poll_spoolers(host, force_poll)
            with self._home.cycle_lock():
                return self._cycle_despite_faults(host, poll, force_poll, before)

    def run_until_done(self, should_leave: Callable[[], bool] = lambda: False) -> CycleResult:
        while (result := self.run_cycle()).has_more and not should_leave():
            if result.is_clearing:
                time.sleep(LOCK_GAP)
        return result

    def run_a_few_more(self, result: CycleResult) -> CycleResult:
        """For the tick and the hook, after a cycle with this result. They leave piles to the background process."""
        for _ in range(sizes.FOREGROUND_CYCLES):
            if result.has_more and not result.is_clearing:
                result = self.run_cycle()
        return result

    def _cycle_despite_faults(self, host: Host, poll: Poll, force: bool, before: Task | None) -> CycleResult:
        seen: Counter[int] = Counter()
        while True:
            try:
                return self._cycle(host, poll, force, before)
            except BaseException as error:
                driver.forget_cache()  # the transaction was rolled back
                if isinstance(error, RunFault) and seen[error.lineage[0]] < MOST_FAULTS:
                    seen[error.lineage[0]] += 1
                    faults.fail_run(self._home, host, error)
                elif isinstance(error, Damaged):
                    faults.set_aside(self._home, host, error)
                elif not is_deadlock(error):
                    raise

    def _cycle(self, host: Host, poll: Poll, force: bool, before: Task | None) -> CycleResult:
        cycle = Cycle(self._home, host, self._make_spooler)
        cycle.errors |= poll.errors
        if force:
            for queue in cycle.queues.values():
                queue.retry_at = 0
        from_hook = receipts.load(self._home.path)
        survey = Survey(cycle, gone=exits.workers_in(from_hook) | poll.gone)
        self._pace.learn(survey)
        stopper = Stopper(cycle)
        with cycle.transaction():
            restore.hold_if_restored(cycle)
            exits.record(cycle, from_hook, poll, survey.never_started)
            results.record(cycle, survey)
            if before:
                before(cycle)
            unblocking.end_delays_and_holds(cycle)
            unblocking.note_kept_locks(cycle)
            if force:
                reservations.forget_ended(host.name)
                unblocking.note_all_things(cycle)
            _process_ready(cycle, stopper)
            queues = list(cycle.queues.values())
            handovers = [dispatch(cycle, queue, survey.loads[queue.name], self._pace) for queue in queues]
            _follow_admission(cycle)
            if cycle.may_be_deadlocked or force:
                deadlocks.break_one(cycle)
            if force:
                slot_waits.note(cycle)
            cycle.alerts.remind()
        self._signal(cycle, stopper.in_hand)
        # A cluster may be slow to answer, so it goes last.
        for handover in sorted(handovers, key=lambda handover: handover.spooler.needs_polling):
            handover.tell_spooler(check_idle_slot=force)
        _record_errors(cycle, poll)
        return _result(cycle, handovers, has_receipts=bool(from_hook))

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
    while True:
        if _move_chains_on(cycle) or stopper.act():
            continue
        after.follow_ends(cycle)
        unblocking.unblock_changed(cycle)
        if not _begin_chains(cycle) and not cycle.ended:
            return


def _follow_admission(cycle: Cycle) -> None:
    """The runs that it has blocked or ended may have been in the way of others, which the next cycle can start."""
    if cycle.has_blocked:
        unblocking.note_kept_locks(cycle)
    if cycle.ended:
        after.follow_ends(cycle)
        cycle.has_more = True
    if unblocking.unblock_changed(cycle):
        cycle.has_more = True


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
        if not tuned.READY_IDS.tuples(host=queue.host, queue=queue.name, needs_slot=False, limit=1):
            continue  # a server's driver is slow to describe whole rows, even if there are none
        has_begun = False
        for run in islice(
            admitting.ready(cycle, queue, needs_slot=False, expected=sizes.CHAINS_AT_ONCE), sizes.CHAINS_AT_ONCE
        ):
            with cycle.handling(run):
                reservations.take(cycle, run)
                driver.begin(cycle, run)
            has_begun = True
        if has_begun:
            cycle.view.starting.clear()  # the database has them now, and some may have ended already
            cycle.renew_view()
            return True
    return False


def _record_errors(cycle: Cycle, poll: Poll) -> None:
    for name, queue in cycle.queues.items():
        if error := cycle.errors.get(name):
            rest = NEXT_TICK if name in poll.errors else cycle.spooler(name).poll_interval
            statements.change(queue, error=error, retry_at=cycle.home.now() + rest)
        elif queue.error and not cycle.backing_off(queue):
            statements.change(queue, error=None, retry_at=0)


def _result(cycle: Cycle, handovers: list[Handover], has_receipts: bool) -> CycleResult:
    return CycleResult(
        errors={name: queue.error for name, queue in cycle.queues.items() if queue.error},
        timer=max(0, _next_timer(cycle) - cycle.home.now()),
        needs_polling=any(_needs_polling(handover) for handover in handovers),
        has_line=any(handover.load.unclaimed or handover.new_workers for handover in handovers),
        is_in_burst=has_receipts and any(len(each.load.unclaimed) > LONG_LINE for each in handovers),
        has_more=cycle.has_more,
        is_clearing=cycle.is_clearing,
    )


def _needs_polling(handover: Handover) -> bool:
    """Whether a result in its queue may be all that further work waits for."""
    if not handover.spooler.needs_polling:
        return False
    queue = handover.queue
    goes_on = Run.parent.is_null(False) | Run.batch.is_null(False)
    active = Run.select(Run.id).where(Run.state << ACTIVE, Run.host == queue.host, Run.queue == queue.name)
    return active.where(Run.needs_slot, handover.is_backlogged or goes_on).exists()


def _next_timer(cycle: Cycle) -> float:
    values = {"host": cycle.host.name, "now": cycle.now, "horizon": cycle.now + NEXT_TICK}
    times = [each for (each,) in tuned.TIMERS.tuples(**values)]
    times.append(cycle.look_again_at)
    times += [hold.until for hold in cycle.holds.all]
    times += [queue.retry_at for queue in cycle.queues.values() if cycle.backing_off(queue) and not queue.error]
    return min((each for each in times if each is not None and each > cycle.now), default=math.inf)
