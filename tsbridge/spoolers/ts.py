"""The one module that knows task-spooler. It uses only what Debian's build and the justanhduc fork share."""

import fcntl
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from tsbridge import programs
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.runner import processes, tickets
from tsbridge.runner import records as frames
from tsbridge.spoolers.protocol import Spooler

LONGEST_SOCKET = 107
NEARLY_FULL = 900  # a server with this many jobs blocks its callers without being broken
INSTALL = "install it with `sudo apt install task-spooler` or scripts/install_ts.sh, or set TSBRIDGE_TS"

_versions: dict[tuple[str, float], str] = {}


def find(home: Home, afresh: bool = False) -> tuple[str, str]:
    """The binary and its version. moreutils has a `ts` too, which would run nothing and exit 0."""
    asked = os.environ.get("TSBRIDGE_TS")
    named = asked or ("" if afresh else home.settings["ts"])
    folders = [*os.get_exec_path(), *home.environment()["PATH"].split(":")]
    if "/" in named:
        candidates = [os.path.abspath(named)]
    else:
        names = [named] if named else ["tsp", "ts"]
        candidates = [f"{folder}/{name}" for name in names for folder in folders if os.path.isabs(folder)]
    for binary in candidates:
        if os.access(binary, os.X_OK) and (version := _version(home, binary)):
            if (asked or afresh) and binary != home.settings["ts"]:
                home.save(ts=binary)  # the hook and the tick must use the same build: two cannot share a server
            return binary, version
    if named:
        raise Unavailable(f"{named} is missing or is not task-spooler; {INSTALL}, and run `tsbridge init`")
    raise Unavailable(f"task-spooler was not found; {INSTALL}")


def _version(home: Home, binary: str) -> str | None:
    key = binary, os.stat(binary).st_ctime
    if key not in _versions:
        with suppress(programs.Failed):
            said = programs.call([binary, "-V"], home.environment(), seconds=5)
            if said.startswith("Task Spooler "):
                _versions[key] = " ".join(said.split()[:3])
    return _versions.get(key)


def _short_name(folder: str, home: Home) -> str:
    """A link to the folder, for when its own path is too long for a socket. Anyone could have taken the first name."""
    for number in itertools.count():
        link = f"/tmp/tsbridge-{home.settings['id']}-{number}"
        with suppress(FileExistsError):
            os.symlink(folder, link)
        if os.lstat(link).st_uid == os.geteuid() and os.path.islink(link) and os.readlink(link) == folder:
            break
    return link


class Ts(Spooler):
    local = True
    lookahead = 32
    patience = 1.0

    def exports(self) -> dict[str, str]:
        """What points plain ts at this queue and at the hook."""
        folder = f"{self.home.path}/sockets"
        if len(os.fsencode(f"{folder}/{self.queue}")) > LONGEST_SOCKET:
            folder = _short_name(folder, self.home)
        hook = f"{self.home.path}/bin/on_finish"
        return {"TS_SOCKET": f"{folder}/{self.queue}", "TS_ONFINISH": hook, "TS_SLOTS": str(self.slots)}

    def _call(self, *arguments: str, through: Sequence[str] = (), stdin: bytes = b"") -> str:
        binary = find(self.home)[0]
        env = self.home.environment() | self.exports() | {"TMPDIR": f"{self.home.path}/output", "TS_MAXFINISHED": "50"}
        env["PATH"] = f"/usr/bin:{env['PATH']}"  # where xargs and the worker's tee almost always are
        try:
            return programs.call([*through, binary, *arguments], env, cwd=self.home.path, stdin=stdin, name="ts")
        except programs.Hung as error:
            if self._kill_server(binary, env["TS_SOCKET"]):
                raise programs.Hung("the ts server did not answer, and was replaced", error.printed) from None
            raise

    def _kill_server(self, binary: str, socket: str) -> bool:
        """A hung server never recovers. Its waiting runs are handed over again, and its running ones go on."""
        setting, mine = os.fsencode(f"TS_SOCKET={socket}"), []
        for pid in processes.pids():
            with suppress(OSError):
                if setting in processes.read(pid, "environ").split(b"\0") and os.path.samefile(
                    f"/proc/{pid}/exe", binary
                ):
                    mine.append(pid)
        if len(mine) >= NEARLY_FULL:
            return False
        for pid in mine:
            if not processes.read(pid, f"task/{pid}/children"):  # a waiter with a child will still call the hook
                processes.send(pid, processes.SIGKILL)
        return bool(mine)

    def find(self) -> tuple[str, str]:
        return find(self.home)

    def check(self) -> str:
        self._call("-S", str(self.slots))
        return "{1} ({0})".format(*find(self.home))

    def shut_down(self) -> None:
        self._call("-K")

    def fit(self) -> None:
        with open(frames.private(f"{self.home.path}/slots/{self.queue}", os.O_RDWR | os.O_CREAT), "r+b") as gate:
            wanted = b"%8d" % self.slots
            if gate.read() != wanted:
                if os.path.exists(f"{self.home.path}/sockets/{self.queue}"):
                    self.check()
                fcntl.flock(gate, fcntl.LOCK_EX)
                gate.seek(0)
                gate.write(wanted)
                gate.truncate()

    def enqueue(self, labels: Mapping[str, str]) -> Iterator[int]:
        entries = [("-L", label, tickets.WORKER, token) for token, label in labels.items()]
        if len(entries) == 1:
            ids = self._call("-B", *entries[0]).split()  # -B refuses when ts is full, and never blocks
        else:  # one call of sh costs as much as five of ts
            words = "".join(f"{word}\0" for entry in entries for word in entry)
            ids = self._call("-B", through=["xargs", "-0", "-n", "4"], stdin=words.encode()).split()
        if len(ids) != len(labels) or not all(word.isdecimal() for word in ids):
            raise Unavailable("ts did not answer with job ids")
        return map(int, ids)

    def _waiters(self) -> dict[str, int]:
        """Each entry in ts is a process that waits with the command in its arguments. `ts -l` proves less."""
        found = {}
        for pid in processes.pids():
            argv = os.fsdecode(processes.read(pid, "cmdline")).split("\0")
            if argv[-3:-2] == [tickets.WORKER] and "-L" in argv and _is_waiter(pid):
                found[argv[-2]] = pid
        return found

    def held(self) -> set[str]:
        return set(self._waiters())

    def withdraw(self, tokens: Sequence[str]) -> None:
        # `ts -r` takes an id, which after a restart may be another job's.
        for token, pid in self._waiters().items():
            if token in tokens:
                processes.send(pid, processes.SIGKILL)

    def stop(self, token: str) -> None:
        taken = tickets.look(self.home.path, token)
        if taken and (pid := processes.pid_of(taken.status.get("worker"))):
            processes.send(pid, processes.SIGTERM)


def _is_waiter(pid: int) -> bool:
    """The server is a fork of the first client, with the same arguments; but it moves to the socket's folder."""
    try:
        return os.stat(f"/proc/{pid}").st_uid == os.geteuid() and os.path.isdir(f"/proc/{pid}/cwd/tickets")
    except OSError:
        return False
