"""A job that is renamed in the jobs file must not run under both names."""

import pytest

from tsbridge.errors import InvalidInput

KEYS = {"cron": '"@daily"', "command": '"bill"', "cwd": '"/"', "env": '{ A = "1", B = "2" }'}
CHAIN = {"command": None, "steps": '{ a = "dump", b = { command = "ship", after = "a" } }'}


def job(name, **changes):
    return f"[jobs.{name}]\n" + "".join(f"{key} = {value}\n" for key, value in (KEYS | changes).items() if value)


def test_it_is_refused_until_it_is_renamed_or_pruned(site):
    site.apply(job("old"))
    before = site.cli("export").stdout
    said = site.apply(job("new") + job("other", command='"other"'), code=2).stderr
    assert "jobs.new" in said and "tsbridge rename old new" in said and "--prune" in said
    assert site.cli("apply", "jobs.toml", "--dry-run", code=2).stderr == said
    assert site.cli("check", "jobs.toml", code=2).stderr.endswith(said)
    site.cli("check", "jobs.toml", "--prune")
    assert site.cli("export").stdout == before
    site.cli("rename", "old", "new")
    site.apply(job("new"))
    assert site.apply(job("third"), "--prune").stdout.splitlines() == ["~ job third (renamed from new)"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"timeout": '"1h"', "description": '"Bills"', "env": '{ B = "2", A = "1" }'}),
        ({}, {"cron": '["@daily"]', "enabled": "false"}),
        ({"cron": None, "every": '"1h"'}, {"cron": None, "every": '"60m"'}),
        (CHAIN, CHAIN),
    ],
)
def test_other_edits_do_not_hide_it(rig, old, new):
    rig.api.apply_text(job("old", **old))
    with pytest.raises(InvalidInput, match="rename old new"):
        rig.api.apply_text(job("new", **new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"cron": '"@hourly"'}),
        ({}, {"command": '"other"'}),
        ({}, {"cwd": '"/tmp"'}),
        ({}, {"only_if": '"test -e /x"'}),
        ({}, {"shell": '"/bin/bash"'}),
        ({}, {"env": '{ A = "2" }'}),
        ({}, {"params": '{ C = "2" }'}),
        ({}, {"host": '"elsewhere"'}),
        ({"enabled": "false"}, {}),
        ({"cron": None}, {"cron": None}),
        (CHAIN, CHAIN | {"steps": '{ a = "dump" }'}),
    ],
)
def test_a_job_that_doubles_no_work_is_added(rig, old, new):
    rig.api.apply_text(job("old", **old))
    assert "new" in [change.name for change in rig.api.apply_text(job("new", **new)).changes]


def test_twins_in_one_file_are_meant(rig):
    rig.api.apply_text(job("old"))
    assert [change.name for change in rig.api.apply_text(job("old") + job("new")).changes] == ["new"]
    assert rig.api.apply_text(job("new")).changes == []


def test_prune_does_not_reach_a_job_on_another_host(rig):
    rig.api.apply_text(job("old", host='"elsewhere"'))
    with pytest.raises(InvalidInput, match="tsbridge remove"):
        rig.api.apply_text(job("new", host='"elsewhere"'), prune=True)


def changes(review):
    return [(str(change.action), change.name, change.old_name) for change in review.changes]


def paused_and_failing(rig, text):
    rig.api.apply_text(text)
    failed = rig.api.run("old")
    rig.finish(failed, 1)
    rig.api.pause("old")
    return failed


def test_prune_renames_a_job_with_all_that_it_has_and_back_again(rig):
    failed = paused_and_failing(rig, job("old"))
    for old, new in (("old", "new"), ("new", "old")):
        foreseen = rig.api.apply_text(job(new), prune=True, dry_run=True)
        done = rig.api.apply_text(job(new), prune=True)
        assert changes(foreseen) == changes(done) == [("renamed", new, old)]
        assert [problem for problem in done.problems if problem.kind == "pruned"] == []
        assert [(run.id, run.job) for run in rig.api.history(open=True)] == [(failed, new)]
        assert [hold.name for hold in rig.api.status().holds] == [new]
        assert rig.api.changes(new)[0].action == "rename"


def test_jobs_that_name_each_other_are_renamed_together(rig):
    text = """
        jobs.{0} = {{ command = "load" }}
        jobs.{1} = {{ command = "report", after = "{0}" }}
        jobs.{2} = {{ steps = {{ a = {{ job = "{1}" }} }} }}
        jobs.stays = {{ command = "publish", after = "{1}" }}
    """
    rig.api.apply_text(text.format("a", "b", "c"))
    running = rig.api.run("a")
    rig.cycle()
    done = rig.api.apply_text(text.format("x", "y", "z"), prune=True)
    assert changes(done)[1:] == [("renamed", "x", "a"), ("renamed", "y", "b"), ("renamed", "z", "c")]
    assert rig.api.apply_text(text.format("x", "y", "z"), prune=True).changes == []
    rig.finish(running)
    rig.drain()
    assert [run.job for run in rig.runs()] == ["x", "y", "stays"]


@pytest.mark.parametrize("text", [job("new", timeout='"1h"'), job("one") + job("two"), job("other", command='"x"')])
def test_any_other_pruning_warns_of_what_is_lost(rig, text):
    paused_and_failing(rig, job("old"))
    for dry_run in (True, False):
        review = rig.api.apply_text(text, prune=True, dry_run=dry_run)
        assert ("removed", "old", None) in changes(review)
        assert any("jobs.old" in each and "its pause and 1 open failure" in each for each in review.warnings)


def test_a_file_that_is_refused_renames_nothing(rig):
    paused_and_failing(rig, job("old"))
    with pytest.raises(InvalidInput):
        rig.api.apply_text(job("new") + job("bad", queue='"none"'), prune=True)
    assert rig.api.job_names() == ["old"]
