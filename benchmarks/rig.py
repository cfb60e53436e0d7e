"""Scratch homes, big histories and timers for the benchmarks."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from harness import COMMAND, Site

from tsbridge.db import connection as database
from tsbridge.db.models import Attempt, Run, Tally, db, insert_rows
from tsbridge.scheduler import states as runs

JOB = ["/bin/sh", "-c", "echo ok"]


@contextmanager
def scratch(slots=2, url=None):
    with tempfile.TemporaryDirectory() as folder:
        site = Site(folder, db=url).open()
        try:
            site.cli("queue", "default", "--slots", slots)
            yield site
        finally:
            database.close()
            site.close()


def timed(work):
    begun = time.perf_counter()
    work()
    return (time.perf_counter() - begun) * 1000


def alternate(rounds, **contenders):
    """Each contender returns a figure. They take turns, and each gets its median."""
    figures = [[contender() for contender in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*figures, strict=True)), strict=True))


def process(*argv, env=None):
    return lambda: timed(lambda: subprocess.run(list(map(str, argv)), env=env, check=True, capture_output=True))


def command(site, *arguments):
    return process(COMMAND, *arguments, env=site.env)


def jobs_file(count, cron=lambda n: f"{n % 60} {n % 24} 29 2 *"):
    return "".join(f'[jobs.j{n}]\ncron = "{cron(n)}"\ncommand = "echo ok"\n' for n in range(count))


def line_of_steps(count):
    rules = [
        ("TRUE", "START s0"),
        *((f"s{n} COMPLETED", f"START s{n + 1}") for n in range(count - 1)),
        (f"s{count - 1} COMPLETED", "END"),
    ]
    return {"steps": {f"s{n}": JOB for n in range(count)}, "rules": [{"when": when, "do": do} for when, do in rules]}


def add_history(site, count, jobs=200):
    """Ended runs, a second apart up to now, with their attempts. One in a hundred failed."""
    first = time.time() - count
    with site.session() as host, db.atomic():
        row = runs.pending(host.name, {"command": "echo ok"}, 0, 0) | {"waits": None}

        def end(n):
            failed = n % 101 == 0
            return {
                "state": "failed" if failed else "succeeded",
                "exit_code": int(failed),
                "started_at": first + n,
                "ended_at": first + n + 0.5,
            }

        insert_rows(Run, (row | end(n) | {"job": f"j{n % jobs}", "due_at": first + n} for n in range(count)))
        insert_rows(Attempt, (end(n) | {"run": n + 1, "number": 1, "size": 3, "output": b"ok\n"} for n in range(count)))
        latest = Run.select().order_by(Run.id.desc()).limit(jobs)
        tally = {"host": host.name, "recent": ["succeeded"] * 10, "streak": [], "last_success": first + count}
        insert_rows(Tally, [tally | {"subject": run.job, "last": run.summary} for run in latest])
