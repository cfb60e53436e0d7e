"""The process that ts or Slurm starts. It runs the commands on its tickets, and saves their results.

It waits for as long as a file in `tickets` has its name: a draft that is to be its first ticket, or the ticket that it
has just finished, which the scheduler removes once it has written the next or has none.
"""

import os
import sys
import time

from tsbridge.runner import claims, processes, records, tickets, wakeup
from tsbridge.runner.command import Execution
from tsbridge.runner.events import Events

FIRST_WAIT = 30  # for its first ticket, which the scheduler writes as soon as the spooler has answered
LINGER = 0.5  # for each further one
SLOT_POLL = 0.1
LONGEST_TICKET = 0.25  # a ticket is meant to hold 50 ms of work; what has not started by now is left out


def main(home: str, name: str) -> int:
    """Return the last command's exit code, for the spooler to show."""
    wakeup.close_descriptors(above=2)
    os.umask(0o022)
    spooler_file = _spooler_file(home)
    try:
        code = Worker(home, name, spooler_file).work()
    except claims.DamagedTicket as error:
        print(error, file=sys.stderr, flush=True)
        return 1
    if spooler_file:  # one that stays tells the scheduler that this worker has failed
        records.remove(spooler_file)
    return code if code >= 0 else 128 - code


def _spooler_file(home: str) -> str | None:
    """The file that the spooler made for this process's own output."""
    path = f"{home}/output/{os.path.basename(os.readlink('/proc/self/fd/1'))}"
    return path if os.path.isfile(path) else None


class Worker:
    def __init__(self, home: str, name: str, spooler_file: str | None) -> None:
        self._home = home
        self._name = name
        self._spooler_file = spooler_file
        self._events = Events(f"{home}/logs")
        self._identity = processes.identity(os.getpid())
        self._born_at = time.monotonic()
        self._code = 0
        self._is_clean = True  # no command has left anything behind
        self._is_closed = False  # the rest of the ticket in hand is left out

    def work(self) -> int:
        self._events.prepare()
        ticket = self._next_ticket(FIRST_WAIT)
        while ticket:
            self._run_ticket(ticket)
            ticket = self._report(ticket)
        if self._is_clean:
            self._events.release_keeper()
        return self._code

    def _next_ticket(self, patience: float) -> claims.OpenTicket | None:
        """At home the scheduler's signal ends each wait. Looking again is for a worker on another machine."""
        begun = time.monotonic()
        while not self._events.stop_asked:
            own = tickets.stages(self._home, f"{self._name}.")
            waiting = [token for token, stage in own.items() if stage == tickets.WAITING]
            waited = time.monotonic() - begun
            if waiting:
                try:
                    return claims.claim(self._home, waiting[0], self._identity)
                except claims.NoRoom:
                    self._events.wait(SLOT_POLL)
            elif set(own.values()) - {tickets.REVOKED} and waited < patience:
                self._events.wait(0.005 + waited / 10)
            else:
                break
        return None

    def _run_ticket(self, ticket: claims.OpenTicket) -> None:
        self._is_closed = False
        close_at = time.monotonic() + LONGEST_TICKET
        prefixes = ticket.terms.inherit
        inherited = {name: value for name, value in os.environ.items() if name.startswith(prefixes)} if prefixes else {}
        for command in ticket.commands:
            is_late = command.deadline is not None and time.time() > command.deadline
            if is_late or not self._may_go_on(ticket):
                break
            result = Execution(command, ticket, self._events, lambda log: self._announce(ticket, log)).run(inherited)
            ticket.add_result(result)
            self._code = result.code
            self._is_clean = not self._events.has_leftovers()
            if self._is_closed or time.monotonic() > close_at:
                break

    def _may_go_on(self, ticket: claims.OpenTicket) -> bool:
        return self._is_clean and not self._events.stop_asked and ticket.is_in_force()

    def _report(self, ticket: claims.OpenTicket) -> claims.OpenTicket | None:
        """Even a worker that can take no more waits for the answer, so that its slot goes to the right run."""
        lifetime = ticket.terms.lifetime
        ticket.finish(is_reusable=self._may_go_on(ticket) and time.monotonic() - self._born_at < lifetime)
        if not lifetime:  # the hook reports
            ticket.sync()
            return None
        self._wake_scheduler(ticket)
        ticket.sync()
        self._events.stop_asked = False  # that was meant for the command
        following = self._next_ticket(LINGER)
        ticket.close()
        return following

    def _announce(self, ticket: claims.OpenTicket, log: str) -> None:
        """The command is a long one. The rest of its ticket must not wait for it, and users should see that it runs."""
        self._is_closed = True
        try:
            if len(ticket.commands) > 1:
                ticket.add(tickets.Closed())
                ticket.sync()
            if self._spooler_file:  # so that `ts -t` shows the output
                records.remove(self._spooler_file)
                os.symlink(f"../logs/{log}", self._spooler_file)
        except OSError as error:  # the command goes on whatever happens to these
            print(error, file=sys.stderr)
        self._wake_scheduler(ticket)

    def _wake_scheduler(self, ticket: claims.OpenTicket) -> None:
        try:
            if ticket.terms.at_home:
                wakeup.wake(self._home, word=wakeup.NEWS_OF_TICKET)
        except OSError:  # the hook or the next tick will do
            return
