"""What is kept of a stream of output. tests/runner/test_output.py has whole runs."""

import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsbridge.runner import output
from tsbridge.runner.output import END, SMALL, Output

STREAM = b"".join(b"%d\n" % number for number in range(600_000))
MARK = re.compile(rb"\n\[\.\.\. ([\d,]+) bytes [^]]*\]\n")


def keep(log, size, max_output=1 << 30, chunk=50_000, spill=False):
    sink = Output(str(log), max_output)
    if spill:
        sink.spill()
    for start in range(0, size, chunk):
        sink.write(STREAM[start : min(size, start + chunk)])
    return sink.close()


def left_out(kept, size):
    """Check that these bytes are the start and the end of the stream, and return what their mark says is missing."""
    if kept == STREAM[:size]:
        return 0
    start, count, end = MARK.split(kept)
    missing = int(count.replace(b",", b""))
    assert start and end
    assert (start, end) == (STREAM[: len(start)], STREAM[len(start) + missing : size])
    return missing


sizes = st.sampled_from([1024, END, SMALL, 100_000, 3_000_000]).flatmap(lambda size: st.integers(size - 2, size + 2))


@given(sizes, sizes, st.sampled_from([1000, 65536]), st.booleans())
def test_all_is_kept_up_to_the_limit_and_past_it_the_start_and_the_end(size, max_output, chunk, spill):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        kept = keep(log, size, max_output, chunk, spill)
        assert log.exists() == kept.has_log == (min(size, max_output) > SMALL)
        whole = log.read_bytes() if kept.has_log else kept.ends
    assert kept.size == len(whole) <= max_output
    assert kept.dropped == left_out(whole, size)
    assert (kept.dropped > 0) == (size > max_output)
    assert left_out(kept.ends, size) == (size - SMALL if kept.has_log else kept.dropped)
    assert len(kept.ends) < SMALL + 100


@pytest.mark.parametrize("spare", [0, 200_000])
def test_nothing_but_the_end_is_kept_once_the_disk_is_nearly_full(tmp_path, monkeypatch, spare):
    log = tmp_path / "log"
    monkeypatch.setattr(output, "_free_space", lambda fd: output.DISK_FLOOR + spare - log.stat().st_size)
    kept = keep(log, 3_000_000)
    whole = log.read_bytes() if kept.has_log else kept.ends
    assert spare < len(whole) <= spare + SMALL
    assert kept.dropped == left_out(whole, 3_000_000)
    assert b"the disk is nearly full" in whole


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_log_that_cannot_be_written_still_leaves_the_ends(tmp_path, size):
    kept = keep(tmp_path / "missing/log", size, spill=True)
    assert (kept.has_log, kept.dropped) == (False, left_out(kept.ends, size))


def test_the_log_is_masked_as_it_grows_and_takes_nothing_late(tmp_path):
    log = tmp_path / "log"
    sink = Output(str(log), 1 << 20, frozenset(["hunter2"]))
    sink.write(b"a hunter2 hunt")
    assert not log.exists()
    sink.spill()
    assert log.read_bytes() == b"a ******* "
    assert sink.close().ends == b"a ******* hunt"
    sink.write(STREAM)
    assert not log.exists()


@pytest.mark.parametrize("size", [0, SMALL, SMALL + 1])
def test_what_a_dead_worker_left_is_read_back(tmp_path, size):
    if size:
        (tmp_path / "log").write_bytes(STREAM[:size])
    kept = output.kept_of(str(tmp_path / "log"))
    assert (kept.size, kept.has_log, left_out(kept.ends, size)) == (size, size > SMALL, max(0, size - SMALL))
