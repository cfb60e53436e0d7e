"""Removes the files in the home that nothing needs any more, such as those that a killed process has left."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress

from peewee import chunked

from tsbridge import sizes
from tsbridge.chains.progress import LISTS
from tsbridge.db.models import Attempt
from tsbridge.db.statements import tuples
from tsbridge.runner import processes, tickets

LEAST_AGE = 3600.0  # a younger file may be about to get its row, its ticket or its receipt


def clear_output(home: str, now: float) -> None:
    """The spoolers' own files, drafts, and what commands that were queued by hand have printed."""
    old = _unclaimed(home, _older(f"{home}/output", now - LEAST_AGE))
    if not old:
        return
    needed = processes.outputs()
    for name in old:
        if name not in needed:
            _remove(f"{home}/output/{name}")


def clear_logs(home: str, before: float, now: float) -> None:
    """Those that no attempt names. A ticket goes only after its attempt is stored, so the tickets are read first."""
    old = _unclaimed(home, _older(f"{home}/logs", min(before, now - LEAST_AGE)))
    for names in chunked(old, sizes.NAMES_AT_ONCE):
        named = {log for (log,) in tuples(Attempt.select(Attempt.log).where(Attempt.log << names))}
        for name in set(names) - named:
            _remove(f"{home}/logs/{name}")


def clear_scratch(home: str, before: float, in_use: Collection[str]) -> None:
    needed = set(map(os.path.basename, in_use))
    for name in _older(f"{home}/scratch", before):
        if name.removesuffix(LISTS) not in needed:
            _remove(f"{home}/scratch/{name}")


def _older(folder: str, before: float) -> list[str]:
    names = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            if entry.stat(follow_symlinks=False).st_mtime < before:
                names.append(entry.name)
    return names


def _unclaimed(home: str, names: list[str]) -> list[str]:
    """A file that belongs to a worker or a receipt has a name that begins with that one's."""
    owners = {*map(tickets.worker_of, tickets.stages(home)), *os.listdir(f"{home}/receipts")}
    return [name for name in names if name.isprintable() and owners.isdisjoint(_beginnings(name))]


def _beginnings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _remove(path: str) -> None:
    """A step may have put anything there. What cannot be removed stays, and stops nothing."""
    if os.path.islink(path) or not os.path.isdir(path):
        with suppress(OSError):
            os.unlink(path)
    else:
        shutil.rmtree(path, ignore_errors=True)
