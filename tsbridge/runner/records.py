"""The format of tickets and receipts: checksummed records, so that a half-written one is ignored."""

import marshal
import os
import zlib

from tsbridge.runner.lean import TYPE_CHECKING, Record

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

HEAD = 8  # four bytes of length, and four of checksum
MARSHAL_VERSION = 4  # fixed, so that another Python can read the file after an upgrade


def pack(record: Record) -> bytes:
    body = marshal.dumps((type(record).__name__, vars(record)), MARSHAL_VERSION)
    return len(body).to_bytes(4) + zlib.crc32(body).to_bytes(4) + body


def bodies(data: bytes) -> "Iterator[tuple[bytes, int]]":
    """Each whole record's bytes, with the offset after it."""
    offset = 0
    while size := int.from_bytes(data[offset : offset + 4]):
        body = data[offset + HEAD : offset + HEAD + size]
        if zlib.crc32(body).to_bytes(4) != data[offset + 4 : offset + HEAD]:
            return
        offset += HEAD + size
        yield body, offset


def unpack(data: bytes, kinds: "Iterable[type[Record]]") -> "Iterator[tuple[Record, int]]":
    """Each record of these kinds, with the offset after it."""
    by_name = {kind.__name__: kind for kind in kinds}
    for body, end in bodies(data):
        kind, fields = marshal.loads(body)
        if kind in by_name:
            yield by_name[kind](**fields), end


def read_all(fd: int) -> bytes:
    return os.pread(fd, os.fstat(fd).st_size, 0)


def stamp_of(status: os.stat_result) -> str:
    """A file whose stamp stays the same is taken to be the same."""
    return f"{status.st_size} {status.st_mtime_ns}"


def private(path: str, flags: int) -> int:
    """An opener for files that no other user may read."""
    return os.open(path, flags, 0o600)


def sync(path: str) -> None:
    """Make a file's bytes, or a folder's names, survive a power cut."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def remove(path: str) -> bool:
    """Remove a file, and say whether it was this call that did."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    return True


def rename(source: str, target: str) -> bool:
    """Rename a file, and say whether it was this call that did."""
    try:
        os.rename(source, target)
    except FileNotFoundError:
        return False
    return True
