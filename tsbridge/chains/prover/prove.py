"""Decides, before a chain ever runs, whether any exit codes and finish order can stall it."""

from itertools import groupby

from tsbridge.chains import condition as c
from tsbridge.chains.evaluate import STALL
from tsbridge.chains.finding import ChainFinding
from tsbridge.chains.names import listing
from tsbridge.chains.prover.lint import warnings
from tsbridge.chains.prover.search import Budget, OverBudget, Story
from tsbridge.chains.prover.simplify import Outcomes, outcomes_of
from tsbridge.chains.prover.stall import find_stall
from tsbridge.chains.prover.suggest import suggest
from tsbridge.chains.rules import Chain

# A unit is about the work of looking at one test in one condition.
PROOF_BUDGET = 10_000_000
SUGGESTION_BUDGET = 1_500_000
WARNING_BUDGET = 600_000
MAX_TOLD = 12

_VERBS = {c.SUCCESS: "succeeds", c.FAILURE: "fails", c.HALTED: "is stopped", c.WORKING: "starts after its delay"}


def examine(chain: Chain, skipped: frozenset[str] = frozenset()) -> list[ChainFinding]:
    """A `can_stall` or `not_proved` first, unless the chain is proved safe; then warnings. Skipped steps succeed."""
    chain = _narrowed(chain)
    return [*_prove(chain, outcomes_of(chain, skipped)), *warnings(chain, skipped, WARNING_BUDGET)]


def stall_story(chain: Chain, skipped: frozenset[str]) -> str | None:
    """How the chain can stall, if a way is found within the budget."""
    chain = _narrowed(chain)
    try:
        story = _search(chain, outcomes_of(chain, skipped))
    except OverBudget:
        return None
    return None if story is None else _tell(chain, story)


def _narrowed(chain: Chain) -> Chain:
    return chain._replace(rules=tuple(rule._replace(condition=c.narrow(rule.condition, {})) for rule in chain.rules))


def _prove(chain: Chain, outcomes: Outcomes) -> list[ChainFinding]:
    try:
        story = _search(chain, outcomes)
    except OverBudget:
        problem = "too many different runs to prove that none stalls"
        return [
            ChainFinding("not_proved", f"{problem}; use fewer NOTs and STOPs among parallel steps, or nest a chain")
        ]
    if story is None:
        return []
    rule = suggest(chain, outcomes, story, Budget(SUGGESTION_BUDGET))
    return [ChainFinding("can_stall", _tell(chain, story), rule)]


def _search(chain: Chain, outcomes: Outcomes) -> Story | None:
    try:
        return find_stall(chain, outcomes, Budget(PROOF_BUDGET * 9 // 10))
    except OverBudget:
        # When there are too many short runs to find the shortest stall, a longer one is still better than no answer.
        return find_stall(chain, outcomes, Budget(PROOF_BUDGET // 10), shortest=False)


def _tell(chain: Chain, story: Story) -> str:
    if not story:
        return f"no rule starts a step: {STALL}"
    told: list[str] = []
    for is_success, events in groupby(story, key=lambda event: event[1] == c.SUCCESS):
        words = [f"{chain.steps[step]} {_verb(value)}" for step, value in events]
        if is_success and len(story) > MAX_TOLD and len(words) > 3:
            words[1:-1] = [f"{len(words) - 2} more steps succeed"]
        told += words
    return f"{listing(told, MAX_TOLD)}: {STALL}"


def _verb(value: int) -> str:
    return _VERBS.get(value) or f"fails with {c.codes(value)[0]}"
