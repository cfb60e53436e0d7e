"""Sees to it that the spooler has workers for the waiting tickets, in their order, and no others."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from tsbridge.db import statements
from tsbridge.db.models import Queue, Run
from tsbridge.db.statements import Statement, given
from tsbridge.errors import Unavailable
from tsbridge.runner import passes, tickets
from tsbridge.scheduler import handed
from tsbridge.scheduler.context import Cycle
from tsbridge.spoolers.protocol import Spooler

_NAMES = Statement(Run, lambda: Run.select(Run.id, Run.job, Run.chain_job, Run.step).where(Run.id == given("id")))


def wanted(waiting: Sequence[str], running: Sequence[str], working: Sequence[str], slots: int) -> list[str]:
    """The waiting tickets for which a new worker should stand in the spooler's line.

    The arguments are the tokens of a queue's waiting tickets, of its running tickets, and of its workers at work.
    A busy worker is counted on for its lane's next ticket. Should it leave instead, the workers behind it leave too
    (`claims.is_out_of_turn`), and the next cycle enqueues them all in order.
    """
    workers = Counter(map(tickets.lane_of, working))
    idle = workers - Counter(map(tickets.lane_of, running))
    result: list[str] = []
    in_a_row = 0  # how many workers will take the tickets of one lane that stand together
    lane = ""
    for token in waiting:
        if tickets.lane_of(token) != lane:
            lane = tickets.lane_of(token)
            if result and tickets.is_shared(lane):  # those that are at work will give way to the ones ahead
                workers[lane] = idle[lane] = 0
            in_a_row = workers[lane]
        if idle[lane]:
            idle[lane] -= 1
        elif in_a_row < slots:
            result.append(token)
            in_a_row += 1
    return result


def compare(needed: Sequence[str], enqueued: Sequence[str]) -> tuple[list[str], list[str]]:
    """Given the tickets that need workers and the passes that wait: the passes to revoke, and the tickets left over."""
    surplus = []
    served = 0
    for token in enqueued:
        if served < len(needed) and tickets.lane_of(token) == tickets.lane_of(needed[served]):
            served += 1
        else:
            surplus.append(token)
    return surplus, list(needed[served:])


def provide(cycle: Cycle, queue: Queue, check_idle_slot: bool) -> None:
    """After the commit. The passes are listed before the tickets, since a worker takes its pass first."""
    home, spooler = cycle.home.path, cycle.spooler(queue.name)
    pass_stages = passes.stages(home)
    ticket_stages = tickets.stages(f"{home}/tickets")
    enqueued = tickets.in_line(pass_stages, queue.name, passes.WAITING)
    working = tickets.in_line(pass_stages, queue.name, passes.WORKING)
    leaving = tickets.in_line(pass_stages, queue.name, passes.LEAVING)
    waiting = tickets.in_line(ticket_stages, queue.name, tickets.WAITING)
    running = tickets.in_line(ticket_stages, queue.name, tickets.RUNNING)
    room = max(0, spooler.slots + spooler.lookahead - len(working) - len(leaving))
    needed = wanted(waiting, running, working, spooler.slots)[:room]
    surplus, unserved = compare(needed, enqueued)
    withdraw(cycle, queue, surplus)
    if cycle.backing_off(queue):
        return
    with cycle.asking(queue.name):
        spooler.sync_slots()
        if unserved:
            _enqueue(cycle, spooler, unserved, after=max(map(tickets.place_of, enqueued), default=0))
        elif queue.error:
            spooler.check()
        elif check_idle_slot and needed and len(running) < spooler.slots:
            spooler.check_idle_slot()


def withdraw(cycle: Cycle, queue: Queue, tokens: Sequence[str]) -> None:
    """Revoke these passes, and take the workers of those that had not started out of the spooler."""
    revoked = {}
    for token in tokens:
        given = passes.look(cycle.home.path, token)
        if passes.revoke(cycle.home.path, token):
            revoked[token] = given.ts_id if given else None
    if revoked and not cycle.backing_off(queue):
        with suppress(Unavailable):
            cycle.spooler(queue.name).withdraw(revoked)


def _enqueue(cycle: Cycle, spooler: Spooler, ticket_tokens: Sequence[str], after: int) -> None:
    """What the spooler does not confirm is revoked, so a worker that it has all the same finds nothing to do."""
    home = cycle.home.path
    first_runs = {each.token: each.first_run for each in handed.tickets_of(cycle.host.name)}
    unconfirmed = {}
    for ticket in ticket_tokens:
        if ticket in first_runs:
            after += 1
            token = tickets.new_token(spooler.queue, tickets.lane_of(ticket), after)
            passes.create(home, token)
            unconfirmed[token] = ticket
    labels = {token: _label(ticket, first_runs[ticket]) for token, ticket in unconfirmed.items()}
    own_workers = []
    try:
        for token, ts_id in zip(labels, spooler.enqueue(labels) if labels else (), strict=True):
            passes.fill_in(home, token, spooler.pass_for(ts_id))
            if run := tickets.run_of(unconfirmed.pop(token)):
                own_workers.append(Run(id=run, ts_id=ts_id))
    finally:
        for token, ticket in unconfirmed.items():
            passes.revoke(home, token)
            if tickets.revoke(home, ticket):
                cycle.has_more = True
        if own_workers:
            with cycle.transaction():
                statements.save_all(own_workers, "ts_id")


def _label(ticket: str, first_run: int) -> str:
    """What `ts -l` and `squeue` show. Other users may see it, so it has names and never commands."""
    lane = tickets.lane_of(ticket)
    if lane == tickets.ONE_OFFS:
        return f"one-offs#{first_run}+"
    (run,) = _NAMES.rows(id=first_run)
    if tickets.is_shared(lane):
        return f"{run.chain_job}-steps#{first_run}+"
    return f"{run.title}#{first_run}"
