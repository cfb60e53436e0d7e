"""Finds a run that stalls. The shortcuts here skip many runs, but always keep a shortest one that stalls."""

from typing import NamedTuple

from tsbridge.chains import condition as c
from tsbridge.chains.prover.search import Budget, Moment, Search, Story
from tsbridge.chains.prover.simplify import Outcomes, merged
from tsbridge.chains.rules import Chain, Rule, RuleAction, Verb

# Three are enough for a failure, the step that answers it and a report. More would only save the search some work.
PRUNING_PASSES = 3


def find_stall(chain: Chain, outcomes: Outcomes, budget: Budget, shortest: bool = True) -> Story | None:
    """None if no run stalls. Raises OverBudget."""
    chain, outcomes = _without_certain_ends(chain, outcomes, budget)
    for moment in _StallSearch(chain, outcomes, budget).walk(depth_first=not shortest):
        if moment.decision.stalled:
            return moment.story()
    return None


def _without_certain_ends(chain: Chain, outcomes: Outcomes, budget: Budget) -> tuple[Chain, Outcomes]:
    """Drop the exits that are enough for an END. To start a step that has no other exit is as good as an END."""
    rules = list(chain.rules)
    fatal = [0] * len(outcomes)  # for each step, the values that are enough for an END
    for _ in range(PRUNING_PASSES):
        budget.spend(sum(5 for rule in rules for _ in c.tests(rule.condition)))
        any_end = c.any_of(rule.condition for rule in rules if rule.action.verb == Verb.END)
        for part in c.operands(is_and=False, condition=any_end):
            if isinstance(part, c.Test):
                fatal[part.step] |= part.mask
        outcomes = [tuple(way for way in ways if not way & fatal[step]) for step, ways in enumerate(outcomes)]
        possible = _values_left(rules, outcomes)
        doomed = {step for step, values in possible.items() if not values & c.FINISHED & ~fatal[step]}
        rules = [_pruned(rule, possible, doomed) for rule in rules]
    return merged(chain, rules, end_code=lambda _: 1), outcomes


def _values_left(rules: list[Rule], outcomes: Outcomes) -> dict[int, int]:
    possible = {step: c.UNFINISHED | sum(ways) for step, ways in enumerate(outcomes)}
    for rule in rules:
        if rule.action.verb == Verb.STOP and rule.condition != c.FALSE:
            for step in rule.action.steps:
                possible[step] |= c.HALTED
    return possible


def _pruned(rule: Rule, possible: dict[int, int], doomed: set[int]) -> Rule:
    action = rule.action
    if action.verb == Verb.START and not doomed.isdisjoint(action.steps):
        action = RuleAction(Verb.END)
    return rule._replace(condition=c.assume(rule.condition, possible), action=action)


class _Tie(NamedTuple):
    """How a rule makes the order of steps matter."""

    condition: c.Condition
    reads: set[int]
    stops: set[int]
    is_negated: bool
    ties_all: bool  # it reacts to a start, which is noticed at the next evaluation, whichever step causes that

    def touches(self, steps: set[int]) -> bool:
        return not (steps.isdisjoint(self.reads) and steps.isdisjoint(self.stops))


class _StallSearch(Search):
    """Tries only one order where the order cannot matter.

    In a run that stalls, every started step finishes and no END is ever true. Monotone STARTs and ENDs come to the
    same in any order, so only STOPs and negations tie steps together. Some member of a tied group must be the group's
    first to finish, and can be moved ahead of all outsiders with no change to the run's length or its last state.
    """

    def __init__(self, chain: Chain, outcomes: Outcomes, budget: Budget) -> None:
        super().__init__(chain, outcomes, budget)
        self.tying_rules = [
            index
            for index, rule in enumerate(chain.rules)
            if index in self.always_tested or not c.monotone(rule.condition)
        ]

    def choices(self, moment: Moment, active: list[int]) -> list[int]:
        fewest = super().choices(moment, active)
        if len(fewest) <= 1:
            return fewest
        ties = [self._tie(moment, index) for index in self.tying_rules if moment.conditions[index] != c.FALSE]
        # Any group will do, so only a few are tried in the hope of a small one.
        for seed in dict.fromkeys([*fewest[:2], fewest[-1]]):
            group = self._group(moment, seed, ties)
            if not group and len(fewest) > 2 and not self.visible_delays:
                group = self._group(moment, seed, self._ties_in_reach(moment, seed, ties))
            if not group:
                continue
            in_group = super().choices(moment, [step for step in active if step in group])
            if len(in_group) < len(fewest):
                fewest = in_group
            if len(fewest) <= 2:
                break
        return fewest

    def _ties_in_reach(self, moment: Moment, seed: int, ties: list[_Tie]) -> list[_Tie]:
        """A rule that waits for a step which cannot start before the seed has finished ties nothing yet."""
        reach = self.possible_while_running(moment, seed)
        possible = [c.UNFINISHED if value == c.WAITING else c.ANYTHING for value in reach]
        return [tie for tie in ties if c.holds(tie.condition, possible)]

    def _tie(self, moment: Moment, index: int) -> _Tie:
        self.budget.spend(20 + self.costs[index])
        condition = moment.conditions[index]
        action = self.chain.rules[index].action
        tests = list(c.tests(condition))
        stops = set()
        if action.verb == Verb.STOP:
            stops = {step for step in action.steps if moment.values[step] & c.UNFINISHED}
        unfinished_masks = {mask & c.UNFINISHED for _, mask in tests} - {0}
        sees_a_start = bool(unfinished_masks - {c.UNFINISHED})
        ties_all = (
            sees_a_start
            or any(moment.values[step] == c.WAITING for step in stops)
            or (bool(stops) and c.holds(condition, moment.values))
        )
        return _Tie(condition, {step for step, _ in tests}, stops, bool(unfinished_masks), ties_all)

    def _group(self, moment: Moment, seed: int, ties: list[_Tie]) -> set[int]:
        """The steps tied to the seed. Empty if one has yet to start, since any other step might start it."""
        if any(tie.ties_all for tie in ties):
            return set()
        group = {seed}
        has_negation = False
        while all(moment.values[step] & c.ACTIVE for step in group):
            self.budget.spend(len(moment.values) // 2 + sum(3 + len(tie.reads) // 2 for tie in ties))
            before = (len(group), has_negation)
            while_group_runs = [c.UNFINISHED if step in group else c.ANYTHING for step in range(len(moment.values))]
            for tie in ties:
                if not (tie.stops or tie.is_negated) or not tie.touches(group):
                    continue
                has_negation |= tie.is_negated
                # A monotone STOP that waits for a member cannot get in first, whatever else it reads.
                if has_negation or (not group.isdisjoint(tie.stops) and c.holds(tie.condition, while_group_runs)):
                    group |= tie.reads
                group |= tie.stops
            if before == (len(group), has_negation):
                return group
        return set()
