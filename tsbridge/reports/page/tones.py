"""How a state looks. Each tone is a class in the style sheet, with a colour and a sign."""

from enum import StrEnum

from tsbridge.states import FAILURES, State


class Tone(StrEnum):
    GOOD = "good"
    BAD = "bad"
    MENDED = "mended"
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
    Tone.MENDED: "mended by a retry",
    Tone.IDLE: "skipped or cancelled",
    Tone.LIVE: "running",
    Tone.WAITING: "waiting",
}


def tone_of(state: str, is_mended: bool = False) -> Tone:
    return Tone.MENDED if is_mended else _TONES.get(state, Tone.IDLE)
