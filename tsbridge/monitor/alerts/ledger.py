"""Collects one cycle's alerts and changes to statistics, and writes them together in `flush`."""

from collections.abc import Callable, Iterable
from functools import partial

from tsbridge.db import tuned
from tsbridge.db.alert_models import LONGEST_SUBJECT, AlertKind, JobStats, LastRun, Payload, new_stats
from tsbridge.db.holds import Holds
from tsbridge.db.models import Host, Run
from tsbridge.db.reads import find_stats, run_with_id
from tsbridge.db.statements import insert_all, save_all
from tsbridge.home import Home
from tsbridge.jobs.definitions import AlertOn
from tsbridge.monitor.alerts import folding, messages, outbox
from tsbridge.states import FAILURES, State

RECENT = 10


class Ledger:
    def __init__(self, home: Home, host: Host, now: float, holds: Holds) -> None:
        self.home = home
        self.host = host
        self.now = now
        self.holds = holds
        self._stats: dict[str, JobStats] = {}
        self._unsent: list[tuple[Callable[[], Payload], Iterable[str] | None]] = []

    def stats_of(self, subject: str) -> JobStats:
        subject = subject[:LONGEST_SUBJECT]
        if subject not in self._stats:
            self._stats[subject] = find_stats(self.host.name, subject) or new_stats(self.host.name, subject)
        return self._stats[subject]

    def to_review(self) -> list[JobStats]:
        for stored in tuned.STATS_TO_REVIEW.rows(
            host=self.host.name, now=self.now, far=self.now + folding.LONGEST_WAIT
        ):
            self._stats.setdefault(stored.subject, stored)
        return [
            stats
            for stats in self._stats.values()
            if stats.review_at is not None and folding.has_come(stats.review_at, self.now)
        ]

    def is_silenced(self, job: str | None) -> bool:
        return self.holds.silence(job, self.now) is not None

    def wants_result(self, run: Run) -> bool:
        """Whether the run alerts by itself and unfolded, with `always` or `output`."""
        mode = run.definition.alert
        if mode not in (AlertOn.ALWAYS, AlertOn.OUTPUT) or self.is_silenced(run.job):
            return False
        if run.state != State.SUCCEEDED and run.state not in FAILURES:
            return False
        return mode == AlertOn.ALWAYS or bool(messages.output_of(run, messages.steps_of(run)))

    def post(self, payload: Payload, to: Iterable[str] | None = None) -> None:
        self._unsent.append((lambda: payload, to))

    def tell(self, run: Run, kind: AlertKind, count: int, note: str = "") -> None:
        """It is worded at the flush, when all of the cycle's results have been written."""
        to = outbox.channels_of(self.host, run.definition)
        self._unsent.append((partial(messages.about_run, run, kind, count, self.now, note), to))

    def tell_of(self, run_id: int | None, kind: AlertKind, count: int) -> None:
        """Does nothing if retention has removed the run."""
        if run := run_with_id(run_id):
            self.tell(run, kind, count)

    def flush(self) -> set[str]:
        """Write what was decided, and return the channels that have new alerts."""
        insert_all(stats for stats in self._stats.values() if stats.id is None)
        changed = [stats for stats in self._stats.values() if stats.id is not None and stats.is_dirty()]
        save_all(changed, *sorted({column.name for stats in changed for column in stats.dirty_fields}))
        worded = [(messages.for_anyone(word(), self.home.path), to) for word, to in self._unsent]
        alerts = [alert for payload, to in worded for alert in outbox.post(self.host, self.now, payload, to)]
        self._stats.clear()
        self._unsent.clear()
        return {alert.channel for alert in alerts if alert.channel}


def note_latest(stats: JobStats, run: Run) -> None:
    stats.recent = [*(stats.recent or []), run.state.value][-RECENT:]
    stats.last = LastRun(run.id, run.state.value, run.exit_code, run.ended_at, run.duration)


def note_failure(stats: JobStats, run: Run) -> None:
    stats.last_failure = run.id
    stats.total_failures += 1
