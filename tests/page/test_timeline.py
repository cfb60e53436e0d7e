"""The page's timeline and table of jobs, in Chromium."""

from datetime import datetime, timedelta

import pytest

from tests.page.test_page import add_runs, take
from tests.support import browser as chromium
from tsbridge.states import State

pytestmark = pytest.mark.xdist_group("chromium")


@pytest.fixture(scope="module")
def browser(need):
    need(chromium.is_present(), "chromium and chromedriver")
    with chromium.Browser() as browser:
        yield browser


def show(browser, rig, width=1280):
    rig.api.report(path := rig.dir / "page.html")
    browser.show(path, rig.now, width=width, height=700)


def test_the_morning_s_page_has_tonight_s_collisions(browser, rig):
    rig.api.define("backup", "x")
    rig.api.run("backup")
    take(rig, 7200)
    rig.tick((datetime.fromtimestamp(rig.now) + timedelta(days=1)).replace(hour=8, minute=0, second=0).timestamp())
    rig.api.apply_text("""
    jobs.backup = { command = "x", cron = "58 22 * * *" }
    jobs.poll = { command = "x", cron = "*/5 * * * *" }
    """)
    show(browser, rig)
    assert "23:00 poll waits 1h58m for backup" in " ".join(browser.one("#collisions").text.split())
    assert max(wait.rect["width"] for wait in browser.all('[data-name="poll"] .wait')) > 30


@pytest.mark.parametrize("width", [1280, 360])
def test_zooming_keeps_now_the_day_and_the_zone_in_sight(browser, rig, width):
    rig.api.define("a", "x", cron="@daily")
    rig.advance(9 * 3600)
    rig.api.report(path := rig.dir / "page.html", until="3h")
    browser.show(path, rig.now, width=width)
    now = datetime.fromtimestamp(rig.now).astimezone()
    left = browser.one(".axis .name").rect["width"]
    for _ in range(4):
        browser.one("#zoom-in").click()
        assert left < browser.one(".grid .now").rect["x"] < width
        dates = [date.text for date in browser.all(".date span") if left < date.rect["x"] < width]
        assert f"{now:%a} {now.day}, {now:%Z}" in dates


@pytest.mark.parametrize("width", [1280, 360])
def test_long_names_are_whole(browser, rig, width):
    rig.api.define("backup-customer-database-in-the-north-01", "x", cron="@daily")
    show(browser, rig, width)
    name = browser.one(".lane[data-name] > span")
    assert name.get_property("scrollWidth") == name.get_property("clientWidth")
    assert name.get_property("scrollHeight") == name.get_property("clientHeight")


@pytest.mark.parametrize(("is_open", "tone"), [(True, "bad"), (None, "closed")])
def test_red_is_only_where_it_failed(browser, rig, is_open, tone):
    failure = {"state": State.FAILED, "is_open": is_open}
    rig.api.define("often", "x")
    add_runs(rig, 1000, lambda n: {"job": "often"} | ({} if n % 10 else failure))
    show(browser, rig)
    widths = browser.execute_script(f"return [...document.querySelectorAll('.lane .{tone}')].map((e) => e.offsetWidth)")
    assert widths == [1] * 100
    sign = "return getComputedStyle(arguments[0], '::after').content"
    assert browser.execute_script(sign, browser.one(f".lane .{tone}")) == "none"


def test_failing_jobs_are_counted_and_sort_first(browser, rig):
    for name, codes in {"healthy": [0], **{f"job-{n}": [0, 0, 1] for n in range(9)}}.items():
        rig.api.define(name, "x")
        for code in codes:
            rig.api.run(name)
            take(rig, 1, code)
    show(browser, rig)
    assert (len(browser.all("#failures h3")), browser.one("#failures summary").text) == (6, "3 more")
    browser.all("#jobs thead button")[3].click()
    assert browser.all("#jobs tbody tr")[-1].get_attribute("data-name") == "healthy"


def test_the_tip_of_a_tapped_mark_goes(browser, rig):
    rig.api.apply_text("".join(f"jobs.job-{n} = {{command='x', cron='@hourly'}}\n" for n in range(9)))
    show(browser, rig, width=360)
    browser.one(".lane .planned").click()
    assert browser.all("#tip")
    browser.execute_async_script("onscroll = () => arguments[0](); scrollBy(0, 500)")
    assert not browser.all("#tip")
