"""Works out a finished chain's state, exit code and reason from its steps."""

from dataclasses import dataclass

from tsbridge.chains.evaluate import STALL, StepState
from tsbridge.chains.names import listing
from tsbridge.chains.state_machine import Course
from tsbridge.states import FIXED_CODES, State

MOST_LISTED = 30


@dataclass(frozen=True)
class ChainResult:
    state: State
    exit_code: int | None
    reason: str | None
    clean_up_failed: bool = False


def result_of(course: Course, stop: State | None, why: str | None, nested_failures: list[str]) -> ChainResult:
    """`stop` and `why` are for a chain that was cut off. `nested_failures` are steps with a failed clean-up inside."""
    failed_clean_ups = _failed_clean_ups(course) + nested_failures
    state, code = _state_and_code(course, stop)
    clauses = [why] if why else []
    if stop is None and state == State.STALLED:
        clauses.append(STALL)
    failed = [name for name, ending in course.endings.items() if ending.step.state == StepState.FAILED]
    clauses += _clause("failed steps", [_with_code(course, name) for name in failed if name not in failed_clean_ups])
    clauses += _clause("stopped", _stopped(course))
    if stop is not None and stop != State.MISSED:
        clauses += _cut_off_clauses(course, failed_clean_ups)
    if not failed_clean_ups:
        return ChainResult(state, code, "; ".join(clauses) or None)

    first_clause = _clause("clean-up failed", [_with_code(course, name) for name in dict.fromkeys(failed_clean_ups)])
    if stop is not None:
        first_clause.append(f"the chain was cut off ({stop})")
    if state != State.FAILED or not code:
        code = course.endings[failed_clean_ups[0]].step.code or 1
    return ChainResult(State.FAILED, code, "; ".join(first_clause + clauses), clean_up_failed=True)


def _state_and_code(course: Course, stop: State | None) -> tuple[State, int | None]:
    if stop is not None:
        return stop, FIXED_CODES[stop] if stop == State.TIMEOUT else None
    code = course.exit_code()
    if code is None:
        return State.STALLED, None
    return (State.FAILED if code else State.SUCCEEDED), code


def _failed_clean_ups(course: Course) -> list[str]:
    failed = []
    for name, ending in course.endings.items():
        if name not in course.outline.undoes or ending.has_succeeded or ending.is_blocked:
            continue
        is_waived = course.skips_clean_up and ending.step.state == StepState.STOPPED
        if not is_waived:
            failed.append(name)
    return failed


def _stopped(course: Course) -> list[str]:
    """The steps that were cancelled, on their own or with the chain, while their commands ran."""
    return [
        name
        for name, ending in course.endings.items()
        if ending.step.state == StepState.STOPPED
        and ending.started_at is not None
        and name not in course.stopped_by_rule
    ]


def _cut_off_clauses(course: Course, failed_clean_ups: list[str]) -> list[str]:
    never_ran = []
    cleaned_up = []
    not_cleaned_up = []
    for name in course.outline.steps:
        ending = course.endings.get(name)
        undone = course.outline.undoes.get(name)
        if ending and ending.has_succeeded:
            if undone and ending.started_at is not None:
                cleaned_up.append(name)
        elif undone and _has_run(course, undone) and name not in failed_clean_ups:
            not_cleaned_up.append(name)
        elif not _has_run(course, name):
            never_ran.append(name)
    return [
        *_clause("never ran", never_ran),
        *_clause("cleaned up", cleaned_up),
        *_clause("clean-up left out", not_cleaned_up),
    ]


def _has_run(course: Course, name: str) -> bool:
    return name in course.endings and course.endings[name].started_at is not None


def _with_code(course: Course, name: str) -> str:
    return f"{name} ({course.endings[name].step.code})"


def _clause(label: str, steps: list[str]) -> list[str]:
    return [f"{label}: {listing(steps, MOST_LISTED)}"] if steps else []
