"""What the hook heard from ts, kept in a file until the engine has recorded it."""

import posix
import time

from tsbridge.runner import records as frames
from tsbridge.runner import tickets

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RETRY_EVERY = 2


def save(home: str, queue: str, ts_id: int, error_level: int, output: str, command: str) -> None:
    name = posix.urandom(8).hex()
    program, _, token = command.partition(" ")
    receipt = {"queue": queue, "ts_id": ts_id, "level": error_level % 256, "output": output, "ended": time.time()}
    if program == tickets.WORKER:
        try:
            _write(home, name, receipt | {"token": token}, durable=False)
        except OSError:  # no loss: the worker has saved the result itself
            return
        return
    # A command queued by hand has no other witness, so the hook keeps the slot until there is room to write.
    while posix.access(home, posix.F_OK):
        try:
            _copy_output(output, f"{home}/output/{name}", command)
            _write(
                home,
                name,
                receipt | {"command": command, "cwd": posix.environ.get(b"PWD", b"/").decode(errors="surrogateescape")},
                durable=True,
            )
            return
        except OSError:
            time.sleep(RETRY_EVERY)


def _copy_output(source: str, target: str, command: str) -> None:
    """The original stays where `ts -c` looks for it."""
    import os
    import shutil

    with open(target, "wb", opener=frames.private) as copy:
        if os.path.isfile(source):
            header = os.fsencode(command) + b"\n\0"  # the justanhduc fork begins the file with this
            with open(source, "rb") as original:
                copy.write(original.read(len(header)).removeprefix(header))
                shutil.copyfileobj(original, copy)


def _write(home: str, name: str, receipt: "dict[str, Any]", durable: bool) -> None:
    draft = f"{home}/output/{name}.receipt"
    with open(draft, "wb", opener=frames.private) as file:
        file.write(frames.pack(receipt))
    if durable:
        frames.sync(draft)
    posix.rename(draft, f"{home}/receipts/{name}")
    if durable:
        frames.sync(f"{home}/receipts")


def load(home: str) -> "dict[str, dict[str, Any]]":
    """Receipts by name. A damaged one is empty."""
    found = {}
    for name in posix.listdir(f"{home}/receipts"):
        with open(f"{home}/receipts/{name}", "rb", buffering=0) as file:
            try:
                found[name] = frames.read(file.fileno())[0]
            except frames.Damaged:
                found[name] = {}
    return found
