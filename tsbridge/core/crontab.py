"""Reads a crontab as Debian's cron does, and says the same in jobs."""

import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tsbridge.core import spec
from tsbridge.core.spec import Spec
from tsbridge.core.text import printable, quoted
from tsbridge.errors import InvalidInput

QUEUE = "cron"
CRON_PATH = "/usr/bin:/bin"
MOST_LINES = 10_000  # cron's own limit
MOVED = re.compile(r"# \[tsbridge (?P<name>\S+), moved (?P<at>\S+)\] ")
TICK = re.compile(r"\btsbridge'? tick\b")
VARIABLE = re.compile(r"""(?P<name>[^\s='"]++|'[^'=]++'|"[^"=]++")[ \t]*+=[ \t]*+(?P<value>.*)""")
ENTRY = re.compile(r"(?P<cron>@\S++|(?:\S++[ \t]++){4}\S++)[ \t]*+(?P<rest>.*)")
FIELD_LIKE = re.compile(r"(?:[*?]|[0-9]+|sun|mon|tue|wed|thu|fri|sat)(?:[-,/]\S*)?(?:\s|$)", re.IGNORECASE)
SUSPECT = {
    r"(?<![0-9])&?>>? ?/dev/null": "its output goes to /dev/null, which leaves nothing to record",
    r"(?<![&>])&$": "it ends in &, so the run will end at once and the command's result will be unknown",
}
BASH_ONLY = re.compile(r"&>|\[\[ |<<<|<\(|(?:^|[;&|] ?)source ")
WRAPPERS = re.compile(
    r"cd|test|sleep|source|export|\[|\.|(?P<before>sudo|env|exec|nice|ionice|nohup|timeout|flock|chronic|run-one"
    r"|(?:ba|da|z)?sh|php[\d.]*|python[\d.]*|perl|ruby|node)"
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
        from tsbridge.core.jobs_file import render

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
    if len(all_lines := lines(text)) > MOST_LINES:
        raise InvalidInput(f"a crontab may have {MOST_LINES:,} lines")
    env: dict[str, str] = {}
    channels: dict[str, Spec] = {}
    entries, notes, comments = [], [], []
    for number, line in enumerate(map(clean, all_lines), 1):
        if not line or line.startswith("#"):
            comments += [line] if line and not MOVED.match(line) else []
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
                    channel = _unique(
                        f"mail-{_slug(mail)[:20]}", mail, {n for n in channels if channels[n]["mail"] != mail}
                    )
                    channels[channel] = {"mail": mail}
                    job |= {"alert": "output", "channels": [channel]}
                else:
                    job["alert"] = "never"
                entries.append(Entry(number, _name(job["command"]), job, comments))
        except InvalidInput as error:
            remarks = [f"not moved: {error}"]
            comments.append(f"# {line}")
        notes += [f"line {number}: {remark}" for remark in remarks]
        comments += [f"# Note: {remark}" for remark in remarks]
        if entries and entries[-1].line == number:
            comments = []
    return Converted(list(_named_apart(entries, taken)), channels, notes, comments)


def _unquote(text: str) -> str:
    return text[1:-1].rstrip(" \t") if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def _variable_remarks(name: str, value: str) -> Iterator[str]:
    if "$" in value or value.startswith("~"):
        yield f"cron does not expand $ or ~ in {printable(name)}, and neither will tsbridge"
    if re.search(r"\s#", value):
        yield f"cron takes the comment for part of the value of {printable(name)}, and so will tsbridge"
    if name == "CRON_TZ":
        yield "the jobs below follow CRON_TZ, as under cronie; Debian's cron ignores it, so there their times will move"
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
    if not system and after and first in (user, "root", "www-data"):
        raise InvalidInput(f"it seems to have a user column ({first}); if so, use --system")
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
    remarks += [remark for pattern, remark in SUSPECT.items() if re.search(pattern, command)]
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


def _name(command: str) -> str:
    """After the program that does the work, not the `cd`, `flock` or interpreter before it."""
    for part in re.split(r"&&|\|\||[;|]", command[:1000]):
        words = re.sub(r"[0-9&]?[<>].*|\s#.*|['\"(){}]", "", part).split()
        for index, word in enumerate(words):
            program = word.rstrip("/").rpartition("/")[2]
            wrapper = WRAPPERS.fullmatch(program)
            if wrapper and not wrapper["before"]:
                break
            if not (wrapper or re.search(r"^-|=|^[0-9]+[smhd]?$|[./]lock|lock/|\.pid$", word)):
                verbs = [verb for verb in words[index + 1 : index + 2] if re.fullmatch(r"[a-z][\w:-]+", verb)]
                slug = _slug("-".join([re.sub(r"(?<=.)\.\w{1,4}$", "", program), *verbs]))[:40]
                if re.search("[a-z]", slug):
                    return slug
    return "job"


def _unique(name: str, seed: str, taken: Collection[str]) -> str:
    return f"{name}-{zlib.crc32(seed.encode(errors='replace')) % 0x10000:04x}" if name in taken else name


def _named_apart(entries: list[Entry], taken: Collection[str]) -> Iterator[Entry]:
    """A shared name gets a suffix from the line's text, so that it does not depend on the order of the lines."""
    shared = {name for name, count in Counter(entry.name for entry in entries).items() if count > 1}.union(taken)
    used = Counter(taken)
    for entry in entries:
        name = _unique(entry.name, f"{entry.job['cron']} {entry.job['command']}", shared)
        used[name] += 1
        yield entry._replace(name=name if used[name] == 1 else f"{name}.{used[name]}")
