"""No pile of waiting runs stalls the scheduler, and no run waits needlessly. `test_growth` has the costs."""

import pytest

from tests.support.harness import until
from tests.support.rig import use_small_sizes
from tests.support.scheduling import DAY, HOUR, define
from tsbridge import sizes
from tsbridge.db.models import Run


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    use_small_sizes(monkeypatch, 3)


def fill_inbox(home, count):
    """Return the pattern of its files."""
    (home.dir / "inbox").mkdir(exist_ok=True)
    for number in range(count):
        (home.dir / "inbox" / f"{number:05}").write_text("data")
    return str(home.dir / "inbox" / "*")


def stored_waits(rig, job):
    with rig.session():
        return [run.waits for run in Run.select().where(Run.job == job, Run.state == "pending").order_by(Run.id)]


def test_files_wait_behind_the_first_one_while_another_run_has_their_lock(rig):
    rig.api.set_slots("default", 2)
    holder = rig.api.submit("true", lock="disk")
    rig.api.define("load", "true", on_file=fill_inbox(rig, 10), settle="0s", lock="disk")
    rig.tick()
    other = rig.api.submit("true")
    assert rig.running() == [holder, other]
    assert stored_waits(rig, "load") == ["lock"] + ["overlap"] * 9
    rig.drain()
    assert rig.started[2:] == [run.id for run in rig.runs("load")]


@pytest.mark.parametrize("obstacle", ["window", "pause"])
def test_a_forced_run_passes_the_runs_that_wait_for_what_it_ignores(rig, obstacle):
    rig.api.define("job", "true", **({"window": "20:00-21:00", "tz": "UTC"} if obstacle == "window" else {}))
    if obstacle == "pause":
        rig.api.pause("job")
    for _ in range(8):
        rig.api.run("job")
    forced = [rig.api.run("job", force=True) for _ in range(2)]
    rig.drain()
    assert rig.started == forced
    assert stored_waits(rig, "job") == [obstacle] + ["overlap"] * 7


def test_a_step_passes_the_runs_of_its_job_that_wait_for_the_lock_of_its_chain(rig):
    rig.api.set_slots("default", 2)
    rig.api.define("dump", "true", lock="disk")
    rig.api.define("chain", steps={"first": {"command": "true"}, "dump": {"job": "dump", "after": "first"}})
    chain = rig.api.run("chain")
    (first,) = rig.running()
    own = [rig.api.run("dump") for _ in range(8)]
    rig.finish(first)
    rig.finish(*rig.running())
    assert rig.state(chain) == "succeeded"
    assert rig.running() == own[:1]


def test_runs_behind_one_that_waits_for_its_window_are_neither_late_nor_a_backlog(rig, monkeypatch):
    monkeypatch.setattr(sizes, "WAITING_DUE_TIMES", 100)
    first = define(rig, window="06:00-07:00", warn_after="30m")
    for hour in range(18):
        rig.tick(first + hour * HOUR)
        assert rig.api.status().ok
    while rig.running():
        rig.advance(60)
        rig.tick()
        rig.finish(*rig.running())
    assert len(rig.started) == 18
    assert rig.alerts() == []


def test_one_offs_that_are_retried_together_follow_each_other_at_once(rig):
    runs = [rig.api.submit("true", batch="steps")]
    for _ in range(2):
        runs.append(rig.api.submit("true", batch="steps", after=runs[-1]))
    rig.finish(runs[0], code=1)
    retries = rig.api.retry_many(batch="steps")
    assert rig.running() == retries[:1]
    assert rig.api.get(retries[1]).reason == f"it waits for run {retries[0]}"
    rig.drain()
    assert rig.started[1:] == retries


def test_what_follows_a_cancelled_pile_is_missed_at_once(rig):
    pile = rig.api.submit_many(["true"] * 10, batch="pile", at="1h")
    followers = [rig.api.submit("true", after=work) for work in ("pile", *pile)]
    rig.cycle()
    rig.api.cancel_many(batch="pile")
    rig.cycle()
    assert {rig.state(run) for run in followers} == {"missed"}


def test_cycles_rest_while_many_commands_are_slow_to_stop(rig):
    rig.obeys_stops = False
    rig.api.set_slots("default", 5)
    runs = rig.api.submit_many(["true"] * 5, batch="slow")
    rig.api.define("job", "true")
    waiting = rig.api.run("job")
    assert rig.running() == runs
    rig.api.cancel_many([*runs, waiting])
    assert rig.running() == runs
    assert rig.state(waiting) == "cancelled"


def test_more_slots_let_more_due_times_of_a_job_run_at_once(rig):
    first = define(rig, overlap="allow", catch_up="all")
    rig.tick(first + 2 * HOUR)
    assert len(rig.running()) == 1
    rig.api.set_slots("default", 3)
    assert len(rig.running()) == 3


def test_a_job_gets_its_lock_between_the_runs_of_piles_that_have_it_too(rig):
    for name in ("etl", "sync", "backup"):
        define(rig, name, cron="@daily", lock="disk")
    for name in ("etl", "sync"):
        rig.api.backfill(name, "2026-02-01", "2026-02-10")
    rig.api.set_slots("default", 3)
    rig.cycle()
    backup = rig.api.run("backup")
    while rig.running():
        rig.advance(1)
        rig.finish(*rig.running())
    assert rig.started.index(backup) == 2


def test_a_lock_is_not_kept_for_runs_that_wait_for_a_rate(rig):
    rig.api.set_queue("mail", rate="1/d")
    mails = rig.api.submit_many(["true"] * 8, queue="mail", lock="disk")
    assert rig.running() == mails[:1]
    other = rig.api.submit("true", lock="disk")
    rig.finish(mails[0])
    assert rig.running() == [other]
    rig.finish(other)
    rig.advance(DAY + 1)
    assert rig.running() == mails[1:2]


def test_a_kept_lock_is_given_up_when_another_run_uses_up_the_rate(rig):
    rig.api.set_queue("mail", rate="1/d")
    tape = rig.api.submit("true", lock="tape")
    rig.api.submit("true", queue="mail", lock=["disk", "tape"])
    rig.api.set_slots("default", 3)
    disk = rig.api.submit("true", lock="disk", priority=1)
    assert rig.running() == [disk, tape]
    other = rig.api.submit("true", lock="disk")
    rig.finish(disk)
    assert rig.running() == [tape]
    mail = rig.api.submit("true", queue="mail")
    assert rig.running() == [tape, mail, other]


COLD_BACKUP = {
    "stop": {"command": "true"},
    "copy": {"command": "true", "after": "stop", "queue": "side"},
    "start": {"command": "true", "cleans_up": "stop", "after": "copy"},
}


def running_steps(rig):
    return [rig.api.get(run).step for run in rig.running()]


def test_a_chain_with_no_clean_up_does_not_take_a_kept_slot(rig):
    rig.api.set_slots("side", 2)
    rig.api.define("backup", steps=COLD_BACKUP)
    rig.api.define("etl", steps={"a": {"command": "true", "queue": "side"}, "b": {"command": "true", "after": "a"}})
    rig.api.run("etl")
    (a,) = rig.running()
    rig.api.run("backup")
    rig.finish(rig.running()[1])
    rig.finish(a)
    assert running_steps(rig) == ["copy"]
    rig.finish(*rig.running())
    assert running_steps(rig) == ["start"]
    rig.finish(*rig.running())
    assert running_steps(rig) == ["b"]


def test_a_chain_that_the_keeper_of_a_slot_waits_for_may_use_that_slot(rig):
    rig.api.set_slots("side", 2)
    rig.api.define("etl", steps={"a": {"command": "true", "queue": "side"}, "b": {"command": "true", "after": "a"}})
    rig.api.define("backup", steps=COLD_BACKUP | {"copy": {"job": "etl", "after": "stop"}})
    runs = [rig.api.run("etl")]
    (a,) = rig.running()
    runs.append(rig.api.run("backup"))
    stop = rig.running()[1]
    runs.append(rig.api.submit("true", priority=5))
    rig.finish(a)
    rig.finish(stop)
    rig.drain()
    assert {rig.state(run) for run in runs} == {"succeeded"}
    assert rig.started[-1] == runs[-1]


def test_runs_with_a_window_go_by_the_clock_as_it_is_now(rig):
    rig.api.define("job", "true", window="20:00-21:00", tz="UTC")
    runs = [rig.api.run("job"), rig.api.submit("true", window="20:00-21:00", tz="UTC")]
    today = rig.now
    rig.tick()
    rig.tick(today + 365 * DAY)
    rig.tick(today + 60)
    rig.tick(today + 8 * HOUR)
    rig.drain()
    assert rig.started == runs


def test_files_back_fills_and_followers_share_a_worker_but_a_scheduled_run_does_not(rig):
    rig.api.define("load", "true", on_file=fill_inbox(rig, 5), settle="0s")
    rig.api.define("index", "true", after="load")
    due = define(rig, "etl", cron="@daily")
    rig.api.backfill("etl", "2026-02-20", "2026-02-24")
    rig.tick()
    rig.drain()
    assert len(rig.started) == 15
    assert len({run.ts_id for run in rig.runs()}) == 1
    rig.tick(due)
    assert len({run.ts_id for run in rig.runs()}) == 2


def test_a_pile_of_files_behind_a_lock_holds_up_nothing_on_the_real_ts(site):
    site.api.set_slots("default", 2)
    site.block(lock="disk")
    site.define("load", "true", on_file=fill_inbox(site, 3000), settle="0s", lock="disk")
    for _ in range(3):
        site.tick()
    assert site.wait(site.submit("true")).state == "succeeded"
    until(lambda: not site.processes("background"))
    assert site.api.status().waiting_count == 3000
