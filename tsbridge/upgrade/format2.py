"""The rows of format 2 become those of format 3."""

import json
import re
from collections.abc import Mapping

from peewee import Database

from tsbridge.upgrade.tables import QUEUE, RUN, as_json, drop, has_column

run = RUN.c


def is_format_1(token: str) -> bool:
    """Its tokens read `QUEUE.RUN.RANDOM`, and those of format 2 have four parts."""
    return token.count(".") == 2


def renamed(token: str) -> str:
    return f"{token}.0"


def convert_rows(db: Database) -> None:
    RUN.update(waits="slot").where(run.waits << ("turn", "hold")).execute(db)  # the next cycle finds out what blocks it
    QUEUE.update(spooler_reasons=None, stuck=None).execute(db)
    _rename_tickets(db)
    _link_retries(db)
    if has_column(db, RUN, "masked_outputs"):  # not if it comes straight from format 1
        _note_secrets(db)


def _rename_tickets(db: Database) -> None:
    handed = RUN.select(run.id, run.token).where(run.state << ("queued", "running"), run.token.is_null(False))
    for run_id, token in list(handed.tuples().execute(db)):
        if is_format_1(token):
            RUN.update(token=renamed(token)).where(run.id == run_id).execute(db)


def _link_retries(db: Database) -> None:
    retried = RUN.select(run.id, run.retried_as).where(run.retried_as.is_null(False))
    for run_id, retry in list(retried.tuples().execute(db)):
        RUN.update(retry_of=run_id).where(run.id == retry).execute(db)


def _note_secrets(db: Database) -> None:
    with_secrets = RUN.select(run.id, run.outputs, run.masked_outputs).where(run.masked_outputs != run.outputs)
    for run_id, outputs, masked in list(with_secrets.tuples().execute(db)):
        secrets = behind_stars(json.loads(outputs), json.loads(masked))
        RUN.update(secrets=as_json(secrets)).where(run.id == run_id).execute(db)


def behind_stars(outputs: Mapping[str, str], masked: Mapping[str, str]) -> list[str]:
    """The secrets in a step's outputs. Release 0.2.0 kept a masked copy of the outputs in place of this list."""
    parts = [
        outputs[name].encode()[stars.start() : stars.end()]
        for name, shown in masked.items()
        for stars in re.finditer(rb"\*+", shown.encode())
    ]
    return [part.decode() for part in parts if part.strip(b"*")]


def drop_columns(db: Database) -> None:
    drop(db, RUN, "masked_outputs")
