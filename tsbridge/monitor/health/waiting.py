"""What each unfinished run waits for. The cost does not grow with the number of waiting one-offs."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from peewee import SQL, fn

from tsbridge.db import tuned
from tsbridge.db.holds import Holds
from tsbridge.db.models import Queue, Run
from tsbridge.db.reads import queues_of, run_with_id
from tsbridge.db.statements import tuples
from tsbridge.scheduler.admission.blockers import blocker
from tsbridge.scheduler.admission.view import StoredView
from tsbridge.states import ACTIVE, OF_JOBS, UNFINISHED, Origin, State, Waits

IN_LINE = (Waits.SLOT, Waits.OVERLAP, Waits.LOCK)
LONGEST_LATE = 20  # the runs whose times passed first are looked at, wherever they are in their lines


@dataclass(frozen=True)
class Wait:
    reason: str
    behind: Run | None = None
    kind: Waits = Waits.SLOT
    lock: str | None = None
    is_explained: bool = True  # if not, the run should start at any moment


class Snapshot:
    """A host's unfinished work at one moment. Each part is read when it is first needed."""

    def __init__(self, host: str, now: float) -> None:
        self.host = host
        self.now = now
        self.suspects: set[int] = set()
        self._holders: dict[str, list[Run]] = {}

    @cached_property
    def holds(self) -> Holds:
        return Holds(self.host, 0)

    @cached_property
    def queues(self) -> dict[str, Queue]:
        return queues_of(self.host)

    @cached_property
    def view(self) -> StoredView:
        return StoredView(self.host, self.now, self.holds, self.queues)

    @cached_property
    def active(self) -> list[Run]:
        return sorted(Run.select().where(Run.state << ACTIVE, Run.host == self.host), key=lambda run: run.id)

    @cached_property
    def running(self) -> list[Run]:
        return [run for run in self.active if run.state == State.RUNNING]

    @cached_property
    def waiting(self) -> list[Run]:
        """Those that have waited longest, of each job and of each queue. If these move, the rest do."""
        runs = [run for run in self.active if run.state == State.QUEUED]
        runs += self.oldest_of_jobs
        for waits in (Waits.SLOT, Waits.LOCK, Waits.RETRY):
            runs += tuned.OLDEST_WITHOUT_JOB.rows(host=self.host, origin=Origin.ONE_OFF.value, waits=waits.value)
        late = tuned.LONGEST_LATE.rows(host=self.host, now=self.now, limit=LONGEST_LATE)
        runs += [run for run in late if run.state == State.PENDING]
        for queue in self.queues:
            for needs_slot in (True, False):
                runs += tuned.READY.rows(host=self.host, needs_slot=needs_slot, queue=queue, limit=1)
        by_id = {run.id: run for run in runs}
        return [by_id[number] for number in sorted(by_id)]

    @cached_property
    def oldest_of_jobs(self) -> list[Run]:
        """One for each job, origin and kind of wait."""
        runs: list[Run] = []
        for origin in OF_JOBS:
            for each in tuned.NEXT_KIND_OF_WAIT.first_for_each("waits", origin=origin.value):
                values = {"host": self.host, "origin": origin.value, "waits": str(each.waits)}
                runs += tuned.OLDEST_OF_NEXT_JOB.first_for_each("job", **values)
                runs += tuned.OLDEST_WITHOUT_JOB.rows(**values)
        return runs

    @cached_property
    def backlog(self) -> Counter[str]:
        """For each queue, how many runs are due and have not started, unless a window or a pause is why."""
        counts = Counter(run.queue for run in self.active if run.state == State.QUEUED)
        due = Run.select(Run.queue, fn.COUNT(SQL("*"))).where(Run.waits << IN_LINE, Run.host == self.host)
        resting = {run.job for run in self.oldest_of_jobs if run.job and run.waits in (Waits.WINDOW, Waits.PAUSE)}
        if resting:
            due = due.where((Run.waits != Waits.OVERLAP) | Run.job.not_in(resting))
        for queue, count in tuples(due.group_by(Run.waits, Run.needs_slot, Run.queue)):
            counts[queue] += count
        return counts

    def suspect(self, runs: list[Run]) -> None:
        """Where several runs are in the way, name these first."""
        self.suspects = {run.id for run in runs}
        self._holders.clear()

    def why_waiting(self, run: Run) -> str:
        return self.wait_of(run).reason

    def wait_of(self, run: Run) -> Wait:
        if found := blocker(run, self.view):
            behind = run_with_id(found.behind.id) if found.behind else None
            return Wait(found.words, behind, found.kind, found.lock)
        return self._wait_for_slot(run)

    def _wait_for_slot(self, run: Run) -> Wait:
        queue = self.queues.get(run.queue)
        if queue is None or not run.needs_slot:
            return Wait("it is about to start", is_explained=False)
        if queue.error:
            return Wait(f"the queue {queue.name} cannot be served", is_explained=False)
        is_ts = queue.definition.engine == "ts"
        if reason := (queue.spooler_reasons or {}).get(run.token or ""):
            return Wait(reason if is_ts else f"Slurm says: {reason}")
        if run.state == State.QUEUED and not is_ts:
            return Wait("it waits in Slurm")
        holders = self._holders_of(queue)
        if len(holders) < queue.definition.slots:
            return Wait(f"needs a slot in {queue.name}", is_explained=False)
        return Wait(f"needs a slot in {queue.name}, behind run {holders[0].id} ({holders[0].title})", holders[0])

    def _holders_of(self, queue: Queue) -> list[Run]:
        """The runs that have its slots, and first the one that is most in the way."""
        if queue.name not in self._holders:
            # Only ts starts what it is given as soon as a slot is free.
            busy = self.running if queue.definition.engine == "ts" else self.active
            holders = [run for run in busy if run.queue == queue.name and run.needs_slot]
            holders.sort(key=lambda run: (run.id not in self.suspects, run.started_at or self.now))
            self._holders[queue.name] = holders
        return self._holders[queue.name]

    def first_step(self, run: Run) -> Run:
        """For a chain that has not begun, the step that waits to begin it. For any other run, the run itself."""
        while run.state == State.RUNNING and (step := self._directly_in_the_way_of(run)):
            run = step
        return run

    def in_the_way_of(self, run: Run) -> Run:
        """Follow who waits for whom, to the run that waits for no other. That may be the run itself."""
        seen = {run.id}
        while (other := self._directly_in_the_way_of(run)) and other.id not in seen:
            seen.add(other.id)
            run = other
        return run

    def _directly_in_the_way_of(self, run: Run) -> Run | None:
        if run.state != State.RUNNING:
            return self.wait_of(run).behind
        if not run.has_parts:
            return None
        steps = tuned.OPEN_STEPS.rows(chain=run.id)
        if run.items:
            unfinished = Run.batch == run.items.batch, Run.state << UNFINISHED, Run.host == self.host
            steps = [*steps, *Run.select().where(*unfinished)]
        steps.sort(key=lambda step: (step.id not in self.suspects, step.state != State.RUNNING, step.id))
        return steps[0] if steps else None
