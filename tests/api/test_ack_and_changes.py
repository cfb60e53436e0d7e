"""A person can let a failure go, and what people do is on record."""

import pytest

from tsbridge import InvalidInput

DAY = 86400


def failed(rig, run):
    rig.finish(run, code=3)
    return run


def kinds(rig):
    return [alert["kind"] for alert in rig.alerts()]


def test_an_ack_ends_the_verdict_and_the_reminders_and_the_next_failure_alerts(rig):
    rig.api.define("job", "true")
    first, last = (failed(rig, rig.api.run("job")) for _ in range(2))
    with pytest.raises(InvalidInput, match=f"acknowledge run {last}"):
        rig.api.ack(first)
    assert rig.api.ack("job", reason="known") == [last]
    assert rig.api.ack("job") == []
    rig.advance(2 * DAY)
    rig.tick()
    assert (rig.api.status().failing, kinds(rig), rig.api.get(last).state) == ([], ["failure"], "failed")
    failed(rig, rig.api.run("job"))
    assert (rig.api.status().failing, kinds(rig)) == (["job"], ["failure"] * 2)


def test_an_ack_of_a_run_leaves_the_failures_with_other_inputs(rig):
    rig.api.define("job", "true", params={"A": "0"})
    one, other = (failed(rig, rig.api.run("job", params={"A": value})) for value in "12")
    rig.api.ack(one)
    assert rig.api.status().failing == ["job"]
    rig.api.ack(other)
    assert rig.api.status().failing == []


def test_failed_one_offs_are_counted_until_they_are_acknowledged(rig):
    alone = failed(rig, rig.api.submit("true"))
    listed = [failed(rig, run) for run in rig.api.submit_many(["true"] * 4, batch="list")]
    assert "5 one-offs have failed" in str(rig.api.status().verdict)
    rig.api.ack(alone)
    assert [(each.batch, each.count) for each in rig.api.status().open_failures] == [("list", 4)]
    assert rig.api.ack(batch="list") == listed
    assert rig.api.status().failed_one_off is None
    before = kinds(rig).count("failure")
    failed(rig, rig.api.submit("true"))
    assert kinds(rig).count("failure") == before + 1


def test_the_record_has_who_what_and_why_but_no_secret(rig, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "alice")
    rig.api.define("job", "true", timeout="1h", env={"TOKEN": "hunter2"})
    rig.api.set("job", timeout="2h", env={"TOKEN": "hunter3"}, reason="slow")
    rig.api.apply_text('[channels.hook]\nwebhook = "http://127.0.0.1:1/hunter4"')
    rig.api.pause("job")
    run = rig.api.run("job", env={"TOKEN": "hunter5"})
    rig.api.cancel(run, reason="a slip")
    rig.api.unpause("job")
    rig.api.silence("job", duration="1h")
    rig.api.rename("job", "new")
    found = rig.api.changes("new")[::-1]
    assert [each.action for each in found] == [
        "add",
        "change",
        "pause",
        "run",
        "cancel",
        "unpause",
        "silence",
        "rename",
    ]
    assert (found[1].sudo_user, found[1].reason) == ("alice", "slow")
    assert 'timeout: "1h" -> "2h"' in found[1].details
    assert "hunter" not in str(rig.api.changes())
    assert rig.api.show(run).cancelled_by == f"alice as {found[1].user}: a slip"


def test_a_refusal_is_not_recorded_and_old_records_go(rig):
    rig.api.define("job", "true")
    with pytest.raises(InvalidInput, match="reason"):
        rig.api.run("job", reason=" ")
    assert (list(rig.api.history()), len(rig.api.changes())) == ([], 1)
    rig.advance(366 * DAY)
    rig.tick()
    assert rig.api.changes() == []


def test_a_stale_job_does_not_recover_by_being_renamed(rig):
    rig.api.define("old", "true", stale_after="1h")
    rig.advance(2 * 3600)
    rig.tick()
    rig.api.rename("old", "new")
    rig.tick()
    assert kinds(rig) == ["overdue"]
    rig.finish(rig.api.run("new"))
    rig.tick()
    assert kinds(rig) == ["overdue", "recovery"]
