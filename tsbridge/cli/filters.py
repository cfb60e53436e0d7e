"""The options with which `history`, `cancel`, `retry`, `ack` and `wait` choose runs."""

from collections.abc import Sequence
from typing import Annotated

from tsbridge.api.filters import Filters
from tsbridge.cli.common import named, option, switch
from tsbridge.cli.options import expanded, parameter

Runs = Annotated[list[str] | None, named("[RUN]...", "Runs' ids, or a job's name for its running or latest run.")]
Failed = Annotated[list[str] | None, named("[RUN]...", "Runs' ids, or a job's name for all its open failures.")]
DryRun = Annotated[bool, switch("--dry-run", "Only print the ids of the runs that would be affected.")]

_OPTIONS = [
    parameter("job", Annotated[str | None, option("Only this job's runs.", "NAME", "--job")]),
    parameter("batch", Annotated[str | None, option("Only this batch's runs.", "NAME", "--batch")]),
    parameter("queue", Annotated[str | None, option("Only this queue's runs.", "QUEUE", "--queue")]),
    parameter(
        "since",
        Annotated[str | None, option("Leave out runs that ended before this time; 24h means that long ago.", "TIME")],
    ),
    parameter(
        "state", Annotated[list[str] | None, option("Only runs in this state. May be repeated.", "STATE", "--state")]
    ),
]
with_filters = expanded("chosen", _OPTIONS, dict)


def only_one(runs: Sequence[str] | None, filters: Filters) -> str | None:
    """The run, if the command line names just one and has no filter."""
    if runs and len(runs) == 1 and not filters:
        return runs[0]
    return None


def print_ids(ids: Sequence[int]) -> None:
    print("".join(f"{number}\n" for number in ids), end="", flush=True)
