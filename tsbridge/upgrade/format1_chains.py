"""Format 1 kept a chain's progress as JSON on its row. This turns that into a plan and the rows of its steps."""

import json
import time
from typing import NotRequired, TypedDict

from peewee import Database

from tsbridge.chains import rules
from tsbridge.chains.evaluate import Step, evaluate
from tsbridge.chains.outline import outline_of
from tsbridge.jobs.definitions import Definition
from tsbridge.upgrade.tables import RUN, as_json

KEPT_COLUMNS = ("spec", "state", "exit_code", "skipped_by", "reason", "ts_id", "started_at", "ended_at")


class OldChain(TypedDict):
    """The columns of its row that matter here."""

    id: int
    host: str
    job: str | None
    chain_job: str | None
    queue: str
    spec: str
    attempt: int
    due_at: float
    started_at: float | None
    progress: str


class OldStep(TypedDict):
    state: str  # as the rules saw it
    code: int | None
    rule: str
    run: NotRequired[int]  # a marked step had no row, and a kept one had that of the earlier run
    after: NotRequired[list[str]]
    at: NotRequired[float]


def convert(db: Database, chain: OldChain) -> None:
    old = json.loads(chain["progress"])
    if not old:
        return
    steps: dict[str, OldStep] = old["steps"]
    rows = {name: step["run"] for name, step in steps.items() if step.get("run")}
    marks = {name: step["code"] or 0 for name, step in steps.items() if name not in rows}
    plan = {"marks": marks, "scratch": old.get("scratch")}
    if "inbox" in old:  # it has begun
        plan |= _convert_steps(db, chain, steps, old.get("stopping", [])) | {"passes_over": old.get("held", [])}
    else:
        start = old.get("start", [])
        plan |= {"start": start, "resumes": old.get("resumes"), "keeps": rows}
        if start and not old.get("resumes"):
            plan["passes_over"] = [name for name in _first_steps(chain) if name not in start and name not in marks]
    RUN.update(plan=as_json(plan), end_code=old.get("end")).where(RUN.c.id == chain["id"]).execute(db)


def _definition(chain: OldChain) -> Definition:
    return Definition.load(json.loads(chain["spec"]))


def _first_steps(chain: OldChain) -> list[str]:
    """Format 1 worked out only when the run began which of these `--start` takes the place of."""
    definition = _definition(chain)
    outline = outline_of(definition) if definition.is_chain else None
    if not isinstance(outline, rules.Chain):
        return []
    return list(evaluate(outline, dict.fromkeys(outline.steps, Step())).start)


def _convert_steps(db: Database, chain: OldChain, steps: dict[str, OldStep], stopping: list[str]) -> dict[str, object]:
    """Return what they say of how the run was asked to begin."""
    named = RUN.select(RUN.__star__).where(RUN.c.id << [step.get("run") for step in steps.values()])
    rows = {row["id"]: row for row in named.execute(db)}
    start = []
    resumes = 0
    for name, step in steps.items():
        row = rows.get(step.get("run"))
        cause: dict[str, object] = {"started_by": step["rule"], "after": step.get("after", [])}
        if row is None:  # it was marked, or kept from a run that has been pruned since
            cause |= {"kept_from": step.get("run"), "is_marked": not step.get("run")}
            _add_row(db, chain, name, as_json(cause), _ending(chain, name, step))
        elif row["parent"] != chain["id"]:
            cause |= {"kept_from": row["id"], "started_by": f"kept from run {row['parent']}"}
            _add_row(db, chain, name, as_json(cause), {column: row[column] for column in KEPT_COLUMNS})
            resumes = max(resumes, row["parent"])
        else:
            cause["delayed_until"] = step.get("at") if step["state"] == "SCHEDULED" else None
            seen_as = "stopping" if name in stopping else _seen_as(step, row["state"])
            update = RUN.update(parent_attempt=chain["attempt"], cause=as_json(cause), seen_as=seen_as)
            update.where(RUN.c.id == row["id"]).execute(db)
            if step["rule"] == "the operator":
                start.append(name)
    return {"start": start, "resumes": resumes or None}


def _seen_as(step: OldStep, state: str) -> str | None:
    if step["state"] == "STOPPED" and state != "cancelled":
        return "stopped"
    return None if step["code"] is None else "ended"


def _ending(chain: OldChain, name: str, step: OldStep) -> dict[str, object]:
    return {
        "spec": as_json(_definition(chain).steps[name].written),
        "state": "failed" if step["code"] else "succeeded",
        "exit_code": step["code"],
        "ended_at": chain["started_at"] or time.time(),
    }


def _add_row(db: Database, chain: OldChain, name: str, cause: str, ending: dict[str, object]) -> None:
    RUN.insert(
        host=chain["host"],
        origin="step",
        due_at=chain["due_at"],
        times=1,
        queue=chain["queue"],
        attempt=1,
        parent=chain["id"],
        parent_attempt=chain["attempt"],
        step=name,
        chain_job=chain["chain_job"] or chain["job"],
        cause=cause,
        seen_as="ended",
        **ending,
    ).execute(db)
