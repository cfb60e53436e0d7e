"""How a worker claims a ticket, and appends its results to it."""

import fcntl
import os
import time

from tsbridge.runner import records, tickets
from tsbridge.runner.lean import Record

GATE_WIDTH = 8  # the digits with which a queue's gate file begins, and which give its slots


class DamagedTicket(Exception):
    """A ticket's list of commands is not whole."""


class NoRoom(Exception):
    """The queue's slots are all taken."""


class OpenTicket:
    """A ticket that this process has locked."""

    def __init__(self, home: str, token: str, fd: int) -> None:
        self.home = home
        self.token = token
        self.commands: list[tickets.Command] = []
        self._fd = fd
        for record, end in records.unpack(records.read_all(fd), tickets.KINDS):
            if isinstance(record, tickets.Command):
                self.commands.append(record)
            elif isinstance(record, tickets.Terms):
                self.terms = record
                self._end = end
                return
        tickets.revoke(home, token)  # the scheduler will write it anew
        raise DamagedTicket("the ticket is damaged: its checksum is wrong")

    def add(self, record: Record) -> None:
        data = records.pack(record)
        if os.pwrite(self._fd, data, self._end) < len(data):
            raise OSError("the disk is full")
        self._end += len(data)

    def add_result(self, result: tickets.Result) -> None:
        """Keep the result, and the slot, until the home takes it. On a full disk the output gives way."""
        try:
            self.add(result)
            return
        except OSError:
            result.output = b""
            if not result.has_log:
                result.dropped += result.size
                result.size = 0
        while True:
            try:
                self.add(result)
                return
            except OSError:
                time.sleep(1)

    def sync(self) -> None:
        os.fsync(self._fd)

    def is_in_force(self) -> bool:
        return os.access(tickets.path(self.home, self.token, tickets.RUNNING), os.F_OK)

    def finish(self, is_reusable: bool) -> None:
        self.add(tickets.Closed(is_reusable=is_reusable))
        # This fails if the rest was revoked, or the scheduler has read the results and removed the file already.
        records.rename(*(tickets.path(self.home, self.token, stage) for stage in (tickets.RUNNING, tickets.DONE)))

    def close(self) -> None:
        os.close(self._fd)


def claim(home: str, token: str, identity: str | None) -> OpenTicket | None:
    """Lock a ticket for life and rename it. None means that it was revoked."""
    queue = tickets.queue_of(token)
    waiting = tickets.path(home, token, tickets.WAITING)
    try:
        fd = os.open(waiting, os.O_RDWR)
    except FileNotFoundError:
        return None
    fcntl.flock(fd, fcntl.LOCK_EX)
    ticket = OpenTicket(home, token, fd)
    with open(f"{home}/slots/{queue}", "a+b", buffering=0, opener=records.private) as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        if ticket.terms.at_home and not _has_room(home, queue, int(os.pread(gate.fileno(), GATE_WIDTH, 0))):
            ticket.close()
            raise NoRoom
        ticket.add(tickets.Claim(worker=identity, worker_token=tickets.worker_of(token), ts_id=ticket.terms.ts_id))
        if not records.rename(waiting, tickets.path(home, token, tickets.RUNNING)):
            ticket.close()
            return None
    records.sync(f"{home}/tickets")  # after a power cut, the ticket must not look unclaimed
    return ticket


def _has_room(home: str, queue: str, slots: int) -> bool:
    """ts counts slots too, but forgets the commands of a killed worker or of an earlier server."""
    stages = tickets.stages(home, f"{queue}.")
    running = [token for token, stage in stages.items() if stage in (tickets.RUNNING, tickets.PARTIAL)]
    if len(running) < slots:
        return True
    claimed = [tickets.look(home, token) for token in running]
    return sum(1 for ticket in claimed if ticket and ticket.is_alive and not ticket.is_finished) < slots
