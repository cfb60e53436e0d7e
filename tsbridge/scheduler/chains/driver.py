"""Starts, advances and ends chains. A chain holds no slot; its steps are ordinary runs, which do."""

import os
from dataclasses import replace

from tsbridge.chains.progress import CONDITION_STEP, ChainPlan, Inputs, Seen
from tsbridge.chains.result import ChainResult, result_of
from tsbridge.chains.state_machine import HastenStep, Move, SeeStep, SkipStep, StartStep
from tsbridge.db.models import Job, Run
from tsbridge.db.reads import chains_around
from tsbridge.db.statements import change, insert, insert_all
from tsbridge.db.steps import ending_of
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission import reservations
from tsbridge.scheduler.chains import cache, items, scratch
from tsbridge.scheduler.chains import rows as chain_rows
from tsbridge.scheduler.chains.cache import ChainProgress
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import Origin, Precedence, SkippedBy, State, Waits, result_in_words


def begin(cycle: Cycle, run: Run) -> None:
    """The turn has come of a run that has no command: a chain, or a step that is marked `skip`."""
    if run.definition.skip:
        outcome = Outcome(State.SKIPPED, cycle.now, 0, reason="the step is marked skip", skipped_by=SkippedBy.SKIP_KEY)
        transitions.finish(cycle, run, outcome)
        return
    plan = _fitted_plan(cycle, run)
    if run.definition.for_each:
        items.begin(cycle, run, plan)
        return
    kept = _kept_steps(plan)
    if len(kept) < len(plan.keeps):
        reason = f"the steps of run {plan.resumes}, which it resumes, are no longer in the history"
        transitions.finish(cycle, run, Outcome(State.FAILED, cycle.now, reason=reason))
        return

    transitions.start_chain(run, definition=_definition_to_keep(run, plan), plan=plan, end_code=None)
    rows = [chain_rows.kept_row(run, step) for name, step in kept.items() if name not in plan.marks]
    rows += [chain_rows.marked_row(run, name, code, cycle.now, kept.get(name)) for name, code in plan.marks.items()]
    if run.definition.only_if or run.file_stamp:
        rows.append(chain_rows.condition_row(run, cycle.now))
        cycle.queue(run.queue)
    insert_all(rows)
    _carry_on(cycle, cache.read(cycle, run))


def steps_ended(cycle: Cycle, chain_id: int, ended: list[Run]) -> None:
    if ended[0].definition.part_of_list:
        items.carry_on(cycle, cache.whole_row(chain_id))
        return
    progress = cache.progress_of(cycle, chain_id)
    if progress is None:
        return
    for step in sorted(ended, key=cache.in_order_of_ending):
        progress.step_ended(step)
    _carry_on(cycle, progress)


def cut_off(cycle: Cycle, run: Run) -> None:
    """A running chain has been asked to stop, or has reached its deadline or its timeout."""
    if run.definition.for_each:
        items.carry_on(cycle, run)
        return
    if run.stop is None:
        _reach_limit(cycle, run)
    elif run.expires_at is not None:
        transitions.set_expiry(run, None)  # its clean-ups may outlast its timeout
    progress = cache.progress_of(cycle, run.id)
    if progress is None or progress.chain.stop is None:
        return
    is_news = progress.chain.skips_clean_up != progress.has_stopped_clean_ups
    if is_news or not progress.has_stopped_steps:
        _carry_on(cycle, progress)


def inputs_of(cycle: Cycle, run: Run) -> Inputs:
    """What the chains around a step give it. Storing that with each step would take the square of their number."""
    if run.parent and run.definition.part_of_list:
        return _inputs_of_items(cycle, run.parent)
    progress = cache.progress_of(cycle, run.parent) if run.parent else None
    if progress is None or run.step is None:
        return Inputs({}, set())
    outer = inputs_of(cycle, progress.chain)
    own = progress.course.inputs_of(run.step) if run.step != CONDITION_STEP else {}
    return Inputs(outer.values | own, outer.secrets | progress.course.secrets)


def _inputs_of_items(cycle: Cycle, parent: int) -> Inputs:
    """They are the same for all, and include the secrets that the list holds."""
    if parent not in cycle.inputs:
        whole = cache.whole_row(parent)
        outer = inputs_of(cycle, whole)
        cycle.inputs[parent] = Inputs(outer.values, outer.secrets | {*(whole.secrets or ())})
    return cycle.inputs[parent]


def forget_cache() -> None:
    """After a rollback, what this process remembers may never have been stored."""
    cache.forget_all()


def _fitted_plan(cycle: Cycle, run: Run) -> ChainPlan:
    """The job may have lost steps since the run was asked for."""
    plan = run.plan or ChainPlan()
    steps = run.definition.steps
    if run.is_part:
        folder = (run.variables or {})["TSBRIDGE_SCRATCH"]
    elif plan.resumes and plan.scratch:
        folder = plan.scratch
    else:
        folder = f"{cycle.home.path}/scratch/{run.id}-{os.urandom(3).hex()}"
    return replace(
        plan,
        start=[name for name in plan.start if name in steps],
        marks={name: code for name, code in plan.marks.items() if name in steps},
        keeps={name: row for name, row in plan.keeps.items() if name in steps},
        passes_over=[name for name in plan.passes_over if name in steps],
        scratch=folder,
    )


def _kept_steps(plan: ChainPlan) -> dict[str, Run]:
    if not plan.keeps:
        return {}
    steps = Run.select().where(Run.id << list(plan.keeps.values())).order_by(Run.id)
    return {str(step.step): step for step in steps}


def _definition_to_keep(run: Run, plan: ChainPlan) -> Definition:
    """A run keeps the definitions that it began with, also those of the jobs that are its steps."""
    changes: dict[str, object] = {}
    if "jobs" not in run.definition.written:
        changes["jobs"] = _nested_jobs(run.host, run.definition)
    if plan.is_given:
        # A retry would start afresh, with the very steps that the operator passed over.
        changes["retries"] = 0
    return run.definition.with_keys(**changes) if changes else run.definition


def _nested_jobs(host: str, chain: Definition) -> dict[str, object]:
    found: dict[str, object] = {}
    todo = [chain]
    while todo:
        for step in todo.pop().steps.values():
            if step.job is None or step.job in found:
                continue
            job = Job.get_or_none(Job.name == step.job, Job.host == host)
            if job:
                found[job.name] = job.definition.written
                todo.append(job.definition)
    return found


def _reach_limit(cycle: Cycle, run: Run) -> None:
    """Until its first command starts that is its deadline, and from then on its timeout."""
    times_out_at = run.started_at + run.definition.timeout if run.started_at and run.definition.timeout else None
    if run.started_at and (times_out_at is None or cycle.now < times_out_at):
        transitions.set_expiry(run, times_out_at)
        return
    transitions.set_expiry(run, None)
    transitions.ask_to_stop(State.TIMEOUT if run.started_at else State.MISSED, Run.id == run.id, Run.stop.is_null())


def _carry_on(cycle: Cycle, progress: ChainProgress) -> None:
    course = progress.course
    condition = progress.condition
    if progress.chain.stop:
        _stop_steps(progress)
        transitions.unblock(Run.origin == Origin.STEP, Run.waits == Waits.CUT_OFF, Run.host == cycle.host.name)
    if condition and condition.ended_at is None:
        progress.save()
        return
    if condition and condition.state != State.SUCCEEDED:
        course.close(progress.chain.skips_clean_up)

    if progress.is_under_way and not progress.has_promoted:
        promote([progress.rows[name] for name in course.unended()])
        progress.has_promoted = True
    moves = course.advance(cycle.now)
    while moves:
        for move in moves:
            _make_move(cycle, progress, move)
        _stop_clocks(cycle, progress.chain, moves)
        # A step whose job has been removed ends as it is made, and there is no later cycle for that.
        moves = course.advance(cycle.now)
    progress.save()
    # A chain that is over keeps no slot either, whatever has become of its clean-ups.
    done = [name for name in course.outline.undoes if name in course.endings or not course.open]
    reservations.release_slots(progress.chain.id, done)
    if done:
        cycle.renew_view()
    if not course.open:
        _end(cycle, progress)


def _stop_steps(progress: ChainProgress) -> None:
    """Clean-ups go on, unless the user has waived them."""
    course = progress.course
    skips_clean_up = progress.chain.skips_clean_up
    course.close(skips_clean_up)
    if progress.has_stopped_steps and progress.has_stopped_clean_ups == skips_clean_up:
        return
    rows = [progress.rows[name] for name in course.unended() if skips_clean_up or name not in course.outline.undoes]
    if progress.condition:
        rows.append(progress.condition.id)
    if skips_clean_up:
        Run.update(skips_clean_up=True).where(Run.id << rows).execute()
    transitions.ask_to_stop(State.CANCELLED, Run.id << rows)
    progress.has_stopped_steps = True
    progress.has_stopped_clean_ups = skips_clean_up


def promote(rows: list[int]) -> None:
    """A chain that has begun its work may have stopped a service, so no backlog or pause may hold up its steps."""
    while rows:
        Run.update(precedence=Precedence.UNDER_WAY.value).where(Run.id << rows).execute()
        transitions.unblock(Run.id << rows, Run.waits << (Waits.PAUSE, Waits.WINDOW, Waits.OVERLAP))
        items.let_finish(rows)
        inner = Run.select(Run.id, Run.ended_at).where(Run.parent << rows, Run.position.is_null())
        rows = [step.id for step in inner if step.ended_at is None]


def _make_move(cycle: Cycle, progress: ChainProgress, move: Move) -> None:
    match move:
        case StartStep():
            clean_ups = progress.course.clean_ups_of.get(move.name, [])
            row = insert(chain_rows.started_row(progress.chain, move, cycle.now, progress.is_under_way, clean_ups))
            progress.rows[move.name] = row.id
            if row.ended_at is None:
                cycle.queue(row.queue)  # this makes it anew, if it has been removed since the chain began
            else:
                progress.step_ended(row)
        case SkipStep():
            progress.rows[move.name] = insert(chain_rows.skipped_row(progress.chain, move, cycle.now)).id
        case SeeStep():
            change(Run(id=progress.rows[move.name]), seen_as=move.seen)
            if move.seen == Seen.STOPPING:
                transitions.ask_to_stop(State.CANCELLED, Run.id == progress.rows[move.name])
        case HastenStep():
            transitions.end_first_delay(progress.rows[move.name], cycle.now)


def _stop_clocks(cycle: Cycle, chain: Run, moves: list[Move]) -> None:
    """A delay in its rules must not make the chain overdue, nor the chains around it."""
    until = [move.cause.delayed_until for move in moves if isinstance(move, StartStep) and move.cause.delayed_until]
    if until:
        transitions.stop_clocks(chains_around(chain), max(until) - cycle.now)


def _end(cycle: Cycle, progress: ChainProgress) -> None:
    chain = cache.whole_row(progress.chain.id)
    cache.forget(cycle, chain.id)
    result = _result(chain, progress)
    skipped_by = progress.condition.skipped_by if progress.condition and result.state == State.SKIPPED else None
    outcome = Outcome(result.state, cycle.now, result.exit_code, reason=result.reason, skipped_by=skipped_by)
    outcome = transitions.unless_it_has_failed(chain, outcome)
    _keep_outputs(chain, progress, outcome)
    if result.clean_up_failed:
        # A retry would hide the failure, and begin on top of what was left.
        change(chain, clean_up_failed=True)
        transitions.forbid_retry(chain)
    elif chain.stop == State.TIMEOUT:
        transitions.allow_retry(chain)
    scratch.clear_after(cycle, chain, outcome.state)
    transitions.end_attempt(cycle, chain, outcome)
    if chain.ended_at is None:  # its retry may have no delay, and this cycle has ended the delays already
        cycle.has_more = True


def _keep_outputs(chain: Run, progress: ChainProgress, outcome: Outcome) -> None:
    """A nested chain hands on what its steps wrote; after a failure all of it, for its clean-up."""
    course = progress.course
    outputs = course.outputs()
    if outcome.state != State.SUCCEEDED:
        for ending in course.endings.values():
            outputs |= ending.outputs
    transitions.take_outputs(chain, outcome, outputs, course.secrets)


def _result(chain: Run, progress: ChainProgress) -> ChainResult:
    why = transitions.LATE if chain.stop == State.MISSED else chain.reason
    result = result_of(progress.course, chain.stop, why if chain.stop else None, progress.nested_failures)
    condition = progress.condition
    if chain.stop or result.clean_up_failed or condition is None or condition.state == State.SUCCEEDED:
        return result
    if condition.state == State.SKIPPED:
        return ChainResult(State.SKIPPED, condition.exit_code, condition.reason)
    words = result_in_words(condition.state, condition.exit_code, condition.signal, condition.reason)
    return ChainResult(State.FAILED, ending_of(condition).step.code, f"its only_if {words}")
