"""The failures of one-offs that nobody has made good or acknowledged."""

from peewee import fn

from tsbridge.db.models import Run
from tsbridge.jobs.definitions import AlertOn
from tsbridge.states import FAILURES, State

MOST_LOOKED_AT = 1000


def standing(host: str, since: float, now: float) -> list[Run]:
    """The latest first. A retry that failed stands for itself. NOT IN keeps the database to the index of the ends."""
    retry = Run.alias()
    outcome = retry.select(retry.id).where(retry.id == Run.retried_as, retry.state << (State.SUCCEEDED, *FAILURES))
    failed = Run.select(Run.id, Run.definition, Run.batch).where(
        Run.ended_at.between(since, now),
        Run.state.not_in([state for state in State if state not in FAILURES]),
        fn.COALESCE(Run.job, Run.step, "") == "",
        Run.acked_by.is_null(),
        Run.host == host,
        ~fn.EXISTS(outcome),
    )
    latest = failed.order_by(Run.ended_at.desc(), Run.id.desc()).limit(MOST_LOOKED_AT)
    return [run for run in latest if run.definition.alert != AlertOn.NEVER]
