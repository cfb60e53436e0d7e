"""Converts one line of a crontab to a job's keys."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tsbridge.crontab import dates, flock
from tsbridge.crontab import shell as crontab_shell
from tsbridge.crontab.installed import Flavour, InstalledCron
from tsbridge.crontab.naming import PREPARES, WRAPS
from tsbridge.crontab.storage import TICK
from tsbridge.errors import InvalidInput
from tsbridge.jobs import cron, cron_words, values
from tsbridge.jobs.definitions import CRON_QUEUE
from tsbridge.jobs.values import Table
from tsbridge.text import quoted

LONGEST_RANDOM_DELAY = 1440  # cronie's limit, in minutes
# cronie takes a dash before the line to mean that it should not log it.
ENTRY = re.compile(r"-?(?P<cron>@\S++|(?=[*0-9~])(?:\S++[ \t]++){4}\S++)[ \t]*+(?P<rest>.*)")
FIELD_LIKE = re.compile(r"(?:[-*?,/0-9]|sun|mon|tue|wed|thu|fri|sat)++(?:\s|$)", re.IGNORECASE)
USER_LIKE = re.compile(r"[a-z][\w-]*+\s++(?:\S*/s?bin/|(?:cd|test|bash|sh|php|python3?) )")
DISCARDS_OUTPUT = re.compile(
    r"(?:> ?/dev/null 2> ?(?:&1|/dev/null)|2> ?/dev/null 1?> ?/dev/null|&>>? ?/dev/null)(?: #|$)"
)
FINAL_AMPERSAND = re.compile(r"(?<![&>])&(?: ?[0-9]> ?\S+)?(?: #|$)")
BASH_ONLY = re.compile(r"&>|\[\[ |<<<|<\(|\bRANDOM\b|(?:^|[;&|] ?)source ")


@dataclass(frozen=True)
class Reading:
    """Whose crontab is being read, and which cron has been running it."""

    user: str
    home: str
    has_user_column: bool
    cron: InstalledCron


@dataclass(frozen=True)
class CronLine:
    keys: Table
    mails_only_failures: bool
    comment: str  # from its end
    remarks: list[str]


def read_line(line: str, variables: Mapping[str, str], reading: Reading) -> CronLine:
    """`variables` are those set above it. Raises InvalidInput if the line must stay with cron."""
    entry = ENTRY.fullmatch(line)
    if not entry:
        raise InvalidInput("it is neither a variable nor five time fields and a command")
    if TICK.search(entry["rest"]):
        raise InvalidInput("it is the tick, which stays with cron")
    remarks: list[str] = []
    expression, random_minutes = _schedule(" ".join(entry["cron"].split()), remarks)
    options, rest = _options(_without_user(entry["rest"], reading, remarks))
    command, stdin = _split_input(rest, reading.cron.flavour)
    shell = variables.get("SHELL", "/bin/sh")
    remarks.extend(_command_remarks(command, stdin, shell))
    command, comment = crontab_shell.without_comment(command, shell)
    guarded = crontab_shell.split_guard(command, shell)
    if guarded.keeps_guard:
        remarks.append(
            "its test cannot become `only_if` as it stands, so a run that the test stops may count as a failure"
        )
    jitter = random_minutes + random_delay(variables.get("RANDOM_DELAY", ""))
    keys: Table = {
        "cron": expression,
        "tz": _zone_of(variables.get("CRON_TZ", ""), reading.cron.flavour),
        "jitter": f"{jitter}m" if jitter else None,
        "only_if": guarded.only_if,
        "command": guarded.command,
        "stdin": stdin,
        "queue": CRON_QUEUE,
        "shell": None if shell == "/bin/sh" else shell,
    }
    if variables.get("HOME", reading.home) != reading.home:
        keys["cwd"] = variables["HOME"]
    if "s" in options or flock.gives_way(command):
        keys["overlap"] = "skip"  # Its lock did that. Otherwise runs would pile up behind a long one.
    if flock.gives_way(command):
        keys |= _skipped_if_locked(guarded.command, shell, reading.cron, remarks)
    if expression != cron.REBOOT and dates.tests_the_date(command):
        keys |= dates.on_time(expression, jitter)
        remarks.append(dates.REMARK)
    keys["env"] = _environment(variables, reading.cron)
    return CronLine(keys, "n" in options, comment, remarks)


def _skipped_if_locked(command: str, shell: str, installed: InstalledCron, remarks: list[str]) -> Table:
    marked, codes = flock.with_own_codes(command)
    if codes and installed.flock_takes_code and crontab_shell.SHELLS.fullmatch(shell):
        return {"command": marked, "skip_codes": codes}
    remarks.append(flock.REMARK)
    return {}


def _schedule(written: str, remarks: list[str]) -> tuple[str, int]:
    """The expression, and the number of minutes from which cron picks one at random."""
    written, random_minutes = _without_random_minute(written)
    if random_minutes:
        remarks.append("its ~ becomes `jitter`, which picks another minute than cron did")
    if written == cron.REBOOT:
        remarks.append('if what it starts is meant to keep running, add warn_after = "never"')
        return written, 0
    if written.startswith("@") and written != written.lower():
        raise InvalidInput(f"crons disagree on capitals there; write {quoted(written.lower())}")
    with values.at("cron"):
        portable = cron.parse(written).portable
    if portable is None:
        raise InvalidInput(f"cron does not read L, W or # as tsbridge does; to have {quoted(written)}, use `add`")
    if not written.startswith("@") and portable != written.lower():
        raise InvalidInput(f"crons disagree on {quoted(written)}, and yours may never run it; write {quoted(portable)}")
    remarks.extend(cron_words.warnings(written))
    return written, random_minutes


def _without_random_minute(written: str) -> tuple[str, int]:
    if "~" not in written:
        return written, 0
    match = re.fullmatch("([0-9]{0,2})~([0-9]{0,2})( [^~]+)", written)
    if not match:
        raise InvalidInput("only a single ~ in the minute can become `jitter`; write fixed times for the others")
    low, high = int(match[1] or cron.MINUTE.lowest), int(match[2] or cron.MINUTE.highest)
    values.require(low <= high <= cron.MINUTE.highest, "the minutes around its ~ are not a range")
    return f"{low}{match[3]}", high - low + 1


def random_delay(written: str) -> int:
    """In minutes. cronie reads the number at the start, and ignores one that is out of its range."""
    number = re.match("[0-9]{1,9}", written)
    if number and int(number[0]) <= LONGEST_RANDOM_DELAY:
        return int(number[0])
    return 0


def _zone_of(written: str, flavour: Flavour) -> str | None:
    """The `tz` in which cron ran the lines below this value of CRON_TZ."""
    if not written or flavour.ignores_cron_tz:
        return None
    try:
        return values.zone(written)
    except InvalidInput:
        raise InvalidInput(f"CRON_TZ is {quoted(written)}, which is not a time zone; write the zone's name") from None


def _without_user(rest: str, reading: Reading, remarks: list[str]) -> str:
    if FIELD_LIKE.match(rest):
        raise InvalidInput("it seems to have more than five time fields")
    first, after = [*rest.split(maxsplit=1), "", ""][:2]
    if reading.has_user_column:
        if first != reading.user:
            raise InvalidInput(f"it runs as {quoted(first)}, not as {reading.user}; import it as that user")
        return after
    if first in (reading.user, "root", "www-data") and re.match(r"[^-<>|&#]|-[nqs]+\s+\S", after):
        raise InvalidInput(f"it seems to have a user column ({first}); if so, use --system")
    if USER_LIKE.match(rest) and not PREPARES.fullmatch(first) and not WRAPS.fullmatch(first):
        remarks.append(f"if {quoted(first)} is a user and not a program, use --system")
    return rest


def _options(rest: str) -> tuple[str, str]:
    """The letters that other crons take before a command: n mails only failures, q logs nothing, s never overlaps."""
    letters = ""
    while rest.startswith("-"):
        option, rest = [*rest.split(maxsplit=1), ""][:2]
        values.require(re.fullmatch("-[nqs]+", option), f"tsbridge does not know cron's option {quoted(option)}")
        letters += option[1:]
    return letters, rest


def _split_input(text: str, flavour: Flavour) -> tuple[str, str | None]:
    """The command, and its input: what follows the first bare %, in which each further one is a new line."""
    if flavour == Flavour.BUSYBOX:
        return text, None
    command, _, stdin = re.findall(r"^((?:[^\\%]|\\.?)*+)(%?)(.*)", text)[0]
    if flavour == Flavour.UNKNOWN and "\\\\" in command:
        raise InvalidInput(
            "crons disagree on \\\\, and it is not known which is installed; put the command in a script"
        )
    escapes = {"\\%": "%"} if flavour == Flavour.CRONIE else {"\\%": "%", "\\\\": "\\"}
    command = re.sub(r"\\.", lambda match: escapes.get(match[0], match[0]), command)
    stdin = re.sub(r"\\.|%", lambda match: {"%": "\n", "\\%": "%"}.get(match[0], match[0]), stdin)
    if not stdin:
        return command, None
    return command, stdin.removesuffix("\n") + "\n"


def background_warning(command: str) -> str | None:
    """For a command that ends with an &."""
    if FINAL_AMPERSAND.search(command):
        return "the & ends the run at once, so the command's result will be unknown"
    return None


def _command_remarks(command: str, stdin: str | None, shell: str) -> Iterator[str]:
    spaced = " ".join(command.split())
    if DISCARDS_OUTPUT.search(spaced):
        yield "all output goes to /dev/null, which leaves only the exit code to record"
    if warning := background_warning(spaced):
        yield warning
    if stdin is not None:
        yield "a bare % ends the command, even in quotes, and the rest is its input; \\% would keep it"
    if shell == "/bin/sh" and BASH_ONLY.search(command):
        yield "it seems to use bash syntax, but runs under /bin/sh"


def _environment(variables: Mapping[str, str], installed: InstalledCron) -> dict[str, str]:
    """Cron sets HOME, LOGNAME and SHELL itself, over what PAM says, and so does tsbridge."""
    from_pam = {name: value for name, value in installed.variables.items() if name not in ("PATH", "HOME")}
    merged = {"PATH": installed.path, **from_pam, **variables}
    if installed.flavour == Flavour.CRONIE:
        merged.pop("USER", None)  # A crontab cannot change it there.
    return {name: value for name, value in merged.items() if name not in ("SHELL", "LOGNAME")}
