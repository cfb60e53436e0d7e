"""Edits crontabs: the tick's line, and the move of other lines into jobs."""

import json
import os
import shutil
import sys
import time
from datetime import datetime
from pathlib import Path

from tsbridge import programs
from tsbridge.db.models import Host, Job
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.home import Home, account, python, quote
from tsbridge.jobs import definitions as spec
from tsbridge.runner import records as frames
from tsbridge.scheduler import due as schedule
from tsbridge.setup import crontab_syntax as crontab
from tsbridge.text import local


def _crontab(*arguments: str, stdin: bytes = b"") -> str:
    env = {**os.environ, "PATH": os.environ.get("PATH", "/usr/bin:/bin"), "LC_ALL": "C"}
    if not shutil.which("crontab", path=env["PATH"]):
        raise Unavailable("there is no crontab command; install cron (sudo apt install cron)")
    return programs.call(["crontab", *arguments], env, stdin=stdin)


def read(source: str | None = None) -> str:
    """A file, or the user's crontab. Bytes that are not UTF-8 survive being written back."""
    if source:
        return os.fsdecode(Path(source).read_bytes())
    try:
        return _crontab("-l")
    except programs.Failed as error:
        if "no crontab for" in str(error) or ("can't open" in str(error) and "No such file" in str(error)):
            return ""
        raise  # taking this for an empty crontab would wipe it


def _write(source: str | None, text: str) -> None:
    if not source:
        _crontab("-", stdin=os.fsencode(text))
        return
    draft = Path(source).with_name(f".{Path(source).name}.new")  # cron passes over names with a dot
    shutil.copy2(source, draft)
    draft.write_bytes(os.fsencode(text))
    frames.sync(str(draft))
    draft.replace(source)
    frames.sync(str(draft.parent))


def tick_line(home: Home) -> str:
    script = os.path.abspath(sys.argv[0])
    program = quote(script) if os.path.basename(script) == "tsbridge" else f"{quote(python())} -P -m tsbridge"
    line = f"* * * * * {_escaped(f'TSBRIDGE_HOME={quote(home.path)} {program}')} tick"
    if "\n" in line or len(line) > 990:
        raise InvalidInput("cron cannot take a path that is this long, or that has a line break")
    return line


def _escaped(command: str) -> str:
    return command.replace("\\", "\\\\").replace("%", "\\%")


def is_tick(home: Home, line: str) -> bool:
    """Ours, and not another home's. One that names no home is the default home's."""
    if line.lstrip().startswith("#") or not crontab.TICK.search(line):
        return False
    if "TSBRIDGE_HOME=" not in line:
        return home.path == f"{account().pw_dir}/.local/state/tsbridge"
    return any(f"TSBRIDGE_HOME={_escaped(path)} " in line for path in (quote(home.path), home.path))


def with_tick(home: Home, text: str, wanted: bool = True) -> str:
    lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")] if text else []
    place = next((index for index, line in enumerate(lines) if is_tick(home, line)), len(lines))
    lines = [line for line in lines if not is_tick(home, line)]
    return "".join([*lines[:place], *[tick_line(home) + "\n"] * wanted, *lines[place:]])


def set_tick(home: Home, wanted: bool) -> bool:
    """Say whether the crontab had to change."""
    old = read()
    if changed := (new := with_tick(home, old, wanted)) != old:
        _write(None, new)
    return changed


def convert(text: str, system: bool, taken: tuple[str, ...] = ()) -> crontab.Converted:
    return crontab.convert(text, account().pw_name, account().pw_dir, system, taken)


def move(home: Home, host: Host, source: str | None, system: bool) -> tuple[crontab.Converted, str | None]:
    """Move a crontab's lines into jobs. Return them, and the path of the backup.

    The jobs are loaded to stand by, and one write then comments their lines out, with the time. Cron has every due
    time before that write and tsbridge every one after, wherever this is interrupted: the tick can do the rest.
    """
    from tsbridge.setup import apply as definitions

    take_over(host)
    text = read(source)
    Job.delete().where(Job.id << [job.id for job in _standing_by(host) if job.source == source]).execute()
    current = definitions.stored(host.name)
    converted = convert(text, system, tuple(current["jobs"]))
    if not converted.entries:
        return converted, None
    # A line that is a job already, say from an earlier move, is only commented out.
    twins = {_essence(job): name for name, job in current["jobs"].items()}
    entries = [entry._replace(name=twins.pop(_essence(entry.job), entry.name)) for entry in converted.entries]
    converted = converted._replace(entries=entries)
    fresh = converted._replace(entries=[entry for entry in entries if entry.name not in current["jobs"]])
    lines = crontab.lines(text)
    live = set(map(crontab.clean, crontab.lines(read()))) if source else set()
    if doubled := [entry.line for entry in converted.entries if crontab.clean(lines[entry.line - 1]) in live]:
        raise InvalidInput(
            f"{source}, line {doubled[0]} is in your crontab too, and would run twice; leave the file name out"
        )
    document = fresh.document(sum(spec.get(job, "queue") == crontab.QUEUE for job in current["jobs"].values()))
    if clash := [
        name for name, channel in converted.channels.items() if current["channels"].get(name, channel) != channel
    ]:
        raise InvalidInput(f"the channel {clash[0]} exists already, with another address; rename it")
    backup = f"crontab-{datetime.now():%Y%m%d-%H%M%S-%f}.bak"
    home.write(backup, text)
    if source:
        set_tick(home, True)
    if problems := definitions.load(home, host, document, extra={"standby": int(time.time()), "source": source})[1]:
        raise InvalidInput(str(problems[0]))
    _comment_out(home, source, text, converted.entries)
    take_over(host)
    return converted, f"{home.path}/{backup}"


def _essence(job: spec.Spec) -> str:
    return json.dumps([job.get(key) for key in ("cron", "tz", "command", "stdin", "env")], sort_keys=True)


def _comment_out(home: Home, source: str | None, text: str, entries: list[crontab.Entry]) -> None:
    while not 3 <= time.time() % 60 <= 55:  # around the minute, nobody can tell which version cron will read
        time.sleep(0.2)
    lines, now = crontab.lines(text), local(int(time.time()))
    for entry in entries:
        line = lines[entry.line - 1].lstrip("\ufeff")
        lines[entry.line - 1] = f"# [tsbridge {entry.name}, moved {now and now.isoformat()}] {line}"
    if read(source) != text:
        raise Unavailable("the crontab was edited meanwhile, and cron still runs all its lines; try again")
    _write(source, "".join(lines) if source else with_tick(home, "".join(lines)))


def _standing_by(host: Host) -> list[Job]:
    return list(Job.select().where(Job.host == host.name, Job.standby > 0))


def take_over(host: Host) -> None:
    """Begin the schedule of each job whose line has been commented out, from that moment."""
    jobs = _standing_by(host)
    for source in {job.source for job in jobs}:
        try:
            marks = {
                mark["name"]: datetime.fromisoformat(mark["at"]).timestamp()
                for mark in crontab.MOVED.finditer(read(source))
            }
        except (OSError, ValueError, Unavailable):
            continue  # `status` shows that they still stand by
        for job in jobs:
            if job.standby and job.source == source and marks.get(job.name, 0) >= job.standby:
                Job.update(standby=None, next_due=schedule.next_due(job.spec, marks[job.name])).where(
                    Job.id == job.id, Job.standby.is_null(False)
                ).execute()
