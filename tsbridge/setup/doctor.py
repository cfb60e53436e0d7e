"""Checks each thing that a run depends on. Every finding says how to mend it."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tsbridge.applying import preflight
from tsbridge.applying.stored import stored
from tsbridge.crontab import storage
from tsbridge.db.access import file_errors, open_home
from tsbridge.db.holds import PROBE_QUEUE
from tsbridge.db.models import Host, Queue
from tsbridge.errors import Error, Unavailable
from tsbridge.home import ERROR_LOG, FOLDERS, Home
from tsbridge.jobs import references
from tsbridge.jobs.channels import Channel
from tsbridge.jobs.jobs_file import Document
from tsbridge.launchers import quote
from tsbridge.monitor.alerts import channels, send, survival
from tsbridge.monitor.health import verdict as health
from tsbridge.runner import wakeup
from tsbridge.runner.output import DISK_FLOOR
from tsbridge.scheduler.context import spooler_of
from tsbridge.setup import round_trip, systemd
from tsbridge.spoolers import ts
from tsbridge.text import size_in_words, span, stamp


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    message: str


def examine(home: Home) -> Iterator[Finding]:
    try:
        with open_home(home) as host:
            home.install()
            queues = list(Queue.select().where(Queue.host == host.name, Queue.name != PROBE_QUEUE))
            defined = stored(host.name)
            refusals = send.refusals(host)
            verdict = health.assess(home, host, home.now())
    except Error as error:
        yield Finding("home", False, str(error))
        yield from _last_error(home)
        return
    finding = partial(_finding, home)
    yield finding("permissions", partial(_permissions, home))
    yield finding("disk", partial(_disk, home))
    binary = finding("ts", partial(_ts, home))
    yield binary
    background = finding("background", partial(_background, home))
    yield background
    if binary.ok and background.ok:
        yield finding("hook", partial(round_trip.check, home))
    if systemd.has_timer(home):
        yield finding("timer", partial(systemd.check, home))
    else:
        yield finding("crontab", partial(_crontab_line, home, host))
    yield finding("tick", partial(_tick, home, host))
    for queue in queues:
        if queue.error or queue.definition.engine != "ts":  # The round trip has tried ts.
            yield finding(f"queue {queue.name}", spooler_of(home, queue).check)
    if nobody := channels.reach_nobody(home, host):
        yield Finding("alerts", False, nobody)
    for name, channel in host.channels.items():
        yield finding(f"channel {name}", partial(_channel, home, channel, refusals.get(name)))
    yield from _jobs(defined, home.now())
    yield from _last_error(home)
    sentences = [f"{line.removesuffix('.')}." for line in verdict.lines]
    yield Finding("health", verdict.ok, " ".join(sentences) or "all is well")


def _finding(home: Home, subject: str, check: Callable[[], str]) -> Finding:
    try:
        with file_errors(home):
            return Finding(subject, True, check())
    except Error as error:
        return Finding(subject, False, str(error))


def _permissions(home: Home) -> str:
    for path in (home.path, *(f"{home.path}/{name}" for name in (*FOLDERS, "settings.json", "tsbridge.db"))):
        if os.path.exists(path) and os.stat(path).st_mode & 0o077:
            raise Unavailable(f"{path} is open to other users; run: chmod -R go= {quote(home.path)}")
    return f"{home.path} is private"


def _disk(home: Home) -> str:
    free = shutil.disk_usage(home.path).free
    if free < DISK_FLOOR:
        advice = "make room, or run `tsbridge prune --logs 1d`"
        raise Unavailable(f"only {size_in_words(free)} is free for {home.path}; {advice}")
    return f"{size_in_words(free)} free"


def _ts(home: Home) -> str:
    binary, version = ts.find(home)
    return f"{version} ({binary})"


def _background(home: Home) -> str:
    if fault := survival.fault(home):
        raise Unavailable(fault)
    if wakeup.is_ticking(home.path) and not survival.is_listening(home, wakeup.CYCLE):
        raise Unavailable(f"unless the machine has just started, {survival.KILLED}")
    warning = None if systemd.has_timer(home) else systemd.killing_problem()
    return warning or "its programs may run, and nothing has been seen to kill them"


def _crontab_line(home: Home, host: Host) -> str:
    is_ticking = not health.tick_problem(host, home.now()) and wakeup.is_ticking(home.path)  # not after --remove
    if is_ticking and not shutil.which("crontab"):
        return "there is none, but something else has just called the tick"
    lines = storage.lines(storage.read())
    place = next((index for index, line in enumerate(lines) if storage.is_tick(home, line)), None)
    if place is None and is_ticking:
        return "it has no line for the tick, but something else has just called it"
    if place is None:
        raise Unavailable("it has no line for the tick; run `tsbridge init`")
    variables = dict(filter(None, map(storage.variable_in, lines[:place])))
    if variables.get("MAILTO") == "" and not host.channels:
        raise Unavailable(
            'alerts go nowhere: there is no channel, and the tick is below MAILTO=""; run `tsbridge init`'
        )
    return "it has the tick's line"


def _tick(home: Home, host: Host) -> str:
    if health.first_tick_is_due(home, host, home.now()):
        return "it was just installed; in a minute, run this again to see that it comes"
    if late := health.tick_problem(host, home.now()):
        advice = "check that cron is running, and try `tsbridge tick` by hand"
        raise Unavailable(f"{late[0].lower()}{late[1:]}; {advice}")
    if renamed := home.check_machine():
        raise Unavailable(renamed)
    return f"the last was {span(home.now() - (host.last_tick or 0))} ago"


def _channel(home: Home, channel: Channel, refusal: send.Refusal | None) -> str:
    channels.check(home, channel)
    if channel.command and (fault := preflight.missing(channel.command, "/", home.environment()["PATH"])):
        raise Unavailable(fault)
    if refusal:
        raise Unavailable(f"{refusal.error}; mend that, and try `tsbridge alerts --test`")
    return "ready; `tsbridge alerts --test` sends through it"


def _jobs(defined: Document, now: float) -> list[Finding]:
    looker = preflight.Preflight(defined.queues)
    found = [Finding(f"job {name}", False, fault) for name, job in defined.jobs.items() for fault in looker.faults(job)]
    found += [Finding(f"job {name}", False, cause) for (name, _), cause in references.swaps(defined.jobs, now).items()]
    return found or [Finding("jobs", True, "every program and working directory is there")]


def _last_error(home: Home) -> Iterator[Finding]:
    """It is shown for what it may explain. Whether it still matters is for the other findings to say."""
    if error := home.last_error():
        when, text = error
        cause = text.strip().rpartition("\n")[2]
        yield Finding("last error", True, f"at {stamp(when)}, {cause} (more in {home.path}/{ERROR_LOG})")
