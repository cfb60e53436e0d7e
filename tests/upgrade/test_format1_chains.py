"""Each part of format 1's `progress` goes on as rows. The rig makes the runs, which are then stripped to format 1."""

import json

import pytest

from tests.support.chain_driver import Driver, line, rules, states
from tsbridge.db.fields import db
from tsbridge.db.models import Run
from tsbridge.scheduler.chains import driver as chains
from tsbridge.upgrade import format1_chains
from tsbridge.upgrade.tables import RUN

MARKED = {"state": "SUCCEEDED", "code": 0, "rule": "the operator"}
BEGUN = {"inbox": [], "stopping": [], "held": [], "end": None, "scratch": "/nowhere"}


@pytest.fixture
def driver(rig):
    return Driver(rig, forgets=False)


def entry(run, state, code=None):
    return {"state": state, "code": code, "run": run, "rule": "rule 1: TRUE", "open": code is None, "at": 0}


def upgrade(driver, run, progress, without=()):
    with driver.rig.session():
        Run.delete().where(Run.parent == run, Run.step << without).execute()
        Run.update(parent_attempt=None, cause=None, seen_as=None).where(Run.parent == run).execute()
        Run.update(plan=None, end_code=None).where(Run.id == run).execute()
        (row,) = RUN.select(RUN.__star__).where(RUN.c.id == run).execute(db.obj)
        format1_chains.convert(db.obj, row | {"progress": json.dumps(progress)})
    chains.forget_cache()


def failed_at_b(driver):
    run = driver.run({name: {} for name in "abcd"}, rules=line(*"abcd"))
    kept = entry(driver.id_of("a"), "SUCCEEDED", 0)
    driver.finish("a", output=b"kept\n")
    driver.finish("b", code=1)
    return run, kept


def test_a_running_chain_keeps_its_marked_and_kept_steps(driver):
    first, kept = failed_at_b(driver)
    run = driver.api.resume(first, mark={"b": 0})
    steps = {"a": kept, "b": MARKED, "c": entry(driver.id_of("c"), "RUNNING")}
    upgrade(driver, run, BEGUN | {"steps": steps}, without=["a", "b"])
    assert (driver.drain(), driver.get(run).state) == (["c", "d"], "succeeded")
    assert [step.started_by for step in driver.get(run).steps[:2]] == [f"kept from run {first}", "the operator"]
    assert driver.api.output(run, step="a") == b"kept\n"


def test_a_resume_and_a_start_that_had_not_begun_do_as_they_were_asked(driver):
    first, kept = failed_at_b(driver)
    run = driver.api.resume(first)
    upgrade(driver, run, {"steps": {"a": kept}, "start": [], "resumes": first, "scratch": "/nowhere"})
    assert driver.drain() == ["b", "c", "d"]
    upgrade(driver, driver.api.run("chain"), {"steps": {}, "start": ["c"]})
    assert driver.drain() == ["c", "d"]


def test_a_stop_in_hand_and_an_end_behind_it_are_taken_in_their_order(driver):
    flow = rules("TRUE -> START a, b, c", "a COMPLETED -> STOP b", "b STOPPED -> END 5", "c COMPLETED -> END 6")
    run = driver.run({name: {} for name in "abc"}, rules=flow)
    a, b, c = map(driver.id_of, "abc")
    driver.rig.obeys_stops = False
    driver.finish("a", "c")
    steps = {"a": entry(a, "SUCCEEDED", 0), "b": entry(b, "STOPPED", 143), "c": entry(c, "RUNNING")}
    upgrade(driver, run, BEGUN | {"steps": steps, "stopping": ["b"], "inbox": [["c", "SUCCEEDED", 0]]})
    driver.finish("b")
    assert (driver.get(run).exit_code, states(driver.get(run))["c"]) == (5, "succeeded")
