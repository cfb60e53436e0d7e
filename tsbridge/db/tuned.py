"""The prepared statements of the most frequent queries, written so that each uses the right index."""

from peewee import SQL, ModelSelect, fn

from tsbridge.db.alert_models import JobStats
from tsbridge.db.fields import db
from tsbridge.db.models import (
    LIST_ORDER,
    READY_ORDER,
    Attempt,
    Batch,
    Hold,
    Host,
    Job,
    KeptSlot,
    Lock,
    Queue,
    Run,
    SeenFile,
    Start,
    Version,
    is_step_in,
)
from tsbridge.db.statements import Statement, given, up_to_now
from tsbridge.jobs import work
from tsbridge.states import ACTIVE, UNFINISHED, Origin, State, Waits

IS_OPEN = Run.is_open == True  # noqa: E712
_HERE = Run.host == given("host")
# A further condition on the job could lead the database to the index of that job's whole history.
_IS_ACTIVE = (Run.state << ACTIVE) & _HERE
_OF_JOB = (Run.job == given("job")) & _HERE
# Enough to name a run and to count it. The definition is what makes a whole row slow to read.
_BRIEF: tuple[object, ...] = (Run.id, Run.job, Run.origin, Run.waits, Run.precedence, Run.step, Run.chain_job)
_BRIEF += (Run.state, Run.queue, Run.parent, Run.needs_slot, Run.is_forced, Run.plan)
# What can change while a chain runs. The rest of its row, with all its steps' definitions, is large.
CHANGING = (
    "state",
    "attempt",
    "started_at",
    "revision",
    "stop",
    "reason",
    "skips_clean_up",
    "precedence",
    "due_at",
    "job",
    "chain_job",
)

RUN_BY_ID = Statement(Run, lambda: Run.select().where(Run.id == given("id")))
QUEUES = Statement(Queue, lambda: Queue.select().where(Queue.host == given("host")))

# Tickets

ACTIVE_RUNS = Statement(Run, lambda: Run.select(*_BRIEF).where(_IS_ACTIVE))
ON_TICKETS = Statement(
    Run,
    lambda: Run.select(
        Run.id, Run.token, Run.state, Run.stop, Run.origin, Run.parent, Run.position, Run.needs_slot
    ).where(_IS_ACTIVE, Run.token.is_null(False)),
)
ON_TICKET = Statement(Run, lambda: Run.select().where(_IS_ACTIVE, Run.token == given("token")))

# The ready order


def _ready(*columns: object) -> "ModelSelect[Run]":
    in_queue = (Run.needs_slot == given("needs_slot")) & (Run.queue == given("queue"))
    ready = Run.select(*columns).where(Run.waits == Waits.SLOT, _HERE, in_queue)
    return ready.order_by(*READY_ORDER).limit(given("limit"))


READY = Statement(Run, _ready)
READY_IDS = Statement(Run, lambda: _ready(Run.id))
WAITING_STEPS = Statement(
    Run, lambda: Run.select().where(Run.origin == Origin.STEP, Run.waits == given("waits"), _HERE)
)

# Blocked runs

_FOR_THING = (Run.wait_thing == given("thing")) & _HERE
_IN_LIST = _FOR_THING & (Run.wait_group == given("group"))
FIRST_IN_LIST = Statement(Run, lambda: Run.select().where(_IN_LIST).order_by(*LIST_ORDER).limit(1))
FIRST_IN_NEXT_LIST = Statement(
    Run,
    lambda: Run.select().where(_FOR_THING, Run.wait_group > given("after")).order_by(*LIST_ORDER).limit(1),
)
NEXT_THING = Statement(
    Run,
    lambda: (
        Run.select(Run.wait_thing, Run.waits).where(Run.wait_thing > given("after")).order_by(Run.wait_thing).limit(1)
    ),
)
UNBLOCKED = {"waits": Waits.SLOT, "wait_thing": None, "wait_group": None, "not_before": None}
UNBLOCK_LIST = Statement(Run, lambda: Run.update(**UNBLOCKED).where(_IN_LIST))
OLDEST_READY_OF_JOB = Statement(
    Run,
    lambda: (
        Run.select(*_BRIEF)
        .where(_OF_JOB, Run.waits == Waits.SLOT, Run.origin != given("but"))
        .order_by(Run.id)
        .limit(1)
    ),
)
RETRYING = Statement(Run, lambda: Run.select(*_BRIEF).where(_OF_JOB, Run.waits == Waits.RETRY))
BLOCKED_IN_THEIR_TURN = Statement(
    Run, lambda: Run.select(*_BRIEF).where(_OF_JOB, Run.waits << (Waits.PAUSE, Waits.WINDOW, Waits.LOCK))
)
WAITING_OF_JOB = Statement(
    Run, lambda: Run.select().where(_OF_JOB, Run.waits << list(Waits), Run.origin == given("origin"))
)

# What a run with `after` waits for

# The functions and the sums keep the database to the index that is meant.
_OF_TRY = (*_BRIEF, Run.due_at, Run.is_ad_hoc, Run.ended_at, Run.skipped_by, Run.work, Run.is_open)
_OF_TRY += (Run.file_absent_at,)
_HAS_SUCCEEDED = fn.LOWER(Run.state) == State.SUCCEEDED.value
_IS_USUAL = fn.COALESCE(Run.work, work.USUAL) == work.USUAL
_IS_UNDONE = (fn.COALESCE(Run.ended_at, -1) < 0) | fn.COALESCE(Run.is_open, False)
_CAME_BY = ((Run.due_at + 0 <= given("time")) | (Run.file_absent_at < given("time"))) & (Run.origin != Origin.BACKFILL)


def _by_due_time(*conditions: object) -> "ModelSelect[Run]":
    found = Run.select(*_OF_TRY).where(_OF_JOB, Run.due_at.between(given("first"), given("last")), *conditions)
    return found.order_by(Run.due_at.desc(), Run.id.desc()).limit(given("limit"))


def _successes_since(condition: object) -> "ModelSelect[Run]":
    has_ended_since = (Run.ended_at > SQL("0")) & (Run.ended_at > given("since"))
    return Run.select(*_OF_TRY).where(_OF_JOB, has_ended_since, _HAS_SUCCEEDED, condition).limit(given("limit"))


def _any_try(*conditions: object) -> "ModelSelect[Run]":
    return Run.select(*_OF_TRY).where(*conditions).limit(1)


def _first_start() -> "ModelSelect[Run]":
    start = fn.MIN(fn.COALESCE(Attempt.started_at, Run.started_at))
    with_attempts = Run.select(start).join(Attempt, "LEFT OUTER JOIN", on=Attempt.run == Run.id)
    return with_attempts.where(_OF_JOB, Run.due_at == given("due"), ~Run.is_ad_hoc)


RUNS_BY_DUE_TIME = Statement(Run, _by_due_time)
TRIES_BY_DUE_TIME = Statement(Run, lambda: _by_due_time(_HAS_SUCCEEDED | _IS_UNDONE))
NEW_SUCCESSES = Statement(
    Run, lambda: _successes_since(Run.is_ad_hoc | (Run.due_at + 0 > given("since"))).order_by(Run.ended_at)
)
LATEST_SUCCESSES = Statement(Run, lambda: _successes_since(_IS_USUAL).order_by(Run.ended_at.desc()))
FIRST_START = Statement(Run, _first_start)
ACTIVE_AND_CAME_BY = Statement(Run, lambda: _any_try(_IS_ACTIVE, Run.job.concat("") == given("job"), _CAME_BY))
WAITING_AND_CAME_BY = Statement(Run, lambda: _any_try(_OF_JOB, Run.waits << list(Waits), _CAME_BY))
OPEN_FILE_OR_USUAL = Statement(
    Run, lambda: _any_try(IS_OPEN, _OF_JOB, Run.file_stamp.is_null(False) | (_IS_USUAL & _CAME_BY))
)
SETTLING_AND_CAME_BY = Statement(
    SeenFile,
    lambda: (
        SeenFile.select(SeenFile.id)
        .where(
            SeenFile.job == given("job"),
            SeenFile.settling_since >= 0,
            fn.COALESCE(SeenFile.absent_at, 0) < given("time"),
        )
        .limit(1)
    ),
)
REWRITES = Statement(
    Run,
    lambda: Run.select(Run.id).where(
        Run.work == given("work"), _OF_JOB, Run.file_changed, Run.file_absent_at == given("absent_at")
    ),
)
JOB = Statement(Job, lambda: Job.select().where(Job.name == given("name"), Job.host == given("host")))

# Locks, kept slots and rates

_HAS_BEGUN = (Run.state != State.PENDING) | (Run.attempt > 1)
HOLDER_OF_LOCK = Statement(
    Run,
    lambda: Run.select().where(
        Run.id == Lock.select(Lock.run).where(Lock.name == given("name"), Lock.host == given("host"))
    ),
)
LOCKS_ONLY_KEPT = Statement(
    Lock,
    lambda: Lock.select(Lock.name).where(
        Lock.host == given("host"),
        ~fn.EXISTS(Run.select(Run.id).where(Run.id == Lock.run, Run.ended_at.is_null(), _HAS_BEGUN)),
    ),
)
KEPT_SLOTS = Statement(KeptSlot, lambda: KeptSlot.select().where(KeptSlot.host == given("host")))
_STARTS = (Start.queue == given("queue")) & (Start.host == given("host"))
EARLIER_START = Statement(
    Start, lambda: Start.select(Start.at).where(_STARTS).order_by(Start.at.desc()).limit(1).offset(given("later"))
)
FORGET_STARTS = Statement(Start, lambda: Start.delete().where(_STARTS, Start.at < given("before")))

# Times and stops

END_DELAYS = Statement(
    Run,
    lambda: Run.update(**UNBLOCKED, ready_at=given("now")).where(
        up_to_now(Run.not_before), Run.waits != Waits.LIST, _HERE
    ),
)


def _earliest(column: object) -> "ModelSelect[Run]":
    soon = (column > given("now")) & (column < given("horizon"))  # type: ignore[operator]
    return Run.select(fn.MIN(column)).where(soon, _HERE)


TIMERS = Statement(Run, lambda: _earliest(Run.not_before).union_all(_earliest(Run.expires_at)))


def _asked_to_stop_or_expired() -> object:
    """Each kind has a limit of its own, or MariaDB would first collect all of them."""
    here = Run.select(Run.id, Run.state, Run.origin, Run.stop).where(_HERE).limit(given("limit"))
    asked = here.where(Run.stop.between(min(State), max(State))).select_from(SQL("*"))
    expired = here.where(up_to_now(Run.expires_at)).select_from(SQL("*"))
    return asked.union_all(expired)


TO_STOP = Statement(Run, _asked_to_stop_or_expired)

# Chains

STEPS_OF_CHAIN = Statement(Run, lambda: Run.select().where(is_step_in(given("chain"))))  # of all its attempts
CHANGES_OF_CHAIN = Statement(
    Run, lambda: Run.select(*(getattr(Run, name) for name in CHANGING)).where(Run.id == given("id"))
)
# NOT IN keeps the database to the index of parents.
_ENDED = [state for state in State if state not in UNFINISHED]
OPEN_STEPS = Statement(Run, lambda: Run.select().where(is_step_in(given("chain")), Run.state.not_in(_ENDED)))

# What has waited longest, at a cost that does not grow with the number of one-offs

_OF_ORIGIN = Run.origin == given("origin")
_WAITS_THUS = _OF_ORIGIN & (Run.waits == given("waits")) & _HERE
NEXT_KIND_OF_WAIT = Statement(
    Run, lambda: Run.select(Run.waits).where(_OF_ORIGIN, Run.waits > given("after")).order_by(Run.waits).limit(1)
)
OLDEST_OF_NEXT_JOB = Statement(
    Run, lambda: Run.select().where(_WAITS_THUS, Run.job > given("after")).order_by(Run.job, Run.id).limit(1)
)
OLDEST_WITHOUT_JOB = Statement(
    Run, lambda: Run.select().where(_WAITS_THUS, Run.job.is_null()).order_by(Run.job, Run.id).limit(1)
)
LONGEST_LATE = Statement(
    Run,
    lambda: (
        Run.select()
        .where(Run.late_at > SQL("0"), Run.late_at <= given("now"), _HERE)
        .order_by(Run.late_at)
        .limit(given("limit"))
    ),
)

# Opening, locking and submitting

HOST_IF_CURRENT = Statement(
    Host,
    lambda: Host.select().where(
        Host.name == given("name"), fn.EXISTS(Version.select().where(Version.number == given("format")))
    ),
)
LOCK_HOST = Statement(Host, lambda: Host.select().where(Host.name == given("name")).for_update(db.for_update))
HOLDS_SINCE = Statement(
    Hold,
    lambda: Hold.select().where(Hold.until.is_null() | (Hold.until > given("since")), Hold.host == given("host")),
)
QUEUE = Statement(Queue, lambda: Queue.select().where(Queue.host == given("host"), Queue.name == given("name")))
HOLDER_OF_KEY = Statement(Run, lambda: Run.select(Run.id, Run.open_key).where(Run.open_key == given("hash")))
_NAMED = (Batch.name == given("name"), Batch.host == given("host"))
BATCH = Statement(Batch, lambda: Batch.select().where(*_NAMED))
GROW_BATCH = Statement(
    Batch, lambda: Batch.update(size=Batch.size + given("count"), touched_at=given("now")).where(*_NAMED)
)

# What is looked up for each run that is made or ends

LATEST_RUN = Statement(
    Run, lambda: Run.select().where(Run.job == given("job"), Run.host == given("host")).order_by(Run.id.desc()).limit(1)
)
LATEST_IDS = Statement(Run, lambda: Run.select(Run.id).where(_OF_JOB).order_by(Run.id.desc()).limit(given("limit")))
STATS = Statement(
    JobStats, lambda: JobStats.select().where(JobStats.subject == given("subject"), JobStats.host == given("host"))
)
_OF_RUN = Attempt.run == given("run")
ATTEMPT = Statement(Attempt, lambda: Attempt.select().where(_OF_RUN, Attempt.number == given("number")))
LAST_ATTEMPTS = Statement(
    Attempt, lambda: Attempt.select().where(_OF_RUN).order_by(Attempt.id.desc()).limit(given("limit"))
)
# Without a second bound on each range, SQLite would read the whole table.
STATS_TO_REVIEW = Statement(
    JobStats,
    lambda: JobStats.select().where(
        JobStats.review_at.between(0, given("now")) | JobStats.review_at.between(given("far"), 1e18),
        JobStats.host == given("host"),
    ),
)
_OPEN_HERE = IS_OPEN & _HERE
OPEN_OF_JOBS_WORK = Statement(
    Run, lambda: Run.select().where(IS_OPEN, _OF_JOB, Run.work << (given("work"), given("other_work")))
)
OPEN_OF_ONE_OFFS_WORK = Statement(
    Run, lambda: Run.select().where(_OPEN_HERE, Run.job.is_null(), Run.work == given("work"))
)
FOLLOWERS = Statement(Job, lambda: Job.select().where(Job.follows == given("job"), Job.host == given("host")))
ANY_BLOCKED = Statement(Run, lambda: Run.select(Run.id).where(_FOR_THING).limit(1))
_OPEN_IN_BATCH = (Run.batch == given("batch")) & (Run.state << UNFINISHED) & _HERE
OPEN_ITEMS = Statement(Run, lambda: Run.select(Run.id).where(_OPEN_IN_BATCH))
ANY_OPEN_IN_BATCH = Statement(Run, lambda: Run.select(Run.id).where(_OPEN_IN_BATCH).limit(1))
