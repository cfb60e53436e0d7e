"""Reads just enough of a shell command to find its comment, and a test at its start."""

import re
from dataclasses import dataclass

TOKEN = re.compile(r"""\\.|&&|\|\||[<>]&|&>|\$[({]|[^\s\\&|;()'"`<>${}]+|.""", re.DOTALL)
BRACKETS = {"'": "'", '"': '"', "`": "`", "$(": ")", "${": "}", "(": ")"}
KEYWORDS = {"{": "}", "[[": "]]", "if": "fi", "for": "done", "while": "done", "until": "done", "case": "esac"}
BEFORE_A_COMMAND = ("&&", "||", ";", "&", "|", "(", "$(", "{", "!", "if", "then", "elif", "else", "do")
OPERATORS = ("&&", "||", ";", "&", "|")
SHELLS = re.compile(r"(?:.*/)?(?:ba|da|a|k|z)?sh")
# A test says no with 1, as `only_if` wants. The other questions have codes of their own for that.
TEST = re.compile(r"(?:! +)?(?:(?:/usr)?/bin/)?(?:(?:test|expr|\[|\[\[)\s|\(\([^;&|]*\)\)$)")
QUESTION = re.compile(
    r"(?:! +)?(?:\S*/)?(?:command +-v|which|type|hash|mountpoint|pgrep|pidof|on_ac_power|grep +-\w*q\w*"
    r"|ping|nc +-\w*z\w*|systemctl +(?:-\S+ +)*is-(?:active|enabled))(?:\s|$)"
)
ASSIGNS = re.compile(r"\$\{\w+:?=|\(\(.{0,200}(?:[^=!<>]=[^=]|\+\+|--)|=~")


@dataclass(frozen=True)
class Part:
    """A command of a list, and the operator that follows it."""

    start: int
    end: int
    operator: str  # empty after the last


@dataclass(frozen=True)
class Guarded:
    command: str
    only_if: str | None = None
    keeps_guard: bool = False  # it has a guard that `only_if` cannot stand for


def _parts(command: str) -> list[Part] | None:
    """Split at the operators outside all quotes and brackets, up to any comment. None if those do not pair up."""
    parts = []
    awaited: list[str] = []  # what would close each thing that is open
    start, end = 0, len(command)
    previous = ";"
    for match in TOKEN.finditer(command):
        token = match[0]
        inside = awaited[-1] if awaited else None
        if inside == "'" and token == "\\'":  # A backslash means nothing there.
            token = "'"
        if token == inside and (token not in ("fi", "done", "esac") or previous in BEFORE_A_COMMAND):
            awaited.pop()
        elif inside in ("'", "`") or (inside == '"' and token not in ("`", "$(", "${")):
            continue
        elif token in BRACKETS:
            awaited.append(BRACKETS[token])
        elif token in KEYWORDS and previous in BEFORE_A_COMMAND:
            awaited.append(KEYWORDS[token])
        elif not awaited and token.startswith("#") and _begins_word(command, match.start(), start):
            end = match.start()
            break
        elif not awaited and token in OPERATORS:
            parts.append(Part(start, match.start(), token))
            start = match.end()
        if not token.isspace():
            previous = token
    if awaited:
        return None
    return [*parts, Part(start, end, "")]


def _begins_word(command: str, place: int, start_of_part: int) -> bool:
    if place == start_of_part:
        return True
    return command[place - 1] in " \t" and command[max(0, place - 2)] != "\\"


def without_comment(command: str, shell: str) -> tuple[str, str]:
    """The command, and the words of the comment at its end."""
    parts = _parts(command) if SHELLS.fullmatch(shell) else None
    if not parts or not command[: parts[-1].end].strip() or parts[-1].end == len(command):
        return command, ""
    end = parts[-1].end
    return command[:end].rstrip(), command[end:].strip("# \t")


def split_guard(command: str, shell: str) -> Guarded:
    """Take the tests off `[ ... ] && work`, if the work runs exactly when they pass and nothing runs otherwise."""
    parts = _parts(command) if SHELLS.fullmatch(shell) else None
    if parts is None:
        return Guarded(command, keeps_guard=_is_guard(command) and "&&" in command)
    texts = [command[part.start : part.end].strip() for part in parts]
    if len(parts) > 1 and not texts[-1] and parts[-2].operator == ";":
        parts = [*parts[:-2], Part(parts[-2].start, len(command), "")]
    count = 0
    while parts[count].operator in ("&&", "||") and _is_guard(texts[count]):
        count += 1
    if count == 0:
        return Guarded(command, keeps_guard=_has_later_guard(parts, texts))
    guard = command[: parts[count - 1].end].strip()
    work = command[parts[count].start :].strip()
    operator = parts[count - 1].operator
    are_tests = all(TEST.match(text) for text in texts[:count])
    is_all_guarded = all(part.operator in (operator, "|", "") for part in parts[count:])
    if operator == "||" and parts[count].operator == ";" and texts[count].partition(" ")[0] == "exit":
        # `test || exit; work` guards all that follows. Another code than 0 may be meant as a failure.
        work = command[parts[count + 1].start :].strip()
        operator = "&&"
        is_all_guarded = texts[count] in ("exit", "exit 0")
    if not work or not is_all_guarded or ASSIGNS.search(guard) or "$?" in work:
        return Guarded(command, keeps_guard=operator == "&&")
    if operator == "&&":
        return Guarded(work, guard if are_tests else f"{guard} || exit 1")
    if not are_tests:
        return Guarded(command)  # It is a watchdog, which succeeds when there is nothing to do.
    if count == 1 and not guard.startswith("!"):
        return Guarded(work, f"! {guard}")
    return Guarded(work, f"! {{ {guard}; }}")


def _is_guard(text: str) -> bool:
    return bool(TEST.match(text) or QUESTION.match(text))


def _has_later_guard(parts: list[Part], texts: list[str]) -> bool:
    """As in `cd /srv && [ -f ready ] && work` or `date +%d | grep -q 01 && work`."""
    found = False
    for part, text in zip(parts, texts, strict=False):
        if part.operator == "&&" and _is_guard(text):
            found = True
        elif part.operator in ("||", ";", "&"):
            found = False  # What follows decides the exit code.
    return found
