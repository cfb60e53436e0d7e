"""Finds the runs that others depend on through `after`, so that retention keeps them, and refuses cycles."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache

from peewee import Value

from tsbridge.db import failures, tuned
from tsbridge.db.fields import db
from tsbridge.db.freshness import Need, due_run, jobs_of
from tsbridge.db.models import Batch, Job, Run
from tsbridge.db.reads import latest_retry, retries_of, run_with_id
from tsbridge.errors import InvalidInput
from tsbridge.states import UNFINISHED, Origin, Waits

_HAS_AFTER = Value('%"after"%', converter=False)  # so that the other definitions are never parsed


def _named_by_one_offs(*which: object) -> set[str]:
    """The ids and the batches in their `after`."""
    texts = Run.select(Run.definition).where(
        Run.origin.concat("") == Origin.ONE_OFF.value, Run.definition**_HAS_AFTER, *which
    )
    written = (json.loads(text).get("after", ()) for (text,) in db.execute(texts))
    return {str(name) for each in written for name in (each if isinstance(each, list | tuple) else [each])}


def by_one_offs() -> tuple[list[int], set[str]]:
    """The runs and the batches that a one-off comes after, if that has not ended or is an open failure."""
    names = _named_by_one_offs(Run.state << UNFINISHED) | _named_by_one_offs(tuned.IS_OPEN)
    runs = [run for name in names if name.isdecimal() and (run := run_with_id(int(name)))]
    return [each.id for run in runs for each in (run, *retries_of(run))], names


def by_jobs(host: str) -> Iterator[int]:
    """The successes that due runs will rest on: each job's next, and those that have not ended or are open failures."""
    job_named = jobs_of(host)
    for job in list(Job.select().where(Job.definition**_HAS_AFTER, Job.host == host)):
        if not job.definition.after or job.follows:
            continue
        runs = [due_run(job, job.next_due)] if job.next_due else []
        runs.extend(Run.select().where(Run.job == job.name, Run.waits << list(Waits), Run.host == host))
        runs.extend(Run.select().where(*failures.of(host, job.name)))
        for run in runs:
            successes = [Need(run, name, job_named).success() for name in job.definition.after]
            yield from (success.id for success in successes if success)


def join(run: Run) -> None:
    """For a new one-off that is about to be stored, with its host locked. Refuses one that could never start."""
    if not run.definition.after:
        return
    batch = tuned.BATCH.first(host=run.host, name=run.batch)
    if batch and batch.is_awaited:
        Circles().refuse(run, tries=[])
    Batch.update(is_awaited=True).where(
        Batch.name << run.definition.after, Batch.host == run.host, ~Batch.is_awaited
    ).execute()


class Circles:
    """Refuses a one-off that comes after work which in turn waits for it. Like runs in a row share one search."""

    def __init__(self) -> None:
        self._reached = lru_cache(maxsize=1)(_reached_from)

    def refuse(self, run: Run, tries: Sequence[Run]) -> None:
        """It is about to join its batch, and to stand for these earlier runs."""
        own = {run.batch, *(str(each.id) for each in tries)}
        for name in sorted(filter(own.__contains__, self._reached(run.host, run.definition.after))):
            named = f"run {name}" if name.isdecimal() else f"its own batch {name}"
            raise InvalidInput(f"the work that it comes after waits for {named}, so neither could ever start")


def _reached_from(host: str, names: tuple[str, ...]) -> set[str]:
    """All that the unfinished runs of these ids and batches wait for, however indirectly."""
    reached = set(names)
    unread = list(names)
    while unread:
        name = unread.pop()
        if not name.isdecimal():
            further = _named_by_one_offs(Run.batch == name, Run.state << UNFINISHED, Run.host == host)
        elif other := run_with_id(int(name)):
            further = _named_by_one_offs(Run.id == latest_retry(other).id, Run.ended_at.is_null())
        else:
            further = set()
        unread += further - reached
        reached |= further
    return reached
