"""A run for each item of a list."""

import os

import pytest

import tsbridge
from tests.support.chain_driver import written
from tests.support.harness import until
from tsbridge.db.models import Run
from tsbridge.runner import tickets

EACH = {"for_each": "list"}


def items(rig):
    """Those that are running, by their text."""
    return {rig.command(run).variables.get("TSBRIDGE_ITEM"): run for run in rig.running()}


def give_list(rig, *names):
    (run,) = [run for run in rig.running() if rig.command(run).list_file]
    rig.list_items(run, *names)


def test_items_stay_text_and_hand_files_on(any_site):
    site = any_site
    lister = r"""echo noise >&2; printf '\357\273\277a b\r\n\n  \n$(touch ran)\n\377 \n%s' "$DAY" """
    render = 'printf "%s|" "$TSBRIDGE_ITEM" > "$TSBRIDGE_SCRATCH/$TSBRIDGE_POSITION"'
    steps = {
        "day": "echo DAY=monday >> $TSBRIDGE_OUTPUT",
        "render": {"for_each": lister, "command": render, "after": "day"},
        "merge": {"command": 'cd "$TSBRIDGE_SCRATCH"; cat $(ls -A) > "$OLDPWD/merged"', "after": "render"},
    }
    site.define("invoices", steps=steps)
    assert site.wait(site.api.run("invoices")).state == "succeeded"
    assert (site.dir / "merged").read_bytes() == b"a b|$(touch ran)|\xff |monday|"
    assert (site.quiet(), os.listdir(site.home / "scratch")) == ([], [])


@pytest.mark.parametrize(
    ("lister", "code", "reason"),
    [
        ("echo a; exit 3", 3, "its for_each command ended as failed"),
        ("yes", 1, "more than 100,000 items"),
        ("yes $(seq -s, 10000)", 1, "larger than 100 MiB"),
        ("yes | tr -d '\\n'", 1, "longer than 100,000 bytes"),
        ("printf 'a\\0b'", 1, "NUL"),
        ("true", 0, None),
    ],
)
def test_no_item_runs_of_a_list_that_fails_or_is_empty(site, lister, code, reason):
    site.define("job", "touch ran", for_each=lister)
    run = site.wait(site.api.run("job"))
    assert (run.exit_code, (site.dir / "ran").exists()) == (code, False)
    assert reason is None or reason in run.reason


def test_all_items_run_in_order_and_the_first_failure_decides(driver):
    rig = driver.rig
    run = driver.run({"each": EACH | {"parallel": 2}, "merge": {"after": "each"}})
    give_list(rig, *"abcd")
    assert list(items(rig)) == ["a", "b"]
    rig.finish(items(rig)["b"], 5)
    assert list(items(rig)) == ["a", "c"]
    rig.finish(items(rig)["a"], 7)
    rig.drain()
    each, merge = driver.get(run).steps
    assert (each.state, each.exit_code, merge.state) == ("failed", 7, "skipped")
    assert each.reason.startswith("2 of 4 items failed: a (run ")
    assert len(rig.alerts()) == 1


@pytest.mark.parametrize("is_step", [True, False])
def test_resume_keeps_the_list_and_repeats_only_what_did_not_succeed(rig, is_step):
    if is_step:
        rig.api.define("job", steps=written(first={}, each=EACH | {"after": "first"}))
    else:
        rig.api.define("job", "true", **EACH, parallel=1)
    run = rig.api.run("job")
    if is_step:
        rig.finish(rig.running()[0])
    give_list(rig, *"abcd")
    for failing, expected in (("bd", "abcd"), ("d", "bd"), ("", "d")):
        seen = ""
        while running := items(rig):
            ((name, item),) = running.items()
            rig.finish(item, int(name in failing))
            seen += name
        assert seen == expected
        run = rig.api.resume(run) if failing else run
    assert rig.state(run) == "succeeded"


def test_retries_and_guards_are_each_items_own_and_hide_no_failure(rig):
    rig.api.define("job", "true", **EACH, retries=1, retry_delay="0s", only_if="guard", parallel=1)
    run = rig.api.run("job")
    give_list(rig, "a", "b")
    for _ in range(2):
        rig.finish(items(rig)["a"], 3)
    rig.finish(items(rig)["b"], 1, cause=tickets.NOT_WANTED)
    assert (rig.api.get(run).exit_code, rig.running()) == (3, [])
    again = rig.api.retry(run)
    give_list(rig, "b", "a")
    for name in "baa":
        rig.finish(items(rig)[name], 1, cause=tickets.NOT_WANTED)
    assert rig.api.get(again).reason.startswith("1 of 2 items failed: a ")


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_a_cut_off_reaches_every_item_and_each_cleans_up(driver, how):
    rig = driver.rig
    driver.api.define("inner", steps=written(work={}, tidy={"cleans_up": "work"}))
    run = driver.run({"each": EACH | {"job": "inner", "parallel": 2}, "last": {"cleans_up": "each"}}, timeout="1h")
    give_list(rig, *range(50))
    assert list(items(rig)) == ["0", "1"]
    if how == "cancel":
        rig.api.cancel(run)
    rig.advance(3600)
    assert driver.drain() == ["tidy", "tidy", "last"]
    assert (rig.state(run), rig.api._ids()) == ("cancelled" if how == "cancel" else how, [])


def test_a_long_list_lets_a_scheduled_job_in_and_finishes_in_a_pause(driver):
    rig = driver.rig
    rig.api.define("hourly", "true", cron="@hourly")
    run = driver.run({"first": {}, "each": EACH | {"after": "first"}}, slots=1)
    driver.finish("first")
    give_list(rig, *range(1000))
    (batch,) = rig.api.status().batches
    assert (batch.total, batch.done, batch.running, batch.waiting) == (1000, 0, 1, 999)
    rig.tick(rig.now + 3600)
    rig.finish(items(rig)["0"])
    assert [rig.api.get(each).job for each in rig.running()] == ["hourly"]
    rig.api.pause(queue="default")
    rig.finish(rig.running()[0])
    assert (list(items(rig)), rig.state(run)) == (["1"], "running")


def test_a_secret_in_an_item_is_masked(site):
    site.listen()
    (site.dir / "keys").write_text("TOKEN=hunter2hunter2\n")
    site.define("job", 'echo "$TSBRIDGE_ITEM"; false', for_each="echo x-$TOKEN", env_file=str(site.dir / "keys"))
    run = site.wait(site.api.run("job"))
    assert "x-**************" in run.reason
    assert "hunter2" not in str(until(site.alerts)) + site.cli("show", run.id).stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[jobs.a]\ncommand = "x"\nparallel = 2', "needs `for_each`"),
        ('[jobs.a]\nfor_each = "x"\nsteps.b = "x"', "belongs on a step"),
        ('[jobs.a]\ncommand = "x"\nfor_each = "x"\n[jobs.b]\nsteps.c = { job = "a", for_each = "y" }', "of its own"),
    ],
)
def test_what_is_refused(rig, text, message):
    with pytest.raises(tsbridge.InvalidInput, match=message):
        rig.api.apply_text(text)


def test_the_batch_of_a_list_can_be_read_but_is_changed_through_its_run(rig):
    rig.api.define("job", "true", **EACH)
    run = rig.api.run("job")
    give_list(rig, "a", "b")
    assert [each.position for each in rig.api.history(batch=f"job#{run}")] == [2, 1]
    for call in (rig.api.cancel_many, rig.api.retry_many, rig.api.wait_all):
        with pytest.raises(tsbridge.InvalidInput, match=f"give its run, {run}"):
            call(batch=f"job#{run}")


def test_a_resume_of_a_resume_repeats_no_success_after_old_runs_were_pruned(rig):
    rig.api.define("job", "true", **EACH)
    run = rig.api.run("job")
    give_list(rig, "a", "b")
    for expected in ("ab", "b", "b", "b"):
        seen = ""
        while running := items(rig):
            name, item = min(running.items())
            rig.finish(item, int(name == "b"))
            seen += name
        assert seen == expected
        rig.advance(60)
        rig.api.prune(older_than="1s")
        run = rig.api.resume(run)


def test_a_resume_that_cannot_know_what_succeeded_repeats_nothing(rig):
    rig.api.define("job", "true", **EACH, parallel=1)
    first = rig.api.run("job")
    give_list(rig, "a", "b")
    rig.finish(items(rig)["a"])
    rig.finish(items(rig)["b"], 1)
    second = rig.api.resume(first)
    rig.finish(items(rig)["b"], 1)
    with rig.session():  # as retention does, where a later run of the job has other values
        Run.delete().where((Run.id == first) | (Run.parent == first)).execute()
    third = rig.api.resume(second)
    assert (items(rig), "no longer in the history" in rig.api.get(third).reason) == ({}, True)
