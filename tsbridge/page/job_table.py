"""The rows of the table of jobs."""

from collections.abc import Sequence
from dataclasses import dataclass

from tsbridge.db.alert_models import JobStats
from tsbridge.db.models import Job
from tsbridge.jobs import schedules
from tsbridge.monitor.alerts.durations import usual_duration
from tsbridge.reports.status import JobStatus, Status
from tsbridge.states import FAILURES
from tsbridge.text import zone

TREND_WIDTH = 64
TREND_HEIGHT = 16


@dataclass(frozen=True)
class JobRow:
    status: JobStatus
    description: str | None
    schedule: str
    usual: float | None
    durations: Sequence[float]  # of its latest successes, oldest first
    is_troubled: bool

    @property
    def recent_failures(self) -> int:
        return sum(1 for state in self.status.recent if state in FAILURES)

    @property
    def trend(self) -> str:
        """The points of a line. Its scale begins at zero, so that a steady job looks steady."""
        # Differences of well under a second say nothing about a job.
        top = max(*self.durations, 1)
        heights = [round(TREND_HEIGHT * (1 - duration / top)) for duration in self.durations]
        if len(heights) == 1:
            heights *= 2
        return " ".join(f"{TREND_WIDTH * n // (len(heights) - 1)},{height}" for n, height in enumerate(heights))


def job_rows(status: Status, troubled: set[str]) -> list[JobRow]:
    """Those in trouble come first."""
    definitions = {job.name: job.definition for job in Job.select().where(Job.host == status.host)}
    rows = JobStats.select(JobStats.subject, JobStats.durations).where(JobStats.host == status.host)
    all_stats = {stats.subject: stats for stats in rows}
    on_host = status.time.astimezone(zone(None))
    host_zone = None if on_host.tzname() == status.time.tzname() else f"the host's zone, {on_host:%Z}"
    found = []
    for job in sorted(status.jobs, key=lambda job: job.name not in troubled):
        if definition := definitions.get(job.name):
            stats = all_stats.get(job.name)
            durations = stats.durations if stats else None
            schedule = schedules.describe(definition, host_zone)
            usual = usual_duration(stats)
            found.append(JobRow(job, definition.description, schedule, usual, durations or [], job.name in troubled))
    return found
