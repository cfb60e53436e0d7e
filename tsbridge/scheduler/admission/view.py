"""Answers the questions that `blocker` asks about other runs, from the database."""

from collections.abc import Collection
from functools import cached_property

from tsbridge.db import batches, tuned
from tsbridge.db.freshness import Lack, Need
from tsbridge.db.holds import Holds
from tsbridge.db.models import Job, KeptSlot, Queue, Run
from tsbridge.db.reads import chains_around, latest_retry, run_with_id
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.scheduler.admission.blockers import Completion
from tsbridge.scheduler.admission.wait_lists import for_turn
from tsbridge.states import Origin, State, Waits, is_done


class StoredView:
    """The active runs are read when they are first needed, so it lasts only until one ends."""

    def __init__(self, host: str, now: float, holds: Holds, queues: dict[str, Queue]) -> None:
        self.host = host
        self.now = now
        self.holds = holds
        self.queues = queues
        self.starting: list[Run] = []  # these are about to be handed over
        self._progress: dict[str, Completion] = {}
        self._jobs: dict[str | None, Job | None] = {}

    @property
    def queue_definitions(self) -> dict[str, QueueDefinition]:
        return {name: queue.definition for name, queue in self.queues.items()}

    def job(self, name: str) -> Definition | None:
        job = self._job(name)
        return job.definition if job else None

    def _job(self, name: str | None) -> Job | None:
        if name not in self._jobs:
            self._jobs[name] = tuned.JOB.first(name=name, host=self.host)
        return self._jobs[name]

    def need_of(self, run: Run, job: str) -> Need:
        return Need(run, job, self._job)

    def lack_of(self, run: Run, job: str) -> Lack | None:
        return self.need_of(run, job).lack()

    def rewrites_before(self, run: Run) -> int:
        return len(tuned.REWRITES.tuples(host=self.host, job=run.job, work=run.work, absent_at=run.file_absent_at))

    def latest_try(self, work: str) -> Run | None:
        run = run_with_id(int(work)) if work.isdecimal() else None
        return latest_retry(run) if run else None

    def progress(self, work: str) -> Completion:
        if work not in self._progress:
            self._progress[work] = _progress_of_run(int(work)) if work.isdecimal() else self._progress_of_batch(work)
        return self._progress[work]

    def _progress_of_batch(self, name: str) -> Completion:
        """A run that was retried counts as its retry."""
        if tuned.ANY_OPEN_IN_BATCH.first(host=self.host, batch=name):
            return Completion.UNFINISHED
        return Completion.FAILED if batches.has_undone_work(self.host, name) else Completion.SUCCEEDED

    @cached_property
    def _stored_active(self) -> dict[int, Run]:
        return {run.id: run for run in sorted(tuned.ACTIVE_RUNS.rows(host=self.host), key=lambda run: run.id)}

    @property
    def _active(self) -> Collection[Run]:
        return (self._stored_active | {run.id: run for run in self.starting}).values()

    def handed_over(self, job: str) -> list[Run]:
        return [run for run in self._active if run.job == job]

    def retrying(self, job: str) -> list[Run]:
        return tuned.RETRYING.rows(host=self.host, job=job)

    def first_waiting(self, run: Run) -> list[Run]:
        passed_over = "" if run.origin == Origin.BACKFILL else Origin.BACKFILL.value
        return [
            *tuned.OLDEST_READY_OF_JOB.rows(host=self.host, job=run.job, but=passed_over),
            *tuned.BLOCKED_IN_THEIR_TURN.rows(host=self.host, job=run.job),
            *tuned.FIRST_IN_LIST.rows(host=self.host, **for_turn(run)._asdict()),
        ]

    def in_slots(self, queue: str) -> list[Run]:
        return [run for run in self._active if run.queue == queue and run.needs_slot]

    def holder(self, lock: str) -> Run | None:
        run = tuned.HOLDER_OF_LOCK.first(host=self.host, name=lock)
        return run if run and run.ended_at is None else None

    @cached_property
    def _kept_slots(self) -> list[KeptSlot]:
        return [kept for kept in tuned.KEPT_SLOTS.rows(host=self.host) if kept.chain in self._stored_active]

    def keeper(self, queue: str) -> Run | None:
        return next((self._stored_active[kept.chain] for kept in self._kept_slots if kept.queue == queue), None)

    def may_use_kept_slot(self, run: Run) -> bool:
        return bool(self._kept_slots) and self._serves_keeper(run, self.jobs_that_keepers_await)

    @cached_property
    def jobs_that_keepers_await(self) -> set[str]:
        """Those for whose turn a chain with a kept slot waits, directly or through other chains."""
        jobs: set[str] = set()
        steps = tuned.WAITING_STEPS.rows(host=self.host, waits=Waits.OVERLAP.value) if self._kept_slots else []
        while more := {str(step.job) for step in steps if self._serves_keeper(step, jobs)} - jobs:
            jobs |= more
        return jobs

    def _serves_keeper(self, run: Run, awaited_jobs: set[str]) -> bool:
        if run.job in awaited_jobs or any(kept.chain == run.id for kept in self._kept_slots):
            return True
        chain = self._stored_active.get(run.parent or 0)
        return chain is not None and self._serves_keeper(chain, awaited_jobs)

    def is_cleaning_up(self, run: Run) -> bool:
        return any(each.definition.cleans_up for each in chains_around(run))

    def start_before(self, queue: str, later: int) -> float | None:
        to_come = sum(run.state != State.RUNNING for run in self.in_slots(queue))
        if later < to_come:
            return self.now
        start = tuned.EARLIER_START.first(host=self.host, queue=queue, later=later - to_come)
        return start.at if start else None

    def is_cut_off_around(self, run: Run) -> bool:
        chains = _cut_off_around(run)
        # Further out only commands count, or two nested chains would each wait for the other's clean-up.
        return bool(chains) and (bool(_being_stopped(chains[0])) or _is_stopping_a_command(chains[-1]))


def _progress_of_run(number: int) -> Completion:
    run = run_with_id(number)
    if run and run.ended_at is None:
        return Completion.UNFINISHED
    return Completion.SUCCEEDED if run and is_done(run.state, run.skipped_by) else Completion.FAILED


def _cut_off_around(run: Run) -> list[Run]:
    """The chains around it that are cut off, from its own outwards."""
    chain = Run.select(Run.id, Run.parent).where(Run.id == run.parent, Run.stop.is_null(False)).first()
    return [chain, *_cut_off_around(chain)] if chain else []


def _being_stopped(chain: Run) -> list[Run]:
    return list(Run.select(Run.id, Run.needs_slot).where(Run.parent == chain.id, Run.stop.is_null(False)))


def _is_stopping_a_command(chain: Run) -> bool:
    return any(step.needs_slot or _is_stopping_a_command(step) for step in _being_stopped(chain))
