"""Reads a job's `env_file`: lines of NAME=value, perhaps quoted, perhaps after `export`. Nothing is expanded."""

import re

LIMIT = 1 << 20
ASSIGNMENT = re.compile(
    r"""[ \t]*+(?:(?:export[ \t]+)?(?P<name>[A-Za-z_][A-Za-z0-9_]*)[ \t]*=(?:[ \t]++(?!\#))?+
        (?:'(?P<single>[^'\0]*)'|"(?P<double>(?:[^"\\\0]|\\[^\0])*)"|(?P<bare>(?!['"])(?:[^\s\0]|[ \t]++(?!\#))*+)))?
        [ \t]*+(?:\#[^\n]*)?(?:\n|\Z)""",
    re.VERBOSE | re.ASCII,
)
TRIVIAL = {"true", "false", "none", "null"}
SHORTEST_SECRET = 4


def read(path: str) -> dict[str, str]:
    """Raises ValueError with a line number, and never with the line: it may hold a secret."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(LIMIT + 1)
    if len(text) > LIMIT:
        raise ValueError(f"{path} is larger than 1 MiB")
    values, position = {}, 0
    while position < len(text):
        match = ASSIGNMENT.match(text, position)
        if not match:
            line = text.count("\n", 0, position) + 1
            raise ValueError(f"{path}, line {line}: expected NAME=value, with any quotes closed")
        if match["name"]:
            unescaped = re.sub(r'\\([\\"$`])', r"\1", match["double"] or "")
            values[match["name"]] = match["single"] or unescaped or (match["bare"] or "").rstrip()
        position = match.end()
    return values


def secrets(values: dict[str, str]) -> list[str]:
    """What to mask: every line of every value, unless it is too plain to be a secret."""
    lines = {line for value in values.values() for line in value.splitlines()}
    return [line for line in lines if len(line.strip()) >= SHORTEST_SECRET and line.lower() not in TRIVIAL]
