"""Reads a job's `env_file`: lines of NAME=value, as people write them for dotenv, systemd or a shell.

Errors give a line's number and never the line, which may hold a secret.
"""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from functools import lru_cache

LIMIT = 1 << 20
NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
ASSIGNMENT = re.compile(
    rf"""[ \t]*+(?:(?:export[ \t]+)?(?P<name>{NAME})[ \t]*=(?:[ \t]++(?!\#))?+
        (?:'(?P<single>[^'\0]*)'|"(?P<double>(?:[^"\\\0]|\\[^\0])*+)"|(?P<bare>(?!['"])(?:[^\s\0]|[ \t]++(?!\#))*+)))?
        [ \t]*+(?:\#[^\n]*)?(?:\n|\Z)""",
    re.VERBOSE | re.ASCII,
)
REFERENCE = rf"\$(?:(?P<plain>{NAME})|\{{(?P<braced>{NAME})(?::-(?P<default>[^$}}]*+))?\}})"
IN_DOUBLE_QUOTES = re.compile(rf"""\\(?P<escaped>[\\"$`nrt])|{REFERENCE}""")
WITHOUT_QUOTES = re.compile(rf"\\?{REFERENCE}")
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

SHORTEST_SECRET = 4
NEVER_SECRET = {"true", "false", "none", "null"}
SECRET_NAME = re.compile(
    r"PASS|PWD|SECRET|TOKEN|KEY|CRED|AUTH|PRIVATE|SALT|PEPPER|PW(_|$)|(^|_)(PIN|CODE|PINCODE|OTP|CVV)(_|$)", re.I
)
SHORT_NUMBER = re.compile(r"-?[0-9.]{1,6}")
EVERYDAY_WORDS = """
    local localhost 127.0.0.1 0.0.0.0 remote development develop test testing stage staging prod production live
    preview sandbox demo main master default standard custom auto always never enabled disabled enable disable
    trace debug verbose info notice warn warning error critical fatal quiet silent
    file files database memory array cache cookie session queue sync async stack single daily hourly weekly monthly
    console stdout stderr syslog public private strict require prefer full read write data logs backup
    mysql mariadb postgres postgresql pgsql sqlite sqlite3 redis memcached mongodb docker
    http https smtp sendmail mail json yaml text html plain gzip zstd utf8 utf-8 utf8mb4 en_us en_us.utf-8 c.utf-8
"""
EVERYDAY = frozenset(EVERYDAY_WORDS.split())


class EnvFile:
    """It is no dataclass, since the worker cannot afford that import."""

    def __init__(self, values: dict[str, str], secrets: frozenset[str]) -> None:
        self.values = values
        self.secrets = secrets


def load(path: str, known: Mapping[str, str]) -> EnvFile:
    """`known` has the job's other variables, to which the file may refer. Raises OSError or ValueError.

    A batch loads the file for each of its runs. It is read each time, since a step may rewrite it faster than its
    time stamp changes, but the same bytes are parsed once. Callers must not change the result.
    """
    content = _read(path)
    referred = tuple((name, known[name]) for name in _referred_names(content) if name in known)
    try:
        return _parse(content, referred)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None


def _read(path: str) -> bytes:
    # Opening a pipe would block the worker, before the run's timeout has begun.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            raise ValueError(f"{path} is a pipe, not a file")
        content = file.read(LIMIT + 1) or b""
    if len(content) > LIMIT:
        raise ValueError(f"{path} is larger than 1 MiB")
    return content


@lru_cache(maxsize=8)
def _referred_names(content: bytes) -> frozenset[str]:
    return frozenset(name.decode() for name in re.findall(rb"\$\{?(\w+)", content))


@lru_cache(maxsize=8)
def _parse(content: bytes, referred: tuple[tuple[str, str], ...]) -> EnvFile:
    text = content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").replace("\r", "\n")
    variables = dict(referred)
    values = {}
    secrets: set[str] = set()
    room = 2 * LIMIT  # lines that each repeat the one before would otherwise fill the memory
    for line, assignment in _assignments(text):
        name = assignment["name"]
        pieces = []
        for piece in _pieces(assignment, variables):
            room -= len(piece)
            if room < 0:
                raise ValueError(f"line {line}: the values grow past 2 MiB when they are expanded")
            pieces.append(piece)
        values[name] = variables[name] = "".join(pieces)
        secrets.update(part for part in values[name].splitlines() if _is_secret(name, part))
    return EnvFile(values, frozenset(secrets))


def _assignments(text: str) -> Iterator[tuple[int, re.Match[str]]]:
    position, line = 0, 1
    while position < len(text):
        match = ASSIGNMENT.match(text, position)
        if not match:
            raise ValueError(f"line {line}: {_fault(text[position:])}")
        if match["name"]:
            yield line, match
        line += match[0].count("\n")
        position = match.end()


def _fault(rest: str) -> str:
    if re.match(r"[ \t]*(\.|source)[ \t]", rest):
        return "expected NAME=value; no shell reads this file, so it cannot include another"
    return "expected NAME=value, with any quotes closed"


def _pieces(assignment: re.Match[str], variables: Mapping[str, str]) -> Iterator[str]:
    """The value, in pieces, so that its length is known before it is joined."""
    if assignment["single"] is not None:
        yield assignment["single"]
        return
    if assignment["double"] is not None:
        written, special = assignment["double"], IN_DOUBLE_QUOTES
    else:
        written, special = assignment["bare"].rstrip(" \t"), WITHOUT_QUOTES
    position = 0
    for match in special.finditer(written):
        yield written[position : match.start()]
        yield _meaning(match, variables)
        position = match.end()
    yield written[position:]


def _meaning(match: re.Match[str], variables: Mapping[str, str]) -> str:
    if match.lastgroup == "escaped":
        return ESCAPES.get(match["escaped"], match["escaped"])
    name = match["plain"] or match["braced"]
    if name not in variables:  # it may well be part of a password
        return match[0]
    if match[0].startswith("\\"):
        return match[0][1:]
    return variables[name] or match["default"] or ""


def _is_secret(name: str, line: str) -> bool:
    word = line.strip().lower()
    if len(word) < SHORTEST_SECRET or word in NEVER_SECRET:
        return False
    is_everyday = word in EVERYDAY or SHORT_NUMBER.fullmatch(word) is not None
    return not is_everyday or SECRET_NAME.search(name) is not None
