"""Locks, windows and rates, and the slot that a chain keeps. The rig's clock begins on a Monday at 12:00:30 UTC."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

import tsbridge
from tests.support.chain_driver import written
from tests.support.harness import until
from tests.support.scheduling import HOUR, define, tick_at
from tsbridge.db.fields import db
from tsbridge.jobs import windows
from tsbridge.scheduler import idle


def why(rig, run):
    return next(each.why for each in rig.api.status().waiting if each.id == run)


@pytest.fixture
def queues(rig):
    for name in "abc":
        rig.api.set_slots(name, 1)


def test_a_lock_spans_queues_and_retry_delays_and_holds_up_nobody_else(rig, queues):
    first = rig.api.submit("true", lock="disk", queue="a", retries=1, retry_delay="1m")
    rig.cycle()
    second, free = rig.api.submit("true", lock=["tape", "Disk"], queue="b"), rig.api.submit("true", queue="b")
    assert rig.running() == [first, free]
    rig.finish(first, 1)
    rig.finish(free)
    assert (rig.running(), why(rig, second)) == ([], f"needs the lock disk, behind run {first} (one-off)")
    rig.advance(60)
    rig.finish(first)
    assert rig.running() == [second]


def test_frequent_runs_do_not_starve_one_that_needs_both_their_locks(rig, queues):
    def frequent(name):
        return rig.api.submit("true", lock=name, queue=name, priority=9)

    a, b = frequent("a"), frequent("b")
    rig.cycle()
    rare = rig.api.submit("true", lock=["a", "b"], queue="c")
    rig.cycle()
    later = [frequent("a"), frequent("b")]
    rig.finish(b)
    assert rig.running() == [a, later[1]]  # so far it waits for `a` alone, and holds up nobody
    later.append(frequent("b"))
    rig.finish(a)
    rig.finish(later[1])
    assert rig.running() == [rare]


@pytest.mark.parametrize("how", ["cancel", "pause", "deadline"])
def test_a_lock_that_is_kept_for_a_run_that_cannot_use_it_goes_on(rig, queues, how):
    holder = rig.api.submit("true", lock="disk", queue="a")
    rig.cycle()
    first, second = (rig.api.submit("true", lock="disk", queue=q, deadline=d) for q, d in (("b", "1m"), ("c", "1h")))
    in_the_way = rig.api.submit("true", queue="b")
    rig.cycle()
    rig.finish(holder)
    assert rig.running() == [in_the_way]
    if how == "cancel":
        rig.api.cancel(first)
    elif how == "pause":
        rig.api.pause(queue="b")
    rig.tick(rig.now + (60 if how == "deadline" else 1))
    assert rig.running() == [in_the_way, second]


def test_a_chain_has_the_locks_of_its_jobs_until_it_has_cleaned_up(driver, queues):
    driver.api.define("leaf", "true", lock="disk")
    driver.api.define("inner", steps={"x": {"job": "leaf"}})
    driver.api.define("twin", "true", lock="disk")
    steps = {"a": {}, "b": {"job": "inner", "after": "a"}, "c": {"job": "twin", "after": "a"}, "z": {"cleans_up": "a"}}
    driver.run(steps)
    driver.rig.cycle()
    driver.api.submit("true", lock="disk", queue="a")
    order = []
    while running := driver.running():
        order.append(running)
        driver.finish(running[0])
    assert order == [["a"], ["x"], ["c"], ["z"], [None]]


@pytest.mark.parametrize(
    ("window", "now", "opens", "closes"),
    [
        ("22:00-06:00", "03-02 12:00", "03-02 22:00", "03-03 06:00"),
        ("22:00-06:00", "03-03 05:59", "03-02 22:00", "03-03 06:00"),
        ("22:00-06:00", "03-03 06:00", "03-03 22:00", "03-04 06:00"),
        (" Mon-Fri\t18:00 - 8:00", "03-07 07:00", "03-06 18:00", "03-07 08:00"),
        ("mon-fri 18:00-08:00", "03-07 09:00", "03-09 18:00", "03-10 08:00"),
        ("fri-mon", "03-03 09:00", "03-06 00:00", "03-07 00:00"),
        (["sat,sun 20:00-24:00", "wed 01:00-02:00"], "03-02 12:00", "03-04 01:00", "03-04 02:00"),
        ("sun 02:10-02:50", "03-23 12:00", "04-05 02:10", "04-05 02:50"),  # the clocks skip it on 03-29
    ],
)
def test_when_a_window_is_open(window, now, opens, closes):
    zone = ZoneInfo("Europe/Amsterdam")
    now, opens, closes = (datetime.fromisoformat(f"2026-{each}").replace(tzinfo=zone) for each in (now, opens, closes))
    assert windows.next_stretch(windows.load(window), zone, now.timestamp()) == (opens.timestamp(), closes.timestamp())


def test_each_attempt_waits_for_its_window_and_is_not_overdue(rig):
    due = define(rig, cron="0 13 * * *", window="22:00-23:00", retries=1, retry_delay="2h")
    tick_at(rig, due, due + 8 * HOUR)
    (run,) = [each.id for each in rig.runs()]
    assert why(rig, run).startswith("its window opens in 59m")
    assert rig.api.status().ok
    assert [each.waits_for for each in rig.api.forecast(until="2h").runs] == ["its window"]
    tick_at(rig, due + 9 * HOUR)
    assert rig.command(run).deadline == due + 10 * HOUR
    rig.finish(run, 1)
    tick_at(rig, due + 12 * HOUR)
    assert (rig.running(), rig.alerts()) == ([], [])
    forced = rig.api.run("job", force=True)
    assert rig.running() == [forced]


def test_a_chain_begins_only_in_its_window_and_then_finishes(driver):
    rig = driver.rig
    blocker = rig.api.submit("true")
    rig.cycle()
    driver.run({"a": {}, "b": {"after": "a"}}, slots=1, window="12:00-13:00", tz="UTC")
    rig.cycle()
    rig.advance(2 * HOUR)
    rig.finish(blocker)
    assert driver.running() == []
    rig.advance(22 * HOUR)
    assert driver.running() == ["a"]
    rig.advance(2 * HOUR)
    assert driver.drain() == ["a", "b"]


def test_waiting_for_a_window_leaves_the_tick_idle(rig):
    rig.api.submit_many(["true"] * 5, window="22:00-23:00", tz="UTC")
    rig.tick()
    rig.advance(60)
    assert idle.tick(rig.home) is not None


def test_no_stretch_has_more_starts_than_the_rate_whatever_happens(rig):
    rig.api.set_queue("default", slots=4, rate=["2/m", "5/h"])
    runs = rig.api.submit_many(["true"] * 11, retries=1, retry_delay="0s")
    assert rig.running() == runs[:2]
    assert why(rig, runs[2]).startswith("the queue default is at its rate of 2/m for 1m")
    rig.finish(runs[0], 1)
    rig.power_off()
    for minute in range(180):
        rig.tick(rig.now + 61)
        if minute > 5:
            rig.drain()
    starts = [work.started for what, work in rig.events if what == "start"]
    assert len(starts) == 13
    assert all(later - earlier >= 60 for earlier, later in zip(starts, starts[2:], strict=False))
    assert all(later - earlier >= 3600 for earlier, later in zip(starts, starts[5:], strict=False))
    assert rig.api.status().ok


def test_a_rate_holds_on_the_real_ts(any_site):
    any_site.cli("queue", "default", "--slots", 2, "--rate", "10/s")
    any_site.api.submit_many(["true"] * 25)
    any_site.drain()
    starts = sorted(run.started_at.timestamp() for run in any_site.runs())
    assert min(later - earlier for earlier, later in zip(starts, starts[10:], strict=False)) >= 1


def test_a_lock_holds_on_the_real_ts(any_site):
    any_site.api.set_slots("default", 3)
    any_site.api.submit_many(["mkdir held && sleep 0.02 && rmdir held"] * 12, lock="disk", cwd=any_site.dir)
    any_site.drain()
    assert {run.state for run in any_site.runs()} == {"succeeded"}


def test_a_rate_never_holds_back_a_clean_up(driver):
    driver.api.set_queue("default", rate="1/d")
    driver.run({"stop": {}, "start": {"cleans_up": "stop"}})
    driver.rig.cycle()
    driver.api.submit("true")
    assert driver.drain() == ["stop", "start"]


def test_a_chain_keeps_its_slot_through_a_retry_delay(driver):
    rig = driver.rig
    copy = {"after": "stop", "retries": 1, "retry_delay": "1m"}
    chain = driver.run({"stop": {}, "copy": copy, "start": {"after": "copy", "cleans_up": "stop"}}, slots=1)
    rig.cycle()
    rig.api.define("urgent", "true", priority=9)
    urgent, _ = rig.api.run("urgent"), rig.api.submit("true")
    driver.finish("stop")
    driver.finish("copy", code=1)
    assert (driver.running(), f"kept for the clean-up of run {chain}" in why(rig, urgent)) == ([], True)
    rig.advance(60)
    assert driver.drain() == ["copy", "start", None, None]


def test_a_step_waits_until_its_clean_up_has_a_slot(driver, queues):
    rig = driver.rig
    batch = rig.api.submit_many(["true"] * 3, queue="a")
    rig.cycle()
    driver.run({"stop": {}, "start": {"cleans_up": "stop", "queue": "a"}})
    assert driver.running() == [None]
    rig.finish(batch[0])
    assert driver.running() == ["stop"]
    assert driver.drain() == ["stop", "start", None, None]


def test_a_kept_slot_does_not_shut_out_a_run_that_the_chain_waits_for(driver):
    driver.api.define("inner", steps=written(x={}))
    driver.run({"stop": {}, "work": {"job": "inner", "after": "stop"}, "start": {"cleans_up": "stop"}}, slots=1)
    driver.rig.cycle()
    driver.api.run("inner")
    assert driver.drain() == ["stop", "x", "x", "start"]


@pytest.mark.parametrize("keys", [{"lock": "disk"}, {"window": "22:00-23:00", "tz": "UTC"}, {"queue": "slow"}])
def test_a_cycle_does_the_same_work_however_many_wait(rig, keys):
    rig.api.set_slots("default", 2)
    rig.api.set_queue("slow", slots=2, rate="1/h")
    rig.api.submit("true", **keys)

    def steps_of_the_database(count):
        rig.api.submit_many(["true"] * count, **keys)
        rig.cycle()
        steps = []
        with rig.session():
            db.connection().set_progress_handler(lambda: steps.append(1), 10)
            rig.scheduler.run_cycle(force_poll=True)
            db.connection().set_progress_handler(None, 0)
        return len(steps)

    few = steps_of_the_database(50)
    assert steps_of_the_database(3000) < 1.5 * few


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[jobs.a]\ncommand = "x"\nwindow = "10pm-6am"', 'jobs.a.window: .* like "22:00-06:00"'),
        ('[jobs.a]\ncommand = "x"\nwindow = "22:00-22:00"', "closes when it opens"),
        ('[jobs.a]\ncommand = "x"\nlock = "my disk"', "jobs.a.lock: .* not a lock's name"),
        ('[queues.q]\nrate = "10 per second"', 'queues.q.rate: .* like "10/s"'),
        ("[queues.q]\nrate = 10", 'like "10/s"'),
        ('[queues.q]\nrate = "0/s"', "from 1 to 1,000,000"),
    ],
)
def test_what_cannot_be_read_is_refused(rig, text, message):
    with pytest.raises(tsbridge.InvalidInput, match=message):
        rig.api.apply_text(text)


@pytest.mark.parametrize(("deadline", "count"), [("1h", 1), ("11h", 0)])
def test_check_warns_of_a_job_that_can_never_start(rig, deadline, count):
    text = f'[jobs.a]\ncommand = "true"\ncron = "0 12 * * *"\nwindow = "22:00-06:00"\ndeadline = "{deadline}"'
    assert sum("can never start" in warning for warning in rig.api.check_text(text).warnings) == count


def test_a_wait_for_the_commands_own_lock_is_refused(site):
    site.api.set_slots("default", 2)
    run = site.submit("tsbridge submit --wait --lock disk true", lock="disk", env={"PATH": site.env["PATH"]})
    assert until(lambda: site.api.get(run).exit_code) == 2
    assert b"needs the lock disk" in site.api.output(run)
