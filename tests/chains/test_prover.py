"""The prover: known cases, agreement with brute force, large chains, suggestions and warnings."""

import itertools
import json
import random
import re

import pytest

from tests.support.harness import ROOT
from tsbridge.chains.evaluate import STOPPED_STEP, Step, StepState, completed, evaluate
from tsbridge.chains.prover import prove
from tsbridge.chains.prover.prove import examine
from tsbridge.chains.rules import parse

NOT_STARTED = StepState.NOT_STARTED
SCHEDULED = StepState.SCHEDULED
RUNNING = StepState.RUNNING
CASES = json.loads((ROOT / "tests/support/cases/chains.json").read_text())
STALL = ": nothing is running and no rule ends the chain"
BACKUP = [
    ("TRUE", "START shutdown"),
    ("shutdown SUCCEEDED", "START copyfiles"),
    ("copyfiles COMPLETED", "START startup"),
    ("copyfiles SUCCEEDED AND startup SUCCEEDED", "END 0"),
    ("shutdown FAILED OR startup FAILED OR (copyfiles FAILED AND startup COMPLETED)", "END 1"),
]


def findings(rules, skipped=(), more_steps=()):
    """Examine a chain whose steps are those that its rules start."""
    started = [name for _, do in rules if "START " in do for name in do.split("START ")[1].split(", ")]
    chain = parse(list(dict.fromkeys([*started, *more_steps])), rules)
    return {finding.kind: finding for finding in examine(chain, frozenset(skipped))}


def written(text):
    return [tuple(rule.strip().split(" -> ")) for rule in text.split(";")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_known_chains_get_the_known_verdict(case):
    kinds = {f.kind for f in examine(parse(case["steps"], [(rule["when"], rule["do"]) for rule in case["rules"]]))}
    assert kinds & {"can_stall", "not_proved"} == ({"can_stall"} if case["can_stall"] else set())


def test_the_backup_is_clean():
    assert findings(BACKUP) == {}


def test_the_suggestion_for_the_backup_closes_every_gap_and_waits_for_the_restart():
    assert findings(BACKUP[:-1]) == {"can_stall": ("can_stall", "shutdown fails" + STALL, BACKUP[-1])}


@pytest.mark.parametrize(
    ("rules", "story", "rule"),
    [
        (
            "TRUE -> START a; a SUCCEEDED -> START b; b SUCCEEDED -> END",
            "a fails",
            ("a FAILED OR b FAILED", "END 1"),
        ),
        (
            "TRUE -> START a; a ERROR_CODE < 10 -> END; a ERROR_CODE > 10 -> END 1",
            "a fails with 10",
            ("a ERROR_CODE IN (10)", "END 1"),
        ),
        ("TRUE -> START a; a FAILED -> END 1", "a succeeds", ("a SUCCEEDED", "END 0")),
        ("TRUE -> START a; a FAILED -> START b; b COMPLETED -> END 1", "a succeeds", ("a SUCCEEDED", "END 0")),
        (
            "TRUE -> START a, b; a COMPLETED AND b COMPLETED -> START c; b FAILED AND c COMPLETED -> END 1;"
            "a SUCCEEDED AND c COMPLETED -> END 1",
            "a fails, b succeeds, c succeeds",
            ("a FAILED AND c COMPLETED", "END 1"),
        ),
        ("a COMPLETED -> START a", "no rule starts a step", ("TRUE", "START a")),
        (
            "TRUE -> START a, b; a FAILED -> STOP b; b SUCCEEDED OR b FAILED -> END 1",
            "a fails, b is stopped",
            ("a FAILED", "END 1"),
        ),
    ],
)
def test_stories_and_suggestions(rules, story, rule):
    assert findings(written(rules))["can_stall"] == ("can_stall", story + STALL, rule)


def test_a_skipped_step_needs_no_failure_rule_and_may_keep_one():
    rules = written("TRUE -> START a; a SUCCEEDED -> END")
    assert "can_stall" in findings(rules)
    assert findings(rules, skipped=["a"]) == {}
    assert findings([*rules, ("a FAILED", "END 0")], skipped=["a"]) == {}


def test_past_the_budget_a_safe_chain_is_not_called_safe_and_warnings_keep_quiet(monkeypatch):
    monkeypatch.setattr(prove, "PROOF_BUDGET", 100)
    monkeypatch.setattr(prove, "WARNING_BUDGET", 100)
    assert list(findings(BACKUP)) == ["not_proved"]


@pytest.mark.parametrize(
    ("rules", "kind", "message"),
    [
        ("a COMPLETED -> END 1; FALSE -> START b", "never_starts", "b can never start"),
        ("a COMPLETED -> END 1; a FAILED AND a SUCCEEDED -> END 2", "never_fires", "rule 3 (when a FAILED AND a"),
        ("a SUCCEEDED -> END; a NOT SUCCEEDED -> END 1", "ends_at_once", "by rule 3 (when a NOT SUCCEEDED)"),
        ("a COMPLETED -> END 1; a FAILED -> START b", "start_overridden", "START of rule 3 (when a FAILED)"),
        ("a COMPLETED -> END", "success_after_failure", "rule 2 (when a COMPLETED) can end the chain with 0 after a"),
        ("a ERROR_CODE <> 20050 -> END 1", "code_out_of_range", "20050 in rule 2"),
    ],
)
def test_warnings(rules, kind, message):
    assert message in findings(written("TRUE -> START a; " + rules))[kind].message


@pytest.mark.parametrize(
    "rules",
    [
        "a ERROR_CODE IN (0, 101) -> END; a ERROR_CODE NOT IN (0, 101) -> END 1",
        "a SUCCEEDED -> END; a FAILED -> START tidy; tidy COMPLETED -> END a.ERROR_CODE",
        "a SUCCEEDED -> END; a COMPLETED AND a NOT SUCCEEDED -> END 1",
    ],
)
def test_right_chains_earn_no_warning(rules):
    assert findings(written("TRUE -> START a; " + rules)) == {}


# Large chains. A shape maps each step to the steps that it waits for.


def layers(count, width, parents=None):
    rng = random.Random(1)
    rows = [[f"s{row * width + column}" for column in range(width)] for row in range(count)]
    return {
        step: rng.sample(above, parents) if parents and above else above
        for above, row in zip([[], *rows], rows, strict=False)
        for step in row
    }


SHAPES = {
    "line": layers(200, 1),
    "fan": layers(1, 200) | {"join": list(layers(1, 200))},
    "layers": layers(10, 10),
    "tangle": layers(10, 10, parents=3),
    "lanes": layers(1, 50) | {f"s{50 + lane}": [f"s{lane}"] for lane in range(50)},
}
STYLES = ["each", "codes", "one_or", "guarded", "completed", "wait_all", "clean_up", "watchdog", "timer", "fail_fast"]


def large(shape, style, forgotten=None):
    """The rules of a large chain, safe unless the failure of one step is forgotten."""

    def every(steps, test, word=" AND "):
        return word.join(f"{step} {test}" for step in steps) or "TRUE"

    steps = list(shape)
    handled = [step for step in steps if step != forgotten]
    success, failure = every(steps, "SUCCEEDED"), every(handled, "FAILED", " OR ")
    done, everything = every(steps, "COMPLETED"), ", ".join(steps)
    link = "COMPLETED" if style in ("completed", "wait_all", "fail_fast") else "SUCCEEDED"
    groups = {}
    for step, parents in shape.items():
        groups.setdefault(every(parents, link), []).append(step)
    rules = [(when, "START " + ", ".join(group)) for when, group in groups.items()]
    each = [(f"{step} FAILED", "END 1") for step in handled]
    finish = [(success, "END 0")]
    guard = [("TRUE", "START dog"), (success, "STOP dog"), (f"{success} AND dog COMPLETED", "END 0"), *each]
    endings = {
        "each": finish + each,
        "codes": finish + [(f"{step} FAILED", f"END {step}.ERROR_CODE") for step in handled],
        "one_or": [*finish, (failure, "END 1")],
        "guarded": finish + [(f"{step} COMPLETED AND {step} NOT SUCCEEDED", "END 1") for step in handled],
        "completed": [(done.replace(f"{forgotten} COMPLETED", f"{forgotten} SUCCEEDED"), "END 0")],
        "wait_all": [*finish, (f"{done} AND NOT ({every(handled, 'SUCCEEDED')})", "END 1")],
        "clean_up": [*finish, *((when, "START tidy") for when, _ in each), ("tidy COMPLETED", "END 1")],
        "watchdog": guard,
        "timer": [*guard, ("dog SUCCEEDED", f"STOP {everything}"), (every(steps, "STOPPED", " OR "), "END 2")],
        "fail_fast": [*finish, (failure, f"STOP {everything}"), (f"{done} AND ({failure})", "END 1")],
    }
    return rules + endings[style]


LARGE = [
    *itertools.product(["line", "fan", "layers"], STYLES),
    *itertools.product(["tangle", "lanes"], ["each", "wait_all", "clean_up", "watchdog"]),
]


@pytest.mark.parametrize(("shape", "style"), LARGE)
def test_large_chains_are_decided(shape, style):
    found = findings(large(SHAPES[shape], style))
    assert set(found) == ({"success_after_failure"} if style == "completed" else set())
    stall = findings(large(SHAPES[shape], style, forgotten="s57"))["can_stall"]
    assert "s57 fails" in stall.message
    assert len(stall.message) < 300
    assert "s57 FAILED" in stall.rule[0]


@pytest.mark.parametrize("parallel", [True, False])
def test_many_steps_with_a_fallback_each_are_decided(parallel):
    done = [f"(a{n} SUCCEEDED OR b{n} SUCCEEDED)" for n in range(60)]
    rules = [(" AND ".join(done), "END 0")]
    for n in range(60):
        rules += [("TRUE" if parallel or not n else done[n - 1], f"START a{n}")]
        rules += [(f"a{n} FAILED", f"START b{n}"), (f"b{n} FAILED", "END 1")]
    assert set(findings(rules)) == {"success_after_failure"}
    assert "a59 fails, b59 fails" in findings(rules[:-1])["can_stall"].message


@pytest.mark.parametrize("shape", ["line", "fan", "layers"])
def test_a_large_chain_with_no_failure_rule_is_offered_one_for_all_steps(shape):
    rules = [rule for rule in large(SHAPES[shape], "each") if rule[1] != "END 1"]
    assert findings(rules)["can_stall"].rule == (" OR ".join(f"{step} FAILED" for step in SHAPES[shape]), "END 1")


def test_800_tangled_steps_that_share_an_answer_to_failure_are_decided():
    assert findings(large(layers(40, 20, parents=3), "clean_up")) == {}


def test_a_stop_near_the_end_does_not_make_the_order_of_earlier_steps_matter():
    shape = layers(1, 12) | {f"s{12 + lane}": [f"s{lane}"] for lane in range(12)}
    *rules, (done, _) = large(shape, "completed")
    rules += written(
        f"{done} -> START report; report SUCCEEDED -> END 0; report FAILED -> START undo, dog; dog COMPLETED -> END 1;"
        f"undo COMPLETED AND NOT ({done.replace('COMPLETED', 'SUCCEEDED')}) -> STOP dog"
    )
    assert not any(finding.is_stall for finding in findings(rules).values())


def test_a_long_story_counts_its_successes_and_names_what_went_wrong():
    stall = findings(large(SHAPES["line"], "each", forgotten="s57"))["can_stall"]
    assert stall.message == "s0 succeeds, 55 more steps succeed, s56 succeeds, s57 fails" + STALL


def test_a_large_chain_still_gets_its_warnings():
    rules = [*large(SHAPES["tangle"], "each"), ("s5 FAILED", "START tidy"), ("orphan FAILED", "END 3")]
    assert set(findings(rules, more_steps=["orphan"])) == {"never_starts", "never_fires", "start_overridden"}


def test_a_stall_is_reported_even_when_the_shortest_is_out_of_reach(monkeypatch):
    monkeypatch.setattr(prove, "PROOF_BUDGET", 2_000_000)
    rules = [rule for rule in large(layers(3, 40, parents=3), "each") if rule[1] != "END 1"]
    assert "can_stall" in findings(rules)


# Brute force: plain enumeration of snapshots through the runner's `evaluate`, with none of the prover's shortcuts.

CODES = (0, 1, 2, 3)  # random conditions compare only with 0, 1 and 2, so 3 stands for the rest


def settle(chain, snapshot):
    """Yield (snapshot, end or None) for each way in which an evaluation and its STOPs can go."""
    delayed = [name for name, step in snapshot.items() if step.state == SCHEDULED]
    for states in itertools.product((SCHEDULED, RUNNING), repeat=len(delayed)):
        now = snapshot | {name: Step(state) for name, state in zip(delayed, states, strict=True)}
        decision = evaluate(chain, now)
        now |= {name: Step(SCHEDULED if start.delay else RUNNING) for name, start in decision.start.items()}
        now |= dict.fromkeys(decision.stop, STOPPED_STEP)
        if decision.stop and decision.end is None:
            yield from settle(chain, now)
        else:
            yield now, decision.end


def active(snapshot):
    return [name for name, step in snapshot.items() if step.state in (SCHEDULED, RUNNING)]


def beginnings(chain):
    return list(settle(chain, dict.fromkeys(chain.steps, Step())))


def fewest_exits_to_stall(chain, skipped):
    level = beginnings(chain)
    for exits in range(len(chain.steps) + 1):
        going = {tuple(now.values()): now for now, end in level if end is None}.values()
        if not all(active(now) for now in going):
            return exits
        moves = [(now, name, code) for now in going for name in active(now) for code in CODES]
        level = [
            after
            for now, name, code in moves
            if not (code and name in skipped)
            for after in settle(chain, now | {name: completed(code)})
        ]
    return None


def play(chain, exits):
    """The (snapshot, end) pairs that these exits, in this order, can lead to."""
    level = beginnings(chain)
    for name, code in exits:
        going = [now for now, end in level if end is None and name in active(now)]
        level = [pair for pair in level if pair[1] is not None]
        level += [after for now in going for after in settle(chain, now | {name: completed(code)})]
    return level


def effect(snapshot, end):
    return end, [(step.state == NOT_STARTED, step == STOPPED_STEP) for step in snapshot.values()]


def random_chain(rng):
    steps = list("abcde"[: rng.choice([2, 3, 3, 4, 4, 5])])
    plain = ["{} SUCCEEDED", "{} FAILED", "{} COMPLETED", "{} COMPLETED"]
    negated = ["{} NOT COMPLETED", "{} NOT SUCCEEDED", "{} NOT FAILED", "{} STOPPED"]
    coded = ["{} ERROR_CODE = 2", "{} ERROR_CODE > 1", "{} ERROR_CODE NOT IN (0, 1)"]
    states = [":{}.state = 'RUNNING'", ":{}.state = 'SCHEDULED'", ":{}.state <> 'NOT_STARTED'"]
    forms = plain * 2 + [form for group in (negated, negated, coded, states) if rng.random() < 0.4 for form in group]

    def some():
        return rng.sample(steps, rng.randint(1, len(steps)))

    def condition(depth):
        roll, word = rng.random(), rng.choice([" AND ", " AND ", " OR "])
        if not depth or roll < 0.4:
            return rng.choice(forms).format(rng.choice(steps))
        if roll < 0.55:
            return f"({word.join(map(rng.choice(forms).format, some()))})"
        return f"{'NOT ' if roll > 0.95 else ''}({condition(depth - 1)}{word}{condition(depth - 1)})"

    rules = [("TRUE", "START " + ", ".join(some()))]
    for _ in range(rng.randint(2, 7)):
        step = rng.choice(steps)
        starts = [f"START {step}", f"START {', '.join(some())}", f"AFTER 00:00:05 START {step}"]
        others = [f"STOP {step}", f"STOP {', '.join(some())}", "END", "END 1", f"END {step}.ERROR_CODE"]
        rules.append((condition(2), rng.choice(starts + others)))
    return steps, rules, frozenset(step for step in steps if rng.random() < 0.1)


def check_against_brute_force(seed):
    """Returns whether the seed's chain can stall."""
    rng = random.Random(seed)
    steps, rules, skipped = random_chain(rng)
    chain = parse(steps, rules)
    found = {finding.kind: finding for finding in examine(chain, skipped)}
    fewest = fewest_exits_to_stall(chain, skipped)
    assert "not_proved" not in found
    assert ("can_stall" in found) == (fewest is not None), rules
    if fewest is None:
        return False

    _, message, rule = found["can_stall"]
    told = re.findall(r"(\w) (succeeds|fails)(?: with (\d+))?", message)
    exits = [(name, int(code or verb == "fails")) for name, verb, code in told]
    assert len(exits) == fewest, rules
    mended = parse(steps, [*rules, rule])
    stalls = [[now for now, end in play(each, exits) if end is None and not active(now)] for each in (chain, mended)]
    assert len(stalls[1]) < len(stalls[0]), (rules, rule)

    for _ in range(10):
        exits = [(name, 0 if name in skipped else rng.choice(CODES)) for name in rng.sample(steps, len(steps))]
        ended = [effect(now, end) for now, end in play(chain, exits) if end is not None]
        still = [effect(now, end) for now, end in play(mended, exits)]
        assert all(run in still for run in ended), (rules, rule, exits)
    return True


def test_the_prover_agrees_with_brute_force():
    verdicts = [check_against_brute_force(seed) for seed in range(500)]
    assert 100 < sum(verdicts) < 400


def final_states(chain):
    level, finals = beginnings(chain), []
    while level:
        going = {tuple(now.values()): now for now, end in level if end is None}.values()
        finals += [now for now in going if not active(now)]
        moves = [now | {name: completed(code)} for now in going for name in active(now) for code in (0, 1)]
        level = [after for now in moves for after in settle(chain, now)]
    return finals


def check_a_rare_stall(seed):
    """Most random chains stall in many ways, which would hide a lost order. This one ends in all but a few."""
    rng = random.Random(seed)
    steps, rules, _ = random_chain(rng)
    rules = [(when, do) for when, do in rules if not do.startswith("END") and "ERROR_CODE" not in when]
    finals = final_states(parse(steps, rules))
    rarest = sorted(finals, key=lambda now: (list(now.values()).count(STOPPED_STEP), rng.random()))
    target = rarest[rng.choice([0, -1])]
    for name, step in target.items():
        other = f"{name} COMPLETED" + ("" if step.state == NOT_STARTED else f" AND {name} NOT {step.state}")
        rules.append((f"{other} AND {rng.choice(steps)} COMPLETED" if rng.random() < 0.3 else other, "END 1"))
    chain = parse(steps, rules)
    finding = examine(chain)[0]
    assert finding.kind == "can_stall", rules
    assert len(re.findall("succeeds|fails", finding.message)) == fewest_exits_to_stall(chain, ()), rules


def test_a_stall_that_needs_one_order_is_found():
    for seed in range(200):
        check_a_rare_stall(seed)
