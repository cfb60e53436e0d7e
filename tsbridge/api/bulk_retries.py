"""Retries many runs, and passes over those that must not or cannot run again."""

from collections.abc import Callable, Sequence
from functools import cache

from peewee import chunked

from tsbridge.api import retries, starts
from tsbridge.db import locks
from tsbridge.db.access import open_home
from tsbridge.db.models import Job, Run
from tsbridge.db.reads import RUN_BY_ID, queues_of
from tsbridge.db.selection import IDS_AT_ONCE, Selection, with_ids
from tsbridge.home import Home
from tsbridge.states import FAILURES, Origin, State

PART = 250  # in one transaction, for which other writers must wait
KEY_IS_TAKEN = "a run with the same key has yet to end"

PassOver = Callable[[int, str], object]  # is told a run's id, and the reason


class _Screen:
    """Judges the runs of one request, oldest first."""

    def __init__(self, are_named: bool) -> None:
        self._are_named = are_named
        self._keys: set[str] = set()  # those that the retries so far will hold
        self._queues_of = cache(queues_of)
        self._job = cache(lambda host, name: Job.get_or_none(Job.name == name, Job.host == host))

    def objection(self, run: Run) -> str | None:
        job: Job | None = self._job(run.host, run.job) if run.job else None
        if run.job and not self._are_named:
            if job is None:
                return f"the job {run.job} has been removed; give the ids to retry them all the same"
            if not job.definition.enabled:
                return f"the job {run.job} is disabled; give the ids to retry them all the same"
        queue = job.definition.queue if job else run.queue
        if queue not in self._queues_of(run.host):
            return f"the queue {queue} has been removed"
        if run.key_hash:
            if run.key_hash in self._keys or starts.holder_of_key(run):
                return KEY_IS_TAKEN
            self._keys.add(run.key_hash)
        return None


def candidates(selection: Selection, pass_over: PassOver) -> list[int]:
    """Those that `retry_all` should retry. Skipped runs are among them only if their ids or their state were given."""
    states = [*FAILURES, State.CANCELLED]
    if selection.ids is not None or selection.states is not None:
        states.append(State.SKIPPED)
    ended = selection.among(states).matching(Run.retried_as.is_null(), Run.step.is_null(), Run.origin != Origin.BY_HAND)
    screen = _Screen(are_named=selection.ids is not None)
    chosen = []
    for part in chunked(ended, IDS_AT_ONCE):
        for run in (
            Run.select(Run.id, Run.host, Run.job, Run.queue, Run.key_hash).where(with_ids(part)).order_by(Run.id)
        ):
            if reason := screen.objection(run):
                pass_over(run.id, reason)
            else:
                chosen.append(run.id)
    return chosen


def retry_all(home: Home, ids: Sequence[int], pass_over: PassOver) -> list[int]:
    """Return the ids of the new runs."""
    new = []
    for part in chunked(ids, PART):
        for run in _retry_part(home, part):
            if run.retried_as is not None:
                new.append(run.retried_as)
            elif run.job:
                pass_over(run.id, f"the overlap policy of {run.job} skipped the retry")
            else:
                pass_over(run.id, KEY_IS_TAKEN)
    return new


def _retry_part(home: Home, ids: Sequence[int]) -> list[Run]:
    """Return the old runs, apart from those that someone else has retried or pruned meanwhile."""
    tried = []
    with open_home(home), locks.all_hosts():
        for number in ids:
            run = RUN_BY_ID.first(id=number)
            if run is not None and run.retried_as is None:
                retries.again(run, run, home.now())
                tried.append(run)
    return tried
