"""How a crontab's lines become jobs, and jobs become lines. The move itself is in test_moving.py."""

import subprocess
import tomllib

import pytest

from tsbridge.crontab import installed
from tsbridge.crontab import syntax as crontab
from tsbridge.crontab.exporting import Exporter
from tsbridge.crontab.installed import Flavour, InstalledCron
from tsbridge.home import JOB_PATH
from tsbridge.jobs import jobs_file
from tsbridge.jobs.definitions import parse_job

SAMPLE = """\
# Nightly, café
MAILTO=ops@example.org
30 2 * * *\tcd /srv && /usr/bin/flock -n /tmp/b.lock ./backup.sh >/dev/null 2>&1
@reboot start-things

MAILTO=""
CRON_TZ=Europe/Amsterdam
  @daily php /srv/send.php
0 0 * * * * six
"""
CRONIE = InstalledCron(Flavour.CRONIE)


def convert(text, **options):
    return crontab.convert(text, "tester", "/home/tester", **options)


def job_of(text, **options):
    (entry,) = convert(text, **options).entries
    return entry.job


def export(jobs, cron=None, channels=None, paused=()):
    return Exporter(channels or {}, paused, "tester", cron or InstalledCron(), now=1_800_000_000).export(jobs)


@pytest.mark.parametrize(
    "saved", [SAMPLE.replace("\n", "\r\n"), "\ufeff" + SAMPLE, SAMPLE.replace("\n", " \t\n").rstrip()]
)
def test_however_an_editor_saved_it(saved):
    assert convert(saved) == convert(SAMPLE)


@pytest.mark.parametrize("command", ["/srv/*.sh", "2030.sh", "1" * 50 + "x"])
def test_a_program_without_a_usable_name(command):
    assert [entry.name for entry in convert(f"@daily {command}").entries] == ["job"]


def test_names_are_unique_and_do_not_depend_on_the_order():
    lines = ["0 1 * * * a.sh x/1", "0 2 * * * a.sh x/2", "0 3 * * * nice -n 5 python3 manage.py clearsessions"]
    names = [entry.name for entry in convert("\n".join(lines)).entries]
    assert names == [entry.name for entry in convert("\n".join(reversed(lines))).entries][::-1]
    assert (len(set(names)), names[2]) == (3, "manage-clearsessions")
    assert len({entry.name for entry in convert("\n".join(lines * 2)).entries}) == 6


@pytest.mark.parametrize(
    ("commands", "names"),
    [
        (["if [ -d /mnt/usb ]; then /opt/mirror.sh; fi"], ["mirror"]),
        (["sudo -u shop php bin/console cache:warm"], ["console-cache-warm"]),
        (["$PYTHON $APP/digest.py", "$REPORT --all"], ["digest", "report"]),
        (["pgrep relay || /bin/envdir /etc/relay relay # up; always"], ["relay"]),
        (["run-parts -v /srv/early", "run-parts -v /srv/late"], ["run-parts-early", "run-parts-late"]),
        (["docker exec web rake mail", "docker exec web rake tidy"], ["docker-exec-mail", "docker-exec-tidy"]),
    ],
)
def test_names_say_what_a_line_does(commands, names):
    assert [entry.name for entry in convert("".join(f"@daily {line}\n" for line in commands)).entries] == names


@pytest.mark.parametrize("command", ["dump --password {}", "curl https://example.org/{}", "dump key=a/{}"])
def test_names_leave_out_what_could_be_a_password(command):
    entries = convert("".join(f"@daily {command.format(word)}\n" for word in ("secret", "other"))).entries
    assert "secret" not in entries[0].name


def test_a_line_that_stays_is_set_apart_from_the_next_job():
    assert '"0-59/10 * * * *"\n\n[jobs.b]' in convert("0/10 * * * * a\n@daily b\n").render()


def test_a_remark_is_made_once_and_other_comments_keep_their_paragraphs():
    converted = convert("# About\n\n\n# First\n@daily a &\n\n@daily b &\n\n")
    assert [note.partition(":")[0] for note in converted.notes] == ["lines 5, 7"]
    assert "# About\n\n# Note: the & ends" in converted.render()
    assert converted.entries[0].job.description == "First"


@pytest.mark.parametrize(
    ("line", "system", "moved", "note"),
    [
        ("* * * * * tester job", True, 1, None),
        ("* * * * * root job", True, 0, 'it runs as "root"'),
        ("* * * * * root job", False, 0, "use --system"),
        ("* * * * * '/opt/tsbridge' tick", False, 0, "it is the tick"),
        ("0 0 12 ? * MON job", False, 0, "not moved"),
        ("* * * * job", False, 0, "not moved"),
        ("* * * * *", False, 0, "not moved"),
        ("$ crontab -l", False, 0, "neither"),
        ("* * * * * date +%F", False, 1, "a bare %"),
        ("* * * * * job &", False, 1, "the & ends"),
        ("* * * * * job & # detach", False, 1, "the & ends"),
        ("* * * * * job &2>errors", False, 1, "the & ends"),
        ("* * * * * job &>log", False, 1, "bash syntax"),
        ("* * * * * job $RANDOM", False, 1, "bash syntax"),
        ("* * * * * job >/dev/null  2>&1 # quiet", False, 1, "/dev/null"),
        ("* * * * * job 1>/dev/null 2>/dev/null", False, 1, "/dev/null"),
        ("* * * * * job >/dev/null", False, 1, None),
        ("* * * * * job 2>&1 >/dev/null", False, 1, None),
        ("* * * * * probe >/dev/null 2>&1 || job", False, 1, None),
        ("* * * * * deploy /usr/bin/job", False, 1, "use --system"),
        ("* * * * * deploy cd /srv && job", False, 1, "use --system"),
        ("* * * * * nice /usr/bin/job", False, 1, None),
        ("* * * * * tester --all", False, 1, None),
        ("* * * * * mon-fri job", False, 0, "more than five"),
        ("* * * * * sat-fetch", False, 1, None),
        ("* * * * * 2030/report.sh", False, 1, None),
        ("Paste the next line into your crontab", False, 0, "neither"),
        ("RANDOM_DELAY=30", False, 0, "jitter"),
        ("RANDOM_DELAY=soon", False, 0, "does not act"),
        ("0/10 * * * * job", False, 0, 'write "0-59/10 * * * *"'),
        ("0 0 * * sat-sun job", False, 0, 'write "0 0 * * 6-7"'),
        ("@Daily job", False, 0, 'write "@daily"'),
        ("0 0 L * * job", False, 0, "L, W or #"),
        ("0 0 * * 5#2 job", False, 0, "L, W or #"),
        ("0 ~ * * * job", False, 0, "in the minute"),
        ("0~59/10 * * * * job", False, 0, "in the minute"),
        ("50~10 * * * * job", False, 0, "not a range"),
        ("* * * * * -x job", False, 0, 'option "-x"'),
        ("* * * * * -n", False, 0, "not moved"),
        ("* * * * * root -n job", False, 0, "use --system"),
        ("*/90 * * * * job", False, 1, "is hourly"),
        ("0 0 1-7,15-21 * 3 job", False, 1, "wed#1,wed#3"),
        ("@reboot job", False, 1, "warn_after"),
        ("PATH=$PATH:/x", False, 0, "does not expand"),
    ],
)
def test_nothing_is_dropped_silently(line, system, moved, note):
    converted = convert(line, system=system)
    assert len(converted.entries) == moved
    assert [note in text and text.startswith("line 1: ") for text in converted.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("lines", "names"),
    [
        (["@daily cd /srv/shop && ./run_all.sh", "@daily cd /srv/blog && ./run_all.sh"], "run_all-shop run_all-blog"),
        (["@daily /srv/shop/bin/run_all", "@daily /srv/blog/bin/run_all"], "run_all-shop run_all-blog"),
        (["@daily run_all >>/var/log/eu.log", "@daily run_all >>/var/log/us.log"], "run_all-eu run_all-us"),
        (["@daily sync --full", "@hourly sync"], "sync-full sync-hourly"),
        (["0 6 * * * sync", "30 18 * * * sync"], "sync-0600 sync-1830"),
        (["0 6 * * 1-5 sync", "0 6 * * 6,0 sync", "@reboot sync"], "sync-weekdays sync-weekend sync-reboot"),
        (["@daily shard 1", "@daily shard 2"], "shard-1 shard-2"),
        (["@daily curl https://shop.example/x", "@daily curl https://blog.example/x"], "curl-shop curl-blog"),
        ([f"@daily cp /{a} /{b}" for a in "ab" for b in "xy"], "cp-a-x cp-a-y cp-b-x cp-b-y"),
    ],
)
def test_names_come_from_what_tells_the_lines_apart(lines, names):
    assert [entry.name for entry in convert("\n".join(lines)).entries] == names.split()


def test_a_name_that_is_taken_is_not_given_again():
    assert convert("@weekly backup", taken=["backup"]).entries[0].name == "backup-weekly"


@pytest.mark.parametrize(
    ("command", "only_if", "work"),
    [
        (r"[ $(date +\%d) -le 7 ] && work", "[ $(date +%d) -le 7 ]", "work"),
        ('test "$(echo "a && b")" && [ -x w ] && work | log && more;', 'test "$(echo "a && b")" && [ -x w ]', None),
        ("[ -x a ] || [ -x b ] && work 2>&1", "[ -x a ] || [ -x b ]", "work 2>&1"),
        ("test -x a && { one; two || three; }", "test -x a", "{ one; two || three; }"),
        ("[ -x a ] && if [ -d b ]; then echo fi; fi", "[ -x a ]", "if [ -d b ]; then echo fi; fi"),
        ("[ -x a ] && echo ';' \\; \"||\" # a; b", "[ -x a ]", "echo ';' \\; \"||\""),
        ("command -v sa >/dev/null && sa 1", "command -v sa >/dev/null || exit 1", "sa 1"),
        ("test -e /run/systemd/system || scrub", "! test -e /run/systemd/system", "scrub"),
        (r"expr `date +\%W` \% 2 >/dev/null || work", "! expr `date +%W` % 2 >/dev/null", "work"),
        (r"(( $(date +\%j) \% 2 )) && work", "(( $(date +%j) % 2 ))", "work"),
        ("ping -c1 nas && work", "ping -c1 nas || exit 1", "work"),
        ("[ -x a ] || exit; one; two", "[ -x a ]", "one; two"),
        ("mountpoint -q /a || exit 0; work", "mountpoint -q /a || exit 1", "work"),
    ],
)
def test_a_leading_guard_becomes_only_if(command, only_if, work):
    converted = convert(f"57 0 * * 0 {command}")
    job = converted.entries[0].job
    assert (job.only_if, job.command) == (only_if, work or "work | log && more;")
    assert ["tests the date" in note for note in converted.notes] == [True] * ("date" in command)


@pytest.mark.parametrize(
    ("command", "is_noted"),
    [
        ("[ -x a ] && one; two", True),
        ("[ -x a ] && one || two", True),
        ("[ ${A:=1} ] && echo $A", True),
        ("(( n = 2 )) && echo $n", True),
        ("[ -x a ] || exit 3; one", True),
        ("cd /srv && [ -x a ] && one", True),
        ("[ -x a ] && echo 'open", True),
        ("[ -x a ] || one && two", False),
        ("pgrep relay || relay", False),
        ("testsuite && one", False),
        ("[ -x a ]", False),
    ],
)
def test_a_guard_that_would_mean_something_else_stays_in_the_command(command, is_noted):
    converted = convert(f"@daily {command}")
    job = converted.entries[0].job
    assert (job.only_if, job.command) == (None, command)
    assert ["cannot become `only_if`" in note for note in converted.notes] == [True] * is_noted


@pytest.mark.parametrize("guard", ["[ {} = 1 ]", "! test {} = 1", "command -v {}", "[ {} = 1 ] || [ {} = sh ]"])
@pytest.mark.parametrize("operator", ["&&", "||"])
def test_the_shell_does_the_work_exactly_when_only_if_passes(guard, operator):
    for word in ("1", "2", "sh"):
        line = f"{guard.replace('{}', word)} >/dev/null {operator} echo work"
        job = job_of(f"@daily {line}")
        code = subprocess.run(job.only_if or "true", shell=True, capture_output=True).returncode
        moved = subprocess.getoutput(job.command) if code == 0 else ""
        assert (moved, code in (0, 1)) == (subprocess.getoutput(line), True)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("20 4 * * * -n work", {"alert": "failure", "channels": ["mail-tester"]}),
        ("20 4 * * * -q -sn work", {"alert": "failure", "overlap": "skip"}),
        ("-20 4 * * * work", {"cron": "20 4 * * *", "alert": "output"}),
        ("10~39 4 * * * work", {"cron": "10 4 * * *", "jitter": "30m"}),
        ("~ 4 * * * work", {"cron": "0 4 * * *", "jitter": "60m"}),
        ("RANDOM_DELAY=45\n@daily work", {"jitter": "45m"}),
        ('MAILTO=""\n@daily work', {"alert": None, "channels": None}),
        ("@reboot work", {"cron": "@reboot"}),
    ],
)
def test_options_become_keys(text, keys):
    job = job_of(text)
    assert (job.command, {key: job.written.get(key) for key in keys}) == ("work", keys)


@pytest.mark.parametrize(
    ("flavour", "commands"),
    [
        (Flavour.VIXIE, [r"echo a\b 1%"]),
        (Flavour.CRONIE, [r"echo a\\b 1%"]),
        (Flavour.BUSYBOX, [r"echo a\\b 1\%"]),
        (Flavour.UNKNOWN, []),
    ],
)
def test_backslashes_follow_the_installed_cron(flavour, commands):
    converted = convert(r"@daily echo a\\b 1\%", cron=InstalledCron(flavour))
    assert [entry.job.command for entry in converted.entries] == commands


def test_a_cron_tz_that_names_no_zone_does_no_harm_where_cron_ignored_it():
    text = "CRON_TZ=$TZ\n" + "".join(f"{minute} 4 * * * work\n" for minute in range(36))
    converted = convert(text)
    assert [entry.job.tz for entry in converted.entries] == [None] * 36
    assert ["keep the host's zone" in note for note in converted.notes] == [True]
    assert convert(text, cron=CRONIE).entries == []


def test_without_a_sendmail_only_the_mail_that_was_asked_for_is_kept():
    converted = convert("@daily a\nMAILTO=ops@example.org\n@daily b", cron=InstalledCron(can_mail=False))
    assert [(entry.job.alert, entry.job.channels) for entry in converted.entries] == [
        ("failure", None),
        ("output", ("mail-ops-example-org",)),
    ]
    assert ["line 2: there is no sendmail" in note for note in converted.notes] == [True]


def test_an_export_says_once_what_holds_for_all_its_lines():
    jobs = {name: parse_job({"command": name, "cron": "@daily", "env": {"A": "1"}}) for name in ("one", "two")}
    exported = export(jobs | {"off": parse_job({"command": "off", "cron": "@daily", "enabled": False})})
    assert [note.partition(":")[0] for note in exported.notes] == ["one, two", "off"]
    assert (exported.text.count("silent failure"), exported.text.count("A=1")) == (1, 1)


def test_a_schedule_that_has_ended_gets_no_line():
    ends = {"past": "2020-01-01", "future": "2999-01-01"}
    jobs = {name: parse_job({"command": name, "cron": "@daily", "ends": day}) for name, day in ends.items()}
    assert [entry.job.command for entry in convert(export(jobs).text).entries] == ["future"]


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return installed.installed(str(root))


DEBIAN = {
    "usr/sbin/cron": "Copyright by Paul Vixie",
    "etc/pam.d/cron": "session required pam_env.so\n# pam_env.so envfile=/etc/no\n@include more\n",
    "etc/pam.d/more": "session required pam_env.so envfile=/etc/default/locale\n",
    "etc/environment": 'PATH="/usr/local/bin:/usr/bin:/snap/bin"\n# NO=1\nexport A="a b" # why\nB=$A\nHOME=/x\n',
    "etc/default/locale": "LANG=nl_NL.UTF-8\n",
    "etc/no": "NO=1\n",
}


def test_the_variables_that_pam_gave_are_carried_over(tmp_path):
    debian = machine(tmp_path, DEBIAN)
    env = dict(job_of("B=mine\n@daily work", cron=debian).env)
    assert env.pop("PATH") == "/usr/bin:/bin:/usr/local/bin:/snap/bin:/usr/local/sbin:/usr/sbin:/sbin"
    assert (debian.flavour, env) == (Flavour.VIXIE, {"A": "a b", "B": "mine", "LANG": "nl_NL.UTF-8"})
    assert job_of("PATH=/opt\n@daily work", cron=debian).env["PATH"] == "/opt"


def test_ubuntus_cron_passes_on_the_full_path(tmp_path):
    ubuntu = machine(tmp_path, DEBIAN | {"lib/systemd/system/cron.service": "ExecStart=/usr/sbin/cron -f -P $EXTRA\n"})
    assert ubuntu.path.startswith("/usr/local/bin:/usr/bin:/snap/bin:")
    assert set(ubuntu.path.split(":")) >= set(JOB_PATH.split(":"))


def test_a_cron_without_pam_gave_no_variables(tmp_path):
    found = machine(tmp_path, {"usr/sbin/crond": "Paul Vixie, cronie 1.7", "etc/environment": "A=1\n"})
    assert (found.flavour, found.variables) == (Flavour.CRONIE, {})


def test_the_file_says_shared_keys_once_and_means_the_same():
    converted = convert("A=1\n@daily one\nB=2\n@daily two\n")
    tables = tomllib.loads(converted.render())
    assert set(tables["defaults"]) == {"queue", "alert", "channels", "env"}
    assert tables["jobs"] == {
        "one": {"cron": "@daily", "command": "one"},
        "two": {"cron": "@daily", "command": "two", "env": {"B": "2"}},
    }
    document, problems = jobs_file.parse(converted.render(), "/")
    assert (document.jobs, problems) == ({entry.name: entry.job for entry in converted.entries}, [])


@pytest.mark.parametrize(
    ("text", "description"),
    [
        ("## Send the\n# digest ##\n@daily work", "Send the digest"),
        ("# 5 mails go out each day\n@daily work", "5 mails go out each day"),
        ("# Above\n@daily work # beside", "beside"),
        ("# Für Ops 👩\u200d🔧\n@daily work", "Für Ops 👩\u200d🔧"),
        ("# Far above\n\n@daily work", None),
        ("# m h  dom mon dow   command\n@daily work", None),
        ("# 0 5 * * 1 old\n@daily work", None),
        ("#MAILTO=me\n@daily work", None),
        ("# Long. " * 40 + "\n@daily work", None),
    ],
)
def test_a_lines_comment_is_its_description(text, description):
    converted = convert(text)
    job = converted.entries[0].job
    assert (job.description, job.command) == (description, "work")
    assert description or text.partition("\n")[0].strip() in converted.render()


@pytest.mark.parametrize("cron", [InstalledCron(), CRONIE], ids=["Debian", "cronie"])
def test_an_export_reads_back_as_the_same_jobs(cron):
    text = r"""
        A=shared
        MAILTO=ops@example.org
        57 0 * * 0 [ $(date +\%d) -le 7 ] && one 'a\\b' \x
        @reboot command -v two >/dev/null && two%first%second \% line
        MAILTO=""
        SHELL=/bin/bash
        */5 * * * * three
    """
    first = convert(text, cron=cron)
    exported = export({entry.name: entry.job for entry in first.entries}, cron, first.channels)
    second = convert(exported.text, cron=cron)
    assert [entry.job.with_keys(description=None) for entry in second.entries] == [each.job for each in first.entries]
    assert exported.notes == []


def test_an_exported_line_does_what_the_job_did(tmp_path):
    keys = {"cron": "0/10 * * * *", "cwd": str(tmp_path), "only_if": "echo $A | grep -q it # quiet"}
    script = r'printf "%s|%s|%s" "$A" "$PWD" "$0"'
    jobs = {
        "a": parse_job(keys | {"command": ["sh", "-c", script, r"\\ \%"], "env": {"A": "it's 100%"}}),
        "b": parse_job(keys | {"command": "echo never"}),
    }
    lines = [entry.job for entry in convert(export(jobs).text).entries]
    assert [line.cron for line in lines] == [("0-59/10 * * * *",)] * 2
    assert [subprocess.getoutput(line.command) for line in lines] == [rf"it's 100%|{tmp_path}|\\ \%", ""]


@pytest.mark.parametrize(
    ("keys", "lines", "note"),
    [
        ({"timeout": "1h", "not_on": "12-25", "tz": "UTC"}, 1, "cron cannot express timeout, not_on, tz"),
        ({"cron": ["@daily", "@weekly"]}, 2, "twice"),
        ({"alert": "failure"}, 1, "silent failure"),
        ({"cron": "0 0 L * *"}, 0, "no L, W or #"),
        ({"cron": None, "every": "90m"}, 0, "no true intervals"),
        ({"cron": None}, 0, "no schedule"),
        ({"enabled": False}, 0, "disabled"),
        ({"command": "one\n* * * * * two"}, 0, "line break"),
        ({"command": "x" * 1000}, 0, "too long"),
        ({"command": None, "steps": {"a": "true"}}, 0, "no chains"),
    ],
)
def test_an_export_says_what_cron_cannot_express(keys, lines, note):
    job = parse_job({"cron": "@daily", "command": "work", "alert": "output", "description": "x\n@daily y"} | keys)
    exported = export({"job": job})
    assert len(convert(exported.text).entries) == lines
    assert [note in said and said.startswith("job: ") for said in exported.notes] == [True]
    assert note in exported.text
