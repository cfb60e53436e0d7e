"""What the hook heard from ts, kept in a file until a cycle has recorded it."""

import marshal
import os
import time

from tsbridge.runner import passes, records
from tsbridge.runner.lean import Record

RETRY_EVERY = 2


class WorkerReceipt(Record):
    """A worker has ended. Its results are in its tickets."""

    token: str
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


Receipt = WorkerReceipt | HandReceipt


def save(home: str, queue: str, ts_id: int, error_level: int, output: str, command: str) -> None:
    name = os.urandom(8).hex()
    level = error_level % 256
    program, _, token = command.partition(" ")
    if program == passes.WORKER:
        try:
            _write(home, name, WorkerReceipt(token=token, level=level, output=output), durable=False)
        except OSError:  # nothing is lost, since the worker has saved its results itself
            return
        return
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
    for record, _ in records.unpack(data, (WorkerReceipt, HandReceipt)):
        if isinstance(record, Receipt):
            return record
    for body, _ in records.bodies(data):
        fields = marshal.loads(body)  # release 0.1.0 wrote the same fields, without the name of their kind
        return WorkerReceipt(**fields) if "token" in fields else HandReceipt(**fields)
    return None
