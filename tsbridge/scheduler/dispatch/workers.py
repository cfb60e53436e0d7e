"""Hands runs over: commits them as queued, and then writes their tickets and enqueues workers."""

from contextlib import suppress
from typing import NamedTuple

from tsbridge.db.models import Queue, Run
from tsbridge.errors import Unavailable
from tsbridge.runner import tickets
from tsbridge.runner.tickets import Command
from tsbridge.scheduler import restore, transitions
from tsbridge.scheduler.admission import reservations
from tsbridge.scheduler.admission.order import has_own_worker
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.dispatch.commands import commands_of
from tsbridge.scheduler.dispatch.survey import IdleWorker, Load
from tsbridge.spoolers.protocol import Spooler


class NewWorker(NamedTuple):
    runs: list[Run]
    commands: list[Command]
    is_shared: bool


def may_share_worker(run: Run, spooler: Spooler) -> bool:
    return not has_own_worker(run) and spooler.may_share(run.definition)


class Handover:
    """What one queue hands over in one cycle. No ticket is written before the commit, since it may start at once."""

    def __init__(self, cycle: Cycle, queue: Queue, load: Load) -> None:
        self._cycle = cycle
        self._home = cycle.home.path
        self.queue = queue
        self.load = load
        self.spooler = cycle.spooler(queue.name)
        self.new_workers: dict[str, NewWorker] = {}
        self.is_backlogged = False  # more runs are ready than were handed over

    def add(self, runs: list[Run], has_slot: bool) -> None:
        cycle, first = self._cycle, runs[0]
        is_shared = may_share_worker(first, self.spooler)
        commands = commands_of(cycle, runs, self.spooler)
        restore.count_handover(cycle)
        reservations.take(cycle, first)
        idle = next((worker for worker in self.load.idle if worker.is_reusable), None)
        if idle and is_shared and has_slot:
            token = tickets.later_token(idle.claim.worker_token)
            transitions.mark_queued(runs, token, idle.claim.ts_id, cycle.now)
            cycle.afterwards(tickets.write, self._home, token, commands, self.spooler.terms(idle.claim.ts_id, True))
            self._answer(idle)
        else:
            name = tickets.new_worker(self.queue.name)
            transitions.mark_queued(runs, tickets.first_token(name), None, cycle.now)
            self.new_workers[name] = NewWorker(runs, commands, is_shared)

    def dismiss_idle_workers(self, is_slot_wanted: bool) -> None:
        """One that is in nobody's way stays for a moment, in case more work comes."""
        for worker in list(self.load.idle):
            if is_slot_wanted or self.new_workers or not worker.is_reusable:
                self._answer(worker)

    def _answer(self, worker: IdleWorker) -> None:
        """Once its finished ticket has gone, a worker takes the next one or leaves."""
        self.load.idle.remove(worker)
        self._cycle.afterwards(tickets.discard, self._home, worker.token)
        self._cycle.afterwards(self.spooler.wake, worker.claim)

    def tell_spooler(self, check_idle_slot: bool) -> None:
        """After the commit."""
        cycle, spooler = self._cycle, self.spooler
        if cycle.backing_off(self.queue):
            return
        if self.load.revoked:
            with suppress(Unavailable):
                spooler.remove(self.load.revoked)
        with cycle.asking(self.queue.name):
            spooler.sync_slots()
            if self.new_workers:
                self._enqueue()
            elif self.queue.error:
                spooler.check()
            elif check_idle_slot and self.load.unclaimed and self.load.busy < spooler.slots:
                spooler.check_idle_slot()

    def _enqueue(self) -> None:
        """A ticket is written once its ts id is known. A worker that the spooler does not confirm gets none."""
        labels = {name: _label(worker) for name, worker in self.new_workers.items()}
        ts_ids: dict[Run, int] = {}
        try:
            for name in labels:
                tickets.announce(self._home, tickets.first_token(name))
            for name, ts_id in zip(labels, self.spooler.enqueue(labels), strict=True):
                worker = self.new_workers[name]
                terms = self.spooler.terms(ts_id, worker.is_shared)
                tickets.write(self._home, tickets.first_token(name), worker.commands, terms)
                ts_ids |= dict.fromkeys(worker.runs, ts_id)
        except Unavailable:
            self._cycle.has_more = True  # to revoke the drafts
            raise
        finally:
            with self._cycle.transaction():
                transitions.note_ts_ids(ts_ids)


def _label(worker: NewWorker) -> str:
    """What `ts -l` and `squeue` show. Other users may see it, so it has names and never commands."""
    first = worker.runs[0]
    if not worker.is_shared:
        return f"{first.title}#{first.id}"
    if first.is_part:
        return f"{first.chain_job}-steps#{first.id}+"
    return f"{first.job or 'one-offs'}#{first.id}+"
