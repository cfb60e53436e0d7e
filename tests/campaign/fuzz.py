"""Mutates valid input for each parser, in 512 MiB: python -m tests.campaign.fuzz [INPUTS_EACH] [SEED]

A parser must give a result or a short InvalidInput that cannot steer a terminal. What it accepts must also be usable.
"""

import random
import resource
import sys
import tempfile
import time
from importlib.util import find_spec

from tsbridge import text
from tsbridge.chains import check as chains
from tsbridge.chains import rules
from tsbridge.crontab import syntax
from tsbridge.db.backend import urls
from tsbridge.errors import InvalidInput
from tsbridge.jobs import jobs_file, schedules, triggers
from tsbridge.jobs.channels import parse_channel
from tsbridge.jobs.definitions import parse_job
from tsbridge.jobs.queues import parse_queue
from tsbridge.runner import env_file, item_list, step_outputs

PIECES = [*"()*,-/%\\\"'=#@:.[]{}$&?~LW059 \t\r\n\0é\ufeff\x1b", "NOT ", " AND ", "9" * 12, "a", "٣", "1h", ".."]
NOW = 1.8e9
JOBS_FILE = """\
[defaults]
env = { A = "b" }
[jobs.a]
cron = "@daily"
command = ["a"]
starts = 2030-01-01
[jobs.b.steps]
s.job = "a"
[queues.q]
slots = 2
[channels.c]
url_file = "~/u"
"""


def job_key(name, **others):
    """The parser of one key of a job, with all that `add` then makes of its schedule."""

    def read(source):
        job = parse_job({"command": "x", "tz": "Europe/Amsterdam", **others, name: source})
        triggers.of(job, NOW).next_look(NOW)
        schedules.describe(job)
        schedules.warnings(job, NOW)

    return read


def read_items(path):
    with open(path, "rb") as file, tempfile.TemporaryDirectory() as folder:
        writer = item_list.ItemWriter(f"{folder}/list", frozenset())
        writer.write(file.read())
        writer.close()
        if writer.fault:
            raise ValueError(writer.fault)
        with open(f"{folder}/list", "rb") as kept:
            assert len(kept.readlines()) == writer.count


def read_after(source):
    """Each line is a step's name, and then those that it comes after."""
    lines = [line.split(" ") for line in source.split("\n")]
    steps = {name: {"command": "x", "after": after} for name, *after in lines}
    steps["undo"] = {"command": "x", "cleans_up": lines[0][0]}
    chains.examine(parse_job({"steps": steps}))


def read_jobs_file(source):
    document, problems = jobs_file.parse(source, "/")
    jobs_file.refuse(problems[:1])
    assert jobs_file.parse(jobs_file.render(document), "/elsewhere") == (document, [])


def read_crontab(source):
    converted = syntax.convert(source, "tester", "/home/tester")
    document, problems = jobs_file.parse(converted.render(), "/")
    assert problems == []
    assert list(document.jobs) == [entry.name for entry in converted.entries]


def from_file(read):
    """These parsers run in the worker, whose errors are ValueErrors."""

    def parse(source):
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as file:
            file.write(source)
            file.flush()
            try:
                read(file.name)
            except ValueError as error:
                raise InvalidInput(str(error)) from None

    return parse


def read_database_url(source):
    """It is only read. Nothing connects."""
    driver = "psycopg" if source.startswith("postgres") else "pymysql"
    if not find_spec(driver):
        return
    try:
        urls.server_at(source)
    except InvalidInput as error:
        assert "hunter2" not in str(error)
        raise


PARSERS = {
    "duration": (text.seconds, ["1h30m", "90s"]),
    "time": (lambda source: text.moment(source, NOW), ["2030-06-01 09:00+02:00", "+15m", "9:00"]),
    "size": (job_key("max_output"), ["500MiB", "1.5 g", "4096"]),
    "cron": (
        job_key("cron"),
        ["*/5 1-3 1,15 jan-mar mon", "@daily", "@reboot", "0 18 LW * *", "0 18 15W * *", "0 18 * * tue#2,5L"],
    ),
    "every": (job_key("every", starts="2027-01-06 14:00"), ["90m", "14d"]),
    "starts": (job_key("starts", every="1d"), ["2030-01-06 14:00", "2030-01-06T14:00:00+02:00"]),
    "ends": (job_key("ends", cron="@daily"), ["2030-01-06", "2030-01-06T14:00Z"]),
    "not_on": (job_key("not_on", cron="0 9 * * *"), ["2030-12-24", "12-24..01-02", "2030-08-02..2030-08-13"]),
    "jitter": (job_key("jitter", cron="@daily"), ["20m"]),
    "time zone": (job_key("tz", cron="@daily"), ["Europe/Amsterdam"]),
    "window": (job_key("window", cron="@daily"), ["22:00-06:00", "09:30-17:00"]),
    "rate": (lambda source: parse_queue({"rate": source}), ["14/s", "100/m", "5000/h"]),
    "lock": (job_key("lock"), ["backup-disk"]),
    "on_file": (job_key("on_file"), ["/srv/inbox/*.csv", "~/in/[a-c]?.txt", "in/**/[[:digit:]]*.{csv,tsv}"]),
    "stale_after": (job_key("stale_after"), ["36h"]),
    "list of items": (from_file(read_items), ["a b\r\n\nc\n"]),
    "after": (read_after, ["a\nb a\nc a\nd b c"]),
    "condition": (
        lambda source: rules.parse(["a", "b"], [(source, "END")]),
        ["a FAILED OR NOT (:b.state = 'RUNNING')", "a ERROR_CODE IN (1, 2)"],
    ),
    "action": (
        lambda source: rules.parse(["a", "b"], [("TRUE", source)]),
        ["AFTER 00:01:00 START a, b", "END a.ERROR_CODE"],
    ),
    "crontab": (
        read_crontab,
        [
            "MAILTO=a@b\nX = 'y'\n# c\n*/5 * * * * cd /x && flock -n l sh a.sh \\% % b\n@daily y >/dev/null",
            "CRON_TZ=UTC\nRANDOM_DELAY=5\n57 0 * * 0 [ $(date +\\%d) -le 7 ] && a\n1~5 4 * * * -n b\n@reboot c",
        ],
    ),
    "jobs file": (read_jobs_file, [JOBS_FILE]),
    "webhook": (lambda source: parse_channel({"webhook": source}), ["https://u:p@example.org:8443/a?b=c"]),
    "sbatch": (
        lambda source: parse_queue({"engine": "slurm", "sbatch": [source]}),
        ["--time=1:00", "--signal=B:USR1@9"],
    ),
    "env file": (
        from_file(lambda path: env_file.load(path, {"HOME": "/home/tester"})),
        ["A=b # c\nexport D='e'\nF=\"g\"\n", 'A=x\nB="${A}\\n$A"\nC=$HOME\n'],
    ),
    "step outputs": (from_file(lambda path: step_outputs.gather(path, frozenset(), True)), ["A=b\r\nC=d=e\n"]),
    "database URL": (
        read_database_url,
        [
            "postgresql://u:hunter2@a.invalid:5432,b.invalid/my%20db?sslmode=require",
            "mariadb://u:hunter2@db.invalid:3306/db?charset=utf8mb4&ssl-mode=required",
        ],
    ),
}


def mutate(source, chance):
    for _ in range(chance.choice([1, 1, 2, 4])):
        start = chance.randrange(len(source) + 1)
        end = min(len(source), start + chance.choice([0, 0, 1, 3]))
        # A piece of the input itself is the likeliest to leave it valid, and so to reach the code behind the checks.
        elsewhere = chance.randrange(len(source) + 1)
        piece = chance.choice([chance.choice(PIECES), source[elsewhere : elsewhere + end - start]])
        repeats = 20_000 if chance.random() < 0.01 else 1
        source = source[:start] + piece * repeats + source[end:]
    return source


def is_refused(parse, source):
    try:
        parse(source)
    except InvalidInput as error:
        assert len(str(error)) < 1000 and "\x1b" not in str(error), str(error)[:200]
        return True
    return False


def fuzz(name, count, chance):
    parse, samples = PARSERS[name]
    assert not any(is_refused(parse, sample) for sample in samples), f"a sample of {name} is refused"
    refused, slowest = 0, 0
    for _ in range(count):
        source, begun = mutate(chance.choice(samples), chance), time.process_time()
        try:
            refused += is_refused(parse, source)
        except Exception as error:
            error.add_note(f"{name}: {source[:300]!r}")
            raise
        slowest = max(slowest, time.process_time() - begun)
    print(f"{name}: {count} inputs, {refused} refused, the slowest in {slowest:.3f} s", flush=True)


def main(count=20_000, seed=1):
    resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))
    for name in PARSERS:
        fuzz(name, count, random.Random(seed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
