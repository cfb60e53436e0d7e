"""The page: what it holds, how it is written, and how it behaves in Chromium."""

import os
import re

import pytest
from selenium.webdriver import Keys

import tsbridge
from tests.support import browser as chromium
from tests.support.rig import Rig
from tsbridge.cli.look import dashboard
from tsbridge.db.backend import connection
from tsbridge.db.fields import db
from tsbridge.db.models import Attempt, Run
from tsbridge.db.statements import insert_all
from tsbridge.jobs.definitions import Definition
from tsbridge.page.axis import Axis
from tsbridge.states import Origin, State

MARKUP = "</pre></script><b id=injected>bold</b><!-- runs -->\"'"
JOBS = f"""
channels.ops.command = "true"
queues.web.slots = 2
jobs.tidy = {{ command = "SECRET-command", cron = "@hourly", queue = "web", description = '''{MARKUP} ''' }}
jobs.export = {{ command = "x", params = {{ TO = "SECRET-param" }}, retries = 1, retry_delay = "0", cron = "@daily" }}
jobs.guarded = {{ command = "x", only_if = "SECRET-condition", description = "Sweeps the yard" }}
[jobs.backup]
steps.dump = "SECRET-step"
steps.copy = {{ command = "x", after = "dump" }}
steps.check = {{ command = "x", after = "copy" }}
"""


def take(rig, seconds, code=0, **result):
    run = rig.running()[0]
    rig.advance(seconds)
    rig.finish(run, code, **result)


def night(rig):
    rig.api.apply_text(JOBS)
    for seconds in (20, 40):
        rig.api.run("tidy")
        take(rig, seconds, output=MARKUP.encode() + b"\x1b[2J\xff")
    rig.api.run("backup")
    rig.cycle()
    rig.api.run("export")
    take(rig, 600, outputs={"FILE": "SECRET-output"})
    take(rig, 300, 4, output=b"SECRET-disk is full\n")
    take(rig, 60, 3)
    take(rig, 60, 3, output=b"SECRET-text: no route\n", cpu_time=2.5, peak_memory=40 << 20)
    rig.api.run("guarded")
    take(rig, 2, fault="SECRET-fault")
    rig.api.pause("tidy", duration="3h", reason="SECRET-pause")
    rig.api.submit("SECRET-one-off")
    rig.api.submit("SECRET-waiting")
    rig.tick()


def marks(page):
    return re.findall(r'<a class="mark ([a-z ]+)"[^>]* title="([^"]*)"', page)


def add_runs(rig, count, columns):
    """Ended runs with output, spread evenly over the last day."""
    with rig.session() as host, db.atomic():
        same = {"host": host.name, "origin": Origin.SCHEDULE, "queue": "default", "state": State.SUCCEEDED}
        same["definition"] = Definition.load({"command": "x"})
        times = [rig.now - 86000 + 86000 * n / count for n in range(count)]
        insert_all(Run(**same | columns(n), due_at=t - 99, started_at=t, ended_at=t + 1) for n, t in enumerate(times))
        attempt = {"number": 1, "state": State.SUCCEEDED, "ended_at": 0, "output": b"<&>" * 1000}
        insert_all(Attempt(run=n + 1, **attempt) for n in range(count))


def test_the_page_has_the_verdict_of_status(rig):
    night(rig)
    text = re.sub("<[^>]*>", "", rig.api.page())
    assert rig.api.status().verdict == ["3 jobs are failing: backup, export, guarded"]
    assert text.index("3 jobs are failing: backup, export, guarded") < text.index("Timeline\n")


def test_a_job_in_its_first_run_is_shown_as_running(rig):
    rig.api.define("a", "true")
    rig.api.run("a")
    rig.cycle()
    assert "not run yet" not in rig.api.page()
    assert dashboard.lines(rig.api.status(), 24)[-1].split() == ["a", "running", "when", "asked"]


def test_no_output_leaks_nothing(rig):
    night(rig)
    rig.refusal = "SECRET-refusal"
    rig.api.submit("SECRET-refused", queue="web")
    rig.cycle()
    rig.tick(rig.now + 25 * 3600)
    shown = set(re.findall(r"SECRET-(\w+)", rig.api.page(since="2d")))
    assert shown >= {"command", "param", "step", "output", "disk", "text", "fault", "one", "waiting", "refusal"}
    page = rig.api.page(since="2d", no_output=True)
    assert ("SECRET" in page, "Overdue" in page, "failed, exit code 3" in page) == (False, True, True)


def test_no_output_leaves_out_the_reason_of_a_pause(rig):
    night(rig)
    assert ("SECRET-pause" in rig.api.page(), "SECRET" in rig.api.page(no_output=True)) == (True, False)


def test_the_file_is_private_at_first_and_is_replaced_whole(rig, tmp_path):
    path = tmp_path / "www" / "page.html"
    path.parent.mkdir()
    rig.api.report(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    (link := tmp_path / "link.html").symlink_to(path)
    with path.open() as reader:
        rig.api.define("just.added", "true")
        rig.api.report(link)
        old = reader.read()
    assert (old.endswith("</html>"), "just.added" in old, "just.added" in path.read_text()) == (True, False, True)
    assert (path.stat().st_mode & 0o777, link.is_symlink(), os.listdir(path.parent)) == (0o644, True, ["page.html"])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("missing/page.html", {}, "cannot write the file: No such file"),
        (".", {}, "name a plain file"),
        ("page.html", {"since": "soon"}, "is not a time"),
        ("page.html", {"since": "2999-01-01"}, "is not in the past"),
        ("page.html", {"until": "2020-01-01"}, "has passed"),
    ],
)
def test_bad_input_writes_nothing(rig, tmp_path, name, options, message):
    (folder := tmp_path / "www").mkdir()
    with pytest.raises(tsbridge.InvalidInput, match=message):
        rig.api.report(folder / name, **options)
    assert os.listdir(folder) == []


def test_frequent_jobs_and_batches_are_bands_that_show_their_failures_and_gaps(rig):
    rig.api.define("often", "x", cron="* * * * *")

    def columns(n):
        if n in range(600, 800):
            return {"batch": "talks", "origin": Origin.ONE_OFF}
        return {"job": "often", "state": State.FAILED if n == 99 else State.SUCCEEDED}

    add_runs(rig, 1400, columns)
    found = [(look, words.split(" ")[0]) for look, words in marks(rig.api.page())]
    assert found == [
        ("band good", "200"),
        ("band good", "599"),
        ("closed", "failed"),
        ("band good", "600"),
        ("band planned", "1,440"),
    ]


def test_a_busy_host_s_page_stays_under_2_mb(rig):
    rig.api.apply_text("".join(f"jobs.job-{n} = {{command='x', cron='{n % 60} * * * *'}}\n" for n in range(200)))
    ends = [{}, *[{"state": State.FAILED, "is_open": is_open} for is_open in (True, None)] * 2]
    add_runs(rig, 4800, lambda n: {"job": f"job-{n % 199}"} | ends[n % 5])
    page = rig.api.page()
    assert len(page.encode()) < 2_000_000
    assert len(re.findall(r'<div class="lane[ a-z]*" data-name', page)) == 200


def test_rules_that_loop_and_stop_are_drawn(rig):
    rules = [
        ("TRUE", "START a, b"),
        ("a SUCCEEDED", "STOP b"),
        ("b SUCCEEDED", "STOP a"),
        ("a FAILED OR d COMPLETED", "START c"),
        ("c COMPLETED", "START d"),
        ("a COMPLETED AND b COMPLETED", "END"),
    ]
    steps = dict.fromkeys("abcd", "x")
    rig.api.define("chain", steps=steps, rules=[{"when": when, "do": do} for when, do in rules], allow_stall=True)
    rig.api.run("chain")
    rig.cycle()
    drawn = re.findall(r'<text class="name"[^>]*>(\w)</text>\s*<text[^>]*>. ([\w ]+)<', rig.api.page())
    assert drawn == [("a", "running"), ("b", "pending"), ("c", "not started"), ("d", "not started")]


@pytest.mark.parametrize("length", [1, 70, 3600, 36 * 3600, 30 * 86400, 50 * 365 * 86400])
def test_any_stretch_of_time_gets_a_few_ticks(length):
    ticks = Axis(1.7e9 - length, 1.7e9, 1.7e9 + 30).ticks()
    assert len([tick for tick in ticks if not tick.is_fine]) in range(2, 15)


def test_the_command_on_each_database(any_site):
    any_site.define("chain", steps={"a": "echo from a", "b": "exit 3"}, cron="@hourly", retries=1, retry_delay="0")
    any_site.api.run("chain")
    any_site.api.submit_many(["true"] * 3, batch="three")
    for _ in range(3):
        any_site.submit("true")
    any_site.drain()
    any_site.submit("true", at="+1h")
    any_site.cli("report", "-o", "page.html")
    page = (any_site.dir / "page.html").read_text()
    assert ("from a" in page, "6 succeeded" in page, "1 went wrong" in page) == (True, True, True)
    assert "from a" not in any_site.cli("report", "--no-output", "-o", "-").stdout


class Shown:
    def __init__(self, browser, path, now):
        self.browser, self.path, self.now = browser, path, now

    def __call__(self, age=60, **options):
        self.browser.show(self.path, self.now + age, **options)
        return self.browser


@pytest.fixture(scope="module")
def show(need, tmp_path_factory):
    need(chromium.is_present(), "chromium and chromedriver")
    rig = Rig(tmp_path_factory.mktemp("page"))
    night(rig)
    rig.api.report(path := rig.dir / "page.html")
    rig.close()
    connection.close()
    with chromium.Browser() as browser:
        yield Shown(browser, path, rig.now)


@pytest.mark.xdist_group("chromium")
class TestInChromium:
    def test_it_loads_nothing_and_users_text_stays_text(self, show):
        browser = show(fragment="#run-1")
        assert browser.one("dialog[open] pre").text == MARKUP + r"\x1b[2J\xff"
        assert MARKUP in browser.one("#jobs").text
        assert browser.find_elements("id", "injected") == []
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []
        assert browser.get_log("browser") == []

    def test_a_stale_page_says_so(self, show):
        assert not show(age=14 * 60).all("#stale")
        assert "stale. It was made 3 hours ago" in show(age=3 * 3600).one("#stale").text

    def test_a_chosen_run(self, show):
        browser = show()
        browser.one('tr[data-name="export"] a').click()
        text = browser.one("dialog[open]").text
        for part in ("failed, exit code 3", "Attempts", "TO=SECRET-param", "2.5s", "40 MiB", "no route"):
            assert part in text
        browser.one("dialog[open] .close").click()
        browser.one('.lane[data-name="backup"] .mark').click()
        boxes = [box.text.split() for box in browser.all("dialog[open] .graph g")]
        assert boxes[1:] == [["dump", "✓", "succeeded"], ["copy", "✕", "failed"], ["check", "\N{EN DASH}", "skipped"]]
        assert "disk is full" in browser.one("dialog[open] pre").text
        browser.find_element("link text", "dump").click()
        assert "FILE=SECRET-output" in browser.one("dialog[open]").text

    def test_a_run_without_details_names_the_command_that_has_them(self, show):
        assert "tsbridge show 999" in show(fragment="#run-999").one("dialog[open]").text

    def test_the_keyboard_reaches_runs(self, show):
        browser = show()
        stops = [browser.press(Keys.TAB).get_attribute("class") for _ in range(12)]
        assert len([stop for stop in stops if "mark" in stop]) == 1
        browser.execute_script("document.querySelector('.mark[tabindex=\"0\"]').focus()")
        assert browser.one("#tip").text.startswith("backup: failed")
        mark = browser.press(Keys.DOWN, Keys.RIGHT, Keys.HOME)
        assert mark.accessible_name.startswith("export: failed")
        browser.press(Keys.ENTER)
        assert browser.one("dialog[open] h2").text.startswith("export")
        assert (browser.press(Keys.ESCAPE), browser.all("dialog")) == (mark, [])

    def test_filter_and_sort(self, show):
        browser = show()

        def names(selector="#jobs tbody tr"):
            return [row.get_attribute("data-name") for row in browser.all(selector)]

        usually_takes = browser.all("#jobs thead button")[5]
        usually_takes.send_keys(Keys.ENTER)
        assert names()[0] == "tidy"
        browser.one("#jobs thead button").click()
        browser.one("#jobs thead button").click()
        assert names() == ["tidy", "guarded", "export", "backup"]
        browser.one("#troubled-only").click()
        assert names() == ["guarded", "export", "backup"]
        browser.one("#filter").send_keys("YARD")
        assert names() == names(".lane[data-name]") == ["guarded"]

    def test_zoom_widens_the_runs(self, show):
        browser = show()
        mark = browser.one('.lane[data-name="backup"] .mark')
        before = mark.rect["width"]
        browser.one("#zoom-in").click()
        assert mark.rect["width"] == pytest.approx(2 * before, rel=0.2)

    def test_a_phone_needs_no_sideways_scrolling_and_sees_now(self, show):
        browser = show(width=360, height=740)
        assert browser.execute_script("return document.documentElement.scrollWidth") == 360
        assert browser.one(".grid .now").rect["x"] < 360

    @pytest.mark.parametrize("scheme", ["light", "dark"])
    def test_text_has_contrast_and_states_have_signs(self, show, scheme):
        browser = show(scheme=scheme)
        background = luminance(browser.one(".card").value_of_css_property("background-color"))
        assert (background > 0.5) == (scheme == "light")
        colours = "return [...document.querySelectorAll('.state, .soft, h1')].map((e) => getComputedStyle(e).color)"
        for colour in set(browser.execute_script(colours)):
            darker, lighter = sorted([background, luminance(colour)])
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5
        sign = "return getComputedStyle(arguments[0], '::before').content"
        assert len({browser.execute_script(sign, total) for total in browser.all(".totals .state")}) == 4

    def test_it_reads_without_the_script(self, show):
        browser = show(scripts=False, fragment="#run-1")
        assert [dialog.get_attribute("id") for dialog in browser.all("dialog")] == ["run-1"]
        assert (len(browser.all("#jobs tbody tr")), browser.all(".tools")) == (4, [])


def luminance(colour):
    """As WCAG defines it."""
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue
