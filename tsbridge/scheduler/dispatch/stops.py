"""Ends the runs that were asked to stop or have passed their deadlines, and revokes their tickets."""

from peewee import Expression

from tsbridge import sizes
from tsbridge.db import locks, tuned
from tsbridge.db.models import Run
from tsbridge.home import Home
from tsbridge.runner import tickets
from tsbridge.scheduler import transitions
from tsbridge.scheduler.admission import unblocking
from tsbridge.scheduler.admission.blockers import blocker
from tsbridge.scheduler.chains import driver
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.dispatch import results
from tsbridge.scheduler.transitions import Outcome
from tsbridge.scheduler.triggers import after
from tsbridge.states import Origin, State, Waits


class Stopper:
    """It lasts for one cycle, in which it deals with each run once."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._seen: set[int] = set()
        self._is_full = False
        self.in_hand: list[Run] = []  # these have been asked to stop, and may have a command running

    def act(self) -> bool:
        """Say whether there was anything new."""
        if self._is_full:
            return False
        host, limit = self._cycle.host.name, len(self._seen) + sizes.RUNS_ONE_BY_ONE + 1
        found = tuned.TO_STOP.rows(host=host, now=self._cycle.now, limit=limit)
        found = self._cancel_one_offs(found, may_be_more=len(found) >= limit)
        new = {run.id: run for run in found if run.id not in self._seen}
        never_started = []
        for brief in new.values():
            # Only what ends now counts. A running command may take its time, and is found again in each cycle.
            if brief.state == State.PENDING and not self._cycle.may_do_more("stops"):
                self._is_full = True
                continue
            self._seen.add(brief.id)
            (run,) = tuned.RUN_BY_ID.rows(id=brief.id)
            if run.state == State.PENDING:
                never_started.append((run, self._outcome_of(run)))
            elif run.ended_at is None:
                self._interrupt(run)
        transitions.finish_all(self._cycle, never_started)
        if self._is_full:
            self._cycle.leave_the_rest()
        return bool(new)

    def _cancel_one_offs(self, found: list[Run], may_be_more: bool) -> list[Run]:
        """Those that only wait are ended in bulk. Return the rest."""
        ids = {run.id for run in found if _is_cancelled_one_off(run)}
        if not ids:
            return found
        in_range = Run.id.between(min(ids), min(ids) + sizes.RUNS_IN_BULK - 1)
        transitions.cancel_waiting_one_offs(self._cycle.host.name, self._cycle.now, in_range)
        after.unblock_after_ends(self._cycle, Run.select(Run.id, Run.batch).where(in_range, Run.ended_at + 0 >= 0))
        unblocking.note_kept_locks(self._cycle)
        if may_be_more or max(ids) - min(ids) >= sizes.RUNS_IN_BULK:
            self._is_full = True
        return [run for run in found if run.id not in ids]

    def _outcome_of(self, run: Run) -> Outcome:
        if run.stop:
            return Outcome(run.stop, self._cycle.now, reason=run.reason)
        found = blocker(run, self._cycle.view) if run.waits in (Waits.AFTER, Waits.LOCK, Waits.WINDOW) else None
        reason = f"{transitions.LATE}: {found.words}" if found else transitions.LATE
        return Outcome(State.MISSED, self._cycle.now, reason=reason)

    def _interrupt(self, run: Run) -> None:
        if run.token is None:
            with self._cycle.handling(run):
                driver.cut_off(self._cycle, run)
            return
        if not revoke_unclaimed(self._cycle, run.token):
            tickets.revoke_the_rest(self._cycle.home.path, run.token)
        if run.stop:
            self.in_hand.append(run)


def _is_cancelled_one_off(run: Run) -> bool:
    return run.origin == Origin.ONE_OFF and run.state == State.PENDING and run.stop == State.CANCELLED


def revoke_unclaimed(cycle: Cycle, token: str) -> bool:
    """The next cycle has its runs wait again, and takes its worker out of the spooler."""
    was_unclaimed = tickets.revoke(cycle.home.path, token)
    cycle.has_more |= was_unclaimed
    return was_unclaimed


def revoke_queued(home: Home, *which: Expression) -> None:
    """For a request that must be in force when it returns: none of these runs starts from its ticket.

    The caller holds the cycle lock.
    """
    for run in list(Run.select(Run.token).where(Run.state == State.QUEUED, Run.host == home.host, *which).distinct()):
        token = str(run.token)
        if tickets.revoke(home.path, token):
            with locks.all_hosts():
                transitions.mark_pending(results.runs_on(home.host, token))
        else:
            tickets.revoke_the_rest(home.path, token)


def signal_worker(cycle: Cycle, run: Run) -> bool:
    """Have the run's command stopped, if it is the one that its worker has in hand. Say whether that was done.

    The rest of its ticket has been revoked, so the signal cannot hit a later command.
    """
    ticket = tickets.look(cycle.home.path, str(run.token))
    if not ticket or not ticket.claim or not ticket.current or ticket.current.run != run.id:
        return False
    cycle.spooler(run.queue).stop(ticket.claim)
    return True
