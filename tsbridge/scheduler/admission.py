"""Goes through the ready runs in their order. It stores what blocks a run, and unblocks it when that thing changes."""

from collections.abc import Iterator

from tsbridge.db import tuned
from tsbridge.db.models import Queue, Run
from tsbridge.scheduler import blockers, transitions
from tsbridge.scheduler.blockers import Blocker, blocker
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.order import place_of
from tsbridge.states import Waits

PAGE = 40
MOST_BLOCKED_AT_ONCE = 1000  # in one cycle, for which the database's other writers must wait


def ready(cycle: Cycle, queue: Queue, has_command: bool, expected: int) -> Iterator[Run]:
    """The runs that need nothing but a slot. Whoever asks for the next one has taken the one before."""
    taken: set[int] = set()
    blocked = 0
    while blocked < MOST_BLOCKED_AT_ONCE:
        limit = len(taken) + expected
        page = _first_in_order(cycle, queue, has_command, limit)
        blocked_before = blocked
        for run in page:
            if run.stop or (run.expires_at is not None and run.expires_at <= cycle.now):
                return  # very many must end, and some were left for the next cycles
            if run.id in taken:
                continue
            if found := blocker(run, cycle.view):
                blocked += 1
                _block(cycle, run, found)
                if unblock_next(cycle):
                    break  # that one may go before the rest of this page
            else:
                taken.add(run.id)
                yield run
                if run.job:
                    cycle.view.starting.append(run)
        if len(page) < limit and blocked == blocked_before:
            return
        expected = max(PAGE, min(2 * expected, MOST_BLOCKED_AT_ONCE))
    cycle.has_more = True
    cycle.is_clearing = True


def _first_in_order(cycle: Cycle, queue: Queue, has_command: bool, limit: int) -> list[Run]:
    if not cycle.holds.queue_pause(queue.name, cycle.now):
        return tuned.READY.rows(host=queue.host, queue=queue.name, has_command=has_command, limit=limit)
    # Only a step can pass a queue's pause, so the other runs need not be blocked one by one.
    steps = tuned.WAITING_STEPS.rows(host=queue.host, waits=Waits.SLOT.value)
    return sorted((run for run in steps if (run.queue, run.has_command) == (queue.name, has_command)), key=place_of)


def _block(cycle: Cycle, run: Run, found: Blocker) -> None:
    transitions.block(run, found)
    cycle.changed |= dict.fromkeys(blockers.things_of(run))
    if found.behind and found.behind.waits == Waits.SLOT:
        transitions.lend_precedence(run, found.behind)
    if found.behind and run.parent:
        cycle.may_be_deadlocked = True


def unblock_next(cycle: Cycle) -> bool:
    """Of the runs that wait for a thing that has changed, unblock the oldest for as long as they can start.

    So the cost is that of the runs that get their turn, however many wait. Say whether any did.
    """
    unblocked: list[Run] = []
    while cycle.changed:
        thing = next(iter(cycle.changed))
        run = tuned.OLDEST_BLOCKED.first(host=cycle.host.name, thing=thing)
        found = blocker(run, cycle.view.with_started(unblocked)) if run else None
        if run is None or (found and found.on == thing):
            del cycle.changed[thing]
        elif found:
            _block(cycle, run, found)
        else:
            transitions.give_turn(run, cycle.now)
            unblocked.append(run)
    return bool(unblocked)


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
