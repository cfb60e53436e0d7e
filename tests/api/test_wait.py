"""What decides a wait, and the waits that are refused because they could not end."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tsbridge
from tests.support.harness import COMMAND, until

NEVER = "this wait could never end"


@pytest.fixture(autouse=True)
def commands_find_tsbridge(monkeypatch):
    monkeypatch.setenv("PATH", f"{COMMAND.parent}:{os.environ['PATH']}")


@pytest.mark.parametrize("chosen", [{"job": "export"}, {"queue": "default"}, {"job": "export", "queue": "default"}])
def test_with_nothing_unfinished_the_latest_run_decides(rig, chosen):
    rig.api.define("export", "true", overlap="skip")
    rig.api.submit("true", at="+1h")
    with pytest.raises(tsbridge.NotFound, match="no run matches"):
        rig.api.wait_all(**chosen)
    rig.finish(failed := rig.api.run("export"), 3)
    assert rig.api.wait_all(**chosen) == [failed]
    good, skipped = rig.api.run("export"), rig.api.run("export")
    rig.finish(good)
    assert (rig.state(skipped), rig.api.wait_all(**chosen)) == ("skipped", [])


def test_a_job_that_last_ran_as_a_step_is_judged_by_its_chain(rig):
    rig.api.define("export", "true")
    rig.api.define("night", steps={"a": {"job": "export"}})
    rig.finish(rig.api.run("export"))
    chain = rig.api.run("night")
    rig.finish(rig.running()[0], 3)
    assert rig.api.wait_all(job="export") == [chain]


def test_the_exit_codes_of_a_wait_that_comes_late(any_site):
    any_site.define("export", "exit 3")
    any_site.cli("wait")
    for chosen in (["--job", "export"], ["--queue", "default"], ["--since", "1h"], ["--state", "running"]):
        assert "no run matches" in any_site.cli("wait", *chosen, code=2).stderr
    any_site.cli("run", "export", "--wait", code=3)
    for chosen in (["--job", "export"], ["--queue", "default"], ["--since", "1h"]):
        assert any_site.cli("wait", *chosen, code=1).stderr == "1 run did not succeed: 1\n"


def test_an_empty_list_makes_a_batch_that_has_succeeded(any_site):
    (any_site.dir / "list").write_text("# nothing today\n")
    for _ in range(2):
        any_site.cli("submit", "--from", "list", "--batch", "b")
        any_site.cli("wait", "--batch", "b")
    assert any_site.api.batch("b").total == 0
    assert any_site.api.get(any_site.submit("true", batch="b")).position == 1


def refusal(site, run):
    assert site.wait(run).exit_code == 2, site.api.output(run).decode()
    (line,) = site.api.output(run).decode().splitlines()
    assert NEVER in line
    return line


@pytest.mark.parametrize(
    "command",
    [
        "submit --wait -- true",
        "submit --follow --batch b -- true",
        "submit --wait --batch b --from short",
        "submit --wait --batch b --from long",
        "run other --wait",
        "run chain --wait",
        "retry 1 --wait",
        "retry --job chain --wait",
        "resume 1 --wait",
        "backfill other --from 2020-01-01 --to 2020-01-02 --wait",
    ],
)
def test_a_wait_for_the_commands_own_slot_is_refused_and_changes_nothing(site, command):
    (site.dir / "short").write_text("true\n" * 3)
    (site.dir / "long").write_text("true\n" * 10_001)
    site.define("other", "true", cron="@yearly")
    site.define("chain", steps={"a": {"command": "false"}})
    failed = site.wait(site.api.run("chain")).id
    run = site.submit(f"tsbridge {command}")
    assert "every slot of the queue default" in refusal(site, run)
    assert [(each.id, each.retried_as) for each in site.runs()] == [(failed, None), (run, None)]
    with pytest.raises(tsbridge.NotFound):
        site.api.batch("b")


def test_every_database_takes_a_refused_run_back_and_keeps_another(any_site):
    any_site.api.set_slots("parts", 1)
    refusal(any_site, any_site.submit("tsbridge submit --wait --key k -- true"))
    run = any_site.submit("tsbridge submit --wait --key k --queue parts -- echo part")
    assert any_site.wait(run).state == "succeeded"
    assert [each.queue for each in any_site.runs()] == ["default", "default", "parts"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tsbridge wait $(tsbridge submit true)", "every slot"),
        ("tsbridge log --follow $(tsbridge submit true)", "every slot"),
        ("tsbridge wait $TSBRIDGE_RUN", "the end of run 1"),
        ("tsbridge wait --timeout 1h", "the end of run 1"),
    ],
)
def test_a_wait_for_runs_that_exist_is_refused_too(site, command, cause):
    assert cause in refusal(site, site.submit(command))


def test_so_is_a_wait_through_the_api(site):
    run = site.submit([sys.executable, "-c", "import tsbridge; tsbridge.wait(tsbridge.submit('true'))"])
    assert site.wait(run).state == "failed"
    assert f"InvalidInput: {NEVER}" in site.api.output(run).decode()


def test_free_slots_do_not_help_a_wait_for_the_own_job_or_chain(site):
    site.api.set_slots("default", 3)
    site.define("again", "tsbridge run again --wait")
    assert "the job again has one run at a time" in refusal(site, site.api.run("again"))
    site.define("chain", steps={"a": {"command": "tsbridge wait $TSBRIDGE_CHAIN_RUN"}})
    chain = site.wait(site.api.run("chain"))
    assert "the end of run" in refusal(site, chain.steps[0].run)


def test_commands_that_wait_for_each_other_become_overdue(site):
    site.api.set_slots("other", 1)
    inner = "tsbridge submit --wait -- true"
    run = site.submit(f"tsbridge submit --wait --queue other -- '{inner}'", warn_after="1m")
    until(lambda: len(site.runs()) == 3)
    assert run in site.json("status", shift=90)["overdue"]
    site.api.cancel(run + 2)
    assert site.wait(run).state == "failed"


def test_status_and_a_bare_wait_count_a_command_that_was_queued_with_plain_ts(site):
    site.ts("sh", "-c", f"{site.gate()}; exit 3")
    until(lambda: site.lines("gate.pids"))
    assert "1 of 1" in site.cli("status").stdout
    with pytest.raises(tsbridge.WaitTimeout):
        site.api.wait_all(timeout=0.1)
    with ThreadPoolExecutor() as pool:
        failed = pool.submit(site.api.wait_all, timeout=30)
        with pytest.raises(TimeoutError):
            failed.result(timeout=0.5)
        site.release()
        assert failed.result() == [1]
    assert "0 of 1" in site.cli("status").stdout


def test_a_command_may_cancel_a_run_behind_it_and_its_daemon_may_wait(site):
    daemon = f"({site.gate()}; tsbridge submit --wait -- true; echo $? > code) &"
    run = site.submit(f"{daemon} tsbridge cancel $(tsbridge submit true)")
    assert site.wait(run).state == "succeeded"
    site.release()
    assert until(lambda: site.lines("code")) == ["0"]
