"""Kills each process at each boundary between two durable effects, and then only ticks."""

import itertools
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import until

from tsbridge.db.models import Job, Run

CRASH = [sys.executable, str(Path(__file__).with_name("crash.py"))]
NOTE = "echo $TSBRIDGE_RUN >> ledger; echo run $TSBRIDGE_RUN"
JOBS = f"""
[jobs.plain]
cron = "@yearly"
cwd = "."
command = "{NOTE}; exit 3"

[jobs.chain]
cron = "@yearly"
cwd = "."
steps = {{ a = "{NOTE}; seq 10000", b = "{NOTE}" }}
rules = [{{ when = "TRUE", do = "START a" }}, {{ when = "a COMPLETED", do = "START b" }},
         {{ when = "b COMPLETED", do = "END" }}]
"""


def crash_once(site, role, number):
    """Return the effect before which the process was killed, or None if it never got so far."""
    site.apply(f"channels.file.command = 'cat >> {site.dir}/alerts'\n{JOBS}")
    with site.session():
        Job.update(next_due=time.time() - 1).execute()
    (site.dir / "plan").write_text(f"{role} {number}")
    for launcher, name in (("worker", "worker"), ("on_finish", "hook"), ("background", "background")):
        script = f'export TSBRIDGE_HOME={site.home}\nexec {" ".join(CRASH)} {name} "$@" {"&" * (name == "background")}'
        if name == role or (name == "background" and role in ("advance", "deliver")):
            (site.home / "bin" / launcher).write_text(f"#!/bin/sh\n{script}\n")

    def settled():
        subprocess.run([*CRASH, "tick"], env=site.env, stdout=subprocess.DEVNULL)
        until(lambda: not site.processes("waiter") and not site.processes("worker"))
        runs = site.runs()
        return len(runs) == 2 and all(run.ended_at for run in runs) and site.lines("alerts")

    until(settled, timeout=90)
    effects = site.lines("effects")
    until(lambda: site.tick() and not [*(site.home / "tickets").iterdir(), *(site.home / "receipts").iterdir()])
    return effects[number - 1].strip() if number <= len(effects) else None


def check_promises(site, role):
    ledger = list(map(int, site.lines("ledger")))
    with site.session():
        commands = list(Run.select().where(~Run.slotless))
    assert sorted(run.job for run in site.runs()) == ["chain", "plain"]
    assert len(ledger) == len(set(ledger))
    assert len(commands) == 3
    for run in commands:
        if role == "worker" and (run.state == "lost" or run.signal == 9):  # killed between the fork and the result
            continue
        assert (run.id in ledger, run.exit_code) == (True, 3 if run.job == "plain" else 0)
        assert site.api.output(run.id).startswith(b"run %d\n" % run.id)
        assert b"cut" not in site.api.output(run.id)
    assert sum(run.state == "lost" or run.signal == 9 for run in commands) <= 1
    assert "plain" in [alert["job"] for alert in site.alerts()]


@pytest.mark.parametrize(
    ("role", "first", "stride", "expected"),
    [
        ("tick", 1, 1, {"write", "commit", "call", "_set_each"}),
        ("advance", 1, 2, {"commit"}),
        ("advance", 2, 2, {"unlink"}),
        ("worker", 1, 1, {"pwrite", "rename", "fsync", "fork", "execve", "_exit"}),
        ("hook", 1, 1, {"rename", "wake"}),
        ("deliver", 1, 1, {"call", "execute"}),
    ],
)
def test_every_crash_point(make_site, role, first, stride, expected):
    hit = []
    for number in itertools.count(first, stride):
        site = make_site(f"s{number}")
        effect = crash_once(site, role, number)
        check_promises(site, role)
        site.close()
        if not effect:
            break
        hit.append(effect)
    print(f"{role}: killed before {len(hit)} effects: {' '.join(hit)}")
    assert set(hit) >= expected
