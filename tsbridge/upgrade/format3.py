"""The rows of format 3 become those of format 4."""

from peewee import Database

from tsbridge.upgrade.tables import RUN, drop, has_column

run = RUN.c


def unblock_runs(db: Database) -> None:
    """The next cycles put them in their wait lists."""
    if has_column(db, RUN, "waits_on"):  # not if it comes from an earlier format
        RUN.update(waits="slot").where(run.waits_on.is_null(False)).execute(db)


def drop_columns(db: Database) -> None:
    """A cycle of 0.3.0 may be waiting for the upgrade's lock. Without `waits_on` it fails, and so changes nothing."""
    drop(db, RUN, "waits_on")
