"""Reads a run's output, from wherever it is at the moment. The worker has masked the secrets in it already."""

import os
from collections.abc import Iterator
from contextlib import suppress

from tsbridge.db import lookup
from tsbridge.db.models import Attempt, Run
from tsbridge.db.statements import Statement, given
from tsbridge.errors import NotFound
from tsbridge.home import Home
from tsbridge.reports.watching import Watch
from tsbridge.runner import tickets
from tsbridge.states import SkippedBy

CHUNK = 1 << 20
TAIL = 16 * 1024

_ATTEMPT = Statement(
    Attempt, lambda: Attempt.select().where(Attempt.run == given("run"), Attempt.number == given("number"))
)
_STEPS = Statement(
    Run,
    lambda: Run.select().where(
        Run.parent == given("chain"), Run.parent_attempt == given("attempt"), Run.id > given("after")
    ),
)


def step_of(chain: Run, name: str) -> Run:
    name = chain.definition.step_name(name)
    for row in _steps_after(chain.id, chain.attempt, 0):
        if row.step == name and (step := _with_output(row)):
            return step
    raise NotFound(f"the step {name} of run {chain.id} has not started")


def _steps_after(chain: int, attempt: int, after: int) -> list[Run]:
    return sorted(_STEPS.rows(chain=chain, attempt=attempt, after=after), key=lambda step: step.id)


def _with_output(step: Run) -> Run | None:
    """A step that was kept has its output with the run that did the work. One that was marked has none."""
    if step.cause is None or not step.cause.is_preset:
        return step
    kept: Run | None = Run.get_or_none(Run.id == step.cause.kept_from)
    return kept


def _latest_attempt(run: Run) -> int:
    """While a run waits for its retry, that is the one before."""
    return run.attempt if run.started_at is not None else max(1, run.attempt - 1)


def tail(home: Home, run: Run) -> bytes:
    """The end of the latest attempt's output, stored or live. The caller has the home open."""
    stored = _ATTEMPT.first(run=run.id, number=_latest_attempt(run))
    if stored:
        return bytes(stored.output)[-TAIL:]
    with suppress(FileNotFoundError):
        if path := _live_log(home, run):
            return b"".join(_file_from(path, max(0, os.stat(path).st_size - TAIL)))
    return b""


def ends(run: Run) -> bytes:
    """What the database has of the last attempt that ended: all of its output, or the beginning and the end."""
    stored = Attempt.select().where(Attempt.run == run.id).order_by(Attempt.id.desc()).first()
    return bytes(stored.output) if stored else b""


def read(watch: Watch, run: Run, attempt: int | None, follow: bool) -> Iterator[bytes]:
    """One attempt, by default the latest that has started. Following goes on through retries, until the run ends."""
    if attempt is not None and attempt not in range(1, run.attempt + 1):
        raise NotFound(f"run {run.id} has no attempt {attempt!r} with output")
    return _Reader(watch, follow).attempts(run, attempt or _latest_attempt(run), go_on=follow and attempt is None)


class _Reader:
    def __init__(self, watch: Watch, follow: bool) -> None:
        self._home = watch.home
        self._follow = follow
        self._watch = watch

    def attempts(self, run: Run, number: int, go_on: bool) -> Iterator[bytes]:
        read_attempt = self._of_chain if run.definition.is_chain else self._of_command
        while True:
            yield from read_attempt(run.id, number)
            if not go_on or self._watch.read(lookup.run_by_id, run.id).attempt == number:
                return
            number += 1

    def _of_chain(self, chain_id: int, number: int) -> Iterator[bytes]:
        last = 0
        while True:
            chain = self._watch.read(lookup.run_by_id, chain_id)
            for row in self._watch.read(_steps_after, chain_id, number, last):
                last = row.id
                step = self._watch.read(_with_output, row)
                if step is not None and step.skipped_by != SkippedBy.DEPENDENCY:
                    note = "" if step.id == row.id else f" (kept from run {step.parent})"
                    yield f"==> {step.step}{note} <==\n".encode()
                    yield from self.attempts(step, _latest_attempt(step), go_on=self._follow)
            if self._is_over(chain, number):
                return
            self._watch.pause()

    def _of_command(self, run_id: int, number: int) -> Iterator[bytes]:
        sent = 0
        while True:
            run, stored = self._watch.read(_run_and_attempt, run_id, number)
            if stored:
                yield from _stored_from(self._home, stored, sent)
                return
            if run.attempt == number and (path := _live_log(self._home, run)):
                with suppress(FileNotFoundError):  # it has printed nothing yet, or has just ended
                    for chunk in _file_from(path, sent):
                        sent += len(chunk)
                        yield chunk
            if self._is_over(run, number):
                return
            self._watch.pause()

    def _is_over(self, run: Run, number: int) -> bool:
        return not self._follow or run.ended_at is not None or run.attempt > number


def _run_and_attempt(run: int, number: int) -> tuple[Run, Attempt | None]:
    """In this order: if the run has ended, its attempt is sure to be found."""
    return lookup.run_by_id(run), _ATTEMPT.first(run=run, number=number)


def _live_log(home: Home, run: Run) -> str | None:
    return f"{home.path}/logs/{tickets.log_name(run.token, run.id)}" if run.token else None


def _stored_from(home: Home, attempt: Attempt, start: int) -> Iterator[bytes]:
    """The whole while its log file is here; otherwise the ends, marked as cut."""
    if attempt.log:
        with suppress(FileNotFoundError):
            yield from _file_from(f"{home.path}/logs/{attempt.log}", start, attempt.size)
            return
    if data := bytes(attempt.output)[start:]:
        yield data


def _file_from(path: str, start: int, stop: int | None = None) -> Iterator[bytes]:
    """By default up to the size that it has now, so that a command which never stops printing holds up no reader."""
    with open(path, "rb") as file:
        if stop is None:
            stop = os.fstat(file.fileno()).st_size
        file.seek(start)
        while start < stop and (data := file.read(min(CHUNK, stop - start))):
            start += len(data)
            yield data
