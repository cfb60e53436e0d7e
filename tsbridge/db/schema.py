"""Changes to the tables themselves. Each looks at what is there first, so it is safe to run again."""

from typing import TypeVar

import peewee
from peewee import CharField, Field
from playhouse.migrate import SchemaMigrator

from tsbridge.db import alert_models, models
from tsbridge.db.dialects import MariaDb, Postgres
from tsbridge.db.fields import Row, db

T = TypeVar("T")

TABLES = [table for table in Row.__subclasses__() if table.__module__ in (models.__name__, alert_models.__name__)]


def create_tables(with_indexes: bool = True) -> None:
    """Make the tables and indexes that the models have and the database lacks."""
    for table in TABLES:
        # By default MariaDB takes `Job` and `job` for one name.
        table._meta.table_settings = ["COLLATE utf8mb4_bin"] if isinstance(db.obj, MariaDb) else None
        peewee.SchemaManager(table).create_table(safe=True)
        if with_indexes:
            _create_indexes(table)


def _create_indexes(table: type[Row]) -> None:
    present = {index.name for index in db.get_indexes(table._meta.table_name)}
    for index in table._meta.fields_to_index():
        if index._name not in present:
            copy = index.safe(db.safe_create_index)
            if isinstance(db.obj, MariaDb):  # its indexes always have all rows
                copy._where = None
            db.execute(copy)


def columns_of(table: type[Row]) -> set[str]:
    return {column.name for column in db.get_columns(table._meta.table_name)}


def add_columns() -> None:
    """Add the columns that the models have and their tables lack. Rows that are there get the default."""
    for table in TABLES:
        if db.table_exists(table._meta.table_name):
            present = columns_of(table)
            missing = [field for field in table._meta.sorted_fields if field.column_name not in present]
            _alter(table, [f"ADD COLUMN {_declaration(field)}" for field in missing])


def _declaration(field: "Field[T]") -> str:
    context = db.get_sql_context()
    declaration = str(context.sql(field.ddl(context)).query()[0])
    if field.null:
        return declaration
    default = "" if field.default is None else field.default
    return f"{declaration} DEFAULT {default!r}"


def widen(table: type[Row], field: "CharField[T]") -> None:
    """Give a column of text the length that it has in the model. SQLite keeps to none."""
    if isinstance(db.obj, Postgres):
        _alter(table, [f"ALTER COLUMN {_quoted(field.column_name)} TYPE VARCHAR({field.max_length})"])
    elif isinstance(db.obj, MariaDb):
        _alter(table, [f"MODIFY COLUMN {_declaration(field)}"])


def drop_columns(table: type[Row], *names: str) -> None:
    unwanted = [name for name in names if name in columns_of(table)]
    if isinstance(db.obj, peewee.SqliteDatabase):  # before 3.35 it cannot, and peewee copies the table
        for name in unwanted:
            SchemaMigrator.from_database(db.obj).drop_column(table._meta.table_name, name).run()
    else:
        _alter(table, [f"DROP COLUMN {_quoted(name)}" for name in unwanted])


def drop_indexes_on(table: type[Row], *columns: str) -> None:
    name = table._meta.table_name
    for index in db.get_indexes(name):
        if set(index.columns) & set(columns):
            SchemaMigrator.from_database(db.obj).drop_index(name, index.name).run()


def _alter(table: type[Row], changes: list[str]) -> None:
    """A server may copy the table for each statement, and SQLite takes only one change in each."""
    if changes and not isinstance(db.obj, peewee.SqliteDatabase):
        changes = [", ".join(changes)]
    for each in changes:
        db.execute_sql(f"ALTER TABLE {table._meta.table_name} {each}")


def _quoted(name: str) -> str:
    return name.join(db.quote)
