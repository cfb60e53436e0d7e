"""Who is expected to hold up whom."""

from collections import defaultdict
from dataclasses import dataclass

from tsbridge.reports.forecast import Expected, Forecast
from tsbridge.reports.playback import Fate
from tsbridge.text import MINUTE


@dataclass(frozen=True)
class Collision:
    """All the times that one job is held up by another."""

    worst: Expected
    wait: float | None  # unknown behind work without a history
    times: int


def wait_of(run: Expected, now: float) -> float:
    """From now, if it is due already."""
    if run.starts_at is None:
        return 0
    return run.starts_at.timestamp() - max(run.due_at.timestamp(), now)


def is_held_up(run: Expected, now: float) -> bool:
    """Other work costs it a minute or more, or its turn."""
    if run.waits_for in (None, run.name):
        return False
    return run.fate in (Fate.SKIPPED, Fate.MISSED) or wait_of(run, now) >= MINUTE


def collisions(forecast: Forecast) -> list[Collision]:
    """The longest waits come first."""
    now = forecast.time.timestamp()
    untimed = {run.name for run in forecast.runs if run.usual_duration is None}
    pairs: dict[tuple[str, str | None], list[Expected]] = defaultdict(list)
    for run in forecast.runs:
        if is_held_up(run, now):
            pairs[run.name, run.waits_for].append(run)
    found = []
    for (_, blocker), runs in pairs.items():
        worst = max(runs, key=lambda run: wait_of(run, now))
        found.append(Collision(worst, None if blocker in untimed else wait_of(worst, now), len(runs)))
    return sorted(found, key=lambda collision: collision.wait or 0, reverse=True)
