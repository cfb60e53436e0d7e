"""Ends the runs that were asked to stop or have passed their deadlines, and takes their tickets back."""

from peewee import Expression

from tsbridge.db.fields import db
from tsbridge.db.models import Run
from tsbridge.db.statements import Statement, given, tuples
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

_HERE = Run.host == given("host")
_ASKED_TO_STOP = Statement(
    Run, lambda: Run.select(Run.id, Run.state, Run.origin, Run.stop).where(Run.stop > "", _HERE).limit(given("limit"))
)
_EXPIRED = Statement(Run, lambda: Run.select(Run.id).where(Run.expires_at <= given("now"), _HERE).limit(given("limit")))
_BY_ID = Statement(Run, lambda: Run.select().where(Run.id == given("id")))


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
        ids = [number for number in self._find() if number not in self._seen]
        if len(ids) > MOST_AT_ONCE:
            self._is_full = True
        never_started = []
        for number in ids[:MOST_AT_ONCE]:
            self._seen.add(number)
            (run,) = _BY_ID.rows(id=number)
            if run.state == State.PENDING:
                never_started.append((run, self._outcome_of(run)))
            elif run.ended_at is None:
                self._interrupt(run)
        transitions.finish_all(self._cycle, never_started)
        if self._is_full:
            self._cycle.has_more = True
            self._cycle.is_clearing = True
        return bool(ids)

    def _find(self) -> list[int]:
        host, now = self._cycle.host.name, self._cycle.now
        limit = len(self._seen) + MOST_AT_ONCE + 1
        asked = _ASKED_TO_STOP.tuples(host=host, limit=limit)
        simple = {row[0] for row in asked if row[1:] == (State.PENDING, Origin.ONE_OFF, State.CANCELLED)}
        if simple:
            transitions.cancel_waiting_one_offs(host, min(simple), MOST_CANCELLED_AT_ONCE, now)
        if simple and (len(asked) == limit or max(simple) - min(simple) >= MOST_CANCELLED_AT_ONCE):
            self._is_full = True
        ids = [row[0] for row in asked if row[0] not in simple]
        return list(dict.fromkeys(ids + [number for (number,) in _EXPIRED.tuples(host=host, now=now, limit=limit)]))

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
    tokens = sorted({token for (token,) in tuples(query)}, key=tickets.place_of, reverse=True)
    revoked = [token for token in tokens if _take_back(home, token)]
    if revoked:
        with db.atomic():
            for token in revoked:
                transitions.mark_pending(handed.runs_on(home.host, token))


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
