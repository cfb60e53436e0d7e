"""The filters that `history`, `summary`, `cancel_many`, `retry_many` and `wait_all` share."""

from collections.abc import Iterable
from typing import TypedDict

from tsbridge.api.base import When, Which
from tsbridge.db import batches, lookup
from tsbridge.db.models import Host
from tsbridge.db.selection import Selection, check_queue, ids_of, states_named
from tsbridge.errors import InvalidInput
from tsbridge.text import moment, unknown


class BesideJob(TypedDict, total=False):
    """For the calls that take a job's name as their first argument."""

    batch: str | None
    queue: str | None
    since: When | None  # runs that had not ended by then; a duration counts back from now
    state: str | Iterable[str] | None


class Filters(BesideJob, total=False):
    job: str | None


def select(
    host: Host, now: float, runs: Iterable[Which] | None, filters: Filters, prefers_unfinished: bool = False
) -> Selection:
    """Ids may be of any host. Other filters mean this one, or the only one that has the job or the batch."""
    for name in filters.keys() - Filters.__optional_keys__:
        raise InvalidInput(unknown("filter", name, Filters.__optional_keys__))
    job, batch, queue, since = filters.get("job"), filters.get("batch"), filters.get("queue"), filters.get("since")
    owner = host.name if runs is None else None
    if job is not None:
        owner = lookup.host_of(host.name, job)
    if batch is not None:
        owner = batches.find_batch(host.name, batch).host
    if queue is not None:
        check_queue(owner, queue)
    return Selection(
        host=owner,
        ids=None if runs is None else ids_of(host.name, runs, prefers_unfinished),
        job=job,
        batch=batch,
        queue=queue,
        since=None if since is None else moment(since, now, past=True),
        states=states_named(filters.get("state")),
    )


def select_some(
    host: Host, now: float, runs: Iterable[Which] | None, filters: Filters, prefers_unfinished: bool = False
) -> Selection:
    """For a change, which must not reach every run because a filter was forgotten."""
    selection = select(host, now, runs, filters, prefers_unfinished)
    refuse_items(selection)
    if selection.is_everything:
        raise InvalidInput("name some runs, or choose them by job, batch, queue, since or state")
    return selection


def refuse_items(selection: Selection) -> None:
    """The runs of a list's items are made a few at a time, so only the list's own run stands for them all."""
    if selection.list_run:
        raise InvalidInput(
            f"those are the items of a list: give its run, {selection.list_run}, or the chain around that"
        )
