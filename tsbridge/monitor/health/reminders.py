"""Checks that are due by the clock alone: stale jobs, and weekly reminders of pauses."""

from dataclasses import replace

from tsbridge.db.alert_models import AlertKind
from tsbridge.db.models import Hold, HoldKind, Job
from tsbridge.db.reads import find_stats
from tsbridge.db.statements import change
from tsbridge.jobs.definitions import AlertOn
from tsbridge.monitor.alerts import messages, outbox
from tsbridge.monitor.alerts.decide import Alerter
from tsbridge.text import WEEK, span, stamp

TARGETS = {  # in words, and as `unpause` takes it
    HoldKind.JOB: ("{}", "{}"),
    HoldKind.QUEUE: ("the queue {}", "--queue {}"),
    HoldKind.ALL: ("everything", "--all"),
}


def put_off_staleness(host: str, now: float) -> None:
    """For the jobs that have succeeded since they were last looked at."""
    for job in list(Job.select().where(Job.stale_at.between(0, now), Job.host == host)):
        stats = find_stats(host, job.name)
        if stats and stats.last_success and job.definition.stale_after:
            change(job, stale_at=stats.last_success + job.definition.stale_after)


def remind_of_pauses(alerts: Alerter) -> None:
    """Once a week, of each that has no end."""
    endless = Hold.select().where(Hold.until.is_null(), Hold.kind << list(TARGETS), Hold.host == alerts.host.name)
    for pause in list(endless.where(Hold.since <= alerts.now - WEEK)):
        name = pause.name if pause.kind == HoldKind.JOB else None
        if alerts.is_silenced(name) or not alerts.is_news(f"pause {pause.id}", WEEK):
            continue
        job = Job.get_or_none(Job.name == name, Job.host == pause.host)
        if job and job.definition.alert == AlertOn.NEVER:
            continue
        subject, target = (words.format(pause.name) for words in TARGETS[pause.kind])
        title = f"{subject} has been paused for {span(alerts.now - pause.since)}"
        body = messages.facts(
            {"Host": pause.host, "Since": stamp(pause.since), "By": pause.set_by, "Reason": pause.reason}
        )
        body += f"\n`tsbridge unpause {target}` ends the pause.\n"
        payload = messages.plain(pause.host, alerts.now, AlertKind.REMINDER, title, body)
        alerts.post(replace(payload, job=name), outbox.channels_of(alerts.host, job.definition) if job else None)
