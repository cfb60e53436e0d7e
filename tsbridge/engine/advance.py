"""Advancing: the one function through which every run moves on, whether the tick, the hook or a person calls it.

A round reads the tickets and receipts; then, in one transaction, records results, makes due runs, stops what must
stop, moves chains on and writes new tickets; and only then enqueues them. It may be killed at any point and run
again, so recovery is the ordinary path.
"""

import time
from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

from peewee import fn

from tsbridge.engine import alerts, collect, runs
from tsbridge.engine.dispatch import Dispatcher
from tsbridge.engine.round import Round
from tsbridge.engine.session import session
from tsbridge.spool import wake
from tsbridge.spool.home import Home
from tsbridge.store.models import Run, tuples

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
        self._surveyed: dict[str, float] = {}
        self._signalled: set[str | None] = set()
        self._installed = not home.create

    def advance(self, thorough: bool = False, also: Callable[[Round], object] | None = None) -> Outlook:
        """A `thorough` round questions the spoolers now. `also` runs in the transaction, once results are in."""
        with session(self.home) as host, self.home.lock("advance"):
            if not self._installed:  # tsbridge or Python may have been upgraded since the launchers were written
                self.home.install()
                self._installed = True
            round = Round(self.home, host, time.time())
            if thorough:
                for queue in round.queues.values():
                    queue.retry_at = 0
            records = collect.gather(round, cache(lambda queue: self._survey(round, queue, thorough)))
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
            _record_errors(round)
            return _outlook(round, dispatcher)

    def _survey(self, round: Round, queue: str, thorough: bool) -> Collection[str] | None:
        spooler, now = round.spooler(queue), time.monotonic()
        due = thorough or now - self._surveyed.setdefault(queue, now) >= spooler.patience
        if due and not round.resting(round.queue(queue)):
            self._surveyed[queue] = now
            with round.asking(queue):
                return spooler.held()
        return None

    def _work(self, round: Round, dispatcher: Dispatcher, name: str, thorough: bool) -> None:
        """What needs the queue's spooler, now that the decisions are committed."""
        queue, spooler = round.queues[name], round.spooler(name)
        active = [run for run in dispatcher.active if run.queue == name and run.token]
        if batch := dispatcher.handed.get(name):
            dispatcher.enqueue(name, batch)
        if round.resting(queue):
            return
        with round.asking(name):
            for run in active:
                if run.stop and run.stop != "missed" and run.token not in self._signalled:
                    spooler.stop(str(run.token))
                    self._signalled.add(run.token)
            if not batch:
                spooler.fit()
                running = sum(run.state == "running" for run in active)
                if queue.error or (thorough and spooler.local and running < min(len(active), spooler.slots)):
                    spooler.check()  # a run waits beside a free slot: the server may hang, or have the wrong slots


def _settle(round: Round, dispatcher: Dispatcher) -> None:
    """Do all that needs no spooler. One change can lead to another, so go on until nothing does."""
    here = Run.host == round.host.name
    Run.update(waits="slot", not_before=None).where(Run.not_before <= round.now, here).execute()
    working = [name for name, queue in round.queues.items() if not queue.paused]
    while True:
        expired = list(Run.select().where(Run.expires_at <= round.now, here).limit(500))
        for run in expired:
            _expire(round, run)
        moved = bool(round.chains)
        while round.chains:
            from tsbridge.engine import chains

            chain, ended = round.chains.popitem()
            chains.steps_ended(round, Run.get_by_id(chain), ended)
        ready = dispatcher.ready(100, Run.slotless == True, Run.queue << working)  # noqa: E712
        for run in ready:
            from tsbridge.engine import chains

            chains.begin(round, run)
        if not (expired or moved or ready):
            return


def _expire(round: Round, run: Run) -> None:
    if run.state == "pending" or (run.state == "queued" and round.take_back(run)):
        run.ts_id = None
        runs.finish(round, run, runs.End(run.stop) if run.stop else runs.End("missed", reason=runs.LATE))
    elif run.state == "running" and run.slotless:
        from tsbridge.engine import chains

        chains.expire(round, run)
    else:  # it has started: a deadline no longer counts, and a stop is for its worker to carry out
        run.change(expires_at=None)


def _record_errors(round: Round) -> None:
    for name, queue in round.queues.items():
        if error := round.errors.get(name):
            with round.transaction():
                queue.change(error=error, retry_at=time.time() + round.spooler(name).patience)
                text = f"{error}\nIts runs wait, and go on by themselves once this is mended."
                alerts.notice(round, f"queue {name}", f"the queue {name} cannot be served", text)
        elif queue.error and not round.resting(queue):
            queue.change(error=None, retry_at=0)


def _outlook(round: Round, dispatcher: Dispatcher) -> Outlook:
    here = Run.host == round.host.name
    soon = [
        Run.select(fn.MIN(time)).where(time < round.now + NEXT_TICK, here) for time in (Run.not_before, Run.expires_at)
    ]
    timer = min((at for (at,) in tuples(soon[0] + soon[1]) if at is not None), default=float("inf")) - time.time()
    out = [run for run in dispatcher.active if run.token] + [
        run for batch in dispatcher.handed.values() for run in batch
    ]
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
