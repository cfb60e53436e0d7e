"""A guard cannot turn a failure into a skip, and a failed step still tells its clean-up what it made."""

import os

import pytest

from tests.support.chain_driver import line, written
from tests.support.harness import until
from tsbridge.db.fields import db
from tsbridge.runner import tickets

NO = {"code": 1, "cause": tickets.NOT_WANTED}
HALF_A_DUMP = {"command": "echo half > dump.sql; exit 3", "only_if": "test ! -e dump.sql"}


def result(run):
    return run.state, run.exit_code


def test_half_a_file_is_not_shipped(site):
    site.listen()
    dump = HALF_A_DUMP | {"retries": 1, "retry_delay": "0s"}
    site.define("nightly", steps={"dump": dump, "ship": {"command": "touch shipped", "after": "dump"}})
    first = site.wait(site.api.run("nightly"))
    resumed = site.wait(site.api.resume(first.id))
    retried = site.wait(site.api.retry(first.id))
    assert [result(run) for run in (first, resumed, retried)] == [("failed", 3)] * 3
    assert not (site.dir / "shipped").exists()
    assert [alert["kind"] for alert in site.alerts()] == ["failure"]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [({"code": 3}, ("failed", 3)), ({"code": -15, "cause": tickets.TIMED_OUT}, ("timeout", 124))],
)
def test_the_failure_stands_after_a_further_attempt(rig, ending, expected):
    rig.api.define("job", "true", only_if="true", retries=2, retry_delay="0s", timeout="1h")
    run = rig.api.run("job")
    rig.finish(run, **ending)
    rig.finish(run, **NO)
    rig.finish(run, **NO)
    assert result(rig.api.get(run)) == expected
    assert [alert["kind"] for alert in rig.alerts()] == ["failure"]


@pytest.mark.parametrize("is_job", [True, False])
def test_the_failure_stands_through_retries_until_one_succeeds(rig, is_job):
    rig.api.define("job", "true", only_if="true")
    first = rig.api.run("job") if is_job else rig.api.submit("true", only_if="true")
    rig.finish(first, code=3)
    results = []
    for ending in (NO, NO, {}):
        rig.finish(again := rig.api.retry(first), **ending)
        results.append(result(rig.api.get(again)))
    rig.finish(again := rig.api.retry(again), **NO)
    results.append(result(rig.api.get(again)))
    assert results == [("failed", 3), ("failed", 3), ("succeeded", 0), ("skipped", None)]


def test_work_that_was_cut_off_is_not_skipped_but_work_that_never_began_is(rig):
    begun, waiting = rig.api.submit("true", only_if="true"), rig.api.submit("true", only_if="true")
    rig.cycle()
    rig.api.cancel(waiting)
    rig.api.cancel(begun)
    rig.cycle()
    for run, expected in ((begun, ("failed", 143)), (waiting, ("skipped", None))):
        rig.finish(again := rig.api.retry(run), **NO)
        assert result(rig.api.get(again)) == expected


def test_a_steps_failure_stands_across_attempts_of_its_chain_that_did_not_reach_it(driver):
    driver.api.define("inner", steps=written(dump={"only_if": "true"}))
    run = driver.run({"first": {}, "nested": {"job": "inner", "after": "first"}}, retries=2, retry_delay="0s")
    driver.finish("first")
    driver.finish("dump", code=3)
    driver.finish("first", code=1)
    driver.finish("first")
    driver.finish("dump", **NO)
    assert driver.result(run)[:2] == ("failed", 3)


def test_a_chains_own_guard_does_not_skip_its_resume(driver):
    run = driver.run({"dump": {}}, only_if="true")
    driver.finish("(only_if)")
    driver.finish("dump", code=3)
    driver.rig.cycle()
    resumed = driver.api.resume(run)
    driver.finish("(only_if)", **NO)
    assert driver.result(resumed)[:2] == ("failed", 3)
    assert {alert["kind"] for alert in driver.rig.alerts()} == {"failure"}


@pytest.mark.parametrize(
    "ending", ["exit 1", "kill -9 $$", "printf 'DIR=tm' >> $TSBRIDGE_OUTPUT; exit 1", "kill -9 $PPID"]
)
def test_a_clean_up_removes_only_what_its_failed_step_made(site, ending):
    for name in ("tmp1", "precious"):
        (site.dir / "data" / name).mkdir(parents=True)
    work = f"echo DIR=tmp1 >> $TSBRIDGE_OUTPUT; {ending}"
    site.define("chain", steps={"work": work, "tidy": {"command": 'rm -rf "./data/$DIR"', "cleans_up": "work"}})
    run = site.api.run("chain")
    until(lambda: site.tick() and site.api.get(run).ended_at)
    assert os.listdir(site.dir / "data") == ["precious"]


def test_a_clean_up_gets_what_an_earlier_attempt_wrote_and_other_steps_do_not(driver):
    steps = {"work": {"retries": 1, "retry_delay": "0s"}, "tell": {}, "tidy": {"cleans_up": "work"}}
    rules = [*line("work")[:1], {"when": "work FAILED", "do": "START tell"}, {"when": "tell COMPLETED", "do": "END 1"}]
    driver.run(steps, rules=rules, allow_stall=True)
    driver.finish("work", code=1, outputs={"DIR": "tmp1"})
    driver.finish("work", code=1)
    assert "DIR" not in driver.variables("tell")
    driver.finish("tell")
    assert driver.variables("tidy")["DIR"] == "tmp1"


def test_each_clean_up_gets_its_own_steps_value_also_from_a_nested_chain(driver):
    driver.api.define("inner", steps=written(x={}))
    steps = {"a": {}, "b": {"job": "inner", "after": "a"}, "undo_a": {"cleans_up": "a"}, "undo_b": {"cleans_up": "b"}}
    driver.run(steps)
    driver.finish("a", outputs={"DIR": "a"})
    driver.finish("x", code=1, outputs={"DIR": "b"})
    assert driver.variables("undo_b")["DIR"] == "b"
    driver.finish("undo_b")
    assert driver.variables("undo_a")["DIR"] == "a"


def test_a_secret_that_is_passed_on_is_masked_in_all_that_follows(site):
    site.listen()
    secrets = site.dir / "secrets.env"
    secrets.write_text("TOKEN=hunter2hunter2\n")
    site.define("inner", steps={"use": 'echo "got $URL"; echo "COPY=$URL" >> $TSBRIDGE_OUTPUT'})
    steps = {
        "log_in": {"command": 'echo "URL=https://$TOKEN@host" >> $TSBRIDGE_OUTPUT', "env_file": str(secrets)},
        "nested": {"job": "inner", "after": "log_in"},
        "last": {"command": 'echo "got $COPY"; exit 1', "after": "nested"},
    }
    site.define("chain", steps=steps)
    first = site.wait(site.api.run("chain")).id
    resumed = site.wait(site.api.resume(first)).id
    site.cli("report", "-o", "page.html")
    shown = [site.cli(command, run).stdout for command in ("log", "show") for run in (first, resumed)]
    shown += [str(site.alerts()), (site.dir / "page.html").read_text()]
    for text in shown:
        assert "https://**************@host" in text
        assert "hunter2" not in text


def test_what_a_chain_stores_grows_with_its_steps(rig):
    count, size = 80, 2000
    names = [f"s{number}" for number in range(count)]
    steps = {name: {"after": names[place - 1 : place]} for place, name in enumerate(names)}
    rig.api.define("chain", steps=written(**steps))
    rig.api.run("chain")
    for number in range(count):
        (step,) = rig.running()
        assert sum(name.startswith("V") for name in rig.command(step).variables) == number
        rig.finish(step, outputs={f"V{number}": "x" * size})
    with rig.session():
        assert db.page_size * db.pragma("page_count") < 10 * count * size
