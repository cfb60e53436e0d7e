"""The main ways through tsbridge under another build of Python, such as conda-forge's, which lacks some of `os`.

TSBRIDGE_TEST_PYTHON names it. It needs tsbridge's dependencies; the code is this checkout's.
"""

import json
import os
import subprocess
import time

import pytest

from tests.support.harness import ROOT
from tsbridge.db.models import Job

PYTHON = os.environ.get("TSBRIDGE_TEST_PYTHON")
JOBS = """
[channels.file]
command = "cat >> {dir}/alerts"

[jobs.due]
cron = "@yearly"
env_file = "secrets.env"
command = "echo $TOKEN; exit 3"

[jobs.chain.steps]
first = 'echo NAME=value >> "$TSBRIDGE_OUTPUT"'
second = {{ command = "echo $NAME", after = "first" }}

[jobs.slow]
command = "sleep 99"
timeout = "0.2s"

[jobs.reader]
command = "cat"
stdin = "some input"
"""


@pytest.fixture
def python(tmp_path, need):
    """A virtual environment over that Python, in which this checkout comes first."""
    need(PYTHON, "another Python, named by TSBRIDGE_TEST_PYTHON")
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", "--system-site-packages", tmp_path / "venv"], check=True)
    (libraries,) = (tmp_path / "venv").glob("lib/python*[0-9t]/site-packages")
    (libraries / "checkout.pth").write_text(f"{ROOT}\n")
    return tmp_path / "venv/bin/python"


def test_the_main_loop_a_chain_a_timeout_and_stdin(make_site, python):
    site = make_site()

    def tsbridge(*arguments, code=0):
        command = [python, "-m", "tsbridge", *arguments]
        done = subprocess.run(command, env=site.env, cwd=site.dir, capture_output=True, text=True, timeout=120)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr and "Warning" not in done.stderr
        return done.stdout

    (site.dir / "secrets.env").write_text("TOKEN=hunter2\n")
    (site.dir / "jobs.toml").write_text(JOBS.format(dir=site.dir))
    tsbridge("init", "--no-crontab")
    tsbridge("apply", "jobs.toml")
    tsbridge("tick")  # from now on, this process leaves the launchers alone
    with site.session():
        Job.update(next_due=time.time()).where(Job.name == "due").execute()
    tsbridge("tick")
    tsbridge("run", "chain", "--wait")
    tsbridge("run", "slow", "--wait", code=124)
    tsbridge("run", "reader", "--wait")

    assert json.loads(tsbridge("show", "due", "--json"))["exit_code"] == 3
    assert site.api.output("due") == b"*******\n"
    assert site.api.output("chain", step="second") == b"value\n"
    assert site.api.output("reader") == b"some input"
    assert [alert["job"] for alert in site.alerts()] == ["due", "slow"]
    assert str(python) in (site.home / "bin/worker").read_text()
    assert site.quiet() == []
