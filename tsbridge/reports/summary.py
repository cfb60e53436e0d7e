"""Totals the history for each job and each batch, for `history --summary`."""

from collections import Counter
from dataclasses import dataclass, field

from peewee import fn

from tsbridge.db import lookup
from tsbridge.db.models import Run
from tsbridge.db.reads import find_stats
from tsbridge.db.selection import Selection
from tsbridge.db.statements import tuples
from tsbridge.monitor.alerts.durations import usual_duration
from tsbridge.reports.history import RunInfo, infos
from tsbridge.states import FAILURES, State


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
    group = (Run.host, Run.job, Run.batch, Run.state)
    figures = (fn.SUM(Run.times), fn.SUM(duration), fn.MAX(duration), fn.MAX(Run.id))
    for conditions in selection.parts():
        query = Run.select(*group, *figures).where(*conditions).group_by(*group)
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
