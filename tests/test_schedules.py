import subprocess
import sys
import time
from datetime import datetime

import pytest
from harness import until

from tsbridge.db.models import Host, Job, Run

HOUR = 3600


def first_due(site, name):
    with site.session():
        return Job.get(Job.name == name).next_due


def story(site, name):
    site.drain()
    return [(run.state, run.due_times) for run in site.runs(name)]


def test_a_due_time_gets_one_run_however_many_ticks_see_it(site):
    site.define("job", "echo $TSBRIDGE_DUE >> ledger", cron="@yearly")
    due = first_due(site, "job")
    assert site.tick(due - 30).stdout == ""
    assert site.runs() == []
    site.tick(due + 1)
    site.tick(due + 2)
    assert story(site, "job") == [("succeeded", 1)]
    assert [datetime.fromisoformat(line).timestamp() for line in site.lines("ledger")] == [due]


def test_eight_ticks_at_once_make_one_run(site):
    site.define("job", "true", cron="@yearly")
    with site.session():
        Job.update(next_due=time.time() - 1).execute()
    assert [tick.wait() for tick in [site.start("tick") for _ in range(8)]] == [0] * 8
    assert story(site, "job") == [("succeeded", 1)]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("latest", [("missed", 7), ("succeeded", 1)]), ("all", [("succeeded", 1)] * 8), ("none", [("missed", 8)])],
)
def test_eight_hours_of_downtime(site, policy, expected):
    site.listen()
    site.define("hourly", "true", cron="@hourly", tz="UTC", catch_up=policy)
    site.tick(first_due(site, "hourly") + 7.5 * HOUR)
    assert story(site, "hourly") == expected
    assert [alert["state"] for alert in site.alerts()] == ["missed"] * (policy == "none")


def test_a_month_off_adds_two_rows(site):
    site.define("often", "true", cron="* * * * *")
    site.tick(first_due(site, "often") + 30 * 24 * HOUR + 1)
    assert story(site, "often") == [("missed", 43_200), ("succeeded", 1)]


def test_a_mailing_past_its_deadline_is_missed_with_an_alert(site):
    site.listen()
    site.define("mailing", "touch sent", cron="0 8 * * *", deadline="30m")
    site.tick(first_due(site, "mailing") + 15 * HOUR)
    assert story(site, "mailing") == [("missed", 1)]
    assert "was missed" in site.alerts()[0]["title"]
    assert not (site.dir / "sent").exists()


@pytest.mark.parametrize(
    ("policy", "states"),
    [
        ("queue", "succeeded succeeded succeeded"),
        ("merge", "succeeded succeeded skipped"),
        ("skip", "succeeded skipped skipped"),
    ],
)
def test_overlap(site, policy, states):
    site.cli("queue", "default", "--slots", 3)
    site.define(
        "slow",
        f"echo $TSBRIDGE_RUN >> ledger; {site.gate()}; echo end >> ledger",
        cron="@hourly",
        tz="UTC",
        overlap=policy,
    )
    due = first_due(site, "slow")
    for hour in range(3):
        site.tick(due + hour * HOUR + 1)
        site.reach(1, "running")
    site.release()
    assert " ".join(state for state, _ in story(site, "slow")) == states
    assert site.lines("ledger") == ["1", "end", "2", "end", "3", "end"][: 2 * states.count("succeeded")]


def test_overlap_can_be_allowed(site):
    site.cli("queue", "default", "--slots", 2)
    site.define("slow", site.gate(), overlap="allow")
    runs = [site.api.run("slow") for _ in range(3)]
    until(lambda: [site.state(run) for run in runs] == ["running", "running", "queued"])


def test_a_long_job_delays_the_others_and_none_is_forgotten(site):
    site.define("other", "true", cron="@hourly", tz="UTC")
    site.block()
    due = first_due(site, "other")
    for hour in range(3):
        site.tick(due + hour * HOUR + 1)
    assert [run["why"] for run in site.json("status")["waiting"]] == [
        "needs a slot in default",
        *["an earlier run has not ended"] * 2,
    ]
    site.release()
    assert story(site, "other") == [("succeeded", 1)] * 3


def test_a_clock_set_back_repeats_nothing(site):
    site.listen()
    site.define("job", "true", cron="@hourly", tz="UTC")
    due = first_due(site, "job")
    for hours in (0, 1, 2, 3, 4, 3, 4, 0, 1, 4, 5):
        site.tick(due + hours * HOUR + 1)
    site.drain()
    ran = [run.due_at.timestamp() for run in site.runs() if run.state == "succeeded"]
    assert ran == [due + hours * HOUR for hours in range(6)]
    assert "the clock went back" in site.alerts()[0]["title"]


def test_a_clock_that_jumped_years_ahead_and_back_does_not_silence_a_job(site):
    site.define("job", "true", cron="@hourly", tz="UTC")
    due = first_due(site, "job")
    site.tick(due + 1000 * 24 * HOUR + 1)
    site.tick(due - 10)
    site.tick(due + 1)
    assert story(site, "job") == [("missed", 24_000), ("succeeded", 1), ("succeeded", 1)]


def test_a_retry_planned_by_a_clock_that_was_years_ahead_is_not_years_away(site):
    run = site.submit("test $TSBRIDGE_ATTEMPT = 2", retries=1, retry_delay="1h")
    until(lambda: site.api.get(run).attempt == 2)
    with site.session():
        Host.update(last_tick=time.time() + 1e8).execute()
        Run.update(not_before=time.time() + 1e8).execute()
    site.tick()
    assert site.wait(run).state == "succeeded"


def test_a_change_of_the_hosts_zone_moves_only_jobs_without_one(lite):
    lite.define("local", "true", cron="@yearly")
    lite.define("fixed", "true", cron="@yearly", tz="UTC")
    right = first_due(lite, "local"), first_due(lite, "fixed") + HOUR
    with lite.session():
        Host.update(zone="another").execute()
        Job.update(next_due=Job.next_due + HOUR).execute()
    lite.tick()
    assert (first_due(lite, "local"), first_due(lite, "fixed")) == right


def test_a_broken_job_stops_no_other(site):
    site.listen()
    for name in ("bad", "good"):
        site.define(name, "true", cron="@yearly")
    with site.session():
        Job.update(spec={"command": "true", "cron": "@yearly", "tz": "Gone/Away"}).where(Job.name == "bad").execute()
    site.tick(first_due(site, "good") + 1)
    assert story(site, "good") == [("succeeded", 1)]
    assert "bad cannot be scheduled" in site.alerts()[0]["title"]


def test_a_paused_jobs_due_times_are_counted_in_one_row(site):
    site.define("job", "true", cron="@hourly", tz="UTC")
    due = first_due(site, "job")
    site.cli("pause", "job")
    for hours in (0, 1, 3):
        site.tick(due + hours * HOUR + 1)
    site.cli("unpause", "job")
    site.tick(due + 4 * HOUR + 1)
    assert story(site, "job") == [("skipped", 4), ("succeeded", 1)]


def test_many_jobs_due_at_once_all_run(site):
    site.apply(
        "[queues.default]\nslots = 2\n"
        + "".join(f'[jobs.j{n}]\ncron = "@yearly"\ncommand = "true"\n' for n in range(120))
    )
    site.tick(first_due(site, "j0") + 1)
    site.drain()
    assert sorted(run.job for run in site.runs() if run.state == "succeeded") == sorted(f"j{n}" for n in range(120))


def test_an_idle_tick_is_silent_and_loads_no_heavy_library(lite):
    lite.define("job", "true", cron="@yearly")
    lite.tick()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tsbridge", "tick"], env=lite.env, capture_output=True, text=True
    )
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, done.stdout, "peewee" in loaded) == (0, "", True)
    assert not loaded & {"typer", "sh", "croniter"}
