"""Connections, servers that go away, and several hosts on one database."""

import json
import subprocess
import sys
import time
from urllib.parse import quote

import pytest

import tsbridge
from tests.support import servers
from tests.support.harness import until
from tsbridge.db.backend import connection, urls
from tsbridge.db.fields import db
from tsbridge.db.models import Host, Job, Version
from tsbridge.home import Home
from tsbridge.runner import processes

# Writes for ever, in transactions with no gap between them. It counts those that the test spends waiting, and not
# those in which it only lacks a processor.
GREEDY_WRITER = """
import sys, time
import psutil
from tsbridge.db.access import open_home
from tsbridge.db.fields import db
from tsbridge.db.models import Host
from tsbridge.home import Home

with open_home(Home(sys.argv[1])):
    while True:
        with db.atomic():
            is_waiting = psutil.Process().parent().status() == psutil.STATUS_SLEEPING
            Host.update(handovers=Host.handovers + int(is_waiting)).execute()
            time.sleep(0.05)
"""


def edit_settings(site, **changes):
    site.settle()
    path = site.home / "settings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_first_use_by_many_at_once(make_site, url):
    sites = [make_site(f"s{n % 2}", db=url, host=f"h{n % 2}") for n in range(6)]
    assert [racer.wait() for racer in [site.start("submit", "--wait", "true") for site in sites]] == [0] * 6


def test_a_new_database_has_format_4(any_site):
    with any_site.session():
        assert [version.number for version in Version.select()] == [4]


def test_on_sqlite_writers_that_never_rest_starve_no_other(rig):
    def commits():
        return Host.get().handovers

    with rig.session():
        greedy = [subprocess.Popen([sys.executable, "-c", GREEDY_WRITER, rig.home.path]) for _ in range(2)]
        try:
            until(commits)
            before = commits()
            for _ in range(5):
                Host.update(tidied_at=1).execute()
                with db.atomic():
                    Host.update(tidied_at=2).execute()
            assert commits() - before < 60  # each of these ten writes waited for a few of their transactions at most
        finally:
            for writer in greedy:
                writer.kill()
                writer.wait()


@pytest.fixture
def connect(tmp_path):
    """Make the tables at a URL, and return the answer to a query."""
    home = Home(str(tmp_path / "home"))
    home.open()

    def ask(url, query="SELECT number FROM tsbridge_version"):
        with connection.connected(url, home):
            return db.execute_sql(query).fetchone()[0]

    yield ask
    connection.close()


def test_libpq_reads_its_own_urls(server_of, connect):
    server = server_of("postgresql")
    assert connect(server.new_url("my db"), "SELECT current_database()").startswith("my db")
    name, login = server.new_database(), f"tester:{quote(servers.PASSWORD)}"
    for url in (
        f"postgresql://{login}@{quote(str(server.dir), safe='')}:{server.port}/{name}",
        f"postgresql:///{name}?host={server.dir}&port={server.port}&user=tester&password={quote(servers.PASSWORD)}",
        f"postgres://{login}@127.0.0.1:{servers.free_port()},127.0.0.1:{server.port}/{name}?sslmode=prefer",
        f"postgresql+psycopg://tester:{servers.PASSWORD}@127.0.0.1:{server.port}/{name}",
    ):
        assert connect(url, "SELECT current_database()") == name
    assert connect(f"{server.new_url()}?options=-c%20application_name%3Dmine", "SHOW application_name") == "mine"


def test_pgbouncer_may_pool_transactions(server_of, need, make_site):
    server = server_of("postgresql")
    need(servers.PgBouncer.present(), "pgbouncer")
    bouncer = servers.PgBouncer(server)
    try:
        site = make_site(db=server.new_url(address=f"127.0.0.1:{bouncer.port}")).open()
        runs = site.api.submit_many(["true"] * 20)
        site.drain()
        assert {site.state(run) for run in runs} == {"succeeded"}
    finally:
        bouncer.close()


def test_a_server_that_has_become_read_only_is_unavailable(server_of, make_site):
    server = server_of("postgresql")
    site = make_site(db=(url := server.new_url())).open()
    site.define("job", "true")
    site.settle()
    server.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only = on")
    connection.close()
    for write in (
        lambda: site.submit("true"),
        lambda: site.api.submit_many(["true"] * 3),
        lambda: site.api.run("job"),
        lambda: site.api.apply_text("jobs.a.command = 'true'\njobs.b.command = 'true'"),
    ):
        with pytest.raises(tsbridge.Unavailable, match="read-only"):
            write()
    assert "read-only" in site.tick(code=1).stderr


def test_mariadb_urls_work_as_providers_give_them(server_of, connect):
    server = server_of("mariadb")
    url = server.new_url("my db")
    assert connect(url, "SELECT DATABASE()").startswith("my db")
    for options in ("charset=utf8mb4", "charset=utf8&reconnect=true", "ssl-mode=DISABLED&connectTimeout=5"):
        assert connect(f"{url}?{options}", "SELECT @@character_set_client") == "utf8mb4"
    assert connect(url.replace("mariadb://", "mysql+pymysql://")) == 4
    with pytest.raises(tsbridge.Unavailable, match="SSL"):  # this server has none, and must not be spoken to in clear
        connect(f"{url}?ssl-mode=REQUIRED")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mysql://u:s3cr3t@127.0.0.1/d?pool_size=5", "the option `pool_size`"),
        ("mysql://u:s3cr3t@127.0.0.1/d?ssl-mode=perhaps", "the option `ssl-mode`"),
        ("mysql://u:s3cr3t@127.0.0.1/d?port=-1", "the option `port`"),
        ("mysql://u:s3cr3t@127.0.0.1:port/d", "must read"),
        ("mysql://u:s3cr3t#@127.0.0.1/d", "must read"),
        ("postgresql://u:s3cr3t@127.0.0.1/d?schema=public", "the option `schema`"),
        ("postgresql://u:s3cr3t/x@127.0.0.1/d", "must read"),
        ("postgresql://u:s3cr3t/x?s3cr3t@127.0.0.1/d", "must read"),
        ("oracle://u:s3cr3t@127.0.0.1/d", "must read"),
    ],
)
def test_a_url_that_cannot_work_is_refused_with_the_cause(url, message, need):
    need(servers.Postgres.present() and servers.MariaDB.present(), "the extras [postgresql] and [mariadb]")
    with pytest.raises(tsbridge.InvalidInput, match=message) as refusal:
        urls.server_at(url)
    assert "s3cr3t" not in str(refusal.value)


@pytest.mark.installed  # which database drivers a command loads depends on its home
def test_crons_bare_environment_finds_the_database_and_another_is_refused(any_site):
    site = any_site
    site.define("job", "true")
    site.env.pop("TSBRIDGE_DB", None)
    assert len(site.json("status")["jobs"]) == 1
    site.settle()
    other = f"sqlite:///{site.dir}/other.db"
    assert "tsbridge init" in site.cli("status", env={"TSBRIDGE_DB": other}, code=2).stderr
    site.cli("init", "--db", other)
    assert site.api.status().jobs == []


def test_each_job_belongs_to_one_host(make_site, server):
    url = server.new_url()
    a, b = (make_site(name, db=url, host=name).open() for name in "ab")
    text = 'queues.q.slots = 2\n[jobs.far]\ncron = "@yearly"\ncommand = "echo $TSBRIDGE_HOME"\nqueue = "q"\nhost = "{}"'
    a.apply(text.format("b"))
    b.define("own", "true")
    a.apply(text.format("b"), "--prune")
    with a.session():
        Job.update(next_due=time.time() - 1).where(Job.name == "far").execute()
    a.tick()
    assert "Host b: The tick has never run" in a.api.status().problems[0]
    b.tick()
    assert a.api.output(b.wait("far").id).decode() == f"{b.home}\n"
    assert (len(a.json("history", "--all-hosts")), a.runs()) == (1, [])
    assert [job["name"] for job in a.json("status", "--all-hosts")["other_hosts"][0]["jobs"]] == ["far", "own"]
    a.apply(text.format("a"))
    assert [[job.name for job in site.api.status().jobs] for site in (a, b)] == [["far"], ["own"]]


@pytest.fixture
def shared_url(server_of):
    """For what hosts do to each other, which is the same on either server."""
    return server_of("postgresql").new_url()


def test_one_host_starts_and_cancels_anothers_run(make_site, shared_url):
    a, b = (make_site(name, db=shared_url, host=name).open() for name in "ab")
    run = int(a.cli("submit", "--host", "b", b.gate()).stdout)
    b.tick()
    b.reach(run, "running")
    a.cli("cancel", run)
    b.tick()
    assert a.wait(run).state == "cancelled"


def test_two_homes_cannot_serve_one_host_until_one_takes_over(make_site, shared_url):
    old, new = make_site("old", db=shared_url, host="h").open(), make_site("new", db=shared_url, host="h")
    old.define("job", "true")
    running, queued = old.block(), old.api.run("job")
    old.reach(queued, "queued")
    assert "another home serves the host h" in new.tick(code=1).stderr
    old.reboot()
    new.cli("init", "--host", "h")
    new.tick()
    assert (new.state(running), new.state(queued)) == ("lost", "lost")
    old.tick(code=1)


def test_a_renamed_machine_goes_on_and_is_told(any_site):
    site = any_site
    site.listen()
    site.define("job", "true", host=site.api.status().host)
    edit_settings(site, hostname="before")
    site.tick()
    site.tick()
    assert ["renamed from before" in alert["body"] for alert in site.alerts()] == [True]
    assert "renamed from before" in site.api.status().problems[0]
    site.settle()
    site.cli("init", "--host", "after")
    assert (site.api.status().problems, site.wait(site.api.run("job")).host) == ([], "after")
    assert site.api.apply_text(site.api.export()).changes == []


def test_a_renamed_host_keeps_its_keys(any_site):
    site = any_site
    ended = site.wait(site.submit("true", key="ended")).id
    waiting = site.submit("true", key="waiting", at="+1h")
    site.settle()
    site.cli("init", "--host", "after")
    assert (site.api.get(key="ended").id, site.api.get(key="waiting").id) == (ended, waiting)
    assert site.submit("true", key="waiting") == waiting
    assert site.submit("true", key="ended") > waiting


def test_a_retired_host_is_forgotten(make_site, shared_url):
    a, b = (make_site(name, db=shared_url, host=name).open() for name in "ab")
    run = b.submit("true", at="+1h")
    a.tick()
    b.tick()
    assert "has ticked" in a.cli("init", "--forget", "b", code=2).stderr
    b.settle()
    a.cli("init", "--forget", "b", shift=3700)
    assert (a.json("status", "--all-hosts")["other_hosts"], a.state(run)) == ([], "cancelled")


def test_a_home_is_not_opened_from_another_machine(site):
    edit_settings(site, hostname="head", machine="another")
    assert "belongs to the machine head" in site.cli("submit", "true", code=1).stderr


def test_results_and_the_news_arrive_although_the_database_is_down(make_site, server):
    site = make_site(db=server.new_url())
    said = [site.cli("init")]
    site.listen()
    site.define("job", "exit 5", alert="never")
    runs = [site.block(), site.api.run("job")]
    site.reach(runs[1], "queued")
    site.settle()
    assert "s3cr3t" not in str([processes.read(process.pid, "cmdline") for process in site.processes()])
    server.stop()
    try:
        site.release()
        until(lambda: len(list((site.home / "tickets").glob("*.done"))) == 2)
        until(lambda: site.lines("alerts") and not site.processes("client"))
        site.settle()
        said += [site.tick(code=1), site.tick(code=1), site.cli("status", code=1), site.cli("doctor", code=1)]
        assert ["the database cannot be used" in line for line in site.lines("alerts")] == [True]
    finally:
        server.start()
    site.tick()
    assert [site.api.get(run).exit_code for run in runs] == [0, 5]
    said += [
        site.cli("init", "--db", wrong, code=None)
        for wrong in ("mysql://u:s3cr3t@127.0.0.1:1", "postgresql://u:s3cr3t/x@127.0.0.1/d")
    ]
    assert "s3cr3t" not in str([(done.stdout, done.stderr) for done in said]) + site.crontab.read_text()
