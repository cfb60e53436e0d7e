"""Inserts one-off runs, and deduplicates them by their keys."""

from collections.abc import Iterable, Sequence

from peewee import chunked, fn

from tsbridge import sizes
from tsbridge.db import batches, lookup, tuned
from tsbridge.db.fields import db
from tsbridge.db.models import Run
from tsbridge.db.statements import insert, insert_all
from tsbridge.jobs import work
from tsbridge.states import NOT_DONE


def give_key(run: Run, key: str | None) -> None:
    if key is not None:
        run.key = key
        run.key_hash = run.open_key = lookup.hash_of_key(run.host, key)
        run.work = work.with_key(run.key_hash, run.definition.written)


def holders_of_keys(runs: Iterable[Run]) -> dict[str, Run]:
    """The unfinished runs that have the keys of these, by hash."""
    hashes = [run.key_hash for run in runs if run.key_hash]
    if len(hashes) > 1:
        columns = Run.select(Run.id, Run.open_key)
        holders = [run for part in chunked(hashes, sizes.IDS_AT_ONCE) for run in columns.where(Run.open_key << part)]
    else:
        holders = tuned.HOLDER_OF_KEY.rows(hash=hashes[0]) if hashes else []
    return {str(holder.open_key): holder for holder in holders}


def _recent_holders(runs: Iterable[Run], since: float) -> dict[str, Run]:
    """The runs with these keys that were submitted after that time, and have neither failed nor been cancelled."""
    counts = (fn.COALESCE(Run.made_at, Run.due_at) > since, Run.state.not_in(NOT_DONE), Run.stop.is_null())
    latest = Run.select(Run.key_hash, fn.MAX(Run.id)).where(*counts).group_by(Run.key_hash)
    parts = chunked((run.key_hash for run in runs if run.key_hash), sizes.IDS_AT_ONCE)
    return {key: Run(id=number) for part in parts for key, number in db.execute(latest.where(Run.key_hash << part))}


def store(runs: Sequence[Run], now: float, unique_for: float | None = None) -> list[int]:
    """Return each one's id, or else that of the run that has its key. Only those stored get an `id`.

    They share a host and a batch. The caller has locked the host, unless they have neither keys nor a batch.
    """
    holders = holders_of_keys(runs)
    if unique_for:
        holders = _recent_holders(runs, since=now - unique_for) | holders
    answers = [holders.setdefault(run.key_hash, run) if run.key_hash else run for run in runs]
    new = [run for run, answer in zip(runs, answers, strict=True) if answer is run]
    if new and new[0].batch is not None and new[0].position is None:
        first = batches.reserve(new[0].host, new[0].batch, len(new), now)
        for position, run in enumerate(new, first):
            run.position = position
    if len(new) == 1:
        insert(new[0])
    elif new:
        _insert_together(new)
    return [answer.id for answer in answers]


def _insert_together(runs: list[Run]) -> None:
    """Not every database returns the ids of a bulk insert, so they are looked up by position."""
    before = batches.last_run_id()
    insert_all(runs)
    later = Run.select(Run.id, Run.host, Run.batch, Run.position).where(Run.id > before)
    place = (runs[0].host, runs[0].batch)
    ids = {position: number for number, host, batch, position in db.execute(later) if (host, batch) == place}
    for run in runs:
        run.id = ids[run.position]
