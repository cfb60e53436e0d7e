"""Replaces the page in one step, so that a web server never serves half of it."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress

from tsbridge.errors import InvalidInput
from tsbridge.text import printable


def publish(path: str, page: str) -> None:
    try:
        if not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path)):
            raise InvalidInput(f"{printable(path)}: name a plain file for the page, or - for standard output")
        _replace(os.path.realpath(path), page.encode())
    except OSError as error:
        raise InvalidInput(f"{printable(path)}: cannot write the page: {error.strerror}") from None


def _replace(path: str, content: bytes) -> None:
    """The draft is made private, and stays so unless there is a file whose permissions it can take."""
    descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".tsbridge-")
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
