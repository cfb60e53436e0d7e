"""The plain look-ups that many parts need."""

from tsbridge.db import tuned
from tsbridge.db.models import Queue, Run
from tsbridge.db.statements import Statement, given
from tsbridge.db.tuned import RUN_BY_ID as RUN_BY_ID

STEPS_OF_CHAIN = Statement(Run, lambda: Run.select().where(Run.parent == given("chain")))  # of all its attempts


def queues_of(host: str) -> dict[str, Queue]:
    return {queue.name: queue for queue in tuned.QUEUES.rows(host=host)}


def steps_of(chain: Run) -> list[Run]:
    """Those of its current attempt, in the order in which they were made."""
    steps = [step for step in STEPS_OF_CHAIN.rows(chain=chain.id) if step.parent_attempt == chain.attempt]
    return sorted(steps, key=lambda step: step.id)


def chains_around(run: Run) -> list[Run]:
    """The run itself, then its chain, and so on outwards."""
    runs = [run]
    while runs[-1].parent is not None and (chain := RUN_BY_ID.first(id=runs[-1].parent)):
        runs.append(chain)
    return runs
