"""Releases or cancels the runs of a very long `submit_many`, which is stored in several transactions."""

from peewee import Expression, chunked

from tsbridge import sizes
from tsbridge.db import locks
from tsbridge.db.access import open_home
from tsbridge.db.fields import db
from tsbridge.db.models import LongList, Run
from tsbridge.home import Home
from tsbridge.scheduler import transitions
from tsbridge.states import State, Waits

ABANDONED_AFTER = 300  # seconds without a sign of life from the process that stores a list


def settle(home: Home, number: int) -> None:
    """Let the runs of a whole list go, or else cancel them. It may be repeated."""
    with open_home(home):
        # With its time changed, a caller that had only been suspended can add nothing more.
        LongList.update(touched_at=LongList.touched_at - 1).where(LongList.id == number).execute()
        record = LongList.get_or_none(LongList.id == number)
        if record is None:
            return
        blocked = _blocked(record)
        ids = sorted(run for (run,) in db.execute(Run.select(Run.id).where(*blocked)))
    for part in chunked(ids, sizes.RUNS_IN_BULK):
        these = (Run.id.between(part[0], part[-1]), *blocked)
        with open_home(home), locks.all_hosts():
            if record.is_whole:
                transitions.release_list(*these)
            else:
                transitions.ask_to_stop(State.CANCELLED, *these)
    with open_home(home):
        record.delete_instance()


def _blocked(record: LongList) -> list[Expression]:
    return [
        Run.waits == Waits.LIST,
        Run.batch == record.batch,
        Run.host == record.host,
        Run.position.between(record.first_position, record.last_position),
    ]


def recover(home: Home) -> None:
    """Finish with the lists whose callers have died."""
    with open_home(home) as host:
        abandoned = list(
            LongList.select().where(LongList.host == host.name, LongList.touched_at < home.now() - ABANDONED_AFTER)
        )
    for record in abandoned:
        settle(home, record.id)
