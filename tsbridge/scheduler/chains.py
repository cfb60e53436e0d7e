"""Carries out the evaluator's decisions. A chain's run holds no slot: only its steps, which are ordinary runs, do.

Its `progress` has, for each step that has started or was given a state, that `state` and `code`, its `run`, the
`rule` that started it, the ended steps that this rule came `after`, and whether the run is still `open`. `inbox` has
the completions not yet evaluated.
"""

import os
import shutil
from contextlib import suppress
from functools import lru_cache

from tsbridge.chains import evaluate as rules
from tsbridge.chains import rules as language
from tsbridge.db.models import Job, Run
from tsbridge.jobs import definitions as spec
from tsbridge.jobs import policies
from tsbridge.jobs.definitions import Spec
from tsbridge.scheduler import states as runs
from tsbridge.scheduler.context import Round
from tsbridge.scheduler.states import End

_parse = lru_cache(maxsize=64)(language.parse)


def parse(definition: Spec) -> language.Chain:
    return _parse(tuple(definition["steps"]), tuple((rule["when"], rule["do"]) for rule in definition["rules"]))


def begin(round: Round, run: Run) -> None:
    if run.spec.get("skip"):
        runs.finish(round, run, End("skipped", 0, reason="the step is marked skip"))
        return
    given = run.progress or {}  # by `resume`, or by an operator
    scratch = (run.variables or {}).get("TSBRIDGE_SCRATCH") if run.parent else given.get("scratch")
    scratch = scratch or f"{round.home.path}/scratch/{run.id}-{os.urandom(3).hex()}"
    os.makedirs(scratch, 0o700, exist_ok=True)
    steps = {name: step for name, step in given.get("steps", {}).items() if name in run.spec["steps"]}
    progress: Spec = {"steps": steps, "inbox": [], "stopping": [], "held": [], "end": None, "scratch": scratch}
    definition = run.spec if "jobs" in run.spec else run.spec | {"jobs": _nested_jobs(run.host, run.spec)}
    if given:  # a retry would start afresh, with the very steps that the operator passed over
        definition = definition | {"retries": 0}
    limits = [run.expires_at, _times_out_at(run.spec, round.now)]
    expires_at = min((limit for limit in limits if limit is not None), default=None)
    run.change(state="running", waits=None, token=None, started_at=round.now, spec=definition, expires_at=expires_at)
    run.progress = progress
    if first := [name for name in given.get("start", []) if name in run.spec["steps"]]:
        entry = rules.evaluate(parse(run.spec), dict.fromkeys(run.spec["steps"], rules.Step())).start
        progress["held"] = [name for name in entry if name not in first and not given.get("resumes")]
        for name in first:
            _start(round, run, name, 0, "the operator")
    else:
        _evaluate(round, run)
    _carry_on(round, run)


def _times_out_at(definition: Spec, started: float) -> float | None:
    timeout = spec.duration(definition, "timeout")
    return started + timeout if timeout else None


def _nested_jobs(host: str, definition: Spec) -> dict[str, Spec]:
    """A run keeps the definitions that it began with, also of the jobs that are its steps."""
    found: dict[str, Spec] = {}
    todo = [definition]
    while names := {step["job"] for part in todo for step in part.get("steps", {}).values() if "job" in step} - set(
        found
    ):
        fresh = {job.name: job.spec for job in Job.select().where(Job.name << list(names), Job.host == host)}
        found |= fresh
        todo = list(fresh.values())
    return found


def expire(round: Round, run: Run) -> None:
    """A running chain was asked to stop, or has reached its deadline or its timeout."""
    times_out_at = _times_out_at(run.spec, run.started_at or 0)
    begun = Run.select().where(Run.parent == run.id, Run.started_at.is_null(False) | (Run.attempt > 1)).exists()
    stop = run.stop or ("timeout" if times_out_at and round.now >= times_out_at else None if begun else "missed")
    run.change(expires_at=None if stop else times_out_at)
    if stop:
        runs.ask_to_stop(stop, Run.id == run.id, Run.stop.is_null())
        runs.ask_to_stop("cancelled", Run.parent == run.id)
        round.chains.setdefault(run.id, [])


def steps_ended(round: Round, run: Run, ended: list[Run]) -> None:
    for step in sorted(ended, key=lambda step: step.ended_at or 0):
        run.progress["steps"][step.step]["open"] = False
        code = 0 if step.state == "skipped" else policies.exit_status(step.state, step.exit_code)
        run.progress["inbox"].append(
            [step.step, *(rules.STOPPED_STEP if step.state == "cancelled" else rules.completed(code))]
        )
    _carry_on(round, run)


def _carry_on(round: Round, run: Run) -> None:
    """Take the completions one at a time. After a STOP, wait for those steps and evaluate before taking another."""
    progress, steps = run.progress, run.progress["steps"]
    while not any(steps[name]["open"] for name in progress["stopping"]) and (progress["stopping"] or progress["inbox"]):
        if progress["stopping"]:
            progress["stopping"] = []
        else:
            name, state, code = progress["inbox"].pop(0)
            if steps[name]["state"] == rules.STOPPED:
                continue
            steps[name].update(state=state, code=code)
        if progress["end"] is None and not run.stop:
            _evaluate(round, run)
    run.change(progress=progress)
    if not any(step.get("open") for step in steps.values()):
        _end(round, run)


def _evaluate(round: Round, run: Run) -> None:
    progress, steps, chain = run.progress, run.progress["steps"], parse(run.spec)
    snapshot = dict.fromkeys(chain.steps, rules.Step())
    for name, step in steps.items():
        if step["state"] == rules.SCHEDULED and step["at"] <= round.now:
            step["state"] = rules.RUNNING
        snapshot[name] = rules.Step(step["state"], step["code"])
    decision = rules.evaluate(chain, snapshot)
    progress["end"], progress["stopping"] = decision.end, list(decision.stop)
    if decision.end is not None:
        progress["stopping"] += [name for name, step in steps.items() if step["state"] == rules.SCHEDULED]
    for name in progress["stopping"]:
        steps[name].update(rules.STOPPED_STEP._asdict())
        runs.ask_to_stop("cancelled", Run.id == steps[name]["run"])
    for name, start in decision.start.items():
        if name not in progress["held"]:
            _start(round, run, name, start.delay, f"rule {start.rule + 1}: {chain.rules[start.rule].when}")
            steps[name]["after"] = [
                other for other in sorted(chain.rules[start.rule].reads) if snapshot[other].code is not None
            ]


def _start(round: Round, run: Run, name: str, delay: int, cause: str) -> None:
    step, jobs = run.spec["steps"][name], run.spec["jobs"]
    gone = "job" in step and step["job"] not in jobs
    definition = {"command": ["false"]} if gone else spec.step_of(run.spec, step, jobs)
    variables = (run.variables or {}) | {
        "TSBRIDGE_JOB": run.owner,
        "TSBRIDGE_STEP": name,
        "TSBRIDGE_CHAIN_RUN": str(run.id),
        "TSBRIDGE_SCRATCH": run.progress["scratch"],
    }
    row = runs.pending(run.host, definition, round.now + delay, round.now) | {"due_at": run.due_at}
    if run.rank % 2 or any(other["code"] is not None for other in run.progress["steps"].values()):
        row["rank"] += 1  # it may have stopped a service, which must not stay down for a whole backlog
    round.queue(spec.get(definition, "queue"))
    child = Run.create(**row, parent=run.id, step=name, job=step.get("job", ""), variables=variables)
    state = rules.SCHEDULED if delay else rules.RUNNING
    run.progress["steps"][name] = {
        "state": state,
        "code": None,
        "run": child.id,
        "rule": cause,
        "open": True,
        "at": round.now + delay,
    }
    if gone:
        runs.finish(round, child, End("failed", 127, reason=f"the job {step['job']} has been removed"))


def _end(round: Round, run: Run) -> None:
    code, steps = run.progress["end"], run.progress["steps"]
    failed = [f"{name} ({step['code']})" for name, step in steps.items() if step["state"] == rules.FAILED]
    reason = f"failed steps: {', '.join(failed)}" if failed else None
    end = End("failed" if code else "succeeded", code, reason=reason)
    if run.stop:
        end = End(
            run.stop, 124 if run.stop == "timeout" else None, reason=runs.LATE if run.stop == "missed" else reason
        )
        if run.stop == "timeout":  # unlike a cancel, a timeout may be retried
            Run.update(stop=None).where(Run.id == run.id, Run.stop == "timeout").execute()
            run.stop = None
    elif code is None:
        end = End("stalled", reason="nothing is running and no rule ends the chain")
    if not run.parent:
        round.afterwards(_clear_scratch, run.progress["scratch"], end.state == "succeeded")
    runs.end_attempt(round, run, end, {})


def _clear_scratch(path: str, succeeded: bool) -> None:
    """What a failed run has left stays for `resume`."""
    if succeeded:
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.rmdir(path)
