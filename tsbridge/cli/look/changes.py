"""The command `changes`."""

from typing import Annotated

from tsbridge.api.look.changes import Changes
from tsbridge.cli import screen
from tsbridge.cli.common import Json, Limit, named, say
from tsbridge.text import printable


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
