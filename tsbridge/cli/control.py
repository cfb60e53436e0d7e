"""Commands that cancel runs, pause work and silence alerts."""

import sys
from contextlib import suppress
from typing import Annotated

from tsbridge.api.control import Control, Pause
from tsbridge.api.filters import Filters
from tsbridge.cli import filters, waiting
from tsbridge.cli.common import Reason, named, option, say, switch
from tsbridge.errors import InvalidInput, WaitTimeout
from tsbridge.states import State
from tsbridge.text import counted

PATIENCE = 30  # the seconds for which `cancel` waits to see the runs end

Paused = Annotated[str | None, named("[NAME]", "A job's name.")]
PausedQueue = Annotated[str | None, option("The queue.", "QUEUE", "--queue")]

bridge = Control()


@filters.with_filters
def cancel(
    runs: filters.Runs = None,
    *,
    chosen: Filters,
    key: Annotated[str | None, option("The run that was submitted with this key.", "KEY", "--key")] = None,
    dry_run: filters.DryRun = False,
    no_cleanup: Annotated[bool, switch("--no-cleanup", "Do not run a chain's clean-up steps.")] = False,
    reason: Reason = None,
) -> None:
    """Cancel waiting runs, and stop running ones. All that they started is stopped too.

    Example: tsbridge cancel --batch photos
    """
    if key is not None:
        if runs:
            raise InvalidInput("name either a run or a key")
        runs = [str(waiting.bridge.get(key=key).id)]
    one = filters.only_one(runs, chosen)
    if one and not dry_run:
        _cancel_one(one, cleanup=not no_cleanup, reason=reason)
        return
    ids = bridge.cancel_many(runs or None, cleanup=not no_cleanup, dry_run=dry_run, reason=reason, **chosen)
    if dry_run:
        filters.print_ids(ids)
        say(f"Would cancel {counted(len(ids), 'run')}.")
    elif _have_ended(ids):
        say(f"Cancelled {counted(len(ids), 'run')}.")
    else:
        say(f"Asked {counted(len(ids), 'run')} to stop; some have not ended yet.")


def _cancel_one(run: str, cleanup: bool, reason: str | None) -> None:
    number = bridge.cancel(run, cleanup=cleanup, reason=reason)
    if _have_ended([number]):
        ended = waiting.bridge.get(number)
        say(f"Run {number}: {ended.result}")
        if ended.steps:
            for line in waiting.tails(ended, [State.CANCELLED]):
                print(line, file=sys.stderr)
    else:
        say(f"Run {number} has been asked to stop; `tsbridge wait {number}` waits for that.")
    if not run.isdecimal():
        _say_what_remains(run, number)


def _have_ended(ids: list[int]) -> bool:
    """Another host acts only at its next tick, which is not waited for."""
    if not ids:
        return True
    is_here = waiting.bridge.get(ids[0]).host == waiting.bridge.host_name()
    with suppress(WaitTimeout):
        waiting.bridge.wait_all(ids, PATIENCE if is_here else 0)
        return True
    return False


def _say_what_remains(job: str, cancelled: int) -> None:
    others = [number for number in bridge.cancel_many(job=job, dry_run=True) if number != cancelled]
    if others:
        say(f"{job} has {counted(len(others), 'more unfinished run')}; `tsbridge cancel --job {job}` cancels all.")


def pause(
    name: Paused = None,
    queue: PausedQueue = None,
    everything: Annotated[bool, switch("--all", "Every job and queue of this host.")] = False,
    duration: Annotated[str | None, option("End the pause after this long.", "DURATION", "--for")] = None,
    reason: Annotated[str | None, option("Why; `status` shows it.", "TEXT")] = None,
) -> None:
    """Hold back a job, a queue or everything. Running work finishes, and a paused job's due times are skipped.

    Example: tsbridge pause --all --for 2h --reason 'new disks'
    """
    say(f"Paused {_described(bridge.pause(name, queue=queue, all=everything, duration=duration, reason=reason))}.")


def unpause(
    name: Paused = None,
    queue: PausedQueue = None,
    everything: Annotated[bool, switch("--all", "End `pause --all`. Other pauses stay.")] = False,
    restored: Annotated[bool, switch("--restored", "Let go what was held after the database was restored.")] = False,
    reason: Reason = None,
) -> None:
    """Let what was paused go on.

    Example: tsbridge unpause --queue default
    """
    result = bridge.unpause(name, queue=queue, all=everything, restored=restored, reason=reason)
    if restored:
        say("The runs that were held go on.")
    elif result.was_paused:
        say(f"Unpaused {_subject(name, queue)}.")
    else:
        say(f"There was no pause of {_subject(name, queue)}.")
    for other in result.remaining:
        say(f"Still paused: {_described(other)}.")


def _subject(job: str | None, queue: str | None) -> str:
    if queue is not None:
        return f"the queue {queue}"
    return job or "everything"


def _described(pause: Pause) -> str:
    words = _subject(pause.job, pause.queue)
    if pause.until:
        words += f" until {pause.until:%Y-%m-%d %H:%M}"
    if pause.reason:
        words += f" ({pause.reason})"
    return words


def silence(
    job: Annotated[str | None, named("JOB", "A job's name. Default: all jobs and one-offs.")] = None,
    duration: Annotated[str | None, option("For how long.", "DURATION", "--for")] = None,
    reason: Annotated[str | None, option("Why, for `status` to show.", "TEXT")] = None,
    off: Annotated[bool, switch("--off", "End the job's silence, or with no name every silence.")] = False,
) -> None:
    """Let jobs run, and hold back their alerts. What is still wrong at the end alerts then.

    Example: tsbridge silence backup --for 2h
    """
    if off and duration is not None:
        raise InvalidInput("--off takes no --for")
    whose = f"The alerts of {job}" if job else "Alerts"
    if off:
        say(f"{whose} are on again." if bridge.end_silence(job, reason=reason) else f"{whose} were not silenced.")
    elif duration is None:
        raise InvalidInput("say for how long, like --for 2h; or end a silence with --off")
    else:
        until = bridge.silence(job, duration=duration, reason=reason)
        say(f"{whose} are held back until {until:%Y-%m-%d %H:%M:%S}.")
