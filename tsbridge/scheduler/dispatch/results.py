"""Records what the tickets say has started, ended or died."""

from dataclasses import replace

from tsbridge.db import statements, tuned
from tsbridge.db.models import Attempt, Run
from tsbridge.db.reads import chains_around
from tsbridge.runner import records, step_outputs, tickets
from tsbridge.runner.tickets import Result
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission import reservations
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.dispatch import outcomes
from tsbridge.scheduler.dispatch.survey import Claimed, Survey
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import FIXED_CODES, State
from tsbridge.text import printable

PROGRESS_STEP = 10  # a queue's progress is written no more often than this

Ending = tuple[Run, Outcome, Attempt]


def record(cycle: Cycle, survey: Survey) -> None:
    for token in survey.vanished:
        _record_vanished(cycle, runs_on(cycle.host.name, token))
    for claimed in survey.claimed:
        if _has_news(claimed):
            _record_claimed(cycle, claimed)
        elif claimed.is_over and not claimed.ticket.worker_alive:
            _alert_if_unknown(cycle, claimed)


def runs_on(host: str, token: str) -> list[Run]:
    return sorted(tuned.ON_TICKET.rows(host=host, token=token), key=lambda run: run.id)


def _has_news(claimed: Claimed) -> bool:
    """A ticket of several short commands is read once, when it is closed."""
    ticket = claimed.ticket
    if claimed.is_over or not ticket.worker_alive:
        return bool(claimed.runs)
    is_settled = ticket.closed is not None or len(ticket.commands) == 1
    return is_settled and ticket.current is not None and any(run.state == State.QUEUED for run in claimed.runs)


def _record_claimed(cycle: Cycle, claimed: Claimed) -> None:
    """Each run has a result, is running, has died, is sure never to start, or may yet start."""
    ticket, current = claimed.ticket, claimed.ticket.current
    worker_is_gone = claimed.is_over or ticket.orphan() is not None
    rest_never_starts = ticket.closed is not None or (worker_is_gone and ticket.is_up_to_date)
    endings = []
    unstarted = []
    for run in runs_on(cycle.host.name, claimed.token):
        is_current = current is not None and run.id == current.run
        if ticket.claim and ticket.claim.ts_id is not None:
            run.ts_id = ticket.claim.ts_id
        was_queued = run.state == State.QUEUED
        if run.id in ticket.results:
            endings.append(_ending(cycle, claimed.token, run, ticket.results[run.id]))
        elif rest_never_starts and not is_current:
            unstarted.append(run)
        elif claimed.is_over:
            endings.append(_death(cycle, claimed, run))
        elif current and is_current and run.state == State.QUEUED:
            transitions.mark_running(cycle, run, current.time)
            _note_progress(cycle, run.queue)
        if was_queued and run.started_at:
            reservations.note_start(cycle, run, run.started_at)
            if run.may_be_first:
                transitions.note_first_command(cycle, run)
    transitions.mark_pending(unstarted)
    if endings:
        transitions.end_attempts(cycle, endings)
        _note_progress(cycle, tickets.queue_of(claimed.token))


def _ending(cycle: Cycle, token: str, run: Run, result: Result) -> Ending:
    with cycle.handling(run):
        outcome = transitions.unless_it_has_failed(run, outcomes.outcome_of(run, result))
    run.started_at = result.started
    transitions.take_outputs(run, outcome, result.outputs or {}, result.secrets or ())
    if run.items:
        statements.change(run, items=replace(run.items, size=result.items), secrets=result.secrets or None)
    if result.file_changed:
        statements.change(chains_around(run)[-1], file_changed=True)
    if result.dropped:
        cycle.alerts.output_cut(run, result.dropped)
    return run, outcome, outcomes.attempt_of(result, tickets.log_name(token, run.id))


def _death(cycle: Cycle, claimed: Claimed, run: Run) -> Ending:
    current = claimed.ticket.current
    if current and current.run == run.id:
        run.started_at = current.time
    run.started_at = run.started_at or cycle.now  # it may have started, so a chain owes its clean-up
    if claimed.stopped_as == State.TIMEOUT:
        outcome = Outcome(State.TIMEOUT, cycle.now, FIXED_CODES[State.TIMEOUT])
    elif claimed.stopped_as:
        outcome = Outcome(claimed.stopped_as, cycle.now)
    else:
        reason = "its worker or its machine died before the result was saved"
        outcome = Outcome(run.stop or State.LOST, cycle.now, reason=reason)
    left = step_outputs.left_behind(cycle.home.path, claimed.token, claimed.ticket, run.id)
    transitions.take_outputs(run, outcome, left.values, left.secrets)
    cycle.afterwards(records.remove, tickets.outputs_path(cycle.home.path, claimed.token, run.id))
    return run, outcome, outcomes.attempt_without_result(cycle, tickets.log_name(claimed.token, run.id))


def _record_vanished(cycle: Cycle, runs: list[Run]) -> None:
    """It was revoked, or was not yet on the disk when the power went. A ticket that was claimed stays."""
    transitions.mark_pending([run for run in runs if run.state == State.QUEUED])
    for run in runs:
        if run.state == State.RUNNING:
            run.started_at = run.started_at or cycle.now
            transitions.end_attempt(cycle, run, Outcome(State.LOST, cycle.now, reason="its ticket has vanished"))


def _note_progress(cycle: Cycle, name: str) -> None:
    queue = cycle.queue(name)
    if abs(cycle.now - queue.progressed_at) > PROGRESS_STEP:
        statements.change(queue, progressed_at=cycle.now)


def _alert_if_unknown(cycle: Cycle, claimed: Claimed) -> None:
    first = min(claimed.ticket.results, default=None)
    if first is not None and not Run.select(Run.id).where(Run.id == first).exists():
        body = f"Its ticket is {printable(claimed.token)}. Was the database replaced, or restored from a copy?"
        cycle.alerts.system_alert("unknown run", "a worker was called for a run that does not exist", body)
