"""Commands that show things and change nothing."""

import codecs
import sys
import time
from itertools import islice
from typing import Annotated

from typer import Exit, Option

from tsbridge.cli import common as c
from tsbridge.cli import dashboard, screen
from tsbridge.cli.common import bridge, option, say
from tsbridge.db.access import session
from tsbridge.db.models import Alert, Attempt, Host
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.jobs import definitions as spec
from tsbridge.reports import status as reports
from tsbridge.text import clip, local, printable

Limit = Annotated[int, Option(metavar="N", min=0, max=1 << 31, help="How many to show; 0 for all.")]


def _reports(all_hosts: bool) -> list[spec.Spec]:
    with session(home := bridge.home) as me:
        others = Host.select().where(Host.id != me.id).order_by(Host.name) if all_hosts else ()
        return [reports.gather(home, host, time.time()) for host in (me, *others)]


def status(
    json: c.Json = False,
    watch: Annotated[bool, Option("--watch", help="Refresh every two seconds.")] = False,
    every_job: Annotated[bool, Option("--all", help="List every job, also past the terminal's height.")] = False,
    all_hosts: c.AllHosts = False,
) -> None:
    """Show whether all is well: what runs, what waits and why, and each job's recent results.

    Example: tsbridge status
    """
    while True:
        found = _reports(all_hosts)
        if json:
            screen.print_json(found[0] | ({"other_hosts": found[1:]} if all_hosts else {}))
        else:
            room = 1 << 30 if every_job else screen.size().lines // len(found)
            screens = [f"== {r['host']} ==\n" * all_hosts + "\n".join(dashboard.lines(r, room)) for r in found]
            print("\033[H\033[2J" * (watch and sys.stdout.isatty()) + "\n\n".join(screens), flush=True)
        if not watch:
            return
        sys.stdout.flush()
        time.sleep(2)


def metrics() -> None:
    """Print metrics in the Prometheus text format.

    Example: tsbridge metrics > tsbridge.prom
    """
    print("\n".join(dashboard.metrics(_reports(all_hosts=False)[0])))


def history(
    name: Annotated[str | None, c.named("[NAME]", "Only this job's runs.")] = None,
    state: Annotated[str | None, option("Only runs in this state.", "STATE", "--state")] = None,
    since: Annotated[
        str | None, option("Only runs not yet ended then: a time, or 24h for that long ago.", "TIME")
    ] = None,
    limit: Limit = 20,
    json: c.Json = False,
    all_hosts: c.AllHosts = False,
) -> None:
    """List runs, newest first.

    Example: tsbridge history backup --state failed --since 7d
    """
    runs = bridge.history(name, state=state, since=since, limit=limit, all_hosts=all_hosts)
    if json:
        print("[", end="")
        for index, run in enumerate(runs):
            print("," * bool(index), screen.as_json(run), sep="\n", end="")
        print("\n]")
        return
    rows = (
        [
            run.id,
            f"{run.host}:" * all_hosts + (run.job or clip(spec.command_line({"command": run.command}), 60)),
            screen.state(run.state, run.state + f" x{run.due_times:,}" * (run.due_times > 1)),
            run.exit_code,
            screen.when(run.started_at or run.due_at),
            screen.length(run.duration),
        ]
        for run in runs
    )
    first = True
    while lines := screen.table(["RUN", "WHAT", "STATE", "CODE", "WHEN", "TOOK"], islice(rows, 10_000), flexible=1):
        print("\n".join(lines[not first :]))
        first = False
    if first:
        say("No runs.")


def show(run: c.Which, json: c.Json = False) -> None:
    """Show one run, with its steps and attempts, and the end of its output.

    Example: tsbridge show backup
    """
    info = bridge.get(run)
    with session(bridge.home):
        kept = list(Attempt.select().where(Attempt.run == info.id).order_by(Attempt.id))
    output = bytes(kept[-1].output) if kept else b""
    attempts = [
        {"number": a.number, "state": a.state, "exit_code": a.exit_code, "signal": a.signal, "ts_id": a.ts_id}
        | {"started_at": local(a.started_at), "ended_at": local(a.ended_at), "output_size": a.size}
        for a in kept
    ]
    if json:
        screen.print_json(info._asdict() | {"attempts": attempts, "output": output.decode(errors="replace")})
        return
    print(f"Run {info.id}: {screen.state(info.state, info.result).coloured}")
    facts = {
        "Job": info.job,
        "Step": info.step and f"{info.step} of run {info.parent}",
        "Command": info.command and spec.command_line({"command": info.command}),
        "Directory": info.cwd,
        "Queue": f"{info.queue} on {info.host}" + (f", ts id {info.ts_id}" if info.ts_id is not None else ""),
        "Due": screen.when(info.due_at),
        "Started": screen.when(info.started_at),
        "Ended": screen.when(info.ended_at) + (f", after {screen.length(info.duration)}" if info.duration else ""),
    }
    steps = [
        [s.name, screen.state(s.state), s.exit_code, screen.length(s.duration), s.run, s.started_by]
        for s in info.steps or ()
    ]
    tries = [
        [a.number, screen.state(a.state), a.exit_code, screen.when(local(a.ended_at))] for a in kept if info.attempt > 1
    ]
    tail = printable(output[-2000:], keep="\n\t").splitlines()[-10:]
    blocks = [
        [f"{label + ':':<11}{printable(value)}" for label, value in facts.items() if value],
        screen.table(["STEP", "STATE", "CODE", "TOOK", "RUN", "STARTED BY"], steps),
        [f"`tsbridge log {info.id} --step STEP` prints a step's output."] * bool(steps),
        screen.table(["ATTEMPT", "STATE", "CODE", "ENDED"], tries),
        tail and [f"Its output ends (`tsbridge log {info.id}` has all):", *(f"  {line}" for line in tail)],
    ]
    print("\n\n".join("\n".join(block) for block in blocks if block))


def log(
    run: c.Which,
    step: Annotated[str | None, option("Only this step of a chain.", "STEP", "--step")] = None,
    attempt: Annotated[int | None, option("This attempt. Default: the latest.", "N")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing until the run ends.")] = False,
) -> None:
    """Print a run's output: byte for byte when piped, and with control characters escaped on a terminal.

    Example: tsbridge log backup -f
    """
    decoder, terminal = codecs.getincrementaldecoder("utf-8")("backslashreplace"), sys.stdout.isatty()
    for data in bridge.stream(run, step=step, attempt=attempt, follow=follow):
        sys.stdout.buffer.write(printable(decoder.decode(data), keep="\n\r\t").encode() if terminal else data)
        sys.stdout.buffer.flush()


def alerts(
    test: Annotated[bool, Option("--test", help="Send a test alert through each channel now.")] = False,
    limit: Limit = 20,
    json: c.Json = False,
) -> None:
    """List alerts with their delivery state, newest first; or send a test.

    Example: tsbridge alerts --test
    """
    if test:
        _send_tests()
        return
    with session(bridge.home) as host:
        found = list(Alert.select().where(Alert.host == host.name).order_by(Alert.id.desc()).limit(limit or None))
    states = [
        ("printed" if a.printed and not a.channel else "delivered")
        if a.delivered_at
        else "retrying"
        if a.tries
        else "pending"
        for a in found
    ]
    if json:
        extra = [
            {
                "id": a.id,
                "channel": a.channel,
                "tries": a.tries,
                "error": a.error,
                "delivered_at": local(a.delivered_at),
            }
            for a in found
        ]
        screen.print_json(
            [a.payload | more | {"delivery": state} for a, more, state in zip(found, extra, states, strict=True)]
        )
        return
    rows = [
        [screen.when(local(a.created_at)), a.channel or "(tick)", state, a.payload["title"].partition(": ")[2]]
        for a, state in zip(found, states, strict=True)
    ]
    errors = {f"{a.channel}: {printable(a.error)}" for a in found if a.error}
    print("\n".join([*screen.table(["WHEN", "CHANNEL", "DELIVERY", "ALERT"], rows), *sorted(errors)]) or "No alerts.")


def _send_tests() -> None:
    from tsbridge.alerts import channels
    from tsbridge.alerts import decide as alerts

    with session(home := bridge.home) as host:
        content = alerts.payload(host.name, time.time(), "test", "a test alert", "This channel works.\n")
    if not host.channels:
        raise InvalidInput("there is no channel, so the tick prints alerts for cron to mail; define one in a jobs file")
    failed = False
    for name, channel in host.channels.items():
        try:
            channels.send(home, channel, content)
            print(f"{name}: sent")
        except Unavailable as error:
            print(f"{name}: {printable(str(error))}")
            failed = True
    raise Exit(int(failed))
