"""A colleague who has no home looks at the jobs."""

import pytest

LOOKS = ["status", "history", "show 1", "log a", "next", "next a", "graph a", "alerts", "changes", "export", "wait"]


@pytest.mark.parametrize("line", [*LOOKS, "metrics", "report -o -", "doctor", "run a", "pause --all", "remove a"])
def test_a_command_that_adds_nothing_makes_no_home(make_site, line):
    site = make_site()
    said = site.cli(*line.split(), code=1).stderr
    assert "has no home" in said and "another user's" in said
    assert not site.home.exists()


def test_what_needs_no_home_works_without_one(make_site):
    site = make_site()
    (site.dir / "jobs.toml").write_text('[jobs.a]\ncommand = "true"\n')
    site.cli("check", "jobs.toml")
    site.cli("apply", "jobs.toml", "--dry-run")
    site.cli("next", "0 9 * * *")
    assert not site.home.exists()
