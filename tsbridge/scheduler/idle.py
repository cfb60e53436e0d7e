"""A fast path for a tick with nothing to do, which finds that out without loading peewee.

It makes no decision of its own: at the least sign of work, or of anything unusual, it leaves all to the full tick.
"""

import json
import os
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from tsbridge.home import Home
from tsbridge.localtime import host_zone
from tsbridge.runner import processes, wakeup
from tsbridge.states import DELAYS, Waits

FORMAT = 4  # of the tables that this knows
HANDOVERS = "handovers"
RETENTION_EVERY = 3600
NEXT_TICK = 60
BUSY_FOLDERS = ("tickets", "receipts")

SIGNS_OF_WORK = (
    "tsbridge_version WHERE number != :format",
    "tsbridge_job WHERE next_due <= :now",
    "tsbridge_job WHERE stale_at <= :now",
    "tsbridge_hold AS hold WHERE until IS NULL AND since <= :now - 7 * 86400"
    " AND 'pause ' || hold.id NOT IN (SELECT cause FROM tsbridge_incident)",
    "tsbridge_job WHERE standby > 0",
    "tsbridge_job WHERE watches = 1",
    "tsbridge_run WHERE state IN ('queued', 'running')",
    f"tsbridge_run WHERE waits IN {tuple(kind.value for kind in Waits if kind not in DELAYS)}",
    "tsbridge_run WHERE stop > ''",
    "tsbridge_run WHERE not_before < :soon",
    "tsbridge_run WHERE expires_at < :soon",
    "tsbridge_run WHERE late_at > 0 AND late_at <= :now",
    "tsbridge_queue WHERE error IS NOT NULL OR spooler_reasons IS NOT NULL",
    "tsbridge_alert WHERE next_try <= :now",
    "tsbridge_tally WHERE review_at < :soon",
    "tsbridge_incident WHERE COALESCE(expires_at, 0) <= :now",
    "tsbridge_longlist",
)
COUNT_TICK = f"""
    UPDATE tsbridge_host SET last_tick = :now
    WHERE name = :host AND home = :home AND zone = :zone AND boot = :boot AND handovers >= :handovers
      AND last_tick BETWEEN :now - {wakeup.TICKS_STOPPED_AFTER} AND :now
      AND tidied_at BETWEEN :now - {RETENTION_EVERY} AND :now
      AND {" AND ".join(f"NOT EXISTS (SELECT 1 FROM {sign})" for sign in SIGNS_OF_WORK)}
"""


class TickResult(NamedTuple):
    settings: Mapping[str, object]  # the host's, as they were written
    errors: Mapping[str, str]  # by queue
    stranded: Sequence[str] = ()  # the channels whose alerts the tick must send itself
    mail_error: str | None = None


def read_handovers(home: Home) -> tuple[int, float]:
    """The home's count of hand-overs, and the time of the last. `restore` says what they are for."""
    try:
        with open(f"{home.path}/{HANDOVERS}", "rb", buffering=0) as file:
            count, time = file.read().split()
        return int(count), float(time)
    except (FileNotFoundError, ValueError):
        return 0, 0


def tick(home: Home) -> TickResult | None:
    """Count the tick if there is nothing to do.

    Only on the home's own SQLite file: a server's driver takes longer to load than all that this saves.
    """
    path = f"{home.path}/tsbridge.db"
    if home.settings.db != "" or os.environ.get("TSBRIDGE_DB") or home.check_machine() or not os.path.exists(path):
        return None
    if any(os.listdir(f"{home.path}/{folder}") for folder in BUSY_FOLDERS):
        return None
    now = home.now()
    values = {
        "format": FORMAT,
        "now": now,
        "soon": now + NEXT_TICK,
        "host": home.host,
        "home": home.settings.id,
        "zone": host_zone(),
        "boot": processes.boot(),
        "handovers": read_handovers(home)[0],
    }
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            if not database.execute(COUNT_TICK, values).rowcount:
                return None
            (settings,) = database.execute("SELECT settings FROM tsbridge_host WHERE name = :host", values).fetchone()
    except sqlite3.Error:
        return None
    return TickResult(json.loads(settings), errors={})
