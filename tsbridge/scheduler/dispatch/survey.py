"""Reads the tickets before a cycle's transaction, and finds out how each stands and which slots are taken."""

import signal
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from tsbridge.db import tuned
from tsbridge.db.models import Run
from tsbridge.runner import processes, tickets
from tsbridge.runner.tickets import Claim, Terms, Ticket
from tsbridge.scheduler.context import Cycle
from tsbridge.states import State

LONGEST_ORPHAN_GRACE = 2  # since the cycle waits for it

_terminated: set[int] = set()


@dataclass(frozen=True)
class Claimed:
    token: str
    ticket: Ticket
    runs: list[Run]  # those that the database still has on it, with only their states
    is_over: bool  # nothing more will be written to it, and none of its commands lives
    stopped_as: State | None = None  # its command had outlived its worker, and was stopped just now


@dataclass(frozen=True)
class IdleWorker:
    """It waits for another ticket, and keeps its place in the spooler meanwhile."""

    token: str  # of the ticket that it has finished
    claim: Claim
    is_reusable: bool


@dataclass
class Load:
    """How one queue stands."""

    busy: int = 0  # the slots in which a command runs, or is about to
    unclaimed: list[int] = field(default_factory=list)  # the first run of each ticket that no worker has claimed yet
    idle: list[IdleWorker] = field(default_factory=list)
    revoked: dict[str, Terms | None] = field(default_factory=dict)  # the workers to take out of the spooler


class Survey:
    def __init__(self, cycle: Cycle, gone: Collection[str]) -> None:
        """`gone` are the workers that are known to have left their spoolers."""
        self._cycle = cycle
        self._home = cycle.home.path
        self._gone = gone
        self.claimed: list[Claimed] = []
        self.vanished: list[str] = []  # the tokens of runs whose ticket was revoked, or is not there at all
        self.never_started: set[str] = set()
        self.loads: dict[str, Load] = defaultdict(Load)

        runs: dict[str, list[Run]] = defaultdict(list)
        for run in tuned.ON_TICKETS.rows(host=cycle.host.name):
            runs[str(run.token)].append(run)
        stages = tickets.stages(self._home)
        for token in sorted(stages.keys() | runs.keys()):
            self._look(token, stages.get(token), runs[token])

    def _look(self, token: str, stage: str | None, runs: list[Run]) -> None:
        """Whoever left a draft held the lock that this cycle now has, and so has died."""
        worker = tickets.worker_of(token)
        load = self.loads[tickets.queue_of(token)]
        if stage == tickets.WAITING and runs and worker not in self._gone:
            load.unclaimed.append(min(run.id for run in runs))
        elif stage == tickets.REVOKED or (stage in tickets.UNCLAIMED_STAGES and tickets.revoke(self._home, token)):
            self._note_revoked(token, stage, load)
            self.vanished.append(token)
        elif ticket := tickets.look(self._home, token):
            self._note_claimed(token, ticket, runs, load)
        else:
            self.vanished.append(token)

    def _note_revoked(self, token: str, stage: str | None, load: Load) -> None:
        worker = tickets.worker_of(token)
        if worker not in self._gone:
            ticket = tickets.look(self._home, token, (tickets.REVOKED,))
            load.revoked[worker] = ticket.terms if ticket else None
        elif stage == tickets.WAITING and token == tickets.first_token(worker):
            self.never_started.add(worker)
        self._cycle.discard(f"tickets/{token}.{tickets.REVOKED}")

    def _note_claimed(self, token: str, ticket: Ticket, runs: list[Run], load: Load) -> None:
        stopped_as = self._stop_orphan(ticket, runs)
        is_over = stopped_as is not None or self._is_over(token, ticket)
        self.claimed.append(Claimed(token, ticket, runs, is_over, stopped_as))
        if not is_over:
            load.busy += 1
        elif ticket.worker_alive and ticket.claim and ticket.closed and ticket.terms and ticket.terms.lifetime:
            load.idle.append(IdleWorker(token, ticket.claim, ticket.closed.is_reusable))
        else:
            self._cycle.afterwards(tickets.discard, self._home, token)

    def _is_over(self, token: str, ticket: Ticket) -> bool:
        if ticket.is_finished:
            return True
        if ticket.is_alive:
            return False
        queue = tickets.queue_of(token)
        if queue not in self._cycle.queues or self._cycle.spooler(queue).lock_proves_life:
            return True
        return (ticket.claim.worker_token if ticket.claim else tickets.worker_of(token)) in self._gone

    def _stop_orphan(self, ticket: Ticket, runs: list[Run]) -> State | None:
        """A command whose worker was killed goes on, but nobody else would enforce its timeout or a cancel."""
        pid, current = ticket.orphan(), ticket.current
        if pid is None or current is None:
            return None
        command = ticket.commands[current.run]
        stop = next((run.stop for run in runs if run.id == current.run), None)
        if not stop and (command.timeout is None or self._cycle.now <= current.time + command.timeout):
            return None
        if pid in _terminated:  # it has outlasted KILL once, and must not hold up every cycle
            processes.send(pid, signal.SIGKILL)
        else:
            _terminated.add(pid)
            processes.terminate(pid, min(command.grace, LONGEST_ORPHAN_GRACE))
        if ticket.is_alive:
            return None
        return stop or State.TIMEOUT
