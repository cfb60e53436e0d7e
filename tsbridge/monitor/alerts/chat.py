"""Words an alert for a chat service, where a job's output must stay plain text and must mention nobody."""

import html
import re
from urllib.parse import parse_qsl, urlencode, urlsplit

from tsbridge.db.alert_models import Payload

SLACK = r"https://hooks\.slack(-gov)?\.com/services/"
DISCORD = r"https://(\w+\.)?discord(app)?\.com/api/(v\d+/)?webhooks/"
MATTERMOST = r"https?://[^?]+/hooks/[a-z0-9]{26}/?($|\?)"
LONGEST_PUSH = 4000  # ntfy makes an attachment of more than 4,096 bytes, though Apprise allows it more
LONGEST_ON_DISCORD = 2000
FENCE = "```\n{}\n```"
CUT = "\n[...]\n"


def address_for(url: str) -> str:
    """Unless it is told to wait, Discord answers that all is well also when it drops the message."""
    if not re.match(DISCORD, url, re.IGNORECASE):
        return url
    parts = urlsplit(url)
    return parts._replace(query=urlencode(dict(parse_qsl(parts.query), wait="true"))).geturl()


def message_for(url: str, payload: Payload) -> dict[str, object]:
    """What a webhook is sent: the alert's JSON, unless its service needs another form."""
    if re.match(SLACK, url, re.IGNORECASE):
        return {"text": html.escape(without_middle(payload.text, LONGEST_PUSH), quote=False), "mrkdwn": False}
    if re.match(DISCORD, url, re.IGNORECASE):
        return {"content": _code_block(payload.text, LONGEST_ON_DISCORD), "allowed_mentions": {"parse": []}}
    if re.match(MATTERMOST, url):  # it ignores the other fields, which a program at such an address may need
        return {**vars(payload), "text": _code_block(payload.text, LONGEST_PUSH)}
    return vars(payload)


def _code_block(text: str, length: int) -> str:
    return FENCE.format(without_middle(defused(text), length - len(FENCE)))


def defused(text: str) -> str:
    """With an invisible space in each mention, such as @all or <!here>, and in what would end a code block."""
    return re.sub(r"(@|<(?=\S)|`(?=`))", "\\1\N{ZERO WIDTH SPACE}", text)


def without_middle(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    half = (length - len(CUT)) // 2
    if half < 1:
        return text[:length]
    return text[:half] + CUT + text[-half:]
