"""The commands `ack` and `changes`."""

from typing import Annotated

from tsbridge.api.acks import Acks
from tsbridge.api.changes import Changes
from tsbridge.cli import screen
from tsbridge.cli.common import Json, Limit, Reason, named, option, say
from tsbridge.text import counted, printable, some_ids


def ack(
    run: Annotated[str | None, named("[RUN | JOB]", "A run's id, or a job's name for all its failures.")] = None,
    batch: Annotated[str | None, option("All the failures of this batch.", "NAME", "--batch")] = None,
    reason: Reason = None,
) -> None:
    """Acknowledge a failure. It leaves `status` and the reminders, and stays in the history. The next one alerts.

    Example: tsbridge ack backup --reason 'the disk is on order'
    """
    if ids := Acks().ack(run, batch=batch, reason=reason):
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
