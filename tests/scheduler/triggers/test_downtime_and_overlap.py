"""Downtime, overlap, pauses and piles, with a clock that the test moves."""

import pytest

from tests.support.scheduling import DAY, HOUR, define, states, story, tick_at
from tsbridge.jobs import schedules
from tsbridge.jobs.definitions import CatchUp, Definition
from tsbridge.scheduler import transitions
from tsbridge.states import State


@pytest.mark.parametrize(
    ("policy", "due", "now", "wanted"),
    [
        ("latest", [0, 60, 120], 130, [120]),
        ("latest", [0], 9000, [0]),
        ("all", [0, 60, 120], 130, [0, 60, 120]),
        ("all", list(range(150)), 150, list(range(50, 150))),
        ("none", [0, 60], 65, [60]),
        ("none", [0, 60], 600, []),
    ],
)
def test_catch_up(policy, due, now, wanted):
    assert schedules.catch_up(CatchUp(policy), due, now) == wanted


@pytest.mark.parametrize(
    ("state", "attempt", "retries", "first", "delay"),
    [
        ("failed", 1, 0, 30, None),
        ("failed", 1, 2, 30, 30),
        ("timeout", 2, 2, 30, 60),
        ("failed", 3, 2, 30, None),
        ("lost", 1, 0, 30, None),
        ("lost", 1, 1, 30, 30),
        ("cancelled", 1, 5, 30, None),
        ("stalled", 1, 5, 30, None),
        ("failed", 999, 1000, 30, HOUR),
        ("failed", 3, 5, DAY, DAY),
    ],
)
def test_retry_delay(state, attempt, retries, first, delay):
    definition = Definition(retries=retries, retry_delay=first)
    assert transitions.retry_delay(definition, attempt, State(state), 1) == delay


@pytest.mark.parametrize("schedule", [{"cron": "@hourly"}, {"every": "1h"}, {"cron": ["0 */2 * * *", "0 * * * *"]}])
@pytest.mark.parametrize(
    ("policy", "expected"),
    [("latest", [("missed", 7), ("succeeded", 1)]), ("all", [("succeeded", 1)] * 8), ("none", [("missed", 8)])],
)
def test_eight_hours_of_downtime(rig, schedule, policy, expected):
    tick_at(rig, define(rig, catch_up=policy, **schedule) + 7.5 * HOUR)
    assert story(rig) == expected
    assert [alert["state"] for alert in rig.alerts()] == ["missed"] * (policy == "none")


def test_a_month_off_adds_two_rows(rig):
    tick_at(rig, define(rig, cron="* * * * *") + 30 * DAY)
    assert story(rig) == [("missed", 43_200), ("succeeded", 1)]


def test_a_mailing_past_its_deadline_is_missed_with_an_alert(rig):
    tick_at(rig, define(rig, cron="0 8 * * *", deadline="30m") + 15 * HOUR)
    assert [(run.state, run.started_at) for run in rig.runs()] == [("missed", None)]
    assert "was missed" in rig.alerts()[0]["title"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("queue", "running pending pending"),
        ("merge", "running pending skipped"),
        ("skip", "running skipped skipped"),
        ("allow", "running running running"),
    ],
)
def test_overlap(rig, policy, expected):
    rig.api.set_slots("default", 3)
    due = define(rig, overlap=policy)
    tick_at(rig, due, due + HOUR, due + 2 * HOUR)
    assert states(rig) == expected.split()
    rig.drain()
    assert rig.started == [1, 2, 3][: 3 - expected.count("skipped")]


@pytest.mark.parametrize(("policy", "second"), [("queue", "pending"), ("merge", "skipped"), ("skip", "skipped")])
def test_overlap_with_a_run_that_only_waits(rig, policy, second):
    rig.api.submit("true")
    rig.cycle()
    due = define(rig, overlap=policy)
    tick_at(rig, due, due + HOUR)
    assert states(rig, "job")[1] == second


def test_overlapping_runs_still_need_slots(rig):
    rig.api.set_slots("default", 2)
    define(rig, overlap="allow")
    for _ in range(3):
        rig.api.run("job")
    rig.cycle()
    assert states(rig) == ["running", "running", "queued"]


@pytest.mark.parametrize("kind", ["env", "params"])
def test_only_equal_runs_merge(rig, kind):
    define(rig, overlap="merge", params={"DAY": "0"})
    for day in "12344":
        rig.api.run("job", **{kind: {"DAY": day}})
        rig.cycle()
    assert [state for state, _ in story(rig)] == ["succeeded"] * 4 + ["skipped"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("skip", ["skipped"] * 59), ("merge", ["pending"] + ["skipped"] * 58), ("allow", ["running"] * 59)],
)
def test_a_new_overlap_policy_covers_the_runs_that_wait(rig, policy, expected):
    rig.api.set_slots("default", 60)
    tick_at(rig, define(rig, cron="* * * * *", catch_up="all") + 59 * 60)
    assert states(rig) == ["running"] + ["pending"] * 59
    rig.api.set("job", overlap=policy)
    rig.cycle()
    assert states(rig) == ["running", *expected]


def test_at_most_100_due_times_wait_and_the_oldest_give_way(rig):
    due = define(rig, cron="* * * * *", catch_up="all")
    tick_at(rig, due)
    asked = rig.api.run("job")
    tick_at(rig, due + 100 * 60, due + 101 * 60, due + 130 * 60)
    assert states(rig) == ["running", "pending"] + ["missed"] * 30 + ["pending"] * 100
    assert rig.runs()[1].id == asked
    assert "100 later due times" in rig.runs()[2].reason


@pytest.mark.parametrize("overlap", ["queue", "allow"])
def test_a_pile_starves_no_other_work(rig, overlap):
    due = define(rig, cron="* * * * *", catch_up="all", overlap=overlap)
    tick_at(rig, due + 20 * 60)
    rig.api.define("other", "true")
    others = {rig.api.submit("true"), rig.api.run("other")}
    while not others <= set(rig.started) and len(rig.started) < 30:
        rig.tick(rig.now + 120)
        rig.finish(rig.running()[0])
    assert others <= set(rig.started)
    assert len(rig.started) <= (5 if overlap == "queue" else 25)


def test_a_paused_jobs_due_times_are_counted_in_one_row(rig):
    due = define(rig)
    rig.api.pause("job")
    tick_at(rig, due, due + HOUR, due + 3 * HOUR)
    rig.api.unpause("job")
    tick_at(rig, due + 4 * HOUR)
    assert story(rig) == [("skipped", 4), ("succeeded", 1)]


@pytest.mark.parametrize("what", [{"job": "job"}, {"all": True}])
def test_a_pause_is_judged_at_the_due_time(rig, what):
    friday = define(rig, cron="0 18 * * fri")
    rig.now = friday - 6 * HOUR
    rig.api.pause(**what)
    rig.now = friday + 3 * DAY
    rig.api.unpause(**what)
    rig.tick()
    assert story(rig) == [("skipped", 1)]
    assert rig.alerts() == []


def test_a_due_time_from_before_a_pause_waits_for_its_end(rig):
    due = define(rig)
    rig.now = due + 10
    rig.api.pause("job")
    tick_at(rig, due + 2 * HOUR)
    assert story(rig) == [("pending", 1), ("skipped", 2)]
    rig.api.unpause("job")
    assert story(rig) == [("succeeded", 1), ("skipped", 2)]
