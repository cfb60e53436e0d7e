"""Work that waits for the success of other work. The rig's clock begins on a Monday at 12:00:30 UTC."""

import shutil
from datetime import datetime

import pytest

import tsbridge
from tests.support.scheduling import DAY, HOUR, define, states, tick_at
from tsbridge.jobs import pairs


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
    assert waiting.why == f"it waits for export, whose run {failed} ended as failed"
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
    tick_at(rig, six + DAY)
    finish(rig, "load")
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


def test_each_hour_rests_on_the_daily_run(rig):
    due = define(rig, "load", cron="0 13 * * *")
    define(rig, "report", after="load")
    for hour in range(25):
        tick_at(rig, due + hour * HOUR)
        if hour < 24:
            rig.drain()
    assert states(rig, "report") == ["succeeded"] * 24 + ["pending"]


def test_a_later_ordinary_run_makes_up_for_a_due_time(rig):
    due = define(rig, "load", cron="10 * * * *")
    define(rig, "report", cron="30 12 * * *", after="load")
    tick_at(rig, due)
    finish(rig, "load", 1)
    tick_at(rig, due + 1200)
    rig.finish(rig.api.run("load", env={"ONLY": "a part"}))
    assert running(rig) == []
    tick_at(rig, due + HOUR)
    finish(rig, "load")
    assert running(rig) == ["report"]


def test_a_run_that_is_begun_again_holds_the_report_until_it_is_mended_or_acknowledged(rig, six):
    rig.drain()
    again = rig.api.run("load")
    tick_at(rig, six)
    assert running(rig) == ["load"]
    rig.finish(again, 1)
    assert running(rig) == []
    rig.api.ack(again)
    assert running(rig) == ["report"]


def test_an_ack_is_no_success(rig, six):
    finish(rig, "export")
    rig.api.ack(finish(rig, "load", 1))
    tick_at(rig, six)
    assert running(rig) == []


@pytest.mark.parametrize("release", ["force", "force later", "load", "next due time"])
def test_the_retry_of_a_missed_report_waits_as_that_did(rig, six, release):
    rig.api.set("report", deadline="1h")
    finish(rig, "export")
    finish(rig, "load", 1)
    tick_at(rig, six, six + HOUR)
    rig.api.set("report", unset="deadline")
    retry = rig.api.retry("report", force=release == "force")
    assert running(rig) == (["report"] if release == "force" else [])
    if release == "force later":
        assert rig.api.retry("report", force=True) == retry
    elif release == "load":
        rig.finish(rig.api.retry("load"))
    elif release == "next due time":
        tick_at(rig, six + DAY)
    rig.drain()
    assert states(rig, "report").count("succeeded") == 1
    assert rig.state(retry) == ("missed" if release == "next due time" else "succeeded")


@pytest.mark.parametrize("schedule", [{"cron": "0 5 * * *"}, {}])
def test_part_of_a_job_is_no_success(rig, schedule):
    rig.api.define("load", steps={"a": "true", "b": {"command": "true", "after": "a"}}, tz="UTC", **schedule)
    rig.api.define("publish", "true", after="load")
    due = define(rig, "report", cron="0 6 * * *", after="load")
    tick_at(rig, due - HOUR)
    failed = rig.runs("load")[0].id if schedule else rig.api.run("load")
    rig.finish(rig.running()[0], 1)
    tick_at(rig, due)
    rig.api.run("load", start=["b"])
    rig.drain()
    assert (states(rig, "report"), states(rig, "publish")) == (["pending"], [])
    rig.api.retry(failed)
    rig.drain()
    assert (states(rig, "report"), states(rig, "publish")) == (["succeeded"], ["succeeded"])


@pytest.mark.parametrize(
    ("keys", "state"),
    [
        ({"not_on": "03-03"}, "succeeded"),
        ({"ends": "2026-03-02"}, "pending"),
        ({"cron": "0 13 * * mon"}, "succeeded"),
        ({"cron": "@reboot"}, "succeeded"),
    ],
)
def test_on_a_day_without_a_load(rig, keys, state):
    define(rig, "load", **{"cron": "0 13 * * *"} | keys)
    due = define(rig, "report", cron="0 14 * * *", after="load")
    rig.api.run("load")
    for time in (due - HOUR, due, due + DAY - HOUR, due + DAY):
        tick_at(rig, time)
        rig.drain()
    assert states(rig, "report") == ["succeeded", state]


def test_a_due_time_that_was_merged_counts_as_the_run_that_took_its_work(rig):
    due = define(rig, "load", cron="0 13 * * *", overlap="merge")
    define(rig, "report", cron="0 14 * * *", after="load")
    rig.api.submit("true")
    rig.api.run("load")
    tick_at(rig, due, due + HOUR)
    rig.drain()
    assert (states(rig, "load"), states(rig, "report")) == (["succeeded", "skipped"], ["succeeded"])


@pytest.mark.parametrize("load_is", ["asked for", "a step", "a follower"])
def test_a_night_without_a_load_holds_its_own_report_and_no_later_one(rig, load_is):
    rig.api.define("first", "true")
    rig.api.define("load", "true", **{"after": "first"} if load_is == "a follower" else {})
    if load_is == "a step":
        rig.api.define("first", steps={"only": {"job": "load"}})
    due = define(rig, "report", cron="0 6 * * *", after="load")
    tick_at(rig, due, due + DAY - HOUR)
    assert "which has not succeeded since" in rig.api.status().waiting[0].why
    rig.api.run("load" if load_is == "asked for" else "first")
    for time in (due + DAY, due + 2 * DAY):
        rig.drain()
        tick_at(rig, time)
    assert states(rig, "report") == ["succeeded", "succeeded", "pending"]


def test_a_back_fill_waits_for_the_follower_of_its_own_day(rig, six):
    rig.api.define("publish", "true", after="export")
    rig.api.set("report", after="publish")
    first, second = (time.run for time in rig.api.backfill("report", "2026-02-01", "2026-02-02"))
    rig.api.backfill("export", "2026-02-02", "2026-02-02")
    rig.drain()
    assert [rig.state(run) for run in (first, second)] == ["pending", "succeeded"]


def test_pruning_spares_the_success_that_a_report_will_rest_on(rig):
    due = define(rig, "load", cron="0 13 * * mon")
    define(rig, "report", cron="0 14 * * *", after="load")
    tick_at(rig, due)
    rig.drain()
    rig.api.run("load", env={"ONLY": "a part"})
    for day in range(3):
        tick_at(rig, due + HOUR + day * DAY)
        assert "report" in running(rig) or day == 0
        rig.drain()
        rig.advance(1)
        rig.api.prune(older_than="0s")


# After files


@pytest.fixture
def inbox(rig):
    """The report is due at `rig.six`."""
    (folder := rig.dir / "inbox").mkdir()
    rig.api.set_slots("default", 2)
    rig.api.define("load", "true", on_file=f"{folder}/*.csv")
    rig.six = define(rig, "report", cron="0 6 * * *", after="load")
    tick_at(rig, rig.six - 600)
    return folder


def arrive(rig, inbox, *names, at):
    for name in names:
        (inbox / name).write_text(f"{name} of {at}")
    tick_at(rig, rig.six + at)


@pytest.mark.parametrize("remedy", ["retry", "ack"])
def test_a_report_waits_for_failed_and_settling_files(rig, inbox, remedy):
    arrive(rig, inbox, "a.csv", "b.csv", at=-300)
    arrive(rig, inbox, at=-240)
    failed = finish(rig, "load", 1)
    finish(rig, "load")
    arrive(rig, inbox, "c.csv", at=0)
    assert rig.api.status().waiting[0].why == f"it waits for load, whose run {failed} ended as failed"
    getattr(rig.api, remedy)(failed)
    rig.drain()
    assert rig.api.status().waiting[0].why == "it waits for load, which has a file that is still settling"
    arrive(rig, inbox, at=60)
    finish(rig, "load")
    assert running(rig) == ["report"]


@pytest.mark.parametrize(("comes_at", "next_report"), [(0, "pending"), (DAY - HOUR, "succeeded")])
def test_a_file_counts_for_the_report_before_whose_due_time_it_came(rig, inbox, comes_at, next_report):
    arrive(rig, inbox, *["a.csv"] * (not comes_at), at=0)
    arrive(rig, inbox, *["a.csv"] * bool(comes_at), at=comes_at + 1)
    for time in (comes_at + 120, DAY):
        arrive(rig, inbox, at=time)
        rig.drain()
    assert states(rig, "report") == ["succeeded", next_report]


@pytest.mark.parametrize("mishap", ["is renamed", "grows while it loads", "is not watched any more"])
def test_a_file_that_came_in_time_is_waited_for_although_it(rig, inbox, mishap):
    arrive(rig, inbox, "a.csv", at=-300)
    arrive(rig, inbox, "b.csv", at=0)
    finish(rig, "load")
    if mishap == "is renamed":
        (inbox / "b.csv").rename(inbox / "c.csv")
    elif mishap == "is not watched any more":
        rig.api.set("load", enabled=False)
    arrive(rig, inbox, at=60)
    if mishap == "grows while it loads":
        rig.finish(rig.running()[0], file_changed=True)
    assert rig.api.status().waiting[0].why.endswith("still settling")


def test_an_ack_releases_the_report_at_once(rig, inbox):
    arrive(rig, inbox, "a.csv", "b.csv", at=-300)
    arrive(rig, inbox, at=0)
    failed = finish(rig, "load", 1)
    rig.drain()
    rig.api.ack(failed)
    assert running(rig) == ["report"]


def test_files_that_keep_coming_do_not_hold_it(rig, inbox):
    for minute in range(-2, 2):
        arrive(rig, inbox, f"{minute}.csv", at=60 * minute)
        assert "report" not in running(rig)
        if minute < 1:
            rig.drain()
    arrive(rig, inbox, "2.csv", at=120)
    finish(rig, "load")
    assert sorted(running(rig)) == ["load", "report"]


def test_late_files_that_come_together_are_all_waited_for(rig, inbox):
    arrive(rig, inbox, at=0)
    arrive(rig, inbox, "a.csv", "b.csv", at=HOUR)
    arrive(rig, inbox, at=HOUR + 60)
    finish(rig, "load")
    assert running(rig) == ["load"]
    finish(rig, "load")
    assert running(rig) == ["report"]


def test_a_file_that_changes_before_its_run_starts_is_still_waited_for(rig, inbox):
    arrive(rig, inbox, "a.csv", "b.csv", at=-300)
    arrive(rig, inbox, at=0)
    arrive(rig, inbox, "b.csv", at=60)
    rig.drain()
    assert (states(rig, "load"), states(rig, "report")) == (["succeeded", "skipped"], ["pending"])
    arrive(rig, inbox, at=180)
    rig.drain()
    assert states(rig, "report") == ["succeeded"]


def test_it_waits_while_the_folder_cannot_be_looked_at(rig, inbox):
    arrive(rig, inbox, "a.csv", at=-300)
    arrive(rig, inbox, at=-240)
    rig.drain()
    shutil.move(inbox, rig.dir / "away")
    tick_at(rig, rig.six)
    assert rig.api.status().waiting[0].why == "it waits for load, whose files cannot be looked at"
    shutil.move(rig.dir / "away", inbox)
    tick_at(rig, rig.six + 60)
    assert running(rig) == ["report"]


def test_a_follower_is_up_to_date_only_if_the_files_behind_it_are(rig, inbox):
    rig.api.define("index", "true", after="load")
    rig.api.set("report", after="index")
    arrive(rig, inbox, "a.csv", "b.csv", at=-300)
    arrive(rig, inbox, at=0)
    failed = finish(rig, "load", 1)
    rig.drain()
    assert states(rig, "report") == ["pending"]
    rig.finish(rig.api.retry(failed))
    assert running(rig) == ["index"]
    finish(rig, "index")
    assert running(rig) == ["report"]


# What is said of a pair

BERLIN = '[jobs.load]\ncommand = "true"\ncron = "{}"\ntz = "Europe/Berlin"\n'
NEW_YORK = '[jobs.report]\ncommand = "true"\ncron = "{}"\ntz = "America/New_York"\nafter = "load"\n'


@pytest.mark.parametrize(
    ("load", "report", "date"),
    [
        ("30 11 * * *", "0 6 * * *", "2026-03-08"),
        ("0 12 * * *", "0 6 * * *", "2026-03-08"),
        ("30 11 * * mon", "0 6 * * *", "2026-03-09"),
        ("30 11 * * *", "0 6 1 * *", None),
        ("0 11 * * *", "0 6 * * *", None),
        ("30 12 * * *", "0 6 * * *", None),
        ("30 * * * *", "0 6 * * *", None),
        ("30 11 * * *", "0 * * * *", None),
    ],
)
def test_a_pair_whose_order_a_clock_change_swaps_is_refused(rig, load, report, date):
    problems = rig.api.check_text(BERLIN.format(load) + NEW_YORK.format(report)).problems
    assert [str(problem).partition(" a clock change")[0] for problem in problems] == [
        f"jobs.report.after: on {date}"
    ] * bool(date)
    assert all("give both the same `tz`" in str(problem) for problem in problems)


def test_the_refusal_sees_through_a_follower_and_names_a_day_on_which_the_order_changes(rig):
    jobs = (
        NEW_YORK.format("0 6 * * *").replace('after = "load"', "") + BERLIN.format("30 11 * * *") + 'after = "copy"\n'
    )
    (problem,) = rig.api.check_text(jobs + '[jobs.copy]\ncommand = "true"\nafter = "report"').problems
    assert "on 2026-03-29 a clock change has load due before report" in str(problem)


def test_a_change_of_either_job_is_refused_but_a_stored_pair_stops_no_other_command(site, monkeypatch):
    site.api.apply_text(BERLIN.format("0 9 * * *") + NEW_YORK.format("0 6 * * *"))
    for job, cron in (("load", "30 11 * * *"), ("report", "30 3 * * *")):
        with pytest.raises(tsbridge.InvalidInput, match="clock change"):
            site.api.set(job, cron=cron)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(pairs, "swap", lambda *pair: None)
        site.api.set("load", cron="30 11 * * *")
    site.api.set("report", timeout="1h")
    assert any("clock change" in each.message and not each.ok for each in site.api.doctor())


def test_next_says_which_run_it_will_rest_on(rig, inbox):
    define(rig, "export", cron="0 23 * * *")
    rig.api.set("report", after=["export", "load"])
    assert rig.api.next_times("report", after=datetime.fromisoformat("2026-03-03T00:00Z")).rests_on == [
        "the run of export that is due 7h earlier, at 2026-03-02T23:00:00+00:00",
        "a success of load after 2026-03-02T06:00:00+00:00, and all the files that have come by then",
    ]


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


@pytest.mark.parametrize("named", ["run", "batch"])
@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (1, "missed")])
def test_pruning_spares_what_a_one_off_waits_for(rig, named, code, state):
    first = rig.api.submit("true", batch="a", alert="never")
    follower = rig.api.submit("true", after=first if named == "run" else "a", at="1d")
    rig.api.submit("true")
    rig.finish(first, code)
    rig.drain()
    rig.advance(2 * HOUR)
    rig.api.prune(older_than="0s")
    rig.tick(rig.now + DAY)
    rig.drain()
    assert rig.state(follower) == state


def test_a_circle_of_one_offs_is_refused(rig):
    rig.api.submit("true", batch="a")
    second = rig.api.submit("true", batch="b", after="a")
    rig.api.submit("true", batch="c", after=second)
    for after in ("b", "c", second):
        with pytest.raises(tsbridge.InvalidInput, match="waits for its own batch a"):
            rig.api.submit("true", batch="a", after=after)
        with pytest.raises(tsbridge.InvalidInput, match="waits for its own batch a"):
            rig.api.submit_many(["true"], batch="a", after=after)
    rig.drain()
    last = rig.api.submit("true", batch="a", after="b")
    assert rig.running() == [last]


def test_a_retry_cannot_close_a_circle(rig):
    rig.finish(rig.api.submit("true", batch="a"))
    failed = rig.api.submit("true", batch="b", after="a")
    rig.finish(failed, 1)
    rig.api.submit("true", batch="a", after="b", at="1h")
    with pytest.raises(tsbridge.InvalidInput, match="waits for its own batch b"):
        rig.api.retry(failed)
