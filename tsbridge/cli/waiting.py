"""Waits for runs on the command line, with a progress bar, and prints how they ended."""

import codecs
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NoReturn, TypeVar

from typer import Exit

from tsbridge.api.command_line import CommandLine
from tsbridge.api.filters import Filters
from tsbridge.api.run.polling import Progress
from tsbridge.cli.common import say
from tsbridge.errors import Unavailable
from tsbridge.reports.history import RunInfo
from tsbridge.states import FAILURES, State
from tsbridge.text import counted, printable, some_ids, span

T = TypeVar("T")

TAIL_LINES = 10
TAIL_BYTES = 2000
MOST_TAILS = 3
BAR_WIDTH = 16

bridge = CommandLine(on_trouble=lambda cause: say(f"tsbridge: {cause}; still waiting"))


def patiently(call: Callable[[], T]) -> T:
    """The run has been stored, so a restart of the database is no reason to give up on it."""
    try:
        return call()
    except Unavailable:
        bridge.reconnect()
        return call()


def making(make: Callable[[], list[int]], will_wait: bool) -> AbstractContextManager[list[int]]:
    """Yields the ids of the runs that `make` makes, unless the wait for them is refused."""
    return bridge.about_to_wait(make) if will_wait else nullcontext(make())


def wait_for_one(number: int, follow: bool = False) -> NoReturn:
    """Exit with the run's code."""
    if follow:
        print_output(patiently(lambda: bridge.stream(number, follow=True)))
    ended = patiently(lambda: bridge.wait(number))
    if ended.state != State.SUCCEEDED:
        say(f"Run {number}: {ended.result}")
    if ended.exit_status and not follow:
        for line in patiently(lambda: tails(ended, FAILURES)):
            print(line, file=sys.stderr)
    raise Exit(ended.exit_status)


def wait_for(runs: Sequence[int]) -> None:
    """For runs that this command has just made."""
    patiently(lambda: wait_for_chosen(runs, None, Filters()))


def wait_for_chosen(runs: Sequence[int | str] | None, timeout: str | None, filters: Filters) -> None:
    """Exit with 1 unless all succeed."""
    with _bar() as draw:
        failed = bridge.wait_all(runs, timeout, draw, **filters)
    if failed:
        say(f"{counted(len(failed), 'run')} did not succeed: {some_ids(failed)}")
        raise Exit(1)


@contextmanager
def _bar() -> Iterator[Callable[[Progress], None] | None]:
    """typer's bar would count runs that had ended before it began in its estimate, and cannot go backwards."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    was_drawn = False

    def draw(progress: Progress) -> None:
        nonlocal was_drawn
        was_drawn = True
        print(f"\r{progress_line(progress)[: columns - 1]}\033[K", end="", file=sys.stderr, flush=True)

    try:
        yield draw
    finally:
        if was_drawn:
            print(file=sys.stderr)


def progress_line(progress: Progress) -> str:
    filled = BAR_WIDTH * (progress.done + progress.failed) // progress.total
    counts = {"failed": progress.failed, "running": progress.running, "waiting": progress.waiting}
    parts = [f"{progress.done:,}/{progress.total:,} done"]
    parts += [f"{count:,} {word}" for word, count in counts.items() if count]
    if progress.time_left:
        parts.append(f"{span(max(1, round(progress.time_left)))} left")
    return f"[{('#' * filled).ljust(BAR_WIDTH, '-')}] {', '.join(parts)}"


def print_output(chunks: Iterable[bytes]) -> None:
    """Byte for byte when piped, and with control characters escaped on a terminal."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    is_terminal = sys.stdout.isatty()
    for data in chunks:
        if is_terminal:
            data = printable(decoder.decode(data), keep="\n\r\t").encode()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def tail_lines(run: RunInfo, output: bytes) -> list[str]:
    lines = printable(output[-TAIL_BYTES:], keep="\n\t").splitlines()[-TAIL_LINES:]
    if not lines:
        return []
    return [f"{_heading(run)} (`tsbridge log {run.id}` has all):", *(f"  {line}" for line in lines)]


def _heading(run: RunInfo) -> str:
    name = run.step if run.item is None else f"item {run.position}"
    if run.ended_at is None:
        return f"The latest output of {name}" if name else "Its latest output"
    return f"The output of {name} ends" if name else "Its output ends"


def tails(run: RunInfo, states: Collection[str]) -> list[str]:
    """The end of a run's output; for a chain, that of its first few steps which started and are in these states."""
    if run.items:
        part = next((each.run for each in run.items.first_failed), run.items.list_run)
        return tails(bridge.get(part), states) if part else []
    if run.steps is None:
        return tail_lines(run, bridge.show(run.id).output)
    steps = [step.run for step in run.steps if step.run and step.started_at and step.state in states]
    return [line for step in steps[:MOST_TAILS] for line in tails(bridge.get(step), states)]
