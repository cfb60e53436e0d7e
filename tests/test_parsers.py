import subprocess
import sys
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsbridge import text
from tsbridge.errors import InvalidInput
from tsbridge.runner import env_file
from tsbridge.runner.secrets import Masker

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


def test_env_files_as_people_write_them(tmp_path):
    lines = [
        "\ufeff# keys",
        "",
        "A=1",
        "export B = two words  # why",
        "C='x # y'",
        'D="a\\"b\\n"',
        "E=",
        "F=a#b",
        'G="l1',
        'l2"',
        "H= # none",
    ]
    (tmp_path / "env").write_bytes("\r\n".join(lines).encode())
    values = env_file.read(tmp_path / "env")
    assert values == {
        "A": "1",
        "B": "two words",
        "C": "x # y",
        "D": 'a"b\\n',
        "E": "",
        "F": "a#b",
        "G": "l1\nl2",
        "H": "",
    }
    assert sorted(env_file.secrets(values | {"I": "True"})) == ['a"b\\n', "two words", "x # y"]


@pytest.mark.parametrize("line", ["hunter2", "A='hunter2", "1A=hunter2"])
def test_a_bad_env_file_line_is_named_and_not_quoted(tmp_path, line):
    (tmp_path / "env").write_text(f"OK=1\n{line}\n")
    with pytest.raises(ValueError, match="line 2") as caught:
        env_file.read(tmp_path / "env")
    assert "hunter2" not in str(caught.value)


letters = st.text("abc", min_size=1, max_size=5).map(str.encode)


@given(st.lists(letters, max_size=3), st.lists(letters, max_size=12))
def test_masking_does_not_depend_on_where_the_chunks_end(secrets, chunks):
    masker, whole = Masker(secrets), b"".join(chunks)
    streamed = b"".join(map(masker.feed, chunks)) + masker.feed(b"", last=True)
    assert streamed == Masker(secrets).feed(whole, last=True)
    assert len(streamed) == len(whole)
    assert not any(secret in streamed for secret in secrets)


def test_fuzzed_input_gives_a_result_or_a_clean_error_under_a_memory_cap():
    done = subprocess.run(
        [sys.executable, __file__.replace("test_parsers", "fuzz"), "1500"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
