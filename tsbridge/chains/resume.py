"""Plans for a chain that does not begin at its beginning: by `--start` and `--mark`, or by `resume`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tsbridge.chains.outline import Outline
from tsbridge.chains.progress import ChainPlan
from tsbridge.chains.routes import routes_of, with_followers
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
    return _Start(outline, start, marks).plan()


def plan_resume(
    outline: Outline, earlier: ChainPlan, past: Mapping[str, PastStep], start: list[str], marks: dict[str, int]
) -> ChainPlan:
    """`past` has the rows of the earlier run. The caller adds `resumes` and `scratch`."""
    resumption = _Resumption(outline, past, start, marks)
    if resumption.routes.keeps_turns:
        resumption.omitted = set(earlier.passes_over).difference(resumption.routes.from_here(*start), marks)
    else:
        resumption.refuse_undeclared_clean_ups()
    resumption.repeat_undone_steps()
    resumption.follow_repeated_steps()
    return resumption.plan()


class _Start:
    def __init__(self, outline: Outline, start: list[str], marks: dict[str, int]) -> None:
        self.outline = outline
        self.routes = routes_of(outline)
        self.start = list(start)
        self.marks = dict(marks)
        self.between = {clean_up: self.routes.between(undone, clean_up) for clean_up, undone in outline.undoes.items()}

    def plan(self) -> ChainPlan:
        omitted = self.routes.omitted(self.start, self.marks) if self.start else []
        will_run = self.routes.may_run(self.marks, self.start, omitted)
        for clean_up, undone in self.outline.undoes.items():
            needing_it = will_run & self.between[clean_up]
            self._refuse_early_clean_up(clean_up, needing_it | ({undone} & will_run))
            if undone in self.marks:
                continue
            if undone in will_run:
                self._refuse_getting_ahead(undone, needing_it)
            elif needy := needing_it & self.routes.only_behind(undone):
                raise InvalidInput(
                    f"{min(needy)} needs {undone}, which would not run; begin with --start {undone}, "
                    f"or add --mark {undone}=succeeded if you have done that yourself"
                )
        return ChainPlan(self.start, self.marks, passes_over=omitted)

    def _refuse_early_clean_up(self, clean_up: str, in_front: set[str]) -> None:
        """`in_front` are the steps that would run, and must not find the clean-up done."""
        is_out_of_turn = clean_up in self.start and not self.routes.keeps_turns
        if not in_front or not (clean_up in self.marks or is_out_of_turn):
            return
        undone = self.outline.undoes[clean_up]
        if undone in in_front:
            raise InvalidInput(f"{clean_up} cleans up after {undone}, which would run, so it must run in its turn")
        raise InvalidInput(f"{clean_up} undoes {undone}, which {min(in_front)} still needs, so it must run in its turn")

    def _refuse_getting_ahead(self, undone: str, needing_it: set[str]) -> None:
        if self.routes.keeps_turns:
            return
        if started := needing_it.intersection(self.start):
            raise InvalidInput(f"{undone} must run before {min(started)}; leave out --start {min(started)}")
        for marked in sorted(self.routes.from_here(undone).intersection(self.marks)):
            if too_early := needing_it & self.routes.from_here(marked):
                raise InvalidInput(
                    f"{undone} must run before {min(too_early)}, but with {marked} marked the rules would not "
                    "wait for it; leave out that --mark"
                )


class _Resumption(_Start):
    def __init__(self, outline: Outline, past: Mapping[str, PastStep], start: list[str], marks: dict[str, int]) -> None:
        super().__init__(outline, start, marks)
        self.past = {name: past[name] for name in outline.steps if name in past}
        self.omitted: set[str] = set()
        self.unfinished = {name for name, step in self.past.items() if not step.has_succeeded and name not in marks}
        self.came_after = self._what_each_came_after()
        # A step that the operator has done again by hand needs its clean-up again.
        owed = [clean_up for clean_up, undone in outline.undoes.items() if undone in marks and clean_up not in marks]
        self.again = with_followers([*start, *self.unfinished, *owed], self.came_after)

    def _what_each_came_after(self) -> dict[str, Collection[str]]:
        """A step runs again if one of these does. A clean-up that has succeeded depends only on its own step."""
        came_after = dict(self.routes.earlier)
        if not self.routes.keeps_turns:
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
            repeated = self.routes.from_here(*needed) - self.outline.undoes.keys()
            self.omitted -= repeated
            self.again |= with_followers(repeated, self.came_after)

    def _is_missing(self, clean_up: str, to_run: set[str]) -> bool:
        """Whether its step would not run, although some that need it would."""
        step = self.outline.undoes[clean_up]
        if step in to_run or step in self.marks:
            return False
        needing_it = to_run & self.between[clean_up]
        if needing_it and step not in self.past:  # the earlier run may have gone another way
            needing_it &= self.routes.only_behind(step)
        return bool(needing_it)

    def follow_repeated_steps(self) -> None:
        """A step that runs needs its clean-up, and nothing that counts on it may get in front of it."""
        to_run = self._steps_to_run()
        for clean_up, step in self.outline.undoes.items():
            needing_it = to_run & self.between[clean_up]
            if step not in to_run:
                self._refuse_early_clean_up(clean_up, needing_it)
                continue
            self.marks.pop(clean_up, None)
            self.again |= with_followers([clean_up], self.came_after)
            later = self.routes.from_here(step, clean_up) - {step}
            self.start = [name for name in self.start if name not in later]
            self._refuse_getting_ahead(step, needing_it)

    def _kept(self) -> list[str]:
        return [name for name in self.past if name not in self.again and name not in self.marks]

    def _steps_to_run(self) -> set[str]:
        ended = dict.fromkeys(self._kept(), 0) | self.marks
        return self.routes.may_run(ended, self.start, self.omitted)

    def plan(self) -> ChainPlan:
        kept = self._kept()
        # What was marked stays marked, so that the run is still known to be partial.
        marks = {name: 0 for name in kept if self.past[name].is_marked} | self.marks
        # A step that had succeeded keeps its outputs, also if it is marked.
        confirmed = [name for name, step in self.past.items() if step.has_succeeded and marks.get(name) == 0]
        keeps = {name: self.past[name].row for name in (*kept, *confirmed)}
        omitted = [name for name in self.outline.steps if name in self.omitted]
        only_cleans_up = self._steps_to_run() <= self.outline.undoes.keys()
        return ChainPlan(self.start, marks, keeps=keeps, passes_over=omitted, only_cleans_up=only_cleans_up)
