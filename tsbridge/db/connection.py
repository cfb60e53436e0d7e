"""The process's one connection. Threads take turns with it, and it never crosses a fork."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import peewee

from tsbridge.db import migrations
from tsbridge.db.models import TABLES, db
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.home import Home

BUSY_WAIT = 40
FAULTS = (peewee.PeeweeException, sqlite3.Error)

_turn = threading.RLock()
_open: dict[str, Any] = {}
_lent = 0


def _make(url: str, default: str) -> peewee.Database:
    scheme, _, rest = url.partition("://")
    common: dict[str, Any] = {"thread_safe": False, "autoconnect": False}
    if not url or (scheme == "sqlite" and rest.startswith("//")):
        path = rest[1:] if url else default
        if not os.path.exists(path):  # closing a descriptor of an open database would drop its locks
            os.close(os.open(path, os.O_CREAT, 0o600))
        pragmas = {"synchronous": "full", "journal_size_limit": 1 << 22}
        return peewee.SqliteDatabase(
            path, pragmas=pragmas, timeout=BUSY_WAIT, lock_type="IMMEDIATE", check_same_thread=False, **common
        )
    from playhouse.db_url import parse

    try:
        options = parse(url, unquote_password=True, unquote_user=True)
    except ValueError:
        options = {}
    if (
        scheme not in ("postgres", "postgresql", "mariadb", "mysql")
        or not options.get("database")
        or "@" in options["database"]
    ):
        raise InvalidInput(
            "the database URL must read postgresql://USER:PASSWORD@HOST/NAME, mariadb://... or sqlite:////ABSOLUTE/PATH;"
            " percent-encode any / ? # or @ in the password"
        )
    options = {"connect_timeout": 10} | options | common
    if scheme.startswith("postgres"):
        limits = {
            "options": f"-c lock_timeout={BUSY_WAIT}s",
            "tcp_user_timeout": BUSY_WAIT * 1000,
            "keepalives_idle": 10,
        }
        return peewee.PostgresqlDatabase(**limits | options)
    setup = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"
    sizes = {"TEXT": "LONGTEXT", "BLOB": "LONGBLOB"}
    return peewee.MySQLDatabase(
        field_types=sizes, charset="utf8mb4", init_command=setup, **{"read_timeout": 60} | options
    )


def _connect(url: str, home: str) -> None:
    close()
    db.initialize(_make(url, f"{home}/tsbridge.db"))
    for table in TABLES:  # by default MariaDB takes `Job` and `job` for one name
        table._meta.table_settings = ["COLLATE utf8mb4_bin"] if isinstance(db.obj, peewee.MySQLDatabase) else None
    try:
        db.connect()
    except peewee.ImproperlyConfigured:
        extra = "postgresql" if url.startswith("postgres") else "mariadb"
        raise Unavailable(f"the database driver is missing; install tsbridge with the extra [{extra}]") from None
    _open["to"] = url, home, os.getpid()


def close() -> None:
    # A server that forks outside Python runs no fork handlers; its child must not close the parent's connection.
    if _open and _open["to"][2] == os.getpid():
        with suppress(*FAULTS):
            db.close()
    _open.clear()


@contextmanager
def connected(url: str, home: Home) -> Iterator[None]:
    """Lend the connection, with the tables up to date."""
    global _lent
    with _turn:
        _lent += 1
        try:
            # Asking for the version also finds a connection that the server has dropped.
            if _open.get("to") != (url, home.path, os.getpid()) or not migrations.is_current():
                _connect(url, home.path)
                if not migrations.is_current():
                    with home.lock("schema"):
                        migrations.migrate()
            yield
        except FAULTS as error:
            close()
            raise Unavailable(f"the database cannot be used: {_without_password(str(error), url)}") from None
        finally:
            _lent -= 1


def _without_password(message: str, url: str) -> str:
    from urllib.parse import unquote, urlsplit

    password = urlsplit(url).password
    for form in (password, unquote(password)) if password else ():
        message = message.replace(form, "***")
    return " ".join(message.split())


def _before_fork() -> None:
    _turn.acquire()
    if not _lent:  # if it is, this is tsbridge's own fork, which execs at once
        close()


os.register_at_fork(before=_before_fork, after_in_parent=_turn.release, after_in_child=_turn.release)
