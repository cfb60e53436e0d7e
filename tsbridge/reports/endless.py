"""Refuses a command's wait for runs that need what the command keeps while it waits.

A command keeps its slot, its job's turn, and its own run and chains from ending. So that several can be found to block
each other, each lists the runs that it waits for in a file of the home, which is locked for as long as it waits.
"""

import fcntl
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import datetime
from glob import glob
from io import BufferedWriter
from typing import NamedTuple

from peewee import chunked, fn

from tsbridge import sizes
from tsbridge.db import locks, lookup
from tsbridge.db.fields import db
from tsbridge.db.models import KeptSlot, Run
from tsbridge.db.reads import chains_around, queues_of, run_with_id, steps_of
from tsbridge.db.selection import with_ids
from tsbridge.db.statements import tuples
from tsbridge.errors import InvalidInput
from tsbridge.home import Home
from tsbridge.jobs.definitions import Definition, Overlap
from tsbridge.runner import records, tickets
from tsbridge.states import ACTIVE, UNFINISHED, Origin, State

END = "it needs the end of run {}, whose own command is waiting"
TURN = "the job {} has one run at a time, and the one under way is waiting"
LOCK = "it needs the lock {}, which a command that waits has"
SLOT = "every slot of the queue {} is taken by a command that waits; put the work in another queue"


class Need(NamedTuple):
    kind: str  # END, TURN, LOCK or SLOT, each of which says what it means to lack it
    host: str
    name: int | str


class Wait(NamedTuple):
    run: Run  # whose command waits
    needs: set[Need]


class Caller:
    """The run whose command this process is part of."""

    def __init__(self, home: Home, run: int) -> None:
        self._home = home
        self._run = run
        self._file: BufferedWriter | None = None

    def wait_for(self, ids: Collection[int]) -> None:
        """With the home open. Waits begin one at a time, so that only the one which would close a circle is refused."""
        with self._home.lock("waits"):
            self._begin(ids)

    def make_and_wait_for(self, make: Callable[[], list[int]], is_trial: bool) -> list[int]:
        """The same for new runs, which a refusal or a trial takes back before anyone has seen them."""
        with self._home.lock("waits"), db.transaction() as transaction, locks.all_hosts():
            ids = make()
            self._begin(ids)
            if is_trial:
                transaction.rollback()
            return ids

    def _begin(self, ids: Collection[int]) -> None:
        self.close()
        run = run_with_id(self._run)
        if run is None or not _has_set_our_variables(run):
            return
        own = Wait(run, _needs_of_all(self._home, ids))
        for need in sorted(own.needs & _kept_for_good([own, *_other_waits(self._home)])):
            raise InvalidInput(f"this wait could never end: {need.kind.format(need.name)}")
        path = f"{self._home.path}/locks/wait.{run.id}.{os.urandom(4).hex()}"
        self._file = open(path, "wb", opener=records.private)  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.write(" ".join(map(str, ids)).encode())
        self._file.flush()

    def close(self) -> None:
        if self._file:
            records.remove(self._file.name)
            self._file.close()
            self._file = None


def caller_in(home: Home) -> Caller | None:
    run = os.environ.get("TSBRIDGE_RUN", "")
    return Caller(home, lookup.id_in(run)) if lookup.is_id(run) else None


def _has_set_our_variables(run: Run) -> bool:
    """They may also come from a command that has ended, or from the run of another home that has the same id."""
    try:
        due = datetime.fromisoformat(os.environ.get("TSBRIDGE_DUE", "")).timestamp()
    except ValueError:
        return False
    given = (os.environ.get("TSBRIDGE_JOB"), os.environ.get("TSBRIDGE_ATTEMPT"), due)
    return run.state in ACTIVE and given == (run.owner or "", str(run.attempt), int(run.due_at))


def _other_waits(home: Home) -> Iterator[Wait]:
    for name in glob("wait.*", root_dir=f"{home.path}/locks"):
        run = run_with_id(int(name.split(".")[1]))
        ids = _awaited_in(f"{home.path}/locks/{name}")
        if run and run.state in ACTIVE and run.stop is None:
            yield Wait(run, _needs_of_all(home, ids))


def _awaited_in(path: str) -> list[int]:
    """The file of a process that has died is removed."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        if tickets.is_locked(file.fileno()):
            return [int(word) for word in file.read().split()]
        records.remove(path)
    return []


def _kept_for_good(waits: list[Wait]) -> set[Need]:
    """A wait that needs nothing which the waiting commands keep will end, and its command keeps nothing for good."""
    while True:
        kept = _kept_by({wait.run.id: wait.run for wait in waits}.values())
        endless = [wait for wait in waits if wait.needs & kept]
        if len(endless) == len(waits):
            return kept
        waits = endless


def _kept_by(runs: Collection[Run]) -> set[Need]:
    around = [each for run in runs for each in chains_around(run)]
    kept = {Need(END, run.host, run.id) for run in around}
    kept |= {Need(TURN, run.host, run.job) for run in around if run.job}
    kept |= {Need(LOCK, run.host, lock) for run in around for lock in run.definition.all_locks(run.definition.jobs.get)}
    # A slot that is kept for a clean-up is as good as taken, unless a step of a chain has it.
    for_clean_ups = KeptSlot.select().where(KeptSlot.chain << [run.id for run in around])
    slots = Counter((run.host, run.queue) for run in runs)
    of_steps = {(run.host, run.queue) for run in runs if run.parent}
    slots.update({(each.host, each.queue) for each in for_clean_ups} - of_steps)
    for (host, name), taken in slots.items():
        queue = queues_of(host).get(name)
        if queue and taken >= queue.definition.slots:
            kept.add(Need(SLOT, host, name))
    return kept


def _needs_of_all(home: Home, ids: Collection[int]) -> set[Need]:
    runs: list[Run] = []
    for part in chunked(sorted(set(ids)), sizes.IDS_AT_ONCE):
        # Of the pending runs of one job and queue, one stands for all.
        pending = Run.select(fn.MIN(Run.id)).where(with_ids(part), Run.state == State.PENDING, Run.stop.is_null())
        firsts = [number for (number,) in tuples(pending.group_by(Run.host, Run.queue, Run.job, Run.batch))]
        runs.extend(Run.select().where(Run.id << firsts))
        runs.extend(Run.select().where(with_ids(part), Run.state << ACTIVE))
    stages = tickets.stages(home.path)
    claimed = {token for token, stage in stages.items() if stage in tickets.CLAIMED_STAGES}
    return {need for run in runs for need in _needs(run, claimed)}


def _needs(run: Run, claimed: set[str]) -> Iterator[Need]:
    """A run that is being stopped is left to end. One whose ticket is claimed has had its slot."""
    if run.state not in UNFINISHED or run.stop:
        return
    yield Need(END, run.host, run.id)
    if run.state == State.PENDING:
        yield from _needs_of_earlier_work(run, claimed)
        yield from _needs_to_start(run.host, run.job, run.definition)
    elif run.state == State.QUEUED and run.token not in claimed:
        yield Need(SLOT, run.host, run.queue)
    elif run.definition.for_each and run.items:
        items = Run.select().where(Run.batch == run.items.batch, Run.state << UNFINISHED, Run.host == run.host)
        for child in (*steps_of(run), *items):
            yield from _needs(child, claimed)
        if run.items.made != run.items.size:
            yield from _needs_to_start(run.host, None, run.definition.of_item())
    elif run.definition.is_chain:
        steps = steps_of(run)
        for step in steps:
            yield from _needs(step, claimed)
        yield from _needs_of_steps(run.host, run.definition, but={step.step for step in steps})


def _needs_of_earlier_work(run: Run, claimed: set[str]) -> Iterator[Need]:
    for work in run.definition.after if run.origin == Origin.ONE_OFF else ():
        is_named = Run.id == int(work) if work.isdecimal() else (Run.batch == work) & (Run.state << ACTIVE)
        for other in Run.select().where(is_named, Run.id < run.id):
            yield from _needs(other, claimed)


def _needs_to_start(host: str, job: str | None, definition: Definition) -> Iterator[Need]:
    if definition.skip:
        return
    yield from (Need(LOCK, host, lock) for lock in definition.all_locks(definition.jobs.get))
    if job and definition.overlap != Overlap.ALLOW:
        yield Need(TURN, host, job)
    if definition.for_each:
        yield from _needs_to_start(host, None, definition.of_item())
    if definition.is_chain:
        yield from _needs_of_steps(host, definition, but=())
    else:
        yield Need(SLOT, host, definition.queue)


def _needs_of_steps(host: str, chain: Definition, but: Collection[str | None]) -> Iterator[Need]:
    """Any step that has not begun may yet be started."""
    for name, step in chain.steps.items():
        if name not in but:
            yield from _needs_to_start(host, step.job, chain.of_step(name))
