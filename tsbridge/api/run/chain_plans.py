"""Turns an operator's `--start`, `--mark` and `resume` into the plan of a new run. It writes nothing."""

from collections.abc import Mapping, Sequence

from tsbridge.chains import resume
from tsbridge.chains.check import refuse_stalling
from tsbridge.chains.outline import outline_of
from tsbridge.chains.progress import ChainPlan
from tsbridge.db import remedies
from tsbridge.db.models import Job, Run
from tsbridge.errors import InvalidInput
from tsbridge.jobs.values import at


def start_plan(job: Job, start: Sequence[str], marks: Mapping[str, int]) -> ChainPlan:
    first, marked = _checked(job, start, marks)
    with at(job.name):
        plan = resume.plan_start(outline_of(job.definition), first, marked)
    refuse_stalling(job.definition, plan)
    return plan


def resume_plan(run: Run, job: Job, start: Sequence[str], marks: Mapping[str, int]) -> ChainPlan:
    """`run` has ended and has progress, and `job` has the definition that the new run will have."""
    first, marked = _checked(job, start, marks) if start or marks else ([], {})
    plan = remedies.resume_plan(run, job.definition, first, marked)
    if job.definition.is_chain:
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
