"""Splits a large change into short transactions, so that no other process waits long for the database."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

LONGEST_STRETCH = 0.3
GAP = 0.11  # a writer that finds SQLite locked tries again every 100 ms


def in_parts(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Open the home anew for each part, so that other threads get their turn too."""
    stretch_began = time.monotonic()
    for start in range(0, len(items), size):
        if time.monotonic() - stretch_began > LONGEST_STRETCH:
            time.sleep(GAP)
            stretch_began = time.monotonic()
        yield items[start : start + size]
