"""Detects a deadlock: a command waits for a run that needs the command's own slot, job, chain or lock.

Commands that wait for each other in a ring are not found here. They become overdue.
"""

import os
from collections.abc import Callable, Collection, Iterator
from datetime import datetime
from typing import NamedTuple

from peewee import chunked, fn

from tsbridge import sizes
from tsbridge.db import locks, lookup, tuned
from tsbridge.db.fields import db
from tsbridge.db.models import Run
from tsbridge.db.reads import chains_around, run_with_id
from tsbridge.db.selection import with_ids
from tsbridge.db.statements import tuples
from tsbridge.errors import InvalidInput
from tsbridge.jobs.definitions import Definition, Overlap
from tsbridge.states import ACTIVE, State

END = "it needs the end of run {}, whose own command is waiting"
TURN = "the job {} has one run at a time, and the one under way is waiting"
LOCK = "it needs the lock {}, which the waiting command has"
SLOT = "every slot of the queue {} is taken by the waiting command; put the work in another queue"


class Resource(NamedTuple):
    kind: str  # END, TURN, LOCK or SLOT, each of which says what it means to lack it
    name: int | str


class Caller(NamedTuple):
    """The run whose command this process is part of."""

    run: int

    def check(self, ids: Collection[int]) -> None:
        """With the home open. Raises InvalidInput if a wait for these runs could never end."""
        run = run_with_id(self.run)
        if run is None or not _has_set_our_variables(run):
            return
        needs = {need for awaited in _one_of_each_kind(run.host, ids) for need in _needs(awaited)}
        if lacking := needs.intersection(_kept_by(run)):
            kind, name = min(lacking)
            raise InvalidInput(f"this wait could never end: {kind.format(name)}")

    def make_and_check(self, make: Callable[[], list[int]], is_trial: bool) -> list[int]:
        """The same for new runs, which a refusal or a trial takes back before anyone has seen them."""
        with db.transaction() as transaction, locks.all_hosts():
            ids = make()
            self.check(ids)
            if is_trial:
                transaction.rollback()
            return ids


def caller() -> Caller | None:
    run = os.environ.get("TSBRIDGE_RUN", "")
    return Caller(lookup.id_in(run)) if lookup.is_id(run) else None


def _has_set_our_variables(run: Run) -> bool:
    """They may also come from a command that has ended, or from the run of another home that has the same id."""
    try:
        due = datetime.fromisoformat(os.environ.get("TSBRIDGE_DUE", "")).timestamp()
    except ValueError:
        return False
    given = (os.environ.get("TSBRIDGE_JOB"), os.environ.get("TSBRIDGE_ATTEMPT"), due)
    return run.state in ACTIVE and given == (run.owner or "", str(run.attempt), int(run.due_at))


def _kept_by(command: Run) -> Iterator[Resource]:
    for run in chains_around(command):
        yield Resource(END, run.id)
        yield from _turn_and_locks(run.job, run.definition)
    queue = tuned.QUEUE.first(host=command.host, name=command.queue)
    if queue and queue.definition.slots == 1:
        yield Resource(SLOT, queue.name)


def _one_of_each_kind(host: str, ids: Collection[int]) -> Iterator[Run]:
    """Of the pending runs of one job, queue and batch, one stands for all. One that is being stopped is left to end."""
    for part in chunked(sorted(set(ids)), sizes.IDS_AT_ONCE):
        awaited = with_ids(part), Run.stop.is_null(), Run.host == host
        pending = Run.select(fn.MIN(Run.id)).where(*awaited, Run.state == State.PENDING)
        firsts = [number for (number,) in tuples(pending.group_by(Run.queue, Run.job, Run.batch))]
        yield from Run.select().where(Run.id << firsts)
        yield from Run.select().where(*awaited, Run.state << ACTIVE)


def _needs(run: Run) -> Iterator[Resource]:
    yield Resource(END, run.id)
    if run.state != State.RUNNING:
        yield from _needs_to_start(run.job, run.definition)
    elif run.items and run.items.size is not None:
        yield from _needs_to_start(None, run.definition.of_item())
    for step in tuned.OPEN_STEPS.rows(chain=run.id):
        yield from _needs(step)


def _needs_to_start(job: str | None, definition: Definition) -> Iterator[Resource]:
    """Any step of a chain may be started."""
    if definition.skip:
        return
    yield from _turn_and_locks(job, definition)
    if not definition.is_chain:
        yield Resource(SLOT, definition.queue)
    for name, step in definition.steps.items():
        if step.job is None or step.job in definition.jobs:
            yield from _needs_to_start(step.job, definition.of_step(name))


def _turn_and_locks(job: str | None, definition: Definition) -> Iterator[Resource]:
    yield from (Resource(LOCK, lock) for lock in definition.all_locks(definition.jobs.get))
    if job and definition.overlap != Overlap.ALLOW:
        yield Resource(TURN, job)
