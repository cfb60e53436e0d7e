"""Keeps projects apart: only a project's own jobs file may replace or prune its definitions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from tsbridge.jobs.channels import Settings
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.jobs_file import Document, Problem
from tsbridge.jobs.keys import Written

W = TypeVar("W", bound=Written)
TO_CHANGE = (
    "to change what you share, take it out of that project's file and apply that with --prune, "
    "then apply this file, and then put the new definition in that one"
)


def left_by_prune(stored: Document, project: str | None) -> Document:
    """What is stored, less all that is only this project's. Without a project, less all that is no project's."""

    def left(tables: Mapping[str, W]) -> dict[str, W]:
        own = {project} if project else set()
        return {name: _of(each.projects - own, each) for name, each in tables.items() if each.projects != own}

    settings = left({"": stored.settings}).get("", Settings())
    return Document(settings, left(stored.queues), left(stored.channels), left(stored.jobs))


def claimed(file: Document, stored: Document, problems: list[Problem]) -> Document:
    """Projects that define a queue, a channel or the settings alike share them."""

    def claim(place: str, new: W, old: Written | None) -> W:
        others = old.projects - new.projects if old else set()
        if old is None or not others:
            return new
        if _of(set(), old).written != _of(set(), new).written:
            remedy = TO_CHANGE if new.projects & old.projects else "define it alike, or leave it out of this file"
            problems.append(Problem(f"{place}: the project {min(others)} has defined it differently; {remedy}"))
        return _of(new.projects | others, new)

    return replace(
        file,
        settings=claim("settings", file.settings, stored.settings) if file.settings.written else file.settings,
        queues={name: claim(f"queues.{name}", new, stored.queues.get(name)) for name, new in file.queues.items()},
        channels={
            name: claim(f"channels.{name}", new, stored.channels.get(name)) for name, new in file.channels.items()
        },
    )


def taken_jobs(file: Mapping[str, Definition], stored: Mapping[str, Definition]) -> list[Problem]:
    """A job is never shared."""
    problems = []
    for name, new in file.items():
        owner = stored[name].project if name in stored else None
        if owner not in (None, new.project):
            move = f"--project {new.project}" if new.project else "--unset project"
            advice = f"give this one another name, or move it here with `tsbridge set {name} {move}`"
            problems.append(Problem(f"jobs.{name}: it belongs to the project {owner}; {advice}", name))
    return problems


def _of(projects: set[str], table: W) -> W:
    return table.with_keys(project=sorted(projects) if len(projects) > 1 else min(projects, default=None))
