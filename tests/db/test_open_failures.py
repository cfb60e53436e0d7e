"""A failure stays open until its work is done or acknowledged, and no retry or resume repeats finished work."""

import os
from pathlib import Path

import pytest

from tests.support.chain_driver import written
from tests.support.scheduling import DAY, HOUR, define
from tsbridge import InvalidInput
from tsbridge.cli.look import dashboard
from tsbridge.runner import tickets


@pytest.fixture
def inbox(rig):
    folder = rig.dir / "inbox"
    folder.mkdir()
    rig.api.define("load", "true", on_file=f"{folder}/*", settle="0s")
    return folder


def send(rig, path, text="data"):
    path.write_text(text)
    os.utime(path, (rig.now, rig.now))
    rig.advance(1)


def load(rig, inbox, **codes):
    """Send a file for each name, and have its run end with that code. Return the runs."""
    for name in codes:
        send(rig, inbox / name)
    rig.tick()
    runs = []
    for code in codes.values():
        runs += rig.running()
        rig.finish(runs[-1], code)
    return runs


def loaded(rig):
    """Let all go on, and return the names of the files whose commands ran meanwhile."""
    before = len(rig.events)
    running = list(rig.work.values())
    rig.tick()
    rig.drain()
    started = [*running, *(work for what, work in rig.events[before:] if what == "start")]
    return [Path(work.env["TSBRIDGE_FILE"]).name for work in started]


def still_open(rig):
    return sorted(run.id for run in rig.api.history(open=True))


def kinds(rig):
    return [alert["kind"] for alert in rig.alerts()]


def test_a_jobs_name_means_its_open_failures(rig, inbox):
    a, _, c, last = load(rig, inbox, a=1, b=0, c=1, d=0)
    assert still_open(rig) == [a, c]
    assert rig.api.show("load").run.id == c
    assert rig.api.get("load").id == last
    rig.api.retry("load")
    rig.api.retry("load")
    assert loaded(rig) == ["a", "c"]
    rig.api.retry("load")
    assert (loaded(rig), rig.api.status().ok) == ([], True)


def test_with_no_open_failure_the_name_means_a_latest_run_that_did_not_succeed(rig, inbox):
    load(rig, inbox, a=0, b=1)
    rig.api.ack("load")
    rig.api.retry_many(job="load")
    assert loaded(rig) == ["b"]


def test_a_back_fills_failure_is_retried_and_not_the_day_after_it(rig):
    define(rig, "etl", cron="@daily")
    rig.api.define("report", "true", after="etl")
    failed, _ = rig.api.backfill("etl", "2026-02-27", "2026-02-28")
    rig.finish(failed.run, 1)
    rig.drain()
    rig.api.retry("etl")
    rig.drain()
    assert [run.due_at.day for run in rig.runs("report")] == [28, 27]


@pytest.mark.parametrize("tick_comes_first", [False, True])
@pytest.mark.parametrize("settle", ["0s", "1m"])
def test_a_mended_file_is_loaded_once(rig, inbox, tick_comes_first, settle):
    (run,) = load(rig, inbox, a=1)
    rig.api.set("load", settle=settle)
    send(rig, inbox / "a", "mended")
    if tick_comes_first:
        rig.tick()
    rig.api.retry(run)
    names = loaded(rig)
    for _ in range(2):
        rig.advance(60)
        rig.api.retry(run)
        names += loaded(rig)
    assert (names, still_open(rig)) == (["a"], [])


def test_a_file_that_is_mended_while_its_retry_waits_is_loaded_once(site):
    (site.dir / "inbox").mkdir()
    (file := site.dir / "inbox" / "a").write_text("bad")
    site.define(
        "load", 'grep mended "$TSBRIDGE_FILE" >> ledger', on_file=str(file), settle="0s", retries=1, retry_delay="0s"
    )
    site.tick()
    site.drain()
    site.api.pause("load")
    retry = site.api.retry("load")
    file.write_text("mended")
    site.api.unpause("load")
    assert site.wait(retry).reason == "the earlier failure stands, since its file had gone or changed"
    site.tick()
    site.drain()
    assert (site.lines("ledger"), site.api.status().failing) == (["mended"], [])


def test_a_file_that_has_gone_is_retried_only_by_force(site):
    (site.dir / "a").write_text("data")
    site.define("load", "test -e moved || { mv a moved; false; }", on_file=str(site.dir / "a"), settle="0s")
    site.tick()
    site.drain()
    assert "its file has gone" in site.cli("retry", "load", code=2).stderr
    site.cli("retry", "load", "--force", "--wait")


def test_the_retry_of_a_file_that_is_arriving_waits_for_it_to_settle(rig, inbox):
    (run,) = load(rig, inbox, a=1)
    rig.api.set("load", settle="10m")
    send(rig, inbox / "a", "half")
    retry = rig.api.retry(run)
    assert rig.running() == []
    assert (rig.api.retry(run, force=True), rig.running()) == (retry, [retry])


def test_a_file_that_is_retried_while_its_job_is_disabled_is_loaded_once(rig, inbox):
    (run,) = load(rig, inbox, a=1)
    rig.api.set("load", enabled=False)
    send(rig, inbox / "a", "mended")
    rig.finish(rig.api.retry(run))
    rig.api.set("load", enabled=True)
    assert loaded(rig) == []


def test_a_failure_whose_work_a_later_run_has_done_alerts_but_is_not_open(rig):
    rig.api.set_slots("default", 2)
    rig.api.define("job", "true", overlap="allow")
    first, second = rig.api.run("job"), rig.api.run("job")
    rig.finish(second)
    rig.finish(first, 1)
    assert (still_open(rig), kinds(rig), rig.api.retry(first)) == ([], ["failure"], second)


def test_status_has_room_for_a_command_for_each_failing_job(rig):
    for job in "abcd":
        rig.api.define(job, "true")
        for number in range(7):
            rig.finish(rig.api.run(job, env={f"PART{number}": "yes"}), 1)
    rig.tick()
    shown = "\n".join(dashboard.lines(rig.api.status(), room=23))
    assert all(f"7 runs  tsbridge retry {job}" in shown for job in "abcd")


def test_a_file_that_was_sent_again_is_not_retried(rig, inbox):
    load(rig, inbox, a=1, b=1)
    load(rig, inbox, a=0)
    rig.api.retry_many(job="load")
    rig.api.retry_many(queue="default")
    assert loaded(rig) == ["b"]


def test_neither_numbers_nor_time_nor_pruning_close_a_failure(rig, inbox):
    names = [f"f{number:02}" for number in range(60)]
    runs = load(rig, inbox, **dict.fromkeys(names, 1))
    rig.finish(one_off := rig.api.submit("true"), 1)
    load(rig, inbox, **dict.fromkeys(names[10:], 0))
    rig.advance(400 * DAY)
    load(rig, inbox, late=0)
    rig.api.prune(older_than="1d")
    status = rig.api.status()
    assert still_open(rig) == [*runs[:10], one_off]
    assert [(each.job, each.count, each.remedy) for each in status.open_failures] == [
        ("load", 10, "retry load"),
        (None, 1, None),
    ]
    assert "recovery" not in kinds(rig)


def test_pruning_does_not_make_done_work_undone(rig, inbox):
    (failed,) = load(rig, inbox, a=1)
    (success,) = load(rig, inbox, a=0)
    rig.advance(2 * DAY)
    load(rig, inbox, b=0)
    rig.api.prune(older_than="1d")
    assert (rig.api.retry(failed), loaded(rig)) == (success, [])


def test_the_id_of_a_success_repeats_it(rig, inbox):
    (success,) = load(rig, inbox, a=0)
    rig.api.retry(success)
    assert loaded(rig) == ["a"]


def test_a_success_that_began_earlier_does_not_close_a_failure(rig):
    rig.api.set_slots("default", 2)
    rig.api.define("job", "true", overlap="allow")
    first, second = rig.api.run("job"), rig.api.run("job")
    rig.finish(second, 1)
    rig.finish(first)
    assert still_open(rig) == [second]


def test_a_cancelled_retry_leaves_the_failure_open(rig):
    rig.finish(failed := rig.api.submit("true", batch="b"), 1)
    rig.api.cancel(rig.api.retry(failed))
    rig.cycle()
    assert still_open(rig) == [failed]
    assert len(rig.api.retry_many(batch="b")) == 1
    rig.drain()
    assert (still_open(rig), rig.api.wait_all(batch="b")) == ([], [])


def test_a_one_off_that_is_submitted_again_with_its_key_is_the_same_work(rig):
    rig.finish(failed := rig.api.submit("mail", key="order-7", stdin="Dear", batch="b"), 1)
    rig.finish(other := rig.api.submit("mail", key="order-7", stdin="Dear", env={"TO": "bob"}), 1)
    rig.finish(success := rig.api.submit("mail", key="order-7", stdin="Dear"))
    assert (still_open(rig), rig.api.retry(failed), rig.api.wait_all(batch="b")) == ([other], success, [])


def test_failures_go_with_a_rename_and_end_with_their_job(rig, inbox):
    runs = load(rig, inbox, a=1, b=1)
    rig.api.rename("load", "import")
    assert rig.api.retry_many(job="import", dry_run=True) == runs
    rig.api.remove("import")
    assert still_open(rig) == []


def test_ack_takes_filters(rig, inbox):
    old = load(rig, inbox, a=1)
    rig.advance(2 * HOUR)
    new = load(rig, inbox, b=1)
    assert rig.api.ack(job="load", since="1h") == new
    assert rig.api.ack(queue="default", state="failed") == old
    with pytest.raises(InvalidInput, match="name some runs"):
        rig.api.ack()


COLD_BACKUP = written(stop={}, copy={"after": "stop"}, start={"after": "copy", "cleans_up": "stop"})


def back_up(rig, *codes):
    rig.api.define("backup", steps=COLD_BACKUP, window="12:00-13:00", tz="UTC")
    run = rig.api.run("backup")
    for code in codes:
        rig.finish(*rig.running(), code)
    rig.advance(2 * HOUR)
    return run


def steps_run(rig):
    before = len(rig.started)
    rig.drain()
    return [rig.api.get(run).step for run in rig.started[before:]]


def test_what_is_only_a_clean_up_does_not_wait_for_the_window(rig):
    rig.api.resume(back_up(rig, 0, 0, 1))
    assert (steps_run(rig), still_open(rig)) == (["start"], [])


def test_force_also_starts_a_resume_that_is_waiting_already(rig):
    failed = back_up(rig, 0, 1, 0)
    resumed = rig.api.resume(failed)
    assert steps_run(rig) == []
    assert rig.api.resume(failed, force=True) == resumed
    assert steps_run(rig) == ["stop", "copy", "start"]


def test_an_old_resume_goes_on_from_the_latest_try(rig):
    rig.api.define("chain", steps=written(a={}, b={"after": "a"}))
    first = rig.api.run("chain")
    rig.finish(*rig.running(), 1)
    rig.api.resume(first)
    for code in (0, 1):
        rig.finish(*rig.running(), code)
    rig.api.resume(first)
    assert steps_run(rig) == ["b"]


def test_a_resume_starts_afresh_with_a_file_that_has_changed(rig):
    send(rig, file := rig.dir / "a")
    rig.api.define("chain", steps=written(a={}, b={"after": "a"}), on_file=str(file), settle="0s")
    rig.tick()
    for code in (0, 0, 1):
        rig.finish(*rig.running(), code)
    send(rig, file, "mended")
    rig.api.resume("chain")
    assert steps_run(rig) == ["(only_if)", "a", "b"]
    rig.tick()
    assert (steps_run(rig), still_open(rig)) == ([], [])


def test_a_guard_closes_no_failure_though_a_missed_run_has_taken_its_place(rig):
    rig.api.define("job", "true", only_if="false", deadline="1m")
    rig.finish(rig.api.run("job"), 1)
    rig.api.pause(queue="default")
    missed = rig.api.run("job")
    rig.advance(61)
    rig.api.unpause(queue="default")
    rig.cycle()
    rig.finish(rig.api.retry("job"), 1, cause=tickets.NOT_WANTED)
    assert still_open(rig) == [missed]


def test_a_resume_that_would_be_refused_is_not_suggested(rig):
    rules = [
        {"when": "TRUE", "do": "START a"},
        {"when": "a FAILED", "do": "START undo"},
        {"when": "a SUCCEEDED", "do": "END 0"},
        {"when": "undo COMPLETED", "do": "END 1"},
    ]
    rig.api.define("chain", steps=written(a={}, undo={}), rules=rules, allow_stall=True)
    run = rig.api.run("chain")
    for code in (1, 0):
        rig.finish(*rig.running(), code)
    assert rig.api.status().open_failures[0].latest[0].remedy == f"retry {run}"
    assert "Resume:" not in rig.alerts()[0]["body"]


def test_alerts_name_the_file_and_the_key(rig, inbox):
    load(rig, inbox, orders=3)
    rig.finish(run := rig.api.submit("sendmail -oi -t", key="order-7"), 75)
    assert [alert["title"].partition(": ")[2] for alert in rig.alerts()] == [
        "load failed with exit code 3 (orders)",
        f"one-off run {run} failed with exit code 75 (order-7)",
    ]


def test_a_bad_night_on_the_command_line(any_site):
    site = any_site
    (inbox := site.dir / "inbox").mkdir()
    site.define("load", 'grep good "$TSBRIDGE_FILE" >> ledger', on_file=f"{inbox}/*.csv", settle="0s")
    for name, text in (("a.csv", "bad"), ("b.csv", "good b")):
        (inbox / name).write_text(text)
        site.tick()
        site.drain()
    site.wait(mail := site.submit("false", key="order-7"))
    (failed,) = [run["id"] for run in site.json("history", "load", "--open")]
    assert f"{failed} load a.csv exit 1 tsbridge retry {failed}" in " ".join(site.cli("status").stdout.split())
    assert "order-7: false" in site.cli("history").stdout
    assert f"This is run {failed}, an open failure" in site.cli("log", "load").stderr

    (inbox / "a.csv").write_text("good a")
    retry = site.cli("retry", "load", "--wait").stdout.strip()
    site.tick()
    assert f"run {retry} has done its work" in site.cli("retry", failed, "--wait").stderr
    assert "Nothing is undone" in site.cli("retry", "load").stderr
    assert f"({mail})" in site.cli("ack", "--queue", "default").stderr
    assert (site.lines("ledger"), site.api.status().ok) == (["good b", "good a"], True)
