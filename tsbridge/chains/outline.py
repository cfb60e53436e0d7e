"""Turns a chain's definition into one form, whether it is ordered by rules or by `after`."""

from functools import lru_cache

from tsbridge.chains import after, rules
from tsbridge.chains.after import Dependencies
from tsbridge.chains.rules import Chain
from tsbridge.jobs.definitions import Definition, WrittenRule

Outline = Chain | Dependencies
_Steps = tuple[tuple[str, tuple[str, ...], str | None], ...]  # each step's name, `after` and `cleans_up`


def outline_of(definition: Definition) -> Outline:
    """Raises InvalidInput, pointing at the first mistake."""
    steps = tuple((name, step.after, step.cleans_up) for name, step in definition.steps.items())
    return _parse(steps, definition.rules)


@lru_cache(maxsize=64)
def _parse(steps: _Steps, written_rules: tuple[WrittenRule, ...] | None) -> Outline:
    cleans_up = {name: undone for name, _, undone in steps if undone is not None}
    if written_rules is None:
        return after.parse({name: earlier for name, earlier, _ in steps}, cleans_up)
    return rules.parse([name for name, _, _ in steps], [(rule.when, rule.do) for rule in written_rules], cleans_up)
