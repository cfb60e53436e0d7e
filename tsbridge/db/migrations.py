"""Makes the tables, or brings them up to date. One process at a time does so, also across hosts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import peewee

from tsbridge.db.models import TABLES, Version, db
from tsbridge.errors import Unavailable

# Entry N takes the tables from version N + 1 to N + 2. MariaDB cannot undo a change to a table, so each must be safe
# to run again. A new database is made from the models, at the latest version.
MIGRATIONS: list[Callable[[peewee.Database], None]] = []

LOCK_ID = 0x7473627269646765
LOCKS = {
    peewee.PostgresqlDatabase: (f"SELECT pg_advisory_lock({LOCK_ID})", f"SELECT pg_advisory_unlock({LOCK_ID})"),
    peewee.MySQLDatabase: ("SELECT GET_LOCK('tsbridge', 3600)", "SELECT RELEASE_LOCK('tsbridge')"),
    peewee.SqliteDatabase: ("PRAGMA journal_mode = wal", "SELECT 1"),  # here the transaction is the lock
}


def is_current() -> bool:
    with suppress(peewee.PeeweeException):  # no tables yet, or no connection any more
        return bool(Version.select(Version.number).scalar() == len(MIGRATIONS) + 1)
    return False


@contextmanager
def _locked() -> Iterator[None]:
    take, release = LOCKS[type(db.obj)]
    db.execute_sql(take)
    try:
        yield
    finally:
        db.execute_sql(release)


def migrate() -> None:
    latest = len(MIGRATIONS) + 1
    with _locked(), db.atomic():
        version = Version.get_or_none() if db.table_exists(Version._meta.table_name) else None
        if version is None:
            db.create_tables(TABLES)
            version = Version.create(number=latest)
        if version.number > latest:
            raise Unavailable(f"the database has format {version.number}, and this tsbridge knows {latest}; upgrade it")
        for number in range(version.number, latest):
            MIGRATIONS[number - 1](db.obj)
            version.change(number=number + 1)
