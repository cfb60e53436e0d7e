"""Polls the database until runs have ended, at a pace that leaves the processor to the work."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar, TypeVarTuple

from peewee import chunked

from tsbridge import sizes
from tsbridge.api.base import Base
from tsbridge.api.run import wait_deadlocks
from tsbridge.db.batches import last_run_id
from tsbridge.db.fields import db
from tsbridge.db.models import Run
from tsbridge.db.reads import queues_of
from tsbridge.db.selection import with_ids
from tsbridge.errors import Unavailable, WaitTimeout
from tsbridge.home import Home
from tsbridge.runner import processes, receipts
from tsbridge.spoolers import engines
from tsbridge.states import UNFINISHED, Origin, State, is_done
from tsbridge.text import counted

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

SHORTEST_SLEEP = 0.005
LONGEST_SLEEP = 0.25
COUNT_EVERY = 0.5
COUNTING_SHARE = 0.02  # of the time, at most


class Polling(Base):
    """Paces the looks at the database, outlasts a restart of it, and refuses a wait that cannot end."""

    def __init__(
        self,
        home: Home,
        timeout: float | None = None,
        is_patient: bool = True,
        on_trouble: Callable[[str], object] | None = None,
    ) -> None:
        super().__init__(home)
        self._timeout = timeout
        self._is_patient = is_patient
        self._on_trouble = on_trouble
        self._began = time.monotonic()
        self._woke_after = 0.0
        self._errors_since: float | None = home.now()  # until one has been told
        self.awaited: Collection[int] = ()
        self._caller = wait_deadlocks.caller()
        self._has_slept = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def is_out_of_time(self) -> bool:
        return self._timeout is not None and self.elapsed >= self._timeout

    def read(self, look: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Call `look` with the home open, again and again until the database answers."""
        has_failed = False
        while True:
            try:
                with self._opened():
                    return look(*arguments)
            except Unavailable as error:
                if not self._is_patient:
                    raise
                if self.is_out_of_time:
                    raise WaitTimeout(f"the time to wait ran out, and {error}") from None
                if self._on_trouble and not has_failed:
                    self._on_trouble(str(error))
                has_failed = True
            time.sleep(LONGEST_SLEEP)

    def sleep(self) -> None:
        """Longer as time goes by. It wakes the scheduler too, to notice a death or a distant result without a tick."""
        elapsed = self.elapsed
        is_time_to_wake = elapsed - self._woke_after > min(1 + elapsed / 20, 15)
        if is_time_to_wake or not self._has_slept:
            self._refuse_if_endless()
        self._has_slept = True
        if is_time_to_wake:
            self._woke_after = elapsed
            self._wake()
            self._tell_of_error()
        time.sleep(min(SHORTEST_SLEEP + elapsed / 100, LONGEST_SLEEP))

    def sleep_while(self, is_unfinished: Callable[[], object]) -> None:
        while is_unfinished():
            if self.is_out_of_time:
                raise WaitTimeout("a command that was queued with plain ts had not ended in time")
            self.sleep()

    def _refuse_if_endless(self) -> None:
        """It is asked again and again, since a queue may lose slots, and a run that had one may wait for a retry."""
        if self._caller:
            self.read(self._caller.check, self.awaited)

    def _tell_of_error(self) -> None:
        """If the background process or its workers cannot start, the wait would otherwise go on without a word."""
        if self._on_trouble is None or self._errors_since is None:
            return
        when, text = self.home.last_error() or (0, "")
        if when >= self._errors_since:
            self._errors_since = None
            self._on_trouble(f"work cannot go on ({text.strip().splitlines()[-1]}); see `tsbridge doctor`")


@dataclass(frozen=True)
class Progress:
    """How far the runs that are waited for have come."""

    total: int
    done: int
    failed: int  # those that ended in any other way
    running: int
    waiting: int
    time_left: float | None  # in seconds, at the pace seen so far


class _Awaited:
    """With `follows_retries`, a run that failed and was retried gives its place to the retry."""

    def __init__(self, ids: Iterable[int], follows_retries: bool) -> None:
        self.open = set(ids)
        self.failed: set[int] = set()
        self.done: set[int] = set()
        self.running = 0
        self._follows_retries = follows_retries
        self._last = max(self.open, default=0)

    def has_last_ended(self) -> bool:
        """Runs mostly end in order, so this one cheap look tells when to count them all."""
        return not Run.select().where(Run.id == self._last, Run.state << UNFINISHED).exists()

    def count(self) -> None:
        in_range = Run.id.between(min(self.open), max(self.open))
        states = dict(db.execute(Run.select(Run.id, Run.state).where(Run.state << UNFINISHED, in_range)))
        ended = self.open.difference(states)
        if self._follows_retries:
            ended |= self.failed
        columns = Run.select(Run.id, Run.state, Run.skipped_by, Run.retried_as)
        parts = chunked(sorted(ended), sizes.IDS_AT_ONCE)
        rows = [row for part in parts for row in db.execute(columns.where(with_ids(part)))]
        self.failed |= ended  # also one that has been pruned, since nothing is known of it
        replaced = set()
        for number, state, skipped_by, retried_as in rows:
            if is_done(state, skipped_by):
                self.done.add(number)
            elif self._follows_retries and retried_as is not None:
                replaced.add(number)
                self.open.add(retried_as)
        self.failed = self.failed - self.done - replaced
        self.open = self.open - self.done - ended
        self.running = sum(states.get(number) == State.RUNNING for number in self.open)
        self._last = max(self.open, default=0)


def wait_for(
    watch: Polling, ids: Iterable[int], follows_retries: bool, report: Callable[[Progress], object] | None
) -> list[int]:
    """Return the ids of those whose work is not done."""
    runs = _Awaited(ids, follows_retries)
    open_at_first = None
    count_after = 0.0
    while runs.open:
        if watch.elapsed >= count_after or watch.is_out_of_time or watch.read(runs.has_last_ended):
            began = watch.elapsed
            watch.read(runs.count)
            count_after = watch.elapsed + max(COUNT_EVERY, (watch.elapsed - began) / COUNTING_SHARE)
            open_at_first = open_at_first or len(runs.open)
            if report:
                report(_progress(runs, open_at_first - len(runs.open), watch.elapsed))
            if runs.open and watch.is_out_of_time:
                raise WaitTimeout(f"{counted(len(runs.open), 'run')} had not ended in time")
        if runs.open:
            watch.awaited = runs.open
            watch.sleep()
    return sorted(runs.failed)


def wait_for_everything(watch: Polling, ids: Iterable[int], report: Callable[[Progress], object] | None) -> list[int]:
    """For these runs, and for the commands that were queued with plain ts, which have no rows until they end."""
    last_id = watch.read(last_run_id)
    queues = watch.read(queues_of, watch.home.host).values()
    spoolers = [engines.make(watch.home, queue.name, queue.definition) for queue in queues]
    own = processes.ancestors()
    others = [spooler for spooler in spoolers if (found := spooler.queued_by_hand()) and own.isdisjoint(found)]
    failed = wait_for(watch, ids, False, report)
    if not others:
        return failed
    watch.awaited = ()
    watch.sleep_while(lambda: any(spooler.queued_by_hand() for spooler in others))
    unread = receipts.load(watch.home.path).keys()
    watch.sleep_while(lambda: unread & receipts.load(watch.home.path).keys())
    by_hand = Run.select(Run.id).where(Run.id > last_id, Run.origin == Origin.BY_HAND, Run.state == State.FAILED)
    return sorted([*failed, *watch.read(lambda: list(by_hand.where(Run.host == watch.home.host).scalars()))])


def _progress(runs: _Awaited, ended_meanwhile: int, elapsed: float) -> Progress:
    return Progress(
        total=len(runs.done) + len(runs.failed) + len(runs.open),
        done=len(runs.done),
        failed=len(runs.failed),
        running=runs.running,
        waiting=len(runs.open) - runs.running,
        time_left=len(runs.open) * elapsed / ended_meanwhile if ended_meanwhile > 0 else None,
    )
