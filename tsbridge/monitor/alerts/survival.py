"""Detects that the processes a tick starts are killed or cannot run, which would stop all work.

Every tick calls this, so it loads no database.
"""

import os
from contextlib import suppress

from tsbridge.home import Home
from tsbridge.runner import records, tickets, wakeup

KILLED_MARK = "wake/killed"  # it has the time since which every tick has found the waiter dead
PATIENCE = 45  # most of the time between two ticks, so that one reboot or one kill is no fault
KILLED = (
    "what a tick leaves behind is killed, so no job can run to its end. If logind has KillUserProcesses=yes, run "
    "`tsbridge init --systemd`. If a unit of your own calls the tick, give it KillMode=process"
)


def is_listening(home: Home, name: str) -> bool:
    """Whether a process has this pipe. It has it from the moment at which it is spawned."""
    with suppress(FileNotFoundError), open(os.open(f"{home.path}/wake/{name}", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        return tickets.is_locked(pipe.fileno())
    return False


def look_at_waiter(home: Home, age: float) -> None:
    """For a tick, before it replaces the waiter that the last one left `age` seconds ago."""
    if age > wakeup.TICKS_STOPPED_AFTER or is_listening(home, wakeup.CYCLE):
        records.remove(f"{home.path}/{KILLED_MARK}")
    elif not os.path.exists(f"{home.path}/{KILLED_MARK}"):
        stamp_file(f"{home.path}/{KILLED_MARK}", home.now())


def lose_patience(home: Home) -> None:
    """An alert was left unsent, so one more dead waiter is proof enough."""
    stamp_file(f"{home.path}/{KILLED_MARK}", 0)


def stamp_file(path: str, time: float) -> None:
    os.close(records.private(path, os.O_CREAT))
    os.utime(path, (time, time))


def fault(home: Home) -> str | None:
    with suppress(FileNotFoundError):
        if abs(home.now() - os.stat(f"{home.path}/{KILLED_MARK}").st_mtime) > PATIENCE:
            return cannot_execute(home) or KILLED
    return cannot_execute(home)


def cannot_execute(home: Home) -> str | None:
    if os.access(f"{home.path}/bin/background", os.X_OK):
        return None
    return (
        f"the programs in {home.path}/bin may not run, so no job can. If its file system is mounted noexec, "
        "mount it with exec, or move the home and set TSBRIDGE_HOME; otherwise chmod u+x them"
    )
