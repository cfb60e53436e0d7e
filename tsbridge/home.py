"""The private folder that holds one host's state, with its settings, locks and launchers."""

import fcntl
import json
import os
import pwd
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tsbridge.errors import Unavailable
from tsbridge.runner import processes, tickets
from tsbridge.runner import records as frames

FOLDERS = ("bin", "locks", "logs", "output", "receipts", "scratch", "slots", "sockets", "tickets", "wake")
JOB_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
REMEMBERED = ("PATH", "SLURM_CONF")  # what cron's bare environment lacks to find the spoolers and sendmail
AWAY = "TSBRIDGE_AWAY"  # set for a job on another machine, which must not open the home's database
LOCK_WAIT = 50
PACKAGE = os.path.dirname(os.path.abspath(__file__))


def account() -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(os.getuid())
    except KeyError:  # a container's user often has no entry
        return pwd.struct_passwd((str(os.getuid()), "", os.getuid(), os.getgid(), "", "/", "/bin/sh"))


def cron_environment() -> dict[str, str]:
    user = account()
    return {"HOME": user.pw_dir, "LOGNAME": user.pw_name, "SHELL": "/bin/sh", "PATH": JOB_PATH, "LANG": "C.UTF-8"}


def default_path() -> str:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.abspath(os.path.expanduser(os.environ.get("TSBRIDGE_HOME") or f"{state}/tsbridge"))


def python() -> str:
    """Inside a web server, sys.executable may be the server."""
    return sys.executable if "python" in os.path.basename(sys.executable) else f"{sys.prefix}/bin/python3"


def quote(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _lean_python() -> str:
    """The first lines of a script for Python without site-packages. A path with spaces must go through sh."""
    if len(python()) < 100 and python().isascii() and len(python().split()) == 1:
        return f"#!{python()} -ISXutf8"
    return f'#!/bin/sh\n"""true"\nexec {quote(python())} -ISXutf8 "$0" "$@"\n"""'


def this_machine() -> dict[str, Any]:
    machine = ""
    if os.path.exists("/etc/machine-id"):
        with open("/etc/machine-id") as file:
            machine = file.read().strip()
    return {"hostname": os.uname().nodename, "machine": machine, "limits": _limits()}


def _limits() -> list[int]:
    """This process's niceness, and then its soft resource limits by number."""
    import resource

    return [os.nice(0), *(resource.getrlimit(number)[0] for number in range(resource.RLIMIT_RTTIME + 1))]


class Home:
    def __init__(self, path: str | None = None, create: bool = True) -> None:
        self.path = path or default_path()
        self.create = create  # a background process must not bring back a home that is being removed
        self.settings: dict[str, Any] = {}

    @property
    def host(self) -> str:
        """The name in the database. It stays when the machine is renamed."""
        return str(self.settings["host"])

    def open(self) -> None:
        """Read the settings, making the home on first use."""
        if self.create and not os.path.isdir(self.path):
            os.makedirs(self.path, 0o700, exist_ok=True)
        if os.stat(self.path).st_uid != os.geteuid():
            raise Unavailable(f"{self.path} belongs to another user; run tsbridge as that user")
        if not os.listdir(self.path):
            os.chmod(self.path, 0o700)
        if os.stat(self.path).st_mode & 0o022:
            raise Unavailable(f"other users can write to {self.path}; run: chmod 700 {quote(self.path)}")
        self.settings = self.read("settings.json") or self._create()

    def _create(self) -> dict[str, Any]:
        if not self.create:
            raise Unavailable(f"{self.path} has no settings")
        self.install()
        with self.lock("settings"):
            if not self.read("settings.json"):
                host = os.environ.get("TSBRIDGE_HOST") or os.uname().nodename
                ts = os.environ.get("TSBRIDGE_TS", "")
                first = {"id": os.urandom(8).hex(), "host": host, "env": remembered(), **this_machine()}
                self.write("settings.json", json.dumps(first | {"ts": ts if os.path.isabs(ts) else ""}))
        return self.read("settings.json")

    def save(self, **changes: object) -> None:
        with self.lock("settings"):
            self.settings = self.read("settings.json") | changes
            self.write("settings.json", json.dumps(self.settings))

    def check_machine(self) -> str | None:
        """Refuse a home that is seen from another machine. If this one was only renamed, say so."""
        was, now = self.settings["hostname"], os.uname().nodename
        if was == now:
            return None
        if AWAY in os.environ or this_machine()["machine"] != self.settings["machine"]:
            raise Unavailable(f"{self.path} belongs to the machine {was}; if it has moved here, run: tsbridge init")
        return (
            f"this machine was renamed from {was} to {now}; its jobs go on under the host name {self.host}. "
            f"To keep that name run `tsbridge init`, to change it `tsbridge init --host {now}`"
        )

    def environment(self) -> dict[str, str]:
        """For the programs that tsbridge itself calls. Nothing in it comes from the caller."""
        env: dict[str, str] = cron_environment() | self.settings["env"]
        path = f"{env['PATH']}:{JOB_PATH}:{env['HOME']}/.local/bin"
        return env | {"PATH": path, "TSBRIDGE_HOME": self.path, processes.OWN: "1"}

    def other_limits(self) -> list[int] | None:
        """The home's limits, if a job would inherit different ones from this process."""
        return None if self.settings["limits"] == _limits() else self.settings["limits"]

    def read(self, name: str) -> dict[str, Any]:
        try:
            with open(f"{self.path}/{name}") as file:
                return dict(json.load(file))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise Unavailable(f"{self.path}/{name} is damaged ({error}); mend it or restore it") from None

    def write(self, name: str, text: str, mode: int = 0o600) -> None:
        """Replace a file in one step, unless it is right already."""
        path, data = f"{self.path}/{name}", os.fsencode(text)
        if os.path.exists(path):
            with open(path, "rb") as old:
                if old.read() == data:
                    return
        draft = f"{self.path}/output/{os.urandom(8).hex()}.draft"
        try:
            with open(draft, "wb", opener=frames.private) as file:
                file.write(data)
            os.chmod(draft, mode)
            frames.sync(draft)
            os.replace(draft, path)
        finally:
            frames.remove(draft)
        frames.sync(os.path.dirname(path))

    def install(self) -> None:
        """Make the folders and launchers. Queued work names only these, so it survives an upgrade."""
        for folder in set(FOLDERS).difference(os.listdir(self.path)):
            os.makedirs(f"{self.path}/{folder}", 0o700, exist_ok=True)
        hooks = f"{PACKAGE}/hooks"
        if not os.path.exists(hooks):  # a checkout keeps it beside the package
            hooks = f"{os.path.dirname(PACKAGE)}/hooks"
        start = f"{_lean_python()}\nimport posix, sys\nsys.path += {[os.path.dirname(PACKAGE), hooks]!a}\n"
        worker = f"from tsbridge.runner.worker import main\nposix._exit(main({self.path!a}, sys.argv[1]))\n"
        hook = f"from on_finish import main\nmain({self.path!a}, sys.argv[1:])\nposix._exit(0)\n"
        background = f'{processes.OWN}=1 {quote(python())} -P -X utf8 -m tsbridge background "$@" &'
        self.write(tickets.WORKER, start + worker, 0o700)
        self.write("bin/on_finish", start + hook, 0o700)
        self.write("bin/background", f"#!/bin/sh\ncd /\nTSBRIDGE_HOME={quote(self.path)} {background}\n", 0o700)

    @contextmanager
    def lock(self, name: str, wait: float = LOCK_WAIT) -> Iterator[None]:
        """Raises Busy after `wait` seconds."""
        with open(f"{self.path}/locks/{name}", "ab", opener=frames.private) as file:
            give_up = time.monotonic() + wait
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() >= give_up:
                        raise Busy(f"another tsbridge process is stuck holding {file.name}") from None
                    time.sleep(0.003)
            yield


class Busy(Unavailable):
    """A lock stayed taken."""


def remembered() -> dict[str, str]:
    env = {name: os.environ[name] for name in REMEMBERED if name in os.environ}
    folders = [folder for folder in env.get("PATH", "").split(":") if os.path.isabs(folder)]
    return env | {"PATH": ":".join(folders) or JOB_PATH}
