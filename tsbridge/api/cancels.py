"""Asks runs to stop. The cycle of each run's own host ends it."""

from collections.abc import Sequence

from peewee import chunked

from tsbridge.db import locks
from tsbridge.db.access import open_home
from tsbridge.db.models import Run
from tsbridge.db.selection import with_ids
from tsbridge.home import Home
from tsbridge.scheduler import stops, transitions
from tsbridge.states import State

PART = 10_000  # in one transaction, for which other writers must wait


def cancel_all(home: Home, ids: Sequence[int], clean_up: bool) -> None:
    """The ids are in order. Once this has returned, none of this host's runs among them will start."""
    for part in chunked(ids, PART):
        with open_home(home), locks.all_hosts():
            these = with_ids(part)
            if not clean_up:
                Run.update(skips_clean_up=True).where(these).execute()
            transitions.ask_to_stop(State.CANCELLED, these)
    with open_home(home):
        stops.recall(home, Run.stop == State.CANCELLED)
