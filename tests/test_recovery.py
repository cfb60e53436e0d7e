"""Deaths of ts, the worker and the machine."""

import sqlite3

from harness import alive, kill, until


def test_ts_killed_with_one_running_and_two_queued(site):
    running = site.block()
    queued = [site.submit(f"echo {n} >> ledger") for n in (1, 2)]
    until(lambda: site.api.get(queued[1]).ts_id)
    site.ts("-K")
    until(lambda: len(site.processes("waiter")) == 1 or site.processes("server"))
    site.tick()
    until(lambda: len(site.processes("worker")) == 2)  # the new server has started one, which waits for the slot
    site.tick()
    assert (site.state(running), site.lines("ledger")) == ("running", [])
    site.release()
    site.drain()
    assert ([run.state for run in site.runs()], site.lines("ledger")) == (["succeeded"] * 3, ["1", "2"])
    assert len(site.lines("gate.pids")) == 1


def test_a_reboot_loses_the_running_run_alerts_and_frees_the_job(site):
    site.listen()
    site.define("job", f"echo so far; {site.gate()}")
    first, second = site.api.run("job"), site.api.run("job")
    until(lambda: site.lines("gate.pids"))
    site.reboot()
    site.release()
    site.tick()
    assert (site.state(first), site.api.output(first)) == ("lost", b"so far\n")
    assert site.wait(second).state == "succeeded"
    assert [alert["state"] for alert in site.alerts()] == ["lost", "succeeded"]
    assert len(site.lines("gate.pids")) == 2


def test_a_lost_run_is_repeated_if_it_has_retries(site):
    run = site.block(retries=1, retry_delay="0s")
    site.reboot()
    site.release()
    site.tick()
    assert (site.wait(run).state, site.api.get(run).attempt) == ("succeeded", 2)


def test_a_command_that_outlives_its_worker_is_not_lost_and_keeps_its_slot(site):
    run, behind = site.submit(f"{site.gate()}; echo heard"), site.submit("true")
    site.reach(run, "running")
    site.reach(behind, "queued")
    kill(site.processes("worker"))
    site.tick()
    site.tick()
    assert (site.state(run), site.state(behind)) == ("running", "queued")
    site.release()
    assert (site.wait(run).state, site.wait(behind).state) == ("lost", "succeeded")
    assert site.api.output(run) == b"heard\n"


def test_an_orphaned_command_still_times_out(lite):
    run = lite.block(timeout="1h")
    kill(lite.processes("worker"))
    lite.cli("tick", shift=3601)
    assert (lite.state(run), alive(int(lite.lines("gate.pids")[0]))) == ("timeout", False)


def test_a_result_needs_no_hook(site):
    run = site.block()
    kill(site.processes("waiter"))
    site.release()
    until(lambda: not site.processes("worker"))
    site.tick()
    assert site.state(run) == "succeeded"
    assert site.quiet() == []


def test_two_servers_with_the_same_ids_mix_up_no_result(site):
    site.cli("queue", "default", "--slots", 2)
    old = site.submit(f"{site.gate()}; exit 3")
    site.reach(old, "running")
    (site.home / "sockets/default").unlink()
    new = site.wait(site.submit("exit 4"))
    site.release()
    assert (site.wait(old).ts_id, site.wait(old).exit_code, new.ts_id, new.exit_code) == (0, 3, 0, 4)


def test_ts_k_fails_the_run_even_if_the_command_exits_politely(lite):
    run = lite.submit(f"trap 'exit 0' TERM; {lite.gate()}")
    until(lambda: lite.lines("gate.pids"))
    lite.ts("-k", "0")
    assert (lite.wait(run).state, lite.wait(run).reason, lite.wait(run).exit_status) == (
        "failed",
        "it was stopped from outside",
        1,
    )


def test_no_result_is_lost_while_another_program_locks_sqlite(lite):
    lite.cli("queue", "default", "--slots", 20)
    runs = lite.api.submit_many([f"{lite.gate()}; exit {n}" for n in range(50)])
    until(lambda: lite.api.get(runs[-1]).ts_id)
    other = sqlite3.connect(lite.home / "tsbridge.db", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    lite.release()
    until(lambda: len(list((lite.home / "tickets").glob("*.done"))) == 50)
    other.close()
    assert [lite.wait(run).exit_code for run in runs] == list(range(50))
