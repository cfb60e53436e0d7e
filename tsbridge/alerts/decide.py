"""Decides when to alert, and writes the alert as a row for each channel. `delivery` sends it."""

import json
from typing import Any

from tsbridge.db.models import Alert, Attempt, Run, Tally
from tsbridge.jobs import definitions as spec
from tsbridge.jobs import policies
from tsbridge.jobs.policies import Streak
from tsbridge.runner import wakeup as wake
from tsbridge.scheduler.context import Round
from tsbridge.text import clip, counted, local, printable, span

RECENT = 10
TAIL = 2000  # bytes of output in an alert
ONE_OFFS = "(one-offs)"


def _tally(round: Round, subject: str) -> Tally:
    found = Tally.get_or_none(Tally.subject == subject, Tally.host == round.host.name)
    return found or Tally.create(host=round.host.name, subject=subject, recent=[], streak=Streak())


def run_ended(round: Round, run: Run) -> None:
    mode, failed = spec.get(run.spec, "alert"), run.state in policies.FAILURES
    counts = failed or run.state == "succeeded"
    kind = "result" if counts and (mode == "always" or (mode == "output" and _output(run, failed_only=False))) else None
    if run.job or (failed and mode != "never"):
        # One-offs fold together, but never with those that other people are told of.
        tally = _tally(round, run.job or f"{ONE_OFFS} {','.join(run.spec.get('channels', ['*']))}"[:100])
        streak, folded = Streak(*tally.streak), None
        if failed and (kind or mode == "never"):
            streak = streak._replace(failures=streak.failures + 1)
        elif failed and run.job:
            streak, folded = policies.job_failed(streak, spec.get(run.spec, "alert_after"), round.now)
        elif failed:
            streak, folded = policies.one_off_failed(streak, round.now)
        elif counts:
            streak, folded = policies.job_succeeded(streak)
        count = streak.failures if failed else Streak(*tally.streak).failures
        _count(tally, run, streak)
        if folded and mode != "never" and not kind:
            _tell(round, run, folded, count)
    if kind:
        _tell(round, run, kind, 1)


def _count(tally: Tally, run: Run, streak: Streak) -> None:
    changes: dict[str, Any] = {"recent": [*tally.recent, run.state][-RECENT:], "last": run.summary}
    if run.state == "succeeded":
        changes["last_success"] = run.ended_at
    elif run.state in policies.FAILURES:
        changes |= {"last_failure": run.id, "total_failures": tally.total_failures + 1}
    tally.change(**changes, streak=streak, owed=bool(streak.untold and streak.remind_at))


def remind(round: Round) -> None:
    """Tell of failures that were folded, without waiting for another."""
    for tally in Tally.select().where(Tally.owed == True, Tally.host == round.host.name):  # noqa: E712
        streak, one_offs = Streak(*tally.streak), tally.subject.startswith(ONE_OFFS)
        if one_offs:
            waiting = Run.select().where(Run.job.is_null(), Run.waits == "slot", Run.host == round.host.name)
            drained = not (any(run.job is None for run in Run.active(round.host.name, Run.job)) or waiting.exists())
            after = policies.summary(streak, drained, round.now)
        else:
            after = policies.told(streak, round.now + policies.DAY) if streak.is_due(round.now) else None
        if after:
            tally.change(streak=after, owed=False)
            if run := Run.get_or_none(Run.id == tally.last_failure):
                _tell(round, run, *(("summary", streak.untold) if one_offs else ("reminder", streak.failures)))


def _output(run: Run, failed_only: bool, most: int = 0) -> str:
    """The last `most` bytes of a run's output, or of that of a chain's steps."""
    if not run.progress:
        attempt = Attempt.select().where(Attempt.run == run.id).order_by(Attempt.id.desc()).first()
        return printable(bytes(attempt.output)[-most:], keep="\n\t") if attempt else ""
    ids = [step["run"] for step in run.progress.get("steps", {}).values() if "run" in step]
    steps = Run.select().where(Run.id << ids, Run.state << (policies.FAILURES if failed_only else policies.STATES))
    texts = ((step.step, _output(step, failed_only, most)) for step in steps.order_by(Run.id))
    return clip("".join(f"==> {name} <==\n{text.rstrip()}\n" for name, text in texts if text), 10 * most or 100_000)


def _tell(round: Round, run: Run, kind: str, count: int) -> None:
    name = run.job or f"one-off run {run.id}"
    how = {"timeout": "timed out", "lost": "was lost", "missed": "was missed"}.get(run.state, run.state)
    title = {
        "reminder": f"{name} is still failing: {counted(count, 'failure')} in a row",
        "recovery": f"{name} has recovered after {counted(count, 'failure')}",
        "summary": f"{counted(count, 'more one-off run')} failed",
    }.get(kind, f"{name} {how}" + (f" with exit code {run.exit_code}" if run.state == "failed" else ""))
    whole = spec.get(run.spec, "alert") == "output"
    tail = _output(run, failed_only=not whole and run.state != "succeeded", most=0 if whole else TAIL)
    steps = run.progress.get("steps", {}) if run.progress else {}
    states = {step: steps.get(step, {}).get("state", "not_started").lower() for step in run.spec.get("steps", {})}
    lines = {
        "Job": run.job,
        "Host": run.host,
        "Latest run" if kind in ("summary", "reminder") else "Run": f"{run.id} (tsbridge show {run.id})",
        "Command": clip(spec.command_line(run.spec), 500),
        "Result": printable(policies.result(run.state, run.exit_code, run.signal, run.reason)),
        "Attempts": run.attempt if run.attempt > 1 else None,
        "Duration": None if run.duration is None else span(run.duration),
        "Steps": ", ".join(f"{step} {state}" for step, state in states.items()) if run.state == "stalled" else None,
    }
    body = "".join(f"{label + ':':<12}{value}\n" for label, value in lines.items() if value)
    facts: dict[str, Any] = {
        "job": run.job,
        "run": run.id,
        "state": run.state,
        "exit_code": run.exit_code,
        "signal": run.signal,
    }
    facts |= {"duration": run.duration, "count": count, "output": tail, **({"steps": states} if states else {})}
    post(round, kind, title, body + (f"\nOutput:\n{tail}" if tail else ""), run.spec.get("channels"), **facts)


def notice(round: Round, subject: str, title: str, body: str, every: float = policies.HOUR) -> None:
    """An alert about tsbridge itself, repeated no more often than `every`."""
    tally = _tally(round, f"({subject})")
    if not 0 < (Streak(*tally.streak).remind_at or 0) - round.now <= every:
        tally.change(streak=Streak(remind_at=round.now + every))
        post(round, "trouble", title, printable(body, keep="\n"))


def payload(host: str, now: float, kind: str, title: str, body: str, **facts: object) -> dict[str, Any]:
    time = local(int(now))
    head = {"kind": kind, "host": host, "time": time and time.isoformat(), "title": f"tsbridge on {host}: {title}"}
    return head | {"body": body, "job": None, "run": None} | facts


def post(round: Round, kind: str, title: str, body: str, to: list[str] | None = None, **facts: object) -> None:
    content = payload(round.host.name, round.now, kind, title, body, **facts)
    channels = [name for name in round.host.channels if to is None or name in to]
    for channel in channels or [None]:
        Alert.insert(host=round.host.name, channel=channel, payload=content, created_at=round.now, next_try=0).execute()
    for name in channels:
        round.afterwards(wake.wake, round.home.path, f"deliver.{name}")


def copy_channels(round: Round) -> None:
    """Keep the channels in the home too, for when the database is the trouble."""
    round.afterwards(round.home.write, "channels.json", json.dumps(round.host.channels))
