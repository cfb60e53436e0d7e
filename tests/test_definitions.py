"""The jobs file, and bad input."""

import tomllib

import pytest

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


def test_apply_export_and_prune(site):
    assert site.apply(JOBS, "--dry-run").stdout.count("+ ") == 4
    assert site.cli("export").stdout == ""
    site.apply(JOBS)
    exported = site.cli("export").stdout
    assert tomllib.loads(exported) == tomllib.loads(JOBS)
    assert site.apply(exported).stdout == ""
    assert site.apply(JOBS.replace("20m", "1h")).stdout == "~ job newsletter (timeout)\n"
    assert site.apply('jobs.other.command = "true"', "--prune").stdout.splitlines() == [
        *(
            "~ settings (keep_logs)",
            "- queue video",
            "- channel ops",
            "- job newsletter",
            "- job Newsletter",
            "+ job other",
        )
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
def test_however_an_editor_saved_it(lite, saved):
    (lite.dir / "saved.toml").write_bytes(saved.encode())
    lite.cli("apply", "saved.toml")
    assert tomllib.loads(lite.cli("export").stdout) == tomllib.loads(JOBS)


def test_a_list_of_commands_however_an_editor_saved_it(lite):
    (lite.dir / "list").write_bytes("\ufeffecho é \r\n\r\n# none\r\n\techo b".encode())
    ids = lite.cli("submit", "--from", "list", "--wait").stdout.split()
    assert [lite.api.output(run).decode() for run in ids] == ["é\n", "b\n"]
    (lite.dir / "list").write_bytes("echo é".encode("latin-1"))
    assert "not UTF-8" in lite.cli("submit", "--from", "list", code=2).stderr


def test_paths_are_relative_to_the_file(lite):
    (lite.dir / "etc").mkdir()
    (lite.dir / "etc/jobs.toml").write_text('[jobs.a]\ncommand = "pwd"\ncwd = "../bin"')
    lite.cli("apply", "etc/jobs.toml")
    assert lite.api.output(lite.wait(lite.api.run("a")).id).decode() == f"{lite.dir}/bin\n"


def test_a_faulty_file_names_the_place_and_changes_nothing(lite):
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
        "command = " + "[" * 5000: "nested too deeply",
        'command = "x"\n[jobs.12]\ncommand = "x"': '"12" is not a name',
        'command = "x"\n[job.b]': 'unknown key "job"; did you mean "jobs"?',
        'command = "x"\n[queues.q]\nslots = 0': "queues.q.slots: must be a whole number from 1",
        'command = "x"\n[channels.c]\nmail = "a@b\\nBcc: c"': "channels.c.mail:",
        'command = "x"\n[channels.c]\nurl = "<secret>"': "channels.c.url: there is no stored URL",
        CHAIN + 'steps.t = "x"': 'jobs.a: rule 1, do, column 7: unknown step "s"',
        CHAIN + 'steps.s.job = "a"': "a chain cannot contain itself: a -> a",
        CHAIN + 'steps.s.job = "gone"': 'jobs.a: unknown job "gone"',
        CHAIN
        + 'steps.s.job = "j0"\n'
        + "".join(f'[jobs.j{n}]\n{CHAIN}steps.s.job = "j{n + 1}"\n' for n in range(30)): "nest 20 deep",
    }
    for text, message in faults.items():
        said = lite.apply(f'jobs.good.command = "true"\n[jobs.a]\n{text}\n', code=2).stderr
        assert "jobs.toml: " in said
        assert message in said
    assert lite.cli("export").stdout == ""


def test_bad_arguments_get_exit_2_and_change_nothing(lite):
    faults = {
        ("add", "a", "--cron", "* * *", "--", "x"): "five fields",
        ("add", "a", "rsync", "--timeout", "5s", "b"): "put -- before the command",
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
        ("pause",): "either a job or a queue",
        ("apply", "none.toml"): "No such file",
        ("next", "0 0 30 2 *"): "never",
        ("init", "--db", "oracle://x/y"): "database URL",
    }
    for arguments, message in faults.items():
        assert message in lite.cli(*arguments, code=2).stderr
    assert (lite.runs(), lite.cli("export").stdout, lite.crontab.exists()) == ([], "", False)


def test_add_records_the_callers_directory_and_path_and_warns_of_a_missing_program(lite):
    lite.program("mine", "pwd")
    assert "warning" not in lite.cli("add", "a", "--", "mine", "--queue", "x").stderr
    assert lite.api.output(lite.wait(lite.api.run("a")).id).decode() == f"{lite.dir}\n"
    assert "absent is not found on the job's PATH" in lite.cli("add", "b", "absent --now").stderr


def test_a_queue_with_work_cannot_be_pruned_or_change_engine(lite):
    lite.cli("queue", "q", "--slots", 1)
    lite.block(queue="q")
    assert "cannot be removed" in lite.apply("", "--prune", code=2).stderr
    assert "engine cannot change" in lite.apply('queues.q.engine = "slurm"', code=2).stderr


def test_next_prints_due_times_in_the_jobs_zone(lite):
    lite.define("job", "true", cron="30 2 * * *", tz="Europe/Amsterdam")
    printed = lite.cli("next", "job", "--after", "2025-03-29T12:00", "--count", 2).stdout
    assert printed == "2025-03-30T03:00:00+02:00\n2025-03-31T02:30:00+02:00\n"
