"""What the tick makes of each kind of schedule, and of a clock that is wrong."""

import subprocess
import sys
import time
from datetime import UTC, datetime

from tests.support.scheduling import DAY, HOUR, define, states, story, tick_at
from tsbridge.db.models import Host, Job
from tsbridge.runner import processes


def first_due(place, name="job"):
    with place.session():
        return Job.get(Job.name == name).next_due


def day_of(moment):
    return datetime.fromtimestamp(moment, UTC).date().isoformat()


def test_a_due_time_gets_one_run_however_many_ticks_see_it(rig):
    due = define(rig)
    tick_at(rig, due - 30)
    assert rig.runs() == []
    tick_at(rig, due, due + 1)
    assert story(rig) == [("succeeded", 1)]


def test_eight_ticks_at_once_make_one_run_which_knows_its_due_time(any_site):
    any_site.define("job", "echo $TSBRIDGE_DUE >> ledger", cron="@yearly", jitter="1s")
    due = int(time.time()) - 1
    with any_site.session():
        Job.update(next_due=due).execute()
    assert [tick.wait() for tick in [any_site.start("tick") for _ in range(8)]] == [0] * 8
    any_site.drain()
    assert [run.state for run in any_site.runs()] == ["succeeded"]
    assert [datetime.fromisoformat(line).timestamp() for line in any_site.lines("ledger")] == [due]


def test_a_long_job_delays_the_others_and_none_is_forgotten(rig):
    due = define(rig)
    blocker = rig.api.submit("true")
    rig.cycle()
    tick_at(rig, due, due + HOUR, due + 2 * HOUR)
    whys = [run.why for run in rig.api.status().waiting]
    assert (len(whys), "slot in default" in whys[0], f"run {blocker}" in whys[0]) == (3, True, True)
    assert all("run 2" in why for why in whys[1:])
    assert story(rig) == [("succeeded", 1)] * 3


def test_many_jobs_due_at_once_all_run(rig):
    jobs = "".join(f'[jobs.j{n}]\ncron = "@yearly"\ncommand = "true"\n' for n in range(120))
    rig.api.apply_text("[queues.default]\nslots = 60\n" + jobs)
    tick_at(rig, first_due(rig, "j0"))
    rig.drain()
    assert sorted(run.job for run in rig.runs() if run.state == "succeeded") == sorted(f"j{n}" for n in range(120))


def test_holidays_are_skipped_in_the_history_and_never_made_up(rig):
    due = define(rig, cron="0 6,18 * * *", starts=day_of(rig.now + DAY))
    rig.api.set("job", not_on=f"{day_of(due + DAY)}..{day_of(due + 2 * DAY)}")
    tick_at(rig, due + DAY)
    rig.drain()
    tick_at(rig, due + 1.5 * DAY, due + 2.5 * DAY)
    assert story(rig) == [("missed", 1), ("succeeded", 1), ("skipped", 2), ("skipped", 2)]
    assert rig.runs()[-1].reason == f"{day_of(due + 2 * DAY)} is in not_on"
    assert (first_due(rig), rig.alerts()) == (due + 3 * DAY, [])


def test_the_next_time_that_is_shown_is_not_a_holiday(rig):
    due = define(rig, cron="@daily")
    rig.api.set("job", not_on=day_of(due))
    assert rig.api.next_times("job").times[0].timestamp() == due + DAY
    assert rig.api.status().jobs[0].next_due.timestamp() == due + DAY


def test_a_schedule_ends_and_can_be_extended(rig):
    due = define(rig, cron="@daily")
    rig.api.set("job", ends=day_of(due + DAY))
    tick_at(rig, due + 5 * DAY, due + 6 * DAY)
    assert (story(rig), first_due(rig)) == ([("missed", 1), ("succeeded", 1)], None)
    rig.api.set("job", unset="ends")
    assert first_due(rig) == due + 7 * DAY


def test_an_interval_does_not_drift_and_apply_does_not_restart_it(rig):
    text = '[jobs.job]\nevery = "90m"\ncommand = "{}"\n'
    rig.api.apply_text(text.format("true"))
    due = first_due(rig)
    for number in range(4):
        tick_at(rig, due + number * 5400 + 600)
        rig.drain()
        rig.api.apply_text(text.format(f"echo {number}"))
    assert [run.due_at.timestamp() for run in rig.runs()] == [due + number * 5400 for number in range(4)]


def test_jitter_delays_the_start_and_not_the_due_time_or_the_deadline(rig):
    due = define(rig, cron="@yearly", jitter="300d", deadline="5m")
    delay = rig.api.next_times("job").jitter
    tick_at(rig, due, due + delay - 2)
    assert states(rig) == ["pending"]
    tick_at(rig, due + delay)
    assert [(run.state, run.due_at.timestamp()) for run in rig.runs()] == [("running", due)]
    assert rig.alerts() == []


def test_a_disabled_job_is_never_due_and_makes_nothing_up(rig):
    due = define(rig, catch_up="all")
    rig.api.set("job", enabled=False)
    tick_at(rig, due, due + 3 * HOUR)
    assert (rig.runs(), rig.api.next_times("job").times) == ([], [])
    rig.api.set("job", enabled=True)
    tick_at(rig, due + 4 * HOUR)
    assert [run.due_at.timestamp() for run in rig.runs()] == [due + 4 * HOUR]


def test_reboot_runs_once_a_boot_and_not_when_it_is_defined(rig):
    def reboot():
        with rig.session():
            Host.update(boot=f"not {processes.boot()}"[:40]).execute()
        tick_at(rig, rig.now + 60, rig.now + 120)
        rig.drain()

    define(rig, cron="@reboot")
    define(rig, "disabled", cron="@reboot", enabled=False)
    define(rig, "ended", cron="@reboot", ends="2001-01-01")
    tick_at(rig, rig.now, rig.now + 60)
    assert rig.runs() == []
    reboot()
    reboot()
    rig.api.pause("job")
    reboot()
    assert [(run.job, run.state) for run in rig.runs()] == [("job", "succeeded")] * 2 + [("job", "skipped")]


def test_a_clock_set_back_repeats_nothing(rig):
    due = define(rig)
    for hours in (0, 1, 2, 3, 4, 3, 4, 0, 1, 4, 5):
        tick_at(rig, due + hours * HOUR)
        rig.drain()
    ran = [run.due_at.timestamp() for run in rig.runs() if run.state == "succeeded"]
    assert ran == [due + hours * HOUR for hours in range(6)]
    assert "the clock went back" in rig.alerts()[0]["title"]


def test_a_clock_that_jumped_years_ahead_and_back_does_not_silence_a_job(rig):
    due = define(rig)
    define(rig, "ending", ends=day_of(due + 9 * DAY))
    tick_at(rig, due + 1000 * DAY)
    rig.drain()
    tick_at(rig, due - 10, due)
    assert story(rig) == [("missed", 24_000), ("succeeded", 1), ("succeeded", 1)]
    assert rig.runs("ending")[-1].due_at.timestamp() == due


def test_a_retry_planned_by_a_clock_that_was_years_ahead_is_not_years_away(rig):
    right = rig.now
    tick_at(rig, right + 1e8)
    run = rig.api.submit("true", retries=1, retry_delay="1h")
    rig.cycle()
    rig.finish(run, code=1)
    tick_at(rig, right)
    assert states(rig) == ["pending"]
    tick_at(rig, right + HOUR + 1)
    assert states(rig) == ["running"]


def test_a_change_of_the_hosts_zone_moves_only_jobs_without_one(rig):
    right = define(rig, "local", cron="@yearly", tz=None), define(rig, "fixed", cron="@yearly") + HOUR
    with rig.session():
        Host.update(zone="another").execute()
        Job.update(next_due=Job.next_due + HOUR).execute()
    rig.tick()
    assert (first_due(rig, "local"), first_due(rig, "fixed")) == right


def test_a_broken_job_stops_no_other(rig):
    define(rig, "bad")
    due = define(rig, "good")
    with rig.session():
        bad = Job.get(Job.name == "bad")
        Job.update(definition=bad.definition.with_keys(tz="Gone/Away")).where(Job.id == bad.id).execute()
    tick_at(rig, due)
    assert story(rig, "good") == [("succeeded", 1)]
    assert "bad cannot be scheduled" in rig.alerts()[0]["title"]


def test_an_idle_tick_is_silent_and_loads_no_heavy_library(site):
    site.define("job", "true", cron="@yearly")
    site.tick()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tsbridge", "tick"], env=site.env, capture_output=True, text=True
    )
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, done.stdout, "tsbridge.home" in loaded) == (0, "", True)
    assert not loaded & {"typer", "sh", "croniter"}


def test_next_prints_only_times_and_says_the_rest_apart(site):
    done = site.cli("next", "*/90 * * * *", "--tz", "Asia/Tokyo", "--after", "2030-01-01", "--count", 2)
    assert done.stdout.split() == ["2030-01-01T01:00:00+09:00", "2030-01-01T02:00:00+09:00"]
    assert ("At the start of every hour" in done.stderr, 'every = "90m"' in done.stderr) == (True, True)
    site.define("job", "true", every="14d", starts="2127-01-06 14:00", not_on="01-20", tz="UTC")
    assert site.json("next", "job", "--count", 2)["times"] == ["2127-01-06T14:00:00+00:00", "2127-02-03T14:00:00+00:00"]
    assert "need a job's name" in site.cli("next", "--count", 2, code=2).stderr
