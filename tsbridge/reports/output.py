"""Reads a run's output, from wherever it is at the moment. The worker has masked the secrets in it already."""

import os
from collections.abc import Iterator
from contextlib import suppress

from tsbridge.db import tuned
from tsbridge.db.models import Attempt, Run
from tsbridge.home import Home
from tsbridge.runner import tickets

CHUNK = 1 << 20
TAIL = 16 * 1024


def stored_attempt(run: int, number: int) -> Attempt | None:
    return tuned.ATTEMPT.first(run=run, number=number)


def latest_attempt(run: Run) -> int:
    """While a run waits for its retry, that is the one before."""
    return run.attempt if run.started_at is not None else max(1, run.attempt - 1)


def tail(home: Home, run: Run) -> bytes:
    """The end of the latest attempt's output, stored or live. The caller has the home open."""
    stored = stored_attempt(run.id, latest_attempt(run))
    if stored:
        return bytes(stored.output)[-TAIL:]
    with suppress(FileNotFoundError):
        if path := live_log(home, run):
            return b"".join(file_from(path, max(0, os.stat(path).st_size - TAIL)))
    return b""


def ends(run: Run) -> bytes:
    """What the database has of the last attempt that ended: all of its output, or the beginning and the end."""
    stored = tuned.LAST_ATTEMPTS.first(run=run.id, limit=1)
    return bytes(stored.output) if stored else b""


def live_log(home: Home, run: Run) -> str | None:
    return f"{home.path}/logs/{tickets.log_name(run.token, run.id)}" if run.token else None


def file_from(path: str, start: int, stop: int | None = None) -> Iterator[bytes]:
    """By default up to the size that it has now, so that a command which never stops printing holds up no reader."""
    with open(path, "rb") as file:
        if stop is None:
            stop = os.fstat(file.fileno()).st_size
        file.seek(start)
        while start < stop and (data := file.read(min(CHUNK, stop - start))):
            start += len(data)
            yield data
