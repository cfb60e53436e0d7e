"""A throw-away home, and the ways in which tests drive and watch it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil

import tsbridge
from tests.support import forked
from tsbridge.api.command_line import CommandLine
from tsbridge.db.access import open_home
from tsbridge.db.alert_models import Alert
from tsbridge.home import Home
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.runner import tickets, wakeup
from tsbridge.runner.processes import pids, read
from tsbridge.spoolers import ts

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("tsbridge")
SIZE_IN_STAT, END_OF_CODE_IN_STAT = 20, 24  # among the fields that follow the name in /proc/PID/stat
PATIENCE = 120  # only what has failed waits this long, however slow the machine
# Stands in for crontab(1) in every test, so that none can reach the user's own.
CRONTAB = """
[ "$1" = -l ] || exec cat > "{file}"
cat "{file}" 2>/dev/null || {{ echo "no crontab for tester" >&2; exit 1; }}
"""
SHIFTED = """
import sys, time
now, shift = time.time, float(sys.argv.pop(1))
time.time = lambda: now() + shift
from tsbridge.__main__ import main
main()
"""
MOVABLE_CLOCK = """
import time
monotonic = time.monotonic
time.monotonic = lambda: monotonic() + 3600 * os.path.exists({mark!r})
"""


class Api(CommandLine, tsbridge.Bridge):
    """With the calls that only the command line has."""


def until(condition, timeout=PATIENCE):
    """Poll until the condition is true, and return its value."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition did not come true"
        time.sleep(0.02)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


class Site:
    def __init__(self, folder, db=None, home=None, host=None, forks=False):
        """With `forks`, a command that asks nothing of its process is a fork of a Python that has loaded tsbridge."""
        self.forks = forks
        self.dir = Path(folder)
        self.home = Path(home or self.dir / "home")
        (self.dir / "bin").mkdir(parents=True, exist_ok=True)
        self.crontab = self.dir / "crontab.txt"
        self.program("crontab", CRONTAB.format(file=self.crontab))
        self.program("logger", f'cat >> "{self.dir}/syslog"')
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("TS_", "TSBRIDGE_"))}
        self.env |= {"TSBRIDGE_HOME": str(self.home), "PATH": f"{self.dir}/bin:{COMMAND.parent}:{os.environ['PATH']}"}
        given = {"TSBRIDGE_DB": db, "TSBRIDGE_HOST": host, "TSBRIDGE_TS": os.environ.get("TSBRIDGE_TS")}
        self.env |= {name: value for name, value in given.items() if value}
        self.api = Api(self.home)

    def open(self):
        """Make the home with this site's environment, which the API in this process does not have."""
        if "TSBRIDGE_DB" in self.env:
            self.cli("init", "--no-crontab")
            return self
        # What `init` does for a home on SQLite, without the cost of starting it for every test.
        with mock.patch.dict(os.environ, self.env, clear=True), open_home(home := Home(str(self.home))):
            ts.find(home, afresh=True)
        wakeup.replace_waiter(str(self.home))
        return self

    def program(self, name, script):
        path = self.dir / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def cli(self, *arguments, code=0, shift=None, env=None, **options):
        arguments = list(map(str, arguments))
        env = self.env | (env or {})
        if self.forks and not options and not _changes_python(env):
            done = forked.run([str(COMMAND), *arguments], env, self.dir, shift, PATIENCE)
        else:
            command = [COMMAND] if shift is None else [sys.executable, "-c", SHIFTED, str(shift)]
            options = {"text": True, "cwd": self.dir, "timeout": PATIENCE} | options
            done = subprocess.run([*command, *arguments], env=env, capture_output=True, **options)
        assert code is None or done.returncode == code, (done.returncode, done.stdout, done.stderr)
        assert "Traceback" not in str(done.stderr)
        return done

    def start(self, *arguments, **options):
        return subprocess.Popen([COMMAND, *map(str, arguments)], env=self.env, cwd=self.dir, **options)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def tick(self, at=None, **options):
        return self.cli("tick", shift=at and at - time.time(), **options)

    def apply(self, text, *arguments, **options):
        (self.dir / "jobs.toml").write_text(text)
        return self.cli("apply", "jobs.toml", *arguments, **options)

    def submit(self, command, **options):
        return self.api.submit(command, cwd=self.dir, **options)

    def define(self, name, command=None, **options):
        return self.api.define(name, command, cwd=self.dir, **options)

    def wait(self, run):
        return self.api.wait(run, timeout=PATIENCE)

    def drain(self):
        self.api.wait_all(self.api._ids(), timeout=PATIENCE)

    def state(self, run):
        return self.api.get(run).state

    def reach(self, run, state):
        until(lambda: self.state(run) == state)

    def runs(self, job=None):
        return list(self.api.history(job, limit=0))[::-1]

    def session(self):
        return open_home(Home(str(self.home)))

    def lines(self, name):
        path = self.dir / name
        return path.read_text().splitlines() if path.exists() else []

    def gate(self, name="gate"):
        """A command that notes its start, and runs until the gate is opened."""
        return f'echo $$ >> "{self.dir}/{name}.pids"; until [ -e "{self.dir}/{name}" ]; do sleep 0.05; done'

    def block(self, name="gate", **options):
        run = self.submit(self.gate(name), **options)
        until(lambda: self.lines(f"{name}.pids"))
        self.reach_long_run(run)
        return run

    def reach_long_run(self, run):
        """Wait until its worker has set the command up as a long one. It can be called running before it is spawned."""

        def is_linked_for_ts():
            with suppress(FileNotFoundError):
                links = [os.readlink(path) for path in (self.home / "output").iterdir() if path.is_symlink()]
                return any(link.endswith(f".{run}.log") for link in links)

        until(is_linked_for_ts)
        self.reach(run, "running")

    def patch_workers(self, code):
        """Workers run this code first. A tick undoes that, and so does any command in a home without ticks."""
        Home(str(self.home)).install()  # or else the API's first call would
        launcher = self.home / "bin/worker"
        head, _, rest = launcher.read_text().partition("\nfrom ")
        launcher.write_text(f"{head}\n{code}\nfrom {rest}")

    def make_workers_patient(self):
        """They wait for their next ticket however slow the scheduler is."""
        self.patch_workers("from tsbridge.runner import worker\nworker.LINGER = 999")

    def give_workers_a_clock(self):
        """Then a timeout of an hour ends just when the test calls `let_an_hour_pass`."""
        self.patch_workers(MOVABLE_CLOCK.format(mark=str(self.dir / "an hour later")))

    def let_an_hour_pass(self):
        workers = self.processes("worker")
        self.release("an hour later")
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.send_signal(signal.SIGCHLD)  # so that it looks at its clock

    def release(self, name="gate"):
        (self.dir / name).touch()

    def listen(self):
        with mock.patch.dict(os.environ, PATH=self.env["PATH"]):
            self.api.apply_text(f"[channels.file]\ncommand = 'cat >> \"{self.dir}/alerts\"'\n")

    def alerts(self):
        """Those that the channel of `listen` has had, once all that were raised are out."""

        def delivered():
            with self.session():
                return not Alert.select().where(Alert.channel == "file", Alert.delivered_at.is_null()).exists()

        until(delivered)
        return [json.loads(line) for line in self.lines("alerts")]

    def ts(self, *arguments, queue="default"):
        with self.session():
            home = Home(str(self.home))
            home.open()
        env = self.env | ts.Ts(home, queue, QueueDefinition()).exports() | {"TMPDIR": str(self.dir)}
        return subprocess.run(
            [ts.find(home)[0], *arguments], env=env, capture_output=True, text=True, check=True
        ).stdout

    def processes(self, kind=None):
        """Those that were started for this home.

        The kinds are ts's "server" and "client" (one for each job in it), and tsbridge's "waiter", "background",
        "worker" and "hook". All else is "other".
        """
        found = []
        mark = os.fsencode(f"\0TSBRIDGE_HOME={self.home}\0")
        for pid in pids():
            with suppress(psutil.Error):
                if pid != os.getpid() and mark in b"\0" + _environment(pid):
                    process = psutil.Process(pid)
                    if kind in (None, _kind(process)):
                        found.append(process)
        return found

    def files_with(self, text):
        """Read by another process: closing the database's files in this one would drop SQLite's locks."""
        search = ["grep", "--recursive", "--files-with-matches", "--fixed-strings", "--no-messages", text, self.home]
        return subprocess.run(search, capture_output=True, text=True).stdout.splitlines()

    def settle(self):
        """Have the background process finish what it is doing, and leave a fresh waiter in its place."""
        if not (self.home / "wake" / wakeup.CYCLE).exists():
            return
        with open(os.open(self.home / "wake" / wakeup.CYCLE, os.O_RDWR | os.O_NONBLOCK), "rb") as old_pipe:
            wakeup.replace_waiter(str(self.home))
            until(lambda: not tickets.is_locked(old_pipe.fileno()))
        for path in (self.home / "wake").glob("deliver.*"):
            until(lambda path=path: not _is_listened_to(path))

    def reboot(self):
        """End every process of this home at once."""
        while found := self.processes():
            for process in found:
                with suppress(psutil.Error):
                    process.suspend()
            if {process.pid for process in self.processes()} <= {process.pid for process in found}:
                kill(found)

    def quiet(self):
        """Wait until only ts servers and the waiter are left, and return the files that should have gone."""
        until(lambda: not self.processes("client") and not self.processes("worker"))
        self.settle()
        until(lambda: len(self.processes()) == len(self.processes("server")) + len(self.processes("waiter")))
        folders = ("tickets", "receipts", "output")
        return [path for folder in folders for path in (self.home / folder).iterdir()]

    def close(self):
        self.reboot()
        with suppress(OSError, ValueError):
            for link in Path("/tmp").glob(f"tsbridge-{json.loads((self.home / 'settings.json').read_text())['id']}-*"):
                link.unlink()
        shutil.rmtree(self.home, ignore_errors=True)


def _changes_python(env):
    return any(name.startswith("PYTHON") and value != os.environ.get(name) for name, value in env.items())


def _environment(pid):
    """A process shows none while it is in the middle of an exec, so that is waited out."""
    while not (variables := read(pid, "environ")):
        fields = read(pid, "stat").rpartition(b")")[2].split()
        is_in_exec = fields and fields[SIZE_IN_STAT] != b"0" and fields[END_OF_CODE_IN_STAT] == b"0"
        if not is_in_exec:
            return read(pid, "environ")
        time.sleep(0.001)
    return variables


def _is_listened_to(pipe):
    """A listener locks its pipe. Looking at /proc/locks, unlike trying the lock, cannot keep one from starting."""
    return f":{pipe.stat().st_ino} " in Path("/proc/locks").read_text()


def _kind(process):
    argv = process.cmdline()
    if process.name() in ("ts", "tsp"):
        return "server" if process.cwd().endswith("/sockets") else "client"
    if len(argv) > 1 and argv[1].endswith("/bin/waiter"):
        return "waiter"
    marks = {"worker": "bin/worker", "hook": "bin/on_finish", "background": " background "}
    return next((kind for kind, mark in marks.items() if mark in " ".join(argv) and "python" in argv[0]), "other")
