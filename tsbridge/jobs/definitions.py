"""Definitions of jobs, steps, queues and channels: their keys, their defaults, and what makes them valid.

A definition is a plain dictionary, stored as it was written, so that `export` gives back what `apply` took.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC
from typing import Any

from tsbridge.errors import InvalidInput, NotFound
from tsbridge.text import printable, quoted, seconds, unknown, zone

Spec = dict[str, Any]
Check = Callable[[Any], Any]

DEFAULTS: Spec = {
    "queue": "default",
    "priority": 0,
    "shell": "/bin/sh",
    "grace": "10s",
    "overlap": "queue",
    "catch_up": "latest",
    "retries": 0,
    "retry_delay": "30s",
    "alert": "failure",
    "alert_after": 1,
    "slots": 1,
    "engine": "ts",
    "keep_logs": "30d",
}
INHERITED = ("queue", "priority", "cwd", "env", "env_file", "shell", "grace", "tz")  # from a chain to its steps
LONGEST_TEXT = 100_000
HIDDEN = "<secret>"  # stands for a URL in `export`; `apply` keeps the stored one


def get(spec: Mapping[str, Any], key: str) -> Any:
    return spec.get(key, DEFAULTS.get(key))


def duration(spec: Mapping[str, Any], key: str) -> float | None:
    return None if get(spec, key) is None else seconds(get(spec, key))


def command_line(spec: Mapping[str, Any]) -> str:
    import shlex

    command = spec.get("command", "")
    return printable(command if isinstance(command, str) else shlex.join(command))


class Misplaced(InvalidInput):
    """Bad input, with the path of keys that leads to it."""

    def __init__(self, path: tuple[str, ...], cause: str) -> None:
        super().__init__(f"{'.'.join(path)}: {cause}")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[Any, ...]:
        return Misplaced, (self.path, self.cause)


@contextmanager
def at(*path: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        inner, cause = (error.path, error.cause) if isinstance(error, Misplaced) else ((), str(error))
        raise Misplaced((*(printable(key[:80]) for key in path), *inner), cause) from None


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidInput(message)


def _string(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    _require(isinstance(value, str), f"must be text in quotes, not {type(value).__name__}")
    _require("\0" not in value, "must not contain a NUL character")
    _require(len(value) <= LONGEST_TEXT, f"is longer than the limit of {LONGEST_TEXT:,} characters")
    _require(value.isascii() or not re.search("[\ud800-\udc7f\udd00-\udfff]", value), "is not valid Unicode")
    return str(value)


def _text(value: Any) -> str:
    _require((value := _string(value)).strip(), "must not be empty")
    return str(value)


def _flag(value: Any) -> bool:
    _require(isinstance(value, bool), "must be true or false")
    return bool(value)


def _integer(low: int, high: int) -> Check:
    def check(value: Any) -> Any:
        _require(type(value) is int and low <= value <= high, f"must be a whole number from {low} to {high}")
        return value

    return check


def _choice(*choices: str) -> Check:
    def check(value: Any) -> str:
        _require(_string(value).strip().lower() in choices, f"{quoted(value)} must be one of: {', '.join(choices)}")
        return str(value.strip().lower())

    return check


def _matching(pattern: str, message: str, secret: bool = False) -> Check:
    def check(value: Any) -> Any:
        _require(re.fullmatch(pattern, _string(value), re.ASCII), message if secret else f"{quoted(value)} {message}")
        return value

    return check


def _delay(value: Any) -> str:
    _require(isinstance(value, str), 'must be a duration in quotes, like "90s", "15m" or "1h30m"')
    seconds(value)
    return str(value)


def _limit(value: Any) -> str:
    _require(seconds(_delay(value)) > 0, "must be longer than 0s")
    return str(value)


def _list(item: Check, most: int = 10_000) -> Check:
    def check(value: Any) -> list[Any]:
        _require(isinstance(value, list | tuple), "must be a list in square brackets")
        _require(len(value) <= most, f"has more than the limit of {most:,} entries")
        result = []
        for number, entry in enumerate(value, 1):
            with at(str(number)):
                result.append(item(entry))
        return result

    return check


def _named(name: Check, item: Check) -> Check:
    def check(value: Any) -> Spec:
        _require(isinstance(value, Mapping), "must be a table")
        result = {}
        for key, entry in value.items():
            name(key)
            with at(key):
                result[key] = item(entry)
        return result

    return check


def table(value: Any, keys: Mapping[str, Check]) -> Spec:
    """Check a table's keys and values. A value of None means that the key was not given."""
    _require(isinstance(value, Mapping), "must be a table")
    result = {}
    for key, entry in value.items():
        if key not in keys:
            raise InvalidInput(unknown("key", key, keys))
        if entry is not None:
            with at(key):
                result[key] = keys[key](entry)
    return result


def _one_of(spec: Spec, *keys: str) -> None:
    _require(sum(key in spec for key in keys) == 1, f"needs exactly one of: {', '.join(keys)}")


def command(value: Any) -> str | list[str]:
    if not isinstance(value, list | tuple):
        return _text(value)
    words: list[str] = _list(_string)(value)
    _require(words and words[0], "must not be empty")
    return words


def _cron(value: Any) -> str:
    from tsbridge.jobs import cron

    cron.Schedule(_text(value), UTC)
    return str(value)


def _zone(value: Any) -> str:
    return str(zone(_text(value)))


def _variable(value: Any) -> str:
    return str(value) if type(value) is int else _string(value)


def _rule(value: Any) -> Spec:
    rule = table(value, {"when": _text, "do": _text})
    _require(len(rule) == 2, "needs both `when` and `do`")
    return rule


def _step(value: Any) -> Spec:
    step = table(value if isinstance(value, Mapping) else {"command": value}, STEP_KEYS)
    _one_of(step, "command", "job")
    return step


job_name = _matching(r"(?!\d+$)\w[\w.-]{0,63}", "is not a name: use up to 64 letters, digits, _ . -, not digits alone")
short_name = _matching(r"\w[\w-]{0,31}", "is not a name: use up to 32 letters, digits, _ and -")
host_name = _matching(r"\w[\w.-]{0,99}", "is not a host name")
variables = _named(_matching(r"[^=\s]+", "is not the name of a variable"), _variable)

COMMAND_KEYS: dict[str, Check] = {
    "command": command,
    "queue": short_name,
    "priority": _integer(-1_000_000, 1_000_000),
    "cwd": _text,
    "env": variables,
    "env_file": _text,
    "shell": _text,
    "stdin": _string,
    "timeout": _limit,
    "grace": _delay,
    "retries": _integer(0, 1000),
    "retry_delay": _delay,
}
STEP_KEYS = COMMAND_KEYS | {"job": job_name, "skip": _flag}
ONE_OFF_KEYS = COMMAND_KEYS | {
    "deadline": _limit,
    "alert": _choice("failure", "always", "output", "never"),
    "channels": _list(short_name),
    "host": host_name,
}
JOB_KEYS = ONE_OFF_KEYS | {
    "cron": _cron,
    "tz": _zone,
    "overlap": _choice("queue", "merge", "skip", "allow"),
    "catch_up": _choice("latest", "all", "none"),
    "alert_after": _integer(1, 1_000_000),
    "steps": _named(_text, _step),
    "rules": _list(_rule),
    "allow_stall": _flag,
}


def job(value: Any) -> Spec:
    spec = table(value, JOB_KEYS)
    _one_of(spec, "command", "steps")
    _require(("rules" in spec) == ("steps" in spec), "a chain needs both `steps` and `rules`")
    _require("stdin" not in spec or "command" in spec, "`stdin` belongs on a step, not on the chain")
    _require(not re.search("[\udc80-\udcff]", json.dumps(spec, ensure_ascii=False)), "it has bytes that are not UTF-8")
    return spec


def queue(value: Any) -> Spec:
    spec = table(value, {"slots": _integer(1, 10_000), "engine": _choice("ts", "slurm"), "sbatch": _list(_option)})
    if get(spec, "engine") == "ts":
        _require(get(spec, "slots") <= 500, "ts cannot serve more than 500 slots")
        _require("sbatch" not in spec, '`sbatch` needs engine = "slurm"')
    return spec


def channel(value: Any) -> Spec:
    url = _matching(rf"{HIDDEN}|[\w+.-]+://[^\r\n]+", "must be an Apprise URL, like ntfy://topic", secret=True)
    mail = _matching(
        r"[\w.+=%'/@-]+( *, *[\w.+=%'/@-]+)*", "must be a mail address, or several with commas between", secret=True
    )
    spec = table(value, {"mail": mail, "command": command, "url": url})
    _one_of(spec, "mail", "command", "url")
    return spec


def settings(value: Any) -> Spec:
    url = _matching(rf"{HIDDEN}|https?://[!-~]+", "must be an http or https URL", secret=True)
    return table(value, {"heartbeat": url, "keep_logs": _limit, "keep_history": _limit})


_option = _matching(
    r"(?!--(array|wrap|wait|test-only|clusters?)\b(?!-)|-[aWM])-.+",
    "must be one sbatch option with its value, like --partition=batch, and not --array, --wrap, --wait or --clusters",
)
FILE_KEYS = {
    "settings": settings,
    "queues": _named(short_name, queue),
    "channels": _named(short_name, channel),
    "jobs": _named(job_name, job),
}


def anchored(spec: Spec, folder: str) -> Spec:
    """Make `cwd` and `env_file` absolute, so that they mean the same whoever starts the job."""
    paths = {key: os.path.join(folder, os.path.expanduser(spec[key])) for key in ("cwd", "env_file") if key in spec}
    steps = {"steps": {name: anchored(step, folder) for name, step in spec["steps"].items()}} if "steps" in spec else {}
    return spec | {key: os.path.abspath(path) for key, path in paths.items()} | steps


def step_name(chain: Spec, name: str) -> str:
    """As the chain spells it: the names of steps ignore case."""
    names = {step.lower(): step for step in chain.get("steps", {})}
    if str(name).lower() not in names:
        raise NotFound(unknown("step", str(name), names.values()))
    return str(names[name.lower()])


def step_of(chain: Spec, step: Spec, jobs: Mapping[str, Spec]) -> Spec:
    """What a step runs: its own keys over its job's, or else over the chain's."""
    base = jobs[step["job"]] if "job" in step else {key: chain[key] for key in INHERITED if key in chain}
    merged = base | step | {"env": base.get("env", {}) | step.get("env", {})}
    merged.pop("deadline", None)
    return merged | {"jobs": jobs} if "steps" in merged else merged
