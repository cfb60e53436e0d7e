"""An imported line keeps its meaning: when it tests the date, when it shares a lock, and under cronie."""

import fcntl
import getpass
import subprocess
from datetime import UTC, datetime

import pytest

from tests.crontab.test_conversion import CRONIE, convert, export, job_of, machine
from tests.crontab.test_moving import (
    crontab,  # noqa: F401
    jobs_of,
)
from tests.support.harness import until
from tsbridge.crontab.installed import InstalledCron
from tsbridge.errors import InvalidInput

SECOND_SUNDAY = r"10 1 8-14 * * test $(date +\%u) = 7 && work"


def at(day, hour, minute):
    return datetime(2026, 3, day, hour, minute, 1, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "command",
    [
        "test $(date +%u) = 7 && work",
        "[ $(date +%d) -le 7 ] && work",
        '[ "`/bin/date +%a`" = Sun ] || exit 0; work',
        "[[ -x a && $(LC_ALL=C date +%a) == Sun ]] && work",
        "(( $(date +%j) % 2 )) || work",
        "expr `date +%W` % 2 >/dev/null || work",
        "cd /srv && [ $(date +%H) -lt 6 ] && one; two",
        "if [ $(date -d tomorrow +%d) = 01 ]; then work; fi",
        "case $(date +%u) in 6|7) work;; esac",
        "day=$(date +%d); [ $day -le 7 ] && work",
        "date +%a | grep -q Sun && work",
        "grep -q $(date +%F) holidays || work",
        "[ $(cal | awk 'NF {last = $NF}; END {print last}') = 31 ] && work",
        "bash -c '[ $(date +%u) = 7 ] && work'",
        "perl -e 'exit((localtime)[3] > 7)' && work",
    ],
)
def test_a_line_that_tests_the_date_must_start_on_time(command):
    converted = convert("10 1 * * * " + command.replace("%", r"\%"))
    job = converted.entries[0].job
    assert (job.catch_up, job.deadline) == ("none", 50 * 60)
    assert any("tests the date" in note for note in converted.notes)


@pytest.mark.parametrize(
    "line",
    [
        "@daily tar czf etc-$(date -I).tgz /etc",
        "@daily [ -d /mnt ] && tar czf etc-$(date -I).tgz /etc && sync",
        "@daily if [ -d /mnt ]; then dump > $(date -I); fi",
        "@daily mysqldump test > $(date -I).sql && sync",
        "@daily date >> log; work",
        "@daily [ -x /opt/update ] && [ -d /usr/local ] && work",
        "@reboot [ $(date -I) = 2030-01-01 ] && work",
    ],
)
def test_other_lines_are_still_caught_up(line):
    job = job_of(line)
    assert (job.catch_up, job.deadline) == ("latest", None)


@pytest.mark.parametrize(
    ("times", "jitter", "deadline"),
    [
        ("59 23 28-31 * *", None, "1m"),
        ("*/15 * * * *", None, "15m"),
        ("@weekly", None, "60m"),
        ("0~9 23 * * *", "10m", "50m"),
        ("RANDOM_DELAY=600\n30 23 * * *", "15m", "15m"),
    ],
)
def test_jitter_and_deadline_end_with_the_hour(times, jitter, deadline):
    written = job_of(rf"{times} [ $(date +\%u) = 7 ] && work").written
    assert (written.get("jitter"), written["deadline"]) == (jitter, deadline)


def test_after_downtime_a_test_of_the_date_is_missed_and_alerts(rig):
    rig.api.apply_text(convert(f"CRON_TZ=UTC\n{SECOND_SUNDAY}").render())
    rig.tick(at(9, 0, 30))
    assert ([run.state for run in rig.runs()], rig.started) == (["missed"], [])
    assert any(alert["job"] == "work" for alert in rig.alerts())
    rig.tick(at(9, 1, 10))
    assert len(rig.running()) == 1


def test_a_test_of_the_date_that_is_held_up_past_midnight_is_missed_and_alerts(rig):
    rig.api.apply_text(convert("CRON_TZ=UTC\n" + r"50 23 * * * [ $(date +\%u) = 1 ] && work").render())
    rig.frozen = True
    rig.tick(at(2, 23, 50))
    rig.frozen = False
    rig.tick(at(3, 0, 0))
    assert ([run.state for run in rig.runs()], rig.started) == (["missed"], [])
    assert any(alert["job"] == "work" for alert in rig.alerts())


@pytest.mark.parametrize(
    "line",
    [
        "flock -n lock {}",
        "cd / && cd - && /usr/bin/flock -xn lock -c '{}' >/dev/null",
        "A=1 nice -n 5 timeout 1h flock --nonblock lock {}",
        "flock -x -w 0 lock {} && true",
        "flock -E 75 -n lock {}",
        "flock -n other true && flock -n lock {}",
        "( flock -n 9 || exit 1; {} ) 9>lock",
    ],
)
def test_giving_way_has_a_code_that_the_commands_failure_has_not(line, tmp_path):
    def code(work):
        job = job_of("@daily " + line.format(work))
        ended = subprocess.run(job.command, shell=True, cwd=tmp_path, capture_output=True)
        return "skip" if ended.returncode in job.skip_codes else ended.returncode

    assert (code("true"), code("false")) == (0, 1)
    with open(tmp_path / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert code("true") == "skip"


@pytest.mark.parametrize(
    ("command", "cron", "is_noted"),
    [
        ("flock lock work -n", None, False),
        ("flock -w 60 lock work", None, False),
        ("flock -n -E 0 lock work", None, True),
        ("flock -n -E 1 lock work", None, True),
        ("flock -n lock work; echo $?", None, True),
        ("docker exec web flock -n lock work", None, True),
        ("ssh nas 'cd /srv && flock -n lock work'", None, True),
        ("flock -n lock work", InstalledCron(flock_takes_code=False), True),
    ],
)
def test_any_other_flock_is_left_alone(command, cron, is_noted):
    converted = convert(f"@daily {command}", cron=cron)
    job = converted.entries[0].job
    assert (job.command, job.skip_codes) == (command, ())
    assert any("gives way" in note for note in converted.notes) == is_noted


def test_of_two_lines_with_one_lock_the_one_that_gives_way_is_skipped(site):
    lock = site.dir / "lock"
    site.program("first", f"touch {site.dir}/locked; {site.gate()}")
    site.program("second", "exit 1")
    lines = f"0 0 1 1 * flock {lock} {site.dir}/bin/first\n0 0 1 1 * flock -n {lock} {site.dir}/bin/second\n"
    (site.dir / "lines").write_text(f'MAILTO=""\n{lines}')
    site.apply(site.cli("import-crontab", "lines").stdout)
    site.listen()
    site.cli("run", "first")
    until((site.dir / "locked").exists)
    site.cli("run", "second", "--wait", code=199)
    site.release()
    site.drain()
    assert site.alerts() == []
    site.cli("run", "second", "--wait", code=1)
    assert [(run.state, run.skipped_by) for run in site.runs("second")] == [("skipped", "skip_code"), ("failed", None)]


def test_a_step_that_gives_way_stops_its_chain(rig):
    rig.api.define("dump", "dump", skip_codes=199)
    rig.api.define("both", steps={"dump": {"job": "dump"}, "ship": {"command": "ship", "after": "dump"}})
    chain = rig.api.run("both")
    rig.finish(rig.running()[0], 199)
    assert rig.state(chain) == "failed"
    with pytest.raises(InvalidInput, match="`skip_codes` needs `command`"):
        rig.api.define("other", steps={"a": "a"}, skip_codes=199)


@pytest.mark.parametrize("command", ["flock -n /tmp/l work", "( flock -n 9 || exit 1; work ) 9>/tmp/l"])
def test_a_line_with_a_lock_goes_back_as_it_was(rig, crontab, command):  # noqa: F811
    line = f"@daily {command}\n"
    crontab.write_text(line)
    assert "will run twice" in rig.api.apply_text(rig.api.convert_crontab().text).notes[-1]
    rig.api.import_crontab()
    (name,) = jobs_of(rig)
    rig.api.set(name, command, unset="skip_codes")  # as earlier releases imported it
    rig.api.rename(name, "renamed")
    assert rig.api.undo_import().notes == []
    assert (crontab.read_text().startswith(line), jobs_of(rig)) == (True, {})
    job = job_of(line)
    assert job_of(export({"job": job}).text).with_keys(description=None) == job


def test_an_imported_line_has_its_user(site):
    site.apply(convert(f"USER=other\n0 0 1 1 * echo /scratch/$USER/ > {site.dir}/seen", cron=CRONIE).render())
    site.cli("run", "echo", "--wait")
    assert site.lines("seen") == [f"/scratch/{getpass.getuser()}/"]


@pytest.mark.parametrize("written", ["$USER@example.org", "${LOGNAME}@$DOMAIN"])
def test_cronie_expands_mailto(written):
    converted = convert(f"DOMAIN=example.org\nMAILTO={written}\n@daily work", cron=CRONIE)
    assert ([channel.mail for channel in converted.channels.values()], converted.notes) == (["tester@example.org"], [])
    assert converted.entries[0].job.env["MAILTO"] == written


def test_mail_for_an_unknown_variable_goes_to_the_owner():
    converted = convert("MAILTO=$ADMIN\n@daily work", cron=CRONIE)
    assert [channel.mail for channel in converted.channels.values()] == ["tester"]
    assert any("crontab's owner" in note for note in converted.notes)


def test_cronie_passes_on_some_of_its_own_variables(tmp_path):
    files = {
        "etc/locale.conf": 'LANG="de_DE.UTF-8"\nLC_TIME=en_GB.UTF-8\n',
        "etc/sysconfig/crond": "CRONDARGS=-s\nRANDOM_DELAY=20\n",
    }
    cronie = machine(tmp_path / "a", files | {"usr/sbin/crond": "cronie"})
    job = job_of("LC_TIME=C\n@daily work", cron=cronie)
    assert (job.env["LANG"], job.env["LC_TIME"], job.jitter) == ("de_DE.UTF-8", "C", 1200)
    assert "CRONDARGS" not in job.env
    debian = machine(tmp_path / "b", files | {"usr/sbin/cron": "Paul Vixie"})
    assert "LANG" not in job_of("@daily work", cron=debian).env


@pytest.mark.parametrize(("written", "jitter"), [("1440", "1440m"), ("1441", None), ("30 # minutes", "30m")])
def test_random_delay_may_be_a_day(written, jitter):
    assert job_of(f"RANDOM_DELAY={written}\n@daily work", cron=CRONIE).written.get("jitter") == jitter
