"""The calls that read runs, their history and their output."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from types import EllipsisType
from typing import Unpack

from peewee import Expression

from tsbridge import sizes
from tsbridge.api.base import Which
from tsbridge.api.filters import BesideJob, Filters, select
from tsbridge.api.look import streams
from tsbridge.api.run.wait import Waiting
from tsbridge.db import batches, failures, lookup
from tsbridge.db.batches import BatchProgress
from tsbridge.db.models import Host, Run
from tsbridge.db.selection import Selection
from tsbridge.errors import NotFound
from tsbridge.jobs import values
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.reports import facts, history, output, summary
from tsbridge.reports.history import AttemptInfo, RunInfo
from tsbridge.reports.summary import Summary
from tsbridge.states import FAILURES, State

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


class Inspecting(Waiting):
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
                usual_duration=facts.usual_duration(found),
                cancelled_by=found.cancelled_by,
                acked_by=found.acked_by,
            )

    def attempts(self, run: Which) -> list[AttemptInfo]:
        """Those that have ended, oldest first."""
        with self._opened() as (_, host):
            return history.attempts_of(lookup.find_run(host.name, run).id)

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
