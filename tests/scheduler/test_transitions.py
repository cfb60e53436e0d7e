"""Only `transitions.py` changes where a stored run stands."""

import os
import re
import traceback

import tsbridge
from tests.campaign.test_combinations import SEED, play, rich_files
from tsbridge.db.backend.dialects import Sqlite

SOURCE = os.path.dirname(tsbridge.__file__)
GUARDED = "state waits wait_thing wait_group stop attempt token ts_id not_before expires_at late_at started_at ended_at"
GUARDED += " exit_code"


def test_no_other_module_updates_those_columns(monkeypatch):
    execute_sql = Sqlite.execute_sql
    writers = set()

    def watched(database, sql, params=None):
        assignments = re.match(r'UPDATE "tsbridge_run" SET (.*?) WHERE', sql)
        if assignments and set(re.findall(r'"(\w+)" = ', assignments[1])) & set(GUARDED.split()):
            files = [frame.filename for frame in traceback.extract_stack() if frame.filename.startswith(SOURCE)]
            writers.add(next(file for file in reversed(files) if "/db/" not in file).rpartition("/")[2])
        return execute_sql(database, sql, params)

    monkeypatch.setattr(Sqlite, "execute_sql", watched)
    play(rich_files, 3, SEED)
    assert writers == {"transitions.py"}
