"""The Python API, which the command line calls too. It is safe across threads and forks."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, TypedDict, Unpack

from tsbridge.db.access import session
from tsbridge.db.models import Host, Run, tuples
from tsbridge.errors import InvalidInput, WaitTimeout
from tsbridge.home import JOB_PATH, Home
from tsbridge.jobs import definitions as spec
from tsbridge.jobs import policies
from tsbridge.jobs.definitions import Spec
from tsbridge.reports import status
from tsbridge.reports.history import RunInfo as RunInfo
from tsbridge.reports.history import StepInfo as StepInfo
from tsbridge.reports.history import conditions, infos, page
from tsbridge.runner import wakeup as wake
from tsbridge.scheduler import requests as control
from tsbridge.text import counted, moment, seconds, unknown

Path = str | os.PathLike[str]
Command = str | Sequence[Path]
Which = int | str  # a run's id, or a job's name for its latest run
MOST_COMMANDS = 1_000_000


class Options(TypedDict, total=False):
    """The jobs file's keys that a one-off may have."""

    queue: str
    priority: int
    cwd: Path
    env: Mapping[str, str]
    env_file: Path
    shell: str
    stdin: str
    timeout: str
    grace: str
    deadline: str
    retries: int
    retry_delay: str
    alert: str
    channels: Sequence[str]
    host: str


class JobOptions(Options, total=False):
    cron: str
    tz: str
    overlap: str
    catch_up: str
    alert_after: int
    steps: Mapping[str, Any]
    rules: Sequence[Mapping[str, str]]
    allow_stall: bool


class Bridge:
    """One home's jobs and runs. The functions at the top of the package are those of the default home."""

    def __init__(self, home: Path | None = None) -> None:
        self._path = os.path.abspath(home) if home else None

    @property
    def home(self) -> Home:
        return Home(self._path)

    def advance(self, home: Home) -> None:
        """Have the engine act on a change, without waiting for it. Should this fail, the next tick does it."""
        with suppress(OSError):
            wake.wake(home.path)

    @contextmanager
    def _changing(self) -> Iterator[tuple[Home, Host]]:
        with session(home := self.home) as host:
            yield home, host
        self.advance(home)

    def define(self, name: str, command: Command | None = None, **options: Unpack[JobOptions]) -> list[str]:
        """Define a job, or replace its definition. Return the warnings about it."""
        from tsbridge.jobs import jobs_file
        from tsbridge.setup import apply as definitions
        from tsbridge.setup import preflight

        job = spec.job({"command": command, **options})
        problems = jobs_file.proofs({spec.job_name(name): job})
        jobs_file.refuse(problems)
        with self._changing() as (home, host):
            job = _as_here(job, host)
            jobs_file.refuse(definitions.load(home, host, {"jobs": {name: job}})[1])
            faults = (
                preflight.faults(job, definitions.queues(host.name)) if job.get("host", host.name) == host.name else ()
            )
            return [*map(str, problems), *faults]

    def remove(self, name: str) -> None:
        """Remove a job, and cancel its runs that have not started. Its history stays."""
        from tsbridge.setup import apply as definitions

        with self._changing() as (home, host):
            job = control.find_job(host.name, name)
            if host.name not in (job.host, job.defined_by):
                raise InvalidInput(f"{name} belongs to the host {job.host}; remove it there")
            if problems := definitions.load(home, host, {"jobs": {name: None}})[1]:
                raise InvalidInput(f"without {name}, {problems[0]}")

    def submit(
        self, command: Command, *, at: datetime | str | None = None, key: str | None = None, **options: Unpack[Options]
    ) -> int:
        """Queue a one-off and return its run's id; or that of the unfinished run that has this `key`."""
        definition = spec.table({"command": command or "", **options}, spec.ONE_OFF_KEYS)
        if key == "":
            raise InvalidInput("the key must not be empty")
        with self._changing() as (_, host):
            return control.submit(host, _as_here(definition, host), _time(at), key)

    def submit_many(
        self, commands: Iterable[Command], *, at: datetime | str | None = None, **options: Unpack[Options]
    ) -> list[int]:
        """Queue one-offs, all or none, and return their ids in order."""
        shared, checked = spec.table(options, spec.ONE_OFF_KEYS), []
        if isinstance(commands, str) or "command" in shared:
            raise InvalidInput("submit_many takes a list of commands")
        for number, command in enumerate(commands, 1):
            if number > MOST_COMMANDS:
                raise InvalidInput(f"at most {MOST_COMMANDS:,} commands can be submitted at once")
            try:
                checked.append(spec.command(command))
            except InvalidInput as error:
                raise InvalidInput(f"command {number}: {error}") from None
        with self._changing() as (_, host):
            return control.submit_many(host, _as_here(shared, host), self._storing(checked), _time(at))

    def _storing(self, commands: list[str | list[str]]) -> Iterable[str | list[str]]:
        """The command line shows a progress bar here."""
        return commands

    def run(
        self,
        name: str,
        *,
        env: Mapping[str, str] | None = None,
        start: Sequence[str] = (),
        mark: Mapping[str, int] | None = None,
    ) -> int:
        """Run a job now. A chain may `start` at some steps, and have others `mark`ed with an exit code."""
        variables = spec.table({"env": env}, spec.JOB_KEYS).get("env")
        with self._changing() as (_, host):
            job = control.find_job(host.name, name)
            return control.start(job, variables, control.preset(job, start, mark or {}))

    def retry(self, run: Which) -> int:
        """Make a new run like one that has ended."""
        with self._changing() as (_, host):
            return control.retry(host, control.find_run(host.name, run))

    def resume(self, run: Which, *, start: Sequence[str] = (), mark: Mapping[str, int] | None = None) -> int:
        """Make a new run of a chain, which keeps the steps that succeeded."""
        with self._changing() as (_, host):
            return control.resume(control.find_run(host.name, run), start, mark or {})

    def cancel(self, run: Which) -> int:
        """Ask a run to stop, and return its id. It ends once all its processes have gone."""
        with self._changing() as (_, host):
            control.cancel(found := control.find_run(host.name, run))
            return int(found.id)

    def pause(self, job: str | None = None, *, queue: str | None = None, paused: bool = True) -> None:
        """Hold back a job's or a queue's runs, or with `paused=False` let them go. Running work finishes."""
        with self._changing() as (_, host):
            if job is not None and queue is None:
                control.pause_job(control.find_job(host.name, job), paused)
            elif queue is not None and job is None:
                control.find_queue(host.name, queue).change(paused=paused)
            else:
                raise InvalidInput("name either a job or a queue")

    def get(self, run: Which) -> RunInfo:
        with session(self.home) as host:
            found = control.find_run(host.name, run)
            if found.state == "pending":
                found.reason = status.why(found, time.time())
            return infos([found])[0]

    def history(
        self,
        job: str | None = None,
        *,
        state: str | None = None,
        since: datetime | str | None = None,
        limit: int = 20,
        all_hosts: bool = False,
    ) -> Iterator[RunInfo]:
        """Runs, newest first, without steps. A `limit` of 0 gives all."""
        if state is not None and state.lower() not in policies.STATES:
            raise InvalidInput(unknown("state", state, policies.STATES))
        with session(home := self.home) as host:
            owner = None if all_hosts else control.host_of(host.name, job) if job else host.name
            which = conditions(owner, job and spec.job_name(job), state and state.lower(), _time(since, past=True))
        return _pages(home, which, limit if limit and limit > 0 else 1 << 62)

    def wait(self, run: Which, timeout: float | str | None = None) -> RunInfo:
        """Return the run once it has ended. Raises WaitTimeout after `timeout` seconds."""
        self.wait_all(ids := self.ids([run]), timeout)
        return self.get(ids[0])

    def ids(self, runs: Iterable[Which] | None = None) -> list[int]:
        """The ids of these runs, or of all on this host that are due and have not ended."""
        with session(self.home) as host:
            if runs is not None:
                return [control.find_run(host.name, run).id for run in runs]
            due = Run.state << policies.UNFINISHED, Run.step.is_null(), Run.host == host.name
            later = (Run.waits == "time") & (Run.due_at > time.time())
            return sorted(number for (number,) in tuples(Run.select(Run.id).where(*due, Run.waits.is_null() | ~later)))

    def wait_all(
        self, ids: Sequence[int], timeout: float | str | None = None, progress: Callable[[int], object] | None = None
    ) -> list[int]:
        """Return the ids of those that did not succeed. `progress` is told how many more have ended."""
        limit = seconds(timeout) if isinstance(timeout, str) else timeout
        if not all(type(number) is int for number in ids):
            raise InvalidInput("wait_all takes the ids of runs")
        home, begun, woken = self.home, time.monotonic(), time.monotonic() - 0.9
        rest, watched, failed = list(reversed(ids)), set[int](), []
        while rest or watched:
            while rest and len(watched) < 200:
                watched.add(rest.pop())
            with session(home):
                states = dict(tuples(Run.select(Run.id, Run.state).where(Run.id << list(watched))))
            ended = {number for number in watched if states.get(number, "pruned") not in policies.UNFINISHED}
            failed += [number for number in ended if states.get(number) != "succeeded"]
            watched -= ended
            if progress:
                progress(len(ended))
            if not watched:
                continue
            if limit is not None and time.monotonic() - begun >= limit:
                raise WaitTimeout(f"{counted(len(watched) + len(rest), 'run')} had not ended in time")
            if time.monotonic() - woken > 1:  # waiting needs no tick to see a delay end, a death or a distant result
                woken = time.monotonic()
                Bridge.advance(self, home)
            time.sleep(min(0.01 + (time.monotonic() - begun) / 50, 0.25))
        return sorted(failed)

    def stream(
        self, run: Which, *, step: str | None = None, attempt: int | None = None, follow: bool = False
    ) -> Iterator[bytes]:
        """A run's output in pieces. With `follow`, until the run ends."""
        from tsbridge.reports import output as logs

        with session(home := self.home) as host:
            found = control.find_run(host.name, run)
            return logs.read(home, logs.step_of(found, step) if step else found, attempt, follow)

    def output(self, run: Which, *, step: str | None = None, attempt: int | None = None) -> bytes:
        """A run's output so far, with the values of its `env_file` masked."""
        return b"".join(self.stream(run, step=step, attempt=attempt))


def _time(when: datetime | str | None, past: bool = False) -> float | None:
    return None if when is None else moment(when, time.time(), past)


def _as_here(definition: Spec, host: Host) -> Spec:
    """Add the caller's directory and PATH, so that what works now works later."""
    if definition.get("host", host.name) != host.name:
        return definition
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise InvalidInput("the current directory no longer exists") from None
    env = {"PATH": os.environ.get("PATH", JOB_PATH)} | definition.get("env", {})
    return spec.anchored(definition | {"cwd": definition.get("cwd", here), "env": env}, here)


def _pages(home: Home, which: list[Any], limit: int) -> Iterator[RunInfo]:
    below = None
    while limit:
        with session(home):
            found = page(which, below, size := min(limit, 1000))
        yield from found
        if len(found) < size:
            return
        limit, below = limit - size, found[-1].id


_default = Bridge()
define, remove, run = _default.define, _default.remove, _default.run
submit, submit_many = _default.submit, _default.submit_many
get, history, wait, output = _default.get, _default.history, _default.wait, _default.output
cancel, retry, resume = _default.cancel, _default.retry, _default.resume
