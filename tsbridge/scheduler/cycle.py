"""Advancing: the one function through which every run moves on, whether the tick, the hook or a person calls it.

A round reads the tickets and receipts; then, in one transaction, records results, makes due runs, stops what must
stop, moves chains on and writes new tickets; and only then enqueues them. It may be killed at any point and run
again, so recovery is the ordinary path.
"""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import NamedTuple

from peewee import fn

from tsbridge.alerts import decide as alerts
from tsbridge.db.access import session
from tsbridge.db.models import Host, Queue, Run, tuples
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.runner import wakeup as wake
from tsbridge.scheduler import results as collect
from tsbridge.scheduler import states as runs
from tsbridge.scheduler.context import Round, resting, spooler_of
from tsbridge.scheduler.dispatch import Dispatcher

NEXT_TICK = 60
LINGER = 2.0  # so that a burst or a chain pays for the imports once
BATCH_FOR = 0.05


class Outlook(NamedTuple):
    errors: dict[str, str]  # by queue
    timer: float  # seconds until a delay or a deadline ends
    polling: bool  # more work waits for results that no hook will announce
    stocked: bool  # a spooler has plenty to go on with

    @property
    def watch(self) -> bool:
        """There will be something to do before the next tick."""
        return self.polling or self.timer < NEXT_TICK


class Engine:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._begun_at = self._looked_at = time.monotonic()
        self._asked_at: dict[str, float] = {}  # by queue
        self._signalled: set[str] = set()
        self._installed = not home.create

    def advance(self, thorough: bool = False, also: Callable[[Round], object] | None = None) -> Outlook:
        """A `thorough` round questions the spoolers now. `also` runs in the transaction, once results are in."""
        with session(self.home) as host, ExitStack() as stack:
            dropped, errors = self._survey(host, thorough)
            stack.enter_context(self.home.lock("advance"))
            if not self._installed:  # tsbridge or Python may have been upgraded since the launchers were written
                self.home.install()
                self._installed = True
            round = Round(self.home, host, time.time())
            round.errors |= errors
            if thorough:
                for queue in round.queues.values():
                    queue.retry_at = 0
            records = collect.gather(round, dropped)
            dispatcher = Dispatcher(round)
            with round.transaction():
                for record in records:
                    record()
                if also:
                    also(round)
                _settle(round, dispatcher)
                dispatcher.load_active()
                for queue in list(round.queues.values()):
                    dispatcher.fill(queue)
                alerts.remind(round)
            for name in sorted(round.queues, key=lambda name: not round.spooler(name).local):
                self._work(round, dispatcher, name, thorough)
            _record_errors(round, unanswered=errors)
            return _outlook(round, dispatcher)

    def _survey(self, host: Host, thorough: bool) -> tuple[dict[str, bool], dict[str, str]]:
        """Ask the spoolers which tokens they have dropped. That may take long, so the lock is not held meanwhile."""
        dropped: dict[str, bool] = {}
        errors: dict[str, str] = {}
        now = time.monotonic()
        if not thorough and now - self._looked_at < 1:
            return dropped, errors
        self._looked_at = now
        with self.home.lock("advance"):  # so that none of these is still on its way to its spooler
            handed = tuples(Run.active(host.name, Run.queue, Run.token))
        for queue in Queue.select().where(Queue.host == host.name):
            spooler = spooler_of(self.home, queue)
            tokens = [token for name, token in handed if name == queue.name and token]
            waited = now - self._asked_at.get(queue.name, self._begun_at)
            due = waited >= spooler.patience and not resting(queue, time.time())
            if (tokens or queue.error) and (thorough or due):
                self._asked_at[queue.name] = now
                try:
                    held = spooler.held()
                    dropped |= {token: token not in held for token in tokens}
                except Unavailable as error:
                    errors[queue.name] = str(error)
        return dropped, errors

    def _work(self, round: Round, dispatcher: Dispatcher, name: str, thorough: bool) -> None:
        """What needs the queue's spooler, now that the decisions are committed."""
        queue, spooler = round.queues[name], round.spooler(name)
        active = [run for run in dispatcher.active if run.queue == name and run.token]
        stopping = {str(run.token) for run in active if run.stop} - self._signalled
        if spooler.local or name not in round.errors:  # a queue that refuses new work can still stop the old
            with round.asking(name):
                for token in stopping:
                    self._signalled.add(token)
                    spooler.stop(token)
        if batch := dispatcher.handed.get(name):
            dispatcher.enqueue(name, batch)
        elif not round.resting(queue):
            with round.asking(name):
                spooler.fit()
                running = sum(run.state == "running" for run in active)
                if queue.error or (thorough and spooler.local and running < min(len(active), spooler.slots)):
                    spooler.check()  # a run waits beside a free slot: the server may hang, or have the wrong slots


def _settle(round: Round, dispatcher: Dispatcher) -> None:
    """Do all that needs no spooler. One change can lead to another, so go on until nothing does."""
    here = Run.host == round.host.name
    Run.update(waits="slot", not_before=None).where(Run.not_before <= round.now, here).execute()
    working = [name for name, queue in round.queues.items() if not queue.paused]
    stopping: list[int] = []  # they have been told, and end when their processes have gone
    while True:
        due = (Run.expires_at <= round.now) | (Run.stop > "")
        expired = list(Run.select().where(due, here, Run.id.not_in(stopping)).limit(500))
        slotless = Run.slotless == True, Run.queue << working  # noqa: E712
        ready = [] if expired or round.chains else dispatcher.ready(100, *slotless)
        if not (expired or round.chains or ready):
            return
        from tsbridge.engine import chains  # not before, since an idle tick has no use for it

        for run in expired:
            (chains.expire if run.slotless and run.state == "running" else runs.expire)(round, run)
        stopping += [run.id for run in expired if run.stop]
        for run in ready:
            chains.begin(round, run)
        while round.chains:
            chain, ended = round.chains.popitem()
            chains.steps_ended(round, Run.get_by_id(chain), ended)


def _record_errors(round: Round, unanswered: Collection[str]) -> None:
    for name, queue in round.queues.items():
        if error := round.errors.get(name):
            with round.transaction():
                rest = NEXT_TICK if name in unanswered else round.spooler(name).patience
                queue.change(error=error, retry_at=time.time() + rest)
                text = f"{error}\nIts runs wait, and go on by themselves once this is mended."
                alerts.notice(round, f"queue {name}", f"the queue {name} cannot be served", text)
        elif queue.error and not round.resting(queue):
            queue.change(error=None, retry_at=0)


def _outlook(round: Round, dispatcher: Dispatcher) -> Outlook:
    here, horizon = Run.host == round.host.name, round.now + NEXT_TICK
    delay, deadline = (Run.select(fn.MIN(at)).where(at < horizon, here) for at in (Run.not_before, Run.expires_at))
    timer = min((at for (at,) in tuples(delay + deadline) if at is not None), default=float("inf")) - time.time()
    out = [run for runs_out in (dispatcher.active, *dispatcher.handed.values()) for run in runs_out if run.token]
    waited_for = {run.queue for run in out if run.parent or run.queue in dispatcher.backlogged}
    local = {name for name in waited_for if round.spooler(name).local}
    errors = {name: queue.error for name, queue in round.queues.items() if queue.error}
    return Outlook(errors, max(timer, 0), bool(waited_for - local), bool(local & dispatcher.backlogged))


def serve(home: Home) -> None:
    """The background process that the hook wakes. It leaves after two idle seconds."""
    engine, woken_at = Engine(home), time.monotonic()
    wake.woken(0)
    while True:
        outlook = engine.advance()
        if outlook.stocked:  # results that come in meanwhile share a round
            time.sleep(BATCH_FOR)
        if wake.woken(min(outlook.timer, 1.0)) or outlook.watch:
            woken_at = time.monotonic()
        elif time.monotonic() - woken_at >= LINGER and wake.may_exit():
            return
