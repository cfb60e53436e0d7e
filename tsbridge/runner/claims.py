"""The worker's side of a ticket: finding the next, claiming it, and adding records to it."""

import fcntl
import os
import time

from tsbridge.runner import passes, records, tickets
from tsbridge.runner.lean import Record

GATE_WIDTH = 8  # the digits with which a queue's gate file begins, and which give its slots


class Damaged(Exception):
    """A ticket's list of commands is not whole."""


class OpenTicket:
    """A ticket that this process has locked."""

    def __init__(self, home: str, token: str, fd: int) -> None:
        self.home = home
        self.token = token
        self.commands: list[tickets.Command] = []
        self._fd = fd
        for record, end in records.unpack(records.read_all(fd), tickets.KINDS):
            if not isinstance(record, tickets.Command):
                self._end = end
                return
            self.commands.append(record)
        tickets.revoke(home, token)  # the scheduler will write it anew
        raise Damaged("the ticket is damaged: its checksum is wrong")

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

    def finish(self, stage: str) -> None:
        # If this fails, the scheduler has read the results and removed the file already.
        records.rename(tickets.path(self.home, self.token, tickets.RUNNING), tickets.path(self.home, self.token, stage))

    def close(self) -> None:
        self.sync()
        os.close(self._fd)


def _has_at(found: dict[str, str], queue: str, lane: str, stage: str) -> bool:
    return any(tickets.lane_of(token) == lane for token in tickets.in_line(found, queue, stage))


def candidates(home: str, queue: str, lane: str, found: dict[str, str]) -> list[str]:
    """The lane's waiting tickets, in order."""
    # What a partial ticket gave back is older than these, so the scheduler must first put it in line again.
    if _has_at(found, queue, lane, tickets.PARTIAL):
        return []
    return [token for token in tickets.in_line(found, queue, tickets.WAITING) if tickets.lane_of(token) == lane]


def must_give_way(home: str, queue: str, lane: str, found: dict[str, str]) -> bool:
    """Whether a ticket ahead of the lane's next one needs this slot for its own worker."""
    is_idle = not _has_at(found, queue, lane, tickets.WAITING)
    if is_idle and lane != tickets.ONE_OFFS and _has_at(found, queue, lane, tickets.DONE):
        return False  # the scheduler has yet to say whether the chain's next step goes first
    ahead = _lanes_ahead(queue, lane, found)
    if not ahead:
        return False
    workers = passes.stages(home)
    waiting = set(map(tickets.lane_of, tickets.in_line(workers, queue, passes.WAITING)))
    working = set(map(tickets.lane_of, tickets.in_line(workers, queue, passes.WORKING)))
    # A ticket is written before its worker's pass, so it may have none yet.
    return bool(ahead & waiting or ahead - working)


def is_out_of_turn(home: str, worker: str, found: dict[str, str]) -> bool:
    """For a new worker: whether a ticket ahead of its own was meant for a worker that has left since."""
    queue = tickets.queue_of(worker)
    ahead = _lanes_ahead(queue, tickets.lane_of(worker), found)
    if not ahead:
        return False
    workers = passes.stages(home)
    waiting = tickets.in_line(workers, queue, passes.WAITING)
    earlier = [token for token in waiting if tickets.place_of(token) < tickets.place_of(worker)]
    served = set(map(tickets.lane_of, earlier + tickets.in_line(workers, queue, passes.WORKING)))
    unserved = ahead - served
    if not unserved:
        return False
    # Its worker may just as well have run it and left, since the tickets were listed.
    return bool(unserved & _lanes_ahead(queue, tickets.lane_of(worker), tickets.stages(f"{home}/tickets")))


def _lanes_ahead(queue: str, lane: str, found: dict[str, str]) -> set[str]:
    ahead = set()
    for token in tickets.in_line(found, queue, tickets.WAITING):
        if tickets.lane_of(token) == lane:
            break
        ahead.add(tickets.lane_of(token))
    return ahead


class NoRoom(Exception):
    """The queue's slots are all taken."""


def claim(home: str, token: str, claim: tickets.Claim, count_slots: bool) -> OpenTicket | None:
    """Lock a ticket for life and rename it. None means that it was revoked, or that another worker has it."""
    queue = tickets.queue_of(token)
    with open(f"{home}/slots/{queue}", "a+b", buffering=0, opener=records.private) as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        if count_slots and not _has_room(home, queue, int(os.pread(gate.fileno(), GATE_WIDTH, 0))):
            raise NoRoom
        ticket = _lock_and_rename(home, token, claim)
    if ticket:
        records.sync(f"{home}/tickets")  # after a power cut, the ticket must not look unclaimed
    return ticket


def _lock_and_rename(home: str, token: str, claim: tickets.Claim) -> OpenTicket | None:
    waiting = tickets.path(home, token, tickets.WAITING)
    try:
        fd = os.open(waiting, os.O_RDWR)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        ticket = OpenTicket(home, token, fd)
        ticket.add(claim)
        os.rename(waiting, tickets.path(home, token, tickets.RUNNING))
    except (FileNotFoundError, BlockingIOError):
        os.close(fd)
        return None
    return ticket


def _has_room(home: str, queue: str, slots: int) -> bool:
    """ts counts slots too, but forgets the commands of a killed worker or of an earlier server."""
    running = tickets.in_line(tickets.stages(f"{home}/tickets"), queue, tickets.RUNNING)
    if len(running) < slots:
        return True
    claimed = [tickets.look(home, token) for token in running]
    return sum(1 for ticket in claimed if ticket and ticket.is_alive) < slots
