import shutil

import pytest
from harness import ROOT
from storm import Storm

SAFEGUARDS = {
    "slots exceeded": ("spool/worker.py", 'not order["local"] or _has_room', "True or _has_room"),
    "started twice": ("engine/collect.py", 'if end is None and "command" not in status and', "if end is None and"),
}


def test_a_short_storm_breaks_no_promise(make_site):
    storm = Storm(make_site(), seed=1)
    storm.blow(runs=200, faults=50)
    assert list(storm.breaches()) == []


@pytest.mark.parametrize("breach", SAFEGUARDS)
def test_the_storm_notices_a_safeguard_that_is_removed(make_site, tmp_path, breach):
    for folder in ("tsbridge", "hooks"):
        shutil.copytree(ROOT / folder, tmp_path / "broken" / folder)
    name, safeguard, without = SAFEGUARDS[breach]
    source = tmp_path / "broken/tsbridge" / name
    assert safeguard in source.read_text()
    source.write_text(source.read_text().replace(safeguard, without))
    launchers = tmp_path / "broken/tsbridge/spool/home.py"
    launchers.write_text(
        launchers.read_text().replace("{processes.OWN}=1 ", f"{{processes.OWN}}=1 PYTHONPATH={tmp_path}/broken ")
    )
    site = make_site()
    site.env["PYTHONPATH"] = str(tmp_path / "broken")
    storm = Storm(site, seed=2)
    storm.blow(runs=150, faults=60)
    assert any(found.startswith(breach) for found in storm.breaches())
