"""Finds rules that probably do not do what their author meant. It reports only what is certain."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from tsbridge.chains import condition as c
from tsbridge.chains.prover.search import Budget, Moment, OverBudget, Search, outcomes_of
from tsbridge.chains.rules import Chain

MAX_LISTED = 10


def warnings(chain: Chain, skipped: frozenset[str], units: int) -> Iterator[tuple[str, str]]:
    """Yield (kind, message). Each of three searches may spend `units`."""
    if odd := [f"{code} in rule {n}" for n, rule in enumerate(chain.rules, 1) for code in rule.impossible_codes]:
        yield "code_out_of_range", f"exit codes run from 0 to 255, so no step can have {_listing(odd)}"
    waiting = [c.WAITING] * len(chain.steps)
    ends = {index: rule.condition for index, rule in enumerate(chain.rules) if rule.action.verb == "END"}
    if early := [index for index, condition in ends.items() if c.holds(condition, waiting)]:
        problem = f"the chain ends before any step has run, by {_rules(chain, early)}"
        advice = '"x NOT SUCCEEDED" holds before x starts, so write "x COMPLETED AND x NOT SUCCEEDED"'
        yield "ends_at_once", problem if c.monotone(ends[early[0]]) else f"{problem}: {advice}"
        return

    survey = _Survey(chain, skipped)
    survey.run(units, every_order=False)
    complete = survey.run(units, every_order=True)
    unstarted = [step for step in range(len(chain.steps)) if step not in survey.rank]
    unfired = [index for index in range(len(chain.rules)) if index not in survey.fired]
    overridden = sorted(survey.overridden - survey.effective)
    if not complete:
        # What a part of the runs never did is only a suspicion. Keep what the rules alone confirm.
        possible = [c.ANYTHING] * len(chain.steps)
        survey.budget = Budget(units)
        with suppress(OverBudget):
            possible = survey.reach([rule.condition for rule in chain.rules], waiting)
        unstarted = [step for step in unstarted if possible[step] == c.WAITING]
        unfired = [index for index in unfired if not c.holds(chain.rules[index].condition, possible)]
        any_end = c.join(False, ends.values())
        overridden = [i for i in overridden if c.join(False, [any_end, chain.rules[i].condition]) == any_end]

    if unstarted:
        yield "never_starts", f"{_listing(chain.steps[step] for step in unstarted)} can never start"
    if unfired:
        yield "never_fires", f"{_rules(chain, unfired)} can never fire"
    if overridden:
        yield "start_overridden", f"an END always wins over the START of {_rules(chain, overridden)}"
    if moment := survey.false_success:
        failed = next(chain.steps[step] for step, value in moment.story() if survey.is_failure(step, value))
        rule = _rules(chain, [index for index in moment.fired if index in ends][:1])
        yield "success_after_failure", f"{rule} can end the chain with 0 after {failed} has failed: no alert is sent"


class _Survey(Search):
    """Notes what happens in any run. Skips are temporary, so rules for a skipped step's failure still count."""

    FAILED, UNREAL = 1, 2

    def __init__(self, chain: Chain, skipped: frozenset[str]) -> None:
        super().__init__(chain, outcomes_of(chain, frozenset()), Budget(0))
        self.skipped = {self.index[name] for name in skipped if name in self.index}
        self.roles = [~role if step in self.skipped else role for step, role in enumerate(self.roles)]
        self.every_order = False
        self.fired: set[int] = set()
        self.effective: set[int] = set()
        self.overridden: set[int] = set()
        self.false_success: Moment | None = None

    def run(self, units: int, every_order: bool) -> bool:
        """Whether the walk was finished. A single order is cheap, and reaches the far end of a large chain."""
        self.budget, self.every_order = Budget(units), every_order
        with suppress(OverBudget):
            for moment in self.walk():
                self.fired.update(moment.fired)
                for index in moment.fired:
                    verb, steps, _, _ = self.chain.rules[index].action
                    if verb == "START" and any(
                        not moment.before or moment.before.values[s] == c.WAITING for s in steps
                    ):
                        (self.effective if moment.decision.end is None else self.overridden).add(index)
                if moment.decision.end == 0 and moment.mark == self.FAILED:
                    self.false_success = self.false_success or moment
            return True
        return False

    def is_failure(self, step: int, value: int) -> bool:
        """A code that a condition singles out, as in `poll ERROR_CODE = 101`, is an answer that the author expects."""
        return value == self.outcomes[step][1]

    def choices(self, moment: Moment, active: list[int]) -> list[int]:
        return super().choices(moment, active) if self.every_order else active[:1]

    def mark(self, moment: Moment) -> int:
        mark = moment.before.mark if moment.before else 0
        for step, value in moment.events.items():
            if step in self.skipped and value & c.FAILURE:
                mark = self.UNREAL
            elif self.is_failure(step, value):
                mark = mark or self.FAILED
        return mark

    def needs(self, rule: int) -> bool:
        return rule not in self.fired


def _rules(chain: Chain, indexes: list[int]) -> str:
    texts = ((index + 1, " ".join(chain.rules[index].when.split())) for index in indexes)
    return _listing(f"rule {n} (when {text if len(text) <= 60 else text[:57] + '...'})" for n, text in texts)


def _listing(items: Iterable[str]) -> str:
    every = list(items)
    more = len(every) - MAX_LISTED
    return ", ".join(every[:MAX_LISTED]) + (f" and {more} more" if more > 0 else "")
