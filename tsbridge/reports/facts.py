"""The labelled facts about one run, which `show` and the page both give."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tsbridge.db import batches
from tsbridge.db.models import Run
from tsbridge.monitor.alerts import durations
from tsbridge.reports.history import AttemptInfo, assignments
from tsbridge.states import State
from tsbridge.text import counted, size_in_words, span

Clock = Callable[[float], str]  # writes a time


class Fact(NamedTuple):
    label: str
    text: str | None
    is_private: bool = False  # it is the user's own text, which `report --no-output` leaves out


def facts_of(run: Run, attempts: list[AttemptInfo], now: float, clock: Clock) -> list[Fact]:
    """Only those that apply to it."""
    found = [*_what(run), *_when(run, now, clock), *_cost(run, attempts), *_afterwards(run)]
    return [fact for fact in found if fact.text]


def usual_duration(run: Run) -> float | None:
    if run.batch is not None:
        return batches.usual_in_batch(run.host, run.batch)
    return durations.usual_duration(durations.stats_of(run))


def _what(run: Run) -> Iterator[Fact]:
    yield Fact("Job", run.owner)
    yield Fact("About", run.definition.description)
    yield Fact("Step", run.step and f"{run.step} of run {run.parent}")
    yield Fact("Batch", run.batch and f"{run.batch}, number {run.position}")
    yield Fact("Item", run.item, is_private=True)
    yield Fact("Key", run.key, is_private=True)
    yield Fact("Command", run.definition.command_line, is_private=True)
    yield Fact("Params", assignments(run.params or {}), is_private=True)
    yield Fact("File", run.file, is_private=True)
    yield Fact("After", _run(run.caused_by))
    yield Fact("Directory", run.definition.cwd, is_private=True)
    yield Fact("Queue", f"{run.queue} on {run.host}" + ("" if run.ts_id is None else f", ts id {run.ts_id}"))


def _when(run: Run, now: float, clock: Clock) -> Iterator[Fact]:
    yield Fact("Due", clock(run.due_at) + (f", the first of {counted(run.times, 'time')}" if run.times > 1 else ""))
    if run.waited_for and run.state not in (State.PENDING, State.QUEUED):
        yield Fact("Waited", f"for {run.waited_for}")
    if run.started_at is not None:
        yield Fact("Started", clock(run.started_at) + _before_start(run, run.started_at))
    if run.started_at is not None and run.state == State.RUNNING:
        yield Fact("So far", span(now - run.started_at))
    if run.ended_at is not None:
        yield Fact("Ended", clock(run.ended_at) + (f", after {span(run.duration)}" if run.duration else ""))
    if (usual := usual_duration(run)) is not None:
        yield Fact("Usually", span(usual))


def _before_start(run: Run, started_at: float) -> str:
    if run.attempt > 1:
        return f" (attempt {run.attempt})"
    wait = started_at - run.asked_at
    return f", after waiting {span(wait)}" if wait >= 1 else ""


def _cost(run: Run, attempts: list[AttemptInfo]) -> Iterator[Fact]:
    for last in attempts[-1:] if run.ended_at else ():
        if last.cpu_time is not None and last.peak_memory is not None:
            yield Fact("Used", f"{span(last.cpu_time)} of CPU, {size_in_words(last.peak_memory)} of memory at the peak")
        if last.output_dropped:
            yield Fact("Cut", f"{size_in_words(last.output_dropped)} of its output were not kept")


def _afterwards(run: Run) -> Iterator[Fact]:
    yield Fact("Outputs", assignments(run.masked_outputs), is_private=True)
    yield Fact("Cancelled", run.cancelled_by and f"by {run.cancelled_by}", is_private=True)
    yield Fact("Acked", run.acked_by and f"by {run.acked_by}", is_private=True)
    yield Fact("Repeats", _run(run.retry_of))
    yield Fact("Retried", _run(run.retried_as, "as "))


def _run(number: int | None, lead: str = "") -> str | None:
    return None if number is None else f"{lead}run {number}"
