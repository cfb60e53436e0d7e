"""Parses and formats durations, times and sizes, and makes users' text safe to print."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from typing import overload

from tsbridge.errors import InvalidInput

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
UNITS = {"w": WEEK, "d": DAY, "h": HOUR, "m": MINUTE, "s": 1}
LONGEST_DURATION = 3650 * DAY
LATEST_TIME = 32503680000  # the year 3000
LARGEST_FILE = 100 << 20
MOST_LISTED = 12  # names in a message
ROOM_FOR_DIFFERENCE = 20  # a shortened command keeps its program's name only if this much is left beside it
COLOUR_CODE = r"\x1b\[[0-9;:]*[mK]"  # grep and gcc follow each with a K
SPACES = "\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000"
JOINERS_AND_BREAKS = "\xad\u200b\u200c\u200d\u2060"


def printable(text: str | bytes, keep: str = "") -> str:
    """Text that can neither steer a terminal nor break a line, but for the characters in `keep`. It has no colours."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace").replace("\r\n", "\n")
    if text.isprintable():
        return text
    return escaped(re.sub(COLOUR_CODE, "", text), keep + SPACES + JOINERS_AND_BREAKS)


def escaped(text: str, keep: str = "") -> str:
    """With all that cannot be seen spelled out, for where such a character may be the mistake."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def tell_apart(lines: Sequence[str], width: int) -> list[str]:
    """Shorten command lines so that what differs stays in sight: those of one program lose their shared beginning."""
    shown = {line: clip(line, width) for line in lines}
    groups = _alike({line: line.partition(" ")[0] for line in lines})
    while groups:
        group = groups.pop()
        if max(map(len, group)) > width:
            shown |= _without_shared_start(group, width)
        # One unusual line leaves its group little to share, so those that still read the same get another turn.
        groups += [alike for alike in _alike({line: shown[line] for line in group}) if len(alike) < len(group)]
    return [shown[line] for line in lines]


def _alike(looks: dict[str, str]) -> list[list[str]]:
    """Given how each line looks: the groups of several lines that look the same."""
    by_look: dict[str, list[str]] = {}
    for line, look in looks.items():
        by_look.setdefault(look, []).append(line)
    return [group for group in by_look.values() if len(group) > 1]


def _without_shared_start(lines: list[str], width: int) -> dict[str, str]:
    shared = os.path.commonprefix(lines)  # noqa: RUF071 (these are not paths)
    name = os.path.basename(lines[0].partition(" ")[0])
    lead = f"{name} ..." if width - len(name) >= ROOM_FOR_DIFFERENCE else "..."
    if len(shared) <= len(lead):
        return {}
    # What is kept begins at a word or at a file's name, unless that would push the difference out of sight.
    start = max(shared.rfind(" "), shared.rfind("/"))
    start = max(start, len(shared) - (width - len(lead)) // 2)
    return {line: clip(lead + line[start:], width) for line in lines}


def quoted(value: object) -> str:
    return f'"{escaped(clip(str(value), 80))}"'


def counted(number: int, noun: str) -> str:
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def some_ids(ids: Sequence[int]) -> str:
    return clip(", ".join(map(str, ids[:50])), 50)


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one, or else with all of a few."""
    import difflib

    by_lower = {other.lower(): other for other in known}
    nearest = difflib.get_close_matches(name.lower()[:80], by_lower, n=1)
    message = f"unknown {what} {quoted(name)}"
    if nearest:
        return f'{message}; did you mean "{by_lower[nearest[0]]}"?'
    if 0 < len(by_lower) <= MOST_LISTED:
        return f"{message}; known are: {', '.join(sorted(by_lower.values()))}"
    return message


def seconds(duration: str) -> float:
    """Read `90s`, `15m`, `1h30m` or `7d`."""
    part = r"([0-9]{1,9}(?:\.[0-9]{1,3})?) ?([wdhms]) ?"
    text = duration.strip().lower()
    if text == "0":
        return 0
    if len(text) > 60 or not re.fullmatch(f"(?:{part})+", text):
        raise InvalidInput(f"{quoted(duration)} is not a duration; write it like 90s, 15m, 1h30m or 7d")
    total = sum(float(number) * UNITS[unit] for number, unit in re.findall(part, text))
    if total > LONGEST_DURATION:
        raise InvalidInput(f"{quoted(duration)} is longer than the limit of 3650d")
    return total


def span(length: float) -> str:
    """Write a duration, in two units at most."""
    if length < 9.95:
        return f"{round(max(length, 0), 2 if length < 1 else 1):g}s"
    minutes, secs = divmod(round(length), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (secs, "s")]
    first = next(index for index, (number, _) in enumerate(parts) if number)
    return "".join(f"{number}{unit}" for number, unit in parts[first : first + 2] if number)


def size_in_words(size: float) -> str:
    """Write a number of bytes, like `512 B` or `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


def moment(when: str | datetime | timedelta, now: float, past: bool = False, zone: tzinfo | None = None) -> float:
    """Read an ISO 8601 time, a time of day (the next one), or a duration from now. `past` looks back instead."""
    with suppress(ValueError, OverflowError):
        result = _timestamp(when, now, past, zone)
        if 0 <= result < LATEST_TIME:
            return result
    duration = "24h" if past else "+15m"
    raise InvalidInput(f'{quoted(when)} is not a time; write it like 09:00, "2030-06-01 09:00" or {duration}')


def _timestamp(when: object, now: float, past: bool, zone: tzinfo | None) -> float:
    if isinstance(when, datetime):
        return when.replace(tzinfo=when.tzinfo or zone).timestamp()
    if isinstance(when, timedelta):
        return now - abs(when).total_seconds() if past else now + when.total_seconds()
    if not isinstance(when, str):
        raise ValueError
    text = when.strip().lower()
    if text == "now":
        return now
    if re.fullmatch(r"[+-]?[0-9][0-9. wdhms]*(?<=[wdhms])", text):
        length = seconds(text.lstrip("+-"))
        return now - length if past or text.startswith("-") else now + length
    if re.fullmatch(r"[0-9]{1,2}(:[0-9]{2}){1,2}", text):
        return _time_of_day(text, now, past, zone)
    written = datetime.fromisoformat(text.upper())
    return written.replace(tzinfo=written.tzinfo or zone).timestamp()


def _time_of_day(text: str, now: float, past: bool, zone: tzinfo | None) -> float:
    hour, _, rest = text.partition(":")
    today = datetime.fromtimestamp(now, zone).date()
    clock = datetime.fromisoformat(f"{today} {hour.zfill(2)}:{rest}").replace(tzinfo=zone)
    if past and clock.timestamp() >= now:
        clock -= timedelta(days=1)
    elif not past and clock.timestamp() <= now:
        clock += timedelta(days=1)
    return clock.timestamp()


def zone(name: str | None) -> tzinfo:
    """The named zone, or the host's. Like cron, this ignores the TZ of whoever calls."""
    from zoneinfo import ZoneInfo, available_timezones

    if name is None:
        try:
            with open("/etc/localtime", "rb") as file:
                return ZoneInfo.from_file(file)
        except FileNotFoundError:
            return ZoneInfo("UTC")
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError, RecursionError):  # a name with dots is looked for as a package
        known = {other.lower(): other for other in available_timezones()}
        if name.lower() not in known:
            raise InvalidInput(unknown("time zone", name, known.values())) from None
        return ZoneInfo(known[name.lower()])


@overload
def local(time: float) -> datetime: ...
@overload
def local(time: None) -> None: ...
def local(time: float | None) -> datetime | None:
    return None if time is None else datetime.fromtimestamp(time).astimezone()


def stamp(time: float) -> str:
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"


def read_text(path: str, limit: int = LARGEST_FILE) -> str:
    """A user's file, or standard input for `-`."""
    is_file = path != "-"
    try:
        with open(path if is_file else 0, encoding="utf-8-sig", closefd=is_file) as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise InvalidInput(f"{path}: it is not UTF-8 text (it has the byte {byte:#x}); save it as UTF-8") from None
    if len(text) > limit:
        raise InvalidInput(f"{path}: it is larger than the limit of {size_in_words(limit)}")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InvalidInput(f"{path}, line {line}: a NUL character; save it as UTF-8")
    return text
