"""Isolates faults: a run that the scheduler cannot handle fails, and the other runs go on."""

import traceback

from peewee import Value

from tsbridge.db import statements
from tsbridge.db.fields import Damaged
from tsbridge.db.models import Host, Job, Run
from tsbridge.home import Home
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission import unblocking
from tsbridge.scheduler.chains import driver
from tsbridge.scheduler.context import Cycle, RunFault
from tsbridge.scheduler.transitions import Outcome
from tsbridge.scheduler.triggers import after
from tsbridge.states import Origin, State
from tsbridge.text import clip, printable

SAYS_IT_IS_DAMAGED = "echo 'tsbridge: this definition was damaged in the database; define it again' >&2; exit 1"
# What takes the place of a damaged value, in the columns that must have one.
STAND_INS = {
    "definition": Definition.load({"command": SAYS_IT_IS_DAMAGED}),
    "origin": Origin.REQUEST,
    "state": State.PENDING,
}


def fail_run(home: Home, host: Host, fault: RunFault) -> None:
    """After the rollback, and under the cycle lock."""
    home.log_error("".join(traceback.format_exception(fault.__cause__)))
    reason = clip(printable(f"tsbridge could not handle it: {fault.__cause__!r}"), 500)
    stored = next(run for run in fault.lineage if Run.select().where(Run.id == run).exists())
    try:
        cycle = Cycle(home, host)
        with cycle.transaction():
            _fail(cycle, Run.get_by_id(stored), reason)
    except RunFault:
        driver.forget_cache()
        cycle = Cycle(home, host)
        with cycle.transaction():
            _abandon(cycle, stored, reason)


def set_aside(home: Home, host: Host, damage: Damaged) -> None:
    """The value would break every list of runs or jobs, so it goes to the error log. Only its own run or job fails."""
    if damage.table not in (Run, Job):
        raise damage
    column = getattr(damage.table, damage.name)
    has_it = column == Value(damage.stored, converter=False)
    cycle = Cycle(home, host)
    with cycle.transaction(locks_all_hosts=True):
        rows = [number for (number,) in statements.tuples(damage.table.select(damage.table.id).where(has_it))]
        if not rows:
            raise damage
        home.log_error(f"{damage}: {damage.stored!r}, in the rows {rows}")
        damage.table.update({column: STAND_INS.get(damage.name)}).where(has_it).execute()
        for row in rows:
            if damage.table is Run:
                _abandon(cycle, row, f"its {damage.name} was damaged in the database")
            else:
                _report_job(cycle, row, damage)


def _report_job(cycle: Cycle, row: int, damage: Damaged) -> None:
    name = Job.select(Job.name).where(Job.id == row).scalar()
    body = f"Its {damage.name} could not be read. Define the job again; `tsbridge doctor` has what was stored."
    cycle.alerts.system_alert(f"job {name}", f"the job {name} was damaged in the database", body)


def _fail(cycle: Cycle, run: Run, reason: str) -> None:
    with cycle.handling(run):
        if run.state == State.RUNNING and run.has_parts and run.stop is None:
            # It is cut off rather than ended, so that its clean-ups still run.
            transitions.stop_for(run, State.FAILED, reason)
            return
        transitions.ask_to_stop(State.CANCELLED, Run.parent == run.id)
        transitions.finish(cycle, run, Outcome(State.FAILED, cycle.now, reason=reason))
        for chain, steps in cycle.ended_steps.items():
            driver.steps_ended(cycle, chain, steps)
        after.follow_ends(cycle)
        unblocking.unblock_changed(cycle)


def _abandon(cycle: Cycle, run: int, reason: str) -> None:
    """Even failing it raised, so only plain updates are left."""
    row = Run.select(Run.id, Run.job, Run.parent, Run.ended_at).where(Run.id == run).get()
    transitions.abandon(cycle.host.name, run, cycle.now, reason)
    if row.ended_at is None and not row.is_part:
        statements.change(row, is_open=True)
    transitions.ask_to_stop(State.CANCELLED, Run.parent == run)
    if row.parent:
        transitions.ask_to_stop(State.FAILED, Run.id == row.parent)
    if row.job:
        transitions.unblock_job(cycle.host.name, row.job)
    cycle.alerts.system_alert(f"fault {row.job}", f"run {run} failed", f"{reason}\n`tsbridge doctor` has more.")
