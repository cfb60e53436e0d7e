"""The definitions of an alert channel and of a host's settings. Both may hold a secret URL."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.jobs import values
from tsbridge.jobs.keys import Shared, key
from tsbridge.text import printable, read_text, seconds

HIDDEN = "<secret>"  # stands for a URL in `export`; `apply` keeps the stored one
SECRET_KEYS = ("url", "webhook", "heartbeat")

_PLAIN_WEB_ADDRESS = "is a plain web address, which Apprise does not take; to POST the alert's JSON there use `webhook`"
_any_url = values.matching(rf"{HIDDEN}|[\w+.-]+://[^\r\n]+", "must be an Apprise URL, like ntfy://topic", secret=True)
_mail = values.matching(
    r"[\w.+=%'/@-]+( *, *[\w.+=%'/@-]+)*", "must be a mail address, or several with commas between", secret=True
)
_sender = values.matching(
    r"\w[\w+=%'/-]*(\.[\w+=%'/-]+)*@[\w-]+(\.[\w-]+)*", "must be one mail address, like tsbridge@example.org"
)


def _apprise_url(value: object) -> str:
    url = _any_url(value)
    if re.match("https?://", url, re.IGNORECASE):
        values.require(_apprise_takes(url), _PLAIN_WEB_ADDRESS)
    return url


def _apprise_takes(url: str) -> bool:
    """It takes the addresses that some services hand out as they are, such as Discord's and Slack's."""
    try:
        import apprise
    except ImportError:
        return False
    apprise.logger.disabled = True  # its messages quote the URL
    return bool(apprise.Apprise().add(url))


def _http_url(value: object) -> str:
    from urllib.parse import urlsplit

    url = values.matching(rf"{HIDDEN}|https?://[!-~]+", "must be an http or https URL", secret=True)(value)
    if url == HIDDEN:
        return url
    try:
        parts = urlsplit(url)
        is_sound = parts.hostname is not None and parts.port != 0
    except ValueError:
        is_sound = False
    values.require(is_sound, "has a bad host or port; in a password, write / ? # as %2F %3F %23")
    return url


@dataclass(frozen=True)
class _WithUrls(Shared):
    def anchored(self, folder: str) -> Self:
        """Make the paths of its files absolute, so that they mean the same to every process."""
        paths = {name: str(path) for name, path in self.written.items() if name.endswith("_file")}
        return self.with_keys(**{name: values.absolute(path, folder) for name, path in paths.items()})


@dataclass(frozen=True)
class Channel(_WithUrls):
    mail: str | None = key(None, _mail)
    mail_from: str | None = key(None, _sender)
    command: str | list[str] | None = key(None, values.command)
    url: str | None = key(None, _apprise_url)
    url_file: str | None = key(None, values.words)
    webhook: str | None = key(None, _http_url)
    webhook_file: str | None = key(None, values.words)


@dataclass(frozen=True)
class Settings(_WithUrls):
    heartbeat: str | None = key(None, _http_url)
    heartbeat_file: str | None = key(None, values.words)
    keep_logs: float = key(30 * 86400.0, values.limit, seconds)
    keep_history: float | None = key(None, values.limit, seconds)


def parse_channel(value: object) -> Channel:
    written = Channel.check(value)
    values.exactly_one(written, *(name for name in Channel.declared() if name not in ("mail_from", "project")))
    values.require("mail" in written or "mail_from" not in written, "has `mail_from`, which needs `mail`")
    return Channel.load(written)


def parse_settings(value: object) -> Settings:
    settings = Settings.load(Settings.check(value))
    values.require(not (settings.heartbeat and settings.heartbeat_file), "has both `heartbeat` and `heartbeat_file`")
    return settings


def secret_url(written: Mapping[str, object], name: str) -> str:
    """The URL under one of `SECRET_KEYS`. A file is read at each use, so that a new secret needs no `apply`."""
    if name in written:
        return str(written[name])
    path = str(written[f"{name}_file"])
    try:
        url = read_text(path, values.LONGEST_TEXT).strip()
    except InvalidInput as error:
        raise Unavailable(f"{name}_file: {error}") from None
    try:
        return _apprise_url(url) if name == "url" else _http_url(url)
    except InvalidInput as error:
        raise Unavailable(f"{name}_file: what is in {printable(path)} {error}") from None
