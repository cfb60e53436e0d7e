"""The command `next`."""

from typing import Annotated

from typer import Option

from tsbridge.api.look.next import MOST_TIMES, Schedules
from tsbridge.cli.common import Json, named, option, say
from tsbridge.errors import InvalidInput
from tsbridge.text import span


def next_(
    what: Annotated[str | None, named("[EXPR_OR_NAME]", "A cron expression, or a job. Default: all jobs.")] = None,
    tz: Annotated[str | None, option("The schedule's time zone. Default: the host's.", "ZONE")] = None,
    after: Annotated[str | None, option("Begin after this time. Default: now.", "TIME")] = None,
    count: Annotated[
        int | None, Option(metavar="N", min=0, max=MOST_TIMES, help="How many to print. Default: 5.")
    ] = None,
    until: Annotated[str | None, option("Without a name: how far ahead to look. Default: 24h.", "TIME")] = None,
    json: Json = False,
) -> None:
    """Print the next due times. Without a name, forecast all jobs and their waits.

    Example: tsbridge next '30 2 * * *' --tz Europe/Amsterdam
    """
    if what is None:
        if tz or after or count is not None:
            raise InvalidInput("--tz, --after and --count need a job's name or a cron expression")
        # The forecast loads the reports, which one schedule does not need.
        from tsbridge.cli.look.status import print_forecast

        print_forecast(until or "24h", json)
        return
    if until is not None:
        raise InvalidInput("--until is for all jobs; for one schedule, use --count")
    upcoming = Schedules().next_times(what, count=5 if count is None else count, after=after, tz=tz)
    if json:
        from tsbridge.cli.screen import print_json

        print_json(upcoming)
        return
    say(upcoming.schedule + (f"; it starts {span(upcoming.jitter)} after each time" if upcoming.jitter else ""))
    for words in upcoming.rests_on:
        say(f"The first will rest on {words}.")
    for warning in upcoming.warnings:
        say(f"warning: {warning}")
    for time in upcoming.times:
        print(time.isoformat())
