"""Lists alerts, and tests the channels."""

import time
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from tsbridge.api.base import Base, Duration
from tsbridge.db.alert_models import Alert, Payload
from tsbridge.db.fields import db
from tsbridge.errors import InvalidInput
from tsbridge.jobs import values
from tsbridge.monitor.alerts import channels, messages, outbox
from tsbridge.text import local, seconds

TEST_WAIT = 2 * channels.SECONDS + 10  # the channel may be busy with another alert first
POLL = 0.05
NO_ANSWER = "it was not sent in time; `tsbridge doctor` checks the background process"


class Delivery(StrEnum):
    PENDING = "pending"
    RETRYING = "retrying"
    DELIVERED = "delivered"
    PRINTED = "printed"  # by the tick, since it had no channel
    FAILED = "failed"  # only a test is given up


@dataclass(frozen=True)
class AlertInfo:
    id: int
    channel: str | None
    delivery: Delivery
    tries: int
    error: str | None
    created_at: datetime | None
    delivered_at: datetime | None
    payload: Payload


class Alerts(Base):
    def alerts(self, limit: int | None = 20) -> list[AlertInfo]:
        """This host's alerts, newest first, with one entry for each channel."""
        most = values.most_shown(limit)
        with self._opened() as (_, host):
            rows = Alert.select().where(Alert.host == host.name).order_by(Alert.id.desc()).limit(most)
            return [_info(alert) for alert in rows]

    def test_alerts(self, timeout: Duration = TEST_WAIT) -> list[AlertInfo]:
        """Send an alert through each channel, by the way that real ones take, and wait to see how each fared."""
        patience = seconds(values.delay(values.duration_as_text(timeout)))
        with self._changing() as (home, host), db.atomic():
            if not host.channels:
                nobody = channels.reach_nobody(home, host)
                raise InvalidInput(
                    nobody
                    or "there is no channel, so the tick prints alerts for cron to mail; define one in a jobs file"
                )
            now = home.now()
            ids = [alert.id for alert in outbox.post(host, now, messages.test(host.name, now))]

        give_up = time.monotonic() + patience
        is_open = (Alert.id << ids) & Alert.next_try.is_null(False)
        while True:
            with self._opened():
                if time.monotonic() > give_up:
                    Alert.update(next_try=None, error=NO_ANSWER).where(is_open).execute()
                if not Alert.select().where(is_open).exists():
                    return [_info(alert) for alert in Alert.select().where(Alert.id << ids).order_by(Alert.id)]
            time.sleep(POLL)


def _info(alert: Alert) -> AlertInfo:
    return AlertInfo(
        id=alert.id,
        channel=alert.channel,
        delivery=_delivery(alert),
        tries=alert.tries,
        error=alert.error,
        created_at=local(alert.created_at),
        delivered_at=local(alert.delivered_at),
        payload=alert.payload,
    )


def _delivery(alert: Alert) -> Delivery:
    if alert.delivered_at is not None:
        return Delivery.PRINTED if alert.printed and not alert.channel else Delivery.DELIVERED
    if alert.next_try is None:
        return Delivery.FAILED
    return Delivery.RETRYING if alert.tries else Delivery.PENDING
