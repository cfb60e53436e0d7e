"""Gets alerts out, at least once. Each channel has a process of its own, so a slow one holds up nothing else."""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from peewee import fn

from tsbridge.db.access import open_home
from tsbridge.db.alert_models import Alert, AlertKind, Payload
from tsbridge.db.models import Host
from tsbridge.db.statements import change, save_all, tuples
from tsbridge.errors import Error, InvalidInput, Unavailable
from tsbridge.home import Home
from tsbridge.jobs.channels import Channel
from tsbridge.monitor.alerts import channels, messages, survival
from tsbridge.monitor.alerts.folding import has_come
from tsbridge.runner import wakeup
from tsbridge.text import HOUR

LATER = 15 * 60  # between tries once an alert is an hour old; until then, every tick tries
CHANNELS_FILE = "channels.json"
HANDED_FILE = "handed.json"  # the alerts that the last tick left to their channels' processes, with their tries
CRASH_MARK = "locks/crash_reported"

_UNDELIVERED = Alert.next_try >= 0


def _due(host: Host, now: float) -> list[Alert]:
    """Oldest first, but somebody is waiting for a test."""
    undelivered = Alert.select().where(_UNDELIVERED, Alert.host == host.name)
    due = [alert for alert in undelivered if has_come(alert.next_try or 0, now, LATER)]
    return sorted(due, key=lambda alert: (alert.payload.kind != AlertKind.TEST, alert.id))


def untried_channels(host: Host) -> set[str]:
    untried = Alert.select(Alert.channel).where(Alert.next_try == 0, Alert.tries == 0, Alert.host == host.name)
    return host.channels.keys() & {alert.channel for alert in untried}


def serve(home: Home, channel: str, listener: wakeup.Listener) -> None:
    """The whole life of a channel's process."""
    listener.wait(0)
    while True:
        deliver(home, channel)
        if not listener.wait(0) and listener.may_exit():
            return


def deliver(home: Home, name: str, seconds: float = math.inf) -> None:
    """Try once each alert that is due for this channel, and begin none after `seconds`.

    The database is not held while the channel works. The lock is for a tick that stands in for its process.
    """
    with home.lock(f"deliver.{name}"):
        give_up = time.monotonic() + seconds
        with open_home(home) as host:
            due = [alert for alert in _due(host, home.now()) if alert.channel == name]
        for alert in due:
            if name not in host.channels or time.monotonic() > give_up:
                return
            error = _try(home, host.channels[name], alert.payload)
            with open_home(home):
                _record(alert, error, home.now())


def stranded_channels(home: Home, host: Host) -> list[str]:
    """Those whose process is gone, and has not tried an alert that the last tick left to it."""
    try:
        handed = home.read(HANDED_FILE)
    except Unavailable:  # it is damaged, and this tick writes it anew
        return []
    # This comes first, since a process records its tries before it goes.
    unattended = [name for name in host.channels if not survival.is_listening(home, f"deliver.{name}")]
    alerts = Alert.select(Alert.id, Alert.channel, Alert.tries).where(_UNDELIVERED, Alert.host == host.name)
    untried = {alert.channel for alert in alerts if handed.get(str(alert.id)) == alert.tries}
    return [name for name in unattended if name in untried]


def _try(home: Home, channel: Channel, payload: Payload) -> str | None:
    try:
        channels.send(home, channel, payload)
    except Unavailable as error:
        return str(error)
    except Exception as error:  # one alert must not hold up those behind it; the error's words may quote a URL
        return f"sending it raised {type(error).__name__}"
    return None


def _record(alert: Alert, error: str | None, now: float) -> None:
    alert.tries += 1
    alert.error = error
    alert.next_try = None
    if error is None:
        alert.delivered_at = now
    elif alert.payload.kind != AlertKind.TEST:
        alert.next_try = 0 if now - alert.created_at < HOUR else now + LATER
    alert.save(only=alert.dirty_fields)


def retry(home: Home, host: Host, now: float) -> str | None:
    """For the tick. It prints what has no channel, and once what its channel refuses. Returns any error in mailing."""
    due = _due(host, now)
    handed = [alert for alert in due if alert.channel in host.channels]
    with suppress(OSError):  # on a full disk, the alerts are needed all the more
        home.write(HANDED_FILE, json.dumps({alert.id: alert.tries for alert in handed}))
    for name in {alert.channel for alert in handed}:
        wakeup.start(home.path, f"deliver.{name}")

    homeless = [alert for alert in due if alert.channel not in host.channels]
    refused = [alert for alert in handed if alert.error and not alert.printed]
    try:
        _print(home, [alert.payload for alert in homeless] + [_as_refused(alert) for alert in refused])
    except Unavailable as error:
        return f"alerts could not be mailed, and are kept for the next tick: {error}"
    for alert in homeless:
        alert.next_try = None
        alert.delivered_at = now
        alert.printed = True
    save_all(homeless, "next_try", "delivered_at", "printed")
    for alert in refused:
        change(alert, printed=True)
    return None


def _as_refused(alert: Alert) -> Payload:
    title = f"The channel {alert.channel} has not taken this alert yet: {alert.error}"
    return replace(alert.payload, title=title, body=alert.payload.text)


def _print(home: Home, payloads: list[Payload]) -> None:
    """They go on as one mail, as with cron, under the first one's title."""
    if payloads:
        first, *others = payloads
        together = replace(first, body="\n".join([f"{first.body.rstrip()}\n", *(other.text for other in others)]))
        print(together.text, flush=True)
        channels.pass_on(home, together)


@dataclass(frozen=True)
class Refusal:
    count: int
    error: str  # the latest


def refusals(host: Host) -> dict[str, Refusal]:
    """The channels that have been tried in vain, and still have those alerts to deliver."""
    refused = Alert.select(Alert.channel, fn.COUNT(Alert.id), fn.MAX(Alert.id)).where(
        _UNDELIVERED, Alert.tries > 0, Alert.host == host.name
    )
    return {
        channel: Refusal(count, Alert.get_by_id(latest).error or "")
        for channel, count, latest in tuples(refused.group_by(Alert.channel))
    }


def copy_channels(home: Home, host: Host) -> None:
    """Keep the channels in the home too, for when the database is the trouble."""
    home.write(CHANNELS_FILE, json.dumps({name: channel.written for name, channel in host.channels.items()}))


@contextmanager
def alert_on_crash(home: Home) -> Iterator[None]:
    """For the tick and the background processes: nobody sees them fail, so that is sent as an alert."""
    try:
        yield
    except InvalidInput:
        raise
    except Exception as error:
        # The home may be so broken that it has no settings. The first error is the one to show.
        with suppress(OSError, Error, AttributeError):
            cause = str(error) if isinstance(error, Unavailable) else repr(error)
            kept = f"Results cannot be written now. They are kept in {home.path}, and recorded once this is mended."
            alert_directly(home, "cannot record or start runs", f"{cause}\n{kept}")
        raise


def alert_directly(home: Home, title: str, body: str) -> None:
    """With neither the database nor another process. At most once an hour, also if the trouble comes and goes."""
    mark = f"{home.path}/{CRASH_MARK}"
    now = home.now()
    if os.path.exists(mark) and abs(now - os.stat(mark).st_mtime) < HOUR:
        return
    payload = messages.for_anyone(messages.plain(home.host, now, AlertKind.TROUBLE, title, body), home.path)
    errors = [_try(home, Channel.load(written), payload) for written in home.read(CHANNELS_FILE).values()]
    if None not in errors:
        channels.pass_on(home, payload)
    if None in errors or not errors:
        survival.stamp_file(mark, now)
