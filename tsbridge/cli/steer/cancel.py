"""The command `cancel`."""

import sys
from contextlib import suppress
from typing import Annotated

from tsbridge.api.filters import Filters
from tsbridge.api.steer.cancel import Cancelling
from tsbridge.cli import filters, waiting
from tsbridge.cli.common import Reason, option, say, switch
from tsbridge.errors import InvalidInput, WaitTimeout
from tsbridge.states import State
from tsbridge.text import counted

PATIENCE = 30  # the seconds for which `cancel` waits to see the runs end

bridge = Cancelling()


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
    """Cancel waiting runs, and stop running ones. Their child processes are stopped too.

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
