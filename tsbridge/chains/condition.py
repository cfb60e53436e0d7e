"""A rule's condition as a tree of tests, independent of how it was worded.

A step's *value* is one bit: a state, or the exit code that it finished with. A set of values is a mask. Every
condition comes down to tests of "this step's value is in this mask" under AND and OR. The parser folds NOT and SQL's
*unknown* into the masks, so nothing else has to know about either.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

WAITING = 1  # NOT_STARTED, in the rules' words
DELAYED = 2  # SCHEDULED
WORKING = 4  # RUNNING
HALTED = 8  # STOPPED
SUCCESS = 16  # exit code 0; the other codes have the 255 bits above it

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
    is_and: bool  # or else it is an OR
    parts: frozenset["Test | Group"]


Condition = Test | Group
TRUE = Group(True, frozenset())
FALSE = Group(False, frozenset())


def exit_value(code: int) -> int:
    return SUCCESS << code


def codes(mask: int) -> list[int]:
    """The exit codes in a mask."""
    return [code for code in range(256) if mask & exit_value(code)]


def holds(condition: Condition, values: Sequence[int]) -> bool:
    """Whether the condition is true. Given several possible values for a step, whether it might be."""
    if isinstance(condition, Test):
        return bool(values[condition.step] & condition.mask)
    # One false part decides an AND, and one true part decides an OR.
    deciding = not condition.is_and
    for part in condition.parts:
        if holds(part, values) == deciding:
            return deciding
    return condition.is_and


def all_of(parts: Iterable[Condition]) -> Condition:
    return join(True, parts)


def any_of(parts: Iterable[Condition]) -> Condition:
    return join(False, parts)


def join(is_and: bool, parts: Iterable[Condition]) -> Condition:
    """The AND or OR of the parts: flat, without constants, and with one test for each step."""
    masks: dict[int, int] = {}
    kept: set[Condition] = set()
    for part in parts:
        for item in operands(is_and, part):
            if isinstance(item, Test):
                earlier = masks.get(item.step, item.mask)
                masks[item.step] = earlier & item.mask if is_and else earlier | item.mask
            elif item.parts:
                kept.add(item)
            else:
                # This is FALSE in an AND, or TRUE in an OR. The other constant has no operands.
                return item
    kept.update(Test(step, mask) for step, mask in masks.items())
    if len(kept) == 1:
        return kept.pop()
    return Group(is_and, frozenset(kept))


def operands(is_and: bool, condition: Condition) -> Iterable[Condition]:
    """The parts of the condition, read as an AND or as an OR."""
    if isinstance(condition, Group) and condition.is_and == is_and:
        return condition.parts
    return (condition,)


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
        if mask == possible:
            return TRUE
        return Test(condition.step, mask) if mask else FALSE
    # Only the parts that can change are joined again, since a group may have a thousand.
    touched = [part for part in condition.parts if isinstance(part, Group) or part.step in known]
    if not touched:
        return condition
    changed = join(condition.is_and, [assume(part, known) for part in touched])
    deciding = FALSE if condition.is_and else TRUE
    if changed == deciding:
        return changed
    parts = condition.parts.difference(touched).union(operands(condition.is_and, changed))
    if len(parts) == 1:
        return next(iter(parts))
    return Group(condition.is_and, parts)


def narrow(condition: Condition, known: Mapping[int, int]) -> Condition:
    """Tighten each part of an AND by the tests beside it, so that a guarded NOT reads as the plain test that it is."""
    if isinstance(condition, Test):
        return assume(condition, known)
    known_inside = dict(known)
    if condition.is_and:
        for part in condition.parts:
            if isinstance(part, Test):
                known_inside[part.step] = part.mask & known.get(part.step, ANYTHING)
    narrowed = (narrow(part, known if isinstance(part, Test) else known_inside) for part in condition.parts)
    return join(condition.is_and, narrowed)


def monotone(condition: Condition) -> bool:
    """Whether it tests only for ways to finish. Once true it then stays true, whatever the order of events."""
    return not any(test.mask & UNFINISHED for test in tests(condition))
