"""Lays out past, running and forecast runs on the timeline, in one row for each job and queue."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tsbridge.db.models import Run
from tsbridge.forecasting.forecast import Expected, Forecast
from tsbridge.forecasting.playback import NOTICEABLE_WAIT, Fate, name_of
from tsbridge.page.axis import Axis
from tsbridge.page.collisions import is_held_up, wait_of
from tsbridge.page.past import Stretch, bands, most_in_a_lane
from tsbridge.page.tones import WORDS, Tone
from tsbridge.reports.status import QueueStatus
from tsbridge.states import State
from tsbridge.text import counted, span

MOST_PLANNED = 1500
MOST_WAITS = 5  # that are drawn on the band of a frequent job
MOST_CROSSES = 12  # more failures than this would hide their lane behind their signs
UNFOLDED = 16  # lanes of a queue that are shown at first
THINNEST_WAIT = 0.05  # in percent of the axis


@dataclass(frozen=True, slots=True)
class Mark:
    """Its places are in percent of the axis."""

    tone: Tone
    left: float
    width: float
    words: str
    run: int | None = None
    is_band: bool = False
    waited: float = 0  # the width of the wait that leads up to it


@dataclass
class Lane:
    name: str
    marks: list[Mark] = field(default_factory=list)
    is_troubled: bool = False

    @property
    def has_failures(self) -> bool:
        return any(mark.tone == Tone.BAD for mark in self.marks)

    @property
    def is_crowded(self) -> bool:
        return sum(mark.tone in (Tone.BAD, Tone.CLOSED) for mark in self.marks) > MOST_CROSSES

    @property
    def weight(self) -> tuple[bool, bool, float]:
        """What needs attention and what takes long are the last to be folded away."""
        is_running = any(mark.tone == Tone.LIVE for mark in self.marks)
        longest = max(0 if mark.is_band else mark.width + mark.waited for mark in self.marks)
        return self.is_troubled, self.has_failures or is_running, longest

    @property
    def place(self) -> tuple[bool, float, str]:
        """Rare jobs come first, in the order in which they ran, so that a night reads from the top down."""
        is_frequent = len(self.marks) > 8 or any(mark.is_band for mark in self.marks)
        return is_frequent, 0 if is_frequent else self.marks[0].left, self.name


@dataclass(frozen=True)
class QueueLanes:
    queue: QueueStatus
    lanes: list[Lane]
    folded: list[Lane]


class Timeline:
    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self._lanes: dict[str, dict[str, Lane]] = defaultdict(dict)

    def by_queue(self, queues: Sequence[QueueStatus], troubled: set[str]) -> list[QueueLanes]:
        known = {queue.name: queue for queue in queues}
        groups = []
        for name, by_name in sorted(self._lanes.items()):
            for lane in by_name.values():
                lane.marks.sort(key=lambda mark: mark.left)
                lane.is_troubled = lane.name in troubled
            lanes = sorted(by_name.values(), key=lambda lane: lane.weight, reverse=True)
            shown = UNFOLDED if len(lanes) > UNFOLDED + 3 else len(lanes)
            removed = QueueStatus(name, engine="", slots=0, paused=False, error=None, waiting=0, running=0)
            groups.append(QueueLanes(known.get(name, removed), _in_order(lanes[:shown]), _in_order(lanes[shown:])))
        return groups

    def add_past(self, stretches: Iterable[Stretch]) -> None:
        for stretch in stretches:
            tone = stretch.tone
            if stretch.count == 1:
                self._add(stretch, tone, self._result(stretch), stretch.run)
                continue
            words = f"{counted(stretch.count, 'run')} {WORDS[tone]}, {self.axis.between(stretch.start, stretch.end)}"
            self._add(stretch, tone, words, stretch.run)

    def _result(self, run: Stretch) -> str:
        words = f"{run.state} {self.axis.clock(run.start)}"
        if run.tone == Tone.CLOSED:
            words += " (closed)"
        if run.end > run.start:
            words += f", took {span(run.end - run.start)}"
        if run.due is not None and run.start - run.due >= 60:
            words += f", waited {span(run.start - run.due)}"
        return words

    def add_running(self, runs: Iterable[Run]) -> None:
        """A chain's own bar covers its steps, but for those that take slots in another queue."""
        running = {run.id: run for run in runs if run.state == State.RUNNING}
        now = self.axis.now
        for run in running.values():
            chain = running.get(run.parent or 0)
            if run.started_at is not None and (chain is None or chain.queue != run.queue):
                start = min(run.started_at, now)
                stretch = Stretch(run.queue, name_of(run.owner, run.batch), run.state, start, now, run.id)
                if run.batch is None and run.attempt == 1:
                    stretch.due = run.asked_at
                self._add(stretch, Tone.LIVE, f"running for {span(now - start)}", run.id)

    def add_forecast(self, forecast: Forecast) -> None:
        due_times: dict[tuple[str, str], list[Expected]] = defaultdict(list)
        for expected in forecast.runs:
            due_times[expected.queue, expected.name].append(expected)
        limit = most_in_a_lane(map(len, due_times.values()), MOST_PLANNED)
        for (_, name), runs in due_times.items():
            waiting = [run for run in runs if run.state in (State.PENDING, State.QUEUED)]
            if runs[0].job is None and waiting and len(waiting) < len(runs):
                runs = waiting  # one-offs that are being worked off are one band, and their wait is no news
            else:
                self._add_waiting([run for run in waiting if run.due_at.timestamp() < self.axis.now])
            if len(runs) > limit or name in forecast.cut_short:
                self._add_planned_bands(runs, goes_on=name in forecast.cut_short)
                runs = self._longest_waits(runs)
            for run in runs:
                self._add_planned(run)

    def _longest_waits(self, runs: list[Expected]) -> list[Expected]:
        """Of the runs that wait together, the first stands for all."""
        now = self.axis.now
        firsts = []
        free_at = now
        for run in runs:
            if run.starts_at and is_held_up(run, now) and max(run.due_at.timestamp(), now) >= free_at:
                firsts.append(run)
                free_at = run.starts_at.timestamp()
        return sorted(firsts, key=lambda run: wait_of(run, now), reverse=True)[:MOST_WAITS]

    def _add_waiting(self, runs: list[Expected]) -> None:
        if runs:
            first = runs[0]
            due = (first.asked_at or first.due_at).timestamp()
            words = f"{counted(sum(run.count for run in runs), 'run')} waiting since {self.axis.clock(due)}"
            stretch = Stretch(first.queue, first.name, State.PENDING, due, self.axis.now, 0)
            self._add(stretch, Tone.WAITING, words, first.run)

    def _add_planned(self, run: Expected) -> None:
        stretch = self._planned_stretch(run)
        if run.state == State.RUNNING:
            if run.ends_at and run.usual_duration:
                self._add(stretch, Tone.PLANNED, f"running; it usually takes {span(run.usual_duration)}", run.run)
            return
        words = f"due {self.axis.clock(run.due_at.timestamp())}"
        if run.fate != Fate.RUNS:
            tone = Tone.PAUSED if run.fate == Fate.PAUSED else Tone.IDLE
            self._add(stretch, tone, f"{words}, but will be {run.fate}", run.run)
            return
        if run.count > 1:
            words = f"{counted(run.count, 'run')} {words}"
        if run.usual_duration is not None:
            words += f", usually takes {span(run.usual_duration)}"
        if run.waits_for and stretch.start - (stretch.due or 0) >= NOTICEABLE_WAIT:
            words += f", waits for {run.waits_for} until {self.axis.clock(stretch.start)}"
        self._add(stretch, Tone.PLANNED, words, run.run)

    def _add_planned_bands(self, runs: list[Expected], goes_on: bool) -> None:
        for tone in (Tone.PLANNED, Tone.PAUSED):
            alike = [self._planned_stretch(run) for run in runs if (run.fate == Fate.PAUSED) == (tone == Tone.PAUSED)]
            for band in bands(alike, self.axis.until - self.axis.since) if alike else ():
                words = f"{counted(band.count, 'run')} due, {self.axis.between(band.start, band.end)}"
                self._add(band, tone, words + (", but paused" if tone == Tone.PAUSED else ""))
        if goes_on:
            rest = replace(self._planned_stretch(runs[-1]), end=self.axis.until, count=2, due=None)
            self._add(rest, Tone.PAUSED if runs[-1].fate == Fate.PAUSED else Tone.PLANNED, "due too often to forecast")

    def _planned_stretch(self, run: Expected) -> Stretch:
        due = max(run.due_at.timestamp(), self.axis.now)
        start = max(run.starts_at.timestamp(), self.axis.now) if run.starts_at else due
        end = run.ends_at.timestamp() if run.ends_at else start
        return Stretch(run.queue, run.name, State.PENDING, start, end, 0, run.count, due)

    def _add(self, stretch: Stretch, tone: Tone, words: str, run: int | None = None) -> None:
        left = self.axis.place(stretch.start)
        width = round(max(0, self.axis.place(stretch.end) - left), 2)
        waited = 0.0
        if stretch.due is not None and stretch.state != State.SKIPPED:
            waited = round(left - self.axis.place(stretch.due), 2)
        mark = Mark(tone, left, width, words, run, stretch.count > 1, waited if waited >= THINNEST_WAIT else 0)
        self._lanes[stretch.queue].setdefault(stretch.name, Lane(stretch.name)).marks.append(mark)


def _in_order(lanes: list[Lane]) -> list[Lane]:
    return sorted(lanes, key=lambda lane: lane.place)
