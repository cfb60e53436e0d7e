"""Reads the NAME=value lines that a step appended to $TSBRIDGE_OUTPUT.

Errors give a line's number and never its value, which may be a secret.
"""

import os
import stat

LIMIT = 64 * 1024
FILE = "$TSBRIDGE_OUTPUT"


def read(path: str) -> dict[str, str]:
    """A value is all that follows the first `=`, as text. The last line for a name counts. Raises ValueError."""
    values = {}
    content = _content(path).removeprefix(b"\xef\xbb\xbf")
    for number, line in enumerate(content.splitlines(), start=1):
        if not line.strip() or line.lstrip().startswith(b"#"):
            continue
        try:
            name, value = _assignment(line)
        except ValueError as error:
            raise ValueError(f"{FILE}, line {number}: {error}") from None
        values[name] = value
    return values


def _content(path: str) -> bytes:
    try:
        # Without O_NONBLOCK, a step that put a pipe there would block the worker for good.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError(f"{FILE} is no longer a plain file")
            content = file.read(LIMIT + 1)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise ValueError(f"{FILE} cannot be read: {error.strerror}") from None
    if len(content) > LIMIT:
        raise ValueError(f"{FILE} is larger than 64 KiB; put the data in $TSBRIDGE_SCRATCH, and pass on its path")
    return content


def _assignment(line: bytes) -> tuple[str, str]:
    try:
        text = line.decode()
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    if "\0" in text:
        raise ValueError("a variable cannot hold a NUL byte")
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError("expected NAME=value, all on one line")
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("expected NAME=value, where the name has only letters, digits and _, and no digit first")
    if name == "PATH" or name.startswith(("LD_", "TSBRIDGE_")):
        raise ValueError(f"a step cannot set {name[:64]}: PATH, LD_* and TSBRIDGE_* are reserved")
    return name, value
