"""The background process, which runs cycles for as long as there is something to do."""

import time

from tsbridge.db.access import open_home
from tsbridge.home import Home
from tsbridge.monitor.alerts import send
from tsbridge.runner import wakeup
from tsbridge.scheduler.cycle import Scheduler

LINGER = 2.0  # so that a burst or a chain pays for the imports once
GATHER = 0.03  # while requests or results keep coming, those of this much time share a cycle
LONGEST_WAIT = 1.0
POLLING_WAIT = 0.2


def serve(home: Home, listener: wakeup.Listener, waiter_until: float) -> None:
    """Return once there has been nothing to do for a while, or a tick has left another waiter."""
    import sh  # noqa: F401  # A command wakes this before it starts up, so this loads meanwhile and not once a run waits.

    wakeup.take_cycles(home.path, alone=False)  # until this process ends, or becomes a waiter
    scheduler = Scheduler(home)
    busy_at = time.monotonic()
    channels_checked_at = 0.0
    listener.wait(0)
    while True:
        begun = time.monotonic()
        result = scheduler.run_until_done(should_leave=listener.was_replaced_meanwhile)
        if time.monotonic() - begun > LINGER:  # as when a hung server was replaced, which the next cycle must use
            busy_at = time.monotonic()
        if listener.is_replaced:
            if result.needs_wakeup:
                wakeup.wake(home.path, start=False)
            return
        if time.monotonic() - channels_checked_at > POLLING_WAIT:
            channels_checked_at = time.monotonic()
            _wake_channels(home)
        longest = POLLING_WAIT if result.needs_polling else LONGEST_WAIT
        if result.is_in_burst or listener.was_asked_meanwhile():
            time.sleep(min(result.timer, GATHER))
        if listener.wait(min(result.timer, longest)) or result.needs_wakeup:
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at >= LINGER:
            stays_on_pipe = time.monotonic() + LINGER < waiter_until
            if stays_on_pipe or listener.may_exit():
                return


def _wake_channels(home: Home) -> None:
    """For alerts that another process has written, such as a test."""
    with open_home(home) as host:
        channels = send.untried_channels(host)
    for name in channels:
        wakeup.start(home.path, f"deliver.{name}")
