"""Tables, colour and JSON. Colour only on a terminal, and never from a user's text."""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import typer
from rich.cells import cell_len, set_cell_size

from tsbridge.states import FAILURES, State
from tsbridge.text import printable, span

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


def ago(moment: datetime, now: datetime | None = None) -> str:
    """Pass the time of the report that `moment` is from, if it has one."""
    reference = now.timestamp() if now else time.time()
    return span(round(reference - moment.timestamp()))


def ahead(moment: datetime | float, now: datetime | None = None) -> str:
    if not isinstance(moment, datetime):
        moment = datetime.fromtimestamp(moment)
    days = (moment.date() - (now or datetime.fromtimestamp(time.time())).date()).days
    if days == 0:
        return f"today {moment:%H:%M}"
    if days == 1:
        return f"tomorrow {moment:%H:%M}"
    if days in range(7):
        return f"{moment:%a %H:%M}"
    return f"{moment:%Y-%m-%d %H:%M}"


def length(duration: float | None) -> str:
    return "" if duration is None else span(duration)


def plain(value: object) -> object:
    """The value as JSON holds it. Dataclasses and named tuples become objects."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not hasattr(value, "_asdict"):
        return [plain(item) for item in value]
    return plain(fields_of(value))


def fields_of(value: object) -> dict[str, object]:
    """The fields of a dataclass or a named tuple, for a caller that adds to them."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    raise TypeError(f"a {type(value).__name__} has no form in JSON")


def as_json(value: object) -> str:
    return json.dumps(plain(value))


def indented_json(value: object) -> str:
    return json.dumps(plain(value), indent=2)


def print_json(value: object) -> None:
    print(indented_json(value))
