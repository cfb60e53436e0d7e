"""The checks of docs/promises.md. To add one, write a function that takes the ledger, and mark it with its moment."""

from datetime import datetime
from zoneinfo import ZoneInfo

from tests.campaign.combinations.files import CLEAN_UPS, ITEMS, ORDER, SECRETS
from tests.campaign.combinations.works import FAILURES, ORDINARY
from tests.support.rig import BY_GUARD, KILLED, STOPPED, TIMED_OUT

AFTER_EACH_MOVE = []
AT_THE_END = []  # once every pause has ended, the channels work, and all commands have been let finish


def after_each_move(check):
    AFTER_EACH_MOVE.append(check)
    return check


def at_the_end(check):
    AT_THE_END.append(check)
    return check


# 1. Every due time is accounted for.


@after_each_move
def each_due_time_has_a_run_or_a_reason(ledger):
    before = ledger.counted_due_times(ledger.earlier_runs)
    now = ledger.counted_due_times(ledger.runs)
    if not ledger.just_due:
        assert now.total() == before.total()
    for job, due in ledger.just_due.items():
        if "not_on" in ledger.jobs[job]:  # holidays have rows too
            assert now[job] - before[job] >= due
        else:
            assert now[job] - before[job] == due


@after_each_move
def each_success_makes_one_run_of_the_job_that_follows_it(ledger):
    for job, keys in ledger.jobs.items():
        if keys.get("after") and keys.get("enabled", True) and not keys.keys() & {"cron", "every"}:
            whole = [run for run in ledger.just_finished() if not run.parent]
            causes = [run.id for run in whole if (run.job, run.state) == (keys["after"], "succeeded")]
            causes = [cause for cause in causes if not ledger.works.may_leave_out_steps(ledger.runs[cause])]
            made = [run for run in ledger.just_made() if run.job == job and not run.parent and run.caused_by in causes]
            assert sorted(run.caused_by for run in made) == sorted(causes)
            assert all(run.due_at == ledger.runs[run.caused_by].due_at for run in made)


@after_each_move
def a_one_off_starts_only_after_the_success_that_it_waits_for(ledger):
    for run in [ledger.runs[ran.run] for ran in ledger.just_started if ran.attempt == 1]:
        if not run.job and not run.parent and (earlier := ledger.keys_of_whole(run).get("after")):
            while ledger.runs[earlier].exit_status and ledger.runs[earlier].retried_as:
                earlier = ledger.runs[earlier].retried_as
            assert ledger.runs[earlier].exit_status == 0


@at_the_end
def each_file_has_had_one_run_of_its_last_version(ledger):
    for job, keys in ledger.jobs.items():
        if "on_file" in keys and keys.get("enabled", True):
            tries = [each for each in ledger.works.tries.values() if each.job == job and each.work.file]
            assert {each.version for each in tries} >= set(ledger.files.values())
            firsts = [each for each in tries if not ledger.requests[each.id].repeats]
            since_it_came = [each.version for each in firsts if each.id > ledger.jobs_changed_at]
            assert len(since_it_came) == len(set(since_it_came))


@after_each_move
def a_run_that_never_started_says_why(ledger):
    for run in ledger.just_finished():
        if run.state in ("skipped", "missed"):
            assert run.reason


@after_each_move
def runs_catch_up_in_the_order_of_their_due_times(ledger):
    def catches_up(run):
        """And only a slot is in its way."""
        if not ledger.is_scheduled(run) or run.steps or run.id <= ledger.edited_at or run.id in ledger.were_held_up:
            return False
        return "jitter" not in ledger.jobs[run.job]

    def line_of(run):
        return ledger.made_in[run.id], run.queue, ledger.priority_of(run)

    firsts = [ledger.runs[ran.run] for ran in ledger.ran if ran.attempt == 1]
    latest_due = {}
    for run in filter(catches_up, firsts):
        assert latest_due.get(line_of(run), run.due_at) <= run.due_at, f"run {run.id} was overtaken"
        latest_due[line_of(run)] = run.due_at


# 2. No attempt starts twice. One that had not started is handed over again by itself.


@after_each_move
def attempts_start_once_and_in_order(ledger):
    for ran in ledger.just_started:
        attempts = [each.attempt for each in ledger.starts_of(ledger.runs[ran.run])]
        assert attempts == list(range(1, len(attempts) + 1))


@after_each_move
def items_start_once_in_order_and_no_more_than_parallel_at_once(ledger):
    for ran in ledger.just_started:
        if "for_each" in ran.keys and ran.attempt == 1:
            starts = ledger.starts_within(ledger.runs[ledger.runs[ran.run].parent])
            items = [each for each in starts if each.keys and each.attempt == 1]
            names = [each.work.env["TSBRIDGE_ITEM"] for each in items]
            assert len(names) == len(set(names) & set(ITEMS))
            assert names == sorted(names) or "parallel" not in ran.keys  # two slots take quick items in slices
            assert len(set(starts) & set(ran.beside)) < ran.keys.get("parallel", len(ITEMS))


@after_each_move
def only_clean_ups_start_after_a_cancel(ledger):
    for ran in ledger.just_started:
        if any(run.id in ledger.cancelled for run in ledger.around(ledger.runs[ran.run])[1:]):
            assert "cleans_up" in ran.keys
        assert ran.run not in ledger.cancelled


@at_the_end
def every_run_ends(ledger):
    assert all(run.ended_at for run in ledger.runs.values()), [(run.id, run.why) for run in ledger.status.waiting]


# 3. A result is never put on the wrong run, and one that the worker saw is never lost.


@after_each_move
def each_result_is_on_its_attempt(ledger):
    for ran in ledger.just_ended:
        (attempt,) = [each for each in ledger.api.attempts(ran.run) if each.number == ran.attempt]
        if ran.was_not_wanted:
            assert attempt.state != "succeeded"
        elif ran.work.cause is None:
            assert attempt.state == ("succeeded" if ran.succeeded else "failed")
            assert attempt.exit_code == ran.work.code
        else:
            states = {BY_GUARD: ["failed"], TIMED_OUT: ["timeout"], STOPPED: ["cancelled", "timeout"]}
            assert attempt.state in states.get(ran.work.cause, ["lost", "cancelled"])
        if ran.work.printed and ran.work.cause != KILLED:
            first_line = ran.work.printed.splitlines()[0]
            assert first_line in ledger.api.output(ran.run, attempt=ran.attempt)


@after_each_move
def a_result_never_changes(ledger):
    for run in ledger.earlier_runs.values():
        if run.ended_at:
            assert (run.state, run.exit_code) == (ledger.runs[run.id].state, ledger.runs[run.id].exit_code)


# 4. Nothing stays running once it is dead, and nothing is called lost while its command lives.


@after_each_move
def just_what_runs_is_called_running(ledger):
    called_running = {run.id for run in ledger.runs.values() if run.state == "running" and ledger.needs_slot(run)}
    assert called_running == set(ledger.running)


@after_each_move
def no_chain_ends_before_its_commands(ledger):
    for number in ledger.running:
        assert [run.id for run in ledger.around(ledger.runs[number]) if run.ended_at] == []


# 5. A queue never runs more than its slots. No lock, window or rate is broken.


@after_each_move
def a_command_starts_only_in_a_free_slot(ledger):
    for ran in ledger.just_started:
        queue = ledger.runs[ran.run].queue
        taken = [each for each in ran.beside if ledger.runs[each.run].queue == queue]
        assert len(taken) < ledger.slots[queue]


@after_each_move
def a_job_does_not_overlap_itself(ledger):
    for ran in ledger.just_started:
        run = ledger.around(ledger.runs[ran.run])[-1]
        for other in [ledger.around(ledger.runs[each.run])[-1] for each in ran.beside]:
            if run.job and other.job == run.job and min(run.id, other.id) > ledger.edited_at:
                assert other.id == run.id or ledger.jobs.get(run.job, {"overlap": "allow"}).get("overlap") == "allow"


@after_each_move
def no_two_runs_have_one_lock(ledger):
    """From a run's first start to its last, so also through its retry delays."""
    for ran in ledger.just_started:
        run = ledger.around(ledger.runs[ran.run])[-1]
        locks = ledger.locks_of(ledger.keys_of_whole(run) or {})
        place = ledger.ran.index(ran)
        before = {ledger.around(ledger.runs[each.run])[-1].id for each in ledger.ran[:place]}
        still = {ledger.around(ledger.runs[each.run])[-1].id for each in [*ran.beside, *ledger.ran[place:]]}
        still |= {number for number in before if not ledger.runs[number].ended_at}
        for other in (before & still) - {run.id}:
            assert not locks & ledger.locks_of(ledger.keys_of_whole(ledger.runs[other]) or {}), f"{ran} and {other}"


@after_each_move
def nothing_begins_outside_its_window(ledger):
    for ran in ledger.just_started:
        run = ledger.around(ledger.runs[ran.run])[-1]
        keys = ledger.keys_of_whole(run) or {}
        is_forced = ledger.is_forced(run)
        is_first = run.id == ran.run or ledger.starts_within(run)[0] is ran
        if "window" in keys and is_first and not is_forced and not (run.steps and ledger.requests_behind(run)):
            zone = ZoneInfo(keys["tz"]) if "tz" in keys else None
            assert not 9 <= datetime.fromtimestamp(ran.work.started, zone).hour < 20


@after_each_move
def no_minute_has_more_starts_than_the_rate(ledger):
    for queue, since in ledger.rated.items():
        starts = [ran for ran in ledger.ran[since:] if ledger.runs[ran.run].queue == queue]
        for earlier, later in zip(starts, starts[4:], strict=False):
            assert later.work.started - earlier.work.started >= 60 or "cleans_up" in later.keys


@after_each_move
def nothing_begins_in_a_pause(ledger):
    for ran in ledger.just_started:
        run = ledger.runs[ran.run]
        if not run.parent and not ledger.is_forced(run):
            assert not ledger.is_paused(run)


# 6. Every alert is delivered at least once.


@at_the_end
def every_alert_arrives(ledger):
    for alert in ledger.alerts:
        if alert.channel:
            assert vars(alert.payload)["body"] in [each["body"] for each in ledger.rig.received(alert.channel)]
        else:
            assert alert.payload.title in ledger.rig.printed


# 7. A job behaves the same whoever asked for it.


@after_each_move
def a_command_gets_what_is_written_beside_it(ledger):
    for ran in ledger.just_started:
        given, keys = ran.work.command, ran.keys
        assert ran.work.env["TSBRIDGE_RUN"] == str(ran.run)
        assert ran.work.env.items() >= keys.get("env", {}).items()
        assert given.cwd == keys.get("cwd", given.cwd)
        assert given.stdin == keys.get("stdin")
        if "env_file" in keys:
            assert ran.work.env["TOKEN"] == SECRETS[keys["env_file"].rpartition("/")[2]]


@after_each_move
def only_the_run_that_was_given_a_variable_has_it(ledger):
    for ran in ledger.just_started:
        requests = ledger.requests_behind(ledger.around(ledger.runs[ran.run])[-1])
        assert ("ASKED" in ran.work.env) == any("env" in request.keys for request in requests)


# 8. Work that is not getting done is reported.


@after_each_move
def a_command_that_hangs_is_reported(ledger):
    for ran in ledger.running.values():
        if ran.keys.get("warn_after") == "10m" and ledger.rig.now - ran.work.started > 600:
            assert not ledger.status.ok


@after_each_move
def a_job_that_is_failing_has_alerted(ledger):
    if any(hold.kind == "silence" for hold in ledger.status.holds):
        return
    told = [ledger.runs[alert.payload.run] for alert in ledger.alerts if alert.payload.state in FAILURES]
    for job, keys in ledger.jobs.items():
        failures = [run for run in ledger.standing_failures(job) if run.id > ledger.edited_at]
        if len(failures) >= keys.get("alert_after", 1) and keys.get("alert") != "never":
            mended = [run for run in ledger.runs.values() if run.job == job and run.state == "succeeded"]
            since = max((ledger.ends[run.id] for run in mended if ledger.is_ordinary(run)), default=0)
            assert any(run.job == job and ledger.ends[run.id] >= since for run in told), f"run {failures[-1].id}"


# 9. Once a step has started, its clean-up runs, however the chain ends.


@after_each_move
def a_step_that_started_is_cleaned_up(ledger):
    for chain in ledger.just_finished():
        if any(run.id in ledger.waived for run in ledger.around(chain)):
            continue
        waived = {run.step for run in ledger.runs.values() if run.parent == chain.id and run.id in ledger.waived}
        for step, clean_up in CLEAN_UPS.items():
            starts = [ran for ran in ledger.starts_of_step(chain.id, step) if ran.work.cause != BY_GUARD]
            if starts and clean_up not in waived:
                later = ledger.ran[ledger.ran.index(starts[-1]) :]
                assert set(later) & set(ledger.starts_of_step(chain.id, clean_up)), f"{step} of run {chain.id}"


@after_each_move
def a_clean_up_follows_its_step_and_gets_its_outputs(ledger):
    for ran in ledger.just_started:
        if step := ran.keys.get("cleans_up"):
            starts = ledger.starts_of_step(ledger.runs[ran.run].parent, step)
            assert not set(starts) & set(ran.beside)
            written = {}
            for start in [each for each in starts if each.run == starts[-1].run]:
                written = start.outputs if start.succeeded else written | start.outputs
            assert written.keys() <= ran.work.env.keys(), f"outputs of {starts[-1]} are missing"
            if own := written.get(step.upper()):  # no other step sets this one
                assert ran.work.env[step.upper()] == own


@after_each_move
def other_work_leaves_a_slot_for_a_clean_up(ledger):
    """Judged when the clean-up starts, since only then is it known that it was owed, and in which queue."""
    for clean_up in ledger.just_started:
        own = ledger.runs[clean_up.run]
        if "cleans_up" not in clean_up.keys:
            continue
        for ran in ledger.ran[: ledger.ran.index(clean_up)]:
            run = ledger.runs[ran.run]
            is_owed = (own.parent, own.step) in ledger.owed_clean_ups(ran)
            if is_owed and run.queue == own.queue and ledger.is_unrelated_to_clean_ups(run):
                others = [ledger.runs[each.run] for each in ran.beside]
                taken = [each for each in others if each.queue == own.queue and ledger.is_unrelated_to_clean_ups(each)]
                assert len(taken) + 1 < ran.slots[own.queue], f"run {run.id} took the slot of run {own.id}"


# 10. No run can stop the others.


@after_each_move
def no_one_off_waits_beside_a_free_slot(ledger):
    for run in ledger.runs.values():
        is_new_one_off = not run.job and not run.parent and not run.ended_at and not ledger.starts_of(run)
        if is_new_one_off and run.due_at.timestamp() <= ledger.rig.now and not ledger.is_paused(run):
            if ledger.may_be_blocked(run):
                continue
            taken = [number for number in ledger.running if ledger.runs[number].queue == run.queue]
            assert len(taken) >= ledger.slots[run.queue]


@after_each_move
def no_run_that_could_start_waits_beside_a_free_slot(ledger):
    """The rig itself checks that the cycles come to rest."""
    for run in ledger.unhindered():
        taken = [number for number in ledger.running if ledger.runs[number].queue == run.queue]
        assert run.needs_slot and len(taken) >= ledger.slots[run.queue], f"run {run.id} is stored as {run.waits}"


@after_each_move
def no_run_fails_by_a_fault_of_tsbridge(ledger):
    for run in ledger.just_finished():
        if run.state == "failed":
            cancelled = [number for number in ledger.cancelled if run in ledger.around(ledger.runs[number])]
            assert ledger.starts_within(run) or cancelled or ledger.requests_behind(ledger.around(run)[-1])
            assert "Error" not in (run.reason or "")


# 11. A failure stays a failure until the same work succeeds or a person acknowledges it.


@after_each_move
def a_guard_does_not_undo_a_failure(ledger):
    for ran in ledger.just_ended:
        tries = [each for each in ledger.earlier_tries(ran) if each.failed or each.succeeded]
        tries = [each for each in tries if each.work.cause != BY_GUARD]
        if ran.was_not_wanted and tries and tries[-1].failed and ran.keys:
            run = ledger.runs[ran.run]
            assert not run.ended_at or run.exit_status != 0, f"{ran} has undone {tries[-1]}"


@after_each_move
def a_run_succeeds_only_if_its_commands_did(ledger):
    for run in ledger.just_finished():
        if run.state == "succeeded" and run.steps is None and (starts := ledger.starts_of(run)):
            assert starts[-1].succeeded
        if run.state == "succeeded":
            assert [step for step in run.steps or [] if step.state in FAILURES] == []


@after_each_move
def a_list_succeeds_only_if_each_item_did(ledger):
    for run in ledger.just_finished():
        items = [ran for ran in ledger.ran if "for_each" in ran.keys and ledger.runs[ran.run].parent == run.id]
        last = {ran.work.env["TSBRIDGE_ITEM"]: ran for ran in items}
        if run.state == "succeeded" and items:
            assert not any(ran.failed for ran in last.values())
            assert len(last) == len(ITEMS) or ledger.requests_behind(ledger.around(run)[-1])[0].repeats


@after_each_move
def no_step_builds_on_a_failed_one(ledger):
    for ran in ledger.just_started:
        run = ledger.runs[ran.run]
        if run.step in ORDER[1:]:
            before = ledger.starts_of_step(run.parent, ORDER[ORDER.index(run.step) - 1])
            assert not before or not before[-1].failed


@after_each_move
def failed_work_is_reported_until_it_is_done_or_acknowledged(ledger):
    status = ledger.status
    for job in {each.job for each in ledger.works.undone}:
        undone = [each for each in ledger.works.undone if each.job == job]
        works = {each.work for each in undone}
        if any(work.backfill for work in works):  # which may have taken the place of an ordinary run
            works.discard(ORDINARY)
        assert sum(each.count for each in status.open_failures if each.job == job) >= len(works), undone
        assert not status.ok, undone
        assert job is None or job in status.failing, undone


@after_each_move
def only_a_success_is_called_a_recovery(ledger):
    for alert in ledger.new_alerts:
        if alert.payload.kind == "recovery" and alert.payload.state:
            assert alert.payload.state == "succeeded", alert.payload.title


# 12. A secret of an env_file that a command prints reaches no log, alert or page.


def _has_no_secret(shown):
    assert [secret for secret in SECRETS.values() if secret in str(shown)] == []


@after_each_move
def no_log_or_alert_has_a_secret(ledger):
    for ran in ledger.just_ended:
        _has_no_secret(ledger.api.output(ran.run, attempt=ran.attempt))
    _has_no_secret(ledger.just_finished())
    _has_no_secret(ledger.new_alerts)


@at_the_end
def the_page_has_no_secret(ledger):
    _has_no_secret(ledger.api.page(since="30d"))


# 13. A command that tsbridge suggests is safe to paste, at any time and more than once.


@after_each_move
def no_work_is_done_twice_unless_that_was_asked_for(ledger):
    """A needless start is enough, whether or not it then succeeds."""
    for again, done in ledger.works.needless():
        raise AssertionError(f"{again} repeats the work of {done}")


@after_each_move
def a_fresh_suggestion_is_not_refused(ledger):
    assert ledger.refused == []
