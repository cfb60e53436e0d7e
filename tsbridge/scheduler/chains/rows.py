"""Builds the database rows of a chain's steps: started, skipped, marked, or kept by a resume."""

from tsbridge.chains.progress import CONDITION_STEP, OPERATOR, Seen, StepCause
from tsbridge.chains.state_machine import SkipStep, StartStep
from tsbridge.db.models import Run
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler.transitions import Outcome, never_ran, start_clock
from tsbridge.scheduler.triggers.new_runs import new_run
from tsbridge.states import Origin, Precedence, SkippedBy, State

DOES_NOTHING = ["/bin/sh", "-c", ":"]
NOT_FOUND = 127


def condition_row(chain: Run, now: float) -> Run:
    """A chain has no command, so its `only_if` and the look at its file are put in front of one that does nothing."""
    written = {"command": DOES_NOTHING, "only_if": chain.definition.only_if}
    definition = chain.definition.with_keys(steps={CONDITION_STEP: written}).of_step(CONDITION_STEP)
    row = _row(chain, CONDITION_STEP, definition, StepCause("the chain's only_if"), now)
    row.file_stamp = chain.file_stamp
    return row


def started_row(chain: Run, move: StartStep, now: float, is_under_way: bool, clean_ups: list[str]) -> Run:
    """It has ended already if the job that it names is gone."""
    definition = _definition(chain, move.name)
    if clean_ups:
        definition = definition.with_keys(clean_up_queues={name: _definition(chain, name).queue for name in clean_ups})
    row = _row(chain, move.name, definition, move.cause, now)
    if is_under_way or row.definition.cleans_up:
        row.precedence = Precedence.UNDER_WAY.value
        start_clock(row)  # now without its window
    if row.job is not None and row.job not in chain.definition.jobs:
        return never_ran(row, Outcome(State.FAILED, now, NOT_FOUND, reason=f"the job {row.job} has been removed"))
    return row


def skipped_row(chain: Run, move: SkipStep, now: float) -> Run:
    skipped_by = SkippedBy.DEPENDENCY if move.is_blocked else None
    outcome = Outcome(State.SKIPPED, now, reason=move.reason, skipped_by=skipped_by)
    return _ended_row(chain, move.name, move.cause, outcome)


def marked_row(chain: Run, name: str, code: int, now: float, earlier: Run | None) -> Run:
    """If it had succeeded in the run that this one resumes, it keeps the outputs of that `earlier` row."""
    outcome = Outcome(State.FAILED if code else State.SUCCEEDED, now, code)
    row = _ended_row(chain, name, StepCause(OPERATOR, is_marked=True), outcome)
    if earlier:
        row.outputs = earlier.outputs
        row.secrets = earlier.secrets
    return row


def kept_row(chain: Run, earlier: Run) -> Run:
    """A copy of a step of the run that this one resumes."""
    assert earlier.step and earlier.cause and earlier.ended_at is not None
    cause = earlier.cause
    if cause.kept_from is None:
        cause = StepCause(f"kept from run {earlier.parent}", cause.after, kept_from=earlier.id)
    outcome = Outcome(
        earlier.state, earlier.ended_at, earlier.exit_code, reason=earlier.reason, skipped_by=earlier.skipped_by
    )
    row = _ended_row(chain, earlier.step, cause, outcome)
    row.started_at = earlier.started_at
    row.ts_id = earlier.ts_id
    row.outputs = earlier.outputs
    row.secrets = earlier.secrets
    return row


def _ended_row(chain: Run, name: str, cause: StepCause, outcome: Outcome) -> Run:
    row = never_ran(_row(chain, name, _definition(chain, name), cause, outcome.ended_at), outcome)
    row.job = None  # it is no run of the job that the step names
    row.variables = None
    if cause.is_preset:
        row.seen_as = Seen.ENDED
    return row


def _definition(chain: Run, name: str) -> Definition:
    step = chain.definition.steps[name]
    if step.job and step.job not in chain.definition.jobs:
        return step
    return chain.definition.of_step(name)


def _row(chain: Run, name: str, definition: Definition, cause: StepCause, now: float) -> Run:
    assert chain.plan and chain.plan.scratch
    variables = {
        **(chain.variables or {}),
        "TSBRIDGE_JOB": chain.owner or "",
        "TSBRIDGE_STEP": name,
        "TSBRIDGE_CHAIN_RUN": str(chain.id),
        "TSBRIDGE_SCRATCH": chain.plan.scratch,
    }
    if chain.is_unconditional and definition.window:
        definition = definition.with_keys(window=None)
    row = new_run(chain.host, definition, Origin.STEP, now, now, start=cause.delayed_until)
    row.due_at = chain.due_at
    row.is_ad_hoc = chain.is_ad_hoc
    row.precedence = chain.precedence
    row.job = definition.job
    row.parent = chain.id
    row.parent_attempt = chain.attempt
    row.step = name
    row.chain_job = chain.owner
    row.cause = cause
    row.may_be_first = chain.started_at is None
    row.variables = variables
    row.params = _params(chain, name, definition) or None
    return row


def _params(chain: Run, name: str, definition: Definition) -> dict[str, str]:
    """A step that is a job has that job's parameters too. The chain's values and the step's `env` set them."""
    params = {**definition.params, **(chain.params or {})}
    step = chain.definition.steps.get(name)
    if step:
        params |= {key: value for key, value in step.env.items() if key in params}
    return params
