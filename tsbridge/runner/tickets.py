"""One file for each hand-over: a list of commands, to which the worker adds what becomes of them.

Its name only ever moves forward: `TOKEN.ticket`, `TOKEN.running`, and then `TOKEN.done` or `TOKEN.partial`. A worker
claims a ticket by renaming it, and the scheduler revokes it by removing it. Only one of them can succeed, and that is
why no attempt starts twice.

A token reads `QUEUE.LANE.PLACE.RANDOM`. A worker takes only tickets of its own lane, in the order of their places.
"""

import fcntl
import os

from tsbridge.runner import processes, records
from tsbridge.runner.lean import Record

WAITING = "ticket"
RUNNING = "running"
DONE = "done"
PARTIAL = "partial"  # done, but some of its commands never started
DRAFT = "draft"
CLAIMED_STAGES = (RUNNING, DONE, PARTIAL)  # in the order of the renames, so that none can slip between two looks

ONE_OFFS = "o"  # the lane of a queue's one-offs
ROOM = 700  # bytes set aside for the worker's records of each command, so that a result needs no free space

# Why a command did not simply run to its end.
TIMED_OUT = "timeout"
SIGNALLED = "signal"
CANNOT_START = "start"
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
    is_step: bool  # it gets a scratch directory, and a file for its outputs
    secrets: list[str] = []  # noqa: RUF012 - these are masked along with the values of the `env_file`
    ok_codes: tuple[int, ...] = ()  # besides 0; only after a success does an output count without its newline


class Listed(Record):
    """Ends the list of commands, and so shows that the list is whole."""


class Claim(Record):
    worker: str | None  # the identity of the worker's process
    worker_token: str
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
    outputs: dict[str, str] | None = None  # a step's whole and valid lines, however it ended
    secrets: list[str] | None = None  # those of the command's secrets that occur in its outputs


class Closed(Record):
    """The worker will start no further command of this ticket."""


KINDS = (Command, Listed, Claim, Starting, Spawned, Result, Closed)


def lane_of_run(run: int) -> str:
    return f"r{run}"


def lane_of_chain(chain: int) -> str:
    return f"c{chain}"


def is_shared(lane: str) -> bool:
    return lane == ONE_OFFS or lane.startswith("c")


def new_token(queue: str, lane: str, place: int) -> str:
    return f"{queue}.{lane}.{place:013x}.{os.urandom(4).hex()}"


def is_format_1(token: str) -> bool:
    """Release 0.1.0 wrote `QUEUE.RUN.RANDOM`."""
    return token.count(".") == 2


def queue_of(token: str) -> str:
    return token.partition(".")[0]


def lane_of(token: str) -> str:
    return token.split(".")[1]


def place_of(token: str) -> int:
    return int(token.split(".")[2], 16)


def run_of(token: str) -> int | None:
    """The run, if the token's lane is that of a single one."""
    if token.count(".") < 2:
        return None
    digits = lane_of(token).removeprefix("r")
    return int(digits) if digits.isdecimal() and len(digits) < 19 else None


def path(home: str, token: str, stage: str) -> str:
    return f"{home}/tickets/{token}.{stage}"


def log_name(token: str, run: int) -> str:
    """The file in `logs` that has a command's output while it runs, and afterwards if there is much."""
    return f"{token}.{run}.log"


def outputs_path(home: str, token: str, run: int) -> str:
    """A step's $TSBRIDGE_OUTPUT."""
    return f"{home}/output/{token}.{run}.values"


def stages(folder: str) -> dict[str, str]:
    """The stage of each token in a folder of tickets or of passes."""
    found = {}
    for name in os.listdir(folder):
        token, _, stage = name.rpartition(".")
        if token.count(".") >= 2:
            found[token] = stage
    return found


def in_line(found: dict[str, str], queue: str, stage: str) -> list[str]:
    """A queue's tokens at one stage, in the order of their places."""
    return sorted((token for token in found if found[token] == stage and queue_of(token) == queue), key=place_of)


def write(home: str, token: str, commands: list[Command]) -> None:
    """It appears whole or not at all, since a worker may be looking for its next ticket."""
    draft = path(home, token, DRAFT)
    content = [*map(records.pack, commands), records.pack(Listed()), bytes(ROOM * (len(commands) + 1))]
    with open(draft, "xb", opener=records.private) as file:
        file.write(b"".join(content))
    os.rename(draft, path(home, token, WAITING))


def is_waiting(home: str, token: str) -> bool:
    return os.access(path(home, token, WAITING), os.F_OK)


def revoke(home: str, token: str) -> bool:
    """True proves that no command has started, or ever will, under this token."""
    return records.remove(path(home, token, WAITING))


class ClaimedTicket:
    """What the file of a claimed ticket says now. A damaged one has no claim."""

    def __init__(self, worker_alive: bool) -> None:
        self.worker_alive = worker_alive
        self.commands: dict[int, Command] = {}
        self.claim: Claim | None = None
        self.current: Starting | None = None  # the command that has started and has no result
        self.process: str | None = None  # that command's identity
        self.results: dict[int, Result] = {}
        self.is_closed = False

    def add(self, record: Record) -> None:
        if isinstance(record, Command):
            self.commands[record.run] = record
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
            self.is_closed = True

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
    def is_alive(self) -> bool:
        return self.worker_alive or self.orphan() is not None


def is_locked(fd: int) -> bool:
    """A worker keeps its ticket locked for as long as it lives."""
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def look(home: str, token: str) -> ClaimedTicket | None:
    if is_format_1(token):
        from tsbridge.runner.format1 import look as look_at_format_1

        return look_at_format_1(home, token)
    for stage in CLAIMED_STAGES:
        try:
            with open(path(home, token, stage), "rb", buffering=0) as file:
                # The lock is tried first: once it is free, the records are final.
                ticket = ClaimedTicket(worker_alive=is_locked(file.fileno()))
                data = records.read_all(file.fileno())
        except FileNotFoundError:
            continue
        for record, _ in records.unpack(data, KINDS):
            ticket.add(record)
        return ticket
    return None
