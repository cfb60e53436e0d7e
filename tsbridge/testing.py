"""For an application's unit tests: a scratch home that takes what is submitted, and runs nothing."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from tsbridge import forks
from tsbridge.api.base import Base, Which
from tsbridge.api.bridge import Bridge
from tsbridge.db import lookup
from tsbridge.db.backend import connection
from tsbridge.db.fields import db
from tsbridge.db.models import Attempt, Run
from tsbridge.home import Home
from tsbridge.jobs import values
from tsbridge.reports.history import RunInfo
from tsbridge.runner import tickets, wakeup
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission import admitting
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.dispatch import outcomes
from tsbridge.scheduler.dispatch.stops import Stopper
from tsbridge.scheduler.triggers import after
from tsbridge.states import State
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

    def finish(
        self,
        run: "Which | Submitted",
        exit_code: int = 0,
        output: bytes = b"",
        outputs: Mapping[str, str] | None = None,
    ) -> RunInfo:
        """End a run as if its command had ended so, with no further attempt. No alert is sent."""
        checks = {"exit_code": values.integer(0, 255), "outputs": values.variables}
        checked: dict[str, Any] = values.table({"exit_code": exit_code, "outputs": outputs or {}}, checks)
        values.require(isinstance(output, bytes), "output: must be bytes")
        with self._opened() as (home, host), db.atomic():
            found = lookup.find_run(host.name, run.id if isinstance(run, Submitted) else run, prefers_unfinished=True)
            values.require(found.ended_at is None, f"run {found.id} has ended already: {found.state}")
            cycle = Cycle(home, host)
            result = tickets.Result(run=found.id, started=cycle.now, ended=cycle.now, code=exit_code)
            outcome = outcomes.outcome_of(found, result)
            transitions.mark_queued([found], "scratch", None, cycle.now)
            transitions.mark_running(cycle, found, cycle.now)
            transitions.take_outputs(found, outcome, checked["outputs"], secrets=())
            transitions.forbid_retry(found)
            transitions.end_attempts(cycle, [(found, outcome, Attempt(size=len(output), output=output))])
            _follow_ends(cycle)
        return self.get(found.id)


def _end_cancelled(bridge: Base) -> None:
    """In place of waking the scheduler."""
    with bridge._opened() as (home, host), db.atomic():
        while Run.select().where(Run.stop == State.CANCELLED).exists():
            cycle = Cycle(home, host)
            Stopper(cycle).act()
            _follow_ends(cycle)


def _follow_ends(cycle: Cycle) -> None:
    """Make the runs that follow a success, and end those that can now never start."""
    for run in list(Run.select().where(Run.state == State.PENDING).order_by(Run.id)):
        found = admitting.blocker_of(cycle, run) if run.definition.after else None
        if found and found.is_for_good:
            admitting.block(cycle, run, found)
            cycle.renew_view()
    after.follow_ends(cycle)
    cycle.alerts.flush()


@contextmanager
def scratch() -> Iterator[Scratch]:
    """Meanwhile every `Bridge` uses the scratch home, whichever it was given, and so does a child's `tsbridge`."""
    with TemporaryDirectory(prefix="tsbridge-") as path, patch.object(Base, "home", Home(path)), _as_default(path):
        Home(path).open()
        try:
            with _never_woken(path), patch.object(Base, "_wake", _end_cancelled):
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
