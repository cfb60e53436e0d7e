"""Finds runs that wait for each other, as when two chains have each begun and each has the other as a step."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from tsbridge.db import statements
from tsbridge.db.models import Run
from tsbridge.db.statements import Statement, given
from tsbridge.jobs.definitions import Overlap
from tsbridge.scheduler import transitions
from tsbridge.scheduler.context import Cycle
from tsbridge.states import Origin, State, Waits

_BLOCKED_STEPS = Statement(
    Run, lambda: Run.select().where(Run.origin == Origin.STEP, Run.waits == Waits.TURN, Run.host == given("host"))
)
_RUNNING = Statement(
    Run,
    lambda: Run.select(Run.id, Run.job, Run.parent, Run.stop).where(
        Run.state == State.RUNNING, Run.host == given("host")
    ),
)


def break_one(cycle: Cycle) -> None:
    """The chain that closed the circle ends as stalled, after its clean-ups."""
    host = cycle.host.name
    blocked = {run.id: run for run in _BLOCKED_STEPS.rows(host=host) if run.definition.overlap != Overlap.ALLOW}
    if not blocked:
        return
    running = _RUNNING.rows(host=host)
    waits_for: dict[int, list[int]] = defaultdict(list)
    for run in [*running, *blocked.values()]:
        if run.parent:
            waits_for[run.parent].append(run.id)
    in_the_way = {run.job: run.id for run in running if run.job}
    for run in blocked.values():
        if run.job in in_the_way:
            waits_for[run.id].append(in_the_way[run.job])
    try:
        TopologicalSorter(waits_for).prepare()
    except CycleError as circle:
        step = blocked[max(number for number in circle.args[1] if number in blocked)]
        reason = f"its step {step.step} waits for run {waits_for[step.id][0]} of {step.job}, which in turn waits for it"
        chain = _outermost(step, {run.id: run for run in running})
        # A chain that is being stopped already can only be waiting for a clean-up, which nothing else would stop.
        victim = step if chain.stop else chain
        statements.change(victim, reason=reason)
        transitions.ask_to_stop(State.STALLED, Run.id == victim.id)
        cycle.has_more = True


def _outermost(run: Run, running: dict[int, Run]) -> Run:
    while run.parent in running:
        run = running[run.parent]
    return run
