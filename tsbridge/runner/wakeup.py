"""Wakes a background process, or starts it if there is none.

Each has a named pipe, which it keeps locked while it lives. A waker writes a byte and then tries the lock; the
process unlocks and then reads once more before it exits. One of the two therefore always notices the other.
"""

import fcntl
import posix

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

ADVANCE = "advance"
INHERITED = 3  # the descriptor on which a new process finds its pipe, already locked


def wake(home: str, name: str = ADVANCE, start: bool = True) -> None:
    path = f"{home}/wake/{name}"
    _attempt(FileExistsError, posix.mkfifo, path, 0o600)
    fd = posix.open(path, posix.O_RDWR | posix.O_NONBLOCK)
    try:
        _attempt(BlockingIOError, posix.write, fd, b".")
        if start and _lock(fd):
            _start(home, name, fd)
    finally:
        posix.close(fd)


def _start(home: str, name: str, fd: int) -> None:
    launcher = f"{home}/bin/background"
    quiet = [(posix.POSIX_SPAWN_OPEN, stream, "/dev/null", posix.O_RDWR, 0) for stream in (0, 1, 2)]
    actions = [(posix.POSIX_SPAWN_DUP2, fd, INHERITED), *quiet]
    pid = posix.posix_spawn(launcher, [launcher, name], {}, file_actions=actions, setsid=True, setsigmask=())
    _attempt(ChildProcessError, posix.waitpid, pid, 0)  # the launcher forks and exits, so the caller gets no zombie


def woken(timeout: float) -> bool:
    """In the background process: wait for a waker."""
    import select

    return bool(select.select([INHERITED], [], [], timeout)[0] and posix.read(INHERITED, 1 << 16))


def may_exit() -> bool:
    """In the background process: give up the pipe, unless a waker has just counted on this process."""
    fcntl.flock(INHERITED, fcntl.LOCK_UN)
    return not (woken(0) and _lock(INHERITED))


def _lock(fd: int) -> bool:
    return _attempt(BlockingIOError, fcntl.flock, fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _attempt(harmless: type[OSError], call: "Callable[..., object]", *arguments: object) -> bool:
    try:
        call(*arguments)
    except harmless:
        return False
    return True
