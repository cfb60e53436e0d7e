"""A whole home in one process, with a clock that tests move and a spooler that starts nothing.

Its workers claim real tickets and write real records, so all of the scheduler runs as it does in earnest. A command
starts as soon as a slot is free, and runs until the test calls `finish`.
"""

import contextlib
import fcntl
import io
import itertools
import json
import os
import sqlite3
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import tsbridge
from tests.support.harness import Api
from tsbridge import sizes
from tsbridge.db.access import open_home
from tsbridge.db.alert_models import Alert
from tsbridge.db.backend import connection
from tsbridge.db.fields import db
from tsbridge.home import Home
from tsbridge.monitor.alerts import send
from tsbridge.runner import claims, processes, tickets, wakeup
from tsbridge.runner.command import Execution
from tsbridge.scheduler import tick
from tsbridge.scheduler.chains import driver
from tsbridge.scheduler.cycle import Scheduler
from tsbridge.spoolers.protocol import Spooler, SpoolerEntry

BEGINNING = datetime(2026, 3, 2, 12, 0, 30, tzinfo=UTC).timestamp()  # a Monday

# How a command can end, other than by itself
BY_GUARD = tickets.NOT_WANTED  # the code is that of its `only_if`
TIMED_OUT = tickets.TIMED_OUT
STOPPED = tickets.SIGNALLED
KILLED = "killed"  # with its worker


def use_small_sizes(monkeypatch, size):
    """Set every cap, page and part to this size, so that a few runs are a pile."""
    for name in [name for name in vars(sizes) if name.isupper()]:
        monkeypatch.setattr(sizes, name, size)
    monkeypatch.setattr(FakeSpooler, "lookahead", size)


class FakeSpooler(Spooler):
    lookahead = 32
    poll_interval = 1.0
    needs_polling = False
    lock_proves_life = True
    keeps_places = False

    def __init__(self, rig, queue):
        super().__init__(rig.home, queue.name, queue.definition)
        self.rig = rig

    def find(self):
        return "fake"

    def check(self):
        if self.rig.refusal:
            raise tsbridge.Unavailable(self.rig.refusal)
        return "fake"

    def may_share(self, definition):
        return True

    def terms(self, ts_id, is_shared):
        return tickets.Terms(ts_id=ts_id, at_home=False, inherit=(), lifetime=10 if is_shared else 0)

    def sync_slots(self):
        self.rig.slots[self.queue] = self.slots

    def enqueue(self, labels):
        self.check()
        for worker in labels:
            self.rig.enqueued.append(worker)
            yield next(self.rig.ts_ids)

    def poll(self, workers):
        working = {work.worker: SpoolerEntry() for work in [*self.rig.work.values(), *self.rig.idle]}
        return dict.fromkeys(self.rig.enqueued, self.rig.entry) | working

    def remove(self, workers):
        self.rig.enqueued = [worker for worker in self.rig.enqueued if worker not in workers]

    def stop(self, claim):
        self.rig.stopping += [run for run, work in self.rig.work.items() if work.worker == claim.worker_token]


class Work:
    """One worker, with the command that it has started."""

    def __init__(self, worker, ticket, started):
        self.worker = worker
        self.ticket = ticket
        self.command = ticket.commands[0]
        self.started = started
        self.run = self.command.run
        self.printed = b""
        self.listed = b""  # by a `for_each`, on its standard output
        self.ended = self.code = self.cause = None

    @cached_property
    def env(self):
        """All the variables that the command has."""
        return Pretence(self)._environment({})


class Pretence(Execution):
    """All that a worker does around a command, such as masking it and reading its outputs, but with no process."""

    def __init__(self, work):
        super().__init__(work.command, work.ticket, events=None, announce=None)
        self.work = work

    def _keep_output_safe(self, output):
        pass

    def _run_guard_and_command(self, env, output):
        output.write(self.work.printed)
        if self._list:
            self._list.write(self.work.listed)
        self._result.code = self.work.code
        self._result.cause = self.work.cause


class Rig:
    def __init__(self, folder):
        self.dir = Path(folder)
        self.now = BEGINNING
        self.refusal = None  # set it, and the spooler refuses new workers with these words
        self.frozen = False  # set it, and the spooler starts no worker
        self.obeys_stops = True  # clear it, and a command that is asked to stop runs on
        self.entry = SpoolerEntry()  # what the spooler says of a worker that waits
        self.most_cycles = 1000  # in a row; more than these mean that the scheduler spins
        self.printed = ""  # by ticks
        self.started = []  # the id of each run whose command was started, in order
        self.work = {}  # by run
        self.events = []  # ("start" or "end", the Work), in order
        self.channels = {}  # the lock of each one that the rig serves
        self.idle = []  # the Work of each worker that waits for the scheduler's answer
        self.enqueued = []
        self.stopping = []
        self.slots = {}
        self.ts_ids = itertools.count()
        self.home = Home(str(self.dir / "home"), clock=lambda: self.now)
        self.home.open()
        self.home.save(env={"PATH": f"{self.dir}/bin:/usr/bin:/bin"})
        self.program("logger", f'cat >> "{self.dir}/syslog"')
        wakeup.note_tick(self.home.path)  # so that those who ring start nothing
        self.api = Api(self.home)
        driver.forget_cache()
        self.scheduler = Scheduler(self.home, self._spooler)

    def _spooler(self, home, queue):
        return FakeSpooler(self, queue)

    def program(self, name, script):
        path = self.dir / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def session(self):
        return open_home(self.home)

    def advance(self, seconds):
        """Move the clock, and nothing else."""
        self.now += seconds

    def tick(self, at=None):
        """Return what the tick printed."""
        self.now = at or self.now
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            tick.tick(self.home, self._spooler)
        self.printed += printed.getvalue()
        self.cycle()
        for name in self.channels:
            send.deliver(self.home, name)
        return printed.getvalue()

    def channel(self, name):
        """The keys of a channel that is served after each tick, in this process. It fails while `outage` exists."""
        if name not in self.channels:
            self.channels[name] = wakeup._open_pipe(f"{self.home.path}/wake/deliver.{name}")
            fcntl.flock(self.channels[name], fcntl.LOCK_EX)  # so that no process is started for it
        return {"command": f'test ! -e "{self.outage}" && cat >> "{self.dir}/{name}.jsonl"'}

    @property
    def outage(self):
        return self.dir / "outage"

    def received(self, channel):
        path = self.dir / f"{channel}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def cycle(self):
        """Run cycles and start workers until nothing changes."""
        wakeup.note_tick(self.home.path)
        while True:
            self._come_to_rest()
            if not self._stop_commands() and not self._start_workers():
                return

    def _come_to_rest(self):
        for _ in range(self.most_cycles):
            before = self._changes()
            if not self.scheduler.run_cycle().has_more:
                return
            assert self._changes() != before, "a cycle that changed nothing asks for another"
        raise AssertionError("the cycles do not come to rest")

    def _changes(self):
        with self.session():
            return getattr(db.connection(), "total_changes", object()), tickets.stages(self.home.path)

    def _stop_commands(self):
        runs = [run for run in dict.fromkeys(self.stopping) if run in self.work]
        self.stopping = []
        for run in runs if self.obeys_stops else ():
            self._end(run, code=-15, cause=STOPPED)
        return runs and self.obeys_stops

    def _start_workers(self):
        """A worker that was given no other ticket leaves, as it would after a moment."""
        answered, self.idle = self.idle, []
        for work in answered:
            work.ticket.close()
            self._take_ticket(work.worker)
        changed = bool(answered)
        for worker in [] if self.frozen else list(self.enqueued):
            queue = tickets.queue_of(worker)
            if sum(tickets.queue_of(work.worker) == queue for work in self.work.values()) < self.slots[queue]:
                self.enqueued.remove(worker)
                self._take_ticket(worker)
                changed = True
        return changed

    def _take_ticket(self, worker):
        own = tickets.stages(self.home.path, f"{worker}.")
        waiting = [token for token, stage in own.items() if stage == tickets.WAITING]
        if not waiting:
            return
        work = Work(worker, claims.claim(self.home.path, waiting[0], processes.identity(os.getpid())), self.now)
        work.ticket.add(tickets.Starting(run=work.command.run, time=self.now, marks={}))
        work.ticket.add(tickets.Closed())
        self.work[work.command.run] = work
        self.started.append(work.command.run)
        self.events.append(("start", work))

    def running(self):
        """The ids of the runs whose commands are running, in the order in which they started."""
        self.cycle()
        return list(self.work)

    def command(self, run):
        """What the worker of a running run was given."""
        self.cycle()
        return self.work[run].command

    def write(self, run, output=b"", outputs=None):
        """A running command prints something, and as a step appends to its file of outputs."""
        work = self.work[run]
        work.printed += output
        if outputs:
            with open(work.env["TSBRIDGE_OUTPUT"], "a") as file:
                file.writelines(f"{name}={value}\n" for name, value in outputs.items())

    def finish(self, run, code=0, output=b"", outputs=None, **fields):
        """End a run's command. `fields` are those of a `tickets.Result`, such as `cause`."""
        if run not in self.work:
            self.cycle()
        self.write(run, output, outputs)
        self._end(run, code, **fields)
        self.cycle()

    def list_items(self, run, *items):
        """A `for_each` command prints these, and succeeds."""
        self.work[run].listed = "".join(f"{item}\n" for item in items).encode()
        self.finish(run)

    def _end(self, run, code, cause=None, **fields):
        work = self._take(run, code, cause)
        result = Pretence(work).run({})
        for name, value in {"started": work.started, "ended": self.now, **fields}.items():
            setattr(result, name, value)
        work.ticket.add(result)
        work.ticket.finish(is_reusable=work.ticket.is_in_force() and not self.frozen)
        if work.ticket.terms.lifetime:
            self.idle.append(work)
        else:
            work.ticket.close()

    def _take(self, run, code, cause):
        work = self.work.pop(run)
        work.ended, work.code, work.cause = self.now, code, cause
        self.events.append(("end", work))
        return work

    def kill(self, run):
        """The run's worker and its command die."""
        self._take(run, None, KILLED).ticket.close()
        self.cycle()

    def power_off(self):
        """Every worker dies, the spooler forgets its line, and nothing notices until the next tick."""
        for run in list(self.work):
            self._take(run, None, KILLED).ticket.close()
        self.enqueued = []

    def back_up(self):
        """Copy the database, for `restore`."""
        self._copy(f"{self.home.path}/tsbridge.db", self.dir / "copy.db")

    def restore(self):
        self._copy(self.dir / "copy.db", f"{self.home.path}/tsbridge.db")
        driver.forget_cache()

    def _copy(self, source, target):
        connection.close()
        with contextlib.closing(sqlite3.connect(source)) as old, contextlib.closing(sqlite3.connect(target)) as new:
            old.backup(new)

    def drain(self):
        """Have every command succeed, until none is left."""
        while self.running():
            self.finish(next(iter(self.work)))

    def state(self, run):
        return self.api.get(run).state

    def runs(self, job=None):
        return list(self.api.history(job, limit=0))[::-1]

    def alerts(self):
        """Those that were raised, as their documented JSON, whatever became of them."""
        with self.session():
            return [vars(alert.payload) for alert in Alert.select().order_by(Alert.id)]

    def close(self):
        for work in [*self.work.values(), *self.idle]:
            work.ticket.close()
        for lock in self.channels.values():
            os.close(lock)
        connection.close()
