"""What is removed as it grows old, and what stays."""

import os

import pytest

from tsbridge import sizes
from tsbridge.db import retention
from tsbridge.db.fields import db
from tsbridge.db.models import Attempt, Batch, Hold

DAY = 86400
CHAIN = {"steps": {"a": "true", "b": {"command": "true", "after": ["a"]}}}


@pytest.fixture(autouse=True)
def small_numbers(monkeypatch):
    monkeypatch.setattr(retention, "SUCCESSES_KEPT", 3)
    monkeypatch.setattr(sizes, "PRUNED_AT_ONCE", 2)


def ran(rig, run, code=0, output=b"said"):
    """Have each command of the run succeed but the last, which ends with this code."""
    while running := rig.running():
        is_last = rig.command(running[0]).variables.get("TSBRIDGE_STEP") != "a"
        rig.finish(running[0], code if is_last else 0, output)
    return run


def aged(path, now):
    path.touch()
    os.utime(path, (now, now))
    return path


def test_the_output_of_old_successes_goes_apart_from_each_jobs_latest(rig):
    rig.api.define("often", "true")
    rig.api.define("seldom", "true")
    seldom, failed = ran(rig, rig.api.run("seldom")), ran(rig, rig.api.run("often"), code=1)
    silent = ran(rig, rig.api.run("often"), output=b"")
    often = [ran(rig, rig.api.run("often")) for _ in range(6)]
    one_off = ran(rig, rig.api.submit("true"))
    rig.tick(rig.now + 29 * DAY)
    assert {rig.api.output(run) for run in [*often, one_off]} == {b"said"}
    rig.tick(rig.now + 2 * DAY)
    assert {rig.api.output(run) for run in [*often[:3], one_off]} == {retention.REMOVED}
    assert {rig.api.output(run) for run in [*often[3:], seldom, failed]} == {b"said"}
    assert (rig.api.output(silent), len(rig.runs())) == (b"", 10)


def test_steps_keep_their_output_as_their_chain_does(rig):
    rig.api.define("chain", **CHAIN)
    failed = ran(rig, rig.api.run("chain"), code=1)
    chains = [ran(rig, rig.api.run("chain")) for _ in range(4)]
    rig.tick(rig.now + 31 * DAY)
    outputs = [rig.api.output(run, step="a") for run in (failed, *chains)]
    assert outputs == [b"said", retention.REMOVED, b"said", b"said", b"said"]


def test_what_the_first_release_stored_stays(rig):
    run = ran(rig, rig.api.submit("true"))
    with rig.session():
        Attempt.update(expendable_since=None).execute()
    rig.tick(rig.now + 31 * DAY)
    assert rig.api.output(run) == b"said"


def test_sqlite_gives_the_space_back(rig):
    for _ in range(200):
        ran(rig, rig.api.submit("true"), output=bytes(32 << 10))  # the most that the database keeps
    with rig.session():
        before = db.pragma("page_count")
    rig.tick(rig.now + 31 * DAY)
    with rig.session():
        assert db.pragma("page_count") < before / 2


def test_a_tick_that_runs_out_of_time_leaves_the_rest_to_the_next(rig, monkeypatch):
    runs = [ran(rig, rig.api.submit("true")) for _ in range(5)]
    monkeypatch.setattr(retention, "TICK_SHARE", 0)
    rig.advance(31 * DAY)
    removed = []
    for _ in range(3):
        rig.tick(rig.now + 60)
        removed.append([rig.api.output(run) for run in runs].count(retention.REMOVED))
    assert removed == [2, 4, 5]


def test_old_history_goes_whole_but_for_what_is_still_needed(rig):
    rig.api.define("chain", **CHAIN)
    resumed, _, latest = (ran(rig, rig.api.run("chain"), code=1) for _ in range(3))
    rig.api.submit_many(["true"] * 3, batch="old")
    rig.drain()
    rig.api.pause("chain")
    waiting = rig.api.resume(resumed, start=["b"])
    rig.advance(DAY)
    assert rig.api.prune(older_than="1h").runs == 4
    assert [run.id for run in rig.runs() if not run.step] == [resumed, latest, waiting]
    with rig.session():
        assert (Batch.select().count(), Attempt.select().count()) == (0, 6)


def test_ended_holds_go_after_a_season(rig):
    rig.api.define("job", "true")
    rig.api.pause("job")
    rig.api.pause(queue="default")
    rig.advance(60)
    rig.api.unpause("job")
    for days, left in ((80, ["job", "default"]), (20, ["default"])):
        rig.tick(rig.now + days * DAY)
        with rig.session():
            assert [hold.name for hold in Hold.select().order_by(Hold.id)] == left


def test_leftovers_go_and_the_files_of_running_work_stay(rig):
    home = rig.dir / "home"
    rig.api.define("chain", **CHAIN)
    rig.api.run("chain")
    (step,) = rig.running()
    token, scratch = rig.work[step].ticket.token, rig.command(step).variables["TSBRIDGE_SCRATCH"]
    needed = [home / f"logs/{token}.{step}.log", home / f"output/{token}.{step}.values", home / scratch]
    left = [home / name for name in ("logs/nobody.log", "output/ts-out.abc", "scratch/7-file")]
    for path in needed + left:
        aged(path, rig.now)
    (home / "output/link").symlink_to("../logs/gone")
    os.utime(home / "output/link", (rig.now, rig.now), follow_symlinks=False)
    rig.tick(rig.now + 31 * DAY)
    assert {path for folder in ("logs", "output", "scratch") for path in (home / folder).iterdir()} == set(needed)


def test_log_files_output_and_history_go_on_each_database(any_site):
    site = any_site
    runs = [site.wait(site.submit(command, alert="never")).id for command in ("seq 20000; false", "seq 20000", "true")]
    assert site.api.prune(logs="0s").logs == 2
    assert (list((site.home / "logs").iterdir()), site.api.output(runs[1])) == ([], retention.REMOVED)
    assert b"bytes cut" in site.api.output(runs[0])
    assert site.api.prune(older_than="0s").runs == 2
