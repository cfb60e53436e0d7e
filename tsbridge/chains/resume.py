"""Plans for a chain that does not begin at its beginning: by `--start` and `--mark`, or by `resume`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tsbridge.chains import condition as c
from tsbridge.chains.after import Dependencies
from tsbridge.chains.evaluate import Step, completed, evaluate, possible_values
from tsbridge.chains.names import listing
from tsbridge.chains.outline import Outline, predecessors, reached_from, with_followers
from tsbridge.chains.progress import ChainPlan
from tsbridge.chains.rules import Chain
from tsbridge.errors import InvalidInput


@dataclass(frozen=True)
class PastStep:
    """A step of the run that is resumed."""

    row: int
    has_succeeded: bool
    is_marked: bool
    after: Sequence[str]  # the ended steps that its rule read


def plan_start(outline: Outline, start: list[str], marks: dict[str, int]) -> ChainPlan:
    """The names must be spelt as the chain spells them."""
    passes_over = _passed_over(outline, start, marks)
    will_run = _steps_to_run(outline, marks, start, passes_over)
    for clean_up, undone in outline.undoes.items():
        needing_it = will_run & _steps_between(outline, clean_up)
        _refuse_early_clean_up(outline, clean_up, needing_it | ({undone} & will_run), start, marks)
        if undone in marks:
            continue
        if undone in will_run:
            _refuse_getting_ahead(outline, undone, needing_it, start, marks)
        elif needy := sorted(needing_it & _only_behind(outline, undone)):
            raise InvalidInput(
                f"{needy[0]} needs {undone}, which would not run; begin with --start {undone}, "
                f"or add --mark {undone}=succeeded if you have done that yourself"
            )
    return ChainPlan(start, marks, passes_over=passes_over)


def _steps_between(outline: Outline, clean_up: str) -> set[str]:
    """The steps that count on the undone step's work being in place, as a copy does on a shutdown.

    In doubt, a step does. One does not if the chain lets the clean-up run before or beside it.
    """
    undone = outline.undoes[clean_up]
    earlier = predecessors(outline)
    between = with_followers([undone], earlier) - with_followers([clean_up], earlier) - {undone}
    not_next_to_undone = {name for name in between if undone not in earlier[name]}
    if not isinstance(outline, Dependencies):
        beside = with_followers(_started_with(outline, clean_up) & not_next_to_undone, earlier)
    elif outline.after[clean_up]:
        beside = {name for name in between if not outline.comes_after(clean_up, name)}
    else:
        beside = set()
    return between - (beside & not_next_to_undone)


def _started_with(chain: Chain, clean_up: str) -> set[str]:
    """The steps that the rules start together with the clean-up, once all in front of it have succeeded."""
    earlier = predecessors(chain)
    in_front = reached_from([clean_up, chain.undoes[clean_up]], earlier) - {clean_up}
    snapshot = {name: completed(0) if name in in_front else Step() for name in chain.steps}
    started = set(evaluate(chain, snapshot).start)
    return started if clean_up in started else set()


def _only_behind(outline: Outline, step: str) -> set[str]:
    """The steps that no ordinary run reaches without this one. Under rules there may be a way round it."""
    if isinstance(outline, Dependencies):
        return with_followers([step], outline.waits_for)
    return set(outline.steps) - _steps_to_run(outline, {}, (), passed_over=[step])


def _refuse_early_clean_up(
    outline: Outline, clean_up: str, in_front: set[str], start: Collection[str], marks: Collection[str]
) -> None:
    """`in_front` are the steps that would run, and must not find the clean-up done."""
    is_out_of_turn = clean_up in start and not isinstance(outline, Dependencies)
    if not in_front or not (clean_up in marks or is_out_of_turn):
        return
    undone = outline.undoes[clean_up]
    if undone in in_front:
        raise InvalidInput(f"{clean_up} cleans up after {undone}, which would run, so it must run in its turn")
    raise InvalidInput(f"{clean_up} undoes {undone}, which {min(in_front)} still needs, so it must run in its turn")


def _refuse_getting_ahead(
    outline: Outline, undone: str, needing_it: set[str], start: Collection[str], marks: Collection[str]
) -> None:
    """Rules would act on a start or a mark at once, without waiting for the steps in front of it."""
    if isinstance(outline, Dependencies):
        return
    for name in sorted(needing_it.intersection(start)):
        raise InvalidInput(f"{undone} must run before {name}; leave out --start {name}")
    earlier = predecessors(outline)
    for marked in sorted(with_followers([undone], earlier).intersection(marks)):
        too_early = sorted(needing_it & with_followers([marked], earlier))
        if too_early:
            raise InvalidInput(
                f"{undone} must run before {too_early[0]}, but with {marked} marked the rules would not "
                "wait for it; leave out that --mark"
            )


def _steps_to_run(
    outline: Outline, ended: Mapping[str, int], start: Collection[str], passed_over: Collection[str]
) -> set[str]:
    """Those that may run, if the others end in the right way."""
    if isinstance(outline, Dependencies):
        return set(outline.steps) - ended.keys() - set(passed_over)
    possible = possible_values(outline, ended, start, passed_over)
    return {name for name, values in zip(outline.steps, possible, strict=True) if values == c.ANYTHING}


def _passed_over(outline: Outline, start: list[str], marks: Mapping[str, int]) -> list[str]:
    if not start:
        return []
    if not isinstance(outline, Dependencies):
        entry = evaluate(outline, dict.fromkeys(outline.steps, Step())).start
        return [name for name in entry if name not in start and name not in marks]

    chosen = with_followers(start, outline.waits_for)
    taken_as_done = {name for name in outline.steps if any(outline.comes_after(first, name) for first in start)}
    for name in outline.in_order:
        if name not in chosen or name in marks or name in outline.undoes:
            continue
        missing = [other for other in outline.after[name] if other not in chosen and other not in taken_as_done]
        missing = [other for other in missing if other not in marks]
        if missing:
            raise InvalidInput(
                f"{name} also comes after {listing(missing)}, which would not run; "
                f"add --start {missing[0]} or --mark {missing[0]}=succeeded"
            )
    # A clean-up is never passed over. It is skipped in its turn, unless its step has run or is marked.
    return [name for name in outline.steps if name not in chosen and name not in marks and name not in outline.undoes]


def plan_resume(
    outline: Outline, earlier: ChainPlan, past: Mapping[str, PastStep], start: list[str], marks: dict[str, int]
) -> ChainPlan:
    """`past` has the rows of the earlier run. The caller adds `resumes` and `scratch`."""
    resumption = _Resumption(outline, past, start, marks)
    if isinstance(outline, Dependencies):
        chosen = with_followers(start, outline.waits_for)
        resumption.passed_over = {name for name in earlier.passes_over if name in outline.after} - chosen - set(marks)
    else:
        resumption.refuse_undeclared_clean_ups()
    resumption.repeat_undone_steps()
    resumption.follow_repeated_steps()
    return resumption.plan()


class _Resumption:
    def __init__(self, outline: Outline, past: Mapping[str, PastStep], start: list[str], marks: dict[str, int]) -> None:
        self.outline = outline
        self.predecessors = predecessors(outline)
        self.past = {name: past[name] for name in outline.steps if name in past}
        self.start = list(start)
        self.marks = dict(marks)
        self.passed_over: set[str] = set()
        self.unfinished = {name for name, step in self.past.items() if not step.has_succeeded and name not in marks}
        self.came_after = self._what_each_came_after()
        self.between = {clean_up: _steps_between(outline, clean_up) for clean_up in outline.undoes}
        # A step that the operator has done again by hand needs its clean-up again.
        owed = [clean_up for clean_up, undone in outline.undoes.items() if undone in marks and clean_up not in marks]
        self.again = with_followers([*start, *self.unfinished, *owed], self.came_after)

    def _what_each_came_after(self) -> dict[str, Collection[str]]:
        """A step runs again if one of these does. A clean-up that has succeeded depends only on its own step."""
        came_after = dict(self.predecessors)
        if not isinstance(self.outline, Dependencies):
            # The past tells which of its rules it was. One that the operator started could have had any.
            came_after |= {name: step.after for name, step in self.past.items() if step.after or step.is_marked}
        for clean_up, undone in self.outline.undoes.items():
            came_after[clean_up] = [undone]
        return came_after

    def refuse_undeclared_clean_ups(self) -> None:
        """A step that started in answer to a failure may have undone what the failed step needs.

        Without `cleans_up` nothing says what that was. An operator who starts at the failed step, or before it, has
        taken the decision.
        """
        undecided = self.unfinished - with_followers(self.start, self.came_after)
        for name, step in self.past.items():
            answered = [other for other in step.after if other in undecided]
            if answered and name not in self.outline.undoes:
                raise InvalidInput(
                    f"{name} has already run because {answered[0]} did not succeed, so {answered[0]} would not find "
                    "things as it needs them; use `retry` to start afresh, or choose with --start STEP or "
                    "--mark STEP=succeeded"
                )

    def repeat_undone_steps(self) -> None:
        """Run a step that has a clean-up again if work that needs it is left. That may in turn need an earlier one.

        That holds even if the clean-up was left out: a person, a reboot or a later run may have done the same since.
        """
        while True:
            to_run = self._steps_to_run()
            needed = [step for clean_up, step in self.outline.undoes.items() if self._is_missing(clean_up, to_run)]
            if not needed:
                return
            # One that is not kept and still would not run is one that no rule leads to.
            self.start += [step for step in dict.fromkeys(needed) if step in self.again]
            # Work from before the clean-up and work from after it would not fit together, so all of it is repeated.
            repeated = with_followers(needed, self.predecessors) - self.outline.undoes.keys()
            self.passed_over -= repeated
            self.again |= with_followers(repeated, self.came_after)

    def _is_missing(self, clean_up: str, to_run: set[str]) -> bool:
        """Whether its step would not run, although some that need it would."""
        step = self.outline.undoes[clean_up]
        if step in to_run or step in self.marks:
            return False
        needing_it = to_run & self.between[clean_up]
        if needing_it and step not in self.past:  # the earlier run may have gone another way
            needing_it &= _only_behind(self.outline, step)
        return bool(needing_it)

    def follow_repeated_steps(self) -> None:
        """A step that runs needs its clean-up, and nothing that counts on it may get in front of it."""
        to_run = self._steps_to_run()
        for clean_up, step in self.outline.undoes.items():
            needing_it = to_run & self.between[clean_up]
            if step not in to_run:
                _refuse_early_clean_up(self.outline, clean_up, needing_it, self.start, self.marks)
                continue
            self.marks.pop(clean_up, None)
            self.again |= with_followers([clean_up], self.came_after)
            later = with_followers([step, clean_up], self.predecessors) - {step}
            self.start = [name for name in self.start if name not in later]
            _refuse_getting_ahead(self.outline, step, needing_it, self.start, self.marks)

    def _kept(self) -> list[str]:
        return [name for name in self.past if name not in self.again and name not in self.marks]

    def _steps_to_run(self) -> set[str]:
        ended = dict.fromkeys(self._kept(), 0) | self.marks
        return _steps_to_run(self.outline, ended, self.start, self.passed_over)

    def plan(self) -> ChainPlan:
        kept = self._kept()
        # What was marked stays marked, so that the run is still known to be partial.
        marks = {name: 0 for name in kept if self.past[name].is_marked} | self.marks
        # A step that had succeeded keeps its outputs, also if it is marked.
        confirmed = [name for name, step in self.past.items() if step.has_succeeded and marks.get(name) == 0]
        keeps = {name: self.past[name].row for name in (*kept, *confirmed)}
        passes_over = [name for name in self.outline.steps if name in self.passed_over]
        return ChainPlan(self.start, marks, keeps=keeps, passes_over=passes_over)
