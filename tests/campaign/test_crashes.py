"""Kills each of tsbridge's processes before each of its durable effects, also those of its recovery."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.campaign.audit import Campaign
from tests.support.harness import until
from tsbridge.runner import wakeup

TICK = [sys.executable, str(Path(__file__).with_name("crash.py")), "tick"]


def add_work(campaign, role):
    """A due time, a chain with a clean-up, one-offs that share tickets, and a cancel."""
    if role != "cycle":
        campaign.make_due("two")
    if role == "hook":  # which runs the cycles only for a job that has a worker to itself
        return
    campaign.run("quick")
    campaign.submit("three", "flood", max_output=50_000)
    runs = campaign.submit_batch("default", ["short"] * 40 + ["long"] + ["short"] * 5)
    campaign.cancel(runs[-2])


def recover(site, role):
    """Only ticks mend things. A whole tick would do the background process's work, so that gets just a new waiter."""
    if role != "cycle":
        subprocess.run(TICK, env=site.env, stdout=subprocess.DEVNULL)
        until(lambda: role != "hook" or not (site.processes("client") or site.processes("hook")))
        until(lambda: not site.processes("worker") or not site.processes("background"))  # a tick would add nothing
    elif not site.processes("background"):
        wakeup.replace_waiter(str(site.home))
        wakeup.wake(str(site.home), start=False)


def finish(campaign, role):
    def is_done():
        recover(campaign.site, role)
        return not campaign.unfinished() and not campaign.has_undelivered_alerts()

    until(is_done, timeout=300)


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("tick", {"rename", "commit", "call", "unlink", "become_waiter"}),
        ("cycle", {"read", "rename", "commit", "call", "unlink"}),
        ("worker", {"pwrite", "rename", "fsync", "posix_spawn", "unlink", "wake", "_exit"}),
        ("hook", {"rename", "commit", "unlink"}),
        ("deliver", {"call", "commit"}),
    ],
)
def test_every_crash_point(make_site, role, expected):
    campaign = Campaign(site := make_site())
    campaign.define_chain("quick", campaign.backup("short"))
    (site.dir / "victim").write_text(role)
    (points := site.dir / "points").mkdir()
    site.settle()
    subprocess.run(TICK, env=site.env)
    before, hit = None, set()
    while hit != before:  # a death can keep a round's work from coming to a later point
        add_work(campaign, role)
        finish(campaign, role)
        before, hit = hit, {point.name for point in points.iterdir()}
    print(f"{role}: killed at {len(hit)} points")
    site.tick()
    assert campaign.breaches(may_lose=len(hit) if role == "worker" else 0) == []
    assert {name.partition(".")[0] for name in hit} >= expected
    assert role != "worker" or any(name.endswith(".again") for name in hit)
