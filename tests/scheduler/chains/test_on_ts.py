"""Chains on the real ts."""

from tests.support.chain_driver import line, rules, states
from tests.support.harness import ROOT, until

BACKUP = (ROOT / "examples/backup_with_rules.toml").read_text()


def backup(site):
    for program, note in (("pg_ctlcluster", "$3"), ("rsync", "copy")):
        site.program(program, f'echo {note} >> "{site.dir}/ledger"; ! test -e "{site.dir}/fail-{note}"')
    undeclared = BACKUP.replace(", retries = 2", "").replace(', cleans_up = "shutdown"', "")
    site.apply(undeclared.replace("rules =", f'env.PATH = "{site.env["PATH"]}"\nrules ='))


def test_the_backup_is_refused_without_its_failure_rule_and_the_advice_mends_it(site):
    failure_rule = next(text for text in BACKUP.splitlines() if "END 1" in text)
    assert "shutdown fails: nothing is running" in site.apply(BACKUP.replace(failure_rule, ""), code=2).stderr
    report = site.json("check", "jobs.toml", code=2)
    (problem,) = (problem for problem in report["problems"] if problem["kind"] != "preflight")
    assert (report["ok"], problem["job"], problem["kind"], site.cli("export").stdout) == (
        False,
        "backup",
        "can_stall",
        "",
    )
    site.apply(BACKUP.replace(failure_rule, '{{ when = "{when}", do = "{do}" }},'.format(**problem["rule"])))
    report = site.json("check", "jobs.toml")
    assert report["ok"]
    assert {problem["kind"] for problem in report["problems"]} <= {"preflight"}
    assert site.api.graph("backup").startswith("flowchart")
    assert site.cli("graph", "backup", "--format", "dot").stdout.startswith("digraph")


def test_the_backup_restarts_the_database_alerts_once_and_refuses_to_resume(site):
    site.listen()
    backup(site)
    site.release("fail-copy")
    site.cli("run", "backup", "--wait", code=1)
    assert site.lines("ledger") == ["stop", "copy", "start"]
    (alert,) = site.alerts()
    assert "failed steps: copyfiles" in alert["body"]
    assert "rule 3: copyfiles COMPLETED" in site.cli("show", "backup").stdout
    assert [type(step["ts_id"]) for step in site.json("history")[0]["steps"]] == [int] * 3
    assert "startup has already run because copyfiles did not succeed" in site.cli("resume", 1, code=2).stderr
    (site.dir / "fail-copy").unlink()
    assert site.wait(site.api.resume(1, mark={"copyfiles": 0})).state == "succeeded"
    assert len(site.lines("ledger")) == 3
    assert site.wait(site.api.retry(1)).state == "succeeded"
    assert site.lines("ledger")[3:] == ["stop", "copy", "start"]


def test_resume_keeps_what_succeeded_and_the_scratch_directory(site):
    commands = {"a": 'echo made >> "$TSBRIDGE_SCRATCH/f"', "b": "test -e mended", "c": 'cat "$TSBRIDGE_SCRATCH/f"'}
    site.define("chain", steps=commands, rules=line("a", "b", "c"))
    first = site.wait(site.api.run("chain"))
    assert states(first) == {"a": "succeeded", "b": "failed", "c": "not_started"}
    site.release("mended")
    second = site.wait(site.api.resume(first.id))
    assert (second.state, site.api.output(second.id, step="C")) == ("succeeded", b"made\n")
    assert second.steps[0].started_by == f"kept from run {first.id}"
    assert site.api.output(second.id) == b"==> a (kept from run 1) <==\n==> b <==\n==> c <==\nmade\n"
    until(lambda: not list((site.home / "scratch").iterdir()))


def test_an_operator_starts_at_a_step_or_marks_one(site):
    site.define("chain", steps=dict.fromkeys("abc", "echo $TSBRIDGE_STEP >> ledger"), rules=line("a", "b", "c"))
    site.cli("run", "chain", "--start", "b", "--wait")
    site.cli("run", "chain", "--mark", "a=failed", "--wait", code=1)
    assert site.lines("ledger") == ["b", "c"]
    whole = site.wait(site.api.run("chain")).id
    site.cli("resume", whole, "--start", "b", "--wait")
    assert site.lines("ledger")[2:] == ["a", "b", "c", "b", "c"]
    assert "unknown step" in site.cli("run", "chain", "--start", "z", code=2).stderr


def test_two_steps_that_end_together_start_their_join_once(site):
    site.cli("queue", "default", "--slots", 2)
    flow = rules("TRUE -> START a, b", "a COMPLETED AND b COMPLETED -> START c", "c COMPLETED -> END")
    site.define("chain", steps={"a": site.gate(), "b": site.gate(), "c": "echo c >> ledger"}, rules=flow)
    run = site.api.run("chain")
    until(lambda: len(site.lines("gate.pids")) == 2)
    site.release()
    assert (site.wait(run).state, site.lines("ledger")) == ("succeeded", ["c"])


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


def test_a_reboot_in_step_two_fires_the_failure_rules(site):
    flow = [*line("a", "b")[:2], *rules("b ERROR_CODE = 125 -> START mend", "mend COMPLETED -> END 9")]
    site.define(
        "chain", steps={"a": "echo a >> ledger", "b": site.gate(), "mend": "true"}, rules=flow, allow_stall=True
    )
    run = site.api.run("chain")
    until(lambda: site.lines("gate.pids"))
    site.reboot()
    site.tick()
    assert (site.wait(run).exit_code, states(site.wait(run))["b"], site.lines("ledger")) == (9, "lost", ["a"])


def test_cancelling_a_chain_stops_its_steps_and_evaluates_no_rule(site):
    flow = rules("TRUE -> START a, b", "a COMPLETED -> START c", "c COMPLETED -> END")
    site.define("chain", steps={"a": site.gate(), "b": "true", "c": "true"}, rules=flow)
    run = site.api.run("chain")
    until(lambda: site.lines("gate.pids"))
    site.cli("cancel", run)
    assert (site.state(run), states(site.wait(run))) == (
        "cancelled",
        {"a": "cancelled", "b": "cancelled", "c": "not_started"},
    )


def test_a_chain_under_way_goes_before_the_backlog(site):
    site.define("chain", steps={"down": site.gate(), "up": "echo up >> order"}, rules=line("down", "up"))
    site.reach(site.api.run("chain"), "running")
    site.api.submit_many([f"{site.gate('backlog')}; echo other >> order"] * 40, cwd=site.dir)
    site.release()
    until(lambda: states(site.api.get("chain"))["up"] in ("queued", "running", "succeeded"))
    site.settle()
    site.release("backlog")
    until(lambda: "up" in site.lines("order"))
    assert site.lines("order").index("up") == 0


def test_the_etl_example_works(site):
    site.apply((ROOT / "examples/etl.toml").read_text())
    site.cli("run", "etl", "--param", f"WAREHOUSE={site.dir}/it's here", "--wait")
    steps = {step["name"]: step for step in site.json("show", "etl")["steps"]}
    day = steps["prepare"]["outputs"]["DAY"]
    assert (steps["transform"]["outputs"], steps["report"]["state"]) == ({"ROWS": "3"}, "skipped")
    assert [path.name for path in (site.dir / "it's here").iterdir()] == [f"sales-{day}.csv"]


def test_an_output_stays_text_and_its_secret_is_passed_on_but_not_shown(site):
    (site.dir / "secrets").write_text("TOKEN=correct-horse-battery\n")
    steps = {
        "a": """printf '%s\\n' "URL=x/$TOKEN" 'ODD=$(touch ran) "a=b"' >> "$TSBRIDGE_OUTPUT" """,
        "b": {"command": """printf '%s\\n' "$URL" "$ODD" > got""", "after": "a"},
    }
    site.define("chain", steps=steps, env_file=site.dir / "secrets")
    run = site.wait(site.api.run("chain"))
    assert site.lines("got") == ["x/correct-horse-battery", '$(touch ran) "a=b"']
    assert "horse" not in site.cli("show", run.id, "--json").stdout
    assert "horse" not in repr([site.api.show(step.run) for step in run.steps])


def test_a_bad_output_fails_its_step(site):
    site.define("chain", steps={"a": 'echo PATH=/x >> "$TSBRIDGE_OUTPUT"', "b": {"command": "true", "after": "a"}})
    run = site.wait(site.api.run("chain"))
    assert (run.state, states(run)) == ("failed", {"a": "failed", "b": "skipped"})
    assert "PATH" in run.steps[0].reason


def test_a_chains_only_if_runs_in_its_surroundings(site):
    site.define("chain", steps={"a": "echo a >> ledger"}, only_if='test -e "$FILE"', params={"FILE": "mounted"})
    assert site.wait(site.api.run("chain")).state == "skipped"
    site.release("mounted")
    assert (site.wait(site.api.run("chain")).state, site.lines("ledger")) == ("succeeded", ["a"])


def test_a_file_in_place_of_the_scratch_directory_stops_nothing(site):
    site.define("inner", steps={"x": "echo x >> ledger"})
    steps = {
        "a": 'rm -rf "$TSBRIDGE_SCRATCH"; echo x > "$TSBRIDGE_SCRATCH"',
        "b": {"job": "inner", "after": "a"},
        "tidy": {"command": "echo tidy >> ledger", "cleans_up": "a"},
    }
    site.define("chain", steps=steps)
    assert site.wait(site.api.run("chain")).state == "succeeded"
    assert site.wait(site.submit("echo other >> ledger")).state == "succeeded"
    assert site.lines("ledger") == ["x", "tidy", "other"]
    until(lambda: not list((site.home / "scratch").iterdir()))


def test_a_chains_rows_serve_on_every_database(any_site):
    steps = {
        "stop": 'echo stop >> ledger; echo V=v >> "$TSBRIDGE_OUTPUT"',
        "copy": {"command": f"{any_site.gate()}; echo copy $V >> ledger", "after": "stop"},
        "start": {"command": "echo start >> ledger", "after": "copy", "cleans_up": "stop"},
    }
    any_site.define("chain", steps=steps)
    run = any_site.api.run("chain")
    until(lambda: any_site.lines("gate.pids"))
    any_site.api.cancel(run, cleanup=False)
    assert any_site.wait(run).reason == "stopped: copy; clean-up left out: start"
    any_site.release()
    assert any_site.wait(any_site.api.resume(run, mark={"stop": 0})).state == "succeeded"
    assert any_site.lines("ledger") == ["stop", "copy v", "start"]
