"""The rows of format 1 become those of format 2. They are changed in sets, since there may be millions."""

import time
from collections import defaultdict

from peewee import Case, ColumnBase, Database, PostgresqlDatabase, fn

from tsbridge.upgrade import format1_chains
from tsbridge.upgrade.tables import ATTEMPT, HOLD, JOB, QUEUE, RUN, TALLY, as_json, drop, widen

CHAINS_AT_ONCE = 500
SUCCESSES_LEARNT = 20
BY_HAND_KEY = ',"by_hand":true}'
SKIPPED_BY = {
    "the job was paused": "pause",
    "an earlier run had not ended": "overlap",
    "merged into the run that was waiting": "overlap",
    "the step is marked skip": "skip_key",
}
BLANK_TALLY = {"recent": "[]", "streak": "[0,0,0,null]", "total_failures": 0}
ORDINARY, SCHEDULED, UNDER_WAY = 1, 2, 3  # a run's precedence

run = RUN.c
is_success = (run.state == "succeeded") & run.started_at.is_null(False)


def widen_columns(db: Database) -> None:
    widen(db, ATTEMPT, "log", 120)
    widen(db, RUN, "waits", 12)


def convert_rows(db: Database) -> None:
    now = time.time()
    _convert_runs(db)
    _convert_unfinished_runs(db)
    _convert_pauses(db, now)
    QUEUE.update(progressed_at=now).execute(db)
    TALLY.update(review_at=0).where(TALLY.c.owed).execute(db)


def _convert_runs(db: Database) -> None:
    """`rank` was twice the priority, and one more for a step of a chain that was under way."""
    is_under_way = run.rank.bin_and(1) == 1
    is_step = run.step.is_null(False)
    # Cron's due times are whole seconds, and a request was due at the very moment that it was made.
    is_scheduled = run.job.is_null(False) & run.step.is_null() & (run.due_at == fn.ROUND(run.due_at))
    origins = [
        (is_step, "step"),
        (run.job.is_null() & run.spec.endswith(BY_HAND_KEY), "by_hand"),
        (run.job.is_null(), "one_off"),
        (is_scheduled, "schedule"),
    ]
    precedences = [(is_under_way, UNDER_WAY), (is_scheduled & (fn.COALESCE(run.waits, "") != "turn"), SCHEDULED)]
    RUN.update(
        origin=Case(None, origins, "request"),
        priority=Case(None, [(is_under_way, run.rank - 1)], run.rank) / 2,
        precedence=Case(None, precedences, ORDINARY),
        has_command=~run.slotless,
        chain_job=Case(None, [(is_step, _job_in_variables(db))]),
        skipped_by=Case(run.reason, [(as_json(reason), kind) for reason, kind in SKIPPED_BY.items()]),
    ).execute(db)
    RUN.update(job=None).where(run.job == "").execute(db)
    RUN.update(spec=fn.REPLACE(run.spec, BY_HAND_KEY, "}")).where(run.origin == "by_hand").execute(db)


def _job_in_variables(db: Database) -> ColumnBase:
    """TSBRIDGE_JOB, cut from the text: the servers' JSON functions refuse some of what a variable may hold."""
    find = fn.STRPOS if isinstance(db, PostgresqlDatabase) else fn.INSTR
    opening = '"TSBRIDGE_JOB":"'
    rest = fn.SUBSTR(run.variables, find(run.variables, opening) + len(opening))
    return fn.SUBSTR(rest, 1, find(rest, '"') - 1)


def _convert_unfinished_runs(db: Database) -> None:
    ready_at = fn.COALESCE(run.not_before, run.due_at)
    RUN.update(key_hash=run.key, ready_at=ready_at).where(run.ended_at.is_null()).execute(db)
    # A token on a pending run only marked the rows of one bulk insert.
    RUN.update(token=None).where(run.ended_at.is_null(), run.state == "pending").execute(db)


def _convert_pauses(db: Database, now: float) -> None:
    for queue in list(QUEUE.select(QUEUE.c.host, QUEUE.c.name).where(QUEUE.c.paused).execute(db)):
        HOLD.insert(kind="queue", since=now, **queue).execute(db)
    for job in list(JOB.select(JOB.c.host, JOB.c.name, JOB.c.next_due).where(JOB.c.paused).execute(db)):
        since = min(now, job.pop("next_due") or now)  # so it covers the due times that no tick has dealt with yet
        HOLD.insert(kind="job", since=since, **job).execute(db)


def drop_columns(db: Database) -> None:
    drop(db, RUN, "rank", "slotless")
    drop(db, JOB, "paused")
    drop(db, QUEUE, "paused")
    drop(db, TALLY, "owed")


def convert_chains(db: Database) -> None:
    chains = RUN.select(RUN.__star__).where(run.progress.is_null(False)).order_by(run.id).limit(CHAINS_AT_ONCE)
    last_id = 0
    while part := list(chains.where(run.id > last_id).execute(db)):
        for chain in part:
            format1_chains.convert(db, chain)
        last_id = part[-1]["id"]


def drop_progress(db: Database) -> None:
    drop(db, RUN, "progress")


def learn_usual_times(db: Database) -> None:
    """Without them, every job that takes over an hour would be called overdue once."""
    jobs = TALLY.select(TALLY.c.id, TALLY.c.host, TALLY.c.subject).where(TALLY.c.last_success.is_null(False))
    successes = RUN.select(run.id, run.started_at, run.ended_at).where(is_success, run.step.is_null())
    for tally, host, job in list(jobs.tuples().execute(db)):
        latest = successes.where(run.job == job, run.host == host).order_by(run.id.desc()).limit(SUCCESSES_LEARNT)
        rows = sorted(latest.tuples().execute(db))
        update = TALLY.update(durations=as_json([max(0, ended - started) for _, started, ended in rows]))
        update.where(TALLY.c.id == tally).execute(db)
        _learn_steps(db, host, job, [row[0] for row in rows])


def _learn_steps(db: Database, host: str, job: str, chains: list[int]) -> None:
    durations = defaultdict(list)
    steps = RUN.select(run.step, run.started_at, run.ended_at).where(run.parent << chains, is_success)
    for step, started, ended in steps.order_by(run.id).tuples().execute(db):
        durations[f"{job}/{step}"[:100]].append(max(0, ended - started))
    for subject, times in durations.items():
        latest = as_json(times[-SUCCESSES_LEARNT:])
        TALLY.insert(host=host, subject=subject, durations=latest, **BLANK_TALLY).execute(db)
