"""A status in the Prometheus text format."""

from collections.abc import Iterator, Mapping

from tsbridge.reports.status import Status


def metrics_of_trouble() -> str:
    """For when there is no status to be had."""
    return "".join(f"{line}\n" for line in _verdict(False))


def metrics_of(status: Status) -> str:
    tick_age = (status.time - status.last_tick).total_seconds() if status.last_tick else None
    # The names of jobs and queues need no escaping: they have only letters, digits and _ . -
    jobs = [(f'{{job_name="{job.name}"}}', job) for job in status.jobs]
    queues = [(f'{{queue="{queue.name}"}}', queue) for queue in status.queues]
    families = [
        _verdict(status.ok),
        _family(
            "last_tick_timestamp_seconds",
            "When the last tick was, or 0.",
            {"": status.last_tick.timestamp() if status.last_tick else 0},
        ),
        _family("tick_age_seconds", "Time since the last tick.", {"": tick_age}),
        _family("problems", "Loud lines in status.", {"": len(status.problems)}),
        _family("overdue_runs", "Runs that are overdue.", {"": len(status.overdue)}),
        _family(
            "job_last_success_timestamp_seconds",
            "When the job last succeeded, or 0.",
            {label: job.last_success.timestamp() if job.last_success else 0 for label, job in jobs},
        ),
        _family(
            "job_last_duration_seconds",
            "How long its last run took.",
            {label: job.last.duration for label, job in jobs if job.last},
        ),
        _family(
            "job_consecutive_failures",
            "Its failures since it last succeeded.",
            {label: job.failures for label, job in jobs},
        ),
        _family(
            "job_failures_total",
            "Its failures since it was defined.",
            {label: job.total_failures for label, job in jobs},
        ),
        _family(
            "queue_waiting_runs",
            "Runs that are due and have not started.",
            {label: queue.waiting for label, queue in queues},
        ),
        _family("queue_running_runs", "Commands that are running.", {label: queue.running for label, queue in queues}),
        _family("queue_slots", "Commands that may run at once.", {label: queue.slots for label, queue in queues}),
    ]
    return "".join(f"{line}\n" for family in families for line in family)


def _verdict(ok: bool) -> Iterator[str]:
    return _family("ok", "1 if status says that all is well, or else 0.", {"": int(ok)})


def _family(name: str, meaning: str, values: Mapping[str, float | None]) -> Iterator[str]:
    yield f"# HELP tsbridge_{name} {meaning}"
    yield f"# TYPE tsbridge_{name} {'counter' if name.endswith('_total') else 'gauge'}"
    for labels, value in values.items():
        if value is not None:
            yield f"tsbridge_{name}{labels} {round(value, 3)}"
