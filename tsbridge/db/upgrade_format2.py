"""From format 2, that of tsbridge 0.2.0, to format 3."""

import json
import re

from peewee import Column

from tsbridge.db import schema
from tsbridge.db.models import Run
from tsbridge.db.statements import tuples


def _add_columns() -> None:
    schema.add_columns()


def _link_retries() -> None:
    for run, retry in tuples(Run.select(Run.id, Run.retried_as).where(Run.retried_as.is_null(False))):
        Run.update(retry_of=run).where(Run.id == retry).execute()


def _note_secrets() -> None:
    """Format 2 kept a copy of the outputs with a star for each byte of a secret."""
    if "masked_outputs" not in schema.columns_of(Run):
        return
    masked = Column(Run._meta.table, "masked_outputs")
    for run, outputs, copy in tuples(Run.select(Run.id, Run.outputs, masked).where(masked != Run.outputs)):
        secrets = [each for name, shown in json.loads(copy).items() for each in _hidden(outputs[name], shown)]
        Run.update(secrets=secrets).where(Run.id == run).execute()


def _hidden(value: str, shown: str) -> list[str]:
    parts = [value.encode()[stars.start() : stars.end()] for stars in re.finditer(rb"\*+", shown.encode())]
    return [part.decode() for part in parts if part.strip(b"*")]


def _drop_columns() -> None:
    schema.drop_columns(Run, "masked_outputs")


STEPS = (_add_columns, _link_retries, _note_secrets, _drop_columns)
