"""What the worker's child does to become the command, in the same surroundings whoever queued it."""

import posix

from tsbridge.runner import processes, tickets
from tsbridge.runner import records as frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, NoReturn
else:
    import _signal as signal


def become(order: "dict[str, Any]", output: int, ticket: int, end: int, status: "dict[str, Any]") -> "NoReturn":
    """`end` is the offset in the ticket at which the secrets go."""
    code, doing = 126, "cannot start"
    try:
        posix.setsid()
        posix.dup2(output, 1)
        posix.dup2(output, 2)
        # This process holds the ticket's lock until it execs, so the command is never both alive and unknown.
        tickets.write_status(ticket, status | {"command": processes.identity(posix.getpid())})
        env = _environment(order, ticket, end)
        posix.dup2(_input(order["stdin"]), 0)
        posix.umask(0o022)
        if order["limits"]:
            _restore(*order["limits"])
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        doing = "cannot enter the directory"
        posix.chdir(order["cwd"])
        code, cause = _execute(order["argv"], env)
        posix.write(2, _bytes(f"tsbridge: {order['argv'][0]}: {cause}\n"))
    except (OSError, ValueError) as error:
        posix.write(2, _bytes(f"tsbridge: {doing}: {error}\n"))
    finally:
        posix._exit(code)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _execute(argv: list[str], env: dict[str, str]) -> tuple[int, str]:
    """Returns only if it fails, with the code that a shell would give."""
    failure = 127, "not found"
    for folder in [""] if "/" in argv[0] else [f"{part or '.'}/" for part in env["PATH"].split(":")]:
        try:
            posix.execve(folder + argv[0], argv, env)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            if not folder or posix.access(folder + argv[0], posix.F_OK):  # not just a closed folder on the PATH
                failure = 126, f"not executable: {error.strerror}"
    return failure


def _environment(order: "dict[str, Any]", ticket: int, end: int) -> dict[str, str]:
    own = {name.decode(errors="replace"): value for name, value in posix.environ.items()}
    env = {
        name: value.decode(errors="surrogateescape") for name, value in own.items() if name.startswith(order["inherit"])
    }
    env |= order["env"]
    if order["env_file"]:
        from tsbridge.runner import env_file

        values = env_file.read(order["env_file"])
        with open(ticket, "r+b", closefd=False) as file:
            file.seek(end)
            file.write(frames.pack([_bytes(secret) for secret in env_file.secrets(values)]))
        posix.fsync(ticket)  # output that survives a power cut must still be masked
        env |= values
    return dict(env | order["variables"])


def _input(text: str | None) -> int:
    if text is None:
        return posix.open("/dev/null", posix.O_RDONLY)
    fd = posix.memfd_create("stdin")
    posix.pwrite(fd, _bytes(text), 0)
    return fd


def _restore(niceness: int, *limits: int) -> None:
    """Undo `nice` and `ulimit` of whoever happened to hand this run over, as far as the kernel allows."""
    import resource
    from contextlib import suppress

    for number, soft in enumerate(limits):
        hard = resource.getrlimit(number)[1]
        with suppress(ValueError):  # it is above the hard limit
            resource.setrlimit(number, (soft, hard))
    with suppress(PermissionError):
        posix.setpriority(posix.PRIO_PROCESS, 0, niceness)
