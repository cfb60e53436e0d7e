"""The command `submit`."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from typer import Argument, Context

from tsbridge.api.run.submit import Submitting
from tsbridge.cli import common, filters, waiting
from tsbridge.cli.common import Wait, option, say
from tsbridge.cli.options import with_keys
from tsbridge.cli.run.attending import Follow, make_and_attend
from tsbridge.errors import InvalidInput
from tsbridge.jobs.keys import On
from tsbridge.jobs.values import LONGEST_TEXT
from tsbridge.text import read_text, some_ids

SHORT_LIST = 10_000  # it is stored too soon for a progress bar to be of use


bridge = Submitting()
inspecting = waiting.bridge


@with_keys(On.ONE_OFF)
def submit(
    context: Context,
    words: Annotated[
        list[str] | None,
        Argument(metavar="-- COMMAND", help="One string for the shell, or a program and its arguments."),
    ] = None,
    source: Annotated[
        str | None, option("Read one shell command per line; - is standard input.", "FILE", "--from")
    ] = None,
    batch: Annotated[str | None, option("Add to this batch. With --from, a new batch is the default.", "NAME")] = None,
    at: Annotated[str | None, option("Start at this time: 09:00, an ISO 8601 time, or +15m.", "TIME")] = None,
    key: Annotated[
        str | None,
        option(
            "Deduplication key. If an unfinished run has it, print that run's id and queue nothing.", "KEY", "--key"
        ),
    ] = None,
    unique_for: Annotated[
        str | None, option("Also deduplicate against runs submitted this recently, unless they failed.", "DURATION")
    ] = None,
    wait: Wait = False,
    follow: Follow = False,
    *,
    keys: dict[str, Any],
) -> None:
    """Queue a one-off command, or a list of them. Print the ids.

    Example: tsbridge submit --at 09:00 --retries 2 -- php send.php
    """
    if bool(words) == bool(source):
        raise InvalidInput("give either -- COMMAND or --from FILE")
    if source and (key is not None or follow):
        raise InvalidInput(f"{'--follow' if follow else '--key'} is for one command")
    if unique_for is not None and key is None:
        raise InvalidInput("--unique-for needs --key")
    if words and len(words) > 1 and " " in words[0] and common.after_dashes(context) is None:
        raise InvalidInput("options go before the command, and a shell command is one string")
    commands = _listed(source) if source else {}
    inspecting.check_spooler(keys.get("queue", "default"), keys.get("host"))
    if words:
        command = common.command_of(words)
        if isinstance(command, str) and (warning := _background_warning(command)):
            say(f"warning: {warning}")
        make = partial(
            bridge.submit,
            command,
            at=at,
            key=key,
            unique_for=unique_for,
            batch=batch,
            on_existing=_say_existing,
            **keys,
        )
        make_and_attend(make, wait, follow)
        return

    _warn_of_lines(str(source), commands)
    listed = list(commands.values())
    is_short = len(listed) <= SHORT_LIST

    def store(some: list[str]) -> list[int]:
        with common.progress_bar(len(some), "Submitting", quiet=len(some) <= SHORT_LIST) as advance:
            return bridge.submit_many(some, at=at, batch=batch, progress=advance, **keys)

    if wait and not is_short:  # one command is tried, since taking all back would keep other writers out for long
        with inspecting.about_to_wait(lambda: store(listed[:1]), is_trial=True):
            pass
    with waiting.making(lambda: store(listed), wait and is_short) as ids:
        filters.print_ids(ids)
        if not ids:
            say(f"{source} has no commands.")
        elif batch is None:
            say(f"The batch is called {waiting.patiently(lambda: inspecting.get(ids[0])).batch}.")
        if wait:
            waiting.wait_for(ids)


def _say_existing(number: int) -> None:
    say(f"Run {number} has this key, so nothing new was queued.")


def _background_warning(command: str) -> str | None:
    if "&" not in command:  # the crontab's modules are slow to load
        return None
    from tsbridge.crontab.entry import background_warning

    return background_warning(command)


def _warn_of_lines(source: str, commands: Mapping[int, str]) -> None:
    lines: dict[str, list[int]] = defaultdict(list)  # by the warning
    for number, command in commands.items():
        if warning := _background_warning(command):
            lines[warning].append(number)
    for warning, numbers in lines.items():
        say(f"warning: {source}, {'lines' if len(numbers) > 1 else 'line'} {some_ids(numbers)}: {warning}")


def _listed(source: str) -> dict[int, str]:
    """The commands, by the numbers of their lines."""
    commands = {}
    for number, line in enumerate(read_text(source).split("\n"), 1):
        if len(line) > LONGEST_TEXT:
            raise InvalidInput(f"{source}, line {number}: it is longer than the limit of {LONGEST_TEXT:,} characters")
        command = line.strip()
        if command and not command.startswith("#"):
            commands[number] = command
    return commands
