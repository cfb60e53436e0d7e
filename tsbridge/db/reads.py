"""Small queries that many modules share, such as a run's steps or retries."""

from collections.abc import Iterator

from tsbridge.db import tuned
from tsbridge.db.alert_models import JobStats
from tsbridge.db.models import Queue, Run
from tsbridge.states import NOT_DONE


def run_with_id(number: int | None) -> Run | None:
    return tuned.RUN_BY_ID.first(id=number)


def retries_of(run: Run) -> Iterator[Run]:
    """Its retry, then the retry of that, and so on."""
    while run.retried_as and (retry := run_with_id(run.retried_as)):
        yield retry
        run = retry


def tries_up_to(run: Run) -> Iterator[Run]:
    """The run itself, then the run that it is the retry of, and so on."""
    earlier: Run | None = run
    while earlier:
        yield earlier
        earlier = run_with_id(earlier.retry_of) if earlier.retry_of else None


def latest_retry(run: Run) -> Run:
    """The run that stands for it now: itself, unless it has been retried."""
    return [run, *retries_of(run)][-1]


def find_stats(host: str, subject: str) -> JobStats | None:
    return tuned.STATS.first(subject=subject, host=host)


def queues_of(host: str) -> dict[str, Queue]:
    return {queue.name: queue for queue in tuned.QUEUES.rows(host=host)}


def steps_of(chain: Run) -> list[Run]:
    """Those of its current attempt, in the order in which they were made."""
    steps = [step for step in tuned.STEPS_OF_CHAIN.rows(chain=chain.id) if step.parent_attempt == chain.attempt]
    return sorted(steps, key=lambda step: step.id)


def failed_items(run: Run, most: int) -> list[Run]:
    """The first in the list of a run with `for_each` that failed or were cancelled."""
    if run.items is None:
        return []
    failed = Run.select().where(Run.batch == run.items.batch, Run.state << NOT_DONE)
    return list(failed.where(Run.host == run.host).order_by(Run.position).limit(most))


def chains_around(run: Run) -> list[Run]:
    """The run itself, then its chain, and so on outwards."""
    runs = [run]
    while runs[-1].parent is not None and (chain := run_with_id(runs[-1].parent)):
        runs.append(chain)
    return runs
