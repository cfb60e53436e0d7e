"""On a real two-node cluster, apart from the reading of sbatch's options."""

import psutil
import pytest

from tests.support import servers
from tests.support.harness import alive, kill, until
from tsbridge import InvalidInput
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.queues import parse_queue
from tsbridge.spoolers.slurm import Slurm

pytestmark = pytest.mark.xdist_group("slurm")  # one cluster is enough
QUEUE = '[queues.far]\nengine = "slurm"\nslots = {}\nsbatch = {}'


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
    use_queue(site)
    yield site
    site.release()
    cluster.clear()


def use_queue(site, *options, slots=2):
    site.apply(QUEUE.format(slots, list(options or ["--partition=test"])))


def running(site, **options):
    run = site.submit(f"echo begun; {site.gate()}", queue="far", **options)
    until(lambda: site.lines("gate.pids"))
    until(lambda: site.tick() and site.api.output(run))
    assert site.state(run) == "running"
    return run, site.api.get(run).ts_id


def settles(site, run):
    """A tick exits with 1 if it is the one that meets a staged fault, and not the background process."""
    until(lambda: site.tick(code=None) and site.api.get(run).ended_at)
    return site.api.get(run)


def test_a_chain_mixes_ts_and_slurm_and_goes_on_with_nobody_waiting(site):
    far = {
        "command": 'echo $SLURM_JOB_ID > "$TSBRIDGE_SCRATCH/id"; echo JOB=$SLURM_JOB_ID >> "$TSBRIDGE_OUTPUT"; '
        "test $TSBRIDGE_ATTEMPT = 2",
        "queue": "far",
        "retries": 1,
        "retry_delay": "0s",
    }
    rules = [
        {"when": "TRUE", "do": "START a"},
        {"when": "a COMPLETED", "do": "START b"},
        {"when": "b COMPLETED", "do": "END a.ERROR_CODE"},
    ]
    site.define("chain", steps={"a": far, "b": 'echo $JOB; cat "$TSBRIDGE_SCRATCH/id"'}, rules=rules)
    site.reach(run := site.api.run("chain"), "succeeded")
    assert list(map(int, site.api.output(run, step="b").split())) == [site.api.get(run).steps[0].ts_id] * 2
    assert site.quiet() == []
    assert "ok    queue far: slurm" in site.cli("doctor", code=None).stdout


def test_slots_priority_and_cancel(site, cluster):
    use_queue(site, slots=1)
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
    site.api.cancel(run)
    assert settles(site, run).state == "cancelled"


def test_a_question_to_a_slow_controller_holds_up_no_other_queue(site):
    running(site)
    site.settle()
    # It is slow once, and holds up timeout(1) so that it may be as slow as the test needs.
    site.program("squeue", f'rm "$0"; kill -STOP $PPID; {site.gate("slow")}; kill -CONT $PPID')
    with site.start("tick") as tick:
        until(lambda: site.lines("slow.pids"))
        site.cli("submit", "--wait", "true")
        assert tick.poll() is None
        site.release("slow")


@pytest.mark.parametrize("site", ["a\\b %j"], indirect=True)
def test_a_timeout_kills_on_the_node(site):
    site.give_workers_a_clock()
    run = site.submit("setsid sleep 999 & echo $! > pid; wait", queue="far", timeout="1h")
    until(lambda: site.lines("pid"))
    site.let_an_hour_pass()
    assert (site.wait(run).state, alive(int(site.lines("pid")[0]))) == ("timeout", False)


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
    with cluster.without_controller():
        assert "the queue far cannot be served" in site.tick(code=1).stderr
        assert site.state(run) == "running"
        site.release()
        until(lambda: not site.processes("worker"))
        site.tick(code=None)
        assert (site.state(run), site.wait(site.submit("true")).state) == ("succeeded", "succeeded")
    site.tick()


def test_a_refused_submission_waits_and_alerts_once(site):
    use_queue(site, "--partition=absent")
    site.submit("true", queue="far")
    assert "invalid partition" in site.tick(code=1).stderr.lower()
    site.reach(1, "pending")
    assert len(site.alerts()) == 1
    use_queue(site)
    assert site.wait(1).state == "succeeded"


def test_a_waiting_job_that_slurm_has_forgotten_is_handed_over_again(site, cluster):
    cluster.call("scontrol", "update", "partition=test", "state=down")
    try:
        site.cli("submit", "--queue", "far", "echo ran >> ledger")
        job = until(lambda: site.api.get(1).ts_id)
        until(lambda: site.tick() and "Slurm says: PartitionDown" in site.cli("show", 1).stdout)
        cluster.call("scancel", job)
        site.tick()
    finally:
        cluster.call("scontrol", "update", "partition=test", "state=up")
    assert (site.wait(1).state, site.lines("ledger")) == ("succeeded", ["ran"])
    assert "handed over again" in site.alerts()[0]["title"]


@pytest.mark.parametrize("started", [False, True])
def test_an_sbatch_that_fails_after_it_was_accepted_starts_nothing_twice(site, started):
    linger = "until squeue -h -t running | grep -q .; do sleep 0.1; done" if started else "true"
    site.program(
        "sbatch",
        f'rm "$0"; {servers.which("sbatch")} {"--hold" * (not started)} "$@"; {linger}; echo timed out >&2; exit 1',
    )
    site.cli("submit", "--queue", "far", "echo ran >> ledger")
    assert (settles(site, 1).state, site.lines("ledger")) == ("succeeded", ["ran"])
    until(lambda: not [process for process in site.processes("worker") if process.status() != psutil.STATUS_ZOMBIE])


def test_a_job_that_can_never_start_is_overdue_and_goes_on_once_the_queue_is_mended(site, cluster):
    use_queue(site, "--partition=short", "--time=10:00:00")
    run = site.submit("true", queue="far")
    (alert,) = until(lambda: site.tick() and site.alerts())
    assert (alert["kind"], "Slurm says: Partition" in alert["title"]) == ("overdue", True)
    site.cli("status", "--check", code=1)
    job = site.api.get(run).ts_id
    site.apply('queues.other = { engine = "slurm", sbatch = ["--begin=now+3600"] }')
    other = site.submit("true", queue="other")
    until(lambda: site.tick() and site.api.get(other).ts_id)
    site.tick()
    assert site.api.get(run).ts_id == job  # another queue's options say nothing of this job
    site.api.cancel(other)
    use_queue(site, "--partition=short", "--time=10")
    assert settles(site, run).state == "succeeded"
    until(lambda: not cluster.call("squeue", "-h"))


def test_a_job_is_found_although_the_site_rewrites_its_comment_or_its_name(site, cluster):
    use_queue(site, "--begin=now+3600")
    runs = [site.submit("true", queue="far") for _ in range(2)]
    jobs = [until(lambda run=run: site.api.get(run).ts_id) for run in runs]
    comment = cluster.call("squeue", "-h", "-j", jobs[1], "-o", "%k").strip()
    cluster.call("scontrol", "update", f"job={jobs[0]}", "comment=billed to | physics")
    cluster.call("scontrol", "update", f"job={jobs[1]}", "name=renamed", f"comment={comment};billed to physics")
    site.tick()
    assert sorted(map(int, cluster.call("squeue", "-h", "-o", "%i").split())) == jobs
    for job in jobs:
        cluster.call("scontrol", "update", f"job={job}", "StartTime=now")
    assert ([site.wait(run).ts_id for run in runs], site.alerts()) == (jobs, [])


def rewrite_names_and_comments(site):
    site.program("sbatch", f'exec {servers.which("sbatch")} "$@" --job-name=site --comment=billing')


def test_a_job_without_its_token_is_submitted_once_and_can_be_withdrawn(site, cluster):
    rewrite_names_and_comments(site)
    use_queue(site, "--hold")
    run = site.submit("true", queue="far")
    until(lambda: site.tick() and "Slurm says: JobHeldUser" in site.cli("show", run).stdout)
    site.tick()
    assert cluster.call("squeue", "-h", "-o", "%i %j").split() == [str(site.api.get(run).ts_id), "site"]
    assert [alert["kind"] for alert in site.alerts()] == ["overdue"]
    site.api.cancel(run)
    until(lambda: not cluster.call("squeue", "-h"))


def test_a_running_job_without_its_token_can_be_cancelled(site):
    rewrite_names_and_comments(site)
    run, _ = running(site)
    site.api.cancel(run)
    assert settles(site, run).state == "cancelled"


def test_another_job_that_has_the_same_id_is_left_alone(site, cluster):
    """As after a controller has lost its state."""
    other = cluster.call("sbatch", "--parsable", "--hold", f"--chdir={site.dir}", "--wrap=true").strip()
    site.program("sbatch", f'rm "$0"; echo {other}')
    assert settles(site, site.submit("true", queue="far")).state == "succeeded"
    assert other in cluster.call("squeue", "-h", "-o", "%i").split()


def test_exported_variables_reach_the_command_and_its_own_win(site):
    use_queue(site, "--export=ALL,QUEUE=a b=c,OWN=queue")
    run = site.wait(site.submit('echo "$QUEUE" $OWN', queue="far", env={"OWN": "job"}))
    assert site.api.output(run.id) == b"a b=c job\n"


def test_the_command_gets_slurms_warning(site, cluster):
    use_queue(site, "--signal=B:USR1@120")
    run = site.submit(f"trap 'echo checkpoint; exit' USR1; {site.gate()}", queue="far")
    until(lambda: site.lines("gate.pids"))
    site.tick()
    site.reach_long_run(run)
    cluster.call("scancel", "--batch", "--signal=USR1", site.api.get(run).ts_id)  # as the warning is sent
    assert (site.wait(run).state, site.api.output(run)) == ("succeeded", b"checkpoint\n")


def test_a_batch_of_short_runs_is_carried(site):
    use_queue(site, "--time=10")
    site.make_workers_patient()
    runs = site.api.submit_many(["echo $TSBRIDGE_RUN $SLURM_JOB_ID"] * 40, queue="far", timeout="1m")
    site.drain()
    jobs = [site.api.get(run).ts_id for run in runs]
    assert [site.api.output(run).decode() for run in runs] == [f"{a} {b}\n" for a, b in zip(runs, jobs, strict=True)]
    assert len(set(jobs)) < 20


@pytest.mark.parametrize(
    ("options", "timeout", "is_carried"),
    [
        ([], "1s", False),
        (["--time=10"], "5m", True),
        (["-t10"], "9m", False),
        (["--time=10"], None, False),
        (["--time=1:00:00"], None, True),
        (["--time=1-0"], "23h", True),
        (["--time=UNLIMITED"], "100d", True),
        (["--time=1-0", "--time-min=2"], "5m", False),
        (["--time=10", "--signal=B:USR1@300"], "5m", False),
        (["--time=1-0", "--deadline=16:00"], "5m", False),
    ],
)
def test_a_run_is_carried_only_if_the_time_limit_has_room(options, timeout, is_carried):
    slurm = Slurm(None, "far", parse_queue({"engine": "slurm", "sbatch": options}))
    assert slurm.may_share(Definition().with_keys(timeout=timeout)) == is_carried


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--export=ALL,VAR", "the job's `env`"),
        ("--export=ALL,VAR='x,y'", "the job's `env`"),
        ("--export==x", "not the name of a variable"),
        ("--quiet", "--quiet"),
        ("-vQ", "--quiet"),
        ("--arr=1-3", "--array"),
        ("-a1-3", "--array"),
        ("--cluster=other", "--clusters"),
        ("--out=log", "--output"),
        ("--wait", "--wait"),
        ("--signal=B:HUP@60", "USR1"),
        ("--partition batch", "one sbatch option"),
        ("--", "one sbatch option"),
    ],
)
def test_an_option_that_would_not_be_honoured_is_refused(option, message):
    with pytest.raises(InvalidInput, match=message):
        parse_queue({"engine": "slurm", "sbatch": [option]})


def test_options_that_resemble_refused_ones_are_taken():
    options = ["--wait-all-nodes=1", "--cluster-constraint=x", "--export=NONE", "--comment=a b", "-pQ", "--exclusive"]
    assert parse_queue({"engine": "slurm", "sbatch": options}).sbatch == tuple(options)
