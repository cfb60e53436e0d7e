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
    assert site.apply(job("third"), "--prune").stdout.splitlines() == ["- job new", "+ job third"]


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
