"""Entry points of the processes that nobody watches: the tick, the hook's cycle and the background processes."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from tsbridge import drivers
from tsbridge.errors import Error, InvalidInput, Unavailable
from tsbridge.home import Busy, Home
from tsbridge.monitor.alerts import survival
from tsbridge.runner import wakeup
from tsbridge.scheduler import idle

STUCK_AFTER = 110
DELIVER = "deliver."
SENDS_FOR = 10  # seconds for each channel; systemd starts no tick while the last one is at work


def tick(home: Home) -> None:
    """What cron calls once a minute. Raises Unavailable, after doing all that it can, unless all is well."""
    with _reporting(home), ExitStack() as stack:
        _open(home)
        lock = f"{home.path}/locks/tick"
        try:
            stack.enter_context(home.lock("tick", wait=0))
        except Busy:  # the tick that is at work does this one's share, so ticks never pile up
            if home.now() - os.stat(lock).st_mtime > STUCK_AFTER:
                raise
            return
        last_tick = os.stat(lock).st_mtime
        os.utime(lock)
        survival.look_at_waiter(home, age=os.stat(lock).st_mtime - last_tick)
        home.install()  # tsbridge or Python may have been upgraded since the launchers were written
        # This comes first, so that the tick itself does what anyone has woken the old waiter for.
        wakeup.replace_waiter(home.path)
        wakeup.note_tick(home.path)
        result = idle.tick(home) or _full_tick(home)
    faults = [f"the queue {name} cannot be served: {why}" for name, why in result.errors.items()]
    if result.mail_error:
        faults.append(result.mail_error)
    faults += _stand_in(home, result.stranded)
    if faults:
        raise Unavailable("\n".join(faults))
    _beat(home, result.settings)


def _stand_in(home: Home, stranded: Sequence[str]) -> list[str]:
    """Send the alerts that no other process will, and return why.

    The tick's lock is free by now, so that a slow channel holds up no job.
    """
    fault = survival.fault(home)
    if not fault and not stranded:
        return []
    from tsbridge.monitor.alerts import send

    for name in stranded:
        with suppress(Busy):
            send.deliver(home, name, SENDS_FOR)
    if fault:
        with suppress(Unavailable):
            send.alert_directly(home, "no job can run", f"{fault[0].upper()}{fault[1:]}.")
        return [fault]
    survival.lose_patience(home)
    return [
        f"the process that sends alerts to {', '.join(stranded)} was killed or could not start, so this tick took "
        "its place; `tsbridge doctor` looks for the cause"
    ]


def _full_tick(home: Home) -> idle.TickResult:
    from tsbridge.db.access import open_home
    from tsbridge.db.models import Job
    from tsbridge.scheduler import tick

    with open_home(home) as host:
        if Job.select().where(Job.standby > 0).exists():
            from tsbridge.crontab import moving

            moving.take_over(home, host)
    return tick.tick(home)


def _beat(home: Home, settings: Mapping[str, object]) -> None:
    if not settings:
        return
    from tsbridge.monitor.alerts import heartbeat

    try:
        heartbeat.beat(settings)
    except Unavailable as error:
        from tsbridge.scheduler import tick

        tick.report_heartbeat_failure(home, str(error))


def after_worker(path: str, cycles: int | None) -> None:
    """For the hook, which has taken `cycles`. Other hooks have left their receipts to it meanwhile."""
    home = Home(path, create=False)
    drivers.hide_unless_used(home)
    with _reporting(home):
        _open(home)
        from tsbridge.scheduler.cycle import Scheduler

        scheduler = Scheduler(home)
        while cycles is not None:
            result = scheduler.run_a_few_more(scheduler.run_cycle())
            os.close(cycles)
            if result.needs_wakeup or result.has_line:
                wakeup.wake(path)
            cycles = wakeup.take_cycles(path, alone=True) if os.listdir(f"{path}/receipts") else None
    _close_database()


def background(name: str, leave_at: float | None) -> None:
    """`leave_at` is given to a process that was a waiter, and becomes one again until that time."""
    listener = wakeup.Listener()
    home = Home(create=False)
    try:
        with _reporting(home):
            _open(home)
            _serve(home, name, listener, leave_at)
    finally:
        if leave_at and listener.has_pipe and time.monotonic() < leave_at and os.path.isdir(home.path):
            _close_database()
            wakeup.become_waiter(home.path, leave_at)


def _serve(home: Home, name: str, listener: wakeup.Listener, leave_at: float | None) -> None:
    if name.startswith(DELIVER):
        from tsbridge.monitor.alerts import send

        send.serve(home, name.removeprefix(DELIVER), listener)
        return
    from tsbridge.scheduler import background

    background.serve(home, listener, leave_at or 0)


def _close_database() -> None:
    from tsbridge.db.backend import connection

    connection.close()


def _open(home: Home) -> None:
    """Take on what `init` saved, such as a proxy, so that all goes as it did when the user tried it."""
    home.open()
    home.check_machine()
    os.environ.update({name: value for name, value in home.settings.env.items() if name != "PATH"})


@contextmanager
def _reporting(home: Home) -> Iterator[None]:
    """Nobody sees these processes fail, so that is logged, and sent as an alert."""
    try:
        yield
    except InvalidInput:
        raise
    except Exception as error:
        import traceback

        from tsbridge.db.access import file_errors
        from tsbridge.monitor.alerts import send

        if not _has_switched_database(home):
            home.log_error(str(error) if isinstance(error, Error) else traceback.format_exc())
            with send.alert_on_crash(home), file_errors(home):
                raise


def _has_switched_database(home: Home) -> bool:
    """`init` has given the home a server, whose driver this process has hidden from peewee."""
    with suppress(Error, OSError):
        return bool(home.read("settings.json").get("db")) and drivers.are_hidden()
    return False
