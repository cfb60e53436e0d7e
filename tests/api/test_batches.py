import os
import pty
import subprocess
from unittest import mock

import pytest

from tests.support.harness import COMMAND
from tsbridge import InvalidInput, NotFound, Unavailable, WaitTimeout, sizes
from tsbridge.db import batches
from tsbridge.db.access import open_home
from tsbridge.db.models import LongList
from tsbridge.scheduler import long_lists, transitions
from tsbridge.text import tell_apart


def states(rig, ids):
    return [rig.api.get(number).state for number in ids]


def work_off(rig, ids, codes):
    for number, code in zip(ids, codes, strict=False):
        rig.cycle()
        rig.finish(number, code)
    rig.cycle()


def open_batches(rig):
    with open_home(rig.api.home) as host:
        return batches.open_batches(host.name, rig.now)


def test_lists_and_single_submits_take_their_positions_in_turn(any_site):
    api = any_site.api
    api.pause(queue="default")
    ids = api.submit_many(["echo 1", "echo 2"], batch="b")
    other = api.submit_many(["true"])
    ids += [api.submit("echo 3", batch="b"), *api.submit_many(["echo 4"], batch="b")]
    assert [(run.id, run.position, run.command) for run in api.history(batch="b")][::-1] == [
        (number, position, f"echo {position}") for position, number in enumerate(ids, 1)
    ]
    assert api.get(other[0]).batch.startswith("list-")
    assert api.get(api.submit("true")).batch is None
    assert (api.batch("b").waiting, api.summary(batch="b")[0].runs) == (4, 4)
    assert api.cancel_many(batch="b", queue="default") == ids
    assert api.wait_all(batch="b", timeout=60) == ids
    assert [api.get(number).position for number in api.retry_many(batch="b", since="1h")] == [1, 2, 3, 4]


def test_a_list_takes_keys(rig):
    first = rig.api.submit("true", key="a")
    ids = rig.api.submit_many(["1", "2", "3", "4", "5"], keys=["a", "b", None, "b", None], batch="k")
    assert (ids[0], ids[1], len(set(ids))) == (first, ids[3], 4)
    assert [(run.key, run.position) for run in rig.api.history(batch="k")] == [(None, 3), (None, 2), ("b", 1)]
    assert rig.api.get(key="b").id == ids[1]
    with pytest.raises(NotFound, match='no run with the key "c"'):
        rig.api.get(key="c")


def test_a_key_that_is_taken_gives_that_run_on_every_database(any_site):
    any_site.api.pause(queue="default")
    first = any_site.api.submit("true", key="a")
    ids = any_site.api.submit_many(["1", "2", "3"], keys=["x", "a", "y"])
    assert [any_site.api.get(number).command for number in ids] == ["1", "true", "3"]
    assert ids[1] == first


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"keys": ["a"]}, "1 key for 2 commands"),
        ({"keys": "ab"}, "takes a list"),
        ({"keys": ["a", ""]}, "command 2: the key must not be empty"),
        ({"batch": "two words"}, "is not a batch's name"),
        ({"queue": "defualt"}, 'did you mean "default"'),
    ],
)
def test_a_bad_list_stores_nothing(rig, keys, message):
    with pytest.raises(InvalidInput, match=message):
        rig.api.submit_many(["true", "true"], **keys)
    assert list(rig.api.history()) == []


def test_the_filters_choose_runs(rig):
    rig.api.set_slots("other", 1)
    rig.api.define("job", "true")
    old = rig.api.submit("old")
    work_off(rig, [old], [1])
    rig.advance(7200)
    a, b = rig.api.submit_many(["a", "b"], batch="ab")
    work_off(rig, [a, b], [0, 1])
    named, later = rig.api.run("job"), rig.api.submit("later", queue="other", at="+1h")

    def chosen(**filters):
        return sorted(run.id for run in rig.api.history(**filters))

    assert chosen(runs=[old, b, "job"]) == [old, b, named]
    assert chosen(job="job") == [named]
    assert chosen(batch="ab") == [a, b]
    assert chosen(queue="other") == [later]
    assert chosen(since="1h") == [a, b, named, later]
    assert chosen(state=["FAILED", "succeeded"]) == [old, a, b]
    assert chosen(state="failed", since="1h") == chosen(problems=True, batch="ab") == [b]
    assert chosen(problems=True, state="succeeded") == []
    for filters, message in [
        ({"batch": "ac"}, "unknown batch"),
        ({"queue": "othr"}, 'did you mean "other"'),
        ({"state": ["faild"]}, 'did you mean "failed"'),
        ({"runs": [a, 99]}, 'no run "99"'),
        ({"bach": "ab"}, 'did you mean "batch"'),
    ]:
        with pytest.raises(InvalidInput, match=message):
            rig.api.history(**filters)


def test_history_pages_through_all(rig):
    ids = rig.api.submit_many(["true"] * 2100, batch="b", at="+1h")
    for filters in ({}, {"batch": "b"}, {"queue": "default"}, {"runs": ids}):
        assert [run.id for run in rig.api.history(limit=0, **filters)] == ids[::-1]


def test_a_change_needs_a_filter_and_an_empty_list_of_runs_is_none_of_them(rig):
    run = rig.api.submit("true", at="+1h")
    for change in (rig.api.cancel_many, rig.api.retry_many):
        with pytest.raises(InvalidInput, match="name some runs"):
            change(job=None, state=None)
        assert change([]) == []
    rig.cycle()
    assert states(rig, [run]) == ["pending"]


def test_cancel_stops_the_rest_of_a_batch(rig):
    ids = rig.api.submit_many(["true"] * 5, batch="b")
    other = rig.api.submit("true", at="+1h")
    work_off(rig, ids, [0])
    assert rig.api.cancel_many(batch="b", dry_run=True) == ids[1:]
    rig.cycle()
    assert "cancelled" not in states(rig, ids)
    assert rig.api.cancel_many(batch="b", state=["pending", "queued"]) == ids[2:]
    rig.cycle()
    assert states(rig, [*ids, other]) == ["succeeded", "running", *["cancelled"] * 3, "pending"]


def test_a_failure_that_was_retried_with_success_no_longer_counts(rig):
    ids = rig.api.submit_many(["true"] * 4, batch="b", keys=list("wxyz"))
    work_off(rig, ids, [0, 1, 1, 0])
    assert rig.api.wait_all(batch="b") == rig.api.retry_many(batch="b", dry_run=True) == ids[1:3]
    first = rig.api.retry(ids[1])
    (second,) = rig.api.retry_many(batch="b")
    assert rig.api.retry_many(batch="b") == []
    retry = rig.api.get(second)
    assert (retry.batch, retry.position, retry.key, rig.api.get(ids[2]).retried_as) == ("b", 3, "y", second)
    with pytest.raises(WaitTimeout):
        rig.api.wait_all(batch="b", timeout=0)
    work_off(rig, [first, second], [0, 1])
    progress = rig.api.batch("b")
    assert (progress.total, progress.done, progress.failed, rig.api.wait_all(batch="b")) == (4, 3, 1, [second])
    work_off(rig, rig.api.retry_many(batch="b"), [0])
    assert (rig.api.batch("b").done, rig.api.wait_all(batch="b"), rig.api.wait_all([ids[1]])) == (4, [], [ids[1]])


def retry_many(rig, *runs, **options):
    """The ids that it gives, and the reason for each run that it passes over."""
    passed_over = {}
    return rig.api.retry_many(*runs, passed_over=passed_over.__setitem__, **options), passed_over


def test_a_bulk_retry_passes_over_runs_whose_queue_has_gone(rig):
    rig.api.set_slots("q", 1)
    ids = [rig.api.submit("false", batch="b"), rig.api.submit("false", batch="b", queue="q")]
    work_off(rig, ids, [1, 1])
    rig.api.apply_text("queues.default.slots = 1", prune=True)
    with pytest.raises(NotFound, match="the queue q has been removed"):
        rig.api.retry(ids[1], dry_run=True)
    passed_over = {ids[1]: "the queue q has been removed"}
    assert retry_many(rig, batch="b", dry_run=True) == (ids[:1], passed_over)
    assert retry_many(rig, batch="b") == ([3], passed_over)


def test_a_retry_by_filter_does_not_bring_back_a_removed_or_disabled_job(rig):
    ids = []
    for name in ("gone", "off"):
        rig.api.define(name, "false")
        ids.append(rig.api.run(name))
        rig.finish(ids[-1], 1)
    rig.api.remove("gone")
    rig.api.define("off", "false", enabled=False)
    new, passed_over = retry_many(rig, since="1h")
    assert new == []
    assert [passed_over[number].partition(";")[0] for number in ids] == [
        "the job gone has been removed",
        "the job off is disabled",
    ]
    assert retry_many(rig, ids) == ([3, 4], {})


def test_a_run_whose_key_is_taken_stays_a_failure_of_its_batch(rig):
    ids = []
    for command in ("old", "new"):
        ids.append(rig.api.submit(command, batch="b", key="K"))
        rig.finish(ids[-1], 1)
    passed_over = {ids[1]: "a run with the same key has yet to end"}
    assert retry_many(rig, batch="b", dry_run=True) == (ids[:1], passed_over)
    assert retry_many(rig, batch="b") == ([3], passed_over)
    assert rig.api.retry(ids[1]) == 3
    progress = rig.api.batch("b")
    assert (progress.done, progress.failed, rig.api.get(ids[1]).retried_as) == (0, 1, None)
    rig.finish(3)
    assert [rig.api.get(number).command for number in rig.api.retry_many(batch="b")] == ["new"]


def test_the_command_says_which_runs_a_retry_passed_over(site):
    site.define("off", "false", alert="never")
    site.wait(site.api.run("off"))
    site.cli("set", "off", "--no-enabled")
    assert "Retried 0 runs.\nPassed over 1 run (1): the job off is disabled" in site.cli("retry", "--job", "off").stderr


def test_a_name_means_the_same_run_to_every_form_of_cancel(rig):
    rig.api.define("job", "true")
    rig.api.pause("job")
    waiting, cancelled = rig.api.run("job"), rig.api.run("job")
    rig.api.cancel(cancelled)
    rig.cycle()
    assert rig.api.cancel_many(["job"], dry_run=True) == [rig.api.cancel("job")] == [waiting]


def test_a_wait_for_a_queue_or_a_job_takes_the_chains_that_use_it(rig):
    rig.api.set_slots("video", 1)
    rig.api.define("encode", "true", queue="video")
    rig.api.define("inner", steps={"a": {"job": "encode"}})
    rig.api.define("outer", steps={"a": {"job": "inner"}})
    chain = rig.api.run("outer")
    rig.cycle()
    assert rig.api._ids(queue="video") == rig.api._ids(job="encode") == rig.api._ids() == [chain]


@pytest.mark.parametrize("name", ["\udcff", "default ", 5])
def test_the_queue_filter_takes_only_a_name(rig, name):
    with pytest.raises(InvalidInput):
        list(rig.api.history(queue=name))


@pytest.mark.parametrize("is_acked", [False, True])
def test_a_batchs_failures_are_kept_while_open_and_never_count_as_done(rig, is_acked):
    ids = rig.api.submit_many(["true"] * 5, batch="b")
    work_off(rig, ids[:4], [1, 1, 0, 0])
    if is_acked:
        rig.api.ack(batch="b")
    rig.advance(7200)
    rig.finish(ids[4])
    rig.api.prune(older_than="1h")
    assert (ids[0] in [run.id for run in rig.runs()]) != is_acked
    progress = rig.api.batch("b")
    assert (progress.done, progress.failed, progress.total) == (3, 2, 5)
    assert rig.api.wait_all(batch="b")


def test_an_open_batch_says_how_far_it_is(rig):
    ids = rig.api.submit_many(["true"] * 10, batch="b")
    assert open_batches(rig)[0].time_left is None
    for number, code in zip(ids, [0, 0, 1], strict=False):
        rig.cycle()
        rig.advance(60)
        rig.finish(number, code)
    rig.cycle()
    (progress,) = open_batches(rig)
    assert (progress.done, progress.failed, progress.running, progress.waiting) == (2, 1, 1, 6)
    assert progress.time_left == pytest.approx(7 * 60)
    work_off(rig, ids[3:], [0] * 7)
    assert open_batches(rig) == []


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(sizes, "RUNS_IN_BULK", 3)


def test_a_long_list_starts_only_when_it_is_whole(rig, small_parts):
    seen = []

    def between_parts(count):
        rig.cycle()
        seen.extend(run.state for run in rig.api.history(queue="default"))
        rig.api.submit("joins", batch="b", queue="other")

    rig.api.set_slots("other", 1)
    ids = rig.api.submit_many(map(str, range(8)), batch="b", progress=between_parts)
    assert set(seen) == {"pending"}
    assert [rig.api.get(number).command for number in ids] == list("01234567")
    work_off(rig, ids, [0] * 8)
    assert states(rig, ids) == ["succeeded"] * 8


def test_the_part_of_a_list_that_was_never_stored_does_not_count_as_done(rig, small_parts):
    with pytest.raises(KeyboardInterrupt):
        rig.api.submit_many(["true"] * 8, batch="b", progress=mock.Mock(side_effect=KeyboardInterrupt))
    rig.cycle()
    progress = rig.api.batch("b")
    assert (progress.total, progress.done, progress.cancelled) == (3, 0, 3)


def test_a_long_list_takes_keys(rig, small_parts):
    first = rig.api.submit("true", key="b", at="+1h")
    ids = rig.api.submit_many(["true"] * 7, keys=["a", "b", None, "c", "a", None, "c"], batch="k")
    assert (ids[1], ids[4], ids[6], len(set(ids))) == (first, ids[0], ids[3], 5)
    progress = rig.api.batch("k")
    assert (progress.total, progress.done, progress.waiting) == (4, 0, 4)


def test_a_long_list_keeps_its_start_time(rig, small_parts):
    ids = rig.api.submit_many(["true"] * 4, at="+1h")
    rig.cycle()
    assert states(rig, ids) == ["pending"] * 4
    rig.advance(3600)
    rig.cycle()
    assert states(rig, ids)[0] == "running"


def interrupt(count):
    if count:
        raise KeyboardInterrupt


def test_an_interrupted_list_is_cancelled(rig, small_parts):
    with pytest.raises(KeyboardInterrupt):
        rig.api.submit_many(["true"] * 8, progress=interrupt)
    rig.cycle()
    assert [run.state for run in rig.api.history()] == ["cancelled"] * 3


def test_a_tick_cancels_the_part_of_a_list_whose_caller_died(rig, small_parts):
    with mock.patch.object(long_lists, "settle"), pytest.raises(KeyboardInterrupt):
        rig.api.submit_many(["true"] * 8, progress=interrupt)
    rig.tick()
    assert [run.state for run in rig.api.history()] == ["pending"] * 3
    rig.advance(long_lists.ABANDONED_AFTER + 1)
    rig.tick()
    rig.cycle()
    assert [run.state for run in rig.api.history()] == ["cancelled"] * 3
    with open_home(rig.api.home):
        assert not LongList.select().exists()


def test_a_tick_lets_go_a_whole_list_whose_caller_died(rig, small_parts):
    dies = mock.patch.object(transitions, "release_list", side_effect=KeyboardInterrupt)
    with dies, pytest.raises(KeyboardInterrupt):
        rig.api.submit_many(["true"] * 8, batch="b")
    rig.advance(long_lists.ABANDONED_AFTER + 1)
    rig.tick()
    work_off(rig, rig.api._ids(batch="b"), [0] * 8)
    assert rig.api.batch("b").done == 8


def test_a_caller_that_was_suspended_adds_nothing_to_its_cancelled_list(rig, small_parts):
    def suspend(count):
        rig.advance(count * long_lists.ABANDONED_AFTER)
        rig.tick()

    with pytest.raises(Unavailable, match="submit it again"):
        rig.api.submit_many(["true"] * 8, progress=suspend)
    rig.cycle()
    assert [run.state for run in rig.api.history()] == ["cancelled"] * 3


def test_similar_commands_are_told_apart():
    lines = [f"ffmpeg -nostdin -loglevel error -i /srv/talks/talk{n}.mov -c:v h264 out.mp4" for n in (1, 2, 17)]
    shown = tell_apart([*lines, "echo short", "echo other"], 26)
    assert shown[:2] == ["ffmpeg .../talk1.mov -c...", "ffmpeg .../talk2.mov -c..."]
    assert shown[3:] == ["echo short", "echo other"]


def test_an_unusual_command_does_not_make_the_others_read_the_same():
    lines = [f"ffmpeg -nostdin -loglevel error -i /srv/talks/talk{n}.mov" for n in (1, 2)]
    shown = tell_apart([*lines, "ffmpeg -version", lines[0]], 26)
    assert shown == ["ffmpeg .../talk1.mov", "ffmpeg .../talk2.mov", "ffmpeg -version", "ffmpeg .../talk1.mov"]


def test_the_verdict_counts_the_failures_of_a_batch_that_has_ended(site):
    site.api.submit_many(["false", "true", "false", "false"], batch="talks")
    site.drain()
    assert "3 one-offs have failed: see `tsbridge history --open`." in site.api.status().verdict
    assert "tsbridge retry --batch talks" in site.cli("status").stdout


def test_a_mistaken_filter_is_answered_with_what_to_write(rig):
    rig.api.submit("true", batch="talks")
    with pytest.raises(InvalidInput, match="--batch talks"):
        rig.api.cancel("talks")
    with pytest.raises(InvalidInput, match="known are: cancelled, failed, lost"):
        rig.api.cancel_many(state="bad")
    with pytest.raises(InvalidInput, match="or 24h"):
        rig.api.cancel_many(since="yesterday")


def test_a_batch_from_the_command_line(site):
    commands = "true\ntest -e mended\ntrue\n"
    made = site.cli("submit", "--from", "-", "--cwd", site.dir, "--wait", input=commands, code=1)
    assert (made.stdout, made.stderr) == ("1\n2\n3\n", "The batch is called list-1.\n1 run did not succeed: 2\n")
    assert "list-1#2 test -e mended" in site.cli("history", "--state", "failed", "--state", "lost").stdout
    planned = site.cli("retry", "--batch", "list-1", "--dry-run")
    assert (planned.stdout, planned.stderr) == ("2\n", "Would retry 1 run.\n")
    site.release("mended")
    retried = site.cli("retry", "--batch", "list-1")
    assert (retried.stdout, retried.stderr) == ("4\n", "Retried 1 run.\n")
    site.cli("wait", "--batch", "list-1")
    assert [(run["position"], run["retried_as"]) for run in site.json("history", 2, 4)] == [(2, None), (2, 4)]
    site.cli("submit", "--from", "-", "--batch", "oops", "--at", "+1h", input=commands)
    assert site.cli("cancel", "--batch", "oops").stderr == "Cancelled 3 runs.\n"
    assert "name some runs" in site.cli("cancel", code=2).stderr


def test_wait_draws_a_bar_on_a_terminal(site):
    site.api.submit_many(["false", site.gate(), "true"], batch="b", cwd=site.dir)
    site.reach(2, "running")
    ours, theirs = pty.openpty()
    with subprocess.Popen([COMMAND, "wait", "--batch", "b"], env=site.env, stderr=theirs) as waiter:
        os.close(theirs)
        drawn = os.read(ours, 1000)
        site.release()
    os.close(ours)
    assert b"[#####-----------] 0/3 done, 1 failed, 1 running, 1 waiting" in drawn
    assert waiter.returncode == 1
