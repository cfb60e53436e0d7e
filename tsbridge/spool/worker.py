"""What the spooler runs: it takes a ticket, minds the command and saves its exact end.

It starts once for every attempt, so it has no database, and uses `_signal` and `_ctypes`: their public wrappers
would add two thirds to its start-up time.
"""

import _ctypes
import fcntl
import os
import sys
import time

from tsbridge.spool import frames, processes, tickets, wake

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, NoReturn
else:
    import _signal as signal

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
SIGNALS = STOP_SIGNALS | {signal.SIGCHLD}
ANNOUNCE_AFTER = 0.05  # a command that ends sooner is recorded by the hook alone
PR_SET_CHILD_SUBREAPER = 36


def main(home: str, token: str) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the kernel throws the exit status away
    output = _output_name(home, token)
    status: dict[str, Any] = {"worker": processes.identity(os.getpid()), "output": output}
    try:
        fd, order, end = _take(home, token, status)
    except (FileNotFoundError, BlockingIOError, TimeoutError):  # taken back, taken by another, or too late
        if not tickets.look(home, token):  # a requeued job has the same file as its first worker
            frames.remove(f"{home}/output/{output}")
        return 0
    except frames.Damaged as error:
        print(f"the ticket is damaged: {error}", file=sys.stderr)
        return 1
    frames.sync(f"{home}/tickets")  # after a power cut, the ticket must not look untaken
    _adopt_orphans()
    status["started"] = time.time()
    pid = os.fork()
    if pid == 0:
        _become_command(home, order, fd, end, status)
    code, cause = _mind(home, pid, order)
    _save(home, token, fd, status | {"code": code, "cause": cause, "ended": time.time()})
    return code if code >= 0 else 128 - code


def _output_name(home: str, token: str) -> str:
    """The file that the spooler made for the output, or a new name if it could not."""
    target = os.readlink("/proc/self/fd/1")
    name = os.path.basename(target)
    return name if os.path.isfile(f"{home}/output/{name}") else token


def _take(home: str, token: str, status: "dict[str, Any]") -> "tuple[int, dict[str, Any], int]":
    """Lock the ticket for life, wait for a free slot, and rename it."""
    ticket = tickets.path(home, token, "ticket")
    fd = os.open(ticket, os.O_RDWR)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    order, end = frames.read(fd, tickets.STATUS_SIZE)
    queue = token.partition(".")[0]
    while True:
        with open(f"{home}/slots/{queue}", "a+b", buffering=0, opener=frames.private) as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            os.stat(ticket)
            if order["deadline"] and time.time() > order["deadline"]:
                raise TimeoutError
            if not order["local"] or _has_room(home, queue, int(os.pread(gate.fileno(), 8, 0))):
                tickets.write_status(fd, status)
                os.rename(ticket, tickets.path(home, token, "running"))
                return fd, order, end
        if signal.sigtimedwait(STOP_SIGNALS, 0.2):
            raise TimeoutError


def _has_room(home: str, queue: str, slots: int) -> bool:
    """ts counts slots too, but forgets the commands of a killed worker or of an earlier server."""
    names = os.listdir(f"{home}/tickets")
    tokens = [name.removesuffix(".running") for name in names if name.startswith(f"{queue}.") and ".running" in name]
    return len(tokens) < slots or sum(bool((taken := tickets.look(home, t)) and taken.alive) for t in tokens) < slots


def _adopt_orphans() -> None:
    """Have the command's daemons reparented to this process, where a timeout can find them."""

    class Function(_ctypes.CFuncPtr):
        _flags_ = _ctypes.FUNCFLAG_CDECL

    Function(_ctypes.dlsym(_ctypes.dlopen(""), "prctl"))(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _become_command(home: str, order: "dict[str, Any]", fd: int, end: int, status: "dict[str, Any]") -> "NoReturn":
    code, doing = 126, "cannot start"
    try:
        os.setsid()
        log = frames.private(f"{home}/output/{status['output']}", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        # This process holds the lock until it execs, so the command is never both alive and unknown.
        tickets.write_status(fd, status | {"command": processes.identity(os.getpid())})
        env = _environment(order, fd, end)
        os.dup2(_input(order["stdin"]), 0)
        os.umask(0o022)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        doing = "cannot enter the directory"
        os.chdir(order["cwd"])
        try:
            os.execvpe(order["argv"][0], order["argv"], env)
        except (FileNotFoundError, NotADirectoryError):
            code = 127
            os.write(2, os.fsencode(f"tsbridge: {order['argv'][0]}: not found\n"))
        except OSError as error:
            os.write(2, os.fsencode(f"tsbridge: {order['argv'][0]}: not executable: {error.strerror}\n"))
    except (OSError, ValueError) as error:
        os.write(2, os.fsencode(f"tsbridge: {doing}: {error}\n"))
    finally:
        os._exit(code)


def _environment(order: "dict[str, Any]", fd: int, end: int) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name.startswith(order["inherit"])} | order["env"]
    if order["env_file"]:
        from tsbridge.spool import env_file

        values = env_file.read(order["env_file"])
        with open(fd, "r+b", closefd=False) as file:
            file.seek(end)
            file.write(frames.pack([os.fsencode(secret) for secret in env_file.secrets(values)]))
        os.fsync(fd)  # output that survives a power cut must still be masked
        env |= values
    return dict(env | order["variables"])


def _input(text: str | None) -> int:
    if text is None:
        return os.open(os.devnull, os.O_RDONLY)
    fd = os.memfd_create("stdin")
    os.pwrite(fd, os.fsencode(text), 0)
    return fd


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
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] == pid:
                if not cause and signal.sigpending() & STOP_SIGNALS:
                    cause = "signal"
                return os.waitstatus_to_exitcode(child[1]), cause
        if event == "timeout" and not cause:
            cause = event
            processes.terminate(pid, order["grace"], adopter=True)
        elif event == "announce":
            try:
                wake.wake(home)
            except OSError:  # the next tick will see that it runs
                continue


def _save(home: str, token: str, fd: int, result: "dict[str, Any]") -> None:
    """Keep the result, and the slot, until the home takes it."""
    while True:
        try:
            tickets.write_status(fd, result)
            os.fsync(fd)
            os.rename(tickets.path(home, token, "running"), tickets.path(home, token, "done"))
            return
        except FileNotFoundError:  # the engine has read it already
            return
        except OSError:
            time.sleep(1)
