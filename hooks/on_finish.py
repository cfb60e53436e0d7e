#!/usr/bin/env python3
"""The TS_ONFINISH hook. ts calls it with the job id, the error level, the output file and the command.

It holds a slot until it exits and has no usable standard streams, so it only saves a receipt and wakes the
advancing process, which updates the row, starts what comes next and raises the alert.
"""

import os
import sys


def main(arguments: list[str]) -> None:
    from tsbridge.spool import receipts, wake

    home = os.environ["TSBRIDGE_HOME"]
    ts_id, error_level, output, command = [*arguments, "", ""][:4]  # `ts -n` passes only the first two
    queue = os.path.basename(os.environ.get("TS_SOCKET", "default"))
    receipts.save(home, queue, int(ts_id), int(error_level), output, command)
    wake.wake(home)


if __name__ == "__main__":
    # It runs without site-packages, to start fast. The package is one folder up in a checkout and two in a wheel.
    above = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    sys.path.append(os.path.dirname(above) if os.path.exists(f"{above}/__init__.py") else above)
    main(sys.argv[1:])
    os._exit(0)
