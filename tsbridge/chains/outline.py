"""From a chain's definition to the order of its steps, whichever way that is written."""

from collections.abc import Collection, Mapping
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


def predecessors(outline: Outline) -> Mapping[str, Collection[str]]:
    """For each step, the steps whose state can make it start."""
    if isinstance(outline, Dependencies):
        return outline.waits_for
    found: dict[str, set[str]] = {name: set() for name in outline.steps}
    for rule in outline.rules:
        if rule.action.verb == rules.Verb.START:
            for step in rule.action.steps:
                found[outline.steps[step]] |= rule.reads
    return found


def with_followers(steps: Collection[str], earlier: Mapping[str, Collection[str]]) -> set[str]:
    """These steps and all that come after them, given each step's predecessors."""
    followers: dict[str, list[str]] = {}
    for step, others in earlier.items():
        for other in others:
            followers.setdefault(other, []).append(step)
    return reached_from(steps, followers)


def reached_from(steps: Collection[str], links: Mapping[str, Collection[str]]) -> set[str]:
    """These steps and all that the links lead to, directly or not."""
    found = set(steps)
    todo = list(steps)
    while todo:
        fresh = [step for step in links.get(todo.pop(), ()) if step not in found]
        found.update(fresh)
        todo += fresh
    return found
