"""For an application's unit tests: a scratch home that takes what is submitted, and runs nothing."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from tempfile import TemporaryDirectory
from unittest.mock import patch

from tsbridge import forks
from tsbridge.api.base import Base
from tsbridge.api.bridge import Bridge
from tsbridge.db import connection
from tsbridge.db.models import Run
from tsbridge.home import Home
from tsbridge.runner import wakeup
from tsbridge.text import local


@dataclass(frozen=True)
class Submitted:
    id: int
    job: str | None
    command: str | list[str] | None
    env: Mapping[str, str]  # with a job's parameters
    stdin: str | None
    cwd: str | None
    queue: str
    key: str | None
    batch: str | None
    due_at: datetime
    options: Mapping[str, object]  # all keys as they were written, such as `timeout`


class Scratch(Bridge):
    @property
    def submitted(self) -> list[Submitted]:
        """Every run that has been asked for, oldest first."""
        with self._opened():
            return [_submitted(run) for run in Run.select().order_by(Run.id)]


@contextmanager
def scratch() -> Iterator[Scratch]:
    """Meanwhile every `Bridge` uses the scratch home, whichever it was given, and so does a child's `tsbridge`."""
    with TemporaryDirectory(prefix="tsbridge-") as path, patch.object(Base, "home", Home(path)), _as_default(path):
        Home(path).open()
        try:
            with _never_woken(path):
                yield Scratch()
        finally:
            with forks.lock:
                connection.close()


@contextmanager
def _as_default(path: str) -> Iterator[None]:
    with patch.dict(os.environ, TSBRIDGE_HOME=path):
        os.environ.pop("TSBRIDGE_DB", None)
        yield


@contextmanager
def _never_woken(path: str) -> Iterator[None]:
    """Nobody starts a background process while its pipe is locked."""
    pipe = f"{path}/wake/{wakeup.CYCLE}"
    os.mkfifo(pipe, 0o600)
    with open(pipe, "r+b", buffering=0) as listener:
        fcntl.flock(listener, fcntl.LOCK_EX)
        yield


def _submitted(run: Run) -> Submitted:
    definition = run.definition
    return Submitted(
        id=run.id,
        job=run.job,
        command=definition.command,
        env={**definition.env, **(run.params or {}), **(run.variables or {})},
        stdin=definition.stdin,
        cwd=definition.cwd,
        queue=run.queue,
        key=run.key,
        batch=run.batch,
        due_at=local(run.due_at),
        options=definition.written,
    )
