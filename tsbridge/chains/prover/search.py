"""Explores every way that a chain can run, skipping ways that its rules cannot tell apart.

- Exit codes that no condition separates are one outcome.
- A step that has finished, or can no longer start, is folded into the conditions and forgotten. Pasts that leave the
  same conditions then meet again.
- Of running steps that the rules treat alike, only one is tried as the next to finish.

Steps and rules are indexes here, into `Chain.steps` and `Chain.rules`.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from tsbridge.chains import condition as c
from tsbridge.chains.evaluate import Decision, decide
from tsbridge.chains.prover.simplify import Outcomes, roles_of
from tsbridge.chains.rules import Chain, Rule, Verb

Story = list[tuple[int, int]]  # the events of a run: each is a step and its new value
FORGOTTEN = 0


class OverBudget(Exception):
    """The search was given up, so nothing follows from what it did not find."""


class Budget:
    """Work is counted instead of timed, so that a chain gets the same verdict on every machine."""

    def __init__(self, units: int) -> None:
        self.left = units

    def spend(self, units: int) -> None:
        self.left -= units
        if self.left < 0:
            raise OverBudget


class Moment(NamedTuple):
    """One evaluation in one run."""

    before: "Moment | None"
    events: dict[int, int]  # the steps that changed since the evaluation before, with their new values
    fired: list[int]
    decision: Decision
    values: tuple[int, ...]  # with the decision's starts carried out
    conditions: tuple[c.Condition, ...]  # what is left of each rule's
    mark: int = 0  # what the caller needs to remember of the past; moments with different marks never meet

    def story(self) -> Story:
        events: Story = []
        moment: Moment | None = self
        while moment:
            events.extend(reversed(moment.events.items()))
            moment = moment.before
        return events[::-1]


class Search:
    """Tries every finish order. Subclasses narrow `choices`, or watch each evaluation through `mark`."""

    def __init__(self, chain: Chain, outcomes: Outcomes, budget: Budget) -> None:
        self.chain = chain
        self.outcomes = outcomes
        self.budget = budget
        self.roles = roles_of(chain, outcomes)
        self.start_order: dict[int, None] = {}  # the steps that have started in any run, in the order first seen
        self.readers: list[set[int]] = [set() for _ in chain.steps]  # for each step, the rules that test it
        self.acting_on: list[set[int]] = [set() for _ in chain.steps]  # and the rules that start or stop it
        self.start_rules: set[int] = set()
        self.always_tested: set[int] = set()  # rules that can take effect though nothing that they read has finished
        self.visible_delays: set[int] = set()  # steps whose delay a condition can see
        self.end_code_steps: set[int] = set()  # steps whose code an END passes on
        self.costs: list[int] = []  # of testing each rule
        for index, rule in enumerate(chain.rules):
            self._index_condition(index, rule)
            self._index_action(index, rule)

    def _index_condition(self, index: int, rule: Rule) -> None:
        tests = list(c.tests(rule.condition))
        self.costs.append(2 + len(tests))
        for step, mask in tests:
            self.readers[step].add(index)
            if mask & c.UNFINISHED not in (0, c.UNFINISHED):
                self.always_tested.add(index)
            if mask & c.ACTIVE in (c.DELAYED, c.WORKING):
                self.visible_delays.add(step)

    def _index_action(self, index: int, rule: Rule) -> None:
        if rule.action.verb == Verb.END:
            self.end_code_steps.update(rule.action.steps)
            return
        if rule.action.verb == Verb.START:
            self.start_rules.add(index)
        else:
            self.always_tested.add(index)
        for step in rule.action.steps:
            self.acting_on[step].add(index)

    def walk(self, depth_first: bool = False) -> Iterator[Moment]:
        """Yield evaluations, those after fewer exits first unless `depth_first`. Raises OverBudget."""
        seen: set[object] = set()
        queue: deque[Iterator[Moment]] = deque([self._evaluate_until_stable(None, {})])
        while queue:
            moments = queue.pop() if depth_first else queue.popleft()
            for moment in moments:
                yield moment
                if moment.decision.end is not None or moment.decision.stop:
                    continue
                # Hashing a moment is costly, so it is added at once instead of being looked up first.
                count = len(seen)
                seen.add((moment.values, moment.conditions, moment.mark))
                if len(seen) > count:
                    queue.append(self._successors(moment))

    def choices(self, moment: Moment, active: list[int]) -> list[int]:
        """The steps to try as the next to finish: of those that are alike, the first."""
        first_of_kind = {(self.roles[step], moment.values[step]): step for step in reversed(active)}
        return list(reversed(first_of_kind.values()))

    def mark(self, moment: Moment) -> int:
        return 0

    def needs(self, rule: int) -> bool:
        """Whether to go on testing a rule that has nothing left to start or stop."""
        return False

    def _successors(self, moment: Moment) -> Iterator[Moment]:
        # The newest go first: following one branch to its join leaves fewer outcomes to remember than advancing all.
        active = [step for step in reversed(self.start_order) if moment.values[step] & c.ACTIVE]
        self.budget.spend(len(self.start_order) // 4)
        for step in self.choices(moment, active):
            for outcome in self.outcomes[step]:
                yield from self._evaluate_until_stable(moment, {step: outcome})

    def _evaluate_until_stable(self, before: Moment | None, events: dict[int, int]) -> Iterator[Moment]:
        """Evaluate, and again after each STOP. Before each evaluation, any of the delays may have run out."""
        todo = [(before, events)]
        while todo:
            before, events = todo.pop()
            for expired in self._ways_for_delays_to_end(before, events):
                moment = self._evaluate(before, expired | events)
                yield moment
                if moment.decision.stop and moment.decision.end is None:
                    todo.append((moment, {self.chain.places[name]: c.HALTED for name in moment.decision.stop}))

    def _ways_for_delays_to_end(self, before: Moment | None, events: dict[int, int]) -> Iterable[dict[int, int]]:
        if before is None or not self.visible_delays:
            return [{}]
        delayed = [step for step in self.visible_delays if before.values[step] == c.DELAYED and step not in events]
        return (
            {step: c.WORKING for step, has_ended in zip(delayed, way, strict=True) if has_ended}
            for way in product((False, True), repeat=len(delayed))
        )

    def _evaluate(self, before: Moment | None, events: dict[int, int]) -> Moment:
        rules = self.chain.rules
        if before:
            values = list(before.values)
            conditions = list(before.conditions)
        else:
            values = [c.WAITING] * len(self.chain.steps)
            conditions = [rule.condition for rule in rules]
        for step, value in events.items():
            values[step] = value
        finished = {step: value for step, value in events.items() if value & c.FINISHED}
        affected = {index for step in finished for index in self.readers[step]}
        for index in affected:
            conditions[index] = c.assume(conditions[index], finished)

        # Any other rule is as false as it was, or has already started its steps.
        candidates = sorted(affected | self.always_tested) if before else range(len(rules))
        tested = [index for index in candidates if conditions[index] != c.FALSE]
        fired = [index for index in tested if c.holds(conditions[index], values)]
        decision = decide(self.chain, fired, values)

        for step in finished.keys() - self.end_code_steps:
            values[step] = FORGOTTEN
        started = self._carry_out_starts(decision, values)
        acting = {index for step in (*started, *finished) for index in self.acting_on[step]}
        self._drop_spent_rules(acting.union(fired), values, conditions)
        if decision.end is None and not decision.stalled:
            self._forget_stranded(values, conditions, affected)

        copied = len(values) + len(rules) + len(self.always_tested) + len(acting)
        self.budget.spend(100 + copied // 2 + sum(self.costs[index] for index in affected.union(tested)))
        moment = Moment(before, events, fired, decision, tuple(values), tuple(conditions))
        return moment._replace(mark=self.mark(moment))

    def _carry_out_starts(self, decision: Decision, values: list[int]) -> list[int]:
        started = []
        for name, start in reversed(decision.start.items()):
            step = self.chain.places[name]
            values[step] = c.DELAYED if start.delay else c.WORKING
            self.start_order.setdefault(step)
            started.append(step)
        return started

    def _drop_spent_rules(self, candidates: set[int], values: list[int], conditions: list[c.Condition]) -> None:
        """A rule with no step left to start or stop might as well be false."""
        for index in candidates:
            action = self.chain.rules[index].action
            if action.verb == Verb.END or conditions[index] == c.FALSE or self.needs(index):
                continue
            open_to_it = c.WAITING if action.verb == Verb.START else c.UNFINISHED
            if not any(values[step] & open_to_it for step in reversed(action.steps)):
                conditions[index] = c.FALSE

    def _forget_stranded(self, values: list[int], conditions: list[c.Condition], changed: set[int]) -> None:
        """Fold in the steps that the changed rules have left with no rule to start them."""
        stranded: dict[int, int] = {}
        todo = list(changed & self.start_rules)
        while todo:
            index = todo.pop()
            if conditions[index] != c.FALSE:
                continue
            for step in self.chain.rules[index].action.steps:
                if values[step] == c.WAITING and step not in stranded and self._is_stranded(step, conditions):
                    stranded[step] = c.WAITING
                    live = [rule for rule in self.readers[step] & self.start_rules if conditions[rule] != c.FALSE]
                    self._assume_in(live, conditions, stranded)
                    todo += live
        other_readers = {index for step in stranded for index in self.readers[step]} - self.start_rules
        self._assume_in(other_readers, conditions, stranded)
        for step in stranded.keys() - self.end_code_steps:
            values[step] = FORGOTTEN

    def _is_stranded(self, step: int, conditions: list[c.Condition]) -> bool:
        self.budget.spend(20 + len(self.acting_on[step]))
        return all(conditions[rule] == c.FALSE for rule in self.acting_on[step] & self.start_rules)

    def _assume_in(self, rules: Iterable[int], conditions: list[c.Condition], known: dict[int, int]) -> None:
        for index in rules:
            self.budget.spend(self.costs[index])
            conditions[index] = c.assume(conditions[index], known)

    def possible_while_running(self, moment: Moment, running: int) -> Sequence[int]:
        """At least every value that each step can yet have, as long as the step `running` does not finish."""
        possible = [c.ANYTHING if value & c.ACTIVE else value for value in moment.values]
        possible[running] = c.ACTIVE
        todo = set(range(len(moment.conditions)))
        while todo:
            index = todo.pop()
            self.budget.spend(self.costs[index])
            if index not in self.start_rules or not c.holds(moment.conditions[index], possible):
                continue
            for step in self.chain.rules[index].action.steps:
                if possible[step] == c.WAITING:
                    possible[step] = c.ANYTHING
                    todo |= self.readers[step]
        return possible
