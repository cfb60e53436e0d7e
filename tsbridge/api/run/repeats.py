"""Decides for each run of a `retry` or a `resume` whether its work is still undone, and makes the run that does it."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tsbridge.api.run import one_offs
from tsbridge.applying.differences import differences
from tsbridge.chains.progress import ChainPlan
from tsbridge.db import awaited, failures, files, remedies, tuned
from tsbridge.db.acts import Actor
from tsbridge.db.models import Host, Job, Run
from tsbridge.db.reads import latest_retry, tries_up_to
from tsbridge.db.selection import with_ids
from tsbridge.db.statements import change, insert
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.jobs import work
from tsbridge.jobs.values import require
from tsbridge.runner import records
from tsbridge.scheduler import transitions
from tsbridge.scheduler.triggers import new_runs
from tsbridge.states import Origin, State

DONE = "the work has been done since"
UNDER_WAY = "a run of the same work has yet to end"
FORCED = f"{UNDER_WAY}, and --force applies to that"
KEY_TAKEN = "a run with the same key has yet to end"


@dataclass(frozen=True)
class Request:
    resumes: bool = False
    start: Sequence[str] = ()
    marks: Mapping[str, int] = field(default_factory=dict)
    force: bool = False
    dry_run: bool = False
    reason: str | None = None

    @property
    def verb(self) -> str:
        return remedies.RESUME if self.resumes else remedies.RETRY


@dataclass(frozen=True)
class Answer:
    asked: int
    run: int  # the one that does or did the work; after a refusal or in a dry run, the one that was asked for
    why_not: str | None = None  # why no run was made
    refusal: InvalidInput | None = None
    starts_afresh: bool = False


class Repeats:
    """Those of one request. Unless the runs `are_named`, those of a removed or a disabled job are passed over."""

    def __init__(self, request: Request, are_named: bool) -> None:
        self._request = request
        self._are_named = are_named
        self._actor = Actor(request.reason)
        self._circles = awaited.Circles()
        self._keys_of_dry_run: set[str] = set()  # that its runs would have taken
        self._files: dict[str | None, os.stat_result | None] = {}  # as they are now; None for one that has gone
        self._taken: dict[Job, list[files.FileVersion]] = defaultdict(list)  # the versions that have new runs

    def look_at_files(self, ids: Sequence[int], here: Host) -> None:
        """Before the transaction, since a dead mount would hang it. Another host's files cannot be seen."""
        self._files = {}
        runs = Run.select(Run.variables).where(with_ids(ids), Run.variables.is_null(False), Run.host == here.name)
        for file in filter(None, [run.file for run in runs]):
            try:
                self._files[file] = os.stat(file)
            except FileNotFoundError:
                self._files[file] = None
            except OSError:
                continue  # its worker will say why

    def _stamp_now(self, run: Run) -> str | None:
        status = self._files.get(run.file)
        return records.stamp_of(status) if status else run.file_stamp

    def make(self, ids: Sequence[int], now: float) -> list[Answer]:
        """With the hosts locked, so that two callers get the same answer. Some runs may have been pruned meanwhile."""
        answers = []
        for run in list(Run.select().where(with_ids(ids)).order_by(Run.id)):
            try:
                answers.append(self._answer(run, now))
            except InvalidInput as refusal:
                answers.append(Answer(run.id, run.id, str(refusal), refusal))
        if not self._request.dry_run:
            self._record([answer for answer in answers if not answer.why_not], now)
        return answers

    def _answer(self, run: Run, now: float) -> Answer:
        request = self._request
        job = remedies.job_of(run)
        _refuse_if_impossible(run, job, request)
        tries = failures.later_tries(run)
        if not request.start and (done := failures.done_by(run, tries)):
            return Answer(run.id, done.id, DONE)
        if unended := next((other for other in tries if other.ended_at is None), None):
            return Answer(run.id, self._join(unended), FORCED if request.force else UNDER_WAY)
        if not self._are_named:
            _refuse_if_unwanted(job, request)
        if not tuned.QUEUE.first(host=run.host, name=job.definition.queue):
            raise NotFound(f"the queue {job.definition.queue} has been removed")
        for holder in one_offs.holders_of_keys([run]).values():
            return Answer(run.id, holder.id, KEY_TAKEN)
        if run.key_hash in self._keys_of_dry_run:
            return Answer(run.id, run.id, KEY_TAKEN)
        if run.origin == Origin.ONE_OFF and run.definition.after:
            self._circles.refuse(run, [*tries_up_to(run), *tries])
        repeated, plan = self._resumption(run, tries, job) if request.resumes else (run, None)
        has_lost_its_file = job.definition.on_file and run.file in self._files and self._files[run.file] is None
        if has_lost_its_file and plan is None and not request.force:
            raise InvalidInput("its file has gone; put that back, or `ack` the failure, or use --force")
        if request.dry_run:
            self._keys_of_dry_run.update(filter(None, [run.key_hash]))
            return Answer(run.id, run.id)
        return Answer(run.id, self._store(repeated, job, plan, now), starts_afresh=plan is None)

    def _join(self, unended: Run) -> int:
        require(not unended.stop, f"its retry, run {unended.id}, is being stopped; ask again when that has ended")
        if self._request.force and not self._request.dry_run:
            transitions.force(Run.id == unended.id)
        return unended.id

    def _resumption(self, run: Run, tries: list[Run], job: Job) -> tuple[Run, ChainPlan | None]:
        """The run that is resumed, and the plan. With nothing to keep there is none, and the work starts afresh."""
        from tsbridge.api.run.chain_plans import resume_plan  # a retry does not need the prover

        start, marks = self._request.start, self._request.marks
        resumed = run if start else remedies.latest_begun(run, tries)
        if marks and resumed != run:
            remedies.refuse_as_overtaken(run, resumed)
        if not remedies.has_progress(resumed, job.definition):
            require(not start and not marks, f"run {run.id} is not a chain that has started; use `retry`")
            return resumed, None
        plan = resume_plan(resumed, job, start, marks)
        has_new_file = resumed.file_stamp not in (None, self._stamp_now(resumed))
        if has_new_file and not (start or marks or plan.only_cleans_up):
            return resumed, None  # its steps worked on another version
        return resumed, plan

    def _store(self, run: Run, job: Job, plan: ChainPlan | None, now: float) -> int:
        """The new run takes the place of this one's latest retry, which then names it in `retried_as`."""
        latest = latest_retry(run)
        new = _like_run_of_job(run, job, plan, now) if run.job else _like_one_off(run, now)
        new.work = run.work or new.work or work.of_one_off(run.id)
        new.retry_of = latest.id
        new.is_forced = run.is_forced or self._request.force
        if run.file and not (plan and plan.only_cleans_up):
            self._take_file(new, run, job, now)
        insert(new)
        change(latest, retried_as=new.id, work=new.work)
        return new.id

    def _take_file(self, new: Run, run: Run, job: Job, now: float) -> None:
        """A new version may still be arriving, so it has to settle as it would for the watcher."""
        new.file_stamp = self._stamp_now(run)
        status = self._files.get(run.file)
        if status is None or not job.definition.on_file:
            return
        self._taken[job].append(
            files.FileVersion(os.fsencode(run.file or ""), records.stamp_of(status), status.st_ctime_ns)
        )
        settled_at = min(status.st_ctime, now) + job.definition.settle
        if new.file_stamp != run.file_stamp and settled_at > now and not self._request.force:
            transitions.put_off(new, settled_at)

    def _record(self, made: list[Answer], now: float) -> None:
        while self._taken:
            files.note_taken(*self._taken.popitem())
        request = self._request
        details = [f"as run {made[0].run}"] if len(made) == 1 else []
        asked: dict[str, object] = {"start": list(request.start) or None, "mark": request.marks or None}
        details += map(str, differences({}, asked | {"force": request.force or None}))
        self._actor.record_runs(now, request.verb, [answer.asked for answer in made], details)


def _refuse_if_impossible(run: Run, job: Job, request: Request) -> None:
    require(run.ended_at is not None, f"run {run.id} has not ended")
    require(not run.is_part, f"run {run.id} is a step; {request.verb} its chain, run {run.parent}")
    if run.origin == Origin.BY_HAND:
        raise InvalidInput(f"run {run.id} was queued by hand, and ts does not keep a command's quoting; submit it anew")
    if not request.resumes:
        return
    if not any(each.is_chain or each.for_each for each in (run.definition, job.definition)):
        raise InvalidInput(f"run {run.id} is not a chain; use `tsbridge retry {run.id}`")
    if run.state == State.SUCCEEDED and not request.start:
        raise InvalidInput(f"run {run.id} succeeded; name a step with --start to run it again, or use `retry`")


def _refuse_if_unwanted(job: Job, request: Request) -> None:
    if job.name and job.id is None:
        raise InvalidInput(f"the job {job.name} has been removed; give the ids to retry them all the same")
    if not job.definition.enabled and not request.force:
        raise InvalidInput(f"the job {job.name} is disabled; give the ids to retry them all the same")


def _like_one_off(run: Run, now: float) -> Run:
    new = new_runs.new_run(run.host, run.definition, Origin.ONE_OFF, now, now, batch=run.batch, position=run.position)
    one_offs.give_key(new, run.key)
    return new


def _like_run_of_job(run: Run, job: Job, plan: ChainPlan | None, now: float) -> Run:
    """It does the work of the same due time, with the same values. Its deadline counts from now."""
    params = {name: value for name, value in (run.params or {}).items() if name in job.definition.params}
    if plan is None:  # a default may have been mended too; but the steps that a resume keeps used the old one
        params = work.chosen_params(params, run.definition.params)
    origin = Origin.BACKFILL if run.origin == Origin.BACKFILL else Origin.REQUEST
    new = new_runs.of_job(job, origin, now, now, run.variables, params, plan, retry_of=run.id, due_at=run.due_at)
    new.is_ad_hoc = run.is_ad_hoc
    new.caused_by = run.caused_by
    new.file_absent_at = run.file_absent_at
    return new
