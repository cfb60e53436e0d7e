"""The page's open failures: the list, the commands, the items of a `for_each`, and what stays private."""

import os
import re
import shlex

import pytest

from tests.page.test_page import MARKUP
from tests.support import browser as chromium
from tests.support.rig import Rig
from tsbridge.db import remedies
from tsbridge.db.backend import connection
from tsbridge.page import details, render

pytestmark = pytest.mark.xdist_group("chromium")
JOBS = """
channels.ops.command = "true"
jobs.export = { command = "SECRET-command", params = { TO = "ledger" } }
jobs.mended.command = "x"
jobs.acked.command = "x"
jobs.thumbs = { command = "x", for_each = "SECRET-lister" }
[jobs.invoices]
steps.fetch = "x"
steps.render = { command = "x", for_each = "x", after = "fetch" }
steps.mail = { command = "x", after = "render" }
"""


def end(rig, *codes, output="error: it went wrong"):
    for code in codes:
        run = rig.running()[0]
        rig.advance(400)
        rig.finish(run, code, f"working\n{output} in {run}\n".encode())


def end_list(rig, codes):
    rig.list_items(rig.running()[0], *codes)
    for item, code in codes.items():
        end(rig, code, output=f"SECRET-output of {item}")


def bad_night(rig):
    rig.api.apply_text(JOBS)
    (inbox := rig.dir / "SECRET-folder").mkdir()
    rig.api.define("load", "x", on_file=f"{inbox}/*", settle="0s")
    (locked := rig.dir / "locked").symlink_to(locked)
    rig.api.define("unreadable", "x", on_file=f"{locked}/*")
    for number in range(8):
        (file := inbox / f"SECRET-file-{number}.csv").touch()
        os.utime(file, (rig.now - 9, rig.now - 9))
    rig.tick()
    end(rig, *[1] * 7, 0)
    rig.api.run("export", params={"TO": "SECRET-param"}, env={"SECRET_variable": "x"})
    end(rig, 3)
    for job, code in (("mended", 1), ("mended", 0), ("acked", 1)):
        rig.api.run(job)
        end(rig, code)
    rig.api.ack("acked", reason="SECRET-excuse")
    rig.api.run("thumbs")
    end_list(rig, {"SECRET-item": 4, "fine": 0, MARKUP: 5})
    rig.api.run("invoices")
    end(rig, 0)
    end_list(rig, {"ann": 0} | {f"SECRET-customer-{code}": code for code in range(2, 7)})
    rig.api.submit_many(["SECRET-convert"] * 4, batch="talks")
    end(rig, 1, 0, 1, 1)
    rig.api.submit("SECRET-sendmail", key="SECRET-key")
    end(rig, 75)
    rig.tick()


@pytest.fixture(scope="module")
def show(need, tmp_path_factory):
    need(chromium.is_present(), "chromium and chromedriver")
    rig = Rig(tmp_path_factory.mktemp("failures"))
    bad_night(rig)
    rig.api.report(rig.dir / "whole.html")
    rig.api.report(rig.dir / "private.html", no_output=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(render, "MOST_DETAILED", 0)
        rig.api.report(rig.dir / "full.html")
    status = rig.api.status()
    rig.close()
    connection.close()
    with chromium.Browser() as browser:

        def show(run=None, page="whole", **options):
            browser.show(rig.dir / f"{page}.html", rig.now, fragment=f"#run-{run}" if run else "", **options)
            return browser

        show.status = status
        show.last = {job.name: job.last.run for job in status.jobs if job.last}
        yield show


def texts(browser, selector):
    return [" ".join(each.text.split()) for each in browser.all(selector)]


def commands(browser, within):
    """Without the `sudo` and the path before each."""
    whole = [code.get_property("textContent") for code in browser.all(f"{within} .remedy code")]
    return [" ".join(shlex.split(text)[4:]) for text in whole]


def offered(rig):
    """The commands anywhere on the page."""
    return set(re.findall(r"</span>tsbridge ([^<]*)</code>", rig.api.page(no_output=True)))


def test_the_list_and_its_commands_are_those_of_status(show):
    expected = []
    for group in show.status.open_failures:
        expected += [group.remedy] if group.count > 1 else []
        expected += [failure.remedy for failure in group.latest]
    browser = show()
    assert commands(browser, "#failures") == expected
    assert {"retry load", "retry --batch talks", f"resume {show.last['invoices']}"} < set(expected)
    load = texts(browser, '[data-lane="load"] li')
    assert (load[0].startswith("load 7 failures"), load[-1]) == (True, "and 2 more: see tsbridge history --open")
    assert "SECRET-file-6.csv" in load[1]
    assert "To repeat just what failed" in browser.one('[data-lane="invoices"]').text


def test_copy_takes_the_whole_of_a_command_that_is_cut_short(show):
    browser = show()
    browser.one("#failures .copy").click()
    whole = browser.one("#failures .remedy code").get_property("textContent")
    assert (browser.execute_script("return getSelection().toString()"), whole[:8]) == (whole, "sudo -u ")


def test_a_run_has_its_file_or_its_key(show):
    assert "SECRET-folder/SECRET-file-0.csv" in show(1).one("dialog[open] dl").text
    assert "Key\nSECRET-key" in show(show.status.failed_one_off).one("dialog[open] dl").text


def test_no_output_leaves_out_all_that_tells_the_failures_apart(rig):
    bad_night(rig)
    planted = "command file folder param variable excuse item output customer convert sendmail key"
    assert set(re.findall(r"SECRET[-_]([a-z]+)", rig.api.page())) >= set(planted.split())
    page = rig.api.page(no_output=True)
    assert (re.findall(r".*SECRET.*", page), str(rig.dir) in page, "injected" in page) == ([], False, False)
    assert ("item 6" in page, "failed, exit code 6" in page) == (True, True)


def test_a_batch_s_list_and_a_run_without_details_have_the_command_for_all(show):
    browser = show()
    browser.one('.lane[data-name="batch talks"] > :first-child').click()
    assert commands(browser, "dialog[open]") == ["retry --batch talks"]
    assert commands(show(1, "full"), "dialog[open]") == ["retry load"]
    assert commands(show(show.last["acked"], "full"), "dialog[open]") == []


def test_each_failed_item_has_its_text_code_and_output(show):
    browser = show(show.last["thumbs"])
    first, second = texts(browser, "dialog[open] .items li")
    assert first.startswith("item 1 SECRET-item failed, exit code 4 working SECRET-output of SECRET-item")
    assert second.startswith(f"item 3 {MARKUP} failed, exit code 5")
    assert browser.find_elements("id", "injected") == []
    browser.one("dialog[open] .items a").click()
    assert "Item\nSECRET-item" in browser.one("dialog[open] dl").text


def test_a_list_that_cannot_be_made_has_its_output(rig):
    rig.api.define("outer", steps={"each": {"command": "x", "for_each": "x"}})
    rig.api.run("outer")
    end(rig, 3, output="no database")
    assert 'class="last-line">no database' in rig.api.page()


def test_a_chain_has_the_failed_items_of_its_steps(show):
    browser = show(show.last["invoices"])
    assert browser.one("dialog[open] .result").text.endswith("render (exit code 2)")
    assert "Items of render 1 of 6 done, 5 failed" in texts(browser, "dialog[open] h3")
    for code, text in zip(range(2, 7), texts(browser, "dialog[open] .items li"), strict=True):
        assert f"customer-{code} failed, exit code {code} working SECRET-output of SECRET-customer-{code}" in text


def test_items_that_are_chains_have_their_output_and_a_long_list_is_cut(rig, monkeypatch):
    monkeypatch.setattr(details, "MOST_ITEMS", 2)
    rig.api.define("inner", steps={"work": "x"})
    rig.api.define("outer", steps={"each": {"job": "inner", "for_each": "x"}})
    rig.api.run("outer")
    end_list(rig, {"a": 1, "b": 1, "c": 1})
    panel = re.search(r'<dialog id="run-1".*?</dialog>', rig.api.page(), re.DOTALL)[0]
    assert re.findall(r"SECRET-output of (\w)", panel) == ["a", "b"]
    (batch,) = re.findall(r"history --batch '(\S+)' --problems", panel)
    assert len(list(rig.api.history(batch=batch, problems=True))) == 3


def test_only_problems_keeps_what_the_verdict_names(show):
    browser = show()
    browser.one("#troubled-only").click()
    jobs, lanes = (
        {each.get_attribute("data-name") for each in browser.all(f"{kind}[data-name]")} for kind in ("tr", ".lane")
    )
    assert jobs == {*show.status.failing, "unreadable"} == {"export", "invoices", "load", "thumbs", "unreadable"}
    assert lanes == {*show.status.failing, "batch talks", "(one-offs)"}


def test_a_folder_is_a_problem_only_while_it_cannot_be_read(rig):
    (folder := rig.dir / "inbox").symlink_to(folder)
    rig.api.define("load", "x", on_file=f"{folder}/*")
    rig.tick()
    assert '<tr class="troubled"' in rig.api.page()
    folder.unlink()
    folder.mkdir()
    rig.tick()
    assert '<tr class="troubled"' not in rig.api.page()


def test_a_phone_needs_no_sideways_scrolling(show):
    browser = show(show.last["invoices"], width=360)
    for element in ("html", "dialog[open]"):
        assert browser.one(element).get_property("scrollWidth") <= 360


def test_only_work_that_is_undone_has_a_command(rig):
    rig.api.define("chain", steps={"a": "x", "b": {"command": "x", "after": "a"}})
    rig.api.run("chain")
    end(rig, 0, 1)
    assert offered(rig) == {"resume 1"}
    second = rig.api.run("chain")
    end(rig, 1)
    assert offered(rig) == {f"resume {second}"}
    rig.api.run("chain")
    rig.drain()
    assert offered(rig) == set()


def test_a_resume_that_would_be_refused_is_not_offered(rig):
    rig.api.define("chain", steps={"a": "x", "b": {"command": "x", "after": "a"}})
    rig.api.run("chain")
    end(rig, 0, 1)
    rig.api.run("chain", start=["b"])
    rig.drain()
    assert offered(rig) == {"retry 1"}


def test_an_open_failure_that_is_older_than_the_timeline_has_its_details(rig):
    rig.api.define("old", "x")
    rig.api.run("old")
    end(rig, 1)
    rig.tick(rig.now + 9 * 86400)
    assert '<dialog id="run-1"' in rig.api.page()


def test_no_command_is_worked_out_for_a_closed_failure(rig, monkeypatch):
    rig.api.define("often", "x")
    for _ in range(5):
        last = rig.api.run("often")
        end(rig, 1)
    asked = set()
    monkeypatch.setattr(remedies, "verb_for", lambda run: asked.add(run.id) or "retry")
    rig.api.page()
    assert asked == {last}
