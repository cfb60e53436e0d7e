"""Decides, before a chain ever runs, whether any exit codes and finish order can stall it."""

from contextlib import suppress
from typing import NamedTuple

from tsbridge.chains import condition as c
from tsbridge.chains.prover.lint import warnings
from tsbridge.chains.prover.search import Budget, Outcomes, OverBudget, outcomes_of
from tsbridge.chains.prover.stall import find_stall
from tsbridge.chains.prover.suggest import suggest
from tsbridge.chains.rules import Chain

# A unit is about the work of looking at one test in one condition.
PROOF_BUDGET = 10_000_000
SUGGESTION_BUDGET = 1_500_000
WARNING_BUDGET = 600_000
MAX_TOLD = 12


class Finding(NamedTuple):
    kind: str
    message: str
    rule: tuple[str, str] | None = None  # a (when, do) to add after the other rules


def examine(chain: Chain, skipped: frozenset[str] = frozenset()) -> list[Finding]:
    """A `can_stall` or `not_proved` first, unless the chain is proved safe; then warnings. Skipped steps succeed."""
    chain = Chain(chain.steps, tuple(rule._replace(condition=c.narrow(rule.condition, {})) for rule in chain.rules))
    return _prove(chain, outcomes_of(chain, skipped)) + [Finding(*w) for w in warnings(chain, skipped, WARNING_BUDGET)]


def _prove(chain: Chain, outcomes: Outcomes) -> list[Finding]:
    # When there are too many short runs to find the shortest stall, a longer one is still better than no answer.
    for shortest, units in (True, PROOF_BUDGET * 9 // 10), (False, PROOF_BUDGET // 10):
        with suppress(OverBudget):
            story = find_stall(chain, outcomes, Budget(units), shortest)
            if story is None:
                return []
            rule = suggest(chain, outcomes, story, Budget(SUGGESTION_BUDGET))
            return [Finding("can_stall", _tell(chain, story), rule)]
    problem = "too many different runs to prove that none stalls"
    return [Finding("not_proved", f"{problem}; use fewer NOTs and STOPs among parallel steps, or nest a chain")]


def _tell(chain: Chain, story: list[tuple[int, int]]) -> str:
    if not story:
        return "no rule starts a step: nothing is running and no rule ends the chain"
    verbs = {c.SUCCESS: "succeeds", c.FAILURE: "fails", c.HALTED: "is stopped", c.WORKING: "starts after its delay"}
    told = [f"{chain.steps[step]} {verbs.get(value) or f'fails with {c.codes(value)[0]}'}" for step, value in story]
    if len(told) > MAX_TOLD:
        # Keep the start, the end and what went wrong, since the long middle is nearly always successes.
        notable = [at for at, (_, value) in enumerate(story) if value != c.SUCCESS][: MAX_TOLD // 2]
        kept = sorted({0, *notable, len(told) - 1})
        short = []
        for previous, at in zip([-1, *kept], kept, strict=False):
            between = [value for _, value in story[previous + 1 : at]]
            verb = "succeed" if set(between) == {c.SUCCESS} else "finish"
            short += [f"{len(between)} more steps {verb}"] if len(between) > 1 else told[previous + 1 : at]
            short.append(told[at])
        told = short
    return f"{', '.join(told)}: nothing is running and no rule ends the chain"
