"""Stories of a report that comes after an export and an inbox, judged by what the commands saw.

They have what the other stories cannot: mounts, restores, and a clock that changes or is set back.
"""

import contextlib
import os
import random
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from tests.campaign.combinations.ledger import RigWithFiles
from tsbridge import InvalidInput
from tsbridge.db.models import Run
from tsbridge.runner.tickets import FILE_CHANGED

MINUTE = 60
HOUR = 3600
DAY = 24 * HOUR
ZONE = ZoneInfo("America/New_York")
BEGINNING = datetime(2026, 3, 6, 4, 50, 30, tzinfo=ZONE).timestamp()  # two days before its clocks go forward
HOURS = [[5], [6], [23], [0, 6, 12, 18], [5, 17]]  # at which a job is due
MOVES = {
    "end_a_command": 30,
    "pass_a_minute": 12,
    "come_to_a_due_time": 8,
    "be_down": 1,
    "set_the_clock_back": 1,
    "put_a_file": 8,
    "send_a_file_again": 2,
    "move_a_file_out_and_in": 1,
    "unmount_or_mount": 2,
    "retry": 5,
    "ack": 2,
    "export_by_hand": 1,
    "backfill": 1,
    "prune": 2,
    "back_up": 1,
    "restore": 1,
}


@dataclass
class Version:
    """Of a file. One that is moved out and in is a new one."""

    came_at: float  # the latest time that the clock had shown by then
    first_runs: int = 0  # those that no person asked for
    is_settled: bool = False  # its command has succeeded, or a person has given it up


def due_times(hours, around):
    """By the clock on the wall, without tsbridge's help."""
    times = range(int(around) // HOUR * HOUR - 3 * DAY, int(around) + 3 * DAY, HOUR)
    return [time for time in times if datetime.fromtimestamp(time, ZONE).hour in hours]


class Night:
    def __init__(self, rig, seed):
        self.rig, self.api = rig, rig.api
        self.dice = random.Random(seed)
        self.story = []
        self.inbox, self.away = rig.dir / "inbox", rig.dir / "away"
        self.versions = {}  # the latest, by name
        self.exports = []  # the due times of those that succeeded
        self.loads = []  # the times at which one succeeded
        self.asked_for = set()  # the ids of retries
        self.backfills = set()  # the due times of the report that were back-filled
        self.were_unmounted = set()  # before they had their runs, so that for all anybody could tell they had gone
        self.moved_since_backup = []  # moving a loaded file out and in is a request, which a restore forgets like any
        self.reports = 0
        self.has_backup = False
        self.events_seen = 0
        self.latest_time = rig.now = BEGINNING

        self.inbox.mkdir()
        self.hours = {job: self.dice.choice(HOURS) for job in ("export", "report")}
        self.after = self.dice.choice([["export"], ["load"], ["export", "load"]])
        self.api.set_slots("default", self.dice.choice([1, 3]))
        self.api.define("load", "true", on_file=f"{self.inbox}/*", settle=self.dice.choice(["0s", "1m", "2m"]))
        for job, keys in (("export", {}), ("report", {"after": self.after})):
            keys |= {"catch_up": self.dice.choice(["latest", "all"]), "deadline": self.dice.choice([None, "3h"])}
            self.api.define(job, "true", cron=f"0 {','.join(map(str, self.hours[job]))} * * *", tz=ZONE.key, **keys)
        self.tick(0)

    def move(self):
        (name,) = self.dice.choices(list(MOVES), MOVES.values())
        self.story.append(name)
        with contextlib.suppress(InvalidInput):
            getattr(self, name)()
        self.judge()

    # What the commands saw

    def judge(self):
        self.rig.cycle()
        for what, work in self.rig.events[self.events_seen :]:
            job, due = work.env["TSBRIDGE_JOB"], datetime.fromisoformat(work.env["TSBRIDGE_DUE"]).timestamp()
            self.story.append(
                f"    {what} of run {work.run}: {job} {work.env['TSBRIDGE_DUE']} {work.version} {work.code}"
            )
            if what == "start" and job == "report":
                self.a_report_starts_only_on_fresh_work(due)
            elif what == "start" and job == "load" and work.cause != FILE_CHANGED:
                self.a_version_runs_once(work)
            elif what == "end" and (work.code, work.cause) == (0, None):
                self.note_success(job, due, work)
        self.events_seen = len(self.rig.events)

    def note_success(self, job, due, work):
        if job == "export":
            self.exports.append(due)
        elif job == "load":
            self.loads.append(work.ended)
            work.file.is_settled = True

    def a_version_runs_once(self, work):
        work.file = self.versions[Path(work.env["TSBRIDGE_FILE"]).name]
        work.file.first_runs += work.run not in self.asked_for
        assert work.file.first_runs <= 1, "a version has run twice"

    def a_report_starts_only_on_fresh_work(self, due):
        self.reports += 1
        if "export" in self.after:
            needed = max(time for time in due_times(self.hours["export"], due) if time <= due)
            has_later = due not in self.backfills and any(time > needed for time in self.exports)
            assert needed in self.exports or has_later, "a report has started on an old export"
        if "load" in self.after:
            previous = max(time for time in due_times(self.hours["report"], due) if time < due)
            assert any(time > previous for time in self.loads), "a report has started on an old load"
            undone = [name for name, each in self.versions.items() if each.came_at < due and not each.is_settled]
            assert self.were_unmounted.issuperset(undone), f"a report has started without {undone}"

    # Time

    def tick(self, seconds):
        self.rig.tick(self.rig.now + seconds)
        self.latest_time = max(self.latest_time, self.rig.now)
        self.story.append(f"    a tick at {datetime.fromtimestamp(self.rig.now, ZONE)}")
        self.judge()

    def pass_a_minute(self):
        self.tick(MINUTE)

    def come_to_a_due_time(self):
        times = due_times(self.hours["export"] + self.hours["report"], self.rig.now)
        due = min(time for time in times if time > self.rig.now)
        self.tick(max(1, due - self.dice.choice([-1, MINUTE - 1]) - self.rig.now))

    def be_down(self):
        self.rig.power_off()
        self.tick(self.dice.choice([2, 30, 50]) * HOUR)

    def set_the_clock_back(self):
        self.has_backup = False  # a restore tells what may have run by the clock
        self.tick(-self.dice.choice([10 * MINUTE, 2 * HOUR, 5 * HOUR]))

    def end_a_command(self):
        if self.rig.work:
            self.rig.advance(1)
            self.rig.finish(self.dice.choice(list(self.rig.work)), self.dice.choice([0, 0, 0, 1]))

    # Files

    def put_a_file(self, name=None):
        name = name or f"file {len(self.versions)}"
        if not self.away.exists():
            self.rig.advance(1)
            (self.inbox / name).write_text(f"{name} of move {len(self.story)}")
            os.utime(self.inbox / name, (self.rig.now, self.rig.now))
            self.versions[name] = Version(max(self.latest_time, self.rig.now))

    def _idle_files(self):
        busy = {Path(run.file).name for run in self.api.history("load", limit=0) if not run.ended_at}
        return [] if self.away.exists() else sorted(self.versions.keys() - busy)

    def send_a_file_again(self):
        if names := self._idle_files():
            self.put_a_file(self.dice.choice(names))

    def move_a_file_out_and_in(self):
        for name in [name for name in self._idle_files() if self.versions[name].is_settled][:1]:
            (self.inbox / name).rename(self.rig.dir / name)
            self.tick(MINUTE)
            while time.time() < (self.rig.dir / name).stat().st_ctime + 0.01:  # the kernel's clock moves in steps
                continue
            (self.rig.dir / name).rename(self.inbox / name)
            self.versions[name] = Version(self.latest_time)
            self.moved_since_backup.append(self.versions[name])

    def unmount_or_mount(self):
        if self.away.exists():
            self.inbox.rmdir()
            self.away.rename(self.inbox)
        else:
            self.were_unmounted |= {name for name, each in self.versions.items() if not each.is_settled}
            self.inbox.rename(self.away)
            self.inbox.mkdir()

    # The operator

    def retry(self):
        job = self.dice.choice(["load", "export", "report"])
        self.asked_for.update(self.api.retry_many(job=job))

    def ack(self):
        job = self.dice.choice(["load", "load", "export", "report"])
        self._give_up(self.api.ack(job))

    def _give_up(self, runs):
        for file in filter(None, (self.api.get(run).file for run in runs)):
            self.versions[Path(file).name].is_settled = True

    def export_by_hand(self):
        self.api.run("export")

    def backfill(self):
        day = datetime.fromtimestamp(BEGINNING - self.dice.choice([1, 2]) * DAY, ZONE).date()
        job = self.dice.choice(["export", "report"])
        times = self.api.backfill(job, day, day)
        self.backfills.update(each.due_at.timestamp() for each in times if job == "report")

    def prune(self):
        self.rig.advance(1)
        self.api.prune(older_than="0s")

    def back_up(self):
        self.has_backup = self.rig.now >= self.latest_time
        self.moved_since_backup = []
        self.rig.back_up()

    def restore(self):
        """The operator cancels all that is held, and so takes it on themselves."""
        if not self.has_backup or self.away.exists():
            return
        self.has_backup = False
        self.rig.power_off()
        self.rig.restore()
        for version in self.moved_since_backup:
            version.is_settled = True
        self.asked_for &= {run.id for run in self.api.history(limit=0)}
        self.tick(MINUTE)
        with self.rig.session():
            held = [run.id for run in Run.select().where(Run.waits == "restore")]
        self._give_up(held)
        for run in held:
            self.api.cancel(run)
        self.judge()
        with contextlib.suppress(InvalidInput):
            self.api.unpause(restored=True)

    def wind_down(self):
        """Once all is mended, each file has had its run, and reports go on."""
        if self.away.exists():
            self.unmount_or_mount()
        self.tick(self.latest_time - self.rig.now + MINUTE)
        self._let_all_succeed()
        reports = self.reports
        for _ in range(6):
            self._give_up(self.api.ack("load"))
            self.put_a_file("the last")
            self.tick(MINUTE)
            self.come_to_a_due_time()
            self.tick(2 * MINUTE)
            self._let_all_succeed()
        assert self.reports > reports, "no report starts any more"
        assert all(each.is_settled for each in self.versions.values()), "a file has had no run"

    def _let_all_succeed(self):
        while self.rig.work:
            self.rig.advance(1)
            self.rig.finish(next(iter(self.rig.work)))
            self.judge()


def play(seed, moves=80):
    with tempfile.TemporaryDirectory(prefix="combinations-") as folder:
        rig = RigWithFiles(folder)
        night = Night(rig, seed)
        try:
            for _ in range(moves):
                night.move()
            night.wind_down()
        except AssertionError as error:
            error.add_note("\n".join([f"seed {seed}: {night.hours} after {night.after}", *night.story]))
            raise
        finally:
            rig.close()
