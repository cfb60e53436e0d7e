"""A worker's event loop: it waits for its command's output, the command's exit, and signals."""

import os
import select
import time

from tsbridge.runner import processes
from tsbridge.runner.lean import TYPE_CHECKING, signal
from tsbridge.runner.output import STDERR, STDOUT

if TYPE_CHECKING:
    from resource import struct_rusage

    from tsbridge.runner.item_list import ItemWriter
    from tsbridge.runner.output import Output

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG)
PR_SET_CHILD_SUBREAPER = 36
BLOCK = 1 << 16
IN_ORDER = select.EPOLLIN | select.EPOLLET  # pipes are then reported in the order in which they were written to

# The keeper holds the output pipes open, and reads them once the worker has gone. So neither a daemon that a command
# left nor a command whose worker was killed gets SIGPIPE. Each line from the worker says where output would belong.
KEEPER = """
exec 3<&0 4<&2 2>/dev/null
{
    while read -r size name <&3; do most=$size log=$name; done
    [ "$log" = - ] && exit
    exec <&1 >/dev/null
    cat <&4 &
    if [ -n "$log" ] && true >>"$0/$log"; then
        dd bs=512 count=$(((most - $(wc -c <"$0/$log")) / 512)) >>"$0/$log"
    fi
    exec cat
} &
"""


class Events:
    def __init__(self, logs: str) -> None:
        self.stop_asked = False
        self.command: int | None = None  # the pid to which signals are passed on
        self.ended: tuple[int, struct_rusage] | None = None  # the exit code and the usage of that command
        self._pipes: dict[int, int] = {}  # the reading end for each stream
        self._open: dict[
            int, tuple[Output | ItemWriter, int]
        ] = {}  # where a pipe's bytes go, until it has no writer left
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (*STOP_SIGNALS, *PASSED_ON, signal.SIGCHLD):
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._poll = select.epoll()
        self._poll.register(self._signals, select.EPOLLIN)
        self._logs = logs
        self._keeper = -1

    def _on_signal(self, number: int, frame: object) -> None:
        if number in STOP_SIGNALS:
            self.stop_asked = True
        elif number in PASSED_ON and self.command:
            processes.send(self.command, number)

    def prepare(self) -> None:
        """Start the keeper, and then have the commands' daemons reparented to this process, where a stop finds them."""
        for stream in (STDOUT, STDERR):
            self._pipes[stream], writer = os.pipe()
            os.close(writer)
        listening, self._keeper = os.pipe()
        streams = [
            (os.POSIX_SPAWN_DUP2, listening, 0),
            (os.POSIX_SPAWN_DUP2, self._pipes[STDOUT], 1),
            (os.POSIX_SPAWN_DUP2, self._pipes[STDERR], 2),
        ]
        env = {processes.OWN: "1", "PATH": f"/usr/bin:/bin:{os.environ.get('PATH', '')}"}
        os.waitpid(
            os.posix_spawn("/bin/sh", ["sh", "-c", KEEPER, self._logs], env, file_actions=streams, setpgroup=0), 0
        )
        os.close(listening)
        _adopt_orphans()

    def open_output(self, output: "Output | ItemWriter", stream: int) -> int:
        """A new writing end of a stream's pipe. Given a file instead, `echo >/dev/stderr` would empty it."""
        pipe = self._pipes[stream]
        os.fchmod(pipe, 0o600)  # the command before may have changed that
        writer = os.open(f"/proc/self/fd/{pipe}", os.O_WRONLY)
        if pipe not in self._open:
            self._poll.register(pipe, IN_ORDER)
        self._open[pipe] = (output, stream)
        return writer

    def watch(self, pid: int) -> None:
        self.command = pid
        self.ended = None

    def bequeath(self, log: str, most: int) -> None:
        """Should this process be killed, further output goes to this log, up to this size. No name discards it."""
        try:
            os.write(self._keeper, f"{most} {log}\n".encode())
        except BrokenPipeError:  # the keeper was killed, which matters only if the worker is too
            return

    def release_keeper(self) -> None:
        """No command has left anything that could write."""
        self.bequeath("-", 0)

    def wait(self, seconds: float | None) -> None:
        """Until something happens, or for this long at most."""
        # A very long wait would overflow epoll's milliseconds.
        for fd, _ in self._poll.poll(None if seconds is None else min(max(seconds, 0), 86400)):
            data = os.read(fd, BLOCK)
            if fd == self._signals:
                self._reap()
            elif data:
                output, stream = self._open[fd]
                output.write(data, stream)
                self._poll.modify(fd, IN_ORDER)  # so that it is reported again if it has more
            else:
                del self._open[fd]
                self._poll.unregister(fd)

    def pass_time(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.wait(left)

    def drain(self, seconds: float) -> None:
        """Read the output until it has no writer left, or for this long at most."""
        until = time.monotonic() + seconds
        while self._open and (left := until - time.monotonic()) > 0:
            self.wait(left)
        if self._open:  # this process may have been held up all that time
            self.wait(0)

    @property
    def has_writers(self) -> bool:
        return bool(self._open)

    def has_leftovers(self) -> bool:
        """Whether something of the last command lives on, which must not be taken for part of the next."""
        return self.has_writers or self._reap()

    def _reap(self) -> bool:
        """Collect each child that has ended, since a zombie looks alive to `kill -0`. Say whether any is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self.command:
                self.command = None
                self.ended = (os.waitstatus_to_exitcode(status), usage)


def _adopt_orphans() -> None:
    """Python can be built without ctypes. Then a daemon that has left both its parent and its group is out of reach."""
    try:
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    except (ImportError, OSError, AttributeError):
        return
