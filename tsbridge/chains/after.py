"""Reads a chain that is ordered by `after`. It needs no search: a chain with no cycle cannot stall."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from tsbridge.chains import names
from tsbridge.errors import InvalidInput


@dataclass(frozen=True)
class Dependencies:
    steps: tuple[str, ...]  # as written
    after: Mapping[str, tuple[str, ...]]  # as written
    undoes: Mapping[str, str]  # for each clean-up, the step that it undoes
    waits_for: Mapping[str, tuple[str, ...]]  # `after`, and for a clean-up also the step that it undoes
    followers: Mapping[str, list[str]]  # the reverse of `waits_for`
    in_order: tuple[str, ...]  # each step behind all that it waits for
    bit: Mapping[str, int]  # by the place in `in_order`; a set of steps is the sum of their bits
    ancestors: Mapping[str, int]  # the set of steps that each waits for, directly or not

    def comes_after(self, step: str, other: str) -> bool:
        return bool(self.ancestors[step] & self.bit[other])


def parse(after: Mapping[str, Sequence[str]], cleans_up: Mapping[str, str]) -> Dependencies:
    """`after` has an entry for every step. Raises InvalidInput for an unknown name or a cycle."""
    steps = tuple(after)
    index = names.index_steps(steps)
    undoes = names.check_clean_ups(steps, index, cleans_up)
    written = {
        step: _unique(names.spelt(name, f"steps.{step}.after", steps, index) for name in after[step]) for step in steps
    }
    waits_for = dict(written)
    for clean_up, undone in undoes.items():
        waits_for[clean_up] = _unique([*written[clean_up], undone])

    followers: dict[str, list[str]] = {step: [] for step in steps}
    for step in steps:
        for earlier in waits_for[step]:
            followers[earlier].append(step)

    in_order = _sort(waits_for)
    bit = {step: 1 << place for place, step in enumerate(in_order)}
    ancestors: dict[str, int] = {}
    for step in in_order:
        found = 0
        for earlier in waits_for[step]:
            found |= ancestors[earlier] | bit[earlier]
        ancestors[step] = found
    return Dependencies(steps, written, undoes, waits_for, followers, in_order, bit, ancestors)


def _unique(steps: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(steps))


def _sort(waits_for: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    # All steps are added first, so that those which could go in either order keep the written one.
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(waits_for, ()))
    for step, earlier in waits_for.items():
        sorter.add(step, *earlier)
    try:
        return tuple(sorter.static_order())
    except CycleError as error:
        raise InvalidInput(f"steps wait for each other in a cycle: {' -> '.join(error.args[1])}") from None
