"""The command `import-crontab`."""

from typing import Annotated

from typer import Argument

from tsbridge.api.define.crontab import Crontabs
from tsbridge.cli.common import say, switch
from tsbridge.errors import InvalidInput

bridge = Crontabs()


def import_crontab(
    file: Annotated[str | None, Argument(metavar="[FILE]", help="A crontab file. Default: your crontab.")] = None,
    system: Annotated[bool, switch("--system", "The file has a user column, like /etc/crontab.")] = False,
    apply: Annotated[bool, switch("--apply", "Load the jobs, and comment their lines out.")] = False,
    undo: Annotated[bool, switch("--undo", "Restore the imported lines, and remove their jobs.")] = False,
) -> None:
    """Convert a crontab to jobs. Only --apply and --undo change anything.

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
