"""Validators for the values that users write. Each returns the value in the form that is stored."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, timedelta

from tsbridge import text
from tsbridge.errors import InvalidInput
from tsbridge.text import escaped, quoted, unknown

Check = Callable[[object], object]
Table = dict[str, object]

LONGEST_TEXT = 100_000
LONGEST_LIST = 10_000
NEVER = "never"
SIZE_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
SMALLEST_SIZE = 1 << 10


class Misplaced(InvalidInput):
    """Bad input, with the path of keys that leads to it."""

    def __init__(self, path: tuple[str, ...], cause: str) -> None:
        super().__init__(f"{'.'.join(path)}: {cause}")
        self.path = path
        self.cause = cause

    def __reduce__(self) -> tuple[type["Misplaced"], tuple[tuple[str, ...], str]]:
        return Misplaced, (self.path, self.cause)


@contextmanager
def at(*keys: str) -> Iterator[None]:
    """Put these keys in front of the place that any error inside names."""
    try:
        yield
    except InvalidInput as error:
        raise _placed(error, *keys) from None


def _placed(error: InvalidInput, *keys: str) -> Misplaced:
    path = tuple(escaped(key[:80]) for key in keys)
    if isinstance(error, Misplaced):
        return Misplaced(path + error.path, error.cause)
    return Misplaced(path, str(error))


def _check_at(key: str | int, check: Check, value: object) -> object:
    """Entering `at` would take longer than most checks do."""
    try:
        return check(value)
    except InvalidInput as error:
        raise _placed(error, str(key)) from None


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidInput(message)


def string(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise InvalidInput(f"must be text in quotes, not {type(value).__name__}")
    if "\0" in value:
        raise InvalidInput("must not contain a NUL character")
    if len(value) > LONGEST_TEXT:
        raise InvalidInput(f"is longer than the limit of {LONGEST_TEXT:,} characters")
    if not value.isascii() and re.search("[\ud800-\udc7f\udd00-\udfff]", value):
        raise InvalidInput("is not valid Unicode")
    return str(value)


def words(value: object) -> str:
    """Text that is not blank."""
    checked = string(value)
    require(checked.strip(), "must not be empty")
    return checked


def name_or_id(value: object) -> str:
    return str(value) if type(value) is int else words(value)


def flag(value: object) -> bool:
    require(isinstance(value, bool), "must be true or false")
    return bool(value)


def integer(low: int, high: int) -> Check:
    def check(value: object) -> object:
        if type(value) is not int or not low <= value <= high:
            hint = ", without quotes" if isinstance(value, str) else ""
            raise InvalidInput(f"must be a whole number from {low} to {high}{hint}")
        return value

    return check


def most_shown(limit: int | None) -> int | None:
    """The `limit` of a listing, where 0 means none."""
    _check_at("limit", integer(0, 1 << 31), 0 if limit is None else limit)
    return limit or None


def choice(*choices: str) -> Check:
    def check(value: object) -> str:
        chosen = string(value).strip().lower()
        require(chosen in choices, f"{quoted(value)} must be one of: {', '.join(choices)}")
        return chosen

    return check


def matching(pattern: str, message: str, secret: bool = False) -> Callable[[object], str]:
    """A `secret` value is left out of the message."""

    def check(value: object) -> str:
        checked = string(value)
        if not re.fullmatch(pattern, checked, re.ASCII):
            raise InvalidInput(message if secret else f"{quoted(value)} {message}")
        return checked

    return check


def duration_as_text(value: object) -> object:
    """Python may give a duration as seconds or as a timedelta. Anything else is left for its check."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    return f"{round(value, 3)}".removesuffix(".0") + "s"


def delay(value: object) -> str:
    require(isinstance(value, str), 'must be a duration in quotes, like "90s", "15m" or "1h30m"')
    text.seconds(str(value))
    return str(value)


def limit(value: object) -> str:
    require(text.seconds(delay(value)) > 0, "must be longer than 0s")
    return str(value)


def limit_or_never(value: object) -> str:
    if isinstance(value, str) and value.strip().lower() == NEVER:
        return NEVER
    return limit(value)


def seconds_or_never(written: str) -> float:
    return float("inf") if written == NEVER else text.seconds(written)


def size(value: object) -> object:
    require(size_in_bytes(value) >= SMALLEST_SIZE, "must be at least 1KiB")
    return value


def size_in_bytes(value: object) -> int:
    """Read a number of bytes, or a size like `500MiB`. The units are powers of 1,024 however they are spelt."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,3})?) ?(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not match:
        raise InvalidInput(f"{quoted(value)} is not a size; write it like 64KiB, 500MiB or 2GiB")
    return int(float(match[1]) * SIZE_UNITS[match[2] or ""])


def date_text(value: object) -> str:
    """TOML's own dates and times are stored as the text that means the same."""
    return value.isoformat() if isinstance(value, date) else words(value).strip()


def list_of(item: Check) -> Callable[[object], list[object]]:
    def check(value: object) -> list[object]:
        if not isinstance(value, list | tuple):
            raise InvalidInput("must be a list in square brackets")
        require(len(value) <= LONGEST_LIST, f"has more than the limit of {LONGEST_LIST:,} entries")
        return [_check_at(number, item, entry) for number, entry in enumerate(value, 1)]

    return check


def one_or_list_of(item: Check) -> Check:
    def check(value: object) -> object:
        return list_of(item)(value) if isinstance(value, list | tuple) else item(value)

    return check


def as_tuple(written: object) -> tuple[object, ...]:
    return tuple(written) if isinstance(written, list) else (written,)


def named(name: Check, item: Check) -> Callable[[object], Table]:
    """A table whose keys the user chooses."""

    def check(value: object) -> Table:
        if not isinstance(value, Mapping):
            raise InvalidInput("must be a table")
        checked = {}
        for key, entry in value.items():
            name(key)
            checked[key] = _check_at(key, item, entry)
        return checked

    return check


def table(value: object, keys: Mapping[str, Check]) -> Table:
    """A table with known keys. A value of None means that the key was not given."""
    if not isinstance(value, Mapping):
        raise InvalidInput("must be a table")
    checked = {}
    for key, entry in value.items():
        if key not in keys:
            raise InvalidInput(unknown("key", str(key), keys))
        if entry is not None:
            checked[key] = _check_at(key, keys[key], entry)
    return checked


def exactly_one(written: Mapping[str, object], *keys: str) -> None:
    given = [key for key in keys if key in written]
    require(len(given) == 1, f"needs exactly one of: {', '.join(keys)}")


def command(value: object) -> str | list[str]:
    if not isinstance(value, list | tuple):
        return words(value)
    argv = [str(word) for word in list_of(string)(value)]
    require(argv and argv[0], "must not be empty")
    return argv


def absolute(path: str, folder: str) -> str:
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))


def zone(value: object) -> str:
    return str(text.zone(words(value)))


def _variable(value: object) -> str:
    return str(value) if type(value) is int else string(value)


job_name = matching(r"(?!\d+$)\w[\w.-]{0,63}", "is not a name: use up to 64 letters, digits, _ . -, not digits alone")
short_name = matching(r"\w[\w-]{0,31}", "is not a name: use up to 32 letters, digits, _ and -")
host_name = matching(r"\w[\w.-]{0,99}", "is not a host name")
variables = named(matching(r"[^=\s]+", "is not the name of a variable"), _variable)
parameters = named(
    matching(r"(?!TSBRIDGE_)[A-Za-z_]\w*", "is not a parameter's name: use letters, digits and _, not TSBRIDGE_*"),
    _variable,
)
lock_name = matching(r"\w[\w.:@/-]{0,63}", "is not a lock's name: use up to 64 letters, digits and _ . : @ / -")
