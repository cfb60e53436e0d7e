"""What the engine asks of ts or Slurm. A method raises Unavailable when it gets no answer."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from tsbridge.home import Home

ENGINES = {"ts": "tsbridge.spoolers.ts:Ts", "slurm": "tsbridge.spoolers.slurm:Slurm"}


class Spooler(ABC):
    local: bool  # workers run on this machine: they can be signalled, and they report through the hook
    lookahead: int  # how many runs it holds beyond the slots
    patience: float  # the seconds between two questions to it, and after a refusal
    inherit: tuple[str, ...] = ()  # prefixes of the variables that it sets for the command

    def __init__(self, home: Home, queue: str, slots: int, options: Sequence[str]) -> None:
        self.home, self.queue, self.slots, self.options = home, queue, slots, options

    @abstractmethod
    def find(self) -> object:
        """Make sure that it is installed, without asking its server."""

    @abstractmethod
    def check(self) -> str:
        """Prove that it answers, and say what it is."""

    @abstractmethod
    def enqueue(self, labels: Mapping[str, str]) -> Iterator[int]:
        """Have a worker run for each token, in order, and yield the spooler's ids."""

    @abstractmethod
    def held(self) -> set[str]:
        """The tokens for which it still has a worker waiting or running."""

    @abstractmethod
    def withdraw(self, tokens: Sequence[str]) -> None:
        """Drop the entries of tickets that were taken back. If one stays, its worker only finds nothing to do."""

    @abstractmethod
    def stop(self, token: str) -> None:
        """Send TERM to a running worker."""

    def fit(self) -> None:
        """Bring a change of slots into force."""
        return


def make(engine: str, home: Home, queue: str, slots: int, options: Sequence[str]) -> Spooler:
    module, name = ENGINES[engine].split(":")
    kind: type[Spooler] = getattr(importlib.import_module(module), name)
    return kind(home, queue, slots, options)
