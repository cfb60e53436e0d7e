"""Learns from tickets and receipts what has started, ended or died, and records it."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from tsbridge.alerts import decide as alerts
from tsbridge.db.models import Attempt, Run
from tsbridge.jobs import definitions as spec
from tsbridge.runner import output, processes, receipts, tickets
from tsbridge.scheduler import states as runs
from tsbridge.scheduler.context import Round
from tsbridge.scheduler.states import End
from tsbridge.text import printable

Record = Callable[[], object]
REFUSED_DELAY = 3  # before a run whose worker failed is handed over again


def gather(round: Round, dropped: Mapping[str, bool]) -> list[Record]:
    """Read the files, which may take long, and return what to do in the transaction.

    `dropped` says whether a spooler has let go of a token, for those about which it has just answered.
    """
    home = round.home.path
    heard = receipts.load(home)
    by_token = {receipt["token"]: receipt for receipt in heard.values() if "token" in receipt}
    names = set(os.listdir(f"{home}/tickets"))
    active = {run.token: run for run in Run.active(round.host.name).where(Run.token.is_null(False))}
    records: list[Record] = []
    for token, run in active.items():
        if f"{token}.ticket" not in names or dropped.get(token) or token in by_token:
            records += _inspect(round, run, token, dropped.get(token, False), by_token.get(token))
    strays = {name.rpartition(".")[0] for name in names}.union(by_token).difference(active)
    if strays:
        records.append(partial(_clear_strays, round, strays, by_token))
    for name, receipt in heard.items():
        if "command" in receipt:
            records.append(partial(_by_hand, round, name, receipt, output.keep(round.home, name, f"{name}.log")))
        elif not receipt:
            text = f"If it was for a command queued by hand, that is unrecorded; its output is {home}/output/{name}."
            records.append(partial(alerts.notice, round, "receipt", "a receipt from the hook is damaged", text))
        round.discard(f"receipts/{name}")
    return records


def _inspect(round: Round, run: Run, token: str, dropped: bool, receipt: Mapping[str, Any] | None) -> Iterator[Record]:
    home, local = round.home.path, round.spooler(run.queue).local
    if receipt and run.ts_id is None:  # whoever handed it over died before it could store the id
        yield partial(run.change, ts_id=receipt["ts_id"])
    if dropped or receipt:
        if tickets.take_back(home, token):
            yield partial(_never_started, round, run, receipt, local)
            return
    elif os.path.exists(tickets.path(home, token, "ticket")):
        return
    taken = tickets.look(home, token)
    if taken is None:  # taken back, or not yet on the disk when the power went; a ticket that was taken stays
        lost = End("lost", reason="its ticket has vanished")
        yield partial(runs.put_back, run) if run.state == "queued" else partial(runs.end_attempt, round, run, lost, {})
        return
    status = taken.status
    end = _result(run, status) if "code" in status else _stop_orphan(round, run, taken)
    if end is None and (taken.alive or not (local or dropped)):
        if run.state == "queued" and "command" in status:
            yield partial(run.change, state="running", started_at=status["started"], expires_at=None)
        return
    name = status.get("output") or os.path.basename(receipt["output"] if receipt else token)
    _discard(round, token, name)
    # After a reboot, or from another machine, a status without a command may only be out of date.
    if end is None and "command" not in status and status.get("worker", "").startswith(processes.boot()):
        yield partial(_never_started, round, run, receipt, local)
        return
    run.started_at = status.get("started", run.started_at)
    end = end or End(run.stop or "lost", reason="its worker or its machine died before the result was saved")
    yield partial(runs.end_attempt, round, run, end, output.keep(round.home, name, f"{token}.log", taken.secrets))


def _result(run: Run, status: Mapping[str, Any]) -> End:
    signal = -status["code"] if status["code"] < 0 else None
    end = End("failed" if status["code"] else "succeeded", 128 + signal if signal else status["code"], signal)
    if status["cause"] == "timeout":
        end = end._replace(state="timeout", exit_code=124, reason=f"it ran longer than {run.spec['timeout']}")
    elif status["cause"]:
        end = end._replace(state=run.stop or "failed", reason=None if run.stop else "it was stopped from outside")
    return end._replace(ended_at=status["ended"])


def _stop_orphan(round: Round, run: Run, taken: tickets.Taken) -> End | None:
    """A command whose worker was killed goes on, but nobody else would enforce its timeout or a cancel."""
    pid = None if taken.minded else processes.pid_of(taken.status.get("command"))
    timeout = spec.duration(run.spec, "timeout")
    if not pid or not (run.stop or (timeout and round.now > taken.status["started"] + timeout)):
        return None
    processes.terminate(pid, min(spec.duration(run.spec, "grace") or 0, 10))
    return None if taken.alive else End(run.stop) if run.stop else End("timeout", 124)


def _never_started(round: Round, run: Run, receipt: Mapping[str, Any] | None, local: bool) -> None:
    if receipt and receipt["level"]:
        name = os.path.basename(receipt["output"])
        said = printable(output.keep(round.home, name, name).get("output", b"")[-1000:], keep="\n")
        cause = f"The worker exited with {receipt['level']}.\n{said}"
        round.discard(f"output/{name}")
    elif not local:
        cause = "It was cancelled from outside while it waited, or the node cannot run the worker in the home."
    else:
        runs.put_back(run)
        return
    alerts.notice(round, f"worker {run.queue}", f"run {run.id} did not start, and is handed over again", cause)
    runs.put_back(run, round.now + REFUSED_DELAY)


def _discard(round: Round, token: str, name: str | None) -> None:
    if name:
        round.discard(f"output/{name}")
    round.discard(f"tickets/{token}.running")
    round.discard(f"tickets/{token}.done")


def _clear_strays(round: Round, tokens: set[str], by_token: Mapping[str, Mapping[str, Any]]) -> None:
    """These were recorded already, or taken back, or are for a run that the database does not have."""
    ids = [number for token in tokens if (number := tickets.run_of(token))]
    known = {tickets.PROBE, *(run.id for run in Run.select(Run.id).where(Run.id << ids))}
    for token in tokens:
        unused = tickets.take_back(round.home.path, token)
        taken, receipt = tickets.look(round.home.path, token), by_token.get(token)
        if taken and taken.alive and "code" not in taken.status:
            continue
        name = taken.status.get("output") if taken else None
        _discard(round, token, os.path.basename(receipt["output"]) if receipt else name)
        if tickets.run_of(token) not in known and (receipt or not unused):
            text = f"The worker was called with {printable(token)}. Was the database replaced, or restored from a copy?"
            alerts.notice(round, "unknown run", "a worker was called for a run that does not exist", text)


def _by_hand(round: Round, name: str, receipt: Mapping[str, Any], kept: Mapping[str, Any]) -> None:
    round.discard(f"output/{name}")
    if Run.select().where(Run.key == name).exists():
        return
    level = receipt["level"]
    end = {"state": "failed" if level else "succeeded", "exit_code": level, "ended_at": receipt["ended"]}
    run = Run.create(
        host=round.host.name,
        queue=printable(receipt["queue"])[:32],
        spec={"command": receipt["command"], "cwd": receipt["cwd"], "by_hand": True},
        key=name,
        ts_id=receipt["ts_id"],
        due_at=receipt["ended"],
        reason="queued by hand" + (", where 255 may also mean a signal or a missing program" if level == 255 else ""),
        **end,
    )
    Attempt.insert(run=run.id, number=1, ts_id=run.ts_id, **end, **kept).execute()
    alerts.run_ended(round, run)
