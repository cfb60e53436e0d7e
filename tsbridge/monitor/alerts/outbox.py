"""Writes an alert as a row for each of its channels. `send` delivers the rows."""

from collections.abc import Iterable, Sequence

from tsbridge.db.alert_models import Alert, Payload
from tsbridge.db.models import Host
from tsbridge.db.statements import insert
from tsbridge.jobs.definitions import Definition


def channels_of(host: Host, work: Definition) -> Sequence[str] | None:
    """Those that it names. Or else, if its project has channels, those and the ones of no project. None is all."""
    own = [name for name, channel in host.channels.items() if work.project in channel.projects]
    if work.channels is not None or not own:
        return work.channels
    return own + [name for name, channel in host.channels.items() if not channel.projects]


def post(host: Host, now: float, payload: Payload, to: Iterable[str] | None = None) -> list[Alert]:
    """`to` names the channels, by default all. If none is left, the tick prints the alert."""
    channels: list[str | None] = [name for name in host.channels if to is None or name in to]
    return [
        insert(Alert(host=host.name, channel=channel, payload=payload, created_at=now, next_try=0))
        for channel in channels or [None]
    ]
