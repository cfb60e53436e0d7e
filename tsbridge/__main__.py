"""The entry point. The tick and the background processes go round typer, which is slow to load."""

import io
import os
import signal
import sys

from tsbridge.errors import Error, InvalidInput
from tsbridge.home import Home
from tsbridge.runner import wakeup as wake


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no child's exit status can be read
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments, code = sys.argv[1:], 0
    try:
        try:
            if arguments == ["tick"]:
                from tsbridge.scheduler.tick import tick

                tick(Home())
            elif len(arguments) == 2 and arguments[0] == "background":
                _background(arguments[1])
            else:
                from tsbridge.cli import app

                app.run(arguments)
        finally:
            sys.stdout.flush()
    except SystemExit as stop:
        code = int(stop.code or 0)
    except Error as error:
        from tsbridge.text import printable

        print("tsbridge:", printable(str(error), keep="\n"), file=sys.stderr)
        code = 2 if isinstance(error, InvalidInput) else 1
    except BrokenPipeError:
        code = 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except OSError as error:
        print("tsbridge:", error, file=sys.stderr)
        code = 1
    if database := sys.modules.get("tsbridge.db.connection"):
        database.close()
    os._exit(code)  # taking the interpreter apart would add a tenth to an idle tick


def _background(name: str) -> None:
    os.closerange(wake.INHERITED + 1, os.sysconf("SC_OPEN_MAX"))  # a hook's connection to ts, or a web server's sockets
    os.set_inheritable(wake.INHERITED, False)
    from tsbridge.alerts import send as delivery
    from tsbridge.scheduler import cycle as advance

    with delivery.unwatched(home := Home(create=False)):
        if name == wake.ADVANCE:
            advance.serve(home)
        else:
            delivery.serve(home, name.partition(".")[2])


if __name__ == "__main__":
    main()
