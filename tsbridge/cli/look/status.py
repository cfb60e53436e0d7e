"""The commands `status`, `metrics` and `report`."""

import sys
import time
from typing import Annotated

from typer import Exit

from tsbridge.api.look.status import Reports
from tsbridge.cli import screen
from tsbridge.cli.common import AllHosts, Json, option, say, switch
from tsbridge.cli.look import dashboard
from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.reports.metrics import metrics_of_trouble
from tsbridge.reports.status import Status
from tsbridge.text import printable

REFRESH = 2  # seconds
TOP_LEFT, CLEAR_LINE, CLEAR_BELOW = "\033[H", "\033[K", "\033[J"

bridge = Reports()


def status(
    json: Json = False,
    check: Annotated[bool, switch("--check", "Exit with 1 if there is a problem.")] = False,
    watch: Annotated[bool, switch("--watch", "Refresh every two seconds.")] = False,
    everything: Annotated[bool, switch("--all", "List everything, even if it does not fit the screen.")] = False,
    all_hosts: AllHosts = False,
) -> None:
    """Show whether all is well: what runs, what waits and why, and each job's recent results.

    Under RECENT, `.` is a success, `x` a failure, and `-` any other end.

    Example: tsbridge status --check
    """
    if watch and check:
        raise InvalidInput("--watch never ends, so it cannot be used with --check")
    if watch:
        _watch(json, everything, all_hosts)
    found = bridge.status(all_hosts=all_hosts)
    room = screen.UNLIMITED if everything else screen.size().lines - 1  # One line is left for the shell's prompt.
    print("\n".join(_lines(found, json, all_hosts, room)))
    if check and not all(each.ok for each in (found, *found.other_hosts)):
        raise Exit(1)


def _watch(json: bool, everything: bool, all_hosts: bool) -> None:
    while True:
        height = screen.size().lines
        room = screen.UNLIMITED if everything else height
        try:
            lines = _lines(bridge.status(all_hosts=all_hosts), json, all_hosts, room)
        except Unavailable as error:
            lines = [printable(f"!! {error}")]
        if sys.stdout.isatty() and not json:
            # Nothing may scroll, or the verdict would be the first to go.
            print(TOP_LEFT + "\n".join(CLEAR_LINE + line for line in lines[:height]) + _below(lines, height), end="")
        else:
            print("\n".join(lines))
        sys.stdout.flush()
        time.sleep(REFRESH)


def _below(lines: list[str], height: int) -> str:
    return f"\n{CLEAR_BELOW}" if len(lines) < height else ""


def _lines(found: Status, json: bool, all_hosts: bool, room: int) -> list[str]:
    if json:
        return [screen.as_json(found, indent=2)]
    if not all_hosts:
        return dashboard.lines(found, max(1, room))
    hosts = [found, *found.other_hosts]
    each = max(1, (room + 1) // len(hosts) - 2)
    return [line for host in hosts for line in ("", f"== {host.host} ==", *dashboard.lines(host, each))][1:]


def metrics(
    path: Annotated[str, option("Write to this file atomically, and print nothing.", "FILE", "--output", "-o")] = "-",
) -> None:
    """Print metrics in the Prometheus text format.

    Example: tsbridge metrics -o tsbridge.prom
    """
    if path != "-":
        bridge.metrics(path)
        return
    text = metrics_of_trouble(bridge.home.path)
    try:
        text = bridge.metrics()
    finally:
        print(text, end="")


def report(
    path: Annotated[str, option("The HTML file to write, or - for standard output.", "FILE", "--output", "-o")],
    since: Annotated[str, option("How far back the timeline goes. Default: 24h.", "TIME")] = "24h",
    until: Annotated[str, option("How far ahead the forecast goes. Default: 24h.", "TIME")] = "24h",
    no_output: Annotated[bool, switch("--no-output", "Leave out commands, parameters, reasons and output.")] = False,
) -> None:
    """Write an HTML report. It has the status, a timeline with the forecast, the jobs and their runs.

    Example: tsbridge report -o tsbridge.html
    """
    if path == "-":
        sys.stdout.buffer.write(bridge.page(since=since, until=until, no_output=no_output).encode())
    else:
        bridge.report(path, since=since, until=until, no_output=no_output)


def print_forecast(until: str, as_json: bool) -> None:
    """For `next` without a name."""
    from tsbridge.cli.look import forecast_table

    forecast = bridge.forecast(until=until)
    if as_json:
        screen.print_json(forecast)
    elif forecast.runs:
        print("\n".join(forecast_table.lines(forecast)))
    else:
        say(f"Nothing is due until {screen.ahead(forecast.until, forecast.time)}.")
