"""Lists each job's files in a child process, so that a dead mount cannot hang the tick.

That process keeps its result's file locked. So one that hangs gets no company, and a slow one's result is used later.
"""

import fcntl
import marshal
import os
import select
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import wcmatch.glob  # noqa: F401 - loaded once, and not by each process

from tsbridge.home import Home
from tsbridge.runner import records, wakeup
from tsbridge.scheduler.triggers import folders
from tsbridge.scheduler.triggers.folders import EVERYWHERE, Listing, Watch

PATIENCE = 5.0  # of a tick, with all its jobs' folders


class Look(NamedTuple):
    began_at: float
    ended_at: float
    listing: Listing


def look_at_all(home: Home, watches: Mapping[int, Watch]) -> dict[int, Look | None]:
    """By job. None means that an earlier tick's process is still at it. One that has only just begun is left out."""
    paths = {job: f"{home.path}/output/listing.{job}" for job in watches}
    busy = set()
    has_ended, kept_by_children = os.pipe()
    for job, path in paths.items():
        with open(records.private(path, os.O_RDWR | os.O_CREAT), "rb") as result:
            if not _try_lock(result.fileno()):
                busy.add(job)
            elif not result.read(1):
                _start(watches[job], home.now(), result.fileno(), kept_by_children)
    os.close(kept_by_children)
    select.select([has_ended], [], [], PATIENCE)
    os.close(has_ended)
    found: dict[int, Look | None] = dict.fromkeys(busy)
    for job in paths.keys() - busy:
        if look := _take(paths[job], watches[job]):
            found[job] = look
    return found


def _try_lock(fd: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _take(path: str, watch: Watch) -> Look | None:
    with open(path, "r+b") as result:
        if not _try_lock(result.fileno()):
            return None
        data = result.read()
        os.unlink(path)
    with suppress(EOFError, ValueError):  # its writer was killed
        patterns, began_at, ended_at, listing = marshal.loads(data)
        if patterns == watch.patterns:
            return Look(began_at, ended_at, Listing(*listing))
    return None


def _start(watch: Watch, now: float, result: int, pipe: int) -> None:
    """It keeps nothing of the tick's but these two descriptors, and is nobody's child."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        wakeup.leave_caller()
        for fd in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, result, pipe}:
            with suppress(OSError):
                os.close(fd)
        if not os.fork():
            _write_listing(watch, now, result)
    finally:
        os._exit(0)


def _write_listing(watch: Watch, now: float, result: int) -> None:
    begun = time.monotonic()
    try:
        listing = folders.list_files(watch)
    except Exception as error:  # which nobody else would hear of
        listing = Listing({}, {EVERYWHERE: str(error)}, watch.mounts)
    ended_at = now + (time.monotonic() - begun) // 1
    with open(result, "wb") as file:
        file.write(marshal.dumps((watch.patterns, now, ended_at, tuple(listing))))
