"""Chains ordered by rules, and a chain's own limits, in the rig."""

import json

import pytest

from tests.support.chain_driver import line, rules, states
from tests.support.harness import ROOT
from tsbridge import InvalidInput
from tsbridge.runner import tickets

CASES = json.loads((ROOT / "tests/support/cases/chains.json").read_text())
BACKUP = {
    "steps": {"stop": {}, "copy": {}, "start": {}},
    "rules": rules(
        "TRUE -> START stop",
        "stop SUCCEEDED -> START copy",
        "copy COMPLETED -> START start",
        "copy SUCCEEDED AND start SUCCEEDED -> END 0",
        "stop FAILED OR start FAILED OR (copy FAILED AND start COMPLETED) -> END 1",
    ),
}


def test_every_case(driver):
    for case in CASES:
        driver.define({name: {} for name in case["steps"]}, rules=case["rules"], allow_stall=True, slots=3)
        for expected in case["runs"]:
            number = driver.api.run("chain")
            while running := driver.running():
                driver.finish(running[0], code=expected["exit"].get(running[0], 0))
            run = driver.get(number)
            launched = sorted(step.name for step in run.steps if step.run)
            result = "STALLED" if run.state == "stalled" else f"END {run.exit_code}"
            assert (case["name"], launched, result) == (case["name"], expected["started"], expected["result"])


def test_after_stop_skip_and_end(driver):
    flow = rules(
        "TRUE -> START watch, off",
        "TRUE -> AFTER 01:00:00 START never",
        "off SUCCEEDED -> AFTER 00:00:10 START work",
        "work COMPLETED -> STOP watch",
        "watch COMPLETED -> END watch.ERROR_CODE",
    )
    number = driver.run({"watch": {}, "off": {"skip": True}, "work": {}, "never": {}}, rules=flow)
    for seconds in (0, 9):
        driver.rig.advance(seconds)
        assert driver.running() == ["watch"]
    driver.rig.advance(1)
    driver.finish("work")
    run = driver.get(number)
    assert run.exit_code == 143
    assert states(run) == {"watch": "cancelled", "off": "skipped", "work": "succeeded", "never": "cancelled"}


def test_no_other_end_is_taken_in_until_a_stopped_step_has_gone_and_it_is_stopped_whatever_its_code(driver):
    flow = rules("TRUE -> START a, b, c", "a COMPLETED -> STOP b", "b STOPPED -> END 5", "c COMPLETED -> END 6")
    run = driver.run({name: {} for name in "abc"}, rules=flow)
    driver.rig.obeys_stops = False
    driver.finish("a", "c")
    assert driver.get(run).state == "running"
    driver.finish("b")
    assert driver.get(run).exit_code == 5


def test_a_step_that_is_a_job_does_not_overlap_that_job(driver):
    driver.api.define("leaf", "true")
    leaf = driver.api.run("leaf")
    run = driver.run({"a": {"job": "leaf"}}, rules=line("a"))
    assert driver.rig.running() == [leaf]
    (waiting,) = driver.api.status().waiting
    assert f"run {leaf}" in waiting.why
    driver.rig.finish(leaf)
    assert (driver.drain(), driver.get(run).state) == (["a"], "succeeded")


def test_a_stall_alerts_with_each_steps_state_and_blocks_nothing(driver):
    driver.define({"a": {}, "b": {}}, rules=line("a", "b")[:-1], allow_stall=True)
    runs = [driver.api.run("chain") for _ in range(2)]
    driver.finish("a", "a", code=1)
    assert [driver.get(run).state for run in runs] == ["stalled"] * 2
    assert driver.rig.alerts()[0]["steps"] == {"a": "failed", "b": "not_started"}


def test_a_step_fails_only_after_its_retries_and_a_timeout_is_124(driver):
    step = {"timeout": "1s", "retries": 1, "retry_delay": "0s"}
    run = driver.run({"a": step}, rules=rules("TRUE -> START a", "a COMPLETED -> END a.ERROR_CODE"))
    driver.finish("a", "a", code=-15, cause=tickets.TIMED_OUT)
    assert driver.get(run).exit_code == 124


def test_a_chains_timeout_is_retried_afresh(driver):
    run = driver.run({"a": {}}, rules=line("a"), timeout="3s", retries=1, retry_delay="0s")
    scratches = set()
    for _ in range(2):
        scratches.add(driver.variables("a")["TSBRIDGE_SCRATCH"])
        driver.rig.advance(3)
        driver.rig.cycle()
    assert (driver.result(run), len(scratches)) == (("timeout", 124, "stopped: a"), 2)
    assert driver.api.output(run) == b"==> a <==\n"


def test_a_chains_deadline_is_met_once_a_step_has_started(driver):
    driver.define({"a": {}, "b": {}}, rules=line("a", "b"), deadline="3s")
    begun = driver.api.run("chain")
    assert driver.running() == ["a"]
    driver.rig.advance(4)
    assert (driver.drain(), driver.get(begun).state) == (["a", "b"], "succeeded")
    driver.rig.frozen = True
    late = driver.api.run("chain")
    assert driver.get(late).state == "running"
    driver.rig.advance(4)
    assert driver.result(late) == ("missed", None, "it had not started by its deadline")


def test_a_step_that_waits_for_a_paused_job_goes_on_when_that_is_removed(driver):
    driver.api.define("leaf", "true")
    driver.api.pause("leaf")
    run = driver.run({"a": {"job": "leaf"}}, rules=line("a"))
    assert driver.running() == []
    driver.api.apply_text('[jobs.other]\ncommand = "true"', prune=True)
    assert (driver.drain(), driver.get(run).state) == (["a"], "succeeded")


def test_overlapping_chains_do_not_all_begin_at_once(rig, monkeypatch):
    rig.api.define("chain", steps={"a": "true"}, rules=line("a"), overlap="allow")
    monkeypatch.setattr("tsbridge.sizes.CHAINS_OF_A_JOB", 10)
    for _ in range(20):
        rig.api.run("chain")
    rig.cycle()
    assert [run.state for run in rig.runs()].count("pending") == 9
    rig.drain()
    assert {run.state for run in rig.runs()} == {"succeeded"}


def test_without_cleans_up_no_form_of_resume_copies_live_files_either(driver):
    first = driver.run(**BACKUP)
    driver.finish("stop")
    driver.finish("copy", code=1)
    driver.finish("start")
    for start in ([], ["start"]):
        with pytest.raises(InvalidInput, match="start has already run because copy did not succeed"):
            driver.api.resume(first, start=start)
    driver.api.resume(first, start=["stop"])
    assert driver.drain() == ["stop", "copy", "start"]

    cancelled = driver.api.run("chain")
    driver.finish("stop")
    driver.api.cancel(cancelled)
    later = driver.api.run("chain")
    assert driver.drain() == ["stop", "copy", "start"]
    assert (driver.api.resume(cancelled), driver.drain()) == (later, [])
