"""What the spooler runs. It claims tickets of its lane, runs their commands and saves each exact end."""

import os
import sys
import time

from tsbridge.runner import claims, passes, processes, records, tickets, wakeup
from tsbridge.runner.command import Execution
from tsbridge.runner.events import Events

PASS_WAIT = 30  # for the scheduler to fill the pass in, which it does as soon as the spooler has answered
LINGER = 0.5  # for the next ticket of a shared lane, such as a chain's next step
SLOT_POLL = 0.1
LONGEST_TICKET = 0.25  # a ticket is meant to hold 50 ms of work; what has not started by now is given back


def main(home: str, token: str) -> int:
    """Return the last command's exit code, for the spooler to show."""
    wakeup.close_descriptors(above=2)
    os.umask(0o022)
    events = Events(f"{home}/logs")
    spooler_file = _spooler_file(home)
    code = 0
    if given := _take_pass(home, token, events):
        try:
            code = Worker(home, token, given, events, spooler_file).work()
        except claims.Damaged as error:  # the pass stays, and so tells the scheduler that this worker failed
            print(error, file=sys.stderr, flush=True)
            return 1
        passes.remove(home, token)
        if given.at_home and not wakeup.is_ticking(home):  # the hook's ring may find nobody listening
            _ring(home)
    if spooler_file:
        records.remove(spooler_file)
    return code if code >= 0 else 128 - code


def _spooler_file(home: str) -> str | None:
    """The file that the spooler made for this process's own output."""
    path = f"{home}/output/{os.path.basename(os.readlink('/proc/self/fd/1'))}"
    return path if os.path.isfile(path) else None


def _take_pass(home: str, token: str, events: Events) -> passes.Pass | None:
    """Waiting for it means that no command starts before its ts id is known."""
    begun = time.monotonic()
    while not events.stop_asked and time.monotonic() - begun < PASS_WAIT:
        try:
            given = passes.read(home, token)
        except FileNotFoundError:
            return None
        if given:
            return given if passes.take(home, token) else None
        time.sleep(0.002 + (time.monotonic() - begun) / 10)
    return None


class Worker:
    def __init__(self, home: str, token: str, given: passes.Pass, events: Events, spooler_file: str | None) -> None:
        self._home = home
        self._token = token
        self._queue = tickets.queue_of(token)
        self._lane = tickets.lane_of(token)
        self._pass = given
        self._events = events
        self._spooler_file = spooler_file
        self._claim = tickets.Claim(worker=processes.identity(os.getpid()), worker_token=token, ts_id=given.ts_id)
        self._inherited = {name: value for name, value in os.environ.items() if name.startswith(given.inherit)}
        self._code = 0
        self._is_clean = True  # no command has left anything behind
        self._is_closed = False  # the ticket in hand gives the rest of its commands back

    def work(self) -> int:
        self._events.prepare()
        ticket = self._first_ticket()
        leave_at = time.monotonic() + self._pass.carries_for
        while ticket:
            self._run_ticket(ticket)
            carries_on = tickets.is_shared(self._lane) and time.monotonic() < leave_at
            if carries_on:  # otherwise the hook rings
                self._ring()
            ticket.close()
            ticket = self._next_ticket() if carries_on else None
        if self._is_clean:
            self._events.release_keeper()
        return self._code

    def _may_go_on(self) -> bool:
        return self._is_clean and not self._events.stop_asked and passes.is_valid(self._home, self._token)

    def _claim_one(self, found: dict[str, str]) -> claims.OpenTicket | None:
        for token in claims.candidates(self._home, self._queue, self._lane, found):
            if ticket := claims.claim(self._home, token, self._claim, count_slots=self._pass.at_home):
                return ticket
        return None

    def _first_ticket(self) -> claims.OpenTicket | None:
        """The spooler has given this worker its turn, so it waits for a slot rather than give way."""
        while self._may_go_on():
            found = tickets.stages(f"{self._home}/tickets")
            if self._pass.at_home and claims.is_out_of_turn(self._home, self._token, found):
                return None
            try:
                return self._claim_one(found)
            except claims.NoRoom:
                self._events.wait(SLOT_POLL)
        return None

    def _next_ticket(self) -> claims.OpenTicket | None:
        begun = time.monotonic()
        while self._may_go_on() and (waited := time.monotonic() - begun) < LINGER:
            found = tickets.stages(f"{self._home}/tickets")
            if claims.must_give_way(self._home, self._queue, self._lane, found):
                return None
            try:
                if ticket := self._claim_one(found):
                    return ticket
            except claims.NoRoom:
                return None
            time.sleep(0.0002 + waited / 20)
        return None

    def _run_ticket(self, ticket: claims.OpenTicket) -> None:
        self._is_closed = False
        give_back_at = time.monotonic() + LONGEST_TICKET
        started = 0
        for command in ticket.commands:
            is_late = command.deadline is not None and time.time() > command.deadline
            if is_late or not self._may_go_on():
                break
            execution = Execution(command, ticket, self._events, lambda log: self._announce(ticket, log))
            result = execution.run(self._inherited)
            ticket.add_result(result)
            started += 1
            self._code = result.code
            self._is_clean = not self._events.has_leftovers()
            if self._is_closed or time.monotonic() > give_back_at:
                break
        ticket.add(tickets.Closed())
        ticket.finish(tickets.DONE if started == len(ticket.commands) else tickets.PARTIAL)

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
        self._ring()

    def _ring(self) -> None:
        if self._pass.at_home:
            _ring(self._home)


def _ring(home: str) -> None:
    try:
        wakeup.ring(home)
    except OSError:  # the hook or the next tick will do
        return
