"""The commands `pause`, `unpause` and `silence`."""

from typing import Annotated

from tsbridge.api.steer.pause import Pause, Pausing
from tsbridge.cli.common import Reason, named, option, say, switch
from tsbridge.errors import InvalidInput

Paused = Annotated[str | None, named("[NAME]", "A job's name.")]
PausedQueue = Annotated[str | None, option("The queue.", "QUEUE", "--queue")]

bridge = Pausing()


def pause(
    name: Paused = None,
    queue: PausedQueue = None,
    everything: Annotated[bool, switch("--all", "Every job and queue of this host.")] = False,
    duration: Annotated[str | None, option("End the pause after this long.", "DURATION", "--for")] = None,
    reason: Annotated[str | None, option("A note for `status` to show.", "TEXT")] = None,
) -> None:
    """Pause a job, a queue or everything. Running work finishes, and a paused job's due times are skipped.

    Example: tsbridge pause --all --for 2h --reason 'new disks'
    """
    say(f"Paused {_described(bridge.pause(name, queue=queue, all=everything, duration=duration, reason=reason))}.")


def unpause(
    name: Paused = None,
    queue: PausedQueue = None,
    everything: Annotated[bool, switch("--all", "Undo `pause --all`. Other pauses stay.")] = False,
    restored: Annotated[bool, switch("--restored", "Release the runs held since a database restore.")] = False,
    reason: Reason = None,
) -> None:
    """End a pause.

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
    reason: Annotated[str | None, option("A note for `status` to show.", "TEXT")] = None,
    off: Annotated[bool, switch("--off", "End the job's silence, or with no name every silence.")] = False,
) -> None:
    """Mute alerts for a while. Jobs still run, and problems that remain are sent afterwards.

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
