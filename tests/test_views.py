"""status, history, metrics and doctor."""

import fcntl
import os
import pty
import re
import shutil
import struct
import subprocess
import termios
from contextlib import suppress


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


def test_status_answers_whether_all_is_well(site):
    assert "The tick has never run" in site.cli("status").stdout
    site.tick()
    site.define("job", "exit $CODE", cron="@yearly")
    assert site.cli("status").stdout.startswith("All is well.")
    for code in "003":
        site.wait(site.api.run("job", env={"CODE": code}))
    site.block()
    site.submit("echo later", at="+1h")
    shown = site.cli("status").stdout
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


def test_a_terminal_gets_colour_one_screen_and_no_escapes_from_users(lite):
    lite.apply("".join(f'jobs.{"long-" * 12}{n}.command = "false"\n' for n in range(40)))
    lite.wait(lite.api.run("long-" * 12 + "39"))
    run = lite.wait(lite.submit("printf '\\033]0;x\\007' # \x1b[2J" + "y" * 200)).id
    lite.block()
    for arguments in (["status"], ["history"]):
        shown = on_terminal(lite, *arguments)
        plain = re.sub(r"\x1b\[[0-9;]*m", "", shown)
        assert ("\x1b[31m" in shown, "\x1b" in plain) == (True, False)
        assert max(map(len, plain.splitlines())) <= 80
        assert len(plain.splitlines()) <= 24
    assert on_terminal(lite, "log", run) == "\\x1b]0;x\\x07"
    assert "1/1" in on_terminal(lite, "wait", run)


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


def test_metrics_pass_promtool(lite, need):
    need(shutil.which("promtool"), "promtool")
    lite.define("job", "exit $CODE")
    for code in "011":
        lite.wait(lite.api.run("job", env={"CODE": code}))
    lite.tick()
    text = lite.cli("metrics").stdout
    assert 'tsbridge_job_failures_total{job_name="job"} 2\n' in text
    assert "\ntsbridge_tick_age_seconds " in text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_doctor_finds_each_fault_and_passes_once_they_are_mended(lite):
    lite.apply(
        f'''
        channels.c.command = "notify"
        jobs.a.command = "{lite.dir}/bin/tool"
        jobs.b = {{ command = "true", cwd = "place" }}
    '''
    )
    lite.home.chmod(0o755)
    failed = {finding["subject"] for finding in lite.json("doctor", code=1) if not finding["ok"]}
    assert failed == {"permissions", "crontab", "tick", "channel c", "job a", "job b"}
    lite.home.chmod(0o700)
    lite.program("notify", "true"), lite.program("tool", "true"), (lite.dir / "place").mkdir()
    lite.cli("init")
    lite.tick()
    assert "ok    hook: a round trip" in lite.cli("doctor").stdout
    assert (lite.runs(), lite.json("alerts"), lite.quiet(), lite.processes()) == ([], [], [], [])
