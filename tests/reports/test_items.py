"""What users see of a run with `for_each`."""

import pytest

from tests.scheduler.chains.test_for_each import give_list, items
from tsbridge.db.models import Batch, Run

WORK = 'echo "did $TSBRIDGE_ITEM"; test $TSBRIDGE_POSITION = 1'
LISTER = "printf 'ann\\nbob\\ncid\\n'"


@pytest.mark.parametrize("kind", ["job", "step", "chains"])
def test_the_first_failed_item_speaks_for_all(site, kind):
    site.listen()
    site.define("inner", steps={"work": WORK})
    each = {"for_each": LISTER} | ({"job": "inner"} if kind == "chains" else {"command": WORK})
    site.define("job", **(each if kind == "job" else {"steps": {"each": each}}))
    run = site.wait(site.api.run("job"))
    found = run.items if kind == "job" else run.steps[0].items
    assert (found.progress.done, found.progress.failed) == (1, 2)
    assert [site.api.get(each.run).item for each in found.first_failed] == ["bob", "cid"]
    (alert,) = site.alerts()
    assert "2 of 3 items failed: bob" in alert["body"]
    shown = site.cli("show", str(run.id)).stdout
    assert "1 of 3 done, 2 failed" in shown
    for text in (alert["output"], shown):
        assert ("did bob" in text, "did ann" in text, "did cid" in text) == (True, False, False)
    assert site.api.output(run.id).count(b"did ") == 3
    assert [each.id for each in site.runs()] == [run.id]


def test_a_list_that_fails_speaks_for_itself(site):
    site.listen()
    site.define("job", "true", for_each="echo no database >&2; exit 3")
    run = site.wait(site.api.run("job"))
    assert "no database" in site.alerts()[0]["output"]
    assert "no database" in site.cli("show", str(run.id)).stdout


def test_items_that_a_cancel_kept_from_starting_do_not_wait(driver):
    rig = driver.rig
    run = driver.run({"each": {"for_each": "list", "parallel": 1}})
    give_list(rig, *"abc")
    rig.finish(items(rig)["a"])
    progress = driver.get(run).steps[0].items.progress
    assert (progress.done, progress.running, progress.waiting) == (1, 1, 1)
    rig.api.cancel(run)
    rig.drain()
    progress = driver.get(run).steps[0].items.progress
    assert (progress.done + progress.cancelled, progress.waiting) == (3, 0)


def test_a_crontab_gets_no_line_that_would_run_without_an_item(site):
    site.define("job", "true", for_each="echo a", cron="0 0 * * *")
    assert "cron has no for_each" in site.cli("export", "--crontab").stdout


def test_the_page_counts_items_and_leads_to_the_first_failure(site):
    site.define("job", WORK, for_each=LISTER)
    site.wait(site.api.run("job"))
    site.cli("report", "-o", "page.html")
    page = (site.dir / "page.html").read_text()
    assert ("1 of 3 done" in page, "did bob" in page) == (True, True)


def test_items_and_their_batch_are_pruned_with_their_run(site):
    site.define("job", "true", for_each=LISTER)
    first, last = (site.wait(site.api.run("job")) for _ in range(2))
    site.cli("prune", "--older-than", "1d", shift=3 * 86400)
    with site.session():
        assert {run.parent for run in Run.select()} == {None, last.id}
        assert [batch.name for batch in Batch.select()] == [f"job#{last.id}"]
    assert site.api.get(last.id).items.progress.done == first.items.progress.done == 3
