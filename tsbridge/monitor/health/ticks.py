"""Detects hosts whose tick has stopped. Another host on the same database reports them."""

from tsbridge.db.models import Host, Job, Run
from tsbridge.runner import wakeup
from tsbridge.states import UNFINISHED
from tsbridge.text import span

TICK_LATE = wakeup.TICKS_STOPPED_AFTER


def tick_problem(host: Host, now: float) -> str | None:
    if host.last_tick is None:
        return "The tick has never run, so no schedule is kept"
    age = now - host.last_tick
    return f"The tick has stopped: the last was {span(age)} ago" if age > TICK_LATE else None


def stopped_hosts(me: Host, now: float) -> list[Host]:
    """The others that have no tick and need one."""
    return [host for host in _hosts() if host.id != me.id and tick_problem(host, now) and _needs_tick(host)]


def _needs_tick(host: Host) -> bool:
    """One that only submits to others, or only looks, has never had one."""
    if host.home is not None and host.last_tick is not None:
        return True
    if Job.select().where(Job.host == host.name).exists():
        return True
    return bool(Run.select().where(Run.state << UNFINISHED, Run.host == host.name).exists())


def is_watching_others(me: Host, now: float) -> bool:
    """Of the hosts that still tick, only the oldest alerts on those that have stopped."""
    return [host.id for host in _hosts() if not tick_problem(host, now)][:1] == [me.id]


def _hosts() -> list[Host]:
    return list(Host.select(Host.id, Host.name, Host.home, Host.last_tick).order_by(Host.id))
