"""tsbridge as it is installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import harness
from tests.support.harness import ROOT, until

pytestmark = pytest.mark.installed
UV = str(Path(sys.executable).with_name("uv"))


def call(*argv, **options):
    return subprocess.run(list(map(str, argv)), check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    return tmp_path / "source"


def test_a_wheel_runs_the_loop_and_queued_work_survives_its_replacement(make_site, tmp_path, source, monkeypatch, need):
    need(shutil.which("git"), "git")
    call(UV, "build", "--python", sys.executable, "--out-dir", tmp_path / "dist", source)
    old = tmp_path / "old venv"
    call(UV, "venv", "--python", sys.executable, old)
    call(UV, "pip", "install", "--python", old / "bin/python", *(tmp_path / "dist").glob("*.whl"))
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m", "t"],
    ):
        call("git", *arguments, cwd=source)
    tools = os.environ | {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}
    call(UV, "tool", "install", "--python", sys.executable, f"git+file://{source}", env=tools)

    site = make_site()
    monkeypatch.setattr(harness, "COMMAND", old / "bin/tsbridge")
    site.cli("submit", "--wait", "exit 3", code=3)
    assert "old venv" in (site.home / "bin/on_finish").read_text()
    site.cli("submit", site.gate())
    site.cli("submit", "echo ran >> ledger")
    until(lambda: site.lines("gate.pids"))
    site.settle()
    shutil.rmtree(old)
    monkeypatch.setattr(harness, "COMMAND", tmp_path / "bin/tsbridge")
    site.cli("tick")
    site.release()
    until(lambda: [run["exit_code"] for run in site.json("history")] == [0, 0, 3])
    assert site.lines("ledger") == ["ran"]


def test_install_ts_does_nothing_if_it_is_there(site):
    site.program("apt-get", "exit 1")
    assert call("sh", ROOT / "scripts/install_ts.sh", env=site.env).startswith("task-spooler is installed")


def test_the_demonstration(site, source):
    # uv stands in for venv and pip, which take ten times as long. scripts/test.sh has been through the real ones.
    call(UV, "venv", "--python", sys.executable, source / ".venv")
    pip = site.program("pip", f'for last; do :; done; exec "{UV}" pip install -q --python .venv --editable "$last"')
    pip.rename(source / ".venv/bin/pip")
    shown = call("sh", source / "scripts/demo.sh", env=site.env)
    assert "backup failed with exit code 3" in shown
    assert "1 job is failing: backup" in shown
    assert "backup" in (source / "demo.html").read_text()
    assert not site.crontab.exists()
