"""The command that cron or systemd runs as the tick, and how `crontab` and `systemctl` are called."""

import os
import shutil
import sys
from collections.abc import Sequence

from tsbridge import programs
from tsbridge.errors import Unavailable
from tsbridge.launchers import python


def tick_command() -> list[str]:
    """The program that the tick is an argument of."""
    script = os.path.abspath(sys.argv[0])
    return [script] if os.path.basename(script) == "tsbridge" else [python(), "-P", "-m", "tsbridge"]


def call(argv: Sequence[str], advice: str, stdin: bytes = b"") -> str:
    """In the user's own environment, which says where their systemd is. `advice` is for a program that is missing."""
    if not shutil.which(argv[0]):
        raise Unavailable(f"there is no {argv[0]} command; {advice}")
    return programs.call(argv, {**os.environ, "LC_ALL": "C"}, stdin=stdin)
