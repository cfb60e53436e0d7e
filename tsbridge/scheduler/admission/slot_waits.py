"""Records, for `show`, which run a waiting run was queued behind. Only the tick does this."""

from collections.abc import Iterator

from peewee import chunked

from tsbridge import sizes
from tsbridge.db import tuned
from tsbridge.db.models import Queue, Run
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission.blockers import blocker
from tsbridge.scheduler.context import Cycle
from tsbridge.states import State, Waits


def note(cycle: Cycle) -> None:
    active = tuned.ACTIVE_RUNS.rows(host=cycle.host.name)
    for queue in cycle.queues.values():
        commands = [run for run in active if run.queue == queue.name and run.needs_slot]
        running = [run.id for run in commands if run.state == State.RUNNING]
        if len(running) >= queue.definition.slots:
            in_line = [run.id for run in commands if run.state == State.QUEUED]
            _note_queue(queue, running, [*in_line, *_needing_only_a_slot(cycle, queue)], cycle.now)


def _needing_only_a_slot(cycle: Cycle, queue: Queue) -> Iterator[int]:
    """The first of the ready order. Those among them that need a lock too are noted as waiting for that."""
    for run in tuned.READY.rows(host=queue.host, queue=queue.name, needs_slot=True, limit=sizes.RUNS_ONE_BY_ONE):
        found = blocker(run, cycle.view) if run.definition.lock else None
        if found and found.kind == Waits.LOCK:
            transitions.note_lock(run, found)
        else:
            yield run.id


def _note_queue(queue: Queue, running: list[int], waiting: list[int], now: float) -> None:
    """The run that has had its slot longest is named. It replaces another cause once it is most of the wait."""
    if not waiting:
        return
    holder = Run.select().where(Run.id << running).order_by(Run.started_at).get()
    since = holder.started_at or now
    is_most_of_wait = Run.due_at > since - (now - since)
    is_news = Run.waited_behind.is_null() | (Run.waited_behind != holder.id)
    is_cause = Run.waited_for.is_null() | (is_most_of_wait & is_news)
    for ids in chunked(waiting, sizes.IDS_AT_ONCE):
        transitions.note_wait(f"a slot in {queue.name}", holder, Run.id << ids, is_cause)
