"""Gathers what the page's panel shows of one run. With `no_output`, private text is left out here."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tsbridge.chains.graph import layout
from tsbridge.db import remedies, tuned
from tsbridge.db.batches import BatchProgress
from tsbridge.db.models import Run
from tsbridge.db.reads import chains_around, failed_items, steps_of
from tsbridge.errors import InvalidInput
from tsbridge.forecasting.playback import name_of
from tsbridge.home import Home
from tsbridge.monitor.alerts.messages import program_for_anyone
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.page.drawing import Drawing, draw
from tsbridge.page.listing import bare_result, zoned
from tsbridge.page.tones import Tone, tone_of_run
from tsbridge.reports import output
from tsbridge.reports.facts import Fact, facts_of
from tsbridge.reports.history import AttemptInfo, StepInfo, attempt_info, infos
from tsbridge.reports.items import items_info
from tsbridge.states import ACTIVE, FAILURES, SkippedBy, State, result_in_words
from tsbridge.text import clip

MOST_ATTEMPTS = 20
MOST_STEPS_DRAWN = 100
MOST_STEPS_WITH_OUTPUT = 3
MOST_ITEMS = 100  # the failed ones that are shown of a list
MOST_ITEMS_OF_CLOSED = 10  # so that old failures leave room for other runs
LONGEST_FACT = 1000
TAIL_BYTES = 2000
ITEM_TAIL_BYTES = 800
TAIL_LINES = 25


@dataclass(frozen=True)
class Item:
    run: int
    position: int | None
    text: str | None
    state: State
    result: str
    output: str


@dataclass(frozen=True)
class ShownList:
    """That of a run or a step with `for_each`."""

    step: str | None
    progress: BatchProgress
    failed: list[Item]  # the first ones


@dataclass(frozen=True)
class Details:
    id: int
    title: str
    lane: str
    tone: Tone
    result: str
    remedy: str  # what follows `tsbridge` in the command that mends it
    facts: list[Fact]
    outputs: dict[str | None, str]  # by the step, for a chain
    lists: list[ShownList]
    steps: dict[str, StepInfo]
    notes: dict[str, str]  # on its steps
    drawing: Drawing | None
    attempts: list[AttemptInfo]

    @property
    def last_line(self) -> str:
        """Of its output, which is where most commands say why they failed."""
        of_items = [item.output for each in self.lists for item in each.failed]
        return next(iter([*self.outputs.values(), *of_items]), "").rpartition("\n")[2].strip()


@dataclass(frozen=True)
class Reader:
    home: Home
    work: Snapshot
    no_output: bool

    @property
    def program(self) -> str:
        """For commands to copy. A page without output names neither the account nor the home."""
        return "tsbridge" if self.no_output else program_for_anyone(self.home.path)

    def of_runs(self, wanted: Iterable[int], with_steps: bool = True) -> Iterator[Details]:
        """The steps that went wrong or still run follow their chain at once, and other steps and items come last."""
        todo = deque(wanted)
        seen: set[int] = set()
        while todo:
            number = todo.popleft()
            if number in seen:
                continue
            seen.add(number)
            run = tuned.RUN_BY_ID.first(id=number)
            if run is None:  # it has been pruned
                continue
            notable = _notable_steps(run)
            details = self._details(run, notable)
            if with_steps:
                todo.extendleft(step.id for step in notable)
                todo.extend(step.run for step in details.steps.values() if step.run)
                todo.extend(item.run for each in details.lists for item in each.failed)
            yield details

    def _details(self, run: Run, notable: list[Run]) -> Details:
        latest = tuned.LAST_ATTEMPTS.rows(run=run.id, limit=MOST_ATTEMPTS)
        attempts = [attempt_info(row) for row in latest][::-1]
        steps = infos([run])[0].steps if run.definition.is_chain else None
        facts = facts_of(run, attempts, self.work.now, zoned)
        whole = chains_around(run)[-1]  # a step is mended through its outermost chain
        is_to_mend = whole.is_open and (run.is_open or run.state in FAILURES)
        most_items = MOST_ITEMS if whole.is_open or whole.ended_at is None else MOST_ITEMS_OF_CLOSED
        with_lists = [run, *steps_of(run)] if run.definition.is_chain else [run]
        tails = {}
        if self.no_output:
            facts = [fact for fact in facts if not fact.is_private]
        else:
            if run.state in (State.PENDING, State.QUEUED):
                facts.insert(0, Fact("Waits", self.work.why_waiting(run)))
            tails = {part.step if notable else None: self._tail(part) for part in notable or [run]}
        return Details(
            id=run.id,
            title=run.title,
            lane=name_of(run.owner, run.batch),
            tone=tone_of_run(run),
            result=clip(self._result(run), LONGEST_FACT),
            remedy=f"{remedies.verb_for(whole)} {whole.id}" if is_to_mend else "",
            facts=[fact._replace(text=clip(fact.text or "", LONGEST_FACT)) for fact in facts],
            outputs={step: text for step, text in tails.items() if text},
            lists=[found for part in with_lists for found in self._list(part, most_items)],
            steps={step.name: replace(step, started_by=None, reason=None, outputs={}) for step in steps or ()},
            notes=self._notes(run),
            drawing=_drawing(run),
            attempts=attempts if run.attempt > 1 else [],
        )

    def _list(self, run: Run, most: int) -> Iterator[ShownList]:
        if (items := items_info(run, self.work.now)) and items.progress:
            yield ShownList(run.step, items.progress, [self._item(item) for item in failed_items(run, most)])

    def _item(self, run: Run) -> Item:
        text, tail = (None, "") if self.no_output else (run.item, self._tail(run, ITEM_TAIL_BYTES))
        return Item(run.id, run.position, text, run.state, self._result(run), tail)

    def _result(self, run: Run) -> str:
        """An exit code is explained only if there is no reason, not if the reason is left out."""
        if self.no_output and run.reason:
            return ": ".join(filter(None, [bare_result(run.state, run.exit_code, run.signal), self._reason(run)]))
        return result_in_words(run.state, run.exit_code, run.signal, self._reason(run))

    def _reason(self, run: Run) -> str | None:
        if run.reason and not self.no_output:
            # A chain names a failed step as "render (2)", which would read as a count.
            return re.sub(r" \((\d+)\)", r" (exit code \1)", run.reason) if run.definition.is_chain else run.reason
        if run.clean_up_failed:
            return "a clean-up failed"
        return "a step before it did not succeed" if run.skipped_by == SkippedBy.DEPENDENCY else run.skipped_by

    def _notes(self, run: Run) -> dict[str, str]:
        if not run.definition.is_chain:
            return {}
        skipped = {step.step: self._reason(step) for step in steps_of(run) if step.state == State.SKIPPED}
        notes = {}
        for name, step in run.definition.steps.items():
            clauses = [step.cleans_up and f"clean-up of {step.cleans_up}", skipped.get(name)]
            notes[name] = clip("; ".join(filter(None, clauses)), LONGEST_FACT)
        return notes

    def _tail(self, run: Run, most_bytes: int = TAIL_BYTES) -> str:
        while inner := _notable_steps(run):  # a nested chain has no output of its own
            run = inner[0]
        data = output.tail(self.home, run)[-most_bytes:]
        lines = data.decode(errors="backslashreplace").rstrip().splitlines()
        if len(data) == most_bytes and len(lines) > 1:
            del lines[0]  # it is probably cut
        return "\n".join(lines[-TAIL_LINES:])


def _notable_steps(run: Run) -> list[Run]:
    """The first that went wrong or still run. The command that prints a `for_each`'s list counts as a step."""
    steps = steps_of(run) if run.has_parts else []
    return [step for step in steps if step.state in (*FAILURES, *ACTIVE)][:MOST_STEPS_WITH_OUTPUT]


def _drawing(run: Run) -> Drawing | None:
    if not run.definition.is_chain or len(run.definition.steps) > MOST_STEPS_DRAWN:
        return None
    try:
        return draw(layout(run.definition))
    except InvalidInput:  # an old run's rules may no longer be accepted
        return None
