"""Durations, times and users' text, read and written."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta, tzinfo

from tsbridge.errors import InvalidInput

UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
LONGEST_DURATION = 3650 * 86400
LATEST_TIME = 32503680000  # the year 3000


def printable(text: str | bytes, keep: str = "") -> str:
    """Text that can neither steer a terminal nor break a line, but for the characters in `keep`."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace").replace("\r\n", "\n")
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def quoted(value: object) -> str:
    return f'"{printable(clip(str(value), 80))}"'


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one."""
    import difflib

    by_lower = {other.lower(): other for other in known}
    nearest = difflib.get_close_matches(name.lower()[:80], by_lower, n=1)
    return f"unknown {what} {quoted(name)}" + (f'; did you mean "{by_lower[nearest[0]]}"?' if nearest else "")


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


def moment(when: str | datetime, now: float, past: bool = False, zone: tzinfo | None = None) -> float:
    """Read an ISO 8601 time, a time of day (the next one), or a duration from now. `past` looks back instead."""
    sign = -1 if past else 1
    try:
        if isinstance(when, datetime):
            result = when.timestamp()
        elif not isinstance(when, str):
            raise ValueError
        elif re.fullmatch(r"[+-]?[0-9][0-9. wdhms]*(?<=[wdhms])", text := when.strip().lower()):
            result = now + (-1 if text[0] == "-" else sign) * seconds(text.lstrip("+-"))
        elif text == "now":
            result = now
        elif re.fullmatch(r"[0-9]{1,2}(:[0-9]{2}){1,2}", text):
            today = datetime.fromtimestamp(now, zone)
            clock = datetime.fromisoformat(f"{today.date()} {'0' * (text[1] == ':')}{text}").replace(tzinfo=zone)
            result = (clock if sign * (clock.timestamp() - now) > 0 else clock + timedelta(days=sign)).timestamp()
        else:
            written = datetime.fromisoformat(text.upper())
            result = written.replace(tzinfo=written.tzinfo or zone).timestamp()
    except (ValueError, OverflowError):
        result = -1
    if not 0 <= result < LATEST_TIME:
        raise InvalidInput(f'{quoted(when)} is not a time; write it like 09:00, "2030-06-01 09:00" or +15m')
    return result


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
    except (KeyError, ValueError, OSError):
        known = {other.lower(): other for other in available_timezones()}
        if name.lower() not in known:
            raise InvalidInput(unknown("time zone", name, known.values())) from None
        return ZoneInfo(known[name.lower()])


def local(time: float | None) -> datetime | None:
    return None if time is None else datetime.fromtimestamp(time).astimezone()


def stamp(time: float) -> str:
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"
