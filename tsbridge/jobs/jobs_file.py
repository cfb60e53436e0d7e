"""Reads and writes the jobs file."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TypeVar

from tsbridge.errors import InvalidInput
from tsbridge.jobs import values
from tsbridge.jobs.channels import HIDDEN, SECRET_KEYS, Channel, Settings, parse_channel, parse_settings
from tsbridge.jobs.definitions import Definition, parse_defaults, parse_job
from tsbridge.jobs.keys import Written
from tsbridge.jobs.queues import QueueDefinition, parse_queue
from tsbridge.jobs.toml import LARGEST_FILE, read_toml, render_table, toml_key
from tsbridge.jobs.values import Table
from tsbridge.text import size_in_words, unknown

W = TypeVar("W", bound=Written)
MOST_PROBLEMS = 100


class Section(StrEnum):
    SETTINGS = "settings"
    QUEUES = "queues"
    CHANNELS = "channels"
    JOBS = "jobs"

    @property
    def noun(self) -> str:
        return self.removesuffix("s")


@dataclass(frozen=True)
class Document:
    """What a jobs file says, or what a host has stored."""

    settings: Settings = field(default_factory=Settings)
    queues: Mapping[str, QueueDefinition] = field(default_factory=dict)
    channels: Mapping[str, Channel] = field(default_factory=dict)
    jobs: Mapping[str, Definition] = field(default_factory=dict)
    removed_jobs: tuple[str, ...] = ()  # no file can say this, but `remove` does
    is_file: bool = False  # a command changes a definition whoever's it is, but a file does not
    project: str | None = None  # a file's

    def entries(self, section: Section) -> Mapping[str, Written]:
        """By name. The settings are one entry, with an empty name."""
        return {"": self.settings} if section == Section.SETTINGS else getattr(self, section)

    @property
    def is_empty(self) -> bool:
        return not (self.settings.written or self.queues or self.channels or self.jobs)


@dataclass(frozen=True)
class Problem:
    message: str
    job: str | None = None
    kind: str = "invalid"
    fatal: bool = True
    rule: Mapping[str, str] | None = None  # a rule that would mend a chain

    def __str__(self) -> str:
        if not self.rule:
            return self.message
        when, do = json.dumps(self.rule["when"]), json.dumps(self.rule["do"])
        return f"{self.message}\n  add as the last rule: {{ when = {when}, do = {do} }}"


class Refused(InvalidInput):
    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def refuse(problems: Iterable[Problem]) -> None:
    if fatal := [problem for problem in problems if problem.fatal]:
        raise Refused(fatal)


def needs(job: Definition) -> Iterator[tuple[Section, str]]:
    """The channels, queues and jobs that a job names."""
    for channel in job.channels or ():
        yield Section.CHANNELS, channel
    for name in job.after:
        yield Section.JOBS, name
    for part in (job, *job.steps.values()):
        if "queue" in part.written:
            yield Section.QUEUES, part.queue
        if part.job:
            yield Section.JOBS, part.job


def parse(text: str, folder: str) -> tuple[Document, list[Problem]]:
    """The valid part of a file, and the first problem of each definition that is not. Paths start at `folder`."""
    try:
        reader = _Reader(read_toml(text), folder)
    except InvalidInput as error:
        return Document(), [Problem(str(error))]
    return reader.document(), reader.problems


class _Reader:
    """Goes on after a faulty definition, so that one `check` finds them all."""

    def __init__(self, tables: Table, folder: str) -> None:
        self.tables = tables
        self.folder = folder
        self.problems: list[Problem] = []
        self.defaults: Table = {}
        self.project: str | None = None

    def document(self) -> Document:
        known = [*Section, "defaults", "project"]
        strangers = [name for name in self.tables if name not in known]
        self.problems += [Problem(unknown("key", name, known)) for name in strangers[:MOST_PROBLEMS]]
        if "project" in self.tables:
            with self._noting(), values.at("project"):
                self.project = values.short_name(self.tables["project"])
        settings = Settings()
        with self._noting(), values.at(Section.SETTINGS):
            settings = parse_settings(self.tables.get(Section.SETTINGS, {})).anchored(self.folder)
            if settings.written:
                settings = self._in_project(settings)
        with self._noting(), values.at("defaults"):
            self.defaults = self._defaults()
        return Document(
            settings,
            queues=self._section(Section.QUEUES, values.short_name, parse_queue),
            channels=self._section(Section.CHANNELS, values.short_name, self._channel),
            jobs=self._section(Section.JOBS, values.job_name, self._job),
            is_file=True,
            project=self.project,
        )

    def _in_project(self, table: W) -> W:
        """A definition may name its project itself, as in what `export` prints."""
        if not table.projects:
            return table.with_keys(project=self.project) if self.project else table
        values.require(self.project in (None, *table.projects), f"its `project` is not the file's, {self.project}")
        return table

    @contextmanager
    def _noting(self, job: str | None = None) -> Iterator[None]:
        try:
            yield
        except InvalidInput as error:
            self.problems.append(Problem(str(error), job))

    def _section(self, section: Section, check_name: values.Check, parse_one: Callable[[object], W]) -> dict[str, W]:
        tables = self.tables.get(section, {})
        if not isinstance(tables, dict):
            self.problems.append(Problem(f"{section}: must be a table"))
            return {}
        parsed = {}
        for name, table in tables.items():
            if len(self.problems) >= MOST_PROBLEMS:
                self.problems.append(Problem(f"{section}: the rest was not read, after {MOST_PROBLEMS} problems"))
                break
            with self._noting(name if section == Section.JOBS else None), values.at(section):
                check_name(name)
                with values.at(name):
                    parsed[name] = self._in_project(parse_one(table))
        return parsed

    def _defaults(self) -> Table:
        defaults = parse_defaults(self.tables.get("defaults", {}))
        jobs = self.tables.get(Section.JOBS)
        copies = len(jobs) if isinstance(jobs, dict) else 0
        values.require(
            len(json.dumps(defaults)) * copies <= LARGEST_FILE,
            f"written out for each job, they are larger than the limit of {size_in_words(LARGEST_FILE)}",
        )
        return defaults

    def _channel(self, value: object) -> Channel:
        return parse_channel(value).anchored(self.folder)

    def _job(self, value: object) -> Definition:
        return parse_job(value, self.defaults).anchored(self.folder)


def without_secrets(table: W) -> W:
    return table.with_keys(**{key: HIDDEN for key in SECRET_KEYS if key in table.written})


def hidden(document: Document) -> Document:
    """As it may be shown."""
    channels = {name: without_secrets(channel) for name, channel in document.channels.items()}
    return replace(document, settings=without_secrets(document.settings), channels=channels)


def render(document: Document) -> str:
    """A table for each definition, with a line for each key, step and rule."""
    blocks = []
    if document.settings.written:
        blocks.append(render_table(Section.SETTINGS, document.settings.written))
    for section in (Section.QUEUES, Section.CHANNELS, Section.JOBS):
        for name, entry in document.entries(section).items():
            title = f"{section}.{toml_key(name)}"
            keys = dict(entry.written)
            steps = keys.pop("steps", None)
            blocks.append(render_table(title, keys))
            if isinstance(steps, Mapping):
                blocks.append(render_table(f"{title}.steps", steps))
    return "\n".join(blocks)
