"""Work that is not getting done is reported, whatever the cause."""

from datetime import UTC, datetime

import pytest

from tsbridge.cli.look import dashboard
from tsbridge.db.access import host_named
from tsbridge.db.alert_models import Alert
from tsbridge.db.models import Hold, HoldKind, Host, Job, Queue, Run
from tsbridge.monitor.alerts.folding import DAY, HOUR
from tsbridge.monitor.health import verdict as health
from tsbridge.runner.tickets import NOT_WANTED, TIMED_OUT
from tsbridge.scheduler import idle
from tsbridge.scheduler.triggers import due
from tsbridge.spoolers.protocol import BEHIND_PLAIN_TS, SpoolerEntry

MINUTE = 60


def daily(rig, name, after, **keys):
    """Define a job that is due each day, first this many seconds from now."""
    time = datetime.fromtimestamp(rig.now + after, UTC)
    rig.api.define(name, "work", cron=f"{time.minute} {time.hour} * * *", tz="UTC", **keys)


def tick_after(rig, *waits):
    for wait in waits:
        rig.advance(wait)
        rig.tick()


def latest(rig, job):
    return next(iter(rig.api.history(job, limit=1))).id


def verdict(rig):
    with rig.session() as host:
        return health.assess(rig.home, host, rig.now)


def kinds(rig):
    return [alert["kind"] for alert in rig.alerts()]


@pytest.fixture(autouse=True)
def on_the_minute(request):
    if "rig" in request.fixturenames:
        rig = request.getfixturevalue("rig")
        tick_after(rig, MINUTE - rig.now % MINUTE)


@pytest.mark.parametrize("overlap", ["queue", "merge"])
def test_a_hung_job_with_the_only_slot_is_one_cause_with_one_alert_and_one_recovery(rig, overlap):
    daily(rig, "hangs", MINUTE, overlap=overlap)
    daily(rig, "backup", 30 * MINUTE, overlap=overlap)
    tick_after(rig, MINUTE, 29 * MINUTE, 30 * MINUTE)
    hung, backup = latest(rig, "hangs"), latest(rig, "backup")
    assert verdict(rig).ok
    assert f"behind run {hung} (hangs)" in rig.api.status().waiting[0].why

    tick_after(rig, MINUTE, HOUR, 8 * HOUR)
    (alert,) = rig.alerts()
    assert (alert["kind"], alert["run"], alert["waiting"]) == ("overdue", hung, [backup])
    assert f"run {hung} (hangs) has run for 1h" in alert["title"]
    assert f"tsbridge cancel {hung}" in alert["body"]
    (line,) = verdict(rig).lines
    assert "Behind it: backup" in line
    assert not rig.api.status().ok

    rig.finish(hung)
    tick_after(rig, MINUTE)
    assert (kinds(rig), verdict(rig).ok) == (["overdue", "recovery"], True)


def test_what_stays_overdue_is_told_again_each_day(rig):
    daily(rig, "hangs", MINUTE)
    tick_after(rig, MINUTE, *[6 * HOUR] * 9)
    assert kinds(rig) == ["overdue"] * 3
    assert "still overdue" in rig.alerts()[-1]["title"]


def test_a_victim_that_is_late_first_names_the_run_in_its_way_and_that_is_not_told_twice(rig):
    daily(rig, "hangs", MINUTE)
    daily(rig, "urgent", 2 * MINUTE, warn_after="10m")
    tick_after(rig, MINUTE, MINUTE, 10 * MINUTE, 2 * HOUR)
    assert [(alert["kind"], alert["job"]) for alert in rig.alerts()] == [("overdue", "hangs")]


def test_two_hung_jobs_are_two_causes(rig):
    rig.api.set_slots("default", 2)
    daily(rig, "one", MINUTE)
    daily(rig, "two", MINUTE)
    tick_after(rig, MINUTE, HOUR)
    assert sorted(alert["job"] for alert in rig.alerts()) == ["one", "two"]


def test_an_hourly_job_may_wait_behind_the_backup_and_keeps_its_own_short_limit(rig):
    daily(rig, "backup", 30 * MINUTE, warn_after="3h")
    rig.api.define("sync", "work", cron=f"{datetime.fromtimestamp(rig.now, UTC).minute} * * * *", tz="UTC")
    tick_after(rig, 30 * MINUTE, 30 * MINUTE, HOUR, 30 * MINUTE)
    rig.drain()
    assert kinds(rig) == []
    tick_after(rig, 30 * MINUTE, 16 * MINUTE)
    assert kinds(rig) == ["overdue"]


def test_a_scheduled_run_may_wait_for_a_lock_whose_holder_is_within_its_limit(rig):
    rig.api.set_slots("default", 2)
    daily(rig, "prune", MINUTE, lock="disk", warn_after="5h")
    daily(rig, "backup", 2 * MINUTE, lock="disk")
    tick_after(rig, MINUTE, MINUTE, 90 * MINUTE, 3 * HOUR)
    assert kinds(rig) == []
    tick_after(rig, 30 * MINUTE)
    assert [alert["job"] for alert in rig.alerts()] == ["prune"]


@pytest.mark.parametrize("work", [{"command": "work"}, {"steps": {"a": "work"}}])
def test_a_written_limit_counts_from_the_opening_of_the_window_whatever_is_edited(rig, work):
    rig.api.define("job", **work, window="22:00-06:00", tz="UTC", warn_after="10m")
    rig.api.run("job")
    for hour in range(9):
        tick_after(rig, HOUR)
        rig.api.set("job", description=str(hour))
    tick_after(rig, 59 * MINUTE, 9 * MINUTE)
    assert (len(rig.running()), kinds(rig)) == (1, [])
    tick_after(rig, MINUTE)
    assert kinds(rig) == ["overdue"]


def test_a_window_that_is_forced_puts_nothing_off(rig):
    rig.api.define("job", "work", window="22:00-06:00", tz="UTC", warn_after="10m")
    rig.api.run("job", force=True)
    tick_after(rig, 0, 10 * MINUTE)
    assert kinds(rig) == ["overdue"]


def test_another_runs_window_puts_nothing_off(rig):
    daily(
        rig, "weekly", MINUTE, lock="disk", window="mon 12:00-12:10", retries=1, retry_delay="20m", warn_after="never"
    )
    rig.api.define("hourly", "work", cron="@hourly", lock="disk", warn_after="2h")
    tick_after(rig, MINUTE)
    rig.finish(holder := latest(rig, "weekly"), 1)
    tick_after(rig, 58 * MINUTE, 119 * MINUTE)
    assert kinds(rig) == []
    tick_after(rig, MINUTE)
    (alert,) = rig.alerts()
    assert f"run {holder} (weekly)" in alert["title"] and "the lock disk" in alert["title"]


def test_a_run_that_finds_no_slot_in_its_window_is_overdue(rig):
    rig.api.submit("serve", warn_after="never")
    daily(rig, "job", MINUTE, window="13:00-14:00", warn_after="3h")
    tick_after(rig, 0, MINUTE, HOUR, HOUR, 117 * MINUTE)
    assert kinds(rig) == []
    tick_after(rig, MINUTE)
    assert kinds(rig) == ["overdue"]


@pytest.mark.parametrize("is_chain", [False, True])
def test_a_job_whose_every_attempt_fails_is_overdue_by_morning(rig, is_chain):
    rig.api.define("job", **{"steps": {"a": "work"}} if is_chain else {"command": "work"}, retries=50)
    rig.api.run("job")
    rig.finish(*rig.running(), 1)
    began = rig.now
    while not rig.alerts():
        tick_after(rig, min(HOUR, 30 * 2 ** (rig.api.get("job").attempt - 2)))
        rig.finish(*rig.running(), 1)
    assert (kinds(rig), 7 * HOUR <= rig.now - began < 8 * HOUR) == (["overdue"], True)
    assert "retrying (attempt" in "".join(dashboard.lines(rig.api.status(), 40))


def test_a_written_limit_starts_when_a_pause_ends(rig):
    rig.api.pause(queue="default", duration="5h")
    rig.api.submit("work", warn_after="10m")
    tick_after(rig, 0, HOUR, 4 * HOUR, 9 * MINUTE)
    assert kinds(rig) == []
    tick_after(rig, MINUTE)
    assert kinds(rig) == ["overdue"]


def test_a_written_limit_starts_when_the_rate_lets_the_run_start(rig):
    rig.api.set_queue("default", rate="1/h")
    for _ in range(3):
        rig.api.submit("work", warn_after="10m")
    for _ in range(2):
        rig.drain()
        tick_after(rig, 30 * MINUTE, 31 * MINUTE, 9 * MINUTE)
    assert kinds(rig) == []
    tick_after(rig, MINUTE)
    assert kinds(rig) == ["overdue"]


def test_a_short_pause_puts_lateness_off_by_its_own_length_and_does_not_undo_it(rig):
    rig.api.submit("serve", warn_after="never")
    run = rig.api.submit("work", warn_after="30m")
    tick_after(rig, 0, 20 * MINUTE)
    for overdue in ([], [run], [run]):
        rig.api.pause(queue="default", duration="1m")
        tick_after(rig, 10 * MINUTE)
        assert rig.api.status().overdue == overdue
    assert f"overdue: run {run} (one-off) has waited" in rig.alerts()[0]["title"]


def test_a_wait_for_another_job_and_one_for_a_lock_are_two_causes(rig):
    rig.api.set_slots("default", 3)
    rig.api.define("load", "work")
    rig.api.define("report", "work", cron="2 12 * * *", tz="UTC", after="load")
    rig.api.submit("work", lock="disk", warn_after="9h")
    daily(rig, "pay", 2 * HOUR, lock="disk", warn_after="10m")
    tick_after(rig, MINUTE, 119 * MINUTE, 10 * MINUTE)
    assert [alert["title"].split()[6] for alert in rig.alerts()] == ["(report)", "(pay)"]


def test_the_retry_delay_of_an_item_stops_the_clock_of_its_list(rig):
    rig.api.define("each", "work", for_each="list", retries=1, retry_delay="2h", warn_after="1h")
    rig.api.run("each")
    rig.list_items(*rig.running(), "a")
    rig.finish(*rig.running(), 1)
    tick_after(rig, 90 * MINUTE)
    assert (kinds(rig), rig.api.status().jobs[0].attempt) == ([], 2)


def test_a_job_that_is_due_faster_than_its_rate_raises_no_alert_with_each_start(rig):
    rig.api.set_queue("default", rate="1/2h")
    rig.api.define("job", "work", cron="@hourly", warn_after="30m")
    for _ in range(8):
        tick_after(rig, 61 * MINUTE)
        rig.drain()
    assert kinds(rig) == []


def test_a_run_far_back_in_its_line_is_judged_too(rig):
    rig.api.submit_many(["work"] * 50, warn_after="1h")
    urgent = rig.api.submit("work", warn_after="10m")
    tick_after(rig, 0, 10 * MINUTE)
    assert rig.api.status().overdue == [urgent]


def test_a_delay_that_a_suspend_has_outlasted_is_no_alarm(rig):
    rig.finish(rig.api.submit("work", retries=1), 1)
    rig.advance(HOUR)
    assert verdict(rig).overdue == []
    rig.tick()
    assert kinds(rig) == []


def test_nor_is_a_run_that_the_tick_has_only_just_handed_over(rig):
    rig.api.submit("work")
    tick_after(rig, HOUR)
    assert kinds(rig) == []


def test_jobs_that_one_pause_makes_stale_have_one_alert_and_one_recovery(rig):
    for number in range(60):
        rig.api.define(f"job{number}", "work", stale_after=f"{60 + number}m")
    rig.api.pause(all=True)
    tick_after(rig, 70 * MINUTE, HOUR)
    rig.api.unpause(all=True)
    for number in range(60):
        rig.api.run(f"job{number}")
    tick_after(rig, MINUTE)
    rig.drain()
    tick_after(rig, MINUTE)
    assert kinds(rig) == ["overdue", "recovery"]


def test_a_trouble_alerts_reminds_daily_and_recovers(rig):
    rig.refusal = "no such partition"
    rig.api.submit("work", alert="never")
    tick_after(rig, 0, 2 * HOUR, 22 * HOUR)
    rig.refusal = None
    tick_after(rig, MINUTE)
    assert kinds(rig) == ["trouble", "trouble", "recovery"]


@pytest.mark.parametrize(("usual", "allowed"), [(MINUTE, 16 * MINUTE), (40 * MINUTE, 80 * MINUTE)])
def test_the_learnt_limit_is_twice_the_longest_and_at_least_15_minutes_more(rig, usual, allowed):
    daily(rig, "job", MINUTE)
    tick_after(rig, MINUTE, usual)
    rig.finish(latest(rig, "job"))
    tick_after(rig, DAY - usual, allowed - 10)
    assert kinds(rig) == []
    tick_after(rig, 20)
    assert f"usually takes {usual // MINUTE}m" in rig.alerts()[0]["title"]


@pytest.mark.parametrize(("keys", "allowed"), [({}, DAY), ({"warn_after": "5m"}, 5 * MINUTE)])
def test_a_one_off_is_timed_from_its_start(rig, keys, allowed):
    run = rig.api.submit("work", at="+3h", **keys)
    tick_after(rig, 3 * HOUR, allowed - 10)
    assert verdict(rig).ok
    tick_after(rig, 20)
    assert [(alert["kind"], alert["run"]) for alert in rig.alerts()] == [("overdue", run)]


def test_never_means_never_but_what_waits_behind_it_is_still_told(rig):
    daily(rig, "server", MINUTE, warn_after="never", overlap="skip")
    tick_after(rig, MINUTE, 30 * DAY)
    assert verdict(rig).overdue == []
    daily(rig, "backup", MINUTE)
    tick_after(rig, MINUTE, HOUR)
    assert [alert["job"] for alert in rig.alerts() if alert["kind"] == "overdue"] == ["server"]


def test_time_in_a_paused_queue_does_not_count(rig):
    daily(rig, "job", MINUTE)
    rig.api.pause(queue="default")
    tick_after(rig, MINUTE, 5 * HOUR)
    rig.api.unpause(queue="default")
    tick_after(rig, 0, 59 * MINUTE)
    assert kinds(rig) == []
    tick_after(rig, 2 * MINUTE)
    assert kinds(rig) == ["overdue"]


def test_a_pause_does_not_excuse_a_run_that_hangs(rig):
    daily(rig, "job", MINUTE)
    tick_after(rig, MINUTE)
    rig.api.pause("job")
    tick_after(rig, HOUR)
    assert kinds(rig) == ["overdue"]


@pytest.mark.parametrize("is_scheduled", [True, False])
def test_a_retry_delay_does_not_count(rig, is_scheduled):
    daily(rig, "job", MINUTE if is_scheduled else 12 * HOUR, retries=1, retry_delay="3h")
    if not is_scheduled:
        rig.api.run("job")
    tick_after(rig, MINUTE)
    rig.finish(latest(rig, "job"), 1)
    tick_after(rig, 2 * HOUR, HOUR, 50 * MINUTE)
    assert kinds(rig) == []
    tick_after(rig, 20 * MINUTE)
    assert kinds(rig) == ["overdue"]


def test_a_delay_in_a_chains_rules_does_not_count(rig):
    rig.api.apply_text("""
        [jobs.chain]
        steps = { a = "work" }
        rules = [{ when = "TRUE", do = "AFTER 03:00:00 START a" }, { when = "a COMPLETED", do = "END" }]
    """)
    rig.api.run("chain")
    tick_after(rig, 0, 2 * HOUR, HOUR, 50 * MINUTE)
    assert kinds(rig) == []
    tick_after(rig, 20 * MINUTE)
    assert "(chain.a) has run for 1h10m" in rig.alerts()[0]["title"]


def test_a_chain_that_was_asked_for_is_timed_from_its_first_step(rig):
    rig.api.apply_text('jobs.chain.steps = { a = "work", b = { command = "work", after = "a" } }')
    ahead = rig.api.submit("work")
    rig.cycle()
    rig.api.run("chain")
    tick_after(rig, 0, 5 * HOUR)
    rig.finish(ahead)
    tick_after(rig, 40 * MINUTE)
    rig.finish(*rig.running())
    assert kinds(rig) == []
    tick_after(rig, 21 * MINUTE)
    assert kinds(rig) == ["overdue"]


@pytest.mark.parametrize(
    ("step", "pause", "why"),
    [
        ({"command": "work", "queue": "gpu"}, {"queue": "gpu"}, "the queue gpu is paused"),
        ({"job": "inner"}, {"job": "inner"}, "the job is paused"),
    ],
)
def test_a_pause_that_holds_a_chains_first_step_does_not_count(rig, step, pause, why):
    rig.api.set_slots("gpu", 1)
    rig.api.define("inner", "work")
    rig.api.define("chain", steps={"a": step}, cron="2 12 * * *", tz="UTC")
    rig.api.pause(**pause)
    tick_after(rig, MINUTE, 5 * HOUR)
    assert [run.why for run in rig.api.status().waiting] == [why]
    rig.api.unpause(**pause)
    tick_after(rig, 0, 59 * MINUTE)
    assert kinds(rig) == []
    tick_after(rig, 2 * MINUTE)
    assert kinds(rig) == ["overdue"]


@pytest.mark.parametrize("step", [{"command": "work", "warn_after": "5h"}, {"job": "inner"}])
def test_a_chain_may_take_as_long_as_its_steps_are_allowed(rig, step):
    rig.api.define("inner", "work", warn_after="5h")
    rig.api.define("chain", steps={"a": step})
    rig.api.run("chain")
    tick_after(rig, 0, 4 * HOUR)
    assert kinds(rig) == []
    tick_after(rig, HOUR)
    assert kinds(rig) == ["overdue"]


def test_an_apply_does_not_make_a_run_that_waits_for_its_turn_look_stuck(rig):
    rig.api.set_slots("default", 2)
    rig.api.define("job", "work")
    first, _ = rig.api.run("job"), rig.api.run("job")
    tick_after(rig, 0, 10 * MINUTE)
    rig.api.define("job", "other work")
    status = rig.api.status()
    assert (status.ok, status.waiting[0].why) == (True, f"an earlier run has not ended: run {first}")


@pytest.mark.parametrize(("limit", "alerts"), [("never", ["overdue"]), ("5d", [])])
def test_one_offs_behind_a_run_that_is_never_overdue_are_told_after_a_day(rig, limit, alerts):
    rig.api.submit("serve", warn_after=limit)
    rig.api.submit("work")
    tick_after(rig, 0, DAY - MINUTE)
    assert kinds(rig) == []
    tick_after(rig, MINUTE)
    assert kinds(rig) == alerts


def test_a_run_that_its_spooler_excuses_for_a_whole_day_is_overdue(rig):
    rig.frozen = True
    rig.entry = SpoolerEntry("PartitionDown")
    rig.api.submit("work")
    tick_after(rig, 0, MINUTE, DAY - 2 * MINUTE)
    assert kinds(rig) == []
    tick_after(rig, MINUTE)
    assert ["PartitionDown" in alert["title"] for alert in rig.alerts()] == [True]


def test_a_one_off_whose_queue_has_gone_is_overdue(rig):
    rig.api.submit("work")
    with rig.session():
        Run.update(queue="gone").execute()
    tick_after(rig, 5 * MINUTE)
    assert ["the queue gone starts nothing" in alert["title"] for alert in rig.alerts()] == [True]


def test_a_job_on_a_host_that_does_not_tick_is_told_by_another(rig):
    daily(rig, "job", HOUR, host="misspelt")
    tick_after(rig, HOUR)
    assert kinds(rig) == []
    tick_after(rig, 5 * MINUTE, HOUR)
    (alert,) = rig.alerts()
    assert alert["title"].endswith("the host misspelt is not doing its work")
    assert "Not done: job" in alert["body"]


def test_a_host_that_only_submits_to_others_needs_no_tick(rig):
    with rig.session():
        Host.update(home="its home").where(Host.id == host_named("web").id).execute()
    assert verdict(rig).ok


def test_a_run_that_catches_up_after_downtime_is_not_overdue_at_once(rig):
    daily(rig, "job", MINUTE)
    tick_after(rig, 10 * HOUR, MINUTE)
    assert verdict(rig).ok


def test_a_back_fill_is_timed_from_its_start_and_its_hole_stays_visible(rig):
    daily(rig, "job", 12 * HOUR)
    day = datetime.fromtimestamp(rig.now - 10 * DAY, UTC).date()
    rig.api.backfill("job", day, day)
    tick_after(rig, 0, 30 * MINUTE)
    assert verdict(rig).ok
    rig.finish(latest(rig, "job"), 1)
    run = rig.api.run("job")
    rig.cycle()
    rig.finish(run)
    assert verdict(rig).failing == ["job"]
    assert kinds(rig) == ["failure"]

    rig.api.backfill("job", day, day)
    rig.cycle()
    rig.finish(latest(rig, "job"))
    assert (verdict(rig).ok, kinds(rig)) == (True, ["failure", "recovery"])


@pytest.mark.parametrize(("keys", "alerts"), [("", 1), ('warn_after = "5h"', 0)])
def test_a_hung_step_is_named_with_the_command_that_ends_its_chain(rig, keys, alerts):
    rig.api.apply_text(f'[jobs.chain]\n{keys}\nsteps = {{ a = "work" }}')
    run = rig.api.run("chain")
    tick_after(rig, 0, 2 * HOUR)
    assert [f"tsbridge cancel {run}`" in alert["body"] for alert in rig.alerts()] == [True] * alerts


def test_runs_that_wait_beside_a_free_slot_are_overdue_for_any_reason(rig):
    rig.frozen = True
    runs = rig.api.submit_many(["work"] * 3)
    tick_after(rig, 0, 4 * MINUTE)
    assert verdict(rig).ok
    tick_after(rig, MINUTE, MINUTE)
    (alert,) = rig.alerts()
    assert f"run {runs[0]} (one-off) has waited 5m beside a free slot" in alert["title"]
    assert "3 runs waiting" in alert["body"]
    rig.frozen = False
    tick_after(rig, MINUTE, MINUTE)
    assert kinds(rig) == ["overdue", "recovery"]


@pytest.mark.parametrize("waits", ["slot", "overlap", "pause"])
def test_a_run_that_the_scheduler_has_forgotten_is_overdue(rig, waits):
    rig.api.define("job", "work")
    rig.api.run("job")
    with rig.session():
        Run.update(waits=waits).execute()
    rig.advance(5 * MINUTE)
    assert [each.run.job for each in verdict(rig).overdue] == ["job"]


def test_a_long_line_that_moves_is_not_overdue(rig):
    runs = rig.api.submit_many(["work"] * 4)
    rig.cycle()
    for run in runs:
        tick_after(rig, 3 * HOUR)
        rig.finish(run)
    assert kinds(rig) == []


@pytest.mark.parametrize(("reason", "is_stuck"), [("PartitionTimeLimit", True), ("Priority", False)])
def test_a_run_that_slurm_holds_is_overdue_only_if_the_reason_will_not_clear(rig, reason, is_stuck):
    run = rig.api.submit("work", at="+1h")
    with rig.session():
        Run.update(state="queued", waits=None, not_before=None, token="t").execute()
        queue = Queue.get()
        definition = queue.definition.with_keys(engine="slurm")
        Queue.update(definition=definition, spooler_reasons={"t": reason}, stuck=["t"] if is_stuck else []).execute()
    rig.advance(2 * HOUR)
    assert [(each.id, each.why) for each in rig.api.status().waiting] == [(run, f"Slurm says: {reason}")]
    assert [reason in each.title for each in verdict(rig).overdue] == ([True] if is_stuck else [])


def test_due_times_with_no_run_are_one_cause(rig, monkeypatch):
    daily(rig, "one", MINUTE)
    daily(rig, "two", MINUTE)
    monkeypatch.setattr(due, "make_due_runs", lambda *arguments: False)
    tick_after(rig, 5 * MINUTE)
    assert verdict(rig).ok
    tick_after(rig, MINUTE, MINUTE)
    (alert,) = rig.alerts()
    assert (alert["kind"], alert["count"], "has no run" in alert["title"]) == ("overdue", 2, True)


def test_a_job_that_stands_by_past_its_due_time_is_overdue(rig):
    daily(rig, "job", HOUR)
    with rig.session():
        Job.update(standby=rig.now, next_due=None).execute()
    rig.advance(HOUR)
    assert verdict(rig).overdue == []
    rig.advance(5 * MINUTE)
    assert "stands by" in verdict(rig).overdue[0].remedy


def test_a_silence_holds_back_the_alert_but_not_the_verdict(rig):
    daily(rig, "job", MINUTE)
    rig.api.silence("job", duration="3h")
    tick_after(rig, MINUTE, 2 * HOUR)
    assert (kinds(rig), verdict(rig).ok) == ([], False)
    tick_after(rig, HOUR)
    assert kinds(rig) == ["overdue"]


def test_a_restored_database_spoils_the_verdict_until_the_user_lets_it_go_on(rig):
    with rig.session() as host:
        Hold.create(host=host.name, kind=HoldKind.RESTORED, since=rig.now)
    assert "unpause --restored" in verdict(rig).lines[0]
    rig.api.unpause(restored=True)
    assert verdict(rig).ok


def test_a_tick_that_was_just_installed_is_given_time(site):
    site.cli("init")
    assert site.json("status")["problems"] == []
    assert "Run `tsbridge doctor`" in site.json("status", shift=600)["problems"][0]


def test_status_metrics_and_doctor_agree_on_a_hung_run(site):
    site.listen()
    site.block(warn_after="1m")
    site.cli("tick", shift=90)
    assert "Overdue" in site.cli("status", "--check", shift=90, code=1).stdout.splitlines()[0]
    assert f'tsbridge_problems{{home="{site.home}"}} 1' in site.cli("metrics", shift=90).stdout
    assert "Overdue" in site.cli("doctor", shift=90, code=1).stdout
    assert [alert["kind"] for alert in site.alerts()] == ["overdue"]


def test_overdue_work_is_told_and_recovers_on_each_database(any_site):
    site = any_site
    site.listen()
    site.define("hangs", site.gate(), warn_after="1m")
    site.wait(site.api.retry(site.wait(site.submit("test -e made || { touch made; false; }")).id))
    site.reach(site.api.run("hangs"), "running")
    behind = site.api.run("hangs")
    site.cli("tick", shift=90)
    site.release()
    site.drain()
    site.cli("tick", shift=91)
    assert [(alert["kind"], alert["waiting"]) for alert in site.alerts()] == [
        ("failure", None),
        ("overdue", [behind]),
        ("recovery", None),
    ]
    assert site.json("status", shift=92)["ok"]


@pytest.mark.parametrize("source", ["one-offs", "requests", "a schedule", "a rate"])
def test_a_queue_that_cannot_keep_up_is_reported_in_the_end(rig, source):
    """Work comes twice as fast as it is done."""
    rig.api.define("job", "work")
    rig.api.run("job")
    rig.cycle()
    rig.advance(4 * HOUR)
    rig.drain()
    if source == "a schedule":
        rig.api.set("job", cron="0 */2 * * *")
    if source == "a rate":
        rig.api.set_queue("default", rate="1/4h")
    for number in range(36):
        if source == "requests":
            rig.api.run("job")
        elif source != "a schedule":
            rig.api.submit("work")
        tick_after(rig, 2 * HOUR)
        if number % 2 or source == "a rate":
            for run in rig.running():
                rig.finish(run)
        assert not rig.alerts() or number > 12
    assert kinds(rig)[0] == "overdue"


def test_a_back_fill_that_waits_for_work_which_never_comes_is_reported_in_a_busy_queue(rig):
    daily(rig, "load", HOUR, ends="2026-02-28")
    rig.api.define("report", "work", cron="@daily", after="load", ends="2026-02-28")
    rig.api.backfill("report", "2026-02-01", "2026-02-01")
    for _ in range(2):
        assert kinds(rig) == []
        rig.finish(rig.api.submit("work"))
        tick_after(rig, 12 * HOUR)
    assert ["waits for load" in alert["title"] for alert in rig.alerts()] == [True]


def test_jobs_that_gather_behind_the_nightly_backup_are_no_backlog(rig):
    daily(rig, "backup", MINUTE, warn_after="3h")
    for number in range(1, 8):
        daily(rig, f"job{number}", MINUTE + number * 10 * MINUTE, warn_after="3h")
    tick_after(rig, MINUTE, *[5 * MINUTE] * 20)
    assert rig.alerts() == []


def test_a_pile_behind_a_hung_run_raises_no_second_alert(rig):
    rig.api.submit("hangs")
    rig.api.define("job", "work", cron="* * * * *", warn_after="15m")
    tick_after(rig, 0, *[610] * 8)
    assert kinds(rig) == ["overdue"]


def test_more_and_more_jobs_that_keep_up_are_no_backlog(rig):
    for count in range(1, 8):
        rig.api.define(f"job{count}", "work", cron="* * * * *")
        tick_after(rig, 610)
        while running := rig.api.status().running:
            rig.finish(running[0].id)
    assert rig.alerts() == []


def test_more_slots_are_no_reason_to_call_a_waiting_run_overdue(rig):
    rig.api.submit_many(["long", "waits"])
    rig.tick()
    rig.tick(rig.now + 3600)
    rig.api.set_slots("default", 2)
    assert rig.api.status().ok


def test_a_run_that_more_urgent_work_always_passes_is_reported(rig):
    rig.api.submit("urgent", priority=1)
    starved = rig.api.submit("true")
    for _ in range(13):
        assert rig.alerts() == []
        rig.api.submit("urgent", priority=1)
        rig.cycle()
        rig.advance(7000)
        rig.finish(rig.running()[0])
        rig.tick()
    (alert,) = rig.alerts()
    assert (alert["kind"], rig.api.status().ok) == ("overdue", False)
    assert f"run {starved} (one-off) has waited 1d" in alert["title"]
    rig.drain()
    rig.tick()
    assert (rig.alerts()[-1]["kind"], rig.api.status().ok) == ("recovery", True)


def test_a_batch_that_takes_days_is_not_taken_for_starved(rig):
    rig.api.submit_many(["convert"] * 50)
    for _ in range(6):
        rig.cycle()
        rig.advance(10 * 3600)
        rig.finish(rig.running()[0])
        rig.tick()
    assert rig.alerts() == []


@pytest.mark.parametrize("keys", [{}, {"channels": ["dba"]}])
def test_work_that_is_held_up_later_has_its_own_channels_told(rig, keys):
    def told():
        with rig.session():
            return [(alert.payload.kind, alert.channel) for alert in Alert.select().order_by(Alert.id)]

    rig.api.apply_text('channels.ops.command = "true"\nchannels.dba.command = "true"')
    daily(rig, "hangs", MINUTE, channels=["ops"])
    daily(rig, "backup", 3 * HOUR, **keys)
    tick_after(rig, MINUTE, 2 * HOUR)
    assert told() == [("overdue", "ops")]
    tick_after(rig, HOUR - MINUTE, 2 * HOUR, MINUTE)
    assert told() == [("overdue", "ops"), ("overdue", "dba")]
    rig.drain()
    tick_after(rig, MINUTE)
    assert sorted(told()[2:]) == [("recovery", "dba"), ("recovery", "ops")]


@pytest.mark.parametrize("keys", [{}, {"deadline": "5m"}])
def test_a_job_that_cannot_keep_up_fails_once_and_recovers_when_it_has_caught_up(rig, keys):
    rig.api.define("slow", "work", cron="* * * * *", catch_up="all", warn_after="never", **keys)
    tick_after(rig, MINUTE, 100 * MINUTE)
    for minutes in [2, 1, 1] * 4:
        tick_after(rig, *[MINUTE] * minutes)
        rig.finish(rig.running()[0])
        assert not verdict(rig).ok
    assert kinds(rig) == ["failure"]
    rig.drain()
    assert kinds(rig) == ["failure", "recovery"]


def test_a_late_chain_that_is_seen_between_two_steps_is_named_itself(rig):
    rig.api.apply_text('jobs.chain.steps = { a = "work", b = { command = "work", after = "a" } }')
    run = rig.api.run("chain")
    tick_after(rig, 0, 59 * MINUTE)
    rig.frozen = True
    rig.finish(rig.running()[0])
    tick_after(rig, MINUTE)
    assert [f"run {run} (chain) has run for 1h" in alert["title"] for alert in rig.alerts()] == [True]


def test_a_run_that_is_late_because_it_waited_says_when_it_was_due(rig):
    ahead = rig.api.submit("work")
    daily(rig, "report", MINUTE, warn_after="1h")
    tick_after(rig, 0, MINUTE, 55 * MINUTE)
    rig.finish(ahead)
    tick_after(rig, 5 * MINUTE)
    assert [alert["title"].partition("(report) ")[2] for alert in rig.alerts()] == ["has run for 5m; it was due 1h ago"]


def test_the_remedy_for_a_run_behind_plain_ts_is_not_to_cancel_that_run(rig):
    rig.frozen = True
    rig.entry = SpoolerEntry(BEHIND_PLAIN_TS)
    daily(rig, "backup", MINUTE)
    tick_after(rig, MINUTE, MINUTE, HOUR)
    (alert,) = rig.alerts()
    assert "tsp -l" in alert["body"] and "cancel" not in alert["body"]


@pytest.mark.parametrize("is_scheduled", [True, False])
def test_retries_neither_reset_the_clock_nor_pass_for_a_recovery(rig, is_scheduled):
    daily(
        rig, "job", MINUTE if is_scheduled else 20 * HOUR, warn_after="1h", timeout="50m", retries=10, retry_delay="20m"
    )
    if not is_scheduled:
        rig.api.run("job")
    tick_after(rig, MINUTE)
    for attempt in range(4):
        while not rig.running():
            tick_after(rig, 10 * MINUTE)
        tick_after(rig, 15 * MINUTE, 35 * MINUTE)
        rig.finish(latest(rig, "job"), -15, cause=TIMED_OUT)
        tick_after(rig, 0)
        assert kinds(rig) == (["overdue"] if attempt else [])


@pytest.mark.parametrize("is_job", [True, False])
def test_a_written_limit_counts_the_wait_behind_a_hung_one_off(rig, is_job):
    hung = rig.api.submit("hangs")
    rig.api.define("job", "work", warn_after="10m")
    rig.cycle()
    run = rig.api.run("job") if is_job else rig.api.submit("work", warn_after="10m")
    tick_after(rig, 0, 9 * MINUTE)
    assert kinds(rig) == []
    tick_after(rig, MINUTE)
    assert [(alert["kind"], alert["run"], alert["waiting"]) for alert in rig.alerts()] == [("overdue", hung, [run])]


def test_a_job_whose_guard_keeps_saying_no_goes_stale_until_it_succeeds(rig):
    daily(rig, "backup", MINUTE, only_if="mounted", stale_after="36h")
    for wait in (MINUTE, DAY):
        tick_after(rig, wait)
        rig.finish(latest(rig, "backup"), 1, cause=NOT_WANTED)
    tick_after(rig, 11 * HOUR)
    assert verdict(rig).ok
    tick_after(rig, HOUR)
    assert (kinds(rig), verdict(rig).ok) == (["overdue"], False)
    tick_after(rig, 12 * HOUR)
    rig.drain()
    tick_after(rig, MINUTE)
    assert (kinds(rig), verdict(rig).ok) == (["overdue", "recovery"], True)


def test_staleness_ends_the_idle_ticks_and_a_success_puts_it_off(rig):
    rig.api.define("job", "work", stale_after="3m")
    tick_after(rig, 2 * MINUTE)
    rig.api.run("job")
    rig.drain()
    tick_after(rig, MINUTE)
    rig.advance(MINUTE)
    assert idle.tick(rig.home)
    rig.advance(MINUTE)
    assert idle.tick(rig.home) is None
    rig.tick()
    assert kinds(rig) == ["overdue"]


@pytest.mark.parametrize("target", [{"job": "job"}, {"queue": "default"}, {"all": True}])
def test_a_pause_with_no_end_reminds_weekly_of_who_set_it_and_why(rig, monkeypatch, target):
    monkeypatch.setenv("SUDO_USER", "alice")
    rig.api.define("job", "work")
    rig.api.define("other", "work")
    rig.api.pause("other", duration="30d")
    rig.api.pause(**target, reason="new disks")
    tick_after(rig, 7 * DAY - MINUTE)
    assert idle.tick(rig.home)
    rig.advance(MINUTE)
    assert idle.tick(rig.home) is None
    tick_after(rig, 0, 6 * DAY)
    (alert,) = rig.alerts()
    assert "alice" in alert["body"] and "new disks" in alert["body"]
    tick_after(rig, DAY)
    assert kinds(rig) == ["reminder"] * 2


@pytest.mark.parametrize(("days", "hours"), [(30, 6), (2, 1)])
def test_a_month_of_ordinary_schedules_gives_no_false_alarm(rig, days, hours):
    """The frequent job waits behind the backup each night, and is then skipped by its guard."""
    tick_after(rig, 14 * HOUR - rig.now % DAY - MINUTE)
    rig.api.define("backup", "work", cron="0 2 * * *", tz="UTC", stale_after="36h")
    rig.api.define("report", "work", cron="0 8 * * mon", tz="UTC", stale_after="8d")
    rig.api.define(
        "sync",
        "work",
        cron=f"0 {2 % hours}-23/{hours} * * *",
        tz="UTC",
        only_if="daytime",
        priority=-1,
        stale_after="18h",
    )
    rig.advance(MINUTE)
    for _ in range(days * 24 // hours):
        rig.tick()
        for job, minutes in (("backup", 45), ("report", 20)):
            if rig.now % DAY // HOUR in (2, 8) and latest_running(rig) == job:
                tick_after(rig, minutes * MINUTE)
                rig.finish(rig.running()[0])
                rig.tick()
        is_night = rig.now % DAY < 6 * HOUR
        rig.advance(30)
        rig.finish(rig.running()[0], int(is_night), cause=NOT_WANTED if is_night else None)
        rig.advance(hours * HOUR - rig.now % HOUR)
    assert rig.alerts() == []


def latest_running(rig):
    return rig.api.get(rig.running()[0]).job


def test_jobs_that_are_due_together_raise_no_alarm_on_their_first_night_or_later(rig):
    minutes = {"backup": 170, "dump": 50, "index": 40, "mail": 5}
    for name in minutes:
        daily(rig, name, MINUTE, warn_after="3h" if name == "backup" else None)
    tick_after(rig, MINUTE)
    for _ in range(30):
        for name in minutes:
            tick_after(rig, minutes[name] * MINUTE)
            rig.finish(latest(rig, name))
        tick_after(rig, DAY - sum(minutes.values()) * MINUTE)
    assert rig.alerts() == []


# Waits, as they are shown


@pytest.mark.parametrize("work", [{"steps": {"a": "work"}, "timeout": "30m"}, {"command": "work", "for_each": "list"}])
def test_a_chain_that_waits_for_its_first_slot_has_not_run(rig, work):
    ahead = rig.api.submit("work")
    rig.cycle()
    rig.api.define("chain", **work)
    chain = rig.api.run("chain")
    tick_after(rig, 0, 40 * MINUTE)
    assert (rig.api.show(chain).elapsed, rig.api.status().running[1].since) == (None, None)
    rig.finish(ahead)
    rig.advance(MINUTE)
    rig.drain()
    shown = rig.api.show(chain)
    assert (shown.run.state, shown.run.duration, shown.usual_duration) == ("succeeded", MINUTE, MINUTE)
    assert shown.run.waited_behind == ahead


def test_a_retry_says_which_run_it_repeats_and_has_waited_only_since_it_was_asked_for(rig):
    daily(rig, "job", MINUTE)
    tick_after(rig, MINUTE)
    rig.finish(failed := latest(rig, "job"), 1)
    tick_after(rig, 5 * HOUR)
    retry = rig.api.retry(failed)
    assert rig.api.status().waiting[0].since.timestamp() == rig.now
    rig.drain()
    assert rig.api.get(retry).retry_of == failed
    assert "waited 5h" not in rig.api.page() and "waiting 5h" not in rig.api.page()


@pytest.mark.parametrize("slots", [1, 2])
def test_a_wait_for_a_lock_names_it_also_afterwards(rig, slots):
    rig.api.set_slots("default", slots)
    holder, *waiters = [rig.api.submit("work", lock="disk") for _ in range(3)]
    tick_after(rig, 0, 10 * MINUTE)
    assert [run.lock for run in rig.api.status().waiting] == ["disk"] * 2
    rig.finish(holder)
    rig.drain()
    assert [rig.api.get(run).waited_for.partition(",")[0] for run in waiters] == ["the lock disk"] * 2
