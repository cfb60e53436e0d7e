"""The words and the JSON of an alert about a run."""

import os
import re
import shlex
from dataclasses import dataclass, field, replace

from peewee import fn

from tsbridge import launchers
from tsbridge.db import reads, remedies, tuned
from tsbridge.db.alert_models import AlertKind, Payload
from tsbridge.db.models import Attempt, Run
from tsbridge.home import account
from tsbridge.jobs.definitions import AlertOn
from tsbridge.states import FAILURES, Kind, Origin, State, result_in_words
from tsbridge.text import clip, counted, local, printable, size_in_words, span, stamp

TAIL = 2000  # bytes of output in an alert
LONGEST_OUTPUT = 100_000  # of all of a chain's steps, with alert = "output"
LONGEST_LINE = 500
LONGEST_ITEM = 80
MOST_ITEMS = 100  # whose output is in one alert
OUTPUT_HEADING = "\nOutput:\n"
USERS_TEXT = ("About:", "Command:", "File:", "Key:", "Parameters:")  # the labels of facts that are never reworded
OWN_COMMAND = r"(^(?:Look|Resume|Retry): +|[`(])tsbridge(?= )"
ENDINGS = {
    State.TIMEOUT: "timed out",
    State.LOST: "was lost",
    State.MISSED: "was missed",
    State.CANCELLED: "was cancelled",
}


def plain(host: str, now: float, kind: AlertKind, title: str, body: str) -> Payload:
    return Payload(kind, host, local(int(now)).isoformat(), f"tsbridge on {host}: {title}", body)


def test(host: str, now: float) -> Payload:
    """It is as long as a real alert, so that a service which would refuse those refuses this too."""
    line = "This line stands for a job's output, to make the test as long as a real alert.\n"
    output = line * (TAIL // len(line) + 1)
    body = f"This channel works.\n\nOutput:\n{output}"
    return replace(plain(host, now, AlertKind.TEST, "a test alert", body), output=output[-TAIL:])


def facts(lines: dict[str, object]) -> str:
    """Labelled lines, without those that have no value."""
    return "".join(
        f"{label + ':':<11} {printable(clip(str(value), LONGEST_LINE))}\n" for label, value in lines.items() if value
    )


def program_for_anyone(home: str) -> str:
    """In place of `tsbridge`, in a command that anyone with sudo can paste."""
    return printable(shlex.join(["sudo", "-u", account().pw_name, f"{home}/{launchers.COMMAND}"]))


def for_anyone(payload: Payload, home: str) -> Payload:
    """Say whose tsbridge this is, and write its commands so that anyone with sudo can paste them."""
    program = program_for_anyone(home)
    words, heading, output = payload.body.partition(OUTPUT_HEADING)
    lines = [
        line if line.startswith(USERS_TEXT) else re.sub(OWN_COMMAND, lambda found: found[1] + program, line)
        for line in words.splitlines()
    ]
    whose = facts({"User": account().pw_name, "Home": home})
    return replace(payload, body="\n".join([*lines, "", whose]) + heading + output)


def _commands(run: Run) -> dict[str, object]:
    verb = remedies.verb_for(run) if run.state in FAILURES or run.is_open else None
    return {
        "Look": f"tsbridge show {run.id}",
        "Resume": verb == remedies.RESUME and f"tsbridge resume {run.id}",
        "Retry": verb in (remedies.RESUME, remedies.RETRY) and f"tsbridge retry {run.id}",
    }


def name_of(run: Run) -> str:
    return run.title if run.owner else f"one-off run {run.id}"


def heading_of(part: Run) -> str:
    """What stands above the output of a step or an item."""
    if part.kind != Kind.ITEM:
        return str(part.step)
    return f"item {part.position}: {clip(printable(part.item or ''), LONGEST_ITEM)} (run {part.id})"


def parameters(run: Run) -> str:
    return " ".join(f"{name}={value}" for name, value in (run.params or {}).items())


@dataclass
class StepReport:
    """How a chain's steps stand. A step of a nested chain is named `outer.inner`."""

    states: dict[str, str] = field(default_factory=dict)  # of its own steps only
    failed: list[str] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)
    never_ran: list[str] = field(default_factory=list)
    cleaned_up: list[str] = field(default_factory=list)
    commands: dict[str, Run] = field(default_factory=dict)


def steps_of(run: Run) -> StepReport:
    report = StepReport()
    if run.definition.is_chain:
        _add_steps(report, run, "")
    return report


def _add_steps(report: StepReport, chain: Run, prefix: str) -> None:
    current = {str(row.step): row for row in reads.steps_of(chain)}
    for name in dict.fromkeys([*chain.definition.steps, *current]):  # its `only_if` has a row too
        step = current.get(name)
        if not prefix:
            report.states[name] = step.state.value if step else "not_started"
        if step is None or (step.started_at is None and step.state in (State.CANCELLED, State.SKIPPED)):
            report.never_ran.append(prefix + name)
            continue
        if step.state in FAILURES:
            report.failed.append(prefix + name)
        if step.definition.cleans_up and step.state == State.SUCCEEDED and step.started_at is not None:
            report.cleaned_up.append(prefix + name)
        if step.definition.is_chain:
            _add_steps(report, step, f"{prefix}{name}.")
            continue
        report.commands[prefix + name] = step
        if step.state == State.CANCELLED or step.state == chain.state == State.TIMEOUT:
            report.stopped.append(prefix + name)


def _how_steps_failed(steps: StepReport) -> str:
    """The chain's own result has only their codes, which do not tell a timeout or a reboot from an exit."""
    failed = [(name, steps.commands[name]) for name in steps.failed if name in steps.commands]
    return "; ".join(f"{name} {_result_of(step)}" for name, step in failed if name not in steps.stopped)


def _result_of(run: Run) -> str:
    return result_in_words(run.state, run.exit_code, run.signal, run.reason)


def output_of(run: Run, steps: StepReport) -> str:
    """All that was kept if the job alerts on output; otherwise the end of it, from the steps that went wrong."""
    return _output(run, steps, is_whole=run.definition.alert == AlertOn.OUTPUT)


def _output(run: Run, steps: StepReport, is_whole: bool) -> str:
    wants_all = is_whole or run.state == State.SUCCEEDED
    if run.definition.for_each:
        parts = [(heading_of(part), part) for part in _parts_of_list(run, wants_all)]
    elif run.definition.is_chain:
        wrong = {*steps.failed, *steps.stopped}
        in_order = sorted(steps.commands.items(), key=lambda each: each[1].id)
        parts = [(name, step) for name, step in in_order if wants_all or name in wrong]
    else:
        return _tail(run, None if is_whole else TAIL)
    longest = LONGEST_OUTPUT if is_whole else 10 * TAIL
    text = ""
    for name, part in parts:
        if len(text) > longest:
            break
        tail = _output(part, steps_of(part), is_whole).rstrip()
        text += f"==> {name} <==\n{tail}\n" if tail else ""
    return clip(text, longest)


def _parts_of_list(run: Run, wants_all: bool) -> list[Run]:
    """The first item that failed, or else what printed the list; for all output, the first that may have some too."""
    first = reads.failed_items(run, 1) or reads.steps_of(run)
    if not wants_all:
        return first
    printed = Attempt.select(Attempt.id).where(Attempt.run == Run.id, Attempt.size > 0)
    others = Run.select().where(Run.parent == run.id, ~Run.needs_slot | fn.EXISTS(printed))
    return list(dict.fromkeys([*first, *others.order_by(Run.position).limit(MOST_ITEMS)]))


def _tail(run: Run, most: int | None) -> str:
    attempt = tuned.LAST_ATTEMPTS.first(run=run.id, limit=1)
    if attempt is None:
        return ""
    output = bytes(attempt.output)
    return printable(output[-most:] if most else output, keep="\n\t")


def about_run(run: Run, kind: AlertKind, count: int, now: float, note: str = "") -> Payload:
    steps = steps_of(run)
    output = output_of(run, steps)
    is_repeat = kind in (AlertKind.SUMMARY, AlertKind.REMINDER)
    went_wrong = run.state != State.SUCCEEDED
    every_step = ", ".join(f"{step} {state}" for step, state in steps.states.items())
    body = facts(
        {
            "Job": run.job,
            "About": run.definition.description,
            "Host": run.host,
            "Latest run" if is_repeat else "Run": run.id,
            "File": run.file and printable(run.file),
            "Key": run.key,
            "Due": stamp(run.due_at) if run.origin in (Origin.SCHEDULE, Origin.BACKFILL) else None,
            "Command": run.definition.command_line,
            "Parameters": parameters(run),
            "Variables": ", ".join(run.variables or {}),  # without their values, which may be secret
            "Batch": run.batch,
            "Result": _result_of(run),
            "Attempts": run.attempt if run.attempt > 1 else None,
            "Duration": None if run.duration is None else span(run.duration),
            "Failed": _how_steps_failed(steps) if went_wrong else None,
            "Stopped": ", ".join(steps.stopped),
            "Never ran": ", ".join(steps.never_ran) if went_wrong else None,
            "Cleaned up": ", ".join(steps.cleaned_up) if went_wrong else None,
            "Steps": every_step if run.state == State.STALLED else None,
            "Note": note,
            **_commands(run),
        }
    )
    if output:
        body += OUTPUT_HEADING + output
    is_chain = run.definition.is_chain
    return replace(
        plain(run.host, now, kind, _title(run, kind, count) + _subject(run, kind), body),
        job=run.job,
        run=run.id,
        state=run.state.value,
        exit_code=run.exit_code,
        signal=run.signal,
        duration=run.duration,
        count=count,
        output=output,
        params=run.params or {},
        steps=steps.states if is_chain else None,
        stopped=steps.stopped if is_chain else None,
        never_ran=steps.never_ran if is_chain else None,
    )


def _title(run: Run, kind: AlertKind, count: int) -> str:
    name = name_of(run)
    if kind == AlertKind.REMINDER:
        return f"{name} is still failing: {counted(count, 'failure')} in a row"
    if kind == AlertKind.RECOVERY:
        return f"{name} has recovered after {counted(count, 'failure')}"
    if kind == AlertKind.SUMMARY:
        return f"{counted(count, 'more one-off run')} failed"
    if run.clean_up_failed:
        return f"the clean-up of {name} failed"
    if run.state == State.FAILED and run.exit_code is not None:
        return f"{name} failed with exit code {run.exit_code}"
    return f"{name} {ENDINGS.get(run.state, run.state)}"


def _subject(run: Run, kind: AlertKind) -> str:
    """The end of the title: the file or the key, which tells the run from the others with the same command."""
    subject = os.path.basename(run.file or "") or run.key
    if not subject or kind == AlertKind.SUMMARY:
        return ""
    return f" ({clip(printable(subject), LONGEST_ITEM)})"


def about_cut_output(run: Run, dropped_bytes: int, now: float) -> Payload:
    body = facts(
        {
            "Job": run.owner,
            "Host": run.host,
            "Run": f"{run.id} (tsbridge show {run.id})",
            "Command": run.definition.command_line,
            "Parameters": parameters(run),
            "Left out": size_in_words(dropped_bytes),
        }
    )
    body += (
        f"\nIt printed more than its max_output of {size_in_words(run.definition.max_output)}, or the disk is nearly "
        "full. The start and the end of its output are kept, and the command was not stopped.\n"
    )
    payload = plain(run.host, now, AlertKind.OUTPUT_CUT, f"the output of {name_of(run)} was cut", body)
    return replace(payload, job=run.owner, run=run.id, params=run.params or {})
