"""Brings the tables to what the models say. Each change looks at what is there first, so it is safe to run again."""

from typing import Any, TypeVar

import peewee
from peewee import SQL, Field, ModelIndex
from playhouse.migrate import SchemaMigrator

from tsbridge.db import alert_models, models
from tsbridge.db.backend.dialects import MariaDb, Sqlite
from tsbridge.db.fields import Row, db

T = TypeVar("T")

TABLES = [table for table in Row.__subclasses__() if table.__module__ in (models.__name__, alert_models.__name__)]


def add_tables_and_columns() -> None:
    """The database gets the defaults too: for the rows that are there, and for those that an upgrade adds."""
    for table in TABLES:
        for field, default in table._meta.defaults.items():
            if isinstance(default, int | float | str):
                field.constraints = [SQL(f"DEFAULT {field.db_value(default)!r}")]
        if db.table_exists(table):
            _add_columns(table)
        else:
            # By default MariaDB takes `Job` and `job` for one name.
            table._meta.table_settings = ["COLLATE utf8mb4_bin"] if isinstance(db.obj, MariaDb) else None
            peewee.SchemaManager(table).create_table()


def _add_columns(table: type[Row]) -> None:
    name = table._meta.table_name
    present = {column.name for column in db.get_columns(name)}
    changes = [_addition(field) for field in table._meta.sorted_fields if field.column_name not in present]
    if changes and not isinstance(db.obj, Sqlite):  # a server may copy the table for each statement
        changes = [", ".join(changes)]
    for change in changes:
        db.execute_sql(f"ALTER TABLE {name} {change}")


def _addition(field: "Field[T]") -> str:
    """A column that is not null needs a default, unless it holds text."""
    context = db.get_sql_context()
    addition = f"ADD COLUMN {context.sql(field.ddl(context)).query()[0]}"
    return addition if field.null or field.constraints else f"{addition} DEFAULT ''"


def drop_old_indexes() -> None:
    """Those that the models no longer have, or have with other columns."""
    for table in TABLES:
        name = table._meta.table_name
        wanted = {index._name: _columns(index) for index in _indexes_of(table)}
        for index in db.get_indexes(name):
            columns = [column.strip('"') for column in index.columns if column]
            is_ours = index.name.startswith(("tsbridge_", f"{table.__name__.lower()}_"))
            if is_ours and columns not in (["id"], wanted.get(index.name)):
                SchemaMigrator.from_database(db.obj).drop_index(name, index.name).run()


def _indexes_of(table: type[Row]) -> list[Any]:
    is_sqlite = isinstance(db.obj, Sqlite)
    return [index for index in table._meta.fields_to_index() if is_sqlite or index._name != models.SUMMARY_INDEX]


def _columns(index: ModelIndex) -> list[str]:
    parts = [getattr(part, "node", part) for part in index._expressions]  # type: ignore[attr-defined]
    return [part.column_name for part in parts if isinstance(part, peewee.Field)]


def add_indexes() -> None:
    for table in TABLES:
        present = {index.name for index in db.get_indexes(table._meta.table_name)}
        for index in _indexes_of(table):
            if index._name not in present:
                copy = index.safe(db.safe_create_index)
                if isinstance(db.obj, MariaDb):  # its indexes always have all rows
                    copy._where = None
                db.execute(copy)
