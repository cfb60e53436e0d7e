"""Reading, evaluating and drawing chain rules."""

import json
import random

import pytest

from tests.support.harness import ROOT
from tsbridge.chains import names
from tsbridge.chains import rules as language
from tsbridge.chains.evaluate import STOPPED_STEP, Decision, StartOrder, Step, StepState, completed, evaluate
from tsbridge.chains.graph import dot, layout, mermaid
from tsbridge.chains.rules import parse
from tsbridge.errors import InvalidInput
from tsbridge.jobs.definitions import parse_job

RUNNING = StepState.RUNNING
SCHEDULED = StepState.SCHEDULED
CASES = json.loads((ROOT / "tests/support/cases/chains.json").read_text())
STATES = {
    "waiting": Step(),
    "scheduled": Step(SCHEDULED),
    "running": Step(RUNNING),
    "stopped": STOPPED_STEP,
    "0": completed(0),
    "1": completed(1),
    "255": completed(255),
}


def results(chain, exits, snapshot, started=frozenset()):
    """Yield (result, steps started) for every finish order."""
    decision = evaluate(chain, snapshot)
    started |= set(decision.start)
    snapshot = snapshot | dict.fromkeys(decision.start, Step(RUNNING))
    if decision.end is not None or decision.stalled:
        yield "STALLED" if decision.stalled else f"END {decision.end}", started
    elif decision.stop:
        yield from results(chain, exits, snapshot | dict.fromkeys(decision.stop, STOPPED_STEP), started)
    else:
        for name in (name for name, step in snapshot.items() if step.state == RUNNING):
            yield from results(chain, exits, snapshot | {name: completed(exits[name])}, started)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_known_runs_have_the_known_result_in_every_order(case):
    chain = parse(case["steps"], [(rule["when"], rule["do"]) for rule in case["rules"]])
    for run in case["runs"]:
        found = set(results(chain, run["exit"], dict.fromkeys(chain.steps, Step())))
        assert found == {(run["result"], frozenset(run["started"]))}


@pytest.mark.parametrize(
    ("when", "true_for"),
    [
        ("a FAILED", "1 255"),
        ("a COMPLETED", "stopped 0 1 255"),
        ("a NOT SUCCEEDED", "waiting scheduled running stopped 1 255"),
        ('\n\t"A"  completed\r\nand a not Succeeded ', "stopped 1 255"),
        ("a ERROR_CODE = 143", "stopped"),
        ("a ERROR_CODE<>1", "stopped 0 255"),
        ("a ERROR_CODE <= 1", "0 1"),
        ("a ERROR_CODE < 1 OR a ERROR_CODE >= 255", "0 255"),
        ("a ERROR_CODE > -1", "stopped 0 1 255"),
        ("a ERROR_CODE IN (1, 1, 256)", "1"),
        ("a ERROR_CODE NOT IN (0, 143)", "1 255"),
        ("NOT (a ERROR_CODE = 1)", "stopped 0 255"),
        ("NOT (NOT (a ERROR_CODE = 1))", "1"),
        ("NOT (a ERROR_CODE = 1 OR FALSE)", "stopped 0 255"),
        ("NOT (a ERROR_CODE = 1 AND 1 = 2)", " ".join(STATES)),
        ("a SUCCEEDED OR a FAILED AND 2 < 1", "0"),
        (":a.state = 'SCHEDULED'", "scheduled"),
        (":\"A\".STATE not in ('NOT_STARTED', 'FAILED', 'PAUSED')", "scheduled running stopped 0"),
        (":a.completed = 'FALSE'", "waiting scheduled running"),
        (":a.error_code != 0", "stopped 1 255"),
    ],
)
def test_when_a_condition_is_true(when, true_for):
    chain = parse(["a"], [(when, "END")])
    assert [name for name, step in STATES.items() if evaluate(chain, {"a": step}).end == 0] == true_for.split()


@pytest.mark.parametrize(
    ("actions", "decision"),
    [
        (["START new, done, busy"], Decision(None, {"new": StartOrder(0, 0)}, (), False)),
        (["AFTER 01:02:03 START new"], Decision(None, {"new": StartOrder(3723, 0)}, (), False)),
        (["after 0:0:9 start new", "AFTER 00:00:05 START NEW"], Decision(None, {"new": StartOrder(5, 1)}, (), False)),
        (["STOP new, done, busy", "STOP busy"], Decision(None, {}, ("busy",), False)),
        (["START new", "STOP busy", "END"], Decision(0, {}, ("busy",), False)),
        (["END 0", "END done.ERROR_CODE", "END 2"], Decision(7, {}, (), False)),
        (["END busy.error_code"], Decision(1, {}, (), False)),
    ],
)
def test_how_actions_combine(actions, decision):
    chain = parse(["new", "busy", "done"], [("TRUE", do) for do in actions])
    assert evaluate(chain, {"new": Step(), "busy": Step(SCHEDULED), "done": completed(7)}) == decision


@pytest.mark.parametrize(
    "name", ["start", "stop", "end", "after", "not", "and", "true", "failed", "error_code", "a$#_1"]
)
def test_no_name_is_reserved(name):
    when = f"{name} FAILED AND NOT ({name} NOT COMPLETED) AND {name} ERROR_CODE = 3 AND :{name}.error_code = 3"
    chain = parse([name], [("TRUE", f"START {name}"), (when, f"END {name}.ERROR_CODE")])
    assert evaluate(chain, {name: Step()}).start == {name: StartOrder(0, 0)}
    assert evaluate(chain, {name: completed(3)}).end == 3


def test_a_rule_keeps_its_text_and_spells_steps_as_defined():
    (rule,) = parse(["Copy", "b"], [(' "COPY" failed ', "start B")]).rules
    assert (rule.when, rule.do, rule.reads) == (' "COPY" failed ', "start B", {"Copy"})


@pytest.mark.parametrize(
    ("when", "do", "message"),
    [
        ("TRUE AND copyfile FAILED", "END", 'when, column 10: unknown step "copyfile"; did you mean "copyfiles"?'),
        ("a FAILED\n  OR a DONE", "END", "when, line 2, column 8: expected SUCCEEDED, FAILED, STOPPED, COMPLETED or"),
        ("", "END", "when, column 1: expected a step's name, found nothing"),
        ("NOT a FAILED", "END", "when, column 5: a leading NOT needs parentheses"),
        ("(a FAILED", "END", 'when, column 10: expected AND, OR or ")", found nothing'),
        ("a FAILED\x1b[2J", "END", 'when, column 9: expected AND, OR or the end of the condition, found "\\x1b"'),
        (":a.duration > 5", "END", 'when, column 4: expected state, completed or error_code, found "duration"'),
        (":a.state = 'DONE'", "END", "when, column 12: expected 'NOT_STARTED' or"),
        ("a ERROR_CODE = " + "9" * 5000, "END", "when, column 16: expected an integer of at most 18 digits"),
        ("(" * 50_000, "END", "when, column 51: parentheses may be nested at most 50 deep"),
        ("TRUE" + " " * 100_000, "END", "when: longer than 100,000 characters"),
        ("TRUE", "RUN a", 'do, column 1: expected START, AFTER, STOP or END, found "RUN"'),
        ("TRUE", "START a AND copyfiles", "do, column 9: expected the end of the action"),
        ("TRUE", "END 256", "do, column 5: END needs a code from 0 to 255"),
        ("TRUE", "END a", "do, column 6: expected .ERROR_CODE, found nothing"),
        ("TRUE", "AFTER 00:60:00 START a", "do, column 7: expected hh:mm:ss"),
        ("TRUE", "AFTER 00:00:01 STOP a", "do, column 16: expected START"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_mistake_is_pointed_at(when, do, message):
    with pytest.raises(InvalidInput) as caught:
        parse(["a", "copyfiles"], [("TRUE", "START a"), (when, do)])
    assert str(caught.value).startswith(f"rule 2, {message}")
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("steps", "rules", "message"),
    [
        (["copy-files"], [], "a letter followed by letters, digits, _"),
        (["a\n"], [], "a letter followed by"),
        (["a" * 65], [], "at most 64 characters"),
        (["copy", "COPY"], [], '"copy" and "COPY" have the same name'),
        ([f"s{n}" for n in range(names.MAX_STEPS + 1)], [], "at most 1,000 steps"),
        (["a"], [("TRUE", "END")] * (language.MAX_RULES + 1), "5,000 rules"),
        (["a"], [("TRUE" + " " * 90_000, "END")] * 12, "1,000,000 characters in all"),
    ],
)
def test_bad_names_and_oversized_chains_are_refused(steps, rules, message):
    with pytest.raises(InvalidInput, match=message):
        parse(steps, rules)


def test_the_deepest_nesting_allowed_can_be_evaluated():
    when = "a FAILED OR b FAILED AND NOT (" * language.MAX_NESTING + "a SUCCEEDED" + ")" * language.MAX_NESTING
    assert evaluate(parse(["a", "b"], [(when, "END")]), {"a": completed(0), "b": completed(1)}).end == 0


def test_a_damaged_rule_is_either_read_or_refused_in_one_printable_line():
    rng = random.Random(0)
    scraps = [*"()\"':.,=<>-\0\n\u00b2\u202e", "", " NOT ", " IN ", " OR ", " END ", "9" * 30, "1:2", " 1=1 "]
    accepted = 0
    for _ in range(5000):
        case = rng.choice(CASES)
        rule = rng.choice(case["rules"]).copy()
        part = rng.choice(["when", "do"])
        at = rng.randint(0, len(rule[part]))
        rule[part] = rule[part][:at] + rng.choice(scraps) + rule[part][at + rng.choice([0, 0, 1, 5, 999]) :]
        try:
            accepted += len(parse(case["steps"], [(rule["when"], rule["do"])]).rules)
        except InvalidInput as error:
            assert str(error).startswith(f"rule 1, {part}, ")
            assert str(error).isprintable()
    assert 100 < accepted < 4900


DRAWN_RULES = [
    {"when": "TRUE", "do": "AFTER 00:01:00 START end, b#"},
    {"when": '"end"\nERROR_CODE > 1', "do": "STOP b#"},
    {"when": "end COMPLETED AND b# COMPLETED", "do": "END end.ERROR_CODE"},
]
DRAWN = layout(parse_job({"steps": {"end": "true", "b#": "true"}, "rules": DRAWN_RULES}))


def test_mermaid():
    assert [line.strip() for line in mermaid(DRAWN).splitlines()] == [
        "flowchart TD",
        'begin(["BEGIN"])',
        's0["end"]',
        's1["b#35;"]',
        'r3{{"end COMPLETED AND b#35; COMPLETED"}}',
        'end_s0(["END end.ERROR_CODE"])',
        'begin -->|"AFTER 00:01:00"| s0',
        'begin -->|"AFTER 00:01:00"| s1',
        's0 -.->|"#34;end#34; ERROR_CODE #62; 1: STOP"| s1',
        "s1 --> r3",
        "s0 --> r3",
        "r3 --> end_s0",
    ]


def test_dot_escapes_the_name_and_the_rules():
    text = dot(DRAWN, 'a"b\\')
    assert text.startswith('digraph "a\\"b\\\\" {\n')
    assert 's0 -> s1 [label="\\"end\\" ERROR_CODE > 1: STOP", style=dashed];' in text
