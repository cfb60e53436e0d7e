"""How a run begins, goes back to waiting, and ends."""

from typing import Any, NamedTuple

from tsbridge.alerts import decide as alerts
from tsbridge.db.models import Attempt, Job, Run
from tsbridge.jobs import definitions as spec
from tsbridge.jobs import policies
from tsbridge.jobs.definitions import Spec
from tsbridge.scheduler.context import Round

WAITS = ("slot", "time", "retry", "turn")
LATE = "it had not started by its deadline"


class End(NamedTuple):
    state: str
    exit_code: int | None = None
    signal: int | None = None
    reason: str | None = None
    ended_at: float | None = None


def defined(definition: Spec) -> dict[str, Any]:
    """The columns that follow from a definition."""
    slotless = "steps" in definition or definition.get("skip", False)
    queue, rank = spec.get(definition, "queue"), 2 * spec.get(definition, "priority")
    return {"spec": definition, "queue": queue, "rank": rank, "slotless": slotless}


def pending(host: str, definition: Spec, due: float, now: float) -> dict[str, Any]:
    """The columns of a new run."""
    deadline = spec.duration(definition, "deadline")
    return defined(definition) | {
        "host": host,
        "state": "pending",
        "waits": "time" if due > now else "slot",
        "due_at": due,
        "not_before": due if due > now else None,
        "expires_at": due + deadline if deadline else None,
    }


def of_job(job: Job, due: float, now: float, another_waits: bool = False) -> dict[str, Any]:
    """The columns of a job's new run, which its overlap policy may skip."""
    row = pending(job.host, job.spec, due, now) | {"job": job.name, "ended_at": None, "reason": None, "times": 1}
    policy = spec.get(job.spec, "overlap")
    if policy in ("skip", "merge"):
        active = {run.state for run in Run.active(job.host, Run.job, Run.state) if run.job == job.name}
        pending_ones = Run.select().where(Run.job == job.name, Run.waits << WAITS, Run.host == job.host)
        waiting = another_waits or "queued" in active or pending_ones.exists()
        if reason := policies.overlaps(policy, waiting, "running" in active):
            return row | never_ran("skipped", reason, now)
    return row


def never_ran(state: str, reason: str, now: float) -> dict[str, Any]:
    return {"state": state, "reason": reason, "ended_at": now, "waits": None, "expires_at": None}


def put_back(run: Run, not_before: float | None = None) -> None:
    """For a run that is sure not to have started."""
    waits = "time" if not_before else "slot"
    run.change(state="pending", waits=waits, not_before=not_before, token=None, ts_id=None, started_at=None)


def recall(round: Round, run: Run) -> bool:
    if taken_back := round.take_back(run):
        put_back(run)
    return taken_back


def release(host: str, job: str) -> None:
    """Have the next round look again at the job's runs that were set aside."""
    Run.update(waits="slot").where(Run.job == job, Run.waits == "turn", Run.host == host).execute()


def ask_to_stop(state: str, *which: Any) -> None:
    """Any process on any host may ask. The run's own host acts on it in its next round.

    The key is freed at once, so that new work under that key is not answered with a run that is about to go.
    """
    Run.update(stop=state, key=None).where(Run.ended_at.is_null(), *which).execute()


def expire(round: Round, run: Run) -> None:
    """It was asked to stop, or has reached its deadline."""
    if run.state == "pending" or (run.state == "queued" and round.take_back(run)):
        run.ts_id = None
        finish(round, run, End(run.stop) if run.stop else End("missed", reason=LATE))
    elif run.expires_at:  # it has started: a deadline no longer counts, and a stop is for its worker to carry out
        run.change(expires_at=None)


def end_attempt(round: Round, run: Run, end: End, output: dict[str, Any]) -> None:
    """Keep the attempt, and then retry the run or end it."""
    facts = {"exit_code": end.exit_code, "signal": end.signal, "ended_at": end.ended_at or round.now}
    Attempt.insert(
        run=run.id, number=run.attempt, state=end.state, ts_id=run.ts_id, started_at=run.started_at, **facts, **output
    ).execute()
    first_delay = spec.duration(run.spec, "retry_delay") or 0
    delay = policies.retry_delay(end.state, run.attempt, spec.get(run.spec, "retries"), first_delay)
    if delay is None or run.stop:
        finish(round, run, end)
    else:
        again = {"attempt": run.attempt + 1, "not_before": (end.ended_at or round.now) + delay, "expires_at": None}
        run.change(state="pending", waits="retry", token=None, ts_id=None, started_at=None, progress=None, **again)


def finish(round: Round, run: Run, end: End) -> None:
    run.change(**end._asdict() | {"ended_at": end.ended_at or round.now}, started_at=run.started_at, **Run.CLEARED)
    if run.job:
        next_up = Run.select(Run.id).where(Run.job == run.job, Run.waits == "turn", Run.host == run.host)
        if waiting := next_up.order_by(Run.id).first():
            waiting.change(waits="slot")
    if run.parent:
        round.chains.setdefault(run.parent, []).append(run)
    else:
        alerts.run_ended(round, run)
