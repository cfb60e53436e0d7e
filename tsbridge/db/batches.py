"""Named groups of one-offs, and how far each has come."""

from collections import Counter
from dataclasses import dataclass

from peewee import SQL, ModelSelect, fn

from tsbridge.db import tuned
from tsbridge.db.models import Batch, Queue, Run
from tsbridge.db.reads import run_with_id
from tsbridge.db.statements import tuples
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.jobs import values
from tsbridge.states import FAILURES, NOT_DONE, UNFINISHED, State
from tsbridge.text import unknown

SAMPLE = 100  # how many of its latest successes the time left is reckoned from

batch_name = values.matching(r"\w[\w.-]{0,63}", "is not a batch's name: use up to 64 letters, digits, _ . and -")
any_batch_name = values.matching(r"\w[\w.#-]{0,63}", "is not a batch's name")  # with # it is a `for_each`'s

_IS_NOT_DONE = (Run.state << (*UNFINISHED, *NOT_DONE), Run.retried_as.is_null())


@dataclass(frozen=True)
class BatchProgress:
    """A run that was retried is counted as its retry."""

    name: str
    total: int
    done: int  # succeeded, or skipped by `only_if`
    failed: int
    cancelled: int
    running: int
    waiting: int
    time_left: float | None  # in seconds; unknown until one has succeeded


def last_run_id() -> int:
    return int(Run.select(fn.MAX(Run.id)).scalar() or 0)


def new_batch(host: str, now: float) -> str:
    """Make a batch for a list that was given no name. It is called after the id that its first run should get."""
    number = last_run_id() + 1
    while not begin(host, f"list-{number}", now):
        number += 1
    return f"list-{number}"


def begin(host: str, name: str, now: float) -> bool:
    """Make an empty batch, and return whether it is new."""
    insert = Batch.insert(host=host, name=name, size=0, is_awaited=False, touched_at=now).on_conflict_ignore()
    return bool(insert.as_rowcount().execute())


def reserve(host: str, name: str, count: int, now: float) -> int:
    """In a transaction: give out this many positions, and return the first."""
    if not tuned.GROW_BATCH.execute(host=host, name=name, count=count, now=now):
        begin(host, name, now)
        tuned.GROW_BATCH.execute(host=host, name=name, count=count, now=now)
    return int(tuned.BATCH.rows(host=host, name=name)[0].size) - count + 1


def add_absent(host: str, name: str, count: int) -> None:
    """In a transaction. A position without a run would otherwise be taken for one that is done."""
    Batch.update(absent=Batch.absent + count).where(Batch.name == name, Batch.host == host).execute()


def note_pruned(ids: list[int]) -> None:
    """In the transaction that is about to delete these runs."""
    counted = Run.select(Run.host, Run.batch, fn.COUNT(SQL("*")), fn.MAX(Run.id))
    undone = counted.where(Run.id << ids, Run.batch.is_null(False), *_IS_NOT_DONE).group_by(Run.host, Run.batch)
    for host, name, count, last in tuples(undone):
        noted = Batch.update(pruned_undone=Batch.pruned_undone + count, last_pruned=last)
        noted.where(Batch.name == name, Batch.host == host).execute()


def has_undone_work(host: str, name: str) -> bool:
    batch = tuned.BATCH.first(host=host, name=name)
    undone = Run.select(Run.id).where(Run.batch == name, Run.host == host, *_IS_NOT_DONE)
    return bool((batch and batch.pruned_undone) or undone.exists())


def find_batch(host: str, name: str) -> Batch:
    """This host's batch of that name, or else another host's, if only one has it."""
    batches = list(Batch.select().where(Batch.name == any_batch_name(name)))
    for batch in batches:
        if batch.host == host or len(batches) == 1:
            return batch
    if batches:
        hosts = ", ".join(sorted(batch.host for batch in batches))
        raise InvalidInput(f"the hosts {hosts} each have a batch {name}; ask on the one that you mean")
    latest = Batch.select(Batch.name).where(Batch.host == host).order_by(Batch.touched_at.desc()).limit(200)
    raise NotFound(unknown("batch", name, [batch.name for batch in latest]))


def open_batches(host: str, now: float) -> list[BatchProgress]:
    """Those with a run that has not ended, oldest first."""
    unfinished = Run.select(SQL("1")).where(Run.batch == Batch.name, Run.state << UNFINISHED, Run.host == host)
    batches = Batch.select().where(Batch.host == host, fn.EXISTS(unfinished)).order_by(Batch.id)
    return [progress_of(batch, now) for batch in batches]


def progress_of(batch: Batch, now: float) -> BatchProgress:
    """Those that are done are not counted but deduced, since a batch that is joined for years has millions."""
    query = Run.select(Run.state, fn.COUNT(SQL("*"))).where(
        Run.batch == batch.name, Run.host == batch.host, *_IS_NOT_DONE
    )
    total = batch.size - batch.absent
    counts = Counter(dict(tuples(query.group_by(Run.state))))
    counts[State.PENDING] += batch.unmade
    counts[State.FAILED] += batch.pruned_undone
    waiting = counts[State.PENDING] + counts[State.QUEUED]
    return BatchProgress(
        name=batch.name,
        total=total,
        done=total - counts.total(),
        failed=sum(counts[state] for state in FAILURES),
        cancelled=counts[State.CANCELLED],
        running=counts[State.RUNNING],
        waiting=waiting,
        time_left=_time_left(batch, waiting, now),
    )


def usual_in_batch(host: str, name: str) -> float | None:
    """The mean duration of its latest successes."""
    succeeded = _runs_of(host, name, State.SUCCEEDED).order_by(Run.id.desc())
    durations = [run.duration or 0 for run in succeeded.limit(SAMPLE)]
    return sum(durations) / len(durations) if durations else None


def _runs_of(host: str, name: str, state: State) -> "ModelSelect[Run]":
    columns = (Run.queue, Run.parent, Run.started_at, Run.ended_at)
    return Run.select(*columns).where(Run.batch == name, Run.state == state, Run.host == host)


def _time_left(batch: Batch, waiting: int, now: float) -> float | None:
    """If the rest take as long as the latest did, and have their queue to themselves."""
    usual = usual_in_batch(batch.host, batch.name)
    if usual is None:
        return None
    running = _runs_of(batch.host, batch.name, State.RUNNING)
    under_way = [max(0, usual - (now - (run.started_at or now))) for run in running]
    if not waiting:
        return max(under_way, default=0)
    return max(usual, (waiting * usual + sum(under_way)) / _slots(batch))


def _slots(batch: Batch) -> int:
    latest = _runs_of(batch.host, batch.name, State.SUCCEEDED).order_by(Run.id.desc()).first()
    queue = latest and Queue.get_or_none(Queue.host == batch.host, Queue.name == latest.queue)
    slots = queue.definition.slots if queue else 1
    whole = run_with_id(latest.parent) if latest and latest.is_part else None
    parallel = whole.definition.parallel if whole else None
    return min(slots, parallel or slots)
