"""The enums that describe a run: its state, kind, origin and reason to wait."""

from enum import IntEnum, StrEnum


class State(StrEnum):
    PENDING = "pending"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TIMEOUT = "timeout"
    LOST = "lost"
    MISSED = "missed"
    STALLED = "stalled"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"


UNFINISHED = (State.PENDING, State.QUEUED, State.RUNNING)
ACTIVE = (State.QUEUED, State.RUNNING)
RETRIED = (State.FAILED, State.TIMEOUT, State.LOST)
FAILURES = (*RETRIED, State.MISSED, State.STALLED)
NOT_DONE = (*FAILURES, State.CANCELLED)  # the ends that leave work undone
FIXED_CODES = {State.SUCCEEDED: 0, State.TIMEOUT: 124, State.LOST: 125, State.STALLED: 125, State.CANCELLED: 143}
FILE_VARIABLE = "TSBRIDGE_FILE"
ITEM_VARIABLE = "TSBRIDGE_ITEM"
ITEMS_MARK = "#"  # the batch of a list's items is called JOB#RUN
CODE_MEANINGS = {126: " (not executable)", 127: " (not found)"}


class Waits(StrEnum):
    """What a pending run waits for."""

    SLOT = "slot"
    KEPT_SLOT = "kept_slot"  # the end of a clean-up, for which its queue's last slot is kept
    RATE = "rate"  # the time at which its queue's rate allows another start
    TIME = "time"  # its start time
    RETRY = "retry"  # the delay before its next attempt
    LIST = "list"  # the rest of its list of one-offs to be stored
    PAUSE = "pause"
    RESTORE = "restore"  # the user's word, after the database went back
    OVERLAP = "overlap"  # an earlier run of its job
    AFTER = "after"  # the success of other work
    WINDOW = "window"
    LOCK = "lock"
    CUT_OFF = "cut_off"  # for a clean-up: the other steps that its chain is stopping


# These hold up a whole queue, so its runs stay in the ready order, stored as SLOT. Any other wait blocks a run.
OF_A_QUEUE = (Waits.SLOT, Waits.KEPT_SLOT, Waits.RATE)
DELAYS = (Waits.TIME, Waits.RETRY, Waits.WINDOW)  # these end at the run's `not_before`


class Kind(StrEnum):
    """What a run is. A step or an item may in turn be a chain or a list, which `Run.has_parts` tells."""

    COMMAND = "command"  # a job's or a one-off's
    CHAIN = "chain"
    LIST = "list"  # a job with `for_each`
    STEP = "step"  # of a chain; also the command that prints a list
    ITEM = "item"  # one line of a list


class Origin(StrEnum):
    """Why a run exists."""

    SCHEDULE = "schedule"
    REQUEST = "request"  # `run`, `retry` or `resume` of a job
    BACKFILL = "backfill"
    EVENT = "event"  # another job's success, or a file
    ONE_OFF = "one_off"
    BY_HAND = "by_hand"  # with plain ts
    STEP = "step"


OF_JOBS = (Origin.SCHEDULE, Origin.REQUEST, Origin.BACKFILL, Origin.EVENT, Origin.STEP)  # a step may name a job


class Precedence(IntEnum):
    """Which of the runs of equal priority goes first. Within each, the one that has been ready longest does."""

    BACKFILL = 0
    ORDINARY = 1
    SCHEDULED = 2  # so that no batch holds up a schedule; a run that waited for its own job is ordinary
    UNDER_WAY = 3  # a step of a chain that has begun its work, and may have stopped a service


class SkippedBy(StrEnum):
    OVERLAP = "overlap"
    PAUSE = "pause"
    HOLIDAY = "holiday"
    ONLY_IF = "only_if"
    SKIP_CODE = "skip_code"
    FILE = "file"  # it had gone or changed
    SKIP_KEY = "skip_key"
    DEPENDENCY = "dependency"  # a step that it comes after did not succeed


def is_done(state: str, skipped_by: str | None) -> bool:
    """It succeeded, or found that there was nothing to do."""
    return state == State.SUCCEEDED or skipped_by in (SkippedBy.ONLY_IF, SkippedBy.FILE)


def exit_status(state: str, code: int | None) -> int:
    """A run's end as one number, for `--wait` and for a chain's rules."""
    return FIXED_CODES.get(State(state), code or 1)


def result_in_words(state: str, code: int | None, signal: int | None, reason: str | None) -> str:
    words = str(state)
    if state == State.FAILED and signal:
        words += f", signal {signal}"
    elif state == State.FAILED and code is not None:
        meaning = "" if reason else CODE_MEANINGS.get(code, "")
        words += f", exit code {code}{meaning}"
    return f"{words}: {reason}" if reason else words
