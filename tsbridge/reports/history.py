"""Runs as the API and `--json` show them."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from peewee import chunked, fn

from tsbridge.db.models import Run
from tsbridge.jobs import policies
from tsbridge.text import local


class StepInfo(NamedTuple):
    name: str
    state: str  # a run's state, or "not_started"
    exit_code: int | None = None
    run: int | None = None
    ts_id: int | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    duration: float | None = None
    started_by: str | None = None


class RunInfo(NamedTuple):
    """A run as it was when it was read."""

    id: int
    job: str | None
    step: str | None
    parent: int | None
    host: str
    queue: str
    command: str | list[str] | None
    cwd: str | None
    state: str
    exit_code: int | None
    signal: int | None
    reason: str | None
    ts_id: int | None
    attempt: int
    due_times: int  # more than 1 for a row that counts missed or skipped ones
    due_at: datetime | None
    started_at: datetime | None
    ended_at: datetime | None
    duration: float | None
    steps: list[StepInfo] | None

    @property
    def exit_status(self) -> int:
        """0 if it succeeded; otherwise the code with which `--wait` exits."""
        return policies.exit_status(self.state, self.exit_code)

    @property
    def result(self) -> str:
        return policies.result(self.state, self.exit_code, self.signal, self.reason)


def infos(runs: Sequence[Run]) -> list[RunInfo]:
    ids = [step["run"] for run in runs if run.progress for step in run.progress["steps"].values() if "run" in step]
    steps = {step.id: step for part in chunked(ids, 500) for step in Run.select().where(Run.id << part)}
    return [_info(run, steps) for run in runs]


def _info(run: Run, steps: dict[int, Run]) -> RunInfo:
    same = {name: getattr(run, name) for name in RunInfo._fields if hasattr(Run, name)}
    same |= {name: local(same[name]) for name in ("due_at", "started_at", "ended_at")} | {"job": run.owner}
    listed = [_step(run, name, steps) for name in run.spec["steps"]] if "steps" in run.spec else None
    return RunInfo(**same, command=run.spec.get("command"), cwd=run.spec.get("cwd"), due_times=run.times, steps=listed)


def _step(chain: Run, name: str, rows: dict[int, Run]) -> StepInfo:
    entry = (chain.progress or {}).get("steps", {}).get(name)
    if not entry:
        return StepInfo(name, "not_started")
    if not (run := rows.get(entry.get("run"))):
        return StepInfo(name, entry["state"].lower(), entry["code"], started_by=entry["rule"])
    cause = entry["rule"] if run.parent == chain.id else f"kept from run {run.parent}"
    times = local(run.started_at), local(run.ended_at), run.duration
    return StepInfo(name, run.state, run.exit_code, run.id, run.ts_id, *times, cause)


def conditions(host: str | None, job: str | None, state: str | None, since: float | None) -> list[Any]:
    which: list[Any] = [Run.step.is_null()]
    which += [Run.host == host] * bool(host) + [Run.job == job] * bool(job) + [Run.state == state] * bool(state)
    if since is not None:  # the lowest id that can qualify spares a search of all that is older
        recent = [Run.ended_at >= since, Run.state << policies.UNFINISHED]
        lowest = [Run.select(fn.MIN(Run.id + 0)).where(condition).scalar() for condition in recent]
        which += [
            Run.id >= min(filter(None, lowest), default=1 << 62),
            Run.ended_at.is_null() | (Run.ended_at + 0 >= since),
        ]
    return which


def page(which: Iterable[Any], below: int | None, size: int) -> list[RunInfo]:
    query = Run.select().where(*which, *[Run.id < below] * bool(below))
    return infos(list(query.order_by(Run.id.desc()).limit(size)))
