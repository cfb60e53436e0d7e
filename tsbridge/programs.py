"""Calls another program through sh, with a time limit."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tsbridge.errors import Unavailable


class Failed(Unavailable):
    """The program failed. The message never holds its arguments."""

    def __init__(self, message: str, printed: str = "") -> None:
        super().__init__(message)
        self.printed = printed


class Hung(Failed):
    """The program was killed at its time limit."""


def call(
    argv: Sequence[str],
    env: Mapping[str, str],
    *,
    cwd: str = "/",
    stdin: bytes = b"",
    seconds: int = 10,
    name: str = "",
) -> str:
    import sh

    name = name or os.path.basename(argv[0])
    # timeout(1) rather than sh's `_timeout`, which polls and so makes every call take 100 ms.
    limited = sh.Command("timeout", ["/usr/bin", "/bin", *env["PATH"].split(":")])
    options: dict[str, Any] = {
        "_env": dict(env),
        "_cwd": cwd,
        "_tty_out": False,
        "_new_session": True,
        "_return_cmd": True,
    }
    try:
        return os.fsdecode(limited("-k", "1", str(seconds), *argv, _in=stdin, **options).stdout)
    except sh.ErrorReturnCode as error:
        printed = os.fsdecode(error.stdout)
        if error.exit_code in (124, -9):
            raise Hung(f"{name} did not finish within {seconds} seconds", printed) from None
        said = " ".join((error.stderr or error.stdout)[-500:].decode(errors="replace").split())
        raise Failed(f"{name} exited with {error.exit_code}" + (f": {said}" if said else ""), printed) from None
    except sh.ForkException as error:
        raise Failed(f"{name} could not be started: {str(error).strip().splitlines()[-1].strip()}") from None
