"""A short storm, and proof that its audit notices a safeguard that is removed.

Those faults are staged, with a command that waits at a gate. A storm would meet them only by chance.
"""

import shutil

import pytest

from tests.campaign.audit import Campaign
from tests.campaign.storm import Storm
from tests.support.harness import ROOT, kill, until


def test_a_short_storm_breaks_no_promise(make_site):
    storm = Storm(make_site(), seed=1)
    for chain in ("few", "all"):  # chance may pick no list in so short a storm
        storm.run(chain)
    storm.blow(runs=150, faults=30)
    assert storm.calm() == []


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def campaign_without(make_site, tmp_path):
    """A campaign on a copy of the product, in which something else takes the place of a safeguard."""

    def make(file, safeguard, instead):
        broken = tmp_path / "broken"
        for folder in ("tsbridge", "hooks"):
            shutil.copytree(ROOT / folder, broken / folder)
        replace_in(broken / "tsbridge" / file, safeguard, instead)
        replace_in(
            broken / "tsbridge/launchers.py", "export TSBRIDGE_HOME", f"export PYTHONPATH={broken} TSBRIDGE_HOME"
        )
        site = make_site()
        site.env["PYTHONPATH"] = str(broken)
        campaign = Campaign(site)
        site.tick()
        site.settle()
        return campaign

    return make


def kill_the_worker_of_a_held_run(campaign):
    run = campaign.submit("default", "held")
    until(lambda: (run, 1) in campaign.ledger().starts)
    kill(campaign.site.processes("worker"))
    return run


def first_breaches(campaign):
    return until(lambda: campaign.site.tick() and list(campaign.ledger().breaches()))


def test_the_audit_notices_that_slots_are_exceeded(campaign_without):
    campaign = campaign_without("runner/claims.py", "and not _has_room", "and False and not _has_room")
    held = campaign.submit("default", "held")
    until(lambda: (held, 1) in campaign.ledger().starts)
    later = campaign.run("default")
    until(lambda: campaign.site.api.get(later).ts_id)  # it waits in the line of ts, which will start it at once
    kill(campaign.site.processes("worker"))
    assert first_breaches(campaign) == [f"slots exceeded: {(later, 1)} beside {[(held, 1)]}"]


def test_the_audit_notices_an_attempt_that_starts_twice(campaign_without):
    campaign = campaign_without("runner/tickets.py", "self.current = record", "pass")
    held = kill_the_worker_of_a_held_run(campaign)
    assert f"started twice: {(held, 1)}" in first_breaches(campaign)


@pytest.mark.parametrize(
    ("safeguard", "instead", "starts", "breach"),
    [
        ("run.definition.parallel or ", "", 2, "parallel exceeded"),
        ("file.seek(offset)", "pass", 1, "forgotten or doubled"),
    ],
)
def test_the_audit_notices_a_list_that_goes_wrong(campaign_without, safeguard, instead, starts, breach):
    campaign = campaign_without("scheduler/chains/items.py", safeguard, instead)
    campaign.define_chain("held", campaign.for_each("held", parallel=1))
    chain = campaign.run("held")
    until(lambda: len(campaign.ledger().starts) >= starts)
    campaign.site.release()
    campaign.site.wait(chain)
    assert any(found.startswith(breach) for found in campaign.breaches(may_lose=0))


def test_the_audit_notices_a_missing_clean_up(campaign_without):
    campaign = campaign_without("scheduler/chains/driver.py", "course.close(skips_clean_up)", "course.close(True)")
    campaign.define_chain("held", campaign.backup("held"))
    chain = campaign.run("held")
    until(lambda: len(campaign.ledger().starts) == 2)
    campaign.cancel(chain)
    campaign.site.wait(chain)
    assert f"no clean-up: {chain}" in campaign.breaches(may_lose=0)


def test_the_audit_notices_a_report_that_starts_too_early(campaign_without):
    campaign = campaign_without("scheduler/admission/blockers.py", "_restore, _after_jobs,", "_restore,")
    site = campaign.site
    site.api.pause("load")
    campaign.put_a_file()
    campaign.make_due("report")
    site.tick()
    site.wait("report")
    site.api.unpause("load")
    until(lambda: not campaign.unfinished())
    assert any(found.startswith("started too early") for found in campaign.breaches(may_lose=0))
