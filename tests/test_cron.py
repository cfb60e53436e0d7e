import json
from datetime import datetime, timedelta
from itertools import islice, takewhile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsbridge.errors import InvalidInput
from tsbridge.jobs import cron
from tsbridge.text import zone

CASES = json.loads((Path(__file__).parent / "cases/cron.json").read_text())
AMSTERDAM = zone("Europe/Amsterdam")


def at(text):
    return datetime.fromisoformat(text).timestamp()


def due(expression, after, count, tz="UTC"):
    times = cron.Schedule(expression, place := zone(tz)).after(at(after))
    return [datetime.fromtimestamp(time, place).isoformat() for time in islice(times, count)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["why"][:50])
def test_cases(case):
    if case.get("invalid"):
        with pytest.raises(InvalidInput):
            cron.Schedule(case["expr"], AMSTERDAM)
    else:
        assert due(case["expr"], case["after"], len(case["next"]), case["tz"]) == case["next"]


@pytest.mark.parametrize(("day", "count"), [("2025-03-30", 92), ("2025-10-26", 100), ("2025-06-01", 96)])
def test_quarter_hours_on_the_days_the_clocks_change(day, count):
    start = datetime.fromisoformat(day).replace(tzinfo=AMSTERDAM)
    end = (start + timedelta(days=1)).timestamp()
    assert cron.Schedule("*/15 * * * *", AMSTERDAM).due(start.timestamp(), end - 1, 1) == (count, [end - 900], end)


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
        ("0 0 L * *", 'the day "l"'),
        ("0 0 * * monday", 'the weekday "monday"'),
        ("@reboot", "unknown schedule"),
        ("@dayly", 'did you mean "@daily"'),
    ],
)
def test_errors_name_the_field(expression, message):
    with pytest.raises(InvalidInput, match=message):
        cron.Schedule(expression, AMSTERDAM)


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
    schedule = cron.Schedule(expression, AMSTERDAM)
    first = next(schedule.after(at("2025-01-01T00:00Z") + day * 86400))
    listed = [first, *takewhile(lambda time: time <= first + minutes * 60, schedule.after(first))]
    assert schedule.due(first, first + minutes * 60, 3) == (len(listed), listed[-3:], next(schedule.after(listed[-1])))
