"""Each file that arrives gets exactly one run."""

import os
import shutil

import pytest
from harness import until

from tsbridge.scheduler import folders


@pytest.fixture
def inbox(rig):
    (folder := rig.dir / "inbox").mkdir()
    rig.api.define("load", "true", on_file=f"{folder}/*.csv", overlap="skip")
    return folder


def put(path, text="x", time=1000):
    path.write_text(text)
    os.utime(path, (time, time))


def after_minutes(rig, count=2):
    """The names of the files that have had runs."""
    for _ in range(count):
        rig.tick(rig.now + 60)
    rig.drain()
    return [(os.path.basename(run.file), run.state) for run in rig.runs() if run.file]


def test_a_file_runs_once_it_has_settled_and_only_once(rig, inbox):
    put(inbox / "new.csv", time=2000)
    put(inbox / "old.csv")
    for name in (".hidden.csv", "other.txt"):
        put(inbox / name)
    (inbox / "folder.csv").mkdir()
    assert after_minutes(rig, 1) == []
    assert rig.api.status().jobs[0].instead_of_next == "2 files settling"
    put(inbox / "growing.csv")
    rig.tick()
    put(inbox / "growing.csv", "more, with the same time")
    assert [name for name, _ in after_minutes(rig, 1)] == ["old.csv", "new.csv"]
    assert [name for name, _ in after_minutes(rig, 5)] == ["old.csv", "new.csv", "growing.csv"]
    assert len(rig.runs()) == 3


def test_a_failure_stands_and_only_retry_runs_the_file_again(rig, inbox):
    put(inbox / "a.csv")
    rig.tick(), rig.tick(rig.now + 60)
    rig.finish(1, 3)
    put(inbox / "b.csv")
    assert after_minutes(rig, 3) == [("a.csv", "failed"), ("b.csv", "succeeded")]
    assert rig.api.status().failing == ["load"]
    assert rig.command(rig.api.retry(1)).variables["TSBRIDGE_FILE"] == str(inbox / "a.csv")
    rig.drain()
    assert rig.api.status().ok


def test_one_that_changes_or_comes_again_is_new(rig, inbox):
    put(inbox / "a.csv")
    after_minutes(rig)
    put(inbox / "a.csv", time=1001)
    assert len(after_minutes(rig)) == 2
    (inbox / "a.csv").unlink()
    after_minutes(rig, 1)
    put(inbox / "a.csv", time=1001)
    assert len(after_minutes(rig)) == 3


@pytest.mark.parametrize("is_chain", [False, True])
def test_one_that_has_gone_or_changed_before_its_start_is_skipped(rig, inbox, is_chain):
    if is_chain:
        rig.api.define("load", steps={"a": "true"}, on_file=f"{inbox}/*.csv")
    rig.api.pause("load")
    for name in ("back", "changed", "stays"):
        put(inbox / f"{name}.csv")
    after_minutes(rig)
    (inbox / "back.csv").unlink()
    put(inbox / "changed.csv", "more")
    rig.api.unpause("load")
    assert after_minutes(rig, 0) == [("back.csv", "skipped"), ("changed.csv", "skipped"), ("stays.csv", "succeeded")]
    put(inbox / "back.csv")
    assert after_minutes(rig)[3:] == [("back.csv", "succeeded"), ("changed.csv", "succeeded")]


def test_a_missing_folder_is_reported_and_makes_no_file_new(rig, inbox):
    put(inbox / "a.csv")
    after_minutes(rig)
    shutil.move(inbox, rig.dir / "away")
    after_minutes(rig)
    assert "No such file or directory" in rig.api.status().verdict[0]
    assert ["cannot be looked at" in alert["title"] for alert in rig.alerts()] == [True]
    shutil.move(rig.dir / "away", inbox)
    assert (len(after_minutes(rig, 3)), rig.api.status().ok) == (1, True)


def test_a_folder_that_hangs_is_reported_and_holds_up_nothing(rig, inbox, monkeypatch):
    real_list = folders._list

    def hang(patterns):
        until((rig.dir / "mended").exists)
        return real_list(patterns)

    monkeypatch.setattr(folders, "_list", hang)
    monkeypatch.setattr(folders, "PATIENCE", 0)
    rig.api.define("other", "true", cron="* * * * *")
    put(inbox / "a.csv")
    try:
        after_minutes(rig)
        assert "has not answered" in rig.api.status().verdict[0]
        assert [run.state for run in rig.runs("other")] == ["succeeded"] * 2
    finally:
        (rig.dir / "mended").touch()
    monkeypatch.undo()
    assert until(lambda: after_minutes(rig, 1)) == [("a.csv", "succeeded")]


def test_any_name_stays_text(any_site):
    site = any_site
    names = [b"a b.csv", b"new\nline.csv", b"\xff\x1b$(touch ran).csv"]
    for customer, name in zip("xyz", names, strict=True):
        (site.dir / "in" / customer).mkdir(parents=True)
        (site.dir / "in" / customer / os.fsdecode(name)).write_bytes(name)
    (site.dir / "in" / "empty").mkdir()
    site.cli("add", "load", "--on-file", "in/*/*.csv", "--settle", "0s", "--", 'cat "$TSBRIDGE_FILE"')
    for _ in range(2):
        site.tick()
        site.drain()
    assert sorted(site.api.output(run.id) for run in site.runs()) == sorted(names)
    assert "\x1b" not in site.cli("history").stdout + site.cli("show", 3).stdout


def test_an_unmounted_folder_is_reported_and_makes_no_file_new(rig, inbox, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path == str(inbox) and (inbox / "a.csv").exists())
    put(inbox / "a.csv")
    assert after_minutes(rig) == [("a.csv", "succeeded")]
    (inbox / "a.csv").unlink()
    after_minutes(rig, 3)
    assert ["no longer mounted" in alert["body"] for alert in rig.alerts()] == [True]
    put(inbox / "a.csv")
    assert (after_minutes(rig, 3), rig.api.status().ok) == ([("a.csv", "succeeded")], True)
