"""Runs the command in a fork of a Python that has imported all of tsbridge and done nothing else.

The imports are nine tenths of what a command costs, and the tests call many hundreds.
"""

import multiprocessing
import os
import pkgutil
import sqlite3
import sys
import tempfile
import time
from pathlib import Path
from subprocess import CompletedProcess

import tsbridge
from tsbridge.__main__ import main
from tsbridge.db.backend.dialects import Sqlite

FORKS = multiprocessing.get_context("forkserver")
LOADED_LATE = ["sh", "typer._adapters", "pydantic.plugin._schema_validator"]  # one that is missing is passed over


def preload():
    modules = [module.name for module in pkgutil.walk_packages(tsbridge.__path__, "tsbridge.")]
    FORKS.set_forkserver_preload([*modules, *LOADED_LATE])


def limit_variables():
    """Every test meets the limit of SQLite before 3.32."""
    Sqlite._initialize_connection = lambda _, opened: opened.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)


def run(argv, env, cwd, shift, timeout):
    """As `subprocess.run` would, with both streams captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        child = FORKS.Process(target=_command, args=(argv, env, cwd, shift, folder))
        child.start()
        child.join(timeout)
        if child.is_alive():
            child.kill()
            raise TimeoutError(argv)
        printed, said = (Path(folder, name).read_text() for name in ("stdout", "stderr"))
    return CompletedProcess(argv, child.exitcode, printed, said)


def _command(argv, env, cwd, shift, folder):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    for stream, name in enumerate([os.devnull, f"{folder}/stdout", f"{folder}/stderr"]):
        opened = os.open(name, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(opened, stream)
        os.close(opened)
    if shift:
        now = time.time
        time.time = lambda: now() + shift
    limit_variables()
    sys.argv = argv
    main()
