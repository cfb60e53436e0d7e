"""Honours a webhook's Retry-After. The time at which sending may go on is kept as a file's mtime."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.monitor.alerts.survival import stamp_file
from tsbridge.text import DAY, stamp

LONGEST = DAY
WAITED_OUT = 5  # seconds; after a longer rest, the next tick tries again


class AskedToRest(Unavailable):
    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


@contextmanager
def observed(home: Home, url: str, is_test: bool) -> Iterator[None]:
    """Around the sending of one alert. Raises Unavailable while the URL rests, unless a person is testing it."""
    mark = f"{home.path}/locks/rest.{hashlib.sha256(url.encode()).hexdigest()[:16]}"
    left = 0.0
    with suppress(OSError):  # when the home is the trouble, the alert is needed all the more
        left = os.stat(mark).st_mtime - home.now()
    if 0 < left <= WAITED_OUT:
        time.sleep(left)
    elif 0 < left <= LONGEST and not is_test:  # a longer one was begun by a clock that has since been put back
        raise Unavailable(f"its service has asked for no more until {stamp(home.now() + left)}")
    with suppress(OSError):
        os.unlink(mark)
    try:
        yield
    except AskedToRest as asked:
        with suppress(OSError):
            stamp_file(mark, home.now() + min(asked.seconds, LONGEST))
        raise
