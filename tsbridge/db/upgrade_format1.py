"""From format 1, that of tsbridge 0.1.0, to format 2. Rows are changed in sets, since there may be millions."""

import time
from typing import TypeVar

from peewee import SQL, Case, Column, ColumnBase, Field, fn

from tsbridge.db import schema, upgrade_chains
from tsbridge.db.alert_models import JobStats, new_stats, step_subject
from tsbridge.db.dialects import Postgres
from tsbridge.db.fields import Row, db
from tsbridge.db.models import Attempt, Hold, HoldKind, Job, Queue, Run
from tsbridge.db.statements import Statement, change, given, insert, tuples
from tsbridge.states import ACTIVE, Origin, Precedence, SkippedBy, State, Waits

T = TypeVar("T")

CHAINS_AT_ONCE = 500
SUCCESSES_LEARNT = 20
BY_HAND_KEY = ',"by_hand":true}'
SKIP_REASONS = {
    "the job was paused": SkippedBy.PAUSE,
    "an earlier run had not ended": SkippedBy.OVERLAP,
    "merged into the run that was waiting": SkippedBy.OVERLAP,
    "the step is marked skip": SkippedBy.SKIP_KEY,
}


def _old(table: type[Row], column: str) -> ColumnBase:
    """A column that the models no longer have."""
    return Column(table._meta.table, column)


def _text(field: "Field[T]") -> ColumnBase:
    """A column of JSON, as the text that is stored."""
    return _old(field.model, field.column_name)


def _add_columns() -> None:
    schema.drop_indexes_on(Run, "rank")
    schema.drop_indexes_on(JobStats, "owed")
    schema.add_columns()
    schema.widen(Attempt, Attempt.log)
    schema.widen(Run, Run.waits)
    schema.create_tables(with_indexes=False)


def _convert_rows() -> None:
    now = time.time()
    _convert_runs()
    _convert_unfinished_runs()
    _convert_pauses(now)
    Queue.update(progressed_at=now).execute()
    JobStats.update(review_at=0).where(_old(JobStats, "owed")).execute()


def _convert_runs() -> None:
    """One pass over the history."""
    rank = _old(Run, "rank")  # twice the priority, and one more for a step of a chain that is under way
    is_under_way = rank.bin_and(1) == 1
    is_step = Run.step.is_null(False)
    is_by_hand = Run.job.is_null() & _text(Run.definition).endswith(BY_HAND_KEY)
    # Cron's due times are whole seconds, and a request was due at the very moment that it was made.
    is_scheduled = Run.job.is_null(False) & Run.step.is_null() & (Run.due_at == fn.ROUND(Run.due_at))
    origins = [
        (is_step, Origin.STEP.value),
        (is_by_hand, Origin.BY_HAND.value),
        (Run.job.is_null(), Origin.ONE_OFF.value),
        (is_scheduled, Origin.SCHEDULE.value),
    ]
    precedences = [
        (is_under_way, Precedence.UNDER_WAY.value),
        (is_scheduled & (fn.COALESCE(Run.waits, "") != Waits.TURN), Precedence.SCHEDULED.value),
    ]
    skips = [(Run.reason == reason, kind.value) for reason, kind in SKIP_REASONS.items()]
    Run.update(
        origin=Case(None, origins, Origin.REQUEST.value),
        priority=Case(None, [(is_under_way, rank - 1)], rank) / 2,
        precedence=Case(None, precedences, Precedence.ORDINARY.value),
        has_command=~_old(Run, "slotless"),
        chain_job=Case(None, [(is_step, _job_in_variables())]),
        skipped_by=Case(None, skips),
    ).execute()
    Run.update(job=None).where(Run.job == "").execute()
    without_key = fn.REPLACE(_text(Run.definition), BY_HAND_KEY, "}")
    Run.update(definition=without_key).where(Run.origin == Origin.BY_HAND).execute()


def _job_in_variables() -> ColumnBase:
    """TSBRIDGE_JOB, cut from the text: the servers' JSON functions refuse some of what a variable may hold."""
    find = fn.STRPOS if isinstance(db.obj, Postgres) else fn.INSTR
    opening = '"TSBRIDGE_JOB":"'
    rest = fn.SUBSTR(_text(Run.variables), find(_text(Run.variables), opening) + len(opening))
    return fn.SUBSTR(rest, 1, find(rest, '"') - 1)


def _convert_unfinished_runs() -> None:
    Run.update(key_hash=Run.open_key).where(Run.open_key.is_null(False), Run.ended_at.is_null()).execute()
    # A token on a pending run only marked the rows of one bulk insert.
    Run.update(token=None).where(Run.state == State.PENDING).execute()
    ready_at = fn.COALESCE(Run.not_before, Run.due_at)
    Run.update(ready_at=ready_at).where(Run.state << (State.PENDING, *ACTIVE)).execute()


def _convert_pauses(now: float) -> None:
    for host, name in tuples(Queue.select(Queue.host, Queue.name).where(_old(Queue, "paused"))):
        insert(Hold(host=host, kind=HoldKind.QUEUE, name=name, since=now))
    for host, name, next_due in tuples(Job.select(Job.host, Job.name, Job.next_due).where(_old(Job, "paused"))):
        # It covers the due times that no tick has dealt with yet, as the flag did.
        insert(Hold(host=host, kind=HoldKind.JOB, name=name, since=min(now, next_due or now)))
        Run.update(waits=Waits.HOLD).where(Run.job == name, Run.waits == Waits.TURN, Run.host == host).execute()


def _drop_columns() -> None:
    schema.drop_columns(Run, "rank", "slotless")
    schema.drop_columns(Job, "paused")
    schema.drop_columns(Queue, "paused")
    schema.drop_columns(JobStats, "owed")


def _convert_chains() -> None:
    progress = _old(Run, "progress")
    chains = Run.select(Run.id, progress).where(progress.is_null(False)).order_by(Run.id).limit(CHAINS_AT_ONCE)
    last_id = 0
    while part := tuples(chains.where(Run.id > last_id)):
        upgrade_chains.convert(part, time.time())
        last_id = part[-1][0]


def _finish_tables() -> None:
    schema.drop_columns(Run, "progress")
    schema.drop_indexes_on(Run, "state")
    schema.create_tables()


_SUCCESSES = Statement(
    Run,
    lambda: (
        Run.select(Run.id, Run.origin, Run.due_at, Run.started_at, Run.ended_at, Run.has_command)
        .where(Run.job == given("job"), Run.host == given("host"), _is_success(), Run.step.is_null())
        .order_by(Run.id.desc())
        .limit(SUCCESSES_LEARNT)
    ),
)


def _is_success() -> ColumnBase:
    """The function keeps the database from choosing the index on states, which most of the history shares."""
    return (fn.LOWER(Run.state) == SQL("'succeeded'")) & Run.started_at.is_null(False)


def _learn_usual_times() -> None:
    """Without them, every job that takes over an hour would be called overdue once."""
    for stats in list(JobStats.select().where(JobStats.last_success.is_null(False))):
        runs = _SUCCESSES.rows(job=stats.subject, host=stats.host)[::-1]
        change(stats, durations=[run.duration for run in runs], turnarounds=[_turnaround(run) for run in runs])
        if chain_ids := [run.id for run in runs if not run.has_command]:
            _learn_steps(stats, chain_ids)


def _turnaround(run: Run) -> float | None:
    if run.origin == Origin.SCHEDULE and run.ended_at:
        return max(0, run.ended_at - run.due_at)
    return run.duration


def _learn_steps(stats: JobStats, chain_ids: list[int]) -> None:
    durations: dict[str, list[float]] = {}
    steps = Run.select(Run.step, Run.started_at, Run.ended_at).where(Run.parent << chain_ids, _is_success())
    for step in steps.order_by(Run.id):
        durations.setdefault(step_subject(stats.subject, str(step.step)), []).append(step.duration or 0)
    for subject, times in durations.items():
        row = new_stats(stats.host, subject)
        row.durations = times[-SUCCESSES_LEARNT:]
        insert(row)


STEPS = (_add_columns, _convert_rows, _drop_columns, _convert_chains, _finish_tables, _learn_usual_times)
