import os
import shutil
import subprocess
import sys
import time
import tomllib

import pytest
from harness import until
from servers import which

from tsbridge.db.models import Job
from tsbridge.setup import crontab_syntax as crontab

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
AWKWARD = r"""
A = two  words
B='quoted '
C=$HOME # not a comment
* * * * * {probe} plain 'a  b' "$A" "$B" ~ `echo tick` # comment
* * * * * {probe} percent 100\% 'a\\b' a\b '\\\%'
* * * * * {probe} input%line one%two \% \x \\ end
* * * * * {probe} ends%one%
* * * * * {probe} empty%
A=again
SHELL=/bin/bash
HOME={home}
LOGNAME=other
PATH=/bin:/nowhere
MAILTO=""
* * * * * {probe} bash {{1..2}} ~ "$0"
"""


def convert(text, **options):
    return crontab.convert(text, "tester", "/home/tester", **options)


def test_init_adds_its_line_once_keeps_all_else_and_takes_it_out(make_site, tmp_path):
    site = make_site(home=tmp_path / "a 100% home")
    others = b"# caf\xe9\n* * * * * TSBRIDGE_HOME=/other tsbridge tick\n"
    site.crontab.write_bytes(others)
    site.cli("init")
    site.cli("init")
    (line,) = site.crontab.read_bytes().removeprefix(others).decode().splitlines()
    (entry,) = convert(line.replace(" tick", " status")).entries
    assert (
        "never run" in subprocess.run(entry.job["command"], shell=True, env={}, capture_output=True, text=True).stdout
    )
    site.cli("init", "--remove")
    assert site.crontab.read_bytes() == others


def test_a_crontab_that_cannot_be_read_is_not_replaced(lite):
    lite.program("crontab", f'test "$1" = -l || touch "{lite.crontab}"; echo denied >&2; exit 1')
    assert "denied" in lite.cli("init", code=1).stderr
    assert not lite.crontab.exists()


def test_import_prints_a_jobs_file_and_says_what_it_left(lite):
    lite.crontab.write_text(SAMPLE)
    done = lite.cli("import-crontab")
    document = tomllib.loads(done.stdout)
    backup, send = document["jobs"]["backup"], document["jobs"]["send"]
    assert document["queues"] == {"cron": {"slots": 2}}
    assert (document["channels"][backup["channels"][0]], backup["alert"], backup["overlap"]) == (
        {"mail": "ops@example.org"},
        "output",
        "skip",
    )
    assert (send["tz"], send["alert"], send["env"]["PATH"], "tz" in backup) == (
        "Europe/Amsterdam",
        "never",
        "/usr/bin:/bin",
        False,
    )
    assert [note.partition(":")[0] for note in done.stderr.splitlines()] == ["line 3", "line 4", "line 7", "line 9"]
    assert all(kept in done.stdout for kept in ("# Nightly, café", "# @reboot start-things", "# 0 0 * * * * six"))
    assert lite.crontab.read_text() == SAMPLE
    lite.apply(done.stdout)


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


def test_a_remark_is_made_once_and_comments_keep_their_paragraphs():
    converted = convert("# About\n\n\n# First\n@daily a &\n\n@daily b &\n\n")
    assert [note.partition(":")[0] for note in converted.notes] == ["lines 5, 7"]
    assert "# About\n\n# First\n" in converted.render()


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
        ("RANDOM_DELAY=30", False, 0, "does not act"),
        ("PATH=$PATH:/x", False, 0, "does not expand"),
    ],
)
def test_nothing_is_dropped_silently(line, system, moved, note):
    converted = convert(line, system=system)
    assert len(converted.entries) == moved
    assert [note in text and text.startswith("line 1: ") for text in converted.notes] == [True] * bool(note)


def test_apply_moves_the_lines_once_and_keeps_a_backup(site):
    site.crontab.write_text(SAMPLE)
    site.define("send", "echo mine")
    site.cli("import-crontab", "--apply")
    after, exported = site.crontab.read_text(), site.cli("export").stdout
    active = [line for line in after.splitlines() if line and line[0] != "#" and not crontab.VARIABLE.match(line)]
    assert active[:2] == ["@reboot start-things", "0 0 * * * * six"]
    assert (len(active), active[2].endswith(" tick")) == (3, True)
    assert [backup.read_text() for backup in site.home.glob("crontab-*.bak")] == [SAMPLE]
    assert [bool(job["next_due"]) for job in site.json("status")["jobs"]] == [True, False, True]
    assert "Nothing to move" in site.cli("import-crontab", "--apply").stderr
    assert (site.crontab.read_text(), site.cli("export").stdout) == (after, exported)


@pytest.mark.parametrize("written", [False, True])
def test_an_interrupted_move_leaves_each_due_time_to_one_of_the_two(lite, written):
    lite.crontab.write_text("* * * * * true\n")
    real = (lite.dir / "bin/crontab").rename(lite.dir / "real")
    # The caller is two processes up, above timeout(1).
    lite.program(
        "crontab", f'[ "$1" = -l ] && exec {real} -l\n{f"{real} -" * written}\nkill -9 $(ps -o ppid= -p $PPID)'
    )
    lite.cli("import-crontab", "--apply", code=-9)
    real.rename(lite.dir / "bin/crontab")
    lite.cli("tick", shift=60)
    assert (bool(lite.runs()), lite.crontab.read_text().startswith("#")) == (written, written)
    lite.cli("import-crontab", "--apply")
    with lite.session():
        assert [(job.name, job.standby) for job in Job.select()] == [("true", None)]


def test_a_line_that_is_a_job_already_is_not_doubled(lite):
    lite.crontab.write_text("@daily flock -w 5 /tmp/l job\n")
    lite.apply(lite.cli("import-crontab").stdout + 'timeout = "1h"\n')
    lite.cli("import-crontab", "--apply")
    assert [job["name"] for job in lite.json("status")["jobs"]] == ["job"]
    assert lite.crontab.read_text().startswith("# [tsbridge job,")


def test_a_file_is_moved_in_place_unless_cron_runs_a_copy_of_it(lite):
    (lite.dir / "file").write_text("@daily job\n")
    lite.crontab.write_text("@daily job\n")
    assert "would run twice" in lite.cli("import-crontab", "file", "--apply", code=2).stderr
    lite.crontab.write_text("")
    lite.cli("import-crontab", "file", "--apply")
    assert (lite.lines("file")[0].startswith("# [tsbridge job"), len(lite.lines("crontab.txt"))) == (True, 1)


def test_the_real_cron_gives_the_same_arguments_input_and_environment_and_drives_the_tick(lite, need):
    private = os.geteuid() == 0 and shutil.which("unshare") and not subprocess.run(["unshare", "-m", "true"]).returncode
    need(private and which("cron"), "root, unshare and cron")
    seen = lite.dir / "seen"
    seen.mkdir()
    (lite.dir / "probe.py").write_text(
        "import os, sys\n"
        "env = {k: v for k, v in os.environ.items() if not k.startswith(('TSBRIDGE', 'LANG', 'LC_'))}\n"
        "facts = sys.argv[1:], sys.stdin.read(), os.getcwd(), sorted(env.items())\n"
        f"open(f'{seen}/{{sys.argv[1]}}.{{\"TSBRIDGE_RUN\" in os.environ}}', 'w').write(repr(facts))\n"
    )
    text = AWKWARD.format(probe=f"{sys.executable} {lite.dir}/probe.py", home=lite.dir)
    lite.program("sendmail", "cat >/dev/null")
    lite.crontab.write_text(text)
    lite.apply(lite.cli("import-crontab").stdout)
    lite.cli("init")
    # In a mount namespace of its own, this cron sees none of the machine's crontabs, and adds no PAM variables.
    script = f"""
        for folder in /var/spool/cron /etc/cron.d /run; do mount -t tmpfs none $folder; done
        for file in crontab environment default/locale; do mount --bind /dev/null /etc/$file; done
        mkdir /var/spool/cron/crontabs; /usr/bin/crontab {lite.crontab} && exec {which("cron")} -f
    """
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script], env={"PATH": "/usr/bin:/bin"}) as daemon:
        try:
            until(lambda: sum(bool(path.stat().st_size) for path in seen.iterdir()) == 12, timeout=150)
        finally:
            daemon.terminate()
    for path in seen.glob("*.False"):
        assert path.with_suffix(".True").read_text() == path.read_text()
    assert time.time() - lite.api.get(1).due_at.timestamp() < 120
