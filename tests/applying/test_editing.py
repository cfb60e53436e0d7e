"""Changes to one job: add, set, rename and remove."""

import tomllib
from datetime import UTC, datetime

import pytest

from tsbridge import sizes
from tsbridge.db.models import Run
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.jobs.definitions import Definition

OUTER = 'jobs.outer.steps = { first = "true", second = { job = "old", after = "first" } }'


def written(api, name):
    return tomllib.loads(api.export(name))["jobs"][name]


def status_of(rig, name):
    return next(job for job in rig.api.status().jobs if job.name == name)


def run_once(rig, name, code=0):
    run = rig.api.run(name)
    rig.cycle()
    rig.finish(run, code)
    return run


def test_add_refuses_to_lose_keys_unless_told_to_replace(site):
    full = ["add", "a", "--cron", "30 2 * * *", "--retries", 2, "--env", "A=1", "--", "true"]
    said = site.cli(*full).stderr
    assert said.startswith("Defined a.\nAt 02:30")
    assert "It is next due" in said
    assert site.cli(*full).stderr.startswith("Replaced a.")
    before = written(site.api, "a")
    assert "would lose: env.A, retries;" in site.cli("add", "a", "--cron", "@daily", "false", code=2).stderr
    assert written(site.api, "a") == before
    site.cli("add", "a", "--replace", "false")
    assert sorted(written(site.api, "a")) == ["command", "cwd", "env"]


def test_add_has_the_schedule_options_and_warns_of_slips(site):
    options = ["--every", "14d", "--starts", "2030-01-06 14:00", "--not-on", "12-25", "--not-on", "01-01"]
    assert "Every 14d" in site.cli("add", "a", *options, "--jitter", "20m", "--description", "Pay", "true").stderr
    assert (
        written(site.api, "a").items() >= {"not_on": ["12-25", "01-01"], "jitter": "20m", "description": "Pay"}.items()
    )
    assert "warning: jobs.b: " in site.cli("add", "b", "--cron", "*/90 * * * *", "true").stderr


def test_the_next_due_time_that_add_gives_is_not_a_holiday(rig):
    defined = rig.api.add("a", "true", cron="@daily", tz="UTC", not_on="03-03")
    assert defined.next_due == datetime(2026, 3, 4, tzinfo=UTC)


def test_define_replaces_as_it_always_has(rig):
    rig.api.define("a", "true", retries=2)
    with pytest.raises(InvalidInput, match="retries"):
        rig.api.add("a", "true")
    assert rig.api.define("a", "true") == []
    assert "retries" not in written(rig.api, "a")


def test_set_changes_only_what_it_names(site):
    site.apply('jobs.a = { command = "true", cron = "@daily", retry_delay = "1h", env = { A = "1", B = "2" } }')
    changes = ["--cron", "@hourly", "--env", "C=3", "--unset", "env.A", "--unset", "retry-delay", "--cwd", "bin"]
    assert site.cli("set", "a", *changes, "--", "echo", "hi").stderr.startswith("Changed a (command, cron, ")
    expected = {"command": ["echo", "hi"], "cron": "@hourly", "env": {"B": "2", "C": "3"}, "cwd": f"{site.dir}/bin"}
    assert written(site.api, "a") == expected
    assert site.cli("set", "a", *changes).stderr.startswith("Nothing to change")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "name a key"),
        ({"unset": ["timout"]}, 'did you mean "timeout"'),
        ({"unset": ["command"]}, "needs exactly one of"),
        ({"unset": ["cron.1"]}, "one by one"),
        ({"unset": ["retries"], "retries": 1}, "both set and unset"),
        ({"every": "1h"}, "--unset cron"),
        ({"queue": "none"}, "unknown queue"),
    ],
)
def test_a_bad_set_changes_nothing(rig, arguments, message):
    rig.api.define("a", "true", cron="@daily")
    before = rig.api.export()
    with pytest.raises(InvalidInput, match=message):
        rig.api.set("a", **arguments)
    assert rig.api.export() == before


def test_a_change_does_not_restart_an_interval(rig):
    due = rig.api.add("a", "true", every="90m").next_due
    rig.advance(600)
    assert rig.api.set("a", retries=1).next_due == due
    assert rig.api.set("a", every="91m").next_due.timestamp() > due.timestamp() + 600


def test_a_disabled_job_keeps_its_definition_and_is_never_due(rig):
    rig.api.define("a", "true", cron="* * * * *")
    assert rig.api.set("a", enabled=False).next_due is None
    rig.advance(300)
    rig.tick()
    assert rig.api.set("a", unset=["enabled"]).next_due.timestamp() > rig.now
    assert list(rig.api.history("a")) == []


def test_runs_that_have_not_started_take_the_new_definition_or_are_cancelled(rig):
    blocker = rig.api.submit("true")
    runs = []
    for name in "ab":
        rig.api.define(name, "echo old")
        runs += [rig.api.run(name), rig.api.run(name)]
    rig.cycle()
    rig.api.set("a", "echo new")
    rig.api.remove("b")
    rig.cycle()
    rig.finish(blocker)
    assert [(rig.api.get(run).state, rig.api.get(run).command) for run in runs] == [
        ("running", "echo new"),
        ("pending", "echo new"),
        ("cancelled", "echo old"),
        ("cancelled", "echo old"),
    ]


def test_a_new_job_inherits_neither_the_pause_nor_the_failures_of_a_removed_one(rig):
    rig.api.define("a", "true")
    run_once(rig, "a", code=1)
    rig.api.pause("a")
    rig.api.remove("a")
    rig.api.define("a", "true")
    assert (status_of(rig, "a").paused, status_of(rig, "a").failures) == (False, 0)


def test_one_job_is_judged_with_the_chains_around_it(any_site):
    api = any_site.api
    api.apply_text(f'jobs.old.command = "true"\n{OUTER}\njobs.top.steps.s.job = "outer"')
    with pytest.raises(InvalidInput, match=r'without old, jobs\.outer: unknown job "old"'):
        api.remove("old")
    with pytest.raises(InvalidInput, match="cannot contain itself"):
        api.define("old", steps={"s": {"job": "top"}})
    with pytest.raises(InvalidInput, match='did you mean "outer"'):
        api.define("other", steps={"s": {"job": "outr"}})
    assert api.rename("old", "new") == ["outer"]
    assert written(api, "outer")["steps"]["second"]["job"] == "new"


def test_one_job_is_changed_without_reading_the_others(rig, monkeypatch):
    rig.api.apply_text("".join(f'jobs.j{number}.command = "echo {number}"\n' for number in range(300)))
    load, loaded = Definition.load, []
    monkeypatch.setattr(
        Definition, "load", staticmethod(lambda table: loaded.append(table.get("command")) or load(table))
    )
    rig.api.define("new", steps={"s": {"job": "j1"}})
    rig.api.set("j2", retries=1)
    rig.api.rename("j3", "other")
    rig.api.remove("j4")
    assert set(loaded) <= {None, "echo 1", "echo 2", "echo 3", "echo 4"}


def test_rename_keeps_the_history_the_failures_the_holds_and_the_next_due_time(rig, monkeypatch):
    monkeypatch.setattr(sizes, "RUNS_IN_BULK", 2)
    rig.api.define("old", "true", every="90m")
    runs = [run_once(rig, "old", code) for code in (0, 0, 0, 0, 1)]
    rig.api.pause("old")
    rig.api.silence("old", duration="1h")
    before = status_of(rig, "old")
    rig.advance(600)
    rig.api.rename("old", "new")
    after = status_of(rig, "new")
    assert (after.paused, after.failures, after.recent, after.next_due) == (True, 1, before.recent, before.next_due)
    assert [run.id for run in rig.api.history("new")] == runs[::-1]
    assert rig.api.end_silence("new")
    with pytest.raises(NotFound):
        list(rig.api.history("old"))


def test_runs_under_way_go_on_under_the_new_names(rig):
    rig.api.apply_text(f'jobs.old.command = "true"\n{OUTER}')
    first, second = rig.api.run("outer"), rig.api.run("outer")
    rig.cycle()
    rig.api.rename("old", "new")
    rig.api.rename("outer", "wrapper")
    for run in (first, second):
        for index in (0, 1):
            rig.cycle()
            rig.finish(rig.api.get(run).steps[index].run)
    assert [(run.id, run.state) for run in rig.api.history("wrapper")] == [(second, "succeeded"), (first, "succeeded")]
    with rig.session():
        steps = Run.select().where(Run.step.is_null(False))
        assert {(step.chain_job, step.job) for step in steps} == {("wrapper", None), ("wrapper", "new")}


@pytest.mark.parametrize(("new", "message"), [("b", "already"), ("a", "already"), ("12", "is not a name")])
def test_rename_refuses_a_name_that_is_taken_or_bad(rig, new, message):
    rig.api.apply_text('jobs.a.command = "true"\njobs.b.command = "false"')
    before = rig.api.export()
    with pytest.raises(InvalidInput, match=message):
        rig.api.rename("a", new)
    assert rig.api.export() == before


def test_a_run_that_was_queued_before_the_rename_sees_the_new_name(site):
    site.define("old", 'echo "$TSBRIDGE_JOB"')
    site.block()
    run = site.api.run("old")
    site.reach(run, "queued")
    assert site.cli("rename", "old", "new").stderr == "Renamed old to new.\n"
    site.release()
    assert site.api.output(site.wait(run).id) == b"new\n"
