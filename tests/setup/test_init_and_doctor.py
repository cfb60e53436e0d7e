"""init and doctor."""

import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support import servers
from tests.support.harness import until
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.runner import wakeup
from tsbridge.setup import round_trip


def findings(site, **options):
    return {finding["subject"]: finding for finding in site.json("doctor", code=None, **options)}


def failed(site, **options):
    return {subject for subject, finding in findings(site, **options).items() if not finding["ok"]}


def saved(site):
    return json.loads((site.home / "settings.json").read_text())["env"]


@pytest.fixture
def proxy():
    """Answers every request itself, and notes what was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.asked.append(self.path)
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def systemd_site(make_site, tmp_path):
    site = make_site(home=tmp_path / "a b%c'd\"$e\\f" / "home")
    site.env["XDG_CONFIG_HOME"] = str(site.dir / "config")
    site.units = site.dir / "config/systemd/user"
    site.program("systemctl", f'echo "$@" >> "{site.dir}/calls"')
    site.program("loginctl", "echo no")
    return site


def test_init_leaves_a_waiter_and_remove_dismisses_it_and_names_the_jobs(make_site):
    site = make_site()
    site.cli("init")
    until(lambda: site.processes("waiter"))
    said = site.apply("""
        jobs.nightly = { command = "true", cron = "@yearly" }
        jobs.off = { command = "true", cron = "@yearly", enabled = false }
        jobs.asked.command = "true"
    """).stderr
    assert "tsbridge init" not in said
    assert "1 job will no longer run: nightly." in site.cli("init", "--remove").stderr
    assert site.crontab.read_text() == ""
    until(lambda: not site.processes())


def test_remove_makes_no_home(make_site):
    site = make_site()
    assert site.cli("init", "--remove").stderr == "Your crontab has no tick.\n"
    assert not site.home.exists()


def test_init_says_when_alerts_reach_nobody(rig, monkeypatch):
    monkeypatch.setattr(wakeup, "replace_waiter", lambda home: None)
    monkeypatch.setattr(shutil, "which", lambda name, **options: None)
    assert "Alerts reach nobody" in rig.api.init(crontab=False).warnings[0]
    rig.api.apply_text('channels.c.command = "cat"')
    assert rig.api.init(crontab=False).warnings == []


def test_saved_variables_stay_until_they_are_given_empty(make_site):
    site = make_site()
    given = {"SSL_CERT_FILE": "/etc/ours.pem", "PGPASSWORD": "hunter2", "OTHER": "x"}
    said = site.cli("init", "--no-crontab", env=given).stderr
    assert "PGPASSWORD" in said and "hunter2" not in said
    site.cli("init", "--no-crontab", env={"SSL_CERT_FILE": ""})
    site.apply("queues.q.slots = 1", env={"PGPASSWORD": "for another database"})
    assert {name: saved(site).get(name) for name in given} == {
        "SSL_CERT_FILE": None,
        "PGPASSWORD": "hunter2",
        "OTHER": None,
    }


def test_real_alerts_go_through_the_proxy_that_init_saw_and_jobs_do_not_get_it(make_site, proxy):
    site = make_site()
    site.env = {name: value for name, value in site.env.items() if not name.lower().endswith("_proxy")}
    site.cli("init", "--no-crontab", env={"http_proxy": proxy.url})
    site.apply(f'channels.c.webhook = "{proxy.url}/hook"')
    assert site.api.output(site.wait(site.submit('echo "[$http_proxy]"; false')).id) == b"[]\n"
    assert until(lambda: proxy.asked) == [f"{proxy.url}/hook"]  # Only a proxy is given the whole URL.


def test_work_runs_with_the_password_that_init_saw(make_site, server_of):
    url = server_of("postgresql").new_url().replace(":" + servers.PASSWORD.replace("@", "%40"), "")
    site = make_site(db=url)
    password = {"PGPASSWORD": servers.PASSWORD}
    site.cli("init", "--no-crontab", env=password)
    site.tick()
    site.cli("submit", "--wait", "true")
    site.cli("submit", "--wait", "true", env={"PGPASSWORD": "for another database"})
    assert findings(site)["hook"]["ok"]

    # An `init` mends a saved password that is no longer right.
    home = Home(str(site.home))
    home.open()
    home.save(env=saved(site) | {"PGPASSWORD": "outdated"})
    site.cli("init", "--no-crontab", env=password)
    site.cli("submit", "--wait", "true")

    # The caller can reach the database, but the background process cannot: doctor must see that.
    home.save(env={"PATH": saved(site)["PATH"]})
    site.settle()
    found = findings(site, env=password)
    assert not found["hook"]["ok"]
    assert "password" in found["hook"]["message"]
    assert "password" in found["last error"]["message"]


def test_a_timer_takes_the_place_of_the_crontab_line_until_it_is_removed(systemd_site):
    site = systemd_site
    site.cli("init")
    assert "loginctl enable-linger" in site.cli("init", "--systemd").stderr
    (timer,) = site.units.glob("*.timer")
    assert site.lines("calls") == ["--user daemon-reload", f"--user enable --now {timer.name}"]
    assert "lingering is off" in findings(site)["timer"]["message"]
    site.program("loginctl", "echo yes")
    said = site.cli("init").stderr
    assert "systemd already calls the tick" in said and "lingering" not in said
    assert site.crontab.read_text() == ""
    site.cli("init", "--remove")
    assert f"--user disable --now {timer.name}" in site.lines("calls")
    assert list(site.units.iterdir()) == []


def test_systemd_accepts_the_units(systemd_site, need):
    need(shutil.which("systemd-analyze"), "systemd-analyze")
    site = systemd_site
    site.cli("init", "--systemd")
    units = sorted(site.units.iterdir())
    assert "\nKillMode=process\n" in units[0].read_text()
    env = site.env | {"XDG_RUNTIME_DIR": str(site.dir)}
    verified = subprocess.run(["systemd-analyze", "--user", "verify", *units], env=env, capture_output=True, text=True)
    assert verified.returncode == 0
    assert "tsbridge-" not in verified.stdout + verified.stderr


def test_a_timer_that_systemd_refuses_leaves_the_crontab_line_and_no_units(systemd_site):
    site = systemd_site
    site.cli("init")
    site.program("systemctl", "echo 'Failed to connect to bus' >&2; exit 1")
    assert "Failed to connect to bus" in site.cli("init", "--systemd", code=1).stderr
    assert list(site.units.iterdir()) == []
    assert " tick" in site.crontab.read_text()


def test_doctor_finds_each_fault_and_passes_once_they_are_mended(site):
    site.apply(f"""
        channels.c.command = "notify"
        jobs.a.command = "{site.dir}/bin/tool"
        jobs.b = {{ command = "true", cwd = "place" }}
    """)
    site.home.chmod(0o755)
    assert failed(site) == {"permissions", "crontab", "tick", "channel c", "job a", "job b", "health"}
    site.home.chmod(0o700)
    site.program("notify", "true")
    site.program("tool", "true")
    (site.dir / "place").mkdir()
    site.cli("init")
    site.tick()
    before = site.json("status")
    assert "ok    hook: a round trip" in site.cli("doctor").stdout
    assert (site.runs(), site.json("alerts"), site.quiet(), site.processes("server")) == ([], [], [], [])
    after = site.json("status")
    assert (after["queues"], after["one_offs"]) == (before["queues"], before["one_offs"])


def test_doctor_gives_the_verdict_of_status_and_shows_the_last_error(site):
    site.listen()
    site.cli("init")
    site.define("job", "false")
    site.wait(site.api.run("job"))
    Home(str(site.home)).log_error("Traceback (most recent call last):\n  ...\nKeyError: 'x'\n")
    site.cli("pause", "--all")
    found = findings(site)
    assert found["health"] == {"subject": "health", "ok": False, "message": "1 job is failing: job."}
    assert "KeyError: 'x'" in found["last error"]["message"]
    assert found["hook"]["ok"]


def test_the_round_trip_is_not_made_by_the_caller(site, monkeypatch):
    monkeypatch.setattr(round_trip, "PATIENCE", 0.2)
    site.settle()
    wakeup.dismiss_waiter(str(site.home))
    wakeup.note_tick(str(site.home))
    home = Home(str(site.home))
    with pytest.raises(Unavailable, match="the background process did not answer"):
        round_trip.check(home)
    assert site.runs() == []


def test_doctor_notices_a_hook_that_cannot_run(site, monkeypatch):
    monkeypatch.setattr(round_trip, "HOOK_PATIENCE", 0.2)
    home = Home(str(site.home))
    home.open()
    (site.home / "bin/on_finish").chmod(0o600)
    with pytest.raises(Unavailable, match="did not run the hook"):
        round_trip.check(home)


def test_doctor_fails_as_soon_as_the_tick_is_removed(site):
    site.cli("init")
    site.tick()
    site.cli("init", "--remove")
    assert "FAIL  crontab" in site.cli("doctor", code=1).stdout
