"""Alerts once for each condition, again each day while it lasts, and once when it has gone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tsbridge.db.alert_models import TROUBLE, AlertKind, Incident, Payload
from tsbridge.db.models import Run
from tsbridge.db.reads import chains_around
from tsbridge.monitor.alerts import messages, outbox
from tsbridge.monitor.alerts.decide import Alerter
from tsbridge.monitor.alerts.folding import has_come
from tsbridge.monitor.health import conditions, reminders
from tsbridge.monitor.health.conditions import Condition
from tsbridge.monitor.health.overdue import CROWDED, WAITING, Overdue, audience_of
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.text import DAY, counted, printable, stamp

if TYPE_CHECKING:
    from tsbridge.scheduler.context import Cycle

NO_CULPRIT = (CROWDED, WAITING)
NAMED = 10  # of the runs that wait


def watch(cycle: "Cycle") -> None:
    """For each full tick, once its due runs are made."""
    work = Snapshot(cycle.host.name, cycle.now)
    Incident.delete().where(Incident.expires_at <= work.now, Incident.host == work.host).execute()
    _review(cycle.alerts, work, [each for each in conditions.find(cycle.home, cycle.host, work) if each.cause])
    reminders.put_off_staleness(work.host, work.now)
    reminders.remind_of_pauses(cycle.alerts)


def _review(alerts: Alerter, work: Snapshot, found: list[Condition]) -> None:
    incidents = list(Incident.select().where(Incident.expires_at.is_null(), Incident.host == work.host))
    causes = {each.cause for each in found}
    ended = [incident for incident in incidents if incident.cause not in causes]
    by_cause = {incident.cause: incident for incident in incidents}

    for each in found:
        incident = by_cause.get(each.cause)
        if incident is None and each.overdue and (incident := _continued_by(each.overdue, ended)):
            ended.remove(incident)
            incident.cause = each.cause
            incident.save()
        _tell(alerts, work, each, incident)

    with_culprit = {each.overdue.queue for each in found if each.overdue and not each.cause.startswith(NO_CULPRIT)}
    for incident in ended:
        if incident.cause.startswith(CROWDED) and incident.queue in with_culprit:
            continue  # what it told of is still late, and now has a culprit
        if incident.cause.startswith(TROUBLE) or not alerts.is_silenced(incident.job):
            alerts.post(_recovery(incident, work.now), incident.channels)
            incident.delete_instance()


def _continued_by(found: Overdue, ended: list[Incident]) -> Incident | None:
    """When a run that hung has gone, those that waited for it are still late. That is no news, and no recovery."""
    for incident in ended:
        is_same_run = found.run is not None and found.run.id == incident.run
        is_aftermath = found.cause.startswith(CROWDED) and found.queue == incident.queue
        kind = incident.cause.partition(" ")[0]
        is_renamed = found.cause == f"{kind} {incident.job}"
        if is_same_run or is_aftermath or is_renamed:
            return incident
    return None


def _tell(alerts: Alerter, work: Snapshot, found: Condition, incident: Incident | None) -> None:
    wanted: list[Sequence[str] | None] = [None] if found.title else []
    if found.overdue:
        wanted = [outbox.channels_of(alerts.host, definition) for _, definition in audience_of(work, found.overdue)]
    if not wanted:
        return
    if incident and not has_come(incident.alerted_at + DAY, work.now):
        _tell_newcomers(alerts, work, found, incident, _joined(wanted))
        return
    payload = _payload(work, found, is_repeat=incident is not None)
    alerts.post(payload, _joined(wanted))

    if incident:
        wanted.append(incident.channels)  # all that have heard of it must hear of its end
    incident = incident or Incident(host=work.host, cause=found.cause, queue=found.overdue and found.overdue.queue)
    incident.job = payload.job
    incident.run = payload.run
    incident.title = found.title
    incident.channels = _joined(wanted)
    incident.alerted_at = work.now
    incident.save()


def _tell_newcomers(
    alerts: Alerter, work: Snapshot, found: Condition, incident: Incident, channels: list[str] | None
) -> None:
    """Work that the same cause has held up since its alert may have channels of its own."""
    if incident.channels is None:
        return
    wanted = [name for name in alerts.host.channels if channels is None or name in channels]
    if newcomers := [name for name in wanted if name not in incident.channels]:
        alerts.post(_payload(work, found, is_repeat=False), newcomers)
        incident.channels = _joined([incident.channels, newcomers])
        incident.save()


def _joined(lists: Sequence[Sequence[str] | None]) -> list[str] | None:
    """Of channels. None stands for all."""
    if None in lists:
        return None
    return sorted({name for names in lists for name in names or ()})


def _payload(work: Snapshot, found: Condition, is_repeat: bool) -> Payload:
    if found.overdue:
        return _of_overdue(work, found.overdue, is_repeat)
    return messages.plain(work.host, work.now, AlertKind.TROUBLE, printable(found.title), printable(found.body, "\n"))


def _of_overdue(work: Snapshot, found: Overdue, is_repeat: bool) -> Payload:
    run = found.run
    job = run.owner if run else found.jobs[0].name
    in_queue = work.backlog[found.queue or ""]
    shown = run if run and not _is_of_other_project(run, work, found) else None
    body = messages.facts(
        {
            "Job": job,
            "Host": work.host,
            "In the way": run and f"run {run.id} (tsbridge show {run.id})",
            "Command": shown and shown.definition.command_line,
            "Parameters": shown and messages.parameters(shown),
            "Started": run and run.started_at and stamp(run.started_at),
            "Error": found.detail,
            "Overdue": ", ".join(f"run {late.id} ({late.title})" for late in found.late[:NAMED]),
            "Behind it": ", ".join(f"run {other.id} ({other.title})" for other in found.behind[:NAMED]),
            "Queue": found.queue and f"{found.queue}, with {counted(in_queue, 'run')} waiting",
        }
    )
    title = f"{'still overdue' if is_repeat else 'overdue'}: {found.title}"
    payload = messages.plain(work.host, work.now, AlertKind.OVERDUE, title, f"{body}\n{found.remedy}.\n")
    payload = replace(payload, job=job, count=len(found.late) + len(found.jobs))
    if run is None:
        return payload
    return replace(
        payload,
        run=run.id,
        state=run.state.value,
        duration=work.now - run.started_at if run.started_at else None,
        params=(shown and shown.params) or {},
        waiting=[other.id for other in found.behind],
    )


def _is_of_other_project(run: Run, work: Snapshot, found: Overdue) -> bool:
    """Then its command and parameters are not for all who get the alert."""
    project = chains_around(run)[-1].definition.project
    return project is not None and any(late.project != project for _, late in audience_of(work, found))


def _recovery(incident: Incident, now: float) -> Payload:
    if incident.cause.startswith(TROUBLE):
        title = f"resolved: {incident.title}"
    elif incident.job and incident.cause.endswith(f" {incident.job}"):
        title = f"{incident.job} is no longer overdue"
    else:
        title = (
            f"the work {f'in the queue {incident.queue}' if incident.queue else 'that was late'} is no longer overdue"
        )
    body = messages.facts({"Job": incident.job, "Host": incident.host, "It was": incident.title})
    payload = messages.plain(incident.host, now, AlertKind.RECOVERY, printable(title), body)
    return replace(payload, job=incident.job, run=incident.run)
