"""Detects the jobs that a file has renamed, and rewrites the definitions that refer to a renamed job."""

import json
from collections import defaultdict
from collections.abc import Mapping

from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.jobs_file import Section, needs


def renames(gone: Mapping[str, Definition], come: Mapping[str, Definition]) -> dict[str, str]:
    """The new name of each job that has gone, if it and just one of those that have come differ only in names."""
    found: dict[str, str] = {}
    new_names = _names_by_definition(come)
    while gone:
        alike = [(olds, new_names.get(text, [])) for text, olds in _names_by_definition(gone).items()]
        pairs = {olds[0]: news[0] for olds, news in alike if len(olds) == len(news) == 1}
        found |= pairs
        # A job that names one of these may now turn out to be renamed too.
        gone = {name: _following(job, pairs) for name, job in gone.items() if pairs and name not in pairs}
    return found


def _names_by_definition(jobs: Mapping[str, Definition]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, job in jobs.items():
        names[json.dumps(job.written, sort_keys=True)].append(name)
    return names


def _following(job: Definition, pairs: Mapping[str, str]) -> Definition:
    for section, name in list(needs(job)):
        if section == Section.JOBS and name in pairs:
            job = renamed_in(job, name, pairs[name])
    return job


def renamed_in(job: Definition, old: str, new: str) -> Definition:
    return renamed_after(renamed_inside(job, old, new), old, new)


def renamed_after(job: Definition, old: str, new: str) -> Definition:
    if old not in job.after:
        return job
    names = [new if name == old else name for name in job.after]
    return job.with_keys(after=new if isinstance(job.written["after"], str) else names)


def renamed_inside(definition: Definition, old: str, new: str) -> Definition:
    changes: dict[str, object] = {}
    if definition.job == old:
        changes["job"] = new
    if definition.steps:
        changes["steps"] = {name: renamed_inside(step, old, new).written for name, step in definition.steps.items()}
    if definition.jobs:
        inner = {name: renamed_inside(job, old, new).written for name, job in definition.jobs.items()}
        if old in inner:
            inner[new] = inner.pop(old)
        changes["jobs"] = inner
    return definition.with_keys(**changes) if changes else definition
