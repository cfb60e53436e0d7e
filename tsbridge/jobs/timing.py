"""Reads and checks the keys that make up a schedule. `triggers` gives them their meaning."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo

from tsbridge import text
from tsbridge.errors import InvalidInput
from tsbridge.jobs import cron, values
from tsbridge.jobs.values import require
from tsbridge.text import quoted

DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
DATE_AND_TIME = re.compile(rf"{DATE}(?:[ T][0-9]{{2}}:[0-9]{{2}}[0-9:.]*(?:Z|[+-][0-9:]+)?)?")
NEED_A_SCHEDULE = ("starts", "ends", "not_on", "jitter")
LEAP_YEAR = 2000  # stands for every year
FIRST_YEAR, LAST_YEAR = 1970, 2999


@dataclass(frozen=True)
class Days:
    """One entry of `not_on`."""

    first: date
    last: date
    is_yearly: bool

    def __contains__(self, day: date) -> bool:
        if self.is_yearly:
            day = day.replace(year=LEAP_YEAR)
        if self.first > self.last:  # It runs over the new year.
            return day >= self.first or day <= self.last
        return self.first <= day <= self.last


def read_days(written: str) -> Days:
    ends = [end.strip() for end in written.split("..", 1)]
    is_yearly = not re.fullmatch(DATE, ends[0])
    if is_yearly:
        ends = [f"{LEAP_YEAR}-{end}" for end in ends]
    require(
        all(re.fullmatch(DATE, end) for end in ends),
        f"{quoted(written)} is not a day; write it like 2030-12-24, 12-25 or 2030-08-02..2030-08-13",
    )
    try:
        days = Days(date.fromisoformat(ends[0]), date.fromisoformat(ends[-1]), is_yearly)
    except ValueError:
        raise InvalidInput(f"{quoted(written)} names a day that does not exist") from None
    require(is_yearly or days.first <= days.last, f"{quoted(written)} runs backwards")
    return days


def read_moment(written: str) -> datetime:
    """A date, perhaps with a time and an offset."""
    require(
        DATE_AND_TIME.fullmatch(written.upper()),
        f'{quoted(written)} is not a date; write it like 2030-06-01 or "2030-06-01 09:00"',
    )
    try:
        moment = datetime.fromisoformat(written.upper()).replace(microsecond=0)
    except ValueError:
        raise InvalidInput(f"{quoted(written)} names a day or a time that does not exist") from None
    require(FIRST_YEAR <= moment.year <= LAST_YEAR, f"{quoted(written)} is not from {FIRST_YEAR} to {LAST_YEAR}")
    return moment


def beginning(written: str, zone: tzinfo) -> float:
    return _instant(read_moment(written), zone)


def end(written: str, zone: tzinfo) -> float:
    """The last time that is included. A date without a time includes all of that day."""
    if re.fullmatch(DATE, written):
        return _instant(read_moment(written) + timedelta(days=1), zone) - 1
    return beginning(written, zone)


def _instant(moment: datetime, zone: tzinfo) -> float:
    if moment.tzinfo:
        return moment.timestamp()
    return cron.once(moment.replace(tzinfo=zone))


def check_cron(value: object) -> str:
    expression = values.words(value)
    if not cron.is_reboot(expression):
        cron.parse(expression)
    return expression


def check_every(value: object) -> str:
    written = values.limit(value)
    require(text.seconds(written) % 60 == 0, "must be a whole number of minutes, since the tick comes once a minute")
    return written


def check_moment(value: object) -> str:
    written = values.date_text(value)
    read_moment(written)
    return written


def check_days(value: object) -> str:
    written = values.date_text(value)
    read_days(written)
    return written


def check_together(written: Mapping[str, object]) -> None:
    require(not written.get("cron") or "every" not in written, "a job has `cron` or `every`, not both")
    if "starts" in written and "ends" in written:
        zone = text.zone(str(written["tz"]) if "tz" in written else None)
        starts, ends = beginning(str(written["starts"]), zone), end(str(written["ends"]), zone)
        require(starts <= ends, "`ends` is before `starts`")
