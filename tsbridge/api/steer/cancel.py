"""Cancels runs."""

from collections.abc import Iterable, Sequence
from typing import Unpack

from peewee import chunked

from tsbridge import sizes
from tsbridge.api.base import Base, Which
from tsbridge.api.filters import Filters, select_some
from tsbridge.db import locks, lookup
from tsbridge.db.acts import Actor
from tsbridge.db.models import Run
from tsbridge.db.selection import with_ids
from tsbridge.errors import InvalidInput
from tsbridge.scheduler import transitions
from tsbridge.scheduler.dispatch import stops
from tsbridge.states import UNFINISHED, State


class Cancelling(Base):
    def cancel(
        self, run: Which | None = None, *, key: str | None = None, cleanup: bool = True, reason: str | None = None
    ) -> int:
        """Ask a run, or the one with this `key`, to stop, and return its id.

        It ends once its processes have gone and a chain has cleaned up.
        """
        with self._opened() as (_, host):
            found = lookup.run_or_key(host.name, run, key, prefers_unfinished=True)
        if found.ended_at is not None:
            raise InvalidInput(f"run {found.id} has ended already: {found.state}")
        self._cancel([found.id], cleanup, Actor(reason))
        return found.id

    def cancel_many(
        self,
        runs: Iterable[Which] | None = None,
        *,
        cleanup: bool = True,
        dry_run: bool = False,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> list[int]:
        """Ask those that have not ended to stop, and return their ids."""
        with self._opened() as (home, host):
            ids = select_some(host, home.now(), runs, filters, prefers_unfinished=True).among(UNFINISHED).matching()
        if ids and not dry_run:
            self._cancel(ids, cleanup, Actor(reason))
        return ids

    def _cancel(self, ids: Sequence[int], cleanup: bool, actor: Actor) -> None:
        """Once this has returned, none of this host's runs among them will start. The cycle of its host ends each."""
        try:
            for part in chunked(ids, sizes.RUNS_IN_BULK):
                with self._opened() as (home, _), locks.all_hosts():
                    Run.update(cancelled_by=actor.signature).where(with_ids(part), Run.ended_at.is_null()).execute()
                    actor.record_runs(home.now(), "cancel", part, [] if cleanup else ["without clean-up"])
                    if not cleanup:
                        Run.update(skips_clean_up=True).where(with_ids(part)).execute()
                    transitions.ask_to_stop(State.CANCELLED, with_ids(part))
            with self._opened() as (home, _), home.cycle_lock():
                stops.revoke_queued(home, Run.stop == State.CANCELLED)
        finally:
            self._wake()
