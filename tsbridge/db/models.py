"""The tables of work. Times are seconds since the epoch."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from peewee import (
    SQL,
    BigIntegerField,
    BlobField,
    BooleanField,
    CharField,
    DoubleField,
    Expression,
    Field,
    IntegerField,
)

from tsbridge.chains.progress import ChainPlan, ItemList, Seen, StepCause
from tsbridge.db.fields import (
    Row,
    data_column,
    json_column,
    optional_word_column,
    word_column,
    written_by_name_column,
    written_column,
)
from tsbridge.jobs.channels import Channel, Settings
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.runner.secrets import masker_of
from tsbridge.states import FILE_VARIABLE, ITEM_VARIABLE, Kind, Origin, Precedence, SkippedBy, State, Waits
from tsbridge.text import DAY


class Version(Row):
    number = IntegerField()


class Host(Row):
    name = CharField(100, unique=True)
    home = CharField(32, null=True)  # the id of the one home that serves it
    channels = written_by_name_column(Channel)
    settings = written_column(Settings)
    last_tick = DoubleField(null=True)
    zone = CharField(null=True)  # the host's time zone when its due times were worked out
    boot = CharField(40, null=True)  # the id of the machine's boot at its last tick
    tidied_at = DoubleField(default=0)  # when retention was last applied
    handovers = BigIntegerField(default=0)  # counts the commits that let commands start; the home counts them too


class Queue(Row):
    host = CharField(100)
    name = CharField(32)
    definition = written_column(QueueDefinition, "spec")
    error = json_column(str)  # why its spooler last refused
    retry_at = DoubleField(default=0)
    progressed_at = DoubleField(default=0)  # when one of its commands last started or ended
    spooler_reasons = json_column(dict[str, str])  # why its spooler keeps a ticket's worker waiting, by token
    stuck = json_column(list[str])  # those of these tokens whose reason will not clear by itself


class Job(Row):
    host = CharField(100)
    name = CharField(64)
    definition = written_column(Definition, "spec")
    defined_by = CharField(100)
    scheduled_at = DoubleField(default=0)  # when it got its schedule, from which `every` counts if it has no `starts`
    standby = DoubleField(null=True, index=True)  # since when it has waited for cron to give up its line
    source = json_column(str)  # the file with that line, unless it is in the user's crontab
    next_due = DoubleField(null=True, index=True)
    last_due = DoubleField(default=0)  # the latest due time ever accounted for
    stale_at = DoubleField(null=True, index=True)  # its `stale_after` cannot run out before this
    follows = CharField(64, null=True, index=True)  # as its definition says
    watches = BooleanField(default=False, index=True)  # it is enabled, and has `on_file`
    trouble = json_column(str)  # why its files could not be looked at
    mounts = json_column(list[str])  # on the way to its files, since unmounted they would look empty
    looked_at = DoubleField(null=True)  # all the files that were there at this time are known
    files_digest = CharField(64, null=True)  # of a listing that left nothing to do; random once its rows change


class SeenFile(Row):
    """A file that matches a job's `on_file`. The row goes when the file does."""

    job = BigIntegerField()
    path = BlobField()
    stamp = CharField(60)  # its size and its modification time
    change_time = BigIntegerField(null=True)  # its ctime, in nanoseconds
    settling_since = DoubleField(null=True)  # when a tick first saw that stamp; None once it has had its run
    absent_at = DoubleField(null=True)  # the latest look that did not find it, so it came after this time


class GoneFile(Row):
    """A version of a file that had its run, and is no longer there. It may come back, as with a mount."""

    job = BigIntegerField()
    digest = CharField(32, index=True)  # of its path and its stamp
    change_time = BigIntegerField(null=True)
    gone_at = DoubleField(index=True)


@dataclass(frozen=True)
class Failure:
    """What alerts need to know of an open failure."""

    signature: str = ""  # a hash of its state, its exit code and its failed steps
    count: int = 1  # with the failures of the same work whose place it has taken
    was_reported: bool = False


class Run(Row):
    # What it is.
    host = CharField(100)
    origin = word_column(Origin)
    job = CharField(64, null=True)  # the job whose definition it runs
    definition = written_column(Definition, "spec")
    variables = json_column(dict[str, str])  # from `run --env`; a step has its chain's, and the TSBRIDGE_ ones
    params = json_column(dict[str, str])  # the value of each parameter that its job declares
    work = CharField(64, null=True)  # see `jobs.work`; a step has none, nor has a one-off until it has a key or a retry
    due_at = DoubleField()
    made_at = DoubleField(null=True)  # if that is not its due time, as for a retry, a step or `submit --at`
    is_ad_hoc = BooleanField(default=False)  # its due time is when a person asked or a file came, and no schedule's
    caused_by = BigIntegerField(null=True)  # the run whose success made it
    file_stamp = CharField(60, null=True)  # what its file must still have when it starts
    file_absent_at = DoubleField(null=True)  # its file, or that of the run which made it, came after this time
    file_changed = BooleanField(null=True)  # while one of its commands ran
    times = BigIntegerField(default=1)  # how many due times a missed or skipped row stands for
    batch = CharField(64, null=True)
    position = BigIntegerField(null=True)  # in its batch, from 1
    key = json_column(str, "user_key")
    key_hash = CharField(64, null=True)
    open_key = CharField(64, null=True, column_name="key")  # the hash again, until it ends or must stop
    retried_as = BigIntegerField(null=True)
    retry_of = BigIntegerField(null=True)  # the run that names this one in `retried_as`

    # Its place in the ready order.
    queue = CharField(32)
    needs_slot = BooleanField(default=True, column_name="has_command")  # a chain, a list and a skipped step do not
    is_forced = BooleanField(default=False)  # it was asked for with --force, or is an item of a chain that is under way
    is_catching_up = BooleanField(default=False)  # it was made by the first tick after downtime
    priority = IntegerField(default=0)
    precedence = IntegerField(default=Precedence.ORDINARY.value)
    ready_at = DoubleField(default=0)  # since when it has waited for nothing but a slot

    # Where it stands. Once it is stored, only `scheduler.transitions` writes these.
    state = word_column(State)
    waits = optional_word_column(Waits)  # while it is pending
    wait_thing = CharField(100, null=True)  # the thing of that kind whose change will unblock it
    wait_group = CharField(100, null=True)  # which of the lists of runs that wait for that thing it is in
    wait_place = DoubleField(null=True)  # the lower goes first in that list, and then the lower id
    stop = optional_word_column(State)  # until it ends: the state that it has been asked to end in
    attempt = IntegerField(default=1)
    token = CharField(80, null=True)  # names the ticket that it is on; one-offs may share a ticket
    ts_id = BigIntegerField(null=True)
    queued_at = DoubleField(null=True)  # when its attempt was first handed over
    not_before = DoubleField(null=True)
    expires_at = DoubleField(null=True)  # its deadline, or a chain's timeout
    late_at = DoubleField(null=True)  # until it ends; see `scheduler.lateness`
    clock_stopped_for = DoubleField(null=True)  # by the delays between its attempts
    waited_for = json_column(str)  # what held up its first attempt, in words that hold nothing private
    waited_behind = BigIntegerField(null=True)  # the run that was in its way then
    started_at = DoubleField(null=True)  # of its attempt; a chain's is that of its first command
    ended_at = DoubleField(null=True)
    exit_code = IntegerField(null=True)
    signal = IntegerField(null=True)
    reason = json_column(str)
    skipped_by = optional_word_column(SkippedBy)

    # For a failure. `db.failures` opens and closes it.
    is_open = BooleanField(null=True)  # never false, so that the index has only the open failures
    failure = data_column(Failure)

    # Who, and their reason if they gave one.
    cancelled_by = json_column(str)
    acked_by = json_column(str)

    # For a chain. Its progress is the rows of its steps.
    plan = data_column(ChainPlan)
    items = data_column(ItemList)  # if it has `for_each`
    end_code = IntegerField(null=True)  # once its rules have decided it
    revision = IntegerField(default=0)  # rises with each change of its steps, so that a process may cache them
    skips_clean_up = BooleanField(default=False)
    clean_up_failed = BooleanField(default=False)  # one of its own, or of a chain nested in it

    # For a step.
    parent = BigIntegerField(null=True)  # for an item too, which unlike a step has a batch and a position
    parent_attempt = IntegerField(null=True)
    step = CharField(64, null=True)
    chain_job = CharField(64, null=True)  # the job of the outermost chain
    cause = data_column(StepCause)
    may_be_first = BooleanField(null=True)  # none of its chain's commands had started when it was made
    seen_as = optional_word_column(Seen)

    # What its command wrote to $TSBRIDGE_OUTPUT.
    outputs = json_column(dict[str, str])
    secrets = json_column(list[str])  # those that its outputs hold, which are masked in all that follows

    @property
    def kind(self) -> Kind:
        if self.is_part:
            return Kind.STEP if self.position is None else Kind.ITEM
        if self.needs_slot:
            return Kind.COMMAND
        return Kind.LIST if self.definition.for_each else Kind.CHAIN

    @property
    def is_part(self) -> bool:
        """It is a step or an item of another run."""
        return self.parent is not None

    @property
    def has_parts(self) -> bool:
        """It is a chain or a list, or a step or an item that is one itself."""
        return self.definition.is_chain or self.definition.for_each is not None

    @property
    def owner(self) -> str | None:
        """The job that it belongs to: for a step, that is the chain."""
        return self.chain_job or self.job

    @property
    def item(self) -> str | None:
        """As it may be shown."""
        if self.kind != Kind.ITEM:
            return None
        return masker_of(frozenset(self.secrets or ())).mask((self.variables or {})[ITEM_VARIABLE])

    @property
    def file(self) -> str | None:
        return (self.variables or {}).get(FILE_VARIABLE)

    @property
    def asked_at(self) -> float:
        """When its wait began."""
        return max(self.made_at or 0, self.due_at)

    @property
    def earliest_start(self) -> float:
        """No run of the same work can have started before this."""
        return self.due_at if self.file_absent_at is None else self.file_absent_at

    @property
    def is_partial(self) -> bool:
        """It leaves out steps of its chain, so its result says nothing of the whole work."""
        return self.plan is not None and self.plan.is_partial

    @property
    def is_unconditional(self) -> bool:
        """It waits for no window, and not for the jobs that it comes after."""
        return self.is_forced or (self.plan is not None and self.plan.only_cleans_up)

    @property
    def title(self) -> str:
        if self.step:
            return f"{self.chain_job}.{self.step}"
        return self.job or "one-off"

    @property
    def masked_outputs(self) -> dict[str, str]:
        """Its outputs as they may be shown."""
        masker = masker_of(frozenset(self.secrets or ()))
        return {name: masker.mask(value) if self.secrets else value for name, value in (self.outputs or {}).items()}

    @property
    def duration(self) -> float | None:
        if self.started_at is None or self.ended_at is None:
            return None
        return max(0, self.ended_at - self.started_at)


class Attempt(Row):
    run = BigIntegerField(index=True)
    number = IntegerField()
    state = word_column(State)
    ts_id = BigIntegerField(null=True)
    started_at = DoubleField(null=True)
    ended_at = DoubleField()
    exit_code = IntegerField(null=True)
    signal = IntegerField(null=True)
    cpu_time = DoubleField(null=True)
    peak_memory = BigIntegerField(null=True)  # in bytes
    size = BigIntegerField(default=0)  # of the output that was kept
    dropped = BigIntegerField(default=0)  # the bytes of output that `max_output` or a full disk left out
    output = BlobField(default=b"")  # all of it, or its head and tail
    log = CharField(120, null=True, index=True)  # the file with all of it
    expendable_since = DoubleField(null=True, index=True)  # set while retention may still remove its output


class Batch(Row):
    host = CharField(100)
    name = CharField(64)
    size = BigIntegerField(default=0)  # the highest position given out
    absent = BigIntegerField(default=0)  # the positions whose runs were not stored
    pruned_undone = BigIntegerField(default=0)  # how many of its runs were pruned though their work was not done
    last_pruned = BigIntegerField(null=True)  # the id of one of those
    unmade = BigIntegerField(default=0)  # the positions of a `for_each` whose runs are yet to be made
    is_awaited = BooleanField(default=True)  # a one-off may have named it in `after`
    touched_at = DoubleField(index=True)  # when runs last joined it


class LongList(Row):
    """A list of one-offs that is being stored in several transactions. Its runs are held until it is whole."""

    host = CharField(100)
    batch = CharField(64)
    first_position = BigIntegerField()
    last_position = BigIntegerField()
    is_whole = BooleanField(default=False)
    touched_at = DoubleField()


class Lock(Row):
    """A run has it, or it is kept for that run. It counts only until the run has ended."""

    host = CharField(100)
    name = CharField(100)
    run = BigIntegerField(index=True)


class KeptSlot(Row):
    """A chain will need a slot for a clean-up."""

    host = CharField(100)
    queue = CharField(32)
    chain = BigIntegerField(index=True)
    clean_up = CharField(64)


class Start(Row):
    """When a command started, in a queue that has a rate."""

    host = CharField(100)
    queue = CharField(32)
    at = DoubleField()


class HoldKind(StrEnum):
    JOB = "job"  # a paused job
    QUEUE = "queue"  # a paused queue
    ALL = "all"  # every job and queue is paused
    SILENCE = "silence"  # alerts are held back: those of one job, or all
    RESTORED = "restored"  # the database went back, so runs due up to `since` may have run already


JOB_HOLDS = (HoldKind.JOB, HoldKind.SILENCE)  # those whose name is a job's


class Hold(Row):
    """A stretch of time in which something is held back. It stays after its end, since due times are judged by it."""

    host = CharField(100)
    kind = word_column(HoldKind)
    name = CharField(64, null=True)
    since = DoubleField()
    until = DoubleField(null=True, index=True)
    set_by = json_column(str)
    reason = json_column(str)


class Act(Row):
    """Something that a person did."""

    host = CharField(100)
    at = DoubleField(index=True)
    user = json_column(str, "account")
    sudo_user = json_column(str)
    action = CharField(20)
    job = CharField(64, null=True)
    what = json_column(str)
    details = json_column(list[str])
    reason = json_column(str)


# The kinds of run, for queries.
IS_WHOLE = Run.step.is_null()  # neither a step nor an item


def is_step_in(chain: object) -> Expression:
    """Selects the steps of this chain. The command that prints a list counts as that list's one step."""
    return (Run.parent == chain) & Run.position.is_null()


def _index_where_set(name: str, *columns: "Field[Any]", unique: bool = False) -> None:
    """Most runs leave the first column empty. They get no entry, so their commits have fewer pages to write."""
    Run.add_index(Run.index(*columns, where=columns[0].is_null(False), unique=unique, name=f"tsbridge_run_{name}"))


# No index on runs begins with the host: SQLite would choose it, and then sort the whole history.
READY_ORDER = (Run.priority.desc(), Run.precedence.desc(), Run.ready_at, Run.id)
LIST_ORDER = (Run.wait_group, Run.wait_place, Run.id)
Run.add_index(Run.index(Run.waits, Run.host, Run.needs_slot, Run.queue, *READY_ORDER, name="tsbridge_run_line"))
Run.add_index(Run.job, Run.waits, Run.id)
Run.add_index(Run.origin, Run.waits, Run.host, Run.job, Run.id)
Run.add_index(Run.state, Run.id)
Run.add_index(Run.job, Run.ended_at, where=Run.job.is_null(False) & (Run.ended_at > SQL("0")))
Run.add_index(Run.late_at, where=Run.late_at > SQL("0"))
_index_where_set("of_job", Run.job, Run.id)
_index_where_set("due", Run.job, Run.due_at)
_index_where_set("parts", Run.parent, Run.position)
_index_where_set("of_batch", Run.batch, Run.state)
_index_where_set("lists", Run.wait_thing, Run.host, *LIST_ORDER)
_index_where_set("open", Run.is_open, Run.host, Run.job, Run.work)
_index_where_set("work", Run.work, Run.job, Run.id)
_index_where_set("keys", Run.key_hash)
_index_where_set("open_keys", Run.open_key, unique=True)
_index_where_set("stops", Run.stop)
_index_where_set("delays", Run.not_before)
_index_where_set("deadlines", Run.expires_at)
_index_where_set("ends", Run.ended_at)
# These two serve the history's filters. Their condition keeps SQLite from choosing them for other queries.
Run.add_index(Run.batch, Run.id, where=IS_WHOLE & Run.batch.is_null(False), name="tsbridge_run_batch_history")
Run.add_index(Run.queue, Run.id, where=IS_WHOLE)
# SQLite groups rows by sorting them, unless an index has them in order. The servers need no such help.
DAY_OF_END = SQL(f"ROUND(ended_at / {DAY})")
TOTALLED_BY = (DAY_OF_END, Run.host, Run.job, Run.batch, Run.state)
SUMMARY_INDEX = "tsbridge_run_summary"
_TOTALLED = (Run.ended_at, Run.started_at, Run.times)
Run.add_index(*TOTALLED_BY, *_TOTALLED, where=IS_WHOLE & Run.ended_at.is_null(False), name=SUMMARY_INDEX)
Queue.add_index(Queue.host, Queue.name, unique=True)
Act.add_index(Act.host, Act.id)
Act.add_index(Act.job, Act.host, Act.id)
Job.add_index(Job.name, Job.host, unique=True)
Batch.add_index(Batch.name, Batch.host, unique=True)
Lock.add_index(Lock.name, Lock.host, unique=True)
Start.add_index(Start.queue, Start.host, Start.at)
SeenFile.add_index(SeenFile.job, SeenFile.settling_since)
