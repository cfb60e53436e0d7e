"""The calls that run a job, or run something again. An old run names the one that takes its place in `retried_as`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Unpack

from peewee import chunked

from tsbridge import sizes
from tsbridge.api import one_offs
from tsbridge.api.base import Base, Which
from tsbridge.api.filters import Filters, select_some
from tsbridge.chains.progress import ChainPlan
from tsbridge.db import locks, lookup
from tsbridge.db.acts import Actor
from tsbridge.db.holds import Holds
from tsbridge.db.models import HoldKind, Host, Job, Run
from tsbridge.db.reads import queues_of
from tsbridge.db.selection import with_ids
from tsbridge.db.statements import change, insert
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler import new_runs
from tsbridge.setup.differences import differences
from tsbridge.states import FAILURES, Origin, State
from tsbridge.text import unknown

_MAY_BE_RETRIED = (Run.retried_as.is_null(), Run.step.is_null(), Run.origin != Origin.BY_HAND)


class Starting(Base):
    def run(
        self,
        name: str,
        *,
        env: Mapping[str, str] | None = None,
        params: Mapping[str, str] | None = None,
        start: Sequence[str] = (),
        mark: Mapping[str, int] | None = None,
        force: bool = False,
        reason: str | None = None,
    ) -> int:
        """Run a job now; with `force`, also if it is paused or disabled.

        A chain may `start` at some steps, and have others `mark`ed with an exit code.
        """
        with self._changing() as (home, host):
            given = Definition.load(Definition.check({"env": env, "params": params}))
            job = lookup.find_job(host.name, name)
            plan = None
            if start or mark:
                from tsbridge.api.chain_plans import start_plan  # an ordinary run does not need the prover

                plan = start_plan(job, start, mark or {})
            if not (job.definition.enabled or force):
                raise InvalidInput(f"the job {name} is disabled; `tsbridge run {name} --force` runs it all the same")
            _check_params(job, given.params)
            now = home.now()
            with locks.one_host(job.host):
                new = new_runs.of_job(job, Origin.REQUEST, now, now, given.env, given.params, plan, is_forced=force)
                number = insert(new).id
                asked: dict[str, object] = {"env": given.env, "params": given.params, "force": force or None}
                asked |= {"start": list(start) or None, "mark": mark}
                Actor(reason).record(
                    job.host, now, "run", job.name, f"job {name} as run {number}", differences({}, asked)
                )
                return number

    def retry(self, run: Which, *, dry_run: bool = False, reason: str | None = None) -> int:
        """Make a new run like one that has ended, and return its id; or that of an unfinished retry of it.

        With `dry_run`, return the id of the run that would be retried.
        """
        with self._changing() as (home, host):
            found, job = _to_run_again(host, run, "retry")
            if dry_run:
                return found.id
            with locks.one_host(found.host):
                latest = _latest_retry(found)
                if latest.stop is not None:
                    raise InvalidInput(f"its retry, run {latest.id}, is being stopped; ask again when that has ended")
                if latest.ended_at is None:
                    return latest.id
                number = _again(found, latest, job, home.now())
                Actor(reason).record_runs(home.now(), "retry", [found.id], [f"as run {number}"])
                return number

    def retry_many(
        self,
        runs: Iterable[Which] | None = None,
        *,
        dry_run: bool = False,
        passed_over: Callable[[int, str], object] | None = None,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> list[int]:
        """Retry those that have ended, unless they succeeded or were retried, and return the ids of the new runs.

        With `dry_run`, return the ids of the runs that would be retried. `passed_over` is called with the id and the
        reason for each run that is left as it is, such as one of a disabled job.
        """
        with self._opened() as (home, host):
            selection = select_some(host, home.now(), runs, filters)
            states = [*FAILURES, State.CANCELLED]
            if selection.ids is not None or selection.states is not None:
                states.append(State.SKIPPED)
            ids = selection.among(states).matching(*_MAY_BE_RETRIED)
        retries = _Retries(are_named=runs is not None, dry_run=dry_run, actor=Actor(reason))
        try:
            for part in chunked(ids, sizes.RETRIES_AT_ONCE):
                with self._opened(), locks.all_hosts():
                    retries.make(part, home.now())
        finally:
            self._wake()
        if passed_over:
            for number, objection in retries.left_out.items():
                passed_over(number, objection)
        return retries.ids

    def resume(
        self, run: Which, *, start: Sequence[str] = (), mark: Mapping[str, int] | None = None, reason: str | None = None
    ) -> int:
        """Make a new run of a chain, which keeps the steps that succeeded."""
        with self._changing() as (home, host):
            from tsbridge.api.chain_plans import resume_plan

            if not lookup.is_id(run):
                _refuse_if_paused(lookup.host_of(host.name, str(run)), str(run), home.now())
            found, job = _to_run_again(host, run, "resume")
            plan = resume_plan(found, job, start, mark or {})
            with locks.one_host(found.host):
                number = _again(found, _latest_retry(found), job, home.now(), plan)
                asked = differences({}, {"start": list(start) or None, "mark": mark})
                Actor(reason).record_runs(home.now(), "resume", [found.id], [f"as run {number}", *asked])
                return number


class _Retries:
    """Those of one request, oldest first."""

    def __init__(self, are_named: bool, dry_run: bool, actor: Actor) -> None:
        self._actor = actor
        self._are_named = are_named
        self._dry_run = dry_run
        self._taken_keys: set[str] = set()
        self._queues_of = cache(queues_of)
        self.ids: list[int] = []
        self.left_out: dict[int, str] = {}  # the reason for each

    def make(self, ids: Sequence[int], now: float) -> None:
        """With the hosts locked. Someone else may have retried or pruned some of these since they were chosen."""
        runs = list(Run.select().where(with_ids(ids), *_MAY_BE_RETRIED).order_by(Run.id))
        self._taken_keys.update(one_offs.holders_of_keys(runs))
        for run in runs:
            job = _job_of(run)
            if reason := self._objection(run, job):
                self.left_out[run.id] = reason
                continue
            if run.key_hash:
                self._taken_keys.add(run.key_hash)
            number = run.id if self._dry_run else _again(run, run, job, now)
            if self._dry_run or run.retried_as:
                self.ids.append(number)
            else:
                self.left_out[run.id] = f"the overlap policy of {run.job} skipped the retry"
        self._actor.record_runs(now, "retry", [run.id for run in runs if run.retried_as])

    def _objection(self, run: Run, job: Job) -> str | None:
        if run.job and not self._are_named:
            if job.id is None:
                return f"the job {run.job} has been removed; give the ids to retry them all the same"
            if not job.definition.enabled:
                return f"the job {run.job} is disabled; give the ids to retry them all the same"
        if job.definition.queue not in self._queues_of(run.host):
            return f"the queue {job.definition.queue} has been removed"
        if run.key_hash in self._taken_keys:
            return "a run with the same key has yet to end"
        return None


def _check_params(job: Job, given: Mapping[str, str]) -> None:
    declared = job.definition.params
    for name in given:
        if not declared:
            raise NotFound(f"the job {job.name} declares no parameters; --env sets any variable")
        if name not in declared:
            raise NotFound(f"{unknown('parameter', name, declared)} ({job.name} has {', '.join(declared)})")


def _refuse_if_paused(host: str, job: str, now: float) -> None:
    """Whoever resumes a paused job by its name most likely means to end the pause, and not to repeat old work."""
    if hold := Holds(host, now).job_pause(job, now):
        paused = "--all" if hold.kind == HoldKind.ALL else job
        raise InvalidInput(
            f"the job {job} is paused; `tsbridge unpause {paused}` ends the pause. "
            "`resume` runs a failed chain again: for that, give the run's id"
        )


def _to_run_again(host: Host, which: Which, verb: str) -> tuple[Run, Job]:
    run = lookup.find_run(host.name, which)
    if run.ended_at is None:
        raise InvalidInput(f"run {run.id} has not ended")
    if run.parent:
        raise InvalidInput(f"run {run.id} is a step; {verb} its chain, run {run.parent}")
    if run.origin == Origin.BY_HAND:
        raise InvalidInput(f"run {run.id} was queued by hand, and ts does not keep a command's quoting; submit it anew")
    job = _job_of(run)
    lookup.find_queue(run.host, job.definition.queue)
    return run, job


def _job_of(run: Run) -> Job:
    """The job as it is defined now, since it may have been mended. If there is none, an unsaved one like the run."""
    job: Job | None = Job.get_or_none(Job.name == run.job, Job.host == run.host) if run.job else None
    return job or Job(host=run.host, name=run.job, definition=run.definition)


def _latest_retry(run: Run) -> Run:
    """It is read again under the host's lock, so that two callers who retry the same run get the same answer."""
    latest = lookup.run_by_id(run.id)
    while latest.retried_as is not None and (later := Run.get_or_none(Run.id == latest.retried_as)):
        latest = later
    return latest


def _again(run: Run, latest: Run, job: Job, now: float, plan: ChainPlan | None = None) -> int:
    """With the host locked. `latest` is the run or its last retry, and is marked only if the answer takes its place."""
    if run.job:
        new = _like_run_of_job(run, job, plan, now)
    else:
        new = new_runs.new_run(
            run.host, run.definition, Origin.ONE_OFF, now, now, batch=run.batch, position=run.position
        )
        one_offs.give_key(new, run.key)
    new.retry_of = latest.id
    (number,) = one_offs.store([new], now)
    is_skipped = new.state == State.SKIPPED  # by the job's overlap policy
    is_elsewhere = run.batch and number != new.id  # the run that has its key has another position, or none
    if not is_skipped and not is_elsewhere:
        change(latest, retried_as=number)
    return number


def _like_run_of_job(run: Run, job: Job, plan: ChainPlan | None, now: float) -> Run:
    """It does the work of the same due time, with the same values. Its deadline counts from now."""
    params = {name: value for name, value in (run.params or {}).items() if name in job.definition.params}
    if plan is None:  # a default may have been mended too; but the steps that a resume keeps used the old one
        params = {name: value for name, value in params.items() if value != run.definition.params.get(name)}
    origin = Origin.BACKFILL if run.origin == Origin.BACKFILL else Origin.REQUEST
    new = new_runs.of_job(job, origin, now, now, run.variables, params, plan, is_forced=run.is_forced)
    new.due_at = run.due_at
    new.is_ad_hoc = run.is_ad_hoc
    new.caused_by = run.caused_by
    return new
