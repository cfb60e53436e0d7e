"""One file for each hand-over, which only ever moves forward: `TOKEN.ticket`, `TOKEN.running`, `TOKEN.done`.

A worker takes a ticket by renaming it, and the engine takes it back by removing it. Only one of them can succeed,
and that is why no attempt starts twice. The first sector holds the worker's status and is overwritten in place,
so a result needs no free space. After it come the order (what to run) and the values to mask in the output.
"""

import fcntl
import posix

from tsbridge.runner import processes
from tsbridge.runner import records as frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STATUS_SIZE = 512
PROBE = 0  # the run that `doctor` sends a worker for
WORKER = "bin/worker"  # what a spooler runs, relative to the home, with the token as its argument


def new_token(queue: str, run: int) -> str:
    return f"{queue}.{run}.{posix.urandom(6).hex()}"


def run_of(token: str) -> int | None:
    parts = token.split(".")
    return int(parts[1]) if len(parts) == 3 and parts[1].isdecimal() and len(parts[1]) < 19 else None


def path(home: str, token: str, stage: str) -> str:
    return f"{home}/tickets/{token}.{stage}"


def write(home: str, token: str, order: "dict[str, Any]") -> None:
    with open(path(home, token, "ticket"), "xb", opener=frames.private) as file:
        file.write(frames.pack({}).ljust(STATUS_SIZE) + frames.pack(order))


def take_back(home: str, token: str) -> bool:
    """True proves that the command has not started and never will under this token."""
    return frames.remove(path(home, token, "ticket"))


def write_status(fd: int, status: "dict[str, Any]") -> None:
    posix.pwrite(fd, frames.pack(status), 0)


class Taken:
    """What the file of a taken ticket says now. `status` is empty if it is damaged."""

    def __init__(self, fd: int) -> None:
        # The lock is tried first: once it is free, the status is final.
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            self.minded = False
        except BlockingIOError:
            self.minded = True
        self.status: dict[str, Any] = {}
        self.secrets: list[bytes] = []
        try:
            self.status = frames.read(fd)[0]
            self.secrets = frames.read(fd, frames.read(fd, STATUS_SIZE)[1])[0]
        except frames.Damaged:
            pass

    @property
    def alive(self) -> bool:
        """The worker lives, or its command has outlived it."""
        return self.minded or processes.pid_of(self.status.get("command")) is not None


def look(home: str, token: str) -> Taken | None:
    for stage in ("running", "done"):  # in the order of the renames, so that none can slip between two looks
        try:
            with open(path(home, token, stage), "rb", buffering=0) as file:
                return Taken(file.fileno())
        except FileNotFoundError:
            continue
    return None
