"""Keeps peewee from loading database drivers that a home does not use.

It imports every one that is installed, which takes longer than all the rest of a command. This is only for tsbridge's
own processes: an application may need those drivers itself.
"""

import os
import sys
from contextlib import suppress

from tsbridge.errors import Error
from tsbridge.home import Home

DRIVERS = ("psycopg", "psycopg2", "psycopg2cffi", "pymysql", "MySQLdb")


def hide_unless_used(home: Home) -> None:
    with suppress(Error, OSError):  # whoever opens the home will report that
        if not os.environ.get("TSBRIDGE_DB") and not home.read("settings.json").get("db"):
            sys.modules.update(dict.fromkeys(DRIVERS))  # type: ignore[arg-type]  # None makes an import fail


def are_hidden() -> bool:
    return DRIVERS[0] in sys.modules and sys.modules.get(DRIVERS[0]) is None
