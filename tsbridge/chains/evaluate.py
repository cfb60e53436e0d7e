"""One evaluation of a chain's rules. The runner calls `evaluate`; the prover shares `holds` and `decide` with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tsbridge.chains import condition as c
from tsbridge.chains.rules import Chain

NOT_STARTED = "NOT_STARTED"
SCHEDULED = "SCHEDULED"
RUNNING = "RUNNING"
SUCCEEDED = "SUCCEEDED"
FAILED = "FAILED"
STOPPED = "STOPPED"

_VALUES = {NOT_STARTED: c.WAITING, SCHEDULED: c.DELAYED, RUNNING: c.WORKING, SUCCEEDED: c.SUCCESS, STOPPED: c.HALTED}


class Step(NamedTuple):
    state: str = NOT_STARTED
    code: int | None = None


STOPPED_STEP = Step(STOPPED, c.STOPPED_CODE)


class Start(NamedTuple):
    delay: int  # seconds
    rule: int  # an index into Chain.rules


class Decision(NamedTuple):
    end: int | None
    start: dict[str, Start]
    stop: tuple[str, ...]
    stalled: bool


def completed(code: int) -> Step:
    return Step(FAILED if code else SUCCEEDED, code)


def evaluate(chain: Chain, snapshot: Mapping[str, Step]) -> Decision:
    """Test every rule against one snapshot of all the steps, and say what is to be done."""
    values = [_value(snapshot[name]) for name in chain.steps]
    return decide(chain, [index for index, rule in enumerate(chain.rules) if c.holds(rule.condition, values)], values)


def decide(chain: Chain, fired: Iterable[int], values: Sequence[int]) -> Decision:
    """Combine the actions of the rules whose conditions are true, given in written order."""
    end: int | None = None
    start: dict[str, Start] = {}
    stop: dict[str, None] = {}
    for index in fired:
        verb, steps, delay, code = chain.rules[index].action
        if verb == "END":
            end = end or (_code(values[steps[0]]) if steps else code)
        elif verb == "STOP":
            stop.update((chain.steps[step], None) for step in steps if values[step] & c.ACTIVE)
        else:
            for name in (chain.steps[step] for step in steps if values[step] == c.WAITING):
                if name not in start or delay < start[name].delay:
                    start[name] = Start(delay, index)
    if end is not None:
        return Decision(end, {}, tuple(stop), stalled=False)
    return Decision(None, start, tuple(stop), stalled=not (start or c.WORKING in values or c.DELAYED in values))


def _value(step: Step) -> int:
    if step.state != FAILED:
        return _VALUES[step.state]
    # A failure with no usable code must still be a failure to the rules.
    return c.SUCCESS << (step.code if step.code and 0 < step.code <= 255 else 1)


def _code(value: int) -> int:
    if value & c.UNFINISHED:
        return 1
    return c.STOPPED_CODE if value == c.HALTED else value.bit_length() - c.SUCCESS.bit_length()
