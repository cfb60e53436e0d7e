"""Sends an alert through Apprise, cut to what its service takes."""

from typing import TYPE_CHECKING

from tsbridge.db.alert_models import Payload
from tsbridge.errors import Unavailable
from tsbridge.monitor.alerts.chat import FENCE, LONGEST_PUSH, defused, without_middle
from tsbridge.text import clip

if TYPE_CHECKING:
    from apprise import Apprise, NotifyBase

MARGIN = 24  # for what Apprise puts around the title, and for a code block's marks
READ_AS_MARKDOWN = {"Discord", "Guilded", "Mattermost"}  # though Apprise takes them for plain text
MENTION_NOBODY = {"E-Mail", "Form", "JSON", "Remote Syslog", "Syslog", "XML"}


def services_of(url: str) -> "Apprise":
    try:
        import apprise
    except ImportError:
        raise Unavailable("Apprise is missing; install tsbridge with the extra [apprise]") from None
    apprise.logger.disabled = True  # its messages quote the URL
    services = apprise.Apprise()
    if not services.add(url):
        raise Unavailable("Apprise does not understand the URL")
    return services


def notify(url: str, payload: Payload, seconds: float) -> None:
    services = services_of(url)
    title = payload.title
    body = payload.body or payload.title  # Apprise refuses an empty body
    names = {str(service.service_name) for service in services}
    if names - MENTION_NOBODY:
        title, body = defused(title), defused(body)
    for service in services:
        title, body = fit(service, title, body)
    if names & READ_AS_MARKDOWN:
        body = FENCE.format(body)
    kind = "success" if payload.kind == "recovery" or payload.state == "succeeded" else "failure"
    if not services.notify(title=title, body=body, body_format="text", notify_type=kind, timeout=seconds):
        raise Unavailable("the service refused the alert, or did not answer")


def fit(service: "NotifyBase", title: str, body: str) -> tuple[str, str]:
    """Apprise's own truncation is off by default, and would drop the end, where a failure's cause usually is."""
    if service.title_maxlen > 0:
        title = clip(title, service.title_maxlen)
    if service.overflow_mode == "split":
        return title, without_middle(body, LONGEST_PUSH)
    room = min(LONGEST_PUSH, service.body_maxlen)
    if service.title_maxlen <= 0 or service.overflow_amalgamate_title:
        title = clip(title, room // 2)
        room -= _size(service, title) + MARGIN
    length = min(len(body), room)
    while length > 1 and _size(service, without_middle(body, length)) > room:
        length = length * 19 // 20
    return title, without_middle(body, max(length, 1))


def _size(service: "NotifyBase", text: str) -> int:
    """As it is sent: escaped for HTML or Markdown, and in bytes, which is what some services count."""
    from apprise.conversion import convert_between

    converted = convert_between("text", service.resolve_format("text"), text)  # type: ignore[no-untyped-call]
    return len(converted.encode(errors="replace"))
