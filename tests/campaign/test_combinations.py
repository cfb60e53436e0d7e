"""Runs the machine in `combinations/`. The long form is `python -m tests.campaign.test_combinations STORIES SEED`."""

import sys

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.campaign.combinations import forecasts, nights
from tests.campaign.combinations.files import night_files, plain_files, rich_files
from tests.campaign.combinations.machine import Machine
from tests.support.rig import use_small_sizes
from tsbridge.db import failures, files, remedies
from tsbridge.db.freshness import Need
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.scheduler import transitions
from tsbridge.scheduler.triggers import due

QUICK = {rich_files: 10, plain_files: 4, night_files: 8}  # the number of stories
SEED = 1
SMALL_SIZES = (2, 3)


def play(kind_of_file, stories, seed, moves=40):
    limits = settings(
        max_examples=stories,
        stateful_step_count=moves,
        phases=[Phase.generate],  # each try at shrinking would take a second
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,  # a failure has its story as a note
    )
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: Machine(kind_of_file)), settings=limits)


@pytest.mark.parametrize("kind_of_file", QUICK)
def test_no_promise_is_broken(kind_of_file):
    play(kind_of_file, QUICK[kind_of_file], SEED)


@pytest.mark.parametrize("size", SMALL_SIZES)
def test_no_promise_is_broken_when_a_few_runs_are_a_pile(monkeypatch, size):
    use_small_sizes(monkeypatch, size)
    play(rich_files, QUICK[rich_files] // 2, SEED + size)


@pytest.mark.parametrize("seed", [*range(4), 308])  # the last restores a backup from before a file was moved
def test_no_report_starts_on_old_work_and_no_file_runs_twice(seed):
    nights.play(seed)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "check"),
    [
        (Need, "_lack_of_files", lambda *_: None, "started without"),
        (Need, "_latest_due_time", lambda *_: 0, "an old export"),
        (files, "remember", lambda *_: None, "run twice"),
    ],
)
def test_the_nights_find_a_fault_that_is_put_in(monkeypatch, owner, name, fault, check):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=check):
        for seed in range(100):
            nights.play(seed)


@pytest.mark.parametrize("first_seed", [0, 10])
def test_the_forecast_is_close_to_what_then_happens(first_seed):
    assert forecasts.share_that_is_right(range(first_seed, first_seed + 10)) >= 0.9


def test_the_forecast_of_a_paused_queue():
    job = {"command": "sleep 13.01", "cron": "*/10 * * * *", "deadline": "5m", "overlap": "skip"}
    runs = forecasts.compare([job], 1, 0, {"queue": "default", "duration": "1h"}, minutes=38)
    assert [(run.fate, is_right) for run, is_right in runs] == [("missed", True)] * 3

    job = {"command": "sleep 0.01", "cron": "* * * * *"}
    runs = forecasts.compare([job], 1, 0, {"queue": "default", "duration": "179m"}, minutes=179.25)
    assert [(run.fate, is_right) for run, is_right in runs] == [("missed", True)] * 79 + [("runs", True)] * 100


def test_every_key_is_drawn():
    """A new key needs some values in `combinations/files.py`."""
    of_jobs, of_queues = set(), set()

    @settings(max_examples=100, suppress_health_check=list(HealthCheck))
    @given(rich_files())
    def note_keys(file):
        of_queues.update(*file["queues"].values())
        for job in file["jobs"].values():
            of_jobs.update(job, *job.get("steps", {}).values())

    note_keys()
    assert of_jobs == {name for name, key in Definition.declared().items() if key.on}
    assert of_queues == set(QueueDefinition.declared())


def let_a_guard_skip_failed_work(monkeypatch):
    monkeypatch.setattr(transitions, "unless_it_has_failed", lambda run, outcome: outcome)


def drop_the_outputs_of_a_failed_step(monkeypatch):
    take_outputs = transitions.take_outputs

    def after_success(run, outcome, *outputs):
        if outcome.state == "succeeded":
            take_outputs(run, outcome, *outputs)

    monkeypatch.setattr(transitions, "take_outputs", after_success)


def catch_up_job_by_job(monkeypatch):
    account_for = due._NewRuns.account_for

    def and_store(runs, *job):
        account_for(runs, *job)
        runs.store()
        runs.unsaved.clear()

    monkeypatch.setattr(due._NewRuns, "account_for", and_store)


def retry_in_spite_of_a_later_success(monkeypatch):
    monkeypatch.setattr(failures, "done_by", lambda run, tries: None)


def let_a_success_close_every_failure_of_its_job(monkeypatch):
    open_of_same_work = failures._open_of_same_work

    def all_after_a_success(run):
        if run.state == "succeeded":
            return failures.latest(*failures.of(run.host, run.job), most=100)
        return open_of_same_work(run)

    monkeypatch.setattr(failures, "_open_of_same_work", all_after_a_success)


def suggest_resume_for_every_failure(monkeypatch):
    monkeypatch.setattr(remedies, "verb_for", lambda run: remedies.RESUME)


@pytest.mark.parametrize(
    ("put_in_fault", "kind_of_file", "check"),
    [
        (let_a_guard_skip_failed_work, rich_files, "a_guard_does_not_undo_a_failure"),
        (drop_the_outputs_of_a_failed_step, rich_files, "a_clean_up_follows_its_step_and_gets_its_outputs"),
        (catch_up_job_by_job, plain_files, "runs_catch_up_in_the_order_of_their_due_times"),
        (retry_in_spite_of_a_later_success, night_files, "no_work_is_done_twice"),
        (let_a_success_close_every_failure_of_its_job, night_files, "failed_work_is_reported"),
        (suggest_resume_for_every_failure, night_files, "a_fresh_suggestion_is_not_refused"),
    ],
)
def test_it_finds_a_fault_that_is_put_in(monkeypatch, put_in_fault, kind_of_file, check):
    """It stops at the find. The spare stories are for when a change to the machine has moved that."""
    put_in_fault(monkeypatch)
    with pytest.raises(AssertionError, match=f"This breaks: {check}"):
        play(kind_of_file, 10 * QUICK[kind_of_file], SEED)


if __name__ == "__main__":
    stories, seed = map(int, sys.argv[1:])
    play(rich_files, stories * 3 // 10, seed)
    play(night_files, stories * 2 // 10, seed)
    play(plain_files, stories // 10, seed)
    for night in range(stories):
        nights.play(seed * stories + night)
    for size in SMALL_SIZES:
        use_small_sizes(pytest.MonkeyPatch(), size)
        play(rich_files, stories // 10, seed + size)
        play(night_files, stories // 10, seed + size)
    print(f"No promise was broken in {stories} stories and as many nights.")
