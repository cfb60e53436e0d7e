"""Wakes the background process, so that every job descends from the tick and not from whoever asked for it.

Each tick leaves a *waiter*: a shell that is blocked on a named pipe. When anyone writes a line to the pipe,
the waiter becomes the background process, and afterwards a waiter again. Only in a home without ticks does the one who
wakes it start that process. Whoever listens on a pipe keeps it locked.
"""

import fcntl
import os
import select
import time

from tsbridge.runner import processes, records
from tsbridge.runner.lean import signal

CYCLE = "cycle"  # the pipe of the process that runs cycles; each channel has another
PIPE = 3  # the descriptor on which a new process finds its pipe, already locked
LOOK = b"?\n"  # anything may have changed
NEWS_OF_TICKET = b"\n"
LEAVE = b"leave\n"
TICKS_STOPPED_AFTER = 150
WAITER_LIFE = 180  # longer, so that there is no moment at which neither the waiter nor the caller would act


def wake(home: str, start: bool = True, word: bytes = LOOK) -> None:
    """Have a cycle run soon."""
    _write(home, CYCLE, start and not is_ticking(home), word)


def start(home: str, name: str) -> None:
    """Wake a background process, or start it if there is none."""
    _write(home, name, True, LOOK)


def _write(home: str, name: str, start: bool, word: bytes) -> None:
    """Write, and then try the lock. A process that leaves does these the other way round, so one notices the other."""
    fd = _open_pipe(f"{home}/wake/{name}")
    try:
        _send(fd, word)
        if start and _lock(fd):
            _spawn_background(home, name, fd)
    finally:
        os.close(fd)


def _open_pipe(path: str) -> int:
    while True:
        try:
            return os.open(path, os.O_RDWR | os.O_NONBLOCK)
        except FileNotFoundError:
            _make_pipe(path)


def _make_pipe(path: str) -> None:
    try:
        os.mkfifo(path, 0o600)
    except FileExistsError:
        return


def _send(fd: int, line: bytes) -> None:
    try:
        os.write(fd, line)
    except BlockingIOError:  # the pipe is full of such lines already
        return


def _lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _spawn_background(home: str, name: str, fd: int) -> None:
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in (0, 1, 2)]
    # An older glibc would close a descriptor that is duplicated onto itself, so this one is kept clear of PIPE.
    pipe = fcntl.fcntl(fd, fcntl.F_DUPFD, PIPE + 1)
    os.set_inheritable(pipe, False)
    actions = [(os.POSIX_SPAWN_DUP2, pipe, PIPE), *quiet]
    # The shell forks and exits, so the caller is left no zombie.
    argv = ["sh", "-c", '"$0" "$1" &', f"{home}/bin/background", name]
    try:
        _reap(os.posix_spawn("/bin/sh", argv, _environment(home), file_actions=actions, setpgroup=0, setsigmask=()))
    finally:
        os.close(pipe)


def _reap(pid: int) -> None:
    try:
        os.waitpid(pid, 0)
    except ChildProcessError:  # the caller ignores SIGCHLD
        return


def _environment(home: str) -> dict[str, str]:
    return {"TSBRIDGE_HOME": home, processes.OWN: "1"}


def take_cycles(home: str, alone: bool) -> int | None:
    """Be known to run cycles until the descriptor is closed. With `alone`, only if no other process is."""
    fd = records.private(f"{home}/locks/cycles", os.O_CREAT | os.O_RDWR)  # as NFS needs for a lock
    if not alone:
        fcntl.flock(fd, fcntl.LOCK_SH)
    elif not _lock(fd):
        os.close(fd)
        return None
    return fd


def close_descriptors(above: int) -> None:
    """Such as a hook's connection to ts, a lock that cron's line took, or a web server's sockets."""
    highest = max(map(int, os.listdir("/proc/self/fd")))
    os.closerange(above + 1, highest + 1)


def note_tick(home: str) -> None:
    os.close(records.private(f"{home}/wake/ticked", os.O_CREAT))
    os.utime(f"{home}/wake/ticked")


def is_ticking(home: str) -> bool:
    try:
        return abs(time.time() - os.stat(f"{home}/wake/ticked").st_mtime) < TICKS_STOPPED_AFTER
    except FileNotFoundError:
        return False


def replace_waiter(home: str) -> None:
    """Leave a new waiter on a new pipe, so that this need not wait for the old one to go."""
    path = f"{home}/wake/{CYCLE}"
    draft = _draft(home)
    old = _open_pipe(path)
    try:
        _fork_waiter(home, draft)
        os.rename(draft, path)
        _send(old, LEAVE)
    finally:
        os.close(old)
        records.remove(draft)


def dismiss_waiter(home: str) -> None:
    """From now on, callers start the work themselves."""
    path = f"{home}/wake/{CYCLE}"
    records.remove(f"{home}/wake/ticked")
    old = _open_pipe(path)
    _make_pipe(draft := _draft(home))
    os.rename(draft, path)
    _send(old, LEAVE)
    os.close(old)


def _draft(home: str) -> str:
    return f"{home}/output/{os.urandom(8).hex()}.pipe"


def _fork_waiter(home: str, pipe: str) -> None:
    fd = _open_pipe(pipe)
    try:
        _lock(fd)
        if child := os.fork():
            _reap(child)
            return
        try:
            os.dup2(fd, PIPE)
            close_descriptors(above=PIPE)
            leave_caller()
            if not os.fork():
                become_waiter(home, time.monotonic() + WAITER_LIFE)
        finally:
            os._exit(0)
    finally:
        os.close(fd)


def leave_caller() -> None:
    """For a child: keep neither its parent's session, its directory nor its standard streams."""
    os.setsid()
    os.chdir("/")
    quiet = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(quiet, stream)
    os.close(quiet)


def become_waiter(home: str, leave_at: float) -> None:
    """Replace this process. The alarm outlasts that, and ends a waiter that no tick has come to replace."""
    os.set_inheritable(PIPE, True)
    os.set_blocking(PIPE, True)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(max(1, int(leave_at - time.monotonic())))
    os.execve("/bin/sh", ["sh", f"{home}/bin/waiter", str(leave_at)], _environment(home))


class Listener:
    """A background process's end of its pipe."""

    def __init__(self) -> None:
        self.is_replaced = False
        self.has_pipe = True
        self._heard = b""  # and not yet acted on
        signal.alarm(0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        close_descriptors(above=PIPE)
        os.set_inheritable(PIPE, False)
        if os.getpgrp() != os.getpid():  # leave the session, and the terminal, of whoever started this
            os.setsid()

    def wait(self, seconds: float) -> bool:
        """Whether someone has woken it within this time."""
        self._listen(0 if self._heard else seconds)
        heard, self._heard = self._heard, b""
        return bool(heard)

    def was_asked_meanwhile(self) -> bool:
        """Whether a caller, and not only a worker, has woken it since the last wait."""
        self._listen(0)
        return LOOK in self._heard

    def was_replaced_meanwhile(self) -> bool:
        """Whether a tick has left another waiter, which is to take over."""
        self._listen(0)
        return self.is_replaced

    def _listen(self, seconds: float) -> None:
        if select.select([PIPE], [], [], seconds)[0]:
            self._heard += os.read(PIPE, 1 << 16)
        if LEAVE in self._heard:
            self.is_replaced = True
            self.has_pipe = False

    def may_exit(self) -> bool:
        """Give up the pipe, unless someone has just woken this process and counts on it."""
        fcntl.flock(PIPE, fcntl.LOCK_UN)
        self.has_pipe = self.wait(0) and _lock(PIPE)
        return not self.has_pipe
