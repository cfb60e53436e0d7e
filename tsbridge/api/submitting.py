"""The calls that make runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Unpack

from tsbridge.api import bulk_retries, lists, pauses, retries, starts
from tsbridge.api.base import Base, Command, When, Which, as_here
from tsbridge.api.filters import Filters, select_some
from tsbridge.api.lists import Entry
from tsbridge.chains.progress import ChainPlan
from tsbridge.db import batches, lookup
from tsbridge.db.models import Host, Job, Run
from tsbridge.errors import InvalidInput
from tsbridge.jobs import values
from tsbridge.jobs.definitions import Definition, parse_one_off
from tsbridge.text import counted, moment

MOST_COMMANDS = 1_000_000


class Submitting(Base):
    def submit(
        self,
        command: Command,
        *,
        at: When | None = None,
        key: str | None = None,
        batch: str | None = None,
        on_existing: Callable[[int], object] | None = None,
        **options: object,
    ) -> int:
        """Queue a one-off and return its run's id.

        If an unfinished run has this `key`, nothing is queued: that run's id is returned, and given to `on_existing`.
        """
        definition = parse_one_off({"command": command or "", **options})
        key = _key(key)
        with self._changing() as (home, host):
            run = _one_off(host, definition, at, batch, home.now())
            starts.give_key(run, key)
            number = starts.store(run, home.now())
        if on_existing and number != run.id:
            on_existing(number)
        return number

    def submit_many(
        self,
        commands: Iterable[Command],
        *,
        at: When | None = None,
        keys: Iterable[str | None] | None = None,
        batch: str | None = None,
        progress: Callable[[int], object] | None = None,
        **options: object,
    ) -> list[int]:
        """Queue one-offs as a batch, all or none, and return their ids in order.

        `keys` has a key or None for each command. While a long list is stored, `progress` is told how many more are.
        """
        if isinstance(commands, str) or "command" in options:
            raise InvalidInput("submit_many takes a list of commands")
        shared = parse_one_off(options)
        entries = _entries(commands, keys)
        with self._opened() as (home, host):
            like = _one_off(host, shared, at, batch, home.now())
        try:
            return lists.store(home, like, entries, progress or (lambda count: None))
        finally:
            self._ring(home)

    def check_spooler(self, queue: str = "default", host: str | None = None) -> None:
        """Raise Unavailable if the programs that serve a queue of this host are not installed."""
        from tsbridge.spoolers import engines

        with self._opened() as (home, me):
            if host in (None, me.name):
                engines.make(home, queue, lookup.find_queue(me.name, queue).definition).find()

    def run(
        self,
        name: str,
        *,
        env: Mapping[str, str] | None = None,
        params: Mapping[str, str] | None = None,
        start: Sequence[str] = (),
        mark: Mapping[str, int] | None = None,
        force: bool = False,
    ) -> int:
        """Run a job now; with `force`, also if it is paused or disabled.

        A chain may `start` at some steps, and have others `mark`ed with an exit code.
        """
        given = Definition.load(Definition.check({"env": env, "params": params}))
        with self._changing() as (home, host):
            job = lookup.find_job(host.name, name)
            plan = _plan(job, start, mark or {})
            return starts.start(job, home.now(), dict(given.env), given.params, plan, force)

    def retry(self, run: Which, *, dry_run: bool = False) -> int:
        """Make a new run like one that has ended, and return its id; or that of an unfinished retry of it.

        With `dry_run`, return the id of the run that would be retried.
        """
        with self._changing() as (home, host):
            found = lookup.find_run(host.name, run)
            retries.check_ended(found, "retry")
            if dry_run:
                retries.check_queue(found)
                return found.id
            return retries.retry(found, home.now())

    def retry_many(
        self,
        runs: Iterable[Which] | None = None,
        *,
        dry_run: bool = False,
        passed_over: Callable[[int, str], object] | None = None,
        **filters: Unpack[Filters],
    ) -> list[int]:
        """Retry those that have ended, unless they succeeded or were retried, and return the ids of the new runs.

        With `dry_run`, return the ids of the runs that would be retried. `passed_over` is called with the id and the
        reason for each run that is left as it is, such as one of a disabled job.
        """
        pass_over = passed_over or (lambda run, reason: None)
        with self._opened() as (home, host):
            ids = bulk_retries.candidates(select_some(host, home.now(), runs, filters), pass_over)
        if dry_run:
            return ids
        try:
            return bulk_retries.retry_all(home, ids, pass_over)
        finally:
            self._ring(home)

    def resume(self, run: Which, *, start: Sequence[str] = (), mark: Mapping[str, int] | None = None) -> int:
        """Make a new run of a chain, which keeps the steps that succeeded."""
        from tsbridge.api.chain_plans import resume_plan
        from tsbridge.chains.check import refuse_stalling

        with self._changing() as (home, host):
            if not lookup.is_id(run):
                pauses.refuse_resuming(lookup.host_of(host.name, str(run)), str(run), home.now())
            found = lookup.find_run(host.name, run)
            retries.check_ended(found, "resume")
            job = retries.job_of(found)
            plan = resume_plan(found, job, start, mark or {})
            refuse_stalling(job.definition, plan)
            return retries.resume(found, job, plan, home.now())


def _plan(job: Job, start: Sequence[str], marks: Mapping[str, int]) -> ChainPlan | None:
    if not start and not marks:
        return None
    # The prover is slow to load, and an ordinary run does not need it.
    from tsbridge.api.chain_plans import plan_for
    from tsbridge.chains.check import refuse_stalling

    plan = plan_for(job, start, marks)
    refuse_stalling(job.definition, plan)
    return plan


def _one_off(host: Host, definition: Definition, at: When | None, batch: str | None, now: float) -> Run:
    due = now if at is None else moment(at, now)
    run = starts.one_off(host, as_here(definition, host), due, now)
    if batch is not None:
        with values.at("batch"):
            run.batch = batches.batch_name(batch)
    return run


def _key(key: object) -> str | None:
    if key is None:
        return None
    if key == "":
        raise InvalidInput("the key must not be empty")
    if len(str(key)) > values.LONGEST_TEXT:
        raise InvalidInput(f"the key is longer than the limit of {values.LONGEST_TEXT:,} characters")
    return str(key)


def _entries(commands: Iterable[Command], keys: Iterable[str | None] | None) -> list[Entry]:
    listed = list(islice(commands, MOST_COMMANDS + 1))
    if len(listed) > MOST_COMMANDS:
        raise InvalidInput(f"at most {MOST_COMMANDS:,} commands can be submitted at once")
    if isinstance(keys, str):
        raise InvalidInput("`keys` takes a list, with a key for each command")
    their_keys = [None] * len(listed) if keys is None else list(islice(keys, MOST_COMMANDS + 1))
    if len(their_keys) != len(listed):
        raise InvalidInput(
            f"{counted(len(their_keys), 'key')} for {counted(len(listed), 'command')}; give one for each"
        )
    entries = []
    for number, (command, key) in enumerate(zip(listed, their_keys, strict=True), 1):
        try:
            entries.append(Entry(values.command(command), _key(key)))
        except InvalidInput as error:
            raise InvalidInput(f"command {number}: {error}") from None
    return entries
