"""Finds rules that probably do not do what their author meant. It reports only what is certain."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from tsbridge.chains import condition as c
from tsbridge.chains.evaluate import possible_values
from tsbridge.chains.finding import ChainFinding
from tsbridge.chains.names import listing
from tsbridge.chains.prover.search import Budget, Moment, OverBudget, Search
from tsbridge.chains.prover.simplify import outcomes_of
from tsbridge.chains.rules import Chain, Rule, Verb
from tsbridge.text import clip


def warnings(chain: Chain, skipped: frozenset[str], units: int) -> Iterator[ChainFinding]:
    """Each of two searches may spend `units`."""
    places = dict.fromkeys(f"{code} in rule {rule.number}" for rule in chain.rules for code in rule.impossible_codes)
    if places:
        yield ChainFinding(
            "code_out_of_range", f"exit codes run from 0 to 255, so no step can have {listing(list(places))}"
        )
    at_once = _ends_at_once(chain)
    if at_once:
        yield at_once
        return

    lint = _LintSearch(chain, skipped)
    lint.run(units, every_order=False)
    is_complete = lint.run(units, every_order=True)
    started = set(lint.start_order)
    fired = set(lint.fired)
    overridden = [chain.rules[index] for index in sorted(lint.overridden - lint.effective)]
    if not is_complete:
        # What a part of the runs never did is only a suspicion. Keep what the rules alone confirm.
        possible = possible_values(chain, ended={}, started=(), barred=())
        started.update(step for step, values in enumerate(possible) if values != c.WAITING)
        fired.update(index for index, rule in enumerate(chain.rules) if c.holds(rule.condition, possible))
        any_end = c.any_of(rule.condition for rule in _ends(chain.rules))
        overridden = [rule for rule in overridden if c.any_of([any_end, rule.condition]) == any_end]

    # A clean-up needs no rule: it starts if the step that it undoes does.
    unstarted = [name for name in chain.steps if chain.places[chain.undoes.get(name, name)] not in started]
    if unstarted:
        yield ChainFinding("never_starts", f"{listing(unstarted)} can never start")
    fired_numbers = {chain.rules[index].number for index in fired}
    unfired = [rule for rule in chain.rules if rule.number not in fired_numbers]
    if unfired:
        yield ChainFinding("never_fires", f"{_named(unfired)} can never fire")
    # A clean-up runs after an END too.
    overridden = [rule for rule in overridden if chain.steps[rule.action.steps[0]] not in chain.undoes]
    if overridden:
        yield ChainFinding("start_overridden", f"an END always wins over the START of {_named(overridden)}")
    if lint.false_success:
        yield _success_after_failure(lint, lint.false_success)


def _ends(rules: Iterable[Rule]) -> list[Rule]:
    return [rule for rule in rules if rule.action.verb == Verb.END]


def _ends_at_once(chain: Chain) -> ChainFinding | None:
    nothing_started = [c.WAITING] * len(chain.steps)
    early = [rule for rule in _ends(chain.rules) if c.holds(rule.condition, nothing_started)]
    if not early:
        return None
    message = f"the chain ends before any step has run, by {_named(early)}"
    if not c.monotone(early[0].condition):
        message += ': "x NOT SUCCEEDED" holds before x starts, so write "x COMPLETED AND x NOT SUCCEEDED"'
    return ChainFinding("ends_at_once", message)


def _success_after_failure(lint: "_LintSearch", moment: Moment) -> ChainFinding:
    chain = lint.chain
    failed = next(chain.steps[step] for step, value in moment.story() if lint.is_failure(step, value))
    rule = _named(_ends(chain.rules[index] for index in moment.fired)[:1])
    message = f"{rule} can end the chain with 0 after {failed} has failed: no alert is sent"
    return ChainFinding("success_after_failure", message)


def _named(rules: Iterable[Rule]) -> str:
    texts = {rule.number: " ".join(rule.when.split()) for rule in rules}
    return listing([f"rule {number} (when {clip(text, 60)})" for number, text in texts.items()])


class _LintSearch(Search):
    """Notes what happens in any run. Skips are temporary, so rules for a skipped step's failure still count."""

    HAS_FAILURE = 1
    CANNOT_SUCCEED = 2  # a skipped step has failed, which it never does, or a clean-up has, which fails the chain

    def __init__(self, chain: Chain, skipped: frozenset[str]) -> None:
        super().__init__(chain, outcomes_of(chain, frozenset()), Budget(0))
        self.excused = {chain.places[name] for name in (*skipped, *chain.undoes)}
        # Their failures mean something else, so they cannot stand in for other steps.
        for step in self.excused:
            self.roles[step] += len(chain.steps)
        self.every_order = False
        self.fired: set[int] = set()
        self.effective: set[int] = set()
        self.overridden: set[int] = set()
        self.false_success: Moment | None = None

    def run(self, units: int, every_order: bool) -> bool:
        """Whether the walk was finished. A single order is cheap, and reaches the far end of a large chain."""
        self.budget = Budget(units)
        self.every_order = every_order
        with suppress(OverBudget):
            for moment in self.walk():
                self._note(moment)
            return True
        return False

    def _note(self, moment: Moment) -> None:
        self.fired.update(moment.fired)
        starts = [index for index in moment.fired if self._has_a_step_to_start(moment, index)]
        if moment.decision.end is None:
            self.effective.update(starts)
        else:
            self.overridden.update(starts)
        if moment.decision.end == 0 and moment.mark == self.HAS_FAILURE and self.false_success is None:
            self.false_success = moment

    def _has_a_step_to_start(self, moment: Moment, rule: int) -> bool:
        if rule not in self.start_rules:
            return False
        if moment.before is None:
            return True
        return any(moment.before.values[step] == c.WAITING for step in self.chain.rules[rule].action.steps)

    def is_failure(self, step: int, value: int) -> bool:
        """A code that a condition singles out, as in `poll ERROR_CODE = 101`, is an answer that the author expects."""
        return value == self.outcomes[step][1]

    def choices(self, moment: Moment, active: list[int]) -> list[int]:
        return super().choices(moment, active) if self.every_order else active[:1]

    def mark(self, moment: Moment) -> int:
        mark = moment.before.mark if moment.before else 0
        for step, value in moment.events.items():
            if step in self.excused and value & c.FAILURE:
                mark = self.CANNOT_SUCCEED
            elif not mark and self.is_failure(step, value):
                mark = self.HAS_FAILURE
        return mark

    def needs(self, rule: int) -> bool:
        return rule not in self.fired
