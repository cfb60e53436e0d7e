"""The command `backfill`."""

from typing import Annotated

from tsbridge.api.run.backfill import BackfilledTime, Backfills
from tsbridge.cli.common import Name, option, say, switch
from tsbridge.errors import InvalidInput
from tsbridge.states import State
from tsbridge.text import counted


def backfill(
    name: Name,
    first: Annotated[str, option("The first day, in the job's zone.", "DATE", "--from")],
    last: Annotated[str, option("The last day, which is included.", "DATE", "--to")],
    again: Annotated[bool, switch("--again", "Also run due times that succeeded or have a run under way.")] = False,
    dry_run: Annotated[bool, switch("--dry-run", "Print the due times, and change nothing.")] = False,
    wait: Annotated[bool, switch("--wait", "Wait for the runs, and exit with 1 if any fails.")] = False,
    give_up: Annotated[bool, switch("--give-up", "Run nothing; acknowledge these days' failed back-fills.")] = False,
) -> None:
    """Run a job for past due times.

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
