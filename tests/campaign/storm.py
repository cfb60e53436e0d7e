"""Runs work under random faults, and checks the promises: python -m tests.campaign.storm [RUNS] [FAULTS] [SEED]

A fourth argument, postgresql or mariadb, runs it on a server of its own.
"""

import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress

from tests.campaign.audit import SLOTS, Campaign
from tests.support.harness import Site, kill, until
from tests.support.servers import server_of
from tsbridge import InvalidInput
from tsbridge.db import locks
from tsbridge.db.backend import connection
from tsbridge.db.models import Run
from tsbridge.runner import processes

# Each kind with its weight.
WORK = {
    "schedule": 4,
    "one-off": 5,
    "retry": 3,
    "batch": 2,
    "nice caller": 1,
    "locked": 3,
    "window": 1,
    "file": 2,
    "report": 1,
    "double click": 1,
    "ruled": 2,
    "backup": 3,
    "hurried": 1,
    "vandal": 1,
    "few": 2,
    "all": 2,
    "cancel": 4,
    "pause": 1,
    "ack": 2,
    "advice": 5,
}
FAULTS = {
    "worker": 8,
    "hook": 4,
    "background": 6,
    "waiter": 4,
    "server": 3,
    "client": 4,
    "tick": 6,
    "socket": 2,
    "lock": 2,
    "eight ticks": 1,
    "reboot": 1,
}
MOST_UNFINISHED = 40
TICK_EVERY = 1.0


class Storm(Campaign):
    def __init__(self, site, seed, work=WORK, faults=FAULTS):
        super().__init__(site)
        self.chance = random.Random(seed)
        self.faults = Counter()
        self._work_weights = work
        self._fault_weights = faults
        self._advice = []  # the latest few commands that `status` has suggested
        self._ticks = []
        self._ticked_at = 0
        site.tick()
        site.api.set_slots("stuck", 1)
        self._hung = site.submit(site.gate(), queue="stuck", warn_after="1s", retries=1000, retry_delay="0s")

    def _choose(self, weights):
        return self.chance.choices(list(weights), list(weights.values()))[0]

    def add_work(self, unfinished):
        queue = self.chance.choice(list(SLOTS))
        match self._choose(self._work_weights):
            case "schedule":
                self.make_due(queue)
            case "one-off":
                self.submit(queue, self.chance.choice(["slow", "slow", "short"]))
            case "retry":
                self.submit(queue, "slow", retries=2, retry_delay="0.1s")
            case "batch":
                self.submit_batch(queue, self.chance.choices(["short", "long", "flood"], [30, 2, 1], k=15))
            case "locked":
                self.submit(queue, "locked", lock="disk", retries=1, retry_delay="0.1s")
            case "file":
                self.put_a_file()
            case "report":
                self.make_due("report")
            case "double click":
                self.submit_with_key(queue, key=str(self.chance.randrange(5)))
            case "window":
                self.submit(queue, "short", window="00:00-24:00")
            case "nice caller":
                self._submit_nicely(queue)
            case "cancel":
                if runs := [run for run in unfinished if run != self._hung]:
                    self.cancel(self.chance.choice(runs))
            case "pause":
                self.site.api.pause(queue=queue, duration="1s")
            case "ack":
                for run in self.site.api.history(open=True, limit=1):
                    with suppress(InvalidInput):  # its retry has failed meanwhile
                        self.site.api.ack(run.job or run.id)
            case "advice":
                self._follow_advice()
            case chain:
                self.run(chain)

    def _follow_advice(self):
        """One suggestion of `status` at once, and one that may be old or have been followed already."""
        fresh = [each.remedy for group in self.site.api.status().open_failures for each in group.latest]
        if not fresh:
            return
        self._advice = [*self._advice[-10:], self.chance.choice(fresh)]
        for remedy in (self._advice[-1], self.chance.choice(self._advice)):
            verb, run = remedy.split()
            with suppress(InvalidInput):  # such as while its retry is being cancelled
                self.repeat(verb, int(run), force=self.chance.random() < 0.25)

    def _submit_nicely(self, queue):
        """The caller has no TSBRIDGE_HOME, so an imitated reboot spares it."""
        keys = self.work(queue, "short") | {"alert": "always"}
        script = f"import os, tsbridge; os.nice(5); print(tsbridge.Bridge({str(self.site.home)!r}).submit(**{keys}))"
        self.asked.add(int(subprocess.check_output([sys.executable, "-c", script], cwd=self.site.dir)))

    def _running_ticks(self):
        self._ticks = [tick for tick in self._ticks if tick.poll() is None]
        return self._ticks

    def _start_ticks(self, count):
        self._ticked_at = time.monotonic()
        for _ in range(count):
            self._ticks.append(self.site.start("tick", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))

    def strike(self):
        fault = self._choose(self._fault_weights)
        if self._strike(fault):
            self.faults[fault] += 1

    def _strike(self, fault):
        """Say whether there was a victim."""
        match fault:
            case "socket":
                socket = self.site.home / "sockets" / self.chance.choice(list(SLOTS))
                existed = socket.exists()
                socket.unlink(missing_ok=True)
                return existed
            case "lock":
                with self.site.session(), locks.all_hosts():
                    time.sleep(self.chance.random() / 2)
            case "hook":
                return self._kill_a_hook()
            case "eight ticks":
                self._start_ticks(8)
            case "reboot":
                self.site.reboot()
                self.note("reboot")
            case "waiter":  # while there is work, only a tick leaves one that is still waiting
                self.site.tick(code=None)
                return self._kill_one(self.site.processes("waiter"))
            case "tick":
                self._start_ticks(1)
                time.sleep(self.chance.random() * 0.3)
                return self._kill_one(self._running_ticks())
            case _:
                return self._kill_one(self.site.processes(fault))
        return True

    def _kill_one(self, victims):
        if victims:
            kill([self.chance.choice(victims)])
        return bool(victims)

    def _kill_a_hook(self):
        """A hook lives for milliseconds, so watch the clients' children for one."""
        clients = [client.pid for client in self.site.processes("client")]
        give_up = time.monotonic() + 0.3
        while time.monotonic() < give_up:
            for child in b" ".join(processes.read(pid, f"task/{pid}/children") for pid in clients).split():
                if b"bin/on_finish" in processes.read(int(child), "cmdline"):
                    processes.send(int(child), signal.SIGKILL)
                    return True
        return False

    def made(self):
        with self.site.session():
            return Run.select().count()

    def blow(self, runs, faults):
        """Until there have been this many runs and faults in all."""
        while (made := self.made()) < runs or self.faults.total() < faults:
            unfinished = self.unfinished()
            if len(unfinished) < MOST_UNFINISHED:
                self.add_work(unfinished)
            if time.monotonic() - self._ticked_at > TICK_EVERY and not self._running_ticks():
                self._start_ticks(1)
            if self.faults.total() < faults * min(1, made / runs):
                self.strike()
            time.sleep(self.chance.random() * 0.05)

    def die_down(self):
        """Only tick, until all has ended that can."""
        for tick in self._ticks:
            tick.wait()
        self.site.tick(code=None)  # for the last files
        self._tick_until(self._has_died_down)

    def _has_died_down(self):
        with suppress(InvalidInput):  # none is open
            self.site.api.ack("load")  # or else the report would wait for ever
        return self.unfinished() == [self._hung] and not self.has_undelivered_alerts()

    def calm(self):
        """End the storm, and return the breaches."""
        self.die_down()
        # Promise 8: the run that has hung all along is reported, whatever has been killed.
        self._tick_until(lambda: any(alert["kind"] == "overdue" for alert in self.site.alerts()))
        self._tick_until(lambda: not self.site.api.status().ok)
        self.site.release()
        self._tick_until(lambda: not self.unfinished() and not self.has_undelivered_alerts())
        return self.breaches(may_lose=self.faults["worker"] + self.faults["reboot"] * sum(SLOTS.values()))

    def _tick_until(self, condition):
        until(lambda: self.site.tick(code=None) and condition(), timeout=180)


def main(runs=2000, faults=300, seed=1, database="sqlite"):
    with tempfile.TemporaryDirectory() as folder, server_of(database) as new_url:
        site = Site(folder, db=new_url())
        try:
            storm = Storm(site, int(seed))
            storm.blow(int(runs), int(faults))
            breaches = storm.calm()
        finally:
            connection.close()
            site.close()
    print(f"{len(storm.runs)} runs; attempts: {dict(storm.states)}")
    reports = Counter(str(run.state) for run in storm.runs.values() if run.job == "report")
    print(f"runs with `after`: {dict(reports)}")
    print(f"{storm.faults.total()} faults: {dict(storm.faults)}")
    print("\n".join(breaches) or "No promise was broken.")
    return bool(breaches)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
