"""What will run when. The rig's clock begins on a Monday at 12:00:30 UTC."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tsbridge
from tests.support.rig import BEGINNING
from tsbridge.cli.look import forecast_table
from tsbridge.db.holds import Holds
from tsbridge.db.models import Hold, HoldKind, Queue
from tsbridge.forecasting import playback
from tsbridge.forecasting.forecast import forecast
from tsbridge.forecasting.playback import Task, Work
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.page.collisions import collisions
from tsbridge.scheduler.admission.view import StoredView
from tsbridge.scheduler.triggers.new_runs import new_run
from tsbridge.states import Origin

NOON = BEGINNING - 30
MINUTE, HOUR = 60, 3600


def work(name, at, takes, times=1, origin=Origin.SCHEDULE, **keys):
    run = new_run("host", Definition.load({"queue": "q", **keys}), origin, at, at, job=name if times == 1 else None)
    return Work(name, run, (Task("q", takes, times=times),), is_new=True)


def play(all_work, slots=1, paused_until=0):
    holds = Holds.__new__(Holds)  # with no database
    holds.all = [Hold(id=1, kind=HoldKind.QUEUE, name="q", since=0, until=paused_until)]
    view = StoredView("host", 0, holds, {"q": Queue(definition=QueueDefinition(slots=slots))})
    playback.play(all_work, playback.Surroundings(view), 0)
    return all_work


def starts(*all_work, **queue):
    return [each.fate if each.starts_at is None else each.starts_at for each in play(all_work, **queue)]


def test_slots_and_priority_decide_the_order():
    assert starts(work("a", 0, 10), work("b", 1, 10), work("c", 2, 10)) == [0, 10, 20]
    assert starts(work("a", 0, 10), work("b", 1, 10), work("c", 2, 10), slots=2) == [0, 1, 10]
    assert starts(work("a", 0, 10), work("b", 1, 10), work("c", 2, 10, priority=1)) == [0, 20, 10]


def test_a_run_waits_for_the_longest_in_its_way():
    line = [work("old", 0, 500), work("a", 600, 2), work("long", 600, 100), work("b", 600, 2), work("me", 601, 1)]
    played = play(line)
    assert [each.waits_for for each in played] == [None, None, "a", "long", "long"]


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        ("queue", [0, 25, 50]),
        ("merge", [0, 25, "skipped"]),
        ("skip", [0, "skipped", "skipped"]),
        ("allow", [0, 10, 20]),
    ],
)
def test_overlap(overlap, expected):
    assert starts(*(work("a", at, 25, overlap=overlap) for at in (0, 10, 20)), slots=3) == expected


def test_a_deadline_and_a_paused_queue():
    assert starts(work("a", 0, 10), work("b", 1, 5, deadline="4s"), work("c", 2, 1)) == [0, "missed", 10]
    assert starts(work("a", 0, 10), paused_until=30) == [30]
    assert starts(work("a", 0, 10), paused_until=None) == ["paused"]


def test_a_huge_batch_holds_up_a_job_only_for_the_runs_in_progress():
    batch = work("batch", 0, 10, times=100_000_000, origin=Origin.ONE_OFF)
    whole, job = play([batch, work("job", 1005, 20)], slots=2)
    assert (job.starts_at, job.waits_for, whole.ends_at) == (1010, "batch", 500_000_010)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 20)), max_size=25), st.integers(1, 3))
def test_no_slot_is_shared_and_none_is_idle_while_work_waits(times, slots):
    played = play([work(str(n), at, takes) for n, (at, takes) in enumerate(times)], slots)

    def busy(time):
        return sum(each.starts_at <= time < each.ends_at for each in played)

    for (at, takes), each in zip(times, played, strict=True):
        assert (each.starts_at >= at, each.ends_at - each.starts_at) == (True, takes)
        assert busy(each.starts_at) <= slots
        assert all(busy(time) == slots for time in range(at, int(each.starts_at)))


def teach(rig, job, minutes):
    """Run a job by hand, with a duration for each command."""
    rig.api.run(job)
    for length in minutes:
        run = rig.running()[0]
        rig.advance(length * MINUTE)
        rig.finish(run)


def minutes(rig, **options):
    return [
        (run.name, run.starts_at and (run.starts_at.timestamp() - NOON) // MINUTE, run.waits_for or run.fate)
        for run in rig.api.forecast(**options).runs
    ]


def test_tonight_s_collision_is_foreseen_and_then_happens(rig):
    rig.api.define("backup", "x", cron="0 20 * * *", tz="UTC")
    rig.api.define("report", "x", cron="30 20 * * *", tz="UTC")
    rig.api.define("off", "x", cron="@hourly", enabled=False)
    teach(rig, "backup", [90])
    assert minutes(rig) == [("backup", 480, "runs"), ("report", 570, "backup")]
    assert forecast_table.lines(rig.api.forecast())[2].endswith("waits 1h for backup")
    assert minutes(rig, until="1h") == []

    rig.tick(NOON + 8 * HOUR)
    rig.tick(NOON + 8.5 * HOUR)
    assert minutes(rig, until="1h") == [("backup", 480, "runs"), ("report", 570, "backup")]
    rig.advance(HOUR)
    rig.finish(rig.running()[0])
    assert rig.api.get("report").started_at.timestamp() == NOON + 570 * MINUTE


def test_a_run_past_its_usual_time_is_not_expected_to_end_at_once(rig):
    rig.api.define("hangs", "x")
    teach(rig, "hangs", [1])
    rig.api.run("hangs")
    rig.cycle()
    rig.advance(31 * MINUTE)
    assert rig.api.forecast().runs[0].ends_at.timestamp() == rig.now + 30 * MINUTE


def test_a_chain_s_steps_take_slots_in_their_own_queues(rig):
    rig.api.apply_text("""
        queues.gpu.slots = 1
        jobs.other = { cron = "20 20 * * *", tz = "UTC", command = "x", queue = "gpu" }
        jobs.free = { cron = "20 20 * * *", tz = "UTC", command = "x" }
        [jobs.chain]
        cron = "0 20 * * *"
        tz = "UTC"
        steps.a = "x"
        steps.b = { command = "x", after = "a", queue = "gpu" }
    """)
    teach(rig, "chain", [10, 60])
    expected = [("chain", 480, "runs"), ("free", 500, "runs"), ("other", 550, "chain")]
    assert minutes(rig) == expected
    rig.tick(NOON + 8 * HOUR)
    rig.advance(5 * MINUTE)
    assert minutes(rig, until="1h") == expected


@pytest.mark.parametrize("as_step", [False, True])
@pytest.mark.parametrize(("parallel", "ends"), [(None, 40), (1, 80)])
def test_the_items_of_a_list_share_the_slots_and_let_a_due_job_in(rig, as_step, parallel, ends):
    each = {"command": "x", "for_each": "list"} | ({"parallel": parallel} if parallel else {})
    rig.api.define("each", **{"steps": {"a": each}} if as_step else each, cron="0 20 * * *", tz="UTC")
    rig.api.define("other", "x", cron="15 20 * * *", tz="UTC")
    rig.api.run("each")
    rig.list_items(*rig.running(), *"abcdefgh")
    for _ in range(8):
        run = rig.running()[0]
        rig.advance(10 * MINUTE)
        rig.finish(run)
    rig.api.set_slots("default", 2)
    whole, other = rig.api.forecast().runs
    assert (whole.ends_at - whole.due_at).total_seconds() == pytest.approx(ends * MINUTE, abs=5)
    assert other.starts_at - other.due_at <= timedelta(minutes=6)

    rig.api.set_slots("default", 1)
    rig.tick(NOON + 8 * HOUR + 10 * MINUTE)
    rig.list_items(*rig.running(), *"ab")
    rig.tick(rig.now + 5 * MINUTE)
    assert minutes(rig, until="1h")[1] == ("other", 500, "each")


def test_a_job_that_waits_for_files_is_not_called_paused_or_missed(rig):
    rig.api.define("load", "x", on_file=f"{rig.dir}/*.csv")
    rig.api.define("report", "x", cron="0 6 * * *", after="load")
    ahead = rig.api.forecast(until="48h")
    assert [run.fate for run in ahead.runs] == ["waiting"] * 2
    assert (forecast_table.lines(ahead)[1].endswith("waits for load"), collisions(ahead)) == (True, [])


def test_collisions_have_a_missed_deadline_and_a_lock_but_no_wait_for_a_window(rig):
    rig.api.set_slots("other", 1)
    rig.api.define("backup", "x", cron="0 20 * * *", tz="UTC", lock="disk")
    rig.api.define("misses", "x", cron="10 20 * * *", tz="UTC", deadline="5m")
    rig.api.define("locked", "x", cron="10 20 * * *", tz="UTC", lock="disk", queue="other")
    rig.api.define("later", "x", cron="0 20 * * *", tz="UTC", window="23:00-24:00")
    teach(rig, "backup", [90])
    found = [(each.worst.name, each.worst.waits_for, each.worst.lock) for each in collisions(rig.api.forecast())]
    assert found == [("misses", "backup", None), ("locked", "backup", "disk")]
    assert "for the lock disk" in rig.api.page()


def test_the_page_names_the_zone_of_a_schedule_if_it_shows_times_in_another(site):
    site.define("job", "true", cron="0 2 * * *")
    site.cli("report", "-o", "page.html", env={"TZ": "Pacific/Chatham"})
    assert "the host&#39;s zone" in (site.dir / "page.html").read_text()


def test_paused_jobs_are_marked_until_their_pause_ends(rig):
    rig.api.define("job", "x", cron="@hourly", tz="UTC")
    rig.api.pause("job", duration="90m")
    assert minutes(rig, until="2h") == [("job", None, "paused"), ("job", 120, "runs")]
    assert forecast_table.lines(rig.api.forecast(until="2h"))[1].endswith("paused")


def test_one_offs_are_listed_by_kind(rig):
    rig.api.submit_many(["x"] * 50, batch="talks", at="+1h")
    rig.api.submit("x", at="+30h")
    assert [(run.name, run.count) for run in rig.api.forecast().runs] == [("batch talks", 50)]


def test_a_frequent_job_drowns_no_other(rig):
    rig.api.define("often", "x", cron="* * * * *")
    rig.api.define("nightly", "x", cron="0 2 * * *", tz="UTC")
    teach(rig, "nightly", [10])
    rig.tick()
    rig.drain()
    lines = forecast_table.lines(rig.api.forecast())
    assert [line.split()[2] for line in lines[1:-3]] == ["often", "nightly", "often"]
    assert ("for nightly" in lines[3], lines[-1]) == (True, "  often: 1,440 times")
    with rig.session() as host:
        limited = forecast(host.name, rig.now, rig.now + 24 * HOUR, most_due_times=100)
    assert (limited.cut_short, len(limited.runs), limited.runs[-1].name) == (["often"], 100, "nightly")


def test_an_end_that_has_passed_is_refused(rig):
    with pytest.raises(tsbridge.InvalidInput, match=r"until: .* has passed"):
        rig.api.forecast(until="2020-01-01")


def test_a_wait_for_a_job_without_a_history_has_no_length(rig):
    for name in ("first", "second"):
        rig.api.define(name, "true", cron="@daily")
    assert forecast_table.lines(rig.api.forecast())[2].endswith("waits for first")


def test_next_without_a_name(site):
    assert "Nothing is due" in site.cli("next").stderr
    starts = datetime.now(UTC) - timedelta(hours=1)  # so that no due time comes during the test
    site.define("job", "true", every="2h", starts=f"{starts:%Y-%m-%d %H:%M}", tz="UTC")
    assert site.cli("next", "--until", "6h").stdout.count(" job ") == 3
    assert [run["fate"] for run in site.json("next")["runs"]] == ["runs"] * 12
