"""The definition of a job, a step or a one-off. Each key of the jobs file is one field of `Definition`."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from tsbridge.errors import NotFound
from tsbridge.jobs import patterns, timing, values, windows
from tsbridge.jobs.keys import On, Option, Takes, Written, key
from tsbridge.jobs.values import Table, require
from tsbridge.text import printable, seconds, unknown

CRON_QUEUE = "cron"  # of the jobs that were lines of a crontab
NOT_ON_STEPS = On.JOB | On.ONE_OFF
MERGED_KEYS = ("env", "params")  # tables that are changed variable by variable
NOT_ON_CHAINS = ("for_each", "parallel", "stdin", "ok_codes", "skip_codes")
OF_THE_WHOLE_LIST = ("for_each", "parallel", "job", "after", "cleans_up", "clean_up_queues", "deadline", "warn_after")
NOT_IN_DEFAULTS = ("for_each", "parallel", "command", "steps", "rules")


class Overlap(StrEnum):
    QUEUE = "queue"
    MERGE = "merge"
    SKIP = "skip"
    ALLOW = "allow"


class CatchUp(StrEnum):
    LATEST = "latest"
    ALL = "all"
    NONE = "none"


class AlertOn(StrEnum):
    FAILURE = "failure"
    ALWAYS = "always"
    OUTPUT = "output"
    NEVER = "never"


class ListPart(StrEnum):
    """What a run does for the `for_each` that is its parent."""

    LIST = "list"
    ITEM = "item"


@dataclass(frozen=True)
class WrittenRule:
    when: str
    do: str


def _check_rule(value: object) -> Table:
    rule = values.table(value, {"when": values.words, "do": values.words})
    require(len(rule) == 2, "needs both `when` and `do`")
    return rule


def _load_rules(written: list[dict[str, str]]) -> tuple[WrittenRule, ...]:
    return tuple(WrittenRule(**rule) for rule in written)


def _check_step(value: object) -> Table:
    step = Definition.check(value if isinstance(value, Mapping) else {"command": value}, On.STEP)
    values.exactly_one(step, "command", "job")
    require("parallel" not in step or "for_each" in step, "`parallel` needs `for_each`")
    return step


def _load_each(written: Mapping[str, Table]) -> dict[str, "Definition"]:
    return {name: Definition.load(table) for name, table in written.items()}


@dataclass(frozen=True, slots=True)
class Definition(Written):
    """Durations are in seconds."""

    # What runs, and in which surroundings.
    command: str | list[str] | None = key(None, values.command)
    description: str | None = key(
        None,
        values.words,
        on=On.JOB | On.ONE_OFF,
        option=Option("TEXT", "A note on its purpose, shown in alerts and by `show`."),
    )
    project: str | None = key(
        None,
        values.short_name,
        on=On.JOB,
        option=Option("NAME", "Its project. No other jobs file may replace or prune it."),
    )
    only_if: str | list[str] | None = key(
        None, values.command, option=Option("COMMAND", "A test to run first. Exit code 1 skips the run.")
    )
    cwd: str | None = key(
        None, values.words, inherited=True, option=Option("DIR", "The working directory. Default: the current one.")
    )
    env: Mapping[str, str] = key(
        {}, values.variables, inherited=True, option=Option("NAME=VALUE", "An environment variable.", Takes.PAIRS)
    )
    env_file: str | None = key(
        None,
        values.words,
        inherited=True,
        option=Option("FILE", "A file of secret variables, read each time the command starts."),
    )
    params: Mapping[str, str] = key(
        {},
        values.parameters,
        on=On.JOB,
        option=Option(
            "NAME=VALUE", "A variable that `run --param` may set, with its default.", Takes.PAIRS, ("--param",)
        ),
    )
    shell: str = key(
        "/bin/sh",
        values.words,
        inherited=True,
        option=Option("PROGRAM", "The shell that runs a command given as one string."),
    )
    stdin: str | None = key(None, values.string, option=Option("TEXT", "The command's standard input."))

    # When it is due. `triggers` and `schedules` give these their meaning.
    cron: tuple[str, ...] = key(
        (),
        values.one_or_list_of(timing.check_cron),
        values.as_tuple,
        on=On.JOB,
        option=Option("EXPR", "The schedule. A job with no trigger runs only when asked.", Takes.SEVERAL),
    )
    every: float | None = key(
        None,
        timing.check_every,
        seconds,
        on=On.JOB,
        option=Option("DURATION", "Run at this fixed interval, instead of --cron."),
    )
    on_file: tuple[str, ...] = key(
        (),
        patterns.check,
        values.as_tuple,
        on=On.JOB,
        option=Option(
            "GLOB", "Run once for each matching file, instead of --cron. !GLOB excludes files.", Takes.SEVERAL
        ),
    )
    settle: float = key(
        60.0,
        values.delay,
        seconds,
        on=On.JOB,
        option=Option("DURATION", "Wait until a file has been unchanged this long. Default: 1m."),
    )
    starts: str | None = key(None, timing.check_moment, on=On.JOB, option=Option("DATE", "The schedule's first day."))
    ends: str | None = key(None, timing.check_moment, on=On.JOB, option=Option("DATE", "The schedule's last day."))
    not_on: tuple[str, ...] = key(
        (),
        values.one_or_list_of(timing.check_days),
        values.as_tuple,
        on=On.JOB,
        option=Option("DAYS", "Skip these days: 2030-12-24, 12-25 or FIRST..LAST.", Takes.SEVERAL),
    )
    jitter: float | None = key(
        None,
        values.limit,
        seconds,
        on=On.JOB,
        option=Option("DURATION", "Delay each start by up to this long, the same for each job and host."),
    )
    tz: str | None = key(
        None,
        values.zone,
        on=NOT_ON_STEPS,
        inherited=True,
        option=Option("ZONE", "The time zone of its other options. Default: the host's."),
    )
    enabled: bool = key(
        True, values.flag, on=On.JOB, option=Option("", "A disabled job runs only with `run --force`.", Takes.SWITCH)
    )
    overlap: Overlap = key(
        Overlap.QUEUE,
        values.choice(*Overlap),
        Overlap,
        on=On.JOB,
        option=Option("POLICY", "If the last run has not ended: queue (default), merge, skip or allow."),
    )
    catch_up: CatchUp = key(
        CatchUp.LATEST,
        values.choice(*CatchUp),
        CatchUp,
        on=On.JOB,
        option=Option("POLICY", "Which due times run after downtime: latest (default), all or none."),
    )

    # Where it runs.
    queue: str = key("default", values.short_name, inherited=True, option=Option("QUEUE", "The queue to run in."))
    priority: int = key(
        0,
        values.integer(-1_000_000, 1_000_000),
        inherited=True,
        option=Option("N", "Higher priorities start first in a queue. Default: 0.", Takes.NUMBER),
    )
    host: str | None = key(
        None, values.host_name, on=NOT_ON_STEPS, option=Option("NAME", "The host that runs it. Default: this one.")
    )

    # What else it waits for. `after` names other steps on a step, jobs on a job, and runs or batches on a one-off.
    after: tuple[str, ...] = key(
        (),
        values.one_or_list_of(values.name_or_id),
        values.as_tuple,
        option=Option(
            "NAME", "Wait for this to succeed: a job, or with `submit` a run's id or a batch.", Takes.SEVERAL
        ),
    )
    lock: tuple[str, ...] = key(
        (),
        values.one_or_list_of(values.lock_name),
        values.as_tuple,
        on=NOT_ON_STEPS,
        option=Option("NAME", "Never run at the same time as another run with this lock.", Takes.SEVERAL),
    )
    window: tuple[windows.Window, ...] = key(
        (),
        values.one_or_list_of(windows.check),
        windows.load,
        on=NOT_ON_STEPS,
        option=Option("TIMES", "Start only in these hours: 22:00-06:00, or mon-fri 18:00-08:00.", Takes.SEVERAL),
    )

    # Its limits, and what counts as a failure.
    timeout: float | None = key(
        None, values.limit, seconds, option=Option("DURATION", "Stop the command after this long.")
    )
    grace: float = key(
        10.0,
        values.delay,
        seconds,
        inherited=True,
        option=Option("DURATION", "When stopping it, the time between SIGTERM and SIGKILL. Default: 10s."),
    )
    deadline: float | None = key(
        None,
        values.limit,
        seconds,
        on=NOT_ON_STEPS,
        option=Option("DURATION", "Give up, and alert, if it has not started this long after it was due."),
    )
    max_output: int = key(
        1 << 30,
        values.size,
        values.size_in_bytes,
        inherited=True,
        option=Option("SIZE", "Keep at most this much output per attempt. Default: 1GiB."),
    )
    ok_codes: tuple[int, ...] = key(
        (0,),
        values.one_or_list_of(values.integer(0, 255)),
        values.as_tuple,
        option=Option("N", "An exit code that counts as success. Default: 0.", Takes.NUMBER | Takes.SEVERAL),
    )
    skip_codes: tuple[int, ...] = key(
        (),
        values.one_or_list_of(values.integer(1, 255)),
        values.as_tuple,
        on=On.JOB,
        option=Option("N", "An exit code that marks the run as skipped.", Takes.NUMBER | Takes.SEVERAL),
    )
    retries: int = key(
        0, values.integer(0, 1000), option=Option("N", "How often to retry after a failure. Default: 0.", Takes.NUMBER)
    )
    retry_delay: float = key(
        30.0,
        values.delay,
        seconds,
        option=Option("DURATION", "The delay before the first retry, doubled each time. Default: 30s."),
    )
    retry_on: tuple[int, ...] | None = key(
        None,
        values.one_or_list_of(values.integer(0, 255)),
        values.as_tuple,
        option=Option("N", "Retry only after this exit code.", Takes.NUMBER | Takes.SEVERAL),
    )

    # Who is told.
    warn_after: float | None = key(  # infinite for "never"
        None,
        values.limit_or_never,
        values.seconds_or_never,
        option=Option(
            "DURATION", "Alert if not ended this long after it was due, or `never`. Default: from recent runs."
        ),
    )
    stale_after: float | None = key(
        None,
        values.limit,
        seconds,
        on=On.JOB,
        option=Option("DURATION", "Alert if the job has not succeeded for this long."),
    )
    alert: AlertOn = key(
        AlertOn.FAILURE,
        values.choice(*AlertOn),
        AlertOn,
        on=NOT_ON_STEPS,
        option=Option("WHEN", "When to alert: failure (default), always, output or never."),
    )
    alert_after: int = key(
        1,
        values.integer(1, 1_000_000),
        on=On.JOB,
        option=Option("N", "Alert after this many failures in a row. Default: 1.", Takes.NUMBER),
    )
    channels: tuple[str, ...] | None = key(  # None stands for all of them
        None,
        values.list_of(values.short_name),
        tuple,
        on=NOT_ON_STEPS,
        option=Option("NAME", "Send alerts only to this channel.", Takes.SEVERAL, ("--channel", "--channels")),
    )

    # A run for each item of a list.
    for_each: str | list[str] | None = key(
        None,
        values.command,
        on=On.JOB | On.STEP,
        option=Option("COMMAND", "Run the job's command once for each line that this prints."),
    )
    parallel: int | None = key(
        None,
        values.integer(1, 100_000),
        on=On.JOB | On.STEP,
        option=Option("N", "With --for-each: run at most this many at once.", Takes.NUMBER),
    )
    part_of_list: ListPart | None = key(None, values.words, ListPart, on=On.NOTHING)

    # A chain.
    steps: Mapping[str, "Definition"] = key({}, values.named(values.words, _check_step), _load_each, on=On.JOB)
    rules: tuple[WrittenRule, ...] | None = key(None, values.list_of(_check_rule), _load_rules, on=On.JOB)
    allow_stall: bool = key(False, values.flag, on=On.JOB)
    # A chain's run keeps the definitions of the jobs that are its steps, as they were when it began.
    jobs: Mapping[str, "Definition"] = key({}, values.flag, _load_each, on=On.NOTHING)

    # A step of a chain.
    job: str | None = key(None, values.job_name, on=On.STEP)
    skip: bool = key(False, values.flag, on=On.STEP)
    cleans_up: str | None = key(None, values.words, on=On.STEP)
    # A step's run keeps the queue of each of its clean-ups.
    clean_up_queues: Mapping[str, str] = key({}, values.flag, on=On.NOTHING)

    @property
    def is_chain(self) -> bool:
        return "steps" in self.written and not self.for_each

    @property
    def has_schedule(self) -> bool:
        return bool(self.cron or self.every)

    @property
    def follows(self) -> str | None:
        """For a job: the one whose each success makes it due."""
        return self.after[0] if self.after and not self.has_schedule else None

    @property
    def command_line(self) -> str:
        return command_line(self.command)

    def all_locks(self, job_named: Callable[[str], "Definition | None"]) -> set[str]:
        """Its own, and those of the jobs that are its steps, however deep. Their names ignore case."""
        jobs = {step.job for step in self.steps.values() if step.job}
        nested = [job.all_locks(job_named) for name in jobs if (job := job_named(name))]
        return {name.lower() for name in self.lock}.union(*nested)

    def anchored(self, folder: str) -> "Definition":
        """Make its paths absolute, so that they mean the same whoever starts the job."""
        changes: Table = {}
        for name, path in (("cwd", self.cwd), ("env_file", self.env_file)):
            if path is not None:
                changes[name] = values.absolute(path, folder)
        if any(not pattern.startswith("/") for pattern in self.on_file):
            changes["on_file"] = patterns.anchored(self.on_file, folder)
        if self.is_chain:
            changes["steps"] = {name: step.anchored(folder).written for name, step in self.steps.items()}
        return self.with_keys(**changes)

    def step_name(self, name: str) -> str:
        """As the chain spells it, since the names of steps ignore case."""
        if name in self.steps:
            return name
        by_lower_case = {step.lower(): step for step in self.steps}
        if str(name).lower() not in by_lower_case:
            raise NotFound(unknown("step", str(name), self.steps))
        return by_lower_case[name.lower()]

    def of_item(self) -> "Definition":
        """What each item of its list runs. A job's own lock is each item's, and a step's is of the whole list."""
        lock = self.written.get("lock") if self.job else None
        return self.with_keys(**dict.fromkeys(OF_THE_WHOLE_LIST), lock=lock, part_of_list=ListPart.ITEM)

    def of_list(self) -> "Definition":
        """What prints its list."""
        kept = self._passed_on("timeout", "retries", "retry_delay", "window")
        return Definition.load(kept | {"command": self.for_each, "part_of_list": ListPart.LIST})

    def _passed_on(self, *others: str) -> Table:
        names = {*others, *(name for name, key in self.declared().items() if key.inherited)}
        return {name: value for name, value in self.written.items() if name in names}

    def of_step(self, name: str) -> "Definition":
        """What a step runs: its own keys over those of its job, or else over those that the chain passes on."""
        step = self.steps[name]
        if step.job:
            base = self.jobs[step.job]
            merged = {key: value for key, value in base.written.items() if key not in ("after", "on_file")}
        else:
            base = self
            merged = self._passed_on()
        if self.window:
            merged |= {"window": self.written["window"], "tz": self.tz}
        merged |= step.written
        merged["env"] = {**base.env, **step.env}
        merged.pop("deadline", None)
        merged.pop("skip_codes", None)  # The next steps must not go on without its work.
        if "steps" in merged:
            merged["jobs"] = self.written["jobs"]
        return Definition.load(merged)


DURATION_KEYS = {
    name for name, key in Definition.declared().items() if key.convert in (seconds, values.seconds_or_never)
}


def command_line(command: str | list[str] | None) -> str:
    """A command on one line, safe to show."""
    if isinstance(command, list):
        return printable(shlex.join(command))
    return printable(command or "")


def overlaid(base: Mapping[str, object], keys: Mapping[str, object]) -> Table:
    """The keys over those of `base`."""
    merged = {**base, **keys}
    for name in MERGED_KEYS:
        under, over = base.get(name), keys.get(name)
        if isinstance(under, Mapping) and isinstance(over, Mapping):
            merged[name] = {**under, **over}
    return merged


def with_durations_as_text(keys: Mapping[str, object]) -> Table:
    """The keys of a call from Python, as a jobs file would have them."""
    written = dict(keys)
    for name in DURATION_KEYS.intersection(keys):
        written[name] = values.duration_as_text(keys[name])
    if isinstance(steps := keys.get("steps"), Mapping):
        written["steps"] = {
            name: with_durations_as_text(step) if isinstance(step, Mapping) else step for name, step in steps.items()
        }
    return written


def parse_defaults(value: object) -> Table:
    """The keys that all the jobs of a file share."""
    defaults = Definition.check(value, On.JOB)
    for name in NOT_IN_DEFAULTS:
        require(name not in defaults, f"`{name}` belongs on a job")
    return defaults


def _with_defaults(own: Table, defaults: Mapping[str, object]) -> Table:
    """A job takes those defaults that it could have written beside its own keys."""
    unfit: list[str] = []
    if "steps" in own:
        unfit += NOT_ON_CHAINS
    if own.keys() & {"cron", "every", "on_file"}:
        unfit += ["cron", "every", "on_file"]
    elif "cron" not in defaults and "every" not in defaults:
        unfit += timing.NEED_A_SCHEDULE
    fitting = {name: value for name, value in defaults.items() if name not in unfit}
    return own | overlaid(fitting, own)


def parse_job(value: object, defaults: Mapping[str, object] | None = None) -> Definition:
    written = Definition.check(value, On.JOB)
    if defaults:
        written = _with_defaults(written, defaults)
    values.exactly_one(written, "command", "steps")
    job = Definition.load(written)
    if "steps" in written:
        _check_chain(job)
    else:
        require(job.for_each or not job.parallel, "`parallel` needs `for_each`")
        require(job.rules is None, "`rules` needs `steps`")
    timing.check_together(written)
    has_other_trigger = job.has_schedule or job.after
    require(not (job.on_file and has_other_trigger), "`on_file` cannot go with `cron`, `every` or `after`")
    require(len(job.after) < 2 or job.has_schedule, "`after` can name several jobs only with `cron` or `every`")
    require(
        not re.search("[\udc80-\udcff]", json.dumps(written, ensure_ascii=False)), "it has bytes that are not UTF-8"
    )
    return job


def _check_chain(chain: Definition) -> None:
    require(chain.steps, "a chain needs at least one step")
    require(not chain.skip_codes, "`skip_codes` needs `command`")
    for name in NOT_ON_CHAINS:
        require(name not in chain.written, f"`{name}` belongs on a step, not on the chain")
    ordered_by_after = any(step.after for step in chain.steps.values())
    require(chain.rules is None or not ordered_by_after, "a chain has `rules` or `after`, not both")


def parse_one_off(value: object) -> Definition:
    """The keys of a one-off. The command may be missing, as in those that a batch shares."""
    return Definition.load(Definition.check(value, On.ONE_OFF))
