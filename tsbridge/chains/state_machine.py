"""The state machine of one run of a chain: it is told how steps ended, and says what to do next.

It takes the ends one at a time, with one evaluation each. It keeps nothing that cannot be told to it again from the
steps' rows, so any process can take over at any point.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tsbridge.chains.evaluate import STOPPED_STEP, Step, StepState, completed
from tsbridge.chains.orders import AT_THE_END, EVERY_STEP, Due, Evaluation, StepOutputs, order_of
from tsbridge.chains.outline import Outline
from tsbridge.chains.progress import OPERATOR, ChainPlan, Seen, StepCause


@dataclass(frozen=True)
class Ending:
    """How a step ended."""

    step: Step
    started_at: float | None = None  # None if its command never began, so that there is nothing to clean up
    is_blocked: bool = False  # it was skipped, because a step in front of it did not succeed
    outputs: Mapping[str, str] = field(default_factory=dict)
    secrets: Sequence[str] = ()  # that its outputs hold

    @property
    def has_succeeded(self) -> bool:
        return self.step.state == StepState.SUCCEEDED


BLOCKED = Ending(STOPPED_STEP, is_blocked=True)
NOT_NEEDED = Ending(completed(0))


@dataclass(frozen=True)
class StartStep:
    name: str
    cause: StepCause


@dataclass(frozen=True)
class SkipStep:
    name: str
    cause: StepCause
    reason: str
    is_blocked: bool


@dataclass(frozen=True)
class SeeStep:
    """Note on the step's row how far it has been taken in. With STOPPING, also stop it."""

    name: str
    seen: Seen


@dataclass(frozen=True)
class HastenStep:
    """End a clean-up's delay, since the chain waits for nothing else."""

    name: str


Move = StartStep | SkipStep | SeeStep | HastenStep


class Course:
    def __init__(self, outline: Outline, plan: ChainPlan, end_code: int | None = None) -> None:
        self.outline = outline
        self.end_code = end_code  # once the rules have decided it
        self.is_closing = end_code is not None  # nothing but clean-ups will start
        self.skips_clean_up = False
        self.endings: dict[str, Ending] = {}  # in the order in which they were taken in
        self.stopped_by_rule: set[str] = set()
        self.open: set[str] = set()  # the steps that have started, and whose end has not been taken in
        self.secrets: set[str] = set()  # that the outputs of its steps hold

        self._order = order_of(outline, plan)
        self._first_steps = plan.start
        self._has_begun = False
        self._places: dict[str, int] = {}  # in the order of starting
        self._delayed: dict[str, float] = {}
        self._arrived: dict[str, Ending] = {}  # the ends that have yet to be taken in
        self._stopping: list[str] = []
        self.clean_ups_of: dict[str, list[str]] = {}
        for clean_up, undone in outline.undoes.items():
            self.clean_ups_of.setdefault(undone, []).append(clean_up)
        self._owed: set[str] = set()  # the clean-ups whose step has run, and that have not started
        self._due_clean_ups: dict[str, StepCause] = {}  # those of them that are due, and wait for their turn
        self._next_clean_ups: dict[str, dict[str, str]] = {}  # under rules: the `holds_back` of each open clean-up
        self._outputs = StepOutputs()
        self._started_at_the_end: set[str] = set()
        self._moves: list[Move] = []

    # What it is told.

    def restore(self, name: str, cause: StepCause, seen: Seen | None) -> None:
        """Tell it of each step's row, in the order in which they were made."""
        self._has_begun |= not cause.is_preset
        self.is_closing |= cause.is_final
        self._open(name, cause)
        if seen == Seen.STOPPING:
            self._begin_stopping(name)
        if seen == Seen.STOPPED:
            self.stopped_by_rule.add(name)

    def restore_end(self, name: str, seen: Seen | None, ending: Ending) -> None:
        """Then tell it of those that have ended, in the order in which they did."""
        if seen in (Seen.STOPPED, Seen.ENDED):
            self._take_in(name, ending)
        else:
            self.step_ended(name, ending)

    def step_ended(self, name: str, ending: Ending) -> None:
        if name in self.open:
            self._arrived[name] = ending

    def close(self, skips_clean_up: bool = False) -> None:
        """The chain has been cut off. Whoever says so also stops the steps that are not clean-ups."""
        self.is_closing = True
        self.skips_clean_up = skips_clean_up

    # What follows from that.

    def advance(self, now: float) -> list[Move]:
        """Carry out the moves in their order. If no step is `open` afterwards, the chain is over."""
        if not self.is_closing:
            self._act_on(self._order.begin(self._has_begun), now)
        self._has_begun = True
        while self._take_next_end():
            self._evaluate(now)
        self._start_a_clean_up()
        moves, self._moves = self._moves, []
        return moves

    def unended(self) -> list[str]:
        """The open steps that may still have processes, or wait to start."""
        return [name for name in self.open if name not in self._arrived]

    def inputs_of(self, name: str) -> dict[str, str]:
        """The outputs of the steps that succeeded before it. A clean-up gets its own step's, however that ended."""
        sources = EVERY_STEP if name in self._started_at_the_end else self._order.sources(name)
        undone = self.endings.get(self.outline.undoes.get(name, ""), NOT_NEEDED)
        return {**self._outputs.of(sources), **undone.outputs}

    def outputs(self) -> dict[str, str]:
        """Those of the steps that succeeded."""
        return self._outputs.of(EVERY_STEP)

    def exit_code(self) -> int | None:
        """Once it is over. None if it has stalled."""
        if self.end_code is not None:
            return self.end_code
        codes = (ending.step.code for ending in self.endings.values() if not ending.is_blocked)
        return self._order.code_without_end(codes)

    def _take_next_end(self) -> bool:
        """After a STOP, no other end is taken in until the stopped steps have gone and been evaluated."""
        if self._stopping:
            if not all(name in self._arrived for name in self._stopping):
                return False
            for name in self._stopping:
                self._take_in(name, self._arrived.pop(name))
                self._moves.append(SeeStep(name, Seen.STOPPED))
            self._stopping = []
            return True
        if not self._arrived:
            return False
        name = next(iter(self._arrived))
        self._take_in(name, self._arrived.pop(name))
        self._moves.append(SeeStep(name, Seen.ENDED))
        following = self._next_clean_ups.pop(name, None)
        if following and not self.is_closing:
            self._start_in_reverse({other: StepCause(started_by) for other, started_by in following.items()})
        return True

    def _take_in(self, name: str, ending: Ending) -> None:
        if name in self.stopped_by_rule:
            ending = replace(ending, step=STOPPED_STEP, is_blocked=False)
        self.open.discard(name)
        self._delayed.pop(name, None)
        self.endings[name] = ending
        self._order.note(name, ending.step)
        if ending.has_succeeded and ending.outputs:
            self._outputs.add(self._order.bit(name), ending.outputs)
        self.secrets.update(ending.secrets)
        if ending.started_at is not None:
            self._owed.update(other for other in self.clean_ups_of.get(name, ()) if other not in self._places)

    def _evaluate(self, now: float) -> None:
        if self.is_closing:
            return
        for name in [name for name, until in self._delayed.items() if until <= now]:
            del self._delayed[name]
            self._order.note(name, Step(StepState.RUNNING))
        self._act_on(self._order.evaluate(), now)

    def _act_on(self, evaluation: Evaluation, now: float) -> None:
        to_stop = list(evaluation.stop)
        if evaluation.end is not None:
            self.end_code = evaluation.end
            self.is_closing = True
            to_stop += [name for name in self._delayed if name not in self.outline.undoes]
        for name in dict.fromkeys(to_stop):
            self._begin_stopping(name)
            self._moves.append(SeeStep(name, Seen.STOPPING))
        self._take_turns(evaluation.due, now)

    def _take_turns(self, steps: Sequence[Due], now: float) -> None:
        """Clean-ups start first, so that with one slot no service stays down while the other steps run."""
        clean_ups_by_delay: dict[int, dict[str, StepCause]] = {}
        others: dict[str, StepCause] = {}
        for due in steps:
            cause = StepCause(due.started_by, due.after, delayed_until=now + due.delay if due.delay else None)
            undone = self.outline.undoes.get(due.name)
            is_blocked = due.blocked_by is not None
            if undone is None and is_blocked:
                self._skip(due.name, cause, f"it comes after {due.blocked_by}, which did not succeed", is_blocked)
            elif undone is None or due.started_by == OPERATOR:
                others[due.name] = cause
            elif due.name not in self._owed and due.name not in self._first_steps:
                self._skip(due.name, cause, f"{undone} never started, so there is nothing to clean up", is_blocked)
            elif due.can_wait:
                self._due_clean_ups[due.name] = cause
            else:
                clean_ups_by_delay.setdefault(due.delay, {})[due.name] = cause
        for clean_ups in clean_ups_by_delay.values():
            self._start_in_reverse(clean_ups)
        for name, cause in others.items():
            self._start(name, cause)

    def _start_in_reverse(self, clean_ups: Mapping[str, StepCause]) -> None:
        """Rules have started these together. To the rules all have started, so this only picks one order of ending."""
        first, *others = sorted(clean_ups, key=self._undoing_order, reverse=True)
        holds_back = {name: clean_ups[name].started_by for name in others}
        self._start(first, replace(clean_ups[first], holds_back=holds_back))

    def _start(self, name: str, cause: StepCause) -> None:
        self._moves.append(StartStep(name, cause))
        self._open(name, cause)

    def _skip(self, name: str, cause: StepCause, reason: str, is_blocked: bool) -> None:
        undelayed = replace(cause, delayed_until=None)
        self._moves.append(SkipStep(name, undelayed, reason, is_blocked))
        self._open(name, undelayed)
        self._arrived[name] = BLOCKED if is_blocked else NOT_NEEDED

    def _open(self, name: str, cause: StepCause) -> None:
        self.open.add(name)
        self._places[name] = len(self._places)
        self._owed.discard(name)
        self._due_clean_ups.pop(name, None)
        if cause.is_final:
            self._started_at_the_end.add(name)
        if cause.holds_back:
            self._next_clean_ups[name] = cause.holds_back
        state = StepState.RUNNING
        if cause.delayed_until is not None:
            self._delayed[name] = cause.delayed_until
            state = StepState.SCHEDULED
        for started in (name, *cause.holds_back):
            self._order.note(started, Step(state))

    def _begin_stopping(self, name: str) -> None:
        self._stopping.append(name)
        self.stopped_by_rule.add(name)
        self._delayed.pop(name, None)

    # Clean-ups that no rule has started.

    def _start_a_clean_up(self) -> None:
        if not self.open and not self._due_clean_ups:
            self.is_closing = True  # nothing is left that could make a step due
        if self.skips_clean_up:
            return
        if self.is_closing:
            self._start_a_final_clean_up()
        elif self._due_clean_ups:
            self._start_a_due_clean_up()

    def _start_a_final_clean_up(self) -> None:
        if self.open and self.open <= self._delayed.keys() & self.outline.undoes.keys():
            first = max(self.open, key=self._undoing_order)
            self._moves.append(HastenStep(first))
            del self._delayed[first]
        if self.open or not self._owed:
            return
        free = [name for name in self._owed if not any(self._order.comes_after(name, other) for other in self._owed)]
        self._start(max(free, key=self._undoing_order), StepCause(AT_THE_END, is_final=True))

    def _start_a_due_clean_up(self) -> None:
        ready = [name for name, cause in self._due_clean_ups.items() if cause.started_by != AT_THE_END or not self.open]
        running = [name for name in self.outline.undoes if name in self.open]
        first = max(ready + running, key=self._undoing_order, default=None)
        if first in ready:
            self._start(first, self._due_clean_ups[first])
            self._moves.insert(0, self._moves.pop())  # it goes before the steps that became due with it

    def _undoing_order(self, clean_up: str) -> tuple[float, int, str]:
        """The clean-up of the step that started last is the greatest, and goes first."""
        undone = self.outline.undoes[clean_up]
        started_at = self.endings[undone].started_at if undone in self.endings else None
        return started_at or 0, self._places.get(undone, 0), clean_up
