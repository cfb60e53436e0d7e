"""Finds in the forecast the jobs that will delay other jobs."""

from collections import defaultdict
from dataclasses import dataclass

from tsbridge.forecasting.forecast import Expected, Forecast
from tsbridge.forecasting.playback import WAITS_IN_WORDS, Fate
from tsbridge.text import MINUTE


@dataclass(frozen=True)
class Collision:
    """All the times that one job is held up by another."""

    worst: Expected
    wait: float | None  # unknown behind work without a history
    times: int


def wait_of(run: Expected, now: float) -> float:
    """For other work: from when its own jitter or window lets it start, or from now if that is later."""
    if run.starts_at is None:
        return 0
    return run.starts_at.timestamp() - max((run.ready_at or run.asked_at or run.due_at).timestamp(), now)


def is_held_up(run: Expected, now: float) -> bool:
    """It will be missed, or other work costs it a minute or more, or its turn."""
    if run.fate == Fate.MISSED:
        return True
    if run.waits_for in (None, run.name, *WAITS_IN_WORDS.values()):
        return False
    return run.fate == Fate.SKIPPED or wait_of(run, now) >= MINUTE


def collisions(forecast: Forecast) -> list[Collision]:
    """Missed runs come first, and then the longest waits."""
    now = forecast.time.timestamp()
    untimed = {run.name for run in forecast.runs if run.usual_duration is None}
    pairs: dict[tuple[str, str | None, Fate], list[Expected]] = defaultdict(list)
    for run in forecast.runs:
        if is_held_up(run, now):
            pairs[run.name, run.waits_for, run.fate].append(run)
    found = []
    for (_, blocker, _), runs in pairs.items():
        worst = max(runs, key=lambda run: wait_of(run, now))
        found.append(Collision(worst, None if blocker in untimed else wait_of(worst, now), len(runs)))
    return sorted(found, key=lambda each: (each.worst.fate == Fate.MISSED, each.wait or 0), reverse=True)
