"""Alerts on their way out: real channels, and mocks of the services behind them."""

import base64
import email
import email.policy
import email.utils
import json
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller

from tests.support.harness import PATIENCE, until
from tests.support.servers import free_port
from tsbridge.db.alert_models import AlertKind
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.jobs.channels import parse_channel, parse_settings
from tsbridge.monitor.alerts import channels, chat, heartbeat, messages, outbox, push, send
from tsbridge.monitor.alerts import web as requests


@pytest.fixture
def web():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status = 200 if self.path == "/moved" else server.status
            server.requests += 1
            if status == 200:
                server.headers = self.headers
                server.heard.append((self.path, body))
            self.send_response(status)
            self.send_header("Location", "/moved")
            if server.retry_after:
                self.send_header("Retry-After", server.retry_after)
            self.end_headers()
            self.wfile.write(server.answer)

        do_POST = do_GET

        def log_message(self, *arguments):
            return

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.heard, server.address = 200, [], f"127.0.0.1:{server.server_port}"
        server.answer, server.retry_after, server.requests = b"OK", None, 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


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


def test_a_job_chooses_its_channels_and_a_hung_one_holds_up_nothing(site):
    site.api.apply_text(f"""
        channels.hung.command = "sleep 999"
        channels.file.command = "cat >> {site.dir}/alerts"
        channels.other.command = "touch {site.dir}/other"
    """)
    for _ in range(2):
        site.wait(site.submit("false", channels=["hung", "file"]))
    assert len(site.alerts()) == 2
    assert {(row.channel, row.delivery) for row in site.api.alerts()} == {("hung", "pending"), ("file", "delivered")}


def test_mail_goes_through_sendmail_and_output_stays_in_the_body(site):
    site.program("sendmail", f'cat > "{site.dir}/draft"; mv "{site.dir}/draft" "{site.dir}/mail"')
    site.apply('channels.ops.mail = "ops@example.org, root"')
    site.wait(site.submit("printf '.\\nBcc: x@example.org\\n\\303\\251%02000d' 0; false"))
    until((site.dir / "mail").exists)
    mail = email.message_from_bytes((site.dir / "mail").read_bytes(), policy=email.policy.default)
    assert (mail["To"], mail["Bcc"], "failed with exit code 1" in mail["Subject"]) == (
        "ops@example.org, root",
        None,
        True,
    )
    assert "0" * 1900 in mail.get_content()


def test_a_url_channel_speaks_smtp(site):
    class Inbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(envelope)
            return "250 OK"

    server = Controller(inbox := Inbox(), hostname="127.0.0.1", port=free_port(), ready_timeout=PATIENCE)
    server.start()
    try:
        url = f"mailto://127.0.0.1:{server.port}?from=ts@example.org&to=ops@example.org"
        site.api.apply_text(f'channels.ops.url = "{url}"')
        site.wait(site.submit("echo '<b>cause</b>'; false"))
        (envelope,) = until(lambda: inbox)
    finally:
        server.stop()
    mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert envelope.rcpt_tos == ["ops@example.org"]
    assert (mail.get_content_type(), "<b>cause</b>" in mail.get_content()) == ("text/plain", True)


def test_a_service_that_was_down_gets_the_alert_from_a_later_tick_and_its_url_stays_secret(site, web):
    web.status = 503
    said = [site.apply(f'channels.hook.url = "json://{web.address}/hunter2"')]
    site.wait(site.submit("false"))
    until(lambda: site.api.alerts()[0].delivery == "retrying")
    said += [site.tick(), site.cli("status"), site.cli("alerts"), site.cli("export"), site.cli("doctor", code=1)]
    said += [site.cli("alerts", "--test", code=1), site.apply(said[4].stdout, "--prune")]
    assert ("has not taken" in said[1].stdout, "has not taken" in said[2].stdout) == (True, True)
    assert "hunter2" not in str([(done.stdout, done.stderr) for done in said])
    web.status = 200
    site.cli("tick", shift=600)
    ((path, body),) = until(lambda: web.heard)
    assert (path, "failed" in json.loads(body)["title"]) == ("/hunter2", True)
    assert site.cli("alerts", "--test").stdout == "hook: sent\n"


def test_the_heartbeat_follows_only_a_healthy_tick(site, web):
    site.listen()
    site.api.apply_text(f'settings.heartbeat = "http://{web.address}/hunter2"')
    site.tick()
    site.submit("true", at="+1h")
    site.settle()  # the background process still has a ts, and would clear the queue's error
    site.cli("tick", shift=3601, env={"TSBRIDGE_TS": "/no/ts"}, code=1)
    assert len(web.heard) == 1
    web.status = 500
    site.cli("tick", shift=3602)
    assert site.alerts()[-1]["title"].endswith("the heartbeat failed: 500")


def test_a_webhook_gets_the_json_with_its_url_from_a_file(site, web):
    (site.dir / "hook.url").write_text(f"http://ops:p%40ss@{web.address}/hunter2\n")
    site.apply('channels.hook.webhook_file = "hook.url"')
    run = site.wait(site.submit("echo the cause; exit 3"))
    ((path, body),) = until(lambda: web.heard)
    alert = json.loads(body)
    assert (path, alert["kind"], alert["run"], alert["output"]) == ("/hunter2", "failure", run.id, "the cause\n")
    assert web.headers["Content-Type"] == "application/json"
    assert web.headers["Authorization"] == "Basic " + base64.b64encode(b"ops:p@ss").decode()
    assert f'webhook_file = "{site.dir}/hook.url"' in site.cli("export").stdout


def test_a_test_alert_takes_the_way_of_real_ones_and_is_not_tried_again(site):
    site.api.apply_text(f"""
        channels.bad.command = "echo no such room >&2; exit 7"
        channels.good.command = 'echo "$FROM_CALLER" > {site.dir}/seen; cat > {site.dir}/alert'
    """)
    said = site.cli("alerts", "--test", env={"FROM_CALLER": "leaked"}, code=1).stdout
    assert said == "bad: the command exited with 7: no such room\ngood: sent\n"
    assert site.lines("seen") == [""]
    assert len(json.loads(site.lines("alert")[0])["body"]) > messages.TAIL
    assert [row.delivery for row in site.api.alerts()] == ["delivered", "failed"]
    assert not any("has not taken" in problem for problem in site.api.status().problems)


def test_with_no_channel_and_no_sendmail_alerts_go_to_the_system_log_and_status_says_so(rig, monkeypatch):
    monkeypatch.setattr(channels, "has_sendmail", lambda home: False)
    run = rig.api.submit("false")
    rig.cycle()
    rig.finish(run, 3, b"the cause")
    rig.tick()
    assert "failed with exit code 3" in (rig.dir / "syslog").read_text()
    assert "Alerts reach nobody" in rig.api.status().warnings[0]


def test_an_alert_whose_sending_raises_holds_up_no_other_and_spoils_the_verdict(rig, monkeypatch):
    def send_some(home, channel, payload):
        if payload.body == "awkward":
            raise ValueError("https://hunter2")

    monkeypatch.setattr(channels, "send", send_some)
    rig.api.apply_text('channels.ops.command = "true"')
    with rig.session() as host:
        for body in ("awkward", "plain"):
            outbox.post(host, rig.now, messages.plain(host.name, rig.now, AlertKind.TROUBLE, "title", body))
    send.deliver(rig.home, "ops")
    assert [alert.error for alert in rig.api.alerts()] == [None, "sending it raised ValueError"]
    assert "The channel ops has not taken 1 alert. See `tsbridge alerts`." in rig.api.status().problems


def test_a_crash_that_comes_back_between_healthy_ticks_alerts_once_an_hour(rig):
    rig.api.apply_text(f"channels.file.command = 'cat >> {rig.dir}/alerts'")
    for wait in (0, 60, 60, 3600):
        rig.tick(rig.now + wait)
        with pytest.raises(Unavailable), send.alert_on_crash(rig.home):
            raise Unavailable("the database cannot be used")
    assert len((rig.dir / "alerts").read_text().splitlines()) == 2


def test_a_webhook_that_redirects_has_not_taken_the_alert(web):
    web.status = 302
    with pytest.raises(Unavailable, match="302"):
        requests.post_json(f"http://{web.address}/in", b"{}", PATIENCE)
    assert web.heard == []


def test_a_heartbeat_sends_its_password_as_basic_authentication(web, tmp_path):
    (tmp_path / "url").write_text(f"http://user:pw@{web.address}/ping")
    heartbeat.beat({"heartbeat_file": str(tmp_path / "url")})
    assert (web.heard, web.headers["Authorization"]) == ([("/ping", b"")], "Basic dXNlcjpwdw==")


def test_a_password_does_not_follow_a_redirect(web):
    web.status = 302
    heartbeat.beat({"heartbeat": f"http://user:pw@{web.address}/ping"})
    assert (web.heard, web.headers["Authorization"]) == ([("/moved", b"")], None)


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), ("hunter2", "must be an http or https URL")])
def test_a_bad_url_file_is_named_and_its_content_is_not(tmp_path, content, cause):
    if content:
        (tmp_path / "url").write_text(content)
    with pytest.raises(Unavailable, match=f"heartbeat_file: .*{tmp_path}/url.*{cause}") as raised:
        heartbeat.beat({"heartbeat_file": str(tmp_path / "url")})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("parse", "table", "cause"),
    [
        (parse_channel, {"url": "http://host/hunter2"}, "use `webhook`"),
        (parse_channel, {"url": "HTTPS://host/hunter2"}, "use `webhook`"),
        (parse_channel, {"webhook": "ntfy://hunter2"}, "http or https"),
        (parse_channel, {"webhook": "https://user:hunter2/x@host/"}, "bad host or port"),
        (parse_channel, {"webhook": "https://host/hunter2", "webhook_file": "x"}, "exactly one of"),
        (parse_channel, {"mail": "root", "mail_from": "root"}, "one mail address"),
        (parse_channel, {"mail": "root", "mail_from": "a@example.org\nBcc: b@example.org"}, "one mail address"),
        (parse_channel, {"command": "true", "mail_from": "a@example.org"}, "needs `mail`"),
        (parse_settings, {"heartbeat": "https://host/hunter2", "heartbeat_file": "x"}, "both"),
    ],
)
def test_a_url_that_cannot_work_is_refused_without_being_shown(parse, table, cause):
    with pytest.raises(InvalidInput, match=cause) as raised:
        parse(table)
    assert "hunter2" not in str(raised.value)


def test_the_web_address_that_a_service_hands_out_is_an_apprise_url():
    url = f"https://discord.com/api/webhooks/{'1' * 18}/{'a' * 64}"
    assert parse_channel({"url": url}).url == url


@pytest.mark.parametrize("output", ["plain words ", "<&>*_`[", "语言"])
@pytest.mark.parametrize(
    ("url", "field", "limit"),
    [
        (f"discord://{'1' * 18}/{'a' * 64}", "content", 2000),
        (f"pover://{'u' * 30}@{'a' * 30}", "message", 1024),
        (f"tgram://123456789:{'a' * 35}/12345", "text", 4096),
        (f"twilio://AC{'a' * 32}:{'b' * 32}@15551230000/15551231111", "Body", 160),
    ],
)
def test_an_alert_fits_its_service_and_keeps_its_end(monkeypatch, url, field, limit, output):
    sent = []

    def request(session, method, url, data=None, **options):
        sent.append(json.loads(data) if isinstance(data, str | bytes) else data)
        return SimpleNamespace(status_code=200, content=b"{}", text="{}", headers={})

    monkeypatch.setattr("requests.Session.request", request)  # so nothing leaves this process
    alert = replace(messages.test("db1", 0), body=f"Job: etl\n{output * 2000}\nthe cause")
    push.notify(url, alert, 5)
    (text,) = [each[field] for each in sent]
    assert limit / 5 < len(text) <= limit
    assert "Job: etl" in text
    assert "the cause" in text


@pytest.mark.parametrize(("answer", "cause"), [(b"OK (not found)", "no such check"), (b"OK (rate limited)", "ignored")])
def test_a_heartbeat_that_the_monitor_ignores_has_failed(site, web, answer, cause):
    web.answer = answer
    site.listen()
    site.api.apply_text(f'settings.heartbeat = "http://{web.address}/ping"')
    site.tick()
    assert cause in site.alerts()[-1]["title"]


@pytest.mark.parametrize(
    ("key", "sender", "options"),
    [("", None, ""), (', mail_from = "ts@example.org"', "tsbridge <ts@example.org>", " -f ts@example.org")],
)
def test_the_sender_is_the_channels_or_is_left_to_sendmail(site, key, sender, options):
    site.program("sendmail", f'echo "$*" > "{site.dir}/options"; cat > "{site.dir}/mail"')
    site.apply(f'channels.ops = {{ mail = "ops@example.org"{key} }}')
    site.cli("alerts", "--test")
    assert email.message_from_bytes((site.dir / "mail").read_bytes())["From"] == sender
    assert site.lines("options") == [f"-oi -t{options}"]


AWKWARD = replace(messages.test("db1", 0), body=f"Job: etl\n{'````<!channel> @everyone ' * 900}\nthe cause")


def test_slack_gets_plain_text():
    message = chat.message_for("https://hooks.slack.com/services/T0/B0/x", AWKWARD)
    assert (message["mrkdwn"], "<" in message["text"], "&lt;!channel&gt;" in message["text"]) == (False, False, True)
    assert message["text"].startswith(AWKWARD.title)
    assert "the cause" in message["text"]


@pytest.mark.parametrize("start", ["discord.com/api", "discordapp.com/api", "canary.discord.com/api/v10"])
def test_discord_gets_one_code_block_that_fits(start):
    message = chat.message_for(f"https://{start}/webhooks/1/x", AWKWARD)
    before, text, after = message["content"].split("```")
    assert (before, after, message["allowed_mentions"]) == ("", "", {"parse": []})
    assert (AWKWARD.title in text, "the cause" in text, len(message["content"]) <= 2000) == (True, True, True)


def test_a_chat_message_is_posted_in_place_of_the_json(rig, web, monkeypatch):
    monkeypatch.setattr(chat, "SLACK", f"http://{web.address}/services/")
    for path in ("services/x", "other"):
        channels.send(rig.home, parse_channel({"webhook": f"http://{web.address}/{path}"}), AWKWARD)
    assert [set(json.loads(body)) for _, body in web.heard] == [{"text", "mrkdwn"}, set(vars(AWKWARD))]


@pytest.mark.parametrize("form", [str, lambda seconds: email.utils.formatdate(time.time() + seconds, usegmt=True)])
def test_a_webhook_rests_for_as_long_as_it_asks(rig, web, form):
    web.status, web.retry_after = 429, form(630)
    rig.channel("hook")
    rig.api.apply_text(f'channels.hook.webhook = "http://{web.address}/in"')
    for _ in range(10):
        for run in [rig.api.submit("false", alert="always") for _ in range(3)]:
            rig.finish(run, 1)
        rig.tick(rig.now + 60)
    assert web.requests == 1
    assert "has not taken 30 alerts" in str(rig.api.status().problems)
    assert "has not taken this alert yet" in rig.printed
    web.status = 200
    rig.tick(rig.now + 100)
    assert (web.requests, len(web.heard)) == (31, 30)


@pytest.mark.parametrize("header", ["nan", "-5", "soon", "1e400", "Thu, 01 Jan 99999 00:00:00 GMT"])
def test_no_retry_after_stops_a_channel_for_good(rig, web, header):
    web.status, web.retry_after = 429, header
    rig.channel("hook")
    rig.api.apply_text(f'channels.hook.webhook = "http://{web.address}/in"')
    rig.finish(rig.api.submit("false"), 1)
    rig.tick()
    web.status = 200
    rig.tick(rig.now + 24 * 3600)
    assert web.heard


@pytest.mark.parametrize("url", ["mmost://{}/token", "discord://" + "1" * 18 + "/" + "a" * 64, "slack://T1/B2/c3"])
def test_output_mentions_nobody_through_apprise(monkeypatch, url):
    sent = []

    def request(session, method, url, data=None, **options):
        sent.append(json.dumps(json.loads(data), ensure_ascii=False))
        return SimpleNamespace(status_code=200, content=b"ok", text="ok", headers={})

    monkeypatch.setattr("requests.Session.request", request)  # so nothing leaves this process
    push.notify(url.format("127.0.0.1"), replace(AWKWARD, title="@here", body="<@123> @ann " + AWKWARD.body), 5)
    (text,) = sent
    assert [each for each in ("@here", "@ann", "@123", "@everyone", "<!channel>") if each in text] == []
    assert "the cause" in text
    assert text.count("```") == (0 if url.startswith("slack") else 2)


def test_discord_is_asked_whether_it_took_the_message(rig, web, monkeypatch):
    monkeypatch.setattr(chat, "DISCORD", f"http://{web.address}/api/")
    channels.send(rig.home, parse_channel({"webhook": f"http://{web.address}/api/1?thread_id=7&wait=false"}), AWKWARD)
    assert web.heard[0][0] == "/api/1?thread_id=7&wait=true"


def test_mattermost_gets_a_text_beside_the_json(rig, web):
    channels.send(rig.home, parse_channel({"webhook": f"http://{web.address}/hooks/{'a1' * 13}"}), AWKWARD)
    message = json.loads(web.heard[0][1])
    before, text, after = message.pop("text").split("```")
    assert (before, after, "the cause" in text, "@everyone" in text) == ("", "", True, False)
    assert message == vars(AWKWARD)


def test_another_url_need_not_rest(rig, web):
    web.status, web.retry_after = 429, "600"
    with pytest.raises(Unavailable, match="429"):
        channels.send(rig.home, parse_channel({"webhook": f"http://{web.address}/old"}), AWKWARD)
    web.status = 200
    channels.send(rig.home, parse_channel({"webhook": f"http://{web.address}/new"}), replace(AWKWARD, kind="failure"))
    assert [path for path, _ in web.heard] == ["/new"]
