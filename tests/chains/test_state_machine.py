"""The runner's course through random chains, in every order and with a cancel at every point.

It must keep the promise of clean-up, stall just where the prover says, and do the same when it is rebuilt from rows.
"""

import itertools
import random
from dataclasses import dataclass, field, replace

import pytest

from tests.chains.test_prover import CODES, random_chain
from tests.scheduler.chains.test_clean_up import BY_AFTER, BY_RULES
from tsbridge.chains import after, rules
from tsbridge.chains.check import refuse_stalling
from tsbridge.chains.evaluate import STOPPED_STEP, completed
from tsbridge.chains.outline import outline_of
from tsbridge.chains.progress import ChainPlan, Seen, StepCause
from tsbridge.chains.prover.prove import examine
from tsbridge.chains.result import result_of
from tsbridge.chains.resume import PastStep, plan_resume, plan_start
from tsbridge.chains.state_machine import BLOCKED, NOT_NEEDED, Course, Ending, SeeStep, SkipStep, StartStep
from tsbridge.errors import InvalidInput
from tsbridge.jobs.definitions import parse_job
from tsbridge.states import State


@dataclass(frozen=True)
class Row:
    cause: StepCause
    number: int
    seen: Seen | None = None
    ending: Ending | None = None
    ended_at: int = 1000


@dataclass(frozen=True)
class World:
    """What the database would hold."""

    outline: object
    rows: dict
    end_code: int | None = None
    is_cancelled: bool = False
    plan: ChainPlan = field(default_factory=ChainPlan)

    def course(self):
        course = Course(self.outline, self.plan, self.end_code)
        for name, row in self.rows.items():
            course.restore(name, row.cause, row.seen)
        for name, row in sorted(self.rows.items(), key=lambda item: item[1].ended_at):
            if row.ending:
                course.restore_end(name, row.seen, row.ending)
        return course

    def running(self):
        return [name for name, row in self.rows.items() if row.ending is None]

    def clock(self):
        return len(self.rows) - len(self.running())

    def with_end(self, name, ending):
        return replace(self, rows=self.rows | {name: replace(self.rows[name], ending=ending, ended_at=self.clock())})

    def advanced(self, course):
        if self.is_cancelled:
            course.close()
        world = self
        for move in course.advance(now=0):
            world = world.after_move(move)
        assert course.advance(now=0) == []
        return replace(world, end_code=course.end_code)

    def after_move(self, move):
        if isinstance(move, SeeStep):
            return replace(self, rows=self.rows | {move.name: replace(self.rows[move.name], seen=move.seen)})
        if not isinstance(move, StartStep | SkipStep):
            return self
        assert move.name not in self.rows
        if isinstance(move, StartStep):
            self.check_start(move)
        world = replace(self, rows=self.rows | {move.name: Row(move.cause, len(self.rows))})
        if isinstance(move, SkipStep):
            return world.with_end(move.name, BLOCKED if move.is_blocked else NOT_NEEDED)
        return world

    def has_run(self, name):
        return name in self.rows and self.rows[name].ending and self.rows[name].ending.started_at is not None

    def check_start(self, move):
        undone = self.outline.undoes.get(move.name)
        if undone and move.name not in self.plan.start:
            assert self.has_run(undone)
        if self.is_cancelled:
            assert undone
        assert not any(move.name in self.rows[name].cause.holds_back for name in self.running())
        if self.is_cancelled or move.cause.is_final:
            assert not self.running()
        if isinstance(self.outline, after.Dependencies) and not undone:
            needed = set(self.outline.after[move.name]) - set(self.plan.passes_over)
            assert all(self.rows[other].ending.has_succeeded for other in needed)

    def ends_of(self, name, codes):
        row = self.rows[name]
        exits = [Ending(completed(code), started_at=row.number) for code in codes]
        if row.seen == Seen.STOPPING or (self.is_cancelled and name not in self.outline.undoes):
            # It was stopped while it ran, or before its command began, or it ended by itself first.
            return [Ending(STOPPED_STEP, started_at=row.number), Ending(STOPPED_STEP), exits[0]]
        return exits

    def key(self):
        rows = (
            (name, row.seen, row.ending and (row.ending.step, self.has_run(name))) for name, row in self.rows.items()
        )
        return frozenset(rows), self.end_code, self.is_cancelled


def first_world(outline, plan):
    ended = dict.fromkeys(plan.keeps, 0) | plan.marks
    cause = StepCause("the operator", is_marked=True)
    rows = {name: Row(cause, 0, Seen.ENDED, Ending(completed(code), -1), -1) for name, code in ended.items()}
    world = World(outline, rows, plan=plan)
    return world.advanced(world.course())


def final_worlds(outline, codes, with_cancel, plan=None):
    todo = [first_world(outline, plan or ChainPlan())]
    seen = set()
    while todo:
        world = todo.pop()
        if world.key() in seen:
            continue
        seen.add(world.key())
        if not world.running():
            yield world
            continue
        changed = [world.with_end(name, ending) for name in world.running() for ending in world.ends_of(name, codes)]
        if with_cancel and not world.is_cancelled:
            changed.append(replace(world, is_cancelled=True))
        todo += [each.advanced(each.course()) for each in changed]


def check_clean_ups(world):
    undoes = world.outline.undoes
    assert {name for name in undoes if world.has_run(name)} == {name for name in undoes if world.has_run(undoes[name])}
    result = result_of(world.course(), State.CANCELLED if world.is_cancelled else None, None, [])
    has_failed = any(world.has_run(name) and not world.rows[name].ending.has_succeeded for name in undoes)
    assert result.clean_up_failed == has_failed
    assert result.state == State.FAILED or not has_failed
    if isinstance(world.outline, rules.Chain):
        undone = [world.rows[undoes[name]].number for name, row in world.rows.items() if row.cause.is_final]
        assert undone == sorted(undone, reverse=True)


def random_clean_ups(rng, steps, candidates):
    clean_ups = rng.sample(candidates, min(len(candidates), len(steps) - 1, rng.choice([1, 1, 2])))
    return {name: rng.choice([step for step in steps if step not in clean_ups]) for name in clean_ups}


def chain_with_rules(rng):
    steps, written, _ = random_chain(rng)
    # A delay's end is a matter of the clock, which stands still here.
    written = [(when, do.removeprefix("AFTER 00:00:05 ")) for when, do in written]
    stopped = " ".join(do for _, do in written if do.startswith("STOP"))
    return rules.parse(steps, written, random_clean_ups(rng, steps, [step for step in steps if step not in stopped]))


def chain_with_after(rng):
    steps = list("abcde")
    earlier = {step: rng.sample(steps[:place], rng.randint(0, min(place, 2))) for place, step in enumerate(steps)}
    clean_ups = rng.sample(steps[1:], 2)
    cleans_up = {
        name: rng.choice([step for step in steps if step < name and step not in clean_ups]) for name in clean_ups
    }
    return after.parse(earlier, cleans_up)


def test_with_clean_ups_the_runner_stalls_just_where_the_prover_says():
    verdicts = []
    for seed in range(200):
        chain = chain_with_rules(random.Random(seed))
        stalls = any(world.end_code is None for world in final_worlds(chain, CODES, with_cancel=False))
        assert stalls == any(finding.is_stall for finding in examine(chain)), seed
        verdicts.append(stalls)
    assert 40 < sum(verdicts) < 160


def test_under_rules_a_clean_up_runs_once_if_its_step_did_however_the_chain_ends():
    for seed in range(100):
        for world in final_worlds(chain_with_rules(random.Random(seed)), (0, 1), with_cancel=True):
            check_clean_ups(world)


def test_under_after_too_and_no_step_is_left_undecided():
    for seed in range(40):
        for world in final_worlds(chain_with_after(random.Random(seed)), (0, 1), with_cancel=True):
            check_clean_ups(world)
            assert world.is_cancelled or len(world.rows) == len(world.outline.steps)


def test_a_course_that_is_kept_does_what_one_rebuilt_from_the_rows_does():
    for seed in range(600):
        rng = random.Random(seed)
        outline = rng.choice([chain_with_rules, chain_with_after])(rng)
        kept = Course(outline, ChainPlan())
        world = World(outline, {}).advanced(kept)
        while world.running():
            for name in rng.sample(world.running(), rng.choice([1, len(world.running())])):
                ending = rng.choice(world.ends_of(name, (0, 0, 0, 2)))
                world = world.with_end(name, ending)
                kept.step_ended(name, ending)
            world = replace(world, is_cancelled=world.is_cancelled or rng.random() < 0.1)
            rebuilt = world.advanced(world.course())
            world = world.advanced(kept)
            assert world.rows == rebuilt.rows, seed


def test_a_start_in_the_middle_is_refused_just_if_it_can_stall():
    verdicts = []
    for seed in range(200):
        rng = random.Random(seed)
        steps, written, _ = random_chain(rng)
        written = [(when, do.removeprefix("AFTER 00:00:05 ")) for when, do in written]
        chain = rules.parse(steps, written)
        first, marked = rng.sample(steps, 2)
        plan = plan_start(chain, *rng.choice([([first], {}), ([], {marked: 1}), ([first], {marked: 0})]))
        job = {"steps": dict.fromkeys(steps, "true"), "rules": [{"when": when, "do": do} for when, do in written]}
        try:
            refuse_stalling(parse_job(job), plan)
            is_refused = False
        except InvalidInput:
            is_refused = True
        assert is_refused == any(world.end_code is None for world in final_worlds(chain, CODES, False, plan)), seed
        verdicts.append(is_refused)
    assert 40 < sum(verdicts) < 180


def requests(steps):
    """Each `--start` of up to two steps, with each `--mark` of up to one other."""
    for start in (list(each) for count in (0, 1, 2) for each in itertools.combinations(steps, count)):
        yield start, {}
        yield from ((start, {name: 0}) for name in steps if name not in start)


def past_of(world):
    return {
        name: PastStep(row.number, row.ending.has_succeeded, name in world.plan.marks, row.cause.after)
        for name, row in world.rows.items()
    }


@pytest.mark.parametrize("backup", [BY_AFTER, BY_RULES], ids=["after", "rules"])
def test_no_start_and_no_resume_copies_a_live_database(backup):
    steps = {name: {"command": "true", **keys} for name, keys in backup["steps"].items()}
    outline = outline_of(parse_job(backup | {"steps": steps}))

    tried = set()

    def worlds_of(make_plan, *arguments, with_cancel):
        for start, marks in requests(steps):
            try:
                plan = make_plan(outline, *arguments, start, marks)
            except InvalidInput:
                continue
            key = repr((plan.start, plan.marks, sorted(plan.keeps), plan.passes_over, "stop" in marks))
            if key in tried:
                continue
            tried.add(key)
            for world in final_worlds(outline, (0, 1), with_cancel, plan):
                ran = [name for name in world.rows if world.has_run(name) and name not in (*plan.keeps, *plan.marks)]
                if "copy" in ran:
                    assert "stop" in marks or ran.index("stop") < ran.index("copy")
                    assert ran.index("copy") < ran.index("start")
                yield world

    first_runs = {world.key(): world for world in worlds_of(plan_start, with_cancel=True)}
    resumed = 0
    for world in first_runs.values():
        resumed += len(list(worlds_of(plan_resume, world.plan, past_of(world), with_cancel=False)))
    assert resumed > 50
