"""Deaths of ts, the worker and the machine."""

import sqlite3

import pytest

from tests.support.harness import alive, kill, until
from tsbridge.runner import records, tickets


def test_ts_killed_with_one_running_and_two_queued(site):
    running = site.block()
    for number in "12":
        site.define(f"job{number}", f"echo {number} >> ledger")
    queued = [site.api.run("job1"), site.api.run("job2")]
    until(lambda: site.api.get(queued[1]).ts_id)
    site.ts("-K")
    # A new server starts a second worker, which waits for the slot.
    until(lambda: site.tick(code=None) and len(site.processes("worker")) == 2)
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
    until(lambda: site.lines("gate.pids") and site.api.output(first))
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
    site.define("job", "true")
    run = site.submit(f"{site.gate()}; echo heard; {site.gate('end')}")
    site.reach_long_run(run)
    behind = site.api.run("job")
    site.reach(behind, "queued")
    kill(site.processes("worker"))
    site.tick()
    site.tick()
    assert (site.state(run), site.state(behind)) == ("running", "queued")
    site.release()
    until(lambda: site.api.output(run))
    site.release("end")
    assert (site.wait(run).state, site.wait(behind).state) == ("lost", "succeeded")
    assert site.api.output(run) == b"heard\n"


def test_its_output_is_kept_however_early_the_worker_dies(site):
    run = site.submit(f"kill -9 $PPID; while [ -e /proc/$PPID/fd/0 ]; do sleep 0.01; done; echo heard; {site.gate()}")
    until(lambda: site.api.output(run))
    site.release()
    until(lambda: site.tick() and site.state(run) == "lost")
    assert site.api.output(run) == b"heard\n"


def test_an_orphaned_command_still_times_out(site):
    run = site.block(timeout="1h")
    kill(site.processes("worker"))
    site.cli("tick", shift=3601)
    assert (site.state(run), alive(int(site.lines("gate.pids")[0]))) == ("timeout", False)


def test_a_result_needs_no_hook(site):
    run = site.block()
    kill(site.processes("client"))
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


def test_ts_k_fails_the_run_even_if_the_command_exits_politely(site):
    run = site.submit(f"trap 'exit 0' TERM; {site.gate()}")
    until(lambda: site.lines("gate.pids"))
    site.ts("-k", "0")
    assert (site.wait(run).state, site.wait(run).reason, site.wait(run).exit_status) == (
        "failed",
        "it was stopped from outside",
        1,
    )


def test_no_result_is_lost_while_another_program_locks_sqlite(site):
    site.cli("queue", "default", "--slots", 20)
    # Each has a worker of its own. One that carries leaves after a time, and only a cycle would replace it.
    site.define("job", f"{site.gate()}; exit $CODE", overlap="allow", alert="never")
    site.api.pause(queue="default")
    runs = [site.api.run("job", env={"CODE": str(code)}) for code in range(50)]
    site.api.unpause(queue="default")
    until(lambda: len(site.lines("gate.pids")) == 20 and site.state(runs[-1]) == "queued")
    site.settle()
    other = sqlite3.connect(site.home / "tsbridge.db", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    site.release()
    until(lambda: len(list((site.home / "tickets").glob("*.done"))) == 50)
    other.close()
    assert [site.wait(run).exit_code for run in runs] == list(range(50))


def cut_the_power(site, kept_kinds):
    """Of what workers added to their tickets, only these kinds of record had reached the disk."""
    site.reboot()
    for ticket in (site.home / "tickets").glob("*.running"):
        kept = []
        for record, _ in records.unpack(ticket.read_bytes(), tickets.KINDS):
            if isinstance(record, tickets.Claim):
                record.worker = "an earlier boot:1:1"
            if isinstance(record, (tickets.Command, tickets.Terms, *kept_kinds)):
                kept.append(records.pack(record))
        ticket.write_bytes(b"".join(kept))


@pytest.mark.parametrize("kept_kinds", [(), (tickets.Claim,)], ids=["no claim", "no start"])
def test_a_power_cut_that_loses_the_record_of_a_start_repeats_nothing(site, kept_kinds):
    run = site.block()
    cut_the_power(site, kept_kinds)
    site.release()
    site.tick()
    assert (site.wait(run).state, len(site.lines("gate.pids"))) == ("lost", 1)


def test_a_cancelled_chain_cleans_up_after_a_step_whose_start_nobody_recorded(site):
    start = {"command": "echo up > state", "after": "stop", "cleans_up": "stop"}
    site.define("chain", steps={"stop": site.gate(), "start": start})
    site.tick()
    site.ts("sh", "-c", site.gate("first"))  # the scheduler takes the slot for free
    run = site.api.run("chain")
    until(lambda: len(site.processes("client")) == 2)
    site.settle()
    kill(until(lambda: site.processes("waiter")))  # so that no cycle sees the step start
    site.release("first")
    until(lambda: site.lines("gate.pids"))
    cut_the_power(site, ())
    site.api.cancel(run)
    site.tick()
    assert (site.wait(run).state, site.lines("state")) == ("cancelled", ["up"])


def test_a_worker_that_is_killed_in_a_batch_loses_only_the_run_in_its_hands(site):
    commands = ["echo $TSBRIDGE_RUN >> ledger"] * 200
    commands[150] += "; kill -9 $PPID"
    runs = site.api.submit_many(commands, cwd=site.dir)
    until(lambda: site.tick() and site.api.get(runs[-1]).ended_at)
    assert site.api.wait_all(runs) == [runs[150]]
    assert site.state(runs[150]) == "lost"
    assert sorted(map(int, site.lines("ledger"))) == runs


def test_the_next_tick_replaces_a_waiter_that_was_killed(site):
    site.tick()
    site.settle()
    kill(until(lambda: site.processes("waiter")))
    until(lambda: not site.processes("waiter"))
    run = site.submit("true")
    assert (site.state(run), site.processes("background")) == ("pending", [])
    site.tick()
    assert site.wait(run).state == "succeeded"
    assert site.wait(site.submit("true")).state == "succeeded"
