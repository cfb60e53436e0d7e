"""Ends the runs that were asked to stop or have passed their deadlines, and takes their tickets back."""

from itertools import dropwhile

from peewee import SQL, Expression

from tsbridge.db import locks
from tsbridge.db.models import Run
from tsbridge.db.reads import RUN_BY_ID
from tsbridge.db.statements import Statement, given, tuples, up_to_now
from tsbridge.home import Home
from tsbridge.runner import passes, tickets
from tsbridge.scheduler import handed, transitions
from tsbridge.scheduler.chains import driver
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import Origin, State

# No transaction may keep the database's other writers waiting for long.
MOST_AT_ONCE = 1000
MOST_CANCELLED_AT_ONCE = 10_000


def _asked_or_expired() -> object:
    """Each kind has a limit of its own, or MariaDB would first collect all of them."""
    here = Run.select(Run.id, Run.state, Run.origin, Run.stop).where(Run.host == given("host")).limit(given("limit"))
    asked = here.where(Run.stop.between(min(State), max(State))).select_from(SQL("*"))
    expired = here.where(up_to_now(Run.expires_at)).select_from(SQL("*"))
    return asked.union_all(expired)


_TO_STOP = Statement(Run, _asked_or_expired)


class Stopper:
    """It lasts for one cycle, in which it deals with each run once."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._seen: set[int] = set()
        self._recalled: set[str] = set()
        self._is_full = False
        self.in_hand: list[Run] = []  # these have been asked to stop, and may have a command running

    def act(self) -> bool:
        """Say whether there was anything new."""
        if self._is_full:
            return False
        host, limit = self._cycle.host.name, len(self._seen) + MOST_AT_ONCE + 1
        found = _TO_STOP.rows(host=host, now=self._cycle.now, limit=limit)
        found = self._cancel_one_offs(found, may_be_more=len(found) >= limit)
        ids = [number for number in dict.fromkeys(run.id for run in found) if number not in self._seen]
        if len(ids) > MOST_AT_ONCE:
            self._is_full = True
        never_started = []
        for number in ids[:MOST_AT_ONCE]:
            self._seen.add(number)
            (run,) = RUN_BY_ID.rows(id=number)
            if run.state == State.PENDING:
                never_started.append((run, self._outcome_of(run)))
            elif run.ended_at is None:
                self._interrupt(run)
        transitions.finish_all(self._cycle, never_started)
        if self._is_full:
            self._cycle.has_more = True
            self._cycle.is_clearing = True
        return bool(ids)

    def _cancel_one_offs(self, found: list[Run], may_be_more: bool) -> list[Run]:
        """Those that only wait are ended in bulk. Return the rest."""
        ids = {run.id for run in found if _is_cancelled_one_off(run)}
        if not ids:
            return found
        transitions.cancel_waiting_one_offs(self._cycle.host.name, min(ids), MOST_CANCELLED_AT_ONCE, self._cycle.now)
        if may_be_more or max(ids) - min(ids) >= MOST_CANCELLED_AT_ONCE:
            self._is_full = True
        return [run for run in found if run.id not in ids]

    def _outcome_of(self, run: Run) -> Outcome:
        if run.stop:
            return Outcome(run.stop, self._cycle.now, reason=run.reason)
        return Outcome(State.MISSED, self._cycle.now, reason=transitions.LATE)

    def _interrupt(self, run: Run) -> None:
        if run.token is None:
            with self._cycle.handling(run):
                driver.cut_off(self._cycle, run)
            return
        if run.token not in self._recalled:
            self._recalled.add(run.token)
            self._cycle.afterwards(recall_ticket, self._cycle, run.token)
        if run.stop:
            self.in_hand.append(run)


def _is_cancelled_one_off(run: Run) -> bool:
    return run.origin == Origin.ONE_OFF and run.state == State.PENDING and run.stop == State.CANCELLED


def recall_ticket(cycle: Cycle, token: str) -> None:
    """A later cycle finds out which of its runs had not started, and has them wait again."""
    if _take_back(cycle.home, token):
        cycle.has_more = True


def _take_back(home: Home, token: str) -> bool:
    """Revoke the ticket; or else keep its worker from starting any further command. True if it was revoked."""
    if tickets.revoke(home.path, token):
        return True
    claimed = tickets.look(home.path, token)
    if claimed and claimed.claim and not claimed.is_closed and tickets.lane_of(token) == tickets.ONE_OFFS:
        passes.dismiss(home.path, claimed.claim.worker_token)
    return False


def recall(home: Home, *which: Expression) -> None:
    """For a request that must be in force when it returns: none of these queued runs starts from its ticket."""
    with home.cycle_lock():
        recall_locked(home, *which)


def recall_locked(home: Home, *which: Expression) -> None:
    """The same, for a caller that holds the cycle lock."""
    query = Run.select(Run.token).where(Run.state == State.QUEUED, Run.host == home.host, *which)
    tokens = _with_one_offs_behind(home, {token for (token,) in tuples(query)})
    revoked = [token for token in sorted(tokens, key=tickets.place_of, reverse=True) if _take_back(home, token)]
    if revoked:
        with locks.all_hosts():
            for token in revoked:
                transitions.mark_pending(handed.runs_on(home.host, token))


def _with_one_offs_behind(home: Home, tokens: set[str]) -> set[str]:
    """Other runs may share a ticket that is recalled, and those behind it must not pass them meanwhile."""
    stages = tickets.stages(f"{home.path}/tickets")
    found = set(tokens)
    for queue in {tickets.queue_of(token) for token in tokens if tickets.lane_of(token) == tickets.ONE_OFFS}:
        waiting = tickets.in_line(stages, queue, tickets.WAITING)
        behind = dropwhile(lambda token: token not in tokens, waiting)
        found.update(token for token in behind if tickets.lane_of(token) == tickets.ONE_OFFS)
    return found


def signal_worker(cycle: Cycle, run: Run) -> bool:
    """Have the run's command stopped, if it is the one that its worker has in hand. Say whether that was done.

    The worker is dismissed before the look that decides, so the signal cannot hit a later command.
    """
    home, token = cycle.home.path, str(run.token)
    claimed = tickets.look(home, token)
    if not claimed or not claimed.claim or run.id in claimed.results:
        return False
    passes.dismiss(home, claimed.claim.worker_token)
    claimed = tickets.look(home, token)
    if not claimed or not claimed.claim or not claimed.current or claimed.current.run != run.id:
        return False
    cycle.spooler(run.queue).stop(claimed.claim)
    return True
