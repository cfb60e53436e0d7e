"""A status in the Prometheus text format. Each series names its home, since several users may share an exporter."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tsbridge.reports.status import Status
from tsbridge.text import printable


class Family(NamedTuple):
    name: str
    meaning: str
    values: Mapping[str, float | None]  # by the labels that follow the home's


def metrics_of_trouble(home: str) -> str:
    """For when there is no status to be had."""
    return "".join(_lines(_verdict(False), home))


def metrics_of(status: Status, home: str) -> str:
    tick_age = (status.time - status.last_tick).total_seconds() if status.last_tick else None
    # The names of jobs and queues need no escaping: they have only letters, digits and _ . -
    jobs = [(f',job_name="{job.name}"', job) for job in status.jobs]
    queues = [(f',queue="{queue.name}"', queue) for queue in status.queues]
    families = [
        _verdict(status.ok),
        Family(
            "last_tick_timestamp_seconds",
            "When the last tick was, or 0.",
            {"": status.last_tick.timestamp() if status.last_tick else 0},
        ),
        Family("tick_age_seconds", "Time since the last tick.", {"": tick_age}),
        Family("problems", "Loud lines in status.", {"": len(status.problems)}),
        Family("overdue_runs", "Runs that are overdue.", {"": len(status.overdue)}),
        Family(
            "job_last_success_timestamp_seconds",
            "When the job last succeeded, or 0.",
            {label: job.last_success.timestamp() if job.last_success else 0 for label, job in jobs},
        ),
        Family(
            "job_last_duration_seconds",
            "How long its last run took.",
            {label: job.last.duration for label, job in jobs if job.last},
        ),
        Family(
            "job_consecutive_failures",
            "Its failures since it last succeeded.",
            {label: job.failures for label, job in jobs},
        ),
        Family(
            "job_failures_total",
            "Its failures since it was defined.",
            {label: job.total_failures for label, job in jobs},
        ),
        Family(
            "queue_waiting_runs",
            "Runs that are due and have not started.",
            {label: queue.waiting for label, queue in queues},
        ),
        Family("queue_running_runs", "Commands that are running.", {label: queue.running for label, queue in queues}),
        Family("queue_slots", "Commands that may run at once.", {label: queue.slots for label, queue in queues}),
    ]
    return "".join(line for family in families for line in _lines(family, home))


def _verdict(ok: bool) -> Family:
    return Family("ok", "1 if status says that all is well, or else 0.", {"": int(ok)})


def _lines(family: Family, home: str) -> Iterator[str]:
    name = f"tsbridge_{family.name}"
    path = printable(home).replace("\\", "\\\\").replace('"', '\\"')
    yield f"# HELP {name} {family.meaning}\n"
    yield f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for labels, value in family.values.items():
        if value is not None:
            yield f'{name}{{home="{path}"{labels}}} {round(value, 3)}\n'
