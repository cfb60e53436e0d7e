import subprocess
import time
from unittest import mock

import pytest
from harness import alive, kill, until

from tsbridge.db.models import Attempt, Run
from tsbridge.scheduler import requests as control
from tsbridge.scheduler import results as collect
from tsbridge.scheduler.cycle import Engine
from tsbridge.scheduler.states import ask_to_stop

ESCAPES = """
sleep 999 & echo $! >> pids
setsid sleep 999 & echo $! >> pids
(setsid env -i sh -c 'trap "" TERM; echo $$ >> pids; while :; do sleep 1; done' &)
trap '' TERM; echo $$ >> pids; while :; do sleep 1; done
"""


@pytest.mark.parametrize("how", ["timeout", "cancelled"])
def test_no_descendant_survives(site, how):
    run = site.submit(ESCAPES, grace="0.3s", timeout="4s" if how == "timeout" else "1h")
    until(lambda: len(site.lines("pids")) == 4)
    if how == "cancelled":
        assert "cancelled" in site.cli("cancel", run).stderr
    ended = site.wait(run)
    assert (ended.state, ended.exit_status) == (how, 124 if how == "timeout" else 143)
    assert not any(alive(int(pid)) for pid in site.lines("pids"))


def test_a_command_may_clean_up_in_its_grace_period(lite):
    run = lite.wait(lite.submit("trap 'sleep 0.3; echo tidied; exit 0' TERM; sleep 999 & wait", timeout="2s"))
    assert (run.state, lite.api.output(run.id)) == ("timeout", b"tidied\n")


def test_a_cancelled_run_never_starts_and_is_not_retried(site):
    blocker = site.block(retries=3)
    queued, pending = site.submit("touch ran"), site.submit("touch ran", at="+1h")
    site.reach(queued, "queued")
    for run in (queued, pending, blocker):
        site.cli("cancel", run)
    assert [run.state for run in site.runs()] == ["cancelled"] * 3
    assert "has ended already" in site.cli("cancel", queued, code=2).stderr
    assert site.quiet() == []
    assert not (site.dir / "ran").exists()


def test_retries_back_off_and_keep_each_output(site):
    site.listen()
    run = site.wait(site.submit("echo try $TSBRIDGE_ATTEMPT; false", retries=2, retry_delay="0.3s"))
    assert (run.state, run.attempt) == ("failed", 3)
    assert [site.cli("log", run.id, "--attempt", n).stdout for n in (1, 2, 3)] == ["try 1\n", "try 2\n", "try 3\n"]
    with site.session():
        a, b, c = Attempt.select().order_by(Attempt.number)
    assert (b.started_at - a.ended_at >= 0.3, c.started_at - b.ended_at >= 0.6) == (True, True)
    assert len(site.alerts()) == 1


def test_a_delayed_retry_survives_a_reboot_and_keeps_its_jobs_turn(site):
    site.listen()
    site.define("fetch", "echo $TSBRIDGE_RUN >> ledger; test -e network", retries=1, retry_delay="10m")
    first, second = site.api.run("fetch"), site.api.run("fetch")
    until(lambda: site.api.get(first).attempt == 2)
    site.reboot()
    site.release("network")
    site.cli("tick", shift=601)
    assert site.wait(second).state == "succeeded"
    assert (site.lines("ledger"), site.alerts()) == (["1", "1", "2"], [])


def test_priority_orders_a_queue_also_past_what_ts_holds(site):
    site.block()
    site.api.submit_many([f"echo {n} >> order" for n in range(40)], cwd=site.dir)
    site.reach(2, "queued")
    site.submit("echo low >> order", priority=-1)
    site.reach(site.submit("echo high >> order", priority=5), "queued")
    site.release()
    site.drain()
    assert site.lines("order") == ["high", *map(str, range(40)), "low"]


def test_a_change_of_slots_takes_effect_at_once(site):
    first, second, third = site.block("a"), site.submit(site.gate("b")), site.submit("true")
    site.reach(third, "queued")
    site.cli("queue", "default", "--slots", 2)
    site.reach(second, "running")
    site.cli("queue", "default", "--slots", 1)
    site.release("a")
    site.wait(first)
    site.tick()
    assert site.state(third) == "queued"
    site.release("b")
    assert site.wait(third).state == "succeeded"


def test_a_key_gives_the_unfinished_run(site):
    racers = [site.start("submit", "--key", "K", site.gate(), stdout=subprocess.PIPE) for _ in range(4)]
    (first,) = {int(racer.communicate()[0]) for racer in racers}
    assert site.submit("true", key="k") != first
    site.release()
    site.drain()
    assert site.submit("true", key="K") != first


def test_a_cancelled_runs_key_is_free_at_once(site):
    first = site.block(key="K")
    site.api.cancel(first)
    assert site.submit("true", key="K") != first


def test_a_cancel_that_crosses_a_result_prevents_the_retry(lite):
    run = lite.submit(f"{lite.gate()}; false", retries=1, retry_delay="0s")
    lite.reach(run, "running")
    (lite.home / "bin/background").write_text("#!/bin/sh\n")
    lite.settle()
    lite.release()
    until(lambda: not lite.processes("waiter"))
    gather = collect.gather
    with mock.patch.object(collect, "gather", lambda *given: (gather(*given), ask_to_stop("cancelled"))[0]):
        Engine(lite.api.home).advance()
    assert (lite.state(run), len(lite.lines("gate.pids"))) == ("cancelled", 1)


def test_a_run_can_be_cancelled_while_its_queue_refuses_new_work(lite):
    run = lite.block()
    lite.settle()
    with lite.session() as host:
        control.submit(host, {"command": "true"}, None, None)
        control.cancel(Run.get_by_id(run))
    lite.tick(env={"TSBRIDGE_TS": "/no/ts"}, code=1)
    until(lambda: not alive(int(lite.lines("gate.pids")[0])))


def test_a_run_is_not_retried_into_a_queue_that_has_gone(lite):
    lite.apply('queues.q.slots = 1\njobs.a = { command = "true", queue = "q" }')
    lite.wait(lite.api.run("a"))
    lite.apply("", "--prune")
    assert 'unknown queue "q"' in lite.cli("retry", 1, code=2).stderr


@pytest.mark.parametrize("what", [["job"], ["--queue", "default"]])
def test_pause_lets_running_work_finish_and_holds_the_rest(site, what):
    site.define("job", "true")
    blocker, held = site.block(), site.api.run("job")
    site.reach(held, "queued")
    site.cli("pause", *what)
    site.release()
    assert site.wait(blocker).state == "succeeded"
    site.cli("wait", held, "--timeout", "0.3s", code=1)
    assert "is paused" in site.json("status")["waiting"][0]["why"]
    site.define("job", "echo mended")
    site.cli("unpause", *what)
    assert (site.wait(held).state, site.api.output(held)) == ("succeeded", b"mended\n")


def test_a_deadline_passes_in_the_queue_but_not_once_started(site):
    blocker, late = site.block(deadline="3s"), site.submit("touch ran", deadline="3s")
    assert site.wait(late).state == "missed"
    site.release()
    assert site.wait(blocker).state == "succeeded"
    assert not (site.dir / "ran").exists()


def test_a_worker_refuses_a_ticket_past_its_deadline(lite):
    lite.block()
    late = lite.submit("touch ran", deadline="2s")
    lite.reach(late, "queued")
    with lite.api.home.lock("advance"):
        until(lambda: time.time() > lite.api.get(late).due_at.timestamp() + 2)
        lite.release()
        until(lambda: not lite.processes("waiter"))
    assert (lite.wait(late).state, (lite.dir / "ran").exists()) == ("missed", False)


def test_retry_uses_the_mended_job_and_the_same_variables(site):
    site.define("job", "false")
    first = int(site.cli("run", "job", "--env", "V=a=b", "--wait", code=1).stdout)
    site.define("job", "echo $V")
    assert site.api.output(int(site.cli("retry", first, "--wait").stdout)) == b"a=b\n"


def test_removing_a_job_cancels_what_waits_and_keeps_the_history(site):
    site.define("job", site.gate())
    running, waiting = site.api.run("job"), site.api.run("job")
    site.reach(running, "running")
    site.cli("remove", "job")
    site.release()
    assert (site.wait(running).state, site.state(waiting)) == ("succeeded", "cancelled")
    assert len(site.json("history", "job")) == 2
    assert site.json("status")["jobs"] == []


def test_log_follows_through_retries_to_the_end(site):
    run = site.submit(f"echo try $TSBRIDGE_ATTEMPT; {site.gate()}; echo end; false", retries=1, retry_delay="0s")
    with site.start("log", run, "-f", stdout=subprocess.PIPE) as follower:
        assert follower.stdout.readline() == b"try 1\n"
        site.release()
        assert follower.stdout.read() == b"end\ntry 2\nend\n"


def test_an_orphaned_command_can_still_be_cancelled(lite):
    run = lite.block()
    kill(lite.processes("worker"))
    lite.cli("cancel", run)
    assert (lite.state(run), alive(int(lite.lines("gate.pids")[0]))) == ("cancelled", False)


def test_old_logs_go_but_each_jobs_latest_and_latest_failure_stay(site):
    site.define("big", "seq 20000; exit $CODE")
    runs = [site.wait(site.api.run("big", env={"CODE": code})).id for code in "1100"]
    site.cli("tick", shift=29 * 86400)
    assert len(list((site.home / "logs").iterdir())) == 4
    site.cli("tick", shift=31 * 86400)
    assert [b"bytes cut" in site.api.output(run) for run in runs] == [True, False, True, False]
    assert len(site.runs()) == 4
    assert "Removed 2 runs" in site.cli("prune", "--older-than", "0s").stderr
    assert [run.id for run in site.runs()] == runs[1::2]


def test_a_retention_removes_chains_whole_and_no_id_is_used_again(site):
    site.apply('[settings]\nkeep_history = "7d"')
    rules = [{"when": "TRUE", "do": "START a"}, {"when": "a COMPLETED", "do": "END"}]
    site.define("chain", steps={"a": "seq 20000"}, rules=rules)
    runs = [site.wait(site.api.run("chain")).id for _ in range(2)]
    newest = site.wait(site.submit("true")).id
    site.cli("tick", shift=8 * 86400)
    with site.session():
        assert [run.id for run in Run.select().order_by(Run.id)] == [runs[1], runs[1] + 1, newest]
    assert len(list((site.home / "logs").iterdir())) == 1


def test_a_name_means_the_run_that_a_skipped_one_gave_way_to(lite):
    lite.define("slow", lite.gate(), overlap="skip", cron="@hourly")
    lite.reach(lite.api.run("slow"), "running")
    assert "skipped: an earlier run" in lite.cli("run", "slow").stderr
    lite.cli("tick", shift=3600)
    lite.cli("cancel", "slow")
    assert lite.json("status")["jobs"][0]["recent"] == ["skipped", "cancelled"]


def test_a_waiting_run_takes_its_jobs_new_deadline(site):
    site.cli("pause", "--queue", "default")
    for name, before, after in (("eased", "1h", None), ("tightened", None, "1h")):
        site.define(name, "true", deadline=before)
        assert "the queue default is paused" in site.cli("run", name).stderr
        site.define(name, "true", deadline=after)
    site.cli("tick", shift=3601)
    assert [run.state for run in site.runs()] == ["pending", "missed"]


def test_a_removed_job_is_not_retried_and_leaves_its_namesake_no_failure(lite):
    lite.define("job", f"{lite.gate()}; false", retries=2, retry_delay="0s")
    lite.reach(lite.api.run("job"), "running")
    lite.cli("remove", "job")
    lite.release()
    assert lite.wait(1).attempt == 1
    lite.define("job", "true")
    assert lite.json("status")["failing"] == []
