"""Builds a new pending run from a definition, and updates waiting runs when their job changes."""

from collections.abc import Mapping

from tsbridge.chains.progress import ChainPlan
from tsbridge.db import statements
from tsbridge.db.models import Job, Run
from tsbridge.jobs import work
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler import lateness, transitions
from tsbridge.scheduler.transitions import Outcome
from tsbridge.scheduler.triggers import overlap
from tsbridge.states import Origin, Precedence, SkippedBy, State, Waits

PRECEDENCES = {Origin.SCHEDULE: Precedence.SCHEDULED, Origin.BACKFILL: Precedence.BACKFILL}


def new_run(
    host: str,
    definition: Definition,
    origin: Origin,
    due: float,
    now: float,
    start: float | None = None,
    **columns: object,
) -> Run:
    """A pending run, not yet stored. `start` is a later start time, by jitter or by a rule's AFTER."""
    start = due if start is None else start
    run = Run(host=host, origin=origin, due_at=due, state=State.PENDING, waits=Waits.SLOT, ready_at=max(start, now))
    run.definition = definition
    run.is_ad_hoc = origin == Origin.REQUEST
    run.queue = definition.queue
    run.priority = definition.priority
    run.needs_slot = _needs_slot(definition)
    run.precedence = PRECEDENCES.get(origin, Precedence.ORDINARY).value
    if start > now:
        run.waits = Waits.TIME
        run.not_before = start
    if origin in (Origin.STEP, Origin.BACKFILL) or "due_at" in columns:
        run.made_at = now
    if definition.deadline and origin != Origin.BACKFILL:
        run.expires_at = start + definition.deadline
    if definition.params:
        run.params = dict(definition.params)
    for name, value in columns.items():
        setattr(run, name, value)
    if run.job:
        run.work = work.of_backfill(run.due_at) if origin == Origin.BACKFILL else work.USUAL
    transitions.start_clock(run)
    return run


def _needs_slot(definition: Definition) -> bool:
    return not (definition.is_chain or definition.for_each or definition.skip)


def of_job(
    job: Job,
    origin: Origin,
    due: float,
    now: float,
    variables: Mapping[str, str] | None = None,
    params: Mapping[str, str] | None = None,
    plan: ChainPlan | None = None,
    start: float | None = None,
    another_waits: bool = False,
    **columns: object,
) -> Run:
    """A job's new run, not yet stored, which its overlap policy may skip."""
    run = new_run(job.host, job.definition, origin, due, now, start, job=job.name, plan=plan, **columns)
    run.variables = dict(variables) if variables else None
    run.params = {**job.definition.params, **(params or {})} or None
    if variables or params:
        run.work = work.with_values(variables or {}, params or {}, job.definition.params)
    return unless_it_overlaps(run, now, another_waits)


def unless_it_overlaps(run: Run, now: float, another_waits: bool = False) -> Run:
    if not overlap.may_be_skipped(run):
        return run
    earlier = overlap.unfinished(run.host, str(run.job), with_backfills=False)
    if another_waits:
        earlier.append(run)
    if reason := overlap.why_skipped(run, earlier):
        return transitions.never_ran(run, Outcome(State.SKIPPED, now, reason=reason, skipped_by=SkippedBy.OVERLAP))
    return run


def redefine(host: str, job: str, definition: Definition, now: float) -> None:
    """Have the job's runs that have not started take its new definition, and its new overlap policy."""
    transitions.unblock_job(host, job)
    earlier: list[Run] = []
    for run in overlap.unfinished(host, job, with_backfills=True):
        if run.state == State.PENDING and run.attempt == 1 and not run.is_part:
            _redefine(run, definition, now)
            if reason := overlap.why_skipped(run, earlier):
                transitions.skip_for_overlap(run, reason, now)
                continue
        earlier.append(run)


def _redefine(run: Run, definition: Definition, now: float) -> None:
    old = run.definition
    chosen = work.chosen_params(run.params or {}, old.params)
    expires_at = None
    if definition.deadline and run.origin != Origin.BACKFILL:
        expires_at = _start_of(run) + definition.deadline
    transitions.set_expiry(run, expires_at)
    could_start_at = _start_of_clock(run)
    if definition.window != old.window or definition.tz != old.tz:
        could_start_at = max(now, run.ready_at)
    statements.change(
        run,
        definition=definition,
        queue=definition.queue,
        priority=definition.priority,
        needs_slot=_needs_slot(definition),
        params={**definition.params, **chosen} or None,
        ready_at=run.ready_at if definition.queue == run.queue else max(run.ready_at, now),
    )
    transitions.set_late_at(run, lateness.while_waiting(run, could_start_at))


def _start_of_clock(run: Run) -> float:
    return run.ready_at if run.late_at is None else run.late_at - lateness.limit_of_wait(run)


def _start_of(run: Run) -> float:
    """The time from which a waiting run's deadline counts."""
    if run.expires_at and run.definition.deadline:
        return run.expires_at - run.definition.deadline
    if run.origin == Origin.SCHEDULE:
        return (run.waits == Waits.TIME and run.not_before) or run.due_at
    return run.ready_at
