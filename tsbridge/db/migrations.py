"""Makes the tables, or brings them up to date. One process at a time does so, also across hosts."""

from collections.abc import Callable, Sequence

import peewee

from tsbridge.db.fields import db
from tsbridge.db.models import Host, Version
from tsbridge.db.statements import Statement, change, given
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.runner import format1

FORMAT = 3

# MariaDB cannot undo a change to a table, so an upgrade goes in steps, and the version row counts them: 2003 means
# that three steps towards format 2 are done. To an earlier tsbridge that is a later format, which it leaves alone.
UNDER_WAY = 1000

Step = Callable[[], None]

_NUMBER = Statement(Version, lambda: Version.select(Version.number))
_HOST_IF_CURRENT = Statement(
    Host,
    lambda: Host.select().where(
        Host.name == given("name"), peewee.fn.EXISTS(Version.select().where(Version.number == FORMAT))
    ),
)


def steps_to(target: int) -> Sequence[Step]:
    """From the format before it. A step either changes only rows, or changes tables and is safe to run again."""
    from tsbridge.db import upgrade_format1, upgrade_format2  # only an upgrade needs them

    return {2: upgrade_format1.STEPS, 3: upgrade_format2.STEPS}[target]


def is_current() -> bool:
    try:
        return _NUMBER.tuples() == [(FORMAT,)]
    except peewee.PeeweeException:  # no tables yet
        return False


def host_if_current(name: str) -> Host | None:
    try:
        return _HOST_IF_CURRENT.first(name=name)
    except peewee.PeeweeException:  # no connection any more
        return None


def migrate(home: Home) -> None:
    from tsbridge.db import schema

    with home.lock("schema", wait=3600), db.changing_schema():
        version = Version.get_or_none() if db.table_exists(Version._meta.table_name) else None
        if version is None:
            schema.create_tables()
            Version.create(number=FORMAT)
            return
        if version.number == 1:
            format1.hush_background_process(home.path)
            home.install()  # an old hook may have started this process, in a home that lacks today's folders
        while version.number != FORMAT:
            _upgrade(version)


def _upgrade(version: Version) -> None:
    """Go on to the next format."""
    if version.number < FORMAT:
        target, done = version.number + 1, 0
    elif version.number < UNDER_WAY:
        raise _too_new(version.number)
    else:
        target, done = divmod(version.number, UNDER_WAY)
    if target > FORMAT:
        raise _too_new(target)
    change(version, number=target * UNDER_WAY + done)
    for step in steps_to(target)[done:]:
        with db.transaction():
            step()
            change(version, number=version.number + 1)
    change(version, number=target)


def _too_new(number: int) -> Unavailable:
    return Unavailable(f"the database has format {number}, and this tsbridge knows {FORMAT}; upgrade it")
