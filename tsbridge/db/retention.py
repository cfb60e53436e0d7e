"""Removes old output and, if asked, old history. It works in short transactions, so that others can write between."""

import math
import time
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from peewee import Case, chunked, fn

from tsbridge import sizes
from tsbridge.db import awaited, batches, failures, files, leftovers, locks
from tsbridge.db.alert_models import Alert, JobStats
from tsbridge.db.backend.dialects import Sqlite
from tsbridge.db.fields import db
from tsbridge.db.models import IS_WHOLE, Act, Attempt, Batch, GoneFile, Hold, Host, Job, LongList, Run
from tsbridge.db.reads import retries_of, run_with_id
from tsbridge.db.statements import change, tuples
from tsbridge.db.tuned import IS_OPEN
from tsbridge.home import Home
from tsbridge.jobs.channels import Settings
from tsbridge.runner import records
from tsbridge.states import UNFINISHED, State

SUCCESSES_KEPT = 100  # of each job, whatever their age
HOLDS_KEPT_FOR = 90 * 86400.0
ACTS_KEPT_FOR = 365 * 86400.0
EMPTY_BATCH_KEPT_FOR = 3600.0
TICK_SHARE = 10.0  # the seconds that one tick spends on this; the next goes on with the rest
REMOVED = b"[the output was removed after keep_logs]\n"


def apply_retention(home: Home, host: Host, now: float) -> None:
    """What the tick does once an hour."""
    pruner = _Pruner(home, host, give_up=time.monotonic() + TICK_SHARE)
    pruner.prune(host.settings, now)
    leftovers.clear_output(home.path, now)
    if pruner.has_time() or not pruner.has_changed:
        change(host, tidied_at=now)


def prune(home: Home, host: Host, settings: Settings, now: float) -> tuple[int, int]:
    """Return how many log files and runs went."""
    pruner = _Pruner(home, host, give_up=math.inf)
    pruner.prune(settings, now)
    return pruner.logs, pruner.runs


class _Pruner:
    def __init__(self, home: Home, host: Host, give_up: float) -> None:
        self._home = home
        self._host = host.name
        self._give_up = give_up
        self._oldest_kept_success = cache(self._find_oldest_kept_success)
        self._unfinished = list(Run.select(Run.id, Run.state, Run.plan).where(*self._has_work_under_way()))
        self._open = list(Run.select(Run.id, Run.plan, Run.retried_as).where(IS_OPEN, Run.host == self._host))
        self._awaited_runs, self._awaited_batches = awaited.by_one_offs()
        self._spared = set(_with_steps(self._runs_to_spare()))
        self.logs = 0
        self.runs = 0
        self.has_changed = False

    def has_time(self) -> bool:
        return time.monotonic() < self._give_up

    def prune(self, settings: Settings, now: float) -> None:
        logs_before = now - settings.keep_logs
        self._remove_logs(logs_before)
        if settings.keep_history is not None:
            self._forget_runs(now - settings.keep_history)
            self._forget_alerts(now - settings.keep_history)
        self._remove_output(logs_before)
        self._forget_batches(now - EMPTY_BATCH_KEPT_FOR)
        self._forget_holds(now - HOLDS_KEPT_FOR)
        self._forget_acts(now - ACTS_KEPT_FOR)
        self._forget_files(now - files.REMEMBERED_FOR)
        leftovers.clear_logs(self._home.path, logs_before, now)
        in_use = {run.plan.scratch for run in (*self._unfinished, *self._open) if run.plan and run.plan.scratch}
        leftovers.clear_scratch(self._home.path, logs_before, in_use)
        while isinstance(db.obj, Sqlite) and self.has_time() and db.return_some_space():
            self.has_changed = True

    def _has_work_under_way(self) -> tuple[object, ...]:
        has_begun = (Run.state == State.RUNNING) | Run.plan.is_null(False)
        return Run.state << UNFINISHED, has_begun, Run.host == self._host

    def _runs_to_spare(self) -> list[int]:
        """The open failures, each job's latest run and latest failure, what is running, and what is waited for."""
        ids = [run.id for run in (*self._unfinished, *self._open)]
        # A step that is awaited would go with its chain.
        needed = {*self._awaited_runs, *awaited.by_jobs(self._host)}
        ids += [top for part in chunked(needed, sizes.PRUNED_AT_ONCE) for top, _ in _outermost(set(part)).values()]
        # The retries of an open failure were cancelled. One of them stands for it in its batch.
        ids += [retry.id for run in self._open for retry in retries_of(run)]
        for stats in JobStats.select(JobStats.last, JobStats.last_failure).where(JobStats.host == self._host):
            if stats.last:
                ids.append(stats.last.run)
            if failure := run_with_id(stats.last_failure):
                # Without the run that has done its work since, a retry of it would do that again.
                done = failures.done_by(failure, failures.later_tries(failure))
                ids += [run.id for run in (failure, done) if run]
        return list(_with_resumed(ids))

    def _pages(self, query: Any, indexed: Any, unique: Any) -> Iterator[list[tuple[Any, ...]]]:
        """A query's rows, which must begin with these two columns, in the order of the first one's index."""
        query = query.order_by(indexed, unique).limit(sizes.PRUNED_AT_ONCE)
        page = tuples(query)
        while page:
            yield page
            if not self.has_time():
                return
            value, number = page[-1][:2]
            page = tuples(query.where(indexed >= value, (indexed > value) | (unique > number)))

    def _attempts(self, *columns: object) -> Any:
        # The outer join keeps the database from beginning with the runs.
        joined = Attempt.select(*columns).join(Run, "LEFT OUTER JOIN", on=Run.id == Attempt.run)
        return joined.where(fn.COALESCE(Run.host, "") == self._host)

    def _remove_logs(self, before: float) -> None:
        """The database still has the ends of what they held."""
        old = self._attempts(Attempt.log, Attempt.id, Attempt.run).where(Attempt.log > "", Attempt.ended_at < before)
        for page in self._pages(old, Attempt.log, Attempt.id):
            logs = {attempt: log for log, attempt, run in page if run not in self._spared}
            self.logs += self._remove_files(logs.values())
            self._update(list(logs), log=None)

    def _remove_files(self, logs: Iterable[str]) -> int:
        return sum(records.remove(f"{self._home.path}/logs/{log}") for log in logs)

    def _update(self, attempts: list[int], **columns: object) -> None:
        if attempts:
            Attempt.update(**columns).where(Attempt.id << attempts).execute()
            self.has_changed = True

    def _remove_output(self, before: float) -> None:
        owner = fn.COALESCE(Run.chain_job, Run.job)
        old = self._attempts(Attempt.expendable_since, Attempt.id, Run.id, owner, Run.parent)
        for page in self._pages(old.where(Attempt.expendable_since < before), Attempt.expendable_since, Attempt.id):
            chains = _outermost({parent for *_, parent in page if parent})
            expendable = []
            of_failures = []
            for _, attempt, run, job, parent in page:
                top, state = chains.get(parent, (run, State.SUCCEEDED))
                if state in UNFINISHED or run in self._spared:
                    continue
                if state != State.SUCCEEDED:
                    of_failures.append(attempt)
                elif job is None or top < self._oldest_kept_success(job):
                    expendable.append(attempt)
            self._update(of_failures, expendable_since=None)
            notice = Case(None, [(Attempt.size > 0, Attempt.output.to_value(REMOVED))], Attempt.output)
            self._update(expendable, expendable_since=None, output=notice)

    def _find_oldest_kept_success(self, job: str) -> int:
        own = Run.select(Run.id).where(Run.job == job, Run.host == self._host, IS_WHOLE)
        # The function keeps the database from choosing the index on states, which most of the history shares.
        newest_first = own.where(fn.LOWER(Run.state) == State.SUCCEEDED.value).order_by(Run.id.desc())
        return int(newest_first.offset(SUCCESSES_KEPT - 1).scalar() or 0)

    def _forget_runs(self, before: float) -> None:
        newest = Run.select(fn.MAX(Run.id)).scalar()  # SQLite would give its id to the next run
        spared = self._spared | {top for top, _ in _outermost({newest} if newest else set()).values()}
        old = Run.select(Run.ended_at, Run.id).where(Run.ended_at < before, IS_WHOLE, Run.host == self._host)
        for page in self._pages(old, Run.ended_at, Run.id):
            runs = [run for _, run in page if run not in spared]
            # Steps go before their chains, so that an interruption leaves none without its chain.
            for ids in chunked(reversed(list(_with_steps(runs))), sizes.PRUNED_AT_ONCE):
                self._delete(ids)
            self.runs += len(runs)

    def _delete(self, runs: list[int]) -> None:
        logs = tuples(Attempt.select(Attempt.log).where(Attempt.run << runs))
        self._remove_files(log for (log,) in logs if log)
        with locks.all_hosts():
            batches.note_pruned(runs)
            Attempt.delete().where(Attempt.run << runs).execute()
            Run.delete().where(Run.id << runs).execute()
        self.has_changed = True

    def _forget_alerts(self, before: float) -> None:
        old = Alert.select(Alert.id).where(
            Alert.next_try.is_null(), Alert.created_at < before, Alert.host == self._host
        )
        for ids in chunked((number for (number,) in tuples(old)), sizes.PRUNED_AT_ONCE):
            Alert.delete().where(Alert.id << ids).execute()

    def _forget_acts(self, before: float) -> None:
        # The function keeps the database to the index of the times.
        old = Act.select(Act.at, Act.id).where(Act.at < before, fn.COALESCE(Act.host, "") == self._host)
        for page in self._pages(old, Act.at, Act.id):
            Act.delete().where(Act.id << [number for _, number in page]).execute()
            self.has_changed = True

    def _forget_files(self, before: float) -> None:
        old = GoneFile.select(GoneFile.gone_at, GoneFile.id).where(GoneFile.gone_at < before)
        for page in self._pages(old, GoneFile.gone_at, GoneFile.id):
            GoneFile.delete().where(GoneFile.id << [number for _, number in page]).execute()
            self.has_changed = True

    def _forget_batches(self, before: float) -> None:
        runs = Run.select(Run.id).where(Run.batch == Batch.name, Run.host == Batch.host)
        lists = LongList.select(LongList.id).where(LongList.batch == Batch.name, LongList.host == Batch.host)
        is_empty = (Batch.touched_at < before) & ~fn.EXISTS(runs) & ~fn.EXISTS(lists)
        # They are looked for first, since a DELETE would keep other writers out while it searches.
        found = tuples(Batch.select(Batch.id, Batch.name).where(is_empty, Batch.host == self._host))
        for ids in chunked(
            (number for number, name in found if name not in self._awaited_batches), sizes.PRUNED_AT_ONCE
        ):
            Batch.delete().where(Batch.id << ids, Batch.touched_at < before).execute()

    def _forget_holds(self, before: float) -> None:
        """A due time that no tick has dealt with is yet to be judged by them."""
        earliest_due = Job.select(fn.MIN(Job.next_due)).where(Job.host == self._host).scalar()
        Hold.delete().where(Hold.until < min(before, earliest_due or before), Hold.host == self._host).execute()


def _with_resumed(ids: list[int]) -> Iterator[int]:
    """Only the earlier runs tell a further resume which items have succeeded."""
    while ids:
        yield from ids
        parts = chunked(ids, sizes.PRUNED_AT_ONCE)
        runs = [run for part in parts for run in Run.select(Run.id, Run.plan).where(Run.id << part)]
        ids = [run.plan.resumes for run in runs if run.plan and run.plan.resumes]


def _with_steps(ids: list[int]) -> Iterator[int]:
    while ids:
        yield from ids
        parts = chunked(ids, sizes.PRUNED_AT_ONCE)
        ids = [step for part in parts for (step,) in tuples(Run.select(Run.id).where(Run.parent << part))]


def _outermost(ids: set[int]) -> dict[int, tuple[int, State]]:
    """For each of these runs, the id and the state of the chain around all others, or else its own."""
    if not ids:
        return {}
    rows = tuples(Run.select(Run.id, Run.parent, Run.state).where(Run.id << list(ids)))
    around = _outermost({parent for _, parent, _ in rows if parent})
    return {run: around.get(parent, (run, state)) for run, parent, state in rows}
