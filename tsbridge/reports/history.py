"""The types in which the API and `--json` return runs, steps and attempts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from peewee import chunked

from tsbridge import sizes
from tsbridge.db.models import Attempt, Run
from tsbridge.db.reads import steps_of
from tsbridge.jobs.definitions import command_line
from tsbridge.reports.items import ItemsInfo, items_info
from tsbridge.states import Origin, SkippedBy, State, Waits, exit_status, is_done, result_in_words
from tsbridge.text import clip, local, printable, tell_apart, zone

NOT_STARTED = "not_started"
NARROWEST_COMMAND = 12
LONGEST_NAME = 64
LONGEST_KEY = 40


@dataclass(frozen=True)
class StepInfo:
    name: str
    state: str  # a run's state, or "not_started"
    exit_code: int | None = None
    run: int | None = None
    ts_id: int | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    duration: float | None = None
    started_by: str | None = None
    reason: str | None = None
    outputs: Mapping[str, str] = field(default_factory=dict)  # with secrets masked
    items: ItemsInfo | None = None


@dataclass(frozen=True)
class AttemptInfo:
    number: int
    state: State
    exit_code: int | None
    signal: int | None
    ts_id: int | None
    started_at: datetime | None
    ended_at: datetime
    duration: float | None
    cpu_time: float | None  # in seconds
    peak_memory: int | None  # in bytes
    output_size: int
    output_dropped: int  # the bytes that were not kept, because of `max_output` or a full disk


@dataclass(frozen=True)
class RunInfo:
    """A run as it was when it was read."""

    id: int
    job: str | None
    step: str | None
    parent: int | None
    host: str
    queue: str
    command: str | list[str] | None
    cwd: str | None
    state: State
    exit_code: int | None
    signal: int | None
    reason: str | None
    ts_id: int | None
    attempt: int
    due_times: int  # more than 1 for a row that counts missed or skipped ones
    due_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    duration: float | None
    steps: list[StepInfo] | None
    key: str | None
    batch: str | None
    position: int | None
    retried_as: int | None
    retry_of: int | None  # the run that it repeats
    params: Mapping[str, str]
    outputs: Mapping[str, str]  # with secrets masked
    skipped_by: SkippedBy | None
    file: str | None  # whose arrival made it
    caused_by: int | None  # the run whose success made it
    item: str | None  # with secrets masked
    description: str | None
    backfill_for: datetime | None  # the due time that it makes up for, in its job's time zone
    waited_for: str | None  # what held up its start
    waited_behind: int | None  # the run that was in its way then
    open: bool  # it has failed, and its work is still undone
    items: ItemsInfo | None = None  # if it has `for_each`; a list of runs leaves them out

    @property
    def exit_status(self) -> int:
        """0 if its work is done; otherwise the code with which `--wait` exits."""
        return 0 if is_done(self.state, self.skipped_by) else exit_status(self.state, self.exit_code)

    @property
    def result(self) -> str:
        return result_in_words(self.state, self.exit_code, self.signal, self.reason)


def infos(runs: Sequence[Run]) -> list[RunInfo]:
    chains = {run.id: run for run in runs if run.definition.is_chain}
    steps: dict[int, dict[str | None, Run]] = {number: {} for number in chains}
    for ids in chunked(chains, sizes.IDS_AT_ONCE):
        for step in Run.select().where(Run.parent << ids, Run.position.is_null()):
            if step.parent and step.parent_attempt == chains[step.parent].attempt:
                steps[step.parent][step.step] = step
    return [_info(run, steps.get(run.id)) for run in runs]


def info_with_items(run: Run, now: float) -> RunInfo:
    (info,) = infos([run])
    if info.steps is None:
        return replace(info, items=items_info(run, now))
    items = {row.step: items_info(row, now) for row in steps_of(run)}
    return replace(info, steps=[replace(step, items=items.get(step.name)) for step in info.steps])


def _info(run: Run, rows: Mapping[str | None, Run] | None) -> RunInfo:
    steps = None if rows is None else [_step_info(name, rows.get(name)) for name in run.definition.steps]
    return RunInfo(
        id=run.id,
        job=run.owner,
        step=run.step,
        parent=run.parent,
        host=run.host,
        queue=run.queue,
        command=run.definition.command,
        cwd=run.definition.cwd,
        state=run.state,
        exit_code=run.exit_code,
        signal=run.signal,
        reason=run.reason,
        ts_id=run.ts_id,
        attempt=run.attempt,
        due_times=run.times,
        due_at=local(run.due_at),
        started_at=local(run.started_at),
        ended_at=local(run.ended_at),
        duration=run.duration,
        steps=steps,
        key=run.key,
        batch=run.batch,
        position=run.position,
        retried_as=run.retried_as,
        retry_of=run.retry_of,
        params=run.params or {},
        outputs=run.masked_outputs,
        skipped_by=run.skipped_by,
        file=run.file,
        caused_by=run.caused_by,
        item=run.item,
        description=run.definition.description,
        backfill_for=_backfill_for(run),
        waited_for=run.waited_for,
        waited_behind=run.waited_behind,
        open=bool(run.is_open),
    )


def _backfill_for(run: Run) -> datetime | None:
    return datetime.fromtimestamp(run.due_at, zone(run.definition.tz)) if run.origin == Origin.BACKFILL else None


def _step_info(name: str, row: Run | None) -> StepInfo:
    if row is None or row.cause is None:
        return StepInfo(name, NOT_STARTED)
    if row.cause.is_marked:
        outputs = row.masked_outputs
        return StepInfo(name, row.state, row.exit_code, started_by=row.cause.started_by, outputs=outputs)
    return StepInfo(
        name=name,
        state=row.state,
        exit_code=row.exit_code,
        run=row.cause.kept_from or row.id,
        ts_id=row.ts_id,
        started_at=local(row.started_at),
        ended_at=local(row.ended_at),
        duration=row.duration,
        started_by=row.cause.started_by,
        reason=f"attempt {row.attempt - 1} failed, and it will be retried" if row.waits == Waits.RETRY else row.reason,
        outputs=row.masked_outputs,
    )


def attempt_info(attempt: Attempt) -> AttemptInfo:
    return AttemptInfo(
        number=attempt.number,
        state=attempt.state,
        exit_code=attempt.exit_code,
        signal=attempt.signal,
        ts_id=attempt.ts_id,
        started_at=local(attempt.started_at),
        ended_at=local(attempt.ended_at),
        duration=None if attempt.started_at is None else max(0, attempt.ended_at - attempt.started_at),
        cpu_time=attempt.cpu_time,
        peak_memory=attempt.peak_memory,
        output_size=attempt.size,
        output_dropped=attempt.dropped,
    )


def attempts_of(run: int) -> list[AttemptInfo]:
    """Those that have ended, oldest first."""
    facts = [column for column in Attempt._meta.sorted_fields if column is not Attempt.output]
    return [attempt_info(row) for row in Attempt.select(*facts).where(Attempt.run == run).order_by(Attempt.id)]


def labels(runs: Sequence[RunInfo], width: int) -> list[str]:
    """What to call each run in a list. A one-off is told from the others by its place in its batch, key and command."""
    one_offs = [run for run in runs if run.job is None]
    places = list(map(_place_and_key, one_offs))
    room = max(NARROWEST_COMMAND, width - max(map(len, places), default=0))
    commands = tell_apart([command_line(run.command) for run in one_offs], room)
    by_id = {run.id: place + command for run, place, command in zip(one_offs, places, commands, strict=True)}
    return [by_id[run.id] if run.job is None else clip(_job_label(run), max(width, LONGEST_NAME)) for run in runs]


def _place_and_key(run: RunInfo) -> str:
    place = f"{run.batch}#{run.position} " if run.batch else ""
    return f"{place}{clip(printable(run.key), LONGEST_KEY)}: " if run.key else place


def _job_label(run: RunInfo) -> str:
    name = f"{run.job}.{run.step}" if run.step else str(run.job)
    if run.backfill_for:
        name += f" for {run.backfill_for:%Y-%m-%d %H:%M}"
    if run.file:
        name += f" {printable(run.file.rpartition('/')[2])}"
    if run.caused_by:
        name += f" after {run.caused_by}"
    return f"{name} {assignments(run.params)}".rstrip()


def assignments(values: Mapping[str, str]) -> str:
    """As one would write them in a shell."""
    return " ".join(f"{name}={command_line([value])}" for name, value in values.items())
