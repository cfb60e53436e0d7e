"""Decides which runs are handed over, and to which workers. The workers themselves decide nothing.

What a queue has handed over is always the head of its ready order: one ticket for each free slot, and behind those the
runs that may wait in the spooler's own line, up to the first that may not.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from tsbridge import sizes
from tsbridge.db import tuned
from tsbridge.db.models import Queue, Run
from tsbridge.runner import tickets
from tsbridge.scheduler.admission import admitting
from tsbridge.scheduler.admission.blockers import blocker
from tsbridge.scheduler.admission.order import Place, may_wait_in_line, place_of
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.dispatch import stops
from tsbridge.scheduler.dispatch.survey import Load, Survey
from tsbridge.scheduler.dispatch.workers import Handover, may_share_worker
from tsbridge.spoolers.protocol import Spooler
from tsbridge.states import Kind, Origin, Precedence

TICKET_SECONDS = 0.05  # of work on one ticket, which is the most that a power cut can lose


class Pace:
    """How long each queue's latest one-offs took. A new process knows nothing, and begins with one on a ticket."""

    def __init__(self) -> None:
        self._durations: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=sizes.RUNS_ON_A_TICKET))

    def learn(self, survey: Survey) -> None:
        for claimed in survey.claimed:
            if claimed.is_over and claimed.runs and _is_one_of_many(claimed.runs[0]):
                durations = self._durations[tickets.queue_of(claimed.token)]
                durations.extend(result.ended - result.started for result in claimed.ticket.results.values())

    def ticket_size(self, queue: str) -> int:
        durations = self._durations[queue]
        fitting = TICKET_SECONDS * len(durations) / max(sum(durations), 1e-6)
        return max(1, min(int(fitting), 2 * len(durations), sizes.RUNS_ON_A_TICKET))


def dispatch(cycle: Cycle, queue: Queue, load: Load, pace: Pace) -> Handover:
    handover = Handover(cycle, queue, load)
    spooler = handover.spooler
    unclaimed = _unblocked(cycle, load.unclaimed)
    if cycle.backing_off(queue):
        return handover
    free = spooler.slots - load.busy
    # One call that enqueues many workers costs less than many calls, so the line is filled only when it is half empty.
    room = spooler.lookahead if len(unclaimed) - free <= spooler.lookahead // 2 else 0
    kept = set()
    for runs in _in_order(cycle, queue, spooler, unclaimed, free, pace):
        first = runs[0]
        may_wait = may_wait_in_line(first, queue.definition)
        if first.token is None and (free > 0 or (may_wait and -free < room)):
            handover.add(runs, has_slot=free > 0)
        elif first.token and (free > 0 or (may_wait and not handover.new_workers)):
            kept.add(first.id)
        else:
            handover.is_backlogged = True
            break
        free -= 1
    if spooler.keeps_places and any(worker.is_reusable for worker in load.idle):
        # A cluster may never start another worker, so the idle one gets what waits there in the next cycle.
        kept -= {run.id for run in unclaimed if may_share_worker(run, spooler)}
    for run in reversed(unclaimed):  # from the back, so that the spooler starts no later one meanwhile
        if run.id not in kept:
            stops.revoke_unclaimed(cycle, str(run.token))
    handover.dismiss_idle_workers(is_slot_wanted=bool(kept) and not spooler.keeps_places)
    return handover


def _unblocked(cycle: Cycle, unclaimed: list[int]) -> list[Run]:
    """The first runs of the unclaimed tickets, in order. A ticket whose run has been blocked since is revoked."""
    runs = []
    for number in unclaimed:
        (run,) = tuned.RUN_BY_ID.rows(id=number)
        if run.token and blocker(run, cycle.view):
            stops.revoke_unclaimed(cycle, run.token)
        elif run.token:
            runs.append(run)
    return sorted(runs, key=place_of)


def _in_order(
    cycle: Cycle, queue: Queue, spooler: Spooler, unclaimed: list[Run], free: int, pace: Pace
) -> Iterable[list[Run]]:
    """The runs of each ticket, unclaimed or yet to be written."""

    def place(runs: list[Run]) -> Place:
        if runs[0].token and spooler.keeps_places:
            return -runs[0].priority, -max(Precedence) - 1, 0, runs[0].id
        return place_of(runs[0])

    size = _ticket_size(queue, free, pace)
    ready = admitting.ready(cycle, queue, needs_slot=True, expected=max(free, 0) * size + 1, has_slot=free > 0)
    return heapq.merge(sorted(([run] for run in unclaimed), key=place), _grouped(ready, size, spooler), key=place)


def _ticket_size(queue: Queue, free: int, pace: Pace) -> int:
    """Short commands share a ticket, but not so many that a slot stays empty."""
    size = pace.ticket_size(queue.name)
    if size == 1 or free <= 0:
        return 1
    waiting = tuned.READY_IDS.tuples(host=queue.host, queue=queue.name, needs_slot=True, limit=size * free)
    return min(size, math.ceil(len(waiting) / free)) or 1


def _grouped(ready: Iterator[Run], size: int, spooler: Spooler) -> Iterator[list[Run]]:
    group: list[Run] = []
    for run in ready:
        may_share = _is_one_of_many(run) and not run.definition.lock and spooler.may_share(run.definition)
        if group and not (may_share and _may_follow(group[-1], run)):
            yield group
            group = []
        group.append(run)
        if len(group) == size or not may_share:
            yield group
            group = []
    if group:
        yield group


def _is_one_of_many(run: Run) -> bool:
    """A one-off or an item."""
    return run.origin == Origin.ONE_OFF or run.kind == Kind.ITEM


def _may_follow(before: Run, run: Run) -> bool:
    return (run.priority, run.parent) == (before.priority, before.parent) and run.id > before.id
