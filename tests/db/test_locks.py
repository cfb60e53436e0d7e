"""What happens when two processes change one host's rows at the same moment, on a database server.

One of them is this process, which is held in the middle of its transaction while a command runs beside it.
"""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import tsbridge
from tests.support.harness import until
from tests.support.rig import Rig
from tsbridge.db import locks
from tsbridge.db.backend import connection, dialects
from tsbridge.db.fields import db
from tsbridge.scheduler import transitions
from tsbridge.scheduler.triggers import new_runs

WAITERS = {
    "postgresql": "SELECT COUNT(*) FROM pg_locks WHERE NOT granted",
    "mariadb": "SELECT variable_value FROM information_schema.global_status"
    " WHERE variable_name = 'innodb_row_lock_current_waits'",
}


def someone_waits(server):
    with closing(server.connect()) as watcher:
        cursor = watcher.cursor()
        cursor.execute(WAITERS[server.scheme])
        return int(cursor.fetchone()[0]) > 0


@pytest.fixture
def hosts(server, make_site, tmp_path, monkeypatch):
    """The host `here` is a rig in this process, and the host `there` is reached by its command."""
    url = server.new_url()
    there = make_site("there", db=url, host="there").open()
    monkeypatch.setenv("TSBRIDGE_DB", url)
    monkeypatch.setenv("TSBRIDGE_HOST", "here")
    here = Rig(tmp_path / "here")
    here.cycle()
    yield here, there
    here.close()
    connection.close()


@pytest.fixture
def meanwhile(server, monkeypatch):
    """Start a command after the first call of a function, and go on once it has ended or waits for a lock."""
    started = []

    def arrange(module, name, site, *arguments):
        real = getattr(module, name)

        def interrupted(*values, **options):
            result = real(*values, **options)
            if not started:
                started.append(site.start(*arguments, stdout=subprocess.DEVNULL))
                until(lambda: started[0].poll() is not None or someone_waits(server))
            return result

        monkeypatch.setattr(module, name, interrupted)
        return lambda: started[0].wait()

    yield arrange
    for process in started:
        process.kill()
        process.wait()


def test_a_cancel_and_another_hosts_cycle_do_not_deadlock(hosts, meanwhile):
    here, there = hosts
    runs = [here.api.submit("true"), here.api.submit("true", priority=1)]  # the cycle takes the second first
    exit_code = meanwhile(transitions, "mark_queued", there, "cancel", *runs)
    here.frozen = True
    here.cycle()
    assert exit_code() == 0
    here.cycle()
    assert [here.state(run) for run in runs] == ["cancelled", "cancelled"]


def job_file(site, host, command, **keys):
    lines = ["queues.other.slots = 1", "[jobs.job]", f'host = "{host}"', f'command = "{command}"']
    lines += [f'{key} = "{value}"' for key, value in keys.items()]
    (site.dir / "jobs.toml").write_text("\n".join(lines))
    return site.dir / "jobs.toml"


def test_apply_leaves_a_run_alone_that_another_host_is_starting(hosts, meanwhile):
    here, there = hosts
    there.cli("apply", job_file(there, "here", "echo old", overlap="allow"))
    here.api.run("job")
    here.api.run("job")
    new = job_file(there, "here", "echo new", overlap="skip", queue="other")
    exit_code = meanwhile(transitions, "mark_queued", there, "apply", new)  # the cycle has read both runs
    here.cycle()
    assert exit_code() == 0
    here.drain()
    ended = [(run.state, run.command, run.queue, run.reason) for run in here.runs("job")]
    assert ended == [("succeeded", "echo old", "default", None)] * 2


def test_a_host_starts_a_run_as_the_apply_under_way_defines_it(hosts, meanwhile):
    here, there = hosts
    here.api.apply(job_file(there, "there", "echo old", overlap="allow"))
    runs = [here.api.run("job"), here.api.run("job")]
    exit_code = meanwhile(new_runs, "_redefine", there, "tick")  # the apply has read both runs, and changed one
    here.api.apply(job_file(there, "there", "echo new", overlap="skip"))
    assert exit_code() == 0
    assert [there.wait(run).state for run in runs] == ["succeeded", "skipped"]
    assert [there.api.output(run) for run in runs] == [b"new\n", b""]


def test_two_hosts_that_ask_for_a_run_at_once_keep_its_overlap_policy(hosts, meanwhile):
    here, there = hosts
    here.api.define("job", "true", overlap="skip")
    exit_code = meanwhile(new_runs, "of_job", there, "run", "job")
    here.api.run("job")
    exit_code()
    assert [run.state for run in here.runs("job")] == ["pending", "skipped"]


@pytest.mark.parametrize("server", ["mariadb"], indirect=True)
def test_a_cycle_that_the_server_rolls_back_for_a_deadlock_is_repeated(hosts, server, monkeypatch):
    """MariaDB locks the rows that an UPDATE passes over, so the cycles of two hosts can wait for each other."""
    here, _ = hosts
    run = here.api.submit("true")
    real = transitions.mark_queued
    rival = server.connect()
    rival.select_db(here.home.settings.db.rpartition("/")[2])
    rival.query("CREATE TABLE other (id INT PRIMARY KEY)")
    rival.query("INSERT INTO other SELECT seq FROM seq_1_to_1000")  # the server spares the one that has written more

    def wait_for_the_cycle():
        rival.query("UPDATE tsbridge_run SET priority = 1")
        rival.commit()

    def deadlock(*arguments):
        monkeypatch.setattr(transitions, "mark_queued", real)
        real(*arguments)
        with ThreadPoolExecutor() as pool:
            pool.submit(wait_for_the_cycle)
            db.execute_sql("DELETE FROM other WHERE id = 1")
        pytest.fail("there was no deadlock")

    monkeypatch.setattr(transitions, "mark_queued", deadlock)
    with closing(rival):
        here.drain()
    assert (here.state(run), here.started) == ("succeeded", [run])


def test_a_host_that_hangs_in_a_transaction_holds_the_others_up_only_briefly(hosts, monkeypatch):
    here, there = hosts
    run = here.api.submit("true")
    monkeypatch.setattr(dialects, "LONGEST_SILENCE", 1)
    connection.close()
    with pytest.raises(tsbridge.Unavailable), here.session(), locks.one_host("here"):
        there.cli("cancel", run)
    here.cycle()
    assert here.state(run) == "cancelled"
