"""Reads the NAME=value lines that a command appended to $TSBRIDGE_OUTPUT.

Errors give a line's number and never its value, which may be a secret.
"""

import os
import stat

from tsbridge.runner import tickets

LIMIT = 64 * 1024
MOST_READ = 1 << 20  # of a file that is over the limit
FILE = "$TSBRIDGE_OUTPUT"
TOO_LARGE = f"{FILE} is larger than 64 KiB; put the data in a file, and pass on its path"


class Outputs:
    """What a command has passed on. It is no dataclass, since the worker cannot afford that import."""

    def __init__(self, values: dict[str, str], secrets: frozenset[str], fault: str | None) -> None:
        self.values = values
        self.fault = fault  # why some of the file was refused
        text = "\n".join(values.values())
        self.secrets = sorted(secret for secret in secrets if secret in text)
        if fault and secrets:
            from tsbridge.runner.secrets import masker_of

            self.fault = masker_of(secrets).mask(fault)


def gather(path: str, secrets: frozenset[str], has_succeeded: bool) -> Outputs:
    """Every whole and valid line counts, and the last for a name wins. A value is all that follows the first `=`.

    A last line without its newline is whole only if the run has succeeded. Past the limit, the longest are left out.
    """
    try:
        content = _content(path).removeprefix(b"\xef\xbb\xbf")
    except ValueError as error:
        return Outputs({}, secrets, str(error))
    fault = TOO_LARGE if len(content) > LIMIT else None
    if fault or not has_succeeded:
        content = content[: content.rfind(b"\n") + 1]
    values = {}
    for number, line in enumerate(content.splitlines(), start=1):
        if not line.strip() or line.lstrip().startswith(b"#"):
            continue
        try:
            name, value = _assignment(line)
            values[name] = value
        except ValueError as error:
            fault = fault or f"{FILE}, line {number}: {error}"
    return Outputs(_within_limit(values), secrets, fault)


def left_behind(home: str, token: str, claimed: tickets.Ticket, run: int) -> Outputs:
    """For the scheduler: the outputs of a run whose worker died.

    The secrets are those that the command was given, and those of its `env_file`, which is read again. If that fails,
    every output is taken for a secret. The file at `tickets.outputs_path` stays, for the caller to discard.
    """
    from tsbridge.runner import env_file

    values = gather(tickets.outputs_path(home, token, run), frozenset(), has_succeeded=False).values
    command = claimed.commands.get(run)
    if not values or command is None:
        return Outputs({}, frozenset(), None)
    secrets = frozenset(command.secrets)
    try:
        if command.env_file:
            secrets |= env_file.load(command.env_file, command.env | command.variables).secrets
    except (OSError, ValueError):
        secrets |= {value for value in values.values() if len(value) >= env_file.SHORTEST_SECRET}
    return Outputs(values, secrets, None)


def _within_limit(values: dict[str, str]) -> dict[str, str]:
    sizes = {name: len(f"{name}={value}".encode()) for name, value in values.items()}
    room = LIMIT
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name]
        if room < 0:
            del values[name]
    return values


def _content(path: str) -> bytes:
    try:
        # Without O_NONBLOCK, a command that put a pipe there would block the worker for good.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError(f"{FILE} is no longer a plain file")
            return file.read(MOST_READ)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise ValueError(f"{FILE} cannot be read: {error.strerror}") from None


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
        raise ValueError(f"a command cannot set {name[:64]}: PATH, LD_* and TSBRIDGE_* are reserved")
    return name, value
