"""What several commands share: messages, arguments and options."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tsbridge.errors import Error, InvalidInput
from tsbridge.text import printable, quoted

AFTER_DASHES = "tsbridge.after_dashes"


def say(message: str) -> None:
    """Messages go to standard error, so that standard output is only data."""
    print(printable(message, keep="\n"), file=sys.stderr)


@contextmanager
def progress_bar(length: int, label: str, quiet: bool = False) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with how many more are done. It is drawn only on a terminal."""
    hidden = quiet or not sys.stderr.isatty()
    with typer.progressbar(length=length, label=label, show_pos=True, file=sys.stderr, hidden=hidden) as bar:
        yield bar.update


def pairs(items: Iterable[str] | None, option: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not equals:
            raise InvalidInput(f"{option} {quoted(item)}: write it as NAME=VALUE")
        if found.setdefault(name, value) != value:
            raise InvalidInput(f"{option} gives {quoted(name)} two values; leave one out")
    return found


def command_of(words: list[str]) -> str | list[str]:
    """One word is for the shell; several run as they are."""
    return words[0] if len(words) == 1 else words


def after_dashes(context: typer.Context) -> list[str] | None:
    """The words that followed `--` on the command line, or None if there was none."""
    words: list[str] | None = context.meta.get(AFTER_DASHES)
    return words


def job_names(incomplete: str) -> list[str]:
    from tsbridge.api.command_line import CommandLine

    try:
        return [name for name in CommandLine().job_names() if name.startswith(incomplete)]
    except Error:
        return []


def option(help: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


def switch(name: str, help: str) -> Any:
    return Option(name, help=help)


def named(metavar: str, help: str) -> Any:
    """An argument that the shell completes with the names of jobs."""
    return Argument(metavar=metavar, help=help, autocompletion=job_names, show_default=False)


Name = Annotated[str, named("NAME", "A job's name.")]
Which = Annotated[str, named("RUN", "A run's id, or a job's name for its running run, open failure or latest run.")]
Json = Annotated[bool, switch("--json", "Print JSON.")]
Reason = Annotated[str | None, option("A note for `changes` to show.", "TEXT", "--reason")]
Wait = Annotated[bool, switch("--wait", "Wait for the run, and exit with its code.")]
AllHosts = Annotated[bool, switch("--all-hosts", "Include the other hosts that share the database.")]
Limit = Annotated[int, Option(metavar="N", min=0, max=1 << 31, help="How many to show; 0 for all.")]
