"""Learns from the hook and from the spoolers which workers have gone, and what was queued by hand."""

import os
from collections.abc import Callable, Collection
from functools import partial

from tsbridge.db import statements
from tsbridge.db.models import Run
from tsbridge.jobs.definitions import Definition
from tsbridge.runner import output, passes, receipts, records, tickets
from tsbridge.runner.output import Kept
from tsbridge.runner.receipts import HandReceipt, WorkerReceipt
from tsbridge.scheduler import new_runs, outcomes, results, transitions, workers
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import Origin, State
from tsbridge.text import printable

FAILED_WORKER_DELAY = 3  # before a queue whose worker could not start is given another
KILLED = 255  # what ts reports for a signal, as for a program that is missing


class Departures:
    """`read` does the file work, and `record` then acts on it in the transaction."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._home = cycle.home.path
        self._to_record: list[Callable[[], object]] = []
        self._stages = passes.stages(self._home)

    def read(self, dropped: Collection[str]) -> set[str]:
        """Remove the passes of workers that have gone, and return the tokens of the rest."""
        for name, receipt in receipts.load(self._home).items():
            if isinstance(receipt, WorkerReceipt):
                self._read_worker_receipt(receipt)
            elif isinstance(receipt, HandReceipt):
                self._read_hand_receipt(name, receipt)
            else:
                self._to_record.append(partial(self._report_damaged, name))
            self._cycle.discard(f"receipts/{name}")
        for token, stage in list(self._stages.items()):
            if token in dropped:
                self._remove_dropped(token)
            elif stage == passes.WAITING and passes.is_blank(self._home, token):
                self._remove_unconfirmed(token)
        return set(self._stages)

    def record(self) -> None:
        for action in self._to_record:
            action()

    def _read_worker_receipt(self, receipt: WorkerReceipt) -> None:
        """A worker that ends well removes its own pass, and the file that ts made for it."""
        file = f"output/{os.path.basename(receipt.output)}"
        if run := tickets.run_of(receipt.token):
            self._to_record.append(partial(results.alert_if_unknown, self._cycle, run, receipt.token))
        if receipt.output and not tickets.is_format_1(receipt.token):
            self._cycle.discard(file)
        stage = self._stages.pop(receipt.token, None)
        if stage is None or not passes.remove(self._home, receipt.token):
            return
        was_killed = receipt.level == KILLED and stage != passes.WAITING
        if receipt.level and not was_killed and not tickets.is_format_1(receipt.token):
            said = printable(output.kept_of(f"{self._home}/{file}").ends[-1000:], keep="\n")
            self._report_failure(receipt.token, f"The worker exited with {receipt.level}.\n{said}")

    def _remove_dropped(self, token: str) -> None:
        queue = tickets.queue_of(token)
        self._stages.pop(token)
        had_not_started = passes.revoke(self._home, token)
        passes.remove(self._home, token)
        if had_not_started and queue in self._cycle.queues and (cause := self._cycle.spooler(queue).why_dropped):
            self._report_failure(token, cause)

    def _remove_unconfirmed(self, token: str) -> None:
        """Whoever was enqueuing it held the lock that this cycle now has, and so has died."""
        self._stages.pop(token)
        if queue := self._cycle.queues.get(tickets.queue_of(token)):
            workers.withdraw(self._cycle, queue, [token])
        else:
            passes.revoke(self._home, token)

    def _report_failure(self, token: str, cause: str) -> None:
        self._cycle.home.log_error(cause)
        self._to_record.append(partial(self._back_off, tickets.queue_of(token), cause))

    def _back_off(self, name: str, cause: str) -> None:
        cycle = self._cycle
        if queue := cycle.queues.get(name):
            statements.change(queue, retry_at=cycle.now + FAILED_WORKER_DELAY)
        title = f"a run in the queue {name} did not start, and is handed over again"
        cycle.alerts.system_alert(f"worker {name}", title, cause)

    def _report_damaged(self, name: str) -> None:
        body = f"If it was for a command queued by hand, that is unrecorded; its output is {self._home}/output/{name}."
        self._cycle.alerts.system_alert("receipt", "a receipt from the hook is damaged", body)

    def _read_hand_receipt(self, name: str, receipt: HandReceipt) -> None:
        log = f"{name}.log"
        records.rename(f"{self._home}/output/{name}", f"{self._home}/logs/{log}")
        kept = output.kept_of(f"{self._home}/logs/{log}")
        if not kept.has_log:
            self._cycle.discard(f"logs/{log}")
        self._to_record.append(partial(self._record_by_hand, name, receipt, kept, log))

    def _record_by_hand(self, name: str, receipt: HandReceipt, kept: Kept, log: str) -> None:
        """The receipt's name is the run's key, so that it is recorded once however often it is read."""
        cycle = self._cycle
        if Run.select().where((Run.key_hash == name) | (Run.open_key == name)).exists():
            return
        reason = "queued by hand"
        if receipt.level == KILLED:
            reason += ", where 255 may also mean a signal or a missing program"
        definition = Definition.load({"command": receipt.command, "cwd": receipt.cwd})
        columns = {"queue": printable(receipt.queue)[:32], "ts_id": receipt.ts_id, "key_hash": name}
        run = new_runs.new_run(cycle.host.name, definition, Origin.BY_HAND, receipt.ended, cycle.now, None, **columns)
        transitions.mark_queued([statements.insert(run)], name)
        outcome = Outcome(
            State.FAILED if receipt.level else State.SUCCEEDED, receipt.ended, receipt.level, None, reason
        )
        transitions.end_attempts(cycle, [(run, outcome, outcomes.attempt_without_result(kept, log))])
