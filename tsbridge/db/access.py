"""Opens a home and its database, and makes sure that the two belong together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tsbridge.db.backend import connection
from tsbridge.db.fields import db
from tsbridge.db.models import Host, Queue
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.home import Home
from tsbridge.jobs.channels import Settings
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.runner import processes


@contextmanager
def file_errors(home: Home) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Unavailable(f"cannot use {error.filename or home.path}: {error.strerror or error}") from None


@contextmanager
def open_home(home: Home) -> Iterator[Host]:
    """Every cycle and every call of the API begins here."""
    with file_errors(home):
        home.open()
        home.check_machine()
        url = _database_url(home)
        with connection.connected(url, home) as known:
            host = _served_host(home, known or host_named(home.host))
            if home.settings.db is None:
                home.save(db=url)
            yield host


def _database_url(home: Home) -> str:
    saved = home.settings.db
    asked = os.environ.get("TSBRIDGE_DB")
    if saved is None:
        return asked or ""
    if asked and asked != saved:  # the tick would record results in the other one
        raise InvalidInput(f"TSBRIDGE_DB is not the database of {home.path}; to switch to it, run: tsbridge init")
    return saved


def _served_host(home: Home, host: Host) -> Host:
    if host.home is None:
        claim = Host.update(home=home.settings.id, boot=processes.boot())
        claim.where(Host.id == host.id, Host.home.is_null()).execute()
        host = host_named(home.host)
    if host.home != home.settings.id:  # each home would take the other's runs for unstarted ones
        raise Unavailable(
            f"another home serves the host {home.host} in this database; give this one a name of its own with "
            f"`tsbridge init --host NAME`, or take over with `tsbridge init --host {home.host}`"
        )
    return host


def host_named(name: str) -> Host:
    """Make it, with its default queue, if it is new."""
    host: Host | None = Host.get_or_none(Host.name == name)
    if host:
        return host
    with db.atomic():
        Host.insert(name=name, channels={}, settings=Settings()).on_conflict_ignore().execute()
        ensure_queue(name, "default")
    return Host.get(Host.name == name)


def ensure_queue(host: str, name: str) -> Queue:
    Queue.insert(host=host, name=name, definition=QueueDefinition()).on_conflict_ignore().execute()
    return Queue.get(Queue.host == host, Queue.name == name)
