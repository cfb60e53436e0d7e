from datetime import UTC, date, datetime

import pytest

from tests.support.scheduling import define, states, tick_at
from tsbridge.errors import InvalidInput

WEEK = "2020-03-01", "2020-03-07"


def days(times):
    return [time.due_at.day for time in times if not time.passed_over]


def holes(rig):
    return [run.due_at.astimezone(UTC).day for run in rig.api.history(open=True)]


@pytest.mark.parametrize("overlap", ["queue", "merge", "skip"])
def test_each_due_time_runs_oldest_first_and_is_not_late(rig, overlap):
    define(rig, cron="30 2 * * *", overlap=overlap, deadline="10m")
    made = rig.api.backfill("job", *WEEK)
    rig.tick()
    assert rig.api.status().ok
    rig.drain()
    assert rig.started == [time.run for time in made]
    assert [(run.state, run.due_at) for run in rig.runs()] == [
        ("succeeded", datetime(2020, 3, day, 2, 30, tzinfo=UTC)) for day in range(1, 8)
    ]
    assert rig.alerts() == []


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"cron": "0 0 * * *", "tz": "Pacific/Auckland"}, [1, 2, 3, 4, 5, 6, 7]),
        ({"cron": "59 23 * * *", "tz": "America/Denver", "not_on": "03-02..03-06"}, [1, 7]),
        ({"cron": "@daily", "starts": "2020-03-03", "ends": "2020-03-04"}, [3, 4]),
        ({"cron": ["0 0 1W * *", "0 0 * * fri#1"]}, [2, 6]),
        ({"every": "3d", "starts": "2020-02-28 12:00"}, [2, 5]),
        ({"every": "1d"}, [1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_a_dry_run_follows_the_schedule_in_the_jobs_zone(rig, keys, expected):
    define(rig, **keys)
    assert days(rig.api.backfill("job", date(2020, 3, 1), date(2020, 3, 7), dry_run=True)) == expected
    assert rig.runs() == []


def test_it_passes_over_what_succeeded_or_is_unfinished(rig):
    define(rig, cron="@daily")
    first, second, _ = rig.api.backfill("job", "2020-03-01", "2020-03-03")
    rig.finish(first.run, code=1)
    rig.finish(second.run)
    assert days(rig.api.backfill("job", *WEEK)) == [1, 4, 5, 6, 7]
    assert [(time.run, time.passed_over) for time in rig.api.backfill("job", *WEEK)][:3] == [
        (4, "pending"),
        (2, "succeeded"),
        (3, "running"),
    ]
    assert days(rig.api.backfill("job", *WEEK, again=True)) == [1, 2, 3, 4, 5, 6, 7]


def test_it_fills_what_was_missed_and_leaves_the_rest_to_the_schedule(rig):
    due = define(rig)
    tick_at(rig, due + 2 * 3600)
    rig.drain()
    rig.now += 3600  # This due time has come, and no tick has seen it.
    made = rig.api.backfill("job", datetime.fromtimestamp(due, UTC), "2999-01-01")
    assert [(time.due_at.timestamp() - due, time.passed_over) for time in made] == [
        (0, None),
        (3600, None),
        (7200, "succeeded"),
    ]


@pytest.mark.parametrize("overlap", ["queue", "merge", "skip"])
def test_it_does_not_hold_up_the_schedule(rig, overlap):
    due = define(rig, cron="@daily", overlap=overlap)
    rig.api.backfill("job", *WEEK)
    rig.cycle()
    tick_at(rig, due)
    rig.drain()
    assert rig.started == [1, 8, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("way", ["backfill", "retry", "give up"])
def test_a_hole_stays_visible_until_it_is_filled(rig, way):
    due = define(rig, cron="@daily")
    first, _ = rig.api.backfill("job", "2020-03-01", "2020-03-02")
    rig.finish(first.run, code=1)
    rig.drain()
    tick_at(rig, due)
    rig.drain()
    assert (states(rig), holes(rig), rig.api.status().ok) == (["failed", "succeeded", "succeeded"], [1], False)
    if way == "backfill":
        rig.api.backfill("job", "2020-03-01", "2020-03-01")
    elif way == "retry":
        rig.api.retry(first.run)
    else:
        assert [due.day for due in rig.api.give_up_backfill("job", *WEEK)] == [1]
    rig.drain()
    assert (holes(rig), rig.api.status().ok) == ([], True)


def test_a_hole_outlives_attempts_that_fail_or_are_cancelled_but_not_its_job(rig):
    define(rig, cron="@daily")
    for _ in range(2):
        rig.finish(rig.api.backfill("job", "2020-03-01", "2020-03-01")[0].run, code=1)
    rig.api.cancel(rig.api.backfill("job", "2020-03-01", "2020-03-01")[0].run)
    rig.cycle()
    assert holes(rig) == [1]
    rig.api.remove("job")
    assert holes(rig) == []


@pytest.mark.parametrize(
    ("keys", "first", "last", "message"),
    [
        ({"cron": None}, *WEEK, "no schedule"),
        ({"cron": "@reboot"}, *WEEK, "no schedule"),
        ({"cron": "@daily", "enabled": False}, *WEEK, "is disabled"),
        ({"cron": "@daily"}, "2020-03-07", "2020-03-01", "before it begins"),
        ({"cron": "@daily"}, "2999-01-01", "2999-01-02", "has not come"),
        ({"cron": "@daily"}, "March", "2020-03-01", 'from: "March" is not a date'),
        ({"cron": "* * * * *"}, "2020-01-01", "2021-01-01", "limit of 100,000"),
    ],
)
def test_bad_requests_change_nothing(rig, keys, first, last, message):
    rig.api.define("job", "true", **keys)
    with pytest.raises(InvalidInput, match=message):
        rig.api.backfill("job", first, last)
    assert rig.runs() == []


def test_the_command_waits_and_fills_a_hole(any_site):
    command = "echo $TSBRIDGE_DUE >> ledger; test -e mended || test $TSBRIDGE_RUN != 2"
    any_site.define("etl", command, cron="0 12 * * *", tz="UTC")
    arguments = "backfill", "etl", "--from", "2020-03-01", "--to", "2020-03-03", "--wait"
    assert len(any_site.cli(*arguments, code=1).stdout.splitlines()) == 3
    assert "etl for 2020-03-02" in any_site.cli("status").stdout
    any_site.release("mended")
    assert "Made 1 run, and passed over 2 that succeeded" in any_site.cli(*arguments).stderr
    assert [datetime.fromisoformat(line).astimezone(UTC).day for line in any_site.lines("ledger")] == [1, 2, 3, 2]
