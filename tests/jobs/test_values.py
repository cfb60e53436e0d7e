"""The small languages that users write: durations, times, sizes and the values of keys."""

import subprocess
import sys
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import ROOT
from tsbridge import text
from tsbridge.errors import InvalidInput
from tsbridge.jobs import jobs_file, toml
from tsbridge.jobs.definitions import parse_job

NOON = datetime(2025, 6, 1, 12, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("written", "seconds"), [("90s", 90), ("1h30m", 5400), (" 1H 30M ", 5400), ("7d", 604800), ("0.5s", 0.5)]
)
def test_durations(written, seconds):
    assert text.seconds(written) == seconds


@pytest.mark.parametrize("written", ["", "15", "m", "-1s", "1 hour", "1e3s", "4000d", "١s"])  # noqa: RUF001
def test_bad_durations(written):
    with pytest.raises(InvalidInput):
        text.seconds(written)


@pytest.mark.parametrize(
    ("seconds", "written"), [(0, "0s"), (0.014, "0.01s"), (9.96, "10s"), (3599.9, "1h"), (90061, "1d1h")]
)
def test_spans(seconds, written):
    assert text.span(seconds) == written


@pytest.mark.parametrize(
    ("written", "past", "hours"),
    [
        ("+2h", False, 2),
        ("2h", True, -2),
        ("13:00", False, 1),
        ("9:00", False, 21),
        ("9:00", True, -3),
        ("2025-06-01t16:00+02:00", False, 2),
    ],
)
def test_times(written, past, hours):
    assert text.moment(written, NOON, past, UTC) == NOON + hours * 3600


@pytest.mark.parametrize("written", ["tomorrow", "25:00", "01/02/2030", "9999-01-01", "0001-01-01", ""])
def test_bad_times(written):
    with pytest.raises(InvalidInput, match="is not a time"):
        text.moment(written, NOON)


@pytest.mark.parametrize(
    ("written", "size"), [(2048, 2048), ("64KiB", 65536), ("1.5 mb", 3 << 19), ("2G", 2 << 30), ("4096B", 4096)]
)
def test_sizes(written, size):
    assert parse_job({"command": "x", "max_output": written}).max_output == size


@pytest.mark.parametrize("written", ["", "big", "-1k", "1 PiB", 5, True, "1e9", "1,024"])
def test_bad_sizes(written):
    with pytest.raises(InvalidInput, match="max_output"):
        parse_job({"command": "x", "max_output": written})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cron": ["@daily", "61 * * * *"]}, "cron.2: the minute"),
        ({"every": "90"}, "every: "),
        ({"every": "1h", "cron": "@daily"}, "not both"),
        ({"starts": "tomorrow"}, "starts: "),
        ({"starts": "2030-01-02", "ends": "2030-01-01"}, "before `starts`"),
        ({"not_on": ["12-25", "02-30"]}, "not_on.2: "),
        ({"not_on": "2030-01-02..2030-01-01"}, "backwards"),
        ({"jitter": 5}, "jitter: must be a duration"),
        ({"enabled": "no"}, "enabled: must be true or false"),
        ({"warn_after": "always"}, "warn_after: "),
        ({"ok_codes": [0, 256]}, "ok_codes.2: "),
        ({"params": {"TSBRIDGE_RUN": "1"}}, "params: "),
        ({"cleans_up": "other"}, 'unknown key "cleans_up"'),
    ],
)
def test_a_bad_value_is_refused_with_its_place(keys, message):
    with pytest.raises(InvalidInput, match=message):
        parse_job({"command": "x", **keys})


def test_tomls_own_dates_mean_what_their_text_does():
    keys = "starts = {q}2030-01-06T14:00:00{q}\nends = {q}2031-01-01{q}\nnot_on = [{q}2030-12-24{q}]"
    bare, quoted = (
        jobs_file.parse(f'[jobs.a]\ncommand = "x"\nevery = "1d"\n{keys.format(q=q)}', "/") for q in ("", '"')
    )
    assert bare == quoted
    assert bare[0].jobs["a"].not_on == ("2030-12-24",)


@given(st.dictionaries(st.text(min_size=1), st.text() | st.lists(st.text()) | st.dictionaries(st.text(), st.text())))
def test_any_text_survives_being_written_and_read(table):
    assert toml.read_toml(toml.render_table("t", table)) == {"t": table}


@pytest.mark.parametrize(
    "dots", ['x = "{}"', "x = '{}'", 'x = """a"\n{}"""', "x = '''a'\n{}'''", 'x = "\\"{}"', "x = 1 # {}"]
)
def test_punctuation_in_strings_and_comments_counts_towards_no_limit(dots):
    assert list(toml.read_toml(dots.format("." * 50))) == ["x"]
    with pytest.raises(InvalidInput, match="nested too deeply"):
        toml.read_toml(dots.format("") + "\n" + '"a".' * 50 + "b = 1")


def test_fuzzed_input_gives_a_result_or_a_clean_error_under_a_memory_cap():
    done = subprocess.run(
        [sys.executable, "-m", "tests.campaign.fuzz", "300"], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
