"""Caches each running chain's progress between cycles.

Reading it from the steps' rows costs by their number, so it is kept between cycles. Every change raises the chain's
`revision`, which shows when another process has moved the chain on.
"""

from dataclasses import dataclass, field

from tsbridge import sizes
from tsbridge.chains.outline import outline_of
from tsbridge.chains.progress import CONDITION_STEP, ChainPlan
from tsbridge.chains.state_machine import Course
from tsbridge.db import tuned
from tsbridge.db.models import Run
from tsbridge.db.reads import steps_of
from tsbridge.db.statements import change
from tsbridge.db.steps import ending_of
from tsbridge.scheduler.context import Cycle
from tsbridge.states import State


@dataclass
class ChainProgress:
    chain: Run
    course: Course
    rows: dict[str, int] = field(default_factory=dict)  # the id of each step's row
    condition: Run | None = None  # the row of the chain's `only_if`
    nested_failures: list[str] = field(default_factory=list)  # the steps that are chains with a failed clean-up
    is_under_way: bool = False  # a step has ended
    has_promoted: bool = False  # the steps that waited at that moment have been given precedence
    has_stopped_steps: bool = False
    has_stopped_clean_ups: bool = False

    def restore(self, rows: list[Run]) -> None:
        steps = {str(row.step): row for row in rows}
        self.condition = steps.pop(CONDITION_STEP, None)
        for name, step in steps.items():
            assert step.cause
            self.rows[name] = step.id
            self.course.restore(name, step.cause, step.seen_as)
        ended = [step for step in steps.values() if step.ended_at is not None]
        for step in sorted(ended, key=in_order_of_ending):
            self.course.restore_end(str(step.step), step.seen_as, ending_of(step))
            self._note_end(step)

    def step_ended(self, step: Run) -> None:
        assert step.step
        if step.step == CONDITION_STEP:
            self.condition = step
        elif self.rows.get(step.step) == step.id:
            self.course.step_ended(step.step, ending_of(step))
            self._note_end(step)

    def _note_end(self, step: Run) -> None:
        self.is_under_way = True
        if step.step and step.clean_up_failed and step.step not in self.nested_failures:
            self.nested_failures.append(step.step)

    def save(self) -> None:
        change(self.chain, revision=self.chain.revision + 1, end_code=self.course.end_code)


_cache: dict[tuple[str, int], ChainProgress] = {}


def progress_of(cycle: Cycle, chain_id: int) -> ChainProgress | None:
    """None if the chain is not running."""
    stored = tuned.CHANGES_OF_CHAIN.first(id=chain_id)
    if stored is None or stored.state != State.RUNNING:
        forget(cycle, chain_id)
        return None
    progress = _cache.get((cycle.home.path, chain_id))
    if progress is None or _version(progress.chain) != _version(stored):
        return read(cycle, whole_row(chain_id))
    for name in tuned.CHANGING:
        setattr(progress.chain, name, getattr(stored, name))
    return progress


def _version(chain: Run) -> tuple[int, float, int]:
    return chain.attempt, chain.due_at, chain.revision


def whole_row(run_id: int) -> Run:
    (run,) = tuned.RUN_BY_ID.rows(id=run_id)
    return run


def read(cycle: Cycle, chain: Run) -> ChainProgress:
    course = Course(outline_of(chain.definition), chain.plan or ChainPlan(), chain.end_code)
    progress = ChainProgress(chain, course)
    progress.restore(steps_of(chain))
    if len(_cache) >= sizes.CACHED_CHAINS:
        del _cache[next(iter(_cache))]
    _cache[cycle.home.path, chain.id] = progress
    return progress


def in_order_of_ending(step: Run) -> tuple[float, int]:
    return step.ended_at or 0, step.id


def forget(cycle: Cycle, chain_id: int) -> None:
    _cache.pop((cycle.home.path, chain_id), None)


def forget_all() -> None:
    _cache.clear()
