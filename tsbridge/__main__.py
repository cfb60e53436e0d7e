"""The entry point of the `tsbridge` command. The tick and background processes skip typer, which is slow to load."""

import gc
import io
import os
import sys
from contextlib import suppress

from tsbridge import drivers
from tsbridge.errors import Error, InvalidInput, WaitTimeout
from tsbridge.home import Home
from tsbridge.runner import wakeup
from tsbridge.runner.lean import signal

MAKE_WORK = ("submit", "run", "retry", "resume", "backfill", "cancel")
EXIT_CODES = {InvalidInput: 2, WaitTimeout: 124}  # the second as with timeout(1)
YOUNG_OBJECTS = 50_000  # before a garbage collection; the default of 700 spends a sixth of the start-up on them


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no child's exit status can be read
    gc.set_threshold(YOUNG_OBJECTS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    code = _exit_code_of(sys.argv[1:])
    if connection := sys.modules.get("tsbridge.db.backend.connection"):
        connection.close()
    os._exit(code)  # taking the interpreter apart would add a tenth to an idle tick


def _exit_code_of(arguments: list[str]) -> int:
    try:
        try:
            _dispatch(arguments)
        finally:
            sys.stdout.flush()
    except SystemExit as stop:
        return int(stop.code or 0)
    except Error as error:
        from tsbridge.text import printable

        print("tsbridge:", printable(str(error), keep="\n"), file=sys.stderr)
        return next((code for kind, code in EXIT_CODES.items() if isinstance(error, kind)), 1)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        print("tsbridge:", error, file=sys.stderr)
        return 1
    return 0


def _dispatch(arguments: list[str]) -> None:
    home = Home()
    command = arguments[0] if arguments else None
    if command != "init":
        drivers.hide_unless_used(home)
    match arguments:
        case ["tick"]:
            from tsbridge import unattended

            unattended.tick(home)
        case ["background", name, *leave_at]:
            from tsbridge import unattended

            unattended.background(name, float(leave_at[0]) if leave_at else None)
        case _:
            if command in MAKE_WORK:
                with suppress(OSError):  # first, so that the background process starts up while this one does
                    wakeup.wake(home.path, start=False)
            from tsbridge.cli import app

            app.run(arguments)


if __name__ == "__main__":
    main()
