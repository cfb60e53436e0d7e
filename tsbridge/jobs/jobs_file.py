"""Reads and writes the jobs file, and checks what its definitions say of each other."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import tomli_w

from tsbridge.errors import InvalidInput
from tsbridge.jobs import definitions as spec
from tsbridge.jobs.definitions import Spec
from tsbridge.text import unknown

DEEPEST_NESTING = 20
MOST_STEPS = 100_000  # in one run, with those of nested chains


class Problem(NamedTuple):
    job: str | None
    kind: str
    message: str
    fatal: bool = True
    rule: dict[str, str] | None = None  # a rule to add

    def __str__(self) -> str:
        if not self.rule:
            return self.message
        when, do = json.dumps(self.rule["when"]), json.dumps(self.rule["do"])
        return f"{self.message}\n  add as the last rule: {{ when = {when}, do = {do} }}"


def refuse(problems: Iterable[Problem]) -> None:
    if fatal := [str(problem) for problem in problems if problem.fatal]:
        raise InvalidInput("\n".join(fatal))


def parse(text: str, folder: str) -> tuple[Spec, list[Problem]]:
    """The valid part of a file, and the first problem of each definition that is not."""
    import tomllib

    try:
        raw = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else error
        return {}, [Problem(None, "invalid", f"not valid TOML: {cause}")]
    document: Spec = {}
    problems = []
    for section, entries in raw.items():
        apart = isinstance(entries, dict) and section in ("jobs", "queues", "channels")
        for part in [{name: entry} for name, entry in entries.items()] if apart else [entries]:
            try:
                document.setdefault(section, {}).update(spec.table({section: part}, spec.FILE_KEYS)[section])
            except InvalidInput as error:
                problems.append(
                    Problem(next(iter(part)) if apart and section == "jobs" else None, "invalid", str(error))
                )
    document["jobs"] = {name: spec.anchored(job, folder) for name, job in document.get("jobs", {}).items()}
    return document, problems


def render(document: Spec) -> str:
    """A table for each definition, with a line for each key, step and rule."""
    blocks = [("settings", document["settings"])] if document.get("settings") else []
    for section in ("queues", "channels", "jobs"):
        for name, table in document.get(section, {}).items():
            blocks.append((f"{section}.{_key(name)}", {key: value for key, value in table.items() if key != "steps"}))
            blocks += [(f"{section}.{_key(name)}.steps", table["steps"])] if "steps" in table else []
    return "\n".join(f"[{title}]\n" + "".join(f"{_pair(*item)}\n" for item in table.items()) for title, table in blocks)


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _pair(key: str, value: Any) -> str:
    return f"{_key(key)} = {_inline(value)}"


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pair(*item) for item in value.items())} }}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + "".join(f"  {_inline(item)},\n" for item in value) + "]"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"": value}).removeprefix('"" = ').removesuffix("\n")


def needs(job: Spec) -> Iterator[tuple[str, str]]:
    """The queues, channels and jobs that a job names, as (section, name)."""
    yield from (("channels", name) for name in job.get("channels", []))
    for part in (job, *job.get("steps", {}).values()):
        yield from ((section, part[key]) for key, section in (("queue", "queues"), ("job", "jobs")) if key in part)


def references(jobs: Mapping[str, Spec], queues: Collection[str], channels: Collection[str]) -> list[Problem]:
    """Check that all that one host's jobs name exists, and that no chain contains itself."""
    known = {"queues": {"default", *queues}, "channels": channels, "jobs": jobs}
    problems = [
        Problem(name, "invalid", f"jobs.{name}: {unknown(section[:-1], needed, known[section])}")
        for name, job in jobs.items()
        for section, needed in dict.fromkeys(needs(job))
        if needed not in known[section]
    ]
    sizes: dict[str, tuple[int, int]] = {}
    for name in jobs:
        try:
            _size(name, jobs, (), sizes)
        except InvalidInput as error:
            return [*problems, Problem(name, "invalid", f"jobs.{name}: {error}")]
    return problems


def _size(
    name: str, jobs: Mapping[str, Spec], path: tuple[str, ...], sizes: dict[str, tuple[int, int]]
) -> tuple[int, int]:
    """How many steps a run of the job has in all, and how deeply they nest."""
    if name in path:
        raise InvalidInput(f"a chain cannot contain itself: {' -> '.join((*path, name))}")
    if name not in sizes and len(path) <= DEEPEST_NESTING:
        steps = jobs.get(name, {}).get("steps", {}).values()
        inner = [_size(step["job"], jobs, (*path, name), sizes) for step in steps if "job" in step]
        sizes[name] = len(steps) + sum(count for count, _ in inner), bool(steps) + max((d for _, d in inner), default=0)
    if name not in sizes or sizes[name][1] > DEEPEST_NESTING or sizes[name][0] > MOST_STEPS:
        raise InvalidInput(f"chains may nest {DEEPEST_NESTING} deep, and have {MOST_STEPS:,} steps in all")
    return sizes[name]


def proofs(jobs: Mapping[str, Spec]) -> list[Problem]:
    """Parse each chain's rules, and look for stalls and slips."""
    problems = []
    for name, job in jobs.items():
        if "steps" not in job:
            continue
        from tsbridge.chains import rules as language
        from tsbridge.chains.prover import prove

        try:
            chain = language.parse(list(job["steps"]), [(rule["when"], rule["do"]) for rule in job["rules"]])
        except InvalidInput as error:
            problems.append(Problem(name, "invalid", f"jobs.{name}: {error}"))
            continue
        for finding in prove.examine(
            chain, frozenset(step for step, value in job["steps"].items() if value.get("skip"))
        ):
            fatal = finding.kind in ("can_stall", "not_proved") and not job.get("allow_stall")
            lead = "can stall: " if finding.kind == "can_stall" else ""
            rule = {"when": finding.rule[0], "do": finding.rule[1]} if finding.rule else None
            problems.append(Problem(name, finding.kind, f"jobs.{name}: {lead}{finding.message}", fatal, rule))
    return problems
