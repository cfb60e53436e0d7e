"""Walks through the runs that a chain can have, without visiting runs that the rules cannot tell apart.

- Exit codes that no condition separates are one outcome.
- A step that has finished, or can no longer start, is folded into the conditions and forgotten. Pasts that leave the
  same conditions then meet again.
- Of running steps that the rules treat alike, only one is tried as the next to finish.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from tsbridge.chains import condition as c
from tsbridge.chains.evaluate import Decision, decide
from tsbridge.chains.rules import Action, Chain, Rule

Outcomes = Sequence[tuple[int, ...]]  # for each step, the masks of the ways in which it can exit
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

    def story(self) -> list[tuple[int, int]]:
        events: list[tuple[int, int]] = []
        moment: Moment | None = self
        while moment:
            events.extend(reversed(moment.events.items()))
            moment = moment.before
        return events[::-1]


class Search:
    """Tries every finish order. Subclasses narrow `choices`, or watch each evaluation through `mark`."""

    def __init__(self, chain: Chain, outcomes: Outcomes, budget: Budget) -> None:
        self.chain, self.outcomes, self.budget = chain, outcomes, budget
        self.index = {name: step for step, name in enumerate(chain.steps)}
        self.rank: dict[int, int] = {}
        self.readers: list[set[int]] = [set() for _ in chain.steps]
        self.aimed_at: list[set[int]] = [set() for _ in chain.steps]
        self.restless: set[int] = set()  # rules that can take effect although nothing that they read has finished
        self.timed: set[int] = set()  # steps whose delay a condition can see
        self.passed_on: set[int] = set()  # steps whose code an END uses
        self.starts = {index for index, rule in enumerate(chain.rules) if rule.action.verb == "START"}
        self.sizes = []
        for index, rule in enumerate(chain.rules):
            tests = list(c.tests(rule.condition))
            self.sizes.append(2 + len(tests))
            if rule.action.verb == "STOP" or any(mask & c.UNFINISHED not in (0, c.UNFINISHED) for _, mask in tests):
                self.restless.add(index)
            for step, mask in tests:
                self.readers[step].add(index)
                if mask & c.ACTIVE in (c.DELAYED, c.WORKING):
                    self.timed.add(step)
            if rule.action.verb == "END":
                self.passed_on.update(rule.action.steps)
            else:
                for step in rule.action.steps:
                    self.aimed_at[step].add(index)
        self.roles = _roles(chain, outcomes)

    def walk(self, depth_first: bool = False) -> Iterator[Moment]:
        """Yield evaluations, those after fewer exits first unless `depth_first`. Raises OverBudget."""
        seen: set[object] = set()
        queue: deque[Iterator[Moment]] = deque([self._settle(None, {})])
        while queue:
            for moment in queue.pop() if depth_first else queue.popleft():
                yield moment
                if moment.decision.end is None and not moment.decision.stop:
                    count = len(seen)
                    seen.add((moment.values, moment.conditions, moment.mark))
                    if len(seen) > count:
                        queue.append(self._successors(moment))

    def choices(self, moment: Moment, active: list[int]) -> list[int]:
        """The steps to try as the next to finish."""
        return list({(self.roles[step], moment.values[step]): step for step in reversed(active)}.values())[::-1]

    def mark(self, moment: Moment) -> int:
        return 0

    def needs(self, rule: int) -> bool:
        """Whether to go on testing a rule that has nothing left to start or stop."""
        return False

    def _successors(self, moment: Moment) -> Iterator[Moment]:
        # Newest first: following one branch to its join leaves fewer outcomes to remember than advancing them all.
        active = [step for step in reversed(self.rank) if moment.values[step] & c.ACTIVE]
        self.budget.spend(len(self.rank) // 4)
        for step in self.choices(moment, active):
            for outcome in self.outcomes[step]:
                yield from self._settle(moment, {step: outcome})

    def _settle(self, before: Moment | None, events: dict[int, int]) -> Iterator[Moment]:
        """Evaluate, and again after each STOP. Before each evaluation, any of the delays may have run out."""
        todo = [(before, events)]
        while todo:
            before, events = todo.pop()
            delayed = [step for step in self.timed if before and before.values[step] == c.DELAYED]
            for expired in product(*([(), (step,)] for step in delayed if step not in events)):
                moment = self._evaluate(before, {step: c.WORKING for steps in expired for step in steps} | events)
                yield moment
                if moment.decision.stop and moment.decision.end is None:
                    todo.append((moment, {self.index[name]: c.HALTED for name in moment.decision.stop}))

    def _evaluate(self, before: Moment | None, events: dict[int, int]) -> Moment:
        rules = self.chain.rules
        values = list(before.values) if before else [c.WAITING] * len(self.chain.steps)
        conditions = list(before.conditions) if before else [rule.condition for rule in rules]
        for step, value in events.items():
            values[step] = value
        finished = {step: value for step, value in events.items() if value & c.FINISHED}
        affected = {index for step in finished for index in self.readers[step]}
        for index in affected:
            conditions[index] = c.assume(conditions[index], finished)
        # Any other rule is as false as it was, or has already started its steps.
        due = [
            i for i in (sorted(affected | self.restless) if before else range(len(rules))) if conditions[i] != c.FALSE
        ]
        fired = [index for index in due if c.holds(conditions[index], values)]
        decision = decide(self.chain, fired, values)
        for step in finished.keys() - self.passed_on:
            values[step] = FORGOTTEN
        started = {self.index[name]: start.delay for name, start in reversed(decision.start.items())}
        for step, delay in started.items():
            values[step] = c.DELAYED if delay else c.WORKING
            self.rank.setdefault(step, len(self.rank))
        aimed = {index for step in (*started, *finished) for index in self.aimed_at[step]}
        for index in aimed.union(fired):
            verb, steps, _, _ = rules[index].action
            if verb != "END" and conditions[index] != c.FALSE and not self.needs(index):
                open_to_it = c.WAITING if verb == "START" else c.UNFINISHED
                if not any(values[step] & open_to_it for step in reversed(steps)):
                    conditions[index] = c.FALSE
        if decision.end is None and not decision.stalled:
            self._forget_stranded(values, conditions, affected)
        copied = len(values) + len(rules) + len(self.restless) + len(aimed)
        self.budget.spend(100 + copied // 2 + sum(self.sizes[index] for index in affected.union(due)))
        moment = Moment(before, events, fired, decision, tuple(values), tuple(conditions))
        return moment._replace(mark=self.mark(moment))

    def _forget_stranded(self, values: list[int], conditions: list[c.Condition], changed: set[int]) -> None:
        """Fold in the steps that the changed rules have left with no rule to start them."""
        stranded: dict[int, int] = {}
        todo = list(changed & self.starts)
        while todo:
            index = todo.pop()
            for step in self.chain.rules[index].action.steps if conditions[index] == c.FALSE else ():
                if values[step] != c.WAITING or step in stranded:
                    continue
                self.budget.spend(20 + len(self.aimed_at[step]))
                if all(conditions[other] == c.FALSE for other in self.aimed_at[step] & self.starts):
                    stranded[step] = c.WAITING
                    for other in self.readers[step] & self.starts:
                        if conditions[other] != c.FALSE:
                            self.budget.spend(self.sizes[other])
                            conditions[other] = c.assume(conditions[other], stranded)
                            todo.append(other)
        for index in {index for step in stranded for index in self.readers[step]} - self.starts:
            self.budget.spend(self.sizes[index])
            conditions[index] = c.assume(conditions[index], stranded)
        for step in stranded.keys() - self.passed_on:
            values[step] = FORGOTTEN

    def reach(self, conditions: Sequence[c.Condition], values: Sequence[int], held: int | None = None) -> list[int]:
        """At least every value that each step can yet have, as long as the step `held` does not finish."""
        possible = [c.ANYTHING if value & c.ACTIVE and step != held else value for step, value in enumerate(values)]
        if held is not None:
            possible[held] = c.ACTIVE
        todo = set(range(len(conditions)))
        while todo:
            index = todo.pop()
            self.budget.spend(self.sizes[index])
            if index in self.starts and c.holds(conditions[index], possible):
                for step in self.chain.rules[index].action.steps:
                    if possible[step] == c.WAITING:
                        possible[step] = c.ANYTHING
                        todo |= self.readers[step]
        return possible


def outcomes_of(chain: Chain, skipped: frozenset[str]) -> Outcomes:
    """Split each step's exit codes into the fewest sets that the conditions treat alike: success, then by size."""
    failures = [[] if name in skipped else [c.FAILURE] for name in chain.steps]
    for step, mask in {test for rule in chain.rules for test in c.tests(rule.condition)}:
        failures[step] = [part for codes in failures[step] for part in (codes & mask, codes & ~mask) if part]
    return [(c.SUCCESS, *sorted(sets, key=lambda codes: (-codes.bit_count(), codes))) for sets in failures]


def merged(chain: Chain, rules: Iterable[Rule], end_code: Callable[[Action], int]) -> Chain:
    """One rule for each action, with the ENDs' codes cut down to what matters. Steps with like rules become alike."""
    conditions = defaultdict(list)
    for rule in rules:
        action = Action("END", code=end_code(rule.action)) if rule.action.verb == "END" else rule.action
        if rule.condition != c.FALSE:
            conditions[action].append(rule.condition)
    joined = (Rule("", "", frozenset(), c.join(False, parts), action) for action, parts in conditions.items())
    return Chain(chain.steps, tuple(joined))


def _roles(chain: Chain, outcomes: Outcomes) -> list[int]:
    """Number the steps, so that two with the same number could swap names once both have started."""
    places: list[set[object]] = [{ways} for ways in outcomes]
    for index, rule in enumerate(chain.rules):
        todo: list[tuple[c.Group | None, c.Condition]] = [(None, rule.condition)]
        while todo:
            parent, part = todo.pop()
            if isinstance(part, c.Test):
                places[part.step].add((index, parent, part.mask))
            else:
                todo.extend((part, child) for child in part.parts)
        if rule.action.verb != "START":
            for step in rule.action.steps:
                places[step].add(("STOP", rule.condition) if rule.action.verb == "STOP" else index)
    numbers: dict[frozenset[object], int] = {}
    return [numbers.setdefault(frozenset(place), len(numbers)) for place in places]
