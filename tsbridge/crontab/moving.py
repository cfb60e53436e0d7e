"""Moves a crontab's lines into jobs, so that each due time belongs to exactly one of cron and tsbridge.

A job *stands by* while cron may have its line: it is defined, and is never due. One write to the crontab then decides
who runs it, and wherever a move or its undoing is interrupted, the next tick can read the answer there.
"""

import json
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from tsbridge.applying import loading, review
from tsbridge.applying.stored import stored
from tsbridge.crontab import flock, installed, storage, syntax
from tsbridge.crontab.entry import ENTRY
from tsbridge.crontab.storage import active_lines, clean, lines
from tsbridge.crontab.syntax import MOVED, Converted, CronEntry
from tsbridge.db.models import Host, Job
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.home import Busy, Home, account
from tsbridge.jobs import triggers
from tsbridge.jobs.definitions import CRON_QUEUE, Definition
from tsbridge.jobs.jobs_file import Document
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.monitor.alerts import channels
from tsbridge.monitor.health import verdict
from tsbridge.setup import systemd
from tsbridge.spoolers import ts
from tsbridge.text import clip

LOCK = "crontab"
LINES_FILE = "crontab-lines.json"  # for each job that stands by, what follows the times on its line
# Around the turn of the minute, nobody can tell which version of a crontab cron will read.
FIRST_SAFE_SECOND, LAST_SAFE_SECOND = 3, 55


@dataclass(frozen=True)
class MovedLine:
    line: int
    job: str


@dataclass(frozen=True)
class Moved:
    lines: list[MovedLine]
    notes: list[str]
    backup: str | None  # the path of the crontab as it was


def convert(text: str, system: bool, jobs: Mapping[str, Definition]) -> Converted:
    """`jobs` are those that exist. A line gets the name of one only if it is the same work."""
    user = account()
    converted = syntax.convert(text, user.pw_name, user.pw_dir, system, jobs, installed.installed())
    entries = _with_names_of_twins(converted.entries, jobs)
    others = jobs.keys() - {entry.name for entry in entries}
    return replace(converted, entries=entries, others_in_queue=sum(jobs[name].queue == CRON_QUEUE for name in others))


def move(home: Home, host: Host, source: str | None, system: bool) -> Moved:
    """Load the jobs to stand by, and then comment their lines out, with the time."""
    with home.lock(LOCK):
        _take_over(home, host)
        text = storage.read(source)
        left_over = left_over_from(host, source)
        current = stored(host.name)
        others = {name: job for name, job in current.jobs.items() if name not in left_over}
        converted = convert(text, system, others)
        if not converted.entries:
            return Moved([], converted.notes, None)
        _refuse_clashes(source, text, converted, current)
        ts.find(home)  # Without it, the lines would leave cron and never run.
        document = _document(converted, current, others)
        backup = back_up(home, text)
        if source and not systemd.has_timer(home):
            storage.set_tick(home, True)
        moved = [MovedLine(entry.line, entry.name) for entry in converted.entries]
        remember_lines(home, host, text, moved)
        Job.delete().where(Job.name << left_over, Job.host == host.name).execute()
        loading.load(home, host, document, standby=loading.Standby(home.now() // 1, source))
        try:
            _comment_out(home, source, text, moved)
        except (Unavailable, OSError):
            # A write that reported an error may have happened all the same.
            if _marks(storage.read(source)).keys().isdisjoint(each.job for each in moved):
                loading.load(home, host, Document(removed_jobs=tuple(document.jobs)))
            raise
        _take_over(home, host)
    verdict.expect_tick(home)
    return Moved(moved, converted.notes + _warnings(home, host, document, converted), backup)


def _warnings(home: Home, host: Host, document: Document, converted: Converted) -> list[str]:
    """Those of `apply` and `init`, but for what the notes on the lines have said."""
    said = {note.partition(": ")[2] for note in converted.notes}
    of_jobs = map(str, review.warnings(home, host.name, document))
    warnings = [warning for warning in of_jobs if warning.partition(": ")[2] not in said]
    if not document.channels and (nobody := channels.reach_nobody(home, host)):
        warnings.append(nobody)
    return warnings


def warnings_of_doubles(jobs: Mapping[str, Definition]) -> list[str]:
    """For new jobs whose commands are in the user's crontab."""
    try:
        active = _active_text(storage.read())
    except Unavailable:
        return []
    doubled = [name for name, job in jobs.items() if _has_line(active, job, remembered="")]
    if not doubled:
        return []
    return [
        f"your crontab has the same commands, so these will run twice: {clip(', '.join(doubled), 200)}. "
        "`tsbridge import-crontab --apply` comments the lines out; first delete those whose jobs you have edited."
    ]


def essence(job: Definition) -> str:
    """What makes a job and a line the same work."""
    return json.dumps([job.cron, job.tz, job.only_if, flock.comparable(str(job.command)), job.stdin])


def _with_names_of_twins(entries: list[CronEntry], jobs: Mapping[str, Definition]) -> list[CronEntry]:
    """A line that is a job already, say from the printed file, is only commented out."""
    enabled = {name: _with_variables(job) for name, job in jobs.items() if job.enabled}
    twins = pair_up({entry.line: _with_variables(entry.job) for entry in entries}, enabled)
    return [replace(entry, name=twins.get(entry.line, entry.name)) for entry in entries]


def pair_up(of_lines: Mapping[int, Hashable], of_jobs: Mapping[str, Hashable]) -> dict[int, str]:
    """Give each line a job of its own that has the same value, if there is one."""
    names = defaultdict(list)
    for name, value in of_jobs.items():
        names[value].append(name)
    return {line: names[value].pop(0) for line, value in of_lines.items() if names[value]}


def _with_variables(job: Definition) -> tuple[str, str]:
    """PATH is left out, because `add` stores one that cron never had."""
    return essence(job), json.dumps({**job.env, "PATH": ""}, sort_keys=True)


def _refuse_clashes(source: str | None, text: str, converted: Converted, current: Document) -> None:
    if source:
        in_users_crontab = set(active_lines(storage.read()))
        all_lines = lines(text)
        for entry in converted.entries:
            if clean(all_lines[entry.line - 1]) in in_users_crontab:
                raise InvalidInput(
                    f"{source}, line {entry.line} is in your crontab too, and would run twice; leave the file name out"
                )
    for name, channel in converted.channels.items():
        if current.channels.get(name, channel) != channel:
            raise InvalidInput(f"the channel {name} exists already, with another address; rename it")


def _document(converted: Converted, current: Document, others: Mapping[str, Definition]) -> Document:
    """The queue keeps any more slots that it has."""
    new = [entry for entry in converted.entries if entry.name not in others]
    queue = current.queues.get(CRON_QUEUE, QueueDefinition())
    queues = {CRON_QUEUE: queue.with_keys(slots=max(queue.slots, converted.slots))} if new else {}
    return Document(queues=queues, channels=converted.channels, jobs={entry.name: entry.job for entry in new})


def back_up(home: Home, text: str) -> str:
    name = f"crontab-{datetime.now():%Y%m%d-%H%M%S-%f}.bak"
    home.write(name, text)
    return f"{home.path}/{name}"


def remember_lines(home: Home, host: Host, text: str, moved: list[MovedLine]) -> None:
    """A job may be edited while it stands by, and its line must still be recognised."""
    known = home.read(LINES_FILE)
    remembered = {job.name: known[job.name] for job in standing_by(host) if job.name in known}
    all_lines = lines(text)
    for each in moved:
        if match := ENTRY.fullmatch(clean(all_lines[each.line - 1])):
            remembered[each.job] = match["rest"]
    home.write(LINES_FILE, json.dumps(remembered))


def wait_for_safe_second(home: Home, margin: float = 0) -> None:
    """`margin` is the time that the caller needs before it writes."""
    second = home.now() % 60
    if second < FIRST_SAFE_SECOND or second > LAST_SAFE_SECOND - margin:
        time.sleep((FIRST_SAFE_SECOND - second) % 60)


def replace_text(source: str | None, old: str, new: str) -> None:
    if storage.read(source) != old:
        raise Unavailable("the crontab was edited meanwhile, so it was left as it is; try again")
    storage.write(source, new)


def _comment_out(home: Home, source: str | None, text: str, moved: list[MovedLine]) -> None:
    wait_for_safe_second(home)
    now = datetime.fromtimestamp(home.now() // 1).astimezone().isoformat()
    edited = lines(text)
    for each in moved:
        line = edited[each.line - 1].lstrip("\ufeff")
        edited[each.line - 1] = f"# [tsbridge {each.job}, moved {now}] {line}"
    marked = "".join(edited)
    if not source and not systemd.has_timer(home):
        marked = storage.with_tick(home, marked)
    replace_text(source, text, marked)


def standing_by(host: Host) -> list[Job]:
    return list(Job.select().where(Job.host == host.name, Job.standby > 0))


def left_over_from(host: Host, source: str | None) -> set[str]:
    """The jobs whose lines cron has, after a move or an undo that was interrupted."""
    return {job.name for job in standing_by(host) if job.source == source}


def take_over(home: Home, host: Host) -> None:
    """Begin the schedule of each job that stands by for a line that cron no longer has."""
    with suppress(Busy), home.lock(LOCK, wait=0):  # A move that is under way sees to its own jobs.
        _take_over(home, host)


def _take_over(home: Home, host: Host) -> None:
    jobs = standing_by(host)
    if not jobs:
        return
    remembered = home.read(LINES_FILE)
    # If a line has just vanished, cron had it at the last tick, and did not run it in this minute.
    last_seen = max(host.last_tick or 0, home.now() - 60)
    for source in {job.source for job in jobs}:
        try:
            text = storage.read(source)
        except (FileNotFoundError, NotADirectoryError):
            text = ""
        except (OSError, Unavailable):
            continue  # Cron may still read it. `status` shows that they stand by.
        marks = _marks(text)
        active = _active_text(text)
        for job in jobs:
            if job.source != source or job.standby is None:
                continue
            if marks.get(job.name, 0) >= job.standby:
                _begin(job, marks[job.name])
            elif not _has_line(active, job.definition, str(remembered.get(job.name, ""))):
                # An older mark is left by an undo that never got to write, so cron has not had the line since.
                _begin(job, job.standby if job.name in marks else max(job.standby, last_seen))


def _marks(text: str) -> dict[str, float]:
    """When each job's line was commented out."""
    marks = {}
    for mark in MOVED.finditer(text):
        with suppress(ValueError):
            marks[mark["name"]] = datetime.fromisoformat(mark["at"]).timestamp()
    return marks


def _active_text(text: str) -> str:
    return _comparable("\n".join(active_lines(text)))


def _comparable(text: str) -> str:
    """Without the escapes, and what the import changes in a command."""
    return flock.comparable(text.replace("\\", ""))


def _has_line(active: str, job: Definition, remembered: str) -> bool:
    """Any line with its command counts, whatever its times: to stand by for too long is safer than to run twice."""
    commands = filter(None, [remembered, job.command])
    return any(_comparable(str(command)) in active for command in commands)


def _begin(job: Job, after: float) -> None:
    next_due = triggers.of(job.definition, job.scheduled_at).next_look(after)
    Job.update(standby=None, next_due=next_due).where(Job.id == job.id, Job.standby.is_null(False)).execute()
