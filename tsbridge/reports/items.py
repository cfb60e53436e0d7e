"""Summarises the items of a run with `for_each`: their counts, and the first few that failed."""

from dataclasses import dataclass, replace

from tsbridge.db.batches import BatchProgress, progress_of
from tsbridge.db.models import Batch, Run
from tsbridge.db.reads import failed_items, steps_of
from tsbridge.states import State

MOST_FAILED = 20


@dataclass(frozen=True)
class FailedItem:
    run: int
    position: int | None
    item: str | None  # with secrets masked
    state: State
    exit_code: int | None


@dataclass(frozen=True)
class ItemsInfo:
    list_run: int | None  # a resume that keeps the list has none
    progress: BatchProgress | None  # once the list is known
    first_failed: list[FailedItem]


def items_info(run: Run, now: float) -> ItemsInfo | None:
    if not run.definition.for_each or run.items is None:
        return None
    list_run = next((child.id for child in steps_of(run)), None)
    if run.items.size is None:
        return ItemsInfo(list_run, None, [])
    batch = Batch.get_or_none(Batch.host == run.host, Batch.name == run.items.batch)  # an empty one is soon pruned
    progress = progress_of(batch or Batch(host=run.host, name=run.items.batch, size=run.items.size), now)
    if run.ended_at is not None:
        progress = replace(progress, cancelled=progress.cancelled + progress.waiting, waiting=0, time_left=None)
    rows = failed_items(run, MOST_FAILED)
    failed = [FailedItem(row.id, row.position, row.item, row.state, row.exit_code) for row in rows]
    return ItemsInfo(list_run, progress, failed)
