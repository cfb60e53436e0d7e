"""Takes failures that a person has seen out of the verdict and the reminders. The runs keep their results."""

from peewee import chunked

from tsbridge import sizes
from tsbridge.api.base import Base, Which
from tsbridge.api.filters import Filters, select_some
from tsbridge.db import locks, lookup
from tsbridge.db.acts import Actor
from tsbridge.db.alert_models import ONE_OFFS, JobStats
from tsbridge.db.holes import open_holes
from tsbridge.db.models import Run
from tsbridge.db.reads import find_stats
from tsbridge.db.selection import with_ids
from tsbridge.errors import InvalidInput
from tsbridge.monitor.alerts import of_jobs, of_one_offs
from tsbridge.states import FAILURES
from tsbridge.text import some_ids


class Acks(Base):
    def ack(self, run: Which | None = None, *, batch: str | None = None, reason: str | None = None) -> list[int]:
        """Acknowledge a run's failure, or all those of a job or a batch, and return the ids. The next one alerts."""
        actor = Actor(reason)
        if (run is None) == (batch is None):
            raise InvalidInput("name either a run, a job or a batch")
        with self._changing() as (home, host):
            now = home.now()
            if run is None:
                chosen = select_some(host, now, None, Filters(batch=batch)).among(FAILURES)
                ids = chosen.matching(Run.acked_by.is_null(), Run.retried_as.is_null())
                for part in chunked(ids, sizes.RUNS_IN_BULK):
                    with locks.all_hosts():
                        _ack_one_offs(str(chosen.host), part, actor, now)
                return ids
            with locks.all_hosts():
                if lookup.is_id(run):
                    return _ack_run(lookup.run_by_id(run), actor, now)
                owner = lookup.host_of(host.name, str(run))
                return _ack_of_job(owner, str(run), _standing(owner, str(run)), actor, now)


def _ack_run(run: Run, actor: Actor, now: float) -> list[int]:
    if run.parent:
        raise InvalidInput(f"run {run.id} is a step; acknowledge its chain, run {run.parent}")
    if run.state not in FAILURES and not run.clean_up_failed:
        raise InvalidInput(f"run {run.id} has not failed: {run.state}")
    if run.acked_by:
        return []
    if run.job is None:
        _ack_one_offs(run.host, [run.id], actor, now)
        return [run.id]
    standing = _standing(run.host, run.job)
    if standing and run.id not in standing:
        raise InvalidInput(
            f"{run.job} is failing because of run {some_ids(standing)}, not {run.id}; "
            f"`tsbridge ack {run.job}` acknowledges all its failures"
        )
    return _ack_of_job(run.host, run.job, [run.id] if standing else [], actor, now)


def _standing(host: str, job: str) -> list[int]:
    """The runs for which a job is reported."""
    stats = find_stats(host, job)
    holes = [hole.run for hole in open_holes(host) if hole.job == job]
    return sorted({*holes, *(of_jobs.standing(stats) if stats else [])})


def _ack_of_job(host: str, job: str, ids: list[int], actor: Actor, now: float) -> list[int]:
    if ids and (stats := find_stats(host, job)):
        of_jobs.acknowledge(stats, ids)
        stats.save()
    _sign(ids, actor, now)
    return ids


def _ack_one_offs(host: str, ids: list[int], actor: Actor, now: float) -> None:
    _sign(ids, actor, now)
    for stats in list(JobStats.select().where(JobStats.subject.startswith(ONE_OFFS), JobStats.host == host)):
        of_one_offs.begin_afresh_if_settled(stats, now)
        stats.save()


def _sign(ids: list[int], actor: Actor, now: float) -> None:
    for part in chunked(ids, sizes.RUNS_IN_BULK):
        Run.update(acked_by=actor.signature).where(with_ids(part)).execute()
        actor.record_runs(now, "ack", part)
