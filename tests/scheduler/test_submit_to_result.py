"""From a submitted command to its recorded result."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.harness import ROOT, until
from tsbridge.db.models import Attempt, Run
from tsbridge.home import JOB_PATH, account

LIBC_SIGNALS = 0b11 << 31  # glibc keeps signals 32 and 33 for itself, and its posix_spawn leaves them ignored


@pytest.mark.installed
def test_a_run_is_recorded_with_its_ts_id_and_leaves_nothing_behind(any_site):
    site = any_site
    number = int(site.cli("submit", "--wait", "--", "echo", "a  b", "$HOME").stdout)
    run = site.json("show", number)
    assert (run["state"], run["exit_code"], run["ts_id"], run["output"]) == ("succeeded", 0, 0, "a  b $HOME\n")
    assert run["due_at"] <= run["started_at"] <= run["ended_at"]
    assert site.quiet() == []


def test_the_exact_end_is_reported(site):
    (site.dir / "plain").write_text("true")
    ends = [
        ("exit 255", 255, None),
        ("exit 137", 137, None),
        ("kill -9 $$", 137, 9),
        (["no-such-program"], 127, None),
        ([str(site.dir / "plain")], 126, None),
    ]
    runs = [site.wait(site.submit(command)) for command, _, _ in ends]
    assert [(run.state, run.exit_code, run.signal) for run in runs] == [("failed", code, sig) for _, code, sig in ends]
    assert site.api.output(runs[3].id) == b"tsbridge: no-such-program: not found\n"
    assert site.cli("submit", "--wait", "exit 7", code=7).stderr.endswith("failed, exit code 7\n")


def test_a_missing_directory_is_named(site):
    run = site.wait(site.api.submit("true", cwd="/no/such/place"))
    assert run.exit_code == 126
    assert b"cannot enter the directory" in site.api.output(run.id)


def test_a_job_gets_crons_environment_whoever_starts_it(site):
    script = "env; umask; grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; cat; pwd"
    site.apply(f'[jobs.probe]\ncommand = "{script}"\nenv = {{ A = "b" }}\nstdin = "input\\n"')

    def spoil():
        os.umask(0o77)
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)

    with open(os.devnull) as extra:
        site.cli("run", "probe", "--wait", env={"LEAK": "1"}, preexec_fn=spoil, pass_fds=[extra.fileno()])
    lines = site.api.output("probe").decode().splitlines()
    env = dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith(("PWD", "_=", "SHLVL")))
    user = account()
    assert env.pop("TSBRIDGE_DUE") and env.pop("TSBRIDGE_OUTPUT")
    assert env == {
        "HOME": user.pw_dir,
        "LOGNAME": user.pw_name,
        "USER": user.pw_name,
        "SHELL": "/bin/sh",
        "PATH": JOB_PATH,
        "LANG": "C.UTF-8",
        "A": "b",
        "TSBRIDGE_HOME": str(site.home),
        "TSBRIDGE_JOB": "probe",
        "TSBRIDGE_RUN": "1",
        "TSBRIDGE_ATTEMPT": "1",
    }
    rest = [line.split()[-1] for line in lines if "=" not in line]
    umask, blocked, ignored, *rest = rest
    assert (umask, int(blocked, 16), int(ignored, 16) & ~LIBC_SIGNALS) == ("0022", 0, 0)
    assert rest == ["0", "1", "2", "3", "input", user.pw_dir]


def test_a_background_child_does_not_delay_the_result(site):
    run = site.wait(site.submit("sleep 300 & echo ok"))
    assert (run.state, site.api.output(run.id)) == ("succeeded", b"ok\n")


def test_writing_to_dev_stderr_loses_no_output(site):
    run = site.wait(site.submit("echo one; echo two >/dev/stderr; chmod 0 /dev/stdout; echo three"))
    assert site.api.output(run.id) == b"one\ntwo\nthree\n"


def test_what_a_command_leaves_behind_can_go_on_writing(site):
    run = site.wait(
        site.submit(f"({site.gate()}; echo late && touch survived) & (while echo chatter; do :; done) & seq 3 >&2")
    )
    assert b"1\n2\n3\n" in site.api.output(run.id)
    site.release()
    until((site.dir / "survived").exists)


def test_the_callers_limits_and_zone_do_not_reach_a_job(site):
    site.define("job", "ulimit -Sn; echo $TSBRIDGE_DUE | cut -c20-", tz="Asia/Kolkata")
    site.quiet()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    site.cli(
        "run",
        "job",
        "--wait",
        env={"TZ": "EST5"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (99, hard)),
    )
    assert site.api.output("job") == b"%d\n+05:30\n" % soft


def test_a_silent_command_stays_running(site):
    run = site.block()
    site.cli("tick", shift=3 * 3600)
    assert site.state(run) == "running"


def test_awkward_output_is_kept_byte_for_byte_and_shown_harmlessly(any_site):
    site = any_site
    site.listen()
    raw = b"a\0b\xff\x1b]0;title\x07\xc2\x9b[/red]\r\n"
    (site.dir / "raw").write_bytes(raw)
    run = site.wait(site.submit(["sh", "-c", "cat raw; false", os.fsdecode(b"\xff\x1b[2J")]))
    assert site.cli("log", run.id, text=False).stdout == raw
    assert site.json("show", run.id)["output"] == raw.decode(errors="replace")
    for shown in (site.cli("show", run.id).stdout, site.cli("history").stdout, site.alerts()[0]["body"]):
        assert shown.replace("\n", "").isprintable()


def test_large_output_has_its_ends_in_the_database_and_all_in_a_log(any_site):
    site = any_site
    site.listen()
    run = site.wait(site.submit("echo first; head -c 5000000 /dev/zero | tr '\\0' x; echo last; false"))
    assert site.api.output(run.id) == b"first\n" + b"x" * 5_000_000 + b"last\n"
    with site.session():
        ends = bytes(Attempt.get().output)
    assert (ends[:6], ends[-5:], len(ends) < 40_000, b"bytes cut" in ends) == (b"first\n", b"last\n", True, True)
    assert site.alerts()[0]["body"].endswith("xxlast\n")


def test_env_file_values_reach_only_the_command(site):
    site.listen()
    (site.dir / "keys").write_text("TOKEN=old-value\n")
    site.define("leaky", f"echo $TOKEN $ON; {site.gate()}; seq 50000; echo $TOKEN; false", env_file=site.dir / "keys")
    (site.dir / "keys").write_text("TOKEN=hunter2-secret\nON=true\n")
    run = site.api.run("leaky")
    assert until(lambda: site.api.output(run)) == b"************** true\n"
    (site.dir / "keys").unlink()
    seen = site.ts("-l")
    site.release()
    site.wait(run)
    seen += site.api.output(run).decode() + site.cli("show", run, "--json").stdout + str(site.alerts())
    assert "hunter2" not in seen
    assert site.quiet() == []
    assert site.files_with("hunter2") == []


def test_ts_lists_names_and_never_commands(site):
    site.define("report", f"{site.gate()} # private")
    site.reach(site.api.run("report"), "running")
    listing = site.ts("-l")
    assert "[report#1]" in listing
    assert "private" not in listing


def test_a_command_queued_by_hand_is_recorded_and_alerted_on(any_site):
    site = any_site
    site.listen()
    binary = json.loads((site.home / "settings.json").read_text())["ts"]
    script = f'eval "$(tsbridge env)"; {binary} sh -c "echo by hand; exit 200"'
    ts_id = subprocess.run(script, shell=True, env=site.env | {"TMPDIR": str(site.dir)}, capture_output=True).stdout
    (run,) = until(site.runs)
    assert (run.state, run.exit_code, run.ts_id, site.api.output(run.id)) == ("failed", 200, int(ts_id), b"by hand\n")
    assert [alert["exit_code"] for alert in site.alerts()] == [200]
    assert "queued by hand" in site.cli("retry", run.id, code=2).stderr


def test_the_hook_can_be_called_as_it_is(site):
    (site.dir / "out").write_text("said")
    subprocess.run([sys.executable, ROOT / "hooks/on_finish.py", "7", "-119", "out", "a b"], env=site.env, cwd=site.dir)
    (run,) = until(site.runs)
    assert (run.ts_id, run.exit_code, run.command, site.api.output(run.id)) == (7, 137, "a b", b"said")


def test_a_worker_called_for_no_run_alerts(site):
    site.listen()
    site.define("job", site.gate())
    site.reach_long_run(site.api.run("job"))
    with site.session():
        Run.delete().execute()
    site.release()
    assert "a run that does not exist" in until(site.alerts)[0]["title"]
    assert site.runs() == []


def test_more_commands_than_ts_can_hold_each_run_once(site):
    site.cli("queue", "default", "--slots", 2)
    ids = site.cli("submit", "--from", "-", input="".join(f"echo {n} >> ledger\n" for n in range(1100))).stdout.split()
    site.cli("wait")
    assert len(set(ids)) == 1100
    assert sorted(map(int, site.lines("ledger"))) == list(range(1100))
    assert site.quiet() == []


def test_a_one_off_starts_at_its_time_without_a_tick(site):
    later, soon = site.submit("true", at="+1h"), site.submit("touch done", at="+0.5s")
    until((site.dir / "done").exists)
    run = site.wait(soon)
    assert run.started_at >= run.due_at
    site.cli("wait")
    assert site.state(later) == "pending"
    site.cli("tick", shift=3601)
    assert site.wait(later).state == "succeeded"


@pytest.mark.parametrize("name", ["a b%c'd:$e\\f", "é" * 60])
def test_awkward_and_long_homes_work(make_site, tmp_path, name):
    site = make_site(home=tmp_path / name / "home")
    site.cli("init")
    site.cli("submit", "--wait", "true")
    assert site.cli("doctor", code=None).stdout.count("ok    hook") == 1
    assert "[one-offs#1+]" in site.ts("-l")


def test_a_job_may_submit_work_that_outlives_its_timeout(site):
    site.cli("queue", "other", "--slots", 1)
    site.program("inner", site.gate())
    outer = site.submit("tsbridge submit --queue other inner; sleep 999", env={"PATH": site.env["PATH"]})
    until(lambda: site.lines("gate.pids"))
    site.api.cancel(outer)
    assert site.wait(outer).state == "cancelled"
    site.release()
    assert site.wait(outer + 1).state == "succeeded"


def test_ts_shows_the_output_of_a_running_command(site):
    site.reach_long_run(site.submit(f"echo so far; {site.gate()}"))
    assert until(lambda: Path(site.ts("-o", "0").strip()).read_text()) == "so far\n"


def test_a_guard_runs_first_in_the_same_surroundings(site):
    site.listen()
    guards = {'test "$A" = b && test -d bin': "succeeded", "exit 1": "skipped", "echo broken; exit 2": "failed"}
    runs = [site.wait(site.submit("echo ran", only_if=guard, env={"A": "b"})) for guard in guards]
    assert [run.state for run in runs] == list(guards.values())
    assert [site.api.output(run.id) for run in runs] == [b"ran\n", b"", b"broken\n"]
    assert [alert["run"] for alert in site.alerts()] == [runs[2].id]


def test_a_guard_counts_towards_the_timeout(site):
    assert site.wait(site.submit("true", only_if="sleep 999", timeout="0.2s")).state == "timeout"


def test_a_command_that_cannot_start_is_no_success_whatever_its_ok_codes(site):
    assert site.wait(site.submit(["no-such-program"], ok_codes=[0, 127])).state == "failed"


def test_a_cancel_ends_a_run_whose_worker_is_suspended(site):
    run = site.submit(site.gate())
    until(lambda: site.lines("gate.pids"))
    site.reach_long_run(run)
    site.processes("worker")[0].suspend()
    site.api.cancel(run)
    assert site.wait(run).state == "cancelled"


def test_a_signal_for_a_checkpoint_reaches_the_command(site):
    run = site.submit(f"trap 'echo warned; exit 0' USR1; {site.gate()}")
    until(lambda: site.lines("gate.pids"))
    site.reach_long_run(run)
    site.processes("worker")[0].send_signal(signal.SIGUSR1)
    assert (site.wait(run).state, site.api.output(run)) == ("succeeded", b"warned\n")


def test_a_run_behind_a_command_queued_by_hand_is_told_so_and_is_not_overdue(site):
    site.ts("sh", "-c", site.gate())
    until(lambda: site.lines("gate.pids"))
    site.reach(run := site.submit("true"), "queued")
    until(lambda: site.tick() and "plain ts" in site.api.get(run).reason)
    site.cli("tick", shift=600)
    assert site.json("status", shift=600)["ok"]


@pytest.mark.parametrize("waiter_lives", [True, False])
def test_the_hook_records_a_nightly_job_and_raises_its_alert(site, waiter_lives):
    site.listen()
    site.define("nightly", f"{site.gate()}; exit 3")
    site.tick()
    site.reach_long_run(run := site.api.run("nightly"))
    site.settle()
    (waiter,) = until(lambda: site.processes("waiter"))
    waiter.send_signal(signal.SIGSTOP if waiter_lives else signal.SIGKILL)  # so that only the hook can act
    site.release()
    assert (site.wait(run).exit_code, [alert["run"] for alert in site.alerts()]) == (3, [run])


def test_the_hook_frees_its_slot_although_no_cycle_can_run(site):
    site.define("first", site.gate())
    site.define("second", "touch ran")
    site.tick()
    first, second = site.api.run("first"), site.api.run("second")
    site.reach_long_run(first)
    until(lambda: site.api.get(second).ts_id)
    site.settle()
    with site.api.home.cycle_lock():
        site.release()
        until((site.dir / "ran").exists)
    assert [site.wait(run).state for run in (first, second)] == ["succeeded"] * 2
