"""Checks the references between definitions: that each queue, channel and job exists, with no cycle."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from tsbridge.errors import InvalidInput
from tsbridge.jobs import pairs
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.jobs_file import Document, Problem, needs
from tsbridge.text import unknown

DEEPEST_NESTING = 20
MOST_STEPS = 100_000  # in one run, with those of nested chains
MOST_SUGGESTIONS = 20  # each one compares a name with all the others
TOO_LARGE = f"chains may nest {DEEPEST_NESTING} deep, and have {MOST_STEPS:,} steps in all"


@dataclass(frozen=True)
class _Size:
    steps: int = 0
    depth: int = 0


def examine(document: Document) -> list[Problem]:
    """All that the jobs name must exist, and no job may contain itself or come after itself."""
    problems: list[Problem] = []
    for name, job in document.jobs.items():
        for section, needed in dict.fromkeys(needs(job)):
            known = document.entries(section)
            if needed in known:
                continue
            cause = unknown(section.noun, needed, known if len(problems) < MOST_SUGGESTIONS else ())
            problems.append(Problem(f"jobs.{name}: {cause}", name))
        for step_name, step in job.steps.items():
            its_job = document.jobs.get(step.job or "")
            if step.for_each and its_job and its_job.for_each:
                problems.append(Problem(f"jobs.{name}.steps.{step_name}: its job has a `for_each` of its own", name))
    try:
        TopologicalSorter({name: job.after for name, job in document.jobs.items() if job.after}).prepare()
    except CycleError as error:
        circle = error.args[1]
        problems.append(Problem(f"jobs.{circle[0]}.after: a cycle: {' -> '.join(circle)}", circle[0]))
    sizes: dict[str, _Size] = {}
    for name in document.jobs:
        try:
            _size(name, document.jobs, (), sizes)
        except InvalidInput as error:
            return [*problems, Problem(f"jobs.{name}: {error}", name)]
    return problems


def swaps(jobs: Mapping[str, Definition], now: float) -> dict[tuple[str, str], str]:
    """For each job and one that it comes after: the refusal, if a clock change reverses their order."""
    found = {}
    for name, job in jobs.items():
        for other in filter(None, (_first_leader(each, jobs) for each in job.after)):
            with suppress(InvalidInput):  # a zone has left the system, which the tick reports
                if cause := pairs.swap(name, job, other, jobs[other], now):
                    found[name, other] = cause
    return found


def _first_leader(name: str | None, jobs: Mapping[str, Definition]) -> str | None:
    """The job itself, or for a follower the one with which its line begins. None if that line is broken or a cycle."""
    for _ in jobs:
        if name is None or name not in jobs:
            break
        if not jobs[name].follows:
            return name
        name = jobs[name].follows
    return None


def _size(name: str, jobs: Mapping[str, Definition], path: tuple[str, ...], sizes: dict[str, _Size]) -> _Size:
    """How many steps a run of the job has in all, and how deeply they nest."""
    if name in path:
        raise InvalidInput(f"a chain cannot contain itself: {' -> '.join((*path, name))}")
    if name in sizes:
        return sizes[name]
    if name not in jobs or not jobs[name].is_chain:
        return _Size()
    if len(path) >= DEEPEST_NESTING:
        raise InvalidInput(TOO_LARGE)
    steps = jobs[name].steps.values()
    inner = [_size(step.job, jobs, (*path, name), sizes) for step in steps if step.job]
    size = _Size(
        steps=len(steps) + sum(each.steps for each in inner),
        depth=1 + max((each.depth for each in inner), default=0),
    )
    if size.depth > DEEPEST_NESTING or size.steps > MOST_STEPS:
        raise InvalidInput(TOO_LARGE)
    sizes[name] = size
    return size
