"""The type of an error or warning that `check` reports about a chain."""

from typing import NamedTuple


class ChainFinding(NamedTuple):
    kind: str
    message: str
    rule: tuple[str, str] | None = None  # a (when, do) to add after the other rules

    @property
    def is_stall(self) -> bool:
        """The chain can stall, or may. Every other finding is a warning."""
        return self.kind in ("can_stall", "not_proved")
