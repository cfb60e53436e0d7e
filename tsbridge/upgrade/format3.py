"""The rows of format 3 become those of format 4."""

import json
import time
from collections.abc import Iterator
from typing import Any

from peewee import Case, Database, chunked, fn

from tsbridge.jobs import work
from tsbridge.text import DAY, HOUR, seconds
from tsbridge.upgrade.tables import HOLD, JOB, QUEUE, RUN, TALLY, as_json, drop, has_column

RUNS_AT_ONCE = 1000
NAMES_AT_ONCE = 300
FAILURES = ("failed", "timeout", "lost", "missed", "stalled")
UNFINISHED = ("pending", "queued", "running")

run = RUN.c


def convert_rows(db: Database) -> None:
    """What `status` reported becomes the open failures."""
    if has_column(db, RUN, "waits_on"):  # not if it comes from an earlier format
        RUN.update(waits="slot").where(run.waits_on.is_null(False)).execute(db)  # the next cycles find its wait list
    has_due_time_of_other_work = (
        run.step.is_null(False) | (run.retry_of > 0) | (run.caused_by > 0) | (run.origin == "backfill")
    )
    RUN.update(made_at=run.ready_at).where(has_due_time_of_other_work).execute(db)
    asked_for = run.origin == "request", run.retry_of.is_null(), ~run.is_ad_hoc
    RUN.update(is_ad_hoc=True).where(*asked_for).execute(db)  # formats 1 and 2 did not mark these
    _set_late_times(db)
    _name_work_of_jobs(db)
    _name_work_of_one_offs(db)
    _open_failures_of_jobs(db)
    for number in [*_holes(db), *_failed_one_offs(db)]:
        _set(db, number, is_open=True)


def _set(db: Database, number: int, **columns: object) -> int:
    return int(RUN.update(**columns).where(run.id == number).execute(db))


def _rows(db: Database, columns: list[object], *which: object) -> Iterator[tuple[Any, ...]]:
    """Each begins with the run's id. The oldest come first."""
    query = RUN.select(run.id, *columns).where(*which).order_by(run.id).limit(RUNS_AT_ONCE)
    last = 0
    while page := list(query.where(run.id > last).tuples().execute(db)):
        yield from page
        last = page[-1][0]


def _set_late_times(db: Database) -> None:
    """A wait counts from now. A running command has had part of its limit."""
    now = time.time()
    tallies = TALLY.select(TALLY.c.host, TALLY.c.subject, TALLY.c.durations).tuples().execute(db)
    longest = {(host, subject): max(json.loads(times or "[]"), default=None) for host, subject, times in tallies}
    columns = [run.host, run.job, run.spec, run.started_at, run.not_before]
    is_timed = run.spec.contains("warn_after") & (run.origin != "backfill") & run.batch.is_null()
    can_be_late = (run.state == "running") | (run.attempt > 1) | (run.origin == "schedule") | is_timed
    unfinished = run.state << UNFINISHED, run.step.is_null(), can_be_late
    for number, host, job, spec, started_at, not_before in _rows(db, columns, *unfinished):
        usual = longest.get((host, job))
        limit = (HOUR if job else DAY) if usual is None else max(2 * usual, usual + HOUR / 4)
        written = _table(spec).get("warn_after")
        if written != "never":
            _set(
                db, number, late_at=(started_at or max(now, not_before or 0)) + (seconds(written) if written else limit)
            )


def _name_work_of_jobs(db: Database) -> None:
    own = run.job.is_null(False) & run.step.is_null()
    is_plain = run.variables.is_null() & run.params.is_null() & (run.origin != "backfill")
    RUN.update(work=work.USUAL).where(own, is_plain).execute(db)
    columns = [run.origin, run.due_at, run.variables, run.params, run.spec]
    named: dict[int, str] = {}
    for number, origin, due, variables, params, spec in _rows(db, columns, own, ~is_plain):
        name = work.with_values(_table(variables), _table(params), _table(spec).get("params", {}))
        named[number] = work.of_backfill(due) if origin == "backfill" else name
    _store_names(db, named)


def _store_names(db: Database, named: dict[int, str]) -> None:
    for part in chunked(named.items(), NAMES_AT_ONCE):
        RUN.update(work=Case(run.id, part)).where(run.id << [number for number, _ in part]).execute(db)


def _table(stored: str | None) -> dict[str, Any]:
    """A damaged value is left for the scheduler to set aside."""
    try:
        return dict(json.loads(stored or "{}"))
    except (ValueError, TypeError):
        return {}


def _name_work_of_one_offs(db: Database) -> None:
    """Only those that may be repeated, or may make up for another, need a name."""
    named: dict[int, str] = {}
    may_matter = (run.key_hash.is_null(False) & (run.state != "succeeded")) | (run.retried_as > 0)
    for number, key_hash, spec, retry in _rows(
        db, [run.key_hash, run.spec, run.retried_as], run.origin == "one_off", may_matter
    ):
        own = work.with_key(key_hash, _table(spec)) if key_hash else work.of_one_off(number)
        named.setdefault(number, own)
        if retry:
            named[retry] = named[number]
    _store_names(db, named)


def _open_failures_of_jobs(db: Database) -> None:
    is_job = fn.EXISTS(JOB.select(JOB.c.id).where(JOB.c.name == TALLY.c.subject, JOB.c.host == TALLY.c.host))
    for tally in list(TALLY.select(TALLY.__star__).where(is_job).dicts().execute(db)):
        in_a_row = json.loads(tally["streak"])[0]
        opened = 0
        for each in json.loads(tally.get("unmended") or "[]") if in_a_row else ():
            failure = {name: each[name] for name in ("signature", "count", "was_reported")}
            opened += _set(db, each["run"], is_open=True, failure=as_json(failure))
        if in_a_row and not opened:  # format 1 knew only the latest, and retention spared only that
            _set(db, tally["last_failure"], is_open=True, failure=as_json({"count": in_a_row}))


def _holes(db: Database) -> list[int]:
    """The back-fills that failed, and that nothing has filled, is filling, or has taken the place of."""
    others = RUN.alias("later")
    later = others.c
    is_replaced = (later.origin == "backfill") & (later.state != "cancelled")
    closing = others.select(later.id).where(
        (later.job == run.job) & (later.due_at == run.due_at) & (later.host == run.host),
        (later.id > run.id) & (later.origin != "step"),
        (later.state << ("succeeded", *UNFINISHED)) | is_replaced,
    )
    job = JOB.select(JOB.c.id).where(JOB.c.name == run.job, JOB.c.host == run.host)
    failed = run.origin == "backfill", run.state << FAILURES, run.acked_by.is_null()
    return [number for (number,) in _rows(db, [], *failed, fn.EXISTS(job), ~fn.EXISTS(closing))]


def _failed_one_offs(db: Database) -> list[int]:
    """Those of the last day, unless a retry has succeeded or stands for them."""
    retries = RUN.alias("retry")
    retry = retries.c
    outcome = retries.select(retry.id).where(retry.id == run.retried_as, retry.state << ("succeeded", *FAILURES))
    failed = run.job.is_null(), run.step.is_null(), run.state << FAILURES, run.acked_by.is_null()
    found = _rows(db, [run.spec], *failed, run.ended_at > time.time() - DAY, ~fn.EXISTS(outcome))
    return [number for number, spec in found if _table(spec).get("alert") != "never"]


def drop_columns(db: Database) -> None:
    """A cycle of 0.3.0 may be waiting for the upgrade's lock. Without `waits_on` it fails, and so changes nothing."""
    drop(db, RUN, "waits_on", "delayed")
    drop(db, TALLY, "unmended", "turnarounds", "slow_hours")
    drop(db, QUEUE, "backlog")
    drop(db, HOLD, "reminded_at")
