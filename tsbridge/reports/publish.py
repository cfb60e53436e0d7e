"""Replaces a file in one step, so that a web server or a collector never reads half of it."""

import os
import shutil
import stat
from contextlib import suppress

from tsbridge.errors import InvalidInput
from tsbridge.text import printable


def publish(path: str, text: str, mode: int) -> None:
    """A new file gets `mode`, less the umask. One that exists keeps its permissions."""
    try:
        if not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path)):
            raise InvalidInput(f"{printable(path)}: name a plain file, or - for standard output")
        _replace(os.path.realpath(path), text.encode(), mode)
    except OSError as error:
        raise InvalidInput(f"{printable(path)}: cannot write the file: {error.strerror}") from None


def _replace(path: str, content: bytes, mode: int) -> None:
    draft = os.path.join(os.path.dirname(path), f".tsbridge-{os.urandom(8).hex()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        if os.path.exists(path):
            _take_permissions(path, draft)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(draft)


def _take_permissions(old: str, draft: str) -> None:
    was = os.stat(old)
    shutil.copystat(old, draft)  # with its access control list
    os.utime(draft)
    with suppress(PermissionError):
        os.chown(draft, -1, was.st_gid)
        os.chown(draft, was.st_uid, -1)
    if os.stat(draft).st_gid != was.st_gid:
        # What was granted to one group must not pass to another.
        os.chmod(draft, stat.S_IMODE(was.st_mode) & ~stat.S_IRWXG)
