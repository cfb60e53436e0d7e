"""One file for each hand-over: a list of commands for one worker, which adds what becomes of them.

Its name only ever moves forward. A worker claims `TOKEN.ticket` by renaming it, and the scheduler revokes it by
renaming it. Only one of them can succeed, and that is why no attempt starts twice.

A token is its worker's name, `QUEUE.RANDOM`, and one more part.
"""

import fcntl
import os

from tsbridge.runner import processes, records
from tsbridge.runner.lean import Record

WORKER = "bin/worker"  # what a spooler runs, relative to the home, with the worker's name as its argument

DRAFT = "draft"  # it is being written, or its worker is being enqueued
WAITING = "ticket"
REVOKED = "revoked"  # its worker has yet to be taken out of the spooler
RUNNING = "running"
PARTIAL = "partial"  # it was revoked too late, so only the commands that had not started are left out
DONE = "done"
UNCLAIMED_STAGES = (DRAFT, WAITING)
CLAIMED_STAGES = (RUNNING, PARTIAL, DONE)  # in the order of the renames, so that none can slip between two looks

ROOM = 700  # bytes set aside for the worker's records of each command, so that a result needs no free space

# Why a command did not simply run to its end.
TIMED_OUT = "timeout"
SIGNALLED = "signal"
CANNOT_START = "start"
FILE_CHANGED = "file"
BAD_LIST = "list"
NOT_WANTED = "only_if"  # its `only_if` did not exit with 0


class Command(Record):
    """One attempt, with all that a worker needs to run it."""

    run: int
    argv: list[str]
    only_if: list[str] | None
    cwd: str
    env: dict[str, str]
    env_file: str | None
    variables: dict[str, str]  # these override the `env_file`
    stdin: str | None
    timeout: float | None
    grace: float
    deadline: float | None
    max_output: int
    is_step: bool  # it gets a scratch directory
    secrets: list[str] = []  # noqa: RUF012 - these are masked along with the values of the `env_file`
    file: tuple[str, str] | None = None  # the path and the stamp of a file that must not have changed
    file_may_be_gone: bool = False  # an earlier try may have moved it
    watched_file: str | None = None  # the result says whether this changed while the command ran
    list_file: str | None = None  # its standard output is the list of a `for_each`, which goes here
    ok_codes: tuple[int, ...] = ()  # besides 0; only after a success does an output count without its newline


class Terms(Record):
    """What a worker needs to know of where it runs. It ends the list of commands, and so shows that that is whole."""

    ts_id: int | None
    at_home: bool  # on the home's own machine, where the worker counts the slots and wakes the scheduler
    inherit: tuple[str, ...]  # prefixes of the variables that the spooler sets for the command
    lifetime: float  # the worker's age up to which it may be given another ticket; with 0 it leaves at once
    options: tuple[str, ...] = ()  # the queue's options that the worker was enqueued with


class Claim(Record):
    worker: str | None  # the identity of the worker's process
    worker_token: str  # the worker's name
    ts_id: int | None


class Starting(Record):
    """It is written before the command starts, so a command without one has not."""

    run: int
    time: float
    marks: dict[str, str]  # variables by which the command can be found until `Spawned` follows


class Spawned(Record):
    process: str | None  # the identity of the command's process


class Result(Record):
    run: int
    started: float
    ended: float
    code: int  # minus the signal, if one ended it
    cause: str | None = None
    fault: str | None = None  # why it could not start, or why its outputs were refused
    cpu_time: float | None = None
    peak_memory: int | None = None
    size: int = 0
    dropped: int = 0
    output: bytes = b""  # all of it, or its ends
    has_log: bool = False
    outputs: dict[str, str] | None = None  # the whole and valid lines, however it ended
    file_changed: bool = False
    items: int | None = None  # how many its list has
    secrets: list[str] | None = None  # those of the command's secrets that occur in its outputs


class Closed(Record):
    """The worker will start no further command of this ticket."""

    is_reusable: bool = False  # it may be given another


KINDS = (Command, Terms, Claim, Starting, Spawned, Result, Closed)


def new_worker(queue: str) -> str:
    return f"{queue}.{os.urandom(6).hex()}"


def first_token(worker: str) -> str:
    return f"{worker}.0"


def later_token(worker: str) -> str:
    return f"{worker}.{os.urandom(4).hex()}"


def worker_of(token: str) -> str:
    return token.rpartition(".")[0]


def queue_of(token_or_worker: str) -> str:
    return token_or_worker.partition(".")[0]


def path(home: str, token: str, stage: str) -> str:
    return f"{home}/tickets/{token}.{stage}"


def log_name(token: str, run: int) -> str:
    """The file in `logs` that has a command's output while it runs, and afterwards if there is much."""
    return f"{token}.{run}.log"


def outputs_path(home: str, token: str, run: int) -> str:
    """A command's $TSBRIDGE_OUTPUT."""
    return f"{home}/output/{token}.{run}.values"


def stages(home: str, prefix: str = "") -> dict[str, str]:
    """The stage of each ticket by its token, or only of those of one queue or worker."""
    names = (name.rpartition(".") for name in os.listdir(f"{home}/tickets") if name.startswith(prefix))
    return {token: stage for token, _, stage in names if token}


def announce(home: str, token: str) -> None:
    """A new worker waits for a ticket that has been announced."""
    os.close(records.private(path(home, token, DRAFT), os.O_CREAT))


def write(home: str, token: str, commands: list[Command], terms: Terms) -> None:
    """It appears whole or not at all, since its worker is looking for it."""
    draft = path(home, token, DRAFT)
    content = [*map(records.pack, commands), records.pack(terms), bytes(ROOM * (len(commands) + 1))]
    with open(draft, "wb", opener=records.private) as file:
        file.write(b"".join(content))
    os.rename(draft, path(home, token, WAITING))


def revoke(home: str, token: str) -> bool:
    """True proves that no command has started, or ever will, under this token."""
    return any(records.rename(path(home, token, stage), path(home, token, REVOKED)) for stage in UNCLAIMED_STAGES)


def revoke_the_rest(home: str, token: str) -> None:
    """For a ticket that is claimed. Its worker finishes the command that it has started, and starts no other."""
    records.rename(path(home, token, RUNNING), path(home, token, PARTIAL))


def discard(home: str, token: str) -> None:
    """Once all that a claimed ticket says is in the database."""
    for stage in CLAIMED_STAGES:
        if records.remove(path(home, token, stage)):
            return


class Ticket:
    """What a ticket's file says now. One that is unclaimed or damaged has no claim."""

    def __init__(self, worker_alive: bool) -> None:
        self.worker_alive = worker_alive
        self.commands: dict[int, Command] = {}
        self.terms: Terms | None = None
        self.claim: Claim | None = None
        self.current: Starting | None = None  # the command that has started and has no result
        self.process: str | None = None  # that command's identity
        self.results: dict[int, Result] = {}
        self.closed: Closed | None = None

    def add(self, record: Record) -> None:
        if isinstance(record, Command):
            self.commands[record.run] = record
        elif isinstance(record, Terms):
            self.terms = record
        elif isinstance(record, Claim):
            self.claim = record
        elif isinstance(record, Starting):
            self.current = record
        elif isinstance(record, Spawned):
            self.process = record.process
        elif isinstance(record, Result):
            self.results[record.run] = record
            self.current = None
            self.process = None
        elif isinstance(record, Closed):
            self.closed = record

    @property
    def is_up_to_date(self) -> bool:
        """After a reboot, or from another machine, the last records may be missing."""
        return bool(self.claim and self.claim.worker and self.claim.worker.startswith(processes.boot()))

    def orphan(self) -> int | None:
        """The pid of a command that has outlived its worker."""
        if self.worker_alive or self.current is None or not self.is_up_to_date:
            return None
        return processes.pid_of(self.process) or self._find_by_marks(self.current)

    def _find_by_marks(self, current: Starting) -> int | None:
        if self.process is None and current.marks:
            return processes.find_command(current.marks)
        return None

    @property
    def is_finished(self) -> bool:
        """Its worker has added all that it will."""
        return self.closed is not None and self.current is None

    @property
    def is_alive(self) -> bool:
        return self.worker_alive or self.orphan() is not None


def is_locked(fd: int) -> bool:
    """A worker keeps its ticket locked for as long as it lives."""
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def look(home: str, token: str, at: tuple[str, ...] = CLAIMED_STAGES) -> Ticket | None:
    """None if the ticket is at none of these stages."""
    for stage in at:
        try:
            with open(path(home, token, stage), "rb", buffering=0) as file:
                # The lock is tried first: once it is free, the records are final.
                ticket = Ticket(worker_alive=is_locked(file.fileno()))
                data = records.read_all(file.fileno())
        except FileNotFoundError:
            continue
        for record, _ in records.unpack(data, KINDS):
            ticket.add(record)
        return ticket
    return None
