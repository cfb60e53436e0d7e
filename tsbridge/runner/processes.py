"""What /proc says of processes, and the thorough kill. Kept light: the worker imports it."""

import posix
import time

OWN = "TSBRIDGE_OWN"  # set for tsbridge's own processes, which a job may have started but does not own
SIGKILL, SIGTERM, SIGCONT = 9, 15, 18
KILL_FOR = 5  # seconds after which a process that KILL does not end (another user's, or stuck in I/O) is left


def read(pid: int | str, name: str) -> bytes:
    """A file of the process, or nothing if it is gone or another user's."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def pids() -> list[int]:
    return [int(name) for name in posix.listdir("/proc") if name.isdecimal()]


def boot() -> str:
    return read("sys", "kernel/random/boot_id").decode().strip()


def _stat(pid: int) -> tuple[int, int, int] | None:
    """The parent, the session and the start time of a process that lives."""
    fields = read(pid, "stat").rpartition(b")")[2].split()
    if not fields or (fields[0] in b"ZX" and fields[17] == b"1"):  # a zombie with threads left still runs
        return None
    return int(fields[1]), int(fields[3]), int(fields[19])


def identity(pid: int) -> str | None:
    """Names a live process for good. A pid alone does not: it is reused, and a zombie keeps it."""
    stat = _stat(pid)
    return f"{boot()}:{pid}:{stat[2]}" if stat else None


def pid_of(name: str | None) -> int | None:
    """The pid of the process with this identity, if it still lives."""
    pid = int(name.split(":")[1]) if name else 0
    return pid if pid and identity(pid) == name else None


def send(pid: int, number: int) -> None:
    try:
        posix.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return


def _family(leader: int, known: dict[int, int]) -> dict[int, int]:
    """Pid and start time of the leader's session, of those known, of the descendants of all these."""
    table = {pid: stat for pid in pids() if (stat := _stat(pid))}
    children: dict[int, list[int]] = {}
    for pid, (parent, _, _) in table.items():
        children.setdefault(parent, []).append(pid)
    todo = [pid for pid, (_, session, start) in table.items() if session == leader or known.get(pid) == start]
    found = {}
    while todo:
        pid = todo.pop()
        if pid not in found and (pid in known or f"{OWN}=1".encode() not in read(pid, "environ").split(b"\0")):
            found[pid] = table[pid][2]
            todo += children.get(pid, [])
    return found


def terminate(leader: int, grace: float, adopter: bool = False) -> None:
    """TERM, a grace period, then KILL, for a command and all that it started.

    An `adopter` is the subreaper of the command, so its children include those whose parents have gone.
    """
    me = posix.getpid()
    family = {pid: stat[2] for pid in [leader, *[me] * adopter] if (stat := _stat(pid))}
    kill_at = time.monotonic() + grace
    asked = False
    while time.monotonic() < kill_at + KILL_FOR:
        family = _family(leader, family)
        if not family.keys() - {me}:
            return
        # Parents first: a script that saw its child die would go on to its next command.
        for pid in sorted(family.keys() - {me}, key=lambda pid: (family[pid], pid)):
            if not asked:  # only once: what starts after this may be the command's own clean-up
                send(pid, SIGTERM)
                send(pid, SIGCONT)
            elif time.monotonic() >= kill_at:
                send(pid, SIGKILL)
        asked = True
        time.sleep(0.02)


def outputs() -> set[str]:
    """The names of the files that processes have as their standard output."""
    names = set()
    for pid in pids():
        try:
            names.add(posix.readlink(f"/proc/{pid}/fd/1").rpartition("/")[2])
        except OSError:
            continue
    return names
