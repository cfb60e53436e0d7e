"""Defines jobs and queues, one by one or from a jobs file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime

from tsbridge.api.base import Base, Command, Path, as_here, before_any_fork
from tsbridge.applying import edits, rename_detection, review, stored
from tsbridge.applying.loading import load
from tsbridge.applying.plan import Change, plan, plan_for_new_home
from tsbridge.applying.rename import rename
from tsbridge.applying.review import Action, Review
from tsbridge.db.acts import Actor
from tsbridge.db.lookup import find_job
from tsbridge.db.models import Host, Job
from tsbridge.errors import InvalidInput
from tsbridge.home import Home, first_name
from tsbridge.jobs import jobs_file, schedules, triggers, values
from tsbridge.jobs.definitions import CRON_QUEUE, Definition, parse_job, with_durations_as_text
from tsbridge.jobs.jobs_file import Document, Problem, Section, refuse
from tsbridge.jobs.keys import On
from tsbridge.jobs.queues import QueueDefinition, parse_queue
from tsbridge.jobs.toml import LARGEST_FILE
from tsbridge.setup import hosts
from tsbridge.text import local, read_text


@dataclass(frozen=True)
class Defined(Review):
    """What became of one job."""

    schedule: str | None = None  # in words
    next_due: datetime | None = None


class Definitions(Base):
    def define(
        self, name: str, command: Command | None = None, *, reason: str | None = None, **keys: object
    ) -> list[str]:
        """Define a job, or replace its definition. The keys are the jobs file's. Return the warnings about it."""
        defined = self.add(name, command, replace=True, reason=reason, **keys)
        return [str(problem) for problem in defined.problems]

    @before_any_fork()
    def add(
        self,
        name: str,
        command: Command | None = None,
        *,
        replace: bool = False,
        reason: str | None = None,
        **keys: object,
    ) -> Defined:
        """Like `define`, but unless `replace` is true it refuses to drop a key that the job has."""
        job = parse_job({"command": command, **with_durations_as_text(keys)})
        problems = _proved(values.job_name(name), job)
        with self._editing(create=True) as (home, host):
            job = _keeping_project(host, name, as_here(job, host))
            if not replace:
                _refuse_loss(host, name, job)
            return _define(home, host, name, job, problems, reason)

    @before_any_fork()
    def set(
        self,
        name: str,
        command: Command | None = None,
        *,
        unset: Sequence[str] = (),
        reason: str | None = None,
        **keys: object,
    ) -> Defined:
        """Change only these keys of a job. `env` and `params` change by variable, and `unset` may name `env.NAME`."""
        written = Definition.check({"command": command, **with_durations_as_text(keys)}, On.JOB)
        given = Definition.load(written).anchored(os.curdir)
        paths = [values.words(path) for path in ([unset] if isinstance(unset, str) else unset)]
        values.require(given.written or paths, "name a key to set or to unset")
        with self._editing() as (home, host):
            job = edits.edited(_own_job(host, name).definition, given, paths)
            return _define(home, host, name, job, _proved(name, job), reason)

    def rename(self, old: str, new: str, *, reason: str | None = None) -> list[str]:
        """Its history, pause, next due time and runs go with it. Return the chains that now name it so."""
        values.job_name(new)
        with self._editing() as (home, host):
            return rename(home, host, _own_job(host, old), new, Actor(reason))

    def remove(self, name: str, *, reason: str | None = None) -> None:
        """Remove a job, and cancel its runs that have not started. Its history stays."""
        with self._editing() as (home, host):
            _own_job(host, name)
            try:
                load(home, host, Document(removed_jobs=(name,)), reason=reason)
            except InvalidInput as error:
                raise InvalidInput(f"without {name}, {error}") from None

    def set_slots(self, queue: str, slots: int) -> None:
        """Define a queue, or change its slots at once."""
        self.set_queue(queue, slots=slots)

    def set_queue(self, queue: str, *, reason: str | None = None, **keys: object) -> None:
        """Define a queue, or change some of its keys, such as `rate`. None removes a key."""
        values.short_name(queue)
        with self._editing(create=True) as (home, host):
            old = stored.queue_definitions(host.name).get(queue, QueueDefinition())
            with values.at("queues", queue):
                new = parse_queue({name: value for name, value in {**old.written, **keys}.items() if value is not None})
            load(home, host, Document(queues={queue: new}), reason=reason)

    def apply(self, file: Path, *, prune: bool = False, dry_run: bool = False, reason: str | None = None) -> Review:
        """Load a jobs file, all or nothing. `prune` removes this host's definitions that it lacks."""
        return _accepted(self._review_file(os.fspath(file), prune, dry_run, reason))

    def apply_text(
        self, text: str, *, prune: bool = False, dry_run: bool = False, folder: Path = ".", reason: str | None = None
    ) -> Review:
        """The same for a file's text. Relative paths start at `folder`."""
        return _accepted(self._review(text, os.fspath(folder), prune, dry_run, reason))

    def check(self, file: Path, *, prune: bool = False) -> Review:
        """All that `apply` would say of a jobs file, as a result and not as an exception. It creates no home."""
        return _of_file_only(self._review_file(os.fspath(file), prune, dry_run=True))

    def check_text(self, text: str, *, prune: bool = False, folder: Path = ".") -> Review:
        return _of_file_only(self._review(text, os.fspath(folder), prune, dry_run=True))

    def export(self, name: str | None = None) -> str:
        """The definitions, or one job's, as a jobs file. Secret URLs are hidden; `apply` keeps the stored ones."""
        with self._opened() as (_, host):
            if name is not None:
                return jobs_file.render(Document(jobs={name: find_job(host.name, name).definition}))
            return jobs_file.render(jobs_file.hidden(stored.exported(host.name)))

    @contextmanager
    def _editing(self, create: bool = False) -> Iterator[tuple[Home, Host]]:
        """Of two edits of one definition at the same time, neither may undo the other."""
        with self._changing(create) as (home, host), home.lock("definitions"):
            yield home, host

    def _review_file(self, file: str, prune: bool, dry_run: bool, reason: str | None = None) -> Review:
        try:
            text = read_text(file, LARGEST_FILE)
        except InvalidInput as error:
            return Review([Problem(str(error))])
        found = self._review(text, os.path.dirname(file), prune, dry_run, reason)
        problems = [replace(problem, message=f"{file}: {problem.message}") for problem in found.problems]
        return replace(found, problems=problems)

    @before_any_fork()
    def _review(self, text: str, folder: str, prune: bool, dry_run: bool, reason: str | None = None) -> Review:
        document, faults = jobs_file.parse(text.removeprefix("\ufeff"), folder)
        proofs = Review(faults + review.proofs(document.jobs))
        if faults:  # A reference to a faulty part would only be a second message about it.
            return proofs
        only_looks = dry_run or not proofs.ok
        found = self._look(document, prune) if only_looks else self._load(document, prune, reason)
        return Review(proofs.problems + found.problems, found.changes, found.notes + _doubled_by_cron(document, found))

    def _look(self, document: Document, prune: bool) -> Review:
        if not self.home.is_made:
            me = first_name()
            planned = plan_for_new_home(me, document, self.home.now())
            warnings = review.warnings_with(document.queues, me, document, self.home.now())
            return Review(planned.problems + warnings, [review.describe(each, me) for each in planned.changes])
        with self._opened() as (home, host):
            planned = plan(host.name, document, home.now(), prune)
            problems = rename_detection.problems(host.name, document, prune) + planned.problems
            return _reviewed(home, host, document, planned.changes, problems)

    def _load(self, document: Document, prune: bool, reason: str | None) -> Review:
        with self._editing(create=True) as (home, host):
            try:
                refuse(rename_detection.problems(host.name, document, prune))
                loaded = load(home, host, document, prune, reason=reason)
            except jobs_file.Refused as refused:
                return Review(refused.problems)
            return _reviewed(home, host, document, loaded.changes, loaded.problems)


def _accepted(found: Review) -> Review:
    refuse(found.problems)
    return found


def _doubled_by_cron(document: Document, found: Review) -> list[str]:
    """A file that `import-crontab` printed may be loaded before its lines have been moved."""
    added = [each.name for each in found.changes if each.section == Section.JOBS and each.action == Action.ADDED]
    imported = {name: document.jobs[name] for name in added if document.jobs[name].queue == CRON_QUEUE}
    if not imported:
        return []
    from tsbridge.crontab import moving

    return moving.warnings_of_doubles(imported)


def _of_file_only(found: Review) -> Review:
    """A host without a tick is no fault of the file."""
    return replace(found, notes=[])


def _proved(name: str, job: Definition) -> list[Problem]:
    """The warnings about a chain that is accepted."""
    problems = review.proofs({name: job})
    refuse(problems)
    return problems


def _reviewed(home: Home, host: Host, document: Document, changes: list[Change], problems: list[Problem]) -> Review:
    return Review(
        problems + review.warnings(home, host.name, document),
        [review.describe(each, host.name) for each in changes],
        hosts.tick_warnings(home, changes),
    )


def _define(home: Home, host: Host, name: str, job: Definition, problems: list[Problem], reason: str | None) -> Defined:
    document = Document(jobs={name: job})
    found = _reviewed(home, host, document, load(home, host, document, reason=reason).changes, problems)
    schedule = schedules.describe(job) if job.has_schedule else None
    row = find_job(job.host or host.name, name)
    next_due = local(triggers.of(job, row.scheduled_at).next_run(row.next_due))
    return Defined(found.problems, found.changes, found.notes, schedule, next_due)


def _own_job(host: Host, name: str) -> Job:
    job = find_job(host.name, name)
    if host.name not in (job.host, job.defined_by):
        raise InvalidInput(f"{name} belongs to the host {job.host}; change or remove it there")
    return job


def _replaced(host: Host, name: str, job: Definition) -> list[Definition]:
    rows = stored.rows_named([name])
    return [old.definition for old in rows if old.host in (host.name, job.host) or old.defined_by == host.name]


def _keeping_project(host: Host, name: str, job: Definition) -> Definition:
    for old in _replaced(host, name, job):
        job = job.with_keys(project=job.project or old.project)
    return job


def _refuse_loss(host: Host, name: str, job: Definition) -> None:
    for old in _replaced(host, name, job):
        if lost := edits.lost_keys(old, job):
            raise InvalidInput(
                f"{name} exists, and would lose: {', '.join(lost)}; "
                f"change some keys with `tsbridge set {name}`, or replace them all with --replace"
            )
