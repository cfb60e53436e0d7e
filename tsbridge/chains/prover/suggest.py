"""Words a rule that ends a stalled run, and that changes no run which already ends."""

from collections.abc import Iterator
from contextlib import suppress

from tsbridge.chains import condition as c
from tsbridge.chains.prover.search import Budget, Moment, Outcomes, OverBudget, Search, merged
from tsbridge.chains.prover.stall import find_stall
from tsbridge.chains.rules import Action, Chain, Rule, parse

MAX_CLAUSES = 8
_ANY_CODE = 3


def suggest(chain: Chain, outcomes: Outcomes, story: list[tuple[int, int]], budget: Budget) -> tuple[str, str]:
    """A (when, do) that closes every gap if a short one is found within the budget, and else the story's gap."""
    if not story:
        return ("TRUE", f"START {chain.steps[0]}") if chain.steps else ("TRUE", "END 0")
    results = list(dict(story).values())
    has_end_0 = any(rule.action == Action("END") for rule in chain.rules)
    if set(results) == {c.SUCCESS} and (len(results) == len(chain.steps) or not has_end_0):
        return _clause(chain, outcomes, story, 0, budget), "END 0"
    clauses = [_clause(chain, outcomes, story, 1, budget)]
    with suppress(OverBudget):
        while len(clauses) <= MAX_CLAUSES and all(clause.count(" AND ") < MAX_CLAUSES for clause in clauses):
            when = " OR ".join(f"({clause})" if " AND " in clause and clauses[1:] else clause for clause in clauses)
            mended = Chain(chain.steps, (*chain.rules, _rule(chain, when, "END 1")))
            other = find_stall(mended, outcomes, budget)
            if other is None:
                return when, "END 1"
            if all(value & (c.SUCCESS | c.ACTIVE) for _, value in other):
                break  # a run in which nothing went wrong is a different gap, and should not be ended as a failure
            clauses.append(_clause(chain, outcomes, other, 1, budget))
    return clauses[0], "END 1"


def _clause(chain: Chain, outcomes: Outcomes, story: list[tuple[int, int]], code: int, budget: Budget) -> str:
    """The simplest harmless condition that is true at the story's end."""
    final = {step: value for step, value in story if value & c.FINISHED}
    with suppress(OverBudget):
        for when in dict.fromkeys(_guesses(chain, outcomes, final)):
            if _harmless(chain, outcomes, _rule(chain, when, f"END {code}"), budget):
                return when
    return _exactly(chain, final)


def _exactly(chain: Chain, final: dict[int, int]) -> str:
    """A condition that is true only in the stalled state, and so needs no check."""
    needs: dict[int, set[c.Condition]] = {}
    unstarted: set[int] = set()
    for rule in chain.rules:
        if rule.action.verb == "START":
            needed = set(c.operands(True, rule.condition))
            for step in rule.action.steps:
                needs[step] = needs[step] & needed if step in needs else needed
            # A monotone rule would have started its steps in the stalled state too. Others have to be ruled out.
            if not c.monotone(rule.condition):
                unstarted.update(rule.action.steps - final.keys())
    implied = {test for step in final for test in needs[step]}
    terms = [_test(chain.steps[step], value) for step, value in final.items() if (step, value) not in implied]
    return " AND ".join(terms + [f":{chain.steps[step]}.state = 'NOT_STARTED'" for step in sorted(unstarted)])


def _guesses(chain: Chain, outcomes: Outcomes, final: dict[int, int]) -> Iterator[str]:
    last = next(reversed(final))
    wrong = [step for step, value in final.items() if value != c.SUCCESS]
    handled = {test.step for rule in chain.rules for test in c.tests(rule.condition) if test.mask & c.FAILURE}
    forgotten = [step for step, ways in enumerate(outcomes) if step not in handled and ways[1:]]
    if any(final[step] & c.FAILURE for step in wrong if step in forgotten):
        yield " OR ".join(f"{chain.steps[step]} FAILED" for step in forgotten)
    for step in wrong[-2:] or [last]:
        blame = _test(chain.steps[step], final[step])
        yield f"{chain.steps[step]} FAILED" if final[step] & c.FAILURE else blame
        yield blame
        if step != last:
            yield f"{blame} AND {chain.steps[last]} COMPLETED"


def _test(name: str, value: int) -> str:
    if word := {c.SUCCESS: "SUCCEEDED", c.FAILURE: "FAILED", c.HALTED: "STOPPED"}.get(value):
        return f"{name} {word}"
    inside, outside = c.codes(value), c.codes(c.FAILURE & ~value)
    if len(outside) < len(inside):
        return f"{name} FAILED AND {name} ERROR_CODE NOT IN ({', '.join(map(str, outside))})"
    guard = f"{name} FAILED AND " if c.STOPPED_CODE in inside else ""
    return f"{guard}{name} ERROR_CODE IN ({', '.join(map(str, inside))})"


def _rule(chain: Chain, when: str, do: str) -> Rule:
    return parse(chain.steps, [(when, do)]).rules[0]


def _harmless(chain: Chain, outcomes: Outcomes, new: Rule, budget: Budget) -> bool:
    """Whether every run that ends would, with the new rule last, start and stop the same steps and end the same."""
    code = new.action.code
    budget.spend(sum(15 for rule in chain.rules for _ in c.tests(rule.condition)))
    # Of an END's code it matters only whether it is 0, 1, more than 1, or a step's.
    plain = merged(chain, chain.rules, lambda end: _ANY_CODE if end.steps else min(end.code, 2))
    rules = (new._replace(action=Action("START")), *plain.rules)
    # Where a START answers the same failure, it is a clean-up, which must get its turn even in a run that stalls.
    blamed = {step: mask & ~c.SUCCESS for step, mask in c.tests(new.condition)}
    starts = (test for rule in plain.rules if rule.action.verb == "START" for test in c.tests(rule.condition))
    cleans_up = any(mask & blamed.get(step, 0) for step, mask in starts)
    for moment in _Comparison(Chain(chain.steps, rules), outcomes, budget).walk(depth_first=True):
        if cleans_up and moment.mark == _Comparison.DIFFERENT:
            return False
        if moment.decision.end is None or not moment.mark:
            continue
        codes = {rules[index].action.code for index in moment.fired if rules[index].action.verb == "END"}
        if moment.before and moment.before.mark:
            if moment.mark == _Comparison.DIFFERENT or codes != {code}:
                return False
        elif code and codes <= {0, _ANY_CODE}:  # both at once: an earlier END wins, unless it gives 0
            return False
    return True


class _Comparison(Search):
    """Rule 0 does nothing. The mark says whether it has been true, and whether ending there would have mattered."""

    SAME, DIFFERENT = 1, 2

    def mark(self, moment: Moment) -> int:
        earlier = moment.before.mark if moment.before else 0
        if not earlier and 0 not in moment.fired:
            return 0
        acts = moment.decision.start or (earlier and moment.decision.stop) or c.DELAYED in moment.values
        return self.DIFFERENT if acts else earlier or self.SAME

    def needs(self, rule: int) -> bool:
        return rule == 0
