"""The commands `init`, `tick`, `env`, `doctor` and `prune`."""

import shlex
import textwrap
from typing import Annotated

from typer import Exit

from tsbridge.api.maintain import PlainTs, Setup
from tsbridge.cli import screen
from tsbridge.cli.common import Json, option, say, switch
from tsbridge.errors import InvalidInput
from tsbridge.setup.doctor import Finding
from tsbridge.setup.install import Installed, Uninstalled
from tsbridge.text import counted, printable

MOST_NAMES = 30
MARK_WIDTH = 6

bridge = Setup()


def init(
    db: Annotated[
        str | None, option("The database's URL. If it has a password, set TSBRIDGE_DB instead.", "URL")
    ] = None,
    host: Annotated[str | None, option("This host's name in a shared database.", "NAME")] = None,
    systemd: Annotated[bool, switch("--systemd", "Use a systemd user timer in place of cron.")] = False,
    no_crontab: Annotated[
        bool, switch("--no-crontab", "Leave the crontab alone; you will call the tick yourself.")
    ] = False,
    remove: Annotated[bool, switch("--remove", "Take the tick out of your crontab, or remove its timer.")] = False,
    forget: Annotated[str | None, option("Remove a retired host and its jobs from the database.", "HOST")] = None,
) -> None:
    """Set tsbridge up for this user.

    Adds `tsbridge tick` to your crontab, and saves the settings and variables that it needs.

    Example: tsbridge init
    """
    sets_up = db is not None or host is not None or no_crontab or systemd
    if [remove, forget is not None, sets_up].count(True) > 1:
        raise InvalidInput("--remove and --forget take no other option")
    if forget is not None:
        bridge.forget_host(forget)
        say(f"Forgot {forget}.")
    elif remove:
        _tell_uninstalled(bridge.uninstall())
    else:
        _tell_installed(bridge.init(db=db, host=host, crontab=not no_crontab, systemd=systemd))


def _tell_installed(installed: Installed) -> None:
    adverb = "now" if installed.is_new else "already"
    if installed.crontab_line:
        say(f"Your crontab {adverb} has the line:\n  {installed.crontab_line}")
    if installed.timer:
        say(f"systemd {adverb} calls the tick, by the timer:\n  {installed.timer}")
    if installed.variables:
        say(f"Saved for the tick: {', '.join(installed.variables)}.")
    say(f"State is kept in {installed.home}. `tsbridge doctor` checks the set-up.")
    for warning in installed.warnings:
        say(f"warning: {warning}")


def _tell_uninstalled(uninstalled: Uninstalled) -> None:
    if uninstalled.had_timer:
        say("The tick's timer is removed.")
    if uninstalled.had_crontab_line:
        say("The tick is out of your crontab.")
    elif not uninstalled.had_timer:
        say("Your crontab has no tick.")
    if jobs := uninstalled.stopped_jobs:
        more = f" and {len(jobs) - MOST_NAMES:,} more" if len(jobs) > MOST_NAMES else ""
        say(f"{counted(len(jobs), 'job')} will no longer run: {', '.join(jobs[:MOST_NAMES])}{more}.")
        say("`tsbridge export --crontab` prints them for cron, and `tsbridge init` starts them again.")
    for warning in uninstalled.warnings:
        say(f"warning: {warning}")


def tick() -> None:
    """Start the work that is due. Cron calls this every minute.

    It also recovers from crashes and resends alerts. It prints nothing when all is well.

    Example: tsbridge tick
    """
    bridge.tick()


def env(queue: Annotated[str, option("The queue.", "QUEUE", "--queue")] = "default") -> None:
    """Print shell exports for plain ts. Commands that you then queue with ts are recorded.

    Example: eval "$(tsbridge env)"
    """
    for name, value in PlainTs().ts_exports(queue).items():
        print(f"export {name}={shlex.quote(value)}")


def doctor(json: Json = False) -> None:
    """Check the set-up, and say how to fix problems.

    Example: tsbridge doctor
    """
    findings = []
    for finding in bridge.doctor():
        findings.append(finding)
        if not json:
            _print_finding(finding)
    if json:
        screen.print_json(findings)
    raise Exit(0 if all(finding.ok for finding in findings) else 1)


def _print_finding(finding: Finding) -> None:
    mark = screen.paint(("ok  ", "green") if finding.ok else ("FAIL", "red")).coloured
    lines = textwrap.wrap(
        printable(f"{finding.subject}: {finding.message}"),
        screen.size().columns - MARK_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )
    print(f"{mark}  " + f"\n{' ' * MARK_WIDTH}".join(lines), flush=True)


def prune(
    older_than: Annotated[
        str | None, option("Remove runs that ended longer ago. Default: keep_history.", "DURATION")
    ] = None,
    logs: Annotated[str | None, option("Remove older output and log files. Default: keep_logs.", "DURATION")] = None,
) -> None:
    """Remove old runs and log files. Open failures stay, as do each job's latest run and latest failure.

    Example: tsbridge prune --older-than 90d
    """
    pruned = bridge.prune(older_than=older_than, logs=logs)
    say(f"Removed {counted(pruned.runs, 'run')} and {counted(pruned.logs, 'log file')}.")
