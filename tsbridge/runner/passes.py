"""One file for each job in ts or Slurm. A worker may claim tickets only while it has its pass.

The scheduler makes `TOKEN.waiting` before it enqueues the worker, and fills it in afterwards. The worker renames it
to `TOKEN.working`, and removes it when it leaves. To make a worker give way, anyone may rename it to `TOKEN.leaving`.
"""

import os

from tsbridge.runner import records, tickets
from tsbridge.runner.lean import Record

WAITING = "waiting"
WORKING = "working"
LEAVING = "leaving"
WORKER = "bin/worker"  # what a spooler runs, relative to the home, with the pass's token as its argument


class Pass(Record):
    ts_id: int
    at_home: bool  # on the home's own machine, where the worker counts the slots and rings the scheduler
    inherit: tuple[str, ...]  # prefixes of the variables that the spooler sets for the command
    carries_for: float  # the seconds after which it claims no further ticket
    options: tuple[str, ...] = ()  # the queue's options that its worker was enqueued with


def path(home: str, token: str, stage: str) -> str:
    return f"{home}/workers/{token}.{stage}"


def stages(home: str) -> dict[str, str]:
    return tickets.stages(f"{home}/workers")


def create(home: str, token: str, stage: str = WAITING) -> None:
    os.close(records.private(path(home, token, stage), os.O_CREAT))


def fill_in(home: str, token: str, content: Pass) -> None:
    with open(path(home, token, WAITING), "r+b", buffering=0) as file:
        file.write(records.pack(content))


def is_blank(home: str, token: str) -> bool:
    """Whoever was enqueuing its worker has not finished, or has died."""
    try:
        return os.stat(path(home, token, WAITING)).st_size == 0
    except FileNotFoundError:
        return False


def read(home: str, token: str, stage: str = WAITING) -> Pass | None:
    """A pass, once it is filled in. Raises FileNotFoundError if it has been revoked or has moved on."""
    with open(path(home, token, stage), "rb", buffering=0) as file:
        data = file.read()
    for record, _ in records.unpack(data, [Pass]):
        if isinstance(record, Pass):
            return record
    return None


def look(home: str, token: str) -> Pass | None:
    """A pass in any stage. They are tried in the order in which it moves, so that a rename cannot hide it."""
    for stage in (WAITING, WORKING, LEAVING):
        try:
            return read(home, token, stage)
        except FileNotFoundError:
            continue
    return None


def take(home: str, token: str) -> bool:
    return records.rename(path(home, token, WAITING), path(home, token, WORKING))


def is_valid(home: str, token: str) -> bool:
    return os.access(path(home, token, WORKING), os.F_OK)


def revoke(home: str, token: str) -> bool:
    """True proves that the worker has claimed nothing, and never will."""
    return records.remove(path(home, token, WAITING))


def dismiss(home: str, token: str) -> None:
    """The worker finishes the command that it has started, and starts no other."""
    records.rename(path(home, token, WORKING), path(home, token, LEAVING))


def remove(home: str, token: str) -> bool:
    return any(records.remove(path(home, token, stage)) for stage in (WAITING, WORKING, LEAVING))
