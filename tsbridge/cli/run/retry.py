"""The commands `retry` and `resume`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Annotated

from tsbridge.api.filters import Filters
from tsbridge.api.run.repeats import DONE, FORCED, UNDER_WAY, Answer, Request
from tsbridge.api.run.retry import Repeater
from tsbridge.cli import filters, waiting
from tsbridge.cli.common import Reason, Wait, named, say
from tsbridge.cli.run.attending import Follow, attend
from tsbridge.cli.run.start import Force, Mark, Start, marks_of
from tsbridge.errors import InvalidInput
from tsbridge.text import counted, some_ids

MOST_NAMED = 5  # runs whose work has been done since, for which the run that did it is named


@filters.with_filters
def retry(
    runs: filters.Failed = None,
    *,
    chosen: Filters,
    force: Force = False,
    dry_run: filters.DryRun = False,
    reason: Reason = None,
    wait: Wait = False,
    follow: Follow = False,
) -> None:
    """Run failed work again from its start, and print the new ids.

    Work that is under way or has been done since is not repeated. To repeat finished work, give the id of its success.

    Example: tsbridge retry --batch photos
    """
    request = Request(force=force, dry_run=dry_run, reason=reason)
    if one := filters.only_one(runs, chosen):
        _repeat(lambda: Repeater().repeat(one, request), request, wait, follow, is_one=True)
    elif follow:
        raise InvalidInput("--follow is for one run")
    else:
        _repeat(lambda: Repeater().repeat_many(runs or None, chosen, request), request, wait, follow, is_one=False)


def resume(
    run: Annotated[str, named("RUN", "A run's id, or a job's name for all its open failures.")],
    start: Start = None,
    mark: Mark = None,
    force: Force = False,
    reason: Reason = None,
    wait: Wait = False,
    follow: Follow = False,
) -> None:
    """Run a chain again, keeping the steps that succeeded. Print the new run's id.

    Of a `for_each`, only the failed items run. Work that is under way or has been done since is not repeated.
    To end a pause, use `unpause`.

    Example: tsbridge resume 42 --mark upload=succeeded
    """
    request = Request(resumes=True, start=start or (), marks=marks_of(mark), force=force, reason=reason)
    _repeat(lambda: Repeater().repeat(run, request), request, wait, follow, is_one=True)


def _repeat(ask: Callable[[], list[Answer]], request: Request, wait: bool, follow: bool, is_one: bool) -> None:
    answers: list[Answer] = []

    def make() -> list[int]:
        answers.extend(ask())
        return [answer.run for answer in answers if answer.why_not in (None, UNDER_WAY, FORCED)]

    will_wait = (wait or follow) and not request.dry_run
    with waiting.making(make, will_wait) as unended:
        if afresh := [answer.asked for answer in answers if answer.starts_afresh and request.resumes]:
            say(f"Run {some_ids(afresh)} had not begun, or its file has changed, so the work starts afresh.")
        if is_one and len(answers) == 1 and not request.dry_run:
            _tell_of_one(answers[0], wait, follow)
            return
        _tell_of_all(answers, request)
        if will_wait:
            waiting.wait_for(unended)


def _tell_of_one(answer: Answer, wait: bool, follow: bool) -> None:
    if answer.why_not == DONE:
        print(answer.run)
        say(f"{_done_by(answer)} To repeat it, give that id.")
        return
    if answer.why_not:
        say(f"Nothing new was started for run {answer.asked}, since {answer.why_not}: run {answer.run}.")
    attend(answer.run, wait, follow)


def _done_by(answer: Answer) -> str:
    return f"Nothing to do for run {answer.asked}: run {answer.run} has done its work since."


def _tell_of_all(answers: list[Answer], request: Request) -> None:
    made = [answer.run for answer in answers if not answer.why_not]
    filters.print_ids(made)
    if request.dry_run:
        say(f"Would retry {counted(len(made), 'run')}.")
    else:
        say(f"{'Resumed' if request.resumes else 'Retried'} {counted(len(made), 'run')}.")
    if not answers:
        say("Nothing is undone.")
    left: dict[str, list[Answer]] = defaultdict(list)
    for answer in answers:
        if answer.why_not:
            left[answer.why_not].append(answer)
    for why, some in left.items():
        if why == DONE and len(some) <= MOST_NAMED:
            say("\n".join(map(_done_by, some)))
        else:
            say(f"Passed over {counted(len(some), 'run')} ({some_ids([each.asked for each in some])}): {why}.")
