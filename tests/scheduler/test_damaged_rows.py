"""A value that is damaged in the database fails its own run or job, and nothing else."""

import pytest

import tsbridge
from tests.support.scheduling import HOUR, define, tick_at
from tsbridge.db.fields import db
from tsbridge.scheduler.chains import driver


def damage(rig, table, column, value, where):
    with rig.session():
        assert db.execute_sql(f"UPDATE tsbridge_{table} SET {column} = ? WHERE {where}", [value]).rowcount


@pytest.mark.parametrize("column", ["origin", "spec", "state", "variables", "plan", "skipped_by"])
@pytest.mark.parametrize("place", ["first in line", "behind its job"])
def test_a_damaged_run(rig, column, place):
    first = define(rig)
    define(rig, "other")
    if place == "behind its job":
        rig.api.run("job")
    run = rig.api.run("job")
    if place == "behind its job":
        rig.cycle()
    damage(rig, "run", column, "{rubbish", f"id = {run}")
    tick_at(rig, first)
    rig.drain()
    assert rig.state(run) == "failed"
    assert {each.state for each in rig.runs() if each.id != run} == {"succeeded"}
    assert [each.job for each in rig.runs()[-2:]] == ["job", "other"]
    assert [alert["title"].partition(": ")[2] for alert in rig.alerts()] == [f"run {run} failed"]


@pytest.mark.parametrize("value", ["{rubbish", "[]", '{"overlap": "maybe"}'])
def test_a_damaged_job(rig, value):
    first = define(rig)
    define(rig, "other")
    damage(rig, "job", "spec", value, "name = 'job'")
    tick_at(rig, first)
    (run,) = rig.running()
    assert "was damaged" in rig.command(run).argv[-1]
    rig.finish(run, code=1)
    rig.drain()
    assert "the job job was damaged in the database" in rig.alerts()[0]["title"]
    assert (rig.runs("other")[0].state, rig.api.status().ok) == ("succeeded", False)
    define(rig)
    tick_at(rig, first + HOUR)
    rig.drain()
    assert rig.api.status().ok


def test_a_command_that_meets_damage_sets_it_aside(rig):
    run = rig.api.submit("true")
    rig.drain()
    damage(rig, "run", "origin", "rubbish", f"id = {run}")
    with pytest.raises(tsbridge.Unavailable, match=r"damaged origin.*try again"):
        rig.api.get(run)
    assert [each.state for each in rig.runs()] == ["succeeded"]


def test_a_later_page_of_the_history_sets_damage_aside(rig):
    ids = rig.api.submit_many(["true"] * 30, at="+1h")
    damage(rig, "run", "origin", "rubbish", f"id = {ids[0]}")
    with pytest.raises(tsbridge.Unavailable, match=r"damaged origin.*try again"):
        list(rig.api.history(limit=0))
    assert [run.id for run in rig.api.history(limit=0)] == ids[::-1]


def test_a_wait_sets_damage_aside_and_goes_on(rig):
    run = rig.api.submit("true")
    rig.drain()
    damage(rig, "run", "origin", "rubbish", f"id = {run}")
    assert rig.api.wait(run, timeout=30).state == "succeeded"


def test_a_fault_in_a_step_that_was_never_stored_fails_its_chain(rig, monkeypatch):
    rig.api.define("inner", steps={"work": "true"})
    rig.api.define("outer", steps={"nested": {"job": "inner"}})
    begin = driver.begin
    monkeypatch.setattr(driver, "begin", lambda cycle, run: 1 / 0 if run.parent else begin(cycle, run))
    run = rig.api.run("outer")
    rig.cycle()
    assert (rig.state(run), "ZeroDivisionError" in rig.api.get(run).reason) == ("failed", True)
