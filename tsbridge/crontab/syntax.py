"""Parses a crontab as the installed cron does, and converts it to a jobs file."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from string import Template
from typing import TypeVar

from tsbridge.crontab.entry import ENTRY, Reading, random_delay, read_line
from tsbridge.crontab.installed import Flavour, InstalledCron
from tsbridge.crontab.naming import names_for, slug
from tsbridge.crontab.storage import clean, lines, variable_in
from tsbridge.errors import InvalidInput
from tsbridge.jobs.channels import Channel, parse_channel
from tsbridge.jobs.definitions import CRON_QUEUE, Definition, parse_job
from tsbridge.jobs.queues import MOST_TS_SLOTS
from tsbridge.jobs.toml import render_table, toml_key
from tsbridge.jobs.values import Table
from tsbridge.text import printable

T = TypeVar("T")
MOST_LINES = 10_000  # cron's own limit
LONGEST_DESCRIPTION = 200
MOVED = re.compile(r"# \[tsbridge (?P<name>\S+), moved (?P<at>\S+)\] ")
COLUMN_HEADING = re.compile(r"\b(?:m|min|minute)\s+(?:h|hour)\s+(?:dom|day|mday)\b|^[-|.*\s]{6}", re.IGNORECASE)
NOT_TEXT = re.compile("[\0-\x08\x0a-\x1f\x7f\ud800-\udfff]")  # control characters, and bytes that are not UTF-8
MAY_BE_DEFAULTS = ("tz", "jitter", "queue", "shell", "cwd", "alert", "channels")
HEADER = """\
# Each job runs as cron ran it and mails its output if cron did, with two differences: it does not overlap itself
# (`overlap`), and it runs once after downtime (`catch_up`). The queue has a slot for every job.
# `tsbridge import-crontab --apply` takes the lines over from cron. After that, edit this file and `tsbridge apply` it.
"""


@dataclass(frozen=True)
class CronEntry:
    line: int
    name: str
    job: Definition
    comments: list[str]  # those above it, and the notes on it


@dataclass(frozen=True)
class Converted:
    entries: list[CronEntry]
    channels: dict[str, Channel]
    notes: list[str]
    last_comments: list[str]
    others_in_queue: int = 0  # jobs that are there already

    @property
    def slots(self) -> int:
        """One for each job, as cron runs them side by side."""
        return min(len(self.entries) + self.others_in_queue, MOST_TS_SLOTS)

    def render(self) -> str:
        blocks = []
        defaults = _shared_keys([entry.job for entry in self.entries])
        if self.entries:
            blocks += [HEADER, render_table(f"queues.{CRON_QUEUE}", {"slots": self.slots})]
        blocks += [render_table(f"channels.{toml_key(name)}", each.written) for name, each in self.channels.items()]
        if defaults.written:
            blocks.append(render_table("defaults", defaults.written))
        for entry in self.entries:
            table = render_table(f"jobs.{toml_key(entry.name)}", _own_keys(entry.job, defaults))
            blocks.append(_as_lines(entry.comments) + table)
        return "\n".join(filter(None, [*blocks, _as_lines(self.last_comments)]))


def _as_lines(comments: list[str]) -> str:
    return "".join(printable(comment, keep="\t") + "\n" for comment in comments)


def _shared_keys(jobs: list[Definition]) -> Definition:
    if len(jobs) < 2:
        return Definition()
    keys = in_common([job.written for job in jobs])
    defaults = Definition.load({key: keys[key] for key in MAY_BE_DEFAULTS if key in keys})
    return defaults.with_keys(env=in_common([job.env for job in jobs]) or None)


def in_common(tables: Sequence[Mapping[str, T]]) -> dict[str, T]:
    first = tables[0] if tables else {}
    return {name: value for name, value in first.items() if all(table.get(name) == value for table in tables)}


def _own_keys(job: Definition, defaults: Definition) -> Table:
    own = {key: value for key, value in job.written.items() if key != "env" and key not in defaults.written}
    if env := {name: value for name, value in job.env.items() if name not in defaults.env}:
        own["env"] = env
    return own


def convert(
    text: str,
    user: str,
    home: str,
    system: bool = False,
    taken: Collection[str] = (),
    cron: InstalledCron | None = None,
) -> Converted:
    """`taken` has the names that are not to be given to a job."""
    all_lines = lines(text.rstrip(" \t\r\n"))
    if len(all_lines) > MOST_LINES:
        raise InvalidInput(f"a crontab may have {MOST_LINES:,} lines")
    cron = cron or InstalledCron()
    converter = _Converter(Reading(user, home, system, cron), dict(cron.inherited))
    for number, line in enumerate(all_lines, 1):
        converter.take(number, clean(line))
    names = names_for([entry.job for entry in converter.entries], taken)
    entries = [replace(entry, name=name) for entry, name in zip(converter.entries, names, strict=True)]
    notes = [f"{'lines' if len(at) > 1 else 'line'} {', '.join(at)}: {said}" for said, at in converter.notes.items()]
    return Converted(entries, converter.channels, notes, converter.comments)


@dataclass
class _Converter:
    reading: Reading
    variables: dict[str, str]
    entries: list[CronEntry] = field(default_factory=list)
    channels: dict[str, Channel] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)  # the lines that each remark is about
    comments: list[str] = field(default_factory=list)  # since the last job
    just_above: int = 0  # how many of those stand directly above this line

    def take(self, number: int, line: str) -> None:
        if line.startswith("#") and not MOVED.match(line):
            self.comments.append(line)
            self.just_above = self.just_above + 1 if _is_prose(line) else 0
            return
        if not line and any(self.comments[-1:]):  # One blank line after a comment is kept.
            self.comments.append("")
        elif variable := variable_in(line):
            name, value = variable
            self.variables[name] = value
            as_read = _as_read(name, self.variables, self.reading)
            self._note(number, *_variable_remarks(name, as_read, self.reading.cron))
        elif line and not MOVED.match(line):
            self._take_job(number, line)
        self.just_above = 0

    def _note(self, number: int, *remarks: str) -> None:
        for remark in remarks:
            self.notes.setdefault(remark, []).append(str(number))
            self.comments.append(f"# Note: {remark}")

    def _take_job(self, number: int, line: str) -> None:
        try:
            read = read_line(line, self.variables, self.reading)
            job = parse_job(read.keys)
        except InvalidInput as error:
            self.comments.append(f"# {line}")
            self._note(number, f"not moved: {error}")
            self.comments.append("")  # or it would seem to be about the next job
            return
        if description := self._take_description(read.comment):
            job = Definition.load({"description": description, **job.written})
        # Without a recipient the job keeps the defaults, so that its failures go to whatever channels there are.
        if recipient := _recipient(self.variables, self.reading):
            alert = "failure" if read.mails_only_failures else "output"
            job = job.with_keys(alert=alert, channels=[self._channel_for(recipient)])
        self._note(number, *read.remarks)
        self.entries.append(CronEntry(number, "", job, self.comments))
        self.comments = []

    def _take_description(self, beside: str) -> str:
        """The comment beside the line, or else those above it. A long one is about more than the job, and stays."""
        if beside:
            self.comments.append(f"# {beside}")
        first = len(self.comments) - (1 if beside else self.just_above)
        description = " ".join(comment.strip("# \t") for comment in self.comments[first:])
        if len(description) > LONGEST_DESCRIPTION or NOT_TEXT.search(description) or description.isspace():
            return ""
        del self.comments[first:]
        return description

    def _channel_for(self, recipient: str) -> str:
        channel = parse_channel({"mail": recipient})
        stem = f"mail-{slug(recipient)[:20]}".rstrip("-")
        names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        return next(name for name in names if self.channels.setdefault(name, channel) == channel)


def _is_prose(comment: str) -> bool:
    """Not a heading of the columns, a rule, or a line that was commented out."""
    text = comment.strip("# \t")
    if COLUMN_HEADING.search(text) or variable_in(text) or not re.search(r"[^\W\d]", text):
        return False
    entry = ENTRY.fullmatch(text)
    return not entry or not re.fullmatch(r"@\w+|[-~*,/0-9]+\s+[-~*,/0-9]+\s.*", entry["cron"])


def _recipient(variables: Mapping[str, str], reading: Reading) -> str:
    """Empty if cron sent no mail. An address that somebody asked for is kept, even if mail does not work yet."""
    if "MAILTO" not in variables:
        return reading.user if reading.cron.can_mail else ""
    written = _as_read("MAILTO", variables, reading)
    if written and not _is_address(written):
        return reading.user
    return written


def _as_read(name: str, variables: Mapping[str, str], reading: Reading) -> str:
    """A variable's value for cron itself. cronie expands MAILTO, though not for the command."""
    if name != "MAILTO" or reading.cron.flavour != Flavour.CRONIE:
        return variables[name]
    known = {**reading.cron.variables, **variables, "USER": reading.user, "LOGNAME": reading.user}
    return Template(variables[name]).safe_substitute(known)


def _is_address(text: str) -> bool:
    try:
        parse_channel({"mail": text})
    except InvalidInput:
        return False
    return True


def _variable_remarks(name: str, value: str, cron: InstalledCron) -> Iterator[str]:
    if name == "CRON_TZ":
        yield from _zone_remarks(value, cron.flavour)
        return
    if "$" in value or value.startswith("~"):
        yield f"cron does not expand $ or ~ in {printable(name)}, and neither will tsbridge"
    if re.search(r"\s#", value):
        yield f"cron takes the comment for part of the value of {printable(name)}, and so will tsbridge"
    if name == "RANDOM_DELAY" and random_delay(value):
        if cron.flavour != Flavour.CRONIE:
            yield "the jobs below get RANDOM_DELAY as their `jitter`, though only cronie acts on it"
    elif name in ("MAILFROM", "CONTENT_TYPE", "CRON_WITHIN", "RANDOM_DELAY"):
        yield f"tsbridge passes {name} to the commands, but does not act on it"
    if name == "MAILTO" and value and not _is_address(value):
        yield "MAILTO is not a mail address, so the mail will go to the crontab's owner"
    if name == "MAILTO" and value and not cron.can_mail:
        yield "there is no sendmail here, so that mail cannot be sent; install one, or give its channel a `webhook`"


def _zone_remarks(value: str, flavour: Flavour) -> Iterator[str]:
    if not value or flavour == Flavour.CRONIE:
        return
    if flavour.ignores_cron_tz:
        yield (
            f"{flavour.value} ignores CRON_TZ, so the jobs below keep the host's zone, and run when they did; "
            f"to move one to that zone, give it the key `tz`, as with `tsbridge set JOB --tz {printable(value)}`"
        )
    else:
        yield "the jobs below follow CRON_TZ, as under cronie; if your cron ignores it, their times will move"
