"""The open failures as `status` and the page list them: by job and by batch, with the commands that mend them."""

from dataclasses import dataclass
from datetime import datetime

from peewee import SQL, Expression, fn

from tsbridge.db import failures, remedies
from tsbridge.db.holds import Holds
from tsbridge.db.models import Run
from tsbridge.db.reads import latest_retry
from tsbridge.db.statements import tuples
from tsbridge.jobs import work
from tsbridge.states import State
from tsbridge.text import local

SHOWN = 5  # of each job or batch
MOST_BATCHES = 20  # the failures of older ones are counted with the other one-offs


@dataclass(frozen=True)
class OpenFailure:
    run: int
    state: State
    exit_code: int | None
    ended_at: datetime | None
    due_at: datetime | None  # if a schedule or a back-fill made it
    file: str | None
    params: dict[str, str]  # those that differ from their defaults
    variables: list[str]  # the names of those from `--env`, whose values may be secret
    key: str | None
    command: str | None  # of a one-off
    retry: int | None  # one that has not ended
    remedy: str  # what follows `tsbridge` in the command that mends it


@dataclass(frozen=True)
class OpenFailures:
    """Those of one job or one batch, or with neither those of the other one-offs."""

    job: str | None
    batch: str | None
    count: int
    latest: list[OpenFailure]  # a few, the newest first
    remedy: str | None  # for all of them


def open_failures(host: str, holds: Holds, now: float) -> list[OpenFailures]:
    counts = failures.counts(host)
    groups = []
    for job in sorted(filter(None, counts)):
        latest = _latest(*failures.of(host, job))
        can_resume = not holds.job_pause(job, now)  # `resume NAME` would be taken for `unpause`
        groups.append(OpenFailures(job, None, counts[job], latest, _remedy_for_all(latest, job, can_resume)))
    if None in counts:
        groups += _of_one_offs(host, counts[None])
    return [group for group in groups if group.latest]  # the others were closed between the queries


def _of_one_offs(host: str, count: int) -> list[OpenFailures]:
    one_offs = failures.of(host, None)
    batch = Run.batch.concat("")  # which keeps the database to the index of the open failures
    batches = Run.select(Run.batch, fn.COUNT(SQL("*"))).where(*one_offs, batch > "").group_by(Run.batch)
    sizes = dict(tuples(batches.order_by(fn.MAX(Run.id).desc()).limit(MOST_BATCHES)))
    groups = []
    for name, size in sizes.items():
        latest = _latest(*one_offs, batch == name)
        groups.append(OpenFailures(None, name, size, latest, _remedy_for_all(latest, f"--batch {name}", False)))
    others = _latest(*one_offs, fn.COALESCE(Run.batch, "").not_in(list(sizes)))
    return [*groups, OpenFailures(None, None, count - sum(sizes.values()), others, None)]


def _latest(*which: Expression) -> list[OpenFailure]:
    return [_described(run) for run in failures.latest(*which, most=SHOWN)]


def _remedy_for_all(latest: list[OpenFailure], target: str, can_resume: bool) -> str | None:
    """A retry would repeat the steps that succeeded, so it is suggested only where there are none to keep."""
    verbs = {each.remedy.split()[0] for each in latest}
    if verbs == {remedies.RETRY} or verbs == {remedies.ACK}:
        return f"{verbs.pop()} {target}"
    return f"{remedies.RESUME} {target}" if can_resume and remedies.RESUME in verbs else None


def _described(run: Run) -> OpenFailure:
    is_for_due_time = run.job is not None and not run.is_ad_hoc
    retry = latest_retry(run)
    return OpenFailure(
        run=run.id,
        state=run.state,
        exit_code=run.exit_code,
        ended_at=local(run.ended_at),
        due_at=local(run.due_at) if is_for_due_time else None,
        file=run.file,
        params=work.chosen_params(run.params or {}, run.definition.params),
        variables=[] if run.file else sorted(run.variables or ()),
        key=run.key,
        command=None if run.job else run.definition.command_line,
        retry=retry.id if retry.ended_at is None else None,
        remedy=f"{remedies.verb_for(run)} {run.id}",
    )
