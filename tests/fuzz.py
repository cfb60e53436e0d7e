"""Mutates valid input for each parser, in 512 MiB: python tests/fuzz.py [INPUTS_EACH] [SEED]"""

import random
import resource
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from pathlib import Path

from tsbridge import text
from tsbridge.chains import rules as language
from tsbridge.errors import InvalidInput
from tsbridge.jobs import cron, jobs_file
from tsbridge.runner import env_file
from tsbridge.setup import crontab_syntax as crontab

PIECES = [*"()*,-/%\\\"'=#@:.[]{} \t\r\n\0é\ufeff\x1b", "NOT ", " AND ", "9" * 12, "a", "٣", "1h"]


def read_crontab(source):
    rendered = crontab.convert(source, "tester", "/home/tester").render()
    assert jobs_file.parse(rendered, "/")[1] == [], source
    tomllib.loads(rendered)


def read_env_file(source):
    with tempfile.NamedTemporaryFile("w") as file, suppress(ValueError):
        Path(file.name).write_text(source)
        env_file.read(file.name)


PARSERS = {
    "duration": (text.seconds, ["1h30m", "90s"]),
    "time": (lambda source: text.moment(source, 1e9), ["2030-06-01 09:00+02:00", "+15m", "9:00"]),
    "cron": (
        lambda source: next(cron.Schedule(source, text.zone("UTC")).after(1e9)),
        ["*/5 1-3 1,15 jan-mar mon", "@daily"],
    ),
    "condition": (
        lambda source: language.parse(["a", "b"], [(source, "END")]),
        ["a FAILED OR NOT (:b.state = 'RUNNING')", "a ERROR_CODE IN (1, 2)"],
    ),
    "action": (
        lambda source: language.parse(["a", "b"], [("TRUE", source)]),
        ["AFTER 00:01:00 START a, b", "END a.ERROR_CODE"],
    ),
    "crontab": (
        read_crontab,
        ["MAILTO=a@b\nX = 'y'\n# c\n*/5 * * * * cd /x && flock -n l sh a.sh \\% % b\n@daily y >/dev/null"],
    ),
    "jobs file": (
        lambda source: jobs_file.parse(source, "/"),
        ['[jobs.a]\ncron="@daily"\nenv={A="b"}\ncommand=["a"]\n[queues.q]\nslots=2'],
    ),
    "env file": (read_env_file, ["A=b # c\nexport D='e'\nF=\"g\"\n"]),
}


def mutate(source, chance):
    for _ in range(chance.randint(1, 4)):
        start = chance.randrange(len(source) + 1)
        end = min(len(source), start + chance.choice([0, 0, 1, 3]))
        piece = chance.choice([*PIECES, "", source[start : end + 2]])
        source = source[:start] + piece * (20_000 if chance.random() < 0.01 else 1) + source[end:]
    return source


def main(count=20_000, seed=1):
    resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))
    chance = random.Random(seed)
    for name, (parse, samples) in PARSERS.items():
        refused, slowest = 0, 0
        for _ in range(count):
            source, begun = mutate(chance.choice(samples), chance), time.process_time()
            try:
                parse(source)
            except InvalidInput as error:
                refused += 1
                assert len(str(error)) < 1000 and "\x1b" not in str(error), source[:200]
            slowest = max(slowest, time.process_time() - begun)
        print(f"{name}: {count} inputs, {refused} refused, the slowest in {slowest:.3f} s", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
