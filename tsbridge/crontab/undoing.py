"""Undoes an import: restores the crontab's lines, and removes their jobs."""

from collections.abc import Callable, Hashable, Iterable, Mapping

from tsbridge import sizes
from tsbridge.applying import loading
from tsbridge.applying.plan import plan
from tsbridge.applying.stored import stored
from tsbridge.crontab import moving, storage
from tsbridge.crontab.moving import Moved, MovedLine, essence
from tsbridge.crontab.storage import lines
from tsbridge.crontab.syntax import MOVED
from tsbridge.db.holds import Holds
from tsbridge.db.models import Host, Job
from tsbridge.home import Home
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.jobs_file import Document, refuse
from tsbridge.scheduler.context import changing
from tsbridge.scheduler.triggers import due

SECONDS_TO_PREPARE = 3
# How a line finds its job. The name alone comes last, since it may have passed to another job.
MATCHES: list[Callable[[str, str | None], Hashable]] = [
    lambda name, work: (name, work),
    lambda name, work: work,
    lambda name, work: name,
]


def undo(home: Home, host: Host, source: str | None, system: bool) -> Moved:
    """Have the jobs stand by, take the marks off their lines in one write, and then remove the jobs."""
    moving.take_over(home, host)
    with home.lock(moving.LOCK):
        text = storage.read(source)
        jobs = stored(host.name).jobs
        marks = {number: mark["name"] for number, line in enumerate(lines(text), 1) if (mark := MOVED.match(line))}
        unmarked = moving.convert(_without_marks(text, marks), system, {})
        said = {entry.line: essence(entry.job) for entry in unmarked.entries}
        names = _jobs_of_lines(marks, said, {name: essence(job) for name, job in jobs.items()})
        returned = [MovedLine(line, name) for line, name in sorted(names.items())]
        notes = [
            f"line {line}: {note}"
            for line, marked in marks.items()
            if (note := _note(marked, said.get(line), names.get(line), jobs))
        ]
        notes += _of_paused(host, returned, home.now())
        left_over = moving.left_over_from(host, source)
        removal = Document(removed_jobs=tuple({*left_over, *names.values()}))
        refuse(plan(host.name, removal, home.now()).problems)
        backup = None
        if returned:
            backup = moving.back_up(home, text)
            restored = _without_marks(text, names)
            moving.remember_lines(home, host, restored, returned)
            moving.wait_for_safe_second(home, SECONDS_TO_PREPARE)
            _stand_by(home, host, source, list(names.values()))
            moving.replace_text(source, text, restored)
        loading.load(home, host, removal, keep_runs=True)
    notes += [f"the job {name} stood by for a line that cron has, and was removed" for name in sorted(left_over)]
    return Moved(returned, notes, backup)


def _without_marks(text: str, numbers: Iterable[int]) -> str:
    edited = lines(text)
    for number in numbers:
        edited[number - 1] = MOVED.sub("", edited[number - 1], count=1)
    return "".join(edited)


def _jobs_of_lines(marks: dict[int, str], said: dict[int, str], essences: dict[str, str]) -> dict[int, str]:
    names: dict[int, str] = {}
    for by in MATCHES:
        taken = set(names.values())
        of_lines = {line: by(name, said.get(line)) for line, name in marks.items() if line not in names}
        of_jobs = {name: by(name, work) for name, work in essences.items() if name not in taken}
        names |= moving.pair_up(of_lines, of_jobs)
    return names


def _note(marked: str, said: str | None, name: str | None, jobs: Mapping[str, Definition]) -> str | None:
    """`marked` is the name in a line's mark, `said` the essence of the line, and `name` its job."""
    if name is None:
        return f"there is no job {marked} any more, so the line stays a comment; delete its mark to have it back"
    if not jobs[name].enabled:
        return f"the job {name} was disabled, but cron will run its line"
    if said != essence(jobs[name]):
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
        while due.make_due_runs(cycle, sizes.DUE_JOBS_AT_ONCE, broken):
            pass
        theirs = Job.host == host.name, Job.name << names
        Job.update(standby=cycle.now, source=source, next_due=None).where(*theirs).execute()
