"""The base class of the API: it finds the home, opens the database and wakes the scheduler."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta

from tsbridge import forks
from tsbridge.db.access import open_home
from tsbridge.db.fields import Damaged, db
from tsbridge.db.models import Host
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.home import JOB_PATH, Home
from tsbridge.jobs.definitions import Definition
from tsbridge.runner import wakeup

Path = str | os.PathLike[str]
Command = str | Sequence[Path]
Which = int | str  # a run's id, or a job's name
When = datetime | timedelta | str  # as text: an ISO 8601 time, a time of day, or a duration from now
Duration = float | timedelta | str  # a number is of seconds, and text is like "1h30m"


@contextmanager
def before_any_fork() -> Iterator[None]:
    """For a call that may import something while it does not have the database open. A fork waits for its end."""
    with forks.lock:
        yield


class Base:
    def __init__(self, home: Path | Home | None = None) -> None:
        self._home = home if isinstance(home, Home) else None
        self._path = os.path.abspath(home) if home and not isinstance(home, Home) else None

    @property
    def home(self) -> Home:
        """The default home is looked up at each call, since the environment may have changed."""
        return self._home or Home(self._path)

    @contextmanager
    def _opened(self, create: bool = False) -> Iterator[tuple[Home, Host]]:
        """The one way into the database. Only a call that adds work or definitions may `create` the home.

        A damaged value is set aside, so that it fails only this call.
        """
        home = self.home
        if not create:
            home.require()
        with open_home(home) as host:
            try:
                yield home, host
            except Damaged as damage:
                if db.in_transaction():  # that of an outer call, which sets it aside after the rollback
                    raise
                from tsbridge.scheduler import faults

                with home.cycle_lock():
                    faults.set_aside(home, host, damage)
                raise Unavailable(f"{damage}; that has been set aside, so try again") from None

    @contextmanager
    def _changing(self, create: bool = False) -> Iterator[tuple[Home, Host]]:
        with self._opened(create) as (home, host):
            yield home, host
        self._wake()

    def _wake(self) -> None:
        """Have the scheduler look at the database, without waiting for it. Should this fail, the next tick does."""
        with suppress(OSError):
            wakeup.wake(self.home.path)


def as_here(definition: Definition, host: Host) -> Definition:
    """Add the caller's directory and PATH, so that what works now works later."""
    if definition.host not in (None, host.name):
        return definition
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise InvalidInput("the current directory no longer exists") from None
    env = {"PATH": os.environ.get("PATH", JOB_PATH), **definition.env}
    if definition.cwd or definition.env_file or definition.on_file or definition.is_chain:
        definition = definition.anchored(here)
    return definition.with_keys(cwd=definition.cwd or here, env=env)
