"""Ties a home to a database and to a host in it; renames, takes over and forgets hosts."""

import os
from collections.abc import Iterable

from tsbridge.applying.plan import Change
from tsbridge.db import locks, lookup
from tsbridge.db.access import file_errors
from tsbridge.db.alert_models import Alert, Incident, JobStats
from tsbridge.db.backend import connection, mounts
from tsbridge.db.models import Act, Batch, Hold, Host, Job, KeptSlot, Lock, LongList, Queue, Run, Start
from tsbridge.db.statements import change, save_all
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.home import Home, remembered, this_machine
from tsbridge.jobs import values
from tsbridge.jobs.definitions import Definition
from tsbridge.monitor.health import verdict
from tsbridge.scheduler import restore, transitions
from tsbridge.states import UNFINISHED
from tsbridge.text import unknown

SILENT_FOR = 3600  # how long a host must have gone without a tick before it may be forgotten
HOST_TABLES = (Act, Queue, Job, Hold, Lock, KeptSlot, Start, LongList, JobStats, Alert, Incident)
HISTORY_TABLES = (Run, Batch)


def initialize_home(home: Home, url: str | None, name: str | None) -> None:
    """Save what cron's bare environment lacks: the database, this machine, its variables, and the host's name."""
    if name is not None:
        values.host_name(name)
    with file_errors(home):
        url = url or os.environ.get("TSBRIDGE_DB") or home.read("settings.json").get("db") or ""
        if path := connection.sqlite_file(url, home.path):
            mounts.require_local(path)
        home.open()
        with connection.connected(url, home, _variables(home)), home.cycle_lock():
            if name is not None:
                with locks.all_hosts():
                    _serve(home, name)
            if (url, name or home.host) != (home.settings.db, home.host):
                restore.forget(home)
            home.save(db=url, host=name or home.host, env=_variables(home), **this_machine())
            home.install()
    if os.environ.get("TSBRIDGE_DB", url) != url:
        del os.environ["TSBRIDGE_DB"]  # The URL that was given has outranked it.


def _variables(home: Home) -> dict[str, str]:
    """One that the caller lacks stays, since `init` may be repeated from a barer shell. One that is empty goes."""
    merged = {**home.settings.env, **remembered()}
    return {name: value for name, value in merged.items() if os.environ.get(name) != "" or name == "PATH"}


def _serve(home: Home, name: str) -> None:
    """Rename this home's host, or take another host's jobs over from the home that served it."""
    mine = Host.get_or_none(Host.home == home.settings.id)
    wanted = Host.get_or_none(Host.name == name)
    if mine and not wanted:
        _rename(mine, name)
    elif wanted and wanted != mine:
        _take_over(home, mine, wanted)


def _rename(host: Host, name: str) -> None:
    for table in (*HOST_TABLES, *HISTORY_TABLES):
        table.update(host=name).where(table.host == host.name).execute()
    Job.update(defined_by=name).where(Job.defined_by == host.name).execute()
    for job in list(Job.select().where(Job.host == name)):
        if job.definition.host:
            change(job, definition=job.definition.with_keys(host=name))
    _rehash_keys(name)
    change(host, name=name)


def _rehash_keys(host: str) -> None:
    """The hash of a key has its host's name in it."""
    runs = list(Run.select(Run.id, Run.key, Run.open_key).where(Run.key.is_null(False), Run.host == host))
    for run in runs:
        run.key_hash = lookup.hash_of_key(host, str(run.key))
        if run.open_key is not None:
            run.open_key = run.key_hash
    save_all(runs, "key_hash", "open_key")


def _take_over(home: Home, mine: Host | None, wanted: Host) -> None:
    if mine and Run.select().where(Run.host == mine.name, Run.state << UNFINISHED).exists():
        raise InvalidInput(f"the host {mine.name} has runs that have not ended; wait for them or cancel them")
    transitions.adopt(wanted.name)
    Host.update(home=None).where(Host.home == home.settings.id).execute()
    change(wanted, home=home.settings.id)


def forget_host(me: Host, name: str, now: float) -> None:
    """Remove a host that has gone for good, with its definitions. Its history stays."""
    values.require(name != me.name, f"{name} is this host")
    host = Host.get_or_none(Host.name == values.host_name(name))
    if host is None:
        raise NotFound(unknown("host", name, [other.name for other in Host.select()]))
    if now - (host.last_tick or 0) < SILENT_FOR:
        raise InvalidInput(f"the host {name} has ticked within the last hour")
    with locks.all_hosts():
        transitions.end_abandoned(name, now)
        for table in HOST_TABLES:
            table.delete().where(table.host == name).execute()
        host.delete_instance()


def tick_warnings(home: Home, changes: Iterable[Change]) -> list[str]:
    """Of the hosts whose new definitions need a tick, and have none."""
    names = set()
    for each in changes:
        if isinstance(each.new, Definition) and (each.new.has_schedule or each.host != home.host):
            names.add(each.host)
    warnings = []
    for name in sorted(names):
        host = Host.get_or_none(Host.name == name) or Host(name=name)
        problem = verdict.tick_problem(host, home.now())
        if problem and not verdict.first_tick_is_due(home, host, home.now()):
            warnings.append(f"{problem}. If you have not yet, run `tsbridge init` on {host.name}.")
    return warnings
