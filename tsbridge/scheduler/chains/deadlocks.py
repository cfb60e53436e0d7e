"""Finds runs that wait for each other, as when two chains have each begun and each has the other as a step."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from tsbridge.db import tuned
from tsbridge.db.reads import chains_around
from tsbridge.jobs.definitions import Overlap
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission.blockers import blocker
from tsbridge.scheduler.context import Cycle
from tsbridge.states import State, Waits


def break_one(cycle: Cycle) -> None:
    """The chain that closed the circle ends as stalled, after its clean-ups."""
    steps = {step.id: step for step in tuned.WAITING_STEPS.rows(host=cycle.host.name, waits=Waits.OVERLAP.value)}
    waits_for: dict[int, list[int]] = defaultdict(list)
    for step in steps.values():
        found = blocker(step, cycle.view)
        if found and found.behind and step.definition.overlap != Overlap.ALLOW:  # else any of several ends will do
            waits_for[step.id].append(found.behind.id)
            for inner in chains_around(step)[:-1]:
                waits_for[inner.parent or 0].append(inner.id)
    try:
        TopologicalSorter(waits_for).prepare()
    except CycleError as circle:
        step = steps[max(number for number in circle.args[1] if number in steps)]
        reason = f"its step {step.step} waits for run {waits_for[step.id][0]} of {step.job}, which in turn waits for it"
        chain = chains_around(step)[-1]
        # A chain that is being stopped already can only be waiting for a clean-up, which nothing else would stop.
        transitions.stop_for(step if chain.stop else chain, State.STALLED, reason)
        cycle.has_more = True
