"""What a worker waits for: its command's output, the command's end, and signals."""

import os
import select
import time

from tsbridge.runner import processes
from tsbridge.runner.lean import TYPE_CHECKING, signal

if TYPE_CHECKING:
    from collections.abc import Callable
    from resource import struct_rusage

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG)
PR_SET_CHILD_SUBREAPER = 36
BLOCK = 1 << 16
LARGEST_PIPE = 1 << 20
STRAGGLERS = 0.05  # how long output may still come in after the command has ended

# The keeper holds the output pipe open, and reads it once the worker has gone. So neither a daemon that a command left
# nor a command whose worker was killed gets SIGPIPE. Each line from the worker says where output would belong.
KEEPER = """
exec 3<&0
{
    while read -r size name <&3; do most=$size log=$name; done
    [ "$log" = - ] && exit
    exec <&1 >/dev/null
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
        self._sink: Callable[[bytes], object] | None = None  # until the output pipe has no writer left
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (*STOP_SIGNALS, *PASSED_ON, signal.SIGCHLD):
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._poll = select.poll()
        self._poll.register(self._signals, select.POLLIN)
        self._logs = logs
        self._output = self._keeper = -1

    def _on_signal(self, number: int, frame: object) -> None:
        if number in STOP_SIGNALS:
            self.stop_asked = True
        elif number in PASSED_ON and self.command:
            processes.send(self.command, number)

    def prepare(self) -> None:
        """Start the keeper, and then have the commands' daemons reparented to this process, where a stop finds them."""
        self._output, writer = os.pipe()
        os.close(writer)
        listening, self._keeper = os.pipe()
        streams = [
            (os.POSIX_SPAWN_DUP2, listening, 0),
            (os.POSIX_SPAWN_DUP2, self._output, 1),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        env = {processes.OWN: "1", "PATH": f"/usr/bin:/bin:{os.environ.get('PATH', '')}"}
        os.waitpid(
            os.posix_spawn("/bin/sh", ["sh", "-c", KEEPER, self._logs], env, file_actions=streams, setpgroup=0), 0
        )
        os.close(listening)
        _adopt_orphans()

    def open_output(self, sink: "Callable[[bytes], object]") -> int:
        """A new writing end of the output pipe. Given a file instead, `echo >/dev/stderr` would empty it."""
        os.fchmod(self._output, 0o600)  # the command before may have changed that
        writer = os.open(f"/proc/self/fd/{self._output}", os.O_WRONLY)
        self._sink = sink
        self._poll.register(self._output, select.POLLIN)
        return writer

    def bequeath(self, log: str, most: int) -> None:
        """Should this process be killed, further output goes to this log, up to this size. No name discards it."""
        try:
            os.write(self._keeper, f"{most} {log}\n".encode())
        except BrokenPipeError:  # the keeper was killed, which matters only if the worker is too
            return

    def release_keeper(self) -> None:
        """No command has left anything that could write."""
        self.bequeath("-", 0)

    def wait(self, seconds: float | None, most: int = BLOCK) -> None:
        """Until something happens, or for this long at most."""
        # A very long wait would overflow poll's milliseconds.
        for fd, _ in self._poll.poll(None if seconds is None else 1000 * min(max(seconds, 0), 86400)):
            data = os.read(fd, most)
            if fd == self._signals:
                continue
            if data and self._sink:
                self._sink(data)
            else:
                self._sink = None
                self._poll.unregister(fd)

    def pass_time(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.wait(left)

    def reap(self, pid: int) -> "tuple[int, struct_rusage] | None":
        """The exit code and the usage of the command, if it has ended. Daemons that have ended are reaped too."""
        while True:
            ended, status, usage = os.wait4(-1, os.WNOHANG)
            if ended == pid:
                return os.waitstatus_to_exitcode(status), usage
            if not ended:
                return None

    def drain(self) -> None:
        """Read what the command has written, without waiting for what a process that it left behind may yet write."""
        until = time.monotonic() + STRAGGLERS
        while self._sink and (left := until - time.monotonic()) > 0:
            self.wait(left)
        if self._sink:
            self.wait(0, most=LARGEST_PIPE)

    def has_leftovers(self) -> bool:
        """Whether something of the last command lives on, which must not be taken for part of the next."""
        if self._sink:
            return True
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return False
        return True


def _adopt_orphans() -> None:
    """Python can be built without ctypes. Then a daemon that has left both its parent and its group is out of reach."""
    try:
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    except (ImportError, OSError, AttributeError):
        return
