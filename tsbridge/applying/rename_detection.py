"""Detects a job that a file has renamed, and that would run under both names."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping

from tsbridge.applying.stored import stored
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.jobs_file import Document, Problem

SCHEDULE = ("cron", "every", "starts", "ends", "not_on", "tz")
WORK = ("command", "only_if", "shell", "for_each", "job", "stdin", "cwd", "env", "env_file", "params")


def problems(me: str, document: Document, prune: bool) -> list[Problem]:
    scheduled: dict[str, dict[str, Definition]] = defaultdict(dict)
    for name, job in document.jobs.items():
        if job.has_schedule:
            scheduled[job.host or me][name] = job
    found = []
    for host, jobs in scheduled.items():
        existing = stored(host).jobs
        for old, new in _renamed(existing, jobs, document):
            can_be_pruned = host == me and existing[old].project == document.project
            if prune and can_be_pruned:
                continue
            remedy = f"run `tsbridge rename {old} {new}` first, or `tsbridge remove {old}`"
            if can_be_pruned:
                remedy += "; or use --prune, which renames a job if nothing else about it has changed"
            message = (
                f"jobs.{new}: it does the same at the same times as {old}, which the file lacks, "
                f"so both would run; {remedy}"
            )
            found.append(Problem(message, new))
    return found


def _renamed(
    existing: Mapping[str, Definition], scheduled: Mapping[str, Definition], document: Document
) -> Iterator[tuple[str, str]]:
    """Each old name, with its new one."""
    ours = {name: job for name, job in existing.items() if job.project in (None, document.project)}
    lacked = {_identity(job): name for name, job in ours.items() if job.enabled and name not in document.jobs}
    for name, job in scheduled.items():
        if name not in existing and (old := lacked.get(_identity(job))):
            yield old, name


def _identity(job: Definition) -> str:
    schedule = [getattr(job, key) for key in SCHEDULE]
    work = [[getattr(part, key) for key in WORK] for part in (job, *job.steps.values())]
    return json.dumps([schedule, work], sort_keys=True)
