"""Chains on the real ts."""

import json
from pathlib import Path

import pytest
from harness import ROOT, until

CASES = json.loads((Path(__file__).parent / "cases/chains.json").read_text())
BACKUP = (ROOT / "examples/backup.toml").read_text()


def rules(*texts):
    return [dict(zip(("when", "do"), text.split(" -> "), strict=True)) for text in texts]


def steps(run):
    return {step.name: step.state for step in run.steps}


def line(*names):
    starts = [f"{a} SUCCEEDED -> START {b}" for a, b in zip(names, names[1:], strict=False)]  # noqa: RUF007
    failed = " OR ".join(f"{name} FAILED" for name in names)
    return rules(f"TRUE -> START {names[0]}", *starts, f"{names[-1]} SUCCEEDED -> END", f"{failed} -> END 1")


def backup(site):
    for program, note in (("pg_ctlcluster", "$3"), ("rsync", "copy")):
        site.program(program, f'echo {note} >> "{site.dir}/ledger"; ! test -e "{site.dir}/fail-{note}"')
    site.apply(BACKUP.replace(", retries = 2", "").replace("rules =", f'env.PATH = "{site.env["PATH"]}"\nrules ='))


@pytest.mark.parametrize("part", range(3))
def test_every_case(lite, part):
    lite.cli("queue", "default", "--slots", 3)
    started = []
    for case in CASES[part::3]:
        lite.define(
            case["name"],
            steps={name: f"exit $CODE_{name}" for name in case["steps"]},
            rules=case["rules"],
            allow_stall=True,
        )
        for expected in case["runs"]:
            env = {f"CODE_{name}": str(expected["exit"].get(name, 0)) for name in case["steps"]}
            started.append((lite.api.run(case["name"], env=env), case, expected))
    for number, case, expected in started:
        run = lite.wait(number)
        launched = sorted(step.name for step in run.steps if step.run)
        result = "STALLED" if run.state == "stalled" else f"END {run.exit_code}"
        assert (case["name"], launched, result) == (case["name"], expected["started"], expected["result"])


def test_the_backup_is_refused_without_its_failure_rule_and_the_advice_mends_it(lite):
    failure_rule = next(text for text in BACKUP.splitlines() if "END 1" in text)
    assert "shutdown fails: nothing is running" in lite.apply(BACKUP.replace(failure_rule, ""), code=2).stderr
    report = lite.json("check", "jobs.toml", code=2)
    (problem,) = report["problems"]
    assert (report["ok"], problem["job"], problem["kind"], lite.cli("export").stdout) == (
        False,
        "backup",
        "can_stall",
        "",
    )
    lite.apply(BACKUP.replace(failure_rule, '{{ when = "{when}", do = "{do}" }},'.format(**problem["rule"])))
    assert lite.json("check", "jobs.toml") == {"ok": True, "problems": []}
    assert lite.cli("graph", "backup").stdout.startswith("flowchart")
    assert lite.cli("graph", "backup", "--format", "dot").stdout.startswith("digraph")


def test_the_backup_restarts_the_database_alerts_once_and_refuses_to_resume(site):
    site.listen()
    backup(site)
    site.release("fail-copy")
    site.cli("run", "backup", "--wait", code=1)
    assert site.lines("ledger") == ["stop", "copy", "start"]
    (alert,) = site.alerts()
    assert "failed steps: copyfiles" in alert["body"]
    assert "rule 3: copyfiles COMPLETED" in site.cli("show", "backup").stdout
    assert len({step["ts_id"] for step in site.json("history")[0]["steps"]}) == 3
    assert "startup has already run because copyfiles did not succeed" in site.cli("resume", 1, code=2).stderr
    (site.dir / "fail-copy").unlink()
    site.cli("resume", 1, "--mark", "copyfiles=succeeded", "--wait")
    assert len(site.lines("ledger")) == 3
    site.cli("retry", 1, "--wait")
    assert site.lines("ledger")[3:] == ["stop", "copy", "start"]


def test_resume_keeps_what_succeeded_and_the_scratch_directory(site):
    commands = {"a": 'echo made >> "$TSBRIDGE_SCRATCH/f"', "b": "test -e mended", "c": 'cat "$TSBRIDGE_SCRATCH/f"'}
    site.define("chain", steps=commands, rules=line("a", "b", "c"))
    first = site.wait(site.api.run("chain"))
    assert steps(first) == {"a": "succeeded", "b": "failed", "c": "not_started"}
    site.release("mended")
    second = site.wait(site.api.resume(first.id))
    assert (second.state, site.api.output(second.id, step="C")) == ("succeeded", b"made\n")
    assert second.steps[0].started_by == f"kept from run {first.id}"
    until(lambda: not list((site.home / "scratch").iterdir()))


def test_an_operator_starts_at_a_step_or_marks_one(lite):
    lite.define("chain", steps=dict.fromkeys("abc", "echo $TSBRIDGE_STEP >> ledger"), rules=line("a", "b", "c"))
    lite.cli("run", "chain", "--start", "b", "--wait")
    lite.cli("run", "chain", "--mark", "a=failed", "--wait", code=1)
    assert lite.lines("ledger") == ["b", "c"]
    whole = lite.wait(lite.api.run("chain")).id
    lite.cli("resume", whole, "--start", "b", "--wait")
    assert lite.lines("ledger")[2:] == ["a", "b", "c", "b", "c"]
    assert "unknown step" in lite.cli("run", "chain", "--start", "z", code=2).stderr


def test_two_steps_that_end_together_start_their_join_once(site):
    site.cli("queue", "default", "--slots", 2)
    flow = rules("TRUE -> START a, b", "a COMPLETED AND b COMPLETED -> START c", "c COMPLETED -> END")
    site.define("chain", steps={"a": site.gate(), "b": site.gate(), "c": "echo c >> ledger"}, rules=flow)
    run = site.api.run("chain")
    until(lambda: len(site.lines("gate.pids")) == 2)
    site.release()
    assert (site.wait(run).state, site.lines("ledger")) == ("succeeded", ["c"])


def test_after_stop_skip_and_end(site):
    site.cli("queue", "default", "--slots", 3)
    flow = rules(
        "TRUE -> START watch, off",
        "TRUE -> AFTER 01:00:00 START never",
        "off SUCCEEDED -> AFTER 00:00:01 START work",
        "work COMPLETED -> STOP watch",
        "watch COMPLETED -> END watch.ERROR_CODE",
    )
    commands = {"watch": "sleep 999", "off": {"command": "false", "skip": True}, "work": "true", "never": "true"}
    site.define("chain", steps=commands, rules=flow)
    run = site.wait(site.api.run("chain"))
    assert (run.exit_code, steps(run)) == (
        143,
        {"watch": "cancelled", "off": "skipped", "work": "succeeded", "never": "cancelled"},
    )
    assert (run.steps[2].started_at - run.started_at).total_seconds() >= 1


def test_nested_chains_need_one_slot_and_keep_the_definitions_they_began_with(site):
    site.define("leaf", "echo $TSBRIDGE_JOB old $V")
    site.define("inner", steps={"x": {"job": "leaf"}}, rules=rules("TRUE -> START x", "x COMPLETED -> END 7"))
    flow = rules("TRUE -> START a", "a COMPLETED -> START b", "b COMPLETED -> END b.ERROR_CODE")
    site.define("outer", steps={"a": site.gate(), "b": {"job": "inner"}}, rules=flow)
    run = site.api.run("outer", env={"V": "v"})
    site.reach(run, "running")
    site.define("leaf", "echo new")
    site.define("outer", "true")
    site.release()
    assert (site.wait(run).exit_code, site.api.output(run)) == (7, b"==> a <==\n==> b <==\n==> x <==\nouter old v\n")
    assert len(site.runs()) == 1
    assert 'without leaf, jobs.inner: unknown job "leaf"' in site.cli("remove", "leaf", code=2).stderr


def test_a_step_that_is_a_job_does_not_overlap_that_job(lite):
    lite.cli("queue", "default", "--slots", 2)
    lite.define("leaf", f"echo in >> ledger; {lite.gate()}; echo out >> ledger")
    lite.define("chain", steps={"a": {"job": "leaf"}}, rules=line("a"))
    lite.reach(lite.api.run("leaf"), "running")
    run = lite.api.run("chain")
    until(lambda: [entry["why"] for entry in lite.json("status")["waiting"]] == ["an earlier run has not ended"])
    lite.release()
    assert (lite.wait(run).state, lite.lines("ledger")) == ("succeeded", ["in", "out"] * 2)


def test_a_stall_alerts_with_each_steps_state_and_blocks_nothing(site):
    site.listen()
    site.define("chain", steps={"a": "false", "b": "true"}, rules=line("a", "b")[:-1], allow_stall=True)
    runs = [site.api.run("chain") for _ in range(2)]
    assert [site.wait(run).state for run in runs] == ["stalled"] * 2
    assert site.alerts()[0]["steps"] == {"a": "failed", "b": "not_started"}


def test_a_reboot_in_step_two_fires_the_failure_rules(site):
    flow = [*line("a", "b")[:2], *rules("b ERROR_CODE = 125 -> START mend", "mend COMPLETED -> END 9")]
    site.define(
        "chain", steps={"a": "echo a >> ledger", "b": site.gate(), "mend": "true"}, rules=flow, allow_stall=True
    )
    run = site.api.run("chain")
    until(lambda: site.lines("gate.pids"))
    site.reboot()
    site.tick()
    assert (site.wait(run).exit_code, steps(site.wait(run))["b"], site.lines("ledger")) == (9, "lost", ["a"])


def test_a_step_fails_only_after_its_retries_and_a_timeout_is_124(lite):
    step = {"command": "echo try >> ledger; sleep 999", "timeout": "1s", "retries": 1, "retry_delay": "0s"}
    lite.define("chain", steps={"a": step}, rules=rules("TRUE -> START a", "a COMPLETED -> END a.ERROR_CODE"))
    assert (lite.wait(lite.api.run("chain")).exit_code, lite.lines("ledger")) == (124, ["try"] * 2)


def test_cancelling_a_chain_stops_its_steps_and_evaluates_no_rule(site):
    flow = rules("TRUE -> START a, b", "a COMPLETED -> START c", "c COMPLETED -> END")
    site.define("chain", steps={"a": site.gate(), "b": "true", "c": "true"}, rules=flow)
    run = site.api.run("chain")
    until(lambda: site.lines("gate.pids"))
    site.cli("cancel", run)
    assert (site.state(run), steps(site.wait(run))) == (
        "cancelled",
        {"a": "cancelled", "b": "cancelled", "c": "not_started"},
    )


def test_a_chains_own_timeout_retries_and_deadline(lite):
    lite.define(
        "slow", steps={"a": "echo a >> ledger; sleep 999"}, rules=line("a"), timeout="3s", retries=1, retry_delay="0s"
    )
    assert (lite.wait(lite.api.run("slow")).state, lite.lines("ledger")) == ("timeout", ["a", "a"])
    assert lite.api.output("slow") == b"==> a <==\n"
    lite.define("begun", steps={"a": "sleep 4", "b": "true"}, rules=line("a", "b"), deadline="3s")
    assert lite.wait(lite.api.run("begun")).state == "succeeded"
    lite.define("late", steps={"a": "true"}, rules=line("a"), deadline="1s")
    lite.block()
    assert lite.wait(lite.api.run("late")).state == "missed"


def test_a_chain_under_way_goes_before_the_backlog(site):
    site.define("chain", steps={"down": site.gate(), "up": "echo up >> order"}, rules=line("down", "up"))
    site.reach(site.api.run("chain"), "running")
    site.api.submit_many(["sleep 0.05; echo other >> order"] * 40, cwd=site.dir)
    site.release()
    until(lambda: "up" in site.lines("order"))
    assert site.lines("order").index("up") < 20


def test_a_step_that_waits_for_a_paused_job_goes_on_when_that_is_removed(lite):
    lite.define("leaf", "true")
    lite.define("chain", steps={"a": {"job": "leaf"}}, rules=line("a"))
    lite.cli("pause", "leaf")
    run = int(lite.cli("run", "chain").stdout)
    lite.apply("", "--prune")
    assert lite.wait(run).state == "succeeded"


def test_overlapping_chains_do_not_all_begin_at_once(lite):
    lite.define("chain", steps={"a": lite.gate()}, rules=line("a"), overlap="allow")
    for _ in range(110):
        lite.api.run("chain")
    lite.tick()
    assert [run.state for run in lite.runs()].count("pending") == 9
    lite.release()
    lite.drain()
    assert {run.state for run in lite.runs()} == {"succeeded"}


def test_no_form_of_resume_copies_live_files(lite):
    backup(lite)
    lite.release("fail-copy")
    lite.cli("run", "backup", "--wait", code=1)
    assert "startup has already run" in lite.cli("resume", 1, "--start", "startup", code=2).stderr
    (lite.dir / "fail-copy").unlink()
    lite.cli("resume", 1, "--start", "shutdown", "--wait")
    assert lite.lines("ledger") == ["stop", "copy", "start"] * 2

    lite.program("rsync", lite.gate())
    cancelled = lite.api.run("backup")
    until(lambda: lite.lines("gate.pids"))
    lite.cli("cancel", cancelled)
    lite.release()
    lite.cli("run", "backup", "--wait")
    assert f"has come after run {cancelled}" in lite.cli("resume", cancelled, code=2).stderr
