"""Notices that the database has gone back in time, as when it is restored from last night's copy.

The database and the home both count the commits that let commands start. If the home has counted more, then runs that
the database takes for unstarted may have run already.
"""

import os

from tsbridge.db import statements
from tsbridge.db.alert_models import RESTORED, Incident
from tsbridge.db.models import Hold, HoldKind
from tsbridge.home import Home
from tsbridge.runner import records
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.idle import HANDOVERS, read_handovers


def count_handover(cycle: Cycle) -> None:
    if cycle.has_handed_over:
        return
    cycle.has_handed_over = True
    statements.change(cycle.host, handovers=cycle.host.handovers + 1)
    cycle.afterwards(_write, cycle.home, cycle.host.handovers, cycle.now)


def _write(home: Home, count: int, time: float) -> None:
    """In place, so that it needs no free space. It is not synced: a count that lags raises no false alarm."""
    fd = records.private(f"{home.path}/{HANDOVERS}", os.O_WRONLY | os.O_CREAT)
    try:
        os.pwrite(fd, b"%20d %20.6f" % (count, time), 0)
    finally:
        os.close(fd)


def forget(home: Home) -> None:
    """For a home that moves to another database, or to another host in it."""
    records.remove(f"{home.path}/{HANDOVERS}")


def hold_if_restored(cycle: Cycle) -> None:
    count, last_handover = read_handovers(cycle.home)
    if count <= cycle.host.handovers:
        return
    statements.change(cycle.host, handovers=count)
    if hold := cycle.holds.restore():
        statements.change(hold, since=last_handover)
    else:
        hold = Hold(host=cycle.host.name, kind=HoldKind.RESTORED, since=last_handover)
        cycle.holds.all.append(statements.insert(hold))
    Incident.delete().where(Incident.cause == RESTORED, Incident.host == cycle.host.name).execute()  # this one is news
