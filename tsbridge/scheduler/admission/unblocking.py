"""Wakes blocked runs when what they wait for has changed.

A job's turn and a lock go to one run at a time, so of each list only the first is unblocked, however many wait.
"""

from tsbridge.db import tuned
from tsbridge.db.models import Run
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission import admitting, blockers, reservations, wait_lists
from tsbridge.scheduler.admission.wait_lists import WaitList
from tsbridge.scheduler.context import Cycle
from tsbridge.states import OF_A_QUEUE, Waits

ONE_AT_A_TIME = (Waits.OVERLAP, Waits.LOCK)


def end_delays_and_holds(cycle: Cycle) -> None:
    transitions.end_delays(cycle.host.name, cycle.now)
    for hold in cycle.holds.all:
        if hold.until is not None and hold.until <= cycle.now:
            transitions.unblock_list(cycle.host.name, wait_lists.for_end_of_hold(hold))


def note_kept_locks(cycle: Cycle) -> None:
    """A run for which a lock is kept may no longer be able to use it, or may be able again."""
    for lock in tuned.LOCKS_ONLY_KEPT.rows(host=cycle.host.name):
        cycle.changed[lock.name] = None


def note_all_things(cycle: Cycle) -> None:
    """For each tick, so that no change goes unnoticed for good. Single runs and due times have too many lists."""
    for run in tuned.NEXT_THING.first_for_each("wait_thing"):
        if not str(run.wait_thing).startswith(wait_lists.WITH_MANY_LISTS):
            cycle.changed[str(run.wait_thing)] = None


def follow_change_of_queues(cycle: Cycle) -> None:
    """With more slots, more runs of a job that may overlap can be under way."""
    for run in tuned.NEXT_THING.first_for_each("wait_thing"):
        if run.waits == Waits.OVERLAP:
            for first in _firsts(cycle, str(run.wait_thing)):
                transitions.unblock(Run.id == first.id)


def _firsts(cycle: Cycle, thing: str) -> list[Run]:
    """The first run of each list that waits for the thing, in the order in which they should get it."""
    firsts = tuned.FIRST_IN_NEXT_LIST.first_for_each("wait_group", host=cycle.host.name, thing=thing)
    return sorted(firsts, key=blockers.order_in_lists)


def unblock_changed(cycle: Cycle) -> bool:
    """Look at the lists of each thing that has changed, and say whether any run became ready."""
    has_unblocked = False
    while cycle.changed:
        thing = next(iter(cycle.changed))
        del cycle.changed[thing]
        for first in _firsts(cycle, thing):
            has_unblocked |= _look_at_list(cycle, first)
    return has_unblocked


def _look_at_list(cycle: Cycle, run: Run) -> bool:
    """`run` is its first. If that is moved to another list, the next is looked at."""
    own = WaitList(str(run.wait_thing), str(run.wait_group))
    if run.waits == Waits.LOCK:
        _keep_if_free(cycle, run, own.thing)
    found = admitting.blocker_of(cycle, run)
    if found and found.wait_list == own:
        return False
    if found and found.kind == Waits.RATE and run.waits == Waits.LOCK:  # and so do all of its list
        cycle.look_again_by(found.until)
        return False
    if run.waits == Waits.AFTER and own.thing != wait_lists.TICK and cycle.may_do_more("after"):
        transitions.make_ready(run)  # a later due time may need more
        cycle.changed[own.thing] = None
        return True
    if run.waits not in ONE_AT_A_TIME:
        transitions.unblock_list(run.host, own)
        return True
    if run.waits == Waits.OVERLAP:
        transitions.give_turn(run, cycle.now)
    # Past the budget, admission blocks it instead. So the rest of the list is not forgotten, whoever runs that cycle.
    if found is None or found.kind in OF_A_QUEUE or not cycle.may_do_more("wait lists"):
        transitions.make_ready(run)
        return True
    admitting.block(cycle, run, found)
    cycle.changed[own.thing] = None
    return False


def _keep_if_free(cycle: Cycle, run: Run, lock: str) -> None:
    """A lock is kept for the run that has waited longest, also while that waits for more. So none is starved."""
    holder = cycle.view.holder(lock)
    if holder == run:
        return
    if holder is None or (blockers.may_take_from(holder, run, cycle.view) and blockers.could_use_lock(run, cycle.view)):
        reservations.keep_lock(run, lock)
