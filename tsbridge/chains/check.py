"""Checks of a chain before it runs: of its definition, and of a plan to begin it in the middle."""

from tsbridge.chains import condition as c
from tsbridge.chains.after import Dependencies
from tsbridge.chains.evaluate import possible_values
from tsbridge.chains.finding import ChainFinding
from tsbridge.chains.names import listing
from tsbridge.chains.outline import outline_of
from tsbridge.chains.progress import ChainPlan
from tsbridge.chains.rules import Chain, Rule, RuleAction, Verb
from tsbridge.errors import InvalidInput
from tsbridge.jobs.definitions import Definition


def examine(definition: Definition) -> list[ChainFinding]:
    """Raises InvalidInput for a chain that cannot be read, or whose steps wait for each other."""
    outline = outline_of(definition)
    if isinstance(outline, Dependencies):
        return []
    from tsbridge.chains.prover import prove

    return prove.examine(outline, _skipped(definition)) + _missing_clean_up(definition, outline)


def _skipped(definition: Definition) -> frozenset[str]:
    return frozenset(name for name, step in definition.steps.items() if step.skip)


def _missing_clean_up(definition: Definition, chain: Chain) -> list[ChainFinding]:
    """A step that starts on COMPLETED is meant to run in any case, but a timeout evaluates no further rule."""
    if definition.timeout is None or chain.undoes:
        return []
    for rule in chain.rules:
        if rule.action.verb == Verb.START and any(test.mask == c.FINISHED for test in c.tests(rule.condition)):
            step = chain.steps[rule.action.steps[0]]
            problem = f"rule {rule.number} starts {step} on COMPLETED, but not after the chain's timeout or a cancel"
            return [ChainFinding("no_clean_up", f'{problem}: if it undoes a step, give it cleans_up = "STEP"')]
    return []


def refuse_stalling(definition: Definition, plan: ChainPlan | None) -> None:
    """The proof holds for runs that begin at the beginning, so it is made again for one that an operator begins."""
    if plan is None or not (plan.start or plan.marks) or definition.allow_stall:
        return
    chain = outline_of(definition)
    if isinstance(chain, Dependencies):
        return
    from tsbridge.chains.prover import prove

    ended = dict.fromkeys(plan.keeps, 0) | plan.marks
    story = prove.stall_story(_begun_by_plan(chain, plan, ended), _skipped(definition))
    if story is None:
        return
    missing = _missing_steps(chain, plan, ended)
    if not missing:
        raise InvalidInput(f"begun like that, the chain can stall: {story}")
    raise InvalidInput(
        f"begun like that, the chain can stall, because it needs {listing(missing)}, which would not run; "
        f"add --start {missing[0]} or --mark {missing[0]}=succeeded"
    )


def _begun_by_plan(chain: Chain, plan: ChainPlan, ended: dict[str, int]) -> Chain:
    """A chain whose ordinary runs are the runs that this one has under the plan."""
    known = {chain.places[name]: c.exit_value(code) for name, code in ended.items()}
    known |= {chain.places[name]: c.WAITING for name in plan.passes_over}
    first = tuple(chain.places[name] for name in plan.start)
    one_has_ended = c.any_of(c.Test(step, c.FINISHED) for step in first)
    nothing_started = [c.WAITING] * len(chain.steps)

    rules = []
    if first:
        rules.append(Rule(0, "", "", frozenset(), c.TRUE, RuleAction(Verb.START, first)))
    for rule in chain.rules:
        condition = c.assume(rule.condition, known)
        if first and c.holds(condition, nothing_started):
            # Such a run has its first evaluation only when one of the operator's steps has ended.
            condition = c.all_of([condition, one_has_ended])
        steps = tuple(step for step in rule.action.steps if step not in known)
        rules.append(rule._replace(condition=condition, action=rule.action._replace(steps=steps)))
    return chain._replace(rules=tuple(rules))


def _missing_steps(chain: Chain, plan: ChainPlan, ended: dict[str, int]) -> list[str]:
    """The steps that cannot run, and that a rule waits for together with one that does."""
    possible = possible_values(chain, ended, plan.start, plan.passes_over)
    never_run = {name for name, values in zip(chain.steps, possible, strict=True) if values == c.WAITING}
    missing: set[str] = set()
    for rule in chain.rules:
        if rule.reads - never_run and not c.holds(rule.condition, possible):
            missing |= rule.reads & never_run
    # A step that was omitted is the cause of the others, so it comes first.
    causes = set(plan.passes_over)
    return sorted((name for name in chain.steps if name in missing), key=lambda name: name not in causes)
