"""Puts the next runs of each queue on tickets, and revokes tickets that should no longer be next."""

import math
from collections import Counter, defaultdict, deque

from tsbridge.db.models import Queue, Run
from tsbridge.runner import tickets
from tsbridge.scheduler import handed, line, restore, stops, transitions, turns
from tsbridge.scheduler.chains import driver
from tsbridge.scheduler.commands import CommandMaker
from tsbridge.scheduler.context import Cycle
from tsbridge.scheduler.handed import Handed
from tsbridge.spoolers.protocol import Spooler
from tsbridge.states import Origin, Precedence

TICKET_SECONDS = 0.05  # of work on one ticket, which is the most that a power cut can lose
MOST_ON_TICKET = 100
PLACES_PER_HANDOVER = 1 << 16  # more than the largest window
ORDINARY_PLACES = 1 << 51  # the places before these are for steps that go ahead
MOST_HANDED_OVER = 1200  # in one queue, since one long command has them all recalled
TICKETS_PER_SLOT = 6  # how many full tickets are kept ready


class Pace:
    """How long each queue's latest one-offs took. A new process knows nothing, and begins with one on a ticket."""

    def __init__(self) -> None:
        self._durations: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=MOST_ON_TICKET))

    def note(self, queue: str, seconds: float) -> None:
        self._durations[queue].append(seconds)

    def ticket_size(self, queue: str) -> int:
        durations = self._durations[queue]
        if not durations:
            return 1
        fitting = TICKET_SECONDS * len(durations) / max(sum(durations), 1e-6)
        return max(1, min(int(fitting), 2 * len(durations), MOST_ON_TICKET))


class Dispatcher:
    def __init__(self, cycle: Cycle, pace: Pace, unclaimed: set[str]) -> None:
        self._cycle = cycle
        self._unclaimed = unclaimed  # the tokens whose tickets waited when this cycle began
        self._pace = pace
        self.handed = handed.tickets_of(cycle.host.name)  # before this cycle
        self.new_tokens: dict[str, list[str]] = defaultdict(list)  # by queue
        self.backlogged: set[str] = set()  # the queues that have more ready runs than were handed over
        self._given_steps: set[str] = set()

    def _tokens(self) -> list[str]:
        return [ticket.token for ticket in self.handed] + [token for new in self.new_tokens.values() for token in new]

    @property
    def with_shared_work(self) -> set[str]:
        """The queues in which a result may be all that further work waits for."""
        steps = {ticket.queue for ticket in self.handed if ticket.has_step} | self._given_steps
        return steps | {
            tickets.queue_of(token) for token in self._tokens() if tickets.is_shared(tickets.lane_of(token))
        }

    @property
    def well_stocked(self) -> set[str]:
        """The queues that have more tickets out than their workers can have in hand, and no chain that would wait."""
        tokens = self._tokens()
        if self._given_steps or any(ticket.has_step and not ticket.has_running_run for ticket in self.handed):
            return set()
        counts = Counter(map(tickets.queue_of, tokens))
        return {name for name, count in counts.items() if count > self._cycle.queue(name).definition.slots}

    def fill(self, queue: Queue) -> None:
        """Keep the queue's short window of tickets full, in the order of its line."""
        cycle = self._cycle
        spooler = cycle.spooler(queue.name)
        mine = sorted((each for each in self.handed if each.queue == queue.name), key=_place_of_last_run)
        waiting = [each for each in mine if not each.has_running_run]
        self._recall([each for each in waiting if self._is_held(each)])
        if cycle.backing_off(queue):
            return
        best = next(iter(line.ready(cycle, queue, 1, has_command=True)), None)
        if best is None:
            return
        if self._may_go_ahead(best, waiting, spooler):
            self._hand_over_ahead(queue, best, mine, spooler)
            return
        if self._make_way(best, waiting, spooler):
            return
        size, window = self._size_and_window(best, spooler)
        room = window - len(mine)
        # One call that enqueues many workers costs less than many calls.
        is_worth_it = size > 1 or room >= spooler.lookahead // 2
        if room <= 0 or not is_worth_it:
            self.backlogged.add(queue.name)
            return
        found = line.ready(cycle, queue, room * size + 1, has_command=True)
        groups = self._group(found, min(size, math.ceil(len(found) / spooler.slots)), spooler)
        if turns.keeps_a_place(queue.host, queue.name):
            room = max(0, min(room, spooler.slots - len(mine)))
        if len(groups) > room:
            self.backlogged.add(queue.name)
        for runs in groups[:room]:
            self._hand_over(runs, spooler, first_place=ORDINARY_PLACES)

    def _is_held(self, ticket: Handed) -> bool:
        cycle = self._cycle
        may_be_clean_up = ticket.has_step and cycle.is_cutting_off
        if not cycle.holds.all and not may_be_clean_up:
            return False
        runs = handed.runs_on(cycle.host.name, ticket.token)
        return any(line.is_held(cycle, run) or not line.may_use_queue(cycle, run) for run in runs)

    def _may_go_ahead(self, best: Run, waiting: list[Handed], spooler: Spooler) -> bool:
        """A chain's next step is put at the front, since recalling the whole window for each would be slow."""
        if best.precedence != Precedence.UNDER_WAY or spooler.keeps_places:
            return False
        behind = [each for each in waiting if each.token in self._unclaimed and not _is_ahead(each)]
        place = line.place_in_line(best)
        is_after_those_ahead = all(_place_of_last_run(each) < place for each in waiting if _is_ahead(each))
        return bool(behind) and is_after_those_ahead and all(place < _place_of_last_run(each) for each in behind)

    def _hand_over_ahead(self, queue: Queue, best: Run, mine: list[Handed], spooler: Spooler) -> None:
        room = spooler.slots + spooler.lookahead - sum(1 for each in mine if _is_ahead(each))
        for run in line.ready(self._cycle, queue, max(room, 0), has_command=True):
            if (run.priority, run.precedence) == (best.priority, best.precedence):
                self._hand_over([run], spooler, first_place=0)

    def _make_way(self, best: Run, waiting: list[Handed], spooler: Spooler) -> bool:
        """Recall the tickets that a ready run should go before. The cycle after this one finds them gone."""
        place = line.place_in_line(best)
        if spooler.keeps_places:
            overtaken = [each for each in waiting if each.priority < best.priority]
        else:
            overtaken = [each for each in waiting if place < _place_of_last_run(each)]
        # What is claimed already goes on, unless the ready run is more urgent and not merely older.
        urgency = (best.priority, best.precedence)
        unclaimed = [each for each in overtaken if each.token in self._unclaimed]
        claimed = [each for each in overtaken if each.token not in self._unclaimed and each.size > 1]
        self._recall([each for each in claimed if (each.priority, each.precedence) < urgency] + unclaimed)
        if unclaimed:
            self._cycle.has_more = True
        return bool(unclaimed)

    def _recall(self, unwanted: list[Handed]) -> None:
        for ticket in reversed(unwanted):  # from the back, so that no worker takes a later one out of order
            self._cycle.afterwards(stops.recall_ticket, self._cycle, ticket.token)

    def _size_and_window(self, best: Run, spooler: Spooler) -> tuple[int, int]:
        """How many one-offs go on a ticket, and how many tickets the queue may have out."""
        if _lane_of(best, spooler) == tickets.ONE_OFFS:
            window = spooler.slots * TICKETS_PER_SLOT
            size = min(self._pace.ticket_size(best.queue), MOST_HANDED_OVER // window)
            if size > 1:
                return size, window
        return 1, spooler.slots + spooler.lookahead

    def _group(self, runs: list[Run], size: int, spooler: Spooler) -> list[list[Run]]:
        groups: list[list[Run]] = []
        for run in runs:
            if groups and len(groups[-1]) < size and _may_follow(groups[-1][-1], run, spooler):
                groups[-1].append(run)
            else:
                groups.append([run])
        return groups

    def _hand_over(self, runs: list[Run], spooler: Spooler, first_place: int) -> None:
        """The ticket is written only after the commit, since a worker may take it at once."""
        cycle = self._cycle
        if not self.new_tokens:  # the first of this cycle
            restore.count_handover(cycle)
        new_tokens = self.new_tokens[spooler.queue]
        place = first_place + cycle.host.handovers * PLACES_PER_HANDOVER + len(new_tokens)
        token = tickets.new_token(spooler.queue, _lane_of(runs[0], spooler), place)
        maker = CommandMaker(cycle.home.path, spooler)
        commands = []
        for run in runs:
            with cycle.handling(run):
                commands.append(maker.command_of(run, driver.inputs_of(cycle, run)))
        transitions.mark_queued(runs, token)
        new_tokens.append(token)
        if runs[0].parent:
            self._given_steps.add(spooler.queue)
        cycle.afterwards(tickets.write, cycle.home.path, token, commands)


def _place_of_last_run(ticket: Handed) -> line.Place:
    return line.place_of(ticket.priority, ticket.precedence, ticket.ready_at, ticket.last_run)


def _is_ahead(ticket: Handed) -> bool:
    return tickets.place_of(ticket.token) < ORDINARY_PLACES and not tickets.is_format_1(ticket.token)


def _lane_of(run: Run, spooler: Spooler) -> str:
    """A named job's run has a worker to itself."""
    if run.origin == Origin.ONE_OFF and spooler.carrying(run.definition):
        return tickets.ONE_OFFS
    if run.parent and spooler.carrying(run.definition):
        return tickets.lane_of_chain(run.parent)
    return tickets.lane_of_run(run.id)


def _may_follow(before: Run, run: Run, spooler: Spooler) -> bool:
    if run.priority != before.priority or run.id < before.id:
        return False
    return _lane_of(before, spooler) == tickets.ONE_OFFS and _lane_of(run, spooler) == tickets.ONE_OFFS
