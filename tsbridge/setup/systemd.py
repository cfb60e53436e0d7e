"""A user timer that calls the tick, for machines without cron."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from tsbridge import programs
from tsbridge.crontab import tick_command
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.home import Home, account
from tsbridge.monitor.alerts.channels import TIMER_MARK
from tsbridge.runner import records

SERVICE = """\
[Unit]
Description=tsbridge's tick

[Service]
Type=oneshot
# Through a shell, since systemd refuses a program whose own path has unusual characters.
ExecStart=/usr/bin/env {home} /bin/sh -c 'exec "$$0" "$$@"' {program} tick
# Jobs descend from the tick and outlive it. Without these, systemd would kill them when it ends or runs out of memory.
KillMode=process
OOMPolicy=continue
# A tick that hung would keep all later ones from starting.
TimeoutStartSec=10min
# The journal gets what the tick prints, but no lines about each start.
SyslogLevel=err
LogLevelMax=err
"""
TIMER = """\
[Unit]
Description=Call tsbridge's tick each minute

[Timer]
OnCalendar=minutely
AccuracySec=1s

[Install]
WantedBy=timers.target
"""


def timer_path(home: Home) -> Path:
    """Each home has units of its own."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    mark = hashlib.sha256(os.fsencode(home.path)).hexdigest()[:8]
    return Path(config, "systemd", "user", f"tsbridge-{mark}.timer")


def has_timer(home: Home) -> bool:
    return timer_path(home).exists()


def install(home: Home) -> bool:
    """Write the units and start the timer. Say whether the units had to change."""
    timer = timer_path(home)
    program = " ".join(map(_word, tick_command.tick_command()))
    service = SERVICE.format(home=_word(f"TSBRIDGE_HOME={home.path}"), program=program)
    units = {timer.with_suffix(".service"): service, timer: TIMER}
    changed = any(not path.exists() or path.read_text("utf-8") != text for path, text in units.items())
    was_installed = has_timer(home)
    try:
        timer.parent.mkdir(parents=True, exist_ok=True)
        for path, text in units.items():
            path.write_text(text, "utf-8")
        _systemctl("daemon-reload")
        _systemctl("enable", "--now", timer.name)
    except (Unavailable, OSError):
        if not was_installed:  # Units that systemd never took would pass for a timer that works.
            _delete_units(home)
        raise
    home.write(TIMER_MARK, json.dumps({"timer": str(timer)}))
    return changed


def remove(home: Home) -> bool:
    """Say whether there was a timer."""
    records.remove(f"{home.path}/{TIMER_MARK}")
    if not has_timer(home):
        return False
    _systemctl("disable", "--now", timer_path(home).name)
    _delete_units(home)
    _systemctl("daemon-reload")
    return True


def _delete_units(home: Home) -> None:
    for suffix in (".timer", ".service"):
        with suppress(FileNotFoundError, NotADirectoryError):
            timer_path(home).with_suffix(suffix).unlink()


def check(home: Home) -> str:
    name = timer_path(home).name
    try:
        _systemctl("is-active", name)
    except programs.Failed as error:
        raise Unavailable(f"{name} is not running ({error}); run `tsbridge init --systemd`") from None
    if problem := lingering_problem():
        raise Unavailable(problem)
    return f"{name} is running"


def lingering_problem() -> str | None:
    user = account().pw_name
    with suppress(Unavailable):  # It fails for a user who is neither logged in nor lingering.
        if _call("loginctl", "show-user", user, "--property=Linger", "--value").strip() == "yes":
            return None
    return f"lingering is off, so jobs run only while you are logged in; run: sudo loginctl enable-linger {user}"


def killing_problem() -> str | None:
    """Whether it strikes depends on how cron opens its sessions, which only a tick can find out."""
    try:
        config = _call("systemd-analyze", "cat-config", "systemd/logind.conf")
    except Unavailable:
        return None
    built_in = re.findall(r"^#KillUserProcesses=(\w+)", config, re.MULTILINE)[:1]
    chosen = re.findall(r"^\s*KillUserProcesses\s*=\s*(\w+)", config, re.MULTILINE)
    if ["no", *built_in, *chosen][-1].lower() not in ("yes", "y", "true", "t", "on", "1"):
        return None
    return (
        "logind has KillUserProcesses=yes, and may kill every job when the tick that started it ends; "
        "`tsbridge init --systemd` is safe from that"
    )


def _systemctl(*arguments: str) -> str:
    return _call("systemctl", "--user", *arguments)


def _call(*argv: str) -> str:
    return tick_command.call(argv, "this machine has no systemd, so use plain `tsbridge init`")


def _word(text: str) -> str:
    """One word of a command line in a unit."""
    if not text.isprintable():
        raise InvalidInput("systemd cannot take a path that has a line break, or bytes that are not UTF-8")
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("$", "$$")
    return f'"{escaped}"'
