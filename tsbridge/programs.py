"""Calls another program through sh, with a time limit."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tsbridge.errors import Unavailable

ANY_CODE = tuple(range(-signal.NSIG, 256))  # so that sh raises for none


class Failed(Unavailable):
    """The program failed. The message never holds its arguments."""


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
    """What the program printed. Raises Failed, or Hung at the time limit."""
    import sh

    name = name or os.path.basename(argv[0])
    started = time.monotonic()
    try:
        # sh's own `_timeout` polls, and so makes every call take 100 ms.
        timeout = sh.Command("timeout", ["/usr/bin", "/bin", *env.get("PATH", "").split(":")])
        ended = timeout(
            *("-k", "1", str(seconds), *argv),
            _in=stdin,
            _env=dict(env),
            _cwd=cwd,
            _tty_out=False,
            _new_session=True,
            _return_cmd=True,
            _ok_code=ANY_CODE,
        )
    except sh.CommandNotFound:
        raise Failed(f"{name} could not be started: timeout, of coreutils or busybox, is not installed") from None
    except sh.ForkException as error:
        cause = str(error).strip().splitlines()[-1].strip()
        raise Failed(f"{name} could not be started: {cause}") from None
    if ended.exit_code == 0:
        return os.fsdecode(ended.stdout)
    # The code cannot tell: GNU's timeout gives 124, and busybox's gives whatever the program made of the signal.
    if time.monotonic() - started >= seconds:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(ended.pid, signal.SIGKILL)  # busybox's timeout spares the program's children
        raise Hung(f"{name} did not finish within {seconds} seconds")
    raise Failed(_failure(name, ended.exit_code, ended.stderr or ended.stdout))


def _failure(name: str, code: int, output: bytes) -> str:
    end = f"{name} exited with {code}" if code > 0 else f"{name} was killed by signal {-code}"
    said = " ".join(output[-500:].decode(errors="replace").split())
    return f"{end}: {said}" if said else end
