"""The end-to-end test of `doctor`: it runs one command through the scheduler, ts and the hook.

The caller only writes the row and wakes the waiter, so the tick's surroundings are tried, and not the caller's.
The command has a queue of its own, so that it does not wait behind a long job, and it leaves no trace.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from tsbridge.db import locks
from tsbridge.db.access import ensure_queue, open_home
from tsbridge.db.holds import PROBE_QUEUE
from tsbridge.db.models import Attempt, Queue, Run
from tsbridge.db.statements import insert
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.runner import receipts, records, tickets, wakeup
from tsbridge.runner.receipts import ExitReceipt
from tsbridge.scheduler.triggers import new_runs
from tsbridge.spoolers.ts import Ts
from tsbridge.states import UNFINISHED, Origin, State, result_in_words
from tsbridge.text import span

PATIENCE = 15
HOOK_PATIENCE = 10
PROBE = Definition.load({"command": "true", "cwd": "/", "queue": PROBE_QUEUE, "alert": "never"})


def check(home: Home) -> str:
    with home.lock("doctor"):
        begun = time.monotonic()
        try:
            _wait_for(home, _send(home))
            _try_hook(home)
        finally:
            _clear(home)
    took = span(time.monotonic() - begun)
    return f"a round trip through the background process, ts, a worker and the hook took {took}"


def _send(home: Home) -> Run:
    with open_home(home) as host:
        ensure_queue(host.name, PROBE_QUEUE)
        now = home.now()
        run = new_runs.new_run(host.name, PROBE, Origin.ONE_OFF, now, now)
        run.batch = PROBE_QUEUE  # by which an index finds it again
        insert(run)
    wakeup.wake(home.path)
    return run


def _wait_for(home: Home, run: Run) -> None:
    give_up = time.monotonic() + PATIENCE
    while run.state in UNFINISHED:
        error = home.last_error()
        if error and error[0] >= run.due_at:
            raise Unavailable(f"the background process failed: {error[1].strip().splitlines()[-1]}")
        if time.monotonic() > give_up:
            raise Unavailable(_why_stuck(home, run))
        time.sleep(0.01)
        with open_home(home) as host:
            run = Run.get(Run.id == run.id)
            if refusal := ensure_queue(host.name, PROBE_QUEUE).error:
                raise Unavailable(f"the background process cannot use ts: {refusal}")
    if run.state != State.SUCCEEDED:
        result = result_in_words(run.state, run.exit_code, run.signal, run.reason)
        raise Unavailable(f"the command `true` ended as {result}; reinstall tsbridge, and run `tsbridge init`")


def _why_stuck(home: Home, run: Run) -> str:
    if run.state == State.PENDING:
        return "the background process did not answer; the next tick starts it afresh, and so does `tsbridge init`"
    return f"ts did not run the worker; check that programs in {home.path}/bin may run, and reinstall tsbridge"


def _try_hook(home: Home) -> None:
    """A worker reports for itself, so the hook needs a trial of its own. The lock keeps its receipt from the cycle."""
    worker = tickets.new_worker(PROBE_QUEUE)
    with home.cycle_lock():
        for token in _of_probe(tickets.stages(home.path)):
            tickets.discard(home.path, token)
        list(_spooler(home).enqueue({worker: "doctor"}))
        give_up = time.monotonic() + HOOK_PATIENCE
        try:
            while worker not in _receipts(home).values():
                if time.monotonic() > give_up:
                    raise Unavailable(f"ts did not run the hook; check that {home.path}/bin/on_finish may run")
                time.sleep(0.005)
        finally:
            for name in _receipts(home):
                records.remove(f"{home.path}/receipts/{name}")


def _receipts(home: Home) -> dict[str, str]:
    """The probe's workers that have ended, by their receipts' names."""
    of_workers = {name: each for name, each in receipts.load(home.path).items() if isinstance(each, ExitReceipt)}
    return {name: each.worker for name, each in of_workers.items() if _of_probe([each.worker])}


def _of_probe(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{PROBE_QUEUE}.")]


def _spooler(home: Home) -> Ts:
    return Ts(home, PROBE_QUEUE, QueueDefinition())


def _clear(home: Home) -> None:
    """This also takes what an interrupted `doctor` has left."""
    with open_home(home) as host, home.cycle_lock():
        for name in _of_probe(os.listdir(f"{home.path}/tickets")):
            records.remove(f"{home.path}/tickets/{name}")
        runs = [run.id for run in Run.select(Run.id).where(Run.batch == PROBE_QUEUE, Run.host == host.name)]
        with locks.all_hosts():
            Attempt.delete().where(Attempt.run << runs).execute()
            Run.delete().where(Run.id << runs).execute()
            Queue.delete().where(Queue.name == PROBE_QUEUE, Queue.host == host.name).execute()
        if os.path.exists(f"{home.path}/sockets/{PROBE_QUEUE}"):
            with suppress(Unavailable):  # The round trip has said what is wrong with ts.
                _spooler(home).shut_down()
        records.remove(f"{home.path}/slots/{PROBE_QUEUE}")
