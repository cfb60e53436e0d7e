"""Makes the tables, or brings them and the home up to date. One process at a time does so, also across hosts."""

import json

import peewee

from tsbridge.db.fields import db
from tsbridge.db.models import Version
from tsbridge.errors import Unavailable
from tsbridge.home import Home

FORMAT = 4
HOME_FORMAT = "format.json"  # each home has its own, since another host may have upgraded the database

# MariaDB cannot undo a change to a table, so an upgrade goes in steps, and the version row counts them: 2003 means
# that three steps towards format 2 are done. To an earlier tsbridge that is a later format, which it leaves alone.
UNDER_WAY = 1000


def is_current(home: Home) -> bool:
    try:
        return Version.select(Version.number).scalar() == FORMAT == home.read(HOME_FORMAT).get("number")
    except peewee.PeeweeException:  # no tables yet
        return False


def migrate(home: Home) -> None:
    with home.lock("schema", wait=3600):
        if is_current(home):
            return
        with home.cycle_lock(), db.changing_schema():
            _migrate(home)
        home.write(HOME_FORMAT, json.dumps({"number": FORMAT}))


def _migrate(home: Home) -> None:
    from pathlib import Path

    from tsbridge.db.backend import schema
    from tsbridge.upgrade import STEPS, homes

    number = Version.select(Version.number).scalar() if db.table_exists(Version) else None
    if number and (later := number // UNDER_WAY or number) > FORMAT:
        raise Unavailable(f"the database has format {later}, and this tsbridge knows {FORMAT}; upgrade it")
    if home.read(HOME_FORMAT).get("number") not in homes.NEED_NOTHING:
        homes.upgrade(Path(home.path))
    home.install()
    if number is None:
        schema.add_tables_and_columns()
        schema.add_indexes()
        Version.create(number=FORMAT)
    elif number != FORMAT:
        homes.hush_background_process(Path(home.path))
        done = number if number > UNDER_WAY else (number + 1) * UNDER_WAY
        Version.update(number=done).execute()
        schema.add_tables_and_columns()
        schema.drop_old_indexes()
        for step, change in STEPS.items():
            if step > done:
                with db.transaction():
                    change(db.obj)
                    Version.update(number=step).execute()
        schema.add_indexes()
        Version.update(number=FORMAT).execute()
