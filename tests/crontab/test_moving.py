"""The tick's line, and the move between cron and tsbridge. No test here can reach the real crontab."""

import os
import shutil
import subprocess
import sys
import time
import tomllib

import pytest

from tests.crontab.test_conversion import SAMPLE, convert
from tests.support.harness import CRONTAB, PATIENCE, until
from tests.support.servers import which
from tsbridge.crontab import moving, storage
from tsbridge.db.models import Job
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.setup import systemd

AWKWARD = r"""
A = two  words
B='quoted '
C=$HOME # not a comment
* * * * * {probe} plain 'a  b' "$A" "$B" ~ `echo tick` # comment
* * * * * {probe} percent 100\% 'a\\b' a\b '\\\%'
* * * * * {probe} input%line one%two \% \x \\ end
* * * * * {probe} ends%one%
* * * * * {probe} empty%
A=again
SHELL=/bin/bash
HOME={home}
LOGNAME=other
PATH=/bin:/nowhere
MAILTO=""
* * * * * {probe} bash {{1..2}} ~ "$0"
"""


def test_init_adds_its_line_once_keeps_all_else_and_takes_it_out(make_site, tmp_path):
    site = make_site(home=tmp_path / "a 100% home")
    others = b"# caf\xe9\n* * * * * TSBRIDGE_HOME=/other tsbridge tick\n"
    site.crontab.write_bytes(others)
    site.cli("init")
    site.cli("init")
    (line,) = site.crontab.read_bytes().removeprefix(others).decode().splitlines()
    (entry,) = convert(line.replace(" tick", " status")).entries
    assert (
        "first tick is due"
        in subprocess.run(entry.job.command, shell=True, env={}, capture_output=True, text=True).stdout
    )
    site.cli("init", "--remove")
    assert site.crontab.read_bytes() == others


def test_a_crontab_that_cannot_be_read_is_not_replaced(site):
    site.program("crontab", f'test "$1" = -l || touch "{site.crontab}"; echo denied >&2; exit 1')
    assert "denied" in site.cli("init", code=1).stderr
    assert not site.crontab.exists()


def test_import_prints_a_jobs_file_and_says_what_it_left(site):
    site.crontab.write_text(SAMPLE)
    site.program("sendmail", "")
    done = site.cli("import-crontab")
    document = tomllib.loads(done.stdout)
    backup, send = document["jobs"]["backup"], document["jobs"]["send"]
    assert document["queues"] == {"cron": {"slots": 3}}
    assert document["channels"][backup["channels"][0]] == {"mail": "ops@example.org"}
    assert (backup["alert"], backup["overlap"], "tz" in backup) == ("output", "skip", False)
    assert ("tz" in send, "alert" in send, "channels" in send) == (False, False, False)
    assert "ignores CRON_TZ" in done.stderr and "--tz Europe/Amsterdam" in done.stderr
    assert document["jobs"]["start-things"]["cron"] == "@reboot"
    assert "/usr/bin" in document["defaults"]["env"]["PATH"]
    assert [note.partition(":")[0] for note in done.stderr.splitlines()] == ["line 3", "line 4", "line 7", "line 9"]
    assert all(kept in done.stdout for kept in ("# Nightly, café", "# 0 0 * * * * six"))
    assert site.crontab.read_text() == SAMPLE
    site.apply(done.stdout)


@pytest.fixture
def crontab(rig, monkeypatch):
    """The file that stands for the user's crontab in the rig."""
    file = rig.dir / "crontab.txt"
    file.touch()
    rig.program("crontab", CRONTAB.format(file=file))
    rig.program("sendmail", "")
    monkeypatch.setenv("PATH", f"{rig.dir}/bin:/usr/bin:/bin")
    return file


def commands_in(crontab):
    lines = storage.active_lines(crontab.read_text())
    return ["tick" if line.endswith(" tick") else line for line in lines if not storage.variable_in(line)]


def jobs_of(place):
    """For each job, whether it stands by."""
    with place.session():
        return {job.name: job.standby is not None for job in Job.select()}


def minutes_run(rig):
    """The minute of each scheduled run. The rig begins in the middle of minute 0."""
    rig.drain()
    return [run.due_at.minute for run in rig.runs() if run.state == "succeeded"]


def next_tick(rig):
    with rig.session() as host:
        moving.take_over(rig.home, host)
    rig.tick()


class Killed(BaseException):
    pass


def interrupt(monkeypatch, action, written):
    """Stop the action at its write to the crontab: just before, or just after."""
    write = storage.write

    def die(source, text):
        if written:
            write(source, text)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(storage, "write", die)
        action()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["A=1", "@daily a"], ["A=1", "@daily a", "tick"]),
        (["MAILTO=me", "@daily a", 'MAILTO = ""', "@daily b"], ["MAILTO=me", "@daily a", "tick", 'MAILTO = ""']),
        (["MAILTO=", "tick"], ["tick", "MAILTO="]),
        (["tick", "A=1", "MAILTO=''"], ["tick", "A=1", "MAILTO=''"]),
        (['#MAILTO=""', "RANDOM_DELAY=30"], ['#MAILTO=""', "tick", "RANDOM_DELAY=30"]),
    ],
)
def test_the_tick_goes_above_what_would_silence_or_delay_it(rig, before, after):
    tick = storage.tick_line(rig.home)
    text = storage.with_tick(rig.home, "\n".join(before).replace("tick", tick))
    assert text.replace(tick, "tick").splitlines()[: len(after)] == after
    assert text.count(tick) == 1


def test_apply_moves_the_lines_once_and_keeps_a_backup(rig, crontab):
    crontab.write_text(SAMPLE)
    rig.api.define("send", "echo mine")
    moved = rig.api.import_crontab()
    after, exported = crontab.read_text(), rig.api.export()
    assert [line.job for line in moved.lines] == ["backup", "start-things", "send-srv"]
    assert commands_in(crontab) == ["tick", "0 0 * * * * six"]
    assert [backup.read_text() for backup in (rig.dir / "home").glob("crontab-*.bak")] == [SAMPLE]
    assert [job.name for job in rig.api.status().jobs if job.next_due] == ["backup", "send-srv"]
    assert rig.api.import_crontab().lines == []
    assert (crontab.read_text(), rig.api.export()) == (after, exported)


@pytest.mark.parametrize("is_file", [False, True])
def test_straight_after_the_move_all_is_well_and_nobody_is_sent_to_init(rig, crontab, is_file):
    file = rig.dir / "file" if is_file else crontab
    file.write_text("@daily true\n")
    assert rig.api.import_crontab(file if is_file else None).notes == []
    status = rig.api.status()
    assert (status.ok, status.warnings) == (True, ["The first tick is due within a minute."])
    rig.advance(600)
    assert "`tsbridge doctor`" in rig.api.status().verdict[0]


@pytest.mark.parametrize("is_file", [False, True])
def test_a_timer_stays_the_only_caller_of_the_tick(rig, crontab, monkeypatch, is_file):
    monkeypatch.setattr(systemd, "has_timer", lambda home: True)
    file = rig.dir / "file" if is_file else crontab
    file.write_text("@daily true\n")
    rig.api.import_crontab(file if is_file else None)
    assert (commands_in(crontab), jobs_of(rig)) == ([], {"true": False})


def test_nothing_leaves_cron_while_ts_is_missing(rig, crontab, monkeypatch):
    crontab.write_text("@daily true\n")
    monkeypatch.setenv("TSBRIDGE_TS", str(rig.dir / "absent"))
    with pytest.raises(Unavailable, match="task-spooler"):
        rig.api.import_crontab()
    assert (crontab.read_text(), jobs_of(rig)) == ("@daily true\n", {})


def test_the_move_says_when_alerts_reach_nobody(rig, crontab, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **where: None if name == "sendmail" else which(name, **where))
    crontab.write_text("@daily true\n")
    assert [note.partition(":")[0] for note in rig.api.import_crontab().notes] == ["Alerts reach nobody"]


def test_the_printed_file_has_the_names_of_the_move_and_replaces_no_other_job(rig, crontab):
    crontab.write_text("@daily send\n@weekly tidy\n")
    rig.api.define("send", "echo mine")
    printed = rig.api.convert_crontab()
    assert printed.jobs == [line.job for line in rig.api.import_crontab().lines] == ["send-daily", "tidy"]
    assert rig.api.apply_text(printed.text).changes == []
    crontab.write_text(crontab.read_text() + "@monthly later\n")
    assert tomllib.loads(rig.api.convert_crontab().text)["queues"] == {"cron": {"slots": 3}}


def test_apply_gives_the_warnings_that_a_jobs_file_gets_and_each_once(rig, crontab):
    crontab.write_text("*/90 * * * * no-such-program\n")
    notes = rig.api.import_crontab().notes
    assert [("is hourly" in note, "not on" in note or "not found" in note) for note in notes] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize("written", [False, True])
def test_an_interrupted_move_leaves_each_due_time_to_one_of_the_two(rig, crontab, monkeypatch, written):
    crontab.write_text("* * * * * true\n")
    interrupt(monkeypatch, rig.api.import_crontab, written)
    rig.advance(60)
    next_tick(rig)
    assert (minutes_run(rig), commands_in(crontab)) == (([1], ["tick"]) if written else ([], ["* * * * * true"]))
    rig.api.import_crontab()
    assert jobs_of(rig) == {"true": False}


def test_the_real_tick_finishes_a_move_that_was_killed(site):
    site.crontab.write_text("* * * * * true\n")
    real = (site.dir / "bin/crontab").rename(site.dir / "real")
    # The caller is two processes up, above timeout(1).
    site.program("crontab", f'[ "$1" = -l ] && exec {real} -l\n{real} -\nkill -9 $(ps -o ppid= -p $PPID)')
    site.cli("import-crontab", "--apply", code=-9, shift=90 - time.time() % 60)
    real.rename(site.dir / "bin/crontab")
    site.cli("tick", shift=180)
    assert (jobs_of(site), bool(site.runs())) == ({"true": False}, True)


def test_a_crontab_that_refuses_the_new_text_leaves_no_job_behind(rig, crontab):
    crontab.write_text("@daily true\n")
    rig.program("crontab", f'[ "$1" = -l ] && exec cat {crontab}; echo "bad minute" >&2; exit 1')
    with pytest.raises(Unavailable, match="bad minute"):
        rig.api.import_crontab()
    assert jobs_of(rig) == {}


@pytest.mark.parametrize(
    ("change", "takes_over"),
    [
        (lambda file: file.unlink(), True),
        (lambda file: file.write_text("@daily other\n"), True),
        (lambda file: file.write_text("#* * * * * work 1\\%\n"), True),
        (lambda file: file.write_text("*/2 * * * *   work 1\\%\n"), False),
        (lambda file: None, False),
    ],
    ids=["file deleted", "line deleted", "commented out", "other times", "unchanged"],
)
def test_a_job_stands_by_only_while_cron_has_its_line(rig, crontab, monkeypatch, change, takes_over):
    file = rig.dir / "file"
    file.write_text("* * * * * work 1\\%\n")
    storage.set_tick(rig.home, True)
    interrupt(monkeypatch, lambda: rig.api.import_crontab(file), written=False)
    rig.api.set("work", "edited meanwhile")
    rig.advance(600)
    next_tick(rig)
    change(file)
    rig.advance(60)
    next_tick(rig)
    assert minutes_run(rig) == [11] * takes_over


@pytest.mark.parametrize("locked", ["file", "folder"])
def test_a_file_that_cannot_be_rewritten_is_refused_before_anything_changes(rig, crontab, monkeypatch, locked):
    file = rig.dir / "cron.d/file"
    file.parent.mkdir()
    file.write_text("@daily job\n")
    (file if locked == "file" else file.parent).chmod(0o555)
    if os.geteuid() == 0:  # Root may write anywhere, so give the answer that another user would get.

        def denied(*arguments, **options):
            raise PermissionError(13, "Permission denied")

        if locked == "file":
            monkeypatch.setattr(storage, "open", denied, raising=False)
        else:
            monkeypatch.setattr(storage.Path, "touch", denied)
    with pytest.raises(InvalidInput, match="cannot be rewritten"):
        rig.api.import_crontab(file)
    assert (jobs_of(rig), crontab.read_text(), os.listdir(file.parent)) == ({}, "", ["file"])


def test_a_line_that_is_a_job_already_is_not_doubled(rig, crontab):
    crontab.write_text("@daily flock -w 5 /tmp/l job\n")
    applied = rig.api.apply_text(rig.api.convert_crontab().text + 'timeout = "1h"\n')
    assert "these will run twice: job." in applied.notes[-1]
    assert rig.api.convert_crontab().jobs == ["job"]
    rig.api.import_crontab()
    assert jobs_of(rig) == {"job": False}
    assert crontab.read_text().startswith("# [tsbridge job,")


def test_a_file_is_moved_in_place_and_back_unless_cron_runs_a_copy_of_it(rig, crontab):
    file = rig.dir / "file"
    file.write_text("@daily job\n")
    file.chmod(0o640)
    crontab.write_text("@daily job\n")
    with pytest.raises(InvalidInput, match="would run twice"):
        rig.api.import_crontab(file)
    crontab.write_text("")
    rig.api.import_crontab(file)
    assert (file.read_text().startswith("# [tsbridge job"), commands_in(crontab)) == (True, ["tick"])
    rig.api.undo_import(file)
    assert (file.read_text(), file.stat().st_mode & 0o777, jobs_of(rig)) == ("@daily job\n", 0o640, {})


def test_undo_restores_the_lines_and_loses_no_due_time(rig, crontab):
    original = "# Café\r\n  * * * * *\ttrue\r\n"
    crontab.write_bytes(original.encode())
    rig.api.import_crontab()
    for _ in range(2):  # One runs and one waits.
        rig.advance(60)
        rig.tick()
    rig.advance(60)  # No tick has seen this one.
    assert [line.job for line in rig.api.undo_import().lines] == ["true"]
    rig.advance(60)
    next_tick(rig)
    assert (minutes_run(rig), jobs_of(rig)) == ([1, 2, 3], {})
    assert crontab.read_bytes().decode() == f"{original}{storage.tick_line(rig.home)}\n"
    assert rig.api.undo_import().lines == []


@pytest.mark.parametrize("written", [False, True])
def test_an_interrupted_undo_leaves_each_due_time_to_one_of_the_two(rig, crontab, monkeypatch, written):
    crontab.write_text("* * * * * true\n")
    rig.api.import_crontab()
    rig.api.set("true", catch_up="all")
    rig.advance(60)
    interrupt(monkeypatch, rig.api.undo_import, written)
    rig.advance(180)
    next_tick(rig)
    assert minutes_run(rig) == ([1] if written else [1, 2, 3, 4])
    rig.api.undo_import()
    assert (jobs_of(rig), commands_in(crontab)) == ({}, ["* * * * * true", "tick"])


def test_undo_follows_renames_and_says_what_has_changed(rig, crontab):
    crontab.write_text("@daily renamed\n@daily removed\n@daily changed\n")
    rig.api.import_crontab()
    rig.api.rename("renamed", "other")
    rig.api.define("renamed", "a new job under the old name")
    rig.api.remove("removed")
    rig.api.set("changed", cron="@weekly")
    rig.api.pause("other")
    notes = rig.api.undo_import().notes
    assert (commands_in(crontab), jobs_of(rig)) == (["@daily renamed", "@daily changed", "tick"], {"renamed": False})
    assert ["stays a comment" in notes[0], "@weekly changed" in notes[1], "paused" in notes[2]] == [True] * len(notes)


def test_undo_is_refused_while_a_chain_needs_a_job(rig, crontab):
    crontab.write_text("@daily true\n")
    rig.api.import_crontab()
    rig.api.define("chain", steps={"a": {"job": "true"}})
    with pytest.raises(InvalidInput, match="chain"):
        rig.api.undo_import()
    assert (commands_in(crontab), jobs_of(rig)) == (["tick"], {"true": False, "chain": False})


def test_export_gives_the_jobs_as_they_are_now(site):
    site.crontab.write_text("@daily true\n@weekly false\n")
    site.apply(site.cli("import-crontab").stdout)
    site.cli("set", "true", "--cron", "5 4 * * *", "--timeout", "1h")
    site.cli("pause", "false")
    done = site.cli("export", "--crontab")
    assert [(entry.job.cron, entry.job.command) for entry in convert(done.stdout).entries] == [(("5 4 * * *",), "true")]
    assert ("cannot express timeout" in done.stderr, "false: left out: it is paused" in done.stderr) == (True, True)


def test_the_real_cron_gives_the_same_arguments_input_and_environment_and_drives_the_tick(site, need):
    private = os.geteuid() == 0 and shutil.which("unshare") and not subprocess.run(["unshare", "-m", "true"]).returncode
    need(private and which("cron"), "root, unshare and cron")
    seen = site.dir / "seen"
    seen.mkdir()
    (site.dir / "probe.py").write_text(
        "import os, sys\n"
        "env = {k: v for k, v in os.environ.items() if not k.startswith(('TSBRIDGE', 'LANG', 'LC_', 'USER'))}\n"
        "env['PATH'] = env['PATH'].split(':')[:2]\n"
        "facts = sys.argv[1:], sys.stdin.read(), os.getcwd(), sorted(env.items())\n"
        f"open(f'{seen}/{{sys.argv[1]}}.{{\"TSBRIDGE_RUN\" in os.environ}}', 'a').write(repr(facts) + '\\n')\n"
    )
    text = AWKWARD.format(probe=f"{sys.executable} {site.dir}/probe.py", home=site.dir)
    site.program("sendmail", "cat >/dev/null")
    site.crontab.write_text(text)
    begun = time.time()
    site.apply(site.cli("import-crontab").stdout)
    site.cli("init")
    # In a mount namespace of its own, this cron sees none of the machine's crontabs, and adds no PAM variables.
    script = f"""
        for folder in /var/spool/cron /etc/cron.d /run; do mount -t tmpfs none $folder; done
        for file in crontab environment default/locale; do mount --bind /dev/null /etc/$file; done
        mkdir /var/spool/cron/crontabs; /usr/bin/crontab {site.crontab} && exec {which("cron")} -f
    """
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script], env={"PATH": "/usr/bin:/bin"}) as daemon:
        try:
            until(lambda: sum(bool(path.stat().st_size) for path in seen.iterdir()) == 12, timeout=60 + PATIENCE)
        finally:
            daemon.terminate()
    for path in seen.glob("*.False"):
        assert path.with_suffix(".True").read_text().splitlines()[0] == path.read_text().splitlines()[0]
    assert begun < site.api.get(1).due_at.timestamp() <= time.time()
