"""One ts job carries several runs, and each is still a run of its own."""

from contextlib import suppress

import psutil

from tests.support.harness import PATIENCE, kill, until
from tsbridge.db.models import Job, Run
from tsbridge.spoolers import ts

NOTE = "echo $TSBRIDGE_RUN >> ledger"


def quick(site, count, **options):
    return site.api.submit_many([NOTE] * count, cwd=site.dir, **options)


def with_one_in_the_middle(site, command, before=150, after=150):
    """The short runs before it teach the scheduler to put many on one ticket."""
    ids = site.api.submit_many([*[NOTE] * before, command, *[NOTE] * after], cwd=site.dir)
    return ids, ids[before]


def ledger(site):
    return [int(line) for line in site.lines("ledger")]


def test_a_batch_shares_ts_jobs_and_each_run_has_its_own_result(any_site):
    site = any_site
    site.make_workers_patient()
    ids = site.api.submit_many([f"echo {n}; exit {n % 3}" for n in range(200)], alert="never")
    site.drain()
    runs = site.runs()
    assert [(run.exit_code, site.api.output(run.id)) for run in runs] == [(n % 3, b"%d\n" % n) for n in range(200)]
    assert None not in {run.ts_id for run in runs}
    assert len({run.ts_id for run in runs}) < len(ids) / 4
    assert "[one-offs#1+]" in site.ts("-l")
    for worker in site.processes("worker"):
        with suppress(psutil.NoSuchProcess):
            worker.terminate()
    assert site.quiet() == []


def test_one_slot_keeps_the_order_however_long_some_take(site):
    commands = [f"{NOTE}; sleep 0.08" if n % 70 == 69 else NOTE for n in range(300)]
    ids = site.api.submit_many(commands, cwd=site.dir)
    site.drain()
    assert ledger(site) == ids


def test_a_named_job_has_a_ts_job_to_itself(site):
    site.define("job", "true")
    ids = [site.api.run("job") for _ in range(3)]
    site.drain()
    assert len({site.api.get(run).ts_id for run in ids}) == 3


def test_nothing_of_one_run_reaches_the_next(site):
    site.define("job", site.gate())  # the worker of a one-off might come to the end of its time between the two
    site.reach(site.api.run("job"), "running")
    first = site.submit("chmod 0 /dev/stdout; umask 077; cd /; cat", env={"A": "leak"}, stdin="secret")
    second = site.api.submit('echo "$A"; umask; pwd; cat', cwd=site.dir / "bin")
    site.make_workers_patient()
    site.settle()
    site.release()
    assert site.wait(second).ts_id == site.wait(first).ts_id
    assert site.api.output(second).decode() == f"\n0022\n{site.dir}/bin\n"


def test_late_output_of_one_run_is_not_taken_for_the_next_ones(site):
    site.submit(f"({site.gate()}; echo late; touch said) &")
    second = site.submit("touch gate; until [ -e said ]; do sleep 0.01; done; echo mine")
    site.wait(second)
    assert site.api.output(second) == b"mine\n"


def test_a_long_run_holds_up_no_short_one_while_a_slot_is_free(site):
    site.cli("queue", "default", "--slots", 2)
    ids, long = with_one_in_the_middle(site, site.gate())
    site.api.wait_all([run for run in ids if run != long], timeout=PATIENCE)
    site.reach(long, "running")
    assert sorted(ledger(site)) == [run for run in ids if run != long]


def test_a_cancel_stops_only_its_own_run(site):
    ids, long = with_one_in_the_middle(site, site.gate())
    site.reach(long, "running")
    site.api.cancel(long)
    site.drain()
    assert (site.state(long), ledger(site)) == ("cancelled", [run for run in ids if run != long])


def test_a_killed_carrier_loses_only_the_run_in_progress(site):
    ids, fatal = with_one_in_the_middle(site, "kill -9 $PPID")
    until(lambda: site.api.get(fatal).ended_at or site.tick(code=None) is None)
    site.drain()
    assert [run.id for run in site.runs() if run.state != "succeeded"] == [fatal]
    assert (site.state(fatal), ledger(site)) == ("lost", [run for run in ids if run != fatal])


def test_a_carrier_gives_way_to_a_pause(site):
    ids, long = with_one_in_the_middle(site, site.gate())
    site.reach(long, "running")
    site.api.pause(queue="default")
    site.release()
    site.wait(long)
    site.quiet()
    assert ledger(site) == [run for run in ids if run < long]


def test_a_carrier_gives_way_to_fewer_slots(site):
    site.cli("queue", "default", "--slots", 2)
    blockers = [site.block("one"), site.block("two")]
    ids = quick(site, 20)
    site.cli("queue", "default", "--slots", 1)
    site.settle()
    site.release("one")
    site.wait(blockers[0])
    site.settle()
    assert ledger(site) == []
    site.release("two")
    site.drain()
    assert ledger(site) == ids


def test_a_scheduled_job_wait_thingly_for_the_run_in_progress(site):
    site.define("nightly", NOTE, cron="@yearly")
    ids, long = with_one_in_the_middle(site, site.gate())
    site.reach(long, "running")
    with site.session():
        Job.update(next_due=1).execute()
    site.tick()
    scheduled = site.api.get("nightly").id
    site.reach(scheduled, "queued")
    site.release()
    site.drain()
    assert ledger(site) == [scheduled if run == long else run for run in ids]


def test_the_steps_of_a_chain_share_a_worker(site):
    steps = {f"s{n}": {"command": "true", "after": [f"s{n - 1}"] if n else []} for n in range(20)}
    site.define("line", steps=steps)
    site.make_workers_patient()
    run = site.wait(site.api.run("line"))
    assert run.state == "succeeded"
    assert len({step.ts_id for step in run.steps}) < 10
    assert "[line-steps#2+]" in site.ts("-l")


def test_a_worker_that_was_killed_while_it_waited_for_more_is_replaced(site):
    site.make_workers_patient()
    site.wait(first := site.submit(NOTE))
    site.settle()
    (worker,) = site.processes("worker")
    worker.suspend()
    second = site.submit(NOTE)
    site.reach(second, "queued")
    kill([worker])
    assert (site.wait(second).state, ledger(site)) == ("succeeded", [first, second])


def test_named_jobs_wait_in_the_line_of_ts_up_to_the_first_run_that_cannot(site):
    site.block()
    for name in "abc":
        site.define(name, NOTE, priority=ord("c") - ord(name))
    a, b, c = (site.api.run(name) for name in "abc")
    until(lambda: all(f"[{name}#{run}]" in site.ts("-l") for name, run in zip("abc", (a, b, c), strict=True)))
    one_off = site.submit(NOTE, priority=1)
    site.reach(c, "pending")
    assert [site.state(run) for run in (a, b, one_off)] == ["queued", "queued", "pending"]
    site.release()
    site.drain()
    assert ledger(site) == [a, b, one_off, c]


def test_a_chain_under_way_goes_ahead_of_waiting_jobs_without_their_being_enqueued_anew(rig):
    rig.api.define(
        "line", steps={"a": "true", "b": {"command": "true", "after": "a"}, "c": {"command": "true", "after": "b"}}
    )
    rig.api.define("other", "true")
    chain = rig.api.run("line")
    rig.cycle()
    other = rig.api.run("other")
    rig.cycle()
    with rig.session():
        token = Run.get_by_id(other).token
    rig.finish(rig.running()[0])
    rig.finish(rig.running()[0])
    with rig.session():
        assert Run.get_by_id(other).token == token
    rig.drain()
    assert rig.started == [*(step.run for step in rig.api.get(chain).steps), other]


def test_priority_holds_when_the_carrier_that_was_counted_on_leaves(site):
    site.define("low", "echo low >> order")
    site.reach(site.submit(f"{site.gate()}; sleep 999 &"), "running")  # a carrier leaves after a run like this one
    site.reach(site.api.run("low"), "queued")
    site.submit("echo urgent >> order", priority=9)
    until(lambda: site.api.get("low").state == "pending")
    site.settle()
    site.release()
    until(lambda: len(site.lines("order")) == 2)
    assert site.lines("order") == ["urgent", "low"]


def test_more_slots_than_one_call_enqueues_all_fill(site):
    slots = ts.MOST_IN_ONE_CALL + 6
    site.api.set_slots("default", slots)
    site.api.submit_many(["echo x >> started; exec sleep 999"] * slots, cwd=site.dir)
    until(lambda: len(site.lines("started")) == slots)
    until(lambda: len(site.processes("worker")) == slots)


def test_a_running_batch_can_be_cancelled_on_a_server(make_site, server):
    site = make_site(db=server.new_url()).open()
    for name in ("one", "two", "three"):
        ids = site.api.submit_many(["true"] * 2000, batch=name)
        site.wait(ids[100])
        site.api.cancel_many(batch=name)
        site.api.wait_all(ids, timeout=PATIENCE)
    assert site.lines("home/errors.log") == []
