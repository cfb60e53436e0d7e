"""Tables, colour and JSON. Colour only on a terminal, and never from a user's text."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import typer
from rich.cells import cell_len, set_cell_size

from tsbridge.states import FAILURES, State
from tsbridge.text import printable, span

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

COLOURS: dict[str, str] = {State.SUCCEEDED: "green", State.RUNNING: "cyan"} | dict.fromkeys(FAILURES, "red")
UNLIMITED = 1 << 20
NARROWEST_COLUMN = 12
GAP = "  "
CUT_MARK = "..."


class Painted(str):
    """Text with its coloured form beside it, so that a table can measure the one and print the other."""

    coloured: str


def paint(*parts: tuple[str, str | None], bold: bool = False) -> Painted:
    text = Painted("".join(part for part, _ in parts))
    text.coloured = str(text)
    if in_colour():
        text.coloured = "".join(typer.style(part, fg=colour, bold=bold or None) for part, colour in parts)
    return text


def in_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def state(name: str, text: str = "") -> Painted:
    return paint((printable(text or str(name)), COLOURS.get(name)))


def size() -> os.terminal_size:
    """Output that is piped is never cut."""
    if sys.stdout.isatty():
        found = os.get_terminal_size()
        if found.columns and found.lines:
            return found
    return os.terminal_size((UNLIMITED, UNLIMITED))


def width(text: str) -> int:
    """In a terminal's columns: a Chinese character takes two, and a combining accent none."""
    return len(text) if text.isascii() else cell_len(text)


def cut(text: str, columns: int) -> str:
    if width(text) <= columns:
        return text
    return set_cell_size(text, max(0, columns - len(CUT_MARK))).rstrip() + CUT_MARK[:columns]


def table(header: Sequence[str], rows: Iterable[Sequence[object]], flexible: int = -1) -> list[str]:
    """To fit the terminal, the `flexible` column is cut first, and then the widest."""
    cells = [[_cell(value) for value in row] for row in rows]
    if not cells:
        return []
    widths = [max(map(width, column)) for column in zip(header, *cells, strict=True)]
    room = size().columns - len(GAP) * (len(widths) - 1)
    _narrow(widths, flexible, room)
    for column in sorted(range(len(widths)), key=widths.__getitem__, reverse=True):
        _narrow(widths, column, room)
    titles: list[str] = [paint((name, None), bold=True) for name in header]
    return [GAP.join(map(_padded, row, widths)).rstrip() for row in [titles, *cells]]


def _cell(value: object) -> str:
    if isinstance(value, Painted):
        return value
    return "" if value is None else printable(str(value))


def _narrow(widths: list[int], column: int, room: int) -> None:
    excess = sum(widths) - room
    if excess > 0 and widths[column] > NARROWEST_COLUMN:
        widths[column] = max(NARROWEST_COLUMN, widths[column] - excess)


def _padded(cell: str, columns: int) -> str:
    shown = cut(cell, columns)
    padding = " " * (columns - width(shown))
    return (shown.coloured if isinstance(shown, Painted) else shown) + padding


def when(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}" if moment else ""


def ago(moment: datetime, now: datetime) -> str:
    return span(round(now.timestamp() - moment.timestamp()))


def ahead(moment: datetime, now: datetime) -> str:
    days = (moment.date() - now.date()).days
    if days == 0:
        return f"today {moment:%H:%M}"
    if days == 1:
        return f"tomorrow {moment:%H:%M}"
    if days in range(7):
        return f"{moment:%a %H:%M}"
    return f"{moment:%Y-%m-%d %H:%M}"


def length(duration: float | None) -> str:
    return "" if duration is None else span(duration)


def fields_of(value: "DataclassInstance") -> dict[str, object]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _for_json(value: "datetime | Mapping[str, object] | DataclassInstance") -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    return dict(value) if isinstance(value, Mapping) else fields_of(value)


def as_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, default=_for_json, indent=indent)


def print_json(value: object) -> None:
    print(as_json(value, indent=2))
