"""Notices a queue whose line of waiting runs keeps growing."""

from collections import Counter
from typing import NamedTuple

from tsbridge.alerts.decide import Alerter
from tsbridge.alerts.folding import DAY
from tsbridge.db.models import Run
from tsbridge.db.statements import Statement, change, given
from tsbridge.scheduler.health.waiting import IN_LINE, Snapshot
from tsbridge.states import Origin, State
from tsbridge.text import counted

BETWEEN_HEIGHTS = 600
HEIGHTS = 5
JUST_DUE = 120

_JUST_DUE = Statement(
    Run,
    lambda: Run.select(Run.queue, Run.host).where(
        Run.origin == Origin.SCHEDULE, Run.waits << IN_LINE, Run.due_at > given("since")
    ),
)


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


def review(alerts: Alerter, work: Snapshot) -> None:
    waiting = work.backlog - _just_due(work)
    for name, queue in work.queues.items():
        before = Backlog(*queue.backlog or ())
        after, is_growing = follow(before, waiting[name], work.now)
        if after != before:
            change(queue, backlog=list(after))
        if is_growing and not (alerts.is_silenced(None) or work.holds.queue_pause(name, work.now)):
            body = f"{counted(waiting[name], 'run')} are waiting. `tsbridge status` shows what holds them up."
            alerts.system_alert(f"backlog {name}", f"the backlog of the queue {name} keeps growing", body, DAY)


def _just_due(work: Snapshot) -> Counter[str]:
    """The runs that this tick made are no backlog yet."""
    since = work.now - JUST_DUE
    counts = Counter(queue for queue, host in _JUST_DUE.tuples(since=since) if host == work.host)
    for run in work.active:
        if run.state == State.QUEUED and run.origin == Origin.SCHEDULE and run.due_at > since:
            counts[run.queue] += 1
    return counts
