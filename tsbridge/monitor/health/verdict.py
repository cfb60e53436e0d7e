"""The one answer to "is all well?", for `status`, `metrics`, `doctor` and the page."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tsbridge.db import failures
from tsbridge.db.models import Host, Job
from tsbridge.home import Home
from tsbridge.monitor.alerts import channels, send, survival
from tsbridge.monitor.health import backlog, incidents, overdue, reminders, ticks
from tsbridge.monitor.health.overdue import Overdue
from tsbridge.monitor.health.ticks import TICK_LATE
from tsbridge.monitor.health.ticks import tick_problem as tick_problem
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.text import clip, counted

if TYPE_CHECKING:
    from tsbridge.scheduler.context import Cycle

TICK_EXPECTED = "tick_expected.json"


@dataclass(frozen=True)
class Problem:
    text: str
    brief: str  # the same with only names, ids and times, for a page that others will see
    run: int | None = None


@dataclass(frozen=True)
class Verdict:
    found: list[Problem]  # all that is wrong, but for failures
    overdue: list[Overdue]
    failing: list[str]  # the jobs that have open failures
    one_offs: Problem | None  # those that are open failures
    ticking: bool
    warnings: list[str]  # worth saying, though all may be well

    @property
    def ok(self) -> bool:
        return not (self.found or self.failing or self.failed_one_off)

    @property
    def failed_one_off(self) -> int | None:
        """The latest."""
        return self.one_offs.run if self.one_offs else None

    @property
    def problems(self) -> list[str]:
        return [problem.text for problem in self.found]

    @property
    def failures(self) -> list[Problem]:
        found = []
        if self.failing:
            verb = "is" if len(self.failing) == 1 else "are"
            names = clip(", ".join(self.failing), 55)
            found.append(_problem(f"{counted(len(self.failing), 'job')} {verb} failing: {names}"))
        if self.one_offs:
            found.append(self.one_offs)
        return found

    @property
    def lines(self) -> list[str]:
        return [problem.text for problem in [*self.found, *self.failures]]


def assess(home: Home, host: Host, now: float) -> Verdict:
    work = Snapshot(host.name, now)
    late = overdue.find(work)
    is_here = host.name == home.host

    found = []
    warnings = []
    if first_tick_is_due(home, host, now):
        warnings.append("The first tick is due within a minute.")
    elif stopped := tick_problem(host, now):
        was_installed = host.last_tick is not None or _tick_installed_at(home, host) is not None
        found.append(_problem(f"{stopped}. Run `tsbridge {'doctor' if was_installed else 'init'}`."))
    found += _restore(work)
    found += [_overdue_problem(each) for each in late]
    found += _of_queues_and_channels(host, work)
    found += _of_folders(host)
    if is_here:
        found += _of_machines(home, host, now)
        if nobody := channels.reach_nobody(home, host):
            warnings.append(nobody)
    ticking = not tick_problem(host, now)
    counts = failures.counts(host.name)
    return Verdict(
        found, late, sorted(filter(None, counts)), _failed_one_offs(host, counts.get(None, 0)), ticking, warnings
    )


def watch(cycle: "Cycle") -> None:
    """For each full tick, once its due runs are made: alert on work that is not getting done."""
    work = Snapshot(cycle.host.name, cycle.now)
    late = overdue.find(work)
    incidents.review(cycle.alerts, work, late)
    backlog.review(cycle.alerts, work, {each.queue for each in late if overdue.audience_of(work, each)})
    reminders.put_off_staleness(cycle.host.name, cycle.now)
    reminders.remind_of_pauses(cycle.alerts)
    ticks.review(cycle.alerts, cycle.host, cycle.now)


def expect_tick(home: Home) -> None:
    """The host has just been set up, so the tick's absence is no problem yet."""
    home.write(TICK_EXPECTED, json.dumps({"since": home.now()}))


def first_tick_is_due(home: Home, host: Host, now: float) -> bool:
    since = _tick_installed_at(home, host)
    return host.last_tick is None and since is not None and abs(now - since) < TICK_LATE


def _tick_installed_at(home: Home, host: Host) -> float | None:
    since = home.read(TICK_EXPECTED).get("since")
    return since if host.name == home.host and isinstance(since, int | float) else None


def _problem(text: str, run: int | None = None) -> Problem:
    return Problem(text, text, run)


def _restore(work: Snapshot) -> list[Problem]:
    if work.holds.restore() is None:
        return []
    text = "The database was restored, and runs that might repeat are held. `tsbridge unpause --restored` lets them go."
    return [_problem(text)]


def _overdue_problem(found: Overdue) -> Problem:
    text = f"Overdue: {found.title}."
    if found.behind:
        names = dict.fromkeys(run.title for run in found.behind)
        text += f" Behind it: {clip(', '.join(names), 60)}."
    return _problem(f"{text} {found.remedy}.", found.run.id if found.run else None)


def _of_queues_and_channels(host: Host, work: Snapshot) -> list[Problem]:
    found = []
    for name, queue in sorted(work.queues.items()):
        if queue.error:
            brief = f"The queue {name} cannot be served"
            found.append(Problem(f"{brief}: {queue.error}", f"{brief}."))
    for name, refusal in send.refusals(host).items():
        alerts = counted(refusal.count, "alert")
        found.append(_problem(f"The channel {name} has not taken {alerts}. See `tsbridge alerts`."))
    return found


def _of_folders(host: Host) -> list[Problem]:
    found = []
    for job in Job.select(Job.name, Job.trouble).where(Job.watches == True, Job.host == host.name):  # noqa: E712
        if job.trouble:
            brief = f"The files of {job.name} cannot be looked at"
            found.append(Problem(f"{brief}: {job.trouble}.", f"{brief}."))
    return found


def _of_machines(home: Home, host: Host, now: float) -> list[Problem]:
    found = []
    for fault in filter(None, [home.check_machine(), survival.fault(home)]):
        found.append(_problem(f"{fault[0].upper()}{fault[1:]}."))
    for other in ticks.stopped_hosts(host, now):
        found.append(_problem(f"Host {other.name}: {tick_problem(other, now)}."))
    return found


def _failed_one_offs(host: Host, count: int) -> Problem | None:
    for latest in failures.latest(*failures.of(host.name, None)) if count else ():
        if count == 1:
            return _problem(f"A one-off has failed: see `tsbridge show {latest.id}`.", latest.id)
        return _problem(f"{count:,} one-offs have failed: see `tsbridge history --open`.", latest.id)
    return None
