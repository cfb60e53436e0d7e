"""Makes a chain smaller before it is searched, in ways that change nothing that its rules can tell."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tsbridge.chains import condition as c
from tsbridge.chains.rules import Chain, Rule, RuleAction, Verb

Outcomes = Sequence[tuple[int, ...]]  # for each step, the masks of the ways in which it can exit


def outcomes_of(chain: Chain, skipped: frozenset[str]) -> Outcomes:
    """Split each step's exit codes into the fewest sets that the conditions treat alike: success, then by size."""
    failures = [[] if name in skipped else [c.FAILURE] for name in chain.steps]
    distinct_tests = {test for rule in chain.rules for test in c.tests(rule.condition)}
    for step, mask in distinct_tests:
        halves = (half for codes in failures[step] for half in (codes & mask, codes & ~mask))
        failures[step] = [half for half in halves if half]
    return [(c.SUCCESS, *sorted(sets, key=_largest_first)) for sets in failures]


def _largest_first(codes: int) -> tuple[int, int]:
    return -codes.bit_count(), codes


def merged(chain: Chain, rules: Iterable[Rule], end_code: Callable[[RuleAction], int]) -> Chain:
    """One rule for each action, with the ENDs' codes cut down to what matters. Steps with like rules become alike."""
    conditions = defaultdict(list)
    for rule in rules:
        if rule.condition == c.FALSE:
            continue
        action = rule.action
        if action.verb == Verb.END:
            action = RuleAction(Verb.END, code=end_code(action))
        conditions[action].append(rule.condition)
    joined = (Rule(0, "", "", frozenset(), c.any_of(parts), action) for action, parts in conditions.items())
    return chain._replace(rules=tuple(joined))


def roles_of(chain: Chain, outcomes: Outcomes) -> list[int]:
    """Number the steps, so that two with the same number could swap names once both have started."""
    mentions: list[set[object]] = [{ways} for ways in outcomes]
    for index, rule in enumerate(chain.rules):
        todo: list[tuple[c.Group | None, c.Condition]] = [(None, rule.condition)]
        while todo:
            parent, part = todo.pop()
            if isinstance(part, c.Test):
                mentions[part.step].add((index, parent, part.mask))
            else:
                todo.extend((part, child) for child in part.parts)
        for step in rule.action.steps:
            if rule.action.verb == Verb.STOP:
                mentions[step].add((Verb.STOP, rule.condition))
            elif rule.action.verb == Verb.END:
                mentions[step].add(index)
    numbers: dict[frozenset[object], int] = {}
    return [numbers.setdefault(frozenset(places), len(numbers)) for places in mentions]
