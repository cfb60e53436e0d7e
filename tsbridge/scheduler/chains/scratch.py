"""Removes the directory that the steps or the items of a run have shared."""

import os
import shutil
from contextlib import suppress

from tsbridge.chains.progress import LISTS
from tsbridge.db.models import Run
from tsbridge.scheduler.context import Cycle
from tsbridge.states import State


def clear_after(cycle: Cycle, run: Run, state: State) -> None:
    if not run.is_part and run.plan and run.plan.scratch:
        for path in (run.plan.scratch, run.plan.scratch + LISTS):
            cycle.afterwards(_clear, path, state in (State.SUCCEEDED, State.SKIPPED))


def _clear(path: str, is_done: bool) -> None:
    """What a failed run has left stays for `resume`."""
    if is_done:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            os.unlink(path)  # a step may have put a file or a link in its place
    with suppress(OSError):
        os.rmdir(path)
