"""Commands that start, wait for and control runs."""

import re
import sys
from typing import Annotated

from typer import Argument, Exit

from tsbridge.cli import common as c
from tsbridge.cli.common import bridge, option, say
from tsbridge.db.access import session
from tsbridge.errors import InvalidInput, WaitTimeout
from tsbridge.jobs import definitions as spec
from tsbridge.scheduler import requests as control
from tsbridge.scheduler.context import spooler_of
from tsbridge.text import clip, counted, quoted

Start = Annotated[list[str] | None, option("Begin the chain at this step. May be repeated.", "STEP")]
Mark = Annotated[list[str] | None, option("Count a step as succeeded, failed, or ended with a code.", "STEP=RESULT")]
Paused = Annotated[str | None, c.named("[NAME]", "A job's name.")]


def _started(number: int, wait: bool) -> None:
    print(number, flush=True)
    if (new := bridge.get(number)).state == "pending" or (new.state == "skipped" and not wait):
        say(f"Run {number}: {new.result}")
    if wait:
        ended = bridge.wait(number)
        if ended.state != "succeeded":
            say(f"Run {number}: {ended.result}")
        raise Exit(ended.exit_status)


def _marks(items: list[str] | None) -> dict[str, int]:
    marks = {}
    for step, result in c.pairs(items, "--mark"):
        code = {"succeeded": "0", "failed": "1"}.get(result.lower(), result)
        if not re.fullmatch("[0-9]{1,3}", code):
            raise InvalidInput(f"--mark {step}: {quoted(result)} is not succeeded, failed or an exit code")
        marks[step] = int(code)
    return marks


def run(name: c.Name, env: c.Env = None, start: Start = None, mark: Mark = None, wait: c.Wait = False) -> None:
    """Run a job now, and print the run's id.

    Example: tsbridge run backup --env TARGET=/mnt/spare --wait
    """
    _started(bridge.run(name, env=dict(c.pairs(env, "--env")), start=start or (), mark=_marks(mark)), wait)


def submit(
    words: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND", help="One string for the shell, or several words.")
    ] = None,
    source: Annotated[str | None, option("One shell command a line; - for standard input.", "FILE", "--from")] = None,
    at: Annotated[str | None, option("Start then: 09:00, an ISO 8601 time, or +15m.", "TIME")] = None,
    key: Annotated[
        str | None, option("Give the unfinished run with this key, if there is one.", "KEY", "--key")
    ] = None,
    wait: c.Wait = False,
    queue: c.Queue = None,
    priority: c.Priority = None,
    cwd: c.Cwd = None,
    env: c.Env = None,
    env_file: c.EnvFile = None,
    shell: c.Shell = None,
    stdin: c.Stdin = None,
    timeout: c.Timeout = None,
    grace: c.Grace = None,
    deadline: c.Deadline = None,
    retries: c.Retries = None,
    retry_delay: c.RetryDelay = None,
    alert: c.Alert = None,
    channels: c.Channels = None,
    host: c.OnHost = None,
) -> None:
    """Queue a one-off command, or a list of them, and print the ids.

    Example: tsbridge submit --at 09:00 --retries 2 -- php send.php
    """
    keys = c.keys(locals(), "words", "source", "at", "key", "wait")
    if bool(words) == bool(source) or (source and key is not None):
        raise InvalidInput(
            "--key is for one command" if source and not words else "give either -- COMMAND or --from FILE"
        )
    if words and " " in words[0] and words[1:] and "--" not in sys.argv:
        raise InvalidInput("options go before the command, and a shell command is one string")
    commands = _listed(source) if source else []
    with session(home := bridge.home) as me:
        if host in (None, me.name):
            spooler_of(home, control.find_queue(me.name, queue or "default")).find()
    if words:
        _started(bridge.submit(c.command_of(words), at=at, key=key, **keys), wait)
        return
    ids = bridge.submit_many(commands, at=at, **keys)
    print("".join(f"{number}\n" for number in ids), end="", flush=True)
    if not ids:
        say(f"{source} has no commands.")
    if wait:
        _wait(ids, None)


def _listed(source: str) -> list[str]:
    commands = []
    for number, line in enumerate(c.read_text(source).split("\n"), 1):
        if len(line) > spec.LONGEST_TEXT:
            raise InvalidInput(
                f"{source}, line {number}: it is longer than the limit of {spec.LONGEST_TEXT:,} characters"
            )
        if (command := line.strip()) and not command.startswith("#"):
            commands.append(command)
    return commands


def _wait(ids: list[int], timeout: str | None) -> None:
    with c.progress_bar(len(ids), "Waiting", quiet=not ids) as bar:
        failed = bridge.wait_all(ids, timeout, bar.update)
    if failed:
        say(f"{counted(len(failed), 'run')} did not succeed: {clip(', '.join(map(str, failed)), 50)}")
        raise Exit(1)


def wait(
    runs: Annotated[list[str] | None, c.named("[RUN]...", "Default: all that are due and have not ended yet.")] = None,
    timeout: Annotated[str | None, option("Give up after this long. The runs go on.", "DURATION")] = None,
) -> None:
    """Wait for runs to end. Exit with 0 if all succeeded.

    Example: tsbridge wait --timeout 1h
    """
    _wait(bridge.ids(runs or None), timeout)


def cancel(run: c.Which) -> None:
    """Cancel a waiting run, or stop a running one with all that it started.

    Example: tsbridge cancel 42
    """
    number = bridge.cancel(run)
    try:
        say(f"Run {number}: {bridge.wait(number, timeout=30 if bridge.get(number).host == _host() else 0).result}")
    except WaitTimeout:
        say(f"Run {number} has been asked to stop; `tsbridge wait {number}` waits for that.")
    for other in bridge.history(run, state="running") if not run.isdecimal() else ():
        if other.id != number:
            say(f"Run {other.id} of {run} is still running; `tsbridge cancel {other.id}` stops it.")


def _host() -> str:
    with session(bridge.home) as host:
        return str(host.name)


def retry(run: c.Which, wait: c.Wait = False) -> None:
    """Start a run afresh, and print the new run's id.

    Example: tsbridge retry 42
    """
    _started(bridge.retry(run), wait)


def resume(run: c.Which, start: Start = None, mark: Mark = None, wait: c.Wait = False) -> None:
    """Run a chain again, keeping the steps that succeeded, and print the new run's id.

    Example: tsbridge resume 42 --mark upload=succeeded
    """
    _started(bridge.resume(run, start=start or (), mark=_marks(mark)), wait)


def pause(name: Paused = None, queue: c.Queue = None) -> None:
    """Hold back a job or a queue. Running work finishes, and a paused job's due times are skipped.

    Example: tsbridge pause --queue default
    """
    bridge.pause(name, queue=queue)
    say(f"Paused {name or f'the queue {queue}'}.")


def unpause(name: Paused = None, queue: c.Queue = None) -> None:
    """Let a paused job or queue go on.

    Example: tsbridge unpause --queue default
    """
    bridge.pause(name, queue=queue, paused=False)
    say(f"Unpaused {name or f'the queue {queue}'}.")
