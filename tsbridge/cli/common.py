"""What several commands share: the API as the command line uses it, options, and input files."""

import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tsbridge.api import Bridge
from tsbridge.db.access import session
from tsbridge.db.models import Job
from tsbridge.errors import Error, InvalidInput
from tsbridge.home import Home
from tsbridge.runner import wakeup as wake
from tsbridge.text import printable, quoted

LARGEST_FILE = 100 << 20


def say(message: str) -> None:
    print(printable(message, keep="\n"), file=sys.stderr)


class Direct(Bridge):
    """Advances in this process: work starts sooner, and the user hears at once if it cannot."""

    def advance(self, home: Home) -> None:
        from tsbridge.scheduler.cycle import Engine

        try:
            outlook = Engine(home).advance()
        except Error as error:  # the change itself is saved
            say(f"tsbridge: {error}; the next tick will go on from here")
            return
        for queue, cause in outlook.errors.items():
            say(f"tsbridge: the runs in the queue {queue} must wait: {cause}")
        if outlook.watch:
            wake.wake(home.path)

    def _storing(self, commands: list[str | list[str]]) -> Iterable[str | list[str]]:
        with progress_bar(len(commands), "Submitting", quiet=len(commands) < 5000) as bar:
            for start in range(0, len(commands), 1000):
                yield from (part := commands[start : start + 1000])
                bar.update(len(part))


bridge = Direct()


def progress_bar(length: int, label: str, quiet: bool = False) -> Any:
    return typer.progressbar(
        length=length, label=label, show_pos=True, file=sys.stderr, hidden=quiet or not sys.stderr.isatty()
    )


def read_text(path: str) -> str:
    """A user's file, or standard input for `-`."""
    try:
        with open(0 if path == "-" else path, encoding="utf-8-sig", closefd=path != "-") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"{path}: it is not UTF-8 text (it has the byte {error.object[error.start]:#x}); save it as UTF-8"
        ) from None
    if len(text) > LARGEST_FILE:
        raise InvalidInput(f"{path}: it is larger than the limit of {LARGEST_FILE >> 20} MiB")
    if "\0" in text:
        raise InvalidInput(
            f"{path}, line {text.count(chr(10), 0, text.index(chr(0))) + 1}: a NUL character; save it as UTF-8"
        )
    return text


def pairs(items: Iterable[str] | None, option: str) -> Iterator[tuple[str, str]]:
    for item in items or ():
        name, equals, value = item.partition("=")
        if not equals:
            raise InvalidInput(f"{option} {quoted(item)}: write it as NAME=VALUE")
        yield name, value


def command_of(words: list[str]) -> str | list[str]:
    """One word is for the shell; several run as they are."""
    return words[0] if len(words) == 1 else words


def keys(parameters: dict[str, Any], *others: str) -> Any:
    """The jobs file's keys among a command's options."""
    given = {name: value for name, value in parameters.items() if value is not None and name not in others}
    return given | ({"env": dict(pairs(given["env"], "--env"))} if "env" in given else {})


def job_names(incomplete: str) -> list[str]:
    try:
        with session(Home(create=False)) as host:
            return [
                job.name for job in Job.select(Job.name).where(Job.host == host.name) if job.name.startswith(incomplete)
            ]
    except Error:
        return []


def option(help: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


def named(metavar: str, help: str) -> Any:
    """An argument that the shell completes with the names of jobs."""
    return Argument(metavar=metavar, help=help, autocompletion=job_names, show_default=False)


Name = Annotated[str, named("NAME", "A job's name.")]
Which = Annotated[str, named("RUN", "A run's id, or a job's name for its latest run.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Wait = Annotated[bool, Option("--wait", help="Wait for the run, and exit with its code.")]
AllHosts = Annotated[bool, Option("--all-hosts", help="Include the other hosts that share the database.")]

Queue = Annotated[str | None, option("The queue.", "QUEUE", "--queue")]
Priority = Annotated[int | None, option("Higher goes first in its queue. Default: 0.", "N")]
Cwd = Annotated[str | None, option("The directory to run in. Default: this one.", "DIR")]
Env = Annotated[list[str] | None, option("A variable for the command. May be repeated.", "NAME=VALUE")]
EnvFile = Annotated[str | None, option("A file of secret variables, read at the start.", "FILE")]
Shell = Annotated[str | None, option("The shell for a command given as one string.", "PROGRAM")]
Stdin = Annotated[str | None, option("The command's input.", "TEXT")]
Timeout = Annotated[str | None, option("Stop the command after this long.", "DURATION")]
Grace = Annotated[str | None, option("The time between TERM and KILL. Default: 10s.", "DURATION")]
Deadline = Annotated[str | None, option("Missed if not started this long after it is due.", "DURATION")]
Retries = Annotated[int | None, option("Further attempts after a failure. Default: 0.", "N")]
RetryDelay = Annotated[str | None, option("The first wait for a retry; it doubles. Default: 30s.", "DURATION")]
Alert = Annotated[str | None, option("failure (default), always, output or never.", "WHEN")]
Channels = Annotated[list[str] | None, option("Alert only here. May be repeated.", "NAME", "--channel", "--channels")]
OnHost = Annotated[str | None, option("The host that runs it. Default: this one.", "NAME", "--host")]
