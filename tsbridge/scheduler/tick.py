"""What cron calls once a minute. With nothing due it loads neither typer, sh nor croniter."""

import os
import time
from contextlib import ExitStack

from tsbridge.alerts import decide as alerts
from tsbridge.alerts import send as delivery
from tsbridge.db.access import file_errors, session
from tsbridge.db.models import Job, Run
from tsbridge.errors import Unavailable
from tsbridge.home import Busy, Home
from tsbridge.jobs import policies
from tsbridge.runner import wakeup as wake
from tsbridge.scheduler import due as schedule
from tsbridge.scheduler.context import Round
from tsbridge.scheduler.cycle import Engine
from tsbridge.text import counted

FIRST_BATCH, BATCH = 50, 2000  # due jobs in a round; the first is small, so that work starts at once
STUCK_AFTER = 110


def tick(home: Home) -> None:
    """Raises Unavailable, after doing all that it can, unless all is well."""
    with delivery.unwatched(home), file_errors(home), ExitStack() as stack:
        home.open()
        home.check_machine()
        try:
            stack.enter_context(home.lock("tick", wait=0))
        except Busy:  # the tick that is at work does this one's share, so ticks never pile up
            if time.time() - os.stat(f"{home.path}/locks/tick").st_mtime > STUCK_AFTER:
                raise
            return
        os.utime(f"{home.path}/locks/tick")
        errors, heartbeat = _Tick(home).run()
        delivery.all_clear(home)
    if errors:
        raise Unavailable("\n".join(f"the queue {name} cannot be served: {error}" for name, error in errors.items()))
    if heartbeat:
        _beat(home, heartbeat)


class _Tick:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.more = False
        self.broken: set[int] = set()

    def run(self) -> tuple[dict[str, str], str | None]:
        engine = Engine(self.home)
        outlook = engine.advance(thorough=True, also=self._first)
        while self.more:
            outlook = engine.advance(also=self._rest)
        if outlook.watch:
            wake.wake(self.home.path)
        with session(self.home) as host:
            now = time.time()
            delivery.retry(self.home, host, now)
            if abs(now - host.tidied_at) > policies.HOUR:
                from tsbridge.scheduler import retention as upkeep

                upkeep.tidy(self.home, host, now)
            return outlook.errors, host.settings.get("heartbeat")

    def _first(self, round: Round) -> None:
        if Job.select().where(Job.standby > 0).exists():
            from tsbridge.setup import crontab_move as crontab

            crontab.take_over(round.host)
        if renamed := self.home.check_machine():
            alerts.notice(round, "renamed", "this machine was renamed", renamed, every=7 * policies.DAY)
        schedule.follow_clock(round)
        _watch_backlogs(round)  # before this minute's runs, which are no backlog
        self.more = schedule.make_due_runs(round, FIRST_BATCH, self.broken)
        alerts.copy_channels(round)
        round.host.change(last_tick=round.now)

    def _rest(self, round: Round) -> None:
        self.more = schedule.make_due_runs(round, BATCH, self.broken)


def _watch_backlogs(round: Round) -> None:
    waiting = Run.backlog(round.host.name)
    for name, queue in round.queues.items():
        before = policies.Backlog(*queue.backlog or ())
        after, growing = policies.backlog(before, waiting[name], round.now)
        if after != before:
            queue.change(backlog=after)
        if growing:
            text = f"{counted(after.most, 'run')} are waiting. `tsbridge status` shows what holds them up."
            alerts.notice(
                round, f"backlog {name}", f"the backlog of the queue {name} keeps growing", text, policies.DAY
            )


def _beat(home: Home, url: str) -> None:
    from tsbridge.alerts import channels

    try:
        channels.heartbeat(url)
    except Unavailable as error:
        cause = str(error)
        Engine(home).advance(
            also=lambda round: alerts.notice(round, "heartbeat", cause, "The ticks themselves are well.")
        )
