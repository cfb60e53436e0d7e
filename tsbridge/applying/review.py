"""The report of `apply` and `check`: problems, warnings and changes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from tsbridge.applying import preflight
from tsbridge.applying.differences import KeyChange, differences
from tsbridge.applying.plan import Change
from tsbridge.applying.stored import queue_definitions
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.home import Home
from tsbridge.jobs import schedules
from tsbridge.jobs.channels import SECRET_KEYS, secret_url
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.jobs_file import Document, Problem, Section
from tsbridge.jobs.keys import Written
from tsbridge.jobs.queues import QueueDefinition


class Action(StrEnum):
    ADDED = "added"
    CHANGED = "changed"
    REMOVED = "removed"
    RENAMED = "renamed"


@dataclass(frozen=True)
class ChangeInfo:
    action: Action
    section: Section
    name: str  # empty for the settings
    host: str | None  # None for this one
    keys: list[KeyChange]  # of a definition that is changed
    old_name: str | None = None  # of a job that is renamed


@dataclass(frozen=True)
class Review:
    problems: list[Problem] = field(default_factory=list)  # those that are not fatal are warnings
    changes: list[ChangeInfo] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # warnings about the hosts, and not about the definitions

    @property
    def ok(self) -> bool:
        return not any(problem.fatal for problem in self.problems)

    @property
    def changed(self) -> bool:
        """After a dry run, whether anything would change."""
        return bool(self.changes)

    @property
    def warnings(self) -> list[str]:
        return [str(problem) for problem in self.problems if not problem.fatal] + self.notes


def describe(change: Change, me: str) -> ChangeInfo:
    host = None if change.host == me else change.host
    if change.old_name:
        return ChangeInfo(Action.RENAMED, change.section, change.name, host, [], change.old_name)
    if change.old is None:
        return ChangeInfo(Action.ADDED, change.section, change.name, host, [])
    if change.new is None:
        return ChangeInfo(Action.REMOVED, change.section, change.name, host, [])
    return ChangeInfo(
        Action.CHANGED, change.section, change.name, host, differences(change.old.written, change.new.written)
    )


def proofs(jobs: Mapping[str, Definition]) -> list[Problem]:
    """Read each chain, and look for stalls and slips."""
    return [problem for name, job in jobs.items() if job.is_chain for problem in _proof(name, job)]


def _proof(name: str, job: Definition) -> Iterator[Problem]:
    from tsbridge.chains import check

    try:
        findings = check.examine(job)
    except InvalidInput as error:
        yield Problem(f"jobs.{name}: {error}", name)
        return
    for finding in findings:
        lead = "can stall: " if finding.kind == "can_stall" else ""
        rule = {"when": finding.rule[0], "do": finding.rule[1]} if finding.rule else None
        fatal = finding.is_stall and not job.allow_stall
        yield Problem(f"jobs.{name}: {lead}{finding.message}", name, finding.kind, fatal, rule)


def warnings(home: Home, me: str, document: Document) -> list[Problem]:
    """What is legal, but will fail or is likely to be a mistake. The home must be open."""
    return warnings_with({**queue_definitions(me), **document.queues}, me, document, home.now())


def warnings_with(queues: Mapping[str, QueueDefinition], me: str, document: Document, now: float) -> list[Problem]:
    found = list(_unreadable_urls(document))
    looker = preflight.Preflight(queues)
    for name, job in document.jobs.items():
        found += _warnings_of(name, "schedule", schedules.warnings(job, now))
        if job.host in (None, me):
            found += _warnings_of(name, "preflight", looker.faults(job))
    return found


def _warnings_of(job: str, kind: str, messages: Iterable[str]) -> list[Problem]:
    return [Problem(f"jobs.{job}: {message}", job, kind, fatal=False) for message in messages]


def _unreadable_urls(document: Document) -> Iterator[Problem]:
    tables: dict[str, Written] = {f"channels.{name}": channel for name, channel in document.channels.items()}
    for place, table in {"settings": document.settings, **tables}.items():
        for key in SECRET_KEYS:
            if f"{key}_file" not in table.written:
                continue
            try:
                secret_url(table.written, key)
            except Unavailable as error:
                yield Problem(f"{place}.{error}", kind="preflight", fatal=False)
