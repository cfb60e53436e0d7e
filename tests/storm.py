"""Runs work under random faults, and compares the commands' own ledger with the database.

python tests/storm.py [RUNS] [FAULTS] [SEED]
"""

import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing

from harness import Site, kill, until

from tsbridge.db import connection as database
from tsbridge.db.models import Attempt, Job, Run
from tsbridge.jobs.policies import FAILURES, UNFINISHED
from tsbridge.runner import processes

SLOTS = {"default": 1, "two": 2, "three": 3}
WORK = """
me="$TSBRIDGE_RUN $TSBRIDGE_ATTEMPT"
echo "start $me $1" >> ledger
echo "$me"
sleep 0.$((TSBRIDGE_RUN % 4))
code=$(( (TSBRIDGE_RUN + TSBRIDGE_ATTEMPT) % 9 ? 0 : TSBRIDGE_RUN % 100 + 1 ))
echo "end $me $code" >> ledger
exit $code
"""
RULES = [
    {"when": "TRUE", "do": "START a, b"},
    {"when": "a COMPLETED AND b COMPLETED", "do": "START c"},
    {"when": "c COMPLETED", "do": "END c.ERROR_CODE"},
]


class Storm:
    def __init__(self, site, seed):
        self.site, self.chance = site, random.Random(seed)
        self.faults, self.made, self.due_times, self.ticks = Counter(), 0, Counter(), []
        program = site.program("work", WORK)
        self.work = {queue: {"command": [str(program), queue], "queue": queue} for queue in SLOTS}
        site.open().listen()
        for queue, slots in SLOTS.items():
            site.cli("queue", queue, "--slots", slots)
            site.define(queue, **self.work[queue], cron="@yearly", alert="always")
        site.define(
            "chain",
            steps=dict(zip("abc", self.work.values(), strict=True)),
            rules=RULES,
            alert="always",
            overlap="allow",
        )

    def add_work(self):
        kind, queue = (
            self.chance.choice(["schedule", "chain", "retry", "one-off", "one-off"]),
            self.chance.choice(list(SLOTS)),
        )
        if kind == "schedule":  # as if its time had come
            with self.site.session():
                now = time.time()
                self.due_times[queue] += Job.update(next_due=now).where(Job.name == queue, Job.next_due > now).execute()
            self.tick(1)
        elif kind == "chain":
            self.site.api.run("chain")
        else:
            retries = {"retries": 2, "retry_delay": "0.1s"} if kind == "retry" else {}
            self.site.submit(**self.work[queue], alert="always", **retries)
        self.made += 4 if kind == "chain" else kind != "schedule"

    def tick(self, count):
        self.ticks = [tick for tick in self.ticks if tick.poll() is None]
        if count > 1 or not self.ticks:
            self.ticks += [
                self.site.start("tick", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for _ in range(count)
            ]

    def strike(self):
        kinds = ["worker", "hook", "background", "server", "waiter", "tick", "socket", "lock", "eight ticks", "reboot"]
        fault = self.chance.choices(kinds, [6, 6, 6, 3, 4, 6, 2, 2, 1, 1])[0]
        if fault == "socket":
            if not (sockets := sorted((self.site.home / "sockets").glob("*[!r]"))):
                return
            self.chance.choice(sockets).unlink(missing_ok=True)
        elif fault == "lock":
            with closing(sqlite3.connect(self.site.home / "tsbridge.db", timeout=60, isolation_level=None)) as other:
                other.execute("BEGIN IMMEDIATE")
                time.sleep(self.chance.random())
        elif fault == "hook":
            if not self.kill_a_hook():
                return
        elif fault == "eight ticks":
            self.tick(8)
        elif fault == "reboot":
            self.site.reboot()
            with open(self.site.dir / "ledger", "a") as ledger:
                ledger.write("reboot\n")
        else:
            victims = (
                [tick for tick in self.ticks if tick.poll() is None] if fault == "tick" else self.site.processes(fault)
            )
            if not victims:
                return
            kill([self.chance.choice(victims)])
        self.faults[fault] += 1

    def kill_a_hook(self):
        """A hook lives for milliseconds, so watch the waiters' children for one."""
        waiters, give_up = [waiter.pid for waiter in self.site.processes("waiter")], time.monotonic() + 0.5
        while time.monotonic() < give_up:
            for child in b" ".join(processes.read(pid, f"task/{pid}/children") for pid in waiters).split():
                if b"bin/on_finish" in processes.read(int(child), "cmdline"):
                    processes.send(int(child), processes.SIGKILL)
                    return True
        return False

    def unfinished(self):
        with self.site.session():
            return Run.select().where(Run.state << UNFINISHED).count()

    def blow(self, runs, faults):
        while self.made + self.due_times.total() < runs or self.faults.total() < faults:
            if self.unfinished() < 40:
                self.add_work()
            elif self.chance.random() < 0.1:
                self.tick(1)
            if self.faults.total() < faults * (self.made + self.due_times.total()) / runs:
                self.strike()
            time.sleep(self.chance.random() * 0.05)
        for tick in self.ticks:
            tick.wait()
        until(lambda: self.site.tick(code=None) and not self.unfinished(), timeout=180)
        until(lambda: self.site.tick(code=None) and not self.site.processes("waiter"))

    def breaches(self):
        starts, ends, active = Counter(), {}, {}
        for word, *rest in map(str.split, self.site.lines("ledger")):
            if word == "reboot":
                active.clear()
            elif word == "end":
                ends[key := (int(rest[0]), int(rest[1]))] = int(rest[2])
                active.pop(key, None)
            else:
                starts[key := (int(rest[0]), int(rest[1]))] += 1
                active[key] = rest[2]
                if list(active.values()).count(rest[2]) > SLOTS[rest[2]]:
                    yield f"slots exceeded: {active}"
        yield from (f"started twice: {key}" for key, count in starts.items() if count > 1)
        alerted = {alert["run"] for alert in self.site.alerts()}
        with self.site.session():
            runs = {run.id: run for run in Run.select()}
            attempts = [attempt for attempt in Attempt.select() if not runs[attempt.run].slotless]
        self.states = Counter(attempt.state for attempt in attempts)
        for attempt in attempts:
            key = attempt.run, attempt.number
            if attempt.state != "lost" and (attempt.exit_code, bytes(attempt.output)) != (
                ends.get(key),
                b"%d %d\n" % key,
            ):
                yield f"wrong result: {key}"
        recorded = Counter((attempt.run, attempt.number) for attempt in attempts)
        wanted = Counter(
            (run.id, number + 1) for run in runs.values() if not run.slotless for number in range(run.attempt)
        )
        if recorded != wanted or starts.keys() - recorded.keys() or len(runs) != self.made + self.due_times.total():
            yield "forgotten: the runs, the attempts and the ledger do not add up"
        if self.states["lost"] > self.faults["worker"] + self.faults["reboot"] * sum(SLOTS.values()):
            yield "more were lost than were killed"
        yield from (
            f"no alert: {run.id}"
            for run in runs.values()
            if run.state in FAILURES and not run.parent and run.id not in alerted
        )


def main(runs=2000, faults=300, seed=1):
    with tempfile.TemporaryDirectory() as folder:
        storm = Storm(site := Site(folder), seed)
        try:
            storm.blow(runs, faults)
            breaches = list(storm.breaches())
        finally:
            database.close()
            site.close()
    print(f"{storm.made + storm.due_times.total()} runs; attempts: {dict(storm.states)}")
    print(f"{storm.faults.total()} faults: {dict(storm.faults)}")
    print("\n".join(breaches) or "No promise was broken.")
    return bool(breaches)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
