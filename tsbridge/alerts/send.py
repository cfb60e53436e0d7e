"""Gets alerts out, at least once. Each channel has a process of its own, so a slow one holds up nothing else."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tsbridge.alerts import decide as alerts
from tsbridge.db.access import session
from tsbridge.db.models import Alert, Host
from tsbridge.errors import Error, InvalidInput, Unavailable
from tsbridge.home import Home
from tsbridge.jobs.definitions import Spec
from tsbridge.jobs.policies import HOUR
from tsbridge.runner import records as frames
from tsbridge.runner import wakeup as wake

LATER = 15 * 60  # between tries once an alert is an hour old; until then, every tick tries


def _due(host: Host, now: float) -> list[Alert]:
    return sorted(Alert.select().where(Alert.next_try <= now, Alert.host == host.name), key=lambda alert: alert.id)


def serve(home: Home, channel: str) -> None:
    wake.woken(0)
    while True:
        with session(home) as host:
            due = [alert for alert in _due(host, time.time()) if alert.channel == channel in host.channels]
        for alert in due:
            _send(home, host.channels[channel], alert)
        if not wake.woken(0) and wake.may_exit():
            return


def _send(home: Home, channel: Spec, alert: Alert) -> None:
    from tsbridge.alerts import channels

    now = time.time()
    try:
        channels.send(home, channel, alert.payload)
        outcome: Spec = {"next_try": None, "delivered_at": time.time(), "error": None}
    except Unavailable as error:
        outcome = {"next_try": 0 if now - alert.created_at < HOUR else now + LATER, "error": str(error)}
    with session(home):
        alert.change(tries=alert.tries + 1, **outcome)


def retry(home: Home, host: Host, now: float) -> None:
    """For the tick. It prints what has no channel, and once what its channel refuses, so that cron mails it."""
    waiting = _due(host, now)
    for alert in waiting:
        text = f"{alert.payload['title']}\n{alert.payload['body'].rstrip()}\n"
        if alert.channel not in host.channels:
            print(text, flush=True)
            alert.change(next_try=None, delivered_at=now, printed=True)
        elif alert.error and not alert.printed:
            print(f"The channel {alert.channel} has not taken this alert yet: {alert.error}\n{text}", flush=True)
            alert.change(printed=True)
    for channel in {alert.channel for alert in waiting} & host.channels.keys():
        wake.wake(home.path, f"deliver.{channel}")


@contextmanager
def unwatched(home: Home) -> Iterator[None]:
    """For the tick and the background processes: nobody sees them fail, so that is sent as an alert."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, InvalidInput):
            _emergency(home, str(error) if isinstance(error, Unavailable) else repr(error))
        raise


def _emergency(home: Home, cause: str) -> None:
    """Alert without the database, once an hour until a tick succeeds."""
    from tsbridge.alerts import channels

    mark = f"{home.path}/locks/emergency"
    with suppress(OSError, Error, KeyError):
        if os.path.exists(mark) and abs(time.time() - os.stat(mark).st_mtime) < HOUR:
            return
        body = (
            f"{cause}\nResults cannot be written now. They are kept in {home.path}, and recorded once this is mended."
        )
        content = alerts.payload(home.host, time.time(), "trouble", "cannot record or start runs", body)
        told = False
        for channel in home.read("channels.json").values():
            with suppress(Unavailable):
                channels.send(home, channel, content)
                told = True
        if told:
            os.close(frames.private(mark, os.O_CREAT))
            os.utime(mark)


def all_clear(home: Home) -> None:
    frames.remove(f"{home.path}/locks/emergency")
