"""Sends one alert to one channel. No error from here holds a channel's URL."""

import json
from typing import Any

from tsbridge import programs
from tsbridge.errors import Unavailable
from tsbridge.home import Home, account
from tsbridge.jobs.definitions import Spec
from tsbridge.text import clip, printable

SECONDS = 30
LONGEST_PUSH = 4000


def send(home: Home, channel: Spec, alert: dict[str, Any]) -> None:
    env = home.environment()
    if "url" in channel:
        _push(channel["url"], alert)
    elif "mail" in channel:
        programs.call(["sendmail", "-oi", "-t"], env, stdin=_mail(channel["mail"], alert), seconds=SECONDS)
    else:
        command = channel["command"]
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        programs.call(argv, env, stdin=json.dumps(alert).encode() + b"\n", seconds=SECONDS, name="the command")


def _mail(to: str, alert: dict[str, Any]) -> bytes:
    from email.message import EmailMessage

    message = EmailMessage()
    message["From"] = f"tsbridge <{account().pw_name}>"
    message["To"] = to
    message["Subject"] = printable(alert["title"])
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(alert["body"])
    return message.as_bytes()


def apprise_for(url: str) -> Any:
    try:
        import apprise
    except ImportError:
        raise Unavailable("Apprise is missing; install tsbridge with the extra [apprise]") from None
    import logging

    logging.getLogger("apprise").disabled = True  # its messages quote the URL
    services = apprise.Apprise()
    if not services.add(url):
        raise Unavailable("Apprise does not understand the URL")
    return services


def _push(url: str, alert: dict[str, Any]) -> None:
    body = alert["body"] or alert["title"]
    services = apprise_for(url)
    limit = min(LONGEST_PUSH, *(service.body_maxlen for service in services))
    if len(body) > limit:  # the facts come first, and the cause of a failure is usually last
        body = clip(body, limit // 2) + body[-(limit // 2) :]
    kind = "success" if alert.get("state") == "succeeded" else "failure"
    if not services.notify(title=alert["title"], body=body, body_format="text", notify_type=kind, timeout=SECONDS):
        raise Unavailable("the service refused the alert, or did not answer")


def heartbeat(url: str) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        urlopen(url, timeout=10).close()
    except (OSError, ValueError, HTTPException) as error:
        cause = getattr(error, "code", None) or getattr(getattr(error, "reason", error), "strerror", None)
        raise Unavailable(f"the heartbeat failed: {cause or 'no answer'}") from None
