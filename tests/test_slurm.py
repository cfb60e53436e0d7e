"""On a real two-node cluster."""

import psutil
import pytest
import servers
from harness import alive, kill, until

pytestmark = pytest.mark.xdist_group("slurm")  # one cluster is enough
QUEUE = '[queues.far]\nengine = "slurm"\nslots = {}\nsbatch = ["--partition={}"]'


@pytest.fixture(scope="module")
def cluster(need):
    need(servers.Cluster.present(), "root, Slurm and munge, and a host name on loopback")
    running = servers.Cluster()
    yield running
    running.close()


@pytest.fixture
def site(make_site, cluster, tmp_path, request):
    site = make_site(home=tmp_path / getattr(request, "param", "a 100%j home"))
    site.env["SLURM_CONF"] = cluster.env["SLURM_CONF"]
    site.open().listen()
    site.apply(QUEUE.format(2, "test"))
    yield site
    site.release()
    cluster.clear()


def running(site, **options):
    run = site.submit(f"echo begun; {site.gate()}", queue="far", **options)
    until(lambda: site.lines("gate.pids"))
    site.tick()
    assert site.state(run) == "running"
    return run, site.api.get(run).ts_id


def settles(site, run):
    until(lambda: site.tick() and site.api.get(run).ended_at, timeout=90)
    return site.api.get(run)


def test_a_chain_mixes_ts_and_slurm_and_goes_on_with_nobody_waiting(site):
    far = {
        "command": 'echo $SLURM_JOB_ID > "$TSBRIDGE_SCRATCH/id"; test $TSBRIDGE_ATTEMPT = 2',
        "queue": "far",
        "retries": 1,
        "retry_delay": "0s",
    }
    rules = [
        {"when": "TRUE", "do": "START a"},
        {"when": "a COMPLETED", "do": "START b"},
        {"when": "b COMPLETED", "do": "END a.ERROR_CODE"},
    ]
    site.define("chain", steps={"a": far, "b": 'cat "$TSBRIDGE_SCRATCH/id"'}, rules=rules)
    site.reach(run := site.api.run("chain"), "succeeded")
    assert int(site.api.output(run, step="b")) == site.api.get(run).steps[0].ts_id
    assert site.quiet() == []
    assert "ok    queue far: slurm" in site.cli("doctor", code=None).stdout


def test_slots_priority_and_cancel(site, cluster):
    site.apply(QUEUE.format(1, "test"))
    run, _ = running(site)
    assert site.api.output(run) == b"begun\n"
    for name, priority in (("low", 0), ("high", 1)):
        site.submit(f"echo {name} >> order", queue="far", priority=priority)
    site.tick()
    assert len(cluster.call("squeue", "-h").splitlines()) == 1
    site.cli("cancel", run)
    site.drain()
    assert (site.state(run), site.lines("order"), site.alerts()) == ("cancelled", ["high", "low"], [])


def test_a_suspended_job_is_alive_and_can_be_cancelled(site, cluster):
    run, job = running(site)
    cluster.call("scontrol", "suspend", job)
    site.tick()
    assert site.state(run) == "running"
    site.cli("cancel", run)
    assert site.wait(run).state == "cancelled"


def test_a_question_to_a_slow_controller_holds_up_no_other_queue(site):
    running(site)
    site.settle()
    site.program("squeue", site.gate("slow"))
    with site.start("tick") as tick:
        until(lambda: site.lines("slow.pids"))
        site.cli("submit", "--wait", "true")
        assert tick.poll() is None
        site.release("slow")


@pytest.mark.parametrize("site", ["a\\b %j"], indirect=True)
def test_a_timeout_kills_on_the_node(site):
    run = site.wait(site.submit("setsid sleep 999 & echo $! > pid; wait", queue="far", timeout="1s"))
    assert (run.state, alive(int(site.lines("pid")[0]))) == ("timeout", False)


@pytest.mark.parametrize("how", ["scancel", "time limit"])
def test_slurm_ending_a_job_is_a_failure_with_an_alert(site, cluster, how):
    run, job = running(site)
    cluster.call(*(["scancel", job] if how == "scancel" else ["scontrol", "update", f"job={job}", "EndTime=now+1"]))
    ended = site.api.wait(run, timeout=120)
    assert (ended.state, ended.signal, len(site.alerts())) == ("failed", 15, 1)


def test_a_requeued_job_does_not_start_twice(site, cluster):
    run, job = running(site)
    cluster.call("scontrol", "update", f"job={job}", "Requeue=1")
    cluster.call("scontrol", "requeue", job)
    assert settles(site, run).state == "failed"
    until(lambda: cluster.call("squeue", "-h", "-o", "%T").strip() == "PENDING")
    cluster.call("scontrol", "update", f"job={job}", "StartTime=now")
    until(lambda: not cluster.call("squeue", "-h"), timeout=200)
    assert len(site.lines("gate.pids")) == 1


def test_a_dead_node_loses_the_run(site, cluster):
    run, job = running(site)
    node = cluster.call("squeue", "-h", "-j", job, "-o", "%N").strip()
    (worker,) = site.processes("worker")
    doomed = [worker.parent(), worker, *worker.children(recursive=True)]
    cluster.stop(node)
    kill(doomed)
    site.tick()
    assert site.state(run) == "running"  # Slurm has not given up on the node yet
    cluster.call("scontrol", "update", f"node={node}", "state=down", "reason=dead")
    try:
        assert (settles(site, run).state, site.api.output(run), site.alerts()[0]["state"]) == (
            "lost",
            b"begun\n",
            "lost",
        )
    finally:
        cluster.start(node)
        cluster.call("scontrol", "update", f"node={node}", "state=resume")
        cluster.ready()


def test_a_silent_controller_means_unknown_and_holds_up_no_result(site, cluster):
    run, _ = running(site)
    cluster.stop("controller")
    try:
        assert "the queue far cannot be served" in site.tick(code=1).stderr
        assert site.state(run) == "running"
        site.release()
        until(lambda: not site.processes("worker"))
        site.tick(code=None)
        assert (site.state(run), site.wait(site.submit("true")).state) == ("succeeded", "succeeded")
    finally:
        cluster.start("controller")
        cluster.ready()
    site.tick()


def test_a_refused_submission_waits_and_alerts_once(site):
    site.apply(QUEUE.format(2, "absent"))
    assert "invalid partition" in site.cli("submit", "--queue", "far", "true").stderr.lower()
    site.tick(code=1)
    assert (site.state(1), len(site.alerts())) == ("pending", 1)
    site.apply(QUEUE.format(2, "test"))
    assert site.wait(1).state == "succeeded"


def test_a_waiting_job_that_slurm_has_forgotten_is_handed_over_again(site, cluster):
    cluster.call("scontrol", "update", "partition=test", "state=down")
    try:
        site.cli("submit", "--queue", "far", "echo ran >> ledger")
        cluster.call("scancel", site.api.get(1).ts_id)
        site.tick()
    finally:
        cluster.call("scontrol", "update", "partition=test", "state=up")
    assert (site.wait(1).state, site.lines("ledger")) == ("succeeded", ["ran"])
    assert "handed over again" in site.alerts()[0]["title"]


@pytest.mark.parametrize("started", [False, True])
def test_an_sbatch_that_fails_after_it_was_accepted_starts_nothing_twice(site, started):
    linger = f"until [ -e {site.dir}/ledger ]; do sleep 0.1; done" if started else "true"
    site.program(
        "sbatch",
        f'rm "$0"; {servers.which("sbatch")} {"--hold" * (not started)} "$@"; {linger}; echo timed out >&2; exit 1',
    )
    site.cli("submit", "--queue", "far", "echo ran >> ledger")
    assert (settles(site, 1).state, site.lines("ledger")) == ("succeeded", ["ran"])
    until(lambda: not [process for process in site.processes("worker") if process.status() != psutil.STATUS_ZOMBIE])
