"""Begins and ends pauses. A `Hold` row stays after its end, since due times are judged by it."""

from dataclasses import dataclass

from tsbridge.db import locks
from tsbridge.db.holds import Holds
from tsbridge.db.models import Hold, HoldKind, Job, Run
from tsbridge.db.statements import change, insert
from tsbridge.errors import InvalidInput
from tsbridge.home import Home
from tsbridge.scheduler import stops, transitions
from tsbridge.states import Waits

PAUSES = (HoldKind.JOB, HoldKind.QUEUE, HoldKind.ALL)


@dataclass(frozen=True)
class Target:
    """What is paused."""

    host: str
    kind: HoldKind
    name: str | None = None


def pause(home: Home, target: Target, length: float | None, reason: str | None) -> Hold:
    """It takes the place of an earlier pause of the same. What had been handed to ts but not started is taken back."""
    now = home.now()
    until = None if length is None else now + length
    with locks.all_hosts():
        _end(target, now)
        hold = insert(Hold(host=target.host, kind=target.kind, name=target.name, since=now, until=until, reason=reason))
    affected = [Run.host == target.host]
    if target.kind == HoldKind.JOB:
        affected.append(Run.job == target.name)
    if target.kind == HoldKind.QUEUE:
        affected.append(Run.queue == target.name)
    stops.recall(home, *affected)
    return hold


def unpause(target: Target, now: float) -> bool:
    """Return whether it was paused."""
    with locks.all_hosts():
        was_paused = _end(target, now)
        if target.kind == HoldKind.RESTORED and not was_paused:
            raise InvalidInput("nothing is held because of a restored database")
        # The next cycle sets aside again those that something else holds.
        transitions.bring_back(Waits.HOLD, None, Run.host == target.host)
    return was_paused


def refuse_resuming(host: str, job: str, now: float) -> None:
    """Whoever resumes a paused job by its name most likely means to end the pause, and not to repeat old work."""
    if hold := Holds(host, now).job_pause(job, now):
        paused = "--all" if hold.kind == HoldKind.ALL else job
        raise InvalidInput(
            f"the job {job} is paused; `tsbridge unpause {paused}` ends the pause. "
            "`resume` runs a failed chain again: for that, give the run's id"
        )


def _end(target: Target, now: float) -> bool:
    holds = [hold for hold in Holds(target.host, now).all if (hold.kind, hold.name) == (target.kind, target.name)]
    for hold in holds:
        change(hold, until=now)
    return bool(holds)


def remaining(target: Target, now: float) -> list[Hold]:
    """The other pauses that still hold back some of its work."""
    holds = Holds(target.host, now)
    if target.kind == HoldKind.QUEUE:
        return holds.of_queue(str(target.name))
    if target.kind == HoldKind.JOB:
        job = Job.get(Job.name == target.name, Job.host == target.host)
        queue_pauses = [hold for hold in holds.of_queue(job.definition.queue) if hold.kind == HoldKind.QUEUE]
        return holds.of_job(target.name) + queue_pauses
    return [hold for hold in holds.all if hold.kind in PAUSES]
