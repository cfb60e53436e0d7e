"""Commands that start runs and wait for them."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

from typer import Argument, Context

from tsbridge.api.filters import Filters
from tsbridge.api.starting import Starting
from tsbridge.api.submitting import Submitting
from tsbridge.cli import common, filters, waiting
from tsbridge.cli.common import Name, Reason, Wait, option, pairs, say, switch
from tsbridge.cli.options import with_keys
from tsbridge.errors import InvalidInput
from tsbridge.jobs.keys import On
from tsbridge.jobs.values import LONGEST_TEXT
from tsbridge.states import State
from tsbridge.text import quoted, read_text, some_ids

SHORT_LIST = 10_000  # it is stored too soon for a progress bar to be of use

Start = Annotated[list[str] | None, option("Begin the chain at this step. May be repeated.", "STEP")]
Mark = Annotated[list[str] | None, option("Count a step as succeeded, failed, or ended with a code.", "STEP=RESULT")]
Force = Annotated[
    bool, switch("--force", "Ignore its window, and that its job is paused or disabled. A paused queue still holds it.")
]
Follow = Annotated[bool, switch("--follow", "Like --wait, and print the output as it comes.")]

bridge = Submitting()
inspecting = waiting.bridge


def _start(make: Callable[[], int], wait: bool, follow: bool) -> None:
    with waiting.making(lambda: [make()], wait or follow) as (number,):
        attend(number, wait, follow)


def attend(number: int, wait: bool, follow: bool) -> None:
    """Print the run's id, say what holds it up, and wait for it if asked."""
    print(number, flush=True)
    if wait or follow:
        waiting.patiently(lambda: _say_holdup(number))
        waiting.wait_for_one(number, follow)
    _say_holdup(number)
    if (new := inspecting.get(number)).state == State.SKIPPED:
        say(f"Run {number}: {new.result}")


def _say_holdup(number: int) -> None:
    if holdup := inspecting.holdup(number):
        say(f"Run {number}: pending: {holdup}")


def marks_of(items: list[str] | None) -> dict[str, int]:
    marks = {}
    for step, result in pairs(items, "--mark").items():
        code = {"succeeded": "0", "failed": "1"}.get(result.lower(), result)
        if not re.fullmatch("[0-9]{1,3}", code):
            raise InvalidInput(f"--mark {step}: {quoted(result)} is not succeeded, failed or an exit code")
        marks[step] = int(code)
    return marks


def run(
    name: Name,
    param: Annotated[list[str] | None, option("A value for a parameter. May be repeated.", "NAME=VALUE")] = None,
    env: Annotated[list[str] | None, option("A variable for the command. May be repeated.", "NAME=VALUE")] = None,
    start: Start = None,
    mark: Mark = None,
    force: Force = False,
    reason: Reason = None,
    wait: Wait = False,
    follow: Follow = False,
) -> None:
    """Run a job now, and print the run's id.

    Example: tsbridge run backup --param TARGET=/mnt/spare --wait
    """
    variables = pairs(env, "--env")
    params = pairs(param, "--param")
    make = partial(
        Starting().run,
        name,
        env=variables,
        params=params,
        start=start or (),
        mark=marks_of(mark),
        force=force,
        reason=reason,
    )
    _start(make, wait, follow)


@with_keys(On.ONE_OFF)
def submit(
    context: Context,
    words: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND", help="One string for the shell, or several words.")
    ] = None,
    source: Annotated[str | None, option("One shell command a line; - for standard input.", "FILE", "--from")] = None,
    batch: Annotated[str | None, option("The batch to begin or join. A list always gets one.", "NAME")] = None,
    at: Annotated[str | None, option("Start then: 09:00, an ISO 8601 time, or +15m.", "TIME")] = None,
    key: Annotated[
        str | None, option("Queue nothing if a run with this key has not ended; print its id.", "KEY", "--key")
    ] = None,
    unique_for: Annotated[
        str | None, option("With --key: nor if one was submitted this recently, and did not fail.", "DURATION")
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
    bridge.check_spooler(keys.get("queue", "default"), keys.get("host"))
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
        _start(make, wait, follow)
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
    from tsbridge.setup.crontab.entry import background_warning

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


@filters.with_filters
def wait(
    runs: filters.Runs = None,
    *,
    chosen: Filters,
    timeout: Annotated[str | None, option("Give up after this long. The runs go on.", "DURATION")] = None,
) -> None:
    """Wait for runs to end. By default, for all that are due. Exit with 0 if all succeeded.

    If a job or a queue has nothing unfinished, its latest run decides. It is an error if no run matches.

    Example: tsbridge wait --batch photos --timeout 1h
    """
    waiting.wait_for_chosen(runs or None, timeout, chosen)
