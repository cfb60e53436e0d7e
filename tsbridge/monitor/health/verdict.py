"""The one answer to "is all well?", for `status`, `metrics`, `doctor` and the page."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from peewee import Expression, fn

from tsbridge.db import batches
from tsbridge.db.alert_models import ONE_OFFS, JobStats
from tsbridge.db.batches import BatchProgress
from tsbridge.db.holes import Hole, open_holes
from tsbridge.db.models import Host, Job, Run
from tsbridge.home import Home
from tsbridge.jobs.definitions import AlertOn
from tsbridge.monitor.alerts import channels, send, survival
from tsbridge.monitor.health import backlog, incidents, overdue, ticks
from tsbridge.monitor.health.overdue import Overdue
from tsbridge.monitor.health.ticks import TICK_LATE
from tsbridge.monitor.health.ticks import tick_problem as tick_problem
from tsbridge.monitor.health.waiting import OF_JOBS, Snapshot
from tsbridge.states import FAILURES, Origin, State
from tsbridge.text import DAY, clip, counted, stamp

if TYPE_CHECKING:
    from tsbridge.scheduler.context import Cycle

MOST_PASSED_OVER = 1000  # failed one-offs that asked for no alert, in the search for one that did not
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
    failing: list[str]  # jobs
    failed_one_off: int | None  # the latest within a day that no retry has made good
    failed_batch: BatchProgress | None  # that one-off's
    ticking: bool
    warnings: list[str]  # worth saying, though all may be well

    @property
    def ok(self) -> bool:
        return not (self.found or self.failing or self.failed_one_off)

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
        if run := self.failed_one_off:
            found.append(_problem(self._of_failed_one_off(), run))
        return found

    def _of_failed_one_off(self) -> str:
        batch = self.failed_batch
        if batch and batch.failed > 1:
            listing = f"tsbridge history --batch {batch.name} --problems"
            return f"{batch.failed:,} runs of a batch failed: see `{listing}`."
        return f"A one-off failed within the last day: see `tsbridge show {self.failed_one_off}`."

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
    found += _holes(host)
    found += _of_folders(host)
    if is_here:
        found += _of_machines(home, host, now)
        if nobody := channels.reach_nobody(home, host):
            warnings.append(nobody)
    one_off = _failed_one_off(host, now)
    ticking = not tick_problem(host, now)
    return Verdict(found, late, _failing(host), one_off, _batch_of(one_off, now), ticking, warnings)


def watch(cycle: "Cycle") -> None:
    """For each full tick, once its due runs are made: alert on work that is not getting done."""
    work = Snapshot(cycle.host.name, cycle.now)
    late = overdue.find(work)
    incidents.review(cycle.alerts, work, late)
    backlog.review(cycle.alerts, work, {each.queue for each in late if overdue.audience_of(work, each)})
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


def _holes(host: Host) -> list[Problem]:
    by_job: dict[str, list[Hole]] = {}
    for hole in open_holes(host.name):
        by_job.setdefault(hole.job, []).append(hole)
    found = []
    for job, holes in by_job.items():
        text = f"The back-fill of {job} has {counted(len(holes), 'hole')}, from {stamp(holes[0].due_at)}."
        found.append(
            _problem(f"{text} Run `tsbridge backfill` again for those days, or with `--give-up`.", holes[0].run)
        )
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


def _failing(host: Host) -> list[str]:
    jobs = Job.select(Job.name).where(Job.host == host.name)
    rows = JobStats.select(JobStats.subject, JobStats.streak).where(
        JobStats.subject << jobs, JobStats.host == host.name
    )
    return sorted(stats.subject for stats in rows if stats.failures)


def _failed_one_off(host: Host, now: float) -> int | None:
    rows = JobStats.select().where(JobStats.subject.startswith(ONE_OFFS), JobStats.host == host.name)
    latest = [stats.last.run for stats in rows if stats.last and (stats.last.ended_at or 0) > now - DAY]
    if not latest:
        return None
    # The day's runs are searched only if the latest failure has been retried.
    return _standing_failure(host, Run.id << latest) or _standing_failure(host, Run.ended_at.between(now - DAY, now))


def _batch_of(run_id: int | None, now: float) -> BatchProgress | None:
    run = Run.select(Run.host, Run.batch).where(Run.id == run_id).first() if run_id else None
    if run is None or run.batch is None:
        return None
    return batches.progress_of(batches.find_batch(run.host, run.batch), now)


def _standing_failure(host: Host, among: Expression) -> int | None:
    """A retry that failed stands for itself. NOT IN keeps the database to the index that `among` uses."""
    retry = Run.alias()
    outcome = retry.select(retry.id).where(retry.id == Run.retried_as, retry.state << (State.SUCCEEDED, *FAILURES))
    failed = Run.select(Run.id, Run.definition).where(
        among,
        Run.state.not_in([state for state in State if state not in FAILURES]),
        Run.origin.not_in([*OF_JOBS, Origin.STEP]),
        Run.host == host.name,
        ~fn.EXISTS(outcome),
    )
    for run in failed.order_by(Run.ended_at.desc(), Run.id.desc()).limit(MOST_PASSED_OVER):
        if run.definition.alert != AlertOn.NEVER:
            return int(run.id)
    return None
