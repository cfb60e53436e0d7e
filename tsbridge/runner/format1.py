"""Reads the ticket of a worker of release 0.1.0, which may still be running its command after an upgrade.

Such a ticket has the worker's status in its first sector, then the command, and then the secrets of its `env_file`.
The output is in a file in `output`, and nobody has masked it yet.
"""

import marshal
import os
import time

from tsbridge.runner import output, records, tickets
from tsbridge.runner.lean import Record

STATUS_SIZE = 512
CHUNK = 1 << 20
ALARM_INTERVAL = 3600
HUSHED_FOR = 300


class Status(Record):
    worker: str | None = None
    output: str | None = None  # the file's name
    command: str | None = None  # the identity of its process, once it has started
    started: float | None = None
    ended: float = 0
    code: int | None = None
    cause: str | None = None


class OldTicket:
    def __init__(self, fd: int) -> None:
        self.worker_alive = tickets.is_locked(fd)  # this is tried first: once the lock is free, the status is final
        data = records.read_all(fd)
        statuses = _values(data[:STATUS_SIZE])
        self.status = Status(**marshal.loads(statuses[0])) if statuses else Status()
        rest = _values(data[STATUS_SIZE:])
        # The secrets are added only after the command's process has begun.
        self.may_have_secrets = not rest or bool(marshal.loads(rest[0])["env_file"])
        self.secrets: list[bytes] = marshal.loads(rest[1]) if len(rest) > 1 else []


def _values(data: bytes) -> list[bytes]:
    return [body for body, _ in records.bodies(data)]


def _read(home: str, token: str) -> OldTicket | None:
    for stage in (tickets.RUNNING, tickets.DONE):
        try:
            with open(tickets.path(home, token, stage), "rb", buffering=0) as file:
                return OldTicket(file.fileno())
        except FileNotFoundError:
            continue
    return None


def look(home: str, token: str) -> tickets.ClaimedTicket | None:
    """What today's worker would have written. The output is put where today's worker would have put it."""
    old = _read(home, token)
    if old is None:
        return None
    status, run = old.status, tickets.run_of(token) or 0
    ticket = tickets.ClaimedTicket(old.worker_alive)
    if status.worker:
        ticket.add(tickets.Claim(worker=status.worker, worker_token=token, ts_id=None))
    if status.started is None:
        return ticket
    ticket.add(tickets.Starting(run=run, time=status.started, marks={}))
    ticket.add(tickets.Spawned(process=status.command))
    log = _log_path(home, token)
    _make_log(home, token, old)
    if status.code is not None and not old.worker_alive:
        kept = output.kept_of(log)
        result = tickets.Result(run=run, started=status.started, ended=status.ended, code=status.code)
        result.cause = status.cause
        result.size = kept.size
        result.output = kept.ends
        result.has_log = kept.has_log
        ticket.add(result)
        ticket.add(tickets.Closed())
    return ticket


def _log_path(home: str, token: str) -> str:
    return f"{home}/logs/{tickets.log_name(token, tickets.run_of(token) or 0)}"


def _make_log(home: str, token: str, old: OldTicket) -> None:
    log = _log_path(home, token)
    # A cycle of 0.1.0 moved the file to `logs` just before it recorded the result.
    places = (f"{home}/output/{old.status.output}", f"{home}/logs/{token}.log")
    source = next(filter(os.path.isfile, places), None)
    try:
        if source is None or (os.path.exists(log) and os.path.getsize(log) == os.path.getsize(source)):
            return
        if not old.may_have_secrets and _link(source, log):
            return
        if not old.worker_alive:
            _copy_masked(source, f"{home}/output/{os.urandom(8).hex()}.draft", log, old.secrets)
    except OSError:  # the result counts for more than the output, and the disk may be full
        return


def _link(source: str, log: str) -> bool:
    """This costs nothing, and the log grows with the output."""
    try:
        os.link(source, log)
    except OSError:
        return os.path.exists(log) and os.path.samefile(source, log)
    return True


def _copy_masked(source: str, draft: str, log: str, secrets: list[bytes]) -> None:
    from tsbridge.runner.secrets import Masker

    stream = Masker(secrets).start()
    try:
        with open(source, "rb") as plain, open(draft, "wb", opener=records.private) as masked:
            # A process that the command left behind may go on writing for ever.
            for _ in range(0, os.path.getsize(source), CHUNK):
                masked.write(stream.feed(plain.read(CHUNK)))
            masked.write(stream.feed(b"", last=True))
        os.rename(draft, log)
    finally:
        records.remove(draft)


def hush_background_process(home: str) -> None:
    """One of 0.1.0 may linger. It exits at the sight of the new format, and should not alert that it cannot go on.

    It sends that alert only if this file is over an hour old. A tick of 0.1.0 that cron still calls does so later.
    """
    mark = f"{home}/locks/emergency"
    os.close(records.private(mark, os.O_CREAT))
    when = time.time() - ALARM_INTERVAL + HUSHED_FOR
    os.utime(mark, (when, when))


def output_name(home: str, token: str) -> str | None:
    old = _read(home, token)
    return old.status.output if old else None


def discard(home: str, token: str) -> None:
    """Once the result is recorded, and before the ticket goes."""
    if name := output_name(home, token):
        records.remove(f"{home}/output/{name}")
    log = _log_path(home, token)
    if not output.kept_of(log).has_log:
        records.remove(log)
