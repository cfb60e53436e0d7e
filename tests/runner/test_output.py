"""A run's output and its `env_file`, on the real ts."""

import psutil
import pytest

from tests.support.harness import alive, until
from tsbridge.runner.output import UNFINISHED

SIXTY = "".join(f"KEY_{number}=secret-number-{number}-of-sixty\n" for number in range(60))


def with_env(site, text):
    (site.dir / "job.env").write_text(text)
    return {"env_file": str(site.dir / "job.env")}


def test_a_flood_is_cut_marked_and_alerted_and_the_command_goes_on(site):
    site.listen()
    site.define("flood", "echo first; yes | head -c 50000000; echo last", max_output="3MiB")
    run = site.wait(site.api.run("flood"))
    (attempt,) = site.api.attempts(run.id)
    output = site.api.output(run.id)
    assert run.state == "succeeded"
    assert output.startswith(b"first\ny\n") and output.endswith(b"y\nlast\n")
    assert f"[... {attempt.output_dropped:,} bytes not kept: the output is over max_output ...]".encode() in output
    assert (3 << 20) - 100 <= len(output) == attempt.output_size <= 3 << 20
    assert [alert["job"] for alert in site.alerts()] == ["flood"]


def test_an_endless_flood_can_be_timed_out(site):
    run = site.wait(site.submit("yes", timeout="0.3s", max_output="64KiB"))
    assert run.state == "timeout"
    assert len(site.api.output(run.id)) <= 64 << 10


def test_a_flood_stays_within_its_limit_after_its_worker_is_killed(site):
    run = site.submit(f"seq 15000; {site.gate()}; seq 100000", max_output=200_000)
    until(lambda: site.lines("gate.pids"))
    site.reach_long_run(run)
    site.processes("worker")[0].kill()
    site.release()
    until(lambda: site.tick() and site.state(run) == "lost")
    assert len(site.api.output(run)) <= 200_000


def test_a_flood_with_sixty_secrets_holds_up_no_other_run(site):
    flood = site.submit('yes "$KEY_59"', max_output="2MiB", **with_env(site, SIXTY))
    until(lambda: site.api.output(flood))
    site.api.set_slots("other", 1)
    assert site.wait(site.submit("true", queue="other")).state == "succeeded"
    site.tick()
    site.api.cancel(flood)
    assert site.wait(flood).state == "cancelled"
    assert site.api.output(flood).startswith(b"*" * len("secret-number-59-of-sixty") + b"\n")


def test_output_is_masked_before_it_reaches_a_file(site):
    run = site.submit(f"echo $TOKEN; {site.gate()}", **with_env(site, "TOKEN=hunter2"))
    until(lambda: site.api.output(run) == b"*******\n")
    assert site.files_with("hunter2") == []


@pytest.mark.parametrize(
    "command",
    [
        """awk 'BEGIN { for (i = 0; i < 3000; i++) { print ENVIRON["TOKEN"]; print "note" > "/dev/stderr" } }' """,
        """perl -e 'for (1..3000) { print "$ENV{TOKEN}\\n"; warn "note\\n" }' """,
        """perl -e '$| = 1; for (1..3000) { print STDERR "hunt"; print "note\\n"; print STDERR "er2000\\n" }' """,
    ],
)
def test_a_secret_is_masked_when_the_other_stream_writes_in_the_middle_of_it(site, command):
    run = site.wait(site.submit(command, **with_env(site, "TOKEN=hunter2000")))
    assert sorted(site.api.output(run.id)) == sorted(b"**********\nnote\n" * 3000)


def test_without_secrets_the_two_streams_keep_their_exact_order(site):
    run = site.wait(site.submit("for n in $(seq 500); do echo $n; echo $n >&2; done", **with_env(site, "PORT=8000")))
    assert site.api.output(run.id) == b"".join(b"%d\n" % number * 2 for number in range(1, 501))


def test_with_secrets_the_stream_that_was_written_first_comes_first(site):
    command = "kill -STOP $PPID; echo a hunter >&2; echo $TOKEN; kill -CONT $PPID"
    run = site.wait(site.submit(command, **with_env(site, "TOKEN=hunter2")))
    assert site.api.output(run.id) == b"a hunter\n*******\n"


@pytest.mark.parametrize(
    "stage", ['while read l; do echo "$(echo $l)"; done', "sleep 0.5; cat", "sort -n | (sleep 0.5; cat)"]
)
def test_output_that_trails_its_command_is_kept(site, stage):
    run = site.wait(site.submit(["bash", "-c", f"exec > >({stage}) 2>&1; seq 300; exit 3"]))
    assert (run.state, run.exit_code) == ("failed", 3)
    assert site.api.output(run.id) == b"".join(b"%d\n" % number for number in range(1, 301))


def test_output_that_trails_for_too_long_is_cut_and_marked(site):
    site.patch_workers("from tsbridge.runner import command\ncommand.LONGEST_DRAIN = 0.3")
    run = site.wait(site.submit(["bash", "-c", "echo first; exec > >(sleep 99; cat); echo second"]))
    assert (run.state, site.api.output(run.id)) == ("succeeded", b"first\n" + UNFINISHED)


@pytest.mark.parametrize("daemon", ["sleep 300", "sleep 300 | cat"])
def test_a_silent_daemon_is_not_waited_for(site, daemon):
    site.patch_workers("from tsbridge.runner import command\ncommand.LONGEST_DRAIN = 999")
    run = site.wait(site.submit(f"{daemon} & echo ok"))
    assert (run.state, site.api.output(run.id)) == ("succeeded", b"ok\n")


def test_a_trap_sees_its_daemon_end(site):
    site.give_workers_a_clock()
    stop = "kill $(cat daemon); while kill -0 $(cat daemon); do sleep 0.05; done; echo stopped > ledger; exit"
    run = site.submit(f"(setsid sleep 99 & echo $! > daemon); trap '{stop}' TERM; {site.gate()}", timeout="1h")
    until(lambda: site.lines("gate.pids"))
    site.let_an_hour_pass()
    assert (site.wait(run).state, site.lines("ledger")) == ("timeout", ["stopped"])


@pytest.mark.parametrize("command", ["cat", ["./missing"]])
def test_nothing_stays_in_the_directory_of_a_command_that_has_ended(site, command):
    site.make_workers_patient()
    (mount := site.dir / "mount").mkdir()
    (mount / "env").write_text("TOKEN=hunter2")
    site.wait(site.api.submit(command, cwd=mount, env_file=mount / "env", only_if="true"))
    assert site.processes("worker")
    held = []
    for process in psutil.process_iter(["cwd", "open_files"]):
        held += [process.info["cwd"], *(file.path for file in process.info["open_files"] or ())]
    assert [path for path in held if path and path.startswith(str(mount))] == []


def test_late_output_is_discarded_and_its_writer_goes_on(site):
    late = f"{site.gate()}; echo $TOKEN; seq 100000 && seq 100000 >&2; echo $? > survived"
    run = site.wait(site.submit(f"seq 20000; ({late}) &", **with_env(site, "TOKEN=hunter2")))
    following = site.submit(f"{site.gate('second')}; echo mine")
    site.reach(following, "running")
    site.release()
    assert until(lambda: site.lines("survived")) == ["0"]
    site.release("second")
    site.wait(following)
    assert site.api.output(run.id) == b"".join(b"%d\n" % number for number in range(1, 20001))
    assert site.api.output(following) == b"mine\n"
    assert site.quiet() == []
    assert site.files_with("hunter2") == []
    assert [log.stat().st_size for log in (site.home / "logs").iterdir()] == [len(site.api.output(run.id))]


def test_a_timeout_spares_the_daemon_of_the_run_before(site):
    first = site.submit("setsid sleep 99 >/dev/null 2>&1 & echo $! > daemon")
    second = site.submit("sleep 99", timeout="0.1s")
    assert [site.wait(first).state, site.wait(second).state] == ["succeeded", "timeout"]
    assert alive(int(site.lines("daemon")[0]))


def test_an_attempt_has_its_cpu_time_and_peak_memory(site):
    run = site.wait(site.submit("dd if=/dev/zero of=/dev/null bs=64M count=4"))
    (attempt,) = site.api.attempts(run.id)
    assert attempt.cpu_time > 0
    assert 64 << 20 <= attempt.peak_memory < 128 << 20
    assert "MiB" in site.cli("show", run.id).stdout


@pytest.mark.parametrize(
    ("text", "command", "printed"),
    [
        (
            "STAGE=local\nCACHE=file\nQUEUE=database\nPASSWORD=cannot\n",
            "echo cannot open database on localhost: no such file",
            "****** open database on localhost: no such file\n",
        ),
        ("PORT=8000\nPIN=4711\n", "echo 18000 rows, $PIN", "18000 rows, ****\n"),
        ('SITE=Shop\nSENDER="${SITE}"\n', 'test "$SENDER" = Shop && echo same', "same\n"),
        ("WHERE=$HOME/$TSBRIDGE_RUN$NOBODY\n", 'test "$WHERE" = "$HOME/1\\$NOBODY" && echo same', "same\n"),
        ('KEY="first\\nsecond"\n', "printenv KEY | wc -l; printenv KEY", "2\n*****\n******\n"),
    ],
)
def test_env_files_as_people_write_them(site, text, command, printed):
    run = site.wait(site.submit(command, **with_env(site, text)))
    assert site.api.output(run.id).decode() == printed


def test_a_line_that_is_no_assignment_is_named_by_check_apply_and_the_run(site):
    site.define("job", "true", **with_env(site, "A=1\n"))
    with_env(site, "A=1\n. ./common.env\n")
    applied = site.apply("[jobs.other]\ncommand = 'true'\nenv_file = 'job.env'\n", code=None)
    checked = site.cli("check", "jobs.toml", code=applied.returncode)
    for done in (applied, checked):
        assert "job.env, line 2" in done.stdout + done.stderr
    run = site.wait(site.api.run("job"))
    assert run.state == "failed"
    assert "job.env, line 2" in run.result
    assert "not executable" not in run.result
