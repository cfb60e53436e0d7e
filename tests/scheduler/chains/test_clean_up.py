"""Once a step has started, its clean-up runs, however the chain ends. These run in the rig."""

import pytest

from tests.support.chain_driver import line, rules, states
from tsbridge import InvalidInput
from tsbridge.runner import tickets

BY_AFTER = {
    "steps": {
        "stop": {},
        "copy": {"after": "stop"},
        "start": {"after": "copy", "cleans_up": "stop"},
        "upload": {"after": "copy"},
    }
}
BY_RULES = {
    "steps": {"stop": {}, "copy": {}, "start": {"cleans_up": "stop"}, "upload": {}},
    "rules": [*line("stop", "copy", "upload"), *rules("copy COMPLETED -> START start")],
}
either_kind = pytest.mark.parametrize("backup", [BY_AFTER, BY_RULES], ids=["after", "rules"])


def cancel(driver, run, step):
    driver.api.cancel(run)


def time_out(driver, run, step):
    driver.rig.advance(3601)


def fail(driver, run, step):
    driver.finish(step, code=1)


def kill(driver, run, step):
    driver.rig.kill(driver.id_of(step))


@either_kind
@pytest.mark.parametrize("step", ["stop", "copy"])
@pytest.mark.parametrize(
    ("fault", "state"), [(cancel, "cancelled"), (time_out, "timeout"), (fail, "failed"), (kill, "failed")]
)
def test_it_runs_once_and_the_chain_waits_for_it(driver, backup, step, fault, state):
    run = driver.run(**backup, timeout="1h")
    if step == "copy":
        driver.finish("stop")
    assert driver.running() == [step]
    fault(driver, run, step)
    assert (driver.running(), driver.get(run).state) == (["start"], "running")
    assert (driver.drain(), driver.get(run).state) == (["start"], state)


@either_kind
def test_a_cut_off_chain_says_what_was_stopped_and_what_never_ran(driver, backup):
    run = driver.run(**backup)
    driver.finish("stop")
    driver.rig.obeys_stops = False
    driver.api.cancel(run)
    assert driver.running() == ["copy"]
    driver.finish("copy", code=-15, cause=tickets.SIGNALLED, output=b"half way")
    driver.finish("start")
    reason = "stopped: copy; never ran: upload; cleaned up: start"
    assert driver.result(run) == ("cancelled", None, reason)
    (alert,) = driver.rig.alerts()
    assert reason in alert["body"]
    assert "half way" in alert["body"]


@either_kind
def test_it_does_not_run_if_its_step_was_cancelled_before_it_began(driver, backup):
    driver.rig.frozen = True
    run = driver.run(**backup)
    assert states(driver.get(run))["stop"] == "queued"
    driver.api.cancel(run)
    assert driver.result(run) == ("cancelled", None, "never ran: stop, copy, start, upload")


@either_kind
def test_nor_if_its_step_was_skipped(driver, backup):
    run = driver.run(**backup)
    driver.finish("stop", code=1, cause=tickets.NOT_WANTED)
    assert (driver.drain(), driver.get(run).state) == (["copy", "upload"], "succeeded")
    assert driver.get(run).steps[2].reason == "stop never started, so there is nothing to clean up"


@either_kind
@pytest.mark.parametrize("fault", [cancel, time_out])
def test_a_cut_off_does_not_stop_it_and_its_own_retries_apply(driver, backup, fault):
    steps = backup["steps"] | {"start": backup["steps"]["start"] | {"retries": 1, "retry_delay": "0s"}}
    run = driver.run(**backup | {"steps": steps}, timeout="1h")
    driver.finish("stop", "copy")
    assert sorted(driver.running()) == ["start", "upload"]
    fault(driver, run, None)
    assert driver.running() == ["start"]
    driver.finish("start", code=1)
    assert (driver.drain(), driver.get(run).reason) == (["start"], "stopped: upload; cleaned up: start")


@either_kind
@pytest.mark.parametrize("is_running", [False, True])
def test_no_cleanup_is_the_way_out_also_from_a_nested_chain(driver, backup, is_running):
    driver.define(**backup, name="inner")
    run = driver.run({"a": {"job": "inner"}})
    driver.finish("stop")
    if is_running:
        driver.api.cancel(run)
        assert driver.running() == ["start"]
    driver.api.cancel(run, cleanup=False)
    assert (driver.running(), driver.get(run).state) == ([], "cancelled")
    assert driver.get(run).steps[0].reason.endswith("clean-up left out: start")


@either_kind
def test_its_failure_fails_the_chain_without_a_retry_and_alerts_every_time(driver, backup):
    driver.define(**backup, retries=2, alert_after=5)
    for count in (1, 2):
        run = driver.api.run("chain")
        driver.finish("stop", "copy", "upload")
        driver.finish("start", code=9)
        assert driver.result(run) == ("failed", 9, "clean-up failed: start (9)")
        assert len(driver.rig.alerts()) == count


def test_a_failure_in_a_nested_chain_is_not_hidden_by_a_cancel_or_an_end(driver):
    driver.define(**BY_AFTER, name="inner")
    driver.define({"a": {"job": "inner"}}, rules=rules("TRUE -> START a", "a COMPLETED -> END 0"))
    for is_cancelled in (False, True):
        run = driver.api.run("chain")
        driver.finish("stop", code=1)
        if is_cancelled:
            driver.api.cancel(run)
        driver.finish("start", code=9)
        assert driver.get(run).state == "failed"
        assert driver.get(run).reason.startswith("clean-up failed: a (")
    assert len(driver.rig.alerts()) == 2


def test_a_chain_is_retried_only_after_its_clean_up(driver):
    run = driver.run(**BY_AFTER, timeout="1h", retries=1, retry_delay="0s")
    driver.finish("stop")
    driver.rig.advance(3601)
    assert (driver.drain(), driver.get(run).state) == (["start", "stop", "copy", "start", "upload"], "succeeded")


@pytest.mark.parametrize(("ending", "state"), [(["b COMPLETED -> END 0"], "succeeded"), ([], "stalled")])
def test_at_an_end_or_a_stall_several_run_in_reverse_order(driver, ending, state):
    steps = {"a": {}, "b": {}, "undo_a": {"cleans_up": "a"}, "undo_b": {"cleans_up": "b"}}
    run = driver.run(steps, rules=rules("TRUE -> START a", "a COMPLETED -> START b", *ending), allow_stall=True)
    driver.finish("a", "b")
    for name in ("undo_b", "undo_a"):
        assert driver.running() == [name]
        driver.finish(name)
    assert driver.get(run).state == state


@pytest.mark.parametrize("starts", [["START undo_a, undo_c, undo_b"], ["START undo_b", "START undo_c, undo_a"]])
@pytest.mark.parametrize("delay", ["", "AFTER 00:01:00 "])
def test_so_do_those_that_rules_start_together(driver, starts, delay):
    steps = {name: {} for name in "abc"} | {f"undo_{name}": {"cleans_up": name} for name in "abc"}
    flow = ["TRUE -> START a", "a COMPLETED -> START b", "b COMPLETED -> START c"]
    flow += [f"c COMPLETED -> {delay}{start}" for start in starts]
    flow += ["undo_a COMPLETED AND undo_b COMPLETED AND undo_c COMPLETED -> END 0"]
    run = driver.run(steps, rules=rules(*flow))
    driver.finish("a", "b", "c")
    driver.rig.advance(60)
    for name in ("undo_c", "undo_b", "undo_a"):
        assert driver.running() == [name]
        driver.finish(name)
    assert driver.get(run).state == "succeeded"
    assert driver.get(run).steps[3].started_by.endswith(": c COMPLETED")


@pytest.mark.parametrize("fault", [cancel, time_out])
@pytest.mark.parametrize("is_queued", [False, True])
def test_one_that_was_due_already_waits_for_the_steps_that_are_being_stopped(driver, fault, is_queued):
    driver.api.set_slots("other", 1)
    start = {"after": "copy", "cleans_up": "stop", "queue": "other", "retries": 1, "retry_delay": "1h"}
    run = driver.run(BY_AFTER["steps"] | {"start": start}, timeout="1h")
    if is_queued:
        driver.define({"p": {}, "q": {"cleans_up": "p", "queue": "other"}}, name="under-way")
        driver.api.run("under-way")
        driver.finish("p")
        blocker = driver.id_of("q")
    driver.finish("stop", "copy")
    if not is_queued:
        driver.finish("start", code=1)
    driver.rig.obeys_stops = False
    fault(driver, run, None)
    driver.rig.cycle()
    if is_queued:
        driver.rig.finish(blocker)
    driver.rig.advance(3600)
    assert driver.running() == ["upload"]
    driver.finish("upload", code=-15, cause=tickets.SIGNALLED)
    assert (driver.drain(), driver.get(run).reason) == (["start"], "stopped: upload; cleaned up: start")


@pytest.mark.parametrize("fault", [cancel, time_out])
@pytest.mark.parametrize("beside", [{}, {"job": "other"}], ids=["command", "chain"])
def test_that_of_a_nested_chain_waits_for_the_steps_that_are_being_stopped_around_it(driver, fault, beside):
    driver.define(**BY_AFTER, name="inner")
    driver.define({"beside": {}}, name="other")
    run = driver.run({"backup": {"job": "inner"}, "beside": beside}, timeout="1h")
    driver.finish("stop")
    driver.rig.obeys_stops = False
    fault(driver, run, None)
    driver.finish("copy", code=-15, cause=tickets.SIGNALLED)
    assert driver.running() == ["beside"]
    driver.finish("beside", code=-15, cause=tickets.SIGNALLED)
    assert driver.drain() == ["start"]
    assert driver.get(run).ended_at


def test_those_of_two_nested_chains_do_not_wait_for_each_other(driver):
    for name in "ab":
        driver.define({name: {}, f"undo_{name}": {"cleans_up": name}}, name=name)
    run = driver.run({"first": {"job": "a"}, "second": {"job": "b"}})
    assert sorted(driver.running()) == ["a", "b"]
    driver.api.cancel(run)
    assert (sorted(driver.drain()), driver.get(run).state) == (["undo_a", "undo_b"], "cancelled")


@pytest.mark.parametrize("after", [{}, {"after": "work"}])
def test_under_after_too(driver, after):
    steps = {"a": {}, "b": {"after": "a"}, "work": {"after": "b"}}
    driver.run(steps | {"undo_a": {"cleans_up": "a", **after}, "undo_b": {"cleans_up": "b", **after}})
    for name in ("a", "b", "work", "undo_b", "undo_a"):
        assert driver.running() == [name]
        driver.finish(name)


def test_it_waits_for_the_work_in_front_of_a_step_that_will_be_skipped(driver):
    copies = {"one": {"after": "stop"}, "two": {"after": "stop"}, "sum": {"after": ["one", "two"]}}
    driver.run({"stop": {}, **copies, "start": {"after": "sum", "cleans_up": "stop"}})
    driver.finish("stop")
    driver.finish("one", code=1)
    assert (driver.running(), driver.drain()) == (["two"], ["two", "start"])


def test_an_end_cuts_its_delay_short_instead_of_cancelling_it(driver):
    flow = rules("TRUE -> START a, b", "a COMPLETED -> AFTER 01:00:00 START undo", "b COMPLETED -> END 1")
    driver.run({"a": {}, "b": {}, "undo": {"cleans_up": "a"}}, rules=flow)
    driver.finish("a")
    assert (driver.running(), driver.drain()) == (["b"], ["b", "undo"])


@either_kind
def test_with_one_slot_it_goes_before_the_steps_that_are_due_with_it(driver, backup):
    driver.run(**backup, slots=1)
    assert driver.drain() == ["stop", "copy", "start", "upload"]


def test_a_paused_queue_lets_a_chain_under_way_finish(driver):
    steps = {"stop": {}, "other": {}, "start": {"after": ["stop", "other"], "cleans_up": "stop"}}
    run = driver.run(steps, slots=1)
    assert driver.running() == ["stop"]
    driver.api.pause(queue="default")
    later = driver.api.run("chain")
    assert driver.drain() == ["stop", "other", "start"]
    assert (driver.get(run).state, driver.get(later).state) == ("succeeded", "pending")


@either_kind
@pytest.mark.parametrize("options", [{}, {"start": ["copy"]}, {"start": ["start"]}, {"mark": {"start": 0}}], ids=str)
@pytest.mark.parametrize("fault", [cancel, fail])
def test_resume_runs_the_undone_step_again_first(driver, backup, fault, options):
    run = driver.run(**backup)
    driver.finish("stop")
    fault(driver, run, "copy")
    driver.drain()
    driver.api.resume(run, **options)
    for name in ("stop", "copy"):
        assert driver.running() == [name]
        driver.finish(name)
    assert sorted(driver.drain()) == ["start", "upload"]


@either_kind
@pytest.mark.parametrize("failed", ["upload", "start"])
def test_resume_repeats_no_more_than_the_failed_step_needs(driver, backup, failed):
    run = driver.run(**backup)
    driver.finish("stop")
    driver.finish("copy", outputs={"ARCHIVE": "a.tar"})
    driver.finish(failed, code=1)
    driver.drain()
    resumed = driver.api.resume(run)
    assert driver.variables(failed)["ARCHIVE"] == "a.tar"
    assert (driver.drain(), driver.get(resumed).state) == ([failed], "succeeded")


@either_kind
@pytest.mark.parametrize(
    ("options", "first"),
    [({}, ["stop"]), ({"start": ["copy"]}, ["stop"]), ({"mark": {"start": 0}}, ["stop"]), ({"mark": {"stop": 0}}, [])],
    ids=str,
)
def test_after_no_cleanup_too_unless_the_operator_says_that_it_still_holds(driver, backup, options, first):
    run = driver.run(**backup)
    driver.finish("stop", outputs={"WAS": "up"})
    driver.api.cancel(run, cleanup=False)
    assert driver.running() == []
    driver.api.resume(run, **options)
    assert driver.running() == (first or ["copy"])
    driver.finish(*first, outputs={"WAS": "up"})
    assert driver.variables("copy")["WAS"] == "up"
    assert sorted(driver.drain()) == ["copy", "start", "upload"]


@either_kind
def test_a_start_behind_the_step_that_is_cleaned_up_after_is_refused(driver, backup):
    driver.define(**backup)
    with pytest.raises(InvalidInput, match="copy needs stop, which would not run; begin with --start stop, or add"):
        driver.api.run("chain", start=["copy"])
    driver.api.run("chain", start=["copy"], mark={"stop": 0})
    assert sorted(driver.drain()) == ["copy", "start", "upload"]


@either_kind
def test_nor_does_the_resume_of_a_later_start_get_round_it(driver, backup):
    driver.define(**backup)
    run = driver.api.run("chain", start=["upload"])
    assert driver.drain() == ["upload"]
    driver.api.resume(run, start=["copy"])
    assert (driver.running(), driver.drain()[:2]) == (["stop"], ["stop", "copy"])


@either_kind
def test_resume_asks_again_whether_the_step_is_wanted(driver, backup):
    run = driver.run(**backup)
    driver.finish("stop", code=1, cause=tickets.NOT_WANTED)
    driver.finish("copy", code=1)
    driver.api.resume(run)
    assert driver.running() == ["stop"]


def test_a_step_that_the_rules_went_round_is_not_forced_on_a_resume(driver):
    flow = rules(
        "TRUE -> START look",
        "look FAILED -> START mount",
        "look SUCCEEDED OR mount COMPLETED -> START work",
        "work COMPLETED -> END work.ERROR_CODE",
    )
    run = driver.run({"look": {}, "mount": {}, "work": {}, "unmount": {"cleans_up": "mount"}}, rules=flow)
    driver.finish("look")
    driver.finish("work", code=1)
    driver.api.resume(run)
    assert driver.drain() == ["work"]


@either_kind
def test_a_marked_step_is_cleaned_up_after(driver, backup):
    run = driver.run(**backup)
    driver.finish("stop")
    driver.finish("copy", code=1)
    driver.drain()
    driver.api.resume(run, mark={"stop": 0})
    assert sorted(driver.drain()) == ["copy", "start", "upload"]


TWO_COPIES = {"stop": {}, "one": {}, "two": {}, "start": {"cleans_up": "stop"}}


def fail_the_second_copy(driver, **chain):
    run = driver.run(**chain)
    driver.finish("stop", "one")
    driver.finish("two", code=1)
    assert driver.drain() == ["start"]
    return run


def test_resume_makes_all_copies_in_one_stop_and_under_rules_no_mark_lets_one_get_ahead(driver):
    run = fail_the_second_copy(driver, steps=TWO_COPIES, rules=line("stop", "one", "two"))
    with pytest.raises(InvalidInput, match="stop must run before two"):
        driver.api.resume(run, mark={"one": 0})
    driver.api.resume(run)
    assert driver.drain() == ["stop", "one", "two", "start"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mark": {"one": 0}}, "stop must run before two"), ({"start": ["stop", "one"]}, "leave out --start one")],
)
def test_nor_does_a_new_run(driver, options, message):
    driver.define(TWO_COPIES, rules=line("stop", "one", "two"))
    with pytest.raises(InvalidInput, match=message):
        driver.api.run("chain", **options)


def test_under_after_a_mark_keeps_the_order(driver):
    run = fail_the_second_copy(driver, steps=TWO_COPIES | {"one": {"after": "stop"}, "two": {"after": "one"}})
    driver.api.resume(run, mark={"one": 0})
    assert (driver.running(), driver.drain()) == (["stop"], ["stop", "two", "start"])
