"""Totals the history for each job and each batch, for `history --summary`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from peewee import fn

from tsbridge.db import lookup
from tsbridge.db.backend.dialects import Sqlite
from tsbridge.db.fields import db
from tsbridge.db.models import DAY_OF_END, IS_WHOLE, TOTALLED_BY, Run
from tsbridge.db.reads import find_stats
from tsbridge.db.selection import Selection
from tsbridge.db.statements import tuples
from tsbridge.monitor.alerts.durations import usual_duration
from tsbridge.reports.history import RunInfo, infos
from tsbridge.states import FAILURES, UNFINISHED, State
from tsbridge.text import DAY


@dataclass(frozen=True)
class Summary:
    """Of a job, of a batch, or of the one-offs that are in no batch."""

    host: str
    job: str | None
    batch: str | None
    runs: int
    counts: dict[State, int]  # a row that stands for several missed or skipped due times counts as many
    problems: int
    usual_duration: float | None
    longest_duration: float | None
    last_problem: RunInfo | None


@dataclass
class _Totals:
    counts: Counter[State] = field(default_factory=Counter)
    time_of_successes: float = 0
    longest: float | None = None
    last_problem: int = 0


def summarize(selection: Selection) -> list[Summary]:
    """Jobs come first, by name."""
    totals: dict[tuple[str, str | None, str | None], _Totals] = {}
    duration = Run.ended_at - Run.started_at
    figures = (fn.SUM(Run.times), fn.SUM(duration), fn.MAX(duration), fn.MAX(Run.id))
    for conditions in _parts(selection):
        query = Run.select(Run.host, Run.job, Run.batch, Run.state, *figures).where(*conditions).group_by(*TOTALLED_BY)
        for host, job, batch, state, count, total_time, longest, latest in tuples(query):
            line = totals.setdefault((host, job, batch), _Totals())
            line.counts[state] += int(count)
            if longest is not None:
                line.longest = max(line.longest or 0, longest)
            if state == State.SUCCEEDED:
                line.time_of_successes += total_time or 0
            if state in FAILURES:
                line.last_problem = max(line.last_problem, latest)
    summaries = [_summary(host, job, batch, line) for (host, job, batch), line in totals.items()]
    return sorted(summaries, key=lambda each: (each.job is None, each.job or each.batch or "", each.host))


def _parts(selection: Selection) -> Iterable[Sequence[object]]:
    """All the runs since some time may be very many, so those that have ended are read from an index alone."""
    since = selection.since
    if since is None or selection != Selection(host=selection.host, since=since):
        return selection.parts()
    # These keep SQLite from choosing the index of the ends, and from sorting.
    is_sqlite = isinstance(db.obj, Sqlite)
    ended_at = Run.ended_at + 0 if is_sqlite else Run.ended_at
    host = fn.COALESCE(Run.host, "")
    ended = [since // DAY <= DAY_OF_END, ended_at >= since, Run.ended_at.is_null(False), IS_WHOLE]
    if selection.host:
        ended.append(host == selection.host)
    return [ended, *Selection(host=selection.host, states=UNFINISHED).parts()]


def _summary(host: str, job: str | None, batch: str | None, totals: _Totals) -> Summary:
    usual = usual_duration(find_stats(host, job)) if job else None
    if usual is None and totals.counts[State.SUCCEEDED]:
        usual = totals.time_of_successes / totals.counts[State.SUCCEEDED]
    return Summary(
        host=host,
        job=job,
        batch=batch,
        runs=totals.counts.total(),
        counts=dict(totals.counts),
        problems=sum(totals.counts[state] for state in FAILURES),
        usual_duration=usual,
        longest_duration=totals.longest,
        last_problem=infos([lookup.run_by_id(totals.last_problem)])[0] if totals.last_problem else None,
    )
