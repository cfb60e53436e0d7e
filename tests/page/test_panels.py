"""The page's panels and lists, in Chromium."""

import shlex
import time

import pytest
from selenium.webdriver.support.wait import WebDriverWait

from tests.support import browser as chromium
from tests.support.rig import Rig
from tsbridge.db.backend import connection
from tsbridge.home import account
from tsbridge.page import render
from tsbridge.runner import tickets

pytestmark = pytest.mark.xdist_group("chromium")
JOBS = """
jobs.export.command = "x"
jobs.lost.command = "x"
[jobs.backup]
steps.stop = "x"
steps.copy = { command = "x", after = "stop" }
steps.check = { command = "x", after = "copy" }
steps.start = { command = "x", after = "check", cleans_up = "stop" }
"""


def end(rig, *codes, **result):
    for code in codes:
        run = rig.running()[0]
        rig.advance(20)
        rig.finish(run, code, **result)


@pytest.fixture(scope="module")
def show(need, tmp_path_factory):
    need(chromium.is_present(), "chromium and chromedriver")
    rig = Rig(tmp_path_factory.mktemp("panels"))
    rig.api.apply_text(JOBS)
    rig.api.run("export")
    end(rig, 3)
    rig.api.retry(1)
    end(rig, 3)
    rig.api.retry(2)
    end(rig, 0)
    rig.api.run("lost")
    end(rig, 126, cause=tickets.CANNOT_START, fault="no such directory")
    rig.api.run("backup")
    end(rig, 0, 1, 4)
    rig.api.submit_many(["x"] * 40, batch="photos")
    end(rig, *[1] * 12, *[0] * 28)
    rig.api.report(rig.dir / "whole.html")
    rig.api.report(rig.dir / "private.html", no_output=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(render, "MOST_DETAILED", 0)
        rig.api.report(rig.dir / "full.html")
    rig.close()
    connection.close()
    with chromium.Browser() as browser:

        def show(fragment="", page="whole"):
            browser.show(rig.dir / f"{page}.html", rig.now, fragment=fragment)
            return browser

        show.home = rig.home.path
        yield show


def panel(browser):
    return browser.one("dialog[open]").text


def wait_for(browser, condition):
    WebDriverWait(browser, 30, poll_frequency=0.05).until(lambda _: condition())


def titles(browser):
    """Of the open panel, if there is one."""
    return browser.execute_script("return [...document.querySelectorAll('dialog[open] h2')].map((e) => e.innerText)")


@pytest.mark.parametrize("page", ["whole", "full", "private"])
@pytest.mark.parametrize(("run", "command"), [(4, "retry"), (5, "resume")])
def test_a_failure_has_its_command_ready_to_copy(show, page, run, command):
    browser = show(f"#run-{run}", page)
    browser.one("dialog[open] .copy").click()
    program = ["tsbridge"] if page == "private" else ["sudo", "-u", account().pw_name, f"{show.home}/bin/tsbridge"]
    assert shlex.split(browser.execute_script("return getSelection().toString()")) == [*program, command, str(run)]
    wait_for(browser, lambda: browser.one("dialog[open] .copy").text == "Copied")
    assert (show.home in browser.page_source) == (page != "private")


@pytest.mark.parametrize(("works", "answer"), [("true", "Copied"), ("false", "Selected")])
def test_copy_says_what_it_did_where_there_is_no_clipboard(show, works, answer):
    browser = show()
    browser.execute_script(f"delete Navigator.prototype.clipboard; document.execCommand = () => {works}")
    browser.one("#failures .copy").click()
    assert browser.one("#failures .copy").text == answer


def test_a_run_that_is_named_is_a_link(show):
    browser = show("#run-2")
    assert [link.text for link in browser.all("dialog[open] dd a")] == ["run 1", "run 3"]
    browser.one("dialog[open] dd a").click()
    assert titles(browser) == ["export run 1"]


def test_a_run_that_is_named_in_a_reason_is_a_link(rig):
    first = rig.api.submit("x")
    rig.api.submit("x")
    rig.cycle()
    assert rig.api.page().count(f'behind <a href="#run-{first}">run {first}</a>') == 2  # in "Right now" and its panel


def test_a_batch_lists_its_failures_first(show):
    browser = show()
    browser.one('.lane[data-name="batch photos"] > :first-child').click()
    results = [cell.text for cell in browser.all("dialog[open] .state")]
    assert results[:13] == ["failed, exit code 1"] * 12 + ["succeeded"]
    browser.one("dialog[open] tbody a").click()
    assert "photos, number 12" in panel(browser)


def test_what_a_later_retry_made_good_is_closed(show):
    browser = show()
    marks = browser.all('.lane[data-name="export"] .mark')
    assert [mark.get_attribute("class") for mark in marks] == ["mark closed", "mark closed", "mark good"]
    browser.one('tr[data-name="export"] th').click()
    results = [cell.text for cell in browser.all("dialog[open] .state")]
    assert results == ["succeeded"] + ["failed, exit code 3 (closed)"] * 2
    text = panel(show("#run-1"))
    assert ("not an open failure" in text, "tsbridge retry" in text) == (True, False)


@pytest.mark.parametrize("page", ["whole", "full"])
def test_a_shared_link_opens_with_the_job_the_result_and_the_zone(show, page):
    text = panel(show("#run-3", page))
    assert ("export" in text, "succeeded" in text, "20s" in text) == (True, True, True)
    assert any(f" {zone}" in text for zone in time.tzname)
    assert "Run 999 is not on this page" in panel(show("#run-999", page))


def test_no_output_gives_no_wrong_cause(show):
    assert "a clean-up failed" in panel(show("#run-5", "private"))
    assert show("#run-4", "private").one("dialog[open] .result").text == "failed, exit code 126"


@pytest.mark.parametrize("page", ["whole", "private"])
def test_a_chain_names_its_clean_ups_and_why_a_step_was_skipped(show, page):
    skipped, clean_up = [note.text for note in show("#run-5", page).all("dialog[open] th small")]
    assert ("copy" if page == "whole" else "a step before it did not succeed") in skipped
    assert clean_up == "clean-up of stop"


@pytest.mark.parametrize("way", ["button", "browser"])
def test_back_goes_up_one_level(show, way):
    browser = show("#run-5")
    browser.find_element("link text", "Other runs of backup").click()
    browser.one("dialog[open] tbody a").click()
    browser.find_element("link text", "copy").click()
    for title in ("backup run 5", "Runs of backup", "backup run 5"):
        browser.back() if way == "browser" else browser.one("dialog[open] .back").click()
        wait_for(browser, lambda title=title: titles(browser) == [title])
    assert browser.all("dialog[open] .back") == []
    browser.back()
    wait_for(browser, lambda: browser.current_url.endswith(".html") and not titles(browser))


@pytest.mark.parametrize("fragment", ["", "#run-5"])
def test_close_leaves_all_levels_and_no_entry_behind(show, fragment):
    browser = show(fragment)
    if not fragment:
        browser.one('tr[data-name="backup"] a').click()
    browser.find_element("link text", "copy").click()
    browser.one("dialog[open] .close").click()
    wait_for(browser, lambda: browser.current_url.endswith(".html") and not titles(browser))
    browser.back()
    assert browser.current_url == "about:blank"


def test_a_chain_s_list_has_its_runs_and_not_their_steps(show):
    browser = show("#run-5")
    browser.find_element("link text", "Other runs of backup").click()
    assert [link.text for link in browser.all("dialog[open] tbody a")] == ["5"]
