"""The calls that look at runs or wait for them, and change nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import islice
from types import EllipsisType
from typing import Unpack

from peewee import Expression

from tsbridge import sizes
from tsbridge.api import streams, watching
from tsbridge.api.base import Base, Duration, Which
from tsbridge.api.filters import BesideJob, Filters, refuse_items, select
from tsbridge.api.watching import Progress, Watch
from tsbridge.db import batches, failures, lookup
from tsbridge.db.batches import BatchProgress
from tsbridge.db.models import Host, Run
from tsbridge.db.selection import Selection, ids_of
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.jobs import values
from tsbridge.monitor.alerts.durations import stats_of, usual_duration
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.reports import history, output, summary, wait_deadlocks
from tsbridge.reports.history import AttemptInfo, RunInfo
from tsbridge.reports.summary import Summary
from tsbridge.scheduler.blockers import blocker
from tsbridge.states import FAILURES, UNFINISHED, State, Waits
from tsbridge.text import seconds

Timeout = Duration | None
USUAL_LIMIT = 20
SUMMARY_SINCE = "7d"


@dataclass(frozen=True)
class RunDetails:
    run: RunInfo
    attempts: list[AttemptInfo]
    output: bytes  # the end of it while the run is running; afterwards what the database has of its last attempt
    elapsed: float | None  # while it is running
    usual_duration: float | None
    cancelled_by: str | None  # who, and their reason if they gave one
    acked_by: str | None


class Inspecting(Base):
    on_trouble: Callable[[str], object] | None = None  # is told why, when a wait finds that the database has gone

    def _watch(self, timeout: Timeout = None, is_patient: bool = True) -> Watch:
        return Watch(self.home, _seconds(timeout), is_patient, self.on_trouble)

    def get(self, run: Which | None = None, *, key: str | None = None) -> RunInfo:
        """By its id, by its job's name, or the latest with this `key`."""
        with self._opened() as (home, host):
            found = lookup.run_or_key(host.name, run, key)
            return _info(found, home.now())

    def show(self, run: Which) -> RunDetails:
        """All that is known of a run. A job's name means its latest open failure, rather than a later success."""
        with self._opened() as (home, host):
            found = _to_show(host, run)
            since = found.started_at if found.state == State.RUNNING else None
            return RunDetails(
                run=_info(found, home.now()),
                attempts=history.attempts_of(found.id),
                output=output.ends(found) if since is None else output.tail(home, found),
                elapsed=None if since is None else max(0, home.now() - since),
                usual_duration=_usual_duration(found),
                cancelled_by=found.cancelled_by,
                acked_by=found.acked_by,
            )

    def attempts(self, run: Which) -> list[AttemptInfo]:
        """Those that have ended, oldest first."""
        with self._opened() as (_, host):
            return history.attempts_of(lookup.find_run(host.name, run).id)

    def holdup(self, run: Which) -> str | None:
        """Why a run that was just asked for will not start as soon as a slot is free, if it will not."""
        with self._opened() as (home, host):
            return _holdup(lookup.find_run(host.name, run), home.now())

    def history(
        self,
        job: str | None = None,
        *,
        runs: Iterable[Which] | None = None,
        problems: bool = False,
        open: bool = False,
        limit: int | EllipsisType | None = ...,
        all_hosts: bool = False,
        **filters: Unpack[BesideJob],
    ) -> Iterator[RunInfo]:
        """Runs, newest first, without those that are steps. By default 20; a `limit` of 0 or None gives all.

        With `open`, only the open failures, and by default all of them.
        """
        if isinstance(limit, EllipsisType):
            limit = None if open else USUAL_LIMIT
        most = values.most_shown(limit)
        with self._opened() as (home, host):
            selection = _in_history(host, home.now(), runs, Filters(job=job, **filters), problems, all_hosts)
            parts = list((selection.only_open() if open else selection).parts())
        return islice(self._newest_first(parts), most)

    def _newest_first(self, parts: list[list[Expression]]) -> Iterator[RunInfo]:
        """The database is free between the pages, which begin small since most callers want only the first few runs."""
        size = 25
        for conditions in parts:
            query = Run.select().where(*conditions).order_by(Run.id.desc())
            rest = query
            while True:
                with self._opened():
                    page = history.infos(list(rest.limit(size)))
                yield from page
                if len(page) < size:
                    break
                rest = query.where(Run.id < page[-1].id)
                size = min(4 * size, sizes.ROWS_AT_ONCE)

    def summary(
        self,
        job: str | None = None,
        *,
        runs: Iterable[Which] | None = None,
        problems: bool = False,
        open: bool = False,
        all_hosts: bool = False,
        **filters: Unpack[BesideJob],
    ) -> list[Summary]:
        """The history with a line for each job and batch. Unless told which runs, it covers the last seven days."""
        if runs is None and not open and filters.get("batch") is None and filters.get("since") is None:
            filters["since"] = SUMMARY_SINCE
        with self._opened() as (home, host):
            selection = _in_history(host, home.now(), runs, Filters(job=job, **filters), problems, all_hosts)
            return summary.summarize(selection.only_open() if open else selection)

    def batch(self, name: str) -> BatchProgress:
        """How far a batch has come."""
        with self._opened() as (home, host):
            return batches.progress_of(batches.find_batch(host.name, name), home.now())

    def job_names(self) -> list[str]:
        with self._opened() as (_, host):
            return lookup.job_names(host.name)

    def host_name(self) -> str:
        with self._opened() as (_, host):
            return host.name

    def wait(self, run: Which, timeout: Timeout = None) -> RunInfo:
        """Return the run once it has ended. Raises WaitTimeout after `timeout`."""
        watch = self._watch(timeout)
        (number,) = self.ids([run])
        watching.wait_for(watch, [number], follows_retries=False, report=None)
        return watch.read(lambda: history.info_with_items(lookup.run_by_id(number), self.home.now()))

    @contextmanager
    def about_to_wait(self, make: Callable[[], list[int]], is_trial: bool = False) -> Iterator[list[int]]:
        """Call `make`, and yield the ids of its runs. If a wait for them could not end, none is stored.

        With `is_trial` none is stored in any case.
        """
        caller = wait_deadlocks.caller()
        if caller is None:
            yield [] if is_trial else make()
            return
        with self._changing():
            ids = caller.make_and_check(make, is_trial)
        yield ids

    def ids(self, runs: Iterable[Which] | None = None, **filters: Unpack[Filters]) -> list[int]:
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
            return watching.wait_for_everything(watch, self.ids(), progress)
        return watching.wait_for(watch, self.ids(runs, **filters), _any_given(filters), progress)

    def reconnect(self) -> None:
        """Return once the database answers."""
        self._watch().read(lambda: None)

    def stream(
        self, run: Which, *, step: str | None = None, attempt: int | None = None, follow: bool = False
    ) -> Iterator[bytes]:
        """A run's output in pieces. With `follow`, until the run ends."""
        with self._opened() as (_, host):
            found = _to_show(host, run)
            if step:
                found = streams.step_of(found, step)
        if attempt is not None and attempt not in range(1, found.attempt + 1):
            raise NotFound(f"run {found.id} has no attempt {attempt!r} with output")
        return streams.read(self._watch(is_patient=follow), found, attempt, follow)

    def output(self, run: Which, *, step: str | None = None, attempt: int | None = None) -> bytes:
        """A run's output so far, with the values of its `env_file` masked."""
        return b"".join(self.stream(run, step=step, attempt=attempt))


def _to_show(host: Host, which: Which) -> Run:
    run = lookup.find_run(host.name, which)
    if lookup.is_id(which) or run.ended_at is None or run.state in FAILURES:
        return run
    return next(iter(failures.latest(*failures.of(run.host, run.job))), run)


def _info(run: Run, now: float) -> RunInfo:
    info = history.info_with_items(run, now)
    if run.state in (State.PENDING, State.QUEUED):
        return replace(info, reason=Snapshot(run.host, now).why_waiting(run))
    return info


def _usual_duration(run: Run) -> float | None:
    if run.batch is not None:
        return batches.usual_in_batch(run.host, run.batch)
    return usual_duration(stats_of(run))


def _holdup(run: Run, now: float) -> str | None:
    if run.state != State.PENDING:
        return None
    work = Snapshot(run.host, now)
    queue = work.queues.get(run.queue)
    if queue and queue.error:
        return f"the queue {queue.name} cannot be served: {queue.error}"
    found = blocker(run, work.view)
    return found.words if found else None


def _in_history(
    host: Host, now: float, runs: Iterable[Which] | None, filters: Filters, problems: bool, all_hosts: bool
) -> Selection:
    if all_hosts:
        # A name that several hosts have is not ambiguous here.
        job, batch = filters.pop("job", None), filters.pop("batch", None)
        values.table({"job": job, "batch": batch}, {"job": values.job_name, "batch": batches.any_batch_name})
        selection = replace(select(host, now, runs, filters), host=None, job=job, batch=batch)
    else:
        selection = select(host, now, runs, filters)
    return selection.among(FAILURES) if problems else selection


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
