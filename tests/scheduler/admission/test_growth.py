"""No pile of waiting runs may slow the scheduler. This counts statements and rows read, and no time.

Each source of runs is crossed with each reason to wait. The tests make the caps in `sizes` small, so that a few runs
behave like a pile. The long form keeps the real caps, and prints the ratios between piles of N and 10 N runs:

    python -m tests.scheduler.admission.test_growth N [WORD...]    # only the crossings whose names have all these words

Below a cap, a cost may rightly grow with the pile. So the ratios are a fair test only with an N of 1000 or more.
"""

import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import piles
from tests.support.database_cost import Cost, Meter, shortened
from tests.support.rig import Rig, use_small_sizes
from tsbridge import sizes

SMALL_SIZE = 2
RUNS = 6  # in the smaller pile, which is more than the slots and the spooler's line can take
FACTOR = 10
MOST_GROWTH = {"finish": 12, "tick": 2, "unrelated": 2}
# In so small a pile, one statement that scans it is lost in the totals. So the rows of each are looked at as well.
MOST_GROWTH_OF_A_STATEMENT = MOST_GROWTH | {"finish": 30}  # a scan for each run comes near 100
COUNTS = ("statements", "rows")

SOURCES = {
    "one_offs": piles.OneOffs(),
    "batch": piles.Batch(),
    "files": piles.Files(),
    "backfill": piles.Backfill(),
    "followers": piles.Followers(),
    "items": piles.Items(),
    "due_times": piles.DueTimes(),
}
OBSTACLES = {
    "slot": piles.Slot(),
    "lock": piles.Lock(),
    "window": piles.Window(),
    "rate": piles.Rate(),
    "queue_pause": piles.QueuePause(),
    "retry": piles.Retry(),
}
# Files and followers cannot wait with `after`: `on_file` refuses it, and it is what makes a follower's runs.
# Nor can items, which exist only once their run has begun.
AFTER = {
    "one_offs": piles.AfterBatch(),
    "batch": piles.AfterBatch(),
    "backfill": piles.AfterMissingRuns(),
    "due_times": piles.AfterPausedJob(),
}


def sources_with_obstacles():
    for name, source in SOURCES.items():
        for reason, obstacle in OBSTACLES.items():
            yield f"{name}-{reason}", source, [obstacle]
        if source.is_job:
            yield f"{name}-job_pause", source, [piles.JobPause()]
        if name in AFTER:
            yield f"{name}-after", source, [AFTER[name]]
    yield "files-slot-awaited_by_report", piles.FilesBeforeReport(), [piles.Slot()]
    yield "backfill-after_paused_backfill", piles.TwoBackfills(), [piles.AfterPausedJob()]
    yield "one_offs-after_each_other", piles.LinkedOneOffs(), [piles.AfterBatch()]
    yield "one_offs-lock_and_rate", piles.OneOffs(), [piles.Lock(), piles.Rate()]
    yield "files-window_and_lock", piles.Files(), [piles.Window(), piles.Lock()]


def all_crossings():
    for name, source, obstacles in sources_with_obstacles():
        yield name, (source, obstacles, {})
        if source.is_job and not isinstance(source, piles.Items):  # items are all part of one run of their job
            yield f"{name}-allow", (source, obstacles, {"overlap": "allow"})


CROSSINGS = dict(all_crossings())


def measure(crossing, count, folder):
    """The costs of a pile of `count` runs, under the names of `MOST_GROWTH`."""
    costs = {name: Cost() for name in MOST_GROWTH}
    with pytest.MonkeyPatch.context() as monkeypatch:
        meter = Meter(monkeypatch)
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only to save time
        monkeypatch.setattr(sizes, "WAITING_DUE_TIMES", max(sizes.WAITING_DUE_TIMES, count + 1))
        with closing(Rig(Path(folder, str(count)))) as rig:
            rig.most_cycles = 50 + 10 * count // sizes.RUNS_ONE_BY_ONE
            pile = piles.Pile(rig, count, *CROSSINGS[crossing])
            pile.prepare()
            with meter.adding_to(costs["finish"]):
                pile.make()
            rig.tick(rig.now + 60)  # the first tick has work that the next ones do not, such as pruning
            with meter.adding_to(costs["tick"]):
                rig.tick(rig.now + 60)
            with meter.adding_to(costs["unrelated"]):
                pile.run_unrelated()
            with meter.adding_to(costs["finish"]):
                pile.finish()
            pile.check_all_succeeded()
    return costs


def measure_both(crossing, count, folder):
    return [measure(crossing, runs, folder) for runs in (count, FACTOR * count)]


def totals(small, large):
    """For each cost and kind of count: its name, the counts in the two piles, and the limit of their ratio."""
    for cost, most in MOST_GROWTH.items():
        for kind in COUNTS:
            yield f"{cost} {kind}", getattr(small[cost], kind), getattr(large[cost], kind), most


def totals_that_grew(small, large):
    for name, before, after, most in totals(small, large):
        if (ratio := after.total() / before.total()) > most:
            sql = max(after, key=lambda sql: after[sql] - most * before[sql])
            yield f"{name} x{ratio:.1f}, most of all from {before[sql]} to {after[sql]} in: {shortened(sql)}"


def statements_that_scan(small, large):
    """Those that read too many rows in all, and more each time that they run."""
    for cost, most in MOST_GROWTH_OF_A_STATEMENT.items():
        before, after = small[cost], large[cost]
        for sql in before.rows & after.rows & before.statements & after.statements:
            ratio = after.rows[sql] / before.rows[sql]
            if ratio > most and ratio > 2 * after.statements[sql] / before.statements[sql]:
                yield f"{cost} rows of one statement, from {before.rows[sql]} to {after.rows[sql]}: {shortened(sql)}"


@pytest.mark.parametrize("crossing", CROSSINGS)
def test_a_pile_costs_in_proportion_and_slows_nothing_else(crossing, monkeypatch, tmp_path):
    use_small_sizes(monkeypatch, SMALL_SIZE)
    small, large = measure_both(crossing, RUNS, tmp_path)
    if complaints := [*totals_that_grew(small, large), *statements_that_scan(small, large)]:
        pytest.fail("\n".join(complaints), pytrace=False)


def print_table(count, words):
    """Say whether all ratios are within their limits."""
    print(f"{FACTOR * count:,} runs against {count:,}. A star marks a ratio above its limit.")
    print(" " * 40 + "".join(f"{f'{cost} (at most {most})':>24}" for cost, most in MOST_GROWTH.items()))
    print(" " * 40 + "".join(f"{kind:>12}" for kind in COUNTS) * len(MOST_GROWTH))
    is_well = True
    for crossing in [name for name in CROSSINGS if all(word in name for word in words)]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                small, large = measure_both(crossing, count, folder)
            except (AssertionError, pytest.fail.Exception) as failure:
                print(f"{crossing:40}{failure}", flush=True)
                is_well = False
                continue
        ratios = [(after.total() / before.total(), most) for _, before, after, most in totals(small, large)]
        cells = [f"{'*' if ratio > most else ''}{ratio:.1f}" for ratio, most in ratios]
        print(f"{crossing:40}" + "".join(f"{cell:>12}" for cell in cells), flush=True)
        is_well &= all(ratio <= most for ratio, most in ratios)
    return is_well


if __name__ == "__main__":
    if len(sys.argv) < 2 or not sys.argv[1].isdecimal():
        sys.exit(__doc__)
    sys.exit(not print_table(int(sys.argv[1]), sys.argv[2:]))
