#!/usr/bin/env python3
"""The TS_ONFINISH hook. ts calls it after every job, with the job id, the error level, the output file and the command.

It saves what it was told as a receipt. Then it runs a cycle, which updates the run's row, queues a chain's next steps
and raises the alert. If another process is running cycles, as in a burst, it only wakes that one.
"""

import os
import select
import sys

from tsbridge.runner import receipts, tickets, wakeup

A_MOMENT = 1.0  # ts keeps the slot for as long as the hook runs


def main(home: str, arguments: list[str]) -> None:
    """Nobody sees what a hook prints, so a crash goes to the home's log of errors."""
    try:
        record(home, arguments)
    except Exception:
        import traceback

        from tsbridge.home import Home

        Home(home).log_error(traceback.format_exc())
        raise


def record(home: str, arguments: list[str]) -> None:
    ts_id, error_level, output, command = [*arguments, "", ""][:4]  # `ts -n` passes only the first two
    level = int(error_level) % 256
    program, _, worker = command.partition(" ")
    wakeup.close_descriptors(above=2)
    if program != tickets.WORKER:
        receipts.save_by_hand(home, int(ts_id), level, output, command)
        wakeup.wake(home)  # this hook has its caller's surroundings, which no job may inherit
        return
    receipts.save_exit(home, worker, level, output)
    cycles = wakeup.take_cycles(home, alone=True)
    if cycles is None:
        wakeup.wake(home, word=wakeup.NEWS_OF_TICKET)
    else:
        run_cycles(home, cycles)


def run_cycles(home: str, cycles: int) -> None:
    """In a child, so that a slow database or spooler keeps the slot for only a moment."""
    has_ended, kept_by_child = os.pipe()
    if os.fork():
        os.close(cycles)
        os.close(kept_by_child)
        select.select([has_ended], [], [], A_MOMENT)
        return
    try:
        wakeup.leave_caller()
        from tsbridge import unattended

        unattended.after_worker(home, cycles)
    finally:
        os._exit(0)


if __name__ == "__main__":
    from tsbridge.home import default_path

    main(default_path(), sys.argv[1:])
