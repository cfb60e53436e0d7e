"""Stops an imported line that tests the date from running late, when it would test the wrong day."""

import re

from tsbridge.jobs import cron
from tsbridge.jobs.values import Table

READS_CLOCK = re.compile(r"(?<![\w.-])(?:g?date|n?cal)(?![\w./=-])|localtime|strftime|datetime|%\([^()]*\)T")
TESTING_PROGRAM = r"(?:^|[(|{!`'\"]|\b(?:then|else|do)\s)\s*+(?:[\w/]*/)?(?:test|expr|if|elif|case|[ef]?grep|awk)\s"
TESTS = re.compile(rf"{TESTING_PROGRAM}|\s\]|(?<!\$)\(\(|\bexit ?\(")
REMARK = "it tests the date, so a run that cannot start in the hour that it is due in is missed, and is not made up"


def tests_the_date(command: str) -> bool:
    """Whether it reads the clock in or before a test. Quotes are ignored, since `sh -c` may run what is in them."""
    has_read_clock = False
    for part in re.split(r"&&|\|\||;", command)[:-1]:  # The last one guards nothing.
        if READS_CLOCK.search(part):
            has_read_clock = True
        if has_read_clock and TESTS.search(part):
            return True
    return False


def on_time(expression: str, jitter: int) -> Table:
    """The keys for a start within the hour, which keeps the day too. `jitter` may use half of the minutes left."""
    minutes_left = 60 - max(cron.parse(expression).fields[0].values)
    jitter = min(jitter, minutes_left // 2)
    return {"jitter": f"{jitter}m" if jitter else None, "catch_up": "none", "deadline": f"{minutes_left - jitter}m"}
