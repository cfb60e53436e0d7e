"""The spoolers, by the name that a queue's `engine` gives."""

from tsbridge.home import Home
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.spoolers.protocol import Spooler
from tsbridge.spoolers.slurm import Slurm
from tsbridge.spoolers.ts import Ts

ENGINES: dict[str, type[Spooler]] = {"ts": Ts, "slurm": Slurm}


def make(home: Home, queue: str, definition: QueueDefinition) -> Spooler:
    return ENGINES[definition.engine](home, queue, definition)
