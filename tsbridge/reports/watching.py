"""Waits for runs by looking at the database now and then. It is cheap, since it shares the processor with the work."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar, TypeVarTuple

from peewee import chunked

from tsbridge.db.access import open_home
from tsbridge.db.fields import db
from tsbridge.db.models import Run
from tsbridge.db.selection import IDS_AT_ONCE, with_ids
from tsbridge.db.statements import Statement, given
from tsbridge.errors import Unavailable, WaitTimeout
from tsbridge.home import Home
from tsbridge.reports import endless
from tsbridge.reports.history import is_done
from tsbridge.runner import wakeup
from tsbridge.states import UNFINISHED, State
from tsbridge.text import counted

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

SHORTEST_PAUSE = 0.005
LONGEST_PAUSE = 0.25
COUNT_EVERY = 0.5
COUNTING_SHARE = 0.02  # of the time, at most

_IN_RANGE = Run.id.between(given("first"), given("last"))
_UNFINISHED = Statement(Run, lambda: Run.select(Run.id, Run.state).where(Run.state << UNFINISHED, _IN_RANGE))


class Watch:
    """Paces the looks at the database, outlasts a restart of it, and refuses a wait that cannot end."""

    def __init__(
        self,
        home: Home,
        timeout: float | None = None,
        is_patient: bool = True,
        on_trouble: Callable[[str], object] | None = None,
    ) -> None:
        self.home = home
        self._timeout = timeout
        self._is_patient = is_patient
        self._on_trouble = on_trouble
        self._began = time.monotonic()
        self._rang_after = 0.0
        self._errors_since: float | None = home.now()  # until one has been told
        self.awaited: Collection[int] = ()
        self._caller = endless.caller_in(home)
        self._has_paused = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._caller:
            self._caller.close()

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
                with open_home(self.home):
                    return look(*arguments)
            except Unavailable as error:
                if not self._is_patient:
                    raise
                if self.is_out_of_time:
                    raise WaitTimeout(f"the time to wait ran out, and {error}") from None
                if self._on_trouble and not has_failed:
                    self._on_trouble(str(error))
                has_failed = True
            time.sleep(LONGEST_PAUSE)

    def pause(self) -> None:
        """Longer as time goes by. It rings too, so that no tick is needed to notice a death or a distant result."""
        elapsed = self.elapsed
        is_time_to_ring = elapsed - self._rang_after > min(1 + elapsed / 20, 15)
        if is_time_to_ring or not self._has_paused:
            self._refuse_if_endless()
        self._has_paused = True
        if is_time_to_ring:
            self._rang_after = elapsed
            with suppress(OSError):
                wakeup.ring(self.home.path)
            self._tell_of_error()
        time.sleep(min(SHORTEST_PAUSE + elapsed / 100, LONGEST_PAUSE))

    def _refuse_if_endless(self) -> None:
        """It is asked again and again, since a queue may lose slots, and a run that had one may wait for a retry."""
        if self._caller:
            self.read(self._caller.wait_for, self.awaited)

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


class _Ending(NamedTuple):
    is_done: bool
    retried_as: int | None = None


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
        return not _UNFINISHED.tuples(first=self._last, last=self._last)

    def count(self) -> None:
        states = dict(_UNFINISHED.tuples(first=min(self.open), last=max(self.open)))
        ended = self.open.difference(states)
        if self._follows_retries:
            ended |= self.failed
        for number, ending in _endings(ended).items():
            self._take_in(number, ending)
        self.open = self.open - self.done - self.failed
        self.running = sum(states.get(number) == State.RUNNING for number in self.open)
        self._last = max(self.open, default=0)

    def _take_in(self, number: int, ending: _Ending) -> None:
        self.open.discard(number)
        if ending.is_done:
            self.done.add(number)
        elif self._follows_retries and ending.retried_as is not None:
            self.failed.discard(number)
            self.open.add(ending.retried_as)
        else:
            self.failed.add(number)


def _endings(ids: set[int]) -> dict[int, _Ending]:
    """A run that has been pruned counts as failed, since nothing is known of it. The oldest come first."""
    endings = dict.fromkeys(sorted(ids), _Ending(is_done=False))
    for part in chunked(list(endings), IDS_AT_ONCE):
        query = Run.select(Run.id, Run.state, Run.skipped_by, Run.retried_as).where(with_ids(part))
        for number, state, skipped_by, retried_as in db.execute(query):
            endings[number] = _Ending(is_done(state, skipped_by), retried_as)
    return endings


def wait_for(
    watch: Watch, ids: Iterable[int], follows_retries: bool, report: Callable[[Progress], object] | None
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
            watch.pause()
    return sorted(runs.failed)


def _progress(runs: _Awaited, ended_meanwhile: int, elapsed: float) -> Progress:
    return Progress(
        total=len(runs.done) + len(runs.failed) + len(runs.open),
        done=len(runs.done),
        failed=len(runs.failed),
        running=runs.running,
        waiting=len(runs.open) - runs.running,
        time_left=len(runs.open) * elapsed / ended_meanwhile if ended_meanwhile > 0 else None,
    )
