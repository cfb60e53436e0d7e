"""Finds the commands that tsbridge suggests, and pastes them into its command line, in this process."""

import html
import io
import re
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from tests.campaign.combinations.files import JOBS
from tsbridge import InvalidInput
from tsbridge.api.base import Base
from tsbridge.api.run.repeats import DONE, KEY_TAKEN, UNDER_WAY
from tsbridge.cli import app, screen
from tsbridge.cli.look import dashboard

TARGET = "|".join([r"\d+", r"--batch [\w-]+", *(f"(?:--job )?{job}" for job in [*JOBS, "renamed"])])
SUGGESTION = re.compile(rf"tsbridge ((?:retry|resume|ack) (?:{TARGET}))\b")


def _commands_in(text):
    """Each once, without the word `tsbridge`."""
    return list(dict.fromkeys(SUGGESTION.findall(text)))


def in_alerts(alerts):
    return _commands_in("\n".join(alert.payload.body for alert in alerts))


def in_status(status):
    return _commands_in("\n".join(dashboard.lines(status, screen.UNLIMITED)))


def on_page(page):
    return _commands_in(html.unescape(page))


def paste(home, command):
    """Return why it was refused, as a whole or for some of its runs. None means that it was not."""
    said = io.StringIO()
    # The command line would find the default home, which has the real clock.
    with mock.patch.object(Base, "home", home), redirect_stdout(io.StringIO()), redirect_stderr(said):
        try:
            app.run(command.split())
        except InvalidInput as refusal:
            return str(refusal)
        except SystemExit as stop:
            assert not stop.code, said.getvalue()
    reasons = re.findall(r"^Passed over .*?\): (.*)\.$", said.getvalue(), re.MULTILINE)
    return next((reason for reason in reasons if reason not in (DONE, UNDER_WAY, KEY_TAKEN)), None)
