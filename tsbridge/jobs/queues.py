"""The definition of a queue: its slots, its rates and its engine."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tsbridge.errors import InvalidInput
from tsbridge.jobs import values
from tsbridge.jobs.keys import Shared, key
from tsbridge.jobs.sbatch import check_option
from tsbridge.text import UNITS, quoted

MOST_TS_SLOTS = 500
MOST_STARTS = 1_000_000  # in one rate
RATE = re.compile(r"([0-9]{1,9})/([0-9]{0,4})([smhd])")


class Rate(NamedTuple):
    starts: int
    seconds: float
    written: str


def _read_rate(written: object) -> Rate:
    match = RATE.fullmatch("".join(str(written).lower().split()))
    if match is None or not int(match[2] or 1):
        raise InvalidInput(f'{quoted(written)} is not a rate: write it like "10/s", "300/m", "1000/h" or "500/d"')
    values.require(1 <= int(match[1]) <= MOST_STARTS, f"a rate must allow from 1 to {MOST_STARTS:,} starts")
    return Rate(int(match[1]), int(match[2] or 1) * UNITS[match[3]], match[0])


def _check_rate(value: object) -> object:
    _read_rate(value)
    return value


def _load_rates(written: str | list[str]) -> tuple[Rate, ...]:
    return tuple(map(_read_rate, values.as_tuple(written)))


@dataclass(frozen=True)
class QueueDefinition(Shared):
    slots: int = key(1, values.integer(1, 10_000))
    rate: tuple[Rate, ...] = key((), values.one_or_list_of(_check_rate), _load_rates)
    engine: str = key("ts", values.choice("ts", "slurm"))
    sbatch: tuple[str, ...] = key((), values.list_of(check_option), tuple)


def parse_queue(value: object) -> QueueDefinition:
    queue = QueueDefinition.load(QueueDefinition.check(value))
    if queue.engine == "ts":
        values.require(queue.slots <= MOST_TS_SLOTS, f"ts cannot serve more than {MOST_TS_SLOTS} slots")
        values.require("sbatch" not in queue.written, '`sbatch` needs engine = "slurm"')
    return queue
