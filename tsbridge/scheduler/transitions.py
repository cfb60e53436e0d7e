"""Every change of a run's state: waiting, starting, retrying and ending. No other module writes those."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from peewee import SQL, Case, Expression, chunked

from tsbridge import sizes
from tsbridge.db import statements, tuned
from tsbridge.db.models import Attempt, Run, Start
from tsbridge.db.reads import chains_around
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler import earlier_tries, lateness
from tsbridge.scheduler.admission import order, reservations
from tsbridge.scheduler.admission.blockers import Blocker, window_opens_at
from tsbridge.scheduler.admission.wait_lists import WaitList, due_times_of, for_end, news_of
from tsbridge.states import ACTIVE, DELAYS, RETRIED, Origin, Precedence, SkippedBy, State, Waits, exit_status

if TYPE_CHECKING:  # a submit has no use for the alerts and spoolers that this would load
    from tsbridge.scheduler.context import Cycle

NEVER_STARTED = {State.SKIPPED, State.MISSED, State.CANCELLED, State.FAILED, State.STALLED}
ENDINGS = {*NEVER_STARTED, State.SUCCEEDED, State.TIMEOUT, State.LOST}
ALLOWED = {
    State.PENDING: {State.QUEUED, State.RUNNING, *NEVER_STARTED},  # only a chain runs without being queued
    State.QUEUED: {State.PENDING, State.RUNNING, *ENDINGS},  # a short command is never seen running
    State.RUNNING: {State.PENDING, *ENDINGS},  # it waits again for a retry
}
CLEARED_AT_END = (
    "waits",
    "wait_thing",
    "wait_group",
    "token",
    "open_key",
    "stop",
    "not_before",
    "expires_at",
    "late_at",
)
WRITTEN_AT_END = ("state", "ts_id", "started_at", "ended_at", "exit_code", "signal", "reason", "skipped_by")
WITHOUT_A_TIME = [kind for kind in Waits if kind not in (Waits.LIST, Waits.TIME, Waits.RETRY)]
LATE = "it had not started by its deadline"
LONGEST_RETRY_DELAY = 3600
AWAITED = {
    Waits.PAUSE: "the end of a pause",
    Waits.RESTORE: "the go-ahead after a restore",
    Waits.OVERLAP: "its job's turn",
    Waits.AFTER: "the work that it comes after",
    Waits.WINDOW: "its window",
    Waits.LOCK: "the lock {}",
    Waits.CUT_OFF: "its chain to stop other steps",
}


@dataclass(frozen=True)
class Outcome:
    state: State
    ended_at: float
    exit_code: int | None = None
    signal: int | None = None
    reason: str | None = None
    skipped_by: SkippedBy | None = None


def _move(run: Run, state: State) -> None:
    if state not in ALLOWED.get(run.state, ()):
        raise ValueError(f"run {run.id} cannot go from {run.state} to {state}")
    run.state = state


def _move_all(before: State, after: State, columns: Mapping[str, object], *which: Expression) -> int:
    if after not in ALLOWED[before]:
        raise ValueError(f"no run can go from {before} to {after}")
    return int(Run.update(state=after, **columns).where(Run.state == before, *which).execute())


# Before it is stored


def never_ran(run: Run, outcome: Outcome) -> Run:
    """Make a run that is not yet stored one that has ended. A step that an operator has marked may end in any way."""
    run.state = outcome.state
    _take_outcome(run, outcome)
    return run


def add_due_times(run: Run, count: int, now: float) -> None:
    """A row of skipped due times now stands for more of them."""
    statements.change(run, times=run.times + count, ended_at=now)


def put_off(run: Run, until: float) -> None:
    """For a run that is not yet stored. Its deadline moves with it."""
    if run.expires_at is not None:
        run.expires_at += until - run.ready_at
    run.waits = Waits.TIME
    run.not_before = run.ready_at = until
    start_clock(run)


def start_clock(run: Run) -> None:
    """For a run that is not yet stored. Neither its jitter nor downtime counts against it."""
    run.late_at = lateness.while_waiting(run, run.ready_at)


def hold_for_list(run: Run) -> None:
    """For a run that is not yet stored."""
    run.waits = Waits.LIST


def release_list(*which: Expression) -> int:
    waits = Case(None, [(Run.not_before.is_null(), Waits.SLOT.value)], Waits.TIME.value)
    return int(Run.update(waits=waits).where(Run.waits == Waits.LIST, *which).execute())


# Waiting


def block(run: Run, blocker: Blocker) -> None:
    """No cycle looks at it again until it is unblocked."""
    thing, group = blocker.wait_list or (None, None)
    not_before = blocker.until if blocker.kind in DELAYS else None
    is_noted = run.attempt == 1 and blocker.kind in AWAITED
    noted = _waited(AWAITED[blocker.kind].format(blocker.lock), blocker.behind) if is_noted else {}
    place = {Waits.LOCK: run.ready_at, Waits.AFTER: run.due_at}.get(blocker.kind, 0)
    statements.change(
        run, waits=blocker.kind, wait_thing=thing, wait_group=group, wait_place=place, not_before=not_before, **noted
    )


def block_later_ones(run: Run) -> None:
    """It waits for its job's turn. So must the later ready runs of the same kind, and one statement does for all."""
    columns = ("waits", "wait_thing", "wait_group", "wait_place", "waited_for", "waited_behind")
    ready = Run.origin == run.origin, Run.waits == Waits.SLOT, Run.host == run.host, Run.job == run.job
    alike = Run.is_forced == run.is_forced, Run.precedence == run.precedence, Run.attempt == 1, Run.plan.is_null()
    later = Run.id.between(run.id, run.id + sizes.RUNS_IN_BULK)
    Run.update({name: getattr(run, name) for name in columns}).where(*ready, *alike, later).execute()


def note_wait(what: str, behind: Run | None, *which: Expression) -> None:
    Run.update(**_waited(what, behind)).where(Run.attempt == 1, *which).execute()


def note_lock(run: Run, blocker: Blocker) -> None:
    """The run that has its lock has its slot too, so it stays in the ready order."""
    noted = _waited(AWAITED[Waits.LOCK].format(blocker.lock), blocker.behind)
    if run.attempt == 1 and run.waited_for != noted["waited_for"]:
        statements.change(run, **noted)


def _waited(what: str, behind: Run | None) -> dict[str, object]:
    if behind is None:
        return {"waited_for": what, "waited_behind": None}
    return {"waited_for": f"{what}, behind run {behind.id} ({behind.title})", "waited_behind": behind.id}


def unblock(*which: Expression) -> None:
    """Have the next cycle look at these runs again."""
    Run.update(**tuned.UNBLOCKED).where(*which).execute()


def unblock_list(host: str, wait_list: WaitList) -> None:
    tuned.UNBLOCK_LIST.execute(host=host, **wait_list._asdict())


def unblock_job(host: str, job: str) -> None:
    """For when the job has changed, and with it all that its runs may wait for."""
    unblock(Run.job == job, Run.waits << WITHOUT_A_TIME, Run.host == host)


def unblock_dependants(host: str, jobs: Iterable[str]) -> None:
    """Those that come after these jobs, for a change that is no end of a run."""
    things = [thing for job in jobs for thing in (news_of(job), due_times_of(job))]
    for part in chunked(things, sizes.NAMES_AT_ONCE):
        unblock(Run.wait_thing << part, Run.host == host)


def force(*which: Expression) -> None:
    Run.update(is_forced=True).where(*which).execute()
    is_settling = (Run.waits == Waits.TIME) & Run.retry_of.is_null(False)  # the file of a retry
    unblock((Run.waits << (Waits.PAUSE, Waits.WINDOW, Waits.OVERLAP, Waits.AFTER)) | is_settling, *which)


def end_delays(host: str, now: float) -> None:
    tuned.END_DELAYS.execute(host=host, now=now)


def recheck_windows(host: str) -> None:
    """The times at which they open were worked out by another clock, or in another zone."""
    unblock(Run.waits == Waits.WINDOW, Run.host == host)


def shift_delays(host: str, seconds: float, now: float) -> None:
    """Those that began under a clock that has been set back since. A time that the user named stays."""
    is_delayed = (Run.waits == Waits.RETRY) | ((Run.waits == Waits.TIME) & (Run.origin == Origin.STEP))
    Run.update(not_before=Run.not_before - seconds).where(is_delayed, Run.host == host).execute()
    Run.update(ready_at=now).where(Run.ready_at > now, Run.waits << WITHOUT_A_TIME, Run.host == host).execute()
    unblock(Run.waits == Waits.LOCK, Run.wait_place > now, Run.host == host)
    has_begun = Run.started_at.is_null(False) | (Run.attempt > 1)
    Run.update(late_at=Run.late_at - seconds).where(Run.late_at > SQL("0"), has_begun, Run.host == host).execute()
    Start.update(at=Start.at - seconds).where(Start.host == host).execute()


def end_first_delay(step: int, now: float) -> None:
    Run.update(not_before=now).where(Run.id == step, Run.attempt == 1, Run.not_before.is_null(False)).execute()


def set_late_at(run: Run, time: float | None) -> None:
    statements.change(run, late_at=time)


def stop_clocks(runs: Iterable[Run], seconds: float) -> None:
    """For a delay that the user has asked for."""
    Run.update(late_at=Run.late_at + seconds).where(Run.id << [run.id for run in runs]).execute()


def set_expiry(run: Run, time: float | None) -> None:
    statements.change(run, expires_at=time)


def make_ready(run: Run) -> None:
    statements.change(run, **tuned.UNBLOCKED)


def give_turn(run: Run, now: float) -> None:
    """It goes to the back of the ready order. Runs that are catching up go there together, and so keep their order."""
    precedence = order.after_waiting(run)
    statements.change(run, ready_at=now, precedence=precedence)
    if run.is_catching_up:
        others = (Run.origin == Origin.SCHEDULE, Run.waits == Waits.SLOT, Run.is_catching_up, Run.host == run.host)
        Run.update(ready_at=now, precedence=precedence).where(*others).execute()


def lend_precedence(run: Run, earlier: Run) -> None:
    """A due time must not wait behind a batch only because an earlier run of its job does."""
    if run.precedence > earlier.precedence:
        statements.change(earlier, precedence=run.precedence)


def skip_for_overlap(run: Run, reason: str, now: float) -> None:
    skipped = _ended(now, reason) | {"skipped_by": SkippedBy.OVERLAP}
    _move_all(State.PENDING, State.SKIPPED, skipped, Run.id == run.id)
    unblock_list(run.host, for_end(run.id))


# Starting


def mark_queued(runs: Sequence[Run], token: str, ts_id: int | None, now: float) -> None:
    for run in runs:
        _move(run, State.QUEUED)
        run.token = token
        run.ts_id = ts_id
        run.waits = None
        run.queued_at = run.queued_at or now
    statements.save_all(runs, "state", "token", "ts_id", "waits", "queued_at")


def note_ts_ids(ids: Mapping[Run, int]) -> None:
    for run, ts_id in ids.items():
        run.ts_id = ts_id
    statements.save_all(list(ids), "ts_id")


def mark_pending(runs: Sequence[Run]) -> None:
    """For runs that are sure not to have started. They keep their places in the ready order."""
    for run in runs:
        _move(run, State.PENDING)
        run.waits = Waits.SLOT
        run.token = run.ts_id = run.started_at = None
        if run.parent and run.attempt == 1:
            reservations.release_slots(run.parent, run.definition.clean_up_queues)
    statements.save_all(runs, "state", "waits", "token", "ts_id", "started_at")
    for host, job in {(run.host, run.job) for run in runs if run.job}:
        # A run that waited for this one may be the more urgent, now that this one has not started after all.
        is_urgent = Run.origin << (Origin.SCHEDULE, Origin.STEP), Run.precedence > Precedence.ORDINARY.value
        unblock(Run.job == job, Run.waits == Waits.OVERLAP, Run.host == host, *is_urgent)


def mark_running(cycle: "Cycle", run: Run, started_at: float) -> None:
    _move(run, State.RUNNING)
    run.started_at = started_at
    late_at = _late_at_start(cycle, run, run)
    statements.change(run, state=run.state, started_at=started_at, ts_id=run.ts_id, expires_at=None, late_at=late_at)


def _late_at_start(cycle: "Cycle", run: Run, command: Run) -> float | None:
    return lateness.at_start(run, command, has_rate=bool(cycle.queue(command.queue).definition.rate))


def note_first_command(cycle: "Cycle", step: Run) -> None:
    """A chain needs no slot, so until one of its commands starts it has only waited. Now it has met its deadline."""
    assert step.started_at is not None
    for chain in chains_around(step)[1:]:
        if chain.started_at is not None:
            return
        chain.started_at = step.started_at
        timeout = chain.definition.timeout if chain.definition.is_chain and not chain.stop else None
        waited = step if step.waited_for and not chain.waited_for else chain
        statements.change(
            chain,
            started_at=step.started_at,
            expires_at=step.started_at + timeout if timeout else None,
            late_at=_late_at_start(cycle, chain, step),
            waited_for=waited.waited_for,
            waited_behind=waited.waited_behind,
        )
        if chain.definition.rules and (until := _end_of_delays(chain)):
            stop_clocks([chain], max(0, until - step.started_at))


def _end_of_delays(chain: Run) -> float:
    return max((step.not_before or 0 for step in tuned.OPEN_STEPS.rows(chain=chain.id)), default=0)


def start_chain(run: Run, **columns: object) -> None:
    _move(run, State.RUNNING)
    statements.change(run, state=run.state, waits=None, **columns)


# Ending


def ask_to_stop(state: State, *which: Expression) -> int:
    """Any process on any host may ask. The run's own host acts on it in its next cycle.

    The key is freed at once, so that new work under that key is not answered with a run that is about to go.
    """
    return int(Run.update(stop=state, open_key=None).where(Run.ended_at.is_null(), *which).execute())


def stop_for(run: Run, state: State, reason: str) -> None:
    """For a stop that is the scheduler's own decision."""
    statements.change(run, reason=reason)
    ask_to_stop(state, Run.id == run.id)


def forbid_retry(run: Run) -> None:
    statements.change(run, stop=State.FAILED)


def allow_retry(chain: Run) -> None:
    """Unlike a cancel, a timeout may be retried. A cancel that has just come in stays."""
    Run.update(stop=None).where(Run.id == chain.id, Run.stop == State.TIMEOUT).execute()
    chain.stop = None


def retry_delay(definition: Definition, attempt: int, state: State, exit_code: int | None) -> float | None:
    """How long to wait after this attempt, or None if it is the last. The delay doubles each time."""
    if state not in RETRIED or attempt > definition.retries or definition.for_each:  # its items have the retries
        return None
    if definition.retry_on is not None and exit_status(state, exit_code) not in definition.retry_on:
        return None
    doubled = definition.retry_delay * 2.0 ** min(attempt - 1, 30)
    return max(definition.retry_delay, min(doubled, LONGEST_RETRY_DELAY))


def unless_it_has_failed(run: Run, outcome: Outcome) -> Outcome:
    """A guard cannot skip work that was begun and has not succeeded: it may be saying no to what was left half done."""
    failure = earlier_tries.standing_failure(run) if outcome.state == State.SKIPPED else None
    if failure is None:
        return outcome
    if outcome.skipped_by == SkippedBy.FILE:  # its new version gets a run of its own
        forbid_retry(run)
    state = failure.state if failure.state in RETRIED else State.FAILED
    code = exit_status(failure.state, failure.exit_code)
    reason = f"the earlier failure stands, since {outcome.reason}"
    return Outcome(state, outcome.ended_at, code, failure.signal, reason)


def take_outputs(run: Run, outcome: Outcome, outputs: Mapping[str, str], secrets: Iterable[str]) -> None:
    """A success replaces what the step's earlier attempts wrote. Otherwise that stays, for its clean-up."""
    if outputs or run.outputs:
        kept = {} if outcome.state == State.SUCCEEDED else run.outputs or {}
        all_secrets = sorted({*(run.secrets or ()), *secrets})
        statements.change(run, outputs={**kept, **outputs} or None, secrets=all_secrets or None)


def end_attempt(cycle: "Cycle", run: Run, outcome: Outcome) -> None:
    """For an attempt that has no output of its own."""
    end_attempts(cycle, [(run, outcome, Attempt())])


def end_attempts(cycle: "Cycle", endings: Sequence[tuple[Run, Outcome, Attempt]]) -> None:
    """Keep each attempt, and then retry its run or end it. The `Attempt` comes with its output and its usage."""
    for run, outcome, attempt in endings:
        if run.started_at is None and not run.needs_slot:  # none of its commands has started
            run.started_at = outcome.ended_at
        attempt.run = run.id
        attempt.number = run.attempt
        attempt.ts_id = run.ts_id
        attempt.started_at = run.started_at
        attempt.state = outcome.state
        attempt.ended_at = outcome.ended_at
        attempt.exit_code = outcome.exit_code
        attempt.signal = outcome.signal
        if outcome.state == State.SUCCEEDED and attempt.size:
            attempt.expendable_since = outcome.ended_at
    statements.insert_all(attempt for _, _, attempt in endings)
    last = []
    for run, outcome, _ in endings:
        delay = retry_delay(run.definition, run.attempt, outcome.state, outcome.exit_code)
        if delay is None or run.stop:
            last.append((run, outcome))
        else:
            _wait_for_retry(cycle, run, outcome, delay)
            _leave_job(cycle, run)
    finish_all(cycle, last)


def _wait_for_retry(cycle: "Cycle", run: Run, outcome: Outcome, delay: float) -> None:
    if run.state == State.QUEUED and run.started_at is not None:  # it was never seen running
        run.late_at = _late_at_start(cycle, run, run)
    wait = window_opens_at(run, outcome.ended_at + delay) - outcome.ended_at
    for each in chains_around(run):
        stopped_for = each.clock_stopped_for or 0
        stop = min(wait, lateness.LONGEST_STOP - stopped_for)
        statements.change(each, late_at=each.late_at and each.late_at + stop, clock_stopped_for=stopped_for + stop)
    _move(run, State.PENDING)
    statements.change(
        run,
        state=run.state,
        waits=Waits.RETRY,
        attempt=run.attempt + 1,
        not_before=outcome.ended_at + delay,
        **dict.fromkeys(("token", "ts_id", "queued_at", "started_at", "expires_at", "end_code")),
    )


def finish(cycle: "Cycle", run: Run, outcome: Outcome) -> None:
    finish_all(cycle, [(run, outcome)])


def finish_all(cycle: "Cycle", endings: Sequence[tuple[Run, Outcome]]) -> None:
    for run, outcome in endings:
        _end(run, outcome)
    statements.save_all([run for run, _ in endings], *WRITTEN_AT_END, *CLEARED_AT_END)
    for run, _ in endings:
        with cycle.handling(run):
            _make_known(cycle, run)


def _end(run: Run, outcome: Outcome) -> None:
    _move(run, outcome.state)
    _take_outcome(run, outcome)


def _take_outcome(run: Run, outcome: Outcome) -> None:
    run.ended_at = outcome.ended_at
    run.exit_code = outcome.exit_code
    run.signal = outcome.signal
    run.reason = outcome.reason
    run.skipped_by = outcome.skipped_by
    for name in CLEARED_AT_END:
        setattr(run, name, None)


def _leave_job(cycle: "Cycle", run: Run) -> None:
    """It is no longer queued or running."""
    if run.job:
        cycle.pass_turn(run)
        cycle.renew_view()


def _make_known(cycle: "Cycle", run: Run) -> None:
    """Tell those who wait for the run's end: its job's next run, its chain, and the people who are alerted."""
    _leave_job(cycle, run)
    reservations.release_locks(cycle, run)
    cycle.ended.append(run)
    if run.parent:
        cycle.ended_steps[run.parent].append(run)
        cycle.alerts.step_ended(run)
    else:
        cycle.report_end(run)


def cancel_waiting_one_offs(host: str, now: float, *which: Expression) -> None:
    """Those that were asked to stop end in one statement, since they raise no alert."""
    asked = (Run.stop == State.CANCELLED, Run.origin == Origin.ONE_OFF, Run.host == host)
    _move_all(State.PENDING, State.CANCELLED, _ended(now, None), *which, *asked)


def abandon(host: str, run: int, now: float, reason: str) -> None:
    """The last resort for a run that cannot even be read, or failed in the ordinary way."""
    for state in ALLOWED:
        _move_all(state, State.FAILED, _ended(now, reason), Run.id == run)
    unblock_list(host, for_end(run))


def end_abandoned(host: str, now: float) -> None:
    """End the runs of a host that has gone for good, and close its failures."""
    columns = _ended(now, "its host was forgotten")
    _move_all(State.PENDING, State.CANCELLED, columns, Run.host == host)
    for state in ACTIVE:
        _move_all(state, State.LOST, columns, Run.host == host)
    Run.update(is_open=None).where(tuned.IS_OPEN, Run.host == host).execute()


def adopt(host: str) -> None:
    """Their tickets are in another home, so nobody can prove that a host's queued runs did not start."""
    _move_all(State.QUEUED, State.RUNNING, {}, Run.host == host)


def _ended(now: float, reason: str | None) -> dict[str, object]:
    return {"ended_at": now, "reason": reason, **dict.fromkeys(CLEARED_AT_END)}
