"""Piles of waiting runs on the rig, for `test_growth.py`. A source makes the runs, and obstacles keep them waiting."""

from datetime import UTC, datetime

import pytest

from tests.support.rig import BEGINNING
from tests.support.scheduling import DAY, HOUR
from tsbridge.db.models import Run

WORK = "pile-work"  # the command of the pile's runs
HOLD = "hold"  # a command that runs until its obstacle is removed
OTHER = "other"  # any other command
JOB = "pile"
DAILY = {"cron": "0 12 * * *", "tz": "UTC"}  # the rig's clock begins just after this time of day
SLOTS = 2  # of the default queue, where the pile is

# The rig runs only the first command of a ticket. Commands that take this long get a ticket each.
COMMAND_SECONDS = 0.06


class Pile:
    def __init__(self, rig, count, source, obstacles, keys):
        self.rig = rig
        self.api = rig.api
        self.count = count
        self.source = source
        self.obstacles = obstacles
        self.keys = dict(keys)  # of each run in the pile
        self.succeeded = 0
        self.failed_once = set()

    def prepare(self):
        """All that comes before the first run of the pile."""
        self.api.set_slots("default", SLOTS)
        for queue in ("holders", "leaders", "unrelated"):
            self.api.set_slots(queue, 1)
        for obstacle in self.obstacles:
            self.keys |= obstacle.keys
        self.source.prepare(self)
        for obstacle in self.obstacles:
            obstacle.put(self)
            self.rig.cycle()

    def make(self):
        self.source.make(self)
        self.run_what_can_start()
        assert self.succeeded <= 1, "the obstacle does not hold the pile back"  # a rate lets the first run pass

    def run_unrelated(self):
        queue = "unrelated" if any(obstacle.stops_the_queue for obstacle in self.obstacles) else "default"
        run = self.api.submit(OTHER, queue=queue)
        assert run in self.rig.running(), "an unrelated run does not start"
        self.end(run)

    def finish(self):
        """Remove the obstacles, and run the pile to its end with cycles alone."""
        for obstacle in self.obstacles:
            obstacle.remove(self)
            self.run_what_can_start()
        delay = max(obstacle.delay for obstacle in self.obstacles)
        while delay and self.succeeded < self.count:
            self.rig.advance(delay + 1)
            if not self.run_what_can_start():
                break

    def check_all_succeeded(self):
        if self.succeeded != self.count:
            pytest.fail(f"{self.succeeded} of {self.count} runs have succeeded, and nothing more starts")
        with self.rig.session():
            assert {run.state for run in Run.select(Run.state).distinct()} == {"succeeded"}

    def rest(self):
        """A moment passes, and the cycles come to rest."""
        self.rig.advance(0.001)
        self.rig.cycle()

    def run_what_can_start(self):
        """Say whether anything did."""
        self.rig.cycle()
        has_run = False
        while runs := [run for run in self.rig.work if not self.needs_slot(run, HOLD)]:
            self.end(runs[0])
            has_run = True
        return has_run

    def end(self, run):
        self.rig.advance(COMMAND_SECONDS)
        if self.rig.work[run].command.list_file:
            self.rig.list_items(run, *range(self.count))
        elif not self.needs_slot(run, WORK):
            self.rig.finish(run)
        elif "retries" in self.keys and run not in self.failed_once:
            self.failed_once.add(run)
            self.rig.finish(run, code=1)
        else:
            self.succeeded += 1
            self.rig.finish(run)

    def needs_slot(self, run, command):
        return self.rig.work[run].command.argv[-1] == command

    def backfill(self, job):
        """A run for each of the days since the rig began."""
        first, last = (datetime.fromtimestamp(BEGINNING + day * DAY, UTC).date() for day in (0, self.count - 1))
        self.api.backfill(job, first, last)


# Sources of runs


class Source:
    is_job = True

    def prepare(self, pile):
        """Before the obstacles are there."""

    def make(self, pile):
        raise NotImplementedError


class OneOffs(Source):
    is_job = False

    def make(self, pile):
        for _ in range(pile.count):
            pile.api.submit(WORK, **pile.keys)
            pile.rest()


class LinkedOneOffs(Source):
    """Each comes `after` the one before."""

    is_job = False

    def make(self, pile):
        keys = pile.keys
        for _ in range(pile.count):
            keys = keys | {"after": pile.api.submit(WORK, **keys)}
            pile.rest()


class Batch(Source):
    is_job = False

    def make(self, pile):
        pile.api.submit_many([WORK] * pile.count, batch="pile", **pile.keys)


class Files(Source):
    def prepare(self, pile):
        (inbox := pile.rig.dir / "inbox").mkdir()
        for number in range(pile.count):
            (inbox / f"{number:06}.csv").touch()
        pile.api.define(JOB, WORK, on_file=f"{inbox}/*.csv", settle="0s", **pile.keys)

    def make(self, pile):
        pile.rig.tick()


class FilesBeforeReport(Files):
    """A scheduled job falls due, and waits with `after` until all the files are loaded."""

    def make(self, pile):
        pile.api.define("report", OTHER, cron="0 13 * * *", tz="UTC", after=JOB)
        super().make(pile)
        pile.rig.tick(pile.rig.now + HOUR)
        assert pile.api.get("report").state == "pending"


class Backfill(Source):
    def prepare(self, pile):
        pile.rig.advance(pile.count * DAY)
        if "after" in pile.keys:
            pile.api.define("leader", OTHER, queue="leaders", **DAILY)
        pile.api.define(JOB, WORK, **DAILY | pile.keys)

    def make(self, pile):
        pile.backfill(JOB)


class TwoBackfills(Backfill):
    """The job that it follows is back-filled next, so each run waits for a different run of that job."""

    def make(self, pile):
        super().make(pile)
        pile.rig.cycle()
        pile.backfill("leader")


class Followers(Source):
    def prepare(self, pile):
        pile.api.define("leader", OTHER, queue="leaders")
        pile.api.define(JOB, WORK, after="leader", **pile.keys)

    def make(self, pile):
        for _ in range(pile.count):
            pile.rig.finish(pile.api.run("leader"))


class Items(Source):
    """The command that lists them starts before the obstacles are there, so it is the items that meet them."""

    def prepare(self, pile):
        pile.api.define(JOB, WORK, for_each="list", **pile.keys)
        if not self._waits_as_a_whole(pile):
            pile.api.run(JOB)
            pile.rig.cycle()

    def make(self, pile):
        if self._waits_as_a_whole(pile):
            pile.api.run(JOB)

    def _waits_as_a_whole(self, pile):
        """A lock or a pause of the job holds a run back only before it has begun."""
        return any(isinstance(obstacle, Lock | JobPause) for obstacle in pile.obstacles)


class DueTimes(Source):
    """They pass while no tick runs, and all catch up."""

    def prepare(self, pile):
        if "after" in pile.keys:
            pile.api.define("leader", OTHER, queue="leaders", catch_up="all", **DAILY)
        pile.api.define(JOB, WORK, catch_up="all", **DAILY | pile.keys)
        pile.rig.advance(pile.count * DAY)

    def make(self, pile):
        pile.rig.tick()


# Reasons to wait


class Obstacle:
    stops_the_queue = False  # so an unrelated run has to use another
    delay = 0  # the seconds that the clock must move whenever the pile comes to a stop

    def __init__(self, **keys):
        self.keys = keys  # that the pile's runs need in order to meet it

    def put(self, pile):
        pass

    def remove(self, pile):
        pass


class Held(Obstacle):
    """Its runs are in the way until they end."""

    def remove(self, pile):
        for run in [run for run in pile.rig.work if pile.needs_slot(run, HOLD)]:
            pile.end(run)


class Slot(Held):
    stops_the_queue = True

    def put(self, pile):
        pile.api.submit_many([HOLD] * SLOTS, batch="holders", priority=1)


class Lock(Held):
    def __init__(self):
        super().__init__(lock="disk")

    def put(self, pile):
        pile.api.submit(HOLD, batch="holders", queue="holders", lock="disk")


class AfterBatch(Held):
    def __init__(self):
        super().__init__(after="holders")

    def put(self, pile):
        pile.api.submit(HOLD, batch="holders", queue="holders")


class AfterMissingRuns(Obstacle):
    """The job that it follows has no runs for those days until that is back-filled too."""

    def __init__(self):
        super().__init__(after="leader")

    def remove(self, pile):
        pile.backfill("leader")


class AfterPausedJob(Obstacle):
    def __init__(self):
        super().__init__(after="leader")

    def put(self, pile):
        pile.api.pause("leader")

    def remove(self, pile):
        pile.api.unpause("leader")


class Window(Obstacle):
    def __init__(self):
        super().__init__(window="00:00-13:00", tz="UTC")

    def put(self, pile):
        pile.rig.advance(2 * HOUR)

    def remove(self, pile):
        pile.rig.advance(10 * HOUR)


class Rate(Obstacle):
    stops_the_queue = True
    delay = HOUR

    def put(self, pile):
        pile.api.set_queue("default", rate="1/h")


class JobPause(Obstacle):
    def put(self, pile):
        pile.api.pause(JOB)

    def remove(self, pile):
        pile.api.unpause(JOB)


class QueuePause(Obstacle):
    stops_the_queue = True

    def put(self, pile):
        pile.api.pause(queue="default")

    def remove(self, pile):
        pile.api.unpause(queue="default")


class Retry(Obstacle):
    """The first attempt of each run fails."""

    delay = HOUR

    def __init__(self):
        super().__init__(retries=1, retry_delay="1h")
