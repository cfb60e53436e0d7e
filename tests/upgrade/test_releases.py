"""A home that an earlier release made, and left in the middle of its work, goes on whole under today's code."""

import json
import shlex
import subprocess
import time
from collections import Counter
from functools import cache

import psutil
import pytest

import tsbridge
from tests.support import releases
from tests.support.harness import ROOT, kill, until
from tsbridge.db.alert_models import JobStats
from tsbridge.db.backend import connection, schema
from tsbridge.db.backend.dialects import Sqlite
from tsbridge.db.fields import db
from tsbridge.db.models import Hold, Run, Version
from tsbridge.home import Home
from tsbridge.upgrade import format1, format2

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
    run = tsbridge.submit(f"echo {name} >> ledger; echo begun $TOKEN; echo $$ > {name}.pid; "
                          f"until [ -e {gate} ]; do sleep 0.05; done; seq 10000; exit 3", alert="never", **keys)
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
runs["killed"] = held("killed", "never")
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
def source_of(tmp_path_factory, need):
    @cache
    def unpacked(release):
        source = releases.unpack(release, tmp_path_factory.mktemp("release"))
        need(source, "git, and the project's history")
        return source

    return unpacked


@pytest.fixture
def old(source_of, tmp_path):
    return releases.Environment(tmp_path / "environment", source_of(releases.FIRST))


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

    def new(*arguments, code=0):
        return old.cli(site, *arguments, code=code) if in_place else site.cli(*arguments, code=code)

    tickets = sorted((site.home / "tickets").iterdir())
    assert "0.1.0 is still running run" in new("init", code=1).stderr
    assert sorted((site.home / "tickets").iterdir()) == tickets
    if not in_place:
        assert len(old.cli(site, "history", "--json").stdout) > 100  # it can still read its database

    with Home(str(site.home)).cycle_lock():  # so that 0.1.0 records none of these ends
        kill(site.processes("server") + site.processes("client"))  # the server first, or it would fill the slots
        site.release("meanwhile")
        site.release("go")
        orphan = json.loads((site.dir / "killed.pid").read_text())
        kill([psutil.Process(orphan).parent(), psutil.Process(orphan)])
        until(lambda: not site.processes("worker"))
        kill(lingering + site.processes("background"))
        assert any(path.suffix == ".done" for path in (site.home / "tickets").iterdir())
    new("init")
    new("tick")

    def states(*names):
        return [site.state(runs[name]) for name in names]

    site.api.wait_all([runs[name] for name in ("secret", "killed", "backup", "queued", "second")], timeout=60)
    assert states("killed", "backup", "queued", "second") == ["lost", *["succeeded"] * 3]
    assert site.api.output(runs["killed"]) == b"begun\n"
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

    ran = ["broken.a", "stop", "copy", "start", "secret", "killed", "between", "queued", "second", "resting", "held"]
    assert Counter(line for line in site.lines("ledger") if line != "hourly") == Counter(ran)
    assert [(alert["kind"], alert["job"]) for alert in site.alerts()] == [("failure", "broken"), ("recovery", "broken")]
    until(lambda: not any((site.home / "tickets").iterdir()))
    assert Home(str(site.home)).last_error() is None


def test_a_receipt_that_was_left_is_recorded_once(make_site, old):
    site = make_site()
    old.cli(site, "init")
    (site.dir / "printed").write_text("by hand\n")
    save = f"receipts.save({str(site.home)!r}, 'default', 7, 2, 'printed', command)"
    for_each = f"for command in ('make', 'bin/worker default.1.0a'): {save}"
    old.run(site, "-c", f"from tsbridge.spool import receipts\n{for_each}")
    site.tick()
    site.tick()
    ((run,), receipts) = site.runs(), list((site.home / "receipts").iterdir())
    assert (run.exit_code, site.api.output(run.id), receipts) == (2, b"by hand\n", [])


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
    until((site.home / "format.json").exists)  # the hook's doing, and no command's
    assert until(site.runs)[0].reason == "queued by hand"
    assert Home(str(site.home)).last_error() is None


def layout():
    """SQLite keeps to no length of text."""

    def kind(column):
        return column.data_type.partition("(")[0] if isinstance(db.obj, Sqlite) else column.full_type

    found = set()
    for table in db.get_tables():
        found |= {(table, column.name, kind(column), column.null) for column in db.get_columns(table)}
        found |= {(table, index.name, tuple(index.columns), index.unique) for index in db.get_indexes(table)}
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
    for name in ("_add_columns", "drop_old_indexes", "add_indexes"):
        interrupting(monkeypatch, schema, name)
    for name in ("widen", "_convert_runs", "_convert_pauses", "drop", "_learn_steps"):
        interrupting(monkeypatch, format1, name)
    interrupting(monkeypatch, format2, "_link_retries")
    for _ in range(9):
        with pytest.raises(KeyboardInterrupt):
            site.runs()
    with site.session():
        migrated = layout()
        assert [version.number for version in Version.select()] == [4]
        columns = Run.origin, Run.job, Run.chain_job, Run.priority, Run.precedence, Run.needs_slot, Run.skipped_by
        assert list(Run.select(*columns, Run.waits).order_by(Run.id).tuples()) == [
            ("schedule", "job", None, 0, 2, True, None, None),
            ("request", "job", None, -3, 1, True, None, "slot"),
            ("schedule", "job", None, 0, 2, True, "pause", None),
            ("request", "job", None, 0, 1, True, "overlap", None),
            ("one_off", None, None, 2, 1, True, None, "slot"),
            ("by_hand", None, None, 0, 1, True, None, None),
            ("step", None, "outer", -3, 3, True, None, None),
            ("step", None, "outer", 0, 1, False, "skip_key", None),
        ]
        assert [run.id for run in Run.select().where(Run.is_ad_hoc).order_by(Run.id)] == [2, 4]
        one_off = Run.get_by_id(5)
        assert (one_off.token, one_off.key_hash, one_off.ready_at) == (None, "hash", 6000.5)
        assert Run.get_by_id(6).definition.written == {"command": "true"}
        holds = [(hold.kind, hold.name, hold.since < time.time() - 3600) for hold in Hold.select().order_by(Hold.id)]
        assert holds == [("queue", "default", False), ("job", "job", True)]
        learnt = [(stats.subject, stats.durations) for stats in JobStats.select()]
        assert sorted(learnt) == [("job", [20]), ("job/s", [20])]
    assert "has format 4" in old.cli(site, "status", code=1).stderr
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


@pytest.fixture
def second(source_of, tmp_path):
    return releases.Environment(tmp_path / "environment", source_of(releases.SECOND))


SECOND_JOBS = """
[queues.side]
[jobs.chain]
cwd = "{dir}"
[jobs.chain.steps.make]
env_file = "{dir}/secrets.env"
command = "echo make >> ledger; until [ -e go ]; do sleep 0.05; done; echo URL=x/$TOKEN >> $TSBRIDGE_OUTPUT"
[jobs.chain.steps.use]
after = "make"
command = "echo use $URL >> ledger"
"""

# This runs under 0.2.0. It leaves a chain in mid-step with named jobs behind it in ts, and a batch that has begun.
SECOND_HOME = """
import json, os, time, tsbridge

def ledger():
    return open("ledger").read().split() if os.path.exists("ledger") else []

bridge = tsbridge.Bridge()
open("go", "w").close()
runs = {"earlier": tsbridge.run("chain"), "failed": tsbridge.submit("exit 3", alert="never")}
bridge.wait_all(list(runs.values()))
os.remove("go"), os.remove("ledger")
runs["chain"] = tsbridge.run("chain")
while "make" not in ledger():
    time.sleep(0.02)
for name in ("one", "two", "resting"):
    bridge.define(name, f"echo {name} >> ledger", overlap="queue")
bridge.pause("resting")
runs |= {"one": tsbridge.run("one"), "two": tsbridge.run("two"), "again": tsbridge.run("one")}
runs["resting"] = tsbridge.run("resting")
commands = [f"echo b{number} >> ledger" for number in range(30)]
commands[10] += "; until [ -e go ]; do sleep 0.05; done"
runs["batch"] = list(tsbridge.submit_many(commands, queue="side"))
while "b10" not in ledger() or tsbridge.get(runs["two"]).ts_id is None:
    time.sleep(0.02)
print(json.dumps(runs))
"""


def busy_under_second(site, second):
    (site.dir / "secrets.env").write_text("TOKEN=hunter2hunter2\n")
    (site.dir / "jobs.toml").write_text(SECOND_JOBS.format(dir=site.dir))
    second.cli(site, "init")
    second.cli(site, "apply", "jobs.toml")
    return json.loads(second.run(site, "-c", SECOND_HOME).stdout)


def let_commands_end_unrecorded(site):
    with Home(str(site.home)).cycle_lock():
        kill(site.processes("server") + site.processes("client") + site.processes("waiter"))
        site.release("go")
        until(lambda: not site.processes("worker"))
        site.reboot()


def check_that_all_ran_once(site, runs):
    ids = [runs[name] for name in ("chain", "one", "two", "again")] + runs["batch"]
    site.api.wait_all(ids, timeout=60)
    assert {site.api.get(run).result for run in ids} == {"succeeded"}
    assert site.state(runs["resting"]) == "pending"
    ran = ["make", "use x/hunter2hunter2", "one", "one", "two", *(f"b{number}" for number in range(30))]
    assert Counter(site.lines("ledger")) == Counter(ran)


@pytest.mark.parametrize(
    ("kind", "in_place"), [("sqlite", True), ("sqlite", False), ("postgresql", True), ("mariadb", False)]
)
def test_work_under_way_in_the_second_release_is_neither_lost_nor_doubled(kind, in_place, make_site, server_of, second):
    site, fresh = (make_site(name, db=kind != "sqlite" and server_of(kind).new_url()) for name in "ab")
    runs = busy_under_second(site, second)
    refusal = site.cli("init", code=1).stderr
    assert "0.2.0 is still running" in refusal and refusal.count("in process") == 2
    assert len(second.cli(site, "history", "--json").stdout) > 100  # it can still read its database
    let_commands_end_unrecorded(site)
    if in_place:
        second.install(ROOT)
        second.cli(site, "tick")
    else:
        site.cli("init")
        site.tick()
    check_that_all_ran_once(site, runs)
    assert site.api.get(runs["failed"]).exit_code == 3
    for name in ("earlier", "chain"):
        assert site.api.get(runs[name]).steps[0].outputs == {"URL": "x/" + "*" * 14}
    with site.session():
        migrated = layout()
    with fresh.open().session():
        assert migrated ^ layout() == set()


def test_a_home_is_upgraded_though_another_host_has_upgraded_the_database(make_site, server_of, second):
    url = server_of("postgresql").new_url()
    site = make_site(db=url, host="late")
    runs = busy_under_second(site, second)
    with Home(str(site.home)).cycle_lock():  # a cycle of 0.2.0 that is under way cannot cope with a change of tables
        kill(site.processes("waiter") + site.processes("background"))
        make_site("early", db=url, host="early").open()
    let_commands_end_unrecorded(site)
    site.cli("init")
    site.tick()
    check_that_all_ran_once(site, runs)


@pytest.fixture
def third(source_of, tmp_path):
    return releases.Environment(tmp_path / "environment", source_of(releases.THIRD))


# This runs under 0.3.0. It leaves a command running, and runs blocked by its lock, their job and its end.
THIRD_HOME = """
import json, tsbridge

tsbridge.set_slots("default", 3)
runs = [tsbridge.submit("touch begun; until [ -e go ]; do sleep 0.05; done; echo first >> ledger", lock="disk")]
tsbridge.define("locked", "echo locked >> ledger", lock="disk")
runs += [tsbridge.run("locked") for _ in range(3)]
runs.append(tsbridge.submit("echo follower >> ledger", after=runs[0]))
tsbridge.wait(tsbridge.submit("until [ -e begun ]; do sleep 0.05; done"))
print(json.dumps(runs))
"""


def test_what_waits_in_the_third_release_runs_once_after_the_upgrade(make_site, url, third):
    site = make_site(db=url)
    third.cli(site, "init")
    runs = json.loads(third.run(site, "-c", THIRD_HOME).stdout)
    site.cli("init")
    site.tick()
    assert site.lines("ledger") == []
    site.release("go")
    assert site.api.wait_all(runs, timeout=60) == []
    assert Counter(site.lines("ledger")) == {"first": 1, "locked": 3, "follower": 1}


def test_a_step_of_the_third_release_goes_on_through_an_install_in_place(make_site, third):
    site = make_site()
    (site.dir / "secrets.env").write_text("TOKEN=hunter2hunter2\n")
    (site.dir / "jobs.toml").write_text(SECOND_JOBS.format(dir=site.dir))
    for command in ("init", "apply jobs.toml", "run chain"):
        third.cli(site, *command.split())
    until(lambda: site.lines("ledger"))
    third.install(ROOT)
    site.release("go")
    until(lambda: third.cli(site, "tick") and site.state("chain") == "succeeded")
    assert site.lines("ledger") == ["make", "use x/hunter2hunter2"]
    assert site.api.get("chain").steps[0].outputs == {"URL": "x/" + "*" * 14}


def test_a_file_that_had_its_run_in_the_third_release_has_none_after_a_mount(make_site, url, third):
    site = make_site(db=url)
    (inbox := site.dir / "inbox").mkdir()
    (inbox / "a.csv").touch()
    third.cli(site, "init")
    third.cli(site, "add", "load", "--on-file", f"{inbox}/*", "--settle", "0s", "--", "true")
    third.cli(site, "tick")
    third.cli(site, "wait")
    inbox.rename(site.dir / "away")
    inbox.mkdir()
    site.cli("init")
    site.tick()
    (site.dir / "away").rename(inbox)
    site.tick()
    assert [run.state for run in site.runs()] == ["succeeded"]


# This runs under 0.3.0. It leaves failures of each kind: some that `status` reports, and some that it does not.
THIRD_FAILURES = """
import json, os, tsbridge

def ended(run):
    return tsbridge.wait(run).id

tsbridge.define("job", "test -e mended || test $DAY = fine", params={"DAY": "usual"})
tsbridge.define("etl", "test -e mended", cron="0 12 * * *", tz="UTC")
ended(tsbridge.run("job"))
runs = {"usual": ended(tsbridge.run("job")), "param": ended(tsbridge.run("job", params={"DAY": "other"}))}
ended(tsbridge.run("job", params={"DAY": "fine"}))
runs["hole"] = ended(tsbridge.backfill("etl", "2020-03-01", "2020-03-01")[0].run)
runs["one-off"] = ended(tsbridge.retry(ended(tsbridge.submit("test -e mended", key="k"))))
tsbridge.ack(ended(tsbridge.submit("false")))
ended(tsbridge.submit("false", alert="never"))
done = ended(tsbridge.submit("test -e there || { touch there; false; }"))
print(json.dumps([runs, done, ended(tsbridge.retry(done))]))
"""


def test_what_status_reported_in_the_third_release_is_open_and_nothing_else(make_site, url, third):
    site = make_site(db=url)
    third.cli(site, "init")
    runs, done, done_by = json.loads(third.run(site, "-c", THIRD_FAILURES).stdout)
    site.cli("init")
    assert {run.id for run in site.api.history(open=True)} == set(runs.values())
    assert site.api.retry(done) == done_by
    site.release("mended")
    site.wait(site.api.run("job"))
    assert {run.id for run in site.api.history(open=True)} == set(runs.values()) - {runs["usual"]}
    assert site.api.wait_all(site.api.retry_many(runs.values()), timeout=60) == []
    assert list(site.api.history(open=True)) == []


@pytest.mark.parametrize("number", [5, 5001])
def test_a_later_format_is_left_alone(rig, number):
    with rig.session():
        Version.update(number=number).execute()
    with pytest.raises(tsbridge.Unavailable, match="has format 5, and this tsbridge knows 4"):
        rig.runs()
