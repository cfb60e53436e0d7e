"""The command `ack`."""

from tsbridge.api.filters import Filters
from tsbridge.api.steer.ack import Acks
from tsbridge.cli import filters
from tsbridge.cli.common import Reason, say
from tsbridge.text import counted, some_ids


@filters.with_filters
def ack(runs: filters.Failed = None, *, chosen: Filters, reason: Reason = None) -> None:
    """Acknowledge failures. `status` and reminders stop reporting them; a new failure alerts again.

    Example: tsbridge ack backup --reason 'the disk is on order'
    """
    if ids := Acks().ack(runs or None, reason=reason, **chosen):
        say(f"Acknowledged {counted(len(ids), 'failed run')} ({some_ids(ids)}).")
    else:
        say("There is no failure to acknowledge.")
