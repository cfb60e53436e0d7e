"""What `check` says of `after` and `cleans_up`, how they are drawn, and which starts in the middle are refused."""

import tomllib

import pytest

from tests.support.harness import ROOT
from tsbridge.chains.check import examine, refuse_stalling
from tsbridge.chains.graph import layout, mermaid
from tsbridge.chains.outline import outline_of
from tsbridge.chains.resume import plan_start
from tsbridge.errors import InvalidInput
from tsbridge.jobs.definitions import parse_job

EXAMPLES = ROOT / "examples"


def chain(rules=None, **steps):
    written = {"steps": {name: {"command": "true", **keys} for name, keys in steps.items()}}
    if rules:
        written["rules"] = [dict(zip(("when", "do"), rule.split(" -> "), strict=True)) for rule in rules.split("; ")]
    return parse_job(written)


def example(name):
    (job,) = tomllib.loads((EXAMPLES / name).read_text())["jobs"].values()
    return parse_job(job)


def start(definition, *steps, **marks):
    plan = plan_start(outline_of(definition), list(steps), marks)
    refuse_stalling(definition, plan)
    return plan


@pytest.mark.parametrize("name", ["backup.toml", "backup_with_rules.toml", "etl.toml"])
def test_the_examples_are_clean(name):
    assert examine(example(name)) == []


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"load": {}, "b": {"after": "laod"}}, 'steps.b.after: unknown step "laod"; did you mean "load"?'),
        ({"a": {"after": "c"}, "b": {"after": "a"}, "c": {"after": "B"}}, "in a cycle: a -> b -> c -> a"),
        ({"a": {"after": "a"}}, "in a cycle: a -> a"),
        ({"stop": {"after": "go"}, "go": {"cleans_up": "stop"}}, "in a cycle: stop -> go -> stop"),
        ({"stop": {}, "go": {"cleans_up": "stp"}}, 'steps.go.cleans_up: unknown step "stp"; did you mean "stop"?'),
        ({"a": {"cleans_up": "a"}}, "cannot clean up after itself"),
        ({"a": {}, "b": {"cleans_up": "a"}, "c": {"cleans_up": "b"}}, "b is a clean-up itself"),
        ({"a-b": {}}, "a letter followed by"),
        ({"a": {}, "A": {}}, "have the same name"),
        ({f"s{number}": {} for number in range(1001)}, "at most 1,000 steps"),
    ],
)
def test_a_mistake_is_refused_with_its_place(steps, message):
    with pytest.raises(InvalidInput) as caught:
        examine(chain(**steps))
    assert message in str(caught.value)


def test_a_chain_has_rules_or_after():
    with pytest.raises(InvalidInput, match="`rules` or `after`, not both"):
        chain("TRUE -> START a", a={}, b={"after": "a"})


def test_no_rule_may_stop_a_clean_up():
    with pytest.raises(InvalidInput, match="rule 2, do: b is a clean-up, which no rule may stop"):
        examine(chain("TRUE -> START a; a FAILED -> STOP b", a={}, b={"cleans_up": "a"}))


def test_a_thousand_steps_with_wide_joins_need_no_search():
    layers = [[f"s{row}_{column}" for column in range(100)] for row in range(10)]
    steps = {name: {"after": above} for above, row in zip([[], *layers], layers, strict=False) for name in row}
    assert examine(chain(**steps)) == []


def test_a_timeout_with_a_completed_rule_and_no_clean_up_earns_a_warning():
    backup = example("backup_with_rules.toml")
    bare = backup.with_keys(steps=backup.written["steps"] | {"startup": {"command": "true"}})
    (finding,) = examine(bare)
    assert (finding.kind, finding.is_stall) == ("no_clean_up", False)
    assert "rule 3 starts startup on COMPLETED" in finding.message
    assert examine(bare.with_keys(timeout=None)) == []


def test_a_clean_up_needs_no_rule_but_cannot_be_what_ends_the_chain():
    steps = {"a": {}, "tidy": {"cleans_up": "a"}}
    assert examine(chain("TRUE -> START a; a COMPLETED -> END a.ERROR_CODE", **steps)) == []
    assert examine(chain("TRUE -> START a; tidy COMPLETED -> END 1", **steps))[0].kind == "can_stall"


def test_after_and_clean_up_are_drawn():
    assert [line.strip() for line in mermaid(layout(example("backup.toml"))).splitlines()[5:]] == [
        "begin --> s0",
        "s0 --> s1",
        "s1 --> s2",
        's0 -.->|"clean-up"| s2',
    ]


JOINS = [
    chain(a={}, b={}, c={"after": ["a", "b"]}),
    chain(
        "TRUE -> START a, b; a SUCCEEDED AND b SUCCEEDED -> START c; c SUCCEEDED -> END; "
        "a FAILED OR b FAILED OR c FAILED -> END 1",
        a={},
        b={},
        c={},
    ),
]


@pytest.mark.parametrize("join", JOINS, ids=["after", "rules"])
def test_a_start_that_would_leave_a_join_waiting_is_refused_and_the_advice_works(join):
    with pytest.raises(InvalidInput, match=" b, which would not run; add --start b or --mark b=succeeded"):
        start(join, "a")
    assert not start(join, "a", "b").is_partial
    assert start(join, "a", b=0).is_partial
    assert start(join, "c").passes_over == ["a", "b"]


@pytest.mark.parametrize("name", ["backup.toml", "backup_with_rules.toml"])
def test_a_clean_up_cannot_be_marked_while_its_step_would_run(name):
    with pytest.raises(InvalidInput, match="startup cleans up after shutdown, which would run"):
        start(example(name), startup=0)
    assert start(example(name), "startup", copyfiles=0).passes_over == ["shutdown"]


def test_nor_can_it_be_started_ahead_of_a_step_that_the_rules_would_still_start():
    flow = "TRUE -> START a; a NOT FAILED AND undo COMPLETED -> START b; b COMPLETED -> END 1"
    with pytest.raises(InvalidInput, match="undo cleans up after b, which would run"):
        start(chain(flow, a={}, b={}, undo={"cleans_up": "b"}), "undo")
