"""Reads /proc, and kills a command with all its descendants. The worker imports this, so it stays light."""

import os
import select
import stat
import time

from tsbridge.runner.lean import TYPE_CHECKING, signal

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

OWN = "TSBRIDGE_OWN"  # set for tsbridge's own processes, which a job may have started but does not own
KILL_FOR = 5  # seconds after which a process that KILL does not end (another user's, or stuck in I/O) is left
LOOK_EVERY = 0.02


class Process:
    """The fields of /proc/PID/stat that matter here."""

    def __init__(self, pid: int, fields: list[bytes]) -> None:
        self.pid = pid
        self.parent = int(fields[1])
        self.group = int(fields[2])
        self.session = int(fields[3])
        self.started = int(fields[19])
        self.birth = (self.started, pid)  # the clock counts in hundredths of a second, so the pid breaks ties
        is_zombie = fields[0] in (b"Z", b"X")
        self.alive = not is_zombie or int(fields[17]) > 1  # a zombie with threads left still runs


def read(pid: int | str, name: str) -> bytes:
    """A file of the process, or nothing if it is gone or another user's."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def boot() -> str:
    return read("sys", "kernel/random/boot_id").decode().strip()


def _look(pid: int) -> Process | None:
    fields = read(pid, "stat").rpartition(b")")[2].split()
    return Process(pid, fields) if fields else None


def _everyone() -> list[Process]:
    return [process for process in map(_look, pids()) if process]


def _variables(pid: int) -> set[bytes]:
    return set(read(pid, "environ").split(b"\0"))


def identity(pid: int) -> str | None:
    """Names a live process for good. A pid alone does not: it is reused, and a zombie keeps it."""
    process = _look(pid)
    if process is None or not process.alive:
        return None
    return f"{boot()}:{pid}:{process.started}"


def pid_in(name: str) -> int:
    return int(name.split(":")[1])


def pid_of(name: str | None) -> int | None:
    """The pid of the process with this identity, if it still lives."""
    if not name:
        return None
    pid = pid_in(name)
    return pid if identity(pid) == name else None


def ancestors() -> set[int]:
    """Of this process."""
    found = {pid := os.getppid()}
    while process := _look(pid):
        found.add(pid := process.parent)
    return found


def children(pid: int) -> list[int]:
    """Zombies count too, since their parent has yet to act on their end.

    Not every kernel has /proc/PID/task/TID/children, so each process is asked for its parent.
    """
    return [process.pid for process in _everyone() if process.parent == pid]


def find_command(variables: "Mapping[str, str]") -> int | None:
    """The live command that was started with these variables, for when its worker died before naming it.

    A command leads a group within its worker's session. A daemon that it left has the same variables, but has a
    session of its own or leads nothing.
    """
    wanted = {os.fsencode(f"{name}={value}") for name, value in variables.items()}
    for process in sorted(_everyone(), key=lambda process: process.birth):
        leads_only_a_group = process.group == process.pid and process.session != process.pid
        if process.alive and leads_only_a_group and wanted <= _variables(process.pid):
            return process.pid
    return None


def send(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return


def terminate(
    leader: int, grace: float, adopter: bool = False, meanwhile: "Callable[[float], object] | None" = None
) -> None:
    """TERM, a grace period, then KILL, for a command and all that it started.

    An `adopter` is the subreaper of the command, so its children include those whose parents have gone.
    `meanwhile(seconds)` is called in place of sleeping.
    """
    wait = meanwhile or time.sleep
    family = _Family(leader, adopter)
    kill_at = time.monotonic() + grace
    members = family.living()
    for pid in members:  # only once: what starts after this may be the command's own clean-up
        send(pid, signal.SIGTERM)
        send(pid, signal.SIGCONT)
    while members and time.monotonic() < kill_at + KILL_FOR:
        wait(LOOK_EVERY)
        members = family.living()
        if time.monotonic() >= kill_at:
            for pid in members:
                send(pid, signal.SIGKILL)


def has_busy_filter(leader: int) -> bool:
    """Whether something that this process's command left is still working through a pipe on its standard input."""
    return any(map(_has_input_to_finish, _Family(leader, adopter=True).living()))


def _has_input_to_finish(pid: int) -> bool:
    """Its pipe has unread bytes, or has come to its end. A daemon that waits for more has neither."""
    path = f"/proc/{pid}/fd/0"
    try:
        if not stat.S_ISFIFO(os.stat(path).st_mode):
            return False
        pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    is_ready = bool(poll.poll(0))
    os.close(pipe)
    return is_ready


class _Family:
    """A command and all that it started. Whoever was once seen in it stays in it, whatever they do."""

    def __init__(self, leader: int, adopter: bool) -> None:
        command = _look(leader)
        self._leader = leader
        self._adopter = os.getpid() if adopter else None
        self._since = command.birth if command else (0, 0)
        self._seen = {self._since}

    def living(self) -> list[int]:
        """Parents come first: a script that saw its child die would go on to its next command."""
        everyone = [process for process in _everyone() if process.alive]
        children_of: dict[int, list[Process]] = {}
        for process in everyone:
            children_of.setdefault(process.parent, []).append(process)
        found = set()
        to_visit = [process for process in everyone if self._belongs(process)]
        while to_visit:
            process = to_visit.pop()
            if process.birth not in found and not self._is_tsbridge(process):
                found.add(process.birth)
                to_visit += children_of.get(process.pid, [])
        self._seen |= found
        return [pid for _, pid in sorted(found)]

    def _belongs(self, process: Process) -> bool:
        if process.birth in self._seen:
            return True
        if process.pid == os.getpid():
            return False
        # The adopter may also have daemons of the commands that it ran before this one.
        adopted = process.parent == self._adopter and process.birth > self._since
        return adopted or self._leader in (process.group, process.session)

    def _is_tsbridge(self, process: Process) -> bool:
        return process.birth not in self._seen and f"{OWN}=1".encode() in _variables(process.pid)


def outputs() -> set[str]:
    """The names of the files that processes have as their standard output."""
    names = set()
    for pid in pids():
        try:
            names.add(os.path.basename(os.readlink(f"/proc/{pid}/fd/1")))
        except OSError:
            continue
    return names
