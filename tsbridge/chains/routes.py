"""Finds which steps can come before or after which, for a run that starts in the middle of a chain."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from tsbridge.chains import condition as c
from tsbridge.chains.after import Dependencies
from tsbridge.chains.evaluate import Step, completed, evaluate, possible_values
from tsbridge.chains.names import listing
from tsbridge.chains.outline import Outline
from tsbridge.chains.rules import Chain, Verb
from tsbridge.errors import InvalidInput

Links = Mapping[str, Collection[str]]


class Routes(ABC):
    earlier: Links  # for each step, the steps whose state can make it start
    keeps_turns: bool  # a step that is started or marked by hand still waits for those in front of it

    @abstractmethod
    def may_run(self, ended: Mapping[str, int], start: Collection[str], omitted: Collection[str]) -> set[str]:
        """The steps that run if the others end in the right way."""

    @abstractmethod
    def only_behind(self, step: str) -> set[str]:
        """The steps that no ordinary run reaches without this one."""

    @abstractmethod
    def omitted(self, start: list[str], marks: Mapping[str, int]) -> list[str]:
        """The steps that must be kept from running, if the chain is to begin at `start`."""

    @abstractmethod
    def _beside(self, clean_up: str, steps: set[str]) -> set[str]:
        """Of these steps, those that the chain lets the clean-up run before or beside."""

    def from_here(self, *steps: str) -> set[str]:
        return with_followers(steps, self.earlier)

    def between(self, undone: str, clean_up: str) -> set[str]:
        """The steps that count on the undone step's work being in place, as a copy does on a shutdown.

        In doubt, a step does.
        """
        between = self.from_here(undone) - self.from_here(clean_up) - {undone}
        not_next_to_undone = {name for name in between if undone not in self.earlier[name]}
        return between - self._beside(clean_up, not_next_to_undone)


def routes_of(outline: Outline) -> Routes:
    return _AfterRoutes(outline) if isinstance(outline, Dependencies) else _RuleRoutes(outline)


class _AfterRoutes(Routes):
    keeps_turns = True

    def __init__(self, chain: Dependencies) -> None:
        self.chain = chain
        self.earlier = chain.waits_for

    def may_run(self, ended: Mapping[str, int], start: Collection[str], omitted: Collection[str]) -> set[str]:
        return set(self.chain.steps).difference(ended, omitted)

    def only_behind(self, step: str) -> set[str]:
        return self.from_here(step)

    def omitted(self, start: list[str], marks: Mapping[str, int]) -> list[str]:
        chain = self.chain
        chosen = self.from_here(*start)
        accounted_for = chosen.union(marks, _reached_from(start, self.earlier))
        # A clean-up is never omitted. It is skipped in its turn, unless its step has run or is marked.
        ordinary = set(chain.steps).difference(marks, chain.undoes)
        for name in chain.in_order:
            missing = [other for other in chain.after[name] if other not in accounted_for]
            if missing and name in chosen and name in ordinary:
                raise InvalidInput(
                    f"{name} also comes after {listing(missing)}, which would not run; "
                    f"add --start {missing[0]} or --mark {missing[0]}=succeeded"
                )
        return [name for name in chain.steps if name in ordinary and name not in chosen]

    def _beside(self, clean_up: str, steps: set[str]) -> set[str]:
        if not self.chain.after[clean_up]:
            return set()
        return {name for name in steps if not self.chain.comes_after(clean_up, name)}


class _RuleRoutes(Routes):
    keeps_turns = False

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        earlier: dict[str, set[str]] = {name: set() for name in chain.steps}
        for rule in chain.rules:
            if rule.action.verb == Verb.START:
                for step in rule.action.steps:
                    earlier[chain.steps[step]] |= rule.reads
        self.earlier = earlier

    def may_run(self, ended: Mapping[str, int], start: Collection[str], omitted: Collection[str]) -> set[str]:
        possible = possible_values(self.chain, ended, start, omitted)
        return {name for name, values in zip(self.chain.steps, possible, strict=True) if values == c.ANYTHING}

    def only_behind(self, step: str) -> set[str]:
        return set(self.chain.steps) - self.may_run({}, (), omitted=[step])

    def omitted(self, start: list[str], marks: Mapping[str, int]) -> list[str]:
        return [name for name in self._started_after(set()) if name not in start and name not in marks]

    def _beside(self, clean_up: str, steps: set[str]) -> set[str]:
        in_front = _reached_from([clean_up, self.chain.undoes[clean_up]], self.earlier) - {clean_up}
        together = self._started_after(in_front)
        if clean_up not in together:
            return set()
        return steps & self.from_here(*steps.intersection(together))

    def _started_after(self, succeeded: set[str]) -> Collection[str]:
        snapshot = {name: completed(0) if name in succeeded else Step() for name in self.chain.steps}
        return evaluate(self.chain, snapshot).start


def with_followers(steps: Collection[str], earlier: Links) -> set[str]:
    """These steps and all that come after them, given the steps in front of each."""
    followers: dict[str, list[str]] = {}
    for step, others in earlier.items():
        for other in others:
            followers.setdefault(other, []).append(step)
    return _reached_from(steps, followers)


def _reached_from(steps: Collection[str], links: Links) -> set[str]:
    """These steps and all that the links lead to, directly or not."""
    found = set(steps)
    todo = list(steps)
    while todo:
        fresh = [step for step in links.get(todo.pop(), ()) if step not in found]
        found.update(fresh)
        todo += fresh
    return found
