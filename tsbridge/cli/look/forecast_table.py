"""What `next` prints without a name: the forecast as a table."""

from collections import Counter

from tsbridge.cli import screen
from tsbridge.forecasting.forecast import Expected, Forecast
from tsbridge.forecasting.playback import NOTICEABLE_WAIT, Fate
from tsbridge.states import State
from tsbridge.text import DAY, counted, span

FREQUENT = 12  # a job that is due more often than this in a day is not listed each time
HELD_UP = 60  # the seconds of waiting that are news, even for such a job


def lines(forecast: Forecast) -> list[str]:
    days = max(1, (forecast.until - forecast.time).total_seconds() / DAY)
    counts = Counter(run.name for run in forecast.runs if run.state is None)
    frequent = {job for job, count in counts.items() if count > FREQUENT * days}
    untimed = {run.name for run in forecast.runs if run.usual_duration is None}
    rows = [_row(run, forecast, untimed) for run in _without_repeats(forecast, frequent)]
    found = screen.table(["DUE", "WHAT", "QUEUE", "USUALLY", "EXPECTED"], rows, flexible=1)
    if frequent:
        found += ["", "Listed only at first, and when held up (--json has all):"]
    for job in sorted(frequent):
        times = counted(counts[job], "time")
        found.append(f"  {job}: over {times}" if job in forecast.cut_short else f"  {job}: {times}")
    return found


def _without_repeats(forecast: Forecast, frequent: set[str]) -> list[Expected]:
    """A frequent job is listed when it is first due, for each new thing that holds it up, and after a pause."""
    listed = []
    obstacles: dict[str, str | None] = {}
    for run in forecast.runs:
        if run.name not in frequent or run.state is not None:
            listed.append(run)
            continue
        obstacle = _obstacle(run, forecast)
        if obstacle == run.name and obstacles.get(run.name):
            continue  # it is behind its own earlier run, whose obstacle has been listed
        is_unpaused = obstacles.get(run.name) == f"({Fate.PAUSED})" and run.fate != Fate.PAUSED
        if run.name not in obstacles or is_unpaused or obstacle not in (None, obstacles[run.name]):
            listed.append(run)
        obstacles[run.name] = obstacle
    return listed


def _obstacle(run: Expected, forecast: Forecast) -> str | None:
    if run.fate != Fate.RUNS:
        return run.waits_for or f"({run.fate})"
    if _wait(run, forecast) < HELD_UP:
        return None
    return run.waits_for or "(delayed)"


def _wait(run: Expected, forecast: Forecast) -> float:
    """From now, if it is due already."""
    if run.starts_at is None:
        return 0
    return (run.starts_at - max(run.due_at, forecast.time)).total_seconds()


def _row(run: Expected, forecast: Forecast, untimed: set[str]) -> list[object]:
    what = run.name
    if run.count > 1:
        what += f" x{run.count:,}"
    elif run.run:
        what += f" (run {run.run})"
    usual = "unknown" if run.usual_duration is None else span(run.usual_duration)
    return [screen.ahead(run.due_at, forecast.time), what, run.queue, usual, _outlook(run, forecast, untimed)]


def _outlook(run: Expected, forecast: Forecast, untimed: set[str]) -> str:
    """`untimed` has the work without a history. How long it holds others up is not known."""
    if run.state == State.RUNNING:
        return screen.state(run.state)
    blocker = "its earlier run" if run.waits_for == run.name else run.waits_for
    if run.lock:
        blocker = f"{blocker} (lock {run.lock})"
    if run.fate == Fate.WAITING:
        return f"waits for {blocker}"
    if run.starts_at is None:
        words = f"{run.fate}, behind {blocker}" if blocker else str(run.fate)
        return screen.paint((words, "yellow"))
    if run.count > 1 and run.ends_at and run.usual_duration is not None:
        return f"done {screen.ahead(run.ends_at, forecast.time)}"
    wait = _wait(run, forecast)
    if wait < NOTICEABLE_WAIT:
        return ""
    if run.waits_for in untimed:
        return f"waits for {blocker}"
    if blocker:
        return f"waits {span(wait)} for {blocker}"
    return f"starts {screen.ahead(run.starts_at, forecast.time)}"
