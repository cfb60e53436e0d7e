"""Decides which pending runs may go on, and in which order."""

from itertools import takewhile

from tsbridge.db.models import LINE_ORDER, Queue, Run
from tsbridge.db.statements import Statement, given
from tsbridge.jobs.definitions import Overlap
from tsbridge.scheduler import transitions, turns
from tsbridge.scheduler.chains.rows import waits_for_stopped_steps
from tsbridge.scheduler.context import Cycle
from tsbridge.states import Origin, Precedence, Waits

MOST_CHAINS = 100

_READY = Statement(
    Run,
    lambda: (
        Run.select()
        .where(
            Run.waits == Waits.SLOT,
            Run.host == given("host"),
            Run.has_command == given("has_command"),
            Run.queue == given("queue"),
        )
        .order_by(*LINE_ORDER)
        .limit(given("limit"))
    ),
)
_READY_STEPS = Statement(Run, lambda: Run.select().where(Run.origin == Origin.STEP, Run.waits == Waits.SLOT))

Place = tuple[int, int, float, int]


def place_of(priority: int, precedence: int, ready_at: float, run: int) -> Place:
    """The lower goes first. It is the same order as `LINE_ORDER`."""
    return -priority, -precedence, ready_at, run


def place_in_line(run: Run) -> Place:
    return place_of(run.priority, run.precedence, run.ready_at, run.id)


def is_held(cycle: Cycle, run: Run) -> bool:
    """Whether its job is paused, it may have run before the database went back, or it is a clean-up that must wait."""
    if run.parent and run.definition.cleans_up:
        return waits_for_stopped_steps(run)
    if not cycle.holds.all:
        return False
    restore = cycle.holds.restore()
    if restore and run.due_at <= restore.since:
        return True
    if run.is_forced or (run.parent and run.precedence == Precedence.UNDER_WAY):
        return False
    return cycle.holds.job_pause(run.job, cycle.now) is not None


def may_use_queue(cycle: Cycle, run: Run) -> bool:
    """A paused queue lets a chain that is under way finish."""
    return run.precedence == Precedence.UNDER_WAY or not cycle.holds.queue_pause(run.queue, cycle.now)


def release_holds(cycle: Cycle) -> None:
    """Some hold has ended. Those runs that another still covers are set aside again when they come up."""
    transitions.bring_back(Waits.HOLD, cycle.now, Run.host == cycle.host.name)


def ready(cycle: Cycle, queue: Queue, limit: int, has_command: bool) -> list[Run]:
    """The next runs to start. Those that must wait for something else than a slot are set aside on the way."""
    while True:
        found = _head_of_line(cycle, queue, limit, has_command)
        # When very many must end at once, some are left for the next cycles.
        found = list(takewhile(lambda run: not _must_end(run, cycle.now), found))
        if not _set_aside_held(cycle, found) and not _set_aside_out_of_turn(cycle, found):
            return found


def _must_end(run: Run, now: float) -> bool:
    return run.stop is not None or (run.expires_at is not None and run.expires_at <= now)


def _head_of_line(cycle: Cycle, queue: Queue, limit: int, has_command: bool) -> list[Run]:
    if not cycle.holds.queue_pause(queue.name, cycle.now):
        return _READY.rows(host=queue.host, queue=queue.name, has_command=has_command, limit=limit)
    wanted = (queue.host, queue.name, has_command)
    steps = [run for run in _READY_STEPS.rows() if (run.host, run.queue, run.has_command) == wanted]
    return sorted((run for run in steps if may_use_queue(cycle, run)), key=place_in_line)[:limit]


def _set_aside_held(cycle: Cycle, found: list[Run]) -> bool:
    held = [run for run in found if is_held(cycle, run)]
    if not held:
        return False
    transitions.set_aside(Waits.HOLD, Run.id << [run.id for run in held])
    # The others that the same hold covers follow in one statement, however many they are.
    others = (Run.host == cycle.host.name, Run.parent.is_null())
    if restore := cycle.holds.restore():
        transitions.set_aside(Waits.HOLD, Run.due_at <= restore.since, *others)
    for job in {run.job for run in held if run.job}:
        if cycle.holds.job_pause(job, cycle.now):
            transitions.set_aside(Waits.HOLD, Run.job == job, ~Run.is_forced, *others)
        if following := turns.next_set_aside(cycle.host.name, job):
            transitions.give_turn(following, cycle.now)
    return True


def _set_aside_out_of_turn(cycle: Cycle, found: list[Run]) -> bool:
    of_jobs = [(run.job, run) for run in found if run.job]
    if not of_jobs:
        return False
    host = cycle.host.name
    busy = turns.active_counts(host)
    one_at_a_time = {job for job, run in of_jobs if run.definition.overlap != Overlap.ALLOW}
    busy.update({job: turns.retrying(host, job) for job in one_at_a_time})
    scheduled = turns.scheduled_counts(host)
    starting = []
    full = set()
    moved = False
    for job, run in of_jobs:
        may_overlap = run.definition.overlap == Overlap.ALLOW and run.has_command
        under_way = scheduled[job] if may_overlap else busy[job]
        if under_way >= _most_at_once(cycle, run):
            full.add(job)
        elif _yields_to_earlier_run(cycle, job, run):
            moved = True
        else:
            starting.append(run.id)
            busy[job] += 1
            if run.origin == Origin.SCHEDULE:
                scheduled[job] += 1
    if full:
        others = (Run.job << list(full), Run.waits == Waits.SLOT, Run.host == host, Run.id.not_in(starting))
        transitions.set_aside(Waits.TURN, *others)
    return moved or bool(full)


def _most_at_once(cycle: Cycle, run: Run) -> float:
    """How many runs of its job may be under way."""
    if run.definition.overlap != Overlap.ALLOW:
        return 1
    if not run.has_command:  # a chain holds no slot, so it needs a limit of its own
        return MOST_CHAINS + sum(queue.definition.slots for queue in cycle.queues.values())
    if run.origin == Origin.SCHEDULE:  # more could not run anyway, and a pile of them would go before all other work
        return cycle.queue(run.queue).definition.slots
    return float("inf")


def _yields_to_earlier_run(cycle: Cycle, job: str, run: Run) -> bool:
    """A job's runs start in the order in which they were made, wherever they stand in their queue's line."""
    if run.definition.overlap == Overlap.ALLOW or run.precedence == Precedence.UNDER_WAY:
        return False
    first = turns.next_to_start(cycle.host.name, job)
    if first is None or first.id == run.id:
        return False
    transitions.set_aside(Waits.TURN, Run.id == run.id)
    if first.waits == Waits.TURN:
        transitions.give_turn(first, cycle.now)
    transitions.lend_precedence(run, first)
    return True
