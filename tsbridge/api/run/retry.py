"""The calls `retry` and `resume`. They start only work that is still undone, so they are safe to repeat."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Unpack

from peewee import chunked

from tsbridge import sizes
from tsbridge.api.base import Base, Which
from tsbridge.api.filters import Filters, select_some
from tsbridge.api.run.repeats import Answer, Repeats, Request
from tsbridge.db import failures, locks, lookup
from tsbridge.db.holds import Holds
from tsbridge.db.models import IS_WHOLE, HoldKind, Host, Run
from tsbridge.db.selection import Selection, with_ids
from tsbridge.db.statements import tuples
from tsbridge.errors import InvalidInput
from tsbridge.states import NOT_DONE, Origin, State, is_done


class Repeater(Base):
    """It says what became of each run, which the command line needs."""

    def repeat(self, which: Which, request: Request) -> list[Answer]:
        """A run, or what a job has undone. It is an error if all of that is refused."""
        with self._opened() as (home, host):
            if request.resumes and not request.force and not lookup.is_id(which):
                _refuse_if_paused(lookup.host_of(host.name, str(which)), str(which), home.now())
            ids = _meant_by(host, which, request)
        if len(ids) > 1 and (request.start or request.marks):
            raise InvalidInput(f"{which} has {len(ids):,} open failures; give one run's id with --start or --mark")
        answers = self._repeat(ids, request, are_named=True)
        refusals = [answer.refusal for answer in answers if answer.refusal]
        if refusals and len(refusals) == len(answers):
            raise refusals[-1]
        return answers

    def repeat_many(self, runs: Iterable[Which] | None, filters: Filters, request: Request) -> list[Answer]:
        with self._opened() as (home, host):
            if runs is not None and not isinstance(runs, str | int):
                runs = [number for which in runs for number in _meant_by(host, which, request)]
            ids = _chosen(select_some(host, home.now(), runs, filters))
        return self._repeat(ids, request, are_named=runs is not None)

    def _repeat(self, ids: Sequence[int], request: Request, are_named: bool) -> list[Answer]:
        repeats = Repeats(request, are_named)
        answers = []
        try:
            for part in chunked(ids, 1 if request.resumes else sizes.RETRIES_AT_ONCE):  # a resume needs a slow proof
                with self._opened() as (home, host):
                    repeats.look_at_files(part, host)
                    with locks.all_hosts():
                        answers += repeats.make(part, home.now())
        finally:
            self._wake()
        return answers


class Repeating(Base):
    def retry(self, run: Which, *, force: bool = False, dry_run: bool = False, reason: str | None = None) -> int:
        """Run a run's work again from its start, and return the id of the run that does it.

        If the work is under way or has been done since, nothing starts, and that run's id is returned. A job's name
        means all its open failures, and the id is for the last. With `dry_run`, it is the id of the run to be retried.
        """
        return self._last(run, Request(force=force, dry_run=dry_run, reason=reason))

    def retry_many(
        self,
        runs: Iterable[Which] | None = None,
        *,
        force: bool = False,
        dry_run: bool = False,
        passed_over: Callable[[int, str], object] | None = None,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> list[int]:
        """Retry those of the chosen runs whose work is still undone, and return the ids of the new runs.

        With `dry_run`, return the ids of the runs that would be retried. `passed_over` is called with the id and the
        reason for each run that is left as it is, such as one of a disabled job.
        """
        request = Request(force=force, dry_run=dry_run, reason=reason)
        answers = Repeater(self.home).repeat_many(runs, filters, request)
        for answer in answers:
            if answer.why_not and passed_over:
                passed_over(answer.asked, answer.why_not)
        return [answer.run for answer in answers if not answer.why_not]

    def resume(
        self,
        run: Which,
        *,
        start: Sequence[str] = (),
        mark: Mapping[str, int] | None = None,
        force: bool = False,
        reason: str | None = None,
    ) -> int:
        """Like `retry`, but keep the steps and items that succeeded."""
        return self._last(run, Request(resumes=True, start=start, marks=mark or {}, force=force, reason=reason))

    def _last(self, which: Which, request: Request) -> int:
        answers = Repeater(self.home).repeat(which, request)
        for answer in reversed(answers):
            if not answer.refusal:
                return answer.run
        with self._opened() as (_, host):
            return lookup.find_run(host.name, which).id


def _meant_by(host: Host, which: Which, request: Request) -> list[int]:
    if lookup.is_id(which):
        return [lookup.run_by_id(which).id]
    undone = _undone(lookup.host_of(host.name, str(which)), str(which))
    if request.start and not undone:  # the user asks for finished steps again
        return [lookup.find_run(host.name, which).id]
    return undone


def _undone(host: str, job: str) -> list[int]:
    """A job's open failures. With none, its latest run, if that has ended without doing its work."""
    if ids := failures.ids(*failures.of(host, job)):
        return ids
    latest = lookup.latest_try_of(host, job)
    if latest is None or latest.ended_at is None or is_done(latest.state, latest.skipped_by):
        return []
    return [latest.id]


def _chosen(selection: Selection) -> list[int]:
    """The runs to retry for a filter: the latest for each piece of work, of those that left it undone."""
    if selection.host and selection.job and selection == Selection(host=selection.host, job=selection.job):
        return _undone(selection.host, selection.job)
    states = list(NOT_DONE)
    if selection.ids is not None or selection.states is not None:
        states.append(State.SKIPPED)
    may_be_retried = [IS_WHOLE, Run.origin != Origin.BY_HAND]
    if selection.ids is None:  # a run that is named gets an answer even if it has been retried
        may_be_retried.append(Run.retried_as.is_null() | Run.is_open.is_null(False))
    ids = selection.among(states).matching(*may_be_retried)
    latest: dict[object, int] = {}
    for part in chunked(ids, sizes.IDS_AT_ONCE):
        rows = Run.select(Run.id, Run.host, Run.job, Run.work).where(with_ids(part)).order_by(Run.id)
        latest |= {(host, job, work or number): number for number, host, job, work in tuples(rows)}
    return sorted(latest.values())


def _refuse_if_paused(host: str, job: str, now: float) -> None:
    """Whoever resumes a paused job by its name most likely means to end the pause, and not to repeat old work."""
    if hold := Holds(host, now).job_pause(job, now):
        paused = "--all" if hold.kind == HoldKind.ALL else job
        raise InvalidInput(
            f"the job {job} is paused; `tsbridge unpause {paused}` ends the pause. "
            "`resume` runs a failed chain again: for that, give the run's id"
        )
