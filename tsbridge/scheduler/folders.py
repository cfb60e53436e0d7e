"""Lists the files that match a job's `on_file`, in a process of its own, since a dead mount hangs whoever asks it.

That process keeps its result's file locked. So one that hangs gets no company, and a slow one's result is used later.
"""

import fcntl
import glob
import marshal
import os
import select
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from tsbridge.home import Home
from tsbridge.runner import records, wakeup

MOST_FILES = 500_000  # of one job
PATIENCE = 5.0  # of a tick, with all its jobs' folders


class Listing(NamedTuple):
    time: float
    patterns: tuple[str, ...]
    stamps: dict[bytes, str]  # by path
    faults: list[str]  # with any, a file that is not listed may still be there
    mounts: list[str]  # the mount points on the way to its files


class Watch(NamedTuple):
    patterns: tuple[str, ...]
    mounts: list[str]  # of the listing before


def list_all(home: Home, watches: Mapping[int, Watch]) -> dict[int, Listing | None]:
    """By job. None means that an earlier tick's process is still at it. One that has only just begun is left out."""
    paths = {job: f"{home.path}/output/files.{job}" for job in watches}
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
    found: dict[int, Listing | None] = dict.fromkeys(busy)
    for job in paths.keys() - busy:
        if (listing := _take(paths[job])) and listing.patterns == watches[job].patterns:
            found[job] = listing
    return found


def _try_lock(fd: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _take(path: str) -> Listing | None:
    with open(path, "r+b") as result:
        if not _try_lock(result.fileno()):
            return None
        data = result.read()
        os.unlink(path)
    with suppress(EOFError, ValueError):  # its writer was killed
        return Listing(*marshal.loads(data))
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
            begun = time.monotonic()
            stamps, faults, mounts = _list(watch)
            listed_at = now + (time.monotonic() - begun) // 1
            with open(result, "wb") as file:
                file.write(marshal.dumps((listed_at, watch.patterns, stamps, faults, mounts)))
    finally:
        os._exit(0)


def _list(watch: Watch) -> tuple[dict[bytes, str], list[str], list[str]]:
    stamps: dict[bytes, str] = {}
    faults: list[str] = []
    passed: set[str] = set()
    for pattern in watch.patterns:
        for path in _matches("/", pattern.strip("/").split("/"), faults, passed, must_exist=True):
            try:
                status = os.stat(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                faults.append(f"{path}: {error.strerror}")
                continue
            if stat.S_ISREG(status.st_mode):
                stamps[os.fsencode(path)] = records.stamp_of(status)
            if len(stamps) > MOST_FILES:
                return {}, [f"more than {MOST_FILES:,} files match"], watch.mounts
    mounts = {folder for folder in passed - {"/"} if os.path.ismount(os.path.realpath(folder))}
    unmounted = [folder for folder in watch.mounts if folder in passed - mounts and _is_empty(folder)]
    faults += [f"{folder}: it is no longer mounted; if that is meant, put any file in it" for folder in unmounted]
    return stamps, faults, sorted({*mounts, *unmounted})


def _is_empty(folder: str) -> bool:
    with suppress(OSError):
        return not os.listdir(folder)
    return True


def _matches(folder: str, parts: list[str], faults: list[str], passed: set[str], must_exist: bool) -> Iterator[str]:
    """As the shell's glob, which `glob` would not do: it takes a folder that it cannot read for an empty one."""
    passed.add(folder)
    part, *rest = parts
    is_plain = not glob.has_magic(part)
    names = [part]
    if not (is_plain and rest):
        try:
            names = [name for name in os.listdir(folder) if _is_match(name, part)]
        except OSError as error:
            if must_exist or not isinstance(error, FileNotFoundError | NotADirectoryError):
                faults.append(f"{folder}: {error.strerror}")
            return
    for name in names:
        if rest:
            yield from _matches(f"{folder}{name}/", rest, faults, passed, must_exist and is_plain)
        else:
            yield folder + name


def _is_match(name: str, part: str) -> bool:
    return fnmatchcase(name, part) and (part.startswith(".") or not name.startswith("."))
