import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller
from harness import until
from servers import free_port

DAY = 86400


@pytest.fixture
def web():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if server.status == 200:
                server.heard.append((self.path, body))
            self.send_response(server.status)
            self.end_headers()

        do_POST = do_GET

        def log_message(self, *arguments):
            return

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.heard, server.address = 200, [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def play(site, codes):
    for code in codes:
        site.wait(site.api.run("job", env={"CODE": code}))


def test_a_failure_alerts_with_the_facts(site):
    site.listen()
    site.define("job", "echo the cause; exit 3")
    site.wait(site.api.run("job"))
    (alert,) = site.alerts()
    assert (alert["job"], alert["run"], alert["exit_code"], alert["output"]) == ("job", 1, 3, "the cause\n")
    assert alert["host"] in alert["title"]
    assert alert["duration"] >= 0
    assert [row["delivery"] for row in site.json("alerts")] == ["delivered"]


def test_without_a_channel_the_tick_prints_an_alert_once(site):
    site.wait(site.submit("echo the cause; exit 3"))
    printed = site.tick().stdout
    assert ("failed with exit code 3" in printed, "the cause" in printed, site.tick().stdout) == (True, True, "")


def test_repeats_fold_into_a_reminder_and_recovery_is_told_once(site):
    site.listen()
    site.define("job", "exit $CODE")
    play(site, "1111")
    site.cli("tick", shift=DAY - 60)
    assert len(site.alerts()) == 1
    site.cli("tick", shift=DAY + 60)
    play(site, "100")
    assert [(alert["kind"], alert["count"]) for alert in site.alerts()] == [
        ("failure", 1),
        ("reminder", 4),
        ("recovery", 5),
    ]


@pytest.mark.parametrize(
    ("options", "command", "runs"),
    [
        ({"alert_after": 2}, "exit $CODE", [4, 5]),
        ({"alert": "always"}, "exit $CODE", [1, 2, 3, 4, 5]),
        ({"alert": "never"}, "exit $CODE", []),
        ({"alert": "output"}, "test $CODE = 0 || echo said", [1, 3, 4]),
        ({"alert": "output"}, "exit $CODE", [1, 2, 3, 5]),
    ],
)
def test_when_a_job_alerts(lite, options, command, runs):
    lite.listen()
    lite.define("job", command, **options)
    play(lite, "10110")
    assert [alert["run"] for alert in lite.alerts()] == runs


def test_many_failing_one_offs_make_a_summary(site):
    site.listen()
    site.api.submit_many(["false"] * 100)
    site.drain()
    assert [(alert["kind"], alert["count"]) for alert in site.alerts()] == [
        ("failure", 1),
        ("failure", 2),
        ("failure", 3),
        ("summary", 97),
    ]


def test_a_job_chooses_its_channels_and_a_hung_one_holds_up_nothing(lite):
    lite.apply(f"""
        channels.hung.command = "sleep 999"
        channels.file.command = "cat >> {lite.dir}/alerts"
        channels.other.command = "touch {lite.dir}/other"
    """)
    for _ in range(2):
        lite.wait(lite.submit("false", channels=["hung", "file"]))
    assert len(lite.alerts()) == 2
    assert {(row["channel"], row["delivery"]) for row in lite.json("alerts")} == {
        ("hung", "pending"),
        ("file", "delivered"),
    }


def test_mail_goes_through_sendmail_and_output_stays_in_the_body(lite):
    lite.program("sendmail", f'cat > "{lite.dir}/draft"; mv "{lite.dir}/draft" "{lite.dir}/mail"')
    lite.apply('channels.ops.mail = "ops@example.org, root"')
    lite.wait(lite.submit("printf '.\\nBcc: x@example.org\\n\\303\\251%02000d' 0; false"))
    until((lite.dir / "mail").exists)
    mail = email.message_from_bytes((lite.dir / "mail").read_bytes(), policy=email.policy.default)
    assert (mail["To"], mail["Bcc"], "failed with exit code 1" in mail["Subject"]) == (
        "ops@example.org, root",
        None,
        True,
    )
    assert "0" * 1900 in mail.get_content()


def test_a_url_channel_speaks_smtp(lite):
    class Inbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(envelope)
            return "250 OK"

    server = Controller(inbox := Inbox(), hostname="127.0.0.1", port=free_port())
    server.start()
    try:
        lite.apply(f'channels.ops.url = "mailto://127.0.0.1:{server.port}?from=ts@example.org&to=ops@example.org"')
        lite.wait(lite.submit("echo '<b>cause</b>'; false"))
        (envelope,) = until(lambda: inbox)
    finally:
        server.stop()
    mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert envelope.rcpt_tos == ["ops@example.org"]
    assert (mail.get_content_type(), "<b>cause</b>" in mail.get_content()) == ("text/plain", True)


def test_a_webhook_that_was_down_gets_the_alert_from_a_later_tick_and_its_url_stays_secret(site, web):
    web.status = 503
    said = [site.apply(f'channels.hook.url = "json://{web.address}/hunter2"')]
    site.wait(site.submit("false"))
    until(lambda: site.json("alerts")[0]["delivery"] == "retrying")
    said += [site.tick(), site.cli("status"), site.cli("alerts"), site.cli("export"), site.cli("doctor", code=1)]
    said += [site.cli("alerts", "--test", code=1), site.apply(said[4].stdout, "--prune")]
    assert ("has not taken" in said[1].stdout, "has not taken" in said[2].stdout) == (True, True)
    assert "hunter2" not in str([(done.stdout, done.stderr) for done in said])
    web.status = 200
    site.cli("tick", shift=600)
    ((path, body),) = until(lambda: web.heard)
    assert (path, "failed" in json.loads(body)["title"]) == ("/hunter2", True)
    assert site.cli("alerts", "--test").stdout == "hook: sent\n"


def test_the_heartbeat_follows_only_a_healthy_tick(lite, web):
    lite.listen()
    lite.apply(f'settings.heartbeat = "http://{web.address}/hunter2"')
    lite.tick()
    lite.submit("true", at="+1h")
    lite.cli("tick", shift=3601, env={"TSBRIDGE_TS": "/no/ts"}, code=1)
    assert len(web.heard) == 1
    web.status = 500
    lite.cli("tick", shift=3602)
    assert lite.alerts()[-1]["title"].endswith("the heartbeat failed: 500")


def test_a_growing_backlog_alerts(lite):
    lite.listen()
    lite.define("job", lite.gate(), cron="* * * * *")
    for step in range(1, 9):
        lite.cli("tick", shift=step * 610)
    assert [alert["title"].partition(": ")[2] for alert in lite.alerts()] == [
        "the backlog of the queue default keeps growing"
    ]


def test_more_and_more_jobs_that_keep_up_are_no_backlog(lite):
    lite.listen()
    for step in range(1, 8):
        lite.define(f"job{step}", "true", cron="* * * * *")
        lite.cli("tick", shift=step * 610)
        lite.drain()
    assert lite.alerts() == []
