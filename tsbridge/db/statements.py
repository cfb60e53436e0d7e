"""Caches the SQL of frequent queries, so that peewee builds each only once.

Building a query takes peewee about 200 µs, which is ten times what SQLite needs to run it. A cycle has dozens, and a
batch has two writes for each run, so those keep their SQL.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import Any, Generic, TypeVar

import peewee

from tsbridge import sizes
from tsbridge.db.fields import Row, db

R = TypeVar("R", bound=Row)
LONGEST_UPDATE = 1_000_000  # the characters of text in one statement


def _dialect() -> str:
    return type(db.obj).__name__


class _Name(str):
    """Stands in a query's parameters for a value that is given when it runs."""


def given(name: str) -> peewee.Node:
    """The place of a value in a `Statement`. It is passed as it is, so it must be a number or plain text."""
    return peewee.Value(_Name(name), converter=False, unpack=False)


def up_to_now(time: peewee.Field) -> peewee.Expression:
    """It is `now` or earlier. The lower bound has PostgreSQL use the index even in a table without statistics."""
    return time.between(-sys.float_info.max, given("now"))


class Statement(Generic[R]):
    """For example: `Statement(Job, lambda: Job.select().where(Job.host == given("host"))).rows(host="vm")`."""

    def __init__(self, table: type[R], build: Callable[[], Any]) -> None:
        self._table = table
        self._build = build
        self._built: dict[str, tuple[str, list[object]]] = {}
        self._columns: tuple[str, ...] = ()
        self._columns_are_of: object = None  # the connection, since an upgraded table has another order

    def _execute(self, values: dict[str, object]) -> Any:
        dialect = _dialect()
        if dialect not in self._built:
            self._built[dialect] = self._build().sql()
        sql, parameters = self._built[dialect]
        return db.execute_sql(sql, [values[each] if type(each) is _Name else each for each in parameters])

    def rows(self, **values: object) -> list[R]:
        cursor = self._execute(values)
        if self._columns_are_of is not db.obj:  # asking takes psycopg longer than the query does
            self._columns = tuple(column[0] for column in cursor.description)
            self._columns_are_of = db.obj
        found = cursor.fetchall()
        return _as_rows(self._table, self._columns, found) if found else []

    def first(self, **values: object) -> R | None:
        return next(iter(self.rows(**values)), None)

    def first_for_each(self, column: str, **values: object) -> Iterator[R]:
        """One row for each value of a text column. The query must give the first row whose value is above `after`."""
        after = ""
        while row := self.first(after=after, **values):
            after = str(getattr(row, column))
            yield row

    def tuples(self, **values: object) -> list[tuple[Any, ...]]:
        """The values as the database gives them."""
        return list(self._execute(values).fetchall())

    def execute(self, **values: object) -> int:
        """Return how many rows were changed."""
        return int(self._execute(values).rowcount)


def _as_rows(table: type[R], columns: tuple[str, ...], found: Iterable[Sequence[object]]) -> list[R]:
    names, converters = _readers(table, columns)
    rows = []
    for values in found:
        data = dict(zip(names, values, strict=True))
        for name, convert in converters:
            if data[name] is not None:
                data[name] = convert(data[name])
        row = table(__no_default__=True)
        row.__data__ = data
        rows.append(row)
    return rows


@cache
def _readers(table: type[Row], columns: tuple[str, ...]) -> tuple[list[str], list[tuple[str, Callable[[Any], object]]]]:
    fields = [table._meta.columns.get(column) for column in columns]
    names = [field.name if field else column for field, column in zip(fields, columns, strict=True)]
    return names, [(field.name, field.python_value) for field in fields if field and _needs_converting(field)]


def _needs_converting(field: object) -> bool:
    """The drivers take and give numbers and plain text as they are."""
    return type(field) not in (
        peewee.CharField,
        peewee.IntegerField,
        peewee.BigIntegerField,
        peewee.DoubleField,
        peewee.BigAutoField,
    )


def _stored_values(table: type[Row], names: Sequence[str], rows: Iterable[Row]) -> list[list[object]]:
    fields = [table._meta.fields[name] for name in names]
    converters = [(place, field.db_value) for place, field in enumerate(fields) if _needs_converting(field)]
    all_values = []
    for row in rows:
        values = list(map(row.__data__.get, names))
        for place, convert in converters:
            if values[place] is not None:
                values[place] = convert(values[place])
        all_values.append(values)
    return all_values


@cache
def _insert_sql(table: type[Row], names: tuple[str, ...], dialect: str, with_id: bool) -> str:
    query = table.insert_many([[None] * len(names)], [table._meta.fields[name] for name in names])
    return str((query if with_id else query.returning()).sql()[0])


def _columns_of(rows: Iterable[Row]) -> tuple[str, ...]:
    names: set[str] = set()
    for row in rows:
        names.update(row.__data__)
    return tuple(sorted(names - {"id"}))


def insert(row: R) -> R:
    """Store a new row, and give it its id."""
    table = type(row)
    names = _columns_of([row])
    sql = _insert_sql(table, names, _dialect(), True)
    cursor = db.execute_sql(sql, _stored_values(table, names, [row])[0])
    row.id = cursor.fetchone()[0] if cursor.description else cursor.lastrowid
    return row


def insert_all(rows: Iterable[Row]) -> None:
    """Store new rows of one table, in order. They do not learn their ids."""
    remaining = iter(rows)
    while part := list(islice(remaining, sizes.ROWS_AT_ONCE)):
        table = type(part[0])
        names = _columns_of(part)
        _execute_many(_insert_sql(table, names, _dialect(), False), _stored_values(table, names, part))


@cache
def _update_sql(table: type[Row], names: tuple[str, ...], dialect: str) -> tuple[str, list[str]]:
    """The statement, and the names of its parameters in the order that peewee chose."""
    sql, parameters = table.update({name: given(name) for name in names}).where(table.id == given("id")).sql()
    return sql, [str(name) for name in parameters]


def save_all(rows: Sequence[Row], *names: str) -> None:
    """Write these columns only, since another process may own the others."""
    if not rows:
        return
    table = type(rows[0])
    sql, order = _update_sql(table, names, _dialect())
    for first in range(0, len(rows), sizes.UPDATES_AT_ONCE):
        part = _stored_values(table, order, rows[first : first + sizes.UPDATES_AT_ONCE])
        if _is_worth_joining(part):
            _update_together(table, order, part)
        else:
            _execute_many(sql, part)


def _is_worth_joining(rows: list[list[object]]) -> bool:
    """Each statement costs a server ten times what it costs SQLite. But MariaDB refuses a very long one."""
    if len(rows) == 1 or isinstance(db.obj, peewee.SqliteDatabase):
        return False
    return sum(len(value) for row in rows for value in row if isinstance(value, str)) < LONGEST_UPDATE


def _update_together(table: type[Row], names: list[str], rows: list[list[object]]) -> None:
    """Like peewee's `bulk_update`, which takes longer to build than the separate statements take to run."""
    columns = dict(zip(names, zip(*rows, strict=True), strict=True))
    ids = columns.pop("id")
    assignments = []
    parameters: list[object] = []
    for name, values in columns.items():
        column = table._meta.fields[name].column_name.join(db.quote)
        if len(set(values)) == 1:
            assignments.append(f"{column} = %s")
            parameters.append(values[0])
        else:
            assignments.append(f"{column} = CASE id {'WHEN %s THEN %s ' * len(ids)}END")
            parameters += chain.from_iterable(zip(ids, values, strict=True))
    places = ", ".join(["%s"] * len(ids))
    sql = f"UPDATE {table._meta.table_name} SET {', '.join(assignments)} WHERE id IN ({places})"
    db.execute_sql(sql, [*parameters, *ids])


def change(row: Row, **values: object) -> None:
    """Set these columns, on the object and in the database."""
    for name, value in values.items():
        setattr(row, name, value)
    save_all([row], *values)


def _execute_many(sql: str, values: list[list[object]]) -> None:
    if len(values) == 1:
        db.execute_sql(sql, values[0])
        return
    # peewee has no call for this, so the driver's errors must be turned into its own here.
    with peewee.__exception_wrapper__:  # type: ignore[attr-defined]
        db.cursor().executemany(sql, values)


def tuples(query: Any) -> list[tuple[Any, ...]]:
    return list(query.tuples().iterator())
