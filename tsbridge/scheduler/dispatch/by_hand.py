"""Records the commands that were queued with plain ts, from the hook's receipts."""

from tsbridge.db import statements
from tsbridge.db.models import Run
from tsbridge.jobs.definitions import Definition
from tsbridge.runner import records
from tsbridge.runner.receipts import HandReceipt
from tsbridge.scheduler import transitions
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.dispatch import outcomes
from tsbridge.scheduler.transitions import Outcome
from tsbridge.scheduler.triggers import new_runs
from tsbridge.states import Origin, State
from tsbridge.text import printable

KILLED = 255  # what ts reports for a signal, as for a program that is missing


def record(cycle: Cycle, name: str, receipt: HandReceipt) -> None:
    """The receipt's name is the run's key, so that it is recorded once however often it is read."""
    log = f"{name}.log"
    records.rename(f"{cycle.home.path}/output/{name}", f"{cycle.home.path}/logs/{log}")
    attempt = outcomes.attempt_without_result(cycle, log)
    if Run.select().where(Run.key_hash == name).exists():
        return
    reason = "queued by hand"
    if receipt.level == KILLED:
        reason += ", where 255 may also mean a signal or a missing program"
    definition = Definition.load({"command": receipt.command, "cwd": receipt.cwd})
    columns = {"queue": printable(receipt.queue)[:32], "key_hash": name}
    run = new_runs.new_run(cycle.host.name, definition, Origin.BY_HAND, receipt.ended, cycle.now, None, **columns)
    transitions.mark_queued([statements.insert(run)], name, receipt.ts_id, cycle.now)
    state = State.FAILED if receipt.level else State.SUCCEEDED
    transitions.end_attempts(cycle, [(run, Outcome(state, receipt.ended, receipt.level, None, reason), attempt)])
