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
    """Wait for runs to end. By default, for all that are due. Exit with 0 if all succeeded.

    If a job or a queue has nothing unfinished, its latest run decides. It is an error if no run matches.

    Example: tsbridge wait --batch photos --timeout 1h
    """
    waiting.wait_for_chosen(runs or None, timeout, chosen)
