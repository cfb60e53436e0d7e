"""The plain look-ups that many parts need, each prepared once."""

from tsbridge.db.models import Queue, Run
from tsbridge.db.statements import Statement, given

RUN_BY_ID = Statement(Run, lambda: Run.select().where(Run.id == given("id")))
STEPS_OF_CHAIN = Statement(Run, lambda: Run.select().where(Run.parent == given("chain")))  # of all its attempts
_QUEUES = Statement(Queue, lambda: Queue.select().where(Queue.host == given("host")))


def queues_of(host: str) -> dict[str, Queue]:
    return {queue.name: queue for queue in _QUEUES.rows(host=host)}
