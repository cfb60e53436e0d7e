"""Evaluates a chain's rules once. The scheduler and the prover both use this, so they cannot disagree."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from tsbridge.chains import condition as c
from tsbridge.chains.rules import STATES, Chain, RuleAction, Verb

STALL = "nothing is running and no rule ends the chain"


class StepState(StrEnum):
    """A step as the rules see it."""

    NOT_STARTED = "NOT_STARTED"
    SCHEDULED = "SCHEDULED"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    STOPPED = "STOPPED"


class Step(NamedTuple):
    state: StepState = StepState.NOT_STARTED
    code: int | None = None

    @property
    def value(self) -> int:
        if self.state != StepState.FAILED:
            return STATES[self.state]
        if self.code and 0 < self.code <= 255:
            return c.exit_value(self.code)
        # A failure with no usable code must still be a failure to the rules.
        return c.exit_value(1)


STOPPED_STEP = Step(StepState.STOPPED, c.STOPPED_CODE)


class StartOrder(NamedTuple):
    delay: int  # seconds
    rule: int  # an index into Chain.rules


class Decision(NamedTuple):
    end: int | None
    start: dict[str, StartOrder]
    stop: tuple[str, ...]
    stalled: bool


def completed(code: int) -> Step:
    return Step(StepState.FAILED if code else StepState.SUCCEEDED, code)


def evaluate(chain: Chain, snapshot: Mapping[str, Step]) -> Decision:
    """Test every rule against one snapshot of all the steps, and say what is to be done."""
    values = [snapshot[name].value for name in chain.steps]
    fired = [index for index, rule in enumerate(chain.rules) if c.holds(rule.condition, values)]
    return decide(chain, fired, values)


def decide(chain: Chain, fired: Iterable[int], values: Sequence[int]) -> Decision:
    """Combine the actions of the rules whose conditions are true, given in written order."""
    end: int | None = None
    start: dict[str, StartOrder] = {}
    stop: dict[str, None] = {}
    for index in fired:
        action = chain.rules[index].action
        if action.verb == Verb.START:
            for step in action.steps:
                if values[step] != c.WAITING:
                    continue
                name = chain.steps[step]
                if name not in start or action.delay < start[name].delay:
                    start[name] = StartOrder(action.delay, index)
        elif action.verb == Verb.STOP:
            stop.update((chain.steps[step], None) for step in action.steps if values[step] & c.ACTIVE)
        elif not end:  # the first code that is not 0 wins
            end = _end_code(action, values)
    if end is not None:
        return Decision(end, {}, tuple(stop), stalled=False)
    goes_on = bool(start) or c.WORKING in values or c.DELAYED in values
    return Decision(None, start, tuple(stop), stalled=not goes_on)


def _end_code(action: RuleAction, values: Sequence[int]) -> int:
    if not action.steps:
        return action.code
    value = values[action.steps[0]]
    if value & c.UNFINISHED:
        return 1
    if value == c.HALTED:
        return c.STOPPED_CODE
    return value.bit_length() - c.SUCCESS.bit_length()


def possible_values(chain: Chain, ended: Mapping[str, int], started: Iterable[str], barred: Iterable[str]) -> list[int]:
    """At least every value that each step can come to have, given the codes of those that have ended."""
    possible = [c.WAITING] * len(chain.steps)
    for name, code in ended.items():
        possible[chain.places[name]] = c.exit_value(code)
    for name in started:
        possible[chain.places[name]] = c.ANYTHING
    never = {chain.places[name] for name in barred}
    readers: list[list[int]] = [[] for _ in chain.steps]
    start_rules = [place for place, rule in enumerate(chain.rules) if rule.action.verb == Verb.START]
    for place in start_rules:
        for test in c.tests(chain.rules[place].condition):
            readers[test.step].append(place)

    todo = set(start_rules)
    while todo:
        rule = chain.rules[todo.pop()]
        if not c.holds(rule.condition, possible):
            continue
        for step in rule.action.steps:
            if possible[step] == c.WAITING and step not in never:
                possible[step] = c.ANYTHING
                todo.update(readers[step])
    return possible
