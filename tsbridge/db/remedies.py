"""Chooses the command to suggest for a failure (`retry`, `resume` or `ack`), and plans a resume."""

from collections.abc import Sequence
from dataclasses import replace

from tsbridge.chains import resume
from tsbridge.chains.outline import outline_of
from tsbridge.chains.progress import CONDITION_STEP, ChainPlan, Seen
from tsbridge.db import failures, tuned
from tsbridge.db.models import Job, Run
from tsbridge.db.reads import steps_of
from tsbridge.db.steps import ending_of
from tsbridge.errors import InvalidInput
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.values import at
from tsbridge.states import Origin, State

RESUME = "resume"
RETRY = "retry"
ACK = "ack"


def verb_for(run: Run) -> str:
    """For a run that has failed, and is not a step."""
    definition = job_of(run).definition
    if run.origin == Origin.BY_HAND or not tuned.QUEUE.first(host=run.host, name=definition.queue):
        return ACK
    if not has_progress(run, definition):
        return RETRY
    try:
        resume_plan(latest_begun(run, failures.later_tries(run)), definition)
    except InvalidInput:
        return RETRY
    return RESUME


def job_of(run: Run) -> Job:
    """The job as it is defined now, since it may have been mended. If there is none, an unsaved one like the run."""
    job = tuned.JOB.first(name=run.job, host=run.host) if run.job else None
    return job or Job(host=run.host, name=run.job, definition=run.definition)


def has_progress(run: Run, definition: Definition) -> bool:
    """Whether it has begun steps or items, which a run with this definition could keep."""
    if run.plan is None or run.started_at is None:
        return False
    return bool(run.items and definition.for_each) or (run.definition.is_chain and definition.is_chain)


def latest_begun(run: Run, later_tries: Sequence[Run]) -> Run:
    """The run from which its work goes on. A later one may have undone what its steps did, so that one counts."""
    begun = [other for other in later_tries if other.started_at is not None]
    if not begun:
        return run
    if begun[0].state == State.SUCCEEDED or (begun[0].is_partial and not run.is_partial):
        refuse_as_overtaken(run, begun[0])
    return begun[0]


def refuse_as_overtaken(run: Run, later: Run) -> None:
    raise InvalidInput(
        f"run {later.id} of {run.job} has come after run {run.id}, so its steps' work may be undone; "
        "use `retry`, or --start STEP"
    )


def resume_plan(
    run: Run, definition: Definition, start: list[str] | None = None, marks: dict[str, int] | None = None
) -> ChainPlan:
    """For a run that has progress. `definition` is the one that the new run will have."""
    plan = ChainPlan()
    if run.plan and definition.is_chain:
        past = {step.step: _past_step(step) for step in steps_of(run) if step.step and step.step != CONDITION_STEP}
        with at(f"run {run.id}"):
            plan = resume.plan_resume(outline_of(definition), run.plan, past, start or [], marks or {})
    return replace(plan, resumes=run.id, scratch=run.plan.scratch if run.plan else None)


def _past_step(step: Run) -> resume.PastStep:
    assert step.cause
    ending = ending_of(step)
    return resume.PastStep(
        row=step.id,
        has_succeeded=ending.has_succeeded and step.seen_as != Seen.STOPPED,
        is_marked=step.cause.is_marked,
        after=step.cause.after,
    )
