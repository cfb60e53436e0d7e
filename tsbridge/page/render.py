"""Puts the page together. All users' text goes through the templates, which escape it."""

import json
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from hashlib import sha256
from itertools import islice
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from tsbridge.db.models import Host, Job
from tsbridge.forecasting.forecast import forecast
from tsbridge.forecasting.playback import name_of
from tsbridge.home import Home
from tsbridge.monitor.health import verdict as health
from tsbridge.monitor.health.conditions import Condition
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.page import listing, past
from tsbridge.page.axis import Axis
from tsbridge.page.collisions import collisions
from tsbridge.page.details import Reader
from tsbridge.page.job_table import job_rows
from tsbridge.page.timeline import QueueLanes, Timeline
from tsbridge.page.tones import SIGNS, WORDS, Tone, tone_of
from tsbridge.reports.failures import OpenFailures
from tsbridge.reports.history import assignments
from tsbridge.reports.status import RunStatus, Status, status_of
from tsbridge.text import clip, counted, printable, size_in_words, span

TEMPLATES = Path(__file__).with_name("templates")
LARGEST_PAGE = 1_900_000  # bytes; the details of runs get what the rest leaves
LEAST_FOR_DETAILS = 100_000
MOST_DUE_TIMES = 20_000
MOST_DETAILED = 300
MOST_PRESENT = 12
UNFOLDED_FAILING = 6  # the jobs and batches whose open failures are shown at first
MOST_FAILING = 50
RUNS_GO_HERE = Markup("<!-- runs -->")


def render(home: Home, host: Host, axis: Axis, no_output: bool) -> str:
    work = Snapshot(host.name, axis.now)
    verdict = health.assess(home, host, axis.now)
    status = status_of(home, host, work, verdict)
    problems = [*verdict.found, *verdict.failures]
    if no_output:
        status = _without_output(status)
        problems = [replace(problem, text=problem.brief) for problem in problems]
    troubled = _troubled(status, verdict)

    queue_of_job = {job.name: job.queue for job in status.jobs}
    ended = past.ended_since(host.name, axis.since, axis.now, queue_of_job, set(verdict.failing))
    timeline = Timeline(axis)
    timeline.add_past(ended)
    timeline.add_running(work.running)
    ahead = forecast(host.name, axis.now, axis.until, MOST_DUE_TIMES)
    timeline.add_forecast(ahead)
    queues = timeline.by_queue(status.queues, troubled)
    present = _present(status)
    failing = status.open_failures
    unfolded = [failure.run for group in failing[:UNFOLDED_FAILING] for failure in group.latest]

    reader = Reader(home, work, no_output)
    templates = _templates(axis)
    templates.globals.update(program=reader.program, no_output=no_output)
    script = (TEMPLATES / "page.js").read_text(encoding="utf-8")
    page = templates.get_template("page.html").render(
        status=status,
        headline=_headline(verdict),
        problems=problems,
        failing=(failing[:UNFOLDED_FAILING], failing[UNFOLDED_FAILING:MOST_FAILING], failing[MOST_FAILING:]),
        details={run.id: run for run in reader.of_runs(unfolded, with_steps=False)},
        totals=_totals(ended, status),
        axis=axis,
        queues=queues,
        collisions=collisions(ahead),
        present=present,
        jobs=job_rows(status, troubled),
        runs_go_here=RUNS_GO_HERE,
        style=Markup((TEMPLATES / "page.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )

    batches = {each.batch for each in ended if each.batch and each.name == name_of(None, each.batch)}
    listed = listing.listed(host.name, [job.name for job in status.jobs], batches)
    lines = listing.lines({*listing.linked_from(page), *listed})
    room = max(LEAST_FOR_DETAILS, LARGEST_PAGE - len(page.encode()) - len(json.dumps(lines)))
    wanted = _most_wanted_first(problems, present, status, queues)
    dialogs = []
    for run in islice(reader.of_runs(wanted), MOST_DETAILED):
        dialog = templates.get_template("run.html").render(run=run)
        room -= len(dialog.encode())
        if room < 0:
            break
        dialogs.append(dialog)
    lines |= listing.lines(listing.linked_from("".join(dialogs)) - lines.keys())
    dialogs.append(templates.get_template("lists.html").render(lines=lines))
    return page.replace(RUNS_GO_HERE, "".join(dialogs))


def _troubled(status: Status, verdict: health.Verdict) -> set[str]:
    """The names of the jobs and lanes that the verdict complains of."""
    unreadable = Job.select(Job.name).where(Job.watches, Job.trouble.is_null(False), Job.host == status.host)
    return {
        *(name_of(group.job, group.batch) for group in status.open_failures),
        *(run.owner for cause in verdict.overdue for run in cause.late if run.owner),
        *(job.name for job in unreadable),
    }


def _headline(verdict: health.Verdict) -> str:
    if verdict.ok:
        return "All is well"
    count = len(verdict.found) + len(verdict.failing)
    if verdict.failed_one_off:
        count += 1
    return "1 thing needs attention" if count == 1 else f"{count:,} things need attention"


def _without_output(status: Status) -> Status:
    def private(run: RunStatus) -> RunStatus:
        why = run.brief_reason
        return replace(run, name=run.name if run.job else f"one-off {run.id}", why=why)

    def private_failures(group: OpenFailures) -> OpenFailures:
        latest = [replace(each, file=None, params={}, variables=[], key=None, command=None) for each in group.latest]
        return replace(group, latest=latest)

    return replace(
        status,
        open_failures=list(map(private_failures, status.open_failures)),
        running=list(map(private, status.running)),
        waiting=list(map(private, status.waiting)),
        holds=[replace(hold, reason=None) for hold in status.holds],
    )


def _present(status: Status) -> list[RunStatus]:
    """A batch has one line for all its runs."""
    return [run for run in (*status.running, *status.waiting) if run.batch is None][:MOST_PRESENT]


def _totals(ended: list[past.Stretch], status: Status) -> Counter[Tone]:
    counts: Counter[Tone] = Counter()
    for stretch in ended:
        if stretch.chain_job is None:
            counts[stretch.tone] += stretch.count
    counts[Tone.LIVE] = sum(queue.running for queue in status.queues)
    counts[Tone.WAITING] = sum(queue.waiting for queue in status.queues)
    return counts


def _most_wanted_first(
    problems: list[Condition], present: list[RunStatus], status: Status, queues: list[QueueLanes]
) -> Iterator[int]:
    """The runs that the page links to. What went wrong comes before what went well."""
    marks = [mark for group in queues for lane in (*group.lanes, *group.folded) for mark in lane.marks]
    marks.sort(key=lambda mark: mark.left, reverse=True)
    urgent = [mark.run for mark in marks if mark.run and mark.tone in (Tone.BAD, Tone.LIVE)]
    yield from (problem.run for problem in problems if problem.run)
    yield from (group.latest[0].run for group in status.open_failures)
    yield from (run.id for run in present)
    yield from (failure.run for group in status.open_failures for failure in group.latest)
    yield from urgent[:150]
    yield from (job.last.run for job in status.jobs if job.last)
    yield from urgent
    yield from (mark.run for mark in marks if mark.run and mark.tone == Tone.CLOSED)
    yield from (mark.run for mark in marks if mark.run)


def _templates(axis: Axis) -> Environment:
    def clock(moment: datetime | float | None) -> str:
        if moment is None:
            return ""
        return axis.clock(moment.timestamp() if isinstance(moment, datetime) else moment)

    templates = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        optimized=False,  # it costs more than it saves, for templates that are compiled each time
        finalize=_visible,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(
        assignments=assignments,
        clip=clip,
        clock=clock,
        counted=counted,
        number="{:,}".format,
        sign=lambda state: SIGNS[tone_of(state)],
        size=lambda size: "" if size is None else size_in_words(size),
        sort_key=_sort_key,
        span=lambda length: "" if length is None else span(length),
        tone=tone_of,
        with_code=_with_code,
        with_links=_with_links,
    )
    templates.globals.update(bare_result=listing.bare_result, name_of=name_of, words_of_tones=WORDS)
    return templates


def _visible(value: object) -> object:
    """Control characters, and bytes that are not UTF-8, are written as escapes."""
    if type(value) is not str or value.isprintable():
        return value
    return "\n".join(printable(line, keep="\t") for line in value.split("\n"))


def _sort_key(value: datetime | float | None) -> str:
    """Whole numbers, which the script compares by value."""
    if value is None:
        return ""
    return str(round(value.timestamp() if isinstance(value, datetime) else value * 1000))


def _with_code(text: str) -> Markup:
    """The verdict has its commands between backticks."""
    parts = printable(text).split("`")
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if place % 2 else _with_links(part) for place, part in enumerate(parts))


def _with_links(text: str) -> Markup:
    """Escape the text, and make a link of each "run 17" in it."""
    return Markup(re.sub(r"\brun ([0-9]+)\b", r'<a href="#run-\1">\g<0></a>', str(escape(_visible(text)))))
