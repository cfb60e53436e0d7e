"""Makes a one-line summary of each run that the page links to, for the page's script to display."""

import re
from collections.abc import Collection, Iterable, Iterator
from time import localtime, strftime
from typing import NamedTuple

from peewee import ModelSelect, chunked

from tsbridge import sizes
from tsbridge.db import tuned
from tsbridge.db.models import IS_WHOLE, Run
from tsbridge.forecasting.playback import name_of
from tsbridge.page.tones import Tone, tone_of_run
from tsbridge.states import FAILURES, State
from tsbridge.text import span, stamp

MOST_OF_A_JOB = 20
MOST_OF_ALL_JOBS = 1500
MOST_OF_A_BATCH = 100
MOST_OF_ALL_BATCHES = 1000
# A run's definition is slow to read, and no line needs it.
COLUMNS = (
    *(Run.id, Run.job, Run.chain_job, Run.step, Run.parent, Run.batch, Run.position),
    *(Run.state, Run.exit_code, Run.signal, Run.due_at, Run.started_at, Run.ended_at, Run.is_open),
)


class ListedRun(NamedTuple):
    """The script knows the fields by their order."""

    lane: str
    part: str  # the step, or the number in a batch
    tone: str
    result: str
    time: str
    took: str
    is_step: bool


def zoned(time: float) -> str:
    return f"{stamp(time)} {strftime('%Z', localtime(time))}"


def bare_result(state: str, code: int | None, signal: int | None) -> str:
    """It makes no guess at the cause."""
    if state == State.FAILED and signal:
        return f"{state}, signal {signal}"
    if state == State.FAILED and code is not None:
        return f"{state}, exit code {code}"
    return str(state)


def linked_from(html: str) -> set[int]:
    return set(map(int, re.findall(r'href="#run-(\d+)"', html)))


def listed(host: str, jobs: Collection[str], batches: Collection[str]) -> Iterator[int]:
    """The latest runs of each job, and the failures and latest runs of each batch."""
    for job in jobs:
        most = min(MOST_OF_A_JOB, max(1, MOST_OF_ALL_JOBS // len(jobs)))
        yield from (number for (number,) in tuned.LATEST_IDS.tuples(host=host, job=job, limit=most))
    newest = Run.select(Run.id).where(Run.host == host).order_by(Run.id.desc())
    for batch in batches:
        most = min(MOST_OF_A_BATCH, MOST_OF_ALL_BATCHES // len(batches))
        yield from _ids(newest.where(Run.batch == batch, Run.state << FAILURES), most)
        yield from _ids(newest.where(Run.batch == batch, IS_WHOLE), MOST_OF_A_JOB)


def _ids(query: "ModelSelect[Run]", most: int) -> list[int]:
    return [run.id for run in query.limit(max(1, most))]


def lines(numbers: Iterable[int]) -> dict[int, ListedRun]:
    runs = (run for part in chunked(numbers, sizes.IDS_AT_ONCE) for run in Run.select(*COLUMNS).where(Run.id << part))
    return {run.id: _line(run) for run in runs}


def _line(run: Run) -> ListedRun:
    tone = tone_of_run(run)
    result = bare_result(run.state, run.exit_code, run.signal)
    return ListedRun(
        lane=name_of(run.owner, run.batch),
        part=run.step or (f"number {run.position}" if run.position else ""),
        tone=tone,
        result=f"{result} (closed)" if tone == Tone.CLOSED else result,
        time=zoned(run.started_at or run.due_at),
        took="" if run.duration is None else span(run.duration),
        is_step=run.step is not None,
    )
