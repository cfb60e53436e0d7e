"""What the rows of a chain and of its steps say, beyond what any run's row does."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ChainPlan:
    """How a run of a chain was asked to begin. It is written once."""

    start: list[str] = field(default_factory=list)
    marks: dict[str, int] = field(default_factory=dict)  # steps that count as ended, with their exit codes
    resumes: int | None = None  # the run whose steps it keeps
    scratch: str | None = None

    @property
    def is_partial(self) -> bool:
        """Some steps were passed over on an operator's word, so its success says nothing of the job's health."""
        return bool(self.marks) or (bool(self.start) and self.resumes is None)


@dataclass(frozen=True)
class StepCause:
    """Why a step's row exists. It is written once."""

    started_by: str
    after: list[str] = field(default_factory=list)  # the ended steps that its rule read
    kept_from: int | None = None  # the row of an earlier run that did the work, and has the output
