"""The next due times of one schedule."""

from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from tsbridge.api.base import Base, When, before_any_fork
from tsbridge.db import lookup
from tsbridge.db.freshness import Need, due_run, jobs_of
from tsbridge.db.models import Job
from tsbridge.errors import InvalidInput
from tsbridge.jobs import schedules, timing, triggers, values
from tsbridge.jobs.definitions import Definition
from tsbridge.text import moment, span, zone

MOST_TIMES = 1_000_000


@dataclass(frozen=True)
class NextTimes:
    schedule: str  # in words
    times: list[datetime]  # in the schedule's zone
    jitter: float  # the seconds by which the job starts after each
    warnings: list[str]
    rests_on: list[str]  # for each job that it comes after: what the first of the times needs of it, in words


class Schedules(Base):
    @before_any_fork()
    def next_times(self, what: str, *, count: int = 5, after: When | None = None, tz: str | None = None) -> NextTimes:
        """The next due times of a cron expression, or of the job with this name."""
        with values.at("count"):
            values.integer(0, MOST_TIMES)(count)
        now = self.home.now()
        scheduled_at = jitter = 0.0
        job = None
        if set(values.string(what)) & set("@* \t"):
            definition = Definition.load({"cron": timing.check_cron(what)})
        else:
            with self._opened() as (_, host):
                job = lookup.find_job(host.name, what)
            definition, scheduled_at = job.definition, job.scheduled_at
            jitter = schedules.jitter_of(job.host, job.name, definition)
        if not definition.has_schedule:
            raise InvalidInput(f"the job {what} has no schedule")
        if tz is not None:
            definition = definition.with_keys(tz=values.zone(tz))
        place = zone(definition.tz)
        due = triggers.of(definition, scheduled_at).due_times(moment(after or "now", now, zone=place))
        times = [datetime.fromtimestamp(time, place) for time in islice(due, count)]
        rests_on = self._rests_on(job, times[0]) if job and times and definition.after else []
        return NextTimes(schedules.describe(definition), times, jitter, schedules.warnings(definition, now), rests_on)

    def _rests_on(self, job: Job, due: datetime) -> list[str]:
        with self._opened():
            run = due_run(job, due.timestamp())
            job_named = jobs_of(job.host)
            return [_in_words(Need(run, name, job_named), due) for name in job.definition.after]


def _in_words(need: Need, due: datetime) -> str:
    def on_the_clock(time: float) -> str:
        return datetime.fromtimestamp(time, due.tzinfo).isoformat()

    name = need.job.name
    if need.due_time is None:
        words = f"a success of {name} after {on_the_clock(need.previous_due_time)}"
        return (
            f"{words}, and all the files that have come by then" if need.with_leaders[-1].definition.on_file else words
        )
    if not triggers.of(need.job.definition).has_times:
        return f"the run of {name} at the latest boot"
    ahead = due.timestamp() - need.due_time
    when = f"{span(ahead)} earlier" if ahead else "with it"
    return f"the run of {name} that is due {when}, at {on_the_clock(need.due_time)}"
