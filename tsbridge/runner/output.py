"""Keeps an attempt's output: all of it in the database if it is small, or else its ends there and all in a log file."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from tsbridge.db.models import Attempt
from tsbridge.home import Home
from tsbridge.runner.secrets import Masker

END = 16 * 1024  # bytes kept of each end
CHUNK = 1 << 20


def keep(home: Home, name: str, log: str, secrets: Sequence[bytes] = ()) -> dict[str, Any]:
    """The attempt's columns for the file `output/NAME`. It may be called again, should the commit not follow."""
    source, target = f"{home.path}/output/{name}", f"{home.path}/logs/{log}"
    if not os.path.isfile(source) and not os.path.isfile(source := target):
        return {}
    with open(source, "r+b", buffering=0) as file:
        fd = file.fileno()
        size = os.fstat(fd).st_size  # what the command's background processes write after this is not its output
        if secrets:
            _mask(fd, size, secrets)
        if size <= 2 * END:
            return {"size": size, "output": os.pread(fd, size, 0)}
        cut = f"\n[... {size - 2 * END:,} bytes cut ...]\n".encode()
        ends = os.pread(fd, END, 0) + cut + os.pread(fd, END, size - END)
    os.rename(source, target)
    return {"size": size, "output": ends, "log": log}


def _mask(fd: int, size: int, secrets: Sequence[bytes]) -> None:
    masker, done = Masker(secrets), 0
    for offset in range(0, size, CHUNK):
        data = masker.feed(os.pread(fd, CHUNK, offset), last=offset + CHUNK >= size)
        if data != os.pread(fd, len(data), done):
            os.pwrite(fd, data, done)
        done += len(data)


def chunks(file: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    file.seek(start)
    while start < stop and (data := file.read(min(CHUNK, stop - start))):
        start += len(data)
        yield data


def read(home: Home, attempt: Attempt, start: int = 0) -> Iterator[bytes]:
    """The whole while its log file is here; otherwise the ends, marked as cut."""
    path = f"{home.path}/logs/{attempt.log}"
    if attempt.log and os.path.exists(path):
        with open(path, "rb") as file:
            yield from chunks(file, start, attempt.size)
    elif data := bytes(attempt.output)[start:]:
        yield data
