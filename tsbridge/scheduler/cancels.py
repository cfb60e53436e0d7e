"""Asks runs to stop. The cycle of each run's own host ends it."""

from collections.abc import Sequence

from peewee import Expression

from tsbridge.db.access import open_home
from tsbridge.db.fields import db
from tsbridge.db.models import Run
from tsbridge.home import Home
from tsbridge.scheduler import stops, transitions
from tsbridge.scheduler.parts import in_parts
from tsbridge.states import State

PART = 10_000


def cancel_all(home: Home, ids: Sequence[int], clean_up: bool) -> None:
    """The ids are in order. Once this has returned, none of this host's runs among them will start."""
    for part in in_parts(ids, PART):
        with open_home(home), db.atomic():
            these = _these(part)
            if not clean_up:
                Run.update(skips_clean_up=True).where(these).execute()
            transitions.ask_to_stop(State.CANCELLED, these)
    with open_home(home):
        stops.recall(home, Run.stop == State.CANCELLED)


def _these(ids: Sequence[int]) -> Expression:
    """A list's ids have no gaps, and a range is much cheaper to ask for."""
    if ids[-1] - ids[0] == len(ids) - 1:
        return Run.id.between(ids[0], ids[-1])
    return Run.id << ids
