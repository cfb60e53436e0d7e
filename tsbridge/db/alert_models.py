"""The tables of alerts, of incidents, and of each job's statistics."""

import json
from dataclasses import astuple, dataclass
from enum import StrEnum
from typing import cast

from peewee import BigIntegerField, BooleanField, CharField, DoubleField, Expression, IntegerField, TextField, fn

from tsbridge.db.fields import Row, _Json, data_column, json_column

LONGEST_SUBJECT = 100
TROUBLE = "trouble "  # begins the cause of each incident that is not overdue work
RESTORED = f"{TROUBLE}restored"
ONE_OFFS = "(one-offs)"  # begins the subject of the one-offs that alert to the same channels


@dataclass(frozen=True)
class LastRun:
    run: int
    state: str
    exit_code: int | None
    ended_at: float | None
    duration: float | None


@dataclass(frozen=True)
class Streak:
    """How often the work of the open failures has failed, and what the operator has been told of them."""

    failures: int = 0
    unreported: int = 0
    alerts: int = 0
    remind_at: float | None = None


def _streak_column() -> "TextField[Streak]":
    return cast("TextField[Streak]", _Json(lambda text: Streak(*json.loads(text)), astuple, None))


class JobStats(Row):
    """What is known of a job, a step or some other subject of alerts. It spares `status` a search of the history."""

    class Meta:
        table_name = "tsbridge_tally"

    host = CharField(100)
    subject = CharField(LONGEST_SUBJECT)  # a job's name, `step_subject`, or something else in brackets
    recent = json_column(list[str])  # states, oldest first
    last = data_column(LastRun)
    last_success = DoubleField(null=True)
    last_failure = BigIntegerField(null=True)  # a run
    total_failures = BigIntegerField(default=0)

    durations = json_column(list[float])  # of its last 20 successes, oldest first

    streak = _streak_column()
    alerted_at = json_column(list[float])  # when its latest failure alerts were raised, which bounds their rate
    review_at = DoubleField(null=True, index=True)  # when it may owe a reminder or a summary

    @property
    def failures(self) -> int:
        return self.streak.failures


def new_stats(host: str, subject: str) -> JobStats:
    """An unsaved row, for a subject of which nothing is known yet."""
    return JobStats(host=host, subject=subject, recent=[], streak=Streak())


def step_subject(chain_job: str, step: str) -> str:
    return f"{chain_job}/{step}"[:LONGEST_SUBJECT]


def is_step_of(chain_job: str) -> Expression:
    """Selects the rows of a chain's steps. LIKE would not do, since it ignores case."""
    return fn.SUBSTR(JobStats.subject, 1, len(chain_job) + 1) == f"{chain_job}/"


class Incident(Row):
    """Something wrong that the operator has been told of. The row goes when its cause does."""

    host = CharField(100)
    cause = CharField(120)
    queue = CharField(32, null=True)
    job = CharField(64, null=True)
    run = BigIntegerField(null=True)
    title = json_column(str)
    channels = json_column(list[str])  # none stands for all of them
    alerted_at = DoubleField()
    expires_at = DoubleField(null=True)  # for an event, which has no end to wait for: when it is news again


class AlertKind(StrEnum):
    FAILURE = "failure"
    REMINDER = "reminder"
    RECOVERY = "recovery"
    SUMMARY = "summary"
    RESULT = "result"
    CANCELLED = "cancelled"
    OVERDUE = "overdue"
    OUTPUT_CUT = "output_cut"
    TROUBLE = "trouble"
    TEST = "test"


@dataclass(frozen=True)
class Payload:
    """An alert as its channel gets it. The fields are those of the documented JSON."""

    kind: str
    host: str
    time: str
    title: str
    body: str
    job: str | None = None
    run: int | None = None
    state: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    duration: float | None = None
    count: int | None = None
    output: str | None = None
    params: dict[str, str] | None = None
    steps: dict[str, str] | None = None
    stopped: list[str] | None = None
    never_ran: list[str] | None = None
    waiting: list[int] | None = None

    @property
    def text(self) -> str:
        return f"{self.title}\n{self.body.rstrip()}\n"


class Alert(Row):
    host = CharField(100)
    channel = CharField(32, null=True)  # none: the tick prints it
    payload = cast("TextField[Payload]", data_column(Payload))
    created_at = DoubleField()
    next_try = DoubleField(null=True, index=True)  # none once it is delivered, or if it is a test that failed
    delivered_at = DoubleField(null=True)
    tries = IntegerField(default=0)
    error = json_column(str)
    printed = BooleanField(default=False)


JobStats.add_index(JobStats.index(JobStats.subject, JobStats.host, unique=True, name="tally_subject_host"))
