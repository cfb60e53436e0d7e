"""The calls that stop runs or hold them back."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Unpack

from tsbridge.api import cancels, pauses
from tsbridge.api.base import Base, Which
from tsbridge.api.filters import Filters, select_some
from tsbridge.api.pauses import Target
from tsbridge.db import lookup
from tsbridge.db.models import Hold, HoldKind, Host
from tsbridge.errors import InvalidInput
from tsbridge.jobs import values
from tsbridge.states import UNFINISHED
from tsbridge.text import local, seconds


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


class Control(Base):
    def cancel(self, run: Which, *, cleanup: bool = True) -> int:
        """Ask a run to stop, and return its id. It ends once its processes have gone and a chain has cleaned up."""
        with self._changing() as (home, host):
            found = lookup.find_run(host.name, run, prefers_unfinished=True)
            if found.ended_at is not None:
                raise InvalidInput(f"run {found.id} has ended already: {found.state}")
            cancels.cancel_all(home, [found.id], cleanup)
            return found.id

    def cancel_many(
        self,
        runs: Iterable[Which] | None = None,
        *,
        cleanup: bool = True,
        dry_run: bool = False,
        **filters: Unpack[Filters],
    ) -> list[int]:
        """Ask those that have not ended to stop, and return their ids."""
        with self._opened() as (home, host):
            ids = select_some(host, home.now(), runs, filters, prefers_unfinished=True).among(UNFINISHED).matching()
        if ids and not dry_run:
            try:
                cancels.cancel_all(home, ids, cleanup)
            finally:
                self._ring(home)
        return ids

    def pause(
        self,
        job: str | None = None,
        *,
        queue: str | None = None,
        all: bool = False,
        duration: str | None = None,
        reason: str | None = None,
        paused: bool = True,
    ) -> Pause:
        """Hold back a job, a queue or everything, until `unpause` or for a `duration`. Running work finishes.

        `paused=False` is the older way to say `unpause`.
        """
        if not paused:
            self.unpause(job, queue=queue, all=all)
            return Pause(job, queue, local(self.home.now()), reason)
        values.table({"duration": duration, "reason": reason}, {"duration": values.limit, "reason": values.words})
        length = None if duration is None else seconds(duration)
        with self._changing() as (home, host):
            return _described(pauses.pause(home, _target(host, job, queue, all), length, reason))

    def unpause(
        self, job: str | None = None, *, queue: str | None = None, all: bool = False, restored: bool = False
    ) -> Unpaused:
        """End one pause. `restored` lets go the runs that were held because the database had gone back in time."""
        with self._changing() as (home, host):
            target = _target(host, job, queue, all, restored)
            was_paused = pauses.unpause(target, home.now())
            return Unpaused(was_paused, [_described(hold) for hold in pauses.remaining(target, home.now())])


def _target(host: Host, job: str | None, queue: str | None, everything: bool, restored: bool = False) -> Target:
    if [job is not None, queue is not None, everything, restored].count(True) != 1:
        raise InvalidInput("name either a job, a queue or all")
    if job is not None:
        return Target(lookup.find_job(host.name, job).host, HoldKind.JOB, job)
    if queue is not None:
        return Target(host.name, HoldKind.QUEUE, lookup.find_queue(host.name, queue).name)
    return Target(host.name, HoldKind.ALL if everything else HoldKind.RESTORED)


def _described(hold: Hold) -> Pause:
    return Pause(
        job=hold.name if hold.kind == HoldKind.JOB else None,
        queue=hold.name if hold.kind == HoldKind.QUEUE else None,
        until=local(hold.until),
        reason=hold.reason,
    )
