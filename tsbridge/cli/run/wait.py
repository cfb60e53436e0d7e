"""The command `wait`."""

from typing import Annotated

from tsbridge.api.filters import Filters
from tsbridge.cli import filters, waiting
from tsbridge.cli.common import option


@filters.with_filters
def wait(
    runs: filters.Runs = None,
    *,
    chosen: Filters,
    timeout: Annotated[str | None, option("Give up after this long. The runs go on.", "DURATION")] = None,
) -> None:
    """Wait for runs to end. The default is all that are due.

    Exits with 0 if all succeeded, 1 if not, and 124 after --timeout.

    If a job or queue is idle, its latest run decides.

    Example: tsbridge wait --batch photos --timeout 1h
    """
    waiting.wait_for_chosen(runs or None, timeout, chosen)
