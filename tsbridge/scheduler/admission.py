"""Goes through the ready runs in their order. It stores what blocks a run, and unblocks it when that thing changes."""

from collections.abc import Iterator

from tsbridge import sizes
from tsbridge.db import tuned
from tsbridge.db.models import Queue, Run
from tsbridge.scheduler import blockers, reservations, transitions
from tsbridge.scheduler.blockers import Blocker, View, blocker
from tsbridge.scheduler.chains import driver
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.order import place_of
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import State, Waits


def ready(cycle: Cycle, queue: Queue, has_command: bool, expected: int, has_slot: bool = True) -> Iterator[Run]:
    """The runs that need nothing but a slot. Whoever asks for the next one has taken the one before."""
    seen: set[int] = set()  # and still ready
    # Only a step can pass what holds up a whole queue, so the other runs need not be looked at one by one.
    only_steps = cycle.holds.queue_pause(queue.name, cycle.now) is not None
    while _may_block_more(cycle):
        limit = len(seen) + expected
        page = _first_in_order(queue, has_command, limit, only_steps)
        is_last_page = only_steps or len(page) < limit
        for run in [run for run in page if run.id not in seen]:
            if run.stop or (run.expires_at is not None and run.expires_at <= cycle.now):
                return  # very many must end, and some were left for the next cycles
            found = _blocker(cycle, run, cycle.view)
            if found is None:
                seen.add(run.id)
                yield run
                if run.ended_at is None:
                    cycle.view.starting.append(run)
            elif found.kind in (Waits.SLOT, Waits.LOCK) and not has_slot:
                return  # nothing is kept for a run that could not have started anyway
            elif found.kind == Waits.SLOT:
                seen.add(run.id)
                _stay_ready(cycle, run, found)
                if run.parent is None:
                    only_steps, is_last_page = True, False
                    break
            else:
                _block(cycle, run, found)
                is_last_page = False
                if unblock_next(cycle):
                    break  # that one may go before the rest of this page
        if is_last_page:
            return
        expected = max(sizes.READY_PAGE, min(2 * expected, sizes.RUNS_ONE_BY_ONE))


def _may_block_more(cycle: Cycle) -> bool:
    if cycle.blocked < sizes.RUNS_ONE_BY_ONE:
        return True
    cycle.has_more = True
    cycle.is_clearing = True
    return False


def _first_in_order(queue: Queue, has_command: bool, limit: int, only_steps: bool) -> list[Run]:
    if not only_steps:
        return tuned.READY.rows(host=queue.host, queue=queue.name, has_command=has_command, limit=limit)
    steps = tuned.WAITING_STEPS.rows(host=queue.host, waits=Waits.SLOT.value)
    return sorted((run for run in steps if (run.queue, run.has_command) == (queue.name, has_command)), key=place_of)


def _blocker(cycle: Cycle, run: Run, view: View) -> Blocker | None:
    with cycle.handling(run):
        return blocker(run, view)


def _stay_ready(cycle: Cycle, run: Run, found: Blocker) -> None:
    if run.waited_for is None and run.attempt == 1:
        transitions.note_wait("a slot" if found.behind else "its queue's rate", found.behind, Run.id == run.id)
    if found.until:
        cycle.look_again_at = min(cycle.look_again_at, found.until)
    if found.on:  # the queue of its clean-up, which would otherwise never have a free slot
        reservations.keep_slots(cycle, run, [found.on])


def _block(cycle: Cycle, run: Run, found: Blocker) -> None:
    cycle.blocked += 1
    if found.is_for_good:
        transitions.finish(cycle, run, Outcome(State.MISSED, cycle.now, reason=found.words))
        return
    transitions.block(run, found, cycle.now)
    cycle.changed |= dict.fromkeys([*blockers.things_of(run), *reservations.locks_kept_for(run)])
    if found.kind != Waits.OVERLAP or found.behind is None:
        return
    if found.behind.waits == Waits.SLOT:
        transitions.lend_precedence(run, found.behind)
    if run.parent:
        cycle.may_be_deadlocked = True
    if cycle.view.is_in_keeper(run):  # the run in its way may need the very slot that is kept
        driver.promote([found.behind.id])
        cycle.has_more = True


def unblock_next(cycle: Cycle) -> bool:
    """Of the runs that wait for a thing that has changed, unblock the oldest for as long as they can start.

    So the cost is that of the runs that get their turn, however many wait. Say whether any did.
    """
    unblocked: list[Run] = []
    while cycle.changed and _may_block_more(cycle):
        thing = next(iter(cycle.changed))
        run = tuned.OLDEST_BLOCKED.first(host=cycle.host.name, thing=thing)
        if run is not None and run.waits == Waits.LOCK:
            _keep_if_free(cycle, run, thing)
        found = _blocker(cycle, run, cycle.view.with_started(unblocked)) if run else None
        if run is None or (found and found.on == thing):
            del cycle.changed[thing]
        elif found and found.kind != Waits.SLOT:
            _block(cycle, run, found)
        elif run.waits == Waits.OVERLAP:
            transitions.give_turn(run, cycle.now)
            unblocked.append(run)
        else:
            cycle.blocked += 1
            transitions.unblock(Run.id == run.id)
            unblocked.append(run)
    return bool(unblocked)


def _keep_if_free(cycle: Cycle, run: Run, lock: str) -> None:
    """A lock is kept for the run that has waited longest, also while that waits for more. So none is starved."""
    holder = cycle.view.holder(lock)
    if holder is None or blockers.may_take_from(holder, run, cycle.view):
        reservations.keep_lock(run, lock)


def end_delays_and_holds(cycle: Cycle) -> None:
    transitions.end_delays(cycle.host.name, cycle.now)
    for hold in cycle.holds.all:
        if hold.until is not None and hold.until <= cycle.now:
            transitions.unblock(Run.waits_on == blockers.end_of(hold))


def look_again(cycle: Cycle) -> None:
    """For each tick: look at the first run that waits for each thing, so that no change can go unnoticed for good."""
    thing = ""
    while found := tuned.NEXT_THING.first(after=thing):
        thing = str(found.waits_on)
        cycle.changed[thing] = None
