"""What the spooler runs: it takes a ticket, minds the command and saves its exact end. It has no database."""

import _ctypes
import fcntl
import posix
import sys
import time

from tsbridge.runner import command, processes, tickets
from tsbridge.runner import records as frames
from tsbridge.runner import wakeup as wake

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any
else:
    import _signal as signal

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
SIGNALS = STOP_SIGNALS | {signal.SIGCHLD}
ANNOUNCE_AFTER = 0.05  # a command that ends sooner is never recorded as running
PR_SET_CHILD_SUBREAPER = 36


def main(home: str, token: str) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the kernel throws the exit status away
    output = _output_name(home, token)
    status: dict[str, Any] = {"worker": processes.identity(posix.getpid()), "output": output}
    try:
        fd, order, end = _take(home, token, status)
    except (FileNotFoundError, BlockingIOError, TimeoutError):  # taken back, taken by another, or too late
        if not tickets.look(home, token):  # a requeued job has the same file as its first worker
            frames.remove(f"{home}/output/{output}")
        return 0
    except frames.Damaged as error:
        print(f"the ticket is damaged: {error}", file=sys.stderr)
        return 1
    copier, reader, writer = _start_copier(f"{home}/output/{output}")
    frames.sync(f"{home}/tickets")  # after a power cut, the ticket must not look untaken
    _adopt_orphans()
    status["started"] = time.time()
    pid = posix.fork()
    if pid == 0:
        command.become(order, writer, fd, end, status)
    posix.close(writer)
    code, cause = _mind(home, pid, order)
    result = status | {"code": code, "cause": cause, "ended": time.time()}
    _await_copier(copier, reader)
    _save(home, token, fd, result)
    if order["local"]:
        _announce(home, start=False)  # a chain's next step need not wait for the hook to start
    return code if code >= 0 else 128 - code


def _output_name(home: str, token: str) -> str:
    """The file that the spooler made for the output, or a new name if it could not."""
    name = posix.readlink("/proc/self/fd/1").rpartition("/")[2]
    return name if posix.access(f"{home}/output/{name}", posix.W_OK) else token


def _take(home: str, token: str, status: "dict[str, Any]") -> "tuple[int, dict[str, Any], int]":
    """Lock the ticket for life, wait for a free slot, and rename it."""
    ticket = tickets.path(home, token, "ticket")
    fd = posix.open(ticket, posix.O_RDWR)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    order, end = frames.read(fd, tickets.STATUS_SIZE)
    queue = token.partition(".")[0]
    while True:
        with open(f"{home}/slots/{queue}", "a+b", buffering=0, opener=frames.private) as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            posix.stat(ticket)
            if order["deadline"] and time.time() > order["deadline"]:
                raise TimeoutError
            if not order["local"] or _has_room(home, queue, int(posix.pread(gate.fileno(), 8, 0))):
                tickets.write_status(fd, status)
                posix.rename(ticket, tickets.path(home, token, "running"))
                return fd, order, end
        if signal.sigtimedwait(STOP_SIGNALS, 0.2):
            raise TimeoutError


def _has_room(home: str, queue: str, slots: int) -> bool:
    """ts counts slots too, but forgets the commands of a killed worker or of an earlier server."""
    names = posix.listdir(f"{home}/tickets")
    tokens = [name.removesuffix(".running") for name in names if name.startswith(f"{queue}.") and ".running" in name]
    return len(tokens) < slots or sum(bool((taken := tickets.look(home, t)) and taken.alive) for t in tokens) < slots


def _adopt_orphans() -> None:
    """Have the command's daemons reparented to this process, where a timeout can find them."""

    class Function(_ctypes.CFuncPtr):
        _flags_ = _ctypes.FUNCFLAG_CDECL

    Function(_ctypes.dlsym(_ctypes.dlopen(""), "prctl"))(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _start_copier(path: str) -> tuple[int, int, int]:
    """Start a process that copies a pipe to the output file, and return its pid and the pipe's two ends.

    Given the file itself, `echo >/dev/stderr` would empty it. The copier lives as long as anything can write, so a
    command that outlives this worker gets no SIGPIPE; nor does it on a full disk, since tee goes on reading.
    """
    posix.close(frames.private(path, posix.O_WRONLY | posix.O_CREAT | posix.O_TRUNC))
    reader, writer = posix.pipe()
    streams = [(posix.POSIX_SPAWN_DUP2, reader, 0), (posix.POSIX_SPAWN_OPEN, 1, "/dev/null", posix.O_WRONLY, 0)]
    streams.append((posix.POSIX_SPAWN_DUP2, 1, 2))
    pid = posix.posix_spawnp("tee", ["tee", "-a", path], {processes.OWN: "1"}, file_actions=streams, setsid=True)
    return pid, reader, writer


def _await_copier(pid: int, reader: int) -> None:
    """Until it has written all. If the command has left a process that keeps the pipe open, until it has caught up."""
    give_up, was_empty = time.monotonic() + 2, False
    while not _has_ended(pid):
        if not signal.sigtimedwait({signal.SIGCHLD}, 0.02):
            import select

            (pipe := select.poll()).register(reader)
            state = sum(events for _, events in pipe.poll(0))
            if not state & select.POLLHUP and ((was_empty and not state) or time.monotonic() > give_up):
                return
            was_empty = not state


def _has_ended(pid: int) -> bool:
    try:
        return posix.waitpid(pid, posix.WNOHANG)[0] == pid
    except ChildProcessError:
        return True


def _mind(home: str, pid: int, order: "dict[str, Any]") -> tuple[int, str | None]:
    """Sleep until the command ends. Return its code (minus the signal, if one ended it), and why it was stopped."""
    begun = time.monotonic()
    alarms = [(order["timeout"], "timeout")] if order["timeout"] else []
    alarms = sorted(alarms + [(ANNOUNCE_AFTER, "announce")] * order["local"])
    cause = None
    while True:
        if alarms:
            heard = signal.sigtimedwait(SIGNALS, max(0, begun + alarms[0][0] - time.monotonic()))
        else:
            heard = signal.sigwaitinfo(SIGNALS)
        event = alarms.pop(0)[1] if heard is None else "signal" if heard.si_signo in STOP_SIGNALS else None
        if event == "signal" and not cause:
            cause = event  # also if the command has just ended: whoever signalled may have signalled it too
            processes.terminate(pid, order["grace"], adopter=True)
        while (child := posix.waitpid(-1, posix.WNOHANG))[0]:
            if child[0] == pid:
                if not cause and signal.sigpending() & STOP_SIGNALS:
                    cause = "signal"
                return posix.waitstatus_to_exitcode(child[1]), cause
        if event == "timeout" and not cause:
            cause = event
            processes.terminate(pid, order["grace"], adopter=True)
        elif event == "announce":
            _announce(home, start=True)


def _announce(home: str, start: bool) -> None:
    try:
        wake.wake(home, start=start)
    except OSError:  # the hook or the next tick will do
        return


def _save(home: str, token: str, fd: int, result: "dict[str, Any]") -> None:
    """Keep the result, and the slot, until the home takes it."""
    while True:
        try:
            tickets.write_status(fd, result)
            posix.fsync(fd)
            posix.rename(tickets.path(home, token, "running"), tickets.path(home, token, "done"))
            return
        except FileNotFoundError:  # the engine has read it already
            return
        except OSError:
            time.sleep(1)
