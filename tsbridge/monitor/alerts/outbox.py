"""Writes an alert as a row for each of its channels. `send` delivers the rows."""

from collections.abc import Iterable

from tsbridge.db.alert_models import Alert, Payload
from tsbridge.db.models import Host
from tsbridge.db.statements import insert


def post(host: Host, now: float, payload: Payload, to: Iterable[str] | None = None) -> list[Alert]:
    """`to` names the channels, by default all. If none is left, the tick prints the alert."""
    channels: list[str | None] = [name for name in host.channels if to is None or name in to]
    return [
        insert(Alert(host=host.name, channel=channel, payload=payload, created_at=now, next_try=0))
        for channel in channels or [None]
    ]
