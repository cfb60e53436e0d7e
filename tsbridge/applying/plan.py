"""Works out the changes that a jobs file would make, and the problems that forbid them. It writes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tsbridge.applying import projects
from tsbridge.applying.stored import rows_named, stored, stored_around
from tsbridge.db import failures
from tsbridge.db.holds import Holds
from tsbridge.db.models import HoldKind, Run
from tsbridge.jobs import references, renaming
from tsbridge.jobs.channels import HIDDEN, SECRET_KEYS, Settings
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.jobs_file import Document, Problem, Section, needs
from tsbridge.jobs.keys import Written
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.states import ACTIVE, UNFINISHED, Waits
from tsbridge.text import counted

W = TypeVar("W", bound=Written)
Edits = Mapping[str, Definition | None]  # one host's jobs by name; None is a job that goes

EMPTY_PRUNE = "it defines nothing, so --prune would remove everything; to remove a job, use `tsbridge remove`"


@dataclass(frozen=True)
class Change:
    host: str
    section: Section
    name: str
    old: Written | None
    new: Written | None
    old_name: str | None = None  # of a job that is only renamed


@dataclass(frozen=True)
class Plan:
    changes: list[Change] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def plan(me: str, document: Document, now: float, prune: bool = False) -> Plan:
    names = [*document.jobs, *document.removed_jobs]
    sent = {job.name: job.host for job in rows_named(names) if job.defined_by == me and job.host != me}
    edits = _edits_by_host(me, document, sent)
    before = {host: stored(me) if prune and host == me else stored_around(host, edits[host]) for host in edits}
    planned = _compare(me, document, prune, edits, before, now)
    if prune and document.is_empty and planned.changes:
        return Plan(problems=[Problem(EMPTY_PRUNE)])
    problems = planned.problems + [problem for change in planned.changes for problem in _in_use(change)]
    if not prune:
        return Plan(planned.changes, problems)
    changes = _with_renames(me, planned.changes)
    return Plan(changes, [*problems, *_losses(me, document, changes, now)])


def _with_renames(me: str, changes: list[Change]) -> list[Change]:
    """A job that goes and one that comes are one change, if they differ only in their names."""
    jobs = [each for each in changes if each.section == Section.JOBS]
    on_hosts = Counter(each.name for each in jobs)
    own = [each for each in jobs if each.host == me and on_hosts[each.name] == 1]
    gone = {each.name: each.old for each in own if isinstance(each.old, Definition) and each.new is None}
    come = {each.name: each.new for each in own if isinstance(each.new, Definition) and each.old is None}
    pairs = renaming.renames(gone, come)
    names = {*pairs, *pairs.values()}
    renamed = [Change(me, Section.JOBS, new, gone[old], come[new], old) for old, new in pairs.items()]
    return [each for each in changes if each.section != Section.JOBS or each.name not in names] + renamed


def _losses(me: str, document: Document, changes: list[Change], now: float) -> Iterator[Problem]:
    """Warnings of the pauses and the open failures that go with the jobs that are pruned."""
    paused = {hold.name for hold in Holds(me, now).all if hold.kind == HoldKind.JOB}
    failing = failures.counts(me)
    for each in changes:
        if each.section != Section.JOBS or each.name in document.jobs:
            continue
        had = ["its pause"] if each.name in paused else []
        if each.name in failing:
            had.append(counted(failing[each.name], "open failure"))
        if had:
            advice = "a job keeps those only if nothing but its name changes, or with `tsbridge rename`"
            message = f"jobs.{each.name}: --prune removes it, with {' and '.join(had)}; {advice}"
            yield Problem(message, each.name, "pruned", fatal=False)


def plan_for_new_home(me: str, document: Document, now: float) -> Plan:
    """Needs no database."""
    edits = _edits_by_host(me, document, {})
    return _compare(me, document, False, edits, dict.fromkeys(edits, Document()), now)


def _edits_by_host(me: str, document: Document, sent: Mapping[str, str]) -> dict[str, Edits]:
    edits: dict[str, dict[str, Definition | None]] = defaultdict(dict, {me: {}})
    for name in (*document.jobs, *document.removed_jobs):
        # A job whose `host` changes must not run in both places.
        edits[me][name] = None
        edits[sent.get(name, me)][name] = None
    for name, job in document.jobs.items():
        edits[job.host or me][name] = job
    return dict(edits)


def _compare(
    me: str, document: Document, prune: bool, edits: dict[str, Edits], before: dict[str, Document], now: float
) -> Plan:
    before = {host: _with_default_queue(each) for host, each in before.items()}
    problems: list[Problem] = []
    document = _revealed(document, before[me], problems)
    kept = _with_default_queue(projects.left_by_prune(before[me], document.project)) if prune else before[me]
    if document.settings.written and not prune:
        document = replace(document, settings=_settings_after(kept.settings, document.settings))
    if document.is_file:
        document = projects.claimed(document, before[me], problems)
        problems += [problem for each in before.values() for problem in projects.taken_jobs(document.jobs, each.jobs)]
    mine = Document(
        settings=document.settings if document.settings.written else kept.settings,
        queues={**kept.queues, **document.queues},
        channels={**kept.channels, **document.channels},
        jobs=_edited(kept.jobs, edits[me]),
    )
    changes: list[Change] = []
    for host in edits:
        after = mine if host == me else _other_host_after(before[host], edits[host], mine)
        problems += references.examine(after)
        problems += _swaps(document, before[host], after, now)
        changes += _differences(host, before[host], after)
    return Plan(changes, problems)


def _swaps(document: Document, before: Document, after: Document, now: float) -> list[Problem]:
    """A pair that is stored already stops only a file that has one of its jobs, and no command on a bad night."""
    stored_pairs = references.swaps(before.jobs, now)
    return [
        Problem(f"jobs.{name}.after: {cause}", name)
        for (name, other), cause in references.swaps(after.jobs, now).items()
        if (name, other) not in stored_pairs or (document.is_file and document.jobs.keys() & {name, other})
    ]


def _with_default_queue(document: Document) -> Document:
    return replace(document, queues={"default": QueueDefinition(), **document.queues})


def _settings_after(kept: Settings, given: Settings) -> Settings:
    """A URL takes the place of its file, and a file that of its URL."""
    changes: dict[str, object] = {"project": None}
    for key in SECRET_KEYS:
        if key in given.written or f"{key}_file" in given.written:
            changes |= {key: None, f"{key}_file": None}
    return kept.with_keys(**(changes | dict(given.written)))


def _edited(jobs: Mapping[str, Definition], edits: Edits) -> dict[str, Definition]:
    return {name: job for name, job in {**jobs, **edits}.items() if job is not None}


def _other_host_after(theirs: Document, edits: Edits, mine: Document) -> Document:
    """A job that is sent to another host takes along the queues and channels that it needs and that host lacks."""
    queues, channels = dict(theirs.queues), dict(theirs.channels)
    for job in filter(None, edits.values()):
        for section, name in needs(job):
            if section == Section.QUEUES and name in mine.queues:
                queues.setdefault(name, mine.queues[name])
            elif section == Section.CHANNELS and name in mine.channels:
                channels.setdefault(name, mine.channels[name])
    return Document(theirs.settings, queues, channels, _edited(theirs.jobs, edits))


def _differences(host: str, before: Document, after: Document) -> Iterator[Change]:
    for section in Section:
        olds, news = before.entries(section), after.entries(section)
        for name in {**olds, **news}:
            old, new = olds.get(name), news.get(name)
            if old is None or new is None or old.written != new.written:
                yield Change(host, section, name, old, new)


def _revealed(document: Document, current: Document, problems: list[Problem]) -> Document:
    """Put the stored URLs back where `export` hid them."""

    def reveal(place: str, table: W, old: Written | None) -> W:
        for key in SECRET_KEYS:
            if table.written.get(key) != HIDDEN:
                continue
            if old is not None and key in old.written:
                table = table.with_keys(**{key: old.written[key]})
            else:
                advice = f"write it out, or name a file that holds it with `{key}_file`"
                problems.append(Problem(f"{place}.{key}: there is no stored URL to keep; {advice}"))
        return table

    channels = {
        name: reveal(f"channels.{name}", channel, current.channels.get(name))
        for name, channel in document.channels.items()
    }
    return replace(document, settings=reveal("settings", document.settings, current.settings), channels=channels)


def _in_use(change: Change) -> Iterator[Problem]:
    if not isinstance(change.old, QueueDefinition):
        return
    place = f"queues.{change.name}"
    runs = Run.select().where(Run.queue == change.name, Run.host == change.host)
    if isinstance(change.new, QueueDefinition):
        dispatched = runs.where(Run.state << ACTIVE, Run.token.is_null(False))
        if change.old.engine != change.new.engine and dispatched.exists():
            advice = f"run `tsbridge pause --queue {change.name}` and let the running ones end"
            yield Problem(f"{place}: its engine cannot change while it holds runs; {advice}")
    elif runs.where(Run.state << UNFINISHED).exists():
        yield Problem(f"{place}: it cannot be removed while it has runs that have not ended")
    elif chain := _chain_that_needs(change.host, change.name):
        yield Problem(f"{place}: it cannot be removed while {chain.title} (run {chain.id}) has steps for it")


def _chain_that_needs(host: str, queue: str) -> Run | None:
    """One that has begun keeps the definitions that it began with, also for its retries."""
    chains = Run.select().where(Run.host == host, ~Run.needs_slot)
    begun: list[Run] = [*chains.where(Run.state << ACTIVE), *chains.where(Run.waits == Waits.RETRY)]
    for run in begun:
        for job in (run.definition, *run.definition.jobs.values()):
            if (Section.QUEUES, queue) in needs(job):
                return run
    return None
