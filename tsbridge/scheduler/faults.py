"""Keeps one fault one fault: a run that the scheduler cannot handle fails, and the others go on."""

import traceback

from tsbridge.db import statements
from tsbridge.db.models import Host, Run
from tsbridge.db.statements import UnreadableRow
from tsbridge.home import Home
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler import transitions
from tsbridge.scheduler.chains import driver
from tsbridge.scheduler.context import Cycle, RunFault
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import State
from tsbridge.text import clip, printable


def fail_run(home: Home, host: Host, fault: RunFault) -> None:
    """After the rollback, and under the cycle lock."""
    home.log_error("".join(traceback.format_exception(fault.__cause__)))
    reason = clip(printable(f"tsbridge could not handle it: {fault.__cause__!r}"), 500)
    try:
        cycle = Cycle(home, host)
        with cycle.transaction():
            _fail(cycle, Run.get_by_id(fault.run), reason)
    except RunFault:
        driver.forget_cache()
        cycle = Cycle(home, host)
        with cycle.transaction():
            _abandon(cycle, fault.run, reason)


def fail_unreadable(home: Home, host: Host, error: UnreadableRow) -> None:
    """The damaged value is cleared, since it would break every list of runs too. The error log keeps it."""
    if error.table is not Run or error.row is None:
        raise error
    column = Run._meta.fields[error.field]
    damaged = Run.select(column.coerce(False)).where(Run.id == error.row).scalar()
    home.log_error(f"{error}: {damaged!r}")
    cycle = Cycle(home, host)
    with cycle.transaction():
        Run.update({column: Definition() if column is Run.definition else None}).where(Run.id == error.row).execute()
        _abandon(cycle, error.row, str(error))


def _fail(cycle: Cycle, run: Run, reason: str) -> None:
    with cycle.handling(run):
        if run.state == State.RUNNING and run.definition.is_chain and run.stop is None:
            # It is cut off rather than ended, so that its clean-ups still run.
            statements.change(run, reason=reason)
            transitions.ask_to_stop(State.FAILED, Run.id == run.id)
            return
        transitions.ask_to_stop(State.CANCELLED, Run.parent == run.id)
        transitions.finish(cycle, run, Outcome(State.FAILED, cycle.now, reason=reason))
        for chain, steps in cycle.ended_steps.items():
            driver.steps_ended(cycle, chain, steps)


def _abandon(cycle: Cycle, run: int, reason: str) -> None:
    """Even failing it raised, so only plain updates are left."""
    row = Run.select(Run.id, Run.job, Run.parent).where(Run.id == run).get()
    transitions.abandon(run, cycle.now, reason)
    transitions.ask_to_stop(State.CANCELLED, Run.parent == run)
    if row.parent:
        transitions.ask_to_stop(State.FAILED, Run.id == row.parent)
    if row.job:
        transitions.release(cycle.host.name, row.job)
    cycle.alerts.system_alert(f"fault {row.job}", f"run {run} failed", f"{reason}\n`tsbridge doctor` has more.")
