"""The scheduler's door to alerts: it says what has happened, and this decides who is told."""

from tsbridge.db.alert_models import ONE_OFFS, AlertKind, Streak
from tsbridge.db.models import Run
from tsbridge.db.reads import chains_around
from tsbridge.jobs.definitions import AlertOn
from tsbridge.monitor.alerts import durations, folding, messages, of_jobs, of_one_offs
from tsbridge.monitor.alerts.ledger import Ledger
from tsbridge.states import State
from tsbridge.text import DAY, HOUR, printable


class Alerter(Ledger):
    """Serves one cycle. Nothing is written until `flush`."""

    def run_ended(self, run: Run, closed: list[Run]) -> None:
        """For every run that is not a step. `closed` are the open failures that it has closed."""
        if run.job:
            of_jobs.ended(self, run, self.stats_of(run.job), closed)
        else:
            of_one_offs.ended(self, run)

    def step_ended(self, run: Run) -> None:
        subject = durations.subject_of(run)
        if subject and run.state == State.SUCCEEDED and run.duration is not None:
            stats = self.stats_of(subject)
            stats.durations = durations.remember(stats.durations, run.duration)

    def output_cut(self, run: Run, dropped_bytes: int) -> None:
        """Alerts once a day for each job, and once an hour for all one-offs."""
        outermost = chains_around(run)[-1]
        if outermost.definition.alert == AlertOn.NEVER or self.is_silenced(run.owner):
            return
        if self._may_repeat(f"output cut {run.owner or ''}", DAY if run.owner else HOUR):
            self.post(messages.about_cut_output(run, dropped_bytes, self.now), outermost.definition.channels)

    def system_alert(self, subject: str, title: str, body: str, every: float = HOUR) -> None:
        """An alert about tsbridge itself, repeated no more often than `every`. No silence applies to it."""
        if self._may_repeat(subject, every):
            text = printable(body, keep="\n")
            self.post(messages.plain(self.host.name, self.now, AlertKind.TROUBLE, printable(title), text))

    def forget_system_alert(self, subject: str) -> None:
        """The next one about this subject is news, and goes out at once."""
        self.stats_of(f"({subject})").streak = Streak()

    def remind(self) -> None:
        """Tell of failures that were folded or silenced, without waiting for another."""
        for stats in self.to_review():
            if stats.subject.startswith(ONE_OFFS):
                of_one_offs.review(self, stats)
            else:
                of_jobs.review(self, stats)

    def _may_repeat(self, subject: str, every: float) -> bool:
        stats = self.stats_of(f"({subject})")
        if not folding.has_come(stats.streak.remind_at or 0, self.now, longest_wait=every):
            return False
        stats.streak = Streak(remind_at=self.now + every)
        return True
