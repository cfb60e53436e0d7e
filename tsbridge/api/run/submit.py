"""The calls that queue one-off commands. A list of commands is queued entirely or not at all.

A short list takes one transaction. A long one would keep other writers out for seconds, so its runs are stored in
parts and blocked. Once its `LongList` row says that it is whole, they are let go in parts. If the caller dies on the
way, a tick carries on from that row: it lets a whole list go, and cancels any other.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import islice
from typing import NamedTuple

from peewee import chunked

from tsbridge import forks, sizes
from tsbridge.api.base import Base, Command, Duration, When, as_here
from tsbridge.api.run import one_offs
from tsbridge.db import awaited, batches, locks, lookup
from tsbridge.db.models import Host, LongList, Run
from tsbridge.errors import InvalidInput, NotFound, Unavailable
from tsbridge.jobs import values
from tsbridge.jobs.definitions import Definition, parse_one_off, with_durations_as_text
from tsbridge.jobs.keys import Written
from tsbridge.scheduler import long_lists, transitions
from tsbridge.scheduler.triggers import new_runs
from tsbridge.states import Origin
from tsbridge.text import counted, moment, seconds, unknown, zone

MOST_COMMANDS = 1_000_000


class ListedCommand(NamedTuple):
    command: str | list[str]
    key: str | None


class Submitting(Base):
    def submit(
        self,
        command: Command,
        *,
        at: When | None = None,
        key: str | None = None,
        unique_for: Duration | None = None,
        batch: str | None = None,
        on_existing: Callable[[int], object] | None = None,
        **options: object,
    ) -> int:
        """Queue a one-off and return its run's id.

        If an unfinished run has this `key`, nothing is queued: that run's id is returned, and given to `on_existing`.
        With `unique_for`, so does a run that was submitted within that time, unless it failed or was cancelled.
        """
        with forks.lock:
            definition = parse_one_off({"command": command or "", **with_durations_as_text(options)})
        key = _key(key)
        span = _span_of_keys(unique_for, has_keys=key is not None)
        with self._changing(create=True) as (home, host):
            run = _one_off(host, definition, at, batch, home.now())
            one_offs.give_key(run, key)
            with nullcontext() if key is None and batch is None else locks.one_host(run.host):
                awaited.join(run)
                (number,) = one_offs.store([run], home.now(), span)
        if on_existing and number != run.id:
            on_existing(number)
        return number

    def submit_many(
        self,
        commands: Iterable[Command],
        *,
        at: When | None = None,
        keys: Iterable[str | None] | None = None,
        unique_for: Duration | None = None,
        batch: str | None = None,
        progress: Callable[[int], object] | None = None,
        **options: object,
    ) -> list[int]:
        """Queue one-offs as a batch, all or none, and return their ids in order.

        `keys` has a key or None for each command. While a long list is stored, `progress` is told how many more are.
        """
        if isinstance(commands, str) or "command" in options:
            raise InvalidInput("submit_many takes a list of commands")
        with forks.lock:
            shared = parse_one_off(with_durations_as_text(options))
        entries = _entries(commands, keys)
        span = _span_of_keys(unique_for, has_keys=keys is not None)
        with self._opened(create=True) as (home, host):
            like = _one_off(host, shared, at, batch, home.now())
        if len(entries) > sizes.RUNS_IN_BULK:
            return self._store_in_parts(like, entries, span, progress or (lambda count: None))
        with self._changing() as (home, _), locks.one_host(like.host):
            awaited.join(like)
            if entries:
                like.batch = batch or batches.new_batch(like.host, home.now())
            elif batch:
                batches.begin(like.host, batch, home.now())
            return one_offs.store(_runs(like, entries), home.now(), span)

    def _store_in_parts(
        self, like: Run, entries: Sequence[ListedCommand], span: float | None, progress: Callable[[int], object]
    ) -> list[int]:
        with self._opened() as (home, _), locks.one_host(like.host):
            awaited.join(like)
            like.batch = like.batch or batches.new_batch(like.host, home.now())
            first = batches.reserve(like.host, like.batch, len(entries), home.now())
            positions = {"first_position": first, "last_position": first + len(entries) - 1}
            record = LongList.create(host=like.host, batch=like.batch, touched_at=home.now(), **positions)
            batches.add_absent(like.host, like.batch, len(entries))
        transitions.hold_for_list(like)
        ids: list[int] = []
        try:
            for part in chunked(entries, sizes.RUNS_IN_BULK):
                runs = _runs(like, part)
                for position, run in enumerate(runs, first + len(ids)):
                    run.position = position
                with self._opened(), locks.one_host(like.host):
                    _touch(record, home.now(), is_whole=len(ids) + len(part) == len(entries))
                    ids += one_offs.store(runs, home.now(), span)
                    batches.add_absent(like.host, like.batch, -sum(run.id is not None for run in runs))
                progress(len(part))
        finally:
            with suppress(Unavailable):  # then a tick does it
                long_lists.settle(home, record.id)
            self._wake()
        return ids


def _one_off(me: Host, definition: Definition, at: When | None, batch: str | None, now: float) -> Run:
    """An unsaved run. Its host must have the queue and the channels that it names."""
    due = now if at is None else moment(at, now, zone=zone(definition.tz) if definition.tz else None)
    host = me if definition.host in (None, me.name) else _other_host(str(definition.host))
    lookup.find_queue(host.name, definition.queue)
    for name in definition.channels or ():
        if name not in host.channels:
            raise NotFound(unknown("channel", name, host.channels))
    with values.at("after"):
        for work in definition.after:
            _check_earlier_work(host.name, work, batch)
    run = new_runs.new_run(host.name, as_here(definition, me), Origin.ONE_OFF, due, now)
    if at is not None:
        run.made_at = now
    if batch is not None:
        with values.at("batch"):
            run.batch = batches.batch_name(batch)
        transitions.start_clock(run)
    return run


def _check_earlier_work(host: str, work: str, own_batch: str | None) -> None:
    if work.isdecimal():
        run = lookup.run_by_id(lookup.id_in(work))
        values.require(work == str(run.id), f"write {work} as {run.id}")
    else:
        values.require(batches.find_batch(host, work).host == host, f"the batch {work} is another host's")
        values.require(work != own_batch, "a run cannot come after its own batch")


def _other_host(name: str) -> Host:
    served = {host.name: host for host in Host.select() if host.home}
    if name not in served:
        raise NotFound(unknown("host", name, served))
    return served[name]


def _runs(like: Run, entries: Sequence[ListedCommand]) -> list[Run]:
    """Their definitions are left unparsed, for speed."""
    shared = like.definition.written
    transitions.start_clock(like)
    runs = []
    for entry in entries:
        run = like.copy(definition=Written({**shared, "command": entry.command}))
        one_offs.give_key(run, entry.key)
        runs.append(run)
    return runs


def _touch(record: LongList, now: float, is_whole: bool) -> None:
    still_wanted = (LongList.id == record.id, LongList.touched_at == record.touched_at)
    if not LongList.update(touched_at=now, is_whole=is_whole).where(*still_wanted).execute():
        raise Unavailable("storing the list was interrupted for too long, so it was cancelled; submit it again")
    record.touched_at = now


def _key(key: object) -> str | None:
    if key is None:
        return None
    if key == "":
        raise InvalidInput("the key must not be empty")
    if len(str(key)) > values.LONGEST_TEXT:
        raise InvalidInput(f"the key is longer than the limit of {values.LONGEST_TEXT:,} characters")
    return str(key)


def _span_of_keys(unique_for: Duration | None, has_keys: bool) -> float | None:
    if unique_for is None:
        return None
    with values.at("unique_for"):
        values.require(has_keys, "needs a key")
        return seconds(values.limit(values.duration_as_text(unique_for)))


def _entries(commands: Iterable[Command], keys: Iterable[str | None] | None) -> list[ListedCommand]:
    listed = list(islice(commands, MOST_COMMANDS + 1))
    if len(listed) > MOST_COMMANDS:
        raise InvalidInput(f"at most {MOST_COMMANDS:,} commands can be submitted at once")
    if isinstance(keys, str):
        raise InvalidInput("`keys` takes a list, with a key for each command")
    their_keys = [None] * len(listed) if keys is None else list(islice(keys, MOST_COMMANDS + 1))
    if len(their_keys) != len(listed):
        raise InvalidInput(
            f"{counted(len(their_keys), 'key')} for {counted(len(listed), 'command')}; give one for each"
        )
    entries = []
    for number, (command, key) in enumerate(zip(listed, their_keys, strict=True), 1):
        try:
            entries.append(ListedCommand(values.command(command), _key(key)))
        except InvalidInput as error:
            raise InvalidInput(f"command {number}: {error}") from None
    return entries
