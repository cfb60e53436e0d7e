"""Reads a crontab as Debian's cron does, and says the same in jobs."""

import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from tsbridge.errors import InvalidInput
from tsbridge.jobs import definitions as spec
from tsbridge.jobs.definitions import Spec
from tsbridge.text import printable, quoted

QUEUE = "cron"
CRON_PATH = "/usr/bin:/bin"
MOST_LINES = 10_000  # cron's own limit
MOVED = re.compile(r"# \[tsbridge (?P<name>\S+), moved (?P<at>\S+)\] ")
TICK = re.compile(r"\btsbridge'? tick\b")
VARIABLE = re.compile(r"""(?P<name>[^\s='"]++|'[^'=]++'|"[^"=]++")[ \t]*+=[ \t]*+(?P<value>.*)""")
ENTRY = re.compile(r"(?P<cron>@\S++|(?=[*0-9])(?:\S++[ \t]++){4}\S++)[ \t]*+(?P<rest>.*)")
FIELD_LIKE = re.compile(r"(?:[-*?,/0-9]|sun|mon|tue|wed|thu|fri|sat)++(?:\s|$)", re.IGNORECASE)
USER_LIKE = re.compile(r"[a-z][\w-]*+\s++(?:\S*/s?bin/|(?:cd|test|bash|sh|php|python3?) )")
SUSPECT = {
    r"(?:> ?/dev/null 2> ?(?:&1|/dev/null)|2> ?/dev/null 1?> ?/dev/null|&>>? ?/dev/null)(?: #|$)": (
        "all output goes to /dev/null, which leaves only the exit code to record"
    ),
    r"(?<![&>])&(?: ?[0-9]> ?\S+)?(?: #|$)": "the & ends the run at once, so the command's result will be unknown",
}
BASH_ONLY = re.compile(r"&>|\[\[ |<<<|<\(|\bRANDOM\b|(?:^|[;&|] ?)source ")
# For names: a command that only prepares or tests, and a program that runs the one after it.
PREPARES = re.compile(r"cd|test|sleep|source|export|set|umask|command|which|pgrep|for|\[\[?|\.")
WRAPS = re.compile(
    r"if|then|do|sudo|env|exec|time|nice|ionice|nohup|timeout|flock|chronic|run-one|bundle"
    r"|(?:ba|da|z)?sh|php[\d.]*|python[\d.]*|perl|ruby|node"
)
HEADER = """\
# Each job runs as cron ran it and mails its output as cron did, with two differences: it does not overlap itself
# (`overlap`), and it runs once after downtime (`catch_up`). The queue has a slot for every job.
"""


class Entry(NamedTuple):
    line: int
    name: str
    job: Spec
    comments: list[str]


class Converted(NamedTuple):
    entries: list[Entry]
    channels: dict[str, Spec]
    notes: list[str]
    last_comments: list[str]

    def document(self, other_jobs: int = 0) -> Spec:
        queues = {QUEUE: {"slots": min(len(self.entries) + other_jobs, 500)}} if self.entries else {}
        return {"queues": queues, "channels": self.channels, "jobs": {entry.name: entry.job for entry in self.entries}}

    def render(self) -> str:
        from tsbridge.jobs.jobs_file import render

        def comments(lines: list[str]) -> str:
            return "".join(printable(line, keep="\t") + "\n" for line in lines)

        blocks = [HEADER, render(self.document() | {"jobs": {}})] if self.entries else []
        blocks += [comments(entry.comments) + render({"jobs": {entry.name: entry.job}}) for entry in self.entries]
        return "\n".join(filter(None, [*blocks, comments(self.last_comments)]))


def lines(text: str) -> list[str]:
    """With their ends, so that they join up to the same text."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def clean(line: str) -> str:
    return line.lstrip("\ufeff").strip(" \t\r\n")


def convert(text: str, user: str, home: str, system: bool = False, taken: Collection[str] = ()) -> Converted:
    """`taken` has the names that are not to be given to a job."""
    if len(all_lines := lines(text.rstrip(" \t\r\n"))) > MOST_LINES:
        raise InvalidInput(f"a crontab may have {MOST_LINES:,} lines")
    env: dict[str, str] = {}
    channels: dict[str, Spec] = {}
    notes: dict[str, list[str]] = {}  # the lines that each remark is about
    comments: list[str] = []
    entries = []
    for number, line in enumerate(map(clean, all_lines), 1):
        if not line or line.startswith("#"):
            if (line or any(comments[-1:])) and not MOVED.match(line):  # one blank line after a comment is kept
                comments.append(line)
            continue
        remarks: list[str] = []
        try:
            if variable := VARIABLE.fullmatch(line):
                name, value = _unquote(variable["name"]), _unquote(variable["value"])
                env[name] = value
                remarks += _variable_remarks(name, value)
            else:
                job = _job(line, env, user, home, system, remarks)
                if mail := _recipient(env, user):
                    channel = f"mail-{_slug(mail)[:20]}"
                    if channel in channels and channels[channel]["mail"] != mail:
                        channel += _checksum(mail)
                    channels[channel] = {"mail": mail}
                    job |= {"alert": "output", "channels": [channel]}
                else:
                    job["alert"] = "never"
                entries.append(Entry(number, _name(job["command"]), job, comments))
        except InvalidInput as error:
            remarks = [f"not moved: {error}"]
            comments.append(f"# {line}")
        for remark in remarks:
            notes.setdefault(remark, []).append(str(number))
            comments.append(f"# Note: {remark}")
        if entries and entries[-1].line == number:
            comments = []
    said = [f"line{'s' * (len(at) > 1)} {', '.join(at)}: {remark}" for remark, at in notes.items()]
    return Converted(list(_named_apart(entries, taken)), channels, said, comments)


def _unquote(text: str) -> str:
    return text[1:-1].rstrip(" \t") if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def _variable_remarks(name: str, value: str) -> Iterator[str]:
    if "$" in value or value.startswith("~"):
        yield f"cron does not expand $ or ~ in {printable(name)}, and neither will tsbridge"
    if re.search(r"\s#", value):
        yield f"cron takes the comment for part of the value of {printable(name)}, and so will tsbridge"
    if name == "CRON_TZ":
        yield "the jobs below follow CRON_TZ, as under cronie; Debian's cron ignores it, so there their times will move"
    if name in ("MAILFROM", "CONTENT_TYPE", "RANDOM_DELAY"):
        yield f"tsbridge passes {name} to the commands, but does not act on it"
    if name == "MAILTO" and value and _recipient({name: value}, "") == "":
        yield "MAILTO is not a mail address, so the mail will go to the crontab's owner"


def _recipient(env: dict[str, str], user: str) -> str:
    try:
        return env.get("MAILTO", user) and str(spec.channel({"mail": env.get("MAILTO", user)})["mail"])
    except InvalidInput:
        return user


def _job(line: str, env: dict[str, str], user: str, home: str, system: bool, remarks: list[str]) -> Spec:
    if not (entry := ENTRY.fullmatch(line)):
        raise InvalidInput("it is neither a variable nor five time fields and a command")
    cron, rest = " ".join(entry["cron"].split()), entry["rest"]
    if cron.lower() == "@reboot":
        raise InvalidInput("@reboot is not a time, so it stays with cron")
    if TICK.search(rest):
        raise InvalidInput("it is the tick, which stays with cron")
    spec.table({"cron": cron}, spec.JOB_KEYS)
    if FIELD_LIKE.match(rest):
        raise InvalidInput("it seems to have more than five time fields")
    first, after = [*rest.split(maxsplit=1), "", ""][:2]
    if system and first != user:
        raise InvalidInput(f"it runs as {quoted(first)}, not as {user}; import it as that user")
    if not system and first in (user, "root", "www-data") and re.match(r"[^-<>|&#]", after):
        raise InvalidInput(f"it seems to have a user column ({first}); if so, use --system")
    if not system and USER_LIKE.match(rest) and not (PREPARES.fullmatch(first) or WRAPS.fullmatch(first)):
        remarks.append(f"if {quoted(first)} is a user and not a program, use --system")
    command, stdin = _split(after if system else rest)
    shell, tz = env.get("SHELL", "/bin/sh"), env.get("CRON_TZ") or None
    job = {"cron": cron, "tz": tz, "command": command, "stdin": stdin, "queue": QUEUE}
    job |= {
        "shell": None if shell == "/bin/sh" else shell,
        "cwd": None if env.get("HOME", home) == home else env["HOME"],
    }
    variables = {"PATH": CRON_PATH} | {name: value for name, value in env.items() if name not in ("SHELL", "LOGNAME")}
    if re.search(r"\bflock (?:\S+ )?(?:-[a-z]*n|--nonblock|--nb)", command):
        job["overlap"] = "skip"  # as its lock does; otherwise runs would pile up behind a long one
    remarks += [remark for pattern, remark in SUSPECT.items() if re.search(pattern, " ".join(command.split()))]
    if stdin is not None:
        remarks.append("a bare % ends the command, even in quotes, and the rest is its input; \\% would keep it")
    if shell == "/bin/sh" and BASH_ONLY.search(command):
        remarks.append("it seems to use bash syntax, but runs under /bin/sh")
    return spec.job(job | {"env": variables})


def _split(text: str) -> tuple[str, str | None]:
    """The command, and its input: what follows the first bare %, in which each further one is a new line."""
    command, percent, stdin = re.findall(r"^((?:[^\\%]|\\.?)*+)(%?)(.*)", text)[0]
    command = re.sub(r"\\(.)", lambda match: match[1] if match[1] in "%\\" else match[0], command)
    stdin = re.sub(r"\\.|%", lambda match: {"%": "\n", "\\%": "%"}.get(match[0], match[0]), stdin)
    return command, (stdin + "\n" * (not stdin.endswith("\n")) if stdin else None) if percent else None


def _slug(text: str) -> str:
    import unicodedata

    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9_]+", "-", plain.lower()).strip("-")


def _work(command: str) -> list[str]:
    """The program that does the work, and its arguments: not the `cd`, `flock` or interpreter before it."""
    for part in re.split(r"&&|\|\||[;|]", re.sub(r"\s#.*|['\"(){}]", "", command[:1000])):
        words = re.sub(
            r"[0-9&]?[<>].*|(?<!\S)(?:\S*(?:sudo -u|envdir|flock(?: -\S+(?: [0-9]+)?)*) \S+|\$\w+ +(?=[\w/$]))",
            "",
            part,
        ).split()
        for index, word in enumerate(words):
            program = word.rstrip("/").rpartition("/")[2]
            if PREPARES.fullmatch(program):
                break
            option = re.search(r"^-|=|^[0-9]+[smhd]?$|[./]lock|lock/|\.pid$", word)
            stem = re.sub(r"(?<=.)\.\w{1,4}$", "", program)
            if not (option or WRAPS.fullmatch(program)) and re.search("[a-z]", _slug(stem)[:40]):
                return [stem, *words[index + 1 :]]
    return ["job"]


def _name(command: str) -> str:
    program, *arguments = _work(command)
    return _slug("-".join([program, *(verb for verb in arguments[:1] if re.fullmatch(r"[a-z][\w:-]+", verb))]))[:40]


def _details(command: str) -> list[str]:
    """The arguments that could go in a name. An option's value or a URL could be a password."""
    plain = [word for before, word in pairwise(_work(command)) if word[0] == "/" or before[0] != "-"]
    return [_slug(match[1]) for word in plain if (match := re.fullmatch(r"(?:[^:=]*/)?([A-Za-z][\w.-]+)/?", word))]


def _checksum(text: str) -> str:
    return f"-{zlib.crc32(text.encode(errors='replace')) % 0x10000:04x}"


def _named_apart(entries: list[Entry], taken: Collection[str]) -> Iterator[Entry]:
    """A shared name gets an argument that only this line has, or else a checksum: the lines' order plays no part."""
    names = Counter(entry.name for entry in entries)
    longer = [[f"{entry.name}-{word}"[:50] for word in _details(entry.job["command"])] for entry in entries]
    claims = Counter(name for choices in longer for name in set(choices)) + names
    used = Counter(taken)
    for entry, choices in zip(entries, longer, strict=True):
        name = entry.name
        if names[name] > 1:
            name = next((choice for choice in choices if claims[choice] == 1), name)
        if names[name] > 1 or name in taken:
            name += _checksum(f"{entry.job['cron']} {entry.job['command']}")
        used[name] += 1
        yield entry._replace(name=name if used[name] == 1 else f"{name}.{used[name]}")
