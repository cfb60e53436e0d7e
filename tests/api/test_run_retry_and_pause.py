"""Asking for runs, holding them back, and finding them again."""

import pytest

from tsbridge import InvalidInput, NotFound
from tsbridge.db.models import Hold, HoldKind
from tsbridge.runner import tickets


def test_a_retry_keeps_the_key(rig):
    first = rig.api.submit("false", key="K")
    rig.finish(first, 1)
    retry = rig.api.retry(first)
    assert rig.api.submit("false", key="K") == rig.api.retry(first) == rig.api.get(key="K").id == retry
    rig.finish(retry, 1)
    third = rig.api.retry(first)
    assert [(run.id, run.retried_as) for run in rig.runs()] == [(first, retry), (retry, third), (third, None)]


def test_a_retry_whose_key_was_submitted_again_gives_that_run(rig):
    first = rig.api.submit("false", key="K")
    rig.finish(first, 1)
    second = rig.api.submit("false", key="K")
    assert rig.api.retry(first) == second
    assert len(rig.runs()) == 2


def test_a_retry_keeps_the_parameters_and_the_due_time_but_not_the_deadline(rig):
    rig.api.define("job", "false", params={"A": "1", "GONE": "x", "B": "wrong"}, deadline="1h")
    first = rig.api.run("job", params={"A": "2"})
    rig.finish(first, 1)
    rig.advance(86400)
    rig.api.define("job", "true", params={"A": "1", "B": "y"}, deadline="1h")
    retry = rig.api.retry("job")
    assert (rig.running(), rig.api.retry(first)) == ([retry], retry)
    assert (rig.api.get(retry).params, rig.api.get(retry).due_at) == ({"A": "2", "B": "y"}, rig.api.get(first).due_at)


def test_no_overlap_policy_skips_a_retry(rig):
    rig.api.define("job", "false", overlap="skip")
    failed = []
    for day in "12":
        failed.append(rig.api.run("job", env={"DAY": day}))
        rig.finish(failed[-1], 1)
    retries = rig.api.retry_many(job="job")
    rig.drain()
    assert [rig.state(run) for run in retries] == ["succeeded"] * 2


def test_a_run_is_not_retried_into_a_queue_that_has_gone(rig):
    rig.api.apply_text('queues.q.slots = 1\njobs.a = { command = "true", queue = "q" }')
    rig.finish(rig.api.run("a"))
    rig.api.apply_text("queues.default.slots = 1", prune=True)
    with pytest.raises(NotFound, match="the queue q has been removed"):
        rig.api.retry(1)


def test_a_name_means_the_running_run_while_others_wait(rig):
    rig.api.define("job", "sleep 999")
    hung, *waiting = (rig.api.run("job") for _ in range(3))
    rig.cycle()
    assert rig.api.get("job").id == rig.api.show("job").run.id == rig.api.cancel("job") == hung
    assert rig.running() == waiting[:1]


def test_a_name_means_the_run_that_a_skipped_one_gave_way_to(rig):
    rig.api.define("slow", "true", overlap="skip")
    rig.api.pause(queue="default")
    waiting, skipped = rig.api.run("slow"), rig.api.run("slow")
    assert (rig.state(skipped), rig.api.get("slow").id) == ("skipped", waiting)


def test_an_undeclared_parameter_is_refused_with_the_nearest(rig):
    rig.api.define("job", "true", params={"TARGET": "/backup"})
    rig.api.define("plain", "true")
    with pytest.raises(InvalidInput, match='unknown parameter "TRAGET"; did you mean "TARGET"'):
        rig.api.run("job", params={"TRAGET": "/mnt"})
    with pytest.raises(InvalidInput, match="declares no parameters"):
        rig.api.run("plain", params={"TARGET": "/mnt"})
    assert rig.runs() == []


def test_force_runs_a_job_that_is_paused_or_disabled(rig):
    rig.api.define("paused", "true")
    rig.api.define("disabled", "true", cron="@hourly", enabled=False)
    rig.api.pause("paused")
    held = rig.api.run("paused")
    with pytest.raises(InvalidInput, match="--force"):
        rig.api.run("disabled")
    forced = [rig.api.run(name, force=True) for name in ("paused", "disabled")]
    rig.drain()
    assert (rig.started, rig.api.holdup(held)) == (forced, "the job is paused")
    assert (rig.api.get("paused").id, rig.api.cancel("paused")) == (forced[0], held)


def test_a_pause_of_everything_ends_by_itself(rig):
    rig.api.define("job", "true")
    pause = rig.api.pause(all=True, duration="2h", reason="new disks")
    assert (pause.until.timestamp(), pause.reason) == (rig.now + 7200, "new disks")
    runs = [rig.api.run("job"), rig.api.submit("true")]
    rig.tick(rig.now + 7199)
    assert rig.running() == []
    rig.tick(rig.now + 2)
    rig.drain()
    assert sorted(rig.started) == runs


def test_each_pause_is_ended_on_its_own(rig):
    rig.api.define("job", "true")
    rig.api.pause("job", duration="1h")
    rig.api.pause("job", reason="for good")
    rig.api.pause(all=True)
    run = rig.api.run("job")
    rig.tick(rig.now + 7200)
    result = rig.api.unpause(all=True)
    assert (result.was_paused, [(left.job, left.reason) for left in result.remaining]) == (True, [("job", "for good")])
    assert rig.running() == []
    assert not rig.api.unpause(queue="default").was_paused
    rig.api.unpause("job")
    assert rig.running() == [run]


@pytest.mark.parametrize(
    "arguments", [{}, {"job": "job", "all": True}, {"all": True, "duration": "0s"}, {"all": True, "duration": -1}]
)
def test_a_bad_pause_is_refused(rig, arguments):
    rig.api.define("job", "true")
    with pytest.raises(InvalidInput):
        rig.api.pause(**arguments)


def test_runs_that_were_held_after_a_restore_go_on_at_the_users_word(rig):
    with pytest.raises(InvalidInput, match="nothing is held"):
        rig.api.unpause(restored=True)
    run = rig.api.submit("true")
    with rig.session() as host:
        Hold.create(host=host.name, kind=HoldKind.RESTORED, since=rig.now + 1)
    rig.advance(2)
    assert rig.running() == []
    rig.api.unpause(restored=True)
    assert rig.running() == [run]


@pytest.mark.parametrize("cleanup", [True, False])
def test_cancel_can_go_without_the_clean_up(rig, cleanup):
    steps = {"stop": "true", "start": {"command": "true", "after": "stop", "cleans_up": "stop"}}
    rig.api.define("chain", steps=steps)
    run = rig.api.run("chain")
    rig.cycle()
    rig.api.cancel(run, cleanup=cleanup)
    rig.drain()
    assert (rig.state(run), rig.api.get(run).steps[1].state == "succeeded") == ("cancelled", cleanup)


def test_show_gives_a_running_runs_time_and_latest_output(rig):
    rig.api.define("job", "true")
    first = rig.api.run("job")
    rig.cycle()
    rig.advance(600)
    rig.finish(first, cpu_time=1.5, peak_memory=1 << 30)
    second = rig.api.run("job")
    rig.cycle()
    rig.advance(90)
    log = tickets.log_name(rig.work[second].ticket.token, second)
    (rig.dir / "home/logs" / log).write_bytes(b"half-way\n")
    details = rig.api.show("job")
    assert (details.elapsed, details.usual_duration, details.output) == (90, 600, b"half-way\n")
    assert rig.api.output("job") == b"half-way\n"
    (attempt,) = rig.api.attempts(first)
    assert (attempt.duration, attempt.cpu_time, attempt.peak_memory) == (600, 1.5, 1 << 30)


def test_a_summary_has_a_line_for_each_job_and_batch(rig):
    rig.api.define("job", "true")
    for length, code in [(10, 0), (20, 0), (900, 3), (30, 0)]:
        run = rig.api.run("job")
        rig.cycle()
        rig.advance(length)
        rig.finish(run, code)
    rig.api.submit_many(["true"] * 2, batch="b")
    rig.drain()
    job, batch = rig.api.summary()
    assert (job.runs, job.counts, job.problems) == (4, {"succeeded": 3, "failed": 1}, 1)
    assert (job.usual_duration, job.longest_duration, job.last_problem.result) == (20, 900, "failed, exit code 3")
    assert (batch.batch, batch.runs, batch.last_problem) == ("b", 2, None)
    rig.advance(8 * 86400)
    assert (rig.api.summary(), len(rig.api.summary(since="9d"))) == ([], 2)


def test_problems_are_all_bad_endings(rig):
    failed, lost, cancelled, fine = (rig.api.submit("true") for _ in range(4))
    missed = rig.api.submit("true", deadline="1m")
    rig.api.cancel(cancelled)
    rig.finish(failed, 1)
    rig.kill(lost)
    rig.tick(rig.now + 120)
    rig.finish(fine)
    assert [run.id for run in rig.api.history(problems=True)] == [missed, lost, failed]
