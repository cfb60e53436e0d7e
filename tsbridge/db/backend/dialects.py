"""What each of the three databases needs beyond peewee's own class for it."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import peewee

BUSY_WAIT = 40  # the seconds that a write waits for another's lock
LONGEST_SILENCE = 30  # then a server ends a transaction, so that a host which dies or hangs in one holds nobody up
LINE_WAIT = 0.7
PAGES_AT_ONCE = 1000
MOST_VARIABLES = 999  # in one statement, for SQLite before 3.32
SCHEMA_LOCK_ID = 0x7473627269646765
MARIADB_DEADLOCK = 1213


class _WritesInTransactions(peewee.Database):
    """A write that stands alone gets a transaction too, so that `begin` decides how every write waits."""

    waiting_writes: tuple[str, ...] = ("INSERT", "UPDATE", "DELETE")

    def execute_sql(self, sql: str, params: Any = None) -> Any:
        execute: Callable[[str, object], object] = super().execute_sql
        if self.in_transaction() or not sql.startswith(self.waiting_writes):
            return execute(sql, params)
        with self.transaction():
            return execute(sql, params)


class Sqlite(_WritesInTransactions, peewee.SqliteDatabase):
    """Writers take turns.

    SQLite keeps no line: a waiting writer sleeps and tries again, so one that runs transactions back to back would shut
    it out for good. So the line is a second, empty file. A writer locks the byte whose offset is the time at which it
    came, lets those with earlier bytes go first, and keeps its own until it has SQLite's lock.
    """

    def __init__(self, path: str) -> None:
        if not os.path.exists(path):  # closing a descriptor of an open database would drop its locks
            os.close(os.open(path, os.O_CREAT, 0o600))
        super().__init__(
            path,
            pragmas={"synchronous": "full", "journal_size_limit": 1 << 22},
            timeout=BUSY_WAIT,
            lock_type="IMMEDIATE",
            check_same_thread=False,
            thread_safe=False,
            autoconnect=False,
        )
        self._line_path = f"{path}-line"

    def execute_sql(self, sql: str, params: Sequence[object] | None = None) -> sqlite3.Cursor:
        if params and len(params) > MOST_VARIABLES:
            sql, params = _written_out(sql, params)
        cursor: sqlite3.Cursor = super().execute_sql(sql, params)
        return cursor

    def begin(self, lock_type: str | None = None) -> None:
        with self._first_in_line():
            super().begin(lock_type)

    @contextmanager
    def _first_in_line(self) -> Iterator[None]:
        """A writer that was suspended in the line must not stop the rest, so they wait for it only so long."""
        line = os.open(self._line_path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            place = time.time_ns()
            _try_lock(line, fcntl.LOCK_EX, start=place, length=1)
            give_up = time.monotonic() + LINE_WAIT
            while _is_anyone_ahead(line, place) and time.monotonic() < give_up:
                time.sleep(0.001)
            yield
        finally:
            os.close(line)

    @contextmanager
    def changing_schema(self) -> Iterator[None]:
        if not self.get_tables():  # this can only be chosen for a new file
            self.execute_sql("PRAGMA auto_vacuum = incremental")
        self.execute_sql("PRAGMA journal_mode = wal")
        with self.transaction():
            yield

    def return_some_space(self) -> bool:
        """Give free pages back to the file system, and say whether there were any. A file of 0.1.0 only reuses them."""
        if not self.pragma("auto_vacuum") or self.pragma("freelist_count") < PAGES_AT_ONCE:
            return False
        with self.transaction():
            for _ in range(PAGES_AT_ONCE):  # Python's driver stops the statement after its first page
                self.execute_sql("PRAGMA incremental_vacuum(1)").close()
        return True


def _written_out(sql: str, values: Sequence[object]) -> tuple[str, list[object]]:
    """Move ids and names, of which a list may hold any number, from the variables into the statement's text."""
    first, *pieces = sql.split("?")
    parts = [first]
    variables = []
    for value, piece in zip(values, pieces, strict=True):
        if isinstance(value, int):
            parts.append(str(int(value)))
        elif isinstance(value, str) and "\0" not in value:
            parts.append("'" + value.replace("'", "''") + "'")
        else:
            parts.append("?")
            variables.append(value)
        parts.append(piece)
    return "".join(parts), variables


def _is_anyone_ahead(line: int, place: int) -> bool:
    if not _try_lock(line, fcntl.LOCK_SH, start=0, length=place):
        return True
    fcntl.lockf(line, fcntl.LOCK_UN, place, 0)
    return False


def _try_lock(fd: int, kind: int, start: int, length: int) -> bool:
    try:
        fcntl.lockf(fd, kind | fcntl.LOCK_NB, length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True


class Postgres(_WritesInTransactions, peewee.PostgresqlDatabase):
    """Nothing outlives a transaction, neither settings, locks nor prepared statements, so PgBouncer may pool it."""

    waiting_writes = ("UPDATE", "DELETE")  # nobody has locked a row that is new

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(
            "postgresql://",  # with this, peewee leaves the database's name to the parameters
            prefer_psycopg3=True,
            prepare_threshold=None,
            thread_safe=False,
            autoconnect=False,
            **parameters,
        )

    def begin(self, isolation_level: object = None) -> None:
        self.execute_sql(
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{BUSY_WAIT}s';"
            f" SET LOCAL idle_in_transaction_session_timeout = '{LONGEST_SILENCE}s'"
        )

    @contextmanager
    def changing_schema(self) -> Iterator[None]:
        with self.transaction():
            self.execute_sql("SET LOCAL lock_timeout = '1h'; SET LOCAL statement_timeout = 0")
            self.execute_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            self.execute_sql(f"SELECT pg_advisory_xact_lock({SCHEMA_LOCK_ID})")
            yield


class _MariaDbConnection(Protocol):
    def query(self, sql: str) -> int: ...


class MariaDb(peewee.MySQLDatabase):
    def __init__(self, name: str, parameters: dict[str, Any]) -> None:
        super().__init__(
            name,
            field_types={"TEXT": "LONGTEXT", "BLOB": "LONGBLOB"},
            init_command="SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
            thread_safe=False,
            autoconnect=False,
            **parameters,
        )

    def _initialize_connection(self, conn: _MariaDbConnection) -> None:
        """MySQL lacks this variable, and takes the statement for a comment."""
        conn.query(f"/*M! SET SESSION idle_transaction_timeout = {LONGEST_SILENCE} */")

    @contextmanager
    def changing_schema(self) -> Iterator[None]:
        """There is no transaction around it, since MariaDB commits with each change to a table."""
        usual = self.connect_params
        self._reconnect(usual | {"read_timeout": None})  # a large table takes minutes to change
        try:
            granted = peewee.Select(columns=[peewee.fn.GET_LOCK("tsbridge", 3600)]).bind(self).scalar()
            if not granted:
                raise peewee.OperationalError("another process has been changing its tables for an hour")
            yield
        finally:
            self._reconnect(usual)  # which also gives up the lock

    def _reconnect(self, parameters: dict[str, object]) -> None:
        self.close()
        self.connect_params = parameters
        self.connect()


Database = Sqlite | Postgres | MariaDb


def is_deadlock(error: BaseException) -> bool:
    """MariaDB locks the rows that an UPDATE passes over, so there the cycles of two hosts can wait for each other."""
    return isinstance(error, peewee.OperationalError) and error.args[:1] == (MARIADB_DEADLOCK,)
