"""Scratch homes, big histories and timers for the benchmarks."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from tests.support.harness import COMMAND, Site
from tsbridge.db.alert_models import LastRun, new_stats
from tsbridge.db.backend import connection
from tsbridge.db.fields import db
from tsbridge.db.models import Attempt, Run
from tsbridge.db.statements import insert_all
from tsbridge.jobs.definitions import Definition
from tsbridge.states import Origin, State

JOB = ["/bin/sh", "-c", "echo ok"]


@contextmanager
def scratch(slots=2, url=None):
    with tempfile.TemporaryDirectory() as folder:
        site = Site(folder, db=url).open()
        try:
            site.cli("queue", "default", "--slots", slots)
            site.tick()
            yield site
        finally:
            connection.close()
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


def line_of_after(count):
    return {"steps": {f"s{n}": {"command": JOB, "after": [f"s{n - 1}"] if n else []} for n in range(count)}}


def add_history(site, count, jobs=200):
    """Ended runs, a second apart up to now, with their attempts. One in a hundred failed."""
    first = time.time() - count

    def end(n):
        failed = n % 101 == 0
        return {
            "state": State.FAILED if failed else State.SUCCEEDED,
            "exit_code": int(failed),
            "started_at": first + n,
            "ended_at": first + n + 0.5,
        }

    with site.session() as host, db.atomic():
        definition = Definition.load({"command": "echo ok"})
        same = {"host": host.name, "origin": Origin.SCHEDULE, "definition": definition, "queue": "default"}
        insert_all(Run(**same, **end(n), job=f"j{n % jobs}", due_at=first + n) for n in range(count))
        insert_all(Attempt(**end(n), run=n + 1, number=1, size=3, output=b"ok\n") for n in range(count))
        for run in Run.select().order_by(Run.id.desc()).limit(jobs):
            stats = new_stats(host.name, run.job)
            stats.recent = ["succeeded"] * 10
            stats.durations = [0.5] * 20
            stats.last = LastRun(run.id, run.state, run.exit_code, run.ended_at, run.duration)
            stats.last_success = run.ended_at
            stats.save()
