"""Streams a run's output, across its steps and attempts, and follows it while it grows."""

from collections.abc import Iterator
from contextlib import suppress

from tsbridge.api.run.polling import Polling
from tsbridge.db import lookup
from tsbridge.db.models import Attempt, Run
from tsbridge.db.reads import steps_of
from tsbridge.errors import NotFound
from tsbridge.home import Home
from tsbridge.monitor.alerts.messages import heading_of
from tsbridge.reports.output import file_from, latest_attempt, live_log, stored_attempt
from tsbridge.states import SkippedBy

ROWS_AT_ONCE = 200


def step_of(chain: Run, name: str) -> Run:
    name = chain.definition.step_name(name)
    for row in steps_of(chain):
        if row.step == name and (step := _with_output(row)):
            return step
    raise NotFound(f"the step {name} of run {chain.id} has not started")


def _steps_after(chain: int, attempt: int, after: int) -> list[Run]:
    """The next few of its steps or items."""
    later = Run.select().where(Run.parent == chain, Run.parent_attempt == attempt, Run.id > after)
    return list(later.order_by(Run.id).limit(ROWS_AT_ONCE))


def _with_output(step: Run) -> Run | None:
    """A step that was kept has its output with the run that did the work. One that was marked has none."""
    if step.cause is None or not step.cause.is_preset:
        return step
    kept: Run | None = Run.get_or_none(Run.id == step.cause.kept_from)
    return kept


def read(watch: Polling, run: Run, attempt: int | None, follow: bool) -> Iterator[bytes]:
    """One attempt, by default the latest that has started. Following goes on through retries, until the run ends."""
    watch.awaited = [run.id]
    yield from _OutputReader(watch, follow).attempts(
        run, attempt or latest_attempt(run), go_on=follow and attempt is None
    )


class _OutputReader:
    def __init__(self, watch: Polling, follow: bool) -> None:
        self._home = watch.home
        self._follow = follow
        self._watch = watch

    def attempts(self, run: Run, number: int, go_on: bool) -> Iterator[bytes]:
        read_attempt = self._of_chain if run.has_parts else self._of_command
        while True:
            yield from read_attempt(run.id, number)
            if not go_on or self._watch.read(lookup.run_by_id, run.id).attempt == number:
                return
            number += 1

    def _of_chain(self, chain_id: int, number: int) -> Iterator[bytes]:
        last = 0
        while True:
            chain = self._watch.read(lookup.run_by_id, chain_id)
            rows = self._watch.read(_steps_after, chain_id, number, last)
            for row in rows:
                last = row.id
                step = self._watch.read(_with_output, row)
                if step is not None and step.skipped_by != SkippedBy.DEPENDENCY:
                    note = "" if step.id == row.id else f" (kept from run {step.parent})"
                    yield f"==> {heading_of(step)}{note} <==\n".encode()
                    yield from self.attempts(step, latest_attempt(step), go_on=self._follow)
            if rows:
                continue
            if self._is_over(chain, number):
                return
            self._watch.sleep()

    def _of_command(self, run_id: int, number: int) -> Iterator[bytes]:
        sent = 0
        while True:
            run, stored = self._watch.read(_run_and_attempt, run_id, number)
            if stored:
                yield from _stored_from(self._home, stored, sent)
                return
            if run.attempt == number and (path := live_log(self._home, run)):
                with suppress(FileNotFoundError):  # it has printed nothing yet, or has just ended
                    for chunk in file_from(path, sent):
                        sent += len(chunk)
                        yield chunk
            if self._is_over(run, number):
                return
            self._watch.sleep()

    def _is_over(self, run: Run, number: int) -> bool:
        return not self._follow or run.ended_at is not None or run.attempt > number


def _run_and_attempt(run: int, number: int) -> tuple[Run, Attempt | None]:
    """In this order: if the run has ended, its attempt is sure to be found."""
    return lookup.run_by_id(run), stored_attempt(run, number)


def _stored_from(home: Home, attempt: Attempt, start: int) -> Iterator[bytes]:
    """The whole while its log file is here; otherwise the ends, marked as cut."""
    if attempt.log:
        with suppress(FileNotFoundError):
            yield from file_from(f"{home.path}/logs/{attempt.log}", start, attempt.size)
            return
    if data := bytes(attempt.output)[start:]:
        yield data
