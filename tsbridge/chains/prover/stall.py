"""Finds a run that stalls. The shortcuts here skip many runs, but always keep a shortest one that stalls."""

from typing import NamedTuple

from tsbridge.chains import condition as c
from tsbridge.chains.prover.search import Budget, Moment, Outcomes, Search, merged
from tsbridge.chains.rules import Action, Chain

PRUNING_ROUNDS = 3  # enough for a failure, its clean-up and its report; more would only save the search some work


def find_stall(chain: Chain, outcomes: Outcomes, budget: Budget, shortest: bool = True) -> list[tuple[int, int]] | None:
    """The events of a run that stalls, as (step, value), or None if there is no such run. Raises OverBudget."""
    search = _StallSearch(*_without_certain_ends(chain, outcomes, budget), budget)
    return next((moment.story() for moment in search.walk(depth_first=not shortest) if moment.decision.stalled), None)


def _without_certain_ends(chain: Chain, outcomes: Outcomes, budget: Budget) -> tuple[Chain, Outcomes]:
    """Drop the exits that are enough for an END. To start a step that has no other exit is as good as an END."""
    rules = list(chain.rules)
    fatal = [0] * len(outcomes)
    for _ in range(PRUNING_ROUNDS):
        budget.spend(sum(5 for rule in rules for _ in c.tests(rule.condition)))
        ends = c.join(False, (rule.condition for rule in rules if rule.action.verb == "END"))
        for part in c.operands(False, ends):
            if isinstance(part, c.Test):
                fatal[part.step] |= part.mask
        outcomes = [tuple(way for way in ways if not way & fatal[step]) for step, ways in enumerate(outcomes)]
        stops = [rule.action for rule in rules if rule.action.verb == "STOP" and rule.condition != c.FALSE]
        stoppable = {step for action in stops for step in action.steps}
        possible = {
            step: c.UNFINISHED | c.HALTED * (step in stoppable) | sum(ways) for step, ways in enumerate(outcomes)
        }
        doomed = {step for step, values in possible.items() if not values & c.FINISHED & ~fatal[step]}
        for index, rule in enumerate(rules):
            certain = rule.action.verb == "START" and not doomed.isdisjoint(rule.action.steps)
            action = Action("END") if certain else rule.action
            rules[index] = rule._replace(condition=c.assume(rule.condition, possible), action=action)
    return merged(chain, rules, lambda _: 1), outcomes


class _Tie(NamedTuple):
    """How a rule makes the order of steps matter."""

    condition: c.Condition
    reads: set[int]
    stops: set[int]
    negated: bool
    everyone: bool  # it reacts to a start, which is noticed at the next evaluation, whichever step causes that


class _StallSearch(Search):
    """Tries only one order where the order cannot matter.

    In a run that stalls, every started step finishes and no END is ever true. Monotone STARTs and ENDs come to the
    same in any order, so only STOPs and negations tie steps together. Some member of a tied group must be the group's
    first to finish, and can be moved ahead of all outsiders with no change to the run's length or its last state.
    """

    def __init__(self, chain: Chain, outcomes: Outcomes, budget: Budget) -> None:
        super().__init__(chain, outcomes, budget)
        self.ordered = [i for i, rule in enumerate(chain.rules) if i in self.restless or not c.monotone(rule.condition)]

    def choices(self, moment: Moment, active: list[int]) -> list[int]:
        best = super().choices(moment, active)
        if len(best) <= 1:
            return best
        ties = [self._tie(moment, index) for index in self.ordered if moment.conditions[index] != c.FALSE]
        for seed in dict.fromkeys([*best[:2], best[-1]]):
            group = self._group(moment, seed, ties)
            if not group and len(best) > 2 and not self.timed:
                # A rule that waits for a step which cannot start before the seed has finished ties nothing yet.
                reach = self.reach(moment.conditions, moment.values, held=seed)
                possible = [c.UNFINISHED if value == c.WAITING else c.ANYTHING for value in reach]
                group = self._group(moment, seed, [tie for tie in ties if c.holds(tie.condition, possible)])
            if group:
                best = min(best, super().choices(moment, [step for step in active if step in group]), key=len)
                if len(best) <= 2:
                    break
        return best

    def _tie(self, moment: Moment, index: int) -> _Tie:
        self.budget.spend(20 + self.sizes[index])
        condition, action = moment.conditions[index], self.chain.rules[index].action
        tests = list(c.tests(condition))
        stops = {step for step in action.steps if action.verb == "STOP" and moment.values[step] & c.UNFINISHED}
        unfinished = {mask & c.UNFINISHED for _, mask in tests} - {0}
        everyone = (
            bool(unfinished - {c.UNFINISHED})
            or any(moment.values[step] == c.WAITING for step in stops)
            or (bool(stops) and c.holds(condition, moment.values))
        )
        return _Tie(condition, {step for step, _ in tests}, stops, bool(unfinished), everyone)

    def _group(self, moment: Moment, seed: int, ties: list[_Tie]) -> set[int]:
        """The steps tied to the seed. Empty if one has yet to start, since any other step might start it."""
        if any(tie.everyone for tie in ties):
            return set()
        group, negated = {seed}, False
        while all(moment.values[step] & c.ACTIVE for step in group):
            self.budget.spend(len(moment.values) // 2 + sum(3 + len(tie.reads) // 2 for tie in ties))
            before = len(group), negated
            held = [c.UNFINISHED if step in group else c.ANYTHING for step in range(len(moment.values))]
            for tie in ties:
                if not (tie.stops or tie.negated) or (group.isdisjoint(tie.reads) and group.isdisjoint(tie.stops)):
                    continue
                negated |= tie.negated
                # A monotone STOP that waits for a member cannot get in first, whatever else it reads.
                if negated or (not group.isdisjoint(tie.stops) and c.holds(tie.condition, held)):
                    group |= tie.reads
                group |= tie.stops
            if before == (len(group), negated):
                return group
        return set()
