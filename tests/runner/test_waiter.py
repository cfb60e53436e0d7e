"""Every job descends from the tick, whoever asks for it."""

import os
import shutil
import subprocess
import time
from contextlib import suppress

import pytest

from tests.support.harness import COMMAND, alive, kill, until
from tsbridge.runner import wakeup

pytestmark = pytest.mark.installed
PROBE = """
    grep -E 'Cpus_allowed_list|NoNewPrivs' /proc/self/status
    nice; ionice; ulimit -Hf; cat /proc/self/oom_score_adj
"""
SPOILT = """
    ulimit -f 4096; echo 500 > /proc/self/oom_score_adj
    exec taskset -c "$CPU" ionice -c3 nice -n 5 setpriv --no-new-privs "$@"
"""


def spoilt_call(site, *arguments):
    env = site.env | {"CPU": str(min(os.sched_getaffinity(0)))}
    done = subprocess.run(["sh", "-c", SPOILT, "sh", COMMAND, *arguments], env=env, capture_output=True, check=True)
    return int(done.stdout)


def the_waiter(site):
    """The one that listens on today's pipe, once any that it replaced has gone."""

    def find():
        with suppress(ValueError, FileNotFoundError):
            (waiter,) = site.processes("waiter")
            return os.path.samefile(f"/proc/{waiter.pid}/fd/{wakeup.PIPE}", site.home / "wake/cycle") and waiter

    return until(find)


def test_a_callers_surroundings_reach_neither_its_own_run_nor_those_of_others(site):
    clean = subprocess.run(["sh", "-c", PROBE], capture_output=True, check=True).stdout
    site.cli("queue", "other", "--slots", 1)
    site.define("probe", PROBE)
    site.tick()
    site.block()
    others = [site.api.run("probe") for _ in range(3)]
    site.settle()
    own = spoilt_call(site, "submit", "--queue", "other", PROBE)
    site.release()
    site.drain()
    assert [site.api.output(run) for run in [*others, own]] == [clean] * 4


def test_each_tick_replaces_the_waiter(site):
    site.tick()
    first = the_waiter(site)
    site.tick()
    until(lambda: not alive(first.pid))
    assert the_waiter(site).memory_full_info().pss < 1 << 20


def test_the_waiter_becomes_the_background_process_and_then_waits_again(site):
    site.tick()
    waiter = the_waiter(site)
    with site.api.home.cycle_lock():  # so that it neither forks nor comes to an end
        run = site.submit("true")
        assert [process.pid for process in until(lambda: site.processes("background"))] == [waiter.pid]
    assert site.wait(run).state == "succeeded"
    assert the_waiter(site).pid == waiter.pid
    assert site.wait(site.submit("true")).state == "succeeded"


def test_the_waiter_keeps_nothing_of_the_tick_open(site):
    with open(site.dir / "lock", "w") as extra:
        site.tick(pass_fds=[extra.fileno()])
    held = [os.readlink(entry) for entry in os.scandir(f"/proc/{the_waiter(site).pid}/fd")]
    assert {os.path.basename(path) for path in held} <= {"null", "cycle", "waiter"}


def test_if_the_waiter_is_killed_no_caller_starts_the_work_and_the_next_tick_does(site):
    site.tick()
    waiter = the_waiter(site)
    kill([waiter])
    until(lambda: not alive(waiter.pid))
    run = int(site.cli("submit", "true").stdout)
    assert (site.state(run), site.processes()) == ("pending", [])
    site.tick()
    assert site.wait(run).state == "succeeded"


def test_a_caller_starts_the_work_once_the_ticks_have_stopped(site):
    site.tick()
    site.reboot()
    long_ago = time.time() - wakeup.TICKS_STOPPED_AFTER
    os.utime(site.home / "wake/ticked", (long_ago, long_ago))
    assert site.wait(site.submit("true")).state == "succeeded"


def test_a_home_that_has_never_ticked_works(make_site):
    assert make_site().cli("submit", "--wait", "true").stdout == "1\n"


def test_the_waiter_leaves_by_itself_when_no_tick_replaces_it(site, monkeypatch):
    monkeypatch.setattr(wakeup, "WAITER_LIFE", 2)
    site.settle()
    until(lambda: not site.processes())


def test_a_deleted_home_is_not_brought_back(site):
    site.tick()
    waiter = the_waiter(site)
    with open(os.open(site.home / "wake/cycle", os.O_RDWR), "wb", buffering=0) as pipe:
        shutil.rmtree(site.home)
        pipe.write(wakeup.LOOK)
    until(lambda: not alive(waiter.pid))
    assert not site.home.exists()


def test_a_tick_mends_launchers_that_name_a_python_that_has_gone(site):
    site.tick()
    for name in ("background", "worker", "on_finish"):
        (site.home / "bin" / name).write_text("#!/no/such/python\n")
    run = site.submit("true")
    until(lambda: not site.processes("waiter"))
    site.tick()
    assert site.wait(run).state == "succeeded"


def test_a_worker_that_cannot_start_is_reported(site):
    site.listen()
    site.tick()
    (site.home / "bin/worker").write_text("#!/bin/sh\necho no such function >&2; exit 1\n")
    run = site.submit("true")
    assert "no such function" in until(site.alerts)[0]["body"]
    assert "no such function" in site.cli("doctor", code=None).stdout
    site.tick()
    assert site.wait(run).state == "succeeded"


def test_an_idle_tick_loads_no_peewee_and_still_counts(site):
    site.define("job", "true", cron="0 0 29 2 *")
    site.submit("true", at="+1h")
    site.tick()
    site.settle()
    before = site.json("status")["last_tick"]
    imports = site.tick(env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert ("sqlite3" in imports, "peewee" in imports) == (True, False)
    assert site.json("status")["last_tick"] > before


def test_an_idle_tick_gives_way_to_work_that_nobody_rang_for(site):
    site.tick()
    site.reboot()
    run = site.submit("true")
    assert site.state(run) == "pending"
    site.tick()
    assert site.wait(run).state == "succeeded"


def test_a_wait_says_why_its_run_cannot_start(site):
    site.tick()
    (site.home / "bin/worker").write_text("#!/bin/sh\necho no such function >&2; exit 1\n")
    with site.start("submit", "--wait", "true", stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as waiting:
        assert b"no such function" in waiting.stderr.readline()
        site.tick()
        assert waiting.wait() == 0
