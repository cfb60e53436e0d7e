"""The process's one connection. Threads take turns with it, and it never crosses a fork."""

import os
import sqlite3
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import peewee

from tsbridge import forks
from tsbridge.db import tuned
from tsbridge.db.backend import migrations
from tsbridge.db.backend.dialects import Database, Sqlite
from tsbridge.db.fields import db
from tsbridge.db.models import Host
from tsbridge.errors import Unavailable
from tsbridge.home import Home

SQLITE_URL = "sqlite:///"

# peewee has imported the drivers that are installed. It translates most of their errors, but not all.
_DRIVERS = [sys.modules.get(name) for name in ("psycopg", "pymysql")]
FAULTS: tuple[type[Exception], ...] = (
    peewee.PeeweeException,
    sqlite3.Error,
    *(driver.Error for driver in _DRIVERS if driver),
)


class _Target(NamedTuple):
    url: str
    variables: Mapping[str, str]
    home: str
    pid: int


_connected_to: _Target | None = None
_borrowers = 0


@contextmanager
def connected(url: str, home: Home, variables: Mapping[str, str] | None = None) -> Iterator[Host | None]:
    """Lend the connection, with the tables up to date. `variables` stand in for those that the home has saved.

    One that was open already is first tried on the home's host, which is yielded. That finds out whether the server has
    dropped it, or another tsbridge has upgraded the tables.
    """
    global _borrowers
    with forks.lock:
        _borrowers += 1
        try:
            target = _Target(url, variables or home.settings.env, home.path, os.getpid())
            host = _host_if_current(home.host) if _connected_to == target else None
            if host is None:
                _connect(target, home)
            yield host
        except FAULTS as error:
            close()
            raise unavailable(error, url) from None
        finally:
            _borrowers -= 1


def _host_if_current(name: str) -> Host | None:
    try:
        return tuned.HOST_IF_CURRENT.first(name=name, format=migrations.FORMAT)
    except peewee.PeeweeException:  # no connection any more
        return None


def unavailable(error: Exception, url: str) -> Unavailable:
    from tsbridge.db.backend import urls

    cause = " ".join(urls.without_password(str(error), url).split())
    return Unavailable(f"the database cannot be used: {cause}")


def _connect(target: _Target, home: Home) -> None:
    global _connected_to
    close()
    db.initialize(_database_at(target))
    try:
        db.connect()
    except (RuntimeError, UnicodeError, OSError) as error:  # such as a missing package or a bad certificate
        raise unavailable(error, target.url) from None
    _connected_to = target
    try:
        if not migrations.is_current(home):
            migrations.migrate(home)
    except BaseException:  # the next call must try again
        close()
        raise


def sqlite_file(url: str, home: str) -> str | None:
    if not url:
        return f"{home}/tsbridge.db"
    return url.removeprefix(SQLITE_URL) if url.startswith(f"{SQLITE_URL}/") else None


def _database_at(target: _Target) -> Database:
    if path := sqlite_file(target.url, target.home):
        if not os.path.exists(path):
            from tsbridge.db.backend import mounts

            mounts.require_local(path)
        return Sqlite(path)
    from tsbridge.db.backend import urls  # urllib would add 5 ms to every command on SQLite

    return urls.server_at(target.url, target.variables)


def close() -> None:
    global _connected_to
    # A server that forks outside Python runs no fork handlers; its child must not close the parent's connection.
    if _connected_to and _connected_to.pid == os.getpid():
        with suppress(*FAULTS):
            db.close()
    _connected_to = None


def _before_fork() -> None:
    if not _borrowers:  # if it is lent, this is tsbridge's own fork, which execs at once
        close()


forks.closers.append(_before_fork)
forks.guard()
