"""The forecast is what then happens, if every command takes its usual time."""

import tempfile
from datetime import UTC, datetime

from hypothesis import strategies as st
from rig import Rig

MINUTE = 60
QUEUES = ("default", "other")
# No sum of a few of these is a whole minute, so no end falls on a tick.
DURATIONS = (13.01, 47.13, 97.37, 201.79, 433.07)


def _commands(**more):
    takes = st.sampled_from(DURATIONS).map(lambda seconds: f"sleep {seconds}")
    return st.fixed_dictionaries({"command": takes, **more}, optional={"queue": st.sampled_from(QUEUES)})


def _jobs():
    chains = st.fixed_dictionaries({"a": _commands(), "b": _commands(after=st.just("a"))}).map(lambda s: {"steps": s})
    # Across queues, a slot that is kept just as another run is handed it would go to whichever is quicker.
    chains |= _commands().map(lambda step: {"steps": {"a": step, "b": step | {"cleans_up": "a"}}})
    keys = st.fixed_dictionaries(
        {"cron": st.sampled_from(["* * * * *", "*/3 * * * *", "*/7 * * * *", "10 * * * *"])},
        optional={
            "overlap": st.sampled_from(["merge", "skip", "allow"]),
            "deadline": st.sampled_from(["90s", "5m"]),
            "priority": st.sampled_from([-1, 1]),
            "jitter": st.just("2m"),
            "lock": st.sampled_from(["disk", ["disk", "tape"], "tape"]),
            "window": st.just(["00:00-13:04", "13:09-24:00"]),
        },
    )
    return st.builds(lambda work, keys: work | keys, _commands() | _commands() | chains, keys)


def stories():
    pauses = st.sampled_from([{"queue": "default"}, {"queue": "other"}, {"job": "j0"}, {"all": True}])
    return st.fixed_dictionaries(
        {
            "jobs": st.lists(_jobs(), min_size=1, max_size=4),
            "slots": st.sampled_from([1, 1, 2]),
            "minutes_before": st.sampled_from([0, 6]),
            "pause": st.none() | st.builds(lambda what, length: what | length, pauses, st.just({"duration": "12m"})),
            "minutes": st.just(20),
            "rate": st.sampled_from([None, None, "2/5m"]),
        }
    )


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
            if not with_ticks and not self.api.ids():
                return
            tick = rig.now // MINUTE * MINUTE + MINUTE
            timer = rig.now + rig.scheduler.run_cycle().timer
            rig.now = min(tick, timer, until, *ends.values())
            for run in [run for run, end in ends.items() if end == rig.now]:
                rig.finish(run)
            if with_ticks and rig.now == tick:
                rig.tick()
            if rig.now == until:
                return

    def what_happened(self):
        """For each job and due time that has been decided, its fate, or the time at which it started."""
        found = {}
        for run in self.api.history(limit=0):
            starts = [step.started_at for step in run.steps if step.started_at] if run.steps else [run.started_at]
            if starts and starts[0]:
                found[run.job, run.due_at] = round(min(starts).timestamp(), 1)
            elif run.ended_at and run.skipped_by != "pause":
                found[run.job, run.due_at] = str(run.state)
        return found


def check(jobs, slots, minutes_before, pause, minutes, rate=None):
    """Return what was forecast."""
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
    for run in forecast:
        start = run.starts_at and round(run.starts_at.timestamp(), 1)
        is_decided = (run.job, run.due_at) in happened or (start and start < until)
        if is_decided and run.state != "running":
            assert happened.get((run.job, run.due_at)) == (start or run.fate), (
                happened.get((run.job, run.due_at)),
                start,
                run,
            )
    return forecast
