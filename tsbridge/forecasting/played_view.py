"""The simulated state that `blocker` consults during a forecast, in place of the database."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

from tsbridge.db.freshness import Lack
from tsbridge.db.models import Run
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.scheduler.admission import blockers
from tsbridge.scheduler.admission.blockers import Completion
from tsbridge.scheduler.admission.view import StoredView
from tsbridge.states import Origin, State


class PlayedView:
    def __init__(self, stored: StoredView, starts: Mapping[str, list[float]], now: float) -> None:
        self.now = now
        self.holds = stored.holds
        self.queue_definitions = stored.queue_definitions
        self._stored = stored
        self._need_of = cache(stored.need_of)
        self._stored_lack = cache(stored.lack_of)
        self._latest_try = cache(stored.latest_try)
        self._starts = defaultdict(list, starts)
        self._locks: dict[str, Run] = {}
        self._in_slots: dict[str, list[Run]] = defaultdict(list)
        self._one_offs: dict[str | None, list[Run]] = defaultdict(list)  # by id, and by batch
        # By job:
        self._waiting: dict[str | None, list[Run]] = defaultdict(list)  # in the order of their turns
        self._under_way: dict[str | None, list[Run]] = defaultdict(list)
        self._latest_success: dict[str | None, Run] = {}
        self._successes: set[tuple[str | None, float]] = set()  # with their due times

    # Playing

    def add(self, run: Run) -> None:
        """A run that has been handed over or has had an attempt has its job's turn and its locks already."""
        for name in (str(run.id), run.batch):
            self._one_offs[name].append(run)
        if run.state != State.PENDING or run.attempt > 1:
            self._under_way[run.job].append(run)
            self.take_locks(run)
        else:
            insort(self._waiting[run.job], run, key=lambda each: (each.origin == Origin.BACKFILL, each.id))

    def begin(self, run: Run) -> None:
        self._leave(run)
        self._under_way[run.job].append(run)
        self.take_locks(run)
        run.state = State.RUNNING
        run.waits = None

    def take_locks(self, run: Run) -> None:
        self._locks |= dict.fromkeys(blockers.locks_of(run, self), run)

    def note_start(self, queue: str) -> None:
        self._starts[queue].append(self.now)

    def end(self, run: Run, state: State) -> list[str]:
        """Return the locks that it frees."""
        self._leave(run)
        run.state = state
        run.ended_at = self.now
        if state == State.SUCCEEDED:
            self._successes.add((run.job, run.due_at))
            if run.origin != Origin.BACKFILL:
                self._latest_success[run.job] = run
        locks = [lock for lock, holder in self._locks.items() if holder is run]
        for lock in locks:
            del self._locks[lock]
        return locks

    def _leave(self, run: Run) -> None:
        under_way = self._under_way[run.job]
        (under_way if run in under_way else self._waiting[run.job]).remove(run)

    def queue(self, name: str) -> QueueDefinition:
        return self.queue_definitions.get(name) or QueueDefinition()

    def unfinished(self, job: str | None) -> Iterator[Run]:
        yield from self._under_way[job]
        yield from self._waiting[job]

    def is_waiting_for_schedule(self, run: Run) -> bool:
        """All the jobs that it comes after have due times, so their runs can be foreseen."""
        needs = [self._need_of(run, job) for job in run.definition.after] if run.job else []
        return all(need.with_leaders[-1].definition.has_schedule for need in needs)

    # What `blocker` asks

    def job(self, name: str) -> Definition | None:
        return self._stored.job(name)

    def handed_over(self, job: str) -> list[Run]:
        return self._under_way[job]

    def retrying(self, job: str) -> list[Run]:
        return []  # they are among those that are under way

    def first_waiting(self, run: Run) -> list[Run]:
        return self._waiting[run.job][:1]

    def lack_of(self, run: Run, job: str) -> Lack | None:
        need = self._need_of(run, job)
        is_backfill = run.origin == Origin.BACKFILL
        if (job, need.due_time) in self._successes:
            return None
        for each in need.with_leaders:
            for other in [*self._under_way[each.name], *self._waiting[each.name][:1]]:
                if other.due_at <= run.due_at and (is_backfill or other.origin != Origin.BACKFILL):
                    return Lack(each.name, "", other)
        success = self._latest_success.get(job)
        if success and need.due_time is None and (success.ended_at or 0) > need.previous_due_time:
            return None
        if success and need.due_time is not None and success.due_at > need.due_time and not is_backfill:
            return None
        return self._stored_lack(run, job)

    def latest_try(self, work: str) -> Run | None:
        return self._latest_try(work)

    def progress(self, work: str) -> Completion:
        played = self._one_offs[work]
        if not played:
            return self._stored.progress(work)
        if any(run.ended_at is None for run in played):
            return Completion.UNFINISHED
        return Completion.SUCCEEDED if all(run.state == State.SUCCEEDED for run in played) else Completion.FAILED

    def holder(self, lock: str) -> Run | None:
        return self._locks.get(lock)

    def in_slots(self, queue: str) -> list[Run]:
        return self._in_slots[queue]

    def start_before(self, queue: str, later: int) -> float | None:
        starts = self._starts[queue]
        return starts[-1 - later] if later < len(starts) else None

    def rewrites_before(self, run: Run) -> int:
        return 0

    def keeper(self, queue: str) -> None:
        return None

    def is_cleaning_up(self, run: Run) -> bool:
        return False

    may_use_kept_slot = is_cut_off_around = is_cleaning_up
