"""Waits for runs to end."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Unpack

from tsbridge.api.base import Base, Duration, Which
from tsbridge.api.filters import Filters, refuse_items, select
from tsbridge.api.run import polling
from tsbridge.api.run.polling import Polling, Progress
from tsbridge.db import batches, lookup
from tsbridge.db.models import Run
from tsbridge.db.selection import Selection, ids_of
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.reports import history
from tsbridge.reports.history import RunInfo
from tsbridge.states import UNFINISHED, Waits
from tsbridge.text import seconds

Timeout = Duration | None


class Waiting(Base):
    _on_trouble: Callable[[str], object] | None = None  # is told why, when a wait finds that the database has gone

    def _watch(self, timeout: Timeout = None, is_patient: bool = True) -> Polling:
        return Polling(self.home, _seconds(timeout), is_patient, self._on_trouble)

    def wait(self, run: Which, timeout: Timeout = None) -> RunInfo:
        """Return the run once it has ended. Raises WaitTimeout after `timeout`."""
        watch = self._watch(timeout)
        (number,) = self._ids([run])
        polling.wait_for(watch, [number], follows_retries=False, report=None)
        return watch.read(lambda: history.info_with_items(lookup.run_by_id(number), self.home.now()))

    def _ids(self, runs: Iterable[Which] | None = None, **filters: Unpack[Filters]) -> list[int]:
        """The ids of the runs that `wait_all` would wait for."""
        with self._opened() as (home, host):
            if runs is not None and not _any_given(filters):
                return list(ids_of(host.name, runs))
            selection = select(host, home.now(), runs, filters)
            refuse_items(selection)
            return _awaited(selection, home.now())

    def wait_all(
        self,
        runs: Iterable[Which] | None = None,
        timeout: Timeout = None,
        progress: Callable[[Progress], object] | None = None,
        **filters: Unpack[Filters],
    ) -> list[int]:
        """Wait for these runs, or by default for all that are due. Return the ids of those that did not succeed.

        If filters choose the runs, one that was retried is judged by its retry.
        """
        watch = self._watch(timeout)
        if runs is None and not _any_given(filters):
            return polling.wait_for_everything(watch, self._ids(), progress)
        return polling.wait_for(watch, self._ids(runs, **filters), _any_given(filters), progress)


def _any_given(filters: Filters) -> bool:
    return any(value is not None for value in filters.values())


def _awaited(selection: Selection, now: float) -> list[int]:
    """A job or a queue has an endless history, so its runs that are due and unfinished count, or else its latest."""
    if selection.is_everything:
        return _at_work(selection, now)
    if selection == Selection(host=selection.host, job=selection.job, queue=selection.queue):
        ids = _at_work(selection, now) or selection.latest_ended()
    else:
        ids = _pruned_undone(selection) + selection.matching()
    if not ids and not _is_empty_batch(selection):
        raise NotFound("no run matches, so there is no result to wait for")
    return ids


def _pruned_undone(selection: Selection) -> list[int]:
    """A run that has been pruned counts as failed, so one such id keeps its batch from passing for done."""
    if selection.batch is None or selection != Selection(host=selection.host, batch=selection.batch):
        return []
    pruned = batches.find_batch(str(selection.host), selection.batch).last_pruned
    return [pruned] if pruned else []


def _is_empty_batch(selection: Selection) -> bool:
    return selection.batch is not None and batches.find_batch(str(selection.host), selection.batch).size == 0


def _at_work(selection: Selection, now: float) -> list[int]:
    is_later = (Run.waits == Waits.TIME) & (Run.due_at > now)
    due = selection.among(UNFINISHED).matching(Run.waits.is_null() | ~is_later)
    return sorted({*due, *selection.chains_at_work()})


def _seconds(timeout: Timeout) -> float | None:
    if isinstance(timeout, str):
        return seconds(timeout)
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if timeout is None or isinstance(timeout, int | float):
        return timeout
    raise InvalidInput('the timeout must be a number of seconds, or a duration like "15m"')
