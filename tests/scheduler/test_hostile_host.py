"""Each trouble is reported loudly, and heals once its cause has gone."""

import os
import resource
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from tests.support.harness import kill, until
from tsbridge import programs, unattended
from tsbridge.db.backend import connection
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.monitor.alerts import channels, send
from tsbridge.scheduler.cycle import Scheduler
from tsbridge.spoolers import ts


@pytest.fixture
def small(make_site, tmp_path, need):
    """A home on a small file system of its own."""
    (disk := tmp_path / "disk").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", disk], capture_output=True)
    need(mounted.returncode == 0, "the right to mount a file system")
    site = make_site(home=disk / "home").open()
    site.listen()
    site.tick()
    yield site
    site.reboot()
    subprocess.run(["umount", "--lazy", disk], check=True)


def queued_behind_a_blocker(site):
    site.listen()
    site.define("job", "echo ran >> ledger")
    blocker, run = site.block(), site.api.run("job")
    until(lambda: site.api.get(run).ts_id)
    return blocker, run


def test_a_full_disk(small):
    run = small.submit(f"{small.gate()}; exit 7", alert="never")
    small.reach(run, "running")
    small.settle()
    connection.close()
    filler = small.home.parent / "filler"
    with suppress(OSError):
        filler.write_bytes(bytes(9 << 20))
    small.release()
    until(lambda: not small.processes("client"))
    small.settle()
    assert "tsbridge: " in small.tick(code=1).stderr
    assert "cannot record or start runs" in small.lines("alerts")[0]
    small.cli("submit", "true", code=1)
    filler.unlink()
    small.tick()
    assert [(run.state, run.exit_code) for run in small.runs()] == [("failed", 7)]


def test_output_leaves_the_disk_to_the_database(small):
    run = small.wait(small.submit("echo first; yes | head -c 50000000; echo last"))
    output = small.api.output(run.id)
    assert run.state == "succeeded"
    assert output.startswith(b"first\n") and output.endswith(b"last\n")
    assert b"bytes not kept: the disk is nearly full" in output
    assert [alert["run"] for alert in small.alerts()] == [run.id]


def test_a_read_only_home(small):
    run = small.submit("true", at="+1h")
    small.settle()
    connection.close()
    subprocess.run(["mount", "-o", "remount,ro", small.home.parent], check=True)
    assert "Read-only file system" in small.cli("tick", shift=3601, code=1).stderr
    assert "Read-only file system" in small.lines("alerts")[0]
    subprocess.run(["mount", "-o", "remount,rw", small.home.parent], check=True)
    small.cli("tick", shift=3601)
    assert small.wait(run).state == "succeeded"


@pytest.mark.parametrize("asked_by", ["a submit", "the tick"])
def test_a_ts_server_that_hangs_is_replaced_and_ticks_do_not_pile_up(site, monkeypatch, asked_by):
    blocker, run = queued_behind_a_blocker(site)
    site.tick()
    site.settle()
    site.processes("server")[0].suspend()
    site.release()
    site.reach(blocker, "succeeded")
    site.settle()
    until(lambda: not site.processes("hook"))
    kill(until(lambda: site.processes("waiter")))  # it would wait for ten seconds, so this process takes its place
    call = programs.call

    def call_in_a_hurry(*arguments, **options):
        site.tick()  # it finds the other at work, and leaves
        return call(*arguments, **options | {"seconds": 1})

    home = Home(str(site.home))
    with monkeypatch.context() as patch, mock.patch.dict(os.environ):
        if asked_by == "a submit":
            site.define("other", "true")
            site.api.run("other")
            patch.setattr(programs, "call", partial(call, seconds=1))
            error = Scheduler(home).run_cycle().errors["default"]
        else:
            patch.setattr(programs, "call", call_in_a_hurry)
            with pytest.raises(Unavailable) as caught:
                unattended.tick(home)
            error = str(caught.value)
    assert "did not answer, and was replaced" in error
    site.tick()
    assert (site.wait(run).state, site.lines("ledger")) == ("succeeded", ["ran"])
    assert asked_by == "a submit" or "did not answer" in site.alerts()[0]["body"]  # only ticks tell of conditions


def test_a_tick_that_is_stuck_is_reported_by_the_next(site):
    with Home(str(site.home)).lock("tick"):
        site.tick()
        assert "stuck" in site.cli("tick", shift=120, code=1).stderr


@pytest.mark.parametrize("impostor", [None, "exit 0"], ids=["removed", "replaced"])
def test_ts_goes_missing(make_site, impostor):
    site = make_site().open()
    with site.session():
        (home := Home(str(site.home))).open()
    real, own = ts.find(home)[0], site.dir / "bin/ts"
    site.env["TSBRIDGE_TS"] = str(shutil.copy(real, own))
    site.open().listen()
    site.settle()
    own.unlink()
    if impostor:
        site.program("ts", impostor)
    assert "apt install task-spooler" in site.cli("submit", "true", code=1).stderr
    run = site.submit("true")
    assert "is missing or is not task-spooler" in site.tick(code=1).stderr
    assert "The queue default cannot be served" in site.cli("status").stdout
    site.settle()
    shutil.copy(real, own)
    site.tick()
    assert (site.wait(run).state, site.json("status")["problems"]) == ("succeeded", [])
    assert [alert["kind"] for alert in site.alerts()] == ["trouble", "recovery"]


def test_the_ts_of_moreutils_is_not_taken_for_task_spooler(make_site, need):
    need(Path("/usr/share/doc/moreutils").exists(), "moreutils")
    assert "is not task-spooler" in make_site().cli("submit", "true", env={"TSBRIDGE_TS": "/usr/bin/ts"}, code=1).stderr


def test_an_alert_command_that_never_returns(site, monkeypatch):
    site.apply(f'channels.c.command = "test -e {site.dir}/mended || {{ echo $$ >> {site.dir}/tries; sleep 999; }}"')
    site.wait(site.submit("false"))
    until(lambda: site.lines("tries"))
    assert site.wait(site.submit("true")).state == "succeeded"
    site.reboot()  # the channel's process would wait for 30 seconds, so this one takes its place
    monkeypatch.setattr(channels, "SECONDS", 1)
    send.deliver(Home(str(site.home)), "c")
    assert "has not taken 1 alert" in site.cli("status").stdout
    site.release("mended")
    assert "did not finish within 1 seconds" in site.tick().stdout
    until(lambda: site.json("alerts")[0]["delivery"] == "delivered")


def test_a_damaged_ticket_is_never_run_and_is_written_anew(site):
    _, run = queued_behind_a_blocker(site)
    (ticket,) = (site.home / "tickets").glob("*.ticket")
    ticket.write_bytes(ticket.read_bytes().replace(b"echo ran", b"echo bad"))
    site.release()
    assert (site.wait(run).state, site.lines("ledger")) == ("succeeded", ["ran"])
    assert "the ticket is damaged" in site.alerts()[0]["body"]


def test_a_taken_ticket_that_a_power_cut_left_empty_is_lost_and_not_run_again(site):
    run = site.block()
    site.reboot()
    next((site.home / "tickets").glob("*.running")).write_bytes(b"")
    site.tick()
    assert (site.state(run), len(site.lines("gate.pids"))) == ("lost", 1)


def test_an_untaken_ticket_that_a_power_cut_removed_is_handed_over_again(site):
    _, run = queued_behind_a_blocker(site)
    site.reboot()
    next((site.home / "tickets").glob("*.ticket")).unlink()
    site.tick()
    assert (site.wait(run).state, site.lines("ledger")) == ("succeeded", ["ran"])


def test_a_damaged_receipt(site):
    site.listen()
    site.settle()
    (site.home / "receipts/abc").write_text("noise")
    site.tick()
    assert "damaged" in site.alerts()[0]["title"]
    assert not list((site.home / "receipts").iterdir())


@pytest.mark.parametrize("limit", [6, 9, 12, 16, 32])
def test_a_low_file_limit(site, limit):
    run = site.submit("echo ran >> ledger", at="+1h")
    done = site.cli(
        "tick", shift=3601, code=None, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    )
    assert done.returncode == 0 or done.stderr.startswith("tsbridge: ")
    until(lambda: site.cli("tick", shift=3700, code=None) and site.api.get(run).ended_at)
    assert (site.state(run), site.lines("ledger")) == ("succeeded", ["ran"])


def test_another_user_can_read_nothing_and_forge_nothing(make_site, need):
    need(os.geteuid() == 0, "root, to act as another user")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        site = make_site(home=Path(folder) / "home")
        site.cli("submit", "--wait", "seq 20000", umask=0)
        site.cli("submit", site.gate(), umask=0)
        site.cli("add", "job", "echo hunter2", umask=0)
        site.reach(2, "running")
        site.cli("run", "job", umask=0)
        site.reach(3, "queued")
        site.settle()

        def pry(script):
            return subprocess.run(
                ["sh", "-c", script], user=65534, group=65534, extra_groups=[], cwd=folder, capture_output=True
            ).stdout

        ours = [process.pid for process in site.processes()]
        assert pry("echo I can run") == b"I can run\n"
        assert b"hunter2" not in pry("".join(f"cat /proc/{pid}/cmdline /proc/{pid}/environ;" for pid in ours))
        for mode in (0o700, 0o755):  # also if the home itself is opened by mistake
            site.home.chmod(mode)
            paths = [path.relative_to(folder) for path in site.home.rglob("*")]
            assert pry("".join(f"test -r {path} -o -w {path} -o -x {path} && echo {path};" for path in paths)) == b""
            assert pry("touch home/receipts/x && echo forged") == b""
        site.home.chmod(0o777)
        assert "other users can write" in site.tick(code=1).stderr
        site.home.chmod(0o700)
        os.chown(site.home, 65534, 65534)
        assert "belongs to another user" in site.tick(code=1).stderr
        site.close()
