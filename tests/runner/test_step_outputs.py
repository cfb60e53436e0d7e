"""How the file $TSBRIDGE_OUTPUT is read."""

import os

import pytest

from tsbridge.runner import step_outputs, tickets


def read(folder, content, secrets=(), has_succeeded=True):
    (folder / "outputs").write_bytes(content)
    return step_outputs.gather(str(folder / "outputs"), frozenset(secrets), has_succeeded)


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
    outputs = read(tmp_path, content)
    assert (outputs.values, outputs.fault) == (values, None)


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
def test_a_refusal_gives_the_reason_and_not_the_value_and_the_other_lines_count(tmp_path, line, reason):
    outputs = read(tmp_path, b"OK=1\n" + line + b"\nDIR=tmp1\n")
    assert reason in outputs.fault
    assert "hunter2" not in outputs.fault
    assert outputs.values == {"OK": "1", "DIR": "tmp1"}


def test_half_a_line_does_not_count(tmp_path):
    assert read(tmp_path, b"A=1\nDIR=tm", has_succeeded=False).values == {"A": "1"}
    assert read(tmp_path, b"A=1\n" + b"#" * (step_outputs.MOST_READ - 11) + b"\nDIR=tmp1\n").values == {"A": "1"}


def test_the_secrets_in_the_values_are_named(tmp_path):
    outputs = read(tmp_path, b"URL=x/hunter2\nA=1\n", secrets=["hunter2", "unused"])
    assert outputs.secrets == ["hunter2"]


def test_a_file_that_is_gone_has_no_values(tmp_path):
    outputs = step_outputs.gather(str(tmp_path / "gone"), frozenset(), True)
    assert (outputs.values, outputs.fault) == ({}, None)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_something_else_in_its_place_is_refused(tmp_path, make):
    make(tmp_path / "outputs")
    assert "TSBRIDGE_OUTPUT" in step_outputs.gather(str(tmp_path / "outputs"), frozenset(), True).fault


def test_what_a_dead_worker_left_is_read_with_its_secrets(tmp_path):
    (tmp_path / "output").mkdir()
    (tmp_path / "output/token.7.values").write_text("A=hunter2\nB=given\nDIR=tmp1\nHALF=x")
    (tmp_path / "env").write_text("TOKEN=hunter2")
    claimed = tickets.Ticket(worker_alive=False)
    claimed.add(tickets.Command(run=7, env={}, variables={}, env_file=str(tmp_path / "env"), secrets=["given"]))
    outputs = step_outputs.left_behind(str(tmp_path), "token", claimed, 7)
    assert outputs.values == {"A": "hunter2", "B": "given", "DIR": "tmp1"}
    assert outputs.secrets == ["given", "hunter2"]
    (tmp_path / "env").unlink()
    assert step_outputs.left_behind(str(tmp_path), "token", claimed, 7).secrets == ["given", "hunter2", "tmp1"]
