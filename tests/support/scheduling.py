"""What the tests of schedules do with a rig."""

HOUR = 3600
DAY = 24 * HOUR


def define(rig, name="job", **keys):
    """An hourly job, unless the keys say otherwise. Return its first due time."""
    if "every" not in keys:
        keys.setdefault("cron", "@hourly")
    rig.api.define(name, "true", **{"tz": "UTC"} | keys)
    return next((time.timestamp() for time in rig.api.next_times(name).times), None)


def tick_at(rig, *times):
    """As under cron, each tick comes a moment after its time."""
    for time in times:
        rig.tick(time + 1)


def states(rig, job=None):
    return [str(run.state) for run in rig.runs(job)]


def story(rig, job="job"):
    """Let every run succeed, and return each row's state and the number of due times that it stands for."""
    rig.drain()
    return [(run.state, run.due_times) for run in rig.runs(job)]
