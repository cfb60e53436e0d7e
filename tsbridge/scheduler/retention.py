"""Removes old log files, leftovers and, if asked, old history."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

from peewee import chunked, fn

from tsbridge.db.models import Alert, Attempt, Host, Run, Tally, db, tuples
from tsbridge.home import Home
from tsbridge.jobs import definitions as spec
from tsbridge.jobs import policies
from tsbridge.runner import processes, tickets
from tsbridge.runner import records as frames

BATCH = 500


def tidy(home: Home, host: Host, now: float) -> None:
    """What the tick does once an hour."""
    prune(home, host, host.settings, now)
    _clear_leftovers(home, now - policies.HOUR)
    host.change(tidied_at=now)


def prune(home: Home, host: Host, settings: spec.Spec, now: float) -> tuple[int, int]:
    """Return how many log files and runs went. Each job's latest run and latest failure stay."""
    logs_before, history = now - (spec.duration(settings, "keep_logs") or 0), spec.duration(settings, "keep_history")
    tallies = Tally.select(Tally.last, Tally.last_failure).where(Tally.host == host.name, Tally.last.is_null(False))
    latest = {number for tally in tallies for number in (tally.last["run"], tally.last_failure) if number}
    kept = set(_with_steps([*latest, *_ids(Run.state == "running", Run.host == host.name)]))
    logs = 0
    for attempt in list(
        Attempt.select(Attempt.id, Attempt.run, Attempt.log).where(Attempt.log > "", Attempt.ended_at < logs_before)
    ):
        if attempt.run not in kept and frames.remove(f"{home.path}/logs/{attempt.log}"):
            attempt.change(log=None)
            logs += 1
    in_use = Run.select(Run.progress).where(Run.state << policies.UNFINISHED, Run.progress.is_null(False))
    for entry in _older(f"{home.path}/scratch", logs_before):
        if not any(run.progress.get("scratch") == entry.path for run in in_use):
            shutil.rmtree(entry.path, ignore_errors=True)
    return logs, 0 if history is None else _forget(home, host, now - history, kept)


def _older(folder: str, before: float) -> Iterator[os.DirEntry[str]]:
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            if entry.stat().st_mtime < before:
                yield entry


def _ids(*which: object) -> list[int]:
    return [number for (number,) in tuples(Run.select(Run.id).where(*which))]


def _with_steps(ids: list[int]) -> Iterator[int]:
    while ids:
        yield from ids
        ids = [step for part in chunked(ids, BATCH) for step in _ids(Run.parent << part)]


def _forget(home: Home, host: Host, before: float, kept: set[int]) -> int:
    newest = Run.select(fn.MAX(Run.id)).scalar()  # SQLite would give its id to the next run
    old = _ids(Run.ended_at < before, Run.step.is_null(), Run.host == host.name)
    gone = 0
    for part in chunked((number for number in old if number not in kept), BATCH):
        if newest in (ids := list(_with_steps(part))):
            part = [number for number in part if newest not in _with_steps([number])]
            ids = list(_with_steps(part))
        with db.atomic():  # short transactions, so that other processes can write in between
            for some in chunked(ids, BATCH):
                for attempt in Attempt.select(Attempt.log).where(Attempt.run << some):
                    if attempt.log:
                        frames.remove(f"{home.path}/logs/{attempt.log}")
                Attempt.delete().where(Attempt.run << some).execute()
                Run.delete().where(Run.id << some).execute()
        gone += len(part)
    Alert.delete().where(Alert.host == host.name, Alert.delivered_at < before).execute()
    return gone


def _clear_leftovers(home: Home, before: float) -> None:
    """Output files of commands queued by hand, and of workers that were killed before they took a ticket."""
    with home.lock("advance"):
        old = list(_older(f"{home.path}/output", before))
        if not old:
            return
        tokens = [name.rpartition(".")[0] for name in os.listdir(f"{home.path}/tickets")]
        needed = {taken.status.get("output") for token in tokens if (taken := tickets.look(home.path, token))}
        needed |= {*os.listdir(f"{home.path}/receipts"), *processes.outputs()}
        for entry in old:
            if entry.name not in needed:
                frames.remove(entry.path)
