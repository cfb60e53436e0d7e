"""What a webhook is sent. Slack and Discord refuse the alert's JSON, so they get a message in their own form."""

import html
import re

from tsbridge.db.alert_models import Payload
from tsbridge.monitor.alerts.push import LONGEST_PUSH, without_middle

SLACK = r"https://hooks\.slack(-gov)?\.com/services/"
DISCORD = r"https://(\w+\.)?discord(app)?\.com/api/(v\d+/)?webhooks/"
LONGEST_ON_DISCORD = 1990  # of 2,000 characters, with the code block's marks


def message_for(url: str, payload: Payload) -> dict[str, object]:
    """A job's output stays plain text, and cannot mention anyone."""
    if re.match(SLACK, url, re.IGNORECASE):
        return {"text": html.escape(without_middle(payload.text, LONGEST_PUSH), quote=False), "mrkdwn": False}
    if re.match(DISCORD, url, re.IGNORECASE):
        text = re.sub("`(?=`)", "`\N{ZERO WIDTH SPACE}", payload.text)  # or they would end the code block
        return {"content": f"```\n{without_middle(text, LONGEST_ON_DISCORD)}\n```", "allowed_mentions": {"parse": []}}
    return vars(payload)
