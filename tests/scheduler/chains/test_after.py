"""Chains ordered by `after`, the values that their steps get, and `only_if`, in the rig."""

import pytest

from tests.support.chain_driver import line, rules, states
from tsbridge import InvalidInput
from tsbridge.db.fields import db
from tsbridge.runner import tickets

DIAMOND = {"a": {}, "b": {"after": "a"}, "c": {"after": "A"}, "d": {"after": ["b", "c"]}}


def test_a_step_starts_when_all_before_it_have_succeeded(driver):
    run = driver.run(DIAMOND)
    for step, then in (("a", ["b", "c"]), ("c", ["b"]), ("b", ["d"]), ("d", [])):
        driver.finish(step)
        assert driver.running() == then
    assert driver.result(run) == ("succeeded", 0, None)
    assert driver.get(run).steps[3].started_by == "after b, c"


def test_a_failure_skips_what_depends_on_it_and_other_branches_finish(driver):
    run = driver.run(DIAMOND | {"e": {"after": "d"}, "f": {"after": "c"}})
    driver.finish("a")
    driver.finish("b", code=7)
    driver.finish("c")
    driver.finish("f", code=3)
    assert driver.result(run) == ("failed", 7, "failed steps: b (7), f (3)")
    assert [(step.state, step.reason) for step in driver.get(run).steps[3:5]] == [
        ("skipped", "it comes after b, which did not succeed"),
        ("skipped", "it comes after d, which did not succeed"),
    ]
    assert len(driver.rig.alerts()) == 1


def test_a_step_that_is_cancelled_alone_fails_the_chain(driver):
    run = driver.run(DIAMOND)
    driver.api.cancel(driver.id_of("a"))
    assert driver.result(run) == ("failed", 143, "stopped: a")


def test_skip_only_if_and_ok_codes_count_as_success(driver):
    steps = {"a": {"skip": True}, "b": {"after": "a", "only_if": "false"}, "c": {"after": "b", "ok_codes": [0, 24]}}
    run = driver.run(steps | {"d": {"after": "c"}})
    driver.finish("b", code=1, cause=tickets.NOT_WANTED)
    driver.finish("c", code=24)
    assert (driver.drain(), driver.result(run)) == (["d"], ("succeeded", 0, None))


@pytest.mark.parametrize(
    ("result", "state", "steps", "alerts"),
    [
        ({}, "succeeded", ["a"], 0),
        ({"code": 1, "cause": tickets.NOT_WANTED}, "skipped", [], 0),
        ({"code": 2, "cause": tickets.NOT_WANTED}, "failed", [], 1),
    ],
)
def test_a_chains_only_if_runs_before_any_step(driver, result, state, steps, alerts):
    run = driver.run({"a": {}}, only_if="test -e x", env={"V": "v"})
    assert (driver.running(), driver.variables("(only_if)")["V"]) == (["(only_if)"], "v")
    assert driver.rig.command(driver.id_of("(only_if)")).only_if[-1] == "test -e x"
    driver.finish("(only_if)", **result)
    assert (driver.drain(), driver.get(run).state, len(driver.rig.alerts())) == (steps, state, alerts)


def test_a_chain_is_cancelled_while_its_only_if_runs(driver):
    run = driver.run({"a": {}}, only_if="sleep 999")
    assert driver.running() == ["(only_if)"]
    driver.api.cancel(run)
    assert driver.result(run) == ("cancelled", None, "never ran: a")


def test_a_nested_chain_that_its_only_if_skips_counts_as_succeeded(driver):
    driver.define({"x": {}}, name="inner")
    run = driver.run({"a": {"job": "inner", "only_if": "false"}, "b": {"after": "a"}})
    driver.finish("(only_if)", code=1, cause=tickets.NOT_WANTED)
    assert (driver.drain(), states(driver.get(run))) == (["b"], {"a": "skipped", "b": "succeeded"})


def test_outputs_reach_only_the_steps_that_come_after(driver):
    run = driver.run(DIAMOND | {"e": {"after": "c"}})
    driver.finish("a", outputs={"A": "a", "LAST": "a"})
    driver.finish("b", outputs={"B": "$(b)", "LAST": "b"})
    driver.finish("c")
    assert [driver.variables("d").get(name) for name in ("A", "B", "LAST")] == ["a", "$(b)", "b"]
    assert [driver.variables("e").get(name) for name in ("A", "B", "LAST")] == ["a", None, "a"]
    assert driver.get(run).steps[1].outputs == {"B": "$(b)", "LAST": "b"}


def test_under_rules_they_reach_the_steps_that_start_later_unless_the_step_failed(driver):
    flow = rules("TRUE -> START a, b, c", "c COMPLETED -> START d", "d COMPLETED -> END 1")
    driver.run({name: {} for name in "abcd"}, rules=flow)
    driver.finish("b", outputs={"V": "b"})
    driver.finish("a", outputs={"V": "a", "A": "a"})
    driver.finish("c", code=1, outputs={"V": "c"})
    assert [driver.variables("d")[name] for name in ("V", "A")] == ["b", "a"]


def test_outputs_and_params_go_into_a_nested_chain_and_outputs_come_out(driver):
    driver.define({"x": {}}, name="inner", params={"TARGET": "inner", "OWN": "own", "SET": "no"})
    steps = {"a": {}, "b": {"job": "inner", "after": "a", "env": {"SET": "yes"}}, "c": {"after": "b"}}
    driver.define(steps, params={"TARGET": "/backup"})
    driver.api.run("chain", params={"TARGET": "/mnt"})
    assert driver.variables("a")["TARGET"] == "/mnt"
    driver.finish("a", outputs={"A": "a"})
    assert [driver.variables("x")[name] for name in ("A", "TARGET", "OWN", "SET")] == ["a", "/mnt", "own", "yes"]
    driver.finish("x", outputs={"X": "x"})
    assert [driver.variables("c").get(name) for name in ("A", "X", "OWN")] == ["a", "x", None]


def test_resume_keeps_steps_with_their_outputs_also_after_success(driver):
    first = driver.run(DIAMOND)
    driver.finish("a", outputs={"A": "a"})
    driver.finish("b")
    driver.finish("c", code=1)
    second = driver.api.resume(first)
    assert (driver.variables("c")["A"], driver.drain()) == ("a", ["c", "d"])
    third = driver.api.resume(second, start=["b"])
    assert (driver.variables("b")["A"], driver.drain()) == ("a", ["b", "d"])
    kept = [f"kept from run {first}", "after a", f"kept from run {second}", "after b, c"]
    assert [step.started_by for step in driver.get(third).steps] == kept


def test_a_back_filled_day_is_resumed_after_later_days_but_not_after_its_own(driver):
    driver.define({"a": {}, "b": {"after": "a"}}, cron="0 4 * * *")
    first, _ = driver.api.backfill("chain", "2026-02-01", "2026-02-02")
    driver.finish("a")
    driver.finish("b", code=1)
    assert driver.drain() == ["a", "b"]
    resumed = driver.api.resume(first.run)
    assert (driver.drain(), driver.get(resumed).due_at) == (["b"], first.due_at)
    assert (driver.api.resume(first.run), driver.drain()) == (resumed, [])


def test_start_runs_a_step_and_its_followers_and_resume_stays_with_those(driver):
    driver.define(DIAMOND | {"other": {}})
    with pytest.raises(InvalidInput, match="d also comes after c, which would not run"):
        driver.api.run("chain", start=["b"])
    assert driver.rig.runs() == []
    run = driver.api.run("chain", start=["b"], mark={"c": 0})
    assert driver.running() == ["b"]
    driver.finish("b", code=1)
    assert states(driver.get(run))["a"] == "not_started"
    resumed = driver.api.resume(run)
    assert (driver.drain(), driver.get(resumed).state) == (["b", "d"], "succeeded")
    assert [alert["kind"] for alert in driver.rig.alerts()] == ["failure"]


def test_a_marked_step_keeps_the_order_and_one_marked_failed_skips_its_followers(driver):
    driver.define({"a": {}, "b": {"after": "a"}, "c": {"after": "b"}})
    driver.api.run("chain", mark={"b": 0})
    assert (driver.running(), driver.drain()) == (["a"], ["a", "c"])
    run = driver.api.run("chain", mark={"b": 5})
    assert (driver.drain(), driver.get(run).exit_code) == (["a"], 5)


def test_a_start_under_rules_that_would_stall_is_refused_before_it_starts(driver):
    flow = rules("TRUE -> START a, b", "a COMPLETED AND b COMPLETED -> START c", "c COMPLETED -> END c.ERROR_CODE")
    driver.define({name: {} for name in "abc"}, rules=flow)
    with pytest.raises(InvalidInput, match="it needs b, which would not run"):
        driver.api.run("chain", start=["a"])
    assert driver.rig.runs() == []


def test_a_rules_delay_is_not_the_chains_slowness(driver):
    flow = rules("TRUE -> AFTER 02:00:00 START x, y", "x COMPLETED AND y COMPLETED -> END 1")
    driver.define({"x": {}, "y": {}}, name="inner", rules=flow)
    run = driver.run({"a": {"job": "inner"}})
    assert driver.running() == []
    driver.rig.tick(driver.rig.now + 7200)
    driver.rig.tick(driver.rig.now + 3000)
    assert (driver.api.status().overdue, driver.api.get(run).state) == ([], "running")


@pytest.mark.parametrize("order", ["after", "rules"])
def test_a_step_needs_the_same_queries_in_a_long_chain_as_in_a_short_one(rig, order):
    def rows_read_by_a_step(size):
        names = [f"s{number}" for number in range(size)]
        steps = {name: {"command": "true"} for name in names}
        for earlier, name in zip(names, names[1:] if order == "after" else (), strict=False):
            steps[name]["after"] = earlier
        rig.api.define("chain", steps=steps, rules=line(*names) if order == "rules" else None)
        run = rig.api.run("chain")
        for _ in range(size - 3):
            rig.finish(*rig.running())
        (step,) = rig.running()
        read = []
        with rig.session():
            db.connection().row_factory = lambda cursor, row: read.append(row) or row
            rig.finish(step)
            db.connection().row_factory = None
        rig.drain()
        assert rig.state(run) == "succeeded"
        return len(read)

    assert 0 < rows_read_by_a_step(40) <= rows_read_by_a_step(6)


def test_a_chain_says_that_its_step_waits_for_a_retry(rig):
    rig.api.define("chain", steps={"a": {"command": "false", "retries": 1}})
    chain = rig.api.run("chain")
    rig.finish(rig.running()[0], 1)
    assert rig.api.get(chain).steps[0].reason == "attempt 1 failed, and it will be retried"
