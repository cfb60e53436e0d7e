"""Calls that only the command line needs, and that are therefore not on `Bridge`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tsbridge.api.base import Path, Which
from tsbridge.api.look.runs import Inspecting, RunDetails
from tsbridge.api.run import wait_deadlocks
from tsbridge.db import lookup
from tsbridge.db.models import Run
from tsbridge.home import Home
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.reports.facts import Fact, facts_of
from tsbridge.scheduler.admission.blockers import blocker
from tsbridge.states import State
from tsbridge.text import stamp


class CommandLine(Inspecting):
    def __init__(self, home: Path | Home | None = None, on_trouble: Callable[[str], object] | None = None) -> None:
        super().__init__(home)
        self._on_trouble = on_trouble

    def holdup(self, run: Which) -> str | None:
        """Why a run that was just asked for will not start as soon as a slot is free, if it will not."""
        with self._opened() as (home, host):
            return _holdup(lookup.find_run(host.name, run), home.now())

    def facts(self, details: RunDetails) -> list[Fact]:
        with self._opened() as (home, _):
            return facts_of(lookup.run_by_id(details.run.id), details.attempts, home.now(), stamp)

    def job_names(self) -> list[str]:
        with self._opened() as (_, host):
            return lookup.job_names(host.name)

    def host_name(self) -> str:
        with self._opened() as (_, host):
            return host.name

    @contextmanager
    def about_to_wait(self, make: Callable[[], list[int]], is_trial: bool = False) -> Iterator[list[int]]:
        """Call `make`, and yield the ids of its runs. If a wait for them could not end, none is stored.

        With `is_trial` none is stored in any case.
        """
        caller = wait_deadlocks.caller()
        if caller is None:
            yield [] if is_trial else make()
            return
        with self._changing():
            ids = caller.make_and_check(make, is_trial)
        yield ids

    def reconnect(self) -> None:
        """Return once the database answers."""
        self._watch().read(lambda: None)

    def check_spooler(self, queue: str = "default", host: str | None = None) -> None:
        """Raise Unavailable if the programs that serve a queue of this host are not installed."""
        with self._opened(create=True) as (home, me):
            from tsbridge.spoolers import engines

            if host in (None, me.name):
                engines.make(home, queue, lookup.find_queue(me.name, queue).definition).find()


def _holdup(run: Run, now: float) -> str | None:
    if run.state != State.PENDING:
        return None
    work = Snapshot(run.host, now)
    queue = work.queues.get(run.queue)
    if queue and queue.error:
        return f"the queue {queue.name} cannot be served: {queue.error}"
    found = blocker(run, work.view)
    return found.words if found else None
