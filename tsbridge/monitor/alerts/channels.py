"""Sends one alert to one channel. No error from here holds a channel's URL."""

import json
import os
import shutil
from contextlib import suppress

from tsbridge import programs
from tsbridge.db.alert_models import AlertKind, Payload
from tsbridge.db.models import Host
from tsbridge.errors import Unavailable
from tsbridge.home import Home, account
from tsbridge.jobs.channels import Channel, secret_url
from tsbridge.text import printable

SECONDS = 30
TIMER_MARK = "timer.json"  # in a home whose tick `init` has given to systemd


def send(home: Home, channel: Channel, payload: Payload) -> None:
    """Raises Unavailable unless the channel took the alert."""
    if channel.url or channel.url_file:
        from tsbridge.monitor.alerts import push

        push.notify(secret_url(channel.written, "url"), payload, SECONDS)
    elif channel.webhook or channel.webhook_file:
        _post(home, secret_url(channel.written, "webhook"), payload)
    elif channel.mail:
        _send_mail(home, channel.mail, payload, channel.mail_from)
    else:
        argv = channel.command if isinstance(channel.command, list) else ["/bin/sh", "-c", str(channel.command)]
        programs.call(argv, home.environment(), stdin=_as_json(vars(payload)), seconds=SECONDS, name="the command")


def _as_json(message: dict[str, object]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _post(home: Home, url: str, payload: Payload) -> None:
    from tsbridge.monitor.alerts import chat, rests, web

    try:
        with rests.observed(home, url, is_test=payload.kind == AlertKind.TEST):
            web.post_json(chat.address_for(url), _as_json(chat.message_for(url, payload)), SECONDS)
    except Unavailable as error:
        raise Unavailable(f"the webhook failed: {error}") from None


def _send_mail(home: Home, to: str, payload: Payload, sender: str | None = None) -> None:
    """Without a sender, sendmail writes the From line: only it knows which address its relay accepts."""
    from email.message import EmailMessage

    message = EmailMessage()
    argv = ["sendmail", "-oi", "-t"]
    if sender:
        message["From"] = f"tsbridge <{sender}>"
        argv += ["-f", sender]
    message["To"] = to
    message["Subject"] = printable(payload.title)
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(payload.body)
    programs.call(argv, home.environment(), stdin=message.as_bytes(), seconds=SECONDS)


def check(home: Home, channel: Channel) -> None:
    """Raises Unavailable if it is plain, without sending anything, that the channel cannot work."""
    if channel.url or channel.url_file:
        from tsbridge.monitor.alerts import push

        push.services_of(secret_url(channel.written, "url"))
    elif channel.webhook_file:
        secret_url(channel.written, "webhook")
    elif channel.mail and not has_sendmail(home):
        raise Unavailable("there is no sendmail here; install a mail server, or use a `url` such as mailto://")


def has_sendmail(home: Home) -> bool:
    return shutil.which("sendmail", path=home.environment()["PATH"]) is not None


def prints_to_journal(home: Home) -> bool:
    """Whether systemd calls the tick. Unlike cron, it mails nobody what the tick prints."""
    with suppress(OSError):
        output = os.fstat(1)
        if os.environ.get("JOURNAL_STREAM") == f"{output.st_dev}:{output.st_ino}":
            return True
    return os.path.exists(f"{home.path}/{TIMER_MARK}")


def pass_on(home: Home, payload: Payload) -> None:
    """For what the tick prints. Cron mails that; where it cannot, this does, or logs it. Raises Unavailable."""
    if not has_sendmail(home):
        _to_system_log(home, payload.text)
    elif prints_to_journal(home):
        _send_mail(home, account().pw_name, payload)


def reach_nobody(home: Home, host: Host) -> str | None:
    """What to tell the user, if there is no channel and what the tick prints cannot be mailed."""
    if host.channels or has_sendmail(home):
        return None
    return (
        "Alerts reach nobody: there is no channel and no sendmail, so they go only to the system log. "
        'Put a line like `channels.ops.webhook = "https://..."` in a jobs file, and `tsbridge apply` it.'
    )


def _to_system_log(home: Home, text: str) -> None:
    """The last resort, so there is nobody to tell if it fails. Each line becomes an entry."""
    argv = ["logger", "-t", "tsbridge", "-p", "user.err"]
    with suppress(Unavailable):
        programs.call(argv, home.environment(), stdin=text.encode(errors="replace"))
