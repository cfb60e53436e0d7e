"""Acknowledges open failures. The runs keep their results."""

from collections.abc import Iterable, Sequence
from typing import Unpack

from peewee import chunked

from tsbridge import sizes
from tsbridge.api.base import Base, Which
from tsbridge.api.filters import Filters, select_some
from tsbridge.db import failures, locks, lookup
from tsbridge.db.acts import Actor
from tsbridge.db.alert_models import ONE_OFFS, JobStats
from tsbridge.db.models import Host, Run
from tsbridge.db.reads import find_stats
from tsbridge.db.selection import with_ids
from tsbridge.errors import InvalidInput
from tsbridge.monitor.alerts import of_jobs, of_one_offs
from tsbridge.scheduler import transitions
from tsbridge.states import FAILURES


class Acks(Base):
    def ack(
        self, run: Which | Iterable[Which] | None = None, *, reason: str | None = None, **filters: Unpack[Filters]
    ) -> list[int]:
        """Acknowledge the open failures of a run, a job, or the chosen runs. Return their ids. The next one alerts."""
        actor = Actor(reason)
        named = [run] if isinstance(run, int | str) else run
        with self._changing() as (home, host):
            runs = None if named is None else [number for which in named for number in _meant_by(host, which)]
            chosen = select_some(host, home.now(), runs, filters).only_open().matching()
            return acknowledge(chosen, actor, home.now())


def _meant_by(host: Host, which: Which) -> list[int]:
    if not lookup.is_id(which):
        return failures.ids(*failures.of(lookup.host_of(host.name, str(which)), str(which)))
    run = lookup.run_by_id(which)
    if run.is_part:
        raise InvalidInput(f"run {run.id} is a step; acknowledge its chain, run {run.parent}")
    if run.state not in FAILURES and not run.clean_up_failed:
        raise InvalidInput(f"run {run.id} has not failed: {run.state}")
    for later in [] if run.is_open or run.acked_by else failures.later_tries(run):
        if later.is_open:
            raise InvalidInput(f"the work of run {run.id} has failed again; acknowledge run {later.id}")
    return [run.id]


def acknowledge(ids: Sequence[int], actor: Actor, now: float) -> list[int]:
    """Return the ids of those that were still open. Nobody is told of a recovery."""
    acknowledged = []
    for part in chunked(ids, sizes.RUNS_IN_BULK):
        with locks.all_hosts():
            columns = Run.select(Run.id, Run.host, Run.job, Run.failure).order_by(Run.id)
            runs = list(columns.where(with_ids(part), Run.is_open.is_null(False)))
            if closed := [run.id for run in runs]:
                failures.acknowledge(closed, actor.signature)
                actor.record_runs(now, "ack", closed)
                _follow_acks(runs, now)
                acknowledged += closed
    return acknowledged


def _follow_acks(closed: list[Run], now: float) -> None:
    """End the reminders, and the waits of the runs that come after their jobs."""
    by_job: dict[tuple[str, str | None], list[Run]] = {}
    for run in closed:
        by_job.setdefault((run.host, run.job), []).append(run)
    for (host, job), runs in by_job.items():
        transitions.unblock_dependants(host, [job] if job else [])
        if job is None:
            for each in list(JobStats.select().where(JobStats.subject.startswith(ONE_OFFS), JobStats.host == host)):
                of_one_offs.begin_afresh_if_settled(each, now)
                each.save()
        elif stats := find_stats(host, job):
            of_jobs.settle(stats, runs)
            stats.alerted_at = None  # so that the next failure alerts
            stats.save()
