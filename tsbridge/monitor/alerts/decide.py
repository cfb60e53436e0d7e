"""Decides which alerts to raise for the events that the scheduler reports."""

from tsbridge.db.alert_models import ONE_OFFS, AlertKind, Incident
from tsbridge.db.models import Run
from tsbridge.db.reads import chains_around
from tsbridge.jobs.definitions import AlertOn
from tsbridge.monitor.alerts import durations, folding, messages, of_jobs, of_one_offs, outbox
from tsbridge.monitor.alerts.ledger import Ledger
from tsbridge.states import State
from tsbridge.text import DAY, printable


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
        if subject and run.state == State.SUCCEEDED:
            durations.learn(self.stats_of(subject), run)

    def output_cut(self, run: Run, dropped_bytes: int) -> None:
        """Alerts once a day for each job, and for all one-offs together."""
        outermost = chains_around(run)[-1]
        if outermost.definition.alert == AlertOn.NEVER or self.is_silenced(run.owner):
            return
        if self.is_news(f"output cut {run.owner or ''}"):
            to = outbox.channels_of(self.host, outermost.definition)
            self.post(messages.about_cut_output(run, dropped_bytes, self.now), to)

    def system_alert(self, event: str, title: str, body: str) -> None:
        """Tell of something that has happened to tsbridge itself. No silence applies to it."""
        if self.is_news(event):
            text = printable(body, keep="\n")
            self.post(messages.plain(self.host.name, self.now, AlertKind.TROUBLE, printable(title), text))

    def is_news(self, event: str, period: float = DAY) -> bool:
        """It is unless it has been told within the period. If so, it now counts as told."""
        told: Incident | None = Incident.get_or_none(Incident.cause == event, Incident.host == self.host.name)
        if told and not folding.has_come(told.expires_at or 0, self.now, longest_wait=period):
            return False
        told = told or Incident(host=self.host.name, cause=event)
        told.alerted_at = self.now
        told.expires_at = self.now + period
        told.save()
        return True

    def remind(self) -> None:
        """Tell of failures that were folded or silenced, without waiting for another."""
        for stats in self.to_review():
            if stats.subject.startswith(ONE_OFFS):
                of_one_offs.review(self, stats)
            else:
                of_jobs.review(self, stats)
