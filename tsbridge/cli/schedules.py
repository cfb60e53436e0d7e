"""The commands for due times, back-fills and the move from cron."""

from typing import Annotated

from typer import Argument, Option

from tsbridge.api.backfill import BackfilledTime, Backfills
from tsbridge.api.schedules import MOST_TIMES, Schedules
from tsbridge.cli.common import Json, Name, named, option, say, switch
from tsbridge.errors import InvalidInput
from tsbridge.states import State
from tsbridge.text import counted, span

bridge = Schedules()


def next_(
    what: Annotated[str | None, named("[EXPR_OR_NAME]", "A cron expression, or a job. Default: all jobs.")] = None,
    tz: Annotated[str | None, option("The schedule's time zone. Default: the host's.", "ZONE")] = None,
    after: Annotated[str | None, option("Begin after this time. Default: now.", "TIME")] = None,
    count: Annotated[
        int | None, Option(metavar="N", min=0, max=MOST_TIMES, help="How many to print. Default: 5.")
    ] = None,
    until: Annotated[str | None, option("For all jobs: how far to look. Default: 24h.", "TIME")] = None,
    json: Json = False,
) -> None:
    """Print the next due times: of one schedule, or of all jobs with whom each will wait for.

    Example: tsbridge next '30 2 * * *' --tz Europe/Amsterdam
    """
    if what is None:
        if tz or after or count is not None:
            raise InvalidInput("--tz, --after and --count need a job's name or a cron expression")
        # The forecast loads the reports, which one schedule does not need.
        from tsbridge.cli.reports import print_forecast

        print_forecast(until or "24h", json)
        return
    if until is not None:
        raise InvalidInput("--until is for all jobs; for one schedule, use --count")
    upcoming = bridge.next_times(what, count=5 if count is None else count, after=after, tz=tz)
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


def backfill(
    name: Name,
    first: Annotated[str, option("The first day, in the job's zone.", "DATE", "--from")],
    last: Annotated[str, option("The last day, which is included.", "DATE", "--to")],
    again: Annotated[bool, switch("--again", "Also those that succeeded or are unfinished.")] = False,
    dry_run: Annotated[bool, switch("--dry-run", "Print the due times, and change nothing.")] = False,
    wait: Annotated[bool, switch("--wait", "Wait for the runs, and exit with 1 if any fails.")] = False,
    give_up: Annotated[bool, switch("--give-up", "Run nothing, and stop reporting these days' holes.")] = False,
) -> None:
    """Run a job for its due times in the past.

    Example: tsbridge backfill etl --from 2027-03-01 --to 2027-03-07
    """
    if give_up:
        if again or wait:
            raise InvalidInput("--give-up runs nothing, so it cannot go with --again or --wait")
        holes = Backfills().give_up_backfill(name, first, last, dry_run=dry_run)
        for due in holes:
            print(due.isoformat())
        say(f"{'Would give' if dry_run else 'Gave'} up {counted(len(holes), 'due time')}.")
        return
    from tsbridge.cli import waiting

    times: list[BackfilledTime] = []

    def make() -> list[int]:
        """The ids include those of an earlier back-fill, whose wait may have been interrupted."""
        times.extend(Backfills().backfill(name, first, last, again=again, dry_run=dry_run))
        return [time.run for time in times if time.run and time.passed_over != State.SUCCEEDED]

    will_wait = wait and not dry_run
    with waiting.making(make, will_wait) as runs:
        wanted = [time for time in times if not time.passed_over]
        for time in wanted:
            print(time.due_at.isoformat() if dry_run else f"{time.run} {time.due_at.isoformat()}")
        say(f"{'Would make' if dry_run else 'Made'} {counted(len(wanted), 'run')}{_passed_over(times)}.")
        if will_wait:
            waiting.wait_for(runs)


def _passed_over(times: list[BackfilledTime]) -> str:
    if not times:
        return ": the job has no due time in those days"
    states = [time.passed_over for time in times if time.passed_over]
    succeeded = states.count(State.SUCCEEDED)
    counts = {"succeeded": succeeded, "had not ended": len(states) - succeeded}
    parts = [f"{number:,} that {words}" for words, number in counts.items() if number]
    return f", and passed over {' and '.join(parts)}" if parts else ""


def import_crontab(
    file: Annotated[str | None, Argument(metavar="[FILE]", help="A crontab file. Default: your crontab.")] = None,
    system: Annotated[bool, switch("--system", "The file has a user column, like /etc/crontab.")] = False,
    apply: Annotated[bool, switch("--apply", "Load the jobs, and comment their lines out.")] = False,
    undo: Annotated[bool, switch("--undo", "Give the moved lines back to cron, and remove their jobs.")] = False,
) -> None:
    """Print a crontab as a jobs file, or move it over.

    Example: tsbridge import-crontab
    """
    if apply and undo:
        raise InvalidInput("give --apply or --undo, not both")
    if apply or undo:
        moved = bridge.undo_import(file, system=system) if undo else bridge.import_crontab(file, system=system)
        for line in moved.lines:
            print(f"{'-' if undo else '+'} job {line.job} (line {line.line})")
        nothing = "No line to give back." if undo else "Nothing to move."
        say(f"The crontab as it was: {moved.backup}" if moved.backup else nothing)
        notes = moved.notes
    else:
        converted = bridge.convert_crontab(file, system=system)
        print(converted.text, end="")
        if not converted.jobs:
            say("Nothing to move.")
        notes = converted.notes
    for note in notes:
        say(note)
