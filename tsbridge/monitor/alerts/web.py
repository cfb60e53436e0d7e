"""The HTTP requests of webhooks and of the heartbeat. No error from here holds a URL."""

import base64
import ssl
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from tsbridge.errors import Unavailable
from tsbridge.monitor.alerts.rests import AskedToRest
from tsbridge.text import MINUTE

LONGEST_ANSWER = 100  # bytes that are read


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow a POST with a GET that has no body, and the alert would be lost with a 200."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


def get(url: str, seconds: float) -> bytes:
    """The start of the answer."""
    return _call(url, None, HTTPRedirectHandler(), seconds, LONGEST_ANSWER)


def post_json(url: str, body: bytes, seconds: float) -> None:
    _call(url, body, _NoRedirects(), seconds, 0)


def _call(url: str, body: bytes | None, redirects: HTTPRedirectHandler, seconds: float, wanted: int) -> bytes:
    try:
        with build_opener(redirects).open(_request(url, body), timeout=seconds) as answer:
            return bytes(answer.read(wanted))
    except (OSError, ValueError, HTTPException) as error:
        if isinstance(error, HTTPError) and (rest := _rest_asked_by(error)) > 0:
            raise AskedToRest(_cause(error), rest) from None
        raise Unavailable(_cause(error)) from None


def _rest_asked_by(answer: HTTPError) -> float:
    """Retry-After has seconds or a date."""
    written = answer.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(written)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(written).timestamp() - time.time()
    return MINUTE if answer.code == HTTPStatus.TOO_MANY_REQUESTS else 0


def _request(url: str, body: bytes | None) -> Request:
    parts = urlsplit(url)
    credentials, _, address = parts.netloc.rpartition("@")
    # Some firewalls in front of such services refuse urllib's own name.
    request = Request(parts._replace(netloc=address).geturl(), body, {"User-Agent": "tsbridge"})
    if body is not None:
        request.add_header("Content-Type", "application/json")
    if credentials:
        user, _, password = credentials.partition(":")
        token = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    return request


def _cause(error: Exception) -> str:
    if isinstance(error, HTTPError):
        error.close()
        return str(error.code)
    reason = error.reason if isinstance(error, URLError) else error
    if isinstance(reason, ssl.SSLCertVerificationError):
        return "the server's certificate is not trusted"
    if isinstance(reason, OSError) and reason.strerror:
        return reason.strerror
    return "no answer"
