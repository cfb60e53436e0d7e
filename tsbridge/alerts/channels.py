"""Sends one alert to one channel. No error from here holds a channel's URL."""

import json
import shutil
from contextlib import suppress

from tsbridge import programs
from tsbridge.db.alert_models import Payload
from tsbridge.db.models import Host
from tsbridge.errors import Unavailable
from tsbridge.home import Home, account
from tsbridge.jobs.channels import Channel, secret_url
from tsbridge.text import printable

SECONDS = 30


def send(home: Home, channel: Channel, payload: Payload) -> None:
    """Raises Unavailable unless the channel took the alert."""
    as_json = json.dumps(vars(payload)).encode() + b"\n"
    if channel.url or channel.url_file:
        from tsbridge.alerts import push

        push.notify(secret_url(channel.written, "url"), payload, SECONDS)
    elif channel.webhook or channel.webhook_file:
        _post(secret_url(channel.written, "webhook"), as_json)
    elif channel.mail:
        mail = _mail(channel.mail, payload)
        programs.call(["sendmail", "-oi", "-t"], home.environment(), stdin=mail, seconds=SECONDS)
    else:
        argv = channel.command if isinstance(channel.command, list) else ["/bin/sh", "-c", str(channel.command)]
        programs.call(argv, home.environment(), stdin=as_json, seconds=SECONDS, name="the command")


def _post(url: str, body: bytes) -> None:
    from tsbridge.alerts import web

    try:
        web.post_json(url, body, SECONDS)
    except Unavailable as error:
        raise Unavailable(f"the webhook failed: {error}") from None


def _mail(to: str, payload: Payload) -> bytes:
    from email.message import EmailMessage

    message = EmailMessage()
    message["From"] = f"tsbridge <{account().pw_name}>"
    message["To"] = to
    message["Subject"] = printable(payload.title)
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(payload.body)
    return message.as_bytes()


def check(home: Home, channel: Channel) -> None:
    """Raises Unavailable if it is plain, without sending anything, that the channel cannot work."""
    if channel.url or channel.url_file:
        from tsbridge.alerts import push

        push.services_of(secret_url(channel.written, "url"))
    elif channel.webhook_file:
        secret_url(channel.written, "webhook")
    elif channel.mail and not has_sendmail(home):
        raise Unavailable("there is no sendmail here; install a mail server, or use a `url` such as mailto://")


def has_sendmail(home: Home) -> bool:
    return shutil.which("sendmail", path=home.environment()["PATH"]) is not None


def reach_nobody(home: Home, host: Host) -> str | None:
    """What to tell the user, if there is no channel and cron cannot mail what the tick prints."""
    if host.channels or has_sendmail(home):
        return None
    return (
        "Alerts reach nobody: there is no channel and no sendmail, so they go only to the system log. "
        'Put a line like `channels.ops.webhook = "https://..."` in a jobs file, and `tsbridge apply` it.'
    )


def to_system_log(home: Home, text: str) -> None:
    """The last resort, so there is nobody to tell if it fails. Each line becomes an entry."""
    argv = ["logger", "-t", "tsbridge", "-p", "user.err"]
    with suppress(Unavailable):
        programs.call(argv, home.environment(), stdin=text.encode(errors="replace"))
