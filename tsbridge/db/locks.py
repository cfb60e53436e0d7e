"""Starts transactions that cannot deadlock: each first locks its host's row, or all hosts' rows in order.

Such a transaction has that host's rows to itself, also against processes on other machines. On SQLite all writers
take turns anyway. Whoever needs the home's cycle lock too takes that first.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tsbridge.db import tuned
from tsbridge.db.fields import db
from tsbridge.db.models import Host


@contextmanager
def one_host(name: str) -> Iterator[Host | None]:
    """For a cycle, and for a request that adds runs. It yields the host as it is now, unless it has been forgotten."""
    with db.transaction():
        yield tuned.LOCK_HOST.first(name=name)


@contextmanager
def all_hosts() -> Iterator[None]:
    """For a request that changes rows. They may be any host's, and MariaDB also locks those that it passes over."""
    with db.transaction():
        Host.select(Host.id).order_by(Host.id).for_update(db.for_update).execute()
        yield
