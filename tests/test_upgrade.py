"""A home that release 0.1.0 made, and left in the middle of its work, goes on whole under today's code."""

import json
import shlex
import subprocess
import time
from collections import Counter

import pytest
import releases
from harness import ROOT, alive, until

import tsbridge
from tsbridge.db import connection, schema, upgrade_format1
from tsbridge.db.alert_models import JobStats
from tsbridge.db.dialects import Sqlite
from tsbridge.db.fields import db
from tsbridge.db.models import Hold, Run, Version
from tsbridge.home import Home

JOBS = """
[channels.file]
command = 'cat >> "{dir}/alerts"'

[queues.default]
slots = 2
[queues.side]
slots = 3
[queues.held]

[jobs.hourly]
cwd = "{dir}"
cron = "@hourly"
command = "echo hourly >> ledger"

[jobs.resting]
cwd = "{dir}"
command = "echo resting >> ledger"

[jobs.broken]
cwd = "{dir}"
queue = "side"
rules = [
  {{ when = "TRUE", do = "START a" }},
  {{ when = "a COMPLETED", do = "START b" }},
  {{ when = "b COMPLETED", do = "END b.ERROR_CODE" }},
]
steps = {{ a = "echo broken.a >> ledger; echo kept > $TSBRIDGE_SCRATCH/x", b = "cat $TSBRIDGE_SCRATCH/x; test -e go" }}

[jobs.backup]
cwd = "{dir}"
queue = "side"
priority = -3
rules = [
  {{ when = "TRUE", do = "START stop" }},
  {{ when = "stop COMPLETED", do = "START copy" }},
  {{ when = "copy COMPLETED", do = "START start" }},
  {{ when = "start COMPLETED", do = "END copy.ERROR_CODE" }},
]
[jobs.backup.steps]
stop = "echo stop >> ledger"
copy = "echo copy >> ledger; until [ -e go ]; do sleep 0.05; done"
start = "echo start >> ledger"
"""

# This runs under 0.1.0, and prints the ids of the runs that it leaves.
BUSY_HOME = """
import json, time, tsbridge

def held(name, gate, **keys):
    run = tsbridge.submit(f"echo {name} >> ledger; echo begun $TOKEN; until [ -e {gate} ]; do sleep 0.05; done; "
                          "seq 10000; exit 3", alert="never", **keys)
    while tsbridge.get(run).state != "running":
        time.sleep(0.02)
    return run

bridge = tsbridge.Bridge()
# These come first: in 0.1.0 a cycle that is under way misses a pause, and starts what is submitted just after it.
bridge.pause("resting")
bridge.pause(queue="held")
runs = {"long": tsbridge.submit("seq 20000"), "broken": tsbridge.run("broken")}
bridge.wait_all(list(runs.values()))
runs["backup"] = tsbridge.run("backup")
runs["secret"] = held("secret", "go", env_file="secrets.env")
runs["cancelled"] = held("cancelled", "never")
runs["between"] = held("between", "meanwhile", queue="side")
runs["queued"], runs["second"] = tsbridge.submit_many(["echo queued >> ledger", "echo second >> ledger"])
runs["later"] = tsbridge.submit("echo later >> ledger", at="+1h", key="K")
runs["resting"] = tsbridge.run("resting")
runs["held"] = tsbridge.submit("echo held >> ledger", queue="held")
while tsbridge.get(runs["second"]).state != "queued" or "copy" not in open("ledger").read():
    time.sleep(0.02)
print(json.dumps(runs))
"""

# Rows as 0.1.0 wrote them, with no process left behind.
QUIET_HOME = """
from tsbridge.engine import alerts, runs
from tsbridge.engine.round import Round
from tsbridge.engine.session import session
from tsbridge.spool.home import Home
from tsbridge.store.models import Job, Queue, Run

def row(definition, due=6000.5, **columns):
    return Run.create(**runs.pending("h", definition, due, due) | columns)

with session(home := Home()) as host:
    plain, done = {"command": "true"}, {"waits": None, "state": "succeeded", "started_at": 6010, "ended_at": 6030}
    Job.create(host="h", name="job", spec=plain, defined_by="h", paused=True, next_due=7200)
    Queue.update(paused=True).execute()
    alerts.run_ended(Round(home, host, 6030), row(plain, due=6000, job="job", **done))
    row(plain | {"priority": -3}, job="job", waits="turn")
    row(plain, due=6060, job="job", **runs.never_ran("skipped", "the job was paused", 6060))
    row(plain, job="job", **runs.never_ran("skipped", "merged into the run that was waiting", 6060))
    row(plain | {"priority": 2}, token="marker", key="hash")
    row(plain | {"by_hand": True}, **done)
    variables = {"A": '\\\\u0000 \\udc80 "TSBRIDGE_JOB":"wrong"', "TSBRIDGE_JOB": "outer"}
    row(plain, job="", step="s", parent=1, rank=-5, variables=variables, **done)
    row({"skip": True}, job="", step="t", parent=1, variables=variables,
        **runs.never_ran("skipped", "the step is marked skip", 6060))
"""


@pytest.fixture(scope="session")
def first_release(tmp_path_factory, need):
    source = releases.unpack(releases.FIRST, tmp_path_factory.mktemp("release"))
    need(source, "git, and the project's history")
    return source


@pytest.fixture
def old(first_release, tmp_path):
    return releases.Environment(tmp_path / "environment", first_release)


@pytest.mark.parametrize(
    ("url", "in_place"),
    [("sqlite", True), ("sqlite", False), ("postgresql", False), ("mariadb", True)],
    indirect=["url"],
)
def test_a_busy_home_goes_on_whole(make_site, url, in_place, old):
    site = make_site(db=url)
    (site.dir / "secrets.env").write_text("TOKEN=hunter2hunter2\n")
    (site.dir / "jobs.toml").write_text(JOBS.format(dir=site.dir))
    old.cli(site, "init")
    old.cli(site, "apply", "jobs.toml")
    runs = json.loads(old.run(site, "-c", BUSY_HOME).stdout)

    lingering = site.processes("background")
    if in_place:  # the launchers now name modules that are gone
        old.install(ROOT)
    site.release("meanwhile")
    until(lambda: len(site.processes("worker")) == 3)
    if in_place:
        old.cli(site, "tick")
    else:
        site.cli("init")
        site.tick()

    until(lambda: not any(alive(process.pid) for process in lingering))

    def states(*names):
        return [site.state(runs[name]) for name in names]

    site.reach(runs["between"], "failed")
    assert states("secret", "cancelled", "backup") == ["running"] * 3
    assert site.api.output(runs["cancelled"]) == b"begun\n"
    assert b"hunter2" not in site.api.output(runs["secret"])
    site.ts("-K")  # a new server knows nothing of the old workers, so the new ones must count those themselves
    until(lambda: site.tick() and len(site.processes("worker")) > 3)
    assert states("queued", "second") == ["queued"] * 2
    site.api.cancel(runs["cancelled"])
    site.release("go")
    site.api.wait_all([runs[name] for name in ("secret", "cancelled", "backup", "queued", "second")], timeout=60)
    assert states("cancelled", "backup", "queued", "second") == ["cancelled", *["succeeded"] * 3]
    numbers = "".join(f"{number}\n" for number in range(1, 10001)).encode()
    assert site.api.output(runs["secret"]) == b"begun " + b"*" * 14 + b"\n" + numbers
    assert site.api.output(runs["between"]) == b"begun\n" + numbers
    assert [site.api.get(runs[name]).exit_code for name in ("secret", "between")] == [3, 3]
    assert [step.state for step in site.api.get(runs["backup"]).steps] == ["succeeded"] * 3

    assert len(site.api.output(runs["long"]).split()) == 20000
    assert site.submit("true", key="K") == runs["later"]
    assert states("later", "resting", "held") == ["pending"] * 3
    site.api.unpause("resting")
    site.api.unpause(queue="held")
    resumed = site.api.resume(runs["broken"])
    site.api.wait_all([runs["resting"], runs["held"], resumed], timeout=60)
    assert site.api.output(resumed, step="b") == b"kept\n"

    ran = ["broken.a", "stop", "copy", "start", "secret", "cancelled", "between", "queued", "second", "resting", "held"]
    assert Counter(line for line in site.lines("ledger") if line != "hourly") == Counter(ran)
    assert [(alert["kind"], alert["job"]) for alert in site.alerts()] == [("failure", "broken"), ("recovery", "broken")]
    assert (site.quiet(), Home(str(site.home)).last_error()) == ([], None)


def test_a_command_queued_by_hand_that_ends_before_the_first_tick_is_recorded(make_site, old):
    site = make_site()
    old.cli(site, "init")
    exports = old.cli(site, "env").stdout
    ts = json.loads((site.home / "settings.json").read_text())["ts"]
    queue_it = f"{exports}\n{shlex.join([ts, 'sh', '-c', site.gate()])} >/dev/null"
    subprocess.run(queue_it, shell=True, env=site.env | {"TMPDIR": str(site.dir)}, check=True)
    until(lambda: site.lines("gate.pids"))
    old.install(ROOT)
    site.release()
    until((site.home / "workers").exists)  # the hook's doing, and no command's
    assert until(site.runs)[0].reason == "queued by hand"
    assert Home(str(site.home)).last_error() is None


def layout():
    """SQLite keeps to no length of text."""

    def kind(column):
        return column.data_type.partition("(")[0] if isinstance(db.obj, Sqlite) else column.full_type

    found = set()
    for table in db.get_tables():
        found |= {(table, column.name, kind(column), column.null) for column in db.get_columns(table)}
        found |= {(table, index.name, frozenset(index.columns), index.unique) for index in db.get_indexes(table)}
    return found


def interrupting(monkeypatch, module, name):
    """Have the function fail once, after it has done its work."""
    function = getattr(module, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(module, name, function)
        function(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(module, name, interrupted)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mariadb"])
def test_an_upgrade_that_is_interrupted_again_and_again_ends_as_a_new_database_begins(
    kind, make_site, server_of, old, monkeypatch
):
    site, fresh = (make_site(name, db=kind != "sqlite" and server_of(kind).new_url(), host="h") for name in "ab")
    old.run(site, "-c", QUIET_HOME)
    for name in ("add_columns", "drop_columns", "_create_indexes"):
        interrupting(monkeypatch, schema, name)
    for name in ("_convert_runs", "_convert_pauses", "_turnaround"):
        interrupting(monkeypatch, upgrade_format1, name)
    for _ in range(6):
        with pytest.raises(KeyboardInterrupt):
            site.runs()
    with site.session():
        migrated = layout()
        assert [version.number for version in Version.select()] == [3]
        columns = Run.origin, Run.job, Run.chain_job, Run.priority, Run.precedence, Run.has_command, Run.skipped_by
        assert list(Run.select(*columns, Run.waits).order_by(Run.id).tuples()) == [
            ("schedule", "job", None, 0, 2, True, None, None),
            ("request", "job", None, -3, 1, True, None, "hold"),
            ("schedule", "job", None, 0, 2, True, "pause", None),
            ("request", "job", None, 0, 1, True, "overlap", None),
            ("one_off", None, None, 2, 1, True, None, "slot"),
            ("by_hand", None, None, 0, 1, True, None, None),
            ("step", None, "outer", -3, 3, True, None, None),
            ("step", None, "outer", 0, 1, False, "skip_key", None),
        ]
        one_off = Run.get_by_id(5)
        assert (one_off.token, one_off.key_hash, one_off.ready_at) == (None, "hash", 6000.5)
        assert Run.get_by_id(6).definition.written == {"command": "true"}
        holds = [(hold.kind, hold.name, hold.since < time.time() - 3600) for hold in Hold.select().order_by(Hold.id)]
        assert holds == [("queue", "default", False), ("job", "job", True)]
        assert [(stats.durations, stats.turnarounds) for stats in JobStats.select()] == [([20], [30])]
    assert "has format 3" in old.cli(site, "status", code=1).stderr
    with connection.connected(fresh.env.get("TSBRIDGE_DB", ""), opened(fresh)):
        assert migrated ^ layout() == set()


def opened(site):
    home = Home(str(site.home))
    home.open()
    return home


def test_racing_processes_upgrade_once(make_site, url, old):
    site = make_site(db=url, host="h")
    old.run(site, "-c", QUIET_HOME)
    assert [racer.wait() for racer in [site.start("history") for _ in range(3)]] == [0] * 3
    with site.session():
        assert (Hold.select().count(), Run.get_by_id(5).priority) == (2, 2)


@pytest.mark.parametrize("number", [4, 4001])
def test_a_later_format_is_left_alone(rig, number):
    with rig.session():
        Version.update(number=number).execute()
    with pytest.raises(tsbridge.Unavailable, match="has format 4, and this tsbridge knows 3"):
        rig.runs()
