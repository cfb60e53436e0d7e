"""Each file that arrives gets exactly one run."""

import os
import shutil
import subprocess
import time as clock

import pytest

import tsbridge
from tests.support.harness import until
from tests.support.scheduling import DAY
from tsbridge.db.models import GoneFile
from tsbridge.scheduler.triggers import folders, listers


@pytest.fixture
def inbox(rig):
    (folder := rig.dir / "inbox").mkdir()
    rig.api.define("load", "true", on_file=f"{folder}/*.csv", overlap="skip")
    return folder


def put(path, text="x", time=1000):
    path.write_text(text)
    os.utime(path, (time, time))


def move_in_again(away, path):
    """The kernel's clock for files moves in steps of some milliseconds."""
    until(lambda: clock.time() > away.stat().st_ctime + 0.02)
    away.rename(path)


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
    real_list = folders.list_files

    def hang(patterns):
        until((rig.dir / "mended").exists)
        return real_list(patterns)

    monkeypatch.setattr(folders, "list_files", hang)
    monkeypatch.setattr(listers, "PATIENCE", 0)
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


def test_an_unmount_over_an_empty_inbox_is_reported(rig, inbox, monkeypatch):
    (inbox / "in").mkdir()
    rig.api.set("load", on_file=f"{inbox}/in/*.csv")
    monkeypatch.setattr(os.path, "ismount", lambda path: path == str(inbox) and (inbox / "in/a.csv").exists())
    put(inbox / "in/a.csv")
    after_minutes(rig)
    (inbox / "in/a.csv").unlink()
    after_minutes(rig)
    assert "no longer mounted" in rig.api.status().verdict[0]


def hide(rig, inbox):
    """To the watcher this is an unmount that it cannot notice: an empty folder, and files that nobody has touched."""
    inbox.rename(rig.dir / "away")
    inbox.mkdir()


def bring_back(rig, inbox):
    shutil.rmtree(inbox)
    (rig.dir / "away").rename(inbox)


@pytest.mark.parametrize(("days", "runs"), [(89, 2), (91, 3)])
def test_a_file_that_comes_back_untouched_has_had_its_run(rig, inbox, days, runs):
    put(inbox / "a.csv")
    after_minutes(rig)
    (inbox / "a.csv").chmod(0o400)
    put(inbox / "unsettled.csv")
    after_minutes(rig, 1)
    hide(rig, inbox)
    after_minutes(rig)
    rig.tick(rig.now + days * DAY)
    bring_back(rig, inbox)
    assert len(after_minutes(rig, 3)) == runs
    with rig.session():
        assert GoneFile.select().count() == 0


def test_a_file_that_a_mount_covers_with_a_namesake_runs_once_for_each(rig, inbox):
    put(inbox / "a.csv")
    after_minutes(rig)
    hide(rig, inbox)
    put(inbox / "a.csv", "underneath")
    after_minutes(rig)
    bring_back(rig, inbox)
    assert len(after_minutes(rig, 3)) == 2


def test_a_file_that_is_moved_out_and_in_runs_again(rig, inbox):
    put(inbox / "a.csv")
    after_minutes(rig)
    (inbox / "a.csv").rename(rig.dir / "a.csv")
    after_minutes(rig, 1)
    move_in_again(rig.dir / "a.csv", inbox / "a.csv")
    assert len(after_minutes(rig, 3)) == 2


def test_a_file_whose_run_was_skipped_while_it_was_away_still_gets_one(rig, inbox):
    rig.api.pause("load")
    put(inbox / "a.csv")
    after_minutes(rig)
    hide(rig, inbox)
    after_minutes(rig, 1)
    rig.api.unpause("load")
    rig.drain()
    bring_back(rig, inbox)
    assert after_minutes(rig, 3) == [("a.csv", "skipped"), ("a.csv", "succeeded")]


def test_files_that_ran_before_a_restore_are_held(rig, inbox):
    rig.tick()
    rig.back_up()
    put(inbox / "a.csv"), put(inbox / "b.csv")
    after_minutes(rig)
    rig.restore()
    put(inbox / "new.csv", time=rig.now + 30)
    assert after_minutes(rig, 1) == [("a.csv", "pending"), ("b.csv", "pending")]
    assert after_minutes(rig)[2:] == [("new.csv", "succeeded")]
    rig.api.cancel(1)
    rig.api.unpause(restored=True)
    assert after_minutes(rig)[:2] == [("a.csv", "cancelled"), ("b.csv", "succeeded")]


def names(*patterns):
    listing = folders.list_files(folders.Watch(patterns, []))
    return sorted(map(os.fsdecode, listing.files)), listing.faults


@pytest.fixture
def tree(tmp_path):
    files = ["x.csv", "_x.csv", "1.csv", "x.tsv", ".x.csv", "x.csv\n", "[x].csv", "{x}.csv", "!x.csv", "é.csv", "X.CSV"]
    for folder in ("in", "in/a", "in/a/b", "in/.c", "out", "out/d"):
        (tmp_path / folder).mkdir()
        for name in files:
            (tmp_path / folder / name).touch()
    for link, target in (("link", "../out"), ("a/up", ".."), ("broken.csv", "nowhere"), ("y.csv", "x.csv")):
        (tmp_path / "in" / link).symlink_to(target)
    return tmp_path


PATTERNS = r"""
    **/*.csv ** **/b/** **/**/x.csv a**/*.csv */*.csv .*/* .* [^_]*.csv [!_x].csv [[:digit:]]* *.{csv,tsv} {a,a/b,z}/x.*
    {0..2}.csv ?.csv \[x\].csv [[]x].csv {x}.csv x.csv a/../x.csv {,a/}x.csv *x.csv [z-a].csv [x.csv
"""


@pytest.mark.parametrize("pattern", PATTERNS.split())
def test_a_pattern_matches_what_it_would_in_bash(tree, pattern):
    script = f'for each in {tree}/in/{pattern}; do test -f "$each" && printf "%s\\0" "$each"; done'
    printed = subprocess.run(["bash", "-O", "globstar", "-c", script], env={"LC_ALL": "C.UTF-8"}, capture_output=True)
    assert names(f"{tree}/in/{pattern}") == (sorted(set(os.fsdecode(printed.stdout).split("\0")[:-1])), {})


@pytest.mark.parametrize("excluded", ["!*-done.pdf", "!in/*-done.pdf", "!**/*-{done,old}.pdf"])
def test_a_pattern_that_excludes_keeps_a_job_from_feeding_itself(rig, excluded):
    (folder := rig.dir / "site[1] {a,b}" / "in").mkdir(parents=True)
    rig.api.apply_text(f'[jobs.ocr]\ncommand = "true"\non_file = ["in/*.pdf", "{excluded}"]', folder=folder.parent)
    assert not rig.api.apply_text(rig.api.export()).changed
    put(folder / "x.pdf"), put(folder / "x-done.pdf")
    assert after_minutes(rig) == [("x.pdf", "succeeded")]


def test_alternatives_may_be_absolute_and_an_excluded_folder_goes_with_all_below_it(tree, rig):
    patterns = [f"{{in,{tree}/out}}/1.csv", "in/a/b/*.csv", "!in/a"]
    rig.api.apply_text(f'[jobs.load]\ncommand = "true"\non_file = {patterns}', folder=tree)
    after_minutes(rig)
    assert sorted(run.file for run in rig.runs()) == [f"{tree}/in/1.csv", f"{tree}/out/1.csv"]


def test_a_relative_pattern_works_from_inside_a_folder_with_brackets(rig, monkeypatch):
    (folder := rig.dir / "site[1]").mkdir()
    monkeypatch.chdir(folder)
    rig.api.apply_text('[jobs.load]\ncommand = "true"\non_file = "*.csv"')
    put(folder / "a.csv")
    assert after_minutes(rig) == [("a.csv", "succeeded")]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("!*.csv", "only excludes"),
        ("in/*/", r'write "in/\*/\*"'),
        ("{a,b}" * 40, "limit of 1,000"),
        ("{a" * 101, "limit of 100 braces"),
    ],
)
def test_patterns_that_are_refused(rig, pattern, message):
    with pytest.raises(tsbridge.InvalidInput, match=message):
        rig.api.define("load", "true", on_file=pattern)


@pytest.mark.parametrize("ending", ["", "/"])
def test_a_folder_is_reported_with_the_pattern_to_write(rig, inbox, ending):
    (warning,) = rig.api.define("load", "true", on_file=f"{inbox}{ending}")
    rig.tick()
    assert f"write {inbox}/*" in warning
    assert f"write {inbox}/*" in rig.api.status().verdict[0]


@pytest.mark.parametrize("excluded", [None, "!lost+found", "!{}/lost+found/", "!{}/lost+found/*", "!**/lost+found/**"])
def test_an_unreadable_folder_affects_only_the_files_under_it(rig, inbox, monkeypatch, excluded):
    listdir = os.listdir

    def refuse(path="."):
        if "lost+found" in str(path):
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    for name in ("lost+found", "shop"):
        (inbox / name).mkdir()
    monkeypatch.chdir(rig.dir)
    rig.api.set("load", on_file=[f"{inbox}/*/*.csv", *([excluded.format(inbox)] if excluded else [])])
    monkeypatch.setattr(os, "listdir", refuse)
    put(inbox / "shop" / "a.csv")
    after_minutes(rig)
    (inbox / "shop" / "a.csv").rename(rig.dir / "a.csv")
    after_minutes(rig, 1)
    move_in_again(rig.dir / "a.csv", inbox / "shop" / "a.csv")
    assert (len(after_minutes(rig)), rig.api.status().ok) == (2, bool(excluded))


REWRITE = 'echo more >> "$TSBRIDGE_FILE"'


@pytest.mark.parametrize("work", [{"command": REWRITE}, {"steps": {"a": "true", "b": REWRITE}}])
def test_a_job_that_rewrites_its_file_stops_after_three_runs(site, work):
    site.api.define("load", on_file=f"{site.dir}/*.csv", settle="0s", **work)

    def lines_after_ticks(count):
        for _ in range(count):
            site.tick()
            site.drain()
        return len(site.lines("a.csv"))

    (site.dir / "a.csv").touch()
    assert lines_after_ticks(5) == 3
    (failure,) = site.api.history(open=True)
    assert "changed during 3 runs in a row" in failure.reason
    site.api.define("load", "true", on_file=f"{site.dir}/*.csv", settle="0s")
    site.wait(site.api.retry("load"))
    assert (lines_after_ticks(1), site.api.status().failing) == (3, [])
    (site.dir / "a.csv").write_text("a new version\n")
    assert (lines_after_ticks(1), site.runs()[-1].state, len(site.runs())) == (1, "succeeded", 6)


def test_removing_the_tick_names_the_jobs_with_files(site):
    site.api.define("load", "true", on_file="*.csv")
    assert "load" in site.cli("init", "--remove").stderr
