"""Asks the spoolers which workers they still have. That may take long, so no lock is held meanwhile."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from tsbridge.db import statements
from tsbridge.db.models import Host, Queue
from tsbridge.db.reads import queues_of
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.runner import passes, tickets
from tsbridge.scheduler import handed
from tsbridge.scheduler.context import Cycle, MakeSpooler, backing_off
from tsbridge.spoolers.protocol import Entry

LEAST_INTERVAL = 1.0


@dataclass
class Poll:
    dropped: set[str] = field(default_factory=set)  # the tokens of passes whose workers have gone
    entries: dict[str, Mapping[str, Entry]] = field(default_factory=dict)  # for each queue that answered
    errors: dict[str, str] = field(default_factory=dict)  # for each that did not


class Poller:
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
        home = self._home.path
        # A blank pass may still be on its way to its spooler.
        enqueued = [token for token in passes.stages(home) if not passes.is_blank(home, token)]
        queues = queues_of(host.name)
        poll.dropped = {token for token in enqueued if tickets.queue_of(token) not in queues}
        for queue in queues.values():
            tokens = {token for token in enqueued if tickets.queue_of(token) == queue.name}
            if (tokens or queue.error or queue.spooler_reasons) and (force or self._is_due(queue)):
                self._ask(queue, tokens, poll)
        return poll

    def _is_due(self, queue: Queue) -> bool:
        waited = time.monotonic() - self._asked_at.get(queue.name, self._begun_at)
        interval = self._make_spooler(self._home, queue).poll_interval
        return waited >= interval and not backing_off(queue, self._home.now())

    def _ask(self, queue: Queue, tokens: set[str], poll: Poll) -> None:
        self._asked_at[queue.name] = time.monotonic()
        try:
            poll.entries[queue.name] = self._make_spooler(self._home, queue).poll()
        except Unavailable as error:
            poll.errors[queue.name] = str(error)
            return
        poll.dropped |= tokens.difference(poll.entries[queue.name])


def record_reasons(cycle: Cycle, poll: Poll) -> None:
    """Keep why each spooler has its workers wait, under the tokens of the tickets that they are for."""
    for name, entries in poll.entries.items():
        queue = cycle.queue(name)
        by_lane = {tickets.lane_of(token): entry for token, entry in entries.items() if entry.reason}
        if not by_lane and not queue.spooler_reasons:
            continue
        reasons = {}
        stuck = []
        for ticket in handed.tickets_of(cycle.host.name):
            entry = by_lane.get(tickets.lane_of(ticket.token))
            if entry and ticket.queue == name and not ticket.has_running_run:
                reasons[ticket.token] = entry.reason
                if entry.is_stuck:
                    stuck.append(ticket.token)
        statements.change(queue, spooler_reasons=reasons or None, stuck=stuck or None)
