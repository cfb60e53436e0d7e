"""The filters that `history`, `cancel`, `retry`, `ack` and `wait` share, as conditions that the indexes can answer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from peewee import Case, Expression, Field, Select, chunked, fn

from tsbridge import sizes
from tsbridge.db import lookup
from tsbridge.db.backend.dialects import MariaDb, Sqlite
from tsbridge.db.fields import db
from tsbridge.db.models import IS_WHOLE, Queue, Run
from tsbridge.db.reads import chains_around
from tsbridge.db.tuned import IS_OPEN
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.jobs.values import short_name
from tsbridge.states import ITEMS_MARK, UNFINISHED, Origin, SkippedBy, State
from tsbridge.text import unknown

NO_ID = 1 << 62  # higher than any


@dataclass(frozen=True)
class Selection:
    """The runs that meet all that is given. Steps are among them only if they are named by id."""

    host: str | None = None
    ids: tuple[int, ...] | None = None
    job: str | None = None
    batch: str | None = None
    queue: str | None = None
    since: float | None = None  # they had not ended by then
    states: tuple[State, ...] | None = None

    @property
    def is_everything(self) -> bool:
        return self == Selection(host=self.host)

    @property
    def list_run(self) -> str:
        """If it names the batch of a list's items: the id of the list's run."""
        return (self.batch or "").partition(ITEMS_MARK)[2]

    def parts(self) -> Iterator[list[Expression]]:
        """Lists of conditions, for newer runs first. There are several because a query holds only so many ids."""
        shared = self._conditions()
        if self.ids is None:
            yield shared if self.list_run else [*shared, self._id_range(), IS_WHOLE]
            return
        for ids in chunked(sorted(set(self.ids), reverse=True), sizes.IDS_AT_ONCE):
            yield [*shared, with_ids(ids)]

    def _conditions(self) -> list[Expression]:
        conditions: list[Expression] = []
        if self.host is not None:
            conditions.append(Run.host == self.host)
        if self.job is not None:
            conditions.append(Run.job == self.job)
        if self.batch is not None:
            conditions.append(_among(Run.batch, [self.batch]))
        if self.queue is not None:
            conditions.append(self._in_queue(self.queue))
        if self.states is not None:
            conditions.append(_among(Run.state, self.states))
        if self.since is not None:
            conditions += _not_ended_by(self.since)
        return conditions

    def _in_queue(self, queue: str) -> Expression:
        """The function keeps SQLite from the queue's index, when another filter is likely to leave fewer runs."""
        has_rare_states = self.states is not None and State.SUCCEEDED not in self.states
        if isinstance(db.obj, Sqlite) and (self.job or self.batch or has_rare_states):
            return fn.COALESCE(Run.queue, "") == queue
        return _among(Run.queue, [queue])

    def _id_range(self) -> Expression:
        """The stretch of the history that all filters share, which spares a search of the rest."""
        named = ((Run.job, self.job), (Run.batch, self.batch), (Run.queue, self.queue))
        ends = [_ends(column, [value]) for column, value in named if value is not None]
        if self.states is not None:
            ends.append(_ends(Run.state, self.states))
        first = max((lowest for lowest, _ in ends), default=1)
        last = min((highest for _, highest in ends), default=NO_ID)
        return Run.id.between(first, last)

    def chains_at_work(self) -> list[int]:
        """The outermost chains that have an unfinished step of this job and in this queue."""
        conditions = self.among(UNFINISHED)._conditions()
        steps = Run.select(Run.id, Run.parent).where(*conditions, Run.origin == Origin.STEP)
        return sorted({chains_around(step)[-1].id for step in steps})

    def latest_ended(self) -> list[int]:
        """The newest that has ended, if any; for a step, its outermost chain. One that `overlap` skipped is none."""
        overlapped = fn.COALESCE(Run.skipped_by, "") == SkippedBy.OVERLAP.value
        ended = Run.select(Run.id, Run.parent).where(*self._conditions(), ~overlapped)
        newest = ended.where(Run.ended_at + 0 >= 0).order_by(Run.id.desc()).limit(1)  # adding 0 avoids that index
        return [chains_around(run)[-1].id for run in newest]

    def matching(self, *more: Expression) -> list[int]:
        """Their ids, oldest first."""
        found: list[int] = []
        for conditions in self.parts():
            found += [number for (number,) in db.execute(Run.select(Run.id).where(*conditions, *more))]
        return sorted(found)

    def only_open(self) -> "Selection":
        """Only those of them that are open failures. They are named by id, which spares a search of the history."""
        here = [] if self.host is None else [Run.host == self.host]
        found = {number for (number,) in db.execute(Run.select(Run.id).where(IS_OPEN, *here))}
        return replace(self, ids=tuple(found if self.ids is None else found.intersection(self.ids)))

    def among(self, states: Iterable[State]) -> "Selection":
        """Only those of them that are in one of these states."""
        return replace(self, states=tuple(state for state in states if self.states is None or state in self.states))


def with_ids(ids: Sequence[int]) -> Expression:
    """For different ids in order. Those of a list have no gaps, and a range is much cheaper to ask for."""
    lowest, highest = sorted((ids[0], ids[-1]))
    if highest - lowest == len(ids) - 1:
        return Run.id.between(lowest, highest)
    return Run.id << ids


def _among(column: Field, values: Sequence[str]) -> Expression:
    """Given a single value, MariaDB would go back through all its runs, and ignore the range of ids."""
    if isinstance(db.obj, MariaDb):
        values = [*values, ""]
    return column << values


def _ends(column: Field, values: Sequence[str]) -> tuple[int, int]:
    """The lowest and the highest id of the runs with one of these values, or else an empty range.

    Each is the nearest entry in the column's index. Asked for an equal one, a server may search the history by id.
    """
    looks = []
    for value in values:
        nearest = Run.select(Case(column, [(value, Run.id)])).where(IS_WHOLE).limit(1)
        looks.append(nearest.where(column >= value).order_by(column, Run.id))
        looks.append(nearest.where(column <= value).order_by(column.desc(), Run.id.desc()))
    # It is one statement, so that no run can slip from one state into another between the looks.
    ids = [number for number in db.execute(Select(columns=looks)).fetchone() if number] if looks else []
    return min(ids, default=1), max(ids, default=0)


def _not_ended_by(since: float) -> list[Expression]:
    """A few runs are named by id. Of many, the lowest id spares a search of all that is older."""
    recent = (Run.state << UNFINISHED, Run.ended_at >= since)  # in this order, a run that ends meanwhile is found
    unfinished, ended = (Run.select(Run.id).where(condition) for condition in recent)
    ids = [number for (number,) in db.execute(ended.union_all(unfinished).limit(sizes.IDS_AT_ONCE))]
    if len(ids) < sizes.IDS_AT_ONCE:
        return [Run.id << ids]
    # Adding 0 keeps an index from being used.
    lowest = [Run.select(fn.MIN(Run.id + 0)).where(condition).scalar() for condition in recent]
    first = min(filter(None, lowest), default=NO_ID)
    return [Run.id >= first, Run.ended_at.is_null() | (Run.ended_at + 0 >= since)]


def states_named(names: str | Iterable[str] | None) -> tuple[State, ...] | None:
    if names is None:
        return None
    if isinstance(names, str):
        names = [names]
    states = []
    for name in map(str, names):
        if name.lower() not in tuple(State):
            raise InvalidInput(unknown("state", name, State))
        states.append(State(name.lower()))
    return tuple(states)


def ids_of(host: str, runs: Iterable[int | str], prefers_unfinished: bool = False) -> tuple[int, ...]:
    """Each must exist. A job's name stands for one of its runs, as in `lookup.find_run`."""
    if isinstance(runs, str | int):
        raise InvalidInput("`runs` takes a list of runs")
    ids = tuple(lookup.id_of(host, run, prefers_unfinished) for run in runs)
    for missing in set(ids).difference(Selection(ids=ids).matching()):
        raise lookup.no_such_run(missing)
    return ids


def check_queue(host: str | None, name: str) -> None:
    """A misspelt name is refused, but a queue that was removed still has a history."""
    if Queue.select().where(Queue.name == short_name(name)).exists():
        return
    if not Run.select().where(Run.queue == name, IS_WHOLE).exists():
        known = Queue.select().where(Queue.host == host) if host else Queue.select()
        raise NotFound(unknown("queue", name, [queue.name for queue in known]))
