"""The one answer to "why can this run not start?", for the cycle, `status`, the forecast and the deadlock finder.

It is pure: all that it knows of other runs comes from a `View`, which reads the database or is a simulation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tsbridge.db.holds import Holds
from tsbridge.db.models import Hold, Run
from tsbridge.jobs.definitions import Overlap
from tsbridge.states import Origin, Precedence, State, Waits
from tsbridge.text import span

MOST_CHAINS = 100  # of one job at once, beyond the host's slots


@dataclass(frozen=True)
class Blocker:
    kind: Waits
    words: str
    on: str | None = None  # the thing that is waited for, by a name that `things_of` gives too
    behind: Run | None = None  # the run in the way
    until: float | None = None  # when it ends by itself


class View(Protocol):
    now: float
    holds: Holds

    def slots(self, queue: str | None) -> int:
        """Of one queue, or of all."""

    def under_way(self, job: str) -> Sequence[Run]:
        """Its runs that have been handed over, or wait for a further attempt, the oldest first."""

    def next_to_start(self, job: str) -> Run | None:
        """Its oldest run that waits only for a slot or for the job. Back-fills come after all others."""

    def is_cut_off_around(self, clean_up: Run) -> bool:
        """Whether the chains around it are still stopping other steps."""


def blocker(run: Run, view: View) -> Blocker | None:
    """For a run that has not started. None means that it needs nothing but a slot."""
    for check in (_delay, _cut_off, _restore, _job_pause, _overlap, _queue_pause):
        if found := check(run, view):
            return found
    return None


def things_of(run: Run) -> list[str]:
    """What others may be waiting for, and may get once this run has ended or is blocked. The first is served first."""
    return [turn_of(run.job, is_backfill=False), turn_of(run.job, is_backfill=True)] if run.job else []


def end_of(hold: Hold) -> str:
    return f"hold {hold.id}"


def turn_of(job: str, is_backfill: bool) -> str:
    return f"back-fill {job}" if is_backfill else f"job {job}"


def _delay(run: Run, view: View) -> Blocker | None:
    if run.waits == Waits.LIST:
        return Blocker(Waits.LIST, "its list is still being stored")
    if run.not_before is None or run.not_before <= view.now:
        return None
    if run.waits == Waits.RETRY:
        return Blocker(Waits.RETRY, f"attempt {run.attempt} in {span(run.not_before - view.now)}", until=run.not_before)
    return Blocker(Waits.TIME, f"starts in {span(run.not_before - view.now)}", until=run.not_before)


def _cut_off(run: Run, view: View) -> Blocker | None:
    if run.definition.cleans_up and view.is_cut_off_around(run):
        return Blocker(Waits.CUT_OFF, "its chain is still stopping other steps")
    return None


def _restore(run: Run, view: View) -> Blocker | None:
    hold = view.holds.restore()
    if hold and run.due_at <= hold.since and not run.definition.cleans_up:
        return Blocker(Waits.RESTORE, "the database was restored, and it may have run already", end_of(hold))
    return None


def _job_pause(run: Run, view: View) -> Blocker | None:
    hold = view.holds.job_pause(run.job, view.now)
    if hold and not run.is_forced and run.precedence != Precedence.UNDER_WAY:
        return Blocker(Waits.PAUSE, "the job is paused", end_of(hold), until=hold.until)
    return None


def _queue_pause(run: Run, view: View) -> Blocker | None:
    """A chain that is under way may finish."""
    hold = view.holds.queue_pause(run.queue, view.now)
    if hold and run.precedence != Precedence.UNDER_WAY:
        return Blocker(Waits.PAUSE, f"the queue {run.queue} is paused", end_of(hold), until=hold.until)
    return None


def _overlap(run: Run, view: View) -> Blocker | None:
    if run.job is None or run.state != State.PENDING:
        return None
    earlier = _earlier_run(run, run.job, view)
    if earlier is None:
        return None
    turn = turn_of(run.job, run.origin == Origin.BACKFILL)
    return Blocker(Waits.OVERLAP, f"an earlier run has not ended: run {earlier.id}", turn, earlier)


def _earlier_run(run: Run, job: str, view: View) -> Run | None:
    """Unless they may overlap, a job's runs go one at a time, and in the order in which they were made."""
    under_way = [other for other in view.under_way(job) if other.id != run.id]
    if run.definition.overlap == Overlap.ALLOW:
        return _limit_of_overlap(run, under_way, view)
    if under_way:
        return under_way[0]
    if run.precedence == Precedence.UNDER_WAY:
        return None
    first = view.next_to_start(job)
    return first if first and first.id != run.id else None


def _limit_of_overlap(run: Run, under_way: list[Run], view: View) -> Run | None:
    under_way = [other for other in under_way if other.waits != Waits.RETRY]
    most = math.inf
    if not run.has_command:  # a chain takes no slot, so it needs a limit of its own
        most = MOST_CHAINS + view.slots(None)
    elif run.origin == Origin.SCHEDULE:  # more could not run anyway, and a pile of them would go before all other work
        under_way = [other for other in under_way if other.origin == Origin.SCHEDULE]
        most = view.slots(run.queue)
    return under_way[0] if len(under_way) >= most else None
