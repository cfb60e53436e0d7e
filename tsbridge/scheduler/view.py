"""What the database says of a host's unfinished runs, as `blocker` asks for it."""

from collections import defaultdict
from copy import copy
from functools import cached_property

from tsbridge.db import tuned
from tsbridge.db.holds import Holds
from tsbridge.db.models import Queue, Run
from tsbridge.scheduler.blockers import turn_of


class StoredView:
    """The active runs are read when they are first needed, so it lasts only until one ends."""

    def __init__(self, host: str, now: float, holds: Holds, queues: dict[str, Queue]) -> None:
        self.host = host
        self.now = now
        self.holds = holds
        self.queues = queues
        self.starting: list[Run] = []  # these are about to be handed over

    def with_started(self, runs: list[Run]) -> "StoredView":
        """As it would be if these runs had started too."""
        other = copy(self)
        other.starting = self.starting + runs
        return other

    def slots(self, queue: str | None) -> int:
        return sum(each.definition.slots for name, each in self.queues.items() if queue in (None, name))

    @cached_property
    def _active(self) -> dict[str | None, list[Run]]:
        by_job = defaultdict(list)
        for run in sorted(tuned.ACTIVE_RUNS.rows(host=self.host), key=lambda run: run.id):
            by_job[run.job].append(run)
        return by_job

    def under_way(self, job: str) -> list[Run]:
        starting = [run for run in self.starting if run.job == job and run not in self._active[job]]
        return self._active[job] + starting + tuned.RETRYING.rows(host=self.host, job=job)

    def next_to_start(self, job: str) -> Run | None:
        for is_backfill in (False, True):
            found = tuned.OLDEST_BLOCKED.rows(host=self.host, thing=turn_of(job, is_backfill))
            found += tuned.OLDEST_READY_OF_JOB.rows(host=self.host, job=job, but="" if is_backfill else "backfill")
            if found:
                return min(found, key=lambda run: run.id)
        return None

    def is_cut_off_around(self, clean_up: Run) -> bool:
        chains = _cut_off_around(clean_up)
        # Further out only commands count, or two nested chains would each wait for the other's clean-up.
        return bool(chains) and (bool(_being_stopped(chains[0])) or _is_stopping_a_command(chains[-1]))


def _cut_off_around(run: Run) -> list[Run]:
    """The chains around it that are cut off, from its own outwards."""
    chain = Run.select(Run.id, Run.parent).where(Run.id == run.parent, Run.stop.is_null(False)).first()
    return [chain, *_cut_off_around(chain)] if chain else []


def _being_stopped(chain: Run) -> list[Run]:
    return [step for step in Run.select(Run.id, Run.stop, Run.has_command).where(Run.parent == chain.id) if step.stop]


def _is_stopping_a_command(chain: Run) -> bool:
    return any(step.has_command or _is_stopping_a_command(step) for step in _being_stopped(chain))
