"""When a run alerts, and what the alert says."""

import pytest

from tests.support.harness import until
from tsbridge.db.alert_models import Streak
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.monitor.alerts import folding
from tsbridge.monitor.alerts.folding import DAY, HOUR
from tsbridge.runner import tickets

BACKUP = """
[jobs.backup]
{keys}
params = {{ TARGET = "/backup" }}
[jobs.backup.steps]
shutdown = "stop"
copyfiles = {{ command = "copy", after = "shutdown", timeout = "1h" }}
startup = {{ command = "start", after = "copyfiles", cleans_up = "shutdown" }}
upload = {{ command = "upload", after = "copyfiles" }}
"""


def play(rig, codes, output=b"", job="job", **options):
    for code in codes:
        run = rig.api.run(job, **options)
        rig.cycle()
        rig.finish(run, int(code), output if int(code) else b"")
    return run


def play_chain(rig, run, codes=None, until=None):
    """Finish its steps as they start, with these codes or else 0, until that step runs or the chain has ended."""
    rig.cycle()
    while running := [step for step in rig.api.get(run).steps if step.state == "running"]:
        if running[0].name == until:
            break
        rig.finish(running[0].run, (codes or {}).get(running[0].name, 0), f"{running[0].name} said this".encode())
    return run


def kinds(rig):
    return [alert["kind"] for alert in rig.alerts()]


def test_repeats_fold_into_a_reminder_and_recovery_is_told_once(rig):
    rig.api.define("job", "work")
    play(rig, "1111")
    rig.advance(DAY - 60)
    rig.tick()
    assert len(rig.alerts()) == 1
    rig.advance(120)
    rig.tick()
    play(rig, "100")
    assert [(alert["kind"], alert["count"]) for alert in rig.alerts()] == [
        ("failure", 1),
        ("reminder", 4),
        ("recovery", 5),
    ]


@pytest.mark.parametrize(
    ("options", "output", "runs"),
    [
        ({"alert_after": 2}, b"", [4, 5]),
        ({"alert": "always"}, b"", [1, 2, 3, 4, 5]),
        ({"alert": "never"}, b"", []),
        ({"alert": "output"}, b"said", [1, 3, 4]),
        ({"alert": "output"}, b"", [1, 2, 3, 5]),
    ],
)
def test_when_a_job_alerts(rig, options, output, runs):
    rig.api.define("job", "work", **options)
    play(rig, "10110", output)
    assert [alert["run"] for alert in rig.alerts()] == runs


def test_only_the_same_exit_code_folds(rig):
    rig.api.define("job", "work")
    play(rig, "1122")
    assert [(alert["kind"], alert["exit_code"]) for alert in rig.alerts()] == [("failure", 1), ("failure", 2)]


def test_a_failure_in_another_step_does_not_fold(rig):
    rig.api.apply_text(BACKUP.format(keys=""))
    for step in ("copyfiles", "copyfiles", "upload"):
        play_chain(rig, rig.api.run("backup"), {step: 1})
    assert [alert["steps"]["upload"] for alert in rig.alerts()] == ["skipped", "failed"]


def test_failures_that_keep_changing_alert_at_a_bounded_rate(rig):
    rig.api.define("job", "work")
    play(rig, range(1, 21))
    rig.advance(DAY)
    rig.tick()
    assert kinds(rig) == ["failure"] * 5 + ["reminder"]
    assert rig.alerts()[-1]["count"] == 20


@pytest.mark.parametrize("option", ["env", "params"])
def test_only_a_run_with_the_same_inputs_recovers_a_job(rig, option):
    rig.api.define("job", "work", params={"DAY": "0"} if option == "params" else None)
    play(rig, "1", **{option: {"DAY": "3"}})
    play(rig, "0", **{option: {"DAY": "4"}})
    play(rig, "0")
    assert (kinds(rig), rig.api.status().failing) == (["failure"], ["job"])
    play(rig, "0", **{option: {"DAY": "3"}})
    assert (kinds(rig), rig.api.status().failing) == (["failure", "recovery"], [])


def test_a_job_recovers_after_its_default_was_changed(rig):
    rig.api.define("job", "work", params={"TARGET": "/full"})
    play(rig, "1")
    rig.api.define("job", "work", params={"TARGET": "/roomy"})
    play(rig, "0")
    assert [(alert["kind"], alert["params"]) for alert in rig.alerts()] == [
        ("failure", {"TARGET": "/full"}),
        ("recovery", {"TARGET": "/roomy"}),
    ]
    assert "Parameters: TARGET=/full" in rig.alerts()[0]["body"]


def test_an_experiment_that_failed_marks_its_job_until_it_is_acknowledged(rig):
    rig.api.define("job", "work")
    play(rig, "1", env={"DEBUG": "1"})
    rig.advance(8 * DAY)
    play(rig, "0")
    assert rig.api.status().failing == ["job"]
    rig.api.ack("job")
    assert (kinds(rig), rig.api.status().failing) == (["failure"], [])


def test_failures_with_other_inputs_do_not_use_up_the_alert_of_an_ordinary_run(rig):
    rig.api.define("job", "work")
    for day in range(8):
        play(rig, "1", env={"DAY": str(day)})
    failed = play(rig, "1")
    mended = play(rig, "0")
    assert [(alert["kind"], alert["run"]) for alert in rig.alerts()[5:]] == [("failure", failed), ("recovery", mended)]
    assert rig.api.status().failing == ["job"]


def test_a_run_with_marked_steps_is_neither_a_recovery_nor_a_success(rig):
    rig.api.apply_text(BACKUP.format(keys=""))
    play_chain(rig, rig.api.run("backup"), {"copyfiles": 1})
    marked = play_chain(rig, rig.api.run("backup", start=["upload"], mark={"copyfiles": 0}))
    (job,) = rig.api.status().jobs
    assert (rig.api.get(marked).state, kinds(rig)) == ("succeeded", ["failure"])
    assert (job.failures, job.last_success) == (1, None)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_a_chain_that_is_cut_off_names_the_stopped_step_and_those_that_never_ran(site, how):
    site.listen()
    site.api.apply_text(f"""
        [jobs.backup]
        timeout = "1h"
        [jobs.backup.steps]
        copyfiles = 'echo half way; {site.gate()}'
        upload = {{ command = "true", after = "copyfiles" }}
    """)
    run = site.api.run("backup")
    until(lambda: site.lines("gate.pids"))
    if how == "cancel":
        site.api.cancel(run)
    else:
        site.cli("tick", shift=HOUR + 60)
    site.wait(run)
    (alert,) = [alert for alert in site.alerts() if alert["run"] == run and alert["kind"] != "recovery"]
    assert (alert["stopped"], alert["never_ran"]) == (["copyfiles"], ["upload"])
    assert "==> copyfiles <==\nhalf way" in alert["body"]


def test_cancelling_what_has_not_begun_raises_no_alert(rig):
    rig.api.apply_text(BACKUP.format(keys=""))
    rig.api.submit("holds the slot")
    rig.cycle()
    run = rig.api.run("backup")
    rig.cycle()
    rig.api.cancel(run)
    rig.cycle()
    assert (rig.api.get(run).state, kinds(rig)) == ("cancelled", [])


@pytest.mark.parametrize("keys", ["", 'alert = "never"', "alert_after = 9"])
def test_a_failed_clean_up_alerts_every_time(rig, keys):
    rig.api.apply_text(BACKUP.format(keys=keys))
    runs = [play_chain(rig, rig.api.run("backup"), {"startup": 1}) for _ in range(7)]
    assert [alert["run"] for alert in rig.alerts()] == runs
    assert rig.alerts()[-1]["title"].endswith("the clean-up of backup failed")
    assert "startup said this" in rig.alerts()[-1]["output"]


def test_a_run_skipped_by_its_guard_raises_no_alert(rig):
    rig.api.define("job", "work", only_if="false", alert="always")
    run = rig.api.run("job")
    rig.finish(run, 1, cause=tickets.NOT_WANTED)
    assert (rig.state(run), rig.alerts()) == ("skipped", [])


def test_cut_output_alerts_once_a_day(site):
    site.listen()
    site.define("job", "seq 100000", max_output="64KiB")
    for _ in range(2):
        assert site.wait(site.api.run("job")).state == "succeeded"
    (alert,) = site.alerts()
    assert (alert["kind"], alert["job"], "max_output of 64" in alert["body"]) == ("output_cut", "job", True)


def test_many_failing_one_offs_make_a_summary(site):
    site.listen()
    site.api.submit_many(["false"] * 100)
    site.drain()
    assert [(alert["kind"], alert["count"]) for alert in site.alerts()] == [
        ("failure", 1),
        ("failure", 2),
        ("failure", 3),
        ("summary", 97),
    ]


def test_one_offs_that_miss_their_deadline_together_make_a_summary(rig):
    rig.api.pause(queue="default")
    rig.api.submit_many(["work"] * 300, deadline="1m")
    rig.advance(120)
    rig.tick()
    assert [alert["count"] for alert in rig.alerts()] == [1, 2, 3, 297]


def test_a_one_off_that_was_retried_with_success_no_longer_counts(rig):
    run = rig.api.submit("work")
    rig.tick()
    rig.finish(run, 1)
    retry = rig.api.retry(run)
    rig.cycle()
    assert rig.api.status().failed_one_off == run
    rig.finish(retry, 0)
    assert rig.api.status().ok


def test_what_is_still_wrong_when_a_silence_ends_alerts_then(rig):
    for job in ("broken", "mended", "other"):
        rig.api.define(job, "work")
    rig.api.silence(duration="2h")
    play(rig, "11", job="broken")
    play(rig, "10", job="mended")
    rig.tick()
    assert (kinds(rig), rig.api.status().failing) == ([], ["broken"])
    rig.advance(2 * HOUR)
    rig.tick()
    assert [(alert["kind"], alert["job"], alert["count"]) for alert in rig.alerts()] == [("failure", "broken", 2)]


def test_a_silence_of_one_job_spares_the_others_and_can_be_ended(rig):
    rig.api.define("job", "work", alert="always")
    rig.api.define("other", "work")
    rig.api.silence("job", duration="2h")
    play(rig, "01")
    play(rig, "1", job="other")
    assert [alert["job"] for alert in rig.alerts()] == ["other"]
    assert (rig.api.end_silence("job"), rig.api.end_silence("job")) == (True, False)
    rig.cycle()
    assert [alert["job"] for alert in rig.alerts()] == ["other", "job"]


@pytest.mark.parametrize(("codes", "kind"), [("0", "recovery"), ("1", "reminder"), ("01", "reminder")])
def test_after_a_silence_the_operator_hears_how_a_known_failure_stands(rig, codes, kind):
    rig.api.define("job", "work")
    play(rig, "1")
    rig.api.silence("job", duration="1h")
    play(rig, codes)
    assert kinds(rig) == ["failure"]
    rig.advance(HOUR)
    rig.tick()
    assert kinds(rig) == ["failure", kind]


def test_one_offs_that_fail_in_a_silence_are_summed_up_after_it(rig):
    rig.api.silence(duration="10m")
    for run in rig.api.submit_many(["work"] * 2):
        rig.cycle()
        rig.finish(run, 1)
    assert kinds(rig) == []
    rig.advance(600)
    rig.tick()
    assert [(alert["kind"], alert["count"]) for alert in rig.alerts()] == [("summary", 2)]


def test_a_silence_needs_a_known_job_and_a_duration(rig):
    rig.api.define("job", "work")
    with pytest.raises(NotFound, match='did you mean "job"'):
        rig.api.silence("jbo", duration="1h")
    with pytest.raises(InvalidInput, match="not a duration"):
        rig.api.silence(duration="soon")


@pytest.mark.parametrize("after", [1, 3])
def test_600_failures_make_one_alert_and_daily_reminders(after):
    streak = Streak()
    raised = []
    for number in range(600):
        streak = folding.one_more(streak)
        if kind := folding.kind_of_alert(streak, after, now=number * 300):
            streak = folding.reported(streak, number * 300 + DAY)
            raised.append((kind, streak.failures))
    assert raised == [("failure", after), ("reminder", after + 288), ("reminder", after + 576)]


def test_a_reminder_set_by_a_wrong_clock_is_due():
    assert folding.kind_of_alert(Streak(2, 1, 1, remind_at=1000 * DAY), 1, now=0) == "reminder"


def test_a_failure_that_nobody_heard_of_needs_no_recovery(rig):
    rig.api.define("job", "work", alert_after=2)
    play(rig, "10")
    assert (kinds(rig), rig.api.status().failing) == ([], [])


def test_a_trickle_of_failing_one_offs_is_told_in_full_in_a_few_alerts_an_hour():
    streak = Streak()
    counts = []
    for now in range(0, 3 * HOUR + 1, 10):
        if now < 2.5 * HOUR:
            streak, kind = folding.one_off_failed(streak, now)
            if kind:
                counts.append(1)
        if streak.unreported and (after := folding.summary(streak, is_drained=True, now=now)):
            counts.append(streak.unreported)
            streak = after
    assert sum(counts) == 900
    assert len(counts) <= 15


def test_a_failed_chain_says_how_its_step_failed_and_that_it_has_cleaned_up(rig):
    rig.api.apply_text(BACKUP.format(keys=""))
    run = play_chain(rig, rig.api.run("backup"), until="copyfiles")
    rig.kill(rig.running()[0])
    rig.tick()
    play_chain(rig, run)
    (alert,) = rig.alerts()
    assert "Failed:     copyfiles lost: " in alert["body"]
    assert "Cleaned up: startup\n" in alert["body"]


def test_a_failed_back_fill_says_which_due_time_it_was_for(rig):
    rig.api.define("job", "work", cron="0 12 * * *")
    rig.api.backfill("job", "2026-02-03", "2026-02-03")
    rig.finish(rig.running()[0], 1)
    assert ["Due:        2026-02-03 12:00:00" in alert["body"] for alert in rig.alerts()] == [True]


def test_a_recovery_that_waited_for_a_silence_names_the_success(rig):
    rig.api.define("job", "true")
    rig.finish(rig.api.run("job"), 1)
    rig.api.silence(duration="1h")
    rig.finish(success := rig.api.run("job"))
    rig.api.cancel(rig.api.run("job"))
    rig.drain()
    rig.tick(rig.now + 7200)
    assert [(alert["kind"], alert["run"]) for alert in rig.alerts()][1:] == [("recovery", success)]
