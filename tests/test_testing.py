"""The scratch home for an application's own tests."""

import os
import subprocess
import sys

import pytest

import tsbridge
from tsbridge import testing


def test_it_keeps_what_was_submitted_and_starts_no_process(monkeypatch, tmp_path):
    started = []
    for name in ("fork", "posix_spawn"):
        monkeypatch.setattr(os, name, lambda *arguments, **options: started.append(arguments))
    own = tsbridge.Bridge(tmp_path / "real")
    with testing.scratch() as home:
        home.apply_text('[queues.mail]\n[jobs.bill]\ncommand = "bill"\nparams = { MONTH = "1" }\n')
        tsbridge.submit(["send", "ann"], env={"TO": "ann"}, stdin="Hello", queue="mail", timeout="1m")
        own.submit_many(["a", "b"], batch="pair")
        tsbridge.run("bill", env={"MONTH": "2"})
        mail, a, b, bill = home.submitted
        assert tsbridge.get(mail.id).state == "pending"
        tsbridge.cancel(a.id)
    assert (mail.command, mail.env["TO"], mail.stdin, mail.queue) == (["send", "ann"], "ann", "Hello", "mail")
    assert mail.options["timeout"] == "1m"
    assert (a.command, b.batch, bill.job, bill.env["MONTH"]) == ("a", "pair", "bill", "2")
    assert started == []
    assert not (tmp_path / "real").exists()


def test_a_child_process_submits_there_too():
    with testing.scratch() as home:
        subprocess.run([sys.executable, "-m", "tsbridge", "submit", "--", "true"], check=True)
        assert [each.command for each in home.submitted] == ["true"]
        assert os.listdir(f"{home.home.path}/sockets") == []


def test_all_is_restored_even_after_a_failure(monkeypatch, tmp_path):
    monkeypatch.setenv("TSBRIDGE_DB", f"sqlite:///{tmp_path}/real.db")
    before = dict(os.environ), tsbridge.Bridge().home.path
    with pytest.raises(ZeroDivisionError), testing.scratch() as outer:
        path = outer.home.path
        tsbridge.submit("outer")
        with testing.scratch() as inner:
            assert inner.submitted == []
        assert [each.command for each in outer.submitted] == ["outer"]
        raise ZeroDivisionError
    assert (dict(os.environ), tsbridge.Bridge().home.path) == before
    assert not os.path.exists(path) and not (tmp_path / "real.db").exists()


def test_finish_ends_a_run_either_way(monkeypatch):
    monkeypatch.setattr(os, "posix_spawn", None)
    with testing.scratch() as home:
        home.apply_text('channels.ops.command = "true"')
        good, bad = tsbridge.submit("a", at="+1h"), tsbridge.submit("b", retries=3, key="b")
        home.finish(good, output=b"done\n", outputs={"FILE": "a.pdf"})
        home.finish(bad, exit_code=3)
        assert (tsbridge.wait(good).outputs, tsbridge.output(good)) == ({"FILE": "a.pdf"}, b"done\n")
        assert (tsbridge.get(key="b").state, tsbridge.get(bad).exit_code) == ("failed", 3)
        assert tsbridge.wait_all([good, bad]) == [run.id for run in tsbridge.history(open=True)] == [bad]
        home.finish(tsbridge.retry(bad))
        assert list(tsbridge.history(open=True)) == []


@pytest.mark.parametrize("keys", [{"exit_code": 256}, {"output": "text"}, {"outputs": ["a"]}])
def test_finish_refuses_what_no_command_could_give(keys):
    with testing.scratch() as home:
        run = tsbridge.submit("a")
        with pytest.raises(tsbridge.InvalidInput, match=next(iter(keys))):
            home.finish(run, **keys)
        home.finish(run)
        with pytest.raises(tsbridge.InvalidInput, match="ended already"):
            home.finish(run)


def test_a_cancel_or_a_failure_ends_what_comes_after_it():
    with testing.scratch() as home:
        cancelled, failed = tsbridge.submit("a", key="a"), tsbridge.submit("b")
        later = [tsbridge.submit("c", after=run) for run in (cancelled, failed)]
        tsbridge.cancel(key="a")
        home.finish(home.submitted[1], exit_code=1)
        assert [tsbridge.get(run).state for run in (cancelled, *later)] == ["cancelled", "missed", "missed"]
        assert tsbridge.wait_all(tsbridge.cancel_many(tsbridge.submit_many(["d"] * 500)), timeout=0)
