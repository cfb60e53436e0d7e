"""The options of sbatch that a queue gives, read as sbatch reads them."""

import math
import re
from collections.abc import Sequence

from tsbridge.errors import InvalidInput
from tsbridge.jobs import values

_OURS = "tsbridge sets that itself"
_NO_JOB = "sbatch would submit no job"
_USE_ENV = "commands do not get sbatch's variables; set them with the job's `env`"
_ONE_CLUSTER = "tsbridge follows jobs only on the cluster of its SLURM_CONF"
_SAME_USER = "the worker must run as the owner of the home"
REFUSED = {
    "array": "each run must be one job",
    "wrap": "the command comes from the run",
    "wait": "sbatch must return at once",
    "quiet": "sbatch must print the job's id",
    "input": "give a command its input with the job's `stdin`",
    "chdir": "give a command its directory with the job's `cwd`",
    "requeue": "a requeued job would not run its command again; use the job's `retries`",
    "clusters": _ONE_CLUSTER,
    "export-file": _USE_ENV,
    "get-user-env": _USE_ENV,
    **dict.fromkeys(("uid", "gid"), _SAME_USER),
    **dict.fromkeys(("job-name", "output", "error", "open-mode"), _OURS),
    **dict.fromkeys(("test-only", "help", "usage", "version"), _NO_JOB),
}
READ = ("export", "signal", "time", "time-min", "deadline")
LETTERS = {
    "a": "array",
    "D": "chdir",
    "e": "error",
    "h": "help",
    "i": "input",
    "J": "job-name",
    "M": "clusters",
    "o": "output",
    "Q": "quiet",
    "t": "time",
    "V": "version",
    "W": "wait",
}
HARMLESS_SWITCHES = "HOsv"  # these take no value, so another letter may follow them

# What the worker passes on to its command, with the numbers that Linux gives them.
PASSED_SIGNALS = {"QUIT": "3", "USR1": "10", "USR2": "12", "ALRM": "14", "URG": "23", "XCPU": "24"}
_SIGNAL = re.compile(r"(?:(?P<to>[BR]+):)?(?:SIG)?(?P<name>\w+)(?:@(?P<before>\d{1,5}))?", re.IGNORECASE | re.ASCII)
_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", re.ASCII)
_SHAPE = values.matching(
    r"--[a-z][a-z0-9-]*(=.*)?|-[A-Za-z](\S.*)?", "must be one sbatch option with its value, like --partition=batch"
)


def split(option: str) -> tuple[str, str]:
    """The option's name and its value. sbatch takes any beginning of a name, so those that matter are spelt out."""
    if not option.startswith("--"):
        rest = option[1:].lstrip(HARMLESS_SWITCHES)
        return LETTERS.get(rest[:1], option[:2]), rest[1:]
    name, _, value = option[2:].partition("=")
    return next((full for full in (*READ, *REFUSED) if full.startswith(name)), name), value


def check_option(value: object) -> str:
    option = str(_SHAPE(value))
    name, given = split(option)
    if name in REFUSED:
        raise InvalidInput(f"sbatch's --{name} cannot be used: {REFUSED[name]}")
    if name == "export":
        values.variables(_assignments(given))
    if name == "signal":
        _check_signal(given)
    return option


def exported(options: Sequence[str]) -> dict[str, str]:
    """The variables that --export sets."""
    return _assignments(dict(map(split, options)).get("export", "ALL"))


def _assignments(given: str) -> dict[str, str]:
    """A name without a value would take that of sbatch's caller, which is the tick and not the user."""
    found = {}
    for item in given.split(","):
        if item.upper() in ("ALL", "NONE", "NIL"):
            continue
        name, equals, value = item.partition("=")
        is_plain = bool(equals) and "'" not in value and '"' not in value
        values.require(is_plain, "sbatch's --export takes only NAME=value, without quotes; use the job's `env`")
        found[name] = value
    return found


def _check_signal(given: str) -> None:
    match = _SIGNAL.fullmatch(given)
    values.require(match is not None, "sbatch's --signal must read like --signal=B:USR1@120")
    if match and "B" in (match["to"] or "").upper():
        known = {"TERM", "15", *PASSED_SIGNALS, *PASSED_SIGNALS.values()}
        message = f"with B:, sbatch's --signal must be one of {', '.join(PASSED_SIGNALS)} and TERM"
        values.require(match["name"].upper() in known, message)


def undisturbed_for(options: Sequence[str]) -> float | None:
    """The seconds that a job surely runs before Slurm warns or stops it. None if only the cluster knows."""
    given = dict(map(split, options))
    limit = _seconds(given.get("time-min") or given.get("time", ""))
    if limit is None or "deadline" in given:
        return None
    if warning := _SIGNAL.fullmatch(given.get("signal", "")):
        return limit - int(warning["before"] or 60) - 60  # Slurm may send it up to a minute early
    return limit


def _seconds(text: str) -> float | None:
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Zero means no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return math.inf
    match = _TIME.fullmatch(text)
    if not match:
        return None
    days, numbers = match[1], [int(number) for number in match[2].split(":")]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    total = 86400 * int(days or 0) + sum(unit * number for unit, number in zip(units, numbers, strict=False))
    return total or math.inf
