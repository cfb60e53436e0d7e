"""status, history and metrics."""

import fcntl
import json
import os
import pty
import re
import shutil
import struct
import subprocess
import termios
from contextlib import suppress

import pytest
from rich.cells import cell_len

from tests.support.harness import until
from tsbridge.cli import screen
from tsbridge.cli.look import dashboard
from tsbridge.monitor.health import verdict


def on_terminal(site, *arguments):
    main, side = pty.openpty()
    fcntl.ioctl(side, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    site.env |= {"TERM": "xterm", "NO_COLOR": "", "LANG": "C.UTF-8"}
    with site.start(*arguments, stdout=side, stderr=side), open(main, "rb", buffering=0) as screen:
        os.close(side)
        shown = b""
        with suppress(OSError):
            while data := screen.read(4096):
                shown += data
    return shown.decode()


def test_status_never_sends_back_to_an_init_that_was_just_run(site):
    site.cli("init", "--no-crontab")
    assert "The first tick is due" in site.cli("status", "--check").stdout
    assert "has never run, so no schedule is kept. Run `tsbridge doctor`" in site.cli("status", shift=600).stdout


def test_status_answers_whether_all_is_well(site):
    assert "The tick has never run" in site.cli("status").stdout
    site.tick()
    site.define("job", "exit $CODE", cron="@yearly")
    assert site.cli("status", "--check").stdout.startswith("All is well.")
    for code in "003":
        site.wait(site.api.run("job", env={"CODE": code}))
    site.block()
    site.submit("echo later", at="+1h")
    shown = site.cli("status", "--check", code=1).stdout
    assert shown.startswith("1 job is failing: job\n")
    assert re.search(r"job +\.\.x +failed \(3\)", shown)
    assert re.search(r"default +1 of 1 +0", shown)
    assert re.search(r"echo later +pending +starts in (1h|59m)", shown)
    assert "\x1b" not in shown
    assert site.cli("status", shift=600).stdout.startswith("!! The tick has stopped: the last was 10m")
    report = site.json("status")
    assert (report["ok"], report["jobs"][0]["recent"], report["queues"][0]["running"]) == (
        False,
        ["succeeded", "succeeded", "failed"],
        1,
    )


def test_a_terminal_gets_colour_one_screen_and_no_escapes_from_users(site):
    site.apply("".join(f'jobs.{"long-" * 12}{n}.command = "false"\n' for n in range(40)))
    site.wait(site.api.run("long-" * 12 + "39"))
    run = site.wait(site.submit("printf '\\033]0;x\\007' # \x1b[2J" + "y" * 200)).id
    site.block()
    for arguments in (["status"], ["history"]):
        shown = on_terminal(site, *arguments)
        plain = re.sub(r"\x1b\[[0-9;]*m", "", shown)
        assert ("\x1b[31m" in shown, "\x1b" in plain) == (True, False)
        assert max(map(len, plain.splitlines())) <= 80
        assert len(plain.splitlines()) <= 24
    assert on_terminal(site, "log", run) == "\\x1b]0;x\\x07"
    assert "1/1" in on_terminal(site, "wait", run)


def test_history_filters(site):
    site.define("job", "false")
    site.api.run("job")
    site.api.submit_many(["true"] * 3)
    site.drain()
    site.submit("true", at="+1h")

    def ids(*arguments, **options):
        return [run["id"] for run in site.json("history", *arguments, **options)]

    assert (ids(), ids("--limit", 2), ids("job"), ids("--state", "FAILED")) == ([5, 4, 3, 2, 1], [5, 4], [1], [1])
    assert (ids("--since", "10m"), ids("--since", "10m", shift=1200)) == ([5, 4, 3, 2, 1], [5])
    site.api.submit_many(["true"] * 1500, at="+1h")
    assert ids("--limit", 0) == list(range(1505, 0, -1))


def test_metrics_pass_promtool(site, need):
    need(shutil.which("promtool"), "promtool")
    site.define("job", "exit $CODE")
    for code in "011":
        site.wait(site.api.run("job", env={"CODE": code}))
    site.tick()
    text = site.cli("metrics").stdout
    assert f'tsbridge_job_failures_total{{home="{site.home}",job_name="job"}} 2\n' in text
    assert "\ntsbridge_tick_age_seconds{" in text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_the_metrics_file_is_replaced_whole_and_others_can_read_it(rig):
    path = rig.dir / "tsbridge.prom"
    umask = os.umask(0o022)
    try:
        before = rig.api.metrics(path)
    finally:
        os.umask(umask)
    rig.tick()
    with path.open() as scraped:
        rig.api.metrics(path)
        assert scraped.read() == before
    assert float(path.read_text().split("\ntsbridge_last_tick_timestamp_seconds")[1].split()[1]) == round(rig.now, 3)
    assert path.stat().st_mode & 0o777 == 0o644


def test_metrics_say_not_ok_when_the_database_cannot_be_used(site):
    home, path = site.dir / "broken", site.dir / "tsbridge.prom"
    (site.dir / "garbage.db").write_text("not a database" * 100)
    env = {"TSBRIDGE_HOME": str(home), "TSBRIDGE_DB": f"sqlite:///{site.dir}/garbage.db"}
    assert "database" in site.cli("submit", "true", env=env, code=1).stderr  # which has made the home
    printed = site.cli("metrics", env=env, code=1)
    written = site.cli("metrics", "-o", path, env=env, code=1)
    assert printed.stdout.endswith(f'\ntsbridge_ok{{home="{site.dir}/broken"}} 0\n')
    assert (path.read_text(), written.stdout, "database" in written.stderr) == (printed.stdout, "", True)


def shown(rig, room=1000):
    return "\n".join(dashboard.lines(rig.api.status(), room))


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setattr(screen, "size", lambda: os.terminal_size((80, 24)))


def test_the_json_keeps_its_released_fields(rig):
    rig.api.define("job", "true", cron="@daily")
    rig.finish(rig.api.run("job"))
    rig.api.submit_many(["a", "b"])
    rig.tick()
    status = json.loads(screen.as_json(rig.api.status()))
    run = "id name queue state ts_id since why"
    for found, names in [
        (status, "host ok last_tick ticking problems failing failed_one_off waiting_count one_offs"),
        (status["queues"][0], "name engine slots paused error waiting running"),
        (status["running"][0], run),
        (status["waiting"][0], run),
        (status["jobs"][0], "name cron queue paused standby next_due recent last_success failures total_failures"),
        (status["jobs"][0]["last"], "run state exit_code ended_at duration"),
        (status["one_offs"], "recent last"),
    ]:
        assert set(names.split()) <= set(found)
    assert (status["jobs"][0]["cron"], status["waiting_count"]) == ("@daily", 1)


def metric(rig, name):
    return rig.api.metrics().split(f'\ntsbridge_{name}{{home="{rig.home.path}"}} ')[1].split()[0]


def test_each_series_names_its_home_whatever_that_is_called(make_site, tmp_path):
    site = make_site(home=tmp_path / 'a"b\\c').open()
    series = [line for line in site.cli("metrics").stdout.splitlines() if not line.startswith("#")]
    assert series and all(f'{{home="{tmp_path}/a\\"b\\\\c"' in line for line in series)


def test_a_hung_job_spoils_the_first_line_and_the_metrics(rig):
    rig.api.define("hangs", "sleep 9999", cron="0 13 * * *")
    rig.api.define("backup", "true", cron="0 14 * * *")
    rig.tick()
    assert metric(rig, "ok") == "1"
    for _ in range(4):
        rig.tick(rig.now + 3600)
    assert shown(rig).startswith("!! Overdue: run 1 (hangs)")
    assert re.search(r"backup +(queued|pending) .*behind run 1 \(hangs\)", shown(rig))
    assert metric(rig, "ok") == "0"
    assert metric(rig, "overdue_runs") == "2"


def test_status_says_when_alerts_reach_nobody(rig, monkeypatch):
    monkeypatch.setattr("tsbridge.monitor.alerts.channels.has_sendmail", lambda home: False)
    rig.tick()
    assert re.match(r"All is well.*\nAlerts reach nobody", shown(rig))
    rig.api.apply_text("channels.ops.command = 'true'")
    assert "nobody" not in shown(rig)


def test_status_does_not_ask_for_init_straight_after_it(site):
    site.cli("init")
    assert "tsbridge init" not in site.cli("status", "--check").stdout


def test_status_points_to_doctor_if_the_installed_tick_never_comes(rig):
    verdict.expect_tick(rig.home)
    rig.advance(600)
    assert "Run `tsbridge doctor`" in shown(rig)


def test_an_open_batch_has_a_line_and_its_runs_are_told_apart(rig, narrow):
    same = "ffmpeg -nostdin -loglevel error -codec:v libx264 -preset slow -crf 20 -i"
    runs = rig.api.submit_many([f"{same} talk{n}.mov" for n in range(10)], batch="talks")
    for run, code in zip(runs, [0, 1, 0], strict=False):
        rig.cycle()
        rig.advance(60)
        rig.finish(run, code)
    assert re.search(r"talks +2 of 10 +1 +1 +6 +about 7m", shown(rig))
    assert re.search(r"#4 ffmpeg .*talk3.* running", shown(rig))
    assert re.search(r"#5 ffmpeg .*talk4.* behind run 4", shown(rig))
    rig.drain()
    assert "BATCH" not in shown(rig)


def test_pauses_and_silences_are_shown_with_their_ends(rig):
    rig.api.define("job", "true")
    rig.api.pause("job", duration="2h", reason="new disk")
    rig.api.pause(queue="default")
    rig.api.silence(duration="30m")
    status = rig.api.status()
    pause_ends, _, silence_ends = (hold.until for hold in status.holds)
    assert (pause_ends.timestamp(), silence_ends.timestamp()) == (rig.now + 7200, rig.now + 1800)
    assert re.search(rf"job is paused +\w+ {pause_ends:%H:%M} +new disk", shown(rig))
    assert re.search(rf"all alerts are silenced +\w+ {silence_ends:%H:%M}", shown(rig))
    assert re.search("the queue default is paused +further notice", shown(rig))
    rig.advance(7200)
    assert [hold.kind for hold in rig.api.status().holds] == ["queue"]


@pytest.mark.parametrize("room", [1, 5, 12, 23, 24])
def test_the_verdict_stays_in_sight_however_much_goes_on(rig, narrow, room):
    rig.api.apply_text(
        "".join(f"queues.q{n}.slots = 1\njobs.j{n} = {{command='x', queue='q{n}'}}\n" for n in range(12))
    )
    for n in range(12):
        rig.api.run(f"j{n}")
        rig.api.submit_many(["変換 " * 30] * 2, queue=f"q{n}")
    rig.api.pause("j1", reason="理由" * 60)
    rig.cycle()
    rig.tick(rig.now + 7200)
    lines = dashboard.lines(rig.api.status(), room)
    assert lines[0].startswith("!! Overdue")
    assert len(lines) <= room
    assert max(map(cell_len, lines)) <= 80


def test_wide_characters_keep_a_table_in_line(narrow):
    lines = screen.table(["WHAT", "END"], [["日本語", "|"], ["cafe\u0301 🎉", "|"], ["漢" * 99, "|"]], flexible=0)
    assert len({cell_len(line) for line in lines[1:]}) == 1
    assert max(map(cell_len, lines)) == 80


def test_watch_keeps_the_verdict_on_the_top_line(site, need):
    need(shutil.which("tmux"), "tmux")
    site.apply("".join(f"queues.q{n}.slots = 1\njobs.j{n}.command = 'false'\n" for n in range(40)))
    site.tick()

    def tmux(*arguments):
        command = ["tmux", "-S", "tmux", "-f", os.devnull, *arguments]
        return subprocess.run(command, env=site.env, cwd=site.dir, capture_output=True, text=True, check=True).stdout

    tmux("new-session", "-d", "-x", "80", "-y", "24", "tsbridge", "status", "--watch", "--all")
    try:
        until(lambda: tmux("capture-pane", "-p").startswith("All is well."))
        site.wait(site.api.run("j7"))
        until(lambda: tmux("capture-pane", "-p").startswith("1 job is failing: j7\n"))
    finally:
        tmux("kill-server")
