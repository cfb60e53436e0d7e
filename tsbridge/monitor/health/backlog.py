"""Notices a queue whose line of waiting runs keeps growing."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from tsbridge.db.statements import change
from tsbridge.monitor.alerts.decide import Alerter
from tsbridge.monitor.health.waiting import IN_LINE, Snapshot
from tsbridge.states import Origin, State
from tsbridge.text import DAY, counted

BETWEEN_HEIGHTS = 600
HEIGHTS = 5


class Backlog(NamedTuple):
    """A queue's most waiting runs since they last halved, when that was seen, and how often it has risen."""

    most: float = 0
    at: float = 0
    rises: float = 0


def follow(seen: Backlog, waiting: int, now: float) -> tuple[Backlog, bool]:
    """It keeps growing if it reaches a fifth new height, each ten minutes or more after the last, without halving."""
    if not waiting or waiting < seen.most / 2:
        return Backlog(), False
    if waiting <= seen.most or now - seen.at < BETWEEN_HEIGHTS:
        return seen, False
    return Backlog(waiting, now, seen.rises + 1), seen.rises + 1 >= HEIGHTS


def review(alerts: Alerter, work: Snapshot, overdue_queues: Collection[str | None]) -> None:
    """A queue with overdue work has had its alert, which names the cause."""
    piled_up = work.backlog - _one_for_each_job(work)
    for name, queue in work.queues.items():
        before = Backlog(*queue.backlog or ())
        is_excused = name in overdue_queues or work.holds.queue_pause(name, work.now) is not None
        after, is_growing = follow(before, 0 if is_excused else piled_up[name], work.now)
        if after != before:
            change(queue, backlog=list(after))
        if is_growing and not alerts.is_silenced(None):
            body = f"{counted(work.backlog[name], 'run')} are waiting. `tsbridge status` shows what holds them up."
            alerts.system_alert(f"backlog {name}", f"the backlog of the queue {name} keeps growing", body, DAY)


def _one_for_each_job(work: Snapshot) -> Counter[str]:
    """Scheduled jobs that each have one run waiting, as behind the nightly backup, are no backlog."""
    jobs = {
        (run.queue, run.job) for run in work.oldest_of_jobs if run.origin == Origin.SCHEDULE and run.waits in IN_LINE
    }
    jobs |= {(run.queue, run.job) for run in work.active if run.state == State.QUEUED and run.origin == Origin.SCHEDULE}
    return Counter(queue for queue, _ in jobs)
