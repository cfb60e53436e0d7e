"""The tables without their models, and helpers that change their columns, for the upgrade steps."""

import json

from peewee import CharField, Database, SqliteDatabase, Table
from playhouse.migrate import SchemaMigrator

ATTEMPT = Table("tsbridge_attempt")
HOLD = Table("tsbridge_hold")
JOB = Table("tsbridge_job")
QUEUE = Table("tsbridge_queue")
RUN = Table("tsbridge_run")
TALLY = Table("tsbridge_tally")

as_json = json.JSONEncoder(separators=(",", ":")).encode


def has_column(db: Database, table: Table, name: str) -> bool:
    return any(column.name == name for column in db.get_columns(table.__name__))


def drop(db: Database, table: Table, *columns: str) -> None:
    for name in columns:
        if has_column(db, table, name):
            SchemaMigrator.from_database(db).drop_column(table.__name__, name).run()


def widen(db: Database, table: Table, column: str, length: int) -> None:
    """For a column of text that may be null. SQLite keeps to no length."""
    if not isinstance(db, SqliteDatabase):
        SchemaMigrator.from_database(db).alter_column_type(table.__name__, column, CharField(length, null=True)).run()
