"""Stores a list of one-offs, so that all of them run or none.

A short list takes one transaction. A long one would keep other writers out for seconds, so its runs are stored in
parts and held. Once its `LongList` row says that it is whole, they are let go in parts. If the caller dies on the
way, a tick carries on from that row: it lets a whole list go, and cancels any other.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from peewee import IntegrityError, chunked

from tsbridge.api import starts
from tsbridge.db import batches, locks, lookup
from tsbridge.db.access import open_home
from tsbridge.db.fields import db
from tsbridge.db.models import LongList, Run
from tsbridge.db.selection import IDS_AT_ONCE
from tsbridge.db.statements import Statement, given, insert, insert_all, tuples
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.jobs.keys import Written
from tsbridge.scheduler import long_lists, transitions

PART = 10_000

_AFTER = Statement(Run, lambda: Run.select(Run.id, Run.host, Run.batch, Run.position).where(Run.id > given("id")))


class Entry(NamedTuple):
    command: str | list[str]
    key: str | None = None


def store(home: Home, like: Run, entries: Sequence[Entry], progress: Callable[[int], object]) -> list[int]:
    """Store a run `like` this one for each entry, unless an unfinished run has its key. Return the ids, in order."""
    if not entries and like.batch is not None:
        with open_home(home), locks.one_host(like.host):
            batches.begin(like.host, like.batch, home.now())
    by_key = _unfinished_by_key(home, like.host, entries)
    new = _first_of_each_key(entries, set(by_key))
    progress(len(entries) - len(new))
    stored = iter(_store_in_parts(home, like, new, progress) if len(new) > PART else _store_at_once(home, like, new))
    ids = []
    for entry in entries:
        if entry.key is None:
            ids.append(next(stored))
            continue
        if entry.key not in by_key:
            by_key[entry.key] = next(stored)
        ids.append(by_key[entry.key])
    return ids


def _unfinished_by_key(home: Home, host: str, entries: Sequence[Entry]) -> dict[str, int]:
    keys = {lookup.hash_of_key(host, entry.key): entry.key for entry in entries if entry.key is not None}
    found = {}
    for hashes in chunked(keys, IDS_AT_ONCE):
        with open_home(home):
            for key_hash, number in tuples(Run.select(Run.open_key, Run.id).where(Run.open_key << hashes)):
                found[keys[key_hash]] = number
    return found


def _first_of_each_key(entries: Sequence[Entry], taken: set[str]) -> list[Entry]:
    new = []
    for entry in entries:
        if entry.key not in taken:
            new.append(entry)
        if entry.key is not None:
            taken.add(entry.key)
    return new


def _store_at_once(home: Home, like: Run, entries: Sequence[Entry]) -> list[int]:
    if not entries:
        return []
    with open_home(home), locks.one_host(like.host):
        first = _reserve(like, len(entries), home.now())
        return _insert(_runs(like, entries, first), home.now())


def _reserve(like: Run, count: int, now: float) -> int:
    if like.batch is None:
        like.batch = batches.new_batch(like.host, now)
    return batches.reserve(like.host, like.batch, count, now)


def _runs(like: Run, entries: Sequence[Entry], first_position: int) -> list[Run]:
    """The rows are copied and their definitions left unparsed, since making each afresh takes three times as long."""
    shared = like.definition.written
    runs = []
    for position, entry in enumerate(entries, first_position):
        run = Run(__no_default__=True)
        definition = Written({**shared, "command": entry.command})
        run.__data__ = {**like.__data__, "definition": definition, "position": position}
        starts.give_key(run, entry.key)
        runs.append(run)
    return runs


def _insert(runs: list[Run], now: float) -> list[int]:
    """Not every database returns the ids of a bulk insert, so they are looked up by position."""
    before = batches.last_run_id()
    try:
        with db.atomic():
            insert_all(runs)
    except IntegrityError:  # another process has just stored one of the keys
        stored = [starts.store_locked(run, now) for run in runs]
        batches.add_absent(runs[0].host, str(runs[0].batch), sum(number <= before for number in stored))
        return stored
    place = (runs[0].host, runs[0].batch)
    ids = {position: number for number, host, batch, position in _AFTER.tuples(id=before) if (host, batch) == place}
    return [ids[run.position] for run in runs]


def _store_in_parts(home: Home, like: Run, entries: Sequence[Entry], progress: Callable[[int], object]) -> list[int]:
    with open_home(home), locks.one_host(like.host):
        first = _reserve(like, len(entries), home.now())
        positions = {"first_position": first, "last_position": first + len(entries) - 1}
        record = insert(LongList(host=like.host, batch=like.batch, touched_at=home.now(), **positions))
        batches.add_absent(like.host, record.batch, len(entries))
    transitions.hold_for_list(like)
    ids: list[int] = []
    try:
        for part in chunked(entries, PART):
            runs = _runs(like, part, first + len(ids))
            with open_home(home), locks.one_host(like.host):
                _touch(record, home.now(), is_whole=len(ids) + len(part) == len(entries))
                ids += _insert(runs, home.now())
                batches.add_absent(like.host, record.batch, -len(part))
            progress(len(part))
    finally:
        with suppress(Unavailable):  # then a tick does it
            long_lists.settle(home, record.id)
    return ids


def _touch(record: LongList, now: float, is_whole: bool) -> None:
    still_wanted = (LongList.id == record.id, LongList.touched_at == record.touched_at)
    if not LongList.update(touched_at=now, is_whole=is_whole).where(*still_wanted).execute():
        raise Unavailable("storing the list was interrupted for too long, so it was cancelled; submit it again")
    record.touched_at = now
