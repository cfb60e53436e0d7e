"""Hosts on which what the tick starts cannot live, or what it prints is not mailed."""

import email
import email.policy
import json
import os
import subprocess

import pytest

from tests.monitor.alerts.test_channels import web  # noqa: F401
from tests.setup.test_init_and_doctor import (
    findings,
    systemd_site,  # noqa: F401
)
from tests.support.harness import COMMAND, until
from tsbridge.db.alert_models import AlertKind
from tsbridge.home import account
from tsbridge.monitor.alerts import messages, outbox


@pytest.fixture
def beats(site, web):  # noqa: F811
    site.api.apply_text(f'settings.heartbeat = "http://{web.address}/"')
    return web.heard


def raise_alert(site, title):
    with site.session() as host:
        outbox.post(host, 1e9, messages.plain(host.name, 1e9, AlertKind.TROUBLE, title, "the body"))


def titles(site):
    return [json.loads(line)["title"].partition(": ")[2] for line in site.lines("alerts")]


def killed_tick(site, **options):
    done = site.cli("tick", **options)
    site.reboot()
    return done


def listen_only_to_ticks(site):
    """A background process dies as it calls this channel, and so is never quicker than the kill."""
    caller = 'caller=$(cut -d" " -f4 /proc/$PPID/stat)'  # the parent of timeout
    script = f"{caller}; grep -qzx background /proc/$caller/cmdline && kill -9 $caller && exit"
    program = site.program("notify", f'{script}\ncat >> "{site.dir}/alerts"')
    site.api.apply_text(f'channels.file.command = ["{program}"]')


def test_where_jobs_are_killed_alerts_arrive_and_the_heartbeat_stops_until_that_is_mended(site, beats):
    listen_only_to_ticks(site)
    site.define("job", site.gate(), cron="* * * * *")
    site.cli("tick", shift=60)
    until(lambda: site.lines("gate.pids"))
    site.reboot()
    killed_tick(site, shift=120)
    for minute in range(3, 7):
        assert "KillUserProcesses" in killed_tick(site, shift=60 * minute, code=1).stderr
    assert len(beats) == 2
    assert titles(site).count("no job can run") == 1
    assert any("lost" in title for title in titles(site))
    assert "KillMode=process" in findings(site)["background"]["message"]

    site.listen()
    site.release()
    site.cli("tick", shift=420, code=1)
    site.cli("tick", shift=480)
    assert len(beats) == 3


def test_the_heartbeat_stops_also_with_no_channel_and_nothing_due(site, beats):
    for minute, code in enumerate([0, 0, 1, 1]):
        killed_tick(site, shift=60 * minute, code=code)
    assert len(beats) == 2
    assert "KillUserProcesses" in site.cli("init", "--no-crontab").stderr


def test_a_reboot_now_and_then_is_no_fault(site, beats):
    for minute in (0, 2, 4):
        killed_tick(site, shift=60 * minute)
        site.cli("tick", shift=60 * minute + 60)
    assert len(beats) == 6


def test_a_tick_sends_what_the_last_one_left_untried_and_fails(site, beats):
    site.listen()
    site.tick()
    site.settle()
    (site.home / "bin/background").chmod(0o600)  # so that the next tick's process for the channel comes to nothing
    raise_alert(site, "stranded")
    site.tick(code=1)
    site.settle()
    (site.home / "bin/background").chmod(0o700)
    assert "this tick took its place" in site.tick(code=1).stderr
    site.settle()
    assert (titles(site).count("stranded"), len(beats)) == (1, 1)
    site.tick()
    assert len(beats) == 2


def test_a_damaged_list_of_handed_alerts_stops_no_tick(site):
    (site.home / "handed.json").write_text("{")
    site.tick()
    assert (site.home / "handed.json").read_text() == "{}"


def test_a_slow_channel_fails_no_tick(site, beats):
    site.api.apply_text(f"channels.slow.command = '{site.gate()}'")
    raise_alert(site, "slow")
    for minute in range(3):
        site.cli("tick", shift=60 * minute)
    assert (len(until(lambda: site.lines("gate.pids"))), len(beats)) == (1, 3)


def test_a_home_whose_programs_may_not_run_is_named_by_all(site, beats):
    site.listen()
    site.settle()
    for program in (site.home / "bin").iterdir():
        program.chmod(0o600)
    assert "noexec" in site.cli("init").stderr
    assert "noexec" in site.tick(code=1).stderr
    assert "noexec" in findings(site)["background"]["message"]
    assert (titles(site), beats) == (["no job can run"], [])


@pytest.mark.parametrize(
    ("config", "warns"),
    [
        ("#KillUserProcesses=no", False),
        ("#KillUserProcesses=yes", True),
        ("#KillUserProcesses=no\nKillUserProcesses = true", True),
        ("KillUserProcesses=yes\nKillUserProcesses=no\n#KillUserProcesses=yes", False),
    ],
)
def test_init_warns_of_logind_unless_a_timer_calls_the_tick(systemd_site, config, warns):  # noqa: F811
    systemd_site.program("systemd-analyze", f"echo '{config}'")
    assert ("KillUserProcesses" in systemd_site.cli("init").stderr) == warns
    assert "KillUserProcesses" not in systemd_site.cli("init", "--systemd").stderr


def test_under_a_timer_alerts_are_mailed_and_kept_until_sendmail_takes_them(systemd_site):  # noqa: F811
    site = systemd_site
    site.program("sendmail", "echo no spool >&2; exit 75")
    site.cli("init", "--systemd")
    for cause in ("first", "second"):
        site.wait(site.submit(f"echo {cause} cause; exit 3"))
    assert "no spool" in site.tick(code=1).stderr
    site.program("sendmail", f'cat >> "{site.dir}/mail"')
    site.tick()
    site.tick()
    mail = email.message_from_bytes((site.dir / "mail").read_bytes(), policy=email.policy.default)
    assert (mail["To"], "failed with exit code 3" in mail["Subject"]) == (account().pw_name, True)
    assert [mail.get_content().count(f"\n{cause} cause") for cause in ("first", "second")] == [1, 1]

    (site.dir / "mail").unlink()
    site.cli("init", "--remove")
    site.cli("init")
    raise_alert(site, "for cron to mail")
    assert "for cron to mail" in site.tick().stdout
    assert site.lines("mail") == []


@pytest.mark.parametrize("is_journal", [True, False])
def test_any_unit_whose_output_goes_to_the_journal_mails_its_alerts(site, is_journal):
    site.program("sendmail", f'cat >> "{site.dir}/mail"')
    raise_alert(site, "by a unit")
    with open(site.dir / "journal", "w") as journal:
        stream = os.stat(journal.name if is_journal else site.dir)
        env = site.env | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        subprocess.run([COMMAND, "tick"], env=env, stdout=journal, check=True)
    assert ("the body" in site.lines("mail")) == is_journal
