"""Carries out `init` and `init --remove`: saves the home's settings, and installs or removes the tick."""

import shutil
from dataclasses import dataclass

from tsbridge.applying.stored import stored
from tsbridge.crontab import storage
from tsbridge.db.access import file_errors, open_home
from tsbridge.errors import Error
from tsbridge.home import Home
from tsbridge.monitor.alerts import channels, survival
from tsbridge.monitor.health import verdict
from tsbridge.runner import wakeup
from tsbridge.setup import hosts, systemd
from tsbridge.spoolers import ts


@dataclass(frozen=True)
class Installed:
    home: str
    crontab_line: str | None
    timer: str | None  # the path of the systemd timer
    is_new: bool  # the line or the timer was not there yet, or was different
    variables: list[str]  # the names of those that are saved for the tick, apart from PATH
    warnings: list[str]


@dataclass(frozen=True)
class Uninstalled:
    had_crontab_line: bool
    had_timer: bool
    stopped_jobs: list[str]  # those with a schedule or `on_file`
    warnings: list[str]


def install(home: Home, url: str | None, host_name: str | None, use_crontab: bool, use_systemd: bool) -> Installed:
    hosts.initialize_home(home, url, host_name)
    with open_home(home) as host:
        ts.find(home, afresh=True)
        warnings = [survival.fault(home), channels.reach_nobody(home, host)]
    line = timer = None
    is_new = False
    with file_errors(home):
        # Repeating `init`, as after an upgrade, keeps the timer and does not add a second caller.
        if use_systemd or (use_crontab and systemd.has_timer(home)):
            is_new = systemd.install(home)
            timer = str(systemd.timer_path(home))
            warnings += [systemd.lingering_problem(), _leave_crontab(home)]
        elif use_crontab:
            is_new = storage.set_tick(home, True)
            line = storage.tick_line(home)
        if not timer:
            warnings.append(systemd.killing_problem())
        verdict.expect_tick(home)
        wakeup.replace_waiter(home.path)
    variables = sorted(home.settings.env.keys() - {"PATH"})
    return Installed(home.path, line, timer, is_new, variables, [warning for warning in warnings if warning])


def _leave_crontab(home: Home) -> str | None:
    """The timer works already, so a crontab that cannot be read is only worth a warning."""
    try:
        _remove_line(home)
    except Error as error:
        return f"if your crontab has a line for the tick, take it out: {error}"
    return None


def _remove_line(home: Home) -> bool:
    return bool(shutil.which("crontab")) and storage.set_tick(home, False)


def uninstall(home: Home) -> Uninstalled:
    with file_errors(home):
        had_timer = systemd.remove(home)
        had_line = _remove_line(home)
        if not home.is_made:
            return Uninstalled(had_line, had_timer, [], [])
        wakeup.dismiss_waiter(home.path)
    try:
        with open_home(home) as host:
            jobs = stored(host.name).jobs
    except Error as error:  # A broken database must not keep anybody from stopping the tick.
        return Uninstalled(had_line, had_timer, [], [f"the jobs that will no longer run cannot be listed: {error}"])
    stopped = sorted(name for name, job in jobs.items() if (job.has_schedule or job.on_file) and job.enabled)
    return Uninstalled(had_line, had_timer, stopped, [])
