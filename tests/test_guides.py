"""Follows the README, the first hour and each guide, with the files and commands that the page itself shows."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.harness import PATIENCE, ROOT, until

pytestmark = pytest.mark.installed
DAY = 24 * 3600


class Reader:
    """Saves a page's files, which are the blocks that begin with their name, and types its commands.

    The page's system folders are moved into the site's, and its jobs find the site's stand-in programs first.
    """

    def __init__(self, site, page):
        self.site = site
        (site.dir / "srv").mkdir()
        site.program("sendmail", f'cat > "{site.dir}/mail.$$" && mv "{site.dir}/mail.$$" "{site.dir}/$$.eml"')
        text = re.sub(r"/(srv|opt|var/lib)/", rf"{site.dir}/\1/", (ROOT / page).read_text())
        self.blocks = []
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "toml":
                block += f'\n[defaults.env]\nPATH = "{site.env["PATH"]}"\n'
            if name := re.match(r"# (\S+)\n", block):
                (site.dir / name[1]).write_text(block)
            else:
                self.blocks.append(block)

    def block(self, words):
        (found,) = (block for block in self.blocks if words in block)
        return found

    def shell(self, script, code=0):
        done = subprocess.run(
            ["sh", "-ec", script],
            cwd=self.site.dir,
            env=self.site.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == code, done.stdout
        return done.stdout

    def type(self, words, code=0):
        """Run the block that has these words."""
        return self.shell(self.block(words), code)

    def replay(self, words):
        """Run the commands of the transcript that has these words, and find each line that it shows."""
        lines = self.block(words).splitlines()
        printed = self.shell("\n".join(["set +e", *(line[2:] for line in lines if line.startswith("$ "))]))
        for line in lines:
            if not line.startswith("$ "):
                assert general(line) in map(general, printed.splitlines()), printed

    def mails(self):
        return [path.read_text() for path in self.site.dir.glob("*.eml")]


def general(line):
    """Without what depends on the host and the moment."""
    line = re.sub(r"/[^' ]*(?=/bin/)|(?<=HOME=')[^']*|(?<= on )[\w.-]+|\d+s ago|today|tomorrow", "", line)
    return " ".join(line.split())


@pytest.fixture
def read(make_site):
    return lambda page: Reader(make_site(), page)


def test_the_readme(read):
    reader = read("README.md")
    reader.site.tick()
    reader.replay("$ tsbridge init")
    assert (reader.site.dir / "hosts.bak").exists()


def test_the_first_hour(read):
    reader = read("docs/first-hour.md")
    reader.type("tsbridge init")
    reader.type("tsbridge apply")
    assert len(reader.mails()) == 1

    reader.replay("$ tsbridge run")
    until(lambda: len(reader.mails()) == 2)
    (alert,) = (mail for mail in reader.mails() if "Cannot stat" in mail)
    assert general(reader.block("Subject:")) in map(general, alert.splitlines())
    assert "To: ada@example.org" in alert

    reader.type("tsbridge retry")
    until(lambda: any("recovered" in mail for mail in reader.mails()))
    reader.shell(reader.site.crontab.read_text().partition("* * * * * ")[2])
    reader.replay("$ tsbridge status")


def test_a_cold_backup(read):
    reader = read("docs/guides/cold-backup.md")
    site = reader.site
    site.program("systemctl", f'echo "$1" >> "{site.dir}/calls"')
    site.program("rsync", f'echo copy >> "{site.dir}/calls"; cp -a "$2." "$3"')
    reader.type("tsbridge apply", code=1)  # there is nothing to copy yet
    assert site.lines("calls") == ["stop", "copy", "start"]

    (site.dir / "var/lib/postgresql").mkdir(parents=True)
    (site.dir / "var/lib/postgresql/table").write_text("rows")
    assert "No such file" in reader.type("tsbridge resume")
    assert site.lines("calls") == ["stop", "copy", "start"] * 2
    assert site.lines("srv/backup/table") == ["rows"]
    reader.type("tsbridge apply")


def test_backups_that_share_a_disk(read):
    """The clock stays real. The jobs are moved to a zone in which it is day, and then to one in which it is night."""
    reader = read("docs/guides/shared-disk.md")
    site = reader.site
    note = f'"$(basename "$2")" >> "{site.dir}/calls"'
    site.program("rsync", f"echo start {note}; {site.gate()}; echo end {note}")
    jobs = site.dir / "jobs.toml"
    written = jobs.read_text()

    def apply_at(hour):
        hours_west = (time.gmtime().tm_hour - hour + 12) % 24 - 12
        jobs.write_text(written.replace("Europe/Amsterdam", f"Etc/GMT{hours_west:+d}"))
        reader.type("tsbridge apply")

    apply_at(hour=12)
    assert "window" in reader.type("tsbridge show")
    site.release()
    reader.type("--force")
    assert site.lines("calls") == ["start wiki", "end wiki"]
    assert site.state("backup-mail") == "pending"

    for name in ("gate", "calls"):
        (site.dir / name).unlink()
    apply_at(hour=1)
    until(lambda: site.lines("calls"))
    reader.shell("tsbridge run backup-wiki --force")
    assert site.wait(site.submit("true")).state == "succeeded"  # so a slot is free
    assert site.state("backup-wiki") == "pending"
    assert "backup-disk" in reader.shell("tsbridge show backup-wiki")
    site.release()
    assert site.wait("backup-wiki").state == "succeeded"
    assert site.lines("calls") == ["start mail", "end mail", "start wiki", "end wiki"]


def test_missed_days(read):
    reader = read("docs/guides/missed-days.md")
    site = reader.site
    site.listen()
    days = [f"2025-03-0{day}" for day in range(3, 8)]
    bad_day = days[2]
    # Today's own run is left out, since it may come due during the test.
    note = f'case "$1" in 2025-03-0[3-7]) echo "$1" >> "{site.dir}/$(basename "$0").days"; esac'
    site.program("fetch-sales", f'{note}; [ "$1" != {bad_day} ]')
    site.program("sales-report", note)
    reader.type("tsbridge backfill", code=1)
    site.drain()
    assert site.lines("fetch-sales.days") == days
    assert site.lines("sales-report.days") == [day for day in days if day != bad_day]
    until(lambda: [(alert["kind"], alert["job"]) for alert in site.alerts()] == [("failure", "fetch")])

    site.program("fetch-sales", note)
    assert bad_day in reader.type("tsbridge retry")
    reader.type("tsbridge backfill")
    site.drain()
    assert site.lines("fetch-sales.days") == [*days, bad_day]
    assert sorted(site.lines("sales-report.days")) == days
    assert list(site.api.history(open=True)) == []


def test_an_inbox_and_a_report(read):
    reader = read("docs/guides/inbox-and-report.md")
    site = reader.site
    site.program("psql", f'cd "{site.dir}"; if [ "$2" = --csv ]; then cp orders "$6"; else cat >> orders; fi')
    (site.dir / "srv/inbox").mkdir()
    site.cli("apply", "jobs.toml", shift=-DAY)  # so that a report is due
    reader.type("tsbridge apply")
    site.tick()
    assert "load" in reader.type("tsbridge show")
    assert site.state("report") == "pending"

    (site.dir / "srv/inbox/late one.csv").write_text("tea,2\n")
    site.tick()
    site.tick(at=time.time() + 61)
    assert site.wait("report").state == "succeeded"
    assert site.lines("srv/report.csv") == ["tea,2"]


def test_a_step_for_each_customer(read):
    reader = read("docs/guides/each-customer.md")
    site = reader.site
    site.program("psql", "echo ada; echo bob; echo cyd")
    note = f'echo "$1" | tee -a "{site.dir}/rendered"'
    site.program("render-invoice", f'{note}; [ "$1" != bob ]')
    reader.type("tsbridge apply", code=1)
    assert not (site.dir / "srv/invoices.tgz").exists()

    site.program("render-invoice", note)
    assert "bob" in reader.type("tsbridge resume")
    assert sorted(site.lines("rendered")) == ["ada", "bob", "bob", "cyd"]
    with tarfile.open(site.dir / "srv/invoices.tgz") as packed:
        assert sorted(packed.getnames()) == ["ada.pdf", "bob.pdf", "cyd.pdf"]


def test_mail_at_a_rate(read):
    reader = read("docs/guides/mail-at-a-rate.md")
    site = reader.site
    reader.type("tsbridge queue")
    reader.shell(f"{sys.executable} -m pytest test_welcome.py")
    assert site.runs() == []

    sign_ups = "import welcome; [welcome.send_welcome(f'user{n}@example.org') for n in range(12)]"
    for _ in range(2):
        reader.shell(f'{sys.executable} -c "{sign_ups}"')
        site.drain()
    addresses = [re.search(r"To: (.*)", mail)[1] for mail in reader.mails()]
    assert sorted(addresses) == sorted(f"user{n}@example.org" for n in range(12))
    assert "1000/h" in site.api.export()

    (site.dir / "srv/shop").mkdir()
    (site.dir / "srv/shop/venv").symlink_to(sys.prefix)
    (site.dir / "srv/shop/current").symlink_to(site.dir)
    run = reader.shell(f"{sys.executable} -c 'import invoice; print(invoice.render_later(7))'").strip()
    assert site.lines(site.wait(run).outputs["file"]) == ["Order 7"]


def test_ansible(read, need):
    """Both plays run on this machine, as the user who runs the tests."""
    need(shutil.which("ansible-playbook") and os.getuid() == 0, "Ansible, and root for its apt task")
    reader = read("docs/guides/ansible.md")
    site = reader.site
    (site.dir / "opt").mkdir()
    reader.shell(f"uv build --quiet --wheel --python {sys.executable} --out-dir . {ROOT}")
    site.env |= {"ANSIBLE_HOME": str(site.dir), "ANSIBLE_REMOTE_TMP": str(site.dir), "LC_ALL": "C.UTF-8"}
    options = "-i localhost, -c local -e ansible_become=false -e ansible_python_interpreter=/usr/bin/python3"

    def has_changed_the_jobs():
        return "changed: " in reader.shell(f"ansible-playbook {options} deploy.yml </dev/null").rpartition("TASK")[2]

    reader.type("tsbridge check")
    assert has_changed_the_jobs()
    assert "tick" in site.crontab.read_text()
    site.apply('[jobs.other]\ncommand = "true"', "--prune")
    assert not has_changed_the_jobs()
    assert sorted(site.api.job_names()) == ["other", "reminders"]


def test_memory_and_niceness(read):
    reader = read("docs/guides/memory-and-niceness.md")
    reader.site.program("reindex-site", "ulimit -v; nice; ionice; cat /proc/self/autogroup || echo nice 19")
    assert "memory" in reader.type("tsbridge apply").lower()
    printed = reader.site.api.output("reindex")
    assert b"2097152\n19\nidle\n" in printed and printed.endswith(b"nice 19\n")


def test_a_container(read):
    """No container is made: its command runs here, and a stop is the end of all its processes."""
    reader = read("docs/guides/container.md")
    site = reader.site
    (site.dir / "srv/uploads").mkdir()
    jobs = site.dir / "jobs.toml"
    jobs.write_text(re.sub(r"webhook = .*", f"command = 'cat >> {site.dir}/alerts'", jobs.read_text()))
    image = dict(line.split(" ", 1) for line in site.lines("Dockerfile"))

    def start():
        return subprocess.Popen(json.loads(image["CMD"]), cwd=site.dir, env=site.env)

    def has_ticked():
        with suppress(psutil.NoSuchProcess):
            return any(process.name() == "sleep" for process in site.processes())

    container = start()
    until(has_ticked)
    site.drain()
    check_health = image["HEALTHCHECK"].removeprefix("CMD ")
    reader.shell(check_health)
    site.cli("run", "tidy", "--wait")
    assert not site.crontab.exists()

    good = jobs.read_text()
    for text, code in ((good.replace("cron =", "corn ="), 1), (good, 0)):
        cut_off_check = site.block(f"check-{code}", key="jobs.toml")
        site.reboot()
        container.wait()
        jobs.write_text(text)
        container = start()
        until(has_ticked)
        site.drain()
        assert site.state(cut_off_check) == "lost"
        assert site.runs("tidy")[0].state == "succeeded"
        site.api.ack(cut_off_check)
        assert site.api.get(key="jobs.toml").state == ("failed" if code else "succeeded")
        until(lambda: all(news in "".join(site.lines("alerts")) for news in ("lost", "corn")))
        reader.shell(check_health, code)
        site.cli("run", "tidy", "--wait")
    site.reboot()
    container.wait()


def test_i_got_an_alert(read):
    reader = read("docs/guides/got-an-alert.md")
    site = reader.site
    site.tick()
    site.listen()
    reader.type("tsbridge add")
    until(lambda: [alert["job"] for alert in site.alerts()] == ["prices"])
    assert "No such file" in reader.type("tsbridge show")
    site.cli("status", "--check", code=1)
    reader.type("tsbridge ack")
    site.cli("status", "--check")
    reader.type("tsbridge retry")
    assert site.lines("published.csv") == ["tea,3.50"]
