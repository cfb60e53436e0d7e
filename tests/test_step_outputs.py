"""How the file $TSBRIDGE_OUTPUT is read."""

import os

import pytest

from tsbridge.runner import step_outputs


def read(folder, content):
    (folder / "outputs").write_bytes(content)
    return step_outputs.read(str(folder / "outputs"))


@pytest.mark.parametrize(
    ("content", "values"),
    [
        (b"", {}),
        (b"A=1\nB=2", {"A": "1", "B": "2"}),
        (b"\xef\xbb\xbfA=1\r\n\r\n  \n# why\nB=\r\n", {"A": "1", "B": ""}),
        (b"A=1\rB=2\r", {"A": "1", "B": "2"}),
        (b"A=1\nA=2\n", {"A": "2"}),
        (b"A= '007' $(id) # x=y \n", {"A": " '007' $(id) # x=y "}),
        ("A=é\u2028\x0c\n".encode(), {"A": "é\u2028\x0c"}),
        (b"MANPATH=x\nOLD_A=y\n", {"MANPATH": "x", "OLD_A": "y"}),
        pytest.param(b"A=" + b"x" * 65534, {"A": "x" * 65534}, id="64 KiB"),
    ],
)
def test_values_stay_text(tmp_path, content, values):
    assert read(tmp_path, content) == values


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"hunter2", "line 2: expected NAME=value"),
        (b"A<<hunter2", "line 2: expected NAME=value, all on one line"),
        (b"=hunter2", "line 2: expected NAME=value"),
        (b"1A=hunter2", "no digit first"),
        (b"A = hunter2", "only letters"),
        ("É=hunter2".encode(), "only letters"),
        (b"A=hunter2\0", "NUL"),
        (b"A=hunter2\xff", "not UTF-8"),
        (b"PATH=hunter2", "cannot set PATH"),
        (b"LD_PRELOAD=hunter2", "cannot set LD_PRELOAD"),
        (b"TSBRIDGE_RUN=hunter2", "cannot set TSBRIDGE_RUN"),
        pytest.param(b"A=" + b"x" * 65534, "larger than 64 KiB", id="too much"),
    ],
)
def test_a_refusal_gives_the_reason_and_not_the_value(tmp_path, line, reason):
    with pytest.raises(ValueError, match=reason) as caught:
        read(tmp_path, b"OK=1\n" + line)
    assert "hunter2" not in str(caught.value)


def test_a_file_that_is_gone_has_no_values(tmp_path):
    assert step_outputs.read(str(tmp_path / "gone")) == {}


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_something_else_in_its_place_is_refused(tmp_path, make):
    make(tmp_path / "outputs")
    with pytest.raises(ValueError, match="TSBRIDGE_OUTPUT"):
        step_outputs.read(str(tmp_path / "outputs"))
