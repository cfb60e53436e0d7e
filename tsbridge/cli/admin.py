"""Commands that set tsbridge up and look after it."""

import textwrap
import time
from typing import Annotated

from typer import Exit, Option

from tsbridge.cli import common as c
from tsbridge.cli import screen
from tsbridge.cli.common import bridge, option, say
from tsbridge.db.access import forget_host, session, settle
from tsbridge.errors import InvalidInput
from tsbridge.home import quote
from tsbridge.scheduler import requests as control
from tsbridge.scheduler import retention as upkeep
from tsbridge.scheduler import tick as ticking
from tsbridge.scheduler.context import spooler_of
from tsbridge.setup import crontab_move as crontab
from tsbridge.spoolers import ts
from tsbridge.text import counted, printable


def init(
    db: Annotated[
        str | None, option("The database. TSBRIDGE_DB keeps a password out of the process list.", "URL")
    ] = None,
    host: Annotated[str | None, option("This host's name in a shared database.", "NAME")] = None,
    no_crontab: Annotated[bool, Option("--no-crontab", help="Something else will call the tick.")] = False,
    remove: Annotated[bool, Option("--remove", help="Take the tick out of your crontab.")] = False,
    forget: Annotated[str | None, option("Remove another host, which has gone for good, and its jobs.", "HOST")] = None,
) -> None:
    """Put the tick in your crontab, and save the settings that it needs.

    Example: tsbridge init
    """
    home = bridge.home
    if remove + (forget is not None) + (db is not None or host is not None or no_crontab) > 1:
        raise InvalidInput("--remove and --forget take no other option")
    if forget is not None:
        with session(home) as me:
            if forget == me.name:
                raise InvalidInput(f"{forget} is this host")
            forget_host(forget, time.time())
        say(f"Forgot {forget}.")
        return
    if remove:
        say("The tick is out of your crontab." if crontab.set_tick(home, False) else "Your crontab has no tick.")
        return
    settle(home, db, host)
    with session(home):
        ts.find(home, afresh=True)
    if not no_crontab:
        added = crontab.set_tick(home, True)
        say(f"Your crontab {'now has' if added else 'already has'} the line:\n  {crontab.tick_line(home)}")
    say(f"State is kept in {home.path}. `tsbridge doctor` checks the set-up.")


def tick() -> None:
    """Make due runs, recover from what has died, and retry alerts. Cron calls this; it is silent when all is well.

    Example: tsbridge tick
    """
    ticking.tick(bridge.home)


def env(queue: c.Queue = None) -> None:
    """Print shell exports that point plain ts at a queue and at the hook.

    Example: eval "$(tsbridge env)"
    """
    with session(home := bridge.home) as host:
        home.install()
        spooler = spooler_of(home, control.find_queue(host.name, queue or "default"))
        if not isinstance(spooler, ts.Ts):
            raise InvalidInput(f"the queue {queue} does not run on ts")
        for name, value in spooler.exports().items():
            print(f"export {name}={quote(value)}")


def doctor(json: c.Json = False) -> None:
    """Check all that a run depends on, and say how to mend what is wrong.

    Example: tsbridge doctor
    """
    from tsbridge.setup.doctor import examine

    findings = []
    for finding in examine(bridge.home):
        findings.append(finding)
        if not json:
            mark = screen.paint(("ok  ", "green") if finding.ok else ("FAIL", "red")).coloured
            text = textwrap.wrap(
                printable(f"{finding.subject}: {finding.message}"),
                screen.size().columns - 6,
                break_long_words=False,
                break_on_hyphens=False,
            )
            print(f"{mark}  " + "\n      ".join(text), flush=True)
    if json:
        screen.print_json(findings)
    raise Exit(int(not all(finding.ok for finding in findings)))


def prune(
    older_than: Annotated[
        str | None, option("Remove runs that ended longer ago. Default: keep_history.", "DURATION")
    ] = None,
    logs: Annotated[str | None, option("Remove older log files. Default: keep_logs.", "DURATION")] = None,
) -> None:
    """Remove old runs and log files. Each job's latest run and latest failure stay.

    Example: tsbridge prune --older-than 90d
    """
    given = {key: value for key, value in (("keep_history", older_than), ("keep_logs", logs)) if value is not None}
    with session(home := bridge.home) as host:
        files, runs = upkeep.prune(home, host, host.settings | given, time.time())
    say(f"Removed {counted(runs, 'run')} and {counted(files, 'log file')}.")
