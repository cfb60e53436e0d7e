"""Gathers the answer to "is all well?". Its cost does not depend on the length of the history."""

from typing import Any

from peewee import fn

from tsbridge.alerts.decide import ONE_OFFS, RECENT
from tsbridge.db.models import Alert, Host, Job, Queue, Run, Tally, tuples
from tsbridge.home import Home
from tsbridge.jobs import definitions as spec
from tsbridge.jobs import policies
from tsbridge.jobs.definitions import Spec
from tsbridge.text import counted, local, span

TICK_LATE = 150
SHOWN = 8  # waiting runs


def tick_problem(host: Host, now: float) -> str | None:
    if host.last_tick is None:
        return "The tick has never run, so no schedule is kept"
    age = now - host.last_tick
    return f"The tick has stopped: the last was {span(age)} ago" if age > TICK_LATE else None


def gather(home: Home, host: Host, now: float) -> Spec:
    queues = {queue.name: queue for queue in Queue.select().where(Queue.host == host.name).order_by(Queue.name)}
    tallies = {tally.subject: tally for tally in Tally.select().where(Tally.host == host.name)}
    untried = Tally(recent=[], streak=())
    jobs = [
        _job(job, tallies.get(job.name, untried))
        for job in Job.select().where(Job.host == host.name).order_by(Job.name)
    ]
    active = sorted(Run.active(host.name), key=lambda run: (-run.rank, run.id))
    running = [run for run in active if run.state == "running"]
    backlog = Run.backlog(host.name)
    later = Run.select().where(Run.waits << ("time", "retry"), Run.host == host.name).count()
    waiting = [run for run in active if run.state == "queued"]
    for waits in ("slot", "turn", "retry", "time"):
        if len(waiting) < min(SHOWN, backlog.total() + later):
            waiting.extend(Run.select().where(Run.waits == waits, Run.host == host.name).limit(SHOWN))
    paused = {job["name"] for job in jobs if job["paused"]}
    one_offs = Run.select().where(Run.job.is_null(), Run.waits.is_null(), Run.host == host.name).order_by(Run.id.desc())
    ended = [run for run in one_offs.limit(RECENT + len(active)) if run.ended_at][:RECENT]
    failed = [tally.last for subject, tally in tallies.items() if subject.startswith(ONE_OFFS)]
    problems = _problems(home, host, now, list(queues.values()))
    failing = [job["name"] for job in jobs if job["failures"]]
    failed_lately = sorted(last["run"] for last in failed if now - last["ended_at"] < policies.DAY)
    return {
        "host": host.name,
        "ok": not (problems or failing or failed_lately),
        "last_tick": local(host.last_tick),
        "ticking": not tick_problem(host, now),
        "problems": problems,
        "failing": failing,
        "failed_one_off": failed_lately[-1] if failed_lately else None,
        "queues": [
            {"name": name, "engine": spec.get(queue.spec, "engine"), "slots": spec.get(queue.spec, "slots")}
            | {"paused": queue.paused, "error": queue.error, "waiting": backlog[name]}
            | {"running": sum(run.queue == name and not run.slotless for run in running)}
            for name, queue in queues.items()
        ],
        "running": [_run(run, run.started_at, "stopping" if run.stop else None) for run in running],
        "waiting": [_run(run, run.due_at, _why(run, queues.get(run.queue), paused, now)) for run in waiting[:SHOWN]],
        "waiting_count": backlog.total() + later,
        "jobs": jobs,
        "one_offs": {
            "recent": [run.state for run in reversed(ended)],
            "last": _last(ended[0].summary) if ended else None,
        },
    }


def _problems(home: Home, host: Host, now: float, queues: list[Queue]) -> list[str]:
    problems = []
    if late := tick_problem(host, now):
        problems.append(f"{late}. Run `tsbridge {'doctor' if host.last_tick else 'init'}`.")
    if host.name == home.host:
        problems += [f"{renamed[0].upper()}{renamed[1:]}."] if (renamed := home.check_machine()) else []
        others = Host.select().where(Host.id != host.id, Host.home.is_null(False) | (Host.name << Job.select(Job.host)))
        problems += [f"Host {other.name}: {late}." for other in others if (late := tick_problem(other, now))]
    problems += [f"The queue {queue.name} cannot be served: {queue.error}" for queue in queues if queue.error]
    refused = Alert.select(Alert.channel, fn.COUNT(Alert.id)).where(
        Alert.next_try >= 0, Alert.tries > 0, Alert.host == host.name
    )
    for channel, count in tuples(refused.group_by(Alert.channel)):
        problems.append(f"The channel {channel} has not taken {counted(count, 'alert')}. See `tsbridge alerts`.")
    return problems


def _last(last: Spec | None) -> Spec | None:
    return last and last | {"ended_at": local(last["ended_at"])}


def _job(job: Job, tally: Tally) -> Spec:
    return {
        "name": job.name,
        "cron": job.spec.get("cron"),
        "queue": spec.get(job.spec, "queue"),
        "paused": job.paused,
        "standby": bool(job.standby),
        "next_due": local(job.next_due),
        "recent": tally.recent,
        "last": _last(tally.last),
        "last_success": local(tally.last_success),
        "failures": policies.Streak(*tally.streak).failures,
        "total_failures": tally.total_failures,
    }


def _run(run: Run, since: float | None, why: str | None) -> dict[str, Any]:
    name = run.title if run.owner else spec.command_line(run.spec)
    return {
        "id": run.id,
        "name": name,
        "queue": run.queue,
        "state": run.state,
        "ts_id": run.ts_id,
        "since": local(since),
        "why": why,
    }


def why(run: Run, now: float) -> str:
    """What a pending run waits for."""
    paused = Job.select(Job.name).where(Job.name == run.job, Job.host == run.host, Job.paused)
    queue = Queue.get_or_none(Queue.host == run.host, Queue.name == run.queue)
    return _why(run, queue, {job.name for job in paused}, now)


def _why(run: Run, queue: Queue | None, paused_jobs: set[str], now: float) -> str:
    if run.not_before:
        return f"{f'attempt {run.attempt}' if run.waits == 'retry' else 'starts'} in {span(run.not_before - now)}"
    if run.job in paused_jobs:
        return "the job is paused"
    if run.waits == "turn":
        return "an earlier run has not ended"
    if queue and (queue.paused or queue.error):
        return f"the queue {queue.name} {'is paused' if queue.paused else 'cannot be served'}"
    return f"needs a slot in {run.queue}"
