"""Whether a host's tick still comes. A host that has stopped cannot say so, so one that shares its database does."""

from tsbridge.db.models import Host, Job, Run
from tsbridge.monitor.alerts.decide import Alerter
from tsbridge.monitor.health import overdue
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.runner import wakeup
from tsbridge.states import UNFINISHED
from tsbridge.text import DAY, clip, span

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


def review(alerts: Alerter, me: Host, now: float) -> None:
    """Alert on the stopped hosts that have left work undone. Of those that still tick, only the oldest does so."""
    ticking = [host.id for host in _hosts() if not tick_problem(host, now)]
    if ticking[:1] != [me.id] or alerts.is_silenced(None):
        return
    for host in stopped_hosts(me, now):
        if undone := _undone(Snapshot(host.name, now)):
            body = (
                f"{tick_problem(host, now)}.\nNot done: {clip(', '.join(undone), 200)}\n"
                f"Run `tsbridge doctor` there. If it has gone for good, run `tsbridge init --forget {host.name}` here."
            )
            alerts.system_alert(f"host {host.name}", f"the host {host.name} is not doing its work", body, DAY)


def _undone(work: Snapshot) -> list[str]:
    """The names of its overdue work that wants alerts."""
    return sorted({job or "one-offs" for found in overdue.find(work) for job, _ in overdue.audience_of(work, found)})


def _hosts() -> list[Host]:
    return list(Host.select(Host.id, Host.name, Host.home, Host.last_tick).order_by(Host.id))
