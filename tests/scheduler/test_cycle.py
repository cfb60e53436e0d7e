"""The cycle's decisions, in one process."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.rig import FakeSpooler
from tsbridge import sizes
from tsbridge.db.backend import connection, migrations
from tsbridge.db.models import Host, Run
from tsbridge.jobs.definitions import parse_one_off
from tsbridge.scheduler import idle, transitions
from tsbridge.scheduler.dispatch import commands
from tsbridge.states import State

HOUR = 3600
DAY = 86400


def test_the_idle_tick_knows_the_current_format():
    assert idle.FORMAT == migrations.FORMAT


def test_no_run_leaves_the_state_that_it_ended_in(rig):
    rig.finish(number := rig.api.submit("true"))
    with rig.session(), pytest.raises(ValueError, match="cannot go from succeeded to pending"):
        transitions.mark_pending([Run.get_by_id(number)])


@pytest.mark.parametrize(
    ("keys", "state", "code", "attempt", "delay"),
    [
        ({}, "failed", 1, 1, None),
        ({"retries": 2}, "failed", 1, 1, 30),
        ({"retries": 2}, "timeout", 124, 2, 60),
        ({"retries": 2}, "failed", 1, 3, None),
        ({}, "lost", None, 1, None),
        ({"retries": 1}, "lost", None, 1, 30),
        ({"retries": 5}, "cancelled", None, 1, None),
        ({"retries": 5}, "stalled", None, 1, None),
        ({"retries": 1000}, "failed", 1, 999, HOUR),
        ({"retries": 5, "retry_delay": "1d"}, "failed", 1, 3, DAY),
        ({"retries": 1, "retry_on": [75]}, "failed", 75, 1, 30),
        ({"retries": 1, "retry_on": [75]}, "failed", 1, 1, None),
        ({"retries": 1, "retry_on": [75]}, "lost", None, 1, None),
        ({"retries": 1, "retry_on": [124]}, "timeout", 124, 1, 30),
    ],
)
def test_retry_delay(keys, state, code, attempt, delay):
    assert transitions.retry_delay(parse_one_off(keys), attempt, State(state), code) == delay


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (24, "succeeded"), (23, "failed")])
def test_ok_codes_count_as_success_and_the_real_code_is_kept(rig, code, state):
    rig.finish(run := rig.api.submit("rsync", ok_codes=[0, 24]), code)
    assert (rig.state(run), rig.api.get(run).exit_code) == (state, code)


def test_priority_goes_first_then_schedules_then_the_oldest(rig):
    rig.api.define("due", "true", cron="1 * * * *")
    rig.api.define("asked", "true")
    blocker = rig.api.submit("true")
    rig.cycle()
    low, first, asked = rig.api.submit("true", priority=-1), rig.api.submit("true"), rig.api.run("asked")
    second, high = rig.api.submit("true"), rig.api.submit("true", priority=1)
    rig.cycle()
    rig.tick(rig.now + 60)
    rig.drain()
    assert rig.started == [blocker, high, rig.api.get("due").id, first, asked, second, low]


@pytest.mark.parametrize("overlap", ["queue", "allow"])
def test_a_pile_of_one_job_starves_no_other_work(rig, overlap):
    rig.api.define("slow", "true", cron="* * * * *", overlap=overlap)
    for _ in range(20):
        rig.tick(rig.now + 60)
    one_off = rig.api.submit("true")
    for _ in range(2):
        rig.tick(rig.now + 60)
        rig.finish(rig.running()[0])
    assert one_off in rig.started
    rig.drain()
    own = [run for run in rig.started if run != one_off]
    assert own == sorted(own)


def test_an_exception_in_handling_one_run_fails_that_run_alone(rig, monkeypatch):
    real = commands.CommandMaker.command_of

    def command_of(maker, run, inputs):
        if run.definition.command == "bad":
            raise NotADirectoryError("the scratch is a file")
        return real(maker, run, inputs)

    monkeypatch.setattr(commands.CommandMaker, "command_of", command_of)
    rig.api.submit_many(["good", "bad", "good"])
    rig.drain()
    assert [run.state for run in rig.runs()] == ["succeeded", "failed", "succeeded"]
    assert "the scratch is a file" in rig.runs()[1].reason
    assert [alert["run"] for alert in rig.alerts()] == [2]
    assert "Traceback" in rig.home.last_error()[1]


def test_a_run_whose_row_cannot_be_read_stops_no_other(rig):
    _, bad, _ = rig.api.submit_many(["good", "bad", "good"])
    with closing(sqlite3.connect(f"{rig.home.path}/tsbridge.db", isolation_level=None)) as other:
        other.execute("UPDATE tsbridge_run SET spec = '{' WHERE id = ?", [bad])
    rig.drain()
    assert [run.state for run in rig.runs()] == ["succeeded", "failed", "succeeded"]


def test_the_error_log_stays_small(rig):
    for number in range(300):
        rig.home.log_error(f"{'x' * 5000} {number}")
    assert (rig.dir / "home/errors.log").stat().st_size < 140_000
    assert rig.home.last_error()[1].endswith(" 299")


def test_of_two_chains_that_wait_for_each_other_one_ends_as_stalled(rig):
    rig.api.apply_text("""
        queues.default.slots = 2
        jobs.A.steps = { nap = "sleep 3", inner = { job = "B", after = "nap" } }
        jobs.B.command = "true"
    """)
    first = rig.api.run("A")
    (nap,) = rig.running()
    rig.api.apply_text("""
        jobs.A.command = "true"
        jobs.B.steps = { inner = { job = "A" } }
    """)
    second = rig.api.run("B")
    rig.finish(nap)
    rig.drain()
    assert sorted(rig.state(run) for run in (first, second)) == ["stalled", "succeeded"]
    assert "waits for" in rig.alerts()[0]["body"]


def test_very_many_runs_pass_their_deadline_in_short_transactions(rig):
    rig.api.pause(queue="default")
    ids = rig.api.submit_many(["true"] * (2 * sizes.RUNS_ONE_BY_ONE + 1), deadline="1m")
    rig.advance(61)
    result = rig.scheduler.run_cycle()
    with rig.session():
        assert Run.select().where(Run.state == State.MISSED).count() == sizes.RUNS_ONE_BY_ONE
    assert (result.has_more, result.is_clearing) == (True, True)
    rig.cycle()
    assert [run.state for run in rig.runs()] == ["missed"] * len(ids)
    assert len(rig.alerts()) < 10


def test_a_restored_database_holds_what_might_repeat_until_the_user_lets_it_go(rig):
    database = rig.dir / "home/tsbridge.db"
    rig.api.define("mailing", "send", cron="0 13 * * *")
    later = rig.api.submit("true", at="+30m")
    rig.tick()
    connection.close()
    shutil.copy(database, rig.dir / "copy")
    rig.tick(rig.now + HOUR)
    rig.drain()
    assert len(rig.started) == 2
    connection.close()
    shutil.copy(rig.dir / "copy", database)
    rig.tick(rig.now + 60)
    fresh = rig.api.submit("true")
    assert rig.running() == [fresh]
    assert "went back" in rig.alerts()[-1]["title"]
    assert not rig.api.status().ok
    rig.api.cancel(later)
    rig.api.unpause(restored=True)
    rig.drain()
    assert (rig.state(later), rig.state("mailing")) == ("cancelled", "succeeded")


def test_each_restore_is_told_at_once_and_then_daily_until_the_user_answers(rig):
    def restore():
        rig.finish(rig.api.submit("true"))
        with rig.session():
            Host.update(handovers=0).execute()

    def alerts_after(seconds):
        rig.tick(rig.now + seconds)
        return sum("went back in time" in alert["title"] for alert in rig.alerts() if alert["kind"] == "trouble")

    restore()
    assert [alerts_after(60), alerts_after(2 * HOUR), alerts_after(23 * HOUR)] == [1, 1, 2]
    restore()
    assert alerts_after(60) == 3
    rig.api.unpause(restored=True)
    assert alerts_after(25 * HOUR) == 3


def test_a_spooler_that_refuses_keeps_runs_waiting_until_it_is_mended(rig):
    rig.refusal = "no room"
    run = rig.api.submit("true")
    rig.tick()
    assert (rig.state(run), len(rig.alerts())) == ("pending", 1)
    rig.refusal = None
    rig.tick()
    assert rig.running() == [run]


def test_a_batch_does_not_starve_a_schedule(rig):
    rig.api.define("beat", "true", cron="* * * * *")
    rig.api.submit_many(["convert"] * 50)
    for minute in range(1, 31):
        rig.tick(rig.now + 60)
        if minute % 3 == 0:  # a conversion takes three minutes, and the job no time at all
            rig.finish(rig.running()[0])
        while rig.api.get(rig.running()[0]).job == "beat":
            rig.finish(rig.running()[0])
    assert sum(run.state == "succeeded" for run in rig.runs("beat")) >= 10


@pytest.mark.parametrize("overlap", ["queue", "allow"])
def test_a_due_time_waits_neither_behind_its_own_backfill_nor_behind_a_batch(rig, overlap):
    rig.api.define("job", "true", cron="1 * * * *", overlap=overlap)
    rig.api.submit("in hand")
    rig.cycle()
    rig.api.backfill("job", "2026-03-01", "2026-03-01")
    rig.cycle()
    rig.tick(rig.now + 60)
    due = rig.runs("job")[-1].id
    rig.api.submit_many(["true"] * 40)
    rig.drain()
    assert rig.started[1] == due


def test_a_run_that_waits_for_its_retry_holds_up_no_run_that_may_overlap(rig):
    rig.api.define("job", "true", cron="* * * * *", overlap="allow", retries=1, retry_delay="1h")
    rig.tick(rig.now + 60)
    rig.finish(rig.running()[0], code=1)
    rig.tick(rig.now + 60)
    assert rig.running() == [rig.runs("job")[-1].id]


def test_a_paused_queue_does_not_strand_a_step_behind_its_jobs_own_run(rig):
    rig.api.define("start", "true")
    rig.api.define("chain", steps={"a": "true", "b": {"job": "start", "after": "a"}})
    chain = rig.api.run("chain")
    (first,) = rig.running()
    rig.api.run("start")
    rig.cycle()
    rig.frozen = True
    rig.finish(first)
    rig.api.pause(queue="default")
    rig.frozen = False
    rig.drain()
    assert rig.state(chain) == "succeeded"


def test_a_chain_is_retried_at_once_if_it_has_no_delay(rig):
    rig.api.define("chain", steps={"a": "false"}, retries=1, retry_delay="0s")
    rig.api.run("chain")
    rig.finish(rig.running()[0], code=1)
    assert len(rig.work) == 1


def test_two_runs_of_a_job_never_wait_for_each_other(rig):
    rig.api.define("job", "true", retries=1, retry_delay="1m")
    rig.api.pause("job")
    older, forced = rig.api.run("job"), rig.api.run("job", force=True)
    rig.finish(forced, 1)
    rig.api.unpause("job")
    rig.cycle()
    rig.advance(61)
    rig.drain()
    assert [rig.state(run) for run in (older, forced)] == ["succeeded"] * 2


def test_a_chain_does_not_overlap_itself_when_very_many_begin_at_once(rig):
    rig.api.apply_text("".join(f'[jobs.c{number}.steps]\na = "true"\n' for number in range(100)))
    runs = [rig.api.run(f"c{number}") for number in (*range(100), 99)]
    rig.cycle()
    assert [rig.state(run) for run in runs[-2:]] == ["running", "pending"]


def test_a_tick_unblocks_a_run_that_was_overlooked(rig):
    rig.api.define("job", "true")
    run = rig.api.run("job")
    with rig.session():
        Run.update(waits="overlap", wait_thing="job job", wait_group="all").execute()
    rig.tick()
    assert rig.running() == [run]


def test_an_idle_worker_takes_what_waits_for_a_cluster(rig, monkeypatch):
    monkeypatch.setattr(FakeSpooler, "keeps_places", True)
    monkeypatch.setattr(FakeSpooler, "sync_slots", lambda spooler: rig.slots.update(default=1))
    rig.api.set_slots("default", 3)
    runs = rig.api.submit_many(["true"] * 3)
    rig.drain()
    assert len({rig.api.get(run).ts_id for run in runs}) == 1
