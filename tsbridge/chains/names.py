"""The names of a chain's steps, which ignore case in both kinds of chain."""

import re
from collections.abc import Mapping, Sequence

from tsbridge.errors import InvalidInput
from tsbridge.text import clip, printable, unknown

MAX_STEPS = 1_000
MAX_NAME = 64
NAME = r"[A-Za-z][A-Za-z0-9_$#]*"


def quote(text: str) -> str:
    return f'"{printable(clip(text, MAX_NAME + 3))}"'


def listing(names: Sequence[str], most: int = 10) -> str:
    shown = ", ".join(names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown


def index_steps(steps: Sequence[str]) -> dict[str, int]:
    """Check the names, and give each one's position by its upper-case form."""
    if len(steps) > MAX_STEPS:
        raise InvalidInput(f"a chain may have at most {MAX_STEPS:,} steps")
    index: dict[str, int] = {}
    for position, name in enumerate(steps):
        if len(name) > MAX_NAME or not re.fullmatch(NAME, name):
            form = f"a letter followed by letters, digits, _, $ or #, at most {MAX_NAME} characters in all"
            raise InvalidInput(f"step {quote(name)}: a step's name is {form}")
        first = index.setdefault(name.upper(), position)
        if first != position:
            raise InvalidInput(f'steps "{steps[first]}" and "{name}" have the same name, since names ignore case')
    return index


def spelt(name: str, place: str, steps: Sequence[str], index: Mapping[str, int]) -> str:
    """The step that a key names, as the chain spells it."""
    position = index.get(name.upper())
    if position is None:
        raise InvalidInput(f"{place}: {unknown('step', name, steps)}")
    return steps[position]


def check_clean_ups(steps: Sequence[str], index: Mapping[str, int], written: Mapping[str, str]) -> dict[str, str]:
    """For each clean-up, the step that it undoes."""
    undoes = {name: spelt(target, f"steps.{name}.cleans_up", steps, index) for name, target in written.items()}
    for name, target in undoes.items():
        if target == name:
            raise InvalidInput(f"steps.{name}.cleans_up: a step cannot clean up after itself")
        if target in undoes:
            raise InvalidInput(f"steps.{name}.cleans_up: {target} is a clean-up itself; name the step that it undoes")
    return undoes
