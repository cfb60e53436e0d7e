"""The tables. Times are seconds since the epoch, and users' text is kept as ASCII JSON, which every database holds."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from peewee import (
    SQL,
    BigAutoField,
    BigIntegerField,
    BlobField,
    BooleanField,
    CharField,
    DatabaseProxy,
    DoubleField,
    IntegerField,
    Model,
    ModelSelect,
    TextField,
    chunked,
    fn,
)

db: Any = DatabaseProxy()


class _Json(TextField):
    def db_value(self, value: Any) -> str | None:
        return None if value is None else json.dumps(value, separators=(",", ":"))

    def python_value(self, value: str | None) -> Any:
        return None if value is None else json.loads(value)


def json_field() -> Any:
    return _Json(null=True)


class Row(Model):
    id = BigAutoField()

    class Meta:
        database = db

        @staticmethod
        def table_function(model: type) -> str:
            return f"tsbridge_{model.__name__.lower()}"  # the database may be an application's

    @classmethod
    def select(cls, *fields: Any) -> "ModelSelect[Self]":
        """Spelling out every column takes peewee longer than the query takes the database."""
        return super().select(*fields or [SQL("*")])

    def change(self, **values: object) -> Self:
        """Write these columns only: another process may own the others."""
        type(self).update(**values).where(type(self).id == self.id).execute()
        for name, value in values.items():
            setattr(self, name, value)
        return self


def tuples(query: Any) -> list[tuple[Any, ...]]:
    return list(query.tuples().iterator())


def insert_rows(table: type[Row], rows: Iterable[dict[str, Any]]) -> None:
    """Rows with the same keys. The statement is built once: building it is most of what `insert_many` costs."""
    defaults = {field.name: value for field, value in table._meta.defaults.items()}
    for batch in chunked(rows, 1000):
        fields = [table._meta.fields[name] for name in defaults | batch[0]]
        sql = table.insert_many([[None] * len(fields)], fields).returning().sql()[0]
        values = [[field.db_value(row.get(field.name, defaults.get(field.name))) for field in fields] for row in batch]
        db.cursor().executemany(sql, values)


class Version(Row):
    number = IntegerField()


class Host(Row):
    name = CharField(100, unique=True)
    home = CharField(32, null=True)  # the id of the one home that serves it
    channels = json_field()
    settings = json_field()
    last_tick = DoubleField(null=True)
    zone = CharField(null=True)  # the host's time zone when its due times were worked out
    tidied_at = DoubleField(default=0)


class Queue(Row):
    host = CharField(100)
    name = CharField(32)
    spec = json_field()
    paused = BooleanField(default=False)
    error = json_field()  # why its spooler last refused
    retry_at = DoubleField(default=0)
    backlog = json_field()


class Job(Row):
    host = CharField(100)
    name = CharField(64)
    spec = json_field()
    defined_by = CharField(100)
    paused = BooleanField(default=False)
    standby = DoubleField(null=True, index=True)  # since when it has waited for cron to give up its line
    source = json_field()  # the file with that line, unless it is in the user's crontab
    next_due = DoubleField(null=True, index=True)
    last_due = DoubleField(default=0)  # the latest due time ever accounted for


class Run(Row):
    host = CharField(100)
    job = CharField(64, null=True)  # none for a one-off, and empty for a step that is not a job
    parent = BigIntegerField(null=True, index=True)
    step = CharField(64, null=True)
    queue = CharField(32)
    rank = IntegerField(default=0)  # twice its priority, and one more for a step of a chain that is under way
    slotless = BooleanField(default=False)  # a chain or a skipped step: it has no command to hand over
    spec = json_field()
    variables = json_field()
    key = CharField(64, null=True, unique=True)
    state = CharField(12, default="pending", index=True)
    waits = CharField(8, null=True)  # while pending: for a "slot", its start "time", a "retry", or its job's "turn"
    stop = CharField(12, null=True, index=True)  # until it ends: the state that it has been asked to end in
    attempt = IntegerField(default=1)
    token = CharField(80, null=True)
    ts_id = BigIntegerField(null=True)
    due_at = DoubleField()
    not_before = DoubleField(null=True, index=True)
    expires_at = DoubleField(null=True, index=True)  # its deadline, or a chain's timeout
    started_at = DoubleField(null=True)
    ended_at = DoubleField(null=True, index=True)
    exit_code = IntegerField(null=True)
    signal = IntegerField(null=True)
    reason = json_field()
    times = BigIntegerField(default=1)  # how many due times a missed or skipped row stands for
    progress = json_field()

    CLEARED: ClassVar = dict.fromkeys(("waits", "token", "key", "stop", "not_before", "expires_at"))  # when it ends

    @classmethod
    def active(cls, host: str, *columns: Any) -> Any:
        """The few that are queued or running. Sift them in Python: a further condition may lead to a slower index."""
        return cls.select(*columns).where(cls.state << ("queued", "running"), cls.host == host)

    @classmethod
    def backlog(cls, host: str) -> Counter[str]:
        """For each queue, how many runs are due and have not started."""
        pending = cls.select(cls.queue, fn.COUNT(SQL("*"))).where(cls.waits << ("slot", "turn"), cls.host == host)
        counts = Counter(run.queue for run in cls.active(host, cls.queue, cls.state) if run.state == "queued")
        for queue, count in tuples(pending.group_by(cls.waits, cls.slotless, cls.queue)):
            counts[queue] += count
        return counts

    @property
    def owner(self) -> str | None:
        """The job that it belongs to: for a step, that is the chain."""
        return str(self.variables["TSBRIDGE_JOB"]) if self.step else self.job

    @property
    def title(self) -> str:
        return f"{self.owner}.{self.step}" if self.step else self.job or "one-off"

    @property
    def duration(self) -> float | None:
        return max(0, self.ended_at - self.started_at) if self.started_at and self.ended_at else None

    @property
    def summary(self) -> dict[str, Any]:
        return {"run": self.id} | {name: getattr(self, name) for name in ("state", "exit_code", "ended_at", "duration")}


class Attempt(Row):
    run = BigIntegerField(index=True)
    number = IntegerField()
    state = CharField(12)
    ts_id = BigIntegerField(null=True)
    started_at = DoubleField(null=True)
    ended_at = DoubleField()
    exit_code = IntegerField(null=True)
    signal = IntegerField(null=True)
    size = BigIntegerField(default=0)
    output = BlobField(default=b"")  # all of it, or its head and tail
    log = CharField(80, null=True, index=True)  # the file with all of it


class Tally(Row):
    """A job's recent results, or the alerts about some other subject. It spares `status` a search of the history."""

    host = CharField(100)
    subject = CharField(100)
    recent = json_field()  # [state, ...], oldest first
    last = json_field()  # a run's summary
    last_success = DoubleField(null=True)
    last_failure = BigIntegerField(null=True)  # a run
    total_failures = BigIntegerField(default=0)
    streak = json_field()
    owed = BooleanField(default=False, index=True)  # it has failures that a reminder or summary must still tell


class Alert(Row):
    host = CharField(100)
    channel = CharField(32, null=True)  # none: the tick prints it
    payload = json_field()
    created_at = DoubleField()
    next_try = DoubleField(null=True, index=True)  # none once it is delivered
    delivered_at = DoubleField(null=True)
    tries = IntegerField(default=0)
    error = json_field()
    printed = BooleanField(default=False)


# No index on runs begins with the host: SQLite would choose it, and then sort the whole history.
Run.add_index(
    Run.index(Run.waits, Run.host, Run.slotless, Run.queue, Run.rank.desc(), Run.id, name="tsbridge_run_next")
)
Run.add_index(Run.job, Run.waits, Run.id)
Run.add_index(Run.job, Run.id)
Queue.add_index(Queue.host, Queue.name, unique=True)
Job.add_index(Job.name, Job.host, unique=True)
Tally.add_index(Tally.subject, Tally.host, unique=True)

TABLES = [Version, Host, Queue, Job, Run, Attempt, Tally, Alert]
