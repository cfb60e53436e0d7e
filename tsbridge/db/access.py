"""Opens a home and its database, and makes sure that the two belong together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tsbridge.db import connection as database
from tsbridge.db.models import Alert, Host, Job, Queue, Run, Tally, db
from tsbridge.errors import InvalidInput, NotFound, Unavailable
from tsbridge.home import Home, remembered, this_machine
from tsbridge.jobs import definitions as spec
from tsbridge.jobs.policies import HOUR, UNFINISHED
from tsbridge.text import unknown


@contextmanager
def file_errors(home: Home) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Unavailable(f"cannot use {error.filename or home.path}: {error.strerror or error}") from None


@contextmanager
def session(home: Home) -> Iterator[Host]:
    with file_errors(home):
        home.open()
        home.check_machine()
        url = os.environ.get("TSBRIDGE_DB") or home.settings.get("db", "")
        if url != home.settings.get("db", url):  # the hook and the tick would record results in the other one
            raise InvalidInput(f"TSBRIDGE_DB is not the database of {home.path}; to switch to it, run: tsbridge init")
        with database.connected(url, home):
            host = host_named(home.host)
            if host.home is None:
                Host.update(home=home.settings["id"]).where(Host.id == host.id, Host.home.is_null()).execute()
                host = host_named(home.host)
            if host.home != home.settings["id"]:  # each home would take the other's runs for unstarted ones
                raise Unavailable(
                    f"another home serves the host {home.host} in this database; give this one a name of its own with "
                    f"`tsbridge init --host NAME`, or take over with `tsbridge init --host {home.host}`"
                )
            if "db" not in home.settings:
                home.save(db=url)
            yield host


def host_named(name: str) -> Host:
    if host := Host.get_or_none(Host.name == name):
        return host
    with db.atomic():
        Host.insert(name=name, channels={}, settings={}).on_conflict_ignore().execute()
        ensure_queue(name, "default")
    return Host.get(Host.name == name)


def ensure_queue(host: str, name: str) -> Queue:
    Queue.insert(host=host, name=name, spec={}).on_conflict_ignore().execute()
    return Queue.get(Queue.host == host, Queue.name == name)


def settle(home: Home, url: str | None, name: str | None) -> None:
    """Save what cron's bare environment lacks: the database, this machine, its PATH, and the host's name."""
    with file_errors(home):
        home.open()
        url = url or os.environ.get("TSBRIDGE_DB") or home.settings.get("db", "")
        with database.connected(url, home), home.lock("advance"), db.atomic():
            if name is not None:
                _serve(home, spec.host_name(name))
            home.save(db=url, host=name or home.host, env=home.settings["env"] | remembered(), **this_machine())
            home.install()
    os.environ.pop("TSBRIDGE_DB", None)  # the URL given may have outranked it


def _serve(home: Home, name: str) -> None:
    """Rename this home's host, or take another host's jobs over from the home that served it."""
    mine = Host.get_or_none(Host.home == home.settings["id"])
    wanted = Host.get_or_none(Host.name == name)
    if mine and not wanted:
        for table in (Queue, Job, Run, Tally, Alert):
            table.update(host=name).where(table.host == mine.name).execute()
        Job.update(defined_by=name).where(Job.defined_by == mine.name).execute()
        for job in Job.select().where(Job.host == name):
            if "host" in job.spec:
                job.change(spec=job.spec | {"host": name})
        mine.change(name=name)
    elif wanted and wanted != mine:
        if mine and Run.select().where(Run.host == mine.name, Run.state << UNFINISHED).exists():
            raise InvalidInput(f"the host {mine.name} has runs that have not ended; wait for them or cancel them")
        # Their tickets are in the other home, so nobody can prove that they did not start: they will be lost.
        Run.update(state="running").where(Run.host == name, Run.state == "queued").execute()
        Host.update(home=None).where(Host.home == home.settings["id"]).execute()
        wanted.change(home=home.settings["id"])


def forget_host(name: str, now: float) -> None:
    """Remove a host that has gone for good, with its definitions. Its history stays."""
    if not (host := Host.get_or_none(Host.name == spec.host_name(name))):
        raise NotFound(unknown("host", name, [other.name for other in Host.select()]))
    if now - (host.last_tick or 0) < HOUR:
        raise InvalidInput(f"the host {name} has ticked within the last hour")
    with db.atomic():
        gone = Run.CLEARED | {"ended_at": now}
        for before, after in (("pending", "cancelled"), ("queued", "lost"), ("running", "lost")):
            Run.update(**gone, state=after, reason="its host was forgotten").where(
                Run.state == before, Run.host == name
            ).execute()
        for table in (Queue, Job, Tally, Alert):
            table.delete().where(table.host == name).execute()
        host.delete_instance()
