"""The rows of format 3 become those of format 4."""

from peewee import Database

from tsbridge.upgrade.tables import RUN

run = RUN.c


def unblock_runs(db: Database) -> None:
    """The next cycles put them in their wait lists."""
    RUN.update(waits="slot", waits_on=None).where(run.waits_on.is_null(False)).execute(db)
