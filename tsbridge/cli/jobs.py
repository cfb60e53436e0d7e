"""Commands that define jobs."""

import os
import sys
import time
from datetime import datetime
from itertools import islice
from typing import Annotated

from typer import Argument, Exit, Option

from tsbridge.cli import common as c
from tsbridge.cli import screen
from tsbridge.cli.common import bridge, option, say
from tsbridge.db.access import session
from tsbridge.db.models import Host, Job
from tsbridge.errors import InvalidInput
from tsbridge.jobs import definitions as spec
from tsbridge.jobs import jobs_file
from tsbridge.jobs.jobs_file import Problem
from tsbridge.reports import status
from tsbridge.scheduler import requests as control
from tsbridge.setup import apply as definitions
from tsbridge.setup import preflight
from tsbridge.text import counted, moment, zone

File = Annotated[str, Argument(metavar="FILE", help="A jobs file, or - for standard input.", show_default=False)]
Zone = Annotated[str | None, option("The schedule's time zone. Default: the host's.", "ZONE")]


def add(
    name: c.Name,
    words: Annotated[list[str], Argument(metavar="-- COMMAND", help="One string for the shell, or several words.")],
    cron: Annotated[str | None, option("When it is due. Without this it runs only when asked.", "EXPR")] = None,
    tz: Zone = None,
    overlap: Annotated[str | None, option("queue (default), merge, skip or allow.", "POLICY")] = None,
    catch_up: Annotated[str | None, option("After downtime: latest (default), all or none.", "POLICY")] = None,
    queue: c.Queue = None,
    priority: c.Priority = None,
    cwd: c.Cwd = None,
    env: c.Env = None,
    env_file: c.EnvFile = None,
    shell: c.Shell = None,
    stdin: c.Stdin = None,
    timeout: c.Timeout = None,
    grace: c.Grace = None,
    deadline: c.Deadline = None,
    retries: c.Retries = None,
    retry_delay: c.RetryDelay = None,
    alert: c.Alert = None,
    alert_after: Annotated[int | None, option("Alert after this many failures in a row. Default: 1.", "N")] = None,
    channels: c.Channels = None,
    host: c.OnHost = None,
) -> None:
    """Define a job, or replace its definition.

    Example: tsbridge add backup --cron '30 2 * * *' --timeout 2h -- tar czf /tmp/etc.tgz /etc
    """
    keys = c.keys(locals(), "name", "words")
    if words != (sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else words[:1]):
        raise InvalidInput("put -- before the command, and nothing but the name and options before that")
    with session(bridge.home) as me:
        existed = (
            Job.select().where(Job.name == spec.job_name(name), Job.host == spec.host_name(host or me.name)).exists()
        )
    for warning in bridge.define(name, c.command_of(words), **keys):
        say(f"warning: {warning}")
    with session(bridge.home) as me:
        job = control.find_job(host or me.name, name)
        say(
            f"{'Replaced' if existed else 'Defined'} {name}."
            + (f" It is next due {screen.ahead(job.next_due)}." if job.next_due else "")
        )
        _warn_of_ticks({job.host} if job.next_due or job.host != me.name else set())


def _warn_of_ticks(hosts: set[str]) -> None:
    for host in Host.select().where(Host.name << list(hosts)):
        if late := status.tick_problem(host, time.time()):
            say(f"warning: {late}. If you have not yet, run `tsbridge init` on {host.name}.")


def remove(name: c.Name) -> None:
    """Remove a job. Its history stays, and its runs that have not started are cancelled.

    Example: tsbridge remove backup
    """
    bridge.remove(name)
    say(f"Removed {name}.")


def queue(
    name: Annotated[str, Argument(metavar="QUEUE", help="The queue's name.")],
    slots: Annotated[int, option("How many commands it runs at once.", "N")],
) -> None:
    """Define a queue, or change its slots at once.

    Example: tsbridge queue video --slots 2
    """
    with session(home := bridge.home) as host:
        definition = definitions.queues(host.name).get(name, {}) | {"slots": slots}
        jobs_file.refuse(definitions.load(home, host, spec.table({"queues": {name: definition}}, spec.FILE_KEYS))[1])
    bridge.advance(home)
    say(f"The queue {name} has {counted(slots, 'slot')}.")


def _load(file: str, prune: bool, dry_run: bool) -> tuple[list[definitions.Change], list[Problem]]:
    try:
        document, problems = jobs_file.parse(c.read_text(file), os.path.dirname(os.path.abspath(file)))
    except InvalidInput as error:
        return [], [Problem(None, "invalid", str(error))]
    whole = not problems  # if not, a reference to the faulty part would only be a second message about it
    problems += jobs_file.proofs(document.get("jobs", {}))
    changes: list[definitions.Change] = []
    if whole:
        with session(home := bridge.home) as host:
            only_look = dry_run or any(problem.fatal for problem in problems)
            changes, more = (
                definitions.plan(host.name, document, prune)
                if only_look
                else definitions.load(home, host, document, prune)
            )
            problems += more
    return changes, [problem._replace(message=f"{file}: {problem.message}") for problem in problems]


def _report(problems: list[Problem]) -> None:
    for problem in problems:
        if not problem.fatal:
            say(f"warning: {problem}")
    jobs_file.refuse(problems)


def apply(
    file: File,
    prune: Annotated[bool, Option("--prune", help="Remove this host's definitions that the file lacks.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the changes without making them.")] = False,
) -> None:
    """Load a jobs file, all or nothing, and show what changes.

    Example: tsbridge apply jobs.toml --prune
    """
    changes, problems = _load(file, prune, dry_run)
    _report(problems)
    with session(home := bridge.home) as me:
        queues = definitions.queues(me.name)
        for host, section, name, old, new in changes:
            what = f"{section[:-1]} {name}" if name else section
            keys = ", ".join(key for key in (old or {}) | (new or {}) if (old or {}).get(key) != (new or {}).get(key))
            line = f"+ {what}" if old is None else f"- {what}" if new is None else f"~ {what} ({keys})"
            print(line + (f" on {host}" if host != me.name else ""))
            for fault in preflight.faults(new, queues) if new and section == "jobs" and host == me.name else ():
                say(f"warning: jobs.{name}: {fault}")
        _warn_of_ticks({change.host for change in changes if {"cron", "host"} & set(change.new or ())})
    if changes and not dry_run:
        bridge.advance(home)
    else:
        say("Nothing was changed." if changes else "Nothing to change.")


def check(file: File, json: c.Json = False) -> None:
    """Validate a jobs file, and prove that its chains cannot stall.

    Example: tsbridge check jobs.toml
    """
    problems = _load(file, prune=False, dry_run=True)[1]
    if json:
        ok = not any(problem.fatal for problem in problems)
        screen.print_json({"ok": ok, "problems": problems})
        raise Exit(0 if ok else 2)
    _report(problems)
    say(f"{file} is valid.")


def export() -> None:
    """Print the definitions as a jobs file. URLs are hidden; `apply` keeps the stored ones.

    Example: tsbridge export > jobs.toml
    """
    with session(bridge.home) as host:
        print(jobs_file.render(definitions.exported(host.name)), end="")


def import_crontab(
    file: Annotated[str | None, Argument(metavar="[FILE]", help="A crontab file. Default: your crontab.")] = None,
    system: Annotated[bool, Option("--system", help="The file has a user column, like /etc/crontab.")] = False,
    apply: Annotated[bool, Option("--apply", help="Load the jobs, and comment their lines out.")] = False,
) -> None:
    """Print a crontab as a jobs file, or move it over.

    Example: tsbridge import-crontab
    """
    from tsbridge.setup import crontab_move as crontab

    text = c.read_text(file) if file else crontab.read()
    path = file and os.path.realpath(file)
    if path and not system and path.startswith(("/etc/crontab", "/etc/cron.d/")):
        raise InvalidInput(f"{file} has a user column; add --system")
    if not apply:
        converted = crontab.convert(text, system)
        print(converted.render(), end="")
        if not converted.entries:
            say("Nothing to move.")
    elif file == "-":
        raise InvalidInput("--apply needs a crontab that it can edit, not standard input")
    else:
        with session(home := bridge.home) as host, home.lock("crontab"):
            converted, backup = crontab.move(home, host, path, system)
        for entry in converted.entries:
            print(f"+ job {entry.name} (line {entry.line})")
        say(f"The crontab as it was: {backup}" if backup else "Nothing to move.")
    for note in converted.notes:
        say(note)


def next_(
    what: Annotated[str, c.named("EXPR_OR_NAME", "A cron expression, or a job's name.")],
    tz: Zone = None,
    after: Annotated[str | None, option("Begin after this time. Default: now.", "TIME")] = None,
    count: Annotated[int, Option(metavar="N", min=0, max=1_000_000, help="How many to print.")] = 5,
) -> None:
    """Print the next due times.

    Example: tsbridge next '30 2 * * *' --tz Europe/Amsterdam
    """
    from tsbridge.jobs import cron

    definition = {"cron": what}
    if not set(what) & set("@* \t"):
        with session(bridge.home) as host:
            definition = control.find_job(host.name, what).spec
        if "cron" not in definition:
            raise InvalidInput(f"the job {what} has no schedule")
    schedule = cron.Schedule(definition["cron"], place := zone(tz or definition.get("tz")))
    for due in islice(schedule.after(moment(after or "now", time.time(), zone=place)), count):
        print(datetime.fromtimestamp(due, place).isoformat())


def graph(
    name: c.Name, format: Annotated[str, Option(metavar="mermaid|dot", help="The language.")] = "mermaid"
) -> None:
    """Print a chain as a Mermaid or DOT graph.

    Example: tsbridge graph backup --format dot
    """
    from tsbridge.chains import graph
    from tsbridge.scheduler import chains

    with session(bridge.home) as host:
        definition = control.find_job(host.name, name).spec
    if "steps" not in definition or format.lower() not in ("mermaid", "dot"):
        raise InvalidInput(
            "--format must be mermaid or dot" if "steps" in definition else f"the job {name} is not a chain"
        )
    chain = chains.parse(definition)
    print(graph.dot(chain, name) if format.lower() == "dot" else graph.mermaid(chain), end="")
