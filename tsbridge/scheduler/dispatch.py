"""Decides which pending runs may go on, and hands them to their spoolers."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from peewee import Case

from tsbridge.db.models import Job, Queue, Run, tuples
from tsbridge.errors import InvalidInput
from tsbridge.home import AWAY, cron_environment
from tsbridge.jobs import definitions as spec
from tsbridge.runner import tickets
from tsbridge.scheduler import states as runs
from tsbridge.scheduler.context import Round
from tsbridge.spoolers.protocol import Spooler
from tsbridge.text import zone

MOST_CHAINS = 100


class Dispatcher:
    def __init__(self, round: Round) -> None:
        self.round = round
        self.here = Run.host == round.host.name
        self.handed: dict[str, list[Run]] = {}  # by queue
        self.backlogged: set[str] = set()
        self.active: list[Run] = []
        self._paused: dict[str, bool] = {}

    def load_active(self) -> None:
        columns = Run.id, Run.job, Run.parent, Run.queue, Run.rank, Run.state, Run.token, Run.stop
        self.active = sorted(Run.active(self.round.host.name, *columns), key=lambda run: (-run.rank, run.id))

    def _paused_jobs(self, among: list[Run]) -> set[str]:
        if new := {run.job for run in among if run.job} - self._paused.keys():
            found = Job.select(Job.name).where(Job.name << list(new), Job.host == self.round.host.name, Job.paused)
            self._paused |= dict.fromkeys(new, False) | {job.name: True for job in found}
        return {name for name, paused in self._paused.items() if paused}

    def ready(self, limit: int, *which: Any) -> list[Run]:
        """The next runs to start. Those whose job is busy or paused are set aside, so that no later round sees them."""
        query = Run.select().where(Run.waits == "slot", self.here, *which).order_by(Run.rank.desc(), Run.id)
        while True:
            found = list(query.limit(limit))
            if not (names := list({run.job for run in found if run.job})):
                return found
            paused = self._paused_jobs(found)
            active = Run.active(self.round.host.name, Run.job)
            retrying = Run.select(Run.job).where(Run.job << names, Run.waits == "retry", self.here)
            busy = Counter(job for (job,) in tuples(active + retrying))
            kept, blocked = [], set()
            for run in found:
                if run.job in paused or (run.job and busy[run.job] >= self._at_once(run)):
                    blocked.add(run.job)
                else:
                    kept.append(run.id)
                    busy[run.job] += 1
            if not blocked:
                return found
            others = Run.job << list(blocked), Run.waits == "slot", self.here, Run.id.not_in(kept)
            Run.update(waits="turn").where(*others).execute()

    def _at_once(self, run: Run) -> float:
        """How many runs of its job may be under way. Chains hold no slot, so they need a limit of their own."""
        if spec.get(run.spec, "overlap") != "allow":
            return 1
        slots = sum(int(spec.get(queue.spec, "slots")) for queue in self.round.queues.values())
        return MOST_CHAINS + slots if run.slotless else float("inf")

    def fill(self, queue: Queue) -> None:
        """Keep the spooler's short window full, in the order of priority."""
        round, spooler = self.round, self.round.spooler(queue.name)
        window = spooler.slots + spooler.lookahead
        mine = [run for run in self.active if run.queue == queue.name and run.token]
        paused = self._paused_jobs([run for run in mine if run.state == "queued"])
        running = [run for run in mine if run.state == "running"]
        for place, run in enumerate(running + [run for run in mine if run.state == "queued"]):
            if run.state == "queued" and (queue.paused or run.job in paused or place >= window):
                runs.recall(round, run)
        if queue.paused or round.resting(queue):
            return
        which = Run.slotless == False, Run.queue == queue.name  # noqa: E712
        room = max(0, window - sum(run.state != "pending" for run in mine))
        found = self.ready(room + 1, *which)
        # A cluster's job would lose its place in line, which a chain's next step alone is not worth.
        best = found[0].rank - (not spooler.local) if found else float("-inf")
        overtaken = [run for run in mine if run.state == "queued" and run.rank < best]
        if freed := sum(runs.recall(round, run) for run in reversed(overtaken)):
            room += freed
            found = self.ready(room + 1, *which)
        if len(found) > room:
            self.backlogged.add(queue.name)
            if room < spooler.lookahead // 2 and not freed:  # a larger batch later costs less
                return
        if batch := found[:room]:
            self._write_tickets(spooler, batch)

    def _write_tickets(self, spooler: Spooler, batch: list[Run]) -> None:
        """Nobody knows of a ticket until it is enqueued, and that is after the commit."""
        for run in batch:
            run.token = tickets.new_token(run.queue, run.id)
            tickets.write(self.round.home.path, run.token, self._order(run, spooler))
        _set_each(batch, "token", state="queued", waits=None)
        self.handed[spooler.queue] = batch

    def _order(self, run: Run, spooler: Spooler) -> dict[str, Any]:
        command, shell, base = run.spec["command"], spec.get(run.spec, "shell"), cron_environment()
        try:
            due = datetime.fromtimestamp(int(run.due_at), zone(run.spec.get("tz")))
        except InvalidInput:
            due = datetime.fromtimestamp(int(run.due_at), UTC)
        facts = {
            "TSBRIDGE_HOME": self.round.home.path,
            "TSBRIDGE_JOB": run.owner or "",
            "TSBRIDGE_RUN": str(run.id),
            "TSBRIDGE_ATTEMPT": str(run.attempt),
            "TSBRIDGE_DUE": due.isoformat(),
        }
        return {
            "argv": [shell, "-c", command] if isinstance(command, str) else command,
            "cwd": run.spec.get("cwd", base["HOME"]),
            "env": base | {"SHELL": shell} | run.spec.get("env", {}),
            "env_file": run.spec.get("env_file"),
            "variables": (run.variables or {}) | facts | ({} if spooler.local else {AWAY: "1"}),
            "inherit": spooler.inherit,
            "stdin": run.spec.get("stdin"),
            "timeout": spec.duration(run.spec, "timeout"),
            "grace": spec.duration(run.spec, "grace"),
            "deadline": run.expires_at,
            "local": spooler.local,
            "limits": self.round.home.other_limits() if spooler.local else None,
        }

    def enqueue(self, queue: str, batch: list[Run]) -> None:
        """After the commit. What the spooler did not confirm is taken back, unless it has started all the same."""
        accepted = []
        with self.round.asking(queue):
            spooler = self.round.spooler(queue)
            spooler.fit()
            ids = spooler.enqueue({str(run.token): f"{run.title}#{run.id}" for run in batch})
            for run, ts_id in zip(batch, ids, strict=True):
                run.ts_id = ts_id
                accepted.append(run)
        with self.round.transaction():
            if accepted:
                _set_each(accepted, "ts_id")
            for run in batch[len(accepted) :]:
                runs.recall(self.round, run)


def _set_each(batch: list[Run], column: str, **same: object) -> None:
    """One statement for a column that differs from run to run."""
    each = Case(Run.id, [(run.id, getattr(run, column)) for run in batch])
    Run.update(**{column: each}, **same).where(Run.id << [run.id for run in batch]).execute()
