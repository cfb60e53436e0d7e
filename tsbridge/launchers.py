"""The scripts in the home's `bin`. Queued work and the waiter name only these, so they survive an upgrade."""

import os
import sys

from tsbridge.runner import processes, tickets, wakeup

PACKAGE = os.path.dirname(os.path.abspath(__file__))
LONGEST_SHEBANG = 100
COMMAND = "bin/tsbridge"  # for this home, whatever the caller's PATH and variables


def python() -> str:
    """Inside a web server, sys.executable may be the server."""
    if "python" in os.path.basename(sys.executable):
        return sys.executable
    return f"{sys.prefix}/bin/python3"


def quote(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def scripts(home: str) -> dict[str, str]:
    """Each script by its path in the home."""
    worker = f"from tsbridge.runner.worker import main\nos._exit(main({home!a}, sys.argv[1]))\n"
    hook = f"from on_finish import main\nmain({home!a}, sys.argv[1:])\nos._exit(0)\n"
    return {
        tickets.WORKER: _lean_python() + worker,
        "bin/on_finish": _lean_python() + hook,
        "bin/background": _background(home),
        "bin/waiter": _waiter(home),
        COMMAND: f'#!/bin/sh\nexport TSBRIDGE_HOME={quote(home)}\nexec {quote(python())} -P -m tsbridge "$@"\n',
    }


def _lean_python() -> str:
    """The first lines of a script that skips Python's set-up of site-packages, which takes longer than the script."""
    hooks = f"{PACKAGE}/hooks"
    if not os.path.exists(hooks):  # a checkout keeps it beside the package
        hooks = f"{os.path.dirname(PACKAGE)}/hooks"
    libraries = [folder for folder in sys.path if folder.endswith(("/site-packages", "/dist-packages"))]
    folders = list(dict.fromkeys([os.path.dirname(PACKAGE), hooks, *libraries]))
    return f"{_shebang()}\nimport os, sys\nsys.path += {folders!a}\n"


def _shebang() -> str:
    """A path that is long or has spaces must go through sh."""
    if len(python()) < LONGEST_SHEBANG and python().isascii() and len(python().split()) == 1:
        return f"#!{python()} -ISXutf8"
    return f'#!/bin/sh\n"""true"\nexec {quote(python())} -ISXutf8 "$0" "$@"\n"""'


def _background(home: str) -> str:
    return (
        "#!/bin/sh\n"
        "cd /\n"
        f"export TSBRIDGE_HOME={quote(home)} {processes.OWN}=1\n"
        f'exec {quote(python())} -P -X utf8 -m tsbridge background "$@"\n'
    )


def _waiter(home: str) -> str:
    return (
        "#!/bin/sh\n"
        f"read -r word <&{wakeup.PIPE} || exit\n"
        f'[ "$word" = {wakeup.LEAVE.decode().strip()} ] && exit\n'
        "trap '' ALRM\n"
        f'exec {quote(f"{home}/bin/background")} {wakeup.CYCLE} "$1"\n'
    )
