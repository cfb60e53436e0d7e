"""The data that chains, steps and lists store on their rows, beyond what every run has."""

from dataclasses import dataclass, field
from enum import StrEnum

# The row that tests a chain's `only_if`. No step of the user's can have this name.
CONDITION_STEP = "(only_if)"
OPERATOR = "the operator"

LISTS = ".lists"  # added to the path of a scratch directory, it gives that of its lists of items


@dataclass(frozen=True)
class ChainPlan:
    """How a run of a chain was asked to begin. Only `scratch` is added later, when it does begin."""

    start: list[str] = field(default_factory=list)
    marks: dict[str, int] = field(default_factory=dict)  # steps that count as ended, with their exit codes
    resumes: int | None = None  # the run whose steps it keeps
    scratch: str | None = None
    keeps: dict[str, int] = field(default_factory=dict)  # those steps, with their rows; a marked one keeps only outputs
    passes_over: list[str] = field(default_factory=list)  # the steps that are omitted because of `start`
    only_cleans_up: bool = False  # it is a resume, and all the steps that are left are clean-ups

    @property
    def is_given(self) -> bool:
        """Whether it differs from an ordinary run."""
        return bool(self.start or self.marks or self.resumes)

    @property
    def is_partial(self) -> bool:
        """Some steps were omitted on an operator's word, so its success says nothing of the job's health."""
        return bool(self.marks or self.passes_over)


@dataclass(frozen=True)
class StepCause:
    """Why a step's row exists. It is written once."""

    started_by: str
    after: list[str] = field(default_factory=list)  # the ended steps that its rule read
    kept_from: int | None = None  # the row of an earlier run that did the work, and has the output
    is_marked: bool = False
    delayed_until: float | None = None  # by the AFTER of its rule
    is_final: bool = False  # it is a clean-up that started when the chain's result was already decided
    # The clean-ups that rules started together with this one, and that follow it; with what started each.
    holds_back: dict[str, str] = field(default_factory=dict)

    @property
    def is_preset(self) -> bool:
        """The step had ended before its chain began."""
        return self.is_marked or self.kept_from is not None


@dataclass(frozen=True)
class ItemList:
    """The list of a run with `for_each`, and how far its items have been made."""

    path: str
    batch: str  # that of its items
    size: int | None = None  # once the list is known
    made: int = 0  # the position of the latest item
    offset: int = 0  # in the file, after that item
    resumes: list[int] = field(default_factory=list)  # the earlier runs of this list


@dataclass(frozen=True)
class Inputs:
    """The outputs that a step gets from those before it."""

    values: dict[str, str]
    secrets: set[str]


class Seen(StrEnum):
    """How far the evaluator has taken in a step's row. Until it has, the row has none of these."""

    STOPPING = "stopping"  # a rule has stopped it, and its processes may still be there
    STOPPED = "stopped"  # they have gone; to the rules it is STOPPED, whatever it exited with
    ENDED = "ended"
