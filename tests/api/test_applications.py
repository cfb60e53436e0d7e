"""What an application relies on: keys, results, Python's own values, and calls that mean what they say."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import typer

import tsbridge
from tests.support.harness import ROOT
from tsbridge import InvalidInput
from tsbridge.cli import app


def test_a_key_outlasts_its_run_for_as_long_as_asked(rig):
    first = rig.api.submit("mail", key="ann", unique_for="1h")
    rig.finish(first)
    rig.advance(3599)
    told = []
    assert rig.api.submit("mail", key="ann", unique_for="1h", on_existing=told.append) == first
    assert rig.api.submit_many(["mail", "mail"], keys=["ann", "bob"], unique_for=3600)[0] == first
    assert told == [first]
    rig.advance(2)
    assert rig.api.submit("mail", key="ann", unique_for="1h") != first


def test_the_time_of_a_key_counts_from_the_submit_and_not_from_the_due_time(rig):
    first = rig.api.submit("mail", key="ann", at="+2h")
    rig.tick(rig.now + 7200)
    rig.finish(first)
    assert rig.api.submit("mail", key="ann", unique_for="3h") == first
    assert rig.api.submit("mail", key="ann", unique_for="1h") != first


@pytest.mark.parametrize("end", ["failed", "cancelled", "being cancelled"])
def test_a_run_that_did_not_do_its_work_frees_its_key(rig, end):
    first = rig.api.submit("mail", key="ann")
    rig.cycle()
    rig.obeys_stops = end != "being cancelled"
    if end == "failed":
        rig.finish(first, 1)
    else:
        assert rig.api.cancel(key="ann") == first
        rig.cycle()
    assert rig.api.submit("mail", key="ann", unique_for="1h") != first


def test_keys_on_the_command_line(any_site):
    site = any_site
    submit = ("submit", "--key", "ann", "--unique-for", "1h", "--wait", "--", "echo sent >> mails")
    first, second = site.cli(*submit), site.cli(*submit)
    assert (first.stdout, site.lines("mails")) == (second.stdout, ["sent"])
    assert "nothing new was queued" in second.stderr
    later = site.submit("true", key="bob", at="+1h")
    site.cli("cancel", "--key", "bob")
    assert site.state(later) == "cancelled"
    assert "no run with the key" in site.cli("cancel", "--key", "cyd", code=2).stderr
    assert "needs --key" in site.cli("submit", "--unique-for", "1h", "true", code=2).stderr


@pytest.mark.parametrize("keys", [{"unique_for": "1h"}, {"key": "a", "unique_for": 0}, {"key": "a", "unique_for": "x"}])
def test_a_bad_unique_for_is_refused(rig, keys):
    with pytest.raises(InvalidInput, match="unique_for"):
        rig.api.submit("mail", **keys)


def test_every_run_may_return_outputs(site):
    (site.dir / "secrets").write_text("TOKEN=hunter2hunter2\n")
    site.define("job", 'echo "LINK=a/$TOKEN" >> "$TSBRIDGE_OUTPUT"', env_file="secrets")
    site.api.set("job", env_file=site.dir / "secrets")
    commands = [f'[ {n} = 1 ] || echo "N={n}" >> "$TSBRIDGE_OUTPUT"' for n in range(3)]
    runs = [*site.api.submit_many(commands), site.api.run("job")]
    *of_batch, of_job = (site.wait(run).outputs for run in runs)
    assert of_batch == [{"N": "0"}, {}, {"N": "2"}]
    assert re.fullmatch(r"a/\*+", of_job["LINK"])
    assert "N=2" in site.cli("show", runs[2]).stdout
    assert "line 1" in site.wait(site.submit('echo words > "$TSBRIDGE_OUTPUT"')).reason
    assert site.quiet() == []


def test_durations_may_be_numbers_and_timedeltas(rig):
    run = rig.api.submit("true", at=timedelta(minutes=5), timeout=90, deadline=timedelta(days=1), retry_delay=0.25)
    assert rig.api.get(run).due_at.timestamp() == rig.now + 300
    rig.api.define("job", steps={"a": {"command": "true", "timeout": timedelta(hours=1)}}, every=600, warn_after=100)
    rig.api.set("job", grace=0)
    for written in ('timeout = "3600s"', 'every = "600s"', 'warn_after = "100s"', 'grace = "0s"'):
        assert written in rig.api.export()
    assert rig.api.pause("job", duration=timedelta(hours=1)).until.timestamp() == rig.now + 3600
    assert rig.api.silence(duration=60).timestamp() == rig.now + 60
    assert rig.api.prune(older_than=timedelta(days=1)).runs == 0
    assert [each.id for each in rig.api.history(since=timedelta(hours=1))] == [run]
    with pytest.raises(tsbridge.WaitTimeout):
        rig.api.wait(run, timeout=timedelta(0))


@pytest.mark.parametrize(
    "value", [True, -1, 0, float("nan"), float("inf"), timedelta.max, 10**400, timedelta(seconds=-1)]
)
def test_a_value_that_is_no_duration_is_refused(rig, value):
    with pytest.raises(InvalidInput, match="timeout"):
        rig.api.submit("true", timeout=value)


def test_a_jobs_file_still_needs_a_unit(rig):
    assert not rig.api.check_text('[jobs.a]\ncommand = "true"\ntimeout = 5').ok


@pytest.mark.parametrize("at", ["09:00", "2026-03-03 09:00", datetime(2026, 3, 3, 9), datetime(2026, 3, 3, tzinfo=UTC)])
def test_a_time_is_read_in_the_zone_of_the_run(rig, at):
    run = rig.api.submit("true", at=at, tz="Asia/Tokyo")
    assert rig.api.get(run).due_at == datetime(2026, 3, 3, 9, tzinfo=ZoneInfo("Asia/Tokyo"))


def test_an_empty_list_of_states_matches_nothing(rig):
    rig.finish(rig.api.submit("false"), 1)
    rig.api.submit("true")
    none = {"queue": "default", "state": []}
    assert rig.api.cancel_many(**none) == rig.api.retry_many(**none) == list(rig.api.history(**none)) == []
    assert rig.api.summary(**none) == []


def test_no_command_drops_a_repeated_option():
    for name, command in typer.main.get_command(app.build()).commands.items():
        for option in command.params:
            if option.opts[0].startswith("-") and not option.multiple and (option.secondary_opts or not option.is_flag):
                words = [option.opts[0]] if option.is_flag else [option.opts[0], "1"]
                with pytest.raises(InvalidInput, match=f"{option.opts[0]}.* is given more than once"):
                    command.make_context(name, words * 2)


@pytest.mark.parametrize(
    "line",
    ["cancel --batch a --batch=b", "add a --enabled --no-enabled -- true", "submit --env A=1 --env A=2 -- true"],
)
def test_two_values_for_one_thing_are_refused(site, line):
    assert re.search("more than once|two values", site.cli(*line.split(), code=2).stderr)


def test_a_command_may_repeat_its_own_options(site):
    run = site.cli("submit", "--wait", "echo", "--key", "a", "--key", "b").stdout.strip()
    assert site.api.output(run) == b"--key a --key b\n"


def test_a_wait_that_runs_out_has_a_code_of_its_own(site):
    site.cli("wait", site.submit("true", at="+1h"), "--timeout", "0s", code=124)


@pytest.mark.parametrize("call", ["history", "alerts", "changes"])
def test_a_limit_is_checked(rig, call):
    for limit in ("x", -1, 1.5):
        with pytest.raises(InvalidInput, match="limit"):
            getattr(rig.api, call)(limit=limit)


def test_a_limit_of_none_gives_all(rig):
    rig.api.submit_many(["true"] * 25)
    assert [len(list(rig.api.history(**keys))) for keys in ({}, {"limit": None}, {"limit": 0})] == [20, 25, 25]


def test_each_documented_name_exists():
    functions, _, methods = (ROOT / "docs/python.md").read_text().partition("A `Bridge` has methods")
    methods = methods.partition("\n\n")[0]
    called = set(re.findall(r"`(\w+)\(", functions)) - {"help", "on_existing"}
    assert [name for name in called if not hasattr(tsbridge, name)] == []
    assert [name for name in re.findall(r"`([a-z_]+)`", methods) if not hasattr(tsbridge.Bridge, name)] == []
