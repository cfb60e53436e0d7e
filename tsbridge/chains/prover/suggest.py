"""Suggests a rule that fixes a stall, without changing any run that already ends."""

from collections.abc import Iterator
from contextlib import suppress

from tsbridge.chains import condition as c
from tsbridge.chains.prover.search import Budget, Moment, OverBudget, Search, Story
from tsbridge.chains.prover.simplify import Outcomes, merged
from tsbridge.chains.prover.stall import find_stall
from tsbridge.chains.rules import Chain, Rule, RuleAction, Verb, parse

MAX_CLAUSES = 8

# Of an END's code it matters only whether it is 0, 1, more than 1, or a step's.
_MORE_THAN_1 = 2
_A_STEPS_CODE = 3

_WORDS = {c.SUCCESS: "SUCCEEDED", c.FAILURE: "FAILED", c.HALTED: "STOPPED"}


def suggest(chain: Chain, outcomes: Outcomes, story: Story, budget: Budget) -> tuple[str, str]:
    """A (when, do) that closes every gap if a short one is found within the budget, and else the story's gap."""
    if not chain.steps:
        return "TRUE", "END 0"
    if not story:
        ordinary = (name for name in chain.steps if name not in chain.undoes)
        return "TRUE", f"START {next(ordinary)}"
    if _lacks_only_its_success(chain, story):
        return _clause(chain, outcomes, story, 0, budget), "END 0"
    first = _clause(chain, outcomes, story, 1, budget)
    try:
        return _closing_every_gap(chain, outcomes, first, budget) or first, "END 1"
    except OverBudget:
        return first, "END 1"


def _lacks_only_its_success(chain: Chain, story: Story) -> bool:
    final = dict(story)
    if set(final.values()) != {c.SUCCESS}:
        return False
    has_end_0 = any(rule.action == RuleAction(Verb.END) for rule in chain.rules)
    return len(final) == len(chain.steps) or not has_end_0


def _closing_every_gap(chain: Chain, outcomes: Outcomes, first: str, budget: Budget) -> str | None:
    clauses = [first]
    while len(clauses) <= MAX_CLAUSES and clauses[-1].count(" AND ") < MAX_CLAUSES:
        when = _any_of(clauses)
        mended = chain._replace(rules=(*chain.rules, _rule(chain, when, "END 1")))
        story = find_stall(mended, outcomes, budget)
        if story is None:
            return when
        if all(value & (c.SUCCESS | c.ACTIVE) for _, value in story):
            # A run in which nothing went wrong is a different gap, and should not be ended as a failure.
            return None
        clauses.append(_clause(chain, outcomes, story, 1, budget))
    return None


def _any_of(clauses: list[str]) -> str:
    if len(clauses) == 1:
        return clauses[0]
    return " OR ".join(f"({clause})" if " AND " in clause else clause for clause in clauses)


def _clause(chain: Chain, outcomes: Outcomes, story: Story, code: int, budget: Budget) -> str:
    """The simplest harmless condition that is true at the story's end."""
    final = {step: value for step, value in story if value & c.FINISHED}
    with suppress(OverBudget):
        for when in dict.fromkeys(_guesses(chain, outcomes, final)):
            if _is_harmless(chain, outcomes, _rule(chain, when, f"END {code}"), budget):
                return when
    return _exactly(chain, final)


def _exactly(chain: Chain, final: dict[int, int]) -> str:
    """A condition that is true only in the stalled state, and so needs no check."""
    needs: dict[int, set[c.Condition]] = {}  # for each step, what every rule that starts it requires
    unstarted: set[int] = set()
    for rule in chain.rules:
        if rule.action.verb != Verb.START:
            continue
        needed = set(c.operands(is_and=True, condition=rule.condition))
        for step in rule.action.steps:
            needs[step] = needs.get(step, needed) & needed
        # A monotone rule would have started its steps in the stalled state too. Others have to be ruled out.
        if not c.monotone(rule.condition):
            unstarted.update(rule.action.steps - final.keys())
    implied = {test for step in final for test in needs[step]}
    terms = [_test(chain.steps[step], value) for step, value in final.items() if c.Test(step, value) not in implied]
    terms += [f":{chain.steps[step]}.state = 'NOT_STARTED'" for step in sorted(unstarted)]
    return " AND ".join(terms)


def _guesses(chain: Chain, outcomes: Outcomes, final: dict[int, int]) -> Iterator[str]:
    """Conditions that are true in the stalled state, the broadest first."""
    last = next(reversed(final))
    wrong = [step for step, value in final.items() if value != c.SUCCESS]
    handled = {test.step for rule in chain.rules for test in c.tests(rule.condition) if test.mask & c.FAILURE}
    forgotten = [step for step, ways in enumerate(outcomes) if step not in handled and len(ways) > 1]
    if any(final[step] & c.FAILURE for step in wrong if step in forgotten):
        yield " OR ".join(f"{chain.steps[step]} FAILED" for step in forgotten)
    for step in wrong[-2:] or [last]:
        if final[step] & c.FAILURE:
            yield f"{chain.steps[step]} FAILED"
        blame = _test(chain.steps[step], final[step])
        yield blame
        if step != last:
            yield f"{blame} AND {chain.steps[last]} COMPLETED"


def _test(name: str, value: int) -> str:
    if value in _WORDS:
        return f"{name} {_WORDS[value]}"
    inside = c.codes(value)
    outside = c.codes(c.FAILURE & ~value)
    if len(outside) < len(inside):
        return f"{name} FAILED AND {name} ERROR_CODE NOT IN ({', '.join(map(str, outside))})"
    # A stopped step has this code too.
    guard = f"{name} FAILED AND " if c.STOPPED_CODE in inside else ""
    return f"{guard}{name} ERROR_CODE IN ({', '.join(map(str, inside))})"


def _rule(chain: Chain, when: str, do: str) -> Rule:
    return parse(chain.steps, [(when, do)]).rules[0]


def _is_harmless(chain: Chain, outcomes: Outcomes, new: Rule, budget: Budget) -> bool:
    """Whether every run that ends would, with the new rule last, start and stop the same steps and end the same."""
    budget.spend(sum(15 for rule in chain.rules for _ in c.tests(rule.condition)))
    plain = merged(chain, chain.rules, _kind_of_code)
    rules = (new._replace(action=RuleAction(Verb.START)), *plain.rules)
    # A step that answers the same failure must get its turn, even in a run that stalls.
    is_answered = _a_start_answers(plain, new)
    for moment in _Comparison(chain._replace(rules=rules), outcomes, budget).walk(depth_first=True):
        if is_answered and moment.mark == _Comparison.DIFFERENT:
            return False
        if moment.decision.end is not None and moment.mark and _would_end_otherwise(moment, rules, new.action.code):
            return False
    return True


def _kind_of_code(end: RuleAction) -> int:
    return _A_STEPS_CODE if end.steps else min(end.code, _MORE_THAN_1)


def _a_start_answers(chain: Chain, new: Rule) -> bool:
    blamed = {step: mask & ~c.SUCCESS for step, mask in c.tests(new.condition)}
    starts = (rule for rule in chain.rules if rule.action.verb == Verb.START)
    return any(mask & blamed.get(step, 0) for rule in starts for step, mask in c.tests(rule.condition))


def _would_end_otherwise(moment: Moment, rules: tuple[Rule, ...], new_code: int) -> bool:
    """The run ends at this moment, and the new rule is true now or was before."""
    codes = {rules[index].action.code for index in moment.fired if rules[index].action.verb == Verb.END}
    if moment.before and moment.before.mark:
        return moment.mark == _Comparison.DIFFERENT or codes != {new_code}
    # Both are true at once. Then the earlier END wins, unless it gives 0.
    return new_code != 0 and codes <= {0, _A_STEPS_CODE}


class _Comparison(Search):
    """Rule 0 does nothing. The mark says whether it has been true, and whether ending there would have mattered."""

    SAME = 1
    DIFFERENT = 2

    def mark(self, moment: Moment) -> int:
        earlier = moment.before.mark if moment.before else 0
        if not earlier and 0 not in moment.fired:
            return 0
        # An END lets the STOPs of its own evaluation through, but no later ones.
        stops_later = earlier and moment.decision.stop
        if moment.decision.start or stops_later or c.DELAYED in moment.values:
            return self.DIFFERENT
        return earlier or self.SAME

    def needs(self, rule: int) -> bool:
        return rule == 0
