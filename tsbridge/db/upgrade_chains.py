"""Format 1 kept a chain's progress as JSON on its row. This turns that into a plan and the rows of its steps."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tsbridge.chains.outline import outline_of
from tsbridge.chains.progress import OPERATOR, ChainPlan, Seen, StepCause
from tsbridge.chains.resume import plan_start
from tsbridge.db.models import Run
from tsbridge.db.reads import RUN_BY_ID, STEPS_OF_CHAIN
from tsbridge.db.statements import change, insert_all, save_all
from tsbridge.states import Origin, State


@dataclass(frozen=True)
class _OldStep:
    state: str  # as the rules saw it
    code: int | None
    rule: str
    run: int | None = None  # a marked step had no row, and a kept one had that of the earlier run
    after: list[str] = field(default_factory=list)
    at: float | None = None
    open: bool = False


@dataclass(frozen=True)
class _OldProgress:
    """A run that had begun had `inbox`, and no longer had `start` and `resumes`."""

    steps: dict[str, _OldStep]
    start: list[str] = field(default_factory=list)
    resumes: int | None = None
    scratch: str | None = None
    inbox: list[object] | None = None
    stopping: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    end: int | None = None


def convert(progress: Iterable[tuple[int, str]], now: float) -> None:
    """Takes runs' ids, each with the text of its `progress`. The table must have today's columns."""
    for chain_id, text in progress:
        written: Any = json.loads(text)
        if not written:
            continue
        steps = {name: _OldStep(**step) for name, step in written["steps"].items()}
        old = _OldProgress(**written | {"steps": steps})
        (chain,) = RUN_BY_ID.rows(id=chain_id)
        if old.inbox is None:
            _convert_request(chain, old)
        else:
            _convert_begun(chain, old, now)


def _marks(old: _OldProgress) -> dict[str, int]:
    return {name: step.code or 0 for name, step in old.steps.items() if step.run is None}


def _convert_request(chain: Run, old: _OldProgress) -> None:
    keeps = {name: step.run for name, step in old.steps.items() if step.run is not None}
    passes_over = []
    if old.start and old.resumes is None and chain.definition.is_chain:
        # Format 1 worked these out only when the run began.
        passes_over = plan_start(outline_of(chain.definition), old.start, _marks(old)).passes_over
    change(chain, plan=ChainPlan(old.start, _marks(old), old.resumes, old.scratch, keeps, passes_over))


def _convert_begun(chain: Run, old: _OldProgress, now: float) -> None:
    own = {step.id: step for step in STEPS_OF_CHAIN.rows(chain=chain.id)}
    changed = []
    made = []
    start = []
    resumes = None
    for name, step in old.steps.items():
        if step.run in own:
            changed.append(_updated(own[step.run], chain, step, name in old.stopping))
            if step.rule == OPERATOR:
                start.append(name)
            continue
        earlier = RUN_BY_ID.first(id=step.run) if step.run is not None else None
        made.append(_preset_row(chain, name, step, earlier, now))
        if earlier:
            resumes = max(resumes or 0, earlier.parent or 0)
    save_all(changed, "parent_attempt", "cause", "seen_as")
    insert_all(made)
    plan = ChainPlan(start, _marks(old), resumes, old.scratch, passes_over=old.held)
    change(chain, plan=plan, end_code=old.end)


def _updated(row: Run, chain: Run, step: _OldStep, is_stopping: bool) -> Run:
    row.parent_attempt = chain.attempt
    row.cause = StepCause(step.rule, step.after, delayed_until=step.at if step.state == "SCHEDULED" else None)
    if is_stopping:
        row.seen_as = Seen.STOPPING
    elif step.state == "STOPPED" and row.state != State.CANCELLED:
        row.seen_as = Seen.STOPPED
    elif step.code is not None:
        row.seen_as = Seen.ENDED
    return row


def _preset_row(chain: Run, name: str, step: _OldStep, earlier: Run | None, now: float) -> Run:
    """A step that was marked, or kept from an earlier run, whose row may have been pruned since."""
    row = Run(
        host=chain.host,
        origin=Origin.STEP,
        definition=chain.definition.steps[name],
        due_at=chain.due_at,
        queue=chain.queue,
        state=State.FAILED if step.code else State.SUCCEEDED,
        exit_code=step.code,
        ended_at=chain.started_at or now,
        parent=chain.id,
        parent_attempt=chain.attempt,
        step=name,
        chain_job=chain.owner,
        cause=StepCause(step.rule, step.after, kept_from=step.run, is_marked=step.run is None),
        seen_as=Seen.ENDED,
    )
    if earlier:
        row.cause = StepCause(f"kept from run {earlier.parent}", step.after, kept_from=earlier.id)
        for column in ("definition", "state", "exit_code", "skipped_by", "reason", "ts_id", "started_at", "ended_at"):
            setattr(row, column, getattr(earlier, column))
    return row
