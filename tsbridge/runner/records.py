"""Checksummed values in files. marshal, because importing json would double the start-up of a worker or a hook."""

import marshal
import posix
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Damaged(ValueError):
    """The bytes are not a whole frame."""


def pack(value: "Any") -> bytes:
    body = marshal.dumps(value, 4)  # a fixed version, so that another Python can read it after an upgrade
    return len(body).to_bytes(4) + zlib.crc32(body).to_bytes(4) + body


def read(fd: int, offset: int = 0) -> "tuple[Any, int]":
    """Return the value at `offset`, and the offset after it."""
    head = posix.pread(fd, 8, offset)
    size = min(int.from_bytes(head[:4]), posix.fstat(fd).st_size)
    body = posix.pread(fd, size, offset + 8)
    if not body or zlib.crc32(body).to_bytes(4) != head[4:]:
        raise Damaged("its checksum is wrong")
    return marshal.loads(body), offset + 8 + size


def private(path: str, flags: int) -> int:
    """An opener for files that no other user may read."""
    return posix.open(path, flags, 0o600)


def sync(path: str) -> None:
    """Make a file's bytes, or a folder's names, survive a power cut."""
    fd = posix.open(path, posix.O_RDONLY)
    try:
        posix.fsync(fd)
    finally:
        posix.close(fd)


def remove(path: str) -> bool:
    """Remove a file, and say whether it was this call that did."""
    try:
        posix.unlink(path)
    except FileNotFoundError:
        return False
    return True
