import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import peewee
import pytest

import tsbridge
from tests.support.harness import ROOT, until


def python(site, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], env=site.env, cwd=site.dir, capture_output=True, text=True, check=True, timeout=90
    )


def test_the_functions_at_the_top(site, monkeypatch):
    monkeypatch.setenv("TSBRIDGE_HOME", str(site.home))
    assert tsbridge.define("greet", "echo hello $WHO", cron="@yearly") == []
    run = tsbridge.wait(tsbridge.run("greet", env={"WHO": "you"}), timeout=60)
    assert (run.state, tsbridge.output("greet"), run.ended_at.tzinfo is not None) == ("succeeded", b"hello you\n", True)
    later = tsbridge.submit(["true"], at=(when := datetime(2999, 1, 1, tzinfo=UTC)))
    assert tsbridge.get(later).due_at == when
    with pytest.raises(tsbridge.WaitTimeout):
        tsbridge.wait(later, timeout="0.05s")
    assert tsbridge.wait(tsbridge.cancel(later), timeout=60).state == "cancelled"
    tsbridge.remove("greet")
    assert [found.id for found in tsbridge.history()] == [later, run.id]
    with pytest.raises(tsbridge.NotFound):
        tsbridge.run("greet")
    with pytest.raises(tsbridge.InvalidInput, match="command 2"):
        tsbridge.submit_many(["true", ""])
    with pytest.raises(tsbridge.InvalidInput, match='did you mean "timeout"'):
        tsbridge.submit("true", timout="1s")
    for misuse in (lambda: tsbridge.submit("true", at=1900000000), lambda: tsbridge.output(run.id, attempt="1")):
        with pytest.raises(tsbridge.InvalidInput):
            misuse()
    assert len(site.runs()) == 2


def test_threads_and_an_applications_own_database(site):
    own = peewee.SqliteDatabase(":memory:")

    class Run(peewee.Model):
        class Meta:
            database = own

    own.create_tables([Run])
    with own.atomic() as transaction, ThreadPoolExecutor(8) as pool:
        Run.create()
        batches = list(pool.map(lambda n: site.api.submit_many([f"echo {n} {m}" for m in range(3)]), range(16)))
        transaction.rollback()
    assert [site.api.output(site.wait(run).id) for batch in batches for run in batch] == [
        b"%d %d\n" % (n, m) for n in range(16) for m in range(3)
    ]
    assert (Run.select().count(), own.get_tables()) == (0, ["run"])


def test_forks_each_have_their_own_connection_and_get_no_zombies(site):
    script = """if True:
        import os, psutil, tsbridge
        tsbridge.submit("true")
        for child in range(4):
            if os.fork() == 0:
                os._exit(any(tsbridge.wait(tsbridge.submit("true")).exit_status for _ in range(3)))
            tsbridge.submit("true")
        print([os.wait()[1] for _ in range(4)], *psutil.Process().children())
    """
    assert python(site, "-c", script).stdout.strip() == "[0, 0, 0, 0]"
    site.drain()
    assert [run.state for run in site.runs()] == ["succeeded"] * 17


@pytest.mark.parametrize("slow_module", ["peewee", "tsbridge.db.models", "difflib"])
def test_a_fork_in_the_middle_of_another_threads_import_does_not_hang_the_child(site, slow_module):
    script = f"""if True:
        import os, signal, sys, threading, tsbridge
        importing, forked, parent = threading.Event(), threading.Event(), os.getpid()

        def hold_up(event, arguments):
            path = getattr(arguments[0], "co_filename", "") if event == "exec" else ""
            if path.endswith("/{slow_module.replace(".", "/")}.py") and os.getpid() == parent:
                importing.set()
                forked.wait(2)  # a fork that waits for the import cannot come sooner

        def call():
            try:
                tsbridge.submit("true", timout="1s")
            except tsbridge.InvalidInput:
                return tsbridge.submit("true")

        sys.addaudithook(hold_up)
        (thread := threading.Thread(target=call)).start()
        importing.wait()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if call() else 1)
        forked.set()
        thread.join()
        print(os.wait()[1])
    """
    assert python(site, "-c", script).stdout == "0\n"
    assert len(site.runs()) == 2


def test_waiting_goes_on_through_a_restart_of_the_database(make_site, server):
    site = make_site(db=server.new_url()).open()
    with site.start("submit", "--follow", "--", f"echo a; {site.gate()}; echo b", stdout=subprocess.PIPE) as follower:
        assert (follower.stdout.readline(), follower.stdout.readline()) == (b"1\n", b"a\n")
        reported = []
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(site.api.wait_all, [1], 120, reported.append)
            until(lambda: reported)
            server.stop()
            site.release()
            until(lambda: not site.processes("worker"))
            server.start()
            assert waiting.result() == []
        assert follower.stdout.read() == b"b\n"
    assert follower.returncode == 0


def test_no_descriptor_or_variable_of_the_application_leaks(site):
    script = f"""if True:
        import os, signal, tsbridge
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.environ["APP_SECRET"] = "x"
        os.set_inheritable(os.open("app-file", os.O_CREAT), True)
        tsbridge.submit({site.gate()!r})
    """
    python(site, "-c", script)
    site.reach(1, "running")
    for process in site.processes("server") + site.processes("client") + site.processes("worker"):
        assert "APP_SECRET" not in process.environ()
        assert not [file for file in process.open_files() if "app-file" in file.path]
    site.release()
    assert site.wait(1).state == "succeeded"


def test_the_video_example(site):
    site.program("ffmpeg", 'cp "$4" "$5"')
    site.cli("queue", "video", "--slots", 2)
    (site.dir / "a; b.mov").write_text("film")
    assert python(site, ROOT / "examples/convert_video.py", "a; b.mov").stdout == "ready\n"
    assert site.lines("a; b.web.mp4") == ["film"]


def test_the_mailing_example(site):
    site.program("sendmail", "cat > sent")
    assert "Run 1 will send it" in python(site, ROOT / "examples/timed_mailing.py", "+1h", "readers@example.org").stdout
    assert not os.path.exists(site.dir / "sent")
    site.cli("tick", shift=3601)
    until(lambda: "To: readers@example.org" in site.lines("sent"))


def test_the_mailing_example_sends_each_of_two_mailings_to_one_address_once(site):
    site.program("sendmail", "cat >> sent")
    said = [python(site, ROOT / "examples/timed_mailing.py", when, "a@example.org") for when in ("+1h", "+48h", "+1h")]
    assert ["scheduled already" in each.stdout for each in said] == [False, False, True]
    for run, hours in ((1, 1), (2, 48)):
        site.cli("tick", shift=hours * 3600 + 1)
        assert site.wait(run).state == "succeeded"
    assert site.lines("sent").count("To: a@example.org") == 2


def test_importing_the_package_or_one_of_its_modules_does_not_load_the_api(site):
    script = "import sys; from tsbridge import errors, runner; print('tsbridge.api' in sys.modules)"
    assert python(site, "-c", script).stdout == "False\n"


def test_help_and_completion_find_the_functions():
    assert {"submit", "Bridge"} <= set(dir(tsbridge))
