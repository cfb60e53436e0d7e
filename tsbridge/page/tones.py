"""Maps a run's state to its colour and sign on the page. Each tone is a class in the style sheet."""

from enum import StrEnum

from tsbridge.db.models import Run
from tsbridge.states import FAILURES, State


class Tone(StrEnum):
    GOOD = "good"
    BAD = "bad"
    CLOSED = "closed"  # it went wrong, but is not an open failure
    LIVE = "live"
    WAITING = "waiting"
    IDLE = "idle"
    PLANNED = "planned"
    PAUSED = "paused"


_TONES: dict[str, Tone] = {
    State.SUCCEEDED: Tone.GOOD,
    State.RUNNING: Tone.LIVE,
    State.PENDING: Tone.WAITING,
    State.QUEUED: Tone.WAITING,
} | dict.fromkeys(FAILURES, Tone.BAD)
SIGNS = {Tone.GOOD: "✓", Tone.BAD: "✕", Tone.LIVE: "▸", Tone.WAITING: "…", Tone.IDLE: "\N{EN DASH}"}
WORDS = {
    Tone.GOOD: "succeeded",
    Tone.BAD: "went wrong",
    Tone.CLOSED: "went wrong (closed)",
    Tone.IDLE: "skipped or cancelled",
    Tone.LIVE: "running",
    Tone.WAITING: "waiting",
}


def tone_of(state: str, is_open: bool | None = None) -> Tone:
    """With `is_open`, an open failure differs from a closed one."""
    if is_open:
        return Tone.BAD  # whatever its state, since a clean-up may have failed
    if is_open is False and state in FAILURES:
        return Tone.CLOSED
    return _TONES.get(state, Tone.IDLE)


def tone_of_run(run: Run) -> Tone:
    """A step is neither open nor closed. Its chain is."""
    return tone_of(run.state, None if run.is_part else bool(run.is_open))
