"""The two faces of `status`: a screen for people, and metrics for Prometheus."""

import locale
import sys
import textwrap
import time
from collections.abc import Iterator

from tsbridge.cli import screen
from tsbridge.jobs import policies
from tsbridge.jobs.definitions import Spec
from tsbridge.text import clip, counted, printable


def lines(report: Spec, room: int) -> list[str]:
    """The verdict first. On a terminal, the jobs that are well give way to keep it within `room` lines."""
    queues = [
        [
            queue["name"] + " (paused)" * queue["paused"],
            f"{queue['running']} of {queue['slots']}",
            f"{queue['waiting']:,}",
        ]
        for queue in report["queues"]
    ]
    work = [
        [run["id"], clip(run["name"], 60), screen.state(run["state"]), _since(run), run["why"]]
        for run in report["running"] + report["waiting"]
    ]
    more = report["waiting_count"] - len(report["waiting"])
    top = [
        list(_verdict(report)),
        screen.table(["QUEUE", "RUNNING", "WAITING"], queues, flexible=0),
        screen.table(["RUN", "WHAT", "STATE", "FOR", "WHY"], work, flexible=1)
        + [f"and {more:,} more waiting"] * (more > 0),
    ]
    jobs = sorted(report["jobs"], key=lambda job: not job["failures"])
    shown = max(5, len(report["failing"]), room - sum(len(block) + 1 for block in top if block) - 4)
    rows = [[job["name"], _recent(job["recent"]), _last(job["last"]), _next(job)] for job in jobs[:shown]]
    if report["one_offs"]["last"]:
        rows.append(["(one-offs)", _recent(report["one_offs"]["recent"]), _last(report["one_offs"]["last"]), ""])
    bottom = screen.table(["JOB", "RECENT", "LAST", "NEXT"], rows, flexible=0) or [
        "No jobs yet: see `tsbridge add --help`."
    ]
    bottom += [f"and {len(jobs) - shown:,} more, none failing (--all lists them)"] * (len(jobs) > shown)
    return [line for block in (*top, bottom) if block for line in (*block, "")][:-1]


def _verdict(report: Spec) -> Iterator[str]:
    loud = [f"!! {problem}" for problem in report["problems"]]
    if failing := report["failing"]:
        verb = "is" if len(failing) == 1 else "are"
        loud.append(f"{counted(len(failing), 'job')} {verb} failing: {clip(', '.join(failing), 55)}")
    if number := report["failed_one_off"]:
        loud.append(f"A one-off failed within the last day: see `tsbridge show {number}`.")
    for text in loud:
        for line in textwrap.wrap(printable(text), screen.size().columns, subsequent_indent="   "):
            yield screen.paint((line, "red"), bold=True).coloured
    tick = (
        f"The last tick on {report['host']} was {screen.ago(report['last_tick'])} ago." if report["last_tick"] else ""
    )
    if not loud:
        yield f"{screen.paint(('All is well.', 'green'), bold=True).coloured} {tick}"
    elif report["ticking"]:
        yield tick


def _since(run: Spec) -> str:
    return screen.ago(run["since"]) if run["since"].timestamp() <= time.time() else ""


def _recent(states: list[str]) -> screen.Painted:
    good, bad = "✓✗" if sys.stdout.isatty() and "UTF" in locale.setlocale(locale.LC_CTYPE).upper() else ".x"
    marks = [good if state == "succeeded" else bad if state in policies.FAILURES else "-" for state in states]
    return screen.paint(*zip(marks, map(screen.COLOURS.get, states), strict=True))


def _last(last: Spec | None) -> str:
    if not last:
        return "not run yet"
    code = f" ({last['exit_code']})" if last["state"] == "failed" else ""
    return screen.state(last["state"], f"{last['state']}{code} {screen.ago(last['ended_at'])} ago")


def _next(job: Spec) -> str:
    if job["paused"] or job["standby"]:
        return "paused" if job["paused"] else "cron still runs it"
    return screen.ahead(job["next_due"]) if job["next_due"] else "when asked"


def metrics(report: Spec) -> Iterator[str]:
    """Names of jobs and queues need no escaping: they have only letters, digits and _ . -"""
    jobs = {f'{{job_name="{job["name"]}"}}': job for job in report["jobs"]}
    queues = {f'{{queue="{queue["name"]}"}}': queue for queue in report["queues"]}
    tick = {"": report} if report["last_tick"] else {}
    families = [
        ("tick_age_seconds", "Time since the last tick.", tick, lambda r: time.time() - r["last_tick"].timestamp()),
        ("problems", "Loud lines in status.", {"": report}, lambda r: len(r["problems"])),
        (
            "job_last_success_timestamp_seconds",
            "When the job last succeeded, or 0.",
            jobs,
            lambda j: j["last_success"].timestamp() if j["last_success"] else 0,
        ),
        (
            "job_last_duration_seconds",
            "How long its last run took.",
            jobs,
            lambda j: j["last"] and j["last"]["duration"],
        ),
        ("job_consecutive_failures", "Its failures since it last succeeded.", jobs, lambda j: j["failures"]),
        ("job_failures_total", "Its failures since it was defined.", jobs, lambda j: j["total_failures"]),
        ("queue_waiting_runs", "Runs that are due and have not started.", queues, lambda q: q["waiting"]),
        ("queue_running_runs", "Commands that are running.", queues, lambda q: q["running"]),
        ("queue_slots", "Commands that may run at once.", queues, lambda q: q["slots"]),
    ]
    for name, meaning, subjects, measure in families:
        yield f"# HELP tsbridge_{name} {meaning}"
        yield f"# TYPE tsbridge_{name} {'counter' if name.endswith('_total') else 'gauge'}"
        for labels, subject in subjects.items():
            if (value := measure(subject)) is not None:  # type: ignore[no-untyped-call]
                yield f"tsbridge_{name}{labels} {round(value, 3)}"
