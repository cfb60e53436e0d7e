"""Migrations, servers that go away, and several hosts on one database."""

import json
import subprocess
import sys
import time

import psutil
from harness import until

from tsbridge.db.models import Job, Version

MIGRATING = """
from tsbridge.db import migrations
migrations.MIGRATIONS.append(lambda db: db.execute_sql("ALTER TABLE tsbridge_job ADD COLUMN extra INTEGER"))
import tsbridge
print(len(list(tsbridge.history())))
"""


def edit_settings(site, **changes):
    site.settle()
    path = site.home / "settings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_first_use_by_many_at_once(make_site, url):
    sites = [make_site(f"s{n % 2}", db=url, host=f"h{n % 2}") for n in range(6)]
    assert [racer.wait() for racer in [site.start("submit", "--wait", "true") for site in sites]] == [0] * 6


def test_racing_processes_migrate_once_and_an_older_program_is_refused(site):
    site.submit("true", at="+1h")
    racers = [
        subprocess.Popen([sys.executable, "-c", MIGRATING], env=site.env, stdout=subprocess.PIPE) for _ in range(6)
    ]
    assert [racer.communicate()[0] for racer in racers] == [b"1\n"] * 6
    assert "has format 2" in site.cli("status", code=1).stderr


def test_a_new_database_has_format_1(site):
    with site.session():
        assert [version.number for version in Version.select()] == [1]


def test_crons_bare_environment_finds_the_database_and_another_is_refused(site):
    site.define("job", "true")
    site.env.pop("TSBRIDGE_DB", None)
    assert len(site.json("status")["jobs"]) == 1
    site.settle()
    other = f"sqlite:///{site.dir}/other.db"
    assert "tsbridge init" in site.cli("status", env={"TSBRIDGE_DB": other}, code=2).stderr
    site.cli("init", "--db", other)
    assert site.json("status")["jobs"] == []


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
    assert "Host b: The tick has never run" in a.cli("status").stdout
    b.tick()
    assert a.api.output(b.wait("far").id).decode() == f"{b.home}\n"
    assert (len(a.json("history", "--all-hosts")), a.runs()) == (1, [])
    assert [job["name"] for job in a.json("status", "--all-hosts")["other_hosts"][0]["jobs"]] == ["far", "own"]
    a.apply(text.format("a"))
    assert [[job["name"] for job in site.json("status")["jobs"]] for site in (a, b)] == [["far"], ["own"]]


def test_one_host_starts_and_cancels_anothers_run(make_site, server):
    url = server.new_url()
    a, b = (make_site(name, db=url, host=name).open() for name in "ab")
    run = int(a.cli("submit", "--host", "b", b.gate()).stdout)
    b.tick()
    b.reach(run, "running")
    a.cli("cancel", run)
    b.tick()
    assert a.wait(run).state == "cancelled"


def test_two_homes_cannot_serve_one_host_until_one_takes_over(make_site, server):
    url = server.new_url()
    old, new = make_site("old", db=url, host="h").open(), make_site("new", db=url, host="h")
    running, queued = old.block(), old.submit("true")
    old.reach(queued, "queued")
    assert "another home serves the host h" in new.tick(code=1).stderr
    old.reboot()
    new.cli("init", "--host", "h")
    new.tick()
    assert (new.state(running), new.state(queued)) == ("lost", "lost")
    old.tick(code=1)


def test_a_renamed_machine_goes_on_and_is_told(site):
    site.listen()
    site.define("job", "true", host=site.json("status")["host"])
    edit_settings(site, hostname="before")
    site.tick()
    site.tick()
    assert ["renamed from before" in alert["body"] for alert in site.alerts()] == [True]
    assert "renamed from before" in site.cli("status").stdout
    site.settle()
    site.cli("init", "--host", "after")
    assert (site.json("status")["problems"], site.wait(site.api.run("job")).host) == ([], "after")
    assert site.apply(site.cli("export").stdout).stdout == ""


def test_a_retired_host_is_forgotten(make_site, server):
    url = server.new_url()
    a, b = (make_site(name, db=url, host=name).open() for name in "ab")
    run = b.submit("true", at="+1h")
    a.tick()
    b.tick()
    assert "has ticked" in a.cli("init", "--forget", "b", code=2).stderr
    b.settle()
    a.cli("init", "--forget", "b", shift=3700)
    assert (a.json("status", "--all-hosts")["other_hosts"], a.state(run)) == ([], "cancelled")


def test_a_home_is_not_opened_from_another_machine(lite):
    edit_settings(lite, hostname="head", machine="another")
    assert "belongs to the machine head" in lite.cli("submit", "true", code=1).stderr


def test_results_and_the_news_arrive_although_the_database_is_down(make_site, server):
    site = make_site(db=server.new_url())
    said = [site.cli("init")]
    site.listen()
    runs = [site.block(), site.submit("exit 5", alert="never")]
    until(lambda: site.api.get(runs[1]).ts_id)
    assert "s3cr3t" not in str(
        [process.info for process in psutil.process_iter(["cmdline"]) if "mariadb" not in process.name()]
    )
    server.stop()
    try:
        site.release()
        until(lambda: len(list((site.home / "tickets").glob("*.done"))) == 2)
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
