"""Names the jobs of a crontab after what they run, and after what tells their lines apart."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, count, islice, pairwise

from tsbridge.jobs import cron
from tsbridge.jobs.definitions import Definition

# A command that only prepares or tests, and a program that runs the one after it.
PREPARES = re.compile(r"cd|test|sleep|source|export|set|umask|command|which|pgrep|for|\[\[?|\.")
WRAPS = re.compile(
    r"if|then|do|sudo|env|exec|time|nice|ionice|nohup|timeout|flock|chronic|run-one|bundle"
    r"|(?:ba|da|z)?sh|php[\d.]*|python[\d.]*|perl|ruby|node"
)
REDIRECTION = r"[0-9&]?[<>].*"
WRAPPER_AND_ITS_VALUE = r"\S*(?:sudo -u|envdir|flock(?: -\S+(?: [0-9]+)?)*) \S+"
VARIABLE_AS_INTERPRETER = r"\$\w+ +(?=[\w/$])"
NOT_THE_PROGRAM = re.compile(rf"{REDIRECTION}|(?<!\S)(?:{WRAPPER_AND_ITS_VALUE}|{VARIABLE_AS_INTERPRETER})")
OPTION_OF_A_WRAPPER = re.compile(r"^-|=|^[0-9]+[smhd]?$|[./]lock|lock/|\.pid$")
SECRET_OPTION = re.compile(r"-p$|-u$|pass|pwd|secret|token|key|auth|user|cred|header|-H$")
LONGEST_STEM = 40
LONGEST_NAME = 58
MOST_WORDS = 12  # of a line, to try in pairs


def slug(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9_]+", "-", plain.lower()).strip("-")


def names_for(jobs: Sequence[Definition], taken: Collection[str]) -> list[str]:
    """The order of the lines plays no part, so a name stays when they are moved about."""
    names = [_plain_name(str(job.command)) for job in jobs]
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[name].append(index)
    used = {*taken, *names}
    for stem, group in sorted(groups.items()):
        if len(group) == 1 and stem not in taken:
            continue
        group.sort(key=lambda index: repr(jobs[index].written))
        for index, endings in zip(group, _endings([jobs[index] for index in group]), strict=True):
            names[index] = _first_free(stem, endings, used)
            used.add(names[index])
    return names


def _first_free(stem: str, endings: list[str], used: set[str]) -> str:
    for ending in endings:
        name = f"{stem}-{ending}"[:LONGEST_NAME].rstrip("-")
        if name not in used and ending not in stem.split("-"):
            return name
    return next(name for number in count(1) if (name := f"{stem}-{number}") not in used)


def _endings(jobs: list[Definition]) -> list[list[str]]:
    """For each job, the words that no other has, best first. Pairs of words serve where no single one does."""
    words = [[*_command_words(str(job.command)), *_schedule_words(job), *_description_words(job)] for job in jobs]
    lines_with = Counter(word for own in words for word in set(own))
    choices = []
    for own in words:
        telling = [word for word in dict.fromkeys(own) if word and (len(jobs) == 1 or lines_with[word] < len(jobs))]
        pairs = ["-".join(pair) for pair in combinations(islice(telling, MOST_WORDS), 2)]
        choices.append([*telling, *pairs])
    claims = Counter(choice for own in choices for choice in set(own))
    return [[choice for choice in own if claims[choice] == 1] for own in choices]


def _work(command: str) -> list[str]:
    """The program that does the work, and its arguments: not the `cd`, `flock` or interpreter before it."""
    for part in re.split(r"&&|\|\||[;|]", re.sub(r"\s#.*|['\"(){}]", "", command[:1000])):
        words = NOT_THE_PROGRAM.sub("", part).split()
        for index, word in enumerate(words):
            program = word.rstrip("/").rpartition("/")[2]
            if PREPARES.fullmatch(program):
                break
            if OPTION_OF_A_WRAPPER.search(word) or WRAPS.fullmatch(program):
                continue
            if re.search("[a-z]", slug(_stem(program))[:LONGEST_STEM]):
                return [_stem(program), *words[index + 1 :]]
    return ["job"]


def _stem(file_name: str) -> str:
    return re.sub(r"(?<=.)\.\w{1,4}$", "", file_name)


def _plain_name(command: str) -> str:
    program, *arguments = _work(command)
    verbs = [word for word in arguments[:1] if re.fullmatch(r"[a-z][\w:-]+", word)]
    return slug("-".join([program, *verbs]))[:LONGEST_STEM].rstrip("-")


def _command_words(command: str) -> Iterator[str]:
    """Arguments, then options, then folders and files. An option's value or the path of a URL could be a password."""
    words = _work(command)
    for before, word in pairwise(words):
        is_value = before.startswith("-") and not word.startswith("/")
        match = re.fullmatch(r"(?:[^:=]*/)?(\w[\w.-]{0,23})/?", word)
        if match and not is_value and not SECRET_OPTION.search(before if before.startswith("-") else ""):
            yield slug(_stem(match[1]))
    yield from (slug(match[1]) for word in words[1:] if (match := re.match(r"--([a-z][a-z-]+)", word)))
    yield from (slug(host) for host in re.findall(r"://(?:[^/\s]*@)?(?:www\.)?([a-zA-Z][\w-]*)", command[:1000]))
    for path in re.findall(r"(?<![^\s>'\"])(?:~|\$HOME|\.)?/[\w./-]+", command[:1000]):
        parts = [slug(_stem(part)) for part in reversed(path.split("/")[1:])]
        yield from (part for part in parts if part not in ("", "dev", "null", "usr", "bin", "var", "log"))


def _schedule_words(job: Definition) -> Iterator[str]:
    if cron.is_reboot(job.cron[0]):
        yield "reboot"
        return
    minute, hour, day, month, weekday = cron.parse(job.cron[0]).fields
    if len(minute.values) > 1:
        yield f"every-{minute.values[1] - minute.values[0]}m"
    elif len(hour.values) > 1:
        yield "hourly" if hour.is_complete else f"every-{hour.values[1] - hour.values[0]}h"
    elif day.is_complete and weekday.is_complete:
        yield "daily"
    if len(day.values) == 1:
        yield "yearly" if len(month.values) == 1 else "monthly"
        yield f"day-{day.values[0]}"
    if len(weekday.values) == 1:
        yield "weekly"
    if not weekday.is_complete:
        days = "-".join(cron.WEEKDAY.names[value] for value in weekday.values)
        yield {"mon-tue-wed-thu-fri": "weekdays", "sun-sat": "weekend"}.get(days, days)
    if not month.is_complete:
        yield cron.MONTH.names[month.values[0] - 1]
    if hour.is_complete:
        yield f"at-{minute.values[0]:02}"
    else:
        yield f"{hour.values[0]:02}{minute.values[0]:02}"


def _description_words(job: Definition) -> list[str]:
    return [word for word in slug(job.description or "").split("-") if len(word) > 3]
