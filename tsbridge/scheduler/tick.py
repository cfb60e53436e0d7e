"""What a tick does when there may be work: it makes due runs, recovers from what has died, and looks at health."""

from tsbridge import sizes
from tsbridge.db import retention, statements
from tsbridge.db.access import open_home
from tsbridge.db.fields import Damaged
from tsbridge.db.models import Host
from tsbridge.home import Home
from tsbridge.monitor.alerts import send
from tsbridge.monitor.health import incidents
from tsbridge.runner import wakeup
from tsbridge.scheduler import faults, long_lists
from tsbridge.scheduler.context import Cycle, MakeSpooler, changing, spooler_of
from tsbridge.scheduler.cycle import Scheduler
from tsbridge.scheduler.idle import RETENTION_EVERY, TickResult
from tsbridge.scheduler.triggers import arrivals, due


def tick(home: Home, make_spooler: MakeSpooler = spooler_of) -> TickResult:
    while True:
        try:
            return _tick(home, make_spooler)
        except Damaged as damage:
            with open_home(home) as host, home.cycle_lock():
                faults.set_aside(home, host, damage)


def _tick(home: Home, make_spooler: MakeSpooler) -> TickResult:
    with open_home(home) as host:  # before a cycle starts the channels' processes anew
        stranded = send.stranded_channels(home, host)
    due_runs = _DueRuns()
    scheduler = Scheduler(home, make_spooler)
    result = scheduler.run_cycle(force_poll=True, before=due_runs.begin)
    while due_runs.has_more:
        result = scheduler.run_cycle(before=due_runs.go_on)
    for task in arrivals.look(home):
        result = scheduler.run_cycle(before=task)
    result = scheduler.run_a_few_more(result)
    if result.needs_wakeup:
        wakeup.wake(home.path)
    long_lists.recover(home)
    with open_home(home) as host:
        with home.cycle_lock():
            _watch(home, host, make_spooler)
        now = home.now()
        mail_error = send.retry(home, host, now)
        send.copy_channels(home, host)
        if abs(now - host.tidied_at) > RETENTION_EVERY:
            retention.apply_retention(home, host, now)
    return TickResult(host.settings.written, result.errors, stranded, mail_error)


def _watch(home: Home, host: Host, make_spooler: MakeSpooler) -> None:
    cycle = Cycle(home, host, make_spooler)
    with cycle.transaction():
        incidents.watch(cycle)


class _DueRuns:
    def __init__(self) -> None:
        self.has_more = False
        self._broken: set[int] = set()  # the jobs that cannot be scheduled

    def begin(self, cycle: Cycle) -> None:
        due.follow_clock(cycle)
        self.has_more = due.make_due_runs(cycle, sizes.FIRST_DUE_JOBS, self._broken)
        statements.change(cycle.host, last_tick=cycle.now)

    def go_on(self, cycle: Cycle) -> None:
        self.has_more = due.make_due_runs(cycle, sizes.DUE_JOBS_AT_ONCE, self._broken)


def report_heartbeat_failure(home: Home, cause: str) -> None:
    with open_home(home) as host, changing(home, host) as cycle:
        cycle.alerts.system_alert("heartbeat", cause, "The ticks themselves are well.")
