"""Converts a worker's result to the run's final state, exit code and reason."""

from tsbridge.db.models import Attempt, Run
from tsbridge.runner import tickets
from tsbridge.runner.output import kept_of
from tsbridge.runner.tickets import Result
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.transitions import Outcome
from tsbridge.states import FIXED_CODES, SkippedBy, State


def outcome_of(run: Run, result: Result) -> Outcome:
    ended_at = result.ended
    signal = -result.code if result.code < 0 else None
    code = 128 + signal if signal else result.code
    if result.cause == tickets.TIMED_OUT:
        reason = f"it ran longer than {run.definition.written['timeout']}"
        return Outcome(State.TIMEOUT, ended_at, FIXED_CODES[State.TIMEOUT], signal, reason)
    if result.cause == tickets.SIGNALLED and run.stop:
        return Outcome(run.stop, ended_at, code, signal, run.reason)
    if result.cause == tickets.SIGNALLED:
        return Outcome(State.FAILED, ended_at, code, signal, "it was stopped from outside")
    if result.cause == tickets.BAD_LIST:
        return Outcome(State.FAILED, ended_at, 1, reason=result.fault)
    if result.cause == tickets.FILE_CHANGED:
        return Outcome(State.SKIPPED, ended_at, reason="its file had gone or changed", skipped_by=SkippedBy.FILE)
    if result.cause == tickets.NOT_WANTED and code == 1:
        return Outcome(State.SKIPPED, ended_at, reason="its only_if exited with 1", skipped_by=SkippedBy.ONLY_IF)
    if result.cause == tickets.NOT_WANTED:
        return Outcome(State.FAILED, ended_at, code, signal, "its only_if failed")
    if result.cause == tickets.CANNOT_START:
        return Outcome(State.FAILED, ended_at, code, reason=result.fault)
    if result.code in run.definition.skip_codes:
        reason = f"it exited with {code}, which is in its skip_codes"
        return Outcome(State.SKIPPED, ended_at, code, reason=reason, skipped_by=SkippedBy.SKIP_CODE)
    if signal or (code != 0 and code not in run.definition.ok_codes):
        return Outcome(State.FAILED, ended_at, code, signal)
    if result.fault:
        return Outcome(State.FAILED, ended_at, 1, reason=result.fault)
    return Outcome(State.SUCCEEDED, ended_at, code)


def attempt_of(result: Result, log: str) -> Attempt:
    return Attempt(
        cpu_time=result.cpu_time,
        peak_memory=result.peak_memory,
        size=result.size,
        dropped=result.dropped,
        output=result.output,
        log=log if result.has_log else None,
    )


def attempt_without_result(cycle: Cycle, log: str) -> Attempt:
    kept = kept_of(f"{cycle.home.path}/logs/{log}")
    if not kept.has_log:
        cycle.discard(f"logs/{log}")
    return Attempt(size=kept.size, output=kept.ends, log=log if kept.has_log else None)
