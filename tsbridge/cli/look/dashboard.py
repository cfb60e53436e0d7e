"""Lays out the output of `status`: the verdict first, and then as many tables as fit."""

import locale
import os
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from tsbridge.cli import screen
from tsbridge.reports.failures import OpenFailure, OpenFailures
from tsbridge.reports.history import assignments
from tsbridge.reports.status import JobStatus, LastResult, QueueStatus, RunStatus, Status
from tsbridge.states import FAILURES, State
from tsbridge.text import printable, span, tell_apart

if TYPE_CHECKING:
    from tsbridge.db.batches import BatchProgress

FEW_ROWS = 3
OF_A_BATCH = 2  # waiting runs of a batch, which has its own line
LONGEST_NAME = 60
SHORTEST_NAME = 24
OTHER_COLUMNS = 27  # what a run's id, state and time take, with the gaps


@dataclass
class Panel:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    flexible: int = 0
    unread: int = 0  # the rows that the status only counts
    shown: int = 0

    @property
    def height(self) -> int:
        """With the empty line above it, its header, and the line that says what is left out."""
        is_whole = self.shown == len(self.rows) and not self.unread
        return self.shown + 2 if is_whole else self.shown + 3

    def lines(self) -> list[str]:
        if self.shown == len(self.rows) - 1 and not self.unread:
            self.shown += 1  # the row takes no more room than saying that it is left out
        lines = ["", *screen.table(self.header, self.rows[: self.shown], self.flexible)]
        hidden = len(self.rows) - self.shown
        if hidden:
            lines.append(f"and {hidden + self.unread:,} more (see --all)")
        elif self.unread:
            lines.append(f"and {self.unread:,} more waiting")
        return lines


def lines(status: Status, room: int) -> list[str]:
    """At most `room` lines."""
    top = _verdict(status, room=max(2, room // 2))
    bottom = [] if status.jobs or status.one_offs.last else ["", "No jobs yet: see `tsbridge add --help`."]
    sections = [section for section in _sections(status, room) if section.rows]
    _fit(sections, room - len(top) - len(bottom))
    whole = [*top, *(line for section in sections for line in section.lines()), *bottom]
    if len(whole) > room:
        whole = [line for line in whole if line]
    if len(whole) > room:
        whole[max(1, room - 1)] = "... (see --all)"
    return whole[:room]


def _fit(sections: list[Panel], room: int) -> None:
    """The longest tables give way first. Where that leaves them too short, the empty lines go instead."""
    for section in sections:
        section.shown = max(1, min(len(section.rows), room))
    while sections:
        longest = max(sections, key=lambda section: section.shown)
        height = sum(section.height for section in sections)
        if longest.shown <= FEW_ROWS:
            height -= len(sections)
        if height <= room or longest.shown == 1:
            return
        longest.shown -= 1


def _verdict(status: Status, room: int) -> list[str]:
    tick = ""
    if status.last_tick and status.ticking:
        tick = f"The last tick on {status.host} was {screen.ago(status.last_tick, status.time)} ago."
    if status.ok:
        first, *rest = _wrapped(f"All is well. {tick}")
        verdict, stop, after = first.partition(".")
        found = [screen.paint((verdict + stop, "green"), bold=True).coloured + after, *rest]
    else:
        found = [*_problems(status, room), *_wrapped(tick)]
    for warning in status.warnings:
        found += [screen.paint((line, "yellow")).coloured for line in _wrapped(warning)]
    return found


def _problems(status: Status, room: int) -> list[str]:
    found: list[str] = []
    for place, text in enumerate(status.verdict):
        wrapped = _wrapped(f"!! {text}" if text in status.problems else text)
        if found and len(found) + len(wrapped) > room:
            found.append(f"and {len(status.verdict) - place:,} more (see --all)")
            break
        found += wrapped
    return [screen.paint((line, "red"), bold=True).coloured for line in found]


def _wrapped(text: str) -> list[str]:
    """textwrap counts characters, so text with wide ones is wrapped more narrowly until it fits."""
    columns = screen.size().columns
    for width in range(columns, 3, -1):
        wrapped = textwrap.wrap(printable(text), width, subsequent_indent="   ", break_on_hyphens=False)
        if all(screen.width(line) <= columns for line in wrapped):
            return wrapped
    return [screen.cut(printable(text), columns)]


def _sections(status: Status, room: int) -> list[Panel]:
    now = status.time
    holds = [[hold.what, _end(hold.until, now), hold.reason] for hold in status.holds]
    waiting = _few_of_each_batch(status.waiting)
    runs = _runs([*status.running, *waiting], now)
    unread = status.waiting_count - len(waiting)
    jobs = [_job(job, now) for job in sorted(status.jobs, key=lambda job: not job.failures)]
    if status.one_offs.last:
        jobs.append(["(one-offs)", _recent(status.one_offs.recent), _last(status.one_offs.last, now), ""])
    batch_header = ["BATCH", "DONE", "FAILED", "RUNNING", "WAITING", "TIME LEFT"]
    share = room // 3 // max(1, len(status.open_failures))  # so that one job's failures do not hide another's
    failed = [row for each in status.open_failures for row in _failures(each, share)]
    return [
        Panel(["FAILED", "WHAT", "RESULT", "TO MEND IT"], failed, flexible=1),
        Panel(["HELD BACK", "UNTIL", "REASON"], holds, flexible=2),
        Panel(["QUEUE", "RUNNING", "WAITING"], [_queue(queue) for queue in status.queues]),
        Panel(batch_header, [_batch(batch) for batch in status.batches]),
        Panel(["RUN", "WHAT", "STATE", "FOR", "WHY"], runs, flexible=1, unread=max(0, unread)),
        Panel(["JOB", "RECENT", "LAST", "NEXT"], jobs),
    ]


def _failures(failed: OpenFailures, room: int) -> list[list[object]]:
    """Several have a first row for them all, and then as many as there is room for."""
    name = failed.job or (failed.batch and f"batch {failed.batch}")
    if failed.count == 1:
        return [_failure(failed.latest[0], f"{name or ''} {_work(failed.latest[0])}".strip())]
    remedy = f"tsbridge {failed.remedy or 'history --open'}"
    rows: list[list[object]] = [["", name or "one-offs", f"{failed.count:,} runs", remedy]]
    shown = failed.latest if failed.count < room else failed.latest[: max(0, room - 2)]
    rows += [_failure(each, f"  {_work(each)}") for each in shown]
    if shown and len(shown) < failed.count:
        rows.append(["", f"  and {failed.count - len(shown):,} more", "", "tsbridge history --open"])
    return rows


def _failure(failure: OpenFailure, what: str) -> list[object]:
    has_code = failure.state == State.FAILED and failure.exit_code is not None
    result = screen.state(failure.state, f"exit {failure.exit_code}" if has_code else failure.state)
    remedy = f"(run {failure.retry} is at it)" if failure.retry else f"tsbridge {failure.remedy}"
    return [failure.run, what, result, remedy]


def _work(failure: OpenFailure) -> str:
    words = [
        failure.due_at and f"for {failure.due_at:%Y-%m-%d %H:%M}",
        os.path.basename(failure.file or ""),
        assignments(failure.params),
        failure.variables and f"with {', '.join(failure.variables)}",
        failure.key and f"{failure.key}:",
        failure.command,
    ]
    return " ".join(str(word) for word in words if word)


def _end(until: datetime | None, now: datetime) -> str:
    return screen.ahead(until, now) if until else "further notice"


def _queue(queue: QueueStatus) -> list[object]:
    name = f"{queue.name} (paused)" if queue.paused else queue.name
    return [name, f"{queue.running} of {queue.slots}", f"{queue.waiting:,}"]


def _batch(batch: "BatchProgress") -> list[object]:
    failed = screen.paint((f"{batch.failed:,}", "red" if batch.failed else None))
    left = "not known yet" if batch.time_left is None else f"about {span(batch.time_left)}"
    return [batch.name, f"{batch.done:,} of {batch.total:,}", failed, batch.running, f"{batch.waiting:,}", left]


def _few_of_each_batch(waiting: list[RunStatus]) -> list[RunStatus]:
    counts: Counter[str | None] = Counter()
    few = []
    for run in waiting:
        counts[run.batch] += 1
        if run.batch is None or counts[run.batch] <= OF_A_BATCH:
            few.append(run)
    return few


def _runs(runs: list[RunStatus], now: datetime) -> list[list[object]]:
    """Where room is short, a reason only names the run in the way."""
    room = screen.size().columns - OTHER_COLUMNS
    reasons = [run.why or "" for run in runs]
    if max(map(len, reasons), default=0) > room - SHORTEST_NAME:
        reasons = [run.brief_reason or run.why or "" for run in runs]
    room -= max(map(len, reasons), default=0)
    names = _names(runs, min(LONGEST_NAME, max(SHORTEST_NAME, room)))
    return [
        [run.id, name, screen.state(run.state), _since(run, now), reason]
        for run, name, reason in zip(runs, names, reasons, strict=True)
    ]


def _names(runs: list[RunStatus], width: int) -> list[str]:
    """One-offs are told apart by their place in their batch, and by where their commands differ."""
    places = [f"#{run.position} " if run.batch else "" for run in runs]
    names = tell_apart([run.name for run in runs], width - max(map(len, places), default=0))
    return [screen.cut(place + name, width) for place, name in zip(places, names, strict=True)]


def _since(run: RunStatus, now: datetime) -> str:
    return screen.ago(run.since, now) if run.since and run.since <= now else ""


def _job(job: JobStatus, now: datetime) -> list[object]:
    if job.attempt:
        last: str = screen.paint((f"retrying (attempt {job.attempt})", "yellow"))
    elif job.last:
        last = _last(job.last, now)
    else:
        last = "running" if job.running else "not run yet"
    return [job.name, _recent(job.recent), last, job.instead_of_next or _next(job, now)]


def _next(job: JobStatus, now: datetime) -> str:
    return screen.ahead(job.next_due, now) if job.next_due else ""


def _recent(states: Sequence[str]) -> screen.Painted:
    shows_unicode = sys.stdout.isatty() and "UTF" in locale.setlocale(locale.LC_CTYPE).upper()
    good, bad = "✓✗" if shows_unicode else ".x"
    signs: dict[str, str] = {State.SUCCEEDED: good} | dict.fromkeys(FAILURES, bad)
    return screen.paint(*((signs.get(state, "-"), screen.COLOURS.get(state)) for state in states))


def _last(last: LastResult, now: datetime) -> str:
    words = last.state
    if last.state == State.FAILED and last.exit_code is not None:
        words += f" ({last.exit_code})"
    if last.ended_at:
        words += f" {screen.ago(last.ended_at, now)} ago"
    return screen.state(last.state, words)
