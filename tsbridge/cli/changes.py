"""The commands `ack` and `changes`."""

from typing import Annotated

from tsbridge.api.acks import Acks
from tsbridge.api.changes import Changes
from tsbridge.api.filters import Filters
from tsbridge.cli import filters, screen
from tsbridge.cli.common import Json, Limit, Reason, named, say
from tsbridge.text import counted, printable, some_ids


@filters.with_filters
def ack(runs: filters.Failed = None, *, chosen: Filters, reason: Reason = None) -> None:
    """Acknowledge open failures. They leave `status` and the reminders, and stay in the history. The next one alerts.

    Example: tsbridge ack backup --reason 'the disk is on order'
    """
    if ids := Acks().ack(runs or None, reason=reason, **chosen):
        say(f"Acknowledged {counted(len(ids), 'failed run')} ({some_ids(ids)}).")
    else:
        say("There is no failure to acknowledge.")


def changes(
    job: Annotated[str | None, named("[JOB]", "Only this job's.")] = None, limit: Limit = 20, json: Json = False
) -> None:
    """List who changed, ran or cancelled what. The newest come first.

    Example: tsbridge changes backup
    """
    found = Changes().changes(job, limit=limit)
    if json:
        screen.print_json(found)
        return
    for each in found:
        print(printable(f"{each.at:%Y-%m-%d %H:%M:%S}  {each.who}  {each.action} {each.what}"))
        for line in each.details:
            print(f"    {printable(line)}")
        if each.reason:
            print(f"    Reason: {printable(each.reason)}")
    if not found:
        say("No changes.")
