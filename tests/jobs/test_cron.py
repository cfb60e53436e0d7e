import json
from datetime import datetime, timedelta
from itertools import islice, takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import ROOT
from tsbridge.errors import InvalidInput
from tsbridge.jobs import cron, schedules, triggers
from tsbridge.jobs.definitions import parse_job
from tsbridge.jobs.jobs_file import parse
from tsbridge.scheduler.triggers.elapsed import sort_out
from tsbridge.text import zone

CASES = json.loads((ROOT / "tests/support/cases/cron.json").read_text())
AMSTERDAM = zone("Europe/Amsterdam")


def at(text):
    return datetime.fromisoformat(text).timestamp()


def job(**keys):
    return parse_job({"command": "true", "tz": "Europe/Amsterdam"} | keys)


def due(expression, after, count, tz="UTC"):
    times = triggers.of(job(cron=expression, tz=tz), 0).due_times(at(after))
    return [datetime.fromtimestamp(time, zone(tz)).isoformat() for time in islice(times, count)]


def first_four(definition, after="2025-01-01T00:00+01:00", scheduled_at=0):
    times = islice(triggers.of(definition, scheduled_at).due_times(at(after)), 4)
    return ", ".join(f"{datetime.fromtimestamp(time, AMSTERDAM):%m-%d %H:%M}" for time in times)


def counted(expression, first, now):
    trigger = triggers.of(job(cron=expression))
    elapsed = sort_out(trigger, trigger.look(first), now, [])
    return elapsed.count, elapsed.latest[-3:], elapsed.next_look


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["why"][:50])
def test_cases(case):
    if case.get("invalid"):
        with pytest.raises(InvalidInput):
            cron.parse(case["expr"])
    else:
        assert due(case["expr"], case["after"], len(case["next"]), case["tz"]) == case["next"]


@pytest.mark.parametrize(("day", "count"), [("2025-03-30", 92), ("2025-10-26", 100), ("2025-06-01", 96)])
def test_quarter_hours_on_the_days_the_clocks_change(day, count):
    start = datetime.fromisoformat(day).replace(tzinfo=AMSTERDAM)
    end = (start + timedelta(days=1)).timestamp()
    assert counted("*/15 * * * *", start.timestamp(), end - 1) == (count, [end - 2700, end - 1800, end - 900], end)


@pytest.mark.parametrize(
    ("expression", "same"),
    [
        ("0/10 * * * *", "0,10,20,30,40,50 * * * *"),
        ("2-30/6 09,19 * * *", "2,8,14,20,26 9,19 * * *"),
        (" 0\t0 * * MON-Fri ", "0 0 * * 1-5"),
        ("0 0 * * sat-sun", "0 0 * * 6,0"),
        ("0 0 5,* * 1", "0 0 * * *"),
        ("0 0 * jan-jan *", "0 0 * 1 *"),
        ("@Hourly", "0 * * * *"),
        ("0 0 * * L5", "0 0 * * friL"),
        ("0 0 * * 1-7/2", "0 0 * * 0,1,3,5"),
        ("0 0 * * 7#1", "0 0 * * SUN#1"),
    ],
)
def test_spellings(expression, same):
    assert due(expression, "2025-01-20T00:00Z", 30) == due(same, "2025-01-20T00:00Z", 30)


def test_a_rare_day_is_found():
    assert due("0 0 29 2 */7", "2025-01-01T00:00Z", 2) == ["2032-02-29T00:00:00+00:00", "2060-02-29T00:00:00+00:00"]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("0 22-2 * * *", 'hour range "22-2" runs backwards'),
        ("*/0 * * * *", "step of 0"),
        ("0 0 L-3 * *", 'the day "l-3"'),
        ("0 0 32W * *", 'the day "32w"'),
        ("0 0 ? * 1", 'the day "[?]"'),
        ("L 0 * * *", 'the minute "l"'),
        ("0 0 * * L", 'the weekday "l"'),
        ("0 0 * * tue#6", 'the weekday "tue#6"'),
        ("0 0 30W 2 *", "can never be due"),
        ("0 0 */31 * 5#2", "can never be due"),
        ("0 0 * * monday", 'the weekday "monday"'),
        ("@rebot", 'did you mean "@reboot"'),
        ("@dayly", 'did you mean "@daily"'),
    ],
)
def test_errors_name_the_field(expression, message):
    with pytest.raises(InvalidInput, match=message):
        job(cron=expression)


def test_zones_ignore_case_and_are_suggested():
    assert str(zone("europe/amsterdam")) == "Europe/Amsterdam"
    for wrong in ("Europe/Amsterdamm", "../../etc/passwd", "Europe"):
        with pytest.raises(InvalidInput, match="unknown time zone"):
            zone(wrong)


@given(
    st.sampled_from(["* * * * *", "30 2 * * *", "*/7 1-3 * * 0", "0 0 1,15 * 5"]),
    st.integers(0, 400),
    st.integers(0, 5000),
)
def test_counting_agrees_with_listing(expression, day, minutes):
    trigger = triggers.of(job(cron=expression))
    first = trigger.next_look(at("2025-01-01T00:00Z") + day * 86400)
    listed = [first, *takewhile(lambda time: time <= first + minutes * 60, trigger.due_times(first))]
    assert counted(expression, first, first + minutes * 60) == (
        len(listed),
        listed[-3:],
        trigger.next_look(listed[-1]),
    )


@pytest.mark.parametrize(
    ("keys", "times"),
    [
        ({"cron": "0 18 L * *"}, "01-31 18:00, 02-28 18:00, 03-31 18:00, 04-30 18:00"),
        ({"cron": "0 18 LW 5-12 *"}, "05-30 18:00, 06-30 18:00, 07-31 18:00, 08-29 18:00"),
        ({"cron": "0 18 15W * *"}, "01-15 18:00, 02-14 18:00, 03-14 18:00, 04-15 18:00"),
        ({"cron": "0 18 1W * *"}, "01-01 18:00, 02-03 18:00, 03-03 18:00, 04-01 18:00"),
        ({"cron": "0 18 31W * *"}, "01-31 18:00, 03-31 18:00, 05-30 18:00, 07-31 18:00"),
        ({"cron": "0 18 * * 5L"}, "01-31 18:00, 02-28 18:00, 03-28 18:00, 04-25 18:00"),
        ({"cron": "0 18 * * tue#2"}, "01-14 18:00, 02-11 18:00, 03-11 18:00, 04-08 18:00"),
        ({"cron": ["0 9 * * 1-5", "0 9,12 * * fri"]}, "01-01 09:00, 01-02 09:00, 01-03 09:00, 01-03 12:00"),
        ({"cron": ["@reboot", "@monthly"]}, "02-01 00:00, 03-01 00:00, 04-01 00:00, 05-01 00:00"),
        ({"cron": "@reboot"}, ""),
        ({"every": "90m", "starts": "2025-03-30"}, "03-30 00:00, 03-30 01:30, 03-30 04:00, 03-30 05:30"),
        ({"every": "14d", "starts": "2025-03-05 14:00"}, "03-05 14:00, 03-19 14:00, 04-02 14:00, 04-16 14:00"),
        ({"every": "1d", "starts": "2025-03-30 02:30"}, "03-30 03:00, 03-31 02:30, 04-01 02:30, 04-02 02:30"),
        ({"every": "1w", "starts": "2025-03-20T12:00Z"}, "03-20 13:00, 03-27 13:00, 04-03 13:00, 04-10 13:00"),
        ({"cron": "0 0,23 * * *", "starts": "2025-02-01", "ends": "2025-02-01"}, "02-01 00:00, 02-01 23:00"),
        ({"cron": "@hourly", "ends": "2025-01-01 02:00"}, "01-01 01:00, 01-01 02:00"),
        (
            {"cron": "@daily", "not_on": ["12-30..01-02", "2025-01-04", "2025-01-06..2025-01-30"]},
            "01-03 00:00, 01-05 00:00, 01-31 00:00, 02-01 00:00",
        ),
        ({"cron": "0 0 25 12 *", "not_on": "12-25"}, ""),
        ({"cron": "@daily", "enabled": False}, ""),
    ],
)
def test_each_kind_of_schedule(keys, times):
    assert first_four(job(**keys)) == times


def test_an_interval_without_a_start_counts_from_the_minute_of_its_definition():
    defined = "2025-01-01T10:17:42+01:00"
    assert first_four(job(every="5h"), defined, at(defined)) == "01-01 15:17, 01-01 20:17, 01-02 01:17, 01-02 06:17"


def test_tomls_own_dates_work_wherever_a_date_does():
    text = """[jobs.a]
        command = "true"
        tz = "Europe/Amsterdam"
        every = "1d"
        starts = 2025-02-01T14:00:00
        ends = 2025-02-03
        not_on = [2025-02-02]
    """
    document, problems = parse(text, "/")
    assert (first_four(document.jobs["a"]), problems) == ("02-01 14:00, 02-03 14:00", [])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cron": "@daily", "every": "1d"}, "not both"),
        ({"cron": ["@daily", "0 24 * * *"]}, 'cron.2: the hour "24"'),
        ({"every": "90s"}, "every: must be a whole number of minutes"),
        ({"starts": "tomorrow"}, 'starts: "tomorrow" is not a date'),
        ({"ends": "2025-02-30"}, "does not exist"),
        ({"ends": "9999-12-31"}, "is not from 1970 to 2999"),
        ({"starts": "2025-02-02", "ends": "2025-02-01"}, "`ends` is before `starts`"),
        ({"not_on": "25-12"}, "does not exist"),
        ({"not_on": "2025-12-24..12-26"}, "is not a day"),
        ({"not_on": "2025-12-24..2025-12-01"}, "runs backwards"),
    ],
)
def test_bad_keys_are_refused_by_name(keys, message):
    with pytest.raises(InvalidInput, match=message):
        job(**keys)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"cron": "30 2 * * *"}, "At 02:30 every day"),
        ({"cron": "*/90 * * * *"}, "At the start of every hour"),
        ({"cron": "0 18 * * L5"}, "At 18:00 on the last Friday of the month"),
        ({"cron": "0 18 15W * *"}, "At 18:00 on the weekday nearest the 15th of every month"),
        ({"cron": "0 0 */2 * 1"}, "At 00:00 on the 1st, 3rd, 5th, ..., 31st day of every month if it's on Monday"),
        ({"cron": "* * * * *"}, "Every minute"),
        ({"cron": "*/5 9-17 * * 1-5"}, "Every 5 minutes of hours 9 to 17 on Monday to Friday"),
        ({"cron": "*/45 * * 6-8 *"}, "At minutes 0, 45 of every hour every day in June to August"),
        ({"cron": "0 9,17 13 * 5"}, "At 09:00 and 17:00 on the 13th day of every month and on Friday"),
        ({"cron": "0 0 1,LW 3,9 *"}, "At 00:00 on the 1st day and the last weekday of March and September"),
        ({"cron": "0 0 * 5 7,sun#2"}, "At 00:00 on Sunday and the second Sunday of the month in May"),
        ({"cron": "0 0 1-31 * 1"}, "At 00:00 every day"),
        ({"cron": "0 0 21 * *"}, "At 00:00 on the 21st day of every month"),
        ({"cron": ["@reboot", "@weekly"]}, "At start-up; at 00:00 on Sunday"),
        (
            {"every": "14d", "tz": "UTC", "starts": "2027-01-06T14:00", "not_on": "12-25", "jitter": "20m"},
            "Every 14d (UTC), from 2027-01-06 14:00, except on 12-25, up to 20m late",
        ),
    ],
)
def test_a_schedule_in_words(keys, words):
    assert schedules.describe(job(**{"tz": None} | keys)) == words


@pytest.mark.parametrize(
    ("expression", "meaning", "advice"),
    [
        ("*/90 * * * *", "is hourly", 'every = "90m"'),
        ("0-59/45 * * * *", "minutes 0, 45 of each hour", 'every = "45m"'),
        ("0 */36 * * *", "is daily", 'every = "36h"'),
        ("0 */5 * * *", "hours 0, 5, 10, 15, 20", 'every = "5h"'),
        ("0 0 */14 * *", "days 1, 15, 29 of each month", 'every = "14d"'),
        ("0 0 1 */5 *", "months 1, 6, 11", "list the months"),
        ("0 0 * * 1/2", "sun, mon, wed, fri of every week", 'every = "14d"'),
        ("0 0 */2 * 1", "only when they fall on days 1, 3, 5", 'every = "14d"'),
        ("0 0 1-7,15-21 * 3", "as well as", '"0 0 * * wed#1,wed#3"'),
        ("0 0 13 * 5", "as well as", "only_if = \"date +%w | grep -q '[5]'\""),
        ("0 0 1 * 0-6", "as well as", '"0 0 1 * *"'),
        ("* 2 * * *", "every minute of those hours", '"0 2 * * *"'),
        ("* */6 * * *", "every minute of those hours", '"0 */6 * * *"'),
        ("* * 1 * *", "every minute of those days", '"0 0 1 * *"'),
        ("0 0 * */3 *", "every day of those months", '"0 0 1 */3 *"'),
        ("0 0 31 * *", "feb, apr, jun, sep, nov", '"0 0 L * *"'),
    ],
)
def test_likely_mistakes_get_what_they_mean_and_what_to_write(expression, meaning, advice):
    (warning,) = schedules.warnings(job(cron=expression))
    assert meaning in warning
    assert advice in warning


@pytest.mark.parametrize(
    "expression",
    ["* * * * *", "*/5 9-17 * * 1-5", "* 9-17 * * *", "*/60 */24 * * *", "2-30/7 0 1,15 */3 *", "59 23 28-31 * *"],
)
def test_sound_expressions_get_no_warning(expression):
    assert schedules.warnings(job(cron=expression)) == []


def test_keys_that_leave_nothing_to_do_get_a_warning():
    assert "never run again" in schedules.warnings(job(cron="@daily", ends="2020-01-01"), at("2025-01-01"))[0]
    assert schedules.warnings(job(jitter="5m")) == ["`jitter` does nothing without `cron` or `every`"]


def test_jitter_is_fixed_for_a_host_and_job_and_spreads_a_fleet():
    definition = job(cron="@daily", jitter="20m")
    delays = [schedules.jitter_of(f"web{number}", "backup", definition) for number in range(200)]
    assert delays[7] == schedules.jitter_of("web7", "backup", definition)
    assert {delay // 120 for delay in delays} == set(range(10))
