"""Reads finished runs for the timeline: one by one where they are few, merged into bands where they are many."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from peewee import SQL, Case, chunked, fn

from tsbridge.db.models import IS_WHOLE, Attempt, Run
from tsbridge.db.statements import tuples
from tsbridge.forecasting.playback import name_of
from tsbridge.page.tones import Tone, tone_of
from tsbridge.states import FAILURES, State

MOST_IN_A_LANE = 60
MOST_SINGLE = {Tone.GOOD: 2400, Tone.BAD: 1200, Tone.CLOSED: 1200, Tone.IDLE: 400}
MOST_SLICES = 3000  # of all jobs together
MOST_BATCHES = 20  # that get lanes of their own


@dataclass(slots=True)
class Stretch:
    """One run, or several of one lane."""

    queue: str
    name: str
    state: State
    start: float
    end: float
    run: int  # the latest
    count: int = 1
    due: float | None = None  # only of a single run
    # What the runs of a slice have in common. A slice is those of one kind that ended alike, at about the same time.
    first_run: int = 0
    job: str | None = None
    chain_job: str | None = None  # only of steps
    batch: str | None = None
    is_open: bool | None = None
    tone: Tone = Tone.IDLE


def ended_since(
    host: str, since: float, now: float, queue_of_job: Mapping[str, str], failing: Collection[str]
) -> list[Stretch]:
    groups: dict[Tone, dict[tuple[str, str], list[Stretch]]] = defaultdict(lambda: defaultdict(list))
    for each in _slices(host, since, now, queue_of_job):
        # A step is never open itself, so its failure counts for as long as its job is failing.
        has_failed_in_failing_job = each.state in FAILURES and each.chain_job in failing
        each.tone = tone_of(each.state, each.is_open or has_failed_in_failing_job)
        groups[each.tone][each.queue, each.name].append(each)

    stretches: list[Stretch] = []
    single: list[Stretch] = []
    for tone, lanes in groups.items():
        counts = [sum(each.count for each in slices) for slices in lanes.values()]
        went_wrong = tone in (Tone.BAD, Tone.CLOSED)
        # A band of failures would also cover the successes between them.
        most_in_one = MOST_SINGLE[tone] if went_wrong else MOST_IN_A_LANE
        limit = most_in_a_lane(counts, MOST_SINGLE[tone], most_in_one)
        for slices, count in zip(lanes.values(), counts, strict=True):
            is_batch = not went_wrong and slices[0].batch is not None
            if count > limit or is_batch:
                stretches += bands(slices, now - since, joins_regular=not went_wrong)
            else:
                single += slices
    return stretches + _singly(host, since, single)


def most_in_a_lane(counts: Iterable[int], most_in_all: int, most_in_one: int = MOST_IN_A_LANE) -> int:
    """The most runs that a lane may have and still show each. The fullest lanes are the first to become bands."""
    for count in sorted(counts):
        most_in_all -= count
        if count > most_in_one or most_in_all < 0:
            return min(count - 1, most_in_one)
    return most_in_one


def bands(stretches: list[Stretch], whole: float, joins_regular: bool = True) -> list[Stretch]:
    """Join them, but keep a gap that can be seen and that is longer than is usual among them."""
    stretches = sorted(stretches, key=lambda stretch: stretch.start)
    longest_gap = whole / 200
    if joins_regular:
        spacing = (stretches[-1].end - stretches[0].start) / sum(stretch.count for stretch in stretches)
        longest_gap = max(longest_gap, 2.5 * spacing)
    joined = [replace(stretches[0])]
    for stretch in stretches[1:]:
        last = joined[-1]
        if stretch.start - last.end > longest_gap:
            joined.append(replace(stretch))
            continue
        last.end = max(last.end, stretch.end)
        last.run = max(last.run, stretch.run)
        last.count += stretch.count
        last.due = None
    return joined


def _slices(host: str, since: float, now: float, queue_of_job: Mapping[str, str]) -> list[Stretch]:
    """The database sums the runs up, since a day may have hundreds of thousands."""
    parts = min(96, max(8, MOST_SLICES // (len(queue_of_job) or 1)))
    part = fn.ROUND((Run.ended_at - since) / ((now - since) / parts))
    kind = (Run.queue, Run.job, Run.chain_job, Run.batch, Run.state, Run.is_open)
    times = (fn.MIN(fn.COALESCE(Run.started_at, Run.ended_at)), fn.MAX(Run.ended_at))
    query = Run.select(*kind, *times, fn.MIN(Run.id), fn.MAX(Run.id), fn.COUNT(SQL("*"))).where(
        Run.ended_at >= since, Run.ended_at <= now + 60, Run.host == host, IS_WHOLE | Run.needs_slot
    )
    slices = []
    rows = tuples(query.group_by(*kind, part))
    for queue, job, chain_job, batch, state, is_open, start, end, first, last, count in rows:
        # A chain's own bar covers its steps, but for those that take slots in another queue.
        if chain_job is None or queue != queue_of_job.get(chain_job):
            name = name_of(chain_job or job, batch)
            slices.append(
                Stretch(queue, name, state, start, end, last, count, None, first, job, chain_job, batch, is_open)
            )
    _join_earlier_batches(slices)
    return slices


def _join_earlier_batches(slices: list[Stretch]) -> None:
    """Each list that is submitted is a batch, so there may be thousands. The earlier ones share a lane."""
    newest_first = sorted(slices, key=lambda each: each.run, reverse=True)
    batches = list(dict.fromkeys(each.batch for each in newest_first if each.batch))
    earlier = set(batches[MOST_BATCHES:])
    for each in slices:
        if each.batch in earlier:
            each.name = "(earlier batches)"


def _singly(host: str, since: float, slices: list[Stretch]) -> list[Stretch]:
    slice_of = {number: each for each in slices for number in _ids(host, since, each)}
    first_start = Attempt.select(fn.MIN(Attempt.started_at)).where(Attempt.run == Run.id)
    start = fn.COALESCE(Case(None, [(Run.attempt > 1, first_start)]), Run.started_at, Run.ended_at)
    due = Case(None, [(Run.made_at > Run.due_at, Run.made_at)], Run.due_at)
    query = Run.select(Run.id, due, start, Run.ended_at)
    return [
        replace(slice_of[number], start=started_at, end=ended_at, run=number, count=1, due=due_at)
        for numbers in chunked(slice_of, 500)
        for number, due_at, started_at, ended_at in tuples(query.where(Run.id << numbers))
    ]


def _ids(host: str, since: float, stretch: Stretch) -> list[int]:
    if stretch.count <= 2:
        return [stretch.first_run, stretch.run]
    query = Run.select(Run.id, Run.state, Run.is_open, Run.ended_at).where(
        Run.id.between(stretch.first_run, stretch.run),
        Run.job == stretch.job,
        Run.chain_job == stretch.chain_job,
        Run.batch == stretch.batch,
        Run.queue == stretch.queue,
        Run.host == host,
    )
    return [
        number
        for number, state, is_open, end in tuples(query)
        if state == stretch.state and is_open == stretch.is_open and (end or 0) >= since
    ]
