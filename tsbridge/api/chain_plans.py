"""Turns an operator's `--start`, `--mark` and `resume` into the plan of a new run. It writes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tsbridge.chains import resume
from tsbridge.chains.check import refuse_stalling
from tsbridge.chains.outline import outline_of
from tsbridge.chains.progress import CONDITION_STEP, ChainPlan, Seen
from tsbridge.db.models import Job, Run
from tsbridge.db.reads import steps_of
from tsbridge.errors import InvalidInput
from tsbridge.jobs.values import at, require
from tsbridge.scheduler.chains.rows import ending_of
from tsbridge.states import Origin, State


def start_plan(job: Job, start: Sequence[str], marks: Mapping[str, int]) -> ChainPlan:
    first, marked = _checked(job, start, marks)
    with at(job.name):
        plan = resume.plan_start(outline_of(job.definition), first, marked)
    refuse_stalling(job.definition, plan)
    return plan


def resume_plan(run: Run, job: Job, start: Sequence[str], marks: Mapping[str, int]) -> ChainPlan:
    """`run` has ended, and `job` has the definition that the new run will have."""
    if run.items and run.plan and job.definition.for_each and not start and not marks:
        require(run.state != State.SUCCEEDED, f"run {run.id} succeeded; `tsbridge retry {run.id}` runs it again")
        _refuse_if_overtaken(run)
        return ChainPlan(resumes=run.id, scratch=run.plan.scratch)
    has_begun = run.started_at is not None and run.definition.is_chain
    if not (has_begun and run.plan and job.definition.is_chain):
        raise InvalidInput(f"run {run.id} is not a chain that has started; use `tsbridge retry {run.id}`")
    first, marked = _checked(job, start, marks)
    if run.state == State.SUCCEEDED and not first:
        raise InvalidInput(f"run {run.id} succeeded; name a step with --start to run it again")
    if not first:
        _refuse_if_overtaken(run)
    past = {step.step: _past_step(step) for step in steps_of(run) if step.step and step.step != CONDITION_STEP}
    with at(f"run {run.id}"):
        plan = resume.plan_resume(outline_of(job.definition), run.plan, past, first, marked)
    plan = replace(plan, resumes=run.id, scratch=run.plan.scratch)
    refuse_stalling(job.definition, plan)
    return plan


def _checked(job: Job, start: Sequence[str], marks: Mapping[str, int]) -> tuple[list[str], dict[str, int]]:
    """The same, with the steps' names as the chain spells them."""
    if not job.definition.is_chain:
        raise InvalidInput(f"the job {job.name} is not a chain, so it has no steps to start or mark")
    if isinstance(start, str) or not all(type(code) is int and 0 <= code <= 255 for code in marks.values()):
        raise InvalidInput("`start` takes a list of steps, and a step's exit code must be from 0 to 255")
    marked = {job.definition.step_name(name): code for name, code in marks.items()}
    first = list(dict.fromkeys(job.definition.step_name(name) for name in start))
    for name in first:
        if name in marked:
            raise InvalidInput(f"the step {name} cannot be both started and marked")
    return first, marked


def _refuse_if_overtaken(run: Run) -> None:
    columns = (Run.id, Run.origin, Run.due_at, Run.variables, Run.params, Run.state, Run.started_at, Run.ended_at)
    later = Run.select(*columns).where(Run.job == run.job, Run.id > run.id, Run.host == run.host)
    for other in later.order_by(Run.id.desc()).iterator():
        never_ran = other.state == State.SKIPPED or (other.started_at is None and other.ended_at is not None)
        if _does_the_same_work(other, run) and not never_ran:
            raise InvalidInput(
                f"run {other.id} of {run.job} has come after run {run.id}, so its steps' work may be undone; "
                "use `retry`, or --start STEP"
            )


def _does_the_same_work(one: Run, other: Run) -> bool:
    """A back-fill does the work of its own due time only."""
    if Origin.BACKFILL in (one.origin, other.origin) and one.due_at != other.due_at:
        return False
    return one.variables == other.variables and one.params == other.params


def _past_step(step: Run) -> resume.PastStep:
    assert step.cause
    ending = ending_of(step)
    return resume.PastStep(
        row=step.id,
        has_succeeded=ending.has_succeeded and step.seen_as != Seen.STOPPED,
        is_marked=step.cause.is_marked,
        after=step.cause.after,
    )
