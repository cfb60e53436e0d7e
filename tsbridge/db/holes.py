"""The due times that back-fills have failed to fill."""

from dataclasses import dataclass

from peewee import fn

from tsbridge.db.models import Job, Run
from tsbridge.db.statements import tuples
from tsbridge.states import FAILURES, UNFINISHED, Origin, State


@dataclass(frozen=True)
class Hole:
    """A due time whose back-fill ended badly, and which nothing has filled since. One that was acknowledged is none."""

    job: str
    due_at: float
    run: int
    state: State


def open_holes(host: str) -> list[Hole]:
    """By job, and the oldest first. A success for another due time does not close one."""
    later = Run.alias()
    is_being_filled = later.state << (State.SUCCEEDED, *UNFINISHED)
    # A back-fill that failed again is the hole now. One that was cancelled has filled nothing.
    is_replaced = (later.origin == Origin.BACKFILL) & (later.state != State.CANCELLED)
    closing = later.select(later.id).where(
        later.job == Run.job,
        later.due_at == Run.due_at,
        later.host == Run.host,
        later.id > Run.id,
        later.origin != Origin.STEP,
        is_being_filled | is_replaced,
    )
    job = Job.select(Job.id).where(Job.name == Run.job, Job.host == Run.host)
    holes = (
        Run.select(Run.job, Run.due_at, Run.id, Run.state)
        .where(Run.origin == Origin.BACKFILL, Run.waits.is_null(), Run.state << FAILURES, Run.host == host)
        .where(Run.acked_by.is_null(), fn.EXISTS(job), ~fn.EXISTS(closing))
        .order_by(Run.job, Run.due_at)
    )
    return [Hole(*row) for row in tuples(holes)]
