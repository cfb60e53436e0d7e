"""Stores what a run holds besides its slot: locks, a slot for its clean-up, and its share of a rate."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from peewee import fn

from tsbridge.db import statements, tuned
from tsbridge.db.models import KeptSlot, Lock, Run, Start
from tsbridge.scheduler.admission import blockers

if TYPE_CHECKING:
    from tsbridge.scheduler.context import Cycle


def take(cycle: "Cycle", run: Run) -> None:
    """Nothing blocks it, and it is handed over or begins."""
    if locks := blockers.locks_of(run, cycle.view):
        release_locks(cycle, run)  # it may have been redefined since one was kept for it
        for lock in locks:
            keep_lock(run, lock)
    keep_slots(cycle, run, run.definition.clean_up_queues.values())


def keep_lock(run: Run, lock: str) -> None:
    Lock.delete().where(Lock.name == lock, Lock.host == run.host).execute()
    statements.insert(Lock(host=run.host, name=lock, run=run.id))


def release_locks(cycle: "Cycle", run: Run) -> None:
    if run.needs_slot and not run.definition.lock:
        return
    if locks := [lock.name for lock in Lock.select().where(Lock.run == run.id)]:
        Lock.delete().where(Lock.run == run.id).execute()
        cycle.changed |= dict.fromkeys(locks)


def keep_slots(cycle: "Cycle", step: Run, queues: Collection[str]) -> None:
    """For its clean-ups in these queues."""
    for clean_up, queue in step.definition.clean_up_queues.items():
        is_kept = KeptSlot.select().where(KeptSlot.chain == step.parent, KeptSlot.clean_up == clean_up)
        if queue in queues and not is_kept.exists():
            KeptSlot.create(host=step.host, queue=queue, chain=step.parent, clean_up=clean_up)
            cycle.renew_view()
            cycle.has_more = True  # to revoke the tickets that wait in that queue's line


def release_slots(chain: int, clean_ups: Collection[str]) -> None:
    if clean_ups:
        KeptSlot.delete().where(KeptSlot.chain == chain, KeptSlot.clean_up << list(clean_ups)).execute()


def note_start(cycle: "Cycle", run: Run, time: float) -> None:
    if rates := cycle.queue(run.queue).definition.rate:
        statements.insert(Start(host=run.host, queue=run.queue, at=time))
        longest = max(rate.seconds for rate in rates)
        tuned.FORGET_STARTS.execute(host=run.host, queue=run.queue, before=time - 2 * longest)


def forget_ended(host: str) -> None:
    """What is left of runs that were ended in bulk. It has not counted since."""
    unfinished = Run.select(Run.id).where(Run.ended_at.is_null())
    Lock.delete().where(Lock.host == host, ~fn.EXISTS(unfinished.where(Run.id == Lock.run))).execute()
    KeptSlot.delete().where(KeptSlot.host == host, ~fn.EXISTS(unfinished.where(Run.id == KeptSlot.chain))).execute()
