"""Work that waits for the success of other work. The rig's clock begins on a Monday at 12:00:30 UTC."""

import pytest
from scheduling import DAY, HOUR, define, states, tick_at

import tsbridge


def running(rig):
    return [rig.api.get(run).job for run in rig.running()]


def finish(rig, job, code=0):
    (run,) = [run for run in rig.running() if rig.api.get(run).job == job]
    rig.finish(run, code)
    return run


@pytest.fixture
def six(rig):
    """The first due time of a report that comes after two jobs of five o'clock."""
    rig.api.set_slots("default", 3)
    define(rig, "export", cron="0 5 * * *")
    define(rig, "load", cron="0 5 * * *")
    due = define(rig, "report", cron="0 6 * * *", after=["export", "load"])
    tick_at(rig, due - HOUR)
    return due


def test_each_success_makes_one_run_with_the_same_due_time(any_site):
    site = any_site
    site.define("export", 'echo "export $TSBRIDGE_DUE" >> ledger; test -z "$FAIL"', cron="0 5 * * *", tz="UTC")
    site.wait(site.api.run("export"))
    site.define("publish", 'echo "publish $TSBRIDGE_DUE" >> ledger', after="export", tz="UTC")
    site.wait(site.api.run("export", env={"FAIL": "1"}))
    causes = [time.run for time in site.api.backfill("export", "2026-01-01", "2026-01-02")]
    site.api.wait_all(causes)
    site.drain()
    assert [line for line in site.lines("ledger") if "publish" in line] == [
        f"publish 2026-01-0{day}T05:00:00+00:00" for day in (1, 2)
    ]
    assert [run.caused_by for run in site.runs("publish")] == causes
    assert f"run {causes[1]}" in site.cli("show", "publish").stdout


def test_a_report_waits_for_all_and_a_retry_releases_it(rig, six):
    failed = finish(rig, "export", 1)
    tick_at(rig, six)
    (waiting,) = rig.api.status().waiting
    assert waiting.why == f"it waits for export, whose run {failed} is failed"
    rig.api.retry(failed)
    finish(rig, "export")
    assert running(rig) == ["load"]
    finish(rig, "load")
    assert running(rig) == ["report"]


def test_todays_report_never_uses_yesterdays_export(rig, six):
    finish(rig, "export")
    finish(rig, "load", 1)
    tick_at(rig, six, six + 23 * HOUR)
    finish(rig, "export", 1)
    finish(rig, "load")
    tick_at(rig, six + DAY)
    assert (running(rig), states(rig, "report")) == ([], ["missed", "pending"])
    assert any("it waits for load" in alert["body"] for alert in rig.alerts() if alert["state"] == "missed")


def test_a_run_by_hand_counts_for_the_waiting_report_and_not_for_the_next(rig, six):
    finish(rig, "export", 1)
    finish(rig, "load")
    tick_at(rig, six, six + HOUR)
    rig.api.run("export")
    rig.advance(60)
    finish(rig, "export")
    finish(rig, "report")
    rig.api.set("export", enabled=False)
    tick_at(rig, six + 23 * HOUR)
    finish(rig, "load")
    tick_at(rig, six + DAY)
    assert running(rig) == []
    by_hand = rig.api.run("report")
    assert rig.running() == [by_hand]


def test_all_runs_of_the_period_must_end_also_one_that_is_due_with_it(rig):
    due = define(rig, "report", cron="0 14 * * *", deadline="10m")
    for number in range(60):  # so that the export is made in a later cycle of the tick
        define(rig, f"other{number}", cron="0 14 * * *", queue="default", priority=-1)
    define(rig, "export")
    rig.api.set("report", after="export")
    for minute in range(-60, 0):
        tick_at(rig, due + 60 * minute)
        rig.drain()
    tick_at(rig, due)
    assert states(rig, "report") == ["pending"]
    tick_at(rig, due + 600)
    assert "deadline: it waits for export, whose run" in rig.runs("report")[0].reason


def test_a_back_fill_goes_by_the_same_periods(rig, six):
    rig.drain()
    first, second = (time.run for time in rig.api.backfill("report", "2026-02-01", "2026-02-02"))
    rig.api.backfill("export", "2026-02-01", "2026-02-02")
    rig.api.backfill("load", "2026-02-02", "2026-02-02")
    rig.drain()
    assert [rig.state(run) for run in (first, second)] == ["pending", "succeeded"]


def test_the_forecast_follows_after(rig, six):
    rig.api.define("publish", "true", after="report")
    rig.advance(2 * HOUR)
    rig.drain()
    rig.tick()
    rig.drain()
    times = {run.job: run for run in rig.api.forecast(until="24h").runs}
    assert times["load"].ends_at == times["report"].starts_at == times["publish"].starts_at
    assert times["report"].starts_at > times["publish"].due_at == times["report"].due_at


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('after = ["b", "c"]', "several jobs only with `cron` or `every`"),
        ('after = "b"', "a cycle"),
        ('after = "d"', 'unknown job "d"'),
        ('after = "c"\non_file = "/x/*"', "`on_file` cannot go with"),
    ],
)
def test_what_is_refused(rig, keys, message):
    others = '[jobs.b]\ncommand = "x"\nafter = "a"\n[jobs.c]\ncommand = "x"\n'
    with pytest.raises(tsbridge.InvalidInput, match=message):
        rig.api.apply_text(f'{others}[jobs.a]\ncommand = "x"\n{keys}')


def test_rename_follows_and_remove_refuses(rig, six):
    rig.api.define("publish", "true", after="export")
    tick_at(rig, six)
    rig.api.rename("export", "dump")
    with pytest.raises(tsbridge.InvalidInput, match="dump"):
        rig.api.remove("dump")
    with pytest.raises(tsbridge.InvalidInput, match="a cycle"):
        rig.api.set("dump", after="publish")
    rig.drain()
    assert (states(rig, "report"), states(rig, "publish")) == (["succeeded"], ["succeeded"])


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (1, "missed")])
def test_a_one_off_follows_a_batch_and_a_run(site, code, state):
    site.api.set_slots("default", 3)
    first = site.block()
    site.api.submit_many(["true", f"{site.gate('batch')}; exit {code}"], batch="talks")
    last = int(site.cli("submit", "--after", "talks", "--after", first, "true").stdout)
    site.release()
    site.wait(first)
    assert "it waits for the batch talks" in site.cli("show", last).stdout
    site.release("batch")
    assert site.wait(last).state == state
    assert code == 0 or site.api.get(last).reason == "it comes after the batch talks, which did not succeed"


def test_a_miss_is_passed_on_and_unknown_work_is_refused(rig):
    first = rig.api.submit("true")
    second = rig.api.submit("true", after=first, batch="b")
    third = rig.api.submit("true", after="b")
    rig.finish(first, 1)
    assert [rig.state(run) for run in (second, third)] == ["missed"] * 2
    for keys in ({"after": 99}, {"after": "c"}, {"after": "b", "batch": "b"}):
        with pytest.raises(tsbridge.InvalidInput):
            rig.api.submit("true", **keys)
