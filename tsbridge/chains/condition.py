"""What a rule's condition means, once its wording is gone.

A step's *value* is one bit: a state, or the exit code that it finished with. A set of values is a mask. Every
condition comes down to tests of "this step's value is in this mask" under AND and OR. The parser folds NOT and SQL's
*unknown* into the masks, so nothing else has to know about either.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

WAITING, DELAYED, WORKING, HALTED, SUCCESS = 1, 2, 4, 8, 16  # exit code n is SUCCESS << n
ACTIVE = DELAYED | WORKING
UNFINISHED = WAITING | ACTIVE
ANYTHING = (SUCCESS << 256) - 1
FINISHED = ANYTHING & ~UNFINISHED
EXITED = FINISHED & ~HALTED
FAILURE = EXITED & ~SUCCESS
STOPPED_CODE = 143


class Test(NamedTuple):
    step: int  # an index, because names hash differently in each process and the prover must be deterministic
    mask: int


class Group(NamedTuple):
    every: bool  # AND, or else OR
    parts: frozenset["Test | Group"]


Condition = Test | Group
TRUE = Group(True, frozenset())
FALSE = Group(False, frozenset())


def holds(condition: Condition, values: Sequence[int]) -> bool:
    """Whether the condition is true. Given several possible values for a step, whether it might be."""
    if isinstance(condition, Test):
        return bool(values[condition.step] & condition.mask)
    for part in condition.parts:
        if holds(part, values) != condition.every:
            return not condition.every
    return condition.every


def join(every: bool, parts: Iterable[Condition]) -> Condition:
    """The AND or OR of the parts: flat, without constants, and with one test for each step."""
    masks: dict[int, int] = {}
    kept: set[Condition] = set()
    for part in parts:
        for item in operands(every, part):
            if isinstance(item, Test):
                earlier = masks.get(item.step, item.mask)
                masks[item.step] = earlier & item.mask if every else earlier | item.mask
            elif item.parts:
                kept.add(item)
            else:
                return item
    kept.update(Test(step, mask) for step, mask in masks.items())
    return kept.pop() if len(kept) == 1 else Group(every, frozenset(kept))


def operands(every: bool, condition: Condition) -> Iterable[Condition]:
    """The parts of the condition, read as an AND or as an OR."""
    return condition.parts if isinstance(condition, Group) and condition.every == every else (condition,)


def tests(condition: Condition) -> Iterator[Test]:
    if isinstance(condition, Test):
        yield condition
    else:
        for part in condition.parts:
            yield from tests(part)


def assume(condition: Condition, known: Mapping[int, int]) -> Condition:
    """What is left of the condition when these steps can only have these values."""
    if isinstance(condition, Test):
        possible = known.get(condition.step, ANYTHING)
        mask = condition.mask & possible
        return TRUE if mask == possible else Test(condition.step, mask) if mask else FALSE
    touched = [part for part in condition.parts if isinstance(part, Group) or part.step in known]
    if not touched:
        return condition
    changed = join(condition.every, [assume(part, known) for part in touched])
    if changed == (FALSE if condition.every else TRUE):
        return changed
    parts = condition.parts.difference(touched).union(operands(condition.every, changed))
    return next(iter(parts)) if len(parts) == 1 else Group(condition.every, parts)


def codes(mask: int) -> list[int]:
    """The exit codes in a mask."""
    return [code for code in range(256) if mask & SUCCESS << code]


def narrow(condition: Condition, known: Mapping[int, int]) -> Condition:
    """Tighten each part of an AND by the tests beside it, so that a guarded NOT reads as the plain test that it is."""
    if isinstance(condition, Test):
        return assume(condition, known)
    beside = [part for part in condition.parts if condition.every and isinstance(part, Test)]
    inner = {**known, **{step: mask & known.get(step, ANYTHING) for step, mask in beside}} if beside else known
    return join(condition.every, (narrow(part, known if isinstance(part, Test) else inner) for part in condition.parts))


def monotone(condition: Condition) -> bool:
    """Whether it tests only for ways to finish. Once true it then stays true, whatever the order of events."""
    return not any(test.mask & UNFINISHED for test in tests(condition))
