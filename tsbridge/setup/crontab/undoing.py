"""Gives the lines that were moved back to cron."""

from dataclasses import dataclass

from tsbridge.db.holds import Holds
from tsbridge.db.models import Host, Job
from tsbridge.home import Home
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.jobs_file import Document, refuse
from tsbridge.scheduler import due
from tsbridge.scheduler.context import changing
from tsbridge.setup import apply
from tsbridge.setup.crontab import moving, storage
from tsbridge.setup.crontab.moving import Moved, MovedLine, essence
from tsbridge.setup.crontab.storage import lines
from tsbridge.setup.crontab.syntax import MOVED
from tsbridge.setup.plan import plan
from tsbridge.setup.stored import stored

SECONDS_TO_PREPARE = 3
JOBS_AT_ONCE = 1000


@dataclass(frozen=True)
class _Mark:
    line: int
    name: str  # that the job had when it was moved
    job: Definition | None  # what the line says, if it can still be read


def undo(home: Home, host: Host, source: str | None, system: bool) -> Moved:
    """Have the jobs stand by, take the marks off their lines in one write, and then remove the jobs."""
    moving.take_over(home, host)
    with home.lock(moving.LOCK):
        text = storage.read(source)
        jobs = stored(host.name).jobs
        returned, notes = _pair_up(_marks(text, system), dict(jobs))
        notes += _of_paused(host, returned, home.now())
        # Cron has these already, from a move or an undo that was interrupted.
        left_over = [job.name for job in moving.standing_by(host) if job.source == source]
        removal = Document(removed_jobs=tuple({*left_over, *(line.job for line in returned)}))
        refuse(plan(host.name, removal).problems)
        backup = None
        if returned:
            backup = moving.back_up(home, text)
            restored = _without_marks(text, {line.line for line in returned})
            moving.remember_lines(home, host, restored, returned)
            moving.wait_for_safe_second(home, SECONDS_TO_PREPARE)
            _stand_by(home, host, source, [line.job for line in returned])
            moving.replace_text(source, text, restored)
        apply.load(home, host, removal, keep_runs=True)
    notes += [f"the job {name} stood by for a line that cron has, and was removed" for name in left_over]
    return Moved(returned, notes, backup)


def _without_marks(text: str, numbers: set[int] | None = None) -> str:
    """On the lines with these numbers, or else on all."""
    edited = lines(text)
    for index, line in enumerate(edited):
        mark = MOVED.match(line)
        if mark and (numbers is None or index + 1 in numbers):
            edited[index] = line[mark.end() :]
    return "".join(edited)


def _marks(text: str, system: bool) -> list[_Mark]:
    said = {entry.line: entry.job for entry in moving.convert(_without_marks(text), system, {}).entries}
    marks = ((number, MOVED.match(line)) for number, line in enumerate(lines(text), 1))
    return [_Mark(number, mark["name"], said.get(number)) for number, mark in marks if mark]


def _pair_up(marks: list[_Mark], jobs: dict[str, Definition]) -> tuple[list[MovedLine], list[str]]:
    """Find each line's job. Those that are unchanged come first, since a name may have passed to another job."""
    names: dict[int, str] = {}
    unclaimed = {name: essence(job) for name, job in jobs.items()}
    for must_be_named, must_be_unchanged in ((True, True), (False, True), (True, False)):
        for mark in marks:
            if mark.line not in names and (name := _job_of(mark, unclaimed, must_be_named, must_be_unchanged)):
                names[mark.line] = name
                del unclaimed[name]
    notes = [f"line {mark.line}: {note}" for mark in marks if (note := _note(mark, names.get(mark.line), jobs))]
    return [MovedLine(line, name) for line, name in sorted(names.items())], notes


def _job_of(mark: _Mark, essences: dict[str, str], must_be_named: bool, must_be_unchanged: bool) -> str | None:
    wanted = essence(mark.job) if mark.job else None
    for name in [mark.name] if must_be_named else essences:
        if name in essences and (essences[name] == wanted or not must_be_unchanged):
            return name
    return None


def _note(mark: _Mark, name: str | None, jobs: dict[str, Definition]) -> str | None:
    if name is None:
        return f"there is no job {mark.name} any more, so the line stays a comment; delete its mark to have it back"
    if not jobs[name].enabled:
        return f"the job {name} was disabled, but cron will run its line"
    if mark.job is None or essence(mark.job) != essence(jobs[name]):
        now = f"{' and '.join(jobs[name].cron)} {jobs[name].command_line}".strip()
        return f"cron has the line as it was, though the job {name} had changed to: {now}"
    return None


def _of_paused(host: Host, returned: list[MovedLine], now: float) -> list[str]:
    holds = Holds(host.name, since=now)
    paused = [each for each in returned if holds.job_pause(each.job, now)]
    return [f"line {each.line}: the job {each.job} was paused, but cron will run its line" for each in paused]


def _stand_by(home: Home, host: Host, source: str | None, names: list[str]) -> None:
    """The due times up to now are tsbridge's, so any that no tick has seen get their runs first."""
    with changing(home, host) as cycle:
        broken: set[int] = set()
        while due.make_due_runs(cycle, JOBS_AT_ONCE, broken):
            pass
        theirs = Job.host == host.name, Job.name << names
        Job.update(standby=cycle.now, source=source, next_due=None).where(*theirs).execute()
