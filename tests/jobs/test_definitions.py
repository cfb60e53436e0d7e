"""The jobs file, and bad input."""

import re
import resource
import tomllib

import pytest

from tests.support.harness import ROOT
from tsbridge.cli import app
from tsbridge.errors import InvalidInput
from tsbridge.jobs import toml
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.keys import On

JOBS = """\
[settings]
keep_logs = "7d"

[queues.video]
slots = 2

[channels.ops]
mail = "ops@example.org"

[jobs.newsletter]
cron = "0 8 * * mon"
tz = "Europe/Amsterdam"
command = "echo café"
queue = "video"
timeout = "20m"
channels = ["ops"]

[jobs.Newsletter]
command = ["echo", "a b"]
"""
CHAIN = 'rules = [{when = "TRUE", do = "START s"}, {when = "s COMPLETED", do = "END"}]\n'


def test_apply_export_and_prune(any_site):
    api = any_site.api
    assert len(api.apply_text(JOBS, dry_run=True).changes) == 4 + 1  # with the settings
    assert api.export() == ""
    api.apply_text(JOBS)
    assert tomllib.loads(api.export()) == tomllib.loads(JOBS)
    assert api.apply_text(api.export()).changes == []
    api.apply_text(JOBS.replace("20m", "1h"))
    assert tomllib.loads(api.export()) == tomllib.loads(JOBS.replace("20m", "1h"))
    api.apply_text('jobs.other.command = "true"', prune=True)
    assert api.export() == '[jobs.other]\ncommand = "true"\n'


def test_apply_prints_a_line_for_each_change(site):
    assert site.apply(JOBS).stdout.count("+ ") == 4
    assert site.apply(JOBS.replace("20m", "1h")).stdout == "~ job newsletter (timeout)\n"
    assert site.apply('jobs.other.command = "true"', "--prune").stdout.splitlines() == [
        "~ settings (keep_logs)",
        "- queue video",
        "- channel ops",
        "- job newsletter",
        "- job Newsletter",
        "+ job other",
    ]


@pytest.mark.parametrize(
    "saved",
    [
        JOBS.replace("\n", "\r\n"),
        "\ufeff" + JOBS,
        JOBS.replace("\n", " \t\n\n").rstrip(),
        JOBS.replace("Europe/A", "europe/a"),
    ],
    ids=["crlf", "bom", "spaces", "case"],
)
def test_however_an_editor_saved_it(rig, tmp_path, saved):
    (tmp_path / "saved.toml").write_bytes(saved.encode())
    rig.api.apply(tmp_path / "saved.toml")
    assert tomllib.loads(rig.api.export()) == tomllib.loads(JOBS)


def test_a_list_of_commands_however_an_editor_saved_it(site):
    (site.dir / "list").write_bytes("\ufeffecho é \r\n\r\n# none\r\n\techo b".encode())
    ids = site.cli("submit", "--from", "list", "--wait").stdout.split()
    assert [site.api.output(run).decode() for run in ids] == ["é\n", "b\n"]
    (site.dir / "list").write_bytes("echo é".encode("latin-1"))
    assert "not UTF-8" in site.cli("submit", "--from", "list", code=2).stderr


def test_paths_are_relative_to_the_file(site):
    (site.dir / "etc").mkdir()
    (site.dir / "etc/jobs.toml").write_text('[jobs.a]\ncommand = "pwd"\ncwd = "../bin"')
    site.cli("apply", "etc/jobs.toml")
    assert site.api.output(site.wait(site.api.run("a")).id).decode() == f"{site.dir}/bin\n"


def test_a_faulty_file_names_the_place_and_changes_nothing(rig, tmp_path):
    faults = {
        'command = "x"\ncron = "61 * * * *"': 'jobs.a.cron: the minute "61"',
        'command = "x"\ntz = "Europe/Amsterdamm"': 'jobs.a.tz: unknown time zone "Europe/Amsterdamm"; did you mean',
        'command = "x"\ntimeout = 20': "jobs.a.timeout: must be a duration",
        'command = "x"\nretrys = 1': 'jobs.a: unknown key "retrys"; did you mean "retries"?',
        'command = "x"\nretries = true': "jobs.a.retries: must be a whole number",
        'command = "x"\nqueue = "defualt"': 'jobs.a: unknown queue "defualt"; did you mean "default"?',
        'command = "x"\nchannels = ["ops"]': 'jobs.a: unknown channel "ops"',
        'command = ["x", 1]': "jobs.a.command.2: must be text",
        'command = "a\\u0000"': "jobs.a.command: must not contain a NUL",
        'cron = "@daily"': "jobs.a: needs exactly one of: command, steps",
        "command = ": "not valid TOML: Invalid value (at line 3",
        'command =\u00a0"a"': "(at line 3, column 10); the character there is U+00A0 NO-BREAK SPACE",
        "command = \u201ca\u201d": "the character there is U+201C LEFT DOUBLE QUOTATION MARK",
        "command = " + "[" * 5000: "nested too deeply",
        'command = "x"\n[jobs.12]\ncommand = "x"': '"12" is not a name',
        'command = "x"\n[job.b]': 'unknown key "job"; did you mean "jobs"?',
        'command = "x"\n[queues.q]\nslots = 0': "queues.q.slots: must be a whole number from 1",
        'command = "x"\n[channels.c]\nmail = "a@b\\nBcc: c"': "channels.c.mail:",
        'command = "x"\n[channels.c]\nurl = "<secret>"': "channels.c.url: there is no stored URL",
        'command = "x"\n[channels.c]\nurl = "http://host/path"': "use `webhook`",
        'command = "x"\n[defaults]\ncommand = "y"': "defaults: `command` belongs on a job",
        'command = "x"\n[defaults]\ntimout = "1h"': 'defaults: unknown key "timout"; did you mean "timeout"?',
        'steps.s = { command = "x", after = "t" }': 'unknown step "t"',
        CHAIN + 'steps.t = "x"': 'jobs.a: rule 1, do, column 7: unknown step "s"',
        CHAIN + 'steps.s.job = "a"': "a chain cannot contain itself: a -> a",
        CHAIN + 'steps.s.job = "gone"': 'jobs.a: unknown job "gone"',
        CHAIN
        + 'steps.s.job = "j0"\n'
        + "".join(f'[jobs.j{n}]\n{CHAIN}steps.s.job = "j{n + 1}"\n' for n in range(30)): "nest 20 deep",
    }
    for text, message in faults.items():
        (tmp_path / "jobs.toml").write_text(f'jobs.good.command = "true"\n[jobs.a]\n{text}\n')
        with pytest.raises(InvalidInput) as refused:
            rig.api.apply(tmp_path / "jobs.toml")
        assert "jobs.toml: " in str(refused.value)
        assert message in str(refused.value)
        checked = rig.api.check(tmp_path / "jobs.toml")
        assert "\n".join(str(problem) for problem in checked.problems if problem.fatal) == str(refused.value)
    assert rig.api.export() == ""


def test_bad_arguments_get_exit_2_and_change_nothing(site, monkeypatch):
    faults = {
        ("add", "a", "--cron", "* * *", "--", "x"): "five fields",
        ("add", "a", "rsync", "--timeout", "5s", "b"): "put -- before the command",
        ("set", "a", "true"): "put -- before the command",
        ("add", "../a", "x"): "is not a name",
        ("submit", "--at", "soon", "x"): "is not a time",
        ("submit", "--queue", "q", "x"): "unknown queue",
        ("submit", "--env", "A", "x"): "NAME=VALUE",
        ("submit", ""): "must not be empty",
        ("submit",): "either",
        ("add", "a", "--env", "A=1", "B=2", "--", "true"): "put -- before the command",
        ("add", "a", "echo \udce9"): "not UTF-8",
        ("submit", "--key", "", "x"): "must not be empty",
        ("submit", "--host", "typo", "x"): "unknown host",
        ("prune", "--older-than", ""): "is not a duration",
        ("init", "--remove", "--db", "x"): "no other option",
        ("submit", "echo hi", "--wait"): "options go before the command",
        ("run", "nope"): "unknown job",
        ("show", "9" * 30): "there is no run",
        ("history", "--state", "faild"): 'did you mean "failed"',
        ("wait", "--timeout", "5"): "is not a duration",
        ("pause",): "name either a job",
        ("apply", "none.toml"): "No such file",
        ("next", "0 0 30 2 *"): "never",
        ("init", "--db", "oracle://x/y"): "database URL",
    }
    for name in ("TSBRIDGE_HOME", "PATH"):
        monkeypatch.setenv(name, site.env[name])
    for arguments, message in faults.items():
        with pytest.raises(InvalidInput, match=re.escape(message)):
            app.run(list(arguments))
    assert "unknown job" in site.cli("run", "nope", code=2).stderr
    assert (site.runs(), site.api.export(), site.crontab.exists()) == ([], "", False)


def test_add_records_the_callers_directory_and_path_and_warns_of_a_missing_program(site):
    site.program("mine", "pwd")
    assert "warning" not in site.cli("add", "a", "--", "mine", "--queue", "x").stderr
    assert site.api.output(site.wait(site.api.run("a")).id).decode() == f"{site.dir}\n"
    assert "absent is not found on the job's PATH" in site.cli("add", "b", "absent --now").stderr


def test_a_queue_with_work_cannot_be_pruned_or_change_engine(rig):
    rig.api.set_slots("q", 1)
    rig.api.submit("true", queue="q")
    rig.cycle()
    with pytest.raises(InvalidInput, match="cannot be removed while it has runs"):
        rig.api.apply_text('jobs.a.command = "true"', prune=True)
    with pytest.raises(InvalidInput, match="engine cannot change"):
        rig.api.apply_text('queues.q.engine = "slurm"')


@pytest.mark.parametrize("step", ['command = "true", queue = "q"', 'job = "inner"'])
def test_a_queue_that_a_running_chain_will_need_cannot_be_pruned(rig, step):
    rig.api.apply_text(f"""
        queues.q.slots = 4
        jobs.inner = {{ command = "true", queue = "q" }}
        jobs.chain.steps = {{ first = "true", second = {{ {step}, after = "first" }} }}
    """)
    run = rig.api.run("chain")
    rig.cycle()
    with pytest.raises(InvalidInput, match=f"queues.q: it cannot be removed while chain .run {run}. has steps for it"):
        rig.api.apply_text('jobs.a.command = "true"', prune=True)
    for index in (0, 1):
        rig.finish(rig.api.get(run).steps[index].run)
    rig.api.apply_text('jobs.a.command = "true"', prune=True)
    assert list(tomllib.loads(rig.api.export())) == ["jobs"]


@pytest.mark.parametrize("text", ["", "# nothing\n", "[jobs]\n", '[defaults]\ntimeout = "1h"\n'])
def test_pruning_with_an_empty_file_is_refused(rig, text):
    assert rig.api.apply_text(text, prune=True).changes == []
    rig.api.apply_text(JOBS)
    with pytest.raises(InvalidInput, match="tsbridge remove"):
        rig.api.apply_text(text, prune=True)
    assert tomllib.loads(rig.api.export()) == tomllib.loads(JOBS)


def test_defaults_fill_in_what_a_job_leaves_out(rig):
    rig.api.apply_text("""
        defaults = { cron = "@daily", timeout = "1h", ok_codes = [0, 1], env = { A = "1", B = "2" } }
        jobs.plain.command = "true"
        jobs.own = { command = "true", every = "90m", timeout = "5m", env = { B = "3" } }
        jobs.chain.steps.s = "true"
    """)
    shared = {"cron": "@daily", "timeout": "1h", "env": {"A": "1", "B": "2"}}
    assert tomllib.loads(rig.api.export())["jobs"] == {
        "plain": {"command": "true", "ok_codes": [0, 1], **shared},
        "own": {"command": "true", "every": "90m", "timeout": "5m", "ok_codes": [0, 1], "env": {"A": "1", "B": "3"}},
        "chain": {"steps": {"s": {"command": "true"}}, **shared},
    }


def test_defaults_for_schedules_leave_a_job_without_one_alone(rig):
    applied = rig.api.apply_text("""
        defaults = { jitter = "20m", not_on = "12-25" }
        jobs.asked.command = "true"
        jobs.due = { command = "true", cron = "@daily" }
    """)
    jobs = tomllib.loads(rig.api.export())["jobs"]
    assert (applied.problems, "jitter" in jobs["asked"], "jitter" in jobs["due"]) == ([], False, True)


def test_a_dry_run_shows_old_and_new_values_but_no_secret(site):
    text = """
        channels.c.webhook = "https://example.org/{0}"
        [jobs.a]
        command = "true"
        env = {{ A = "{1}", B = "b" }}
        {2}
    """
    site.apply(text.format("hunter1", 1, 'timeout = "1h"'))
    assert site.apply(text.format("hunter2", 2, "retries = 3"), "--dry-run").stdout.splitlines() == [
        "~ channel c (webhook)",
        "    webhook: (hidden) -> (hidden)",
        "~ job a (env, timeout, retries)",
        "    env.A: (hidden) -> (hidden)",
        '    timeout: "1h" -> (not set)',
        "    retries: (not set) -> 3",
    ]
    assert site.cli("export", "a").stdout == '[jobs.a]\ncommand = "true"\nenv = { A = "1", B = "b" }\ntimeout = "1h"\n'


def test_an_export_with_urls_in_files_applies_in_a_fresh_home(site, make_site):
    (site.dir / "url").write_text("https://example.org/hunter2\n")
    site.apply('settings.heartbeat = "https://example.org/old"')
    site.apply('settings.heartbeat_file = "url"\nchannels.c.webhook_file = "url"')
    exported = site.cli("export").stdout
    path = str(site.dir / "url")
    assert tomllib.loads(exported) == {"settings": {"heartbeat_file": path}, "channels": {"c": {"webhook_file": path}}}
    assert make_site("fresh").apply(exported).stderr == ""


def test_check_creates_no_home_and_says_all_that_apply_does(make_site):
    site = make_site()
    (site.dir / "secrets").write_text("A=1\n. ./common.env\n")
    (site.dir / "jobs.toml").write_text("""
        channels.c.url_file = "nowhere"
        jobs.a = { command = "true", env_file = "secrets" }
        jobs.b = { command = "absent", cron = "*/90 * * * *" }
    """)
    checked = site.cli("check", "jobs.toml").stderr.splitlines()
    report = site.json("check", "jobs.toml")
    site.cli("apply", "jobs.toml", "--dry-run")
    assert not site.home.exists()
    for line, cause in zip(checked, ["url_file", "secrets, line 2", "*/90", "absent", "4 warnings"], strict=True):
        assert cause in line
    assert report["ok"]
    assert [problem["kind"] for problem in report["problems"]] == ["preflight", "preflight", "schedule", "preflight"]
    assert site.cli("apply", "jobs.toml").stderr.splitlines()[:4] == checked[:4]


def test_check_knows_what_the_home_has_defined(rig):
    text = 'jobs.a = { command = "true", queue = "q" }'
    assert not rig.api.check_text(text).ok
    rig.api.set_slots("q", 2)
    assert rig.api.check_text(text).ok


def test_a_file_that_would_not_fit_in_memory_is_refused(make_site):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))

    site = make_site()
    too_much = {
        "#" * (68 << 20): "larger than the limit of 16 MiB",
        "".join(f"[t{n}.a.a.a.a.a.a.a.a.a]\n" for n in range(100_000)): f"limit of {toml.MOST_KEYS:,} keys",
        "a." * 100_000 + "a = 1": "nested too deeply",
        f'defaults.stdin = "{"x" * 99_999}"\n'
        + "".join(f'jobs.j{n}.command = "x"\n' for n in range(9000)): "defaults: ",
    }
    for text, message in too_much.items():
        assert message in site.apply(text, code=2, preexec_fn=cap).stderr
    (site.dir / "jobs.toml").unlink()


def test_the_table_of_keys_is_complete():
    section = (ROOT / "docs/jobs.md").read_text().partition("## Job keys")[2].partition("\n## ")[0]
    first_cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    elsewhere = [line.partition("): ")[2] for line in section.splitlines() if line.startswith("- [")]
    documented = [name.strip(" `") for cell in first_cells + elsewhere for name in cell.split(",")]
    assert sorted(documented) == sorted(name for name, key in Definition.declared().items() if key.on & On.JOB)


def test_next_prints_due_times_in_the_jobs_zone(site):
    site.define("job", "true", cron="30 2 * * *", tz="Europe/Amsterdam")
    printed = site.cli("next", "job", "--after", "2025-03-29T12:00", "--count", 2).stdout
    assert printed == "2025-03-30T03:00:00+02:00\n2025-03-31T02:30:00+02:00\n"
