"""Requests that probably do not mean what they say."""

import pytest

import tsbridge

WARNING = "the & ends the run at once, so the command's result will be unknown"


def test_a_final_ampersand_is_warned_of(site):
    lines = ["# a list &", "true &", "true && true", "true >/dev/null 2>&1", "true & # why", "true & wait"]
    (site.dir / "list").write_text("\n".join(lines))
    assert site.cli("submit", "--from", "list", "--batch", "b").stderr == f"warning: list, lines 2, 5: {WARNING}\n"
    assert site.cli("submit", "true &").stderr == f"warning: {WARNING}\n"
    assert site.cli("submit", "--", "echo", "&").stderr == ""


@pytest.mark.parametrize(("paused", "advice"), [({"job": "bill"}, "unpause bill"), ({"all": True}, "unpause --all")])
def test_resume_is_not_unpause(rig, paused, advice):
    rig.api.define("bill", steps={"a": {"command": "false"}})
    failed = rig.api.run("bill")
    rig.finish(rig.running()[0], 1)
    rig.api.pause(**paused)
    with pytest.raises(tsbridge.InvalidInput, match=advice):
        rig.api.resume("bill")
    assert len(rig.runs()) == 1
    assert rig.state(rig.api.resume(failed)) == "pending"


def test_nor_for_a_plain_job_that_never_ran(site):
    site.define("bill", "true")
    site.cli("pause", "bill")
    assert "`tsbridge unpause bill`" in site.cli("resume", "bill", code=2).stderr


def test_submit_says_when_a_key_gave_it_an_existing_run(site):
    first, second = (site.cli("submit", "--key", "k", "--at", "+1h", "true") for _ in range(2))
    assert (first.stdout, second.stdout) == ("1\n", "1\n")
    assert "has this key" not in first.stderr
    assert "Run 1 has this key, so nothing new was queued." in second.stderr
