"""Learns from the hook and from the spoolers which workers have gone."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from tsbridge.db import statements
from tsbridge.db.models import Host, Queue
from tsbridge.db.reads import queues_of
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.runner import output, tickets
from tsbridge.runner.receipts import ExitReceipt, HandReceipt, Receipt
from tsbridge.scheduler.context import Cycle, MakeSpooler, backing_off
from tsbridge.scheduler.dispatch import by_hand
from tsbridge.spoolers.protocol import SpoolerEntry
from tsbridge.text import printable

LEAST_INTERVAL = 1.0
FAILED_WORKER_DELAY = 3  # before a queue whose worker could not start is given another


@dataclass
class Poll:
    gone: set[str] = field(default_factory=set)  # the workers that have tickets, and that their spooler lacks
    entries: dict[str, Mapping[str, SpoolerEntry]] = field(default_factory=dict)  # for each queue that answered
    errors: dict[str, str] = field(default_factory=dict)  # for each that did not


class Poller:
    """Asks the spoolers which workers they still have. That may take long, so no lock is held meanwhile."""

    def __init__(self, home: Home, make_spooler: MakeSpooler) -> None:
        self._home = home
        self._make_spooler = make_spooler
        self._begun_at = self._looked_at = time.monotonic()
        self._asked_at: dict[str, float] = {}

    def poll_spoolers(self, host: Host, force: bool) -> Poll:
        poll = Poll()
        if not force and time.monotonic() - self._looked_at < LEAST_INTERVAL:
            return poll
        self._looked_at = time.monotonic()
        in_use = set(map(tickets.queue_of, tickets.stages(self._home.path)))
        for queue in queues_of(host.name).values():
            if (queue.name in in_use or queue.error or queue.spooler_reasons) and (force or self._is_due(queue)):
                self._ask(queue, poll)
        return poll

    def _is_due(self, queue: Queue) -> bool:
        waited = time.monotonic() - self._asked_at.get(queue.name, self._begun_at)
        interval = self._make_spooler(self._home, queue).poll_interval
        return waited >= interval and not backing_off(queue, self._home.now())

    def _ask(self, queue: Queue, poll: Poll) -> None:
        self._asked_at[queue.name] = time.monotonic()
        workers = {}
        for token in tickets.stages(self._home.path, f"{queue.name}."):
            # A draft's worker may still be on its way to the spooler.
            if ticket := tickets.look(self._home.path, token, (tickets.WAITING, *tickets.CLAIMED_STAGES)):
                workers[ticket.claim.worker_token if ticket.claim else tickets.worker_of(token)] = ticket.terms
        try:
            poll.entries[queue.name] = self._make_spooler(self._home, queue).poll(workers)
        except Unavailable as error:
            poll.errors[queue.name] = str(error)
            return
        poll.gone |= workers.keys() - poll.entries[queue.name].keys()


def workers_in(receipts: Mapping[str, Receipt | None]) -> set[str]:
    return {receipt.worker for receipt in receipts.values() if isinstance(receipt, ExitReceipt)}


def record(cycle: Cycle, receipts: Mapping[str, Receipt | None], poll: Poll, never_started: set[str]) -> None:
    """`never_started` are the workers that have gone without claiming their first ticket."""
    for name, receipt in receipts.items():
        if isinstance(receipt, ExitReceipt):
            _record_exit(cycle, receipt, receipt.worker in never_started)
        elif isinstance(receipt, HandReceipt):
            by_hand.record(cycle, name, receipt)
        else:
            kept_in = f"{cycle.home.path}/output/{name}"
            body = f"If it was for a command queued by hand, that is unrecorded; its output is {kept_in}."
            cycle.alerts.system_alert("receipt", "a receipt from the hook is damaged", body)
        cycle.discard(f"receipts/{name}")
    for queue in set(map(tickets.queue_of, never_started & poll.gone)):
        if cause := cycle.spooler(queue).why_dropped:
            _report_failure(cycle, queue, cause)
    for name, entries in poll.entries.items():
        _record_reasons(cycle.queue(name), entries)


def _record_exit(cycle: Cycle, receipt: ExitReceipt, has_never_started: bool) -> None:
    """A worker that ends well removes the file that ts made for it. One that is killed later is no fault of ours."""
    file = f"output/{os.path.basename(receipt.output)}"
    if not receipt.output or not os.path.lexists(f"{cycle.home.path}/{file}"):
        return
    cycle.discard(file)
    if receipt.level and (has_never_started or receipt.level != by_hand.KILLED):
        said = printable(output.kept_of(f"{cycle.home.path}/{file}").ends[-1000:], keep="\n")
        _report_failure(cycle, tickets.queue_of(receipt.worker), f"The worker exited with {receipt.level}.\n{said}")


def _report_failure(cycle: Cycle, name: str, cause: str) -> None:
    cycle.home.log_error(cause)
    if queue := cycle.queues.get(name):
        statements.change(queue, retry_at=cycle.now + FAILED_WORKER_DELAY)
    title = f"a run in the queue {name} did not start, and is handed over again"
    cycle.alerts.system_alert(f"worker {name}", title, cause)


def _record_reasons(queue: Queue, entries: Mapping[str, SpoolerEntry]) -> None:
    """Keep why the spooler has its workers wait, under the tokens of their tickets."""
    waiting = {tickets.first_token(worker): entry for worker, entry in entries.items() if entry.reason}
    if waiting or queue.spooler_reasons:
        reasons = {token: entry.reason for token, entry in waiting.items()}
        stuck = [token for token, entry in waiting.items() if entry.is_stuck]
        statements.change(queue, spooler_reasons=reasons or None, stuck=stuck or None)
