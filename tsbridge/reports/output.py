"""Reads a run's output, from wherever it is at the moment."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from tsbridge.db.access import session
from tsbridge.db.models import Attempt, Run
from tsbridge.errors import NotFound
from tsbridge.home import Home
from tsbridge.jobs import definitions as spec
from tsbridge.runner import output, tickets
from tsbridge.runner import wakeup as wake
from tsbridge.runner.secrets import Masker

POLL = 0.2


def step_of(run: Run, name: str) -> Run:
    name = spec.step_name(run.spec, name)
    number = (run.progress or {}).get("steps", {}).get(name, {}).get("run")
    if not (step := number and Run.get_or_none(Run.id == number)):
        raise NotFound(f"the step {name} of run {run.id} has not started")
    return step


def read(home: Home, run: Run, attempt: int | None, follow: bool) -> Iterator[bytes]:
    """One attempt, by default the latest that has started. Following goes on through retries, until the run ends."""
    if attempt is not None and attempt not in range(run.attempt if "steps" in run.spec else 1, run.attempt + 1):
        raise NotFound(f"run {run.id} has no attempt {attempt!r} with output")
    if "steps" in run.spec:
        yield from _steps(home, run, follow)
        return
    number = attempt or max(1, run.attempt - (run.started_at is None))
    while True:
        yield from _attempt(home, run.id, number, follow)
        with session(home):
            if attempt or not follow or Run.get_by_id(run.id).attempt == number:
                return
        number += 1


def _steps(home: Home, run: Run, follow: bool) -> Iterator[bytes]:
    last = 0
    while True:
        with session(home):
            run = Run.get_by_id(run.id)
            ids = [step["run"] for step in (run.progress or {}).get("steps", {}).values() if step.get("run", 0) > last]
            steps = list(Run.select().where(Run.id << ids).order_by(Run.id))
            ended = [step.id for step in steps if step.ended_at and not step.slotless]
            kept = {
                attempt.run: attempt for attempt in Attempt.select().where(Attempt.run << ended).order_by(Attempt.id)
            }
        for step in steps:
            yield f"==> {step.step} <==\n".encode()
            yield from output.read(home, kept[step.id]) if step.id in kept else read(home, step, None, follow)
            last = step.id
        if run.ended_at or not follow:
            return
        _pause(home)


def _attempt(home: Home, run_id: int, number: int, follow: bool) -> Iterator[bytes]:
    fed, sent, masker = 0, 0, None
    while True:
        with session(home):
            run = Run.get_by_id(run_id)
            kept = Attempt.get_or_none(Attempt.run == run_id, Attempt.number == number)
        if kept:
            yield from output.read(home, kept, sent)
            return
        if live := _open_live(home, run):
            with live[0] as file:
                for chunk in output.chunks(file, fed, live[1]):
                    masker = masker or Masker(live[2])
                    data = masker.feed(chunk)
                    fed, sent = fed + len(chunk), sent + len(data)
                    yield data
        if run.ended_at or not follow:
            return
        _pause(home)


def _open_live(home: Home, run: Run) -> tuple[BinaryIO, int, list[bytes]] | None:
    """The output file, its size and the secrets. These are read last: they are saved before any output is."""
    taken = tickets.look(home.path, run.token) if run.token else None
    if taken and ("command" in taken.status or "code" in taken.status):
        with suppress(FileNotFoundError):
            size = os.stat(path := f"{home.path}/output/{taken.status['output']}").st_size
            if taken := tickets.look(home.path, str(run.token)):
                return open(path, "rb"), size, taken.secrets
    return None


def _pause(home: Home) -> None:
    wake.wake(home.path)  # a result from another machine is picked up only while someone asks
    time.sleep(POLL)
