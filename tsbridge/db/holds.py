"""Reads a host's pauses and silences, present and past. A stored pause or silence is called a hold."""

from collections.abc import Iterable

from tsbridge.db import tuned
from tsbridge.db.models import Hold, HoldKind

PROBE_QUEUE = "doctor+"  # exists while `doctor` makes its round trip; no user can give a queue this name


class Holds:
    """A host's holds that had not ended by the time `since`."""

    def __init__(self, host: str, since: float) -> None:
        self.all = tuned.HOLDS_SINCE.rows(host=host, since=since)

    def of_job(self, job: str | None) -> list[Hold]:
        if job is None:
            return []
        return [hold for hold in self.all if hold.kind == HoldKind.ALL or _names(hold, HoldKind.JOB, job)]

    def of_queue(self, queue: str) -> list[Hold]:
        if queue == PROBE_QUEUE:
            return []
        return [hold for hold in self.all if hold.kind == HoldKind.ALL or _names(hold, HoldKind.QUEUE, queue)]

    def of_alerts(self, job: str | None) -> list[Hold]:
        return [hold for hold in self.all if hold.kind == HoldKind.SILENCE and hold.name in (None, job)]

    def job_pause(self, job: str | None, time: float) -> Hold | None:
        return in_force(self.of_job(job), time)

    def queue_pause(self, queue: str, time: float) -> Hold | None:
        return in_force(self.of_queue(queue), time)

    def silence(self, job: str | None, time: float) -> Hold | None:
        return in_force(self.of_alerts(job), time)

    def restore(self) -> Hold | None:
        """The hold that began when the database was found to have gone back, until the user ends it."""
        return next((hold for hold in self.all if hold.kind == HoldKind.RESTORED and hold.until is None), None)


def _names(hold: Hold, kind: HoldKind, name: str) -> bool:
    return hold.kind == kind and hold.name == name


def in_force(holds: Iterable[Hold], time: float) -> Hold | None:
    for hold in holds:
        if hold.since <= time and (hold.until is None or time < hold.until):
            return hold
    return None
