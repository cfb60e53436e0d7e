"""What each unfinished run waits for. The cost does not grow with the number of waiting one-offs."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from peewee import SQL, fn

from tsbridge.db.holds import Holds
from tsbridge.db.models import LINE_ORDER, Queue, Run
from tsbridge.db.reads import queues_of
from tsbridge.db.statements import Statement, given
from tsbridge.jobs.definitions import Overlap
from tsbridge.states import ACTIVE, UNFINISHED, Origin, Precedence, State, Waits
from tsbridge.text import span

OF_JOBS = (Origin.SCHEDULE, Origin.REQUEST, Origin.BACKFILL)
IN_LINE = (Waits.SLOT, Waits.TURN)
ENDED = [state for state in State if state not in UNFINISHED]

_ACTIVE = Statement(Run, lambda: Run.select().where(Run.state << ACTIVE, Run.host == given("host")))
# NOT IN keeps the database to the index of parents.
_OPEN_STEPS = Statement(Run, lambda: Run.select().where(Run.parent == given("chain"), Run.state.not_in(ENDED)))
_NEXT_OF_JOB = Statement(
    Run,
    lambda: Run.select().where(
        Run.job == given("job"), Run.waits << [waits for waits in Waits if waits != Waits.TURN], Run.id != given("run")
    ),
)
_OLDEST_OF_JOBS = Statement(
    Run,
    lambda: Run.select().where(
        Run.id
        << Run.select(fn.MIN(Run.id))
        .where(Run.origin << (*OF_JOBS, Origin.STEP), Run.waits << list(Waits))
        .group_by(Run.job, Run.host, Run.origin, Run.waits)
    ),
)
_FIRST_IN_LINE = Statement(
    Run,
    lambda: (
        Run.select()
        .where(Run.waits == Waits.SLOT, Run.host == given("host"))
        .where(Run.has_command == given("has_command"), Run.queue == given("queue"))
        .order_by(*LINE_ORDER)
        .limit(1)
    ),
)
_OLDEST_ONE_OFF = Statement(
    Run,
    lambda: (
        Run.select()
        .where(Run.origin == Origin.ONE_OFF, Run.waits == Waits.SLOT, Run.host.concat("") == given("host"))
        .order_by(Run.id)
        .limit(1)
    ),
)
_LONGEST_PAST_ITS_TIME = Statement(
    Run,
    lambda: (
        Run.select()
        .where(Run.not_before.between(0, given("now")), Run.host == given("host"))
        .order_by(Run.not_before)
        .limit(1)
    ),
)
_LINE_LENGTHS = Statement(
    Run,
    lambda: (
        Run.select(Run.queue, fn.COUNT(SQL("*")))
        .where(Run.waits << IN_LINE, Run.host == given("host"))
        .group_by(Run.waits, Run.has_command, Run.queue)
    ),
)


@dataclass(frozen=True)
class Wait:
    reason: str
    behind: Run | None = None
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
    def active(self) -> list[Run]:
        return sorted(_ACTIVE.rows(host=self.host), key=lambda run: run.id)

    @cached_property
    def running(self) -> list[Run]:
        return [run for run in self.active if run.state == State.RUNNING]

    @cached_property
    def waiting(self) -> list[Run]:
        """Those that have waited longest, of each job and of each queue. If these move, the rest do."""
        runs = [run for run in self.active if run.state == State.QUEUED]
        runs += [run for run in _OLDEST_OF_JOBS.rows() if run.host == self.host]
        runs += _OLDEST_ONE_OFF.rows(host=self.host)
        runs += _LONGEST_PAST_ITS_TIME.rows(host=self.host, now=self.now)
        for queue in self.backlog:
            for has_command in (True, False):
                runs += _FIRST_IN_LINE.rows(host=self.host, has_command=has_command, queue=queue)
        by_id = {run.id: run for run in runs}
        return [by_id[number] for number in sorted(by_id)]

    @cached_property
    def backlog(self) -> Counter[str]:
        """For each queue, how many runs are due and have not started."""
        counts = Counter(run.queue for run in self.active if run.state == State.QUEUED)
        for queue, count in _LINE_LENGTHS.tuples(host=self.host):
            counts[queue] += count
        return counts

    def suspect(self, runs: list[Run]) -> None:
        """Where several runs are in the way, name these first."""
        self.suspects = {run.id for run in runs}
        self._holders.clear()

    def why_waiting(self, run: Run) -> str:
        return self.wait_of(run).reason

    def wait_of(self, run: Run) -> Wait:
        if run.waits == Waits.LIST:
            return Wait("its list is still being stored")
        if run.not_before and run.not_before > self.now:
            what = f"attempt {run.attempt}" if run.waits == Waits.RETRY else "starts"
            return Wait(f"{what} in {span(run.not_before - self.now)}")
        is_under_way = run.precedence == Precedence.UNDER_WAY
        if self.holds.job_pause(run.job, self.now) and not (run.is_forced or is_under_way):
            return Wait("the job is paused")
        if run.waits == Waits.HOLD and run.definition.cleans_up:
            return Wait("its chain is still stopping other steps")
        if run.waits == Waits.HOLD and self.holds.restore():
            return Wait("the database was restored, and it may have run already")
        if earlier := self._earlier_run(run):
            return Wait(f"an earlier run has not ended: run {earlier.id}", earlier)
        if self.holds.queue_pause(run.queue, self.now) and not is_under_way:
            return Wait(f"the queue {run.queue} is paused")
        return self._wait_for_slot(run)

    def _wait_for_slot(self, run: Run) -> Wait:
        queue = self.queues.get(run.queue)
        if queue is None or not run.has_command:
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
            holders = [run for run in busy if run.queue == queue.name and run.has_command]
            holders.sort(key=lambda run: (run.id not in self.suspects, run.started_at or self.now))
            self._holders[queue.name] = holders
        return self._holders[queue.name]

    @cached_property
    def _oldest_active_by_job(self) -> dict[str | None, Run]:
        return {run.job: run for run in reversed(self.active)}

    def _earlier_run(self, run: Run) -> Run | None:
        """Of its job. After an `apply`, a run waits for its turn before the next cycle has marked it so."""
        if run.job is None or run.state != State.PENDING:
            return None
        if run.waits != Waits.TURN and run.definition.overlap == Overlap.ALLOW:
            return None
        if run.job in self._oldest_active_by_job:
            return self._oldest_active_by_job[run.job]
        if run.waits != Waits.TURN:
            return None
        pending = [other for other in _NEXT_OF_JOB.rows(job=run.job, run=run.id) if other.host == self.host]
        return min(pending, key=lambda other: other.id, default=None)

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
        if run.has_command:
            return None
        steps = _OPEN_STEPS.rows(chain=run.id)
        steps.sort(key=lambda step: (step.id not in self.suspects, step.state != State.RUNNING, step.id))
        return steps[0] if steps else None
