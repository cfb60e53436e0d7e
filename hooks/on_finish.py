#!/usr/bin/env python3
"""The TS_ONFINISH hook. ts calls it with the job id, the error level, the output file and the command.

It holds a slot until it exits and has no usable standard streams, so it only saves a receipt and rings for the
background process, which updates the row, starts what comes next and raises the alert. ts calls it through the
home's `bin/on_finish`, which rings by itself after a worker that has left nothing to save.
"""

import os
import sys

from tsbridge.runner import receipts, wakeup


def main(home: str, arguments: list[str]) -> None:
    ts_id, error_level, output, command = [*arguments, "", ""][:4]  # `ts -n` passes only the first two
    queue = os.path.basename(os.environ.get("TS_SOCKET", "default"))
    receipts.save(home, queue, int(ts_id), int(error_level), output, command)
    wakeup.ring(home)


if __name__ == "__main__":
    from tsbridge.home import default_path

    main(default_path(), sys.argv[1:])
