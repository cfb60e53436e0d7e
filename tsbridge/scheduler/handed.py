"""The tickets that the database has handed over, and the runs on them."""

from typing import NamedTuple

from peewee import fn

from tsbridge.db.models import Run
from tsbridge.db.statements import Statement, given
from tsbridge.states import ACTIVE, State

_HANDED_OVER = (Run.state << ACTIVE) & (Run.host == given("host"))
# Adding 0 to the id keeps the database from answering by the primary key, which would read the whole history.
_TICKETS = Statement(
    Run,
    lambda: (
        Run.select(
            Run.token,
            fn.COUNT(Run.id),
            fn.MIN(Run.id + 0),
            *map(fn.MAX, (Run.id + 0, Run.queue, Run.state, Run.priority, Run.precedence, Run.ready_at, Run.parent)),
        )
        .where(_HANDED_OVER, Run.token.is_null(False))
        .group_by(Run.token)
    ),
)
_RUNS = Statement(Run, lambda: Run.select().where(_HANDED_OVER, Run.token == given("token")))


class Handed(NamedTuple):
    """One ticket. Its runs have the same priority and precedence, and are in the order of their ids."""

    token: str
    size: int
    first_run: int
    last_run: int
    queue: str
    latest_state: str  # the last in the alphabet, in which "running" comes after "queued"
    priority: int
    precedence: int
    ready_at: float  # that of the last run
    chain: int | None

    @property
    def has_step(self) -> bool:
        return self.chain is not None

    @property
    def has_running_run(self) -> bool:
        return self.latest_state == State.RUNNING


def tickets_of(host: str) -> list[Handed]:
    return [Handed(*row) for row in _TICKETS.tuples(host=host)]


def runs_on(host: str, token: str) -> list[Run]:
    return sorted(_RUNS.rows(host=host, token=token), key=lambda run: run.id)
