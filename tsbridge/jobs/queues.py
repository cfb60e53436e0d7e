"""What a queue is."""

from dataclasses import dataclass

from tsbridge.jobs import values
from tsbridge.jobs.keys import Written, key
from tsbridge.jobs.sbatch import check_option

MOST_TS_SLOTS = 500


@dataclass(frozen=True)
class QueueDefinition(Written):
    slots: int = key(1, values.integer(1, 10_000))
    engine: str = key("ts", values.choice("ts", "slurm"))
    sbatch: tuple[str, ...] = key((), values.list_of(check_option), tuple)


def parse_queue(value: object) -> QueueDefinition:
    queue = QueueDefinition.load(QueueDefinition.check(value))
    if queue.engine == "ts":
        values.require(queue.slots <= MOST_TS_SLOTS, f"ts cannot serve more than {MOST_TS_SLOTS} slots")
        values.require("sbatch" not in queue.written, '`sbatch` needs engine = "slurm"')
    return queue
