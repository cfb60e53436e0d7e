"""Gathers the answer to "is all well?". Its cost does not depend on the length of the history."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime

from tsbridge.db.alert_models import JobStats, LastRun, new_stats
from tsbridge.db.batches import BatchProgress, open_batches
from tsbridge.db.holds import in_force
from tsbridge.db.models import Hold, HoldKind, Host, Job, Queue, Run, SeenFile
from tsbridge.home import Home
from tsbridge.jobs import triggers
from tsbridge.monitor.health import verdict as health
from tsbridge.monitor.health.waiting import Snapshot, Wait
from tsbridge.reports.failures import OpenFailures, open_failures
from tsbridge.spoolers import engines
from tsbridge.states import State, Waits
from tsbridge.text import counted, local

SHOWN = 8  # waiting runs
RECENT = 10  # results of one-offs


@dataclass(frozen=True)
class QueueStatus:
    name: str
    engine: str
    slots: int
    paused: bool
    error: str | None
    waiting: int
    running: int


@dataclass(frozen=True)
class RunStatus:
    id: int
    name: str  # its job and step, or a one-off's command
    queue: str
    state: State
    ts_id: int | None
    since: datetime | None
    why: str | None
    behind: str | None  # the run that it waits for
    job: str | None
    batch: str | None
    position: int | None
    lock: str | None  # the one that it waits for

    @property
    def brief_reason(self) -> str | None:
        """It only names the run in the way, and its lock."""
        if self.lock:
            return f"lock {self.lock}, behind {self.behind}"
        return self.behind and f"behind {self.behind}"


@dataclass(frozen=True)
class LastResult:
    run: int
    state: str
    exit_code: int | None
    ended_at: datetime | None
    duration: float | None


@dataclass(frozen=True)
class JobStatus:
    name: str
    cron: object  # as it was written: text, a list, or None
    queue: str
    paused: bool
    standby: bool
    enabled: bool
    running: bool
    attempt: int | None  # if a run of it is retrying: the attempt that runs or is waited for
    next_due: datetime | None
    instead_of_next: str | None  # why it has no next time, in words
    settling: int  # how many of its files have not stayed the same for long enough yet
    recent: list[str]
    last: LastResult | None
    last_success: datetime | None
    last_failure: int | None  # a run
    failures: int
    total_failures: int


@dataclass(frozen=True)
class OneOffs:
    recent: list[str]
    last: LastResult | None


@dataclass(frozen=True)
class HoldStatus:
    """A pause or a silence."""

    kind: HoldKind
    name: str | None
    what: str
    since: datetime
    until: datetime | None
    reason: str | None


@dataclass(frozen=True)
class Status:
    host: str
    time: datetime
    ok: bool
    verdict: list[str]  # all that is wrong, in sentences
    warnings: list[str]  # worth saying, though all may be well
    last_tick: datetime | None
    ticking: bool
    problems: list[str]  # the verdict without the failures
    overdue: list[int]
    failing: list[str]
    failed_one_off: int | None
    open_failures: list[OpenFailures]
    holds: list[HoldStatus]
    queues: list[QueueStatus]
    batches: list[BatchProgress]
    running: list[RunStatus]
    waiting: list[RunStatus]
    waiting_count: int
    jobs: list[JobStatus]
    one_offs: OneOffs
    other_hosts: list["Status"] = field(default_factory=list)


def gather(home: Home, host: Host, now: float, all_hosts: bool = False) -> Status:
    status = status_of(home, host, Snapshot(host.name, now), health.assess(home, host, now))
    if not all_hosts:
        return status
    others = Host.select().where(Host.id != host.id).order_by(Host.name)
    return replace(status, other_hosts=[gather(home, other, now) for other in others])


def status_of(home: Home, host: Host, work: Snapshot, verdict: health.Verdict) -> Status:
    failed = open_failures(host.name, work.holds, work.now)
    pending = Run.select().where(Run.waits << [kind for kind in Waits if kind != Waits.LIST], Run.host == host.name)
    return Status(
        host=host.name,
        time=local(work.now),
        ok=verdict.ok,
        verdict=verdict.lines,
        warnings=verdict.warnings,
        last_tick=local(host.last_tick),
        ticking=verdict.ticking,
        problems=verdict.problems,
        overdue=sorted({run.id for cause in verdict.overdue for run in cause.late}),
        failing=verdict.failing,
        failed_one_off=verdict.failed_one_off,
        open_failures=failed,
        holds=_holds(work),
        queues=_queues(home, work),
        batches=open_batches(host.name, work.now),
        running=[_running(run) for run in work.running],
        waiting=_waiting(work),
        waiting_count=pending.count() + len(work.active) - len(work.running),
        jobs=_jobs(work, {each.job: each for each in failed}),
        one_offs=_one_offs(work),
    )


def _holds(work: Snapshot) -> list[HoldStatus]:
    """The hold after a restore is not among them, since it is a problem."""
    holds = [hold for hold in work.holds.all if hold.kind != HoldKind.RESTORED and in_force([hold], work.now)]
    return [_hold(hold) for hold in sorted(holds, key=lambda hold: hold.id)]


def _hold(hold: Hold) -> HoldStatus:
    what = {
        HoldKind.JOB: f"{hold.name} is paused",
        HoldKind.QUEUE: f"the queue {hold.name} is paused",
        HoldKind.ALL: "everything is paused",
        HoldKind.SILENCE: f"{hold.name} is silenced" if hold.name else "all alerts are silenced",
    }[hold.kind]
    return HoldStatus(hold.kind, hold.name, what, local(hold.since), local(hold.until), hold.reason)


def _queues(home: Home, work: Snapshot) -> list[QueueStatus]:
    return [
        QueueStatus(
            name=name,
            engine=queue.definition.engine,
            slots=queue.definition.slots,
            paused=work.holds.queue_pause(name, work.now) is not None,
            error=queue.error,
            waiting=work.backlog[name],
            running=_slots_in_use(home, queue, work),
        )
        for name, queue in sorted(work.queues.items())
    ]


def _slots_in_use(home: Home, queue: Queue, work: Snapshot) -> int:
    by_hand = engines.make(home, queue.name, queue.definition).queued_by_hand() if queue.host == home.host else {}
    return sum(run.queue == queue.name and run.needs_slot for run in work.running) + sum(by_hand.values())


def _running(run: Run) -> RunStatus:
    if run.stop:
        return _run(run, run.started_at, Wait("stopping"))
    return _run(run, run.started_at, None if run.started_at else Wait("its first step has not started"))


def _waiting(work: Snapshot) -> list[RunStatus]:
    """Runs of jobs come first, so that no batch hides them."""
    runs = sorted(work.waiting, key=lambda run: (run.owner is None, run.state != State.QUEUED))
    for waits in Waits:
        if len(runs) < SHOWN:
            more = Run.select().where(Run.waits == waits, Run.host == work.host).limit(SHOWN)
            runs += [run for run in more if run not in runs]
    return [_run(run, run.asked_at, work.wait_of(run)) for run in runs[:SHOWN]]


def _run(run: Run, since: float | None, wait: Wait | None) -> RunStatus:
    return RunStatus(
        id=run.id,
        name=run.title if run.owner else run.definition.command_line,
        queue=run.queue,
        state=run.state,
        ts_id=run.ts_id,
        since=local(since),
        why=wait.reason if wait else None,
        behind=f"run {wait.behind.id} ({wait.behind.title})" if wait and wait.behind else None,
        job=run.owner,
        batch=run.batch,
        position=run.position,
        lock=wait.lock if wait else None,
    )


def _jobs(work: Snapshot, failed: dict[str | None, OpenFailures]) -> list[JobStatus]:
    names = Job.select(Job.name).where(Job.host == work.host)
    columns = ("subject", "recent", "last", "last_success", "last_failure", "streak", "total_failures")
    rows = JobStats.select(*(getattr(JobStats, name) for name in columns))
    stats = {row.subject: row for row in rows.where(JobStats.subject << names, JobStats.host == work.host)}
    untried = new_stats(work.host, "")
    jobs = Job.select().where(Job.host == work.host).order_by(Job.name)
    unfinished = defaultdict(list)
    for run in (*work.running, *work.waiting):
        for job in {run.job, run.chain_job}:
            unfinished[job].append(run)
    return [_job(job, stats.get(job.name, untried), work, unfinished[job.name], failed.get(job.name)) for job in jobs]


def _job(job: Job, stats: JobStats, work: Snapshot, runs: list[Run], failed: OpenFailures | None) -> JobStatus:
    is_paused = work.holds.job_pause(job.name, work.now) is not None
    next_due = triggers.of(job.definition, job.scheduled_at).next_run(job.next_due)
    settling = _settling(job) if job.watches else 0
    return JobStatus(
        name=job.name,
        cron=job.definition.written.get("cron"),
        queue=job.definition.queue,
        paused=is_paused,
        standby=bool(job.standby),
        enabled=job.definition.enabled,
        running=any(run.state == State.RUNNING for run in runs),
        attempt=max((run.attempt for run in runs if run.attempt > 1), default=None),
        next_due=local(next_due),
        instead_of_next=_instead_of_next(job, is_paused, next_due, settling),
        settling=settling,
        recent=stats.recent or [],
        last=_last(stats.last),
        last_success=local(stats.last_success),
        last_failure=failed.latest[0].run if failed else stats.last_failure,
        failures=max(stats.failures, failed.count) if failed else 0,
        total_failures=stats.total_failures,
    )


def _settling(job: Job) -> int:
    return int(SeenFile.select().where(SeenFile.job == job.id, SeenFile.settling_since >= 0).count())


def _instead_of_next(job: Job, is_paused: bool, next_due: float | None, settling: int) -> str | None:
    if not job.definition.enabled:
        return "disabled"
    if is_paused:
        return "paused"
    if settling:
        return f"{counted(settling, 'file')} settling"
    if job.standby:
        return "cron still runs it"
    if next_due is not None:
        return None
    if awaited := triggers.of(job.definition).awaits:
        return awaited
    return "schedule has ended" if job.definition.has_schedule else "when asked"


def _last(last: LastRun | None) -> LastResult | None:
    if last is None:
        return None
    return LastResult(last.run, last.state, last.exit_code, local(last.ended_at), last.duration)


def _one_offs(work: Snapshot) -> OneOffs:
    # The steps of chains have no job either. The limit is on all rows, so that many steps cannot make this slow.
    latest = Run.select(Run.id, Run.step, Run.state, Run.exit_code, Run.started_at, Run.ended_at)
    latest = latest.where(Run.job.is_null(), Run.waits.is_null(), Run.host == work.host).order_by(Run.id.desc())
    ended = [run for run in latest.limit(20 * RECENT + len(work.active)) if run.ended_at and not run.step][:RECENT]
    if not ended:
        return OneOffs([], None)
    last = ended[0]
    result = LastResult(last.id, last.state, last.exit_code, local(last.ended_at), last.duration)
    return OneOffs([run.state for run in reversed(ended)], result)
