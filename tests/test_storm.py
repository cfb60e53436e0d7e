import shutil

import pytest
from harness import ROOT
from storm import Storm

# For each breach: the file, the safeguard, what takes its place, and the work that shows it soonest.
SAFEGUARDS = {
    "slots exceeded": ("runner/claims.py", "if count_slots and not _has_room", "if False and not _has_room", "one-off"),
    "started twice": ("runner/tickets.py", "self.current = record", "pass", "one-off"),
    "no clean-up": ("scheduler/chains/driver.py", "course.close(skips_clean_up)", "course.close(True)", "hurried"),
}
MOST_GUSTS = 20


def test_a_short_storm_breaks_no_promise(make_site):
    storm = Storm(make_site(), seed=1)
    storm.blow(runs=150, faults=30)
    assert storm.calm() == []


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("breach", SAFEGUARDS)
def test_the_storm_notices_a_safeguard_that_is_removed(make_site, tmp_path, breach):
    broken = tmp_path / "broken"
    for folder in ("tsbridge", "hooks"):
        shutil.copytree(ROOT / folder, broken / folder)
    name, safeguard, without, work = SAFEGUARDS[breach]
    replace_in(broken / "tsbridge" / name, safeguard, without)
    replace_in(broken / "tsbridge/launchers.py", "export TSBRIDGE_HOME", f"export PYTHONPATH={broken} TSBRIDGE_HOME")
    site = make_site()
    site.env["PYTHONPATH"] = str(broken)
    storm = Storm(site, seed=2, work={work: 1}, faults={"worker": 1})
    for _ in range(MOST_GUSTS):
        storm.blow(runs=storm.made() + 10, faults=storm.faults.total() + 4)
        storm.die_down()
        if any(found.startswith(breach) for found in storm.breaches(may_lose=storm.faults.total())):
            return
    pytest.fail(f"the storm never reported: {breach}")
