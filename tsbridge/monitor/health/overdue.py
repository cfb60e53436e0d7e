"""Groups the work that is late by its cause, which is mostly the run in its way."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tsbridge.db.holds import in_force
from tsbridge.db.models import Job, Run
from tsbridge.db.reads import chains_around, find_stats
from tsbridge.jobs import triggers
from tsbridge.jobs.definitions import AlertOn, Definition
from tsbridge.monitor.alerts import durations
from tsbridge.monitor.health.late import (
    PATIENCE,
    is_held_for_good,
    is_past_its_time,
    is_starved,
    is_stuck,
    time_free_to_start,
)
from tsbridge.monitor.health.waiting import Snapshot, Wait
from tsbridge.spoolers.protocol import BEHIND_PLAIN_TS
from tsbridge.states import OF_A_QUEUE, State, Waits
from tsbridge.text import clip, counted, span, stamp

CROWDED = "crowded "  # begins the cause when the run in the way is not slow itself
WAITING = "waiting "  # begins it when that run waits for something else than a slot


@dataclass
class Overdue:
    """One cause, with all the work that it holds up."""

    cause: str  # names it from one tick to the next
    title: str  # only names, ids and times, so that anybody may see it
    remedy: str
    detail: str = ""  # an error's own words
    queue: str | None = None
    run: Run | None = None  # in the way
    late: list[Run] = field(default_factory=list)
    behind: list[Run] = field(default_factory=list)  # the oldest of those that wait for it, late or not
    jobs: list[Job] = field(default_factory=list)  # whose due times have no run, or that are stale


class Unserved(NamedTuple):
    due: float
    job: Job


def find(work: Snapshot) -> list[Overdue]:
    late = [run for run in [*work.running, *work.waiting] if is_past_its_time(work, run)]
    work.suspect(late)
    stuck = {run for run in work.waiting if is_stuck(work, run)}

    by_cause: dict[str, Overdue] = {}
    by_culprit: dict[int, Overdue] = {}
    for run in sorted({*late, *stuck}, key=lambda run: run.id):
        culprit = work.in_the_way_of(run)
        if culprit.id not in by_culprit:
            overdue = _caused_by(work, culprit, run, culprit in stuck)
            by_culprit[culprit.id] = by_cause.setdefault(overdue.cause, overdue)
        by_culprit[culprit.id].late.append(run)
    for run in work.waiting if by_culprit else []:
        culprit = work.in_the_way_of(run)
        if culprit.id in by_culprit and run != by_culprit[culprit.id].run:
            by_culprit[culprit.id].behind.append(run)
    explained = {each.queue for each in by_cause.values()}
    starved = {run.queue: run for run in work.waiting[::-1] if run.queue not in explained and is_starved(work, run)}
    return [*by_cause.values(), *(_starved(work, run) for run in starved.values()), *_without_runs(work), *_stale(work)]


def audience_of(work: Snapshot, found: Overdue) -> list[tuple[str | None, Definition]]:
    """The late work that wants alerts now: each job's name, and the definition that says where they go."""
    owners: list[tuple[str | None, Definition]] = [(job.name, job.definition) for job in found.jobs]
    owners += [(run.owner, chains_around(run)[-1].definition) for run in found.late]
    return [
        (job, definition)
        for job, definition in owners
        if definition.alert != AlertOn.NEVER and not work.holds.silence(job, work.now)
    ]


def _starved(work: Snapshot, run: Run) -> Overdue:
    title = f"{_named(run)} has waited {span(work.now - run.asked_at)}: {work.why_waiting(run)}"
    remedy = f"End what is in its way, or give the queue more slots with `tsbridge queue {run.queue} --slots N`"
    if work.wait_of(run).kind not in (Waits.SLOT, Waits.KEPT_SLOT):
        remedy = f"Mend what it waits for, or else `tsbridge cancel {chains_around(run)[-1].id}` ends it"
    return Overdue(f"passed over {run.queue}", title, remedy, queue=run.queue, run=run, late=[run])


def _named(run: Run) -> str:
    return f"run {run.id} ({run.title})"


def _caused_by(work: Snapshot, run: Run, late: Run, is_stuck: bool) -> Overdue:
    """`run` is in the way of the late run, or is that run itself."""
    chains = chains_around(run)
    if run.is_part and run.state != State.RUNNING and not is_stuck and not work.wait_of(run).is_explained:
        run = chains[1]  # it was seen between two steps, and the next is not to blame
    cancel = f"`tsbridge cancel {chains[-1].id}` ends it"
    if is_stuck and not is_held_for_good(work, run):
        waited = span(time_free_to_start(work, run))
        title = f"the queue {run.queue} starts nothing: {_named(run)} has waited {waited} beside a free slot"
        remedy = "`tsbridge doctor` looks for the reason"
        error = work.queues[run.queue].error if run.queue in work.queues else None
        return Overdue(f"stuck {run.queue}", title, remedy, error or "", run.queue, run)
    if is_stuck:
        title = f"{_named(run)} will never start in the queue {run.queue}: {work.why_waiting(run)}"
        return Overdue(f"held {run.queue}", title, f"Mend the queue's `sbatch`, or else {cancel}", "", run.queue, run)

    is_slow = any(_is_slow(work, each) for each in chains)
    wait = work.wait_of(work.first_step(late)) if late.started_at is None else Wait("")
    title = _standing_of(work, run, is_slow)
    if not is_slow and late not in chains:
        title = f"{_named(late)} has waited {span(work.now - late.asked_at)}, and in its way {title}"
    if wait.lock:
        title += f"; {_named(late)} needs the lock {wait.lock}"
    remedy = cancel
    if run.state != State.RUNNING and work.why_waiting(run) == BEHIND_PLAIN_TS:
        remedy = f'`eval "$(tsbridge env --queue {run.queue})"; tsp -l` shows that command, and `tsp -k` ends it'

    if is_slow:
        cause = f"slow {run.owner}" if run.owner else f"one-offs {run.queue}"
    elif wait.lock:
        cause = f"{CROWDED}lock {wait.lock}"
    elif run.state == State.PENDING and work.wait_of(run).kind not in OF_A_QUEUE:
        cause = WAITING + (run.owner or run.queue)
    else:
        cause = CROWDED + run.queue
    return Overdue(cause, title, remedy, "", run.queue, run)


def _standing_of(work: Snapshot, run: Run, is_slow: bool) -> str:
    if run.started_at is None:
        so_far = f"has failed {counted(run.attempt - 1, 'time')}" if run.attempt > 1 else "has not started"
        wait = work.wait_of(work.first_step(run))
        return f"{_named(run)} {so_far}: {wait.reason if wait.is_explained else 'it is about to start'}"
    usual = durations.usual_duration(durations.stats_of(run))
    words = f"{_named(run)} has run for {span(work.now - run.started_at)}"
    if usual is not None:
        words += f", and usually takes {span(usual)}"
    if run.id in work.suspects and not is_slow:
        words += f"; it was due {span(work.now - run.asked_at)} ago"
    if run.attempt > 1:
        words += f"; this is attempt {run.attempt}"
    return words


def _is_slow(work: Snapshot, run: Run) -> bool:
    """It is late by its own doing, and not because it had to wait."""
    if run.id not in work.suspects:
        return False
    return run.attempt > 1 or work.now - (run.started_at or work.now) >= durations.allowance(run)


def _stale(work: Snapshot) -> list[Overdue]:
    """Jobs that one pause has kept from running have one cause, also after it has ended."""
    by_cause: dict[str, Overdue] = {}
    for job in Job.select().where(Job.stale_at.between(0, work.now), Job.host == work.host).order_by(Job.id):
        limit = job.definition.stale_after or math.inf
        stats = find_stats(work.host, job.name)
        last = stats.last_success if stats else None
        if last is not None and work.now < last + limit:
            continue
        title = f"{job.name} has had no success " + (f"since {stamp(last)}" if last else "yet")
        title += f", and needs one every {span(limit)}"
        pauses = [*work.holds.of_job(job.name), *work.holds.of_queue(job.definition.queue)]
        pause = in_force(pauses, job.stale_at or 0)
        cause = f"stale in pause {pause.id}" if pause else f"stale {job.name}"
        remedy = f"`tsbridge history {job.name}` shows what became of its runs"
        if in_force(pauses, work.now):
            remedy = "A pause holds it back, until `tsbridge unpause` ends that"
        by_cause.setdefault(cause, Overdue(cause, title, remedy)).jobs.append(job)
    return [replace(found, title=found.title + _so_with(found.jobs[1:])) for found in by_cause.values()]


def _so_with(others: list[Job]) -> str:
    names = clip(", ".join(job.name for job in others), 60)
    return f"; so with {counted(len(others), 'more job')}: {names}" if others else ""


def _without_runs(work: Snapshot) -> list[Overdue]:
    """The due times that nothing has accounted for."""
    unserved = _unserved_jobs(work)
    on_duty = [each for each in unserved if not each.job.standby]
    on_standby = [each for each in unserved if each.job.standby]
    found = []
    if on_duty:
        found.append(_no_run("no run", on_duty, "`tsbridge doctor` looks for the reason"))
    if on_standby:
        remedy = "It stands by until cron gives up its line. Remove that line, or `tsbridge remove` the job"
        found.append(_no_run("standby", on_standby, remedy))
    return found


def _unserved_jobs(work: Snapshot) -> list[Unserved]:
    """Those with a due time that has long passed and has no row, the longest first."""
    before = work.now - PATIENCE
    found = []
    for job in Job.select().where(Job.next_due.between(0, before) | (Job.standby > 0), Job.host == work.host):
        due = job.next_due
        if job.standby:
            due = triggers.of(job.definition, job.scheduled_at).next_look(max(job.standby, job.last_due))
        if due is not None and due <= before and not work.holds.job_pause(job.name, work.now):
            found.append(Unserved(due, job))
    return sorted(found, key=lambda each: each.due)


def _no_run(cause: str, unserved: list[Unserved], remedy: str) -> Overdue:
    jobs = [each.job for each in unserved]
    title = f"{jobs[0].name} was due at {stamp(unserved[0].due)}, and has no run{_so_with(jobs[1:])}"
    return Overdue(cause, title, remedy, jobs=jobs)
