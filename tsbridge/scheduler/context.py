"""One transaction of the engine, and what must wait until it is committed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from tsbridge.db.access import ensure_queue
from tsbridge.db.models import Host, Queue, Run, db
from tsbridge.errors import Unavailable
from tsbridge.home import Home
from tsbridge.jobs import definitions as spec
from tsbridge.runner import records as frames
from tsbridge.runner import tickets
from tsbridge.spoolers import protocol as spooler


def spooler_of(home: Home, queue: Queue) -> spooler.Spooler:
    engine, slots = spec.get(queue.spec, "engine"), spec.get(queue.spec, "slots")
    return spooler.make(engine, home, queue.name, slots, queue.spec.get("sbatch", []))


def resting(queue: Queue, now: float) -> bool:
    """Its spooler has just failed, and is not asked again yet. A time far ahead means that the clock went back."""
    return 0 < queue.retry_at - now < 90


class Round:
    """Make one only while holding the home's `advance` lock."""

    def __init__(self, home: Home, host: Host, now: float) -> None:
        self.home, self.host, self.now = home, host, now
        self.queues = {queue.name: queue for queue in Queue.select().where(Queue.host == host.name)}
        self.errors: dict[str, str] = {}  # by queue
        self.chains: dict[int, list[Run]] = {}  # those to look at again, with their steps that have just ended
        self._afterwards: list[Callable[[], object]] = []
        self._withdrawn: dict[str, list[str]] = defaultdict(list)

    def queue(self, name: str) -> Queue:
        if name not in self.queues:  # a chain that is under way may name a queue that has been removed since
            self.queues[name] = ensure_queue(self.host.name, name)
        return self.queues[name]

    def spooler(self, queue: str) -> spooler.Spooler:
        return spooler_of(self.home, self.queue(queue))

    def resting(self, queue: Queue) -> bool:
        return queue.name in self.errors or resting(queue, self.now)

    @contextmanager
    def asking(self, queue: str) -> Iterator[None]:
        """One spooler's trouble must not stop the other queues."""
        try:
            yield
        except Unavailable as error:
            self.errors[queue] = str(error)

    def take_back(self, run: Run) -> bool:
        """True if the run is now sure not to start. If the transaction fails, the next round finds the ticket gone."""
        if not (run.token and tickets.take_back(self.home.path, run.token)):
            return False
        self._withdrawn[run.queue].append(run.token)
        return True

    def afterwards(self, effect: Callable[..., object], *arguments: object) -> None:
        self._afterwards.append(partial(effect, *arguments))

    def discard(self, name: str) -> None:
        self.afterwards(frames.remove, f"{self.home.path}/{name}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with db.atomic():
            yield
        for queue, tokens in self._withdrawn.items():
            if not self.resting(self.queue(queue)):
                with suppress(Unavailable):
                    self.spooler(queue).withdraw(tokens)
        for effect in self._afterwards:
            effect()
        self._withdrawn.clear()
        self._afterwards.clear()
