"""Commands that define jobs."""

from typing import Annotated

from typer import Argument, Context, Exit

from tsbridge.api.define.jobs import Defined, Definitions
from tsbridge.applying.review import Action, ChangeInfo, Review
from tsbridge.cli import screen
from tsbridge.cli.common import Json, Name, Reason, after_dashes, command_of, named, option, say, switch
from tsbridge.cli.options import with_keys
from tsbridge.errors import InvalidInput
from tsbridge.jobs.jobs_file import Refused
from tsbridge.jobs.keys import On
from tsbridge.text import counted, local, printable

File = Annotated[str, Argument(metavar="FILE", help="A jobs file, or - for standard input.", show_default=False)]
SIGNS = {Action.ADDED: "+", Action.CHANGED: "~", Action.REMOVED: "-", Action.RENAMED: "~"}
MISPLACED_WORDS = "put -- before the command, and nothing but the name and options before that"

bridge = Definitions()


@with_keys(On.JOB)
def add(
    context: Context,
    name: Name,
    words: Annotated[
        list[str], Argument(metavar="-- COMMAND", help="One string for the shell, or a program and its arguments.")
    ],
    replace: Annotated[
        bool, switch("--replace", "Replace an existing job even if that drops some of its settings.")
    ] = False,
    reason: Reason = None,
    *,
    keys: dict[str, object],
) -> None:
    """Define a job.

    An existing job is replaced, unless it has a setting that you leave out.

    Example: tsbridge add backup --cron '30 2 * * *' --timeout 2h -- tar czf /tmp/etc.tgz /etc
    """
    if words != (after_dashes(context) or words[:1]):
        raise InvalidInput(MISPLACED_WORDS)
    defined = bridge.add(name, command_of(words), replace=replace, reason=reason, **keys)
    is_new = [change.action for change in defined.changes if change.section == "jobs"] == [Action.ADDED]
    _tell(f"Defined {name}" if is_new else f"Replaced {name}", defined)


@with_keys(On.JOB)
def set_(
    context: Context,
    name: Name,
    words: Annotated[list[str] | None, Argument(metavar="[-- COMMAND]", help="A new command.")] = None,
    unset: Annotated[
        list[str] | None, option("Remove a key, or one variable as env.NAME. May be repeated.", "KEY")
    ] = None,
    reason: Reason = None,
    *,
    keys: dict[str, object],
) -> None:
    """Change some keys of a job, and leave the rest.

    Example: tsbridge set backup --cron '0 3 * * *' --unset timeout
    """
    if (words or []) != (after_dashes(context) or []):
        raise InvalidInput(MISPLACED_WORDS)
    defined = bridge.set(name, command_of(words) if words else None, unset=unset or (), reason=reason, **keys)
    _tell(f"Changed {name}" if defined.changes else f"Nothing to change in {name}", defined)


def _tell(verdict: str, defined: Defined) -> None:
    changed = [_changed_keys(change) for change in defined.changes if change.keys]
    say(f"{verdict} ({changed[0]})." if changed else f"{verdict}.")
    if defined.schedule:
        say(f"{defined.schedule}.")
    if defined.next_due:
        say(f"It is next due {screen.ahead(defined.next_due, local(bridge.home.now()))}.")
    _warn(defined)


def _warn(review: Review) -> None:
    for warning in review.warnings:
        say(f"warning: {warning}")


def rename(
    old: Annotated[str, named("OLD", "A job's name.")],
    new: Annotated[str, Argument(metavar="NEW", help="Its new name.", show_default=False)],
    reason: Reason = None,
) -> None:
    """Rename a job.

    It keeps its history, pause and next due time. Jobs that refer to it are updated.

    Example: tsbridge rename backup nightly-backup
    """
    chains = bridge.rename(old, new, reason=reason)
    say(f"Renamed {old} to {new}, also in {', '.join(chains)}." if chains else f"Renamed {old} to {new}.")


def remove(name: Name, reason: Reason = None) -> None:
    """Remove a job. Its history stays, and its runs that have not started are cancelled.

    Example: tsbridge remove backup
    """
    bridge.remove(name, reason=reason)
    say(f"Removed {name}.")


def queue(
    name: Annotated[str, Argument(metavar="QUEUE", help="The queue's name.")],
    slots: Annotated[int | None, option("How many commands it runs at once.", "N")] = None,
    rate: Annotated[
        list[str] | None, option("Limit how often runs start: 10/s, 300/m, 1000/h, 500/d, or none.", "RATE")
    ] = None,
    reason: Reason = None,
) -> None:
    """Define a queue, or change its slots or its rate at once.

    Example: tsbridge queue mail --slots 4 --rate 10/s --rate 1000/h
    """
    keys: dict[str, object] = {}
    said = []
    if slots is not None:
        keys["slots"] = slots
        said.append(counted(slots, "slot"))
    if rate == ["none"]:
        keys["rate"] = None
        said.append("no rate")
    elif rate:
        keys["rate"] = rate
        said.append(f"a rate of {' and '.join(rate)}")
    if not keys:
        raise InvalidInput("give --slots, --rate or both")
    bridge.set_queue(name, reason=reason, **keys)
    say(f"The queue {name} has {', and '.join(said)}.")


def apply(
    file: File,
    prune: Annotated[bool, switch("--prune", "Remove this host's definitions that the file lacks.")] = False,
    dry_run: Annotated[bool, switch("--dry-run", "Show the old and new values, and change nothing.")] = False,
    reason: Reason = None,
    json: Json = False,
) -> None:
    """Load a jobs file, all or nothing, and show what changes.

    Example: tsbridge apply jobs.toml --prune
    """
    try:
        review = bridge.apply(file, prune=prune, dry_run=dry_run, reason=reason)
    except Refused as refused:
        if json:
            screen.print_json({"ok": False, "changed": False, "problems": refused.problems})
        raise
    if json:
        screen.print_json(
            {"ok": True, "changed": review.changed, "changes": review.changes, "warnings": review.warnings}
        )
        return
    for change in review.changes:
        print(_line(change))
        if dry_run:
            _print_values(change)
    _warn(review)
    if not review.changes:
        say("Nothing to change.")
    elif dry_run:
        say("Nothing was changed.")


def _line(change: ChangeInfo) -> str:
    words = [SIGNS[change.action], f"{change.section.noun} {change.name}" if change.name else change.section]
    if change.keys:
        words.append(f"({_changed_keys(change)})")
    if change.old_name:
        words.append(f"(renamed from {change.old_name})")
    if change.host:
        words.append(f"on {change.host}")
    return " ".join(words)


def _changed_keys(change: ChangeInfo) -> str:
    return ", ".join(dict.fromkeys(key.path[0] for key in change.keys))


def _print_values(change: ChangeInfo) -> None:
    for key in change.keys:
        print("    " + printable(str(key), keep="\n").replace("\n", "\n    "))


def check(
    file: File,
    prune: Annotated[bool, switch("--prune", "Check it as `apply --prune` would.")] = False,
    json: Json = False,
) -> None:
    """Validate a jobs file without loading it. This also proves that no chain can stall.

    Example: tsbridge check jobs.toml
    """
    review = bridge.check(file, prune=prune)
    if json:
        screen.print_json({"ok": review.ok, "problems": review.problems})
        raise Exit(0 if review.ok else 2)
    _warn(review)
    if not review.ok:
        raise InvalidInput("\n".join(str(problem) for problem in review.problems if problem.fatal))
    if review.warnings:
        say(f"{file} can be applied, with {counted(len(review.warnings), 'warning')}.")
    else:
        say(f"{file} is valid.")


def export(
    name: Annotated[str | None, named("[NAME]", "Only this job.")] = None,
    crontab: Annotated[bool, switch("--crontab", "Print a crontab, and say what cron cannot express.")] = False,
) -> None:
    """Print the definitions as a jobs file. URLs are hidden; `apply` keeps the stored ones.

    Example: tsbridge export > jobs.toml
    """
    if not crontab:
        print(bridge.export(name), end="")
        return
    from tsbridge.api.define.crontab import Crontabs

    exported = Crontabs().export_crontab(name)
    print(exported.text, end="")
    for note in exported.notes:
        say(note)
