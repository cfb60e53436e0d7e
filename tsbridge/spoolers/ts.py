"""The one module that knows task-spooler. It uses only what Debian's build and the justanhduc fork share."""

import fcntl
import itertools
import json
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO

from tsbridge import programs
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.jobs.definitions import Definition
from tsbridge.runner import processes, records, tickets
from tsbridge.runner.claims import GATE_WIDTH
from tsbridge.runner.tickets import Claim, Terms
from tsbridge.spoolers.protocol import BEHIND_PLAIN_TS, Spooler, SpoolerEntry, Workers

LONGEST_SOCKET = 107
NEARLY_FULL = 900  # a server with this many jobs blocks its callers without being broken
MOST_IN_ONE_CALL = 34  # workers that start meanwhile slow the call down, and it has a time limit
LIFETIME = 10.0  # then a new worker goes to the back of ts's line, so that commands queued by hand get their turn
# The queue's gate file has two numbers of slots: the one that workers keep to, and the one that its server has.
FOR_WORKERS = 0
TOLD_TO_SERVER = GATE_WIDTH
INSTALL = "install it with `sudo apt install task-spooler` or scripts/install_ts.sh, or set TSBRIDGE_TS"

_versions: dict[tuple[str, float], str] = {}


def find(home: Home, afresh: bool = False) -> tuple[str, str]:
    """The binary and its version. moreutils has a `ts` too, which would run nothing and exit 0."""
    asked = os.environ.get("TSBRIDGE_TS")
    saved = "" if afresh else home.settings.ts
    named = asked or saved
    for binary in _candidates(home, named):
        version = _version(home, binary) if os.access(binary, os.X_OK) else None
        if not version:
            continue
        if (asked or afresh) and binary != home.settings.ts:
            home.save(ts=binary)  # the hook and the tick must use the same build: two cannot share a server
        return binary, version
    if named:
        raise Unavailable(f"{named} is missing or is not task-spooler; {INSTALL}, and run `tsbridge init`")
    raise Unavailable(f"task-spooler was not found; {INSTALL}")


def _candidates(home: Home, named: str) -> list[str]:
    if "/" in named:
        return [os.path.abspath(named)]
    folders = [*os.get_exec_path(), *home.environment()["PATH"].split(":")]
    names = [named] if named else ["tsp", "ts"]
    return [f"{folder}/{name}" for name in names for folder in folders if os.path.isabs(folder)]


def _version(home: Home, binary: str) -> str | None:
    """It is kept in the home too, since asking means loading sh, which takes longer than all the rest of a submit."""
    changed_at = os.stat(binary).st_ctime
    if (binary, changed_at) in _versions:
        return _versions[binary, changed_at]
    known = home.read("ts.json")
    if known.get("binary") != [binary, changed_at]:
        try:
            said = programs.call([binary, "-V"], home.environment(), seconds=5)
        except programs.Failed:
            return None
        if not said.startswith("Task Spooler "):
            return None
        known = {"binary": [binary, changed_at], "version": " ".join(said.split()[:3])}
        home.write("ts.json", json.dumps(known))
    _versions[binary, changed_at] = known["version"]
    return _versions[binary, changed_at]


def _short_name(folder: str, home: Home) -> str:
    """A link to the folder, for when its own path is too long for a socket. Anyone could have taken the first name."""
    for number in itertools.count():
        link = f"/tmp/tsbridge-{home.settings.id}-{number}"
        with suppress(FileExistsError):
            os.symlink(folder, link)
        if os.lstat(link).st_uid == os.geteuid() and os.path.islink(link) and os.readlink(link) == folder:
            break
    return link


class Ts(Spooler):
    lookahead = 32
    poll_interval = 1.0
    needs_polling = False
    lock_proves_life = True
    keeps_places = False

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
        env["PATH"] = f"/usr/bin:{env['PATH']}"  # where xargs almost always is
        try:
            return programs.call([*through, binary, *arguments], env, cwd=self.home.path, stdin=stdin, name="ts")
        except programs.Hung:
            if self._kill_server(binary, env["TS_SOCKET"]):
                raise programs.Hung("the ts server did not answer, and was replaced") from None
            raise

    def _kill_server(self, binary: str, socket: str) -> bool:
        """A hung server never recovers. Its waiting workers are enqueued again, and its running ones go on."""
        of_this_queue = [pid for pid in processes.pids() if _is_ts_on(pid, binary, socket)]
        if len(of_this_queue) >= NEARLY_FULL:
            return False
        for pid in of_this_queue:
            if not processes.children(pid):  # a client with a child will still call the hook
                processes.send(pid, signal.SIGKILL)
        return bool(of_this_queue)

    def find(self) -> tuple[str, str]:
        return find(self.home)

    def check(self) -> str:
        self._call("-S", str(self.slots))
        binary, version = find(self.home)
        return f"{version} ({binary})"

    def check_idle_slot(self) -> None:
        self.check()  # the server may hang, or someone may have given it other slots

    def shut_down(self) -> None:
        self._call("-K")

    def limit_slots(self) -> None:
        if self._read_gate(FOR_WORKERS) != self.slots:
            self._write_gate(FOR_WORKERS)

    def sync_slots(self) -> None:
        self.limit_slots()
        if self._read_gate(TOLD_TO_SERVER) != self.slots:
            if os.path.exists(f"{self.home.path}/sockets/{self.queue}"):
                self.check()
            self._write_gate(TOLD_TO_SERVER)

    def _open_gate(self) -> BinaryIO:
        """The file that a worker locks while it counts the slots."""
        return open(records.private(f"{self.home.path}/slots/{self.queue}", os.O_RDWR | os.O_CREAT), "r+b", 0)

    def _read_gate(self, offset: int) -> int:
        with self._open_gate() as gate:
            return int(os.pread(gate.fileno(), GATE_WIDTH, offset).strip(b"\0") or 0)

    def _write_gate(self, offset: int) -> None:
        with self._open_gate() as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            os.pwrite(gate.fileno(), b"%*d" % (GATE_WIDTH, self.slots), offset)

    def may_share(self, definition: Definition) -> bool:
        return True

    def terms(self, ts_id: int | None, is_shared: bool) -> Terms:
        return Terms(ts_id=ts_id, at_home=True, inherit=(), lifetime=LIFETIME if is_shared else 0)

    def enqueue(self, labels: Mapping[str, str]) -> Iterator[int]:
        entries = [("-L", label, tickets.WORKER, worker) for worker, label in labels.items()]
        for first in range(0, len(entries), MOST_IN_ONE_CALL):
            yield from self._enqueue_together(entries[first : first + MOST_IN_ONE_CALL])

    def _enqueue_together(self, entries: Sequence[Sequence[str]]) -> Iterator[int]:
        if len(entries) == 1:
            ids = self._call("-B", *entries[0]).split()  # -B refuses when ts is full, and never blocks
        else:  # one call of sh costs as much as five of ts
            words = "".join(f"{word}\0" for entry in entries for word in entry)
            ids = self._call("-B", through=["xargs", "-0", "-n", "4"], stdin=words.encode()).split()
        if len(ids) != len(entries) or not all(word.isdecimal() for word in ids):
            raise Unavailable("ts did not answer with job ids")
        return map(int, ids)

    def _clients(self) -> dict[str, int]:
        """Each job in ts is a client process that waits with the command in its arguments. `ts -l` proves less."""
        found = {}
        for pid in processes.pids():
            argv = os.fsdecode(processes.read(pid, "cmdline")).split("\0")
            if argv[-3:-2] == [tickets.WORKER] and "-L" in argv and _is_client(pid):
                found[argv[-2]] = pid
        return found

    def poll(self, workers: Workers) -> Mapping[str, SpoolerEntry]:
        clients = self._clients()
        entries = {worker: SpoolerEntry() for worker in workers if worker in clients}
        if entries and any(self.queued_by_hand().values()):
            entries |= {
                name: SpoolerEntry(BEHIND_PLAIN_TS) for name in entries if not processes.children(clients[name])
            }
        return entries

    def queued_by_hand(self) -> Mapping[int, bool]:
        if not os.path.exists(f"{self.home.path}/sockets/{self.queue}"):
            return {}
        socket = self.exports()["TS_SOCKET"]
        on_socket = [pid for pid in processes.pids() if _has_name_of_ts(pid) and _uses_socket(pid, socket)]
        clients = [pid for pid in on_socket if not _is_client(pid) and not _is_server(pid, socket)]
        return {pid: bool(processes.children(pid)) for pid in clients}

    def remove(self, workers: Workers) -> None:
        # `ts -r` takes an id, which after a restart may be another job's.
        for worker, pid in self._clients().items():
            if worker in workers and not processes.children(pid):  # one that has started leaves by itself
                processes.send(pid, signal.SIGKILL)

    def wake(self, claim: Claim) -> None:
        if claim.worker:  # the signal ends a worker's wait, and would not harm a process that has taken its pid
            processes.send(processes.pid_in(claim.worker), signal.SIGCHLD)

    def stop(self, claim: Claim) -> None:
        if pid := processes.pid_of(claim.worker):
            processes.send(pid, signal.SIGTERM)
            processes.send(pid, signal.SIGCONT)  # a suspended worker would never act on it


def _has_name_of_ts(pid: int) -> bool:
    return processes.read(pid, "comm").strip() in (b"ts", b"tsp")


def _uses_socket(pid: int, socket: str) -> bool:
    return os.fsencode(f"TS_SOCKET={socket}") in processes.read(pid, "environ").split(b"\0")


def _is_ts_on(pid: int, binary: str, socket: str) -> bool:
    if not _uses_socket(pid, socket):
        return False
    try:
        return os.path.samefile(f"/proc/{pid}/exe", binary)
    except OSError:
        return False


def _is_server(pid: int, socket: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(f"/proc/{pid}/cwd", os.path.dirname(socket))
    return False


def _is_client(pid: int) -> bool:
    """The server is a fork of the first client, with the same arguments; but it moves to the socket's folder."""
    try:
        return os.stat(f"/proc/{pid}").st_uid == os.geteuid() and os.path.isdir(f"/proc/{pid}/cwd/tickets")
    except OSError:
        return False
