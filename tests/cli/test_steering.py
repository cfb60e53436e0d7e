import re
import subprocess
from unittest import mock

import pytest

from tests.support.harness import alive, kill, until
from tsbridge import InvalidInput, WaitTimeout
from tsbridge.db.models import Run
from tsbridge.runner import tickets
from tsbridge.scheduler import transitions
from tsbridge.scheduler.dispatch.choosing import Pace
from tsbridge.states import State

ESCAPES = """
sleep 999 & echo $! >> pids
setsid sleep 999 & echo $! >> pids
(setsid env -i sh -c 'trap "" TERM; echo $$ >> pids; while :; do sleep 1; done' &)
trap '' TERM; echo $$ >> pids; while :; do sleep 1; done
"""


@pytest.mark.parametrize("how", ["timeout", "cancelled"])
def test_no_descendant_survives(site, how):
    site.give_workers_a_clock()
    run = site.submit(ESCAPES, grace="0.3s", timeout="1h")
    until(lambda: len(site.lines("pids")) == 4)
    if how == "cancelled":
        assert "cancelled" in site.cli("cancel", run).stderr
    else:
        site.let_an_hour_pass()
    ended = site.wait(run)
    assert (ended.state, ended.exit_status) == (how, 124 if how == "timeout" else 143)
    assert not any(alive(int(pid)) for pid in site.lines("pids"))


def test_a_command_may_clean_up_in_its_grace_period(site):
    site.give_workers_a_clock()
    command = "sleep 999 & trap 'sleep 0.3; echo tidied; exit 0' TERM; echo > ready; wait"
    run = site.submit(command, timeout="1h", grace="1h")
    until((site.dir / "ready").exists)
    site.let_an_hour_pass()
    assert (site.wait(run).state, site.api.output(run)) == ("timeout", b"tidied\n")


def test_a_cancelled_run_never_starts_and_is_not_retried(site):
    blocker = site.block(retries=3)
    site.define("job", "touch ran")
    queued, pending = site.api.run("job"), site.submit("touch ran", at="+1h")
    site.reach(queued, "queued")
    site.api.cancel_many([queued, pending])
    site.cli("cancel", blocker)
    assert [run.state for run in site.runs()] == ["cancelled"] * 3
    with pytest.raises(InvalidInput, match="has ended already"):
        site.api.cancel(queued)
    assert site.quiet() == []
    assert not (site.dir / "ran").exists()


def test_retries_back_off_and_keep_each_output(site):
    site.listen()
    run = site.wait(site.submit("echo try $TSBRIDGE_ATTEMPT; false", retries=2, retry_delay="0.1s"))
    assert (run.state, run.attempt) == ("failed", 3)
    assert [site.api.output(run.id, attempt=n) for n in (1, 2, 3)] == [b"try 1\n", b"try 2\n", b"try 3\n"]
    assert site.cli("log", run.id, "--attempt", 2).stdout == "try 2\n"
    a, b, c = site.api.attempts(run.id)
    assert (b.started_at - a.ended_at).total_seconds() >= 0.1
    assert (c.started_at - b.ended_at).total_seconds() >= 0.2
    assert len(site.alerts()) == 1
    assert re.search(r"ATTEMPT .* CPU +MEMORY\n1 +failed +1 .*s +[\d.]+ MiB\n", site.cli("show", run.id).stdout)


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


def test_priority_orders_a_queue_of_one_offs(site):
    site.block()
    site.api.submit_many([f"echo {n} >> order" for n in range(40)], cwd=site.dir)
    site.submit("echo low >> order", priority=-1)
    site.submit("echo high >> order", priority=5)
    site.release()
    site.drain()
    assert site.lines("order") == ["high", *map(str, range(40)), "low"]


def test_a_change_of_slots_takes_effect_at_once(site):
    site.define("second", site.gate("b"))
    site.define("third", "true")
    first, second, third = site.block("a"), site.api.run("second"), site.api.run("third")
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


def test_a_cancelled_runs_key_is_free_at_once(rig):
    first = rig.api.submit("sleep 999", key="K")
    assert rig.running() == [first]
    rig.api.cancel(first)
    assert rig.api.submit("true", key="K") != first


def test_a_cancel_that_crosses_a_result_prevents_the_retry(rig):
    run = rig.api.submit("false", retries=1, retry_delay="0s")
    rig.cycle()

    def cancel(pace, survey):  # it is called between the reading of the tickets and the transaction
        transitions.ask_to_stop(State.CANCELLED)

    with mock.patch.object(Pace, "learn", cancel):
        rig.finish(run, 1)
    assert (rig.state(run), rig.started) == ("failed", [run])


def test_a_run_can_be_cancelled_while_its_queue_refuses_new_work(rig):
    run = rig.api.submit("sleep 999")
    rig.cycle()
    rig.refusal = "ts is missing"
    refused = rig.api.submit("true", queue="default")
    rig.api.cancel(run)
    rig.cycle()
    assert (rig.state(run), rig.started) == ("cancelled", [run])
    assert rig.state(refused) in ("pending", "queued")


@pytest.mark.parametrize("what", [{"job": "job"}, {"queue": "default"}])
def test_pause_lets_running_work_finish_and_holds_the_rest(site, what):
    site.define("job", "true")
    blocker, held = site.block(), site.api.run("job")
    site.reach(held, "queued")
    site.api.pause(**what)
    site.release()
    assert site.wait(blocker).state == "succeeded"
    with pytest.raises(WaitTimeout):
        site.api.wait(held, "0.3s")
    assert "is paused" in site.api.status().waiting[0].why
    site.define("job", "echo mended")
    site.api.unpause(**what)
    assert (site.wait(held).state, site.api.output(held)) == ("succeeded", b"mended\n")


def test_a_deadline_passes_in_the_queue_but_not_once_started(rig):
    blocker, late = rig.api.submit("true", deadline="1h"), rig.api.submit("true", deadline="1h")
    rig.cycle()
    rig.tick(rig.now + 3601)
    assert rig.state(late) == "missed"
    rig.drain()
    assert (rig.state(blocker), rig.started) == ("succeeded", [blocker])


def test_a_worker_refuses_a_ticket_past_its_deadline(site):
    site.patch_workers("import time\nnow = time.time\ntime.time = lambda: now() + 7200")
    site.block()
    site.define("job", "touch ran", deadline="1h")
    late = site.api.run("job")
    site.reach(late, "queued")
    with site.api.home.cycle_lock():
        site.release()
        until(lambda: len(list((site.home / "tickets").glob(f"*.{tickets.DONE}"))) == 2)
        site.reboot()
    site.cli("tick", shift=7200)
    assert (site.wait(late).state, (site.dir / "ran").exists()) == ("missed", False)


def test_retry_uses_the_mended_job_and_the_same_variables(site):
    site.define("job", "false")
    first = int(site.cli("run", "job", "--env", "V=a=b", "--wait", code=1).stdout)
    site.define("job", "echo $V")
    assert site.api.output(int(site.cli("retry", first, "--wait").stdout)) == b"a=b\n"


def test_removing_a_job_cancels_what_waits_and_keeps_the_history(rig):
    rig.api.define("job", "true")
    running, waiting = rig.api.run("job"), rig.api.run("job")
    assert rig.running() == [running]
    rig.api.remove("job")
    rig.finish(running)
    assert (rig.state(running), rig.state(waiting)) == ("succeeded", "cancelled")
    assert len(rig.runs("job")) == 2
    assert rig.api.status().jobs == []


def test_log_follows_through_retries_to_the_end(site):
    run = site.submit(f"echo try $TSBRIDGE_ATTEMPT; {site.gate()}; echo end; false", retries=1, retry_delay="0s")
    with site.start("log", run, "-f", stdout=subprocess.PIPE) as follower:
        assert follower.stdout.readline() == b"try 1\n"
        site.release()
        assert follower.stdout.read() == b"end\ntry 2\nend\n"


def test_an_orphaned_command_can_still_be_cancelled(site):
    run = site.block()
    kill(site.processes("worker"))
    site.cli("cancel", run)
    assert (site.state(run), alive(int(site.lines("gate.pids")[0]))) == ("cancelled", False)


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


def test_a_name_means_the_run_that_a_skipped_one_gave_way_to(site):
    site.define("slow", site.gate(), overlap="skip", every="1h")
    site.reach(site.api.run("slow"), "running")
    assert "skipped: an earlier run" in site.cli("run", "slow").stderr
    site.cli("tick", shift=3600)
    site.cli("cancel", "slow")
    assert site.json("status")["jobs"][0]["recent"] == ["skipped", "cancelled"]


def test_a_waiting_run_takes_its_jobs_new_deadline(rig):
    rig.api.pause(queue="default")
    for name, before, after in (("eased", "1h", None), ("tightened", None, "1h")):
        rig.api.define(name, "true", deadline=before)
        assert rig.api.holdup(rig.api.run(name)) == "the queue default is paused"
        rig.api.define(name, "true", deadline=after)
    rig.tick(rig.now + 3601)
    assert [run.state for run in rig.runs()] == ["pending", "missed"]


def test_a_removed_job_is_not_retried_and_leaves_its_namesake_no_failure(rig):
    rig.api.define("job", "false", retries=2, retry_delay="0s")
    run = rig.api.run("job")
    assert rig.running() == [run]
    rig.api.remove("job")
    rig.finish(run, 1)
    assert (rig.state(run), rig.api.get(run).attempt) == ("failed", 1)
    rig.api.define("job", "true")
    assert rig.api.status().failing == []


def test_wait_prints_the_end_of_a_failures_output(site):
    failed = site.cli("submit", "--wait", "--", "seq 100; printf '\\033[2J'; exit 3", code=3)
    assert failed.stdout == "1\n"
    assert failed.stderr.startswith("Run 1: failed, exit code 3\nIts output ends (`tsbridge log 1` has all):\n  92\n")
    assert failed.stderr.endswith("  100\n  \\x1b[2J\n")
    assert site.cli("submit", "--wait", "--", "echo fine").stderr == ""
    assert "skipped" in site.cli("submit", "--wait", "--only-if", "false", "--", "false").stderr


def test_follow_prints_the_output_as_it_comes(site):
    site.define("job", f"echo $WHO; {site.gate()}; echo end; exit 4", params={"WHO": "nobody"})
    with site.start("run", "job", "--param", "WHO=a b", "--follow", stdout=subprocess.PIPE) as follower:
        assert (follower.stdout.readline(), follower.stdout.readline()) == (b"1\n", b"a b\n")
        site.reach(1, "running")
        assert re.search(r"Params: +WHO='a b'.*So far: .*Its latest output.*a b", site.cli("show", "job").stdout, re.S)
        site.release()
        assert follower.stdout.read() == b"end\n"
    assert follower.returncode == 4
    assert "job WHO='a b'" in site.cli("history").stdout
    assert re.search(r"job +1 +0 +1 .* run 1, .*failed, exit code 4", site.cli("history", "--summary").stdout)


def test_cancelling_a_chain_names_its_steps_and_shows_their_output(site):
    (site.dir / "secrets").write_text("TOKEN=hunter2hunter2\n")
    steps = {
        "first": 'echo "URL=x/$TOKEN" >> "$TSBRIDGE_OUTPUT"',
        "copy": {"command": f"echo half-way; {site.gate()}", "after": "first"},
        "upload": {"command": "true", "after": "copy"},
    }
    site.define("chain", steps=steps, env_file=site.dir / "secrets")
    site.api.run("chain")
    until(lambda: site.lines("gate.pids"))
    said = site.cli("cancel", "chain").stderr
    assert re.search(r"cancelled: stopped: copy; never ran: upload.*The output of copy ends.*\n  half-way", said, re.S)
    assert site.json("show", "chain")["steps"][0]["outputs"] == {"URL": "x/" + "*" * 14}
    assert "first  URL=x/***" in site.cli("show", "chain").stdout


def test_pause_and_unpause_say_what_holds(site):
    site.define("job", "true")
    site.cli("pause", "job")
    said = site.cli("pause", "--all", "--for", "2h", "--reason", "disks").stderr
    assert re.fullmatch(r"Paused everything until .* \(disks\)\.\n", said)
    assert site.cli("run", "job").stderr == "Run 1: pending: the job is paused\n"
    site.cli("wait", 1, "--timeout", "0s", code=124)
    assert site.cli("unpause", "--all").stderr == "Unpaused everything.\nStill paused: job.\n"
    site.cli("run", "job", "--force", "--wait")
