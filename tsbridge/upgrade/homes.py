"""Converts the files that an earlier release has left in a home. It is safe to run again.

What had not started loses its ticket, and so is handed over again. The tickets with results that are not recorded yet
are rewritten in the present format.
"""

import marshal
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from tsbridge.errors import Unavailable
from tsbridge.runner import output, processes, records, tickets
from tsbridge.runner.secrets import Masker
from tsbridge.upgrade.format2 import behind_stars, is_format_1, renamed

NEED_NOTHING = (3, 4)  # the formats whose files are read as they are
STATUS_SIZE = 512
CHUNK = 1 << 20
ALARM_INTERVAL = 3600
HUSHED_FOR = 300


def upgrade(home: Path) -> None:
    """The caller holds the cycle lock. Raises Unavailable while a command of 0.1.0 or 0.2.0 runs."""
    _finished_tickets(home)
    shutil.rmtree(home / "workers", ignore_errors=True)  # without its pass, a worker of 0.2.0 starts nothing more
    for path in [*home.glob("tickets/*.ticket"), *home.glob("tickets/*.draft")]:
        path.unlink(missing_ok=True)
    for ticket in _finished_tickets(home):  # again, since a worker may have claimed one meanwhile
        ticket.rewrite()
    for path in _claimed(home):
        _list_secrets(home, path)
    for path in list(home.glob("receipts/*")):
        _convert_receipt(home, path)


def hush_background_process(home: Path) -> None:
    """An old one may linger. It exits at the sight of the new format, and should not alert that it cannot go on.

    It sends that alert only if its mark is over an hour old. An old tick that cron still calls does so later.
    """
    when = time.time() - ALARM_INTERVAL + HUSHED_FOR
    for mark in (home / "locks/emergency", home / "locks/crash_reported"):  # that of 0.1.0, and that of 0.2.0
        mark.touch(0o600)
        os.utime(mark, (when, when))


class _Ticket:
    """Of format 1. It has the worker's status in its first sector, then the command, and then the command's secrets."""

    def __init__(self, home: Path, path: Path) -> None:
        self._home = home
        self._path = path
        self._run = int(path.name.split(".")[1])
        with open(path, "rb") as file:
            self.is_running = tickets.is_locked(file.fileno())
            data = file.read()
        statuses = [marshal.loads(body) for body in _bodies(data[:STATUS_SIZE])]
        rest = [marshal.loads(body) for body in _bodies(data[STATUS_SIZE:])]
        self._status = statuses[0] if statuses else {}
        self._secrets = rest[1] if len(rest) > 1 else []
        self.description = _described(self._run, self._status.get("command"))
        if "code" in self._status:
            return
        if processes.pid_of(self._status.get("command")):  # it may have outlived its worker
            self.is_running = True
        if rest and not rest[0]["local"] and path.suffix == ".running":  # a lock on another machine may not show
            self.is_running = True
            self.description += f" (if Slurm no longer has it, rename {path} to end in .done)"

    def rewrite(self) -> None:
        status, token = self._status, renamed(self._path.stem)
        log = self._home / f"logs/{token}.{self._run}.log"
        # A cycle of 0.1.0 moved the output to `logs` just before it recorded the result.
        places = (self._home / f"output/{status.get('output')}", self._home / f"logs/{self._path.stem}.log")
        sources = [path for path in places if path.is_file()]
        if sources:
            self._make_log(sources[0], log)
        content = _packed("Claim", worker=status.get("worker"), worker_token=token, ts_id=None)
        if "started" in status:
            content += _packed("Starting", run=self._run, time=status["started"], marks={})
        if "code" in status:
            kept = output.kept_of(str(log))
            end = {name: status[name] for name in ("started", "ended", "code", "cause")}
            content += _packed("Result", run=self._run, size=kept.size, output=kept.ends, has_log=kept.has_log, **end)
            content += _packed("Closed")
            if not kept.has_log:
                log.unlink(missing_ok=True)
        _write(self._home, self._home / f"tickets/{token}.done", content)
        for path in (self._path, *sources):
            path.unlink()

    def _make_log(self, source: Path, log: Path) -> None:
        """Nobody has masked the output yet."""
        log.unlink(missing_ok=True)
        if not self._secrets:
            os.link(source, log)
            return
        stream = Masker(self._secrets).start()
        with open(source, "rb") as plain, open(log, "wb", opener=records.private) as masked:
            # A process that the command left behind may go on writing for ever.
            for _ in range(0, source.stat().st_size, CHUNK):
                masked.write(stream.feed(plain.read(CHUNK)))
            masked.write(stream.feed(b"", last=True))


def _claimed(home: Path) -> list[Path]:
    return [path for stage in tickets.CLAIMED_STAGES for path in home.glob(f"tickets/*.{stage}")]


def _finished_tickets(home: Path) -> list[_Ticket]:
    """Those of format 1. Raises Unavailable if a ticket of either format is not finished."""
    first = [_Ticket(home, path) for path in _claimed(home) if is_format_1(path.stem)]
    _refuse_if_any("0.1.0", [ticket.description for ticket in first if ticket.is_running])
    second = [tickets.look(str(home), path.stem) for path in _claimed(home) if not is_format_1(path.stem)]
    running = [ticket for ticket in second if ticket and ticket.is_alive and not ticket.is_finished]
    _refuse_if_any("0.2.0", [_described(_run_in_hand(ticket), ticket.process) for ticket in running])
    return first


def _run_in_hand(ticket: tickets.Ticket) -> int:
    return ticket.current.run if ticket.current else min(ticket.commands)


def _described(run: int, process: str | None) -> str:
    return f"run {run} in process {processes.pid_in(process)}" if process else f"run {run}"


def _refuse_if_any(release: str, running: list[str]) -> None:
    if running:
        raise Unavailable(
            f"tsbridge {release} is still running {', '.join(running)}, so nothing was upgraded. Let those end, or "
            "kill them. Until then this version starts no work, not even a chain's clean-up"
        )


def _list_secrets(home: Path, path: Path) -> None:
    """In format 2, a result has a masked copy of its outputs in place of the list of their secrets."""
    content = b""
    for body in _bodies(path.read_bytes()):
        kind, fields = marshal.loads(body)
        if masked := fields.pop("masked_outputs", None):
            fields["secrets"] = behind_stars(fields["outputs"], masked)
        content += _packed(kind, **fields)
    _write(home, path, content)


def _convert_receipt(home: Path, path: Path) -> None:
    """Those of workers go, since their results are in their tickets. Format 1 did not name a receipt's kind."""
    for body in _bodies(path.read_bytes()):
        value = marshal.loads(body)
        kind, fields = (None, value) if isinstance(value, dict) else value
        if kind in (None, "WorkerReceipt") and "token" in fields:
            if fields["output"]:
                (home / "output" / Path(fields["output"]).name).unlink(missing_ok=True)
            path.unlink()
        elif kind is None:
            _write(home, path, _packed("HandReceipt", **fields))


def _bodies(data: bytes) -> Iterator[bytes]:
    """Each has four bytes of length and four of checksum before it."""
    while body := data[8 : 8 + int.from_bytes(data[:4])]:
        if zlib.crc32(body).to_bytes(4) != data[4:8]:
            return
        yield body
        data = data[8 + len(body) :]


def _packed(kind: str, **fields: object) -> bytes:
    body = marshal.dumps((kind, fields), 4)
    return len(body).to_bytes(4) + zlib.crc32(body).to_bytes(4) + body


def _write(home: Path, path: Path, content: bytes) -> None:
    draft = home / "output/upgrade.draft"
    with open(draft, "wb", opener=records.private) as file:
        file.write(content)
    records.sync(str(draft))
    draft.rename(path)
    records.sync(str(path.parent))
