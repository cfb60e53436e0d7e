"""Checks each thing that a run depends on. Every finding says how to mend it."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tsbridge.alerts import channels
from tsbridge.db.access import file_errors, session
from tsbridge.db.models import Alert, Host, Queue
from tsbridge.errors import Error, Unavailable
from tsbridge.home import FOLDERS, Home, quote
from tsbridge.jobs.definitions import Spec
from tsbridge.reports import status
from tsbridge.runner import receipts, tickets
from tsbridge.scheduler.context import spooler_of
from tsbridge.setup import apply as definitions
from tsbridge.setup import crontab_move as crontab
from tsbridge.setup import preflight
from tsbridge.spoolers import ts
from tsbridge.text import span

LOW_DISK = 100 << 20


class Finding(NamedTuple):
    subject: str
    ok: bool
    message: str


def examine(home: Home) -> Iterator[Finding]:
    def run(subject: str, check: Callable[[], str]) -> Finding:
        try:
            with file_errors(home):
                return Finding(subject, True, check())
        except Error as error:
            return Finding(subject, False, str(error))

    try:
        with session(home) as host:
            home.install()
            queues = list(Queue.select().where(Queue.host == host.name))
            defined = definitions.stored(host.name)
            refused = {
                alert.channel: alert.error
                for alert in Alert.select().where(Alert.next_try >= 0)
                if alert.host == host.name
            }
    except Error as error:
        yield Finding("home", False, str(error))
        return
    yield run("permissions", partial(_permissions, home))
    yield run("disk", partial(_disk, home))
    yield (binary := run("ts", lambda: "{1} ({0})".format(*ts.find(home))))
    if binary.ok:
        yield run("hook", partial(_round_trip, home))
    yield run("crontab", partial(_crontab_line, home, host))
    yield run("tick", partial(_tick, home, host))
    spoolers = {queue.name: spooler_of(home, queue) for queue in queues}
    for queue in queues:
        if queue.error or not spoolers[queue.name].local:
            yield run(f"queue {queue.name}", spoolers[queue.name].check)
    for name, channel in host.channels.items():
        yield run(f"channel {name}", partial(_channel, home, channel, refused.get(name)))
    found = [
        Finding(f"job {name}", False, fault)
        for name, job in defined["jobs"].items()
        for fault in preflight.faults(job, defined["queues"])
    ]
    yield from found or [Finding("jobs", True, "every program and directory is there")]


def _permissions(home: Home) -> str:
    for path in (home.path, *(f"{home.path}/{name}" for name in (*FOLDERS, "settings.json", "tsbridge.db"))):
        if os.path.exists(path) and os.stat(path).st_mode & 0o077:
            raise Unavailable(f"{path} is open to other users; run: chmod -R go= {quote(home.path)}")
    return f"{home.path} is private"


def _disk(home: Home) -> str:
    free = shutil.disk_usage(home.path).free
    if free < LOW_DISK:
        raise Unavailable(
            f"only {free >> 20} MiB is free for {home.path}; make room, or run `tsbridge prune --logs 1d`"
        )
    return f"{free / (1 << 30):.1f} GiB free"


def _round_trip(home: Home) -> str:
    """Through a ts server of its own, so that it does not wait behind a long job."""
    spooler, token, begun = ts.Ts(home, "-doctor", 1, ()), tickets.new_token("doctor", tickets.PROBE), time.monotonic()

    def level() -> int | None:
        return next((r["level"] for r in receipts.load(home.path).values() if r.get("token") == token), None)

    def wait(until: Callable[[], bool], fault: str) -> None:
        while not until():
            if time.monotonic() - begun > 15:
                raise Unavailable(f"{fault}; check that programs in {home.path}/bin may run, and reinstall tsbridge")
            time.sleep(0.01)

    try:
        with home.lock("advance"):
            list(spooler.enqueue({token: "doctor"}))
            wait(lambda: level() == 0, "ts did not run the worker and the hook")
        wait(lambda: level() is None, "the hook could not start the advancing process")
    finally:
        spooler.shut_down()
    return f"a round trip through ts, the worker and the hook took {span(time.monotonic() - begun)}"


def _crontab_line(home: Home, host: Host) -> str:
    text = crontab.read()
    line = next((line for line in text.split("\n") if crontab.is_tick(home, line)), None)
    if line is None:
        if not status.tick_problem(host, time.time()):
            return "it has no line for the tick, but something else has just called it"
        raise Unavailable("it has no line for the tick; run `tsbridge init`")
    mail_to = re.findall(r"^\s*MAILTO\s*=(.*)", text[: text.index(line)], re.MULTILINE)
    if not host.channels and ((mail_to and not mail_to[-1].strip(" '\"")) or not _sendmail(home)):
        raise Unavailable("alerts go nowhere: there is no channel, and cron cannot mail here; define a channel")
    return "it has the tick's line"


def _tick(home: Home, host: Host) -> str:
    if late := status.tick_problem(host, time.time()):
        advice = "if its line has been in the crontab for a minute, start cron, and try `tsbridge tick` by hand"
        raise Unavailable(f"{late[0].lower()}{late[1:]}; {advice}")
    if renamed := home.check_machine():
        raise Unavailable(renamed)
    return f"the last was {span(time.time() - (host.last_tick or 0))} ago"


def _sendmail(home: Home) -> str | None:
    return shutil.which("sendmail", path=home.environment()["PATH"])


def _channel(home: Home, channel: Spec, refusal: str | None) -> str:
    if "url" in channel:
        channels.apprise_for(channel["url"])
    elif "mail" in channel and not _sendmail(home):
        raise Unavailable("there is no sendmail; install a mail transfer agent (such as msmtp-mta), or use a `url`")
    elif "command" in channel and (fault := preflight.missing(channel["command"], "/", home.environment()["PATH"])):
        raise Unavailable(fault)
    if refusal:
        raise Unavailable(f"{refusal}; mend that, and try `tsbridge alerts --test`")
    return "ready; `tsbridge alerts --test` sends through it"
