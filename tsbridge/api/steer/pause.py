"""Pauses work and silences alerts. A `Hold` row stays after its end, as a record."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from peewee import Expression

from tsbridge.api.base import Base, Duration
from tsbridge.db import locks, lookup
from tsbridge.db.acts import Actor
from tsbridge.db.holds import Holds
from tsbridge.db.models import Hold, HoldKind, Host, Job, Run
from tsbridge.errors import InvalidInput
from tsbridge.jobs import values
from tsbridge.scheduler.dispatch import stops
from tsbridge.text import local, seconds

PAUSES = (HoldKind.JOB, HoldKind.QUEUE, HoldKind.ALL)


@dataclass(frozen=True)
class Pause:
    """Of a job, of a queue, or of everything if it names neither."""

    job: str | None
    queue: str | None
    until: datetime | None
    reason: str | None


@dataclass(frozen=True)
class Unpaused:
    was_paused: bool
    remaining: list[Pause]  # the other pauses that still hold back some of its work


class Pausing(Base):
    def pause(
        self,
        job: str | None = None,
        *,
        queue: str | None = None,
        all: bool = False,
        duration: Duration | None = None,
        reason: str | None = None,
    ) -> Pause:
        """Pause a job, a queue or everything, until `unpause` or for a `duration`. Running work finishes."""
        with self._changing() as (home, host):
            pause = _target(host, job, queue, all)
            _begin(pause, home.now(), duration, reason)
            affected = [Run.host == pause.host]
            if job is not None:
                affected.append(Run.job == job)
            if queue is not None:
                affected.append(Run.queue == queue)
            with home.cycle_lock():
                stops.revoke_queued(home, *affected)
        return _described(pause)

    def unpause(
        self,
        job: str | None = None,
        *,
        queue: str | None = None,
        all: bool = False,
        restored: bool = False,
        reason: str | None = None,
    ) -> Unpaused:
        """End one pause. `restored` lets go the runs that were held because the database had gone back in time."""
        with self._changing() as (home, host):
            pause = _target(host, job, queue, all, restored)
            with locks.all_hosts():
                was_paused = _end(pause, home.now(), Hold.name == pause.name)
                if was_paused:
                    _record("unpause", pause, home.now(), reason)
                if restored and not was_paused:
                    raise InvalidInput("nothing is held because of a restored database")
            return Unpaused(was_paused, [_described(other) for other in _remaining(pause, home.now())])

    def silence(self, job: str | None = None, *, duration: Duration, reason: str | None = None) -> datetime | None:
        """Hold back the alerts of a job, or of all work, and return until when. It replaces an earlier silence."""
        with values.at("duration"):
            values.limit(values.duration_as_text(duration))  # a silence must end
        with self._changing() as (home, host):
            silence = _silence_of(host, job)
            _begin(silence, home.now(), duration, reason)
        return local(silence.until)

    def end_silence(self, job: str | None = None, *, reason: str | None = None) -> bool:
        """End a job's silence, or every silence. Returns whether there was one. What is still wrong then alerts."""
        with self._changing() as (home, host), locks.all_hosts():
            silence = _silence_of(host, job)
            now = home.now()
            if job is not None and Holds(silence.host, now).silence(None, now):
                raise InvalidInput("all alerts are silenced; `tsbridge silence --off` with no name ends that")
            was_silenced = _end(silence, now) if job is None else _end(silence, now, Hold.name == job)
            if was_silenced:
                _record("unsilence", silence, now, reason)
            return was_silenced


def _target(host: Host, job: str | None, queue: str | None, everything: bool, restored: bool = False) -> Hold:
    """An unsaved pause."""
    if [job is not None, queue is not None, everything, restored].count(True) != 1:
        raise InvalidInput("name either a job, a queue or all")
    if job is not None:
        return Hold(host=lookup.find_job(host.name, job).host, kind=HoldKind.JOB, name=job)
    if queue is not None:
        return Hold(host=host.name, kind=HoldKind.QUEUE, name=lookup.find_queue(host.name, queue).name)
    return Hold(host=host.name, kind=HoldKind.ALL if everything else HoldKind.RESTORED)


def _silence_of(host: Host, job: str | None) -> Hold:
    its_host = host.name if job is None else lookup.find_job(host.name, job).host
    return Hold(host=its_host, kind=HoldKind.SILENCE, name=job)


def _begin(hold: Hold, now: float, length: Duration | None, reason: str | None) -> None:
    """It takes the place of an earlier one of the same."""
    duration = values.duration_as_text(length)
    values.table({"duration": duration, "reason": reason}, {"duration": values.limit, "reason": values.words})
    hold.since = now
    hold.until = None if duration is None else now + seconds(str(duration))
    hold.reason = reason
    hold.set_by = Actor().signature
    with locks.all_hosts():
        _end(hold, now, Hold.name == hold.name)
        hold.save()
        action = "silence" if hold.kind == HoldKind.SILENCE else "pause"
        _record(action, hold, now, reason, [f"for {duration}"] if duration else [])


def _record(action: str, hold: Hold, now: float, reason: str | None, details: Sequence[str] = ()) -> None:
    if hold.kind == HoldKind.QUEUE:
        job, what = None, f"queue {hold.name}"
    elif hold.kind == HoldKind.RESTORED:
        job, what = None, "what was held after a restore"
    else:
        job, what = hold.name, f"job {hold.name}" if hold.name else "everything"
    Actor(reason).record(hold.host, now, action, job, what, details)


def _end(like: Hold, now: float, *which: Expression) -> bool:
    """End those of its host and kind, and return whether there were any."""
    is_open = Hold.until.is_null() | (Hold.until > now)
    return bool(Hold.update(until=now).where(Hold.host == like.host, Hold.kind == like.kind, is_open, *which).execute())


def _remaining(target: Hold, now: float) -> list[Hold]:
    """The other pauses that still hold back some of its work."""
    holds = Holds(target.host, now)
    if target.kind == HoldKind.QUEUE:
        return holds.of_queue(str(target.name))
    if target.kind == HoldKind.JOB:
        job = Job.get(Job.name == target.name, Job.host == target.host)
        queue_pauses = [hold for hold in holds.of_queue(job.definition.queue) if hold.kind == HoldKind.QUEUE]
        return holds.of_job(target.name) + queue_pauses
    return [hold for hold in holds.all if hold.kind in PAUSES]


def _described(hold: Hold) -> Pause:
    return Pause(
        job=hold.name if hold.kind == HoldKind.JOB else None,
        queue=hold.name if hold.kind == HoldKind.QUEUE else None,
        until=local(hold.until),
        reason=hold.reason,
    )
