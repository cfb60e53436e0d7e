"""Finds the work that has not ended by when it should have, for any reason, and groups it by what is in its way."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tsbridge.db.holds import time_held
from tsbridge.db.models import Job, Run
from tsbridge.db.reads import chains_around, find_stats
from tsbridge.jobs import triggers
from tsbridge.jobs.definitions import AlertOn, Definition
from tsbridge.monitor.alerts import durations
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.spoolers.protocol import BEHIND_PLAIN_TS
from tsbridge.states import Origin, State
from tsbridge.text import DAY, HOUR, clip, counted, span, stamp

PATIENCE = 5 * 60  # with what should happen at once
CROWDED = "crowded "  # begins the cause when the run in the way is not slow itself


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
    late = [run for run in [*work.running, *work.waiting] if _is_late(work, run)]
    late = [run for run in late if not work.waits_as_asked(run)]
    work.suspect(late)
    stuck = {run for run in work.waiting if _is_stuck(work, run)}

    by_cause: dict[str, Overdue] = {}
    by_culprit: dict[int, Overdue] = {}
    for run in sorted({*late, *stuck}, key=lambda run: run.id):
        culprit = work.in_the_way_of(run)
        if culprit.id not in by_culprit:
            overdue = _caused_by(work, culprit, culprit in stuck)
            by_culprit[culprit.id] = by_cause.setdefault(overdue.cause, overdue)
        by_culprit[culprit.id].late.append(run)
    for run in work.waiting if by_culprit else []:
        culprit = work.in_the_way_of(run)
        if culprit.id in by_culprit and run != by_culprit[culprit.id].run:
            by_culprit[culprit.id].behind.append(run)
    explained = {each.queue for each in by_cause.values()}
    starved = {run.queue: run for run in work.waiting[::-1] if run.queue not in explained and _is_starved(work, run)}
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


def _is_late(work: Snapshot, run: Run) -> bool:
    taken = durations.time_taken(run, work.holds, work.now)
    if taken < (run.definition.warn_after or durations.LEAST_MARGIN):
        return False
    if run.definition.warn_after is None and _written_limit(work, run) is not None:
        return False  # its chain's limit stands in for its own
    if run.definition.warn_after is None and taken < HOUR:  # so short a wait is ordinary, even the first time
        taken = durations.time_worked(run, work.now)
    return taken >= durations.allowance(run)


def _written_limit(work: Snapshot, run: Run) -> float | None:
    """Its own `warn_after`, or else that of the nearest chain around it that has one."""
    limits = [each.definition.warn_after for each in chains_around(run)]
    return next((limit for limit in limits if limit is not None), None)


def _is_starved(work: Snapshot, run: Run) -> bool:
    """For a day its line has not moved for it, and nothing in its way will ever be overdue in its stead."""
    waited = _time_unpaused(work, run, since=0)
    if waited < DAY or waited < (_written_limit(work, run) or 0) or work.waits_as_asked(run):
        return False
    culprit = work.in_the_way_of(run)
    if culprit != run and culprit.state != State.RUNNING:
        return False  # that one is judged for itself
    rivals = [other for other in work.running if other.queue == run.queue and other.has_command]
    ahead = [other for other in rivals if _rank(other) <= _rank(run)]
    if culprit != run and culprit not in rivals:
        ahead.append(culprit)
    if any(_written_limit(work, other) != math.inf for other in ahead):
        return False
    goes_no_sooner = (Run.priority < run.priority) | (
        (Run.priority == run.priority) & (Run.precedence <= run.precedence)
    )
    lately = (Run.ended_at > work.now - DAY, Run.started_at.is_null(False))
    return not Run.select(Run.id).where(*lately, Run.host == run.host, Run.queue == run.queue, goes_no_sooner).exists()


def _rank(run: Run) -> tuple[int, int]:
    return run.priority, run.precedence


def _starved(work: Snapshot, run: Run) -> Overdue:
    title = f"run {run.id} ({run.title}) has waited {span(work.now - run.ready_at)}: {work.why_waiting(run)}"
    remedy = f"End what is in its way, or give the queue more slots with `tsbridge queue {run.queue} --slots N`"
    return Overdue(f"passed over {run.queue}", title, remedy, queue=run.queue, run=run, late=[run])


def _is_stuck(work: Snapshot, run: Run) -> bool:
    """Nothing is in its way, and yet it does not start."""
    if _is_held_for_good(work, run):
        return True
    return not work.wait_of(run).is_explained and _time_free_to_start(work, run) >= PATIENCE


def _is_held_for_good(work: Snapshot, run: Run) -> bool:
    queue = work.queues.get(run.queue)
    return queue is not None and run.state == State.QUEUED and run.token in (queue.stuck or [])


def _time_free_to_start(work: Snapshot, run: Run) -> float:
    queue = work.queues.get(run.queue)
    return _time_unpaused(work, run, since=queue.progressed_at if queue else 0)


def _time_unpaused(work: Snapshot, run: Run, since: float) -> float:
    since = max(since, run.ready_at, run.not_before or 0, run.due_at)
    return work.now - since - time_held(durations.pauses_of(run, work.holds), since, work.now)


def _caused_by(work: Snapshot, run: Run, is_stuck: bool) -> Overdue:
    chains = chains_around(run)
    if run.parent and run.state != State.RUNNING and not is_stuck and not work.wait_of(run).is_explained:
        run = chains[1]  # it was seen between two steps, and the next is not to blame
    named = f"run {run.id} ({run.title})"
    cancel = f"`tsbridge cancel {chains[-1].id}` ends it"
    if is_stuck and not _is_held_for_good(work, run):
        waited = span(_time_free_to_start(work, run))
        title = f"the queue {run.queue} starts nothing: {named} has waited {waited} beside a free slot"
        remedy = "`tsbridge doctor` looks for the reason"
        error = work.queues[run.queue].error if run.queue in work.queues else None
        return Overdue(f"stuck {run.queue}", title, remedy, error or "", run.queue, run)
    if is_stuck:
        title = f"{named} will never start in the queue {run.queue}: {work.why_waiting(run)}"
        return Overdue(f"held {run.queue}", title, f"Mend the queue's `sbatch`, or else {cancel}", "", run.queue, run)

    is_slow = any(_is_slow(work, each) for each in chains)
    remedy = cancel
    if run.state == State.RUNNING:
        usual = durations.usual_duration(durations.stats_of(run))
        title = f"{named} has run for {span(work.now - (run.started_at or work.now))}"
        title += "" if usual is None else f", and usually takes {span(usual)}"
        if run.origin == Origin.SCHEDULE and run.id in work.suspects and not is_slow:
            title += f"; it was due {span(work.now - run.due_at)} ago"
        title += f"; this is attempt {run.attempt}" if run.attempt > 1 else ""
    else:
        title = f"{named} has not started: {work.why_waiting(run)}"
        if work.why_waiting(run) == BEHIND_PLAIN_TS:
            remedy = f'`eval "$(tsbridge env --queue {run.queue})"; tsp -l` shows that command, and `tsp -k` ends it'
    if is_slow:
        cause = f"slow {run.owner}" if run.owner else f"one-offs {run.queue}"
    else:
        cause = CROWDED + run.queue
    return Overdue(cause, title, remedy, "", run.queue, run)


def _is_slow(work: Snapshot, run: Run) -> bool:
    """It is late by its own doing, and not because it had to wait."""
    if run.id not in work.suspects:
        return False
    allowed = durations.allowance(run, from_start=True)
    return durations.time_worked(run, work.now) >= allowed


def _stale(work: Snapshot) -> list[Overdue]:
    found = []
    for job in Job.select().where(Job.stale_at.between(0, work.now), Job.host == work.host):
        limit = job.definition.stale_after or math.inf
        stats = find_stats(work.host, job.name)
        last = stats.last_success if stats else None
        if last is not None and work.now < last + limit:
            continue
        title = f"{job.name} has had no success " + (f"since {stamp(last)}" if last else "yet")
        title += f", and needs one every {span(limit)}"
        remedy = f"`tsbridge history {job.name}` shows what became of its runs"
        if work.holds.job_pause(job.name, work.now):
            remedy = "It is paused, and `tsbridge status` shows why"
        found.append(Overdue(f"stale {job.name}", title, remedy, jobs=[job]))
    return found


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
    first, *others = unserved
    title = f"{first.job.name} was due at {stamp(first.due)}, and has no run"
    if others:
        names = ", ".join(each.job.name for each in others)
        title += f"; so with {counted(len(others), 'more job')}: {clip(names, 60)}"
    return Overdue(cause, title, remedy, jobs=[each.job for each in unserved])
