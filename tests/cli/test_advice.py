"""What someone who has never seen tsbridge is told."""

import re
import shlex
import subprocess

import pytest

from tsbridge.home import account
from tsbridge.text import printable, quoted

RUNBOOK = "See https://wiki.example/backup (tsbridge runs it)"


def facts(text):
    return dict(re.findall(r"^(\w+): +(.*)$", text, re.MULTILINE))


def test_an_alerts_commands_need_nothing_of_the_owners_environment(site):
    site.listen()
    site.cli("submit", "--wait", "--description", RUNBOOK, "--", "echo '`tsbridge show 9`'; exit 3", code=3)
    (alert,) = site.alerts()
    told = facts(alert["body"])
    assert (told["About"], told["User"]) == (RUNBOOK, account().pw_name)
    assert told["Command"] == "echo '`tsbridge show 9`'; exit 3"
    assert alert["body"].endswith("\nOutput:\n`tsbridge show 9`\n")
    sudo = ["sudo", "-u", told["User"], f"{told['Home']}/bin/tsbridge"]
    assert (shlex.split(told["Retry"]), "Resume" in told) == ([*sudo, "retry", "1"], False)
    shown = subprocess.check_output(shlex.split(told["Look"])[3:], env={}, cwd="/", text=True)
    assert facts(shown)["About"] == RUNBOOK


def test_a_chains_alert_says_how_to_resume(rig):
    rig.api.define("night", steps={"a": {"command": "true"}}, description=RUNBOOK)
    chain = rig.api.run("night")
    rig.finish(rig.running()[0], 3)
    told = facts(rig.alerts()[0]["body"])
    assert told["Resume"].endswith(f"/bin/tsbridge resume {chain}")
    assert told["About"] == RUNBOOK


def test_a_run_names_what_had_its_slot_for_most_of_its_wait(rig):
    for job in ("first", "backup", "brief", "report"):
        rig.api.define(job, "true")
    first, backup, brief, report = map(rig.api.run, ("first", "backup", "brief", "report"))
    one_off = rig.api.submit("true")
    rig.cycle()
    for run, seconds in ((first, 60), (backup, 2400), (brief, 120)):
        rig.tick(rig.now + seconds)
        rig.finish(run)
    assert rig.api.get(first).waited_for is None
    for late in map(rig.api.get, (report, one_off)):
        assert (late.waited_for, late.waited_behind) == (f"a slot in default, behind run {backup} (backup)", backup)


def test_show_says_what_a_run_waited_for_and_history_a_backfills_day(site):
    site.cli("add", "daily", "--cron", "0 0 * * *", "--tz", "Asia/Tokyo", "--", "true")
    site.cli("backfill", "daily", "--from", "2020-03-01", "--to", "2020-03-02")
    site.wait(2)
    assert facts(site.cli("show", 2).stdout)["Waited"] == "for its job's turn, behind run 1 (daily)"
    assert re.findall(r"daily for (\S+)", site.cli("history").stdout) == ["2020-03-02", "2020-03-01"]


@pytest.mark.parametrize(("word", "command"), [("list", "status"), ("stop", "cancel")])
def test_another_tools_word_points_to_the_command(site, word, command):
    assert f"`tsbridge {command}" in site.cli(word, "x", code=2).stderr


def test_ordinary_text_reads_as_it_is_and_nothing_steers():
    ordinary = "10\xa0kB\u202f! 日本\u3000語 👩\u200d💻 می\u200cروم"
    assert printable(ordinary) == ordinary
    assert printable(b"\x1b[1;31m\x1b[Kred\x1b[m\x1b[38:5:1m") == "red"
    assert printable("\x1b[2J\u202e\u2066\u2028\x9b\x1b\x1b[m[2J") == r"\x1b[2J\u202e\u2066\u2028\x9b\x1b[2J"
    assert quoted("5\xa0m") == r'"5\xa0m"'
