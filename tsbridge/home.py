"""The private folder that holds one host's state, with its settings and locks."""

import fcntl
import json
import os
import pwd
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

from tsbridge import launchers
from tsbridge.errors import Unavailable
from tsbridge.runner import processes, records, wakeup

FOLDERS = ("bin", "locks", "logs", "output", "receipts", "scratch", "slots", "sockets", "tickets", "wake")
JOB_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
AWAY = "TSBRIDGE_AWAY"  # set for a job on another machine, which must not open the home's database
LOCK_WAIT = 50
ERROR_LOG = "errors.log"
LARGEST_ERROR_LOG = 128 << 10

# What cron's bare environment lacks to find the spoolers, and to reach the database and the channels.
PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
REMEMBERED = ("SLURM_CONF", *PROXIES, *map(str.upper, PROXIES), *CERTIFICATES)
LIBPQ_PREFIX = "PG"

_installed: set[str] = set()  # the homes whose launchers this process has seen to


class Busy(Unavailable):
    """A lock stayed taken."""


class HomeSettings(NamedTuple):
    id: str
    host: str  # the name in the database, which stays when the machine is renamed
    env: dict[str, str]
    hostname: str
    machine: str
    ts: str = ""
    db: str | None = None  # None until the home is first used, and empty for its own SQLite file


def account() -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(os.getuid())
    except KeyError:  # a container's user often has no entry
        return pwd.struct_passwd((str(os.getuid()), "", os.getuid(), os.getgid(), "", "/", "/bin/sh"))


def cron_environment() -> dict[str, str]:
    user = account()
    of_user = {"HOME": user.pw_dir, "LOGNAME": user.pw_name, "USER": user.pw_name}
    return of_user | {"SHELL": "/bin/sh", "PATH": JOB_PATH, "LANG": "C.UTF-8"}


def default_path() -> str:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.abspath(os.path.expanduser(os.environ.get("TSBRIDGE_HOME") or f"{state}/tsbridge"))


def first_name() -> str:
    """The name that a new home gives its host."""
    return os.environ.get("TSBRIDGE_HOST") or os.uname().nodename


def this_machine() -> dict[str, str]:
    machine = ""
    with suppress(FileNotFoundError), open("/etc/machine-id") as file:
        machine = file.read().strip()
    return {"hostname": os.uname().nodename, "machine": machine}


def remembered() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name in REMEMBERED or name.startswith(LIBPQ_PREFIX)}
    folders = [folder for folder in os.environ.get("PATH", "").split(":") if os.path.isabs(folder)]
    return env | {"PATH": ":".join(folders) or JOB_PATH}


class Home:
    settings: HomeSettings  # once it is open

    def __init__(self, path: str | None = None, create: bool = True, clock: Callable[[], float] | None = None) -> None:
        self.path = path or default_path()
        self.create = create  # a background process must not bring back a home that is being removed
        self.now = clock or time.time

    @property
    def host(self) -> str:
        return self.settings.host

    @property
    def is_made(self) -> bool:
        return os.path.exists(f"{self.path}/settings.json")

    def require(self) -> None:
        """Raise unless it has been made. An empty new home would hide from a colleague that the jobs are elsewhere."""
        try:
            os.stat(f"{self.path}/settings.json")
        except FileNotFoundError:
            raise Unavailable(
                f"the user {account().pw_name} has no home at {self.path}, and so no jobs. They may be another "
                "user's: run tsbridge as that user. To set it up for this one, run `tsbridge init`"
            ) from None
        except OSError:  # opening it will say what is wrong
            return

    def open(self) -> None:
        """Read the settings, making the home on first use."""
        if self.create and not os.path.isdir(self.path):
            os.makedirs(self.path, 0o700, exist_ok=True)
        self._check_privacy()
        self.settings = self._read_settings() or self._create()
        if self.create and self.path not in _installed and not wakeup.is_ticking(self.path):
            self.install()  # no tick is there to notice that tsbridge or Python was upgraded

    def _check_privacy(self) -> None:
        status = os.stat(self.path)
        if status.st_uid != os.geteuid():
            raise Unavailable(f"{self.path} belongs to another user; run tsbridge as that user")
        if status.st_mode & 0o077 and not os.listdir(self.path):
            os.chmod(self.path, 0o700)
        elif status.st_mode & 0o022:
            raise Unavailable(f"other users can write to {self.path}; run: chmod 700 {launchers.quote(self.path)}")

    def _read_settings(self) -> HomeSettings | None:
        stored = self.read("settings.json")
        if not stored:
            return None
        try:
            return HomeSettings(**{name: stored[name] for name in HomeSettings._fields if name in stored})
        except TypeError:
            raise Unavailable(f"{self.path}/settings.json lacks a setting; mend it or restore it") from None

    def _create(self) -> HomeSettings:
        if not self.create:
            raise Unavailable(f"{self.path} has no settings")
        self.install()
        with self.lock("settings"):
            if settings := self._read_settings():
                return settings
            ts = os.environ.get("TSBRIDGE_TS", "")
            settings = HomeSettings(
                os.urandom(8).hex(), first_name(), remembered(), ts=ts if os.path.isabs(ts) else "", **this_machine()
            )
            self.write("settings.json", json.dumps(settings._asdict()))
            return settings

    def save(self, **changes: Any) -> None:
        with self.lock("settings"):
            self.settings = (self._read_settings() or self.settings)._replace(**changes)
            self.write("settings.json", json.dumps(self.settings._asdict()))

    def check_machine(self) -> str | None:
        """Refuse a home that is seen from another machine. If this one was only renamed, say so."""
        was, now = self.settings.hostname, os.uname().nodename
        if was == now:
            return None
        if AWAY in os.environ or this_machine()["machine"] != self.settings.machine:
            raise Unavailable(f"{self.path} belongs to the machine {was}; if it has moved here, run: tsbridge init")
        return (
            f"this machine was renamed from {was} to {now}; its jobs go on under the host name {self.host}. "
            f"To keep that name run `tsbridge init`, to change it `tsbridge init --host {now}`"
        )

    def environment(self) -> dict[str, str]:
        """For the programs that tsbridge itself calls. Nothing in it comes from the caller."""
        env = cron_environment() | self.settings.env
        path = f"{env['PATH']}:{JOB_PATH}:{env['HOME']}/.local/bin"
        return env | {"PATH": path, "TSBRIDGE_HOME": self.path, processes.OWN: "1"}

    def read(self, name: str) -> dict[str, Any]:
        try:
            with open(f"{self.path}/{name}", "rb", buffering=0) as file:
                return dict(json.loads(file.read()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise Unavailable(f"{self.path}/{name} is damaged ({error}); mend it or restore it") from None

    def write(self, name: str, text: str, mode: int = 0o600) -> None:
        """Replace a file in one step, unless it is right already."""
        path, data = f"{self.path}/{name}", os.fsencode(text)
        with suppress(FileNotFoundError), open(path, "rb") as old:
            if old.read() == data:
                return
        draft = f"{self.path}/output/{os.urandom(8).hex()}.draft"
        try:
            with open(draft, "wb", opener=records.private) as file:
                file.write(data)
            os.chmod(draft, mode)
            records.sync(draft)
            os.replace(draft, path)
        finally:
            records.remove(draft)
        records.sync(os.path.dirname(path))

    def install(self) -> None:
        """Make the folders, and have the launchers name this Python and this copy of tsbridge."""
        for folder in set(FOLDERS).difference(os.listdir(self.path)):
            os.makedirs(f"{self.path}/{folder}", 0o700, exist_ok=True)
        for name, script in launchers.scripts(self.path).items():
            self.write(name, script, 0o700)
        _installed.add(self.path)

    @contextmanager
    def lock(self, name: str, wait: float = LOCK_WAIT) -> Iterator[None]:
        """Raises Busy after `wait` seconds."""
        with open(f"{self.path}/locks/{name}", "ab", buffering=0, opener=records.private) as file:
            give_up = time.monotonic() + wait
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() >= give_up:
                        raise Busy(f"another tsbridge process is stuck holding {file.name}") from None
                    time.sleep(0.001)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a child that was forked meanwhile would otherwise keep it

    def cycle_lock(self) -> AbstractContextManager[None]:
        """Whoever changes a run's state or its tickets holds this. Every release locks the same file."""
        return self.lock("advance")

    def log_error(self, text: str) -> None:
        """For what goes wrong where nobody is watching. The log keeps its newer half when it is full."""
        entry = json.dumps([self.now(), text[-LARGEST_ERROR_LOG // 16 :]]).encode() + b"\n"
        with suppress(OSError), open(f"{self.path}/{ERROR_LOG}", "a+b", opener=records.private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.seek(0, os.SEEK_END) + len(entry) > LARGEST_ERROR_LOG:
                file.seek(0)
                lines = file.readlines()
                file.truncate(0)
                file.writelines(lines[len(lines) // 2 + 1 :])
            file.write(entry)

    def last_error(self) -> tuple[float, str] | None:
        with suppress(OSError, ValueError, IndexError), open(f"{self.path}/{ERROR_LOG}", "rb") as file:
            when, text = json.loads(file.readlines()[-1])
            return when, text
        return None
