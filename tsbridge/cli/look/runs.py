"""The commands `history`, `show` and `log`."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated

from typer import Option

from tsbridge.api.filters import Filters
from tsbridge.api.look.runs import RunDetails
from tsbridge.cli import filters, screen, waiting
from tsbridge.cli.common import AllHosts, Json, Which, named, option, say, switch
from tsbridge.cli.waiting import bridge
from tsbridge.errors import InvalidInput
from tsbridge.reports.history import RunInfo, labels
from tsbridge.reports.items import ItemsInfo
from tsbridge.reports.summary import Summary
from tsbridge.states import FAILURES, State
from tsbridge.text import clip, printable, size_in_words

ROWS_AT_ONCE = 10_000
FIXED_COLUMNS = 39  # what the code, the two times and the gaps take of a line of the history
WIDEST_LABEL = 80


@filters.with_filters
def history(
    words: Annotated[list[str] | None, named("[NAME | RUN...]", "Only this job's runs, or these ids.")] = None,
    *,
    chosen: Filters,
    problems: Annotated[bool, switch("--problems", "Only failed, timeout, lost, missed and stalled runs.")] = False,
    open: Annotated[bool, switch("--open", "List all failures that are neither made good nor acknowledged.")] = False,
    summary: Annotated[
        bool, switch("--summary", "Print totals for each job and batch, by default for 7 days.")
    ] = False,
    limit: Annotated[
        int | None, Option(metavar="N", min=0, max=1 << 31, help="How many to show; 0 for all. Default: 20.")
    ] = None,
    json: Json = False,
    all_hosts: AllHosts = False,
) -> None:
    """List runs, newest first.

    In the state, `x3` counts due times, and `>195` names the retry.

    Example: tsbridge history --problems --since 24h
    """
    ids = [word for word in words or () if word.isdecimal()] or None
    names = {word for word in [*(words or ()), chosen.get("job")] if word is not None and not word.isdecimal()}
    if len(names) > 1:
        raise InvalidInput("name one job at most")
    if ids and len(ids) < len(words or ()):
        raise InvalidInput("give either a job's name or ids")
    if names:
        chosen["job"] = names.pop()
    if summary:
        lines = bridge.summary(runs=ids, problems=problems, open=open, all_hosts=all_hosts, **chosen)
        _print_summary(lines, json, all_hosts)
        return
    most = ... if limit is None else limit
    runs = bridge.history(runs=ids, problems=problems, open=open, limit=most, all_hosts=all_hosts, **chosen)
    if json:
        _print_json_list(runs)
    else:
        _print_runs(runs, all_hosts)


def _print_json_list(runs: Iterable[RunInfo]) -> None:
    """A run at a time, since a whole history may not fit in memory."""
    print("[", end="")
    separator = ""
    for run in runs:
        print(separator, screen.as_json(run), sep="\n", end="")
        separator = ","
    print("\n]")


def _print_runs(runs: Iterator[RunInfo], all_hosts: bool) -> None:
    has_printed = False
    while part := list(islice(runs, ROWS_AT_ONCE)):
        header, *lines = _table_of(part, all_hosts)
        print("\n".join(lines if has_printed else [header, *lines]))
        has_printed = True
    if not has_printed:
        say("No runs.")


def _table_of(runs: list[RunInfo], all_hosts: bool) -> list[str]:
    hosts = [f"{run.host}:" if all_hosts else "" for run in runs]
    states = [screen.state(run.state, _state_in_list(run)) for run in runs]
    taken = FIXED_COLUMNS + len(str(runs[0].id)) + max(map(len, hosts)) + max(map(len, states))
    names = labels(runs, min(WIDEST_LABEL, screen.size().columns - taken))
    rows = [
        [
            run.id,
            host + name,
            state,
            run.exit_code,
            screen.when(run.started_at or run.due_at),
            screen.length(run.duration),
        ]
        for run, host, name, state in zip(runs, hosts, names, states, strict=True)
    ]
    return screen.table(["RUN", "WHAT", "STATE", "CODE", "WHEN", "TOOK"], rows, flexible=1)


def _state_in_list(run: RunInfo) -> str:
    if run.due_times > 1:
        return f"{run.state} x{run.due_times:,}"
    return f"{run.state} >{run.retried_as}" if run.retried_as else run.state


def _print_summary(lines: list[Summary], json: bool, all_hosts: bool) -> None:
    if json:
        screen.print_json(lines)
        return
    if not lines:
        say("No runs.")
        return
    rows = [
        [
            f"{line.host}:{_subject(line)}" if all_hosts else _subject(line),
            f"{line.runs:,}",
            f"{line.counts.get(State.SUCCEEDED, 0):,}",
            f"{line.problems:,}",
            screen.length(line.usual_duration),
            screen.length(line.longest_duration),
            _last_problem(line.last_problem),
        ]
        for line in lines
    ]
    print("\n".join(screen.table(["WHAT", "RUNS", "OK", "BAD", "USUAL", "LONGEST", "LAST PROBLEM"], rows)))


def _subject(line: Summary) -> str:
    if line.batch:
        return f"batch {line.batch}"
    return line.job or "one-offs"


def _last_problem(run: RunInfo | None) -> str:
    if run is None:
        return ""
    return screen.state(run.state, f"run {run.id}, {run.ended_at:%m-%d %H:%M}, {run.result}")


def show(run: Which, json: Json = False) -> None:
    """Show one run: its steps, its attempts and the end of its output.

    Example: tsbridge show backup
    """
    details = bridge.show(run)
    info = details.run
    _say_if_not_latest(run, info)
    if json:
        more = {
            "attempts": details.attempts,
            "output": details.output.decode(errors="replace"),
            "elapsed": details.elapsed,
            "usual_duration": details.usual_duration,
            "cancelled_by": details.cancelled_by,
            "acked_by": details.acked_by,
        }
        screen.print_json(screen.fields_of(info) | more)
        return
    print(f"Run {info.id}: {screen.state(info.state, info.result).coloured}")
    blocks = [_facts(details), _steps(info), *_all_items(info), _outputs(info), _attempts(details), _output(details)]
    print("\n\n".join("\n".join(block) for block in blocks if block))


def _say_if_not_latest(asked: str, shown: RunInfo) -> None:
    if shown.open and not asked.isdecimal() and (latest := bridge.get(asked)).id != shown.id:
        say(f"This is run {shown.id}, an open failure. The latest run of {asked} is {latest.id}: {latest.state}.")


def _facts(details: RunDetails) -> list[str]:
    return [f"{fact.label + ':':<11}{printable(str(fact.text))}" for fact in bridge.facts(details)]


def _steps(run: RunInfo) -> list[str]:
    if not run.steps:
        return []
    rows = [
        [step.name, screen.state(step.state), step.exit_code, screen.length(step.duration), step.run, step.started_by]
        for step in run.steps
    ]
    return [
        *screen.table(["STEP", "STATE", "CODE", "TOOK", "RUN", "STARTED BY"], rows),
        *(printable(f"{step.name}: {step.reason}") for step in run.steps if step.reason),
        f"`tsbridge log {run.id} --step STEP` prints a step's output.",
    ]


def _all_items(run: RunInfo) -> list[list[str]]:
    named = [("Items", run.items), *((f"Items of {step.name}", step.items) for step in run.steps or ())]
    return [_items(heading, items) for heading, items in named if items]


def _items(heading: str, items: ItemsInfo) -> list[str]:
    progress = items.progress
    if progress is None:
        return [f"{heading}: no list from run {items.list_run}"]
    counts = {word: getattr(progress, word) for word in ("failed", "cancelled", "running", "waiting")}
    parts = [f"{progress.done:,} of {progress.total:,} done"]
    parts += [f"{count:,} {word}" for word, count in counts.items() if count]
    rows = [
        [
            each.position,
            clip(printable(each.item or ""), WIDEST_LABEL),
            screen.state(each.state),
            each.exit_code,
            each.run,
        ]
        for each in items.first_failed
    ]
    lines = [f"{heading}: {', '.join(parts)}", *screen.table(["POSITION", "ITEM", "STATE", "CODE", "RUN"], rows)]
    if (more := progress.failed + progress.cancelled - len(rows)) > 0:
        lines.append(f"And {more:,} more.")
    return lines


def _outputs(run: RunInfo) -> list[str]:
    rows = [[step.name, f"{name}={value}"] for step in run.steps or () for name, value in step.outputs.items()]
    return screen.table(["STEP", "OUTPUT"], rows)


def _attempts(details: RunDetails) -> list[str]:
    if details.run.attempt == 1:
        return []
    rows = [
        [
            attempt.number,
            screen.state(attempt.state),
            attempt.exit_code,
            screen.when(attempt.ended_at),
            screen.length(attempt.duration),
            screen.length(attempt.cpu_time),
            attempt.peak_memory and size_in_words(attempt.peak_memory),
        ]
        for attempt in details.attempts
    ]
    return screen.table(["ATTEMPT", "STATE", "CODE", "ENDED", "TOOK", "CPU", "MEMORY"], rows)


def _output(details: RunDetails) -> list[str]:
    run = details.run
    if run.steps is not None or run.items:
        return waiting.tails(run, [State.RUNNING, State.CANCELLED, *FAILURES])
    return waiting.tail_lines(run, details.output)


def log(
    run: Which,
    step: Annotated[str | None, option("Only this step of a chain.", "STEP", "--step")] = None,
    attempt: Annotated[int | None, option("This attempt. Default: the latest.", "N")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
) -> None:
    """Print a run's output: byte for byte when piped, and with control characters escaped on a terminal.

    Example: tsbridge log backup -f
    """
    if not run.isdecimal():
        _say_if_not_latest(run, bridge.show(run).run)
    waiting.print_output(bridge.stream(run, step=step, attempt=attempt, follow=follow))
