"""The interface between the scheduler and ts or Slurm. A method raises Unavailable if it gets no answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from tsbridge.home import Home
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.runner.tickets import Claim, Terms

BEHIND_PLAIN_TS = "needs a slot, which a command queued with plain ts has"

Workers = Mapping[str, Terms | None]  # by their names, each with the terms of its ticket if that can be read


@dataclass(frozen=True)
class SpoolerEntry:
    """A worker that the spooler has, waiting or running."""

    reason: str | None = None  # the spooler's own words for why it waits
    is_stuck: bool = False  # that reason will not clear by itself


class Spooler(ABC):
    lookahead: ClassVar[int]  # how many workers it is given beyond the slots
    poll_interval: ClassVar[float]  # the seconds between two questions to it, and after a refusal
    needs_polling: ClassVar[bool]  # nobody wakes the scheduler when one of its commands starts or ends
    lock_proves_life: ClassVar[bool]  # a ticket that is not locked has no worker, so the spooler need not be asked
    keeps_places: ClassVar[bool]  # a place in its line is dear, and is given up only for a higher priority
    variables: ClassVar[Mapping[str, str]] = {}  # for each command
    why_dropped: ClassVar[str | None] = None  # for an alert, if it is a fault when a waiting worker vanishes

    def __init__(self, home: Home, queue: str, definition: QueueDefinition) -> None:
        self.home = home
        self.queue = queue
        self.definition = definition
        self.slots = definition.slots

    @abstractmethod
    def find(self) -> object:
        """Make sure that it is installed, without asking its server."""

    @abstractmethod
    def check(self) -> str:
        """Prove that it answers, and say what it is."""

    @abstractmethod
    def may_share(self, definition: Definition) -> bool:
        """Whether such a run may share a worker with others. This must not call a program."""

    @abstractmethod
    def terms(self, ts_id: int | None, is_shared: bool) -> Terms:
        """For a ticket of the worker with this id."""

    @abstractmethod
    def enqueue(self, labels: Mapping[str, str]) -> Iterator[int]:
        """Have the workers with these names run, in order, and yield the spooler's ids."""

    @abstractmethod
    def poll(self, workers: Workers) -> Mapping[str, SpoolerEntry]:
        """Those of the workers that it still has, by their names."""

    @abstractmethod
    def remove(self, workers: Workers) -> None:
        """Drop these workers if they have not started. One that stays finds nothing to do."""

    @abstractmethod
    def stop(self, claim: Claim) -> None:
        """Send TERM to a running worker."""

    def queued_by_hand(self) -> Mapping[int, bool]:
        """The commands that others have given it: for the process that stands for each, whether it has a slot."""
        return {}

    def wake(self, claim: Claim) -> None:
        """Have a worker that waits for its next ticket look for it now."""
        return

    def limit_slots(self) -> None:
        """Keep any further command from starting beyond the slots. This must not call a program."""
        return

    def sync_slots(self) -> None:
        """Bring a change of slots into force."""
        return

    def check_idle_slot(self) -> None:
        """A worker waits beside a free slot. Mend that, if it can be a fault."""
        return
