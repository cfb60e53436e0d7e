"""What the page says of a chosen run. With `no_output`, what must stay private never gets into these types."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from tsbridge.chains.graph import layout
from tsbridge.db.models import Attempt, Run
from tsbridge.db.reads import failed_items, steps_of
from tsbridge.errors import InvalidInput
from tsbridge.home import Home
from tsbridge.monitor.alerts.durations import stats_of, usual_duration
from tsbridge.monitor.alerts.messages import program_for_anyone
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.reports import output
from tsbridge.reports.forecast import name_of
from tsbridge.reports.history import AttemptInfo, StepInfo, assignments, attempt_info, infos
from tsbridge.reports.items import items_info
from tsbridge.reports.page.drawing import Drawing, draw
from tsbridge.reports.page.listing import bare_result, remedy, zoned
from tsbridge.reports.page.tones import Tone, tone_of
from tsbridge.states import ACTIVE, FAILURES, SkippedBy, State, result_in_words
from tsbridge.text import clip, counted, size_in_words, span

MOST_ATTEMPTS = 20
MOST_STEPS_DRAWN = 100
MOST_STEPS_WITH_OUTPUT = 3
LONGEST_FACT = 1000
TAIL_BYTES = 2000
TAIL_LINES = 25


@dataclass(frozen=True)
class Fact:
    label: str
    text: str
    is_code: bool = False
    run: int | None = None


@dataclass(frozen=True)
class Details:
    id: int
    title: str
    lane: str
    tone: Tone
    result: str
    remedy: str
    facts: list[Fact]
    outputs: dict[str | None, str]  # by the step, for a chain
    steps: dict[str, StepInfo]
    notes: dict[str, str]  # on its steps
    drawing: Drawing | None
    attempts: list[AttemptInfo]

    @property
    def last_line(self) -> str:
        """Of its output, which is where most commands say why they failed."""
        return next(iter(self.outputs.values()), "").rpartition("\n")[2].strip()


@dataclass(frozen=True)
class Reader:
    home: Home
    work: Snapshot
    no_output: bool
    mended: Collection[int]

    @property
    def program(self) -> str:
        """For commands to copy. A page without output names neither the account nor the home."""
        return "tsbridge" if self.no_output else program_for_anyone(self.home.path)

    def of_runs(self, wanted: Iterable[int], with_steps: bool = True) -> Iterator[Details]:
        """The steps that went wrong or still run follow their chain at once, and the other steps come last."""
        todo = deque(wanted)
        seen: set[int] = set()
        while todo:
            number = todo.popleft()
            if number in seen:
                continue
            seen.add(number)
            run = Run.get_or_none(Run.id == number)
            if run is None:  # it has been pruned
                continue
            steps = steps_of(run) if run.definition.is_chain else []
            if run.definition.for_each:
                steps = failed_items(run, 1) or steps_of(run)
            notable = [step for step in steps if step.state in (*FAILURES, *ACTIVE)][:MOST_STEPS_WITH_OUTPUT]
            details = self._details(run, notable)
            if with_steps:
                todo.extendleft(step.id for step in notable)
                todo.extend(step.run for step in details.steps.values() if step.run)
            yield details

    def _details(self, run: Run, notable: list[Run]) -> Details:
        latest = Attempt.select().where(Attempt.run == run.id).order_by(Attempt.id.desc()).limit(MOST_ATTEMPTS)
        attempts = [attempt_info(row) for row in latest][::-1]
        steps = infos([run])[0].steps if run.definition.is_chain else None
        facts = [*self._when(run), *self._where(run), *_cost(attempts)]
        tails = {}
        if not self.no_output:
            facts += _inputs_and_outputs(run)
            tails = {step.step: self._tail(step) for step in notable} or {None: self._tail(run)}
        return Details(
            id=run.id,
            title=run.title,
            lane=name_of(run.owner, run.batch),
            tone=tone_of(run.state, run.id in self.mended),
            result=clip(self._result(run), LONGEST_FACT),
            remedy=self._remedy(run),
            facts=[fact for fact in facts if fact.text],
            outputs={step: text for step, text in tails.items() if text},
            steps={step.name: replace(step, started_by=None, reason=None, outputs={}) for step in steps or ()},
            notes=self._notes(run),
            drawing=_drawing(run),
            attempts=attempts if run.attempt > 1 else [],
        )

    def _result(self, run: Run) -> str:
        if run.id in self.mended:
            return f"mended by a retry; it ended as {self._ending(run)}"
        return self._ending(run)

    def _ending(self, run: Run) -> str:
        """An exit code is explained only if there is no reason, not if the reason is left out."""
        if self.no_output and run.reason:
            return ": ".join(filter(None, [bare_result(run.state, run.exit_code, run.signal), self._reason(run)]))
        return result_in_words(run.state, run.exit_code, run.signal, self._reason(run))

    def _reason(self, run: Run) -> str | None:
        if run.reason and not self.no_output:
            return run.reason
        if run.clean_up_failed:
            return "a clean-up failed"
        return "a step before it did not succeed" if run.skipped_by == SkippedBy.DEPENDENCY else run.skipped_by

    def _remedy(self, run: Run) -> str:
        """A step is run again through its chain."""
        if run.state not in FAILURES:
            return ""
        while run.parent and (parent := Run.get_or_none(Run.id == run.parent)):
            run = parent
        verb = remedy(run)
        return verb and f"{self.program} {verb} {run.id}"

    def _notes(self, run: Run) -> dict[str, str]:
        if not run.definition.is_chain:
            return {}
        skipped = {step.step: self._reason(step) for step in steps_of(run) if step.state == State.SKIPPED}
        notes = {}
        for name, step in run.definition.steps.items():
            clauses = [step.cleans_up and f"clean-up of {step.cleans_up}", skipped.get(name)]
            notes[name] = clip("; ".join(filter(None, clauses)), LONGEST_FACT)
        return notes

    def _when(self, run: Run) -> Iterator[Fact]:
        if run.state in (State.PENDING, State.QUEUED) and not self.no_output:
            yield Fact("Waits", self.work.why_waiting(run))
        due = run.ready_at if run.step else run.due_at
        if not run.step:
            yield Fact("Due", zoned(due) + (f", the first of {counted(run.times, 'time')}" if run.times > 1 else ""))
        if run.started_at is not None and run.attempt > 1:
            yield Fact("Started", f"{zoned(run.started_at)} (attempt {run.attempt})")
        elif run.started_at is not None:
            wait = run.started_at - due
            yield Fact("Started", zoned(run.started_at) + (f", after waiting {span(wait)}" if wait >= 1 else ""))
        if run.waited_for and run.state not in (State.PENDING, State.QUEUED):
            yield Fact("Waited for", run.waited_for, run=run.waited_behind)
        if run.duration is not None:
            yield Fact("Took", span(run.duration) + _usually(run))
        elif run.state == State.RUNNING and run.started_at:
            yield Fact("So far", span(self.work.now - run.started_at) + _usually(run))

    def _where(self, run: Run) -> Iterator[Fact]:
        yield Fact("Queue", run.queue if run.ts_id is None else f"{run.queue}, ts id {run.ts_id}")
        if run.batch:
            yield Fact("Batch", f"{run.batch}, number {run.position}")
        if (items := items_info(run, self.work.now)) and items.progress:
            yield Fact("Items", f"{items.progress.done:,} of {items.progress.total:,} done")
            yield from (Fact(f"Item {each.position}", each.state, run=each.run) for each in items.first_failed[:1])
        if run.parent:
            yield Fact("Step of", f"run {run.parent}", run=run.parent)
        if run.retried_as:
            yield Fact("Retried as", f"run {run.retried_as}", run=run.retried_as)

    def _tail(self, run: Run) -> str:
        data = output.tail(self.home, run)[-TAIL_BYTES:]
        lines = data.decode(errors="backslashreplace").rstrip().splitlines()
        if len(data) == TAIL_BYTES and len(lines) > 1:
            del lines[0]  # it is probably cut
        return "\n".join(lines[-TAIL_LINES:])


def _usually(run: Run) -> str:
    usual = usual_duration(stats_of(run))
    return "" if usual is None else f"; usually {span(usual)}"


def _cost(attempts: list[AttemptInfo]) -> Iterator[Fact]:
    if not attempts:
        return
    last = attempts[-1]
    if last.cpu_time is not None:
        yield Fact("CPU", span(last.cpu_time))
    if last.peak_memory is not None:
        yield Fact("Memory", f"{size_in_words(last.peak_memory)} at most")
    if last.output_dropped:
        yield Fact("Output", f"{size_in_words(last.output_dropped)} of it was not kept")


def _inputs_and_outputs(run: Run) -> Iterator[Fact]:
    yield Fact("Command", clip(run.definition.command_line, LONGEST_FACT), is_code=True)
    for label, pairs in (("Parameters", run.params), ("Outputs", run.masked_outputs)):
        yield Fact(label, clip(assignments(pairs or {}), LONGEST_FACT), is_code=True)


def _drawing(run: Run) -> Drawing | None:
    if not run.definition.is_chain or len(run.definition.steps) > MOST_STEPS_DRAWN:
        return None
    try:
        return draw(layout(run.definition))
    except InvalidInput:  # an old run's rules may no longer be accepted
        return None
