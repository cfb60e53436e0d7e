"""What a channel is, and what a host's settings are. Both may hold a secret URL."""

from dataclasses import dataclass

from tsbridge.jobs import values
from tsbridge.jobs.keys import Written, key
from tsbridge.text import seconds

HIDDEN = "<secret>"  # stands for a URL in `export`; `apply` keeps the stored one
SECRET_KEYS = ("url", "webhook", "heartbeat")

_apprise_url = values.matching(
    rf"{HIDDEN}|[\w+.-]+://[^\r\n]+", "must be an Apprise URL, like ntfy://topic", secret=True
)
_http_url = values.matching(rf"{HIDDEN}|https?://[!-~]+", "must be an http or https URL", secret=True)
_mail = values.matching(
    r"[\w.+=%'/@-]+( *, *[\w.+=%'/@-]+)*", "must be a mail address, or several with commas between", secret=True
)


@dataclass(frozen=True)
class Channel(Written):
    mail: str | None = key(None, _mail)
    command: str | list[str] | None = key(None, values.command)
    url: str | None = key(None, _apprise_url)
    url_file: str | None = key(None, values.words)
    webhook: str | None = key(None, _http_url)
    webhook_file: str | None = key(None, values.words)


@dataclass(frozen=True)
class Settings(Written):
    heartbeat: str | None = key(None, _http_url)
    heartbeat_file: str | None = key(None, values.words)
    keep_logs: float = key(30 * 86400.0, values.limit, seconds)
    keep_history: float | None = key(None, values.limit, seconds)


def parse_channel(value: object) -> Channel:
    written = Channel.check(value)
    values.exactly_one(written, *Channel.declared())
    return Channel.load(written)


def parse_settings(value: object) -> Settings:
    return Settings.load(Settings.check(value))
