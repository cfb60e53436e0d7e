"""Counts the work that SQLite does. Unlike a time, the counts do not depend on the machine or its load."""

import re
from collections import Counter
from contextlib import contextmanager

from tsbridge.db.backend.dialects import Sqlite


class Cost:
    """Both counts are kept by the text of the statement, so that a failure can name the one that grew."""

    def __init__(self):
        self.statements = Counter()  # each row of an `executemany` is one
        self.rows = Counter()  # in steps of SQLite's virtual machine: several for each row read, returned or not


class Meter:
    """Watches every connection that is opened from now on, since tsbridge reopens its own after a fork."""

    def __init__(self, monkeypatch):
        self._cost = Cost()
        self._sql = self._next_sql = None
        self._steps = 0
        connect, execute_sql = Sqlite._connect, Sqlite.execute_sql

        def watched_connect(database):
            connection = connect(database)
            connection.execute("PRAGMA synchronous = off")  # it changes no count, and saves much time
            connection.set_trace_callback(self._count_statement)
            connection.set_progress_handler(self._count_step, 1)
            return connection

        def noted_execute_sql(database, sql, params=None):
            self._next_sql = sql  # with placeholders, which the trace callback's text has lost
            return execute_sql(database, sql, params)

        monkeypatch.setattr(Sqlite, "_connect", watched_connect)
        monkeypatch.setattr(Sqlite, "execute_sql", noted_execute_sql)

    def _count_statement(self, text):
        self._book_steps()
        self._sql, self._next_sql = self._next_sql or " ".join(text[:40].split()[:3]), None
        self._cost.statements[self._sql] += 1

    def _count_step(self):
        self._steps += 1

    def _book_steps(self):
        self._cost.rows[self._sql] += self._steps
        self._steps = 0

    @contextmanager
    def adding_to(self, cost):
        self._book_steps()
        outer, self._cost = self._cost, cost
        try:
            yield
        finally:
            self._book_steps()
            self._cost = outer

    @contextmanager
    def ignoring_rows(self):
        inner = Cost()
        with self.adding_to(inner):
            yield
        self._cost.statements += inner.statements


def shortened(sql):
    """Without its quotes, aliases and long lists of columns."""
    plain = re.sub(r'"t\d+"\.| AS "t\d+"|"', "", sql)
    return re.sub(r"(\w+, ){6,}", "..., ", plain)[:300]
