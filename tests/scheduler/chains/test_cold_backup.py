"""A real PostgreSQL is up again, whatever happens to its cold backup at whichever step."""

import shlex
import subprocess
import time

import pytest

from tests.support import servers
from tests.support.harness import ROOT, kill, until

STEPS = {"shutdown": "stop", "copyfiles": "copy", "startup": "start"}


class Database(servers.Postgres):
    """It is started and stopped by pg_ctl, as on a server, and not as a child of the test."""

    def pg_ctl(self):
        user = self.as_user.get("user")
        drop = ["setpriv", f"--reuid={user}", f"--regid={self.as_user['group']}", "--clear-groups"] if user else []
        listening = f"-h 127.0.0.1 -p {self.port} -k {self.dir} -c fsync=off"
        options = ["-D", self.dir / "data", "-l", self.dir / "log", "-o", listening]
        return f"cd {self.dir} && " + shlex.join(map(str, ["env", "-i", *drop, servers.which("pg_ctl"), *options]))

    def control(self, verb):
        return subprocess.run(f"{self.pg_ctl()} {verb}", shell=True, capture_output=True).returncode

    def start(self):
        assert self.control("status") == 0 or self.control("start") == 0

    def stop(self):
        self.control("stop")

    def is_up(self):
        self.connect().close()
        return True


@pytest.fixture(scope="module")
def database(need):
    need(Database.present(), "a postgresql server and the extra [postgresql]")
    database = Database()
    yield database
    database.close()


def define_backup(site, database, held):
    """The example, with stand-ins for Debian's wrapper and for rsync. The step `held` waits at a gate, once."""
    pg_ctl = f"{database.pg_ctl()} > /dev/null"
    hold = f'hold() {{ [ $1 != {held} ] || [ -e "{site.dir}/gate.pids" ] || {{ {site.gate()}; }}; }}'
    note = f'>> "{site.dir}/ledger"'
    stop = f"{pg_ctl} stop && echo stop {note} && hold stop"
    start = f"hold start; {pg_ctl} status && exit 2; {pg_ctl} start && echo start {note}"
    site.program("pg_ctlcluster", f"{hold}\nif [ $3 = stop ]; then {stop}; else {start}; fi")
    site.program("rsync", f"{hold}\nhold copy; if {pg_ctl} status; then echo live {note}; else echo copy {note}; fi")
    text = (ROOT / "examples/backup.toml").read_text().replace("retries = 2", 'retries = 2, retry_delay = "0s"')
    site.apply(text.replace('cron = "30 2 * * *"', f'env.PATH = "{site.env["PATH"]}"'))


def cancel(site, run):
    site.api.cancel(run)


def time_out(site, run):
    site.tick(at=time.time() + 4 * 3600)


def kill_worker(site, run):
    """Its command lives on, and the step is lost only once that has ended."""
    kill(site.processes("worker"))
    site.tick()
    site.release()
    until(lambda: site.tick() and site.api.get(run).ended_at)


def kill_all(site, run):
    site.reboot()
    site.tick()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("fault", [cancel, time_out, kill_worker, kill_all])
def test_the_database_is_up_again(site, database, fault, step):
    database.start()
    define_backup(site, database, held=STEPS[step])
    number = site.api.run("backup")
    until(lambda: site.lines("gate.pids"))
    assert database.control("status") != 0

    fault(site, number)
    if step == "startup":
        site.release()
    run = site.wait(number)

    assert database.is_up()
    has_copied = step == "startup" or (fault, step) == (kill_worker, "copyfiles")
    assert site.lines("ledger") == (["stop", "copy", "start"] if has_copied else ["stop", "start"])
    killed = "succeeded" if step == "startup" else "failed"
    assert run.state == {cancel: "cancelled", time_out: "timeout"}.get(fault, killed)
