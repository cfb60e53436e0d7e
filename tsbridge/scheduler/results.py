"""Learns from tickets what has started, ended or died, and records it."""

import signal
from collections.abc import Callable, Collection
from functools import partial

from tsbridge.db import statements
from tsbridge.db.models import Attempt, Run
from tsbridge.db.statements import Statement, given
from tsbridge.runner import format1, output, passes, processes, records, step_outputs, tickets
from tsbridge.runner.tickets import ClaimedTicket
from tsbridge.scheduler import handed, outcomes, transitions
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.dispatch import Pace
from tsbridge.scheduler.handed import Handed
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import FIXED_CODES, Origin, State
from tsbridge.text import printable

LONGEST_ORPHAN_GRACE = 2  # since the cycle waits for it
PROGRESS_STEP = 10  # a queue's progress is written no more often than this

_terminated: set[int] = set()
_EXISTS = Statement(Run, lambda: Run.select(Run.id).where(Run.id == given("id")))


class Results:
    """`read` does the file work, and `record` then acts on it in the transaction."""

    def __init__(self, cycle: Cycle, pace: Pace) -> None:
        self._cycle = cycle
        self._pace = pace
        self._home = cycle.home.path
        self._to_record: list[Callable[[], object]] = []
        self.unclaimed: set[str] = set()

    def read(self, workers: Collection[str]) -> None:
        """`workers` has the tokens of the passes that are still in force."""
        stages = tickets.stages(f"{self._home}/tickets")
        for ticket in handed.tickets_of(self._cycle.host.name):
            if stages.pop(ticket.token, None) == tickets.WAITING:
                self.unclaimed.add(ticket.token)
            else:
                self._inspect(ticket, workers)
        for token in stages:
            self._clear_stray(token, workers)

    def record(self) -> None:
        for action in self._to_record:
            action()

    def _later(self, action: Callable[..., object], *arguments: object) -> None:
        self._to_record.append(partial(action, *arguments))

    def _inspect(self, ticket: Handed, workers: Collection[str]) -> None:
        # A listing can miss a file that is being renamed, so the ticket's own names decide.
        if tickets.is_waiting(self._home, ticket.token):
            self.unclaimed.add(ticket.token)
            return
        claimed = tickets.look(self._home, ticket.token)
        if claimed is None:
            self._later(self._record_vanished, handed.runs_on(self._cycle.host.name, ticket.token))
            return
        is_over = self._is_over(ticket.token, ticket.queue, claimed, workers)
        if not is_over and claimed.worker_alive and not self._has_news(ticket, claimed):
            return
        runs = handed.runs_on(self._cycle.host.name, ticket.token)
        stopped_as = self._stop_orphan(runs, claimed)
        self._sort_runs(ticket.token, runs, claimed, is_over or stopped_as is not None, stopped_as)

    def _is_over(self, token: str, queue: str, claimed: ClaimedTicket, workers: Collection[str]) -> bool:
        """Whether nothing more will be written to the ticket, and none of its commands lives."""
        if claimed.is_closed and claimed.current is None:
            return True
        if claimed.is_alive:
            return False
        if queue not in self._cycle.queues or self._cycle.spooler(queue).lock_proves_life:
            return True
        if claimed.claim is None:  # from another machine, the claim may not be in sight yet
            return not any(tickets.queue_of(worker) == queue for worker in workers)
        return claimed.claim.worker_token not in workers

    def _has_news(self, ticket: Handed, claimed: ClaimedTicket) -> bool:
        """A ticket of short commands is read once, at its end."""
        if ticket.has_running_run and not claimed.results:
            return False
        return claimed.is_closed or (ticket.size == 1 and (claimed.current is not None or bool(claimed.results)))

    def _stop_orphan(self, runs: list[Run], claimed: ClaimedTicket) -> State | None:
        """A command whose worker was killed goes on, but nobody else would enforce its timeout or a cancel."""
        pid, current = claimed.orphan(), claimed.current
        run = next((run for run in runs if current and run.id == current.run), None)
        if pid is None or current is None or run is None:
            return None
        timeout = run.definition.timeout
        if not run.stop and (timeout is None or self._cycle.now <= current.time + timeout):
            return None
        if pid in _terminated:  # it has outlasted KILL once, and must not hold up every cycle
            processes.send(pid, signal.SIGKILL)
        else:
            _terminated.add(pid)
            processes.terminate(pid, min(run.definition.grace, LONGEST_ORPHAN_GRACE))
        if claimed.is_alive:
            return None
        return run.stop or State.TIMEOUT

    def _sort_runs(
        self, token: str, runs: list[Run], claimed: ClaimedTicket, is_over: bool, stopped_as: State | None
    ) -> None:
        """Each run has a result, is running, has died, is sure never to start, or may yet start."""
        current = claimed.current
        worker_is_gone = is_over or (not claimed.worker_alive and claimed.orphan() is not None)
        rest_never_starts = claimed.is_closed or (worker_is_gone and claimed.is_up_to_date)
        endings = []
        unstarted = []
        for run in runs:
            if run.id in claimed.results:
                endings.append(self._ending(token, run, claimed))
            elif current and run.id == current.run and not is_over:
                self._later(self._record_running, run, current.time, _ts_id(run, claimed))
            elif rest_never_starts and not (current and run.id == current.run):
                unstarted.append(run)
            elif is_over:
                endings.append(self._death(token, run, claimed, stopped_as))
        self._later(transitions.mark_pending, unstarted)
        self._later(self._record_endings, endings)
        if is_over:
            self._discard(token)

    def _ending(self, token: str, run: Run, claimed: ClaimedTicket) -> tuple[Run, Outcome, Attempt]:
        result = claimed.results[run.id]
        with self._cycle.handling(run):
            outcome = transitions.unless_it_has_failed(run, outcomes.outcome_of(run, result))
        run.ts_id = _ts_id(run, claimed)
        run.started_at = result.started
        transitions.take_outputs(run, outcome, result.outputs or {}, result.secrets or ())
        if run.origin == Origin.ONE_OFF:
            self._pace.note(run.queue, result.ended - result.started)
        return run, outcome, outcomes.attempt_of(result, tickets.log_name(token, run.id))

    def _death(
        self, token: str, run: Run, claimed: ClaimedTicket, stopped_as: State | None
    ) -> tuple[Run, Outcome, Attempt]:
        now = self._cycle.now
        if claimed.current and claimed.current.run == run.id:
            run.started_at = claimed.current.time
        run.started_at = run.started_at or now  # it may have started, so a chain owes its clean-up
        run.ts_id = _ts_id(run, claimed)
        if stopped_as == State.TIMEOUT:
            outcome = Outcome(stopped_as, now, FIXED_CODES[stopped_as])
        elif stopped_as:
            outcome = Outcome(stopped_as, now)
        else:
            reason = "its worker or its machine died before the result was saved"
            outcome = Outcome(run.stop or State.LOST, now, reason=reason)
        left = step_outputs.left_behind(self._home, token, claimed, run.id)
        transitions.take_outputs(run, outcome, left.values, left.secrets)
        self._cycle.afterwards(records.remove, tickets.outputs_path(self._home, token, run.id))
        log = tickets.log_name(token, run.id)
        kept = output.kept_of(f"{self._home}/logs/{log}")
        if not kept.has_log:
            self._cycle.discard(f"logs/{log}")
        return run, outcome, outcomes.attempt_without_result(kept, log)

    def _record_running(self, run: Run, started_at: float, ts_id: int | None) -> None:
        if run.state == State.QUEUED:
            transitions.mark_running(run, started_at, ts_id)
            self._note_progress(run.queue)

    def _record_endings(self, endings: list[tuple[Run, Outcome, Attempt]]) -> None:
        if not endings:
            return
        statements.save_all([run for run, _, _ in endings if run.parent], "outputs", "secrets")
        for run, _, attempt in endings:
            if attempt.dropped:
                self._cycle.alerts.output_cut(run, attempt.dropped)
        transitions.end_attempts(self._cycle, endings)
        self._note_progress(endings[0][0].queue)

    def _record_vanished(self, runs: list[Run]) -> None:
        """It was revoked, or was not yet on the disk when the power went. A ticket that was claimed stays."""
        transitions.mark_pending([run for run in runs if run.state == State.QUEUED])
        for run in runs:
            if run.state == State.RUNNING:
                run.started_at = run.started_at or self._cycle.now
                outcome = Outcome(State.LOST, self._cycle.now, reason="its ticket has vanished")
                transitions.end_attempt(self._cycle, run, outcome)

    def _note_progress(self, name: str) -> None:
        queue = self._cycle.queue(name)
        if abs(self._cycle.now - queue.progressed_at) > PROGRESS_STEP:
            statements.change(queue, progressed_at=self._cycle.now)

    def _discard(self, token: str) -> None:
        if tickets.is_format_1(token):
            self._cycle.afterwards(format1.discard, self._home, token)
        for stage in tickets.CLAIMED_STAGES:
            self._cycle.discard(f"tickets/{token}.{stage}")

    def _clear_stray(self, token: str, workers: Collection[str]) -> None:
        """It was recorded already, or its writer died, or it is for runs that the database does not have."""
        self._cycle.discard(f"tickets/{token}.{tickets.DRAFT}")
        tickets.revoke(self._home, token)
        claimed = tickets.look(self._home, token)
        if claimed and self._is_over(token, tickets.queue_of(token), claimed, workers):
            self._discard(token)
            for run in list(claimed.results)[:1]:
                self._later(alert_if_unknown, self._cycle, run, token)


def _ts_id(run: Run, claimed: ClaimedTicket) -> int | None:
    if claimed.claim and claimed.claim.ts_id is not None:
        return claimed.claim.ts_id
    return run.ts_id


def alert_if_unknown(cycle: Cycle, run: int, token: str) -> None:
    if not _EXISTS.tuples(id=run):
        body = f"The worker was called with {printable(token)}. Was the database replaced, or restored from a copy?"
        cycle.alerts.system_alert("unknown run", "a worker was called for a run that does not exist", body)


def adopt_old_tickets(home: str) -> None:
    """Tickets from release 0.1.0 have no passes. Revoke those that wait, and give the others one."""
    for token, stage in tickets.stages(f"{home}/tickets").items():
        if tickets.is_format_1(token) and not tickets.revoke(home, token) and stage != tickets.DONE:
            passes.create(home, token, passes.LEAVING)
