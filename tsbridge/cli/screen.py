"""Tables, colour and JSON. Colour only on a terminal, and never from a user's text."""

import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import date, datetime

import typer

from tsbridge.jobs import policies
from tsbridge.text import clip, printable, span

COLOURS = {"succeeded": "green", "running": "cyan"} | dict.fromkeys(policies.FAILURES, "red")


class Painted(str):
    """Text with its coloured form beside it, so that a table can measure the one and print the other."""

    coloured: str


def paint(*parts: tuple[str, str | None], bold: bool = False) -> Painted:
    text = Painted("".join(part for part, _ in parts))
    text.coloured = (
        "".join(typer.style(part, fg=colour, bold=bold or None) for part, colour in parts) if in_colour() else text
    )
    return text


def in_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def state(name: str, text: str = "") -> Painted:
    return paint((printable(text or name), COLOURS.get(name)))


def size() -> os.terminal_size:
    """Output that is piped is never cut."""
    found = os.get_terminal_size() if sys.stdout.isatty() else None
    return found if found and found.columns else os.terminal_size((1 << 20, 1 << 20))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], flexible: int = -1) -> list[str]:
    """The `flexible` column is cut to fit the terminal."""
    cells = [[c if isinstance(c, Painted) else printable("" if c is None else str(c)) for c in row] for row in rows]
    if not cells:
        return []
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    widths[flexible] = max(
        min(widths[flexible], 12), widths[flexible] - max(0, sum(widths) + 2 * len(widths) - 2 - size().columns)
    )
    lines = []
    titles: list[str] = [paint((name, None), bold=True) for name in header]
    for row in [titles, *cells]:
        shown = [
            getattr(cell, "coloured", cell) + " " * (w - len(cell)) if len(cell) <= w else clip(cell, w)
            for cell, w in zip(row, widths, strict=True)
        ]
        lines.append("  ".join(shown).rstrip())
    return lines


def when(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}" if moment else ""


def ago(moment: datetime) -> str:
    return span(round(time.time() - moment.timestamp()))


def ahead(moment: datetime | float) -> str:
    moment = moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment)
    days = (moment.date() - date.today()).days
    day = {0: "today", 1: "tomorrow"}.get(days) or f"{moment:{'%a' if 0 < days < 7 else '%Y-%m-%d'}}"
    return f"{day} {moment:%H:%M}"


def length(duration: float | None) -> str:
    return "" if duration is None else span(duration)


def _plain(value: object) -> object:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.isoformat() if isinstance(value, datetime) else value


def as_json(value: object) -> str:
    return json.dumps(_plain(value))


def print_json(value: object) -> None:
    print(json.dumps(_plain(value), indent=2))
