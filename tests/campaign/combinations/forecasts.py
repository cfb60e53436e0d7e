"""The forecast is close to what then happens, if every command takes its usual time."""

import random
import statistics
import tempfile
from datetime import UTC, datetime

from tests.support.rig import Rig

MINUTE = 60
QUEUES = ("default", "other")
# No sum of a few of these is a whole minute, so no end falls on a tick.
DURATIONS = (13.01, 47.13, 97.37, 201.79, 433.07)


ITEMS = "a\nb\nc\n"
TOLERANCE = 5 * MINUTE


def _command(dice, **keys):
    return {"command": f"sleep {dice.choice(DURATIONS)}", "queue": dice.choice(QUEUES), **keys}


def _job(dice, earlier):
    work = dice.choice(
        [
            _command(dice),
            _command(dice),
            _command(dice, for_each="list 0.11", **dice.choice([{}, {"parallel": 1}])),
            {"steps": {"a": _command(dice), "b": _command(dice, after="a")}},
            {"steps": {"a": _command(dice), "b": _command(dice, after="a", for_each="list 0.11")}},
            {"steps": {"a": _command(dice), "b": _command(dice, cleans_up="a")}},
        ]
    )
    choices = {
        "overlap": ["merge", "skip", "allow"],
        "deadline": ["90s", "5m"],
        "priority": [-1, 1],
        "jitter": ["2m"],
        "lock": ["disk", ["disk", "tape"], "tape"],
        "window": [["00:00-13:04", "13:09-24:00"]],
        "after": earlier,
    }
    keys = {name: dice.choice(values) for name, values in choices.items() if values and dice.random() < 0.3}
    return work | keys | {"cron": dice.choice(["*/3 * * * *", "*/7 * * * *", "*/15 * * * *", "10 * * * *"])}


def story(seed):
    dice = random.Random(seed)
    pause = dice.choice([None] * 4 + [{"queue": "default"}, {"queue": "other"}, {"job": "j0"}, {"all": True}])
    return {
        "jobs": [_job(dice, [f"j{each}" for each in range(number)]) for number in range(dice.randint(1, 4))],
        "slots": dice.choice([1, 1, 2]),
        "minutes_before": dice.choice([0, 6]),
        "pause": pause and pause | {"duration": "12m"},
        "minutes": 30,
        "rate": dice.choice([None, None, "2/5m"]),
    }


class Story:
    def __init__(self, rig):
        self.rig = rig
        self.api = rig.api

    def teach(self, jobs, slots):
        """Run each job once, so that its usual time is known."""
        for queue in QUEUES:
            self.api.set_slots(queue, slots)
        for number, keys in enumerate(jobs):
            self.api.define(f"j{number}", enabled=False, tz="UTC", **keys)
            self.api.run(f"j{number}", force=True)
            self.pass_time(until=float("inf"), with_ticks=False)
        self.rig.now = self.rig.now // 3600 * 3600 + 3630
        self.rig.tick()
        for number in range(len(jobs)):
            self.api.set(f"j{number}", enabled=True)

    def pass_time(self, until, with_ticks=True):
        rig = self.rig
        while True:
            rig.cycle()
            ends = {run: work.started + float(work.command.argv[-1].split()[1]) for run, work in rig.work.items()}
            if not with_ticks and not self.api._ids():
                return
            tick = rig.now // MINUTE * MINUTE + MINUTE
            timer = rig.now + rig.scheduler.run_cycle().timer
            rig.now = min(tick, timer, until, *ends.values())
            for run in [run for run, end in ends.items() if end == rig.now]:
                rig.work[run].listed = ITEMS.encode()
                rig.finish(run)
            if with_ticks and rig.now == tick:
                rig.tick()
            if rig.now == until:
                return

    def what_happened(self):
        """For each job and due time that has been decided, its fate, or the time at which it started."""
        found = {}
        for run in self.api.history(limit=0):
            if run.started_at and run.state != "missed":
                found[run.job, run.due_at] = run.started_at.timestamp()
            elif run.ended_at and run.skipped_by != "pause":
                found[run.job, run.due_at] = str(run.state)
        return found


def compare(jobs, slots, minutes_before, pause, minutes, rate=None):
    """For each due time that is decided by the end: what was forecast, and whether that was right."""
    with tempfile.TemporaryDirectory(prefix="combinations-") as folder:
        rig = Rig(folder)
        try:
            story = Story(rig)
            story.teach(jobs, slots)
            rig.api.set_queue("other", rate=rate)
            story.pass_time(rig.now + minutes_before * MINUTE)
            if pause:
                rig.api.pause(**pause)
                rig.cycle()
            until = rig.now + minutes * MINUTE
            forecast = rig.api.forecast(until=datetime.fromtimestamp(until, UTC)).runs
            story.pass_time(until)
            happened = story.what_happened()
        finally:
            rig.close()
    judged = []
    for run in forecast:
        start, real = run.starts_at and run.starts_at.timestamp(), happened.get((run.job, run.due_at))
        if run.state != "running" and (real or (start and start < until - TOLERANCE)):
            is_close = start and isinstance(real, float) and abs(start - real) <= TOLERANCE
            judged.append((run, bool(is_close) or real == run.fate))
    return judged


def share_that_is_right(seeds):
    return statistics.mean(is_right for seed in seeds for _, is_right in compare(**story(seed)))
