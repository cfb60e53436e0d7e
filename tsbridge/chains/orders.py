"""Works out which steps start next, whether a chain is ordered by rules or by `after`.

Each is told of one step's change at a time, and looks only at what that change can affect. So a step costs the same
in a long chain as in a short one. Both answer the same questions:

- `begin`: what is due though no step has just ended. `evaluate`: what is due after one has.
- `comes_after`: whether one step follows another in every run.
- `code_without_end`: the chain's exit code when nothing is left to do, or None if that is a stall.
- `sources`: the steps whose outputs a step gets, as the sum of their `bit`s. Of two steps that set the same output,
  the one with the higher bit wins.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tsbridge.chains import condition as c
from tsbridge.chains.after import Dependencies
from tsbridge.chains.evaluate import Step, StepState, completed, decide
from tsbridge.chains.names import listing
from tsbridge.chains.outline import Outline
from tsbridge.chains.progress import OPERATOR, ChainPlan
from tsbridge.chains.rules import Chain, Verb

AT_THE_END = "the chain's end"
EVERY_STEP = -1  # every bit is set


class Due(NamedTuple):
    """A step whose turn has come."""

    name: str
    started_by: str
    after: list[str]  # the ended steps that its rule read
    delay: int = 0
    blocked_by: str | None = None  # a step that it comes after, and that did not succeed
    can_wait: bool = False  # it will be due in a course that is restored too, so it needs no row until it starts


class Evaluation(NamedTuple):
    due: Sequence[Due] = ()
    stop: tuple[str, ...] = ()
    end: int | None = None


def order_of(outline: Outline, plan: ChainPlan) -> "AfterOrder | RuleOrder":
    return AfterOrder(outline, plan) if isinstance(outline, Dependencies) else RuleOrder(outline, plan)


class RuleOrder:
    def __init__(self, chain: Chain, plan: ChainPlan) -> None:
        self._chain = chain
        self._first_steps = plan.start
        self._omitted = set(plan.passes_over)
        self._values = [c.WAITING] * len(chain.steps)
        self._bits: dict[str, int] = {}  # in the order of starting
        self._tests_of: list[list[tuple[int, int]]] = [[] for _ in chain.steps]  # (rule, mask)
        for index, rule in enumerate(chain.rules):
            for test in c.tests(rule.condition):
                self._tests_of[test.step].append((index, test.mask))
        self._rules_to_test = set(range(len(chain.rules)))

    def note(self, name: str, step: Step) -> None:
        place = self._chain.places[name]
        before = self._values[place]
        value = step.value
        self._values[place] = value
        if name not in self._bits:
            self._bits[name] = 1 << len(self._bits)
        # A condition has only AND and OR above its tests, so it can become true only when one of them does.
        for rule, mask in self._tests_of[place]:
            if mask & value and not mask & before:
                self._rules_to_test.add(rule)

    def begin(self, is_under_way: bool) -> Evaluation:
        if is_under_way:
            return Evaluation()
        if self._first_steps:
            return Evaluation([Due(name, OPERATOR, []) for name in self._first_steps])
        return self.evaluate()

    def evaluate(self) -> Evaluation:
        rules = self._chain.rules
        fired = [index for index in sorted(self._rules_to_test) if c.holds(rules[index].condition, self._values)]
        decision = decide(self._chain, fired, self._values)
        # A START that has fired has started all its steps. A STOP can still meet a step that starts later.
        self._rules_to_test = {index for index in fired if self._may_stop_more(index)}
        causes = {start.rule: self._cause(start.rule) for start in decision.start.values()}
        due = [Due(name, *causes[start.rule], delay=start.delay) for name, start in decision.start.items()]
        return Evaluation([each for each in due if each.name not in self._omitted], decision.stop, decision.end)

    def _may_stop_more(self, index: int) -> bool:
        action = self._chain.rules[index].action
        return action.verb == Verb.STOP and any(self._values[step] & c.UNFINISHED for step in action.steps)

    def _cause(self, index: int) -> tuple[str, list[str]]:
        rule = self._chain.rules[index]
        ended = [name for name in sorted(rule.reads) if self._values[self._chain.places[name]] & c.FINISHED]
        return f"rule {rule.number}: {rule.when}", ended

    def comes_after(self, step: str, other: str) -> bool:
        return False

    def code_without_end(self, codes: Iterable[int | None]) -> int | None:
        return None

    def sources(self, name: str) -> int:
        return EVERY_STEP

    def bit(self, name: str) -> int:
        return self._bits[name]


class AfterOrder:
    """A step is due when all that it waits for have ended, even if one of them failed long before.

    So a clean-up behind a step that will be skipped still waits for the work in front of that step. For the same
    reason a step that was marked, kept or omitted lets its followers go only when its own turn has come.
    """

    def __init__(self, dependencies: Dependencies, plan: ChainPlan) -> None:
        self._chain = dependencies
        self._steps = dict.fromkeys(plan.passes_over, completed(0))
        self._unmet = {name: len(earlier) for name, earlier in dependencies.waits_for.items()}
        self._released: set[str] = set()  # the steps that their followers no longer wait for
        self._to_look_at = deque(dependencies.steps)

    def note(self, name: str, step: Step) -> None:
        self._steps[name] = step
        self._to_look_at.append(name)

    def begin(self, is_under_way: bool) -> Evaluation:
        return self.evaluate()

    def evaluate(self) -> Evaluation:
        due: dict[str, Due] = {}
        while self._to_look_at:
            name = self._to_look_at.popleft()
            if self._unmet[name] or name in self._released or name in due:
                continue
            if name not in self._steps:
                due[name] = self._due(name)
            elif self._steps[name].code is not None:
                self._release(name)
        return Evaluation(list(due.values()))

    def _release(self, name: str) -> None:
        self._released.add(name)
        for follower in self._chain.followers[name]:
            self._unmet[follower] -= 1
            if not self._unmet[follower]:
                self._to_look_at.append(follower)

    def _due(self, name: str) -> Due:
        after = self._chain.after[name]
        undone = self._chain.undoes.get(name)
        without_after = AT_THE_END if undone else "the chain's beginning"
        started_by = f"after {listing(after)}" if after else without_after
        # A clean-up runs however its `after` steps have ended.
        needed = [undone] if undone else after
        failed = (other for other in needed if self._steps[other].state != StepState.SUCCEEDED)
        return Due(name, started_by, [], blocked_by=next(failed, None), can_wait=True)

    def comes_after(self, step: str, other: str) -> bool:
        return self._chain.comes_after(step, other)

    def code_without_end(self, codes: Iterable[int | None]) -> int | None:
        return next(filter(None, codes), 0)

    def sources(self, name: str) -> int:
        if name in self._chain.undoes and not self._chain.after[name]:
            return EVERY_STEP
        return self._chain.ancestors[name]

    def bit(self, name: str) -> int:
        return self._chain.bit[name]


class StepOutputs:
    """The values that steps have written. Looking them up costs by their names, not by the steps that set them."""

    def __init__(self) -> None:
        self._by_step: dict[int, Mapping[str, str]] = {}  # by the length of the step's bit
        self._set_by: dict[str, int] = {}  # for each name, the sum of the bits of the steps that set it

    def add(self, bit: int, values: Mapping[str, str]) -> None:
        self._by_step[bit.bit_length()] = values
        for name in values:
            self._set_by[name] = self._set_by.get(name, 0) | bit

    def of(self, sources: int) -> dict[str, str]:
        found = {}
        for name, steps in self._set_by.items():
            latest = (steps & sources).bit_length()
            if latest:
                found[name] = self._by_step[latest][name]
        return found
