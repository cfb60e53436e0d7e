"""Goes through a queue's ready runs in order, and sets aside those that must wait for more than a slot.

`blockers` decides, and this stores the answer. `unblocking` has blocked runs looked at again.
"""

from collections.abc import Iterator

from tsbridge import sizes
from tsbridge.db import tuned
from tsbridge.db.models import Queue, Run
from tsbridge.jobs.definitions import Overlap
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission import reservations
from tsbridge.scheduler.admission.blockers import Blocker, blocker
from tsbridge.scheduler.admission.order import place_of
from tsbridge.scheduler.chains import driver
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import OF_A_QUEUE, Origin, State, Waits

COME_IN_PILES = (Origin.EVENT, Origin.BACKFILL, Origin.REQUEST)


def ready(cycle: Cycle, queue: Queue, needs_slot: bool, expected: int, has_slot: bool = True) -> Iterator[Run]:
    """The runs that need nothing but a slot. Whoever asks for the next one has taken the one before."""
    candidates = _Candidates(cycle, queue, needs_slot, expected)
    for run in candidates:
        if _must_end(run, cycle.now):
            return  # very many must, and some were left for the next cycles
        found = blocker_of(cycle, run)
        if found is None:
            yield run
            _note_taken(cycle, run)
        elif found.kind in (*OF_A_QUEUE, Waits.LOCK) and not has_slot:
            if found.kind == Waits.LOCK:
                transitions.note_lock(run, found)
            return  # nothing is kept for a run that could not have started anyway
        elif found.kind in OF_A_QUEUE:
            _stay_ready(cycle, run, found)
            candidates.is_queue_held_up |= not run.is_part
        elif cycle.may_do_more((queue.name, needs_slot)):
            block(cycle, run, found)
            if run.waits == Waits.OVERLAP and run.origin in COME_IN_PILES and run.attempt == 1 and not run.plan:
                transitions.block_later_ones(run)
        else:
            return


class _Candidates:
    """A queue's ready runs in their order, each once. While the whole queue is held up, only those that might pass."""

    def __init__(self, cycle: Cycle, queue: Queue, needs_slot: bool, expected: int) -> None:
        self._cycle = cycle
        self._queue = queue
        self._needs_slot = needs_slot
        self._expected = expected
        self._seen: set[int] = set()
        self.is_queue_held_up = cycle.holds.queue_pause(queue.name, cycle.now) is not None

    def __iter__(self) -> Iterator[Run]:
        for run in () if self.is_queue_held_up else self._in_pages():
            yield run
            if self.is_queue_held_up:
                break
        if self.is_queue_held_up:
            yield from self._unseen(self._parts_of_chains())

    def _in_pages(self) -> Iterator[Run]:
        """Each page is read from the head of the order, where the runs that stay ready are found again."""
        queue, limit = self._queue, self._expected
        while True:
            page = tuned.READY.rows(host=queue.host, queue=queue.name, needs_slot=self._needs_slot, limit=limit)
            yield from self._unseen(page)
            if len(page) < limit:
                return
            limit = max(sizes.READY_PAGE, 2 * limit)

    def _unseen(self, runs: list[Run]) -> Iterator[Run]:
        for run in runs:
            if run.id not in self._seen:
                self._seen.add(run.id)
                yield run

    def _parts_of_chains(self) -> list[Run]:
        """Steps, and the runs for which a chain with a kept slot waits."""
        host = self._queue.host
        runs = tuned.WAITING_STEPS.rows(host=host, waits=Waits.SLOT.value)
        for job in self._cycle.view.jobs_that_keepers_await:
            for first in tuned.OLDEST_READY_OF_JOB.rows(host=host, job=job, but=""):
                runs += tuned.RUN_BY_ID.rows(id=first.id)
        here = [run for run in runs if (run.queue, run.needs_slot) == (self._queue.name, self._needs_slot)]
        return sorted(here, key=place_of)


def _must_end(run: Run, now: float) -> bool:
    return run.stop is not None or (run.expires_at is not None and run.expires_at <= now)


def blocker_of(cycle: Cycle, run: Run) -> Blocker | None:
    with cycle.handling(run):
        return blocker(run, cycle.view)


def _note_taken(cycle: Cycle, run: Run) -> None:
    if run.ended_at is None:
        cycle.view.starting.append(run)
    if run.definition.overlap == Overlap.ALLOW:
        cycle.pass_turn(run)


def _stay_ready(cycle: Cycle, run: Run, found: Blocker) -> None:
    if run.waited_for is None and run.attempt == 1:
        awaited = "its queue's rate" if found.kind == Waits.RATE else "a slot"
        transitions.note_wait(awaited, found.behind, Run.id == run.id)
    cycle.look_again_by(found.until)
    if found.clean_up_queue:  # which might otherwise never have a free slot
        reservations.keep_slots(cycle, run, [found.clean_up_queue])


def block(cycle: Cycle, run: Run, found: Blocker) -> None:
    """Take the run out of the ready order, or out of the list in which it waits."""
    if found.is_for_good:
        transitions.finish(cycle, run, Outcome(State.MISSED, cycle.now, reason=found.words))
        return
    transitions.block(run, found)
    cycle.has_blocked = True
    cycle.pass_turn(run)
    if found.kind == Waits.OVERLAP and found.behind:
        _hasten(cycle, found.behind, run)


def _hasten(cycle: Cycle, earlier: Run, run: Run) -> None:
    """An earlier run of its job is in this run's way, and so is as urgent."""
    is_under_way = earlier.waits in (None, Waits.RETRY) or earlier in cycle.view.starting
    if not is_under_way:
        transitions.lend_precedence(run, earlier)
    if not run.is_part:
        return
    cycle.may_be_deadlocked = True
    if cycle.view.may_use_kept_slot(run):
        if is_under_way:
            driver.promote([earlier.id])
        cycle.renew_view()
        cycle.has_more = True  # its queue may have been served already
