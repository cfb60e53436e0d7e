"""Carries out a run with `for_each`. Like a chain it takes no slot, and its items are a batch.

Its first child prints the list into a file. Items get their rows only a few at a time, so `parallel`, a cancel and the
memory need no more than that.
"""

import os
from dataclasses import replace
from hashlib import sha256
from itertools import islice

from peewee import chunked

from tsbridge import sizes
from tsbridge.chains.progress import LISTS, ChainPlan, ItemList, StepCause
from tsbridge.db import tuned
from tsbridge.db.models import Batch, Run
from tsbridge.db.reads import run_with_id, steps_of
from tsbridge.db.statements import change, insert, insert_all
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler import transitions
from tsbridge.scheduler.chains import scratch
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.transitions import Outcome
from tsbridge.scheduler.triggers.new_runs import new_run
from tsbridge.states import ITEM_VARIABLE, ITEMS_MARK, NOT_DONE, Origin, Precedence, State, exit_status
from tsbridge.text import clip, printable

NAMED = 3  # of the items that failed


def begin(cycle: Cycle, run: Run, plan: ChainPlan) -> None:
    deadline = run.expires_at
    name = f"{run.title[:40]}{ITEMS_MARK}{run.id}"
    earlier = _resumed(run)
    if earlier and earlier.items:
        kept = earlier.items
        if not all(map(run_with_id, kept.resumes)):
            reason = "the items of a run that it resumes are no longer in the history; use `retry`"
            transitions.finish(cycle, run, Outcome(State.FAILED, cycle.now, reason=reason))
            return
        items = ItemList(kept.path, name, kept.size, resumes=[*kept.resumes, earlier.id])
        transitions.start_chain(run, plan=plan, items=items, secrets=earlier.secrets, expires_at=None)
        _open_batch(cycle, run, items)
        carry_on(cycle, run)
        return
    items = ItemList(f"{plan.scratch}{LISTS}/{run.id}", name)
    transitions.start_chain(run, plan=plan, items=items, expires_at=None)
    child = _child(cycle, run, run.definition.of_list())
    child.precedence = run.precedence
    child.expires_at = deadline
    child.file_stamp = run.file_stamp
    child.items = items
    insert(child)


def _resumed(run: Run) -> Run | None:
    """The earlier run whose list it keeps, if a resume repeats neither it from its start nor a step before it."""
    whole = run_with_id(run.parent) if run.is_part else run
    while whole and whole.plan and whole.plan.resumes and (before := run_with_id(whole.plan.resumes)):
        earlier = _step_of(before, run) if run.is_part else before
        if run.is_part and _has_new_input(whole, run):
            return None
        if earlier and earlier.items and earlier.items.size is not None:
            return earlier
        whole = before
    return None


def _step_of(chain: Run, like: Run) -> Run | None:
    return next((step for step in steps_of(chain) if step.step == like.step), None)


def _has_new_input(chain: Run, step: Run) -> bool:
    assert chain.plan and step.cause
    earlier = {*step.cause.after, *map(chain.definition.step_name, step.definition.after)}
    return step.step in chain.plan.start or bool(earlier - chain.plan.keeps.keys() - chain.plan.marks.keys())


def _child(cycle: Cycle, run: Run, definition: Definition) -> Run:
    assert run.plan and run.plan.scratch
    cycle.queue(definition.queue)
    child = new_run(run.host, definition, Origin.STEP, cycle.now, cycle.now)
    child.due_at = run.due_at
    child.is_ad_hoc = run.is_ad_hoc
    child.parent = run.id
    child.parent_attempt = run.attempt
    child.step = f"{(run.step or '')[:57]}({definition.part_of_list})"
    child.chain_job = run.owner
    child.cause = StepCause("for_each")
    child.may_be_first = run.started_at is None
    child.params = run.params
    child.variables = {**(run.variables or {}), "TSBRIDGE_SCRATCH": run.plan.scratch}
    child.is_forced = run.precedence == Precedence.UNDER_WAY
    if run.is_forced:
        child.definition = definition.with_keys(window=None)
    return child


def let_finish(rows: list[int]) -> None:
    """The chain of these steps is under way, so no pause or window holds up the items that they have."""
    for step in Run.select(Run.host, Run.items).where(Run.id << rows, Run.items.is_null(False)):
        transitions.force(Run.id << _open_items(step))


def _open_items(run: Run) -> list[int]:
    assert run.items
    return [number for (number,) in tuned.OPEN_ITEMS.tuples(host=run.host, batch=run.items.batch)]


def carry_on(cycle: Cycle, run: Run) -> None:
    """A child has ended, or the run has been asked to stop."""
    if run.state != State.RUNNING or run.items is None:
        return
    if run.items.size is None and not _take_list(cycle, run):
        return
    unended = _open_items(run)
    if run.stop:
        _stop(run, unended)
    else:
        try:
            has_made_any = _make_items(cycle, run, run.items, _most_open(cycle, run) - len(unended))
        except OSError as error:
            transitions.stop_for(run, State.FAILED, f"its list cannot be read any more: {error.strerror}; use `retry`")
            cycle.has_more = True
            return
        if has_made_any:
            return
    if not unended:
        _end(cycle, run, _outcome(cycle, run, run.items))


def _take_list(cycle: Cycle, run: Run) -> bool:
    """Say whether the list is there."""
    (child,) = steps_of(run)
    if child.ended_at is None:
        if run.stop:
            _stop(run, [child.id])
        return False
    if child.state == State.SUCCEEDED and child.items:
        change(run, items=child.items, secrets=child.secrets)
        _open_batch(cycle, run, child.items)
        return True
    if run.stop:
        outcome = Outcome(run.stop, cycle.now, reason=run.reason)
    elif child.state in (State.MISSED, State.SKIPPED):
        outcome = Outcome(child.state, cycle.now, reason=child.reason, skipped_by=child.skipped_by)
    else:
        reason = f"its for_each command ended as {child.state}" + (f": {child.reason}" if child.reason else "")
        outcome = Outcome(State.FAILED, cycle.now, exit_status(child.state, child.exit_code), reason=reason)
    _end(cycle, run, outcome)
    return False


def _open_batch(cycle: Cycle, run: Run, items: ItemList) -> None:
    insert(Batch(host=run.host, name=items.batch, size=items.size, unmade=items.size, touched_at=cycle.now))


def _stop(run: Run, children: list[int]) -> None:
    for part in chunked(children, sizes.IDS_AT_ONCE):
        if run.skips_clean_up:
            Run.update(skips_clean_up=True).where(Run.id << part).execute()
        transitions.ask_to_stop(State.CANCELLED, Run.id << part)


def _most_open(cycle: Cycle, run: Run) -> int:
    queue = cycle.queue(run.queue).definition
    are_quick = run.definition.command and not queue.rate
    ahead = min(sizes.ITEMS_FOR_A_SLOT * queue.slots, sizes.ITEMS_AHEAD) if are_quick else 0
    return min(max(ahead, 2 * queue.slots), run.definition.parallel or sizes.ITEMS_AHEAD + 2 * queue.slots)


def _make_items(cycle: Cycle, run: Run, items: ItemList, room: int) -> bool:
    """Say whether it made any."""
    if room <= 0 or items.made == items.size:
        return False
    like = _child(cycle, run, run.definition.of_item())
    like.batch = items.batch
    like.secrets = run.secrets
    if run.definition.cleans_up or run.origin == Origin.BACKFILL:
        like.precedence = run.precedence
    made, offset = items.made, items.offset
    rows: list[Run] = []
    with open(items.path, "rb") as file:
        file.seek(offset)
        while not rows and made < (items.size or 0):
            lines = list(islice(file, room))
            if not lines:
                raise OSError(0, "it has been cut short")
            done = _done_before(items, made + 1, made + len(lines))
            rows = [_item(like, line, place) for place, line in enumerate(lines, made + 1) if place not in done]
            made += len(lines)
            offset += sum(map(len, lines))
    insert_all(rows)
    change(run, items=replace(items, made=made, offset=offset))
    Batch.update(unmade=(items.size or 0) - made).where(Batch.name == items.batch, Batch.host == run.host).execute()
    return bool(rows)


def _done_before(items: ItemList, first: int, last: int) -> set[int]:
    """The positions that a resume does not repeat."""
    if not items.resumes:
        return set()
    earlier = Run.select(Run.position, Run.state).where(Run.parent << items.resumes, Run.position.between(first, last))
    return {each.position for each in earlier if each.position and each.state not in NOT_DONE}


def _item(like: Run, line: bytes, position: int) -> Run:
    text = line.removesuffix(b"\n")
    variables = {**(like.variables or {}), ITEM_VARIABLE: os.fsdecode(text), "TSBRIDGE_POSITION": str(position)}
    return like.copy(position=position, variables=variables, key_hash=sha256(b"item " + text).hexdigest())


def _outcome(cycle: Cycle, run: Run, items: ItemList) -> Outcome:
    of_batch = Run.select().where(Run.batch == items.batch, Run.state << NOT_DONE, Run.host == run.host)
    if of_batch.where(Run.clean_up_failed).exists():
        change(run, clean_up_failed=True)
    if run.stop:
        return Outcome(run.stop, cycle.now, reason=run.reason)
    first = list(of_batch.order_by(Run.position).limit(NAMED))
    if not first:
        return Outcome(State.SUCCEEDED, cycle.now, 0)
    count = of_batch.count()
    names = ", ".join(f"{clip(printable(each.item or ''), 40)} (run {each.id})" for each in first)
    more = f" and {count - NAMED:,} more" if count > NAMED else ""
    reason = f"{count:,} of {items.size:,} items failed: {names}{more}"
    return Outcome(State.FAILED, cycle.now, exit_status(first[0].state, first[0].exit_code), reason=reason)


def _end(cycle: Cycle, run: Run, outcome: Outcome) -> None:
    scratch.clear_after(cycle, run, outcome.state)
    transitions.end_attempt(cycle, run, outcome)
