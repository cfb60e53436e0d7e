"""Receipts: files in which the hook saves what ts told it, until a cycle has recorded that."""

import os
import time

from tsbridge.runner import records
from tsbridge.runner.lean import Record

RETRY_EVERY = 2


class ExitReceipt(Record):
    """A worker has ended. Its results are in its tickets."""

    worker: str
    level: int
    output: str


class HandReceipt(Record):
    """A command that was queued with plain ts has ended. A copy of its output has the receipt's name."""

    queue: str
    ts_id: int
    level: int
    ended: float
    command: str
    cwd: str


Receipt = ExitReceipt | HandReceipt


def save_exit(home: str, worker: str, level: int, output: str) -> None:
    try:
        _write(home, os.urandom(8).hex(), ExitReceipt(worker=worker, level=level, output=output), durable=False)
    except OSError:  # nothing is lost, since the worker has saved its results itself
        return


def save_by_hand(home: str, ts_id: int, level: int, output: str, command: str) -> None:
    name = os.urandom(8).hex()
    queue = os.path.basename(os.environ.get("TS_SOCKET", "default"))
    cwd = os.environ.get("PWD", "/")
    receipt = HandReceipt(queue=queue, ts_id=ts_id, level=level, ended=time.time(), command=command, cwd=cwd)
    # A command queued by hand has no other witness, so the hook keeps the slot until there is room to write.
    while os.path.exists(home):
        try:
            _copy_output(output, f"{home}/output/{name}", command)
            _write(home, name, receipt, durable=True)
            return
        except OSError:
            time.sleep(RETRY_EVERY)


def _copy_output(source: str, target: str, command: str) -> None:
    """The original stays where `ts -c` looks for it."""
    import shutil

    with open(target, "wb", opener=records.private) as copy:
        if os.path.isfile(source):
            header = os.fsencode(command) + b"\n\0"  # the justanhduc fork begins the file with this
            with open(source, "rb") as original:
                copy.write(original.read(len(header)).removeprefix(header))
                shutil.copyfileobj(original, copy)


def _write(home: str, name: str, receipt: Receipt, durable: bool) -> None:
    draft = f"{home}/output/{name}.receipt"
    with open(draft, "wb", opener=records.private) as file:
        file.write(records.pack(receipt))
    if durable:
        records.sync(draft)
    os.rename(draft, f"{home}/receipts/{name}")
    if durable:
        records.sync(f"{home}/receipts")


def load(home: str) -> dict[str, Receipt | None]:
    """Receipts by name. A damaged one is None."""
    found = {}
    for name in os.listdir(f"{home}/receipts"):
        with open(f"{home}/receipts/{name}", "rb", buffering=0) as file:
            found[name] = _parse(file.read())
    return found


def _parse(data: bytes) -> Receipt | None:
    for record, _ in records.unpack(data, (ExitReceipt, HandReceipt)):
        if isinstance(record, Receipt):
            return record
    return None
