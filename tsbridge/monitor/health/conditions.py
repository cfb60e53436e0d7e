"""Lists every current problem other than failed runs, for `status` and for the tick's alerts."""

from collections.abc import Iterator
from dataclasses import dataclass

from tsbridge.db.alert_models import RESTORED, TROUBLE
from tsbridge.db.models import Host, Job
from tsbridge.home import Home
from tsbridge.monitor.alerts import send, survival
from tsbridge.monitor.health import overdue, ticks
from tsbridge.monitor.health.overdue import Overdue
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.text import clip, counted, stamp


@dataclass(frozen=True)
class Condition:
    text: str
    brief: str  # the same with only names, ids and times, for a page that others will see
    run: int | None = None
    cause: str = ""  # names it from one tick to the next
    title: str = ""  # of its alert; without one, nobody is alerted now
    body: str = ""
    overdue: Overdue | None = None


def plain(text: str, run: int | None = None) -> Condition:
    """One that only the verdict has."""
    return Condition(text, text, run)


def find(home: Home, host: Host, work: Snapshot) -> list[Condition]:
    found = [*_restore(work), *map(_overdue, overdue.find(work)), *_queues(work), *_channels(host), *_folders(host)]
    if host.name == home.host:
        found += [*_machine(home), *_other_hosts(host, work)]
    return found


def _restore(work: Snapshot) -> Iterator[Condition]:
    """The held runs wait for the user, and never become overdue."""
    if hold := work.holds.restore():
        text = "The database was restored, and runs that might repeat are held."
        text += " `tsbridge unpause --restored` lets them go."
        body = (
            f"It lacks work that was started up to {stamp(hold.since)}, so it seems to be an older copy.\n"
            "Runs that were due by then are held, since they may have run already. Later ones go on.\n"
            "See them with `tsbridge history --state pending`, cancel those that must not repeat, and then run "
            "`tsbridge unpause --restored`."
        )
        yield Condition(text, text, None, RESTORED, "the database went back in time", body)


def _overdue(found: Overdue) -> Condition:
    text = f"Overdue: {found.title}."
    if found.behind:
        names = dict.fromkeys(run.title for run in found.behind)
        text += f" Behind it: {clip(', '.join(names), 60)}."
    text += f" {found.remedy}."
    return Condition(text, text, found.run.id if found.run else None, found.cause, found.title, overdue=found)


def _queues(work: Snapshot) -> Iterator[Condition]:
    for name, queue in sorted(work.queues.items()):
        if queue.error:
            brief = f"The queue {name} cannot be served"
            title = f"the queue {name} cannot be served"
            body = f"{queue.error}\nIts runs wait, and go on by themselves once this is mended."
            yield Condition(f"{brief}: {queue.error}", f"{brief}.", None, f"{TROUBLE}queue {name}", title, body)


def _channels(host: Host) -> Iterator[Condition]:
    """What they refuse goes to the local mail, so they need no alert of their own."""
    for name, refusal in send.refusals(host).items():
        yield plain(f"The channel {name} has not taken {counted(refusal.count, 'alert')}. See `tsbridge alerts`.")


def _folders(host: Host) -> Iterator[Condition]:
    for job in Job.select(Job.id, Job.name, Job.trouble).where(Job.watches == True, Job.host == host.name):  # noqa: E712
        if job.trouble:
            brief = f"The files of {job.name} cannot be looked at"
            title = f"the files of the job {job.name} cannot be looked at"
            body = f"{job.trouble}\nIts files there get their runs once the folder can be read again."
            yield Condition(f"{brief}: {job.trouble}.", f"{brief}.", None, f"{TROUBLE}files {job.id}", title, body)


def _machine(home: Home) -> Iterator[Condition]:
    if renamed := home.check_machine():
        text = _sentence(renamed)
        yield Condition(text, text, None, f"{TROUBLE}renamed", "this machine was renamed", renamed)
    if fault := survival.fault(home):  # the tick tells of this itself, since nothing that it starts would live to
        yield plain(_sentence(fault))


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def _other_hosts(me: Host, work: Snapshot) -> Iterator[Condition]:
    """One that has stopped cannot say so. It is worth an alert once it has left work undone."""
    for host in ticks.stopped_hosts(me, work.now):
        stopped = ticks.tick_problem(host, work.now)
        is_ours_to_tell = ticks.is_watching_others(me, work.now) and not work.holds.silence(None, work.now)
        undone = _undone(Snapshot(host.name, work.now)) if is_ours_to_tell else []
        title = f"the host {host.name} is not doing its work" if undone else ""
        body = (
            f"{stopped}.\nNot done: {clip(', '.join(undone), 200)}\n"
            f"Run `tsbridge doctor` there. If it has gone for good, run `tsbridge init --forget {host.name}` here."
        )
        text = f"Host {host.name}: {stopped}."
        yield Condition(text, text, None, f"{TROUBLE}host {host.name}", title, body)


def _undone(work: Snapshot) -> list[str]:
    """The names of its overdue work that wants alerts."""
    return sorted({job or "one-offs" for found in overdue.find(work) for job, _ in overdue.audience_of(work, found)})
