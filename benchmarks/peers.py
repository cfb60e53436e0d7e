"""The floor, GNU parallel, Huey and Prefect. Each runs the same job on two slots, and has its results checked."""

import os
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
from bench import JOB, timed

from tsbridge.home import Home
from tsbridge.spoolers import ts

HOOK = """#!{python} -IS
import os, sqlite3, sys
db = sqlite3.connect({db!r}, timeout=60, isolation_level=None)
db.execute("INSERT INTO results VALUES (?, ?, ?)", sys.argv[1:4])
if left := int(os.environ["STEPS_LEFT"]):
    os.closerange(3, 1024)
    os.execve({ts!r}, [{ts!r}, *{job!r}], os.environ | {{"STEPS_LEFT": str(left - 1)}})
"""
SH = os.environ | {"PARALLEL_SHELL": "/bin/sh"}
TASKS = """
import subprocess, time
from huey import SqliteHuey
huey = SqliteHuey(filename={db!r})

@huey.task()
def job(*previous):
    return subprocess.run({job!r}, capture_output=True).stdout

@huey.task()
def shell(command):
    done = subprocess.run(["/bin/sh", "-c", command], capture_output=True)
    return done.returncode, done.stdout

@huey.task()
def clock():
    return subprocess.run(["date", "+%s.%N"], capture_output=True).stdout
"""


class Floor:
    """ts, the bare command, and a `python -I -S` hook that inserts one SQLite row."""

    def __init__(self, stack, site):
        (home := Home(str(site.home))).open()
        self.ts, folder = ts.find(home)[0], site.dir
        self.db = stack.enter_context(closing(sqlite3.connect(folder / "floor.db", isolation_level=None)))
        self.db.executescript("PRAGMA journal_mode = wal; CREATE TABLE results (id, level, output)")
        (hook := folder / "hook").write_text(
            HOOK.format(python=sys.executable, db=str(folder / "floor.db"), ts=self.ts, job=JOB)
        )
        hook.chmod(0o755)
        self.env = {"TS_SOCKET": f"{folder}/floor", "TS_ONFINISH": str(hook), "TS_SLOTS": "2", "TMPDIR": str(folder)}
        stack.callback(subprocess.run, [self.ts, "-K"], env=self.env)

    def _run(self, enqueues, steps):
        def work():
            for _ in range(enqueues):
                subprocess.run(
                    [self.ts, *JOB], env=self.env | {"STEPS_LEFT": str(steps - 1)}, stdout=subprocess.DEVNULL
                )
            while self.db.execute("SELECT count(*) FROM results").fetchone()[0] < enqueues * steps:
                time.sleep(0.02)

        self.db.execute("DELETE FROM results")
        took = timed(work)
        assert {
            (level, Path(path).read_text()[-3:]) for level, path in self.db.execute("SELECT level, output FROM results")
        } == {("0", "ok\n")}
        return took / (enqueues * steps)

    def burst(self, count):
        return self._run(count, 1)

    def chain(self, count):
        return self._run(1, count)


def serve(stack, argv, **options):
    server = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    stack.callback(server.wait)
    stack.callback(server.terminate)
    return psutil.Process(server.pid)


def cpu_of(process):
    """In milliseconds, from the scheduler's own count, which is finer than clock ticks."""
    threads = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e6


def gnu_parallel(folder, count):
    log = folder / "joblog"
    argv = ["parallel", "--will-cite", "-j2", "--joblog", log]
    took = timed(lambda: subprocess.run(argv, input=b"echo ok\n" * count, env=SH, capture_output=True, check=True))
    assert [line.split("\t")[6] for line in log.read_text().splitlines()[1:]] == ["0"] * count
    return took / count


class Huey:
    """On SQLite, with two workers and otherwise its defaults."""

    def __init__(self, stack, folder):
        name = f"tasks{id(self)}"
        (folder / f"{name}.py").write_text(TASKS.format(db=str(folder / f"{name}.db"), job=JOB))
        sys.path.append(str(folder))
        self.tasks = __import__(name)
        self.process = serve(
            stack, [Path(sys.executable).with_name("huey_consumer"), f"{name}.huey", "-w", "2"], cwd=folder
        )

    def _wake(self):
        """Its workers poll less and less often while idle. A burst is timed without that wait."""
        for result in [self.tasks.job() for _ in range(2)]:
            result.get(blocking=True)

    def burst(self, count):
        """Huey has no call for many tasks, so they are enqueued one by one."""
        self._wake()
        got = []
        took = timed(
            lambda: got.extend(
                result.get(blocking=True, max_delay=0.02) for result in [self.tasks.job() for _ in range(count)]
            )
        )
        assert got == [b"ok\n"] * count
        return took / count

    def map(self, count):
        self._wake()
        got = []
        took = timed(lambda: got.extend(self.tasks.job.map(range(count)).get(blocking=True, max_delay=0.02)))
        assert got == [b"ok\n"] * count
        return took / count

    def work(self, commands):
        self._wake()
        got = []
        took = timed(
            lambda: got.extend(
                result.get(blocking=True, max_delay=0.02) for result in [self.tasks.shell(each) for each in commands]
            )
        )
        assert len(got) == len(commands)
        return took / len(commands)

    def files(self, inbox):
        """Huey watches no folder, so the caller lists it and enqueues a task for each file."""

        def work():
            results = [self.tasks.shell(f'cat "{path}"') for path in inbox.glob("*.csv")]
            got.extend(result.get(blocking=True, max_delay=0.02) for result in results)

        self._wake()
        got = []
        took = timed(work)
        assert got == [(0, b"ok\n")] * len(os.listdir(inbox))
        return took / len(got)

    def idle_cpu(self, seconds):
        """Milliseconds of CPU a minute, once its polling has slowed down."""
        time.sleep(45)
        before = cpu_of(self.process)
        time.sleep(seconds)
        return (cpu_of(self.process) - before) * 60 / seconds

    def chain(self, count):
        self._wake()
        pipeline, got = self.tasks.job.s(), []
        for _ in range(count - 1):
            pipeline = pipeline.then(self.tasks.job)
        took = timed(lambda: got.extend(self.tasks.huey.enqueue(pipeline).get(blocking=True, max_delay=0.02)))
        assert got == [b"ok\n"] * count
        return took / count

    def latency(self):
        asked = time.time()
        return (float(self.tasks.clock().get(blocking=True)) - asked) * 1000


class Prefect:
    """Its own server on loopback, and tasks in a flow. A task counts once the server has recorded it."""

    def __init__(self, stack: ExitStack, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        os.environ.update(PREFECT_HOME=str(folder / "prefect"), PREFECT_API_URL=f"http://127.0.0.1:{port}/api")
        os.environ.update(PREFECT_SERVER_ANALYTICS_ENABLED="false", DO_NOT_TRACK="1", PREFECT_LOGGING_LEVEL="ERROR")
        serve(stack, [Path(sys.executable).with_name("prefect"), "server", "start", "--no-ui", "--port", str(port)])
        import httpx
        import prefect
        from prefect.task_runners import ThreadPoolTaskRunner

        self.api = stack.enter_context(
            httpx.Client(base_url=os.environ["PREFECT_API_URL"], transport=httpx.HTTPTransport(retries=10), timeout=120)
        )
        job = prefect.task(name="job")(lambda item=None: subprocess.run(JOB, capture_output=True).stdout)
        flow = prefect.flow(name="benchmark", task_runner=ThreadPoolTaskRunner(max_workers=2))
        self.flows = {
            "burst": flow(lambda count: [future.result() for future in [job.submit() for _ in range(count)]]),
            "map": flow(lambda count: job.map(list(range(count))).result()),
            "chain": flow(lambda count: [job() for _ in range(count)]),
        }
        self._run("chain", 2)

    def _recorded(self):
        return self.api.post(
            "/task_runs/count", json={"task_runs": {"state": {"type": {"any_": ["COMPLETED"]}}}}
        ).json()

    def _run(self, kind, count):
        def work():
            assert self.flows[kind](count) == [b"ok\n"] * count
            while self._recorded() < before + count:
                time.sleep(0.1)

        before = self._recorded()
        return timed(work) / count

    def burst(self, count):
        return self._run("burst", count)

    def map(self, count):
        return self._run("map", count)

    def chain(self, count):
        return self._run("chain", count)
