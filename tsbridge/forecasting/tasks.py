"""Splits a run into the commands that need slots, and estimates each one's duration from history."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from tsbridge.chains.progress import ItemList
from tsbridge.db import tuned
from tsbridge.db.alert_models import JobStats, step_subject
from tsbridge.db.batches import usual_in_batch
from tsbridge.db.models import Run
from tsbridge.db.reads import steps_of
from tsbridge.forecasting.playback import Task
from tsbridge.jobs.definitions import Definition
from tsbridge.monitor.alerts.durations import usual_duration
from tsbridge.states import State

UNKNOWN = 1.0  # the seconds that work with no history is played with, so that it still takes its turn
LIST = " list"  # ends the name of the task that prints the list of a `for_each`
SEARCHED = 20  # how far back to look for a chain's last success


class Durations:
    def __init__(self, host: str, now: float) -> None:
        self._host = host
        self._now = now
        self._stats = {stats.subject: stats for stats in JobStats.select().where(JobStats.host == host)}
        self._batches: dict[str, float | None] = {}
        self._last_whole_success = cache(self._find_last_whole_success)
        self._chains: dict[str, tuple[Task, ...]] = {}

    def usual(self, job: str | None, batch: str | None = None) -> float | None:
        if job:
            return usual_duration(self._stats.get(job))
        if batch is None:
            return None
        if batch not in self._batches:
            self._batches[batch] = usual_in_batch(self._host, batch)
        return self._batches[batch]

    def one_offs(self, queue: str, batch: str | None, count: int) -> tuple[Task, ...]:
        return (Task(queue, _or_unknown(self.usual(None, batch)), times=count),)

    def tasks(self, job: str, definition: Definition) -> tuple[Task, ...]:
        """For a run that has not begun."""
        if definition.is_chain and self._steps(job):
            return self._steps(job)
        if definition.for_each and (earlier := self._last_whole_success(job)):
            return tuple(self._of_list(earlier, definition, frozenset()))
        return (Task(definition.queue, _or_unknown(self.usual(job))),)

    def tasks_left(self, run: Run) -> tuple[Task, ...]:
        if run.state != State.RUNNING:
            return self.tasks(run.job, run.definition) if run.job else self.one_offs(run.queue, run.batch, 1)
        if not run.has_parts:
            return (self._running(run, self.usual(run.job, run.batch)),)

        job = run.job or ""
        tasks = {task.name: task for task in self.tasks(job, run.definition)}
        if run.definition.is_chain and not self._steps(job):
            tasks.clear()
        for step in steps_of(run) if run.definition.is_chain else [run]:
            name = step.step or ""
            if step.items and step.items.size is None and step.ended_at is None and name in tasks:
                continue  # its list is not known yet
            tasks.pop(name + LIST, None)
            usual = tasks.pop(name, None)
            if step.items and step.ended_at is None:
                tasks |= {task.name: task for task in self._items_left(step, step.items, usual)}
            elif step.state == State.RUNNING:
                tasks[name] = self._running(step, self._usual_of_step(job, step))
            elif step.ended_at is None:
                delay = max(0, (step.not_before or 0) - self._now)
                tasks[name] = Task(step.queue, _or_unknown(self._usual_of_step(job, step)), name, delay=delay)
        return tuple(tasks.values()) or (Task(run.queue, 0, is_running=True),)

    def _of_list(self, earlier: Run, definition: Definition, after: frozenset[str]) -> Iterator[Task]:
        """A `for_each` is expected to have as many items as it had in that run, and they share the queue's slots."""
        name = earlier.step or ""
        printing = sum(child.duration or 0 for child in steps_of(earlier))
        yield Task(definition.queue, printing, name + LIST, after)
        size = (earlier.items and earlier.items.size) or 1
        usual = self.usual(None, earlier.items.batch) if earlier.items else None
        yield Task(definition.queue, usual or 0, name, frozenset([name + LIST]), 0, size, definition.parallel or size)

    def _items_left(self, run: Run, items: ItemList, usual: Task | None) -> list[Task]:
        """The last has the name of the whole list, for which later steps wait."""
        duration = usual.duration if usual else _or_unknown(self.usual(None, items.batch))
        running = Run.select().where(Run.batch == items.batch, Run.state == State.RUNNING, Run.host == run.host)
        tasks = [replace(self._running(item, duration), name=f"item {item.id}") for item in running]
        left = (items.size or 0) - items.made + len(tuned.OPEN_ITEMS.tuples(host=run.host, batch=items.batch))
        if left > len(tasks) or not tasks:
            times = max(1, left - len(tasks))
            tasks.append(Task(run.queue, duration, times=times, parallel=run.definition.parallel or times))
        return [*tasks[:-1], replace(tasks[-1], name=run.step or "")]

    def _running(self, run: Run, usual: float | None) -> Task:
        """One that is past its usual time may hang, so it is given as long again as it is late."""
        elapsed = self._now - (run.started_at or self._now)
        left = abs(_or_unknown(usual) - elapsed)
        if run.definition.timeout:
            left = min(left, max(0, run.definition.timeout - elapsed))
        return Task(run.queue, left, run.step or "", is_running=True)

    def _steps(self, job: str) -> tuple[Task, ...]:
        """A chain is expected to take the way that it took when it last succeeded."""
        if job not in self._chains:
            chain = self._last_whole_success(job)
            self._chains[job] = tuple(self._replayed(job, chain)) if chain else ()
        return self._chains[job]

    def _find_last_whole_success(self, job: str) -> Run | None:
        latest = Run.select().where(Run.job == job, Run.waits.is_null(), Run.host == self._host)
        for run in latest.order_by(Run.id.desc()).limit(SEARCHED):
            is_whole = run.plan is None or not (run.plan.is_partial or run.plan.resumes)
            if run.state == State.SUCCEEDED and is_whole:
                return run
        return None

    def _replayed(self, job: str, chain: Run) -> Iterator[Task]:
        earlier: set[str] = set()
        for step in steps_of(chain):
            if step.step is None or step.cause is None:
                continue
            named = set(earlier if step.cause.is_final else step.cause.after)
            if written := chain.definition.steps.get(step.step):
                named.update(map(chain.definition.step_name, filter(None, [*written.after, written.cleans_up])))
            after = frozenset(named.intersection(earlier))
            earlier.add(step.step)
            if step.items:
                yield from self._of_list(step, step.definition, after)
                continue
            duration = _or_unknown(self._usual_of_step(job, step)) if step.started_at else 0
            delay = max(0, (step.cause.delayed_until or 0) - step.asked_at)
            yield Task(step.queue, duration, step.step, after, delay)

    def _usual_of_step(self, job: str, step: Run) -> float | None:
        usual = self.usual(step_subject(job, step.step or ""))
        return step.duration if usual is None else usual


def _or_unknown(duration: float | None) -> float:
    return UNKNOWN if duration is None else duration
