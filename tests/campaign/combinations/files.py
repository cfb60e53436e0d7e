"""Draws jobs files. Each key has a few values, chosen so that they meet: few names, few queues, times on one scale."""

from itertools import pairwise

from hypothesis import strategies as st

JOBS = ["etl", "sync", "bill"]  # a chain may have the later ones as steps
QUEUES = ["default", "side"]
CHANNELS = ["ops", "chat"]
SECRETS = {"one.env": "first-s3cret", "two.env": "second-s3cret"}  # the value of TOKEN in each
HERE = "this-host"
INBOX = "inbox/*"
DEFAULT_REGION = "north"

# A step's name says what it is in every chain, so that a check needs to know no chain's definition.
ORDER = ["mount", "dump", "ship"]  # those that a chain has follow one another
BESIDE = "index"  # depends on nothing
CLEAN_UPS = {"mount": "unmount", BESIDE: "unindex"}


def usually(*values):
    """A key's values, where None leaves it out."""
    return [None, *values, *values]


def sometimes(*values):
    return [None] * 2 * len(values) + list(values)


def seldom(*values):
    return [None] * 6 * len(values) + list(values)


INHERITED = {
    "cwd": seldom("/tmp"),
    "env": seldom({"COLOUR": "red"}, {"COLOUR": "blue"}),
    "env_file": sometimes(*SECRETS),
    "shell": seldom("/bin/bash"),
    "queue": seldom("side"),
    "priority": seldom(5, -5),
    "grace": seldom("1m"),
    "max_output": seldom("1KiB"),
}
OF_ANY_RUN = INHERITED | {
    "only_if": [None, "guard"],
    "timeout": seldom("5m", "2h"),
    "retries": usually(1, 2),
    "retry_delay": usually("0s", "0s", "10m"),
    "retry_on": seldom([3], [124, 125]),
    "warn_after": seldom("10m", "never"),
}
OF_COMMAND = {"stdin": seldom("some input"), "ok_codes": seldom([0, 24])}
OF_WHOLE_RUN = {
    "host": seldom(HERE),
    "deadline": seldom("5m", "3h"),
    "alert": seldom("always", "output", "never"),
    "channels": seldom(["ops"]),
    "lock": sometimes("disk", "tape", ["disk", "tape"]),
    "window": seldom("20:00-09:00"),
}
OF_JOB = {
    "description": seldom("What it is for"),
    "params": seldom({"REGION": DEFAULT_REGION}),
    "enabled": seldom(False, True),
    "overlap": sometimes("merge", "skip", "allow"),
    "catch_up": sometimes("all", "none", "latest"),
    "alert_after": seldom(2),
    "stale_after": seldom("36h"),
    "tz": seldom("Asia/Tokyo"),
}
SCHEDULES = [
    {"cron": "0 8 * * *"},
    {"cron": "0 22 * * *"},
    {"cron": "0 15 * * *"},
    {"cron": ["30 12 * * *", "0 3 * * *"]},
    {"every": "7h"},
    {},
    {},
]
OF_SCHEDULE = {
    "starts": seldom("2026-03-03"),
    "ends": seldom("2026-03-05"),
    "not_on": seldom(["03-04"]),
    "jitter": seldom("20m"),
}
OF_QUEUE = {"slots": sometimes(2, 3), "rate": seldom("4/m")}
ON_SLURM = {"engine": "slurm", "sbatch": ["--time=10"]}
FOR_EACH = [{}] * 6 + [{"for_each": "list"}, {"for_each": "list", "parallel": 1}]
ITEMS = ["a", "b", "c"]
COMMANDS = ["work", ["work"]]  # the ledger gives each a number of its own


@st.composite
def keys(draw, choices):
    drawn = {key: draw(st.sampled_from(values)) for key, values in choices.items()}
    return {key: value for key, value in drawn.items() if value is not None}


def chance(draw, one_in):
    return draw(st.sampled_from(range(one_in))) == one_in - 1


def one_offs():
    return keys({"command": COMMANDS} | OF_ANY_RUN | OF_COMMAND | OF_WHOLE_RUN)


def commands():
    return keys({"command": COMMANDS} | OF_ANY_RUN | OF_COMMAND)


def changes():
    """For `set`. These keys do not change what a command is given."""
    choices = OF_ANY_RUN | OF_WHOLE_RUN | OF_JOB
    names = ["queue", "priority", "retries", "deadline", "enabled", "overlap", "catch_up", "alert", "tz"]
    pairs = [(name, value) for name in names for value in dict.fromkeys(choices[name])]
    return st.sampled_from([{name: value} for name, value in pairs if value is not None])


@st.composite
def jobs(draw, nestable):
    job = draw(keys(OF_ANY_RUN | OF_WHOLE_RUN | OF_JOB))
    if schedule := draw(st.sampled_from(SCHEDULES)):
        job |= schedule | draw(keys(OF_SCHEDULE))
    if nestable and chance(draw, 4):
        job["after"] = nestable if schedule else nestable[0]
    elif not schedule and draw(st.booleans()):
        job |= {"on_file": INBOX} | draw(keys({"settle": sometimes("0s")}))
    if draw(st.booleans()):
        job |= draw(st.sampled_from(FOR_EACH))
        return job | draw(keys({"command": COMMANDS, "skip_codes": sometimes([75])} | OF_COMMAND))
    if not chance(draw, 3):  # or else too few chains would get as far as their steps
        job.pop("only_if", None)
    return job | draw(chains(nestable))


@st.composite
def chains(draw, nestable):
    line = draw(st.sampled_from([["mount"], ORDER[:2], ORDER[1:], ORDER]))
    steps = {name: draw(commands()) for name in line}
    if "dump" in steps and nestable and chance(draw, 2):
        steps["dump"] = {"job": draw(st.sampled_from(nestable))}
    for name in [name for name in ORDER[1:] if "command" in steps.get(name, {})]:
        steps[name] |= draw(st.sampled_from(FOR_EACH))
    if "ship" in steps and chance(draw, 6):
        steps["ship"]["skip"] = True
    has_rules = chance(draw, 4)
    if not has_rules and chance(draw, 3):
        steps[BESIDE] = draw(commands())
    for name in [name for name in steps if name in CLEAN_UPS]:
        steps[CLEAN_UPS[name]] = draw(commands()) | {"cleans_up": name}
    if has_rules:
        return {"steps": steps} | _rules(line, may_stall=chance(draw, 3))
    for before, name in pairwise(line):
        steps[name]["after"] = before
    if "dump" in steps and "unmount" in steps and draw(st.booleans()):
        steps["unmount"]["after"] = "dump"
    return {"steps": steps}


def _rules(line, may_stall):
    rules = [{"when": "TRUE", "do": f"START {line[0]}"}]
    for before, name in pairwise(line):
        delay = "AFTER 00:05:00 " if name == "ship" else ""
        rules.append({"when": f"{before} SUCCEEDED", "do": f"{delay}START {name}"})
    rules.append({"when": f"{line[-1]} SUCCEEDED", "do": "END 0"})
    if may_stall:
        return {"rules": rules, "allow_stall": True}
    rules.append({"when": " OR ".join(f"{name} FAILED OR {name} STOPPED" for name in line), "do": "END 1"})
    return {"rules": rules}


@st.composite
def rich_files(draw):
    """The tables of a jobs file, but for its channels."""
    queues = {name: draw(keys(OF_QUEUE)) for name in QUEUES}
    if chance(draw, 6):
        queues["side"] |= ON_SLURM
    drawn = {name: draw(jobs(JOBS[n + 1 :])) for n, name in enumerate(JOBS)}
    for table in (queues["side"], drawn[JOBS[0]]):  # the others get it from the file
        table["project"] = "billing"
    return {"project": "billing", "queues": queues, "jobs": drawn}


@st.composite
def plain_files(draw):
    """Like a crontab: jobs that differ in little but their times, and so stand in one line."""
    shared = draw(keys({"command": COMMANDS, "catch_up": OF_JOB["catch_up"], "only_if": OF_ANY_RUN["only_if"]}))
    schedules = draw(st.permutations(SCHEDULES[:-2]))
    jobs = {name: shared | schedule for name, schedule in zip(JOBS, schedules, strict=False)}
    return {"queues": {name: draw(keys({"slots": OF_QUEUE["slots"]})) for name in QUEUES}, "jobs": jobs}


@st.composite
def night_files(draw):
    """For a bad night: an inbox, a daily job with a parameter, and its follower. Little keeps their runs waiting."""
    few = {name: OF_ANY_RUN[name] for name in ("retries", "retry_delay")}
    few |= {"overlap": usually("allow", "skip"), "only_if": sometimes("guard"), "deadline": seldom("3h")}
    triggers = [
        {"on_file": INBOX} | draw(keys({"settle": ["0s", "0s", None]})),
        {"cron": "0 22 * * *", "params": {"REGION": DEFAULT_REGION}},
        {"after": JOBS[1]},
    ]
    jobs = {}
    for name, trigger in zip(JOBS, triggers, strict=True):
        work = draw(chains([])) if chance(draw, 5) else {"command": "work"}
        jobs[name] = trigger | work | draw(keys(few))
    return {"queues": {name: draw(keys({"slots": [3, 2, 1]})) for name in QUEUES}, "jobs": jobs}
