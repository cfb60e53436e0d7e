"""Captures a command's output: in memory while it is small, and in a log file once it is large."""

import os

END = 16 * 1024  # what the database keeps of each end
SMALL = 2 * END  # output up to this size needs no log
LOG_END = 1 << 20  # what a log that was cut at `max_output` keeps of the end
DISK_FLOOR = 256 << 20  # output leaves this much of the disk to the database
MARK_ROOM = 100  # no mark of a cut is longer

OVER_LIMIT = "not kept: the output is over max_output"
DISK_FULL = "not kept: the disk is nearly full"
CANNOT_WRITE = "not kept: the log cannot be written"
UNFINISHED = b"\n[... the rest is not kept: the command has ended, and what it started is still at work ...]\n"

STDOUT = 1
STDERR = 2


class Kept:
    """What remains of an attempt's output. It is no dataclass, since the worker cannot afford that import."""

    def __init__(self, size: int, dropped: int, ends: bytes, has_log: bool) -> None:
        self.size = size  # of the log if there is one, or else of `ends`
        self.dropped = dropped  # the bytes that are kept nowhere
        self.ends = ends
        self.has_log = has_log


class Output:
    """Takes a command's output as it comes. The log only grows, so that it can be followed."""

    def __init__(self, path: str, max_output: int, secrets: frozenset[str] = frozenset()) -> None:
        self._path = path
        self._max_output = max_output
        self.is_unfinished = False  # more was coming when the reading stopped
        self._masks = {}  # one for each stream, since the other may write in the middle of a secret
        if secrets:
            from tsbridge.runner.secrets import masker_of

            self._masks = {stream: masker_of(secrets).start() for stream in (STDOUT, STDERR)}
        self.received = 0
        self._first = b""
        self._last = bytearray()
        self._end_size = min(LOG_END, max_output // 2)
        self._spilling = False
        self._fd: int | None = None
        self._logged = 0
        self._why_cut = ""  # once this is set, the log gets nothing more but the end
        self._is_closed = False

    def write(self, data: bytes, stream: int = STDOUT) -> None:
        if self._is_closed:  # it comes from a process that the command left behind
            return
        self._keep(self._masks[stream].feed(data) if self._masks else data)

    def spill(self) -> None:
        """From now on, write through to the log, where others can read along."""
        if not self._spilling:
            self._spilling = True
            self._log(self._first)

    def close(self) -> Kept:
        self._is_closed = True
        for mask in self._masks.values():
            self._keep(mask.feed(b"", last=True))
        if self.is_unfinished:
            self._keep(UNFINISHED)
        if self.received <= min(SMALL, self._max_output):
            return self._without_log(self._first, dropped=0)
        if self._fd is None or self._logged <= END or self._max_output <= SMALL:
            start = self._first[: min(END, self._max_output // 2)]
            end, dropped = self._marked_end(len(start), len(start))
            return self._without_log(start + end, dropped)
        return self._with_log(self._fd)

    def _keep(self, data: bytes) -> None:
        if self.received + len(data) > SMALL:
            self.spill()
        if self._spilling:
            self._log(data)
        if self.received < SMALL:
            self._first += data[: SMALL - self.received]
        self.received += len(data)
        self._last += data
        if len(self._last) > 2 * LOG_END:  # trimming seldom saves copying
            del self._last[:-LOG_END]

    def _log(self, data: bytes) -> None:
        if self._why_cut or not data:
            return
        try:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            room = self._max_output - self._end_size - self._logged
            if len(data) > room:
                self._why_cut = OVER_LIMIT
                data = data[:room]
            if self._logged + len(data) > END and _free_space(self._fd) - len(data) < DISK_FLOOR:
                self._cut_for_disk(DISK_FULL)
                data = data[: max(0, END - self._logged)]
            self._append(self._fd, data)
        except OSError:
            self._cut_for_disk(CANNOT_WRITE)

    def _cut_for_disk(self, why: str) -> None:
        self._why_cut = why
        self._end_size = min(END, self._end_size)

    def _append(self, fd: int, data: bytes) -> None:
        while data:
            count = os.write(fd, data)
            self._logged += count
            data = data[count:]

    def _marked_end(self, after: int, room: int) -> tuple[bytes, int]:
        """What is to follow the first `after` bytes, in `room` bytes, and the number of bytes that it leaves out."""
        remaining = self.received - after
        if remaining <= room:
            return self._ending(remaining), 0
        end = self._ending(max(room - MARK_ROOM, room // 2))
        dropped = remaining - len(end)
        return _mark(dropped, self._why_cut or OVER_LIMIT) + end, dropped

    def _ending(self, count: int) -> bytes:
        return bytes(self._last[len(self._last) - count :])

    def _without_log(self, ends: bytes, dropped: int) -> Kept:
        if self._fd is not None:
            _close(self._fd)
            _remove(self._path)
        return Kept(len(ends), dropped, ends, has_log=False)

    def _with_log(self, fd: int) -> Kept:
        before = self._logged
        end, dropped = self._marked_end(before, self._end_size)
        try:
            self._append(fd, end)
        except OSError:
            dropped = self.received - before
        _close(fd)
        ends = self._first[:END] + _mark(self.received - SMALL, "cut") + self._ending(END)
        return Kept(self._logged, dropped, ends, has_log=True)


def kept_of(path: str) -> Kept:
    """What a worker that died had written. The log stays, since this may be asked again if no commit follows."""
    try:
        with open(path, "rb", buffering=0) as file:
            fd = file.fileno()
            size = os.fstat(fd).st_size
            if size <= SMALL:
                return Kept(size, 0, os.pread(fd, size, 0), has_log=False)
            ends = os.pread(fd, END, 0) + _mark(size - SMALL, "cut") + os.pread(fd, END, size - END)
    except OSError:
        return Kept(0, 0, b"", has_log=False)
    return Kept(size, 0, ends, has_log=True)


def _mark(count: int, what: str) -> bytes:
    return f"\n[... {count:,} bytes {what} ...]\n".encode()


def _free_space(fd: int) -> float:
    disk = os.fstatvfs(fd)
    if disk.f_blocks == 0:  # some file systems, such as ramfs, tell no size
        return float("inf")
    return disk.f_bavail * disk.f_frsize


def _close(fd: int) -> None:
    try:
        os.close(fd)
    except OSError:  # NFS reports a full disk only here, and the result must be saved all the same
        return


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:  # retention removes a log that no attempt names
        return
